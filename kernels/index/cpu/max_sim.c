// MaxSim on the CPU. The fp32 tile core gives the cosine of each pair of tokens, which bounds its
// key from above. Only the pairs that could be a query token's best are then scored in float64.
#include "index/cpu/kernels.h"

#include "core/util.h"
#include "index/cpu/storage.h"

// A worker holds the cosines of so many of a row's tokens, by CG_BLOCK_COLUMNS query tokens.
enum { SLAB_TILES = 24, MOST_TILE_ROWS = 16, SLAB_ROWS = SLAB_TILES * MOST_TILE_ROWS };
enum { PLACES_PER_PIECE = 4, LANES = CG_ROW_ALIGNMENT };

// The most that an fp32 cosine is off, and a length as a share of itself: no sum has more than
// CG_PANEL_DEPTH terms, nor has the sum of those sums.
#define SLACK 1e-4

typedef struct worker {
    float left[MOST_TILE_ROWS * CG_PANEL_DEPTH];
    float sums[SLAB_ROWS][CG_BLOCK_COLUMNS];
    // A pair's key is at most (sum x gain + margin) x the query token's reach - cost - its cost.
    double gains[SLAB_ROWS];
    double margins[SLAB_ROWS];
    double costs[SLAB_ROWS];
    double best[CG_BLOCK_COLUMNS];
    // A tile of tokens as fp32, if they are stored in another type.
    float widened[];
} worker;

typedef struct max_sim {
    const cg_simd *simd;
    const cg_max_sim *job;
    uint32_t places;
    uint32_t tokens;
    // The queries' tokens, padded as stored ones are, and their sums of squares.
    float *asked;
    double *squares;
    // The same at unit length, as the tile core's right panels: [tile][ld][tile_columns].
    float *panels;
    char *workers;
    uint64_t worker_bytes;
} max_sim;

// Returns the bytes of scratch, and points `m` into it.
static uint64_t lay_out(max_sim *m, const cg_cpu *cpu, const cg_max_sim *job, void *scratch)
{
    *m = (max_sim){.simd = cpu->simd, .job = job, .tokens = job->starts[job->query_count]};
    const uint64_t columns = cg_round_up(m->tokens, cg_max(cpu->simd->tile_columns, 16));
    const uint64_t ld = job->shape.ld;
    m->worker_bytes =
        cg_round_up(sizeof(worker) + MOST_TILE_ROWS * ld * sizeof(float), CG_CACHE_LINE);
    cg_arena arena = cg_arena_at(scratch, CG_CACHE_LINE);
    CG_TAKE(&arena, m->asked, columns * ld);
    CG_TAKE(&arena, m->panels, columns * ld);
    CG_TAKE(&arena, m->squares, columns);
    CG_TAKE(&arena, m->workers, cg_workers_width(cpu->workers) * m->worker_bytes);
    return arena.used;
}

uint64_t cg_cpu_max_sim_scratch(const cg_cpu *cpu, const cg_max_sim *job)
{
    max_sim m;
    return lay_out(&m, cpu, job, NULL);
}

// Returns whether the token is finite.
static bool prepare_token(const max_sim *m, uint64_t token)
{
    const cg_space_shape *shape = &m->job->shape;
    const float *given = m->job->tokens + token * m->job->token_ld;
    double squares = 0;
    for (uint64_t i = 0; i < shape->dim; i++)
        squares += (double)given[i] * (double)given[i];
    if (!isfinite(squares))
        return false;
    m->squares[token] = squares;
    memcpy(m->asked + token * shape->ld, given, shape->dim * sizeof *given);
    const uint64_t width = m->simd->tile_columns;
    float *column = m->panels + token / width * shape->ld * width + token % width;
    const double inverse_length = squares == 0 ? 0 : 1 / sqrt(squares);
    for (uint64_t i = 0; i < shape->dim; i++)
        column[i * width] = (float)((double)given[i] * inverse_length);
    return true;
}

static const float *stored_token(const max_sim *m, uint64_t number, float *buffer)
{
    const cg_space_shape *shape = &m->job->shape;
    return cg_row_as_floats(shape, cg_stored_row(m->job->rows, shape, number), buffer);
}

static double exact_key(const max_sim *m, worker *w, uint64_t token, uint64_t number)
{
    const cg_space_shape *shape = &m->job->shape;
    const float *asked = m->asked + token * shape->ld;
    const float *stored = stored_token(m, number, w->widened);
    const double subtracted = shape->metric == CG_L2;
    double dots[LANES] = {0};
    double squares[LANES] = {0};
    for (uint64_t i = 0; i < shape->ld; i += LANES)
        for (uint64_t lane = 0; lane < LANES; lane++) {
            const double value = (double)stored[i + lane] - subtracted * (double)asked[i + lane];
            dots[lane] += value * (double)asked[i + lane];
            squares[lane] += value * value;
        }
    for (uint64_t lane = 1; lane < LANES; lane++) {
        dots[0] += dots[lane];
        squares[0] += squares[lane];
    }
    return cg_key(shape->metric, shape->metric == CG_L2 ? squares[0] : dots[0], m->squares[token],
                  squares[0]);
}

// Returns the factor that keeps the token's fp32 sums in range.
static float measure_token(const max_sim *m, worker *w, uint64_t row, const float *values)
{
    const cg_space_shape *shape = &m->job->shape;
    const cg_row_scale scale =
        m->simd->measure(&(cg_operand){.data = values, .rows = 1, .ld = shape->ld}, 0, shape->ld);
    const double length =
        scale.inverse_norm == 0 ? 0 : 1 / ((double)scale.inverse_norm * (double)scale.scale);
    const double reach = shape->metric == CG_COSINE ? length > 0 : length;
    w->gains[row] = reach * (double)scale.inverse_norm;
    w->margins[row] = reach * SLACK;
    w->costs[row] = shape->metric == CG_L2 ? length * length * (1 - SLACK) : 0;
    return scale.scale;
}

// Fills in the worker's rows from `row` on, for up to a tile of a slab's tokens.
static void multiply_tile(const max_sim *m, worker *w, cg_token_span slab, uint64_t row,
                          cg_token_span asked)
{
    const uint64_t ld = m->job->shape.ld;
    const uint64_t rows = cg_min(slab.count - row, m->simd->tile_rows);
    const float *values[MOST_TILE_ROWS];
    float factors[MOST_TILE_ROWS];
    for (uint64_t i = 0; i < rows; i++) {
        values[i] = stored_token(m, slab.first + row + i, w->widened + i * ld);
        factors[i] = measure_token(m, w, row + i, values[i]);
    }
    const uint64_t width = m->simd->tile_columns;
    for (uint64_t at = 0; at < ld; at += CG_PANEL_DEPTH) {
        const uint64_t depth = cg_min(ld - at, CG_PANEL_DEPTH);
        for (uint64_t i = 0; i < rows; i++)
            m->simd->scale(values[i] + at, depth, factors[i], w->left + i * CG_PANEL_DEPTH);
        for (uint64_t column = 0; column < asked.count; column += width)
            m->simd->tile(w->left, m->panels + (asked.first + column) * ld + at * width, depth,
                          &w->sums[row][column], at > 0);
    }
}

static void raise_best(const max_sim *m, worker *w, cg_token_span slab, uint64_t token,
                       uint64_t column)
{
    const uint32_t metric = m->job->shape.metric;
    const double length = sqrt(m->squares[token]);
    const double reach = metric == CG_COSINE ? length > 0 : metric == CG_L2 ? 2 * length : length;
    const double cost = metric == CG_L2 ? m->squares[token] * (1 - 1e-12) : 0;
    double bounds[SLAB_ROWS];
    double highest = -INFINITY;
    uint64_t likeliest = 0;
    for (uint64_t row = 0; row < slab.count; row++) {
        bounds[row] = ((double)w->sums[row][column] * w->gains[row] + w->margins[row]) * reach -
                      w->costs[row] - cost;
        if (bounds[row] > highest) {
            highest = bounds[row];
            likeliest = row;
        }
    }
    double best = w->best[column];
    if (highest > best)
        best = fmax(best, exact_key(m, w, token, slab.first + likeliest));
    for (uint64_t row = 0; row < slab.count; row++)
        if (bounds[row] > best && row != likeliest)
            best = fmax(best, exact_key(m, w, token, slab.first + row));
    w->best[column] = best;
}

// Leaves the best key of each of the `asked` tokens in the worker.
static void find_best(const max_sim *m, worker *w, cg_token_span span, cg_token_span asked)
{
    for (uint64_t column = 0; column < asked.count; column++)
        w->best[column] = -INFINITY;
    const uint64_t slab_rows = (uint64_t)SLAB_TILES * m->simd->tile_rows;
    for (uint64_t done = 0; done < span.count; done += slab_rows) {
        const cg_token_span slab = {span.first + done, cg_min(span.count - done, slab_rows)};
        for (uint64_t row = 0; row < slab.count; row += m->simd->tile_rows)
            multiply_tile(m, w, slab, row, asked);
        for (uint64_t column = 0; column < asked.count; column++)
            raise_best(m, w, slab, asked.first + column, column);
    }
}

static void score_row(const max_sim *m, worker *w, uint32_t slot)
{
    const cg_max_sim *job = m->job;
    const cg_token_span span = job->spans[slot];
    for (uint64_t query = 0, token = 0; query < job->query_count; query++) {
        double sum = 0;
        for (; span.count && token < job->starts[query + 1]; token++) {
            if (token % CG_BLOCK_COLUMNS == 0)
                find_best(m, w, span,
                          (cg_token_span){token, cg_min(m->tokens - token, CG_BLOCK_COLUMNS)});
            sum += w->best[token % CG_BLOCK_COLUMNS];
        }
        float key = span.count ? cg_max_sim_key(sum) : -INFINITY;
        // Another worker may have the same slot.
        __atomic_store(&job->keys[query * job->slots + slot], &key, __ATOMIC_RELAXED);
    }
}

static void score_piece(void *argument, uint64_t piece, unsigned worker_number)
{
    const max_sim *m = argument;
    worker *w = (void *)(m->workers + worker_number * m->worker_bytes);
    // The rows past the end of a short tile are multiplied too, and must not be denormal.
    memset(w->left, 0, sizeof w->left);
    const uint64_t end = cg_min((piece + 1) * PLACES_PER_PIECE, m->places);
    for (uint64_t place = piece * PLACES_PER_PIECE; place < end; place++) {
        const uint32_t slot = cg_max_sim_slot(m->job, (uint32_t)place);
        if (slot != CG_NO_SLOT)
            score_row(m, w, slot);
    }
}

void cg_cpu_max_sim(const cg_cpu *cpu, const cg_max_sim *job)
{
    max_sim m;
    lay_out(&m, cpu, job, cpu->scratch);
    m.places = cg_max_sim_places(job);
    memset(cpu->scratch, 0, (size_t)(m.workers - (char *)cpu->scratch));
    for (uint32_t query = 0; query < job->query_count; query++) {
        bool finite = true;
        bool blank = true;
        for (uint32_t token = job->starts[query]; token < job->starts[query + 1]; token++) {
            finite &= prepare_token(&m, token);
            blank &= m.squares[token] == 0 && job->shape.metric != CG_L2;
        }
        job->faults[query] = finite ? (blank ? CG_QUERY_BLANK : CG_QUERY_SOUND) : CG_QUERY_FAULTY;
    }
    cg_workers_run(cpu->workers, cg_div_ceil(m.places, PLACES_PER_PIECE), score_piece, &m);
}
