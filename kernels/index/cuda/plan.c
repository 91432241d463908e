// What a search's shape decides on the GPU: its rounds, its phases, its batches and its scratch.
#include "index/cuda/plan.h"

#include "core/util.h"
#include "index/arena.h"

enum {
    SAMPLE_ROWS = 4096,
    LEAST_CAPACITY = 16384,
    // Up to so many rows are scored at once, with no scan.
    FEW_ROWS = 1024,
    // Below this, blocks have more threads so that few tasks still fill the device.
    MANY_TASKS = 512,
    MOST_THINNED_ROWS = 1 << 23,
    MOST_LOW_IDS = 1 << 19,
    // For more hits, the scan of crowds would overflow the lists.
    MOST_CROWDED_K = 1024,
};

// If every query read every row, and that came to less than these, a scan or a second round would
// cost more in launches than it could save.
#define WORTH_A_SCAN (16 * CG_MIB)
#define WORTH_A_PRODUCT (256 * CG_MIB)
// What one scan may multiply on each SM. The slowest, of stored rows on an L4, takes about 0.5 s.
#define SCANNED_PRODUCTS ((uint64_t)1 << 36)

cg_search cg_search_for_scores(const cg_score *job)
{
    return (cg_search){
        .scoring = job->scoring, .separately = job->separately, .least_key = -INFINITY};
}

bool cg_has_pageable_rows(const cg_scoring *scoring)
{
    for (uint32_t i = 0; i < scoring->part_count; i++)
        if (!scoring->parts[i].given_keys && scoring->parts[i].home == CG_ROWS_PAGEABLE)
            return true;
    return false;
}

typedef struct part_totals {
    uint32_t dense;
    uint32_t blocks;
    uint32_t widest_blocks;
    uint32_t basis_rows;
    uint32_t products;
    bool may_have_centres;
    uint64_t row_bytes;
    double weight;
    double least_weight;
    bool on_device;
    bool has_given_keys;
    uint32_t far_bytes;
    uint32_t widest_far_bytes;
} part_totals;

static part_totals add_up_parts(const cg_search *job)
{
    part_totals totals = {.least_weight = INFINITY, .on_device = true};
    for (uint32_t i = 0; i < job->scoring.part_count; i++) {
        const cg_part *part = &job->scoring.parts[i];
        totals.weight += part->weight;
        if (part->weight > 0)
            totals.least_weight = fmin(totals.least_weight, part->weight);
        totals.has_given_keys |= part->given_keys != NULL;
        if (part->given_keys)
            continue;
        uint32_t far_bytes = part->home == CG_ROWS_PINNED ? part->shape.row_bytes : 0;
        totals.far_bytes += far_bytes;
        totals.widest_far_bytes = (uint32_t)cg_max(totals.widest_far_bytes, far_bytes);
        uint32_t blocks = cg_code_blocks(part->shape.dim);
        totals.dense += job->separately || part->weight > 0;
        totals.blocks += blocks;
        totals.widest_blocks = (uint32_t)cg_max(totals.widest_blocks, blocks);
        uint32_t basis_rows = cg_most_basis_rows(job, part);
        totals.basis_rows = (uint32_t)cg_max(totals.basis_rows, basis_rows);
        totals.may_have_centres |= job->captured || (basis_rows && basis_rows <= CG_MOST_CENTRES);
        totals.products += cg_product_room(basis_rows);
        totals.row_bytes += part->shape.row_bytes;
        totals.on_device &= part->home == CG_ROWS_ON_DEVICE;
    }
    return totals;
}

// A captured search is planned as if the index had grown already.
static uint64_t planned_rows(const cg_search *job)
{
    uint64_t rows = job->selection.slots ? job->selection.most : job->slots;
    return job->captured ? cg_max(rows, 2 * (uint64_t)LEAST_CAPACITY) : rows;
}

static void choose_rounds(cg_batch *batch, const cg_search *job, cgrt_kernel_path path,
                          part_totals totals)
{
    uint64_t rows = planned_rows(job);
    uint64_t queries = job->scoring.query_count;
    double all_reads = (double)rows * (double)queries * (double)totals.row_bytes;
    // Summed bounds are scaled by each weight's share, in fp32.
    bool summable =
        job->separately || (totals.least_weight > totals.weight * CG_LEAST_WEIGHT_SHARE &&
                            totals.weight < 0x1p60 && totals.weight > 0x1p-60);
    if (!totals.dense || !summable || !rows || (rows <= FEW_ROWS && all_reads <= WORTH_A_SCAN))
        return;
    bool hopper = path == CGRT_KERNEL_PATH_HOPPER;
    bool summed = batch->group_parts > 1;
    // For a few queries of a sum, the second round's launches would cost more than it saves.
    bool may_multiply = (!summed || queries > 8) && !cg_has_pageable_rows(&job->scoring);
    // The product reads a row once for a chunk of queries, and leaves fewer rows than codes do.
    uint64_t sharing = cg_min(queries, hopper ? CG_PRODUCT_CHUNK : CG_PRODUCT_CHUNK / 4);
    bool starts_with_product = may_multiply && !summed && totals.on_device && queries > 8 &&
                               job->k && rows / sharing < job->k * 3 / 2 + 20;
    batch->runs[CG_OVER_CODES] = !starts_with_product;
    batch->may_have_centres = totals.may_have_centres;
    batch->basis_rows = starts_with_product ? 0 : totals.basis_rows;
    batch->runs[CG_OVER_ROWS] =
        starts_with_product || (may_multiply && queries > 1 && all_reads > WORTH_A_PRODUCT);
    batch->scans_crowds = batch->runs[CG_OVER_ROWS] && all_reads > WORTH_A_PRODUCT && !summed &&
                          job->k && job->k <= MOST_CROWDED_K;
    batch->on_wgmma[CG_OVER_ROWS] = hopper && !summed;
    batch->on_wgmma[CG_OVER_CODES] =
        hopper && queries > 8 && !summed &&
        totals.widest_blocks * CG_CODE_BLOCK * 64 <= CG_RESIDENT_QUERY_BYTES;
}

// A phase keeps some tens of rows for each hit and each time that it is larger than those before.
static void choose_phases(cg_batch *batch, const cg_search *job)
{
    uint64_t rows = planned_rows(job);
    uint64_t sample = cg_max(SAMPLE_ROWS, 16 * (uint64_t)job->k);
    batch->growth_shift = job->k <= 12 ? 4 : (job->k <= 48 ? 3 : 2);
    // Thresholds must rise sooner for so many queries that listing rows costs more than a launch,
    // and in tight clusters, where keys lie close together.
    bool clustered = batch->basis_rows && batch->basis_rows <= CG_MOST_CENTRES && !job->captured;
    if (clustered || batch->all_queries >= MANY_TASKS)
        batch->growth_shift = (uint32_t)cg_min(batch->growth_shift, 3);
    uint64_t growth = (uint64_t)1 << batch->growth_shift;
    uint32_t sample_units = (uint32_t)cg_div_ceil(sample, CG_UNIT_ROWS);
    uint32_t phases = 1;
    // One more phase would not pay for keeping twice the sample.
    if (job->k && (job->captured || rows > 2 * sample))
        for (phases = 2; phases < CG_MAX_PHASES && sample * growth * 2 < rows; phases++)
            sample *= growth;
    // A range has its threshold already, and takes a sample only to choose a level.
    if (!job->k && batch->basis_rows >= CG_LEAST_AXES && rows > 32 * sample)
        phases = 2;
    for (cg_round round = CG_OVER_CODES; round < CG_ROUNDS; round++) {
        batch->phases[round] = job->k || round == CG_OVER_CODES ? phases : 1;
        batch->sample_units[round] = sample_units;
    }
    batch->probes = job->k ? 2 * job->k + 4 : 0;
}

// For fewer hits, more phases cost less than the rows that a guess must let through. Those cost
// most where they are far. Phases cost least for a few queries, which may scan half of each code,
// and for so many that they fill the device.
static uint32_t least_guessed_k(const cg_batch *batch)
{
    if (!batch->rows_are_near)
        return 128;
    return batch->all_queries > 8 && batch->all_queries * batch->groups < MANY_TASKS ? 32 : 64;
}

// A guess needs most units of rows to have no hit.
static void choose_guessing(cg_batch *batch, const cg_search *job)
{
    uint64_t units = planned_rows(job) / CG_UNIT_ROWS;
    if (job->k < least_guessed_k(batch) || batch->phases[CG_OVER_CODES] == 1 ||
        4 * (uint64_t)job->k > units)
        return;
    batch->guesses = true;
    batch->picks_probes = job->k <= CG_MOST_PICKED_K;
    batch->phases[CG_OVER_CODES] = 2;
    batch->sample_units[CG_OVER_CODES] =
        (uint32_t)cg_min(cg_max(units / 16, SAMPLE_ROWS / CG_UNIT_ROWS), CG_MOST_GUESSING_UNITS);
}

// A block of scouts has 64 queries, and gives each of them one row.
static void choose_scouting(cg_batch *batch, const cg_gpu *gpu, const cg_search *job)
{
    if (!batch->runs[CG_OVER_CODES] || batch->phases[CG_OVER_CODES] < 3 ||
        !job->scoring.parts[0].has_steep_axes || job->captured || job->scoring.part_count > 1 ||
        job->masks.words || !batch->rows_are_near || batch->all_queries <= 8 ||
        cg_reads_whole_blocks(batch->all_queries))
        return;
    batch->phases[CG_OVER_CODES] = 2;
    batch->scouts = (uint32_t)cg_max((uint64_t)gpu->sm_count / cg_div_ceil(batch->all_queries, 64),
                                     batch->probes);
}

// A guess that a query's hits are all in its own cluster needs that to have k rows which pass. The
// thresholds must then come from rows, since the codes give no lower bounds.
static void choose_homes(cg_batch *batch, const cg_search *job)
{
    batch->finds_homes = batch->may_have_centres && batch->runs[CG_OVER_CODES] &&
                         batch->group_parts == 1 && batch->rows_are_near && !job->masks.words &&
                         job->k && planned_rows(job) / 1024 >= job->k;
}

static void plan_twins(cg_batch *batch, const cg_search *job, part_totals totals)
{
    uint64_t rows = planned_rows(job);
    if (job->masks.words || !batch->runs[CG_OVER_CODES] || !batch->runs[CG_OVER_ROWS] ||
        batch->groups > 1 || !job->k || !batch->rows_are_near || totals.has_given_keys ||
        rows > MOST_THINNED_ROWS)
        return;
    batch->twins.most_rows = (uint32_t)(job->captured ? 2 * rows : rows);
    batch->twins.classes = (uint32_t)cg_min(MOST_LOW_IDS / (job->k + 1), rows / 16 + 1);
}

// Sets what follows from the batch's size, apart from the capacity.
static void size_batch(cg_search_plan *plan, uint32_t queries)
{
    cg_batch *batch = &plan->batch;
    batch->queries = queries;
    uint32_t tile = queries > 8 || batch->runs[CG_OVER_ROWS] ? 64 : 8;
    while (tile >= 64 && tile < queries && tile < CG_WIDEST_TILE)
        tile *= 2;
    batch->padded_queries = (uint32_t)cg_round_up(queries, tile);
    bool many = queries * batch->groups >= MANY_TASKS &&
                cg_hit_room(batch->k, CG_SMALL_BLOCK) <= CG_SMALL_BLOCK_HITS;
    batch->threads = many ? CG_SMALL_BLOCK : CG_LARGE_BLOCK;
    uint64_t resident = (uint64_t)plan->gpu->sm_count * (CG_RESIDENT_THREADS / batch->threads);
    // Each needs two lists, and perhaps a room. Few tasks need more helpers, and leave more
    // scratch.
    uint64_t spare = plan->scratch_bytes / 8 * (queries * batch->groups <= 32 ? 5 : 2);
    batch->helpers = (uint32_t)cg_min(CG_MOST_HELPER_WAVES * resident,
                                      spare / (4 * ((uint64_t)batch->k + 1) * sizeof(cg_hit)) + 1);
}

static uint64_t lay_out(cg_search_plan *plan, void *scratch)
{
    cg_batch *batch = &plan->batch;
    cg_arena memory = cg_arena_at(scratch, CG_SEARCH_ALIGNMENT);
    uint64_t parts = plan->job->scoring.part_count;
    uint64_t tasks = (uint64_t)batch->queries * batch->groups;
    const part_totals totals = add_up_parts(plan->job);
    uint64_t width = (uint64_t)totals.blocks * CG_CODE_BLOCK;
    uint64_t columns = width * batch->padded_queries;
    bool scans = batch->runs[CG_OVER_CODES] || batch->runs[CG_OVER_ROWS];
    bool has_rooms = cg_hit_room(batch->k, batch->threads) > CG_LARGE_BLOCK_HITS;
    CG_TAKE(&memory, batch->table, 1);
    CG_TAKE(&memory, batch->parts, parts);
    CG_TAKE(&memory, batch->group_states, batch->groups);
    CG_TAKE(&memory, batch->tasks, tasks);
    CG_TAKE(&memory, batch->surveys, scans ? tasks : 0);
    CG_TAKE(&memory, batch->coded, parts * batch->queries);
    CG_TAKE(&memory, batch->values, columns);
    CG_TAKE(&memory, batch->rests, batch->basis_rows ? columns : 0);
    CG_TAKE(&memory, batch->products,
            batch->basis_rows ? (uint64_t)totals.products * batch->padded_queries : 0);
    CG_TAKE(&memory, batch->codes, scans ? columns : 0);
    CG_TAKE(&memory, batch->digits, scans ? 2 * columns : 0);
    CG_TAKE(&memory, batch->halves, batch->runs[CG_OVER_ROWS] ? 4 * columns : 0);
    CG_TAKE(&memory, batch->product_queries, tasks);
    CG_TAKE(&memory, batch->candidates, tasks * batch->capacity);
    CG_TAKE(&memory, batch->probed, scans ? tasks * batch->probes : 0);
    CG_TAKE(&memory, batch->scouted, tasks * batch->scouts);
    CG_TAKE(&memory, batch->crowd_hands, batch->scans_crowds ? tasks * batch->k : 0);
    CG_TAKE(&memory, batch->roles, batch->helpers + tasks);
    CG_TAKE(&memory, batch->lists, 2 * (uint64_t)batch->helpers * batch->k);
    CG_TAKE(&memory, batch->rooms,
            has_rooms ? (tasks + batch->helpers) * cg_long_list_room(batch->k, batch->threads) : 0);
    CG_TAKE(&memory, batch->room_counts, has_rooms ? tasks : 0);
    cg_twins *twins = &batch->twins;
    CG_TAKE(&memory, twins->models, twins->classes);
    CG_TAKE(&memory, twins->low_ids, (uint64_t)twins->classes * (batch->k + 1));
    CG_TAKE(&memory, twins->copies, cg_div_ceil(twins->most_rows, 32));
    CG_TAKE(&memory, twins->kept, twins->most_rows);
    return memory.used;
}

// So that no scan is long. One chunk is a single pass over the rows, which is never cut.
static uint64_t most_scanned_queries(const cg_search_plan *plan)
{
    const cg_batch *batch = &plan->batch;
    uint64_t values = (uint64_t)batch->planned_rows * batch->all_blocks * CG_CODE_BLOCK;
    uint64_t most = (uint64_t)plan->gpu->sm_count * SCANNED_PRODUCTS / (values + 1);
    return (uint64_t)1 << cg_log2(cg_max(most, CG_PRODUCT_CHUNK));
}

// Takes the largest even batches in which each list has the least that it needs, which includes a
// bit for each slot, and then gives the lists the rest.
static void choose_batches(cg_search_plan *plan, uint32_t most_queries)
{
    cg_batch *batch = &plan->batch;
    const cg_search *job = plan->job;
    bool scans = batch->runs[CG_OVER_CODES] || batch->runs[CG_OVER_ROWS];
    // Scans reserve a little more than they fill.
    uint64_t all_rows =
        scans ? cg_round_up(planned_rows(job) * (batch->phases[CG_OVER_CODES] > 1 ? 5 : 4) / 4 + 1,
                            CG_UNIT_ROWS)
              : 0;
    // A list that may overflow sends its query to the product, which costs far more than a smaller
    // batch does.
    uint64_t least =
        cg_min(all_rows, cg_max(LEAST_CAPACITY + 80 * cg_min(job->k, 1024) + 16 * (uint64_t)job->k,
                                job->slots / 64 + SAMPLE_ROWS / 2));
    uint64_t most = cg_max(cg_min(most_queries, CG_MOST_TASKS / batch->groups), 1);
    most = cg_min(most, most_scanned_queries(plan));
    uint64_t queries = cg_min(job->scoring.query_count, most);
    for (;; queries = (uint64_t)1 << cg_log2(queries - 1)) {
        size_batch(plan, (uint32_t)queries);
        batch->capacity = 0;
        uint64_t spare = plan->scratch_bytes - cg_min(lay_out(plan, NULL), plan->scratch_bytes);
        uint64_t affordable = spare / (queries * batch->groups * sizeof(cg_candidate));
        batch->capacity = (uint32_t)cg_min(cg_round_down(affordable, CG_UNIT_ROWS), all_rows);
        if (queries == 1 || (spare && batch->capacity >= least))
            break;
    }
    if (scans)
        batch->capacity = (uint32_t)cg_max(batch->capacity, cg_min(all_rows, LEAST_CAPACITY));
}

cg_search_plan cg_plan_search(const cg_gpu *gpu, cgrt_kernel_path path, const cg_search *job,
                              bool prunes, uint32_t most_queries, uint64_t scratch_bytes)
{
    const part_totals totals = add_up_parts(job);
    uint32_t parts = job->scoring.part_count;
    cg_search_plan plan = {gpu, job, .scratch_bytes = scratch_bytes};
    plan.batch = (cg_batch){
        .all_queries = job->scoring.query_count,
        .groups = job->separately ? parts : 1,
        .group_parts = job->separately ? 1 : parts,
        .k = job->k,
        .total_weight = job->separately ? 1 : totals.weight,
        .selected = job->selection.slots,
        .own_slots = job->own_slots,
        .masks = job->masks,
        .results = job->results,
        .pool = job->pool,
        .counters = job->counters,
        .as_distances = job->scoring.as_distances,
        .rows_are_near = totals.on_device,
        .widest_blocks = totals.widest_blocks,
        .all_blocks = totals.blocks,
        .row_values = CG_CODE_BLOCK *
                      (uint32_t)cg_max(job->separately ? totals.widest_blocks : totals.blocks, 1),
        .far_row_bytes = job->separately ? totals.widest_far_bytes : totals.far_bytes,
        .planned_rows = (uint32_t)planned_rows(job)};
    if (prunes)
        choose_rounds(&plan.batch, job, path, totals);
    choose_phases(&plan.batch, job);
    choose_guessing(&plan.batch, job);
    choose_scouting(&plan.batch, gpu, job);
    choose_homes(&plan.batch, job);
    plan_twins(&plan.batch, job, totals);
    choose_batches(&plan, most_queries);
    plan.scratch_bytes = lay_out(&plan, NULL);
    return plan;
}

void cg_expect_easy_data(cg_search_plan *plan, uint32_t *wary_searches)
{
    cg_batch *batch = &plan->batch;
    const cg_search *job = plan->job;
    if (!batch->scans_crowds || !batch->runs[CG_OVER_CODES] || !plan->gpu->has_wgmma ||
        batch->all_queries > CG_CROWD_CHUNK || job->captured || job->in_steps)
        return;
    // The device and other threads write it too. A lost write costs only time.
    const uint32_t left = __atomic_load_n(wary_searches, __ATOMIC_RELAXED);
    if (left)
        __atomic_store_n(wary_searches, left - 1, __ATOMIC_RELAXED);
    batch->wary_searches = wary_searches;
    batch->only_scans_crowds = !left;
}

void cg_place_search(cg_search_plan *plan, void *scratch)
{
    lay_out(plan, scratch);
}
