// Which route a search takes on the GPU. Times are in microseconds, and fit an H100; other cards
// differ most in float64, of which only Hopper is taken to have plenty.
#include "index/cuda/routes.h"

#include "core/util.h"

// More would make every key's scratch large, and one block's pick long.
enum { MOST_PLACES = 1 << 19 };
// The fp16 product may leave every row of a tight cluster to be scored, so they must be few.
enum { MOST_FEW_ROWS = 16384, MOST_FEW_VALUES = 1 << 22 };

typedef struct sizes {
    // All parts are dense, with rows on the device.
    bool is_near;
    double queries;
    double rows;
    double groups;
    // Of a row, in all parts.
    double values;
    double bytes;
    // For each list.
    double hits;
    // The device, in H100s; and its float64.
    double speed;
    double float64_speed;
} sizes;

static sizes sizes_of(const cg_gpu *gpu, const cg_scoring *scoring, double rows)
{
    sizes all = {true, scoring->query_count, rows, 1, .speed = gpu->sm_count / 132.0};
    all.float64_speed = all.speed / (gpu->has_wgmma ? 1 : 32);
    for (const cg_part *part = scoring->parts; part < scoring->parts + scoring->part_count;
         part++) {
        all.is_near &= !part->given_keys && part->home == CG_ROWS_ON_DEVICE;
        all.values += part->shape.ld;
        all.bytes += part->shape.ld * (double)cg_traits_of(part->shape.storage).value_bytes;
    }
    return all;
}

// For each query, scoring so many rows one at a time.
static double time_to_score(sizes all, double rows)
{
    const double each = fmax(all.bytes / 2.5e6 / all.speed, all.values / 7e6 / all.float64_speed);
    return all.queries * rows * (each + all.groups * 3e-4 / all.speed);
}

static double time_in_steps(sizes all, uint32_t parts)
{
    const double scans = all.rows * all.values * (1 / 2.5e6 + all.queries / 4e8);
    return 60 + 10.0 * parts + all.values / 70 + all.hits / 20 +
           (all.queries * (0.05 * all.groups + 0.02 * parts) + scans) / all.speed +
           time_to_score(all, fmin(1.4 * all.hits + 4, all.rows));
}

static double time_to_index(sizes all)
{
    return 2000 + all.rows * (0.04 + all.values * 8e-5 / all.speed);
}

static double time_for_all_keys(sizes all, uint32_t parts)
{
    const double queries = all.queries <= 8 ? 8 : 32 * ceil(all.queries / 32);
    const double product = queries * all.rows * (all.values + 64.0 * parts) / 18e6;
    const double picks = all.queries * all.groups * (all.rows / 2e5 + 0.003);
    return 18 + fmax(product / all.float64_speed, all.rows * all.bytes / 1.8e6 / all.speed) +
           picks / all.speed;
}

typedef struct few_rows_plan {
    uint32_t block_tiles;
    double time;
} few_rows_plan;

// A block's floor knows only of its own rows, so with more blocks more rows are scored.
static few_rows_plan plan_few_rows(const cg_gpu *gpu, sizes all)
{
    const double query_blocks = ceil(all.queries / CG_FEW_ROWS_QUERIES);
    const double waves = ceil(query_blocks / gpu->sm_count);
    const uint32_t tiles = (uint32_t)ceil(all.rows / CG_FEW_ROWS_TILE);
    few_rows_plan best = {tiles, DBL_MAX};
    for (uint32_t shares = 1;
         shares == 1 || (shares <= tiles && shares * query_blocks <= gpu->sm_count); shares++) {
        const uint32_t block_tiles = (tiles + shares - 1) / shares;
        const double scored = 1.4 * (1 + (all.hits - 1) * shares) + 1;
        const double time = 18 + waves * block_tiles * (2.4 * ceil(all.values / 64) + 2) +
                            fmax(time_to_score(all, scored), 0.7 * scored);
        if (time < best.time)
            best = (few_rows_plan){block_tiles, time};
    }
    return best;
}

uint32_t cg_few_rows_block_tiles(const cg_gpu *gpu, const cg_search *job)
{
    sizes all = sizes_of(gpu, &job->scoring, cg_most_places(job));
    all.hits = fmin(job->k, all.rows);
    return plan_few_rows(gpu, all).block_tiles;
}

static bool has_few_rows(const cg_search *job, sizes all)
{
    const cg_part *part = job->scoring.parts;
    return job->scoring.part_count == 1 && part->weight == 1 && !part->mailed && !job->separately &&
           !job->masks.words && job->k && job->k <= CG_FEW_ROWS_MOST_K &&
           all.rows <= MOST_FEW_ROWS && all.rows * all.values <= MOST_FEW_VALUES;
}

const cg_route *cg_choose_route(const cg_gpu *gpu, const cg_search *job)
{
    const uint32_t parts = job->scoring.part_count;
    if (parts == 1 && job->scoring.parts[0].given_keys)
        return job->k ? &cg_given_keys_route : NULL;
    sizes all = sizes_of(gpu, &job->scoring, cg_most_places(job));
    if (!all.is_near || job->in_steps || job->captured || !cg_most_places(job))
        return NULL;
    all.groups = job->separately ? parts : 1;
    all.hits = job->k ? fmin(job->k, all.rows) : 32;
    const bool has_codes = job->scoring.view != NULL;
    const double in_steps = time_in_steps(all, parts) + (has_codes ? 0 : time_to_index(all));
    const double all_keys =
        all.rows <= MOST_PLACES || !has_codes ? time_for_all_keys(all, parts) : DBL_MAX;
    const double few_rows = has_few_rows(job, all) ? plan_few_rows(gpu, all).time : DBL_MAX;
    if (in_steps <= fmin(all_keys, few_rows))
        return NULL;
    return few_rows < all_keys ? &cg_few_rows_route : &cg_all_keys_route;
}

// One launch gives each query a block, of which an SM holds one. Filters cost a route a launch.
bool cg_route_beats_one_launch(const cg_gpu *gpu, const cg_search_size *size)
{
    if (size->queries <= 8 || size->all_rows > MOST_PLACES)
        return false;
    cg_scoring scoring;
    scoring.query_count = (uint32_t)cg_min(size->queries, CG_MAX_GPU_QUERIES);
    scoring.part_count = 1;
    scoring.parts[0] = size->part;
    const sizes all = sizes_of(gpu, &scoring, (double)size->all_rows);
    const double waves = fmax(all.queries / gpu->sm_count, 1);
    const double least =
        10 * waves + all.queries * (double)size->rows * all.values / 6e6 / all.speed;
    return all.is_near &&
           time_for_all_keys(all, 1) + (size->rows < size->all_rows ? 30 : 0) < least;
}

bool cg_can_give_all_scores(const cg_gpu *gpu, const cg_score *job)
{
    const sizes all = sizes_of(gpu, &job->scoring, (double)job->count);
    return all.is_near && job->count <= cg_pairs_per_launch(gpu, (uint64_t)all.values, 0);
}
