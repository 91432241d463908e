// MaxSim on the CPU. An fp32 product of each pair of tokens bounds its key from above. Only the
// pairs that could be a query token's best are then scored in float64.
#include "index/cpu/exact.h"

// A worker holds the products of so many of a row's tokens, by CG_BLOCK_COLUMNS query tokens.
enum { MOST_SLAB_ROWS = 96, SLAB_VALUES = 1 << 16, TILE_GROUP_ROWS = CG_MOST_TILE_ROWS };
// So few query tokens would leave most of a tile empty.
enum { FEW_TOKENS = 12 };
// A row's tokens are counted where the host cannot see them, so its work is guessed.
enum { USUAL_ROW_TOKENS = 64, PIECE_TOKENS = 128 };

// The most that an fp32 cosine is off, and a length as a share of itself: no sum has more than
// CG_PANEL_DEPTH terms, nor has the sum of those sums.
#define SLACK 1e-4
// Above every key, whatever query token it is multiplied by.
#define NO_BOUND 1e200

typedef struct worker {
    float left[TILE_GROUP_ROWS * CG_PANEL_DEPTH];
    float sums[MOST_SLAB_ROWS][CG_BLOCK_COLUMNS];
    double gains[MOST_SLAB_ROWS];
    double margins[MOST_SLAB_ROWS];
    double costs[MOST_SLAB_ROWS];
    cg_token_peaks peaks;
    double best[CG_BLOCK_COLUMNS];
    // The slab in hand, and room for it if it is stored in another type than fp32.
    cg_operand slab;
    _Alignas(CG_CACHE_LINE) float widened[];
} worker;

typedef struct max_sim {
    const cg_simd *simd;
    const cg_index_loops *loops;
    const cg_max_sim *job;
    uint32_t places;
    uint32_t tokens;
    uint64_t slab_rows;
    uint64_t piece_places;
    // The queries' tokens, padded as stored ones are, and their sums of squares.
    double *asked;
    double *squares;
    bool *faulty;
    cg_token_terms terms;
    // The same at unit length: a few as rows, and more as the tile core's [tile][ld][tile_columns].
    float *units;
    char *workers;
    uint64_t worker_bytes;
} max_sim;

// Tokens are prepared and multiplied in groups of so many.
static uint64_t tile_tokens(const max_sim *m)
{
    return cg_max(m->simd->tile_columns, 16);
}

// Returns the bytes of scratch, and points `m` into it.
static uint64_t lay_out(max_sim *m, const cg_cpu *cpu, const cg_max_sim *job, void *scratch)
{
    const uint64_t ld = job->shape.ld;
    *m = (max_sim){.simd = cpu->simd,
                   .loops = cg_index_loops_for(cpu->simd),
                   .job = job,
                   .tokens = job->starts[job->query_count],
                   .slab_rows =
                       cg_min(cg_round_up(SLAB_VALUES / ld + 1, TILE_GROUP_ROWS), MOST_SLAB_ROWS)};
    const uint64_t columns = cg_round_up(m->tokens, tile_tokens(m));
    m->worker_bytes =
        cg_round_up(sizeof(worker) + m->slab_rows * ld * sizeof(float), CG_CACHE_LINE);
    cg_arena arena = cg_arena_at(scratch, CG_CACHE_LINE);
    CG_TAKE(&arena, m->asked, m->tokens * ld);
    CG_TAKE(&arena, m->units, columns * ld);
    CG_TAKE(&arena, m->squares, columns);
    CG_TAKE(&arena, m->faulty, columns);
    CG_TAKE(&arena, m->terms.gains, columns);
    CG_TAKE(&arena, m->terms.costs, columns);
    CG_TAKE(&arena, m->workers, cg_workers_width(cpu->workers) * m->worker_bytes);
    return arena.used;
}

uint64_t cg_cpu_max_sim_scratch(const cg_cpu *cpu, const cg_max_sim *job)
{
    max_sim m;
    return lay_out(&m, cpu, job, NULL);
}

uint64_t cg_cpu_max_sim_cost(const cg_max_sim *job)
{
    return cg_product_cost(job->starts[job->query_count],
                           (uint64_t)job->most_places * USUAL_ROW_TOKENS, job->shape.ld);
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
    const double length = sqrt(squares);
    m->squares[token] = squares;
    m->terms.gains[token] =
        shape->metric == CG_COSINE ? length > 0 : (shape->metric == CG_L2 ? 2 : 1) * length;
    m->terms.costs[token] = shape->metric == CG_L2 ? squares * (1 - 1e-12) : 0;
    const uint64_t width = m->tokens <= FEW_TOKENS ? 1 : m->simd->tile_columns;
    float *unit = m->units + token / width * shape->ld * width + token % width;
    double *asked = m->asked + token * shape->ld;
    const double inverse_length = squares == 0 ? 0 : 1 / length;
    for (uint64_t i = 0; i < shape->dim; i++) {
        asked[i] = (double)given[i];
        unit[i * width] = (float)(asked[i] * inverse_length);
    }
    return true;
}

static void prepare_tile(const cg_cpu *cpu, const void *argument, uint64_t tile)
{
    (void)cpu;
    const max_sim *m = argument;
    const uint64_t ld = m->job->shape.ld;
    const uint64_t room = tile_tokens(m);
    const uint64_t first = tile * room;
    const uint64_t count = cg_min(m->tokens - first, room);
    memset(m->asked + first * ld, 0, count * ld * sizeof *m->asked);
    memset(m->units + first * ld, 0, room * ld * sizeof *m->units);
    for (uint64_t token = first; token < first + room; token++) {
        m->squares[token] = m->terms.gains[token] = m->terms.costs[token] = 0;
        m->faulty[token] = token < first + count && !prepare_token(m, token);
    }
}

static void multiply_slab(const max_sim *m, worker *w, cg_token_span asked)
{
    const cg_simd *simd = m->simd;
    const uint64_t ld = m->job->shape.ld;
    if (m->tokens <= FEW_TOKENS) {
        simd->dots(&w->slab, &(cg_operand){.data = m->units, .rows = m->tokens, .ld = ld}, ld,
                   w->sums[0], CG_BLOCK_COLUMNS, NULL);
        return;
    }
    for (uint64_t row = 0; row < w->slab.rows; row += simd->tile_rows) {
        const cg_operand tile = cg_operand_rows(w->slab, row, simd->tile_rows);
        for (uint64_t at = 0; at < ld; at += CG_PANEL_DEPTH) {
            const uint64_t depth = cg_min(ld - at, CG_PANEL_DEPTH);
            for (uint64_t i = 0; i < simd->tile_rows; i++)
                simd->scale(tile.data + cg_min(i, tile.rows - 1) * tile.ld + at, depth, 1,
                            w->left + i * CG_PANEL_DEPTH);
            for (uint64_t column = 0; column < asked.count; column += simd->tile_columns)
                simd->tile(w->left, tile.rows,
                           m->units + (asked.first + column) * ld + at * simd->tile_columns, depth,
                           &w->sums[row][column], at > 0);
        }
    }
}

static bool is_zero(const max_sim *m, const worker *w, uint64_t row, const float *squares)
{
    const cg_operand token = cg_operand_rows(w->slab, row, 1);
    cg_row_scale scale;
    m->simd->measure(&token, m->job->shape.ld, squares, &scale);
    return scale.inverse_norm == 0;
}

// A token that is out of range for fp32 sums is always scored.
static void bound_slab(const max_sim *m, worker *w, cg_token_span asked)
{
    const uint32_t metric = m->job->shape.metric;
    float squares[MOST_SLAB_ROWS];
    m->simd->dots(&(cg_operand){0}, &w->slab, m->job->shape.ld, NULL, 0, squares);
    multiply_slab(m, w, asked);
    for (uint64_t row = 0; row < w->slab.rows; row++) {
        if (!cg_squares_in_range(squares[row])) {
            memset(w->sums[row], 0, sizeof w->sums[row]);
            w->gains[row] = w->costs[row] = 0;
            w->margins[row] = is_zero(m, w, row, &squares[row]) ? 0 : NO_BOUND;
            continue;
        }
        const float length = sqrtf(squares[row]);
        w->gains[row] = metric == CG_COSINE ? (double)(1 / length) : 1;
        w->margins[row] = metric == CG_COSINE ? SLACK : SLACK * (double)length;
        w->costs[row] = metric == CG_L2 ? (double)squares[row] * (1 - SLACK) : 0;
    }
    const cg_token_terms terms = {m->terms.gains + asked.first, NULL, m->terms.costs + asked.first};
    m->loops->find_peaks(w->sums[0], w->slab.rows,
                         &(cg_token_terms){w->gains, w->margins, w->costs}, asked.count, &terms,
                         &w->peaks);
}

// Pairs of a query token, by its column, and a row of the slab.
typedef struct pair_list {
    uint32_t count;
    uint32_t columns[CG_BLOCK_COLUMNS];
    uint32_t rows[CG_BLOCK_COLUMNS + CG_LOOK_AHEAD];
} pair_list;

// Raises the query tokens' best keys, and empties the list.
static void score_pairs(const max_sim *m, worker *w, uint64_t first_token, pair_list *pairs)
{
    if (!pairs->count)
        return;
    const double *queries[CG_BLOCK_COLUMNS];
    double squares[CG_BLOCK_COLUMNS];
    double keys[CG_BLOCK_COLUMNS];
    cg_space_shape shape = m->job->shape;
    shape.row_bytes = (uint32_t)(w->slab.ld * sizeof(float));
    for (uint64_t i = 0; i < cg_round_up(pairs->count, CG_KEYS_ABREAST); i++) {
        const uint64_t token = first_token + pairs->columns[i < pairs->count ? i : 0];
        queries[i] = m->asked + token * shape.ld;
        squares[i] = m->squares[token];
        keys[i] = 0;
    }
    cg_pad_slots(pairs->rows, pairs->count);
    m->loops->add_keys(&(cg_key_task){
        .rows = {&(cg_space_view){.rows = w->slab.data}, &shape, pairs->rows, pairs->count},
        .query_count = 1,
        .paired = true,
        .queries = queries,
        .query_squares = squares,
        .weight = 1,
        .totals = keys});
    for (uint32_t i = 0; i < pairs->count; i++) {
        double *best = &w->best[pairs->columns[i]];
        *best = keys[i] > *best ? keys[i] : *best;
    }
    pairs->count = 0;
}

static void raise_best(const max_sim *m, worker *w, cg_token_span asked)
{
    pair_list pairs;
    pairs.count = 0;
    for (uint32_t column = 0; column < asked.count; column++) {
        pairs.columns[pairs.count] = column;
        pairs.rows[pairs.count] = (uint32_t)w->peaks.likeliest[column];
        pairs.count += w->peaks.highest[column] > w->best[column];
    }
    score_pairs(m, w, asked.first, &pairs);
    for (uint32_t column = 0; column < asked.count; column++) {
        const uint64_t token = asked.first + column;
        for (uint32_t row = 0; row < w->slab.rows && w->peaks.second[column] > w->best[column];
             row++) {
            const double bound = ((double)w->sums[row][column] * w->gains[row] + w->margins[row]) *
                                     m->terms.gains[token] -
                                 w->costs[row] - m->terms.costs[token];
            pairs.columns[pairs.count] = column;
            pairs.rows[pairs.count] = row;
            pairs.count += bound > w->best[column] && row != w->peaks.likeliest[column];
            if (pairs.count == CG_BLOCK_COLUMNS)
                score_pairs(m, w, asked.first, &pairs);
        }
    }
    score_pairs(m, w, asked.first, &pairs);
}

// Leaves the best key of each of the `asked` tokens in the worker.
static void find_best(const max_sim *m, worker *w, cg_token_span span, cg_token_span asked)
{
    const cg_space_shape *shape = &m->job->shape;
    for (uint64_t column = 0; column < asked.count; column++)
        w->best[column] = -INFINITY;
    for (uint64_t done = 0; done < span.count; done += m->slab_rows) {
        w->slab = m->loops->as_floats(shape, cg_stored_row(m->job->rows, shape, span.first + done),
                                      cg_min(span.count - done, m->slab_rows), w->widened);
        bound_slab(m, w, asked);
        raise_best(m, w, asked);
    }
}

static bool wants(const cg_max_sim *job, uint64_t query, uint32_t slot)
{
    return cg_is_wanted(job->masks, job->first_masked + (uint32_t)query, slot);
}

// The tokens to multiply next: from this one's tile on, while their queries want the row.
static cg_token_span next_tokens(const max_sim *m, uint64_t query, uint64_t token, uint32_t slot)
{
    const cg_max_sim *job = m->job;
    const uint64_t first = cg_round_down(token, tile_tokens(m));
    const uint64_t most = cg_min(first + CG_BLOCK_COLUMNS, m->tokens);
    while (job->starts[query] < most && wants(job, query, slot))
        query++;
    return (cg_token_span){first,
                           cg_min(cg_round_up(job->starts[query], tile_tokens(m)), most) - first};
}

static void score_row(const max_sim *m, worker *w, uint32_t slot)
{
    const cg_max_sim *job = m->job;
    const cg_token_span span = job->spans[slot];
    cg_token_span asked = {0};
    for (uint64_t query = 0; query < job->query_count; query++) {
        const bool is_hit = span.count && wants(job, query, slot);
        double sum = 0;
        for (uint64_t token = job->starts[query]; is_hit && token < job->starts[query + 1];
             token++) {
            if (token >= asked.first + asked.count) {
                asked = next_tokens(m, query, token, slot);
                find_best(m, w, span, asked);
            }
            sum += w->best[token - asked.first];
        }
        float key = is_hit ? cg_max_sim_key(sum) : -INFINITY;
        // Another worker may have the same slot.
        __atomic_store(&job->keys[query * job->slots + slot], &key, __ATOMIC_RELAXED);
    }
}

static void score_piece(void *argument, uint64_t piece, unsigned worker_number)
{
    const max_sim *m = argument;
    worker *w = (void *)(m->workers + worker_number * m->worker_bytes);
    const uint64_t end = cg_min((piece + 1) * m->piece_places, m->places);
    for (uint64_t place = piece * m->piece_places; place < end; place++) {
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
    m.piece_places = cg_min(cg_div_ceil(PIECE_TOKENS, m.tokens + 1), m.places / 64 + 1);
    // A value takes several steps, one after another.
    cg_cpu_for_rows(cpu, cg_div_ceil(m.tokens, tile_tokens(&m)),
                    8 * tile_tokens(&m) * job->shape.ld, prepare_tile, &m);
    for (uint32_t query = 0; query < job->query_count; query++) {
        bool finite = true;
        bool blank = true;
        for (uint32_t token = job->starts[query]; token < job->starts[query + 1]; token++) {
            finite &= !m.faulty[token];
            blank &= m.squares[token] == 0 && job->shape.metric != CG_L2;
        }
        job->faults[query] = finite ? (blank ? CG_QUERY_BLANK : CG_QUERY_SOUND) : CG_QUERY_FAULTY;
    }
    cg_workers_run(cpu->workers, cg_div_ceil(m.places, m.piece_places), score_piece, &m);
}
