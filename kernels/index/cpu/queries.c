#include "index/cpu/queries.h"

// The pieces of a query's own memory. `padded`, `centred` and `for_code` serve each part in turn.
typedef struct query_memory {
    double *values;
    float *padded;
    float *centred;
    uint8_t *for_code;
    int8_t *codes;
    cg_query_code *parts;
} query_memory;

static uint64_t code_bytes(const cg_part *part)
{
    return part->given_keys ? 0 : cg_code_length(part->shape.dim);
}

// Returns the bytes that one query takes.
static uint64_t lay_out(const cg_scorer *scorer, void *start, query_memory *memory)
{
    uint64_t all = 0;
    uint64_t longest = 0;
    for (uint32_t p = 0; p < scorer->part_count; p++) {
        all += code_bytes(&scorer->parts[p]);
        longest = cg_max(longest, code_bytes(&scorer->parts[p]));
    }
    cg_arena arena = cg_arena_at(start, CG_CACHE_LINE);
    CG_TAKE(&arena, memory->values, all);
    CG_TAKE(&arena, memory->padded, longest);
    CG_TAKE(&arena, memory->centred, longest);
    CG_TAKE(&arena, memory->for_code, longest);
    CG_TAKE(&arena, memory->codes, all);
    CG_TAKE(&arena, memory->parts, scorer->part_count);
    return arena.used;
}

uint64_t cg_query_bytes(const cg_scorer *scorer)
{
    query_memory unused;
    return lay_out(scorer, NULL, &unused);
}

// With no words, the lane is all zeros.
static void fill_lane(const cg_batch *batch, cg_lanes *lanes, uint64_t lane, const void *words,
                      uint64_t depth, cg_query_terms terms, int32_t excess)
{
    const uint64_t width = batch->scorer.loops->tile_columns;
    const uint64_t given = words ? depth : 0;
    uint32_t *place = lanes->words + lane / width * depth * width + lane % width;
    for (uint64_t k = given; k < depth; k++)
        place[k * width] = 0;
#pragma GCC unroll 4
    for (uint64_t k = 0; k < given; k++)
        memcpy(place + k * width, (const char *)words + k * sizeof *place, sizeof *place);
    lanes->terms.scale[lane] = terms.scale;
    lanes->terms.share[lane] = terms.share;
    lanes->terms.error[lane] = terms.error;
    lanes->terms.length[lane] = terms.length;
    lanes->terms.excess[lane] = excess;
}

static void clear_lanes(const cg_batch *batch, const cg_chunk *chunk, uint32_t lane)
{
    const cg_query_terms none = {0};
    for (uint32_t p = 0; p < batch->scorer.part_count; p++) {
        const cg_part *part = &batch->scorer.parts[p];
        if (chunk->code_lanes)
            fill_lane(batch, &chunk->code_lanes[p], lane, NULL,
                      cg_lane_words(chunk, true, code_bytes(part) / 4), none, 0);
        if (chunk->value_lanes)
            fill_lane(batch, &chunk->value_lanes[p], lane, NULL, cg_part_ld(part), none, 0);
    }
}

static bool is_prunable(const cg_batch *batch, const cg_exact_query *query)
{
    // Where no row has to be read, scoring is quicker than any bound.
    bool prunable = query->finite && query->reads_rows && batch->total_weight > 0 &&
                    batch->total_weight <= DBL_MAX;
    for (uint32_t p = 0; prunable && p < batch->scorer.part_count; p++) {
        const double weight = cg_weight_of(&batch->scorer, p);
        prunable = (weight == 0 || weight / batch->total_weight >= CG_LEAST_WEIGHT_SHARE) &&
                   (batch->scorer.parts[p].shape.metric == CG_COSINE ||
                    query->squares[p] <= CG_LONGEST_SQUARED);
    }
    return prunable;
}

static int32_t sum_of_codes(const int8_t *codes, uint64_t count)
{
    int32_t sum = 0;
    for (uint64_t block = 0; block < count; block += CG_CODE_BLOCK)
        for (uint64_t i = 0; i < CG_CODE_BLOCK; i++)
            sum += codes[block + i];
    return sum;
}

// What the codes of one part of a query are made from.
typedef struct coding {
    const cg_index_loops *loops;
    const cg_cpu_code *code;
    const cg_space_shape *shape;
    const cg_rest *rest;
    cg_measures measures;
    double mean_length;
    void *scratch;
} coding;

static cg_query_code encode_query(const coding *from, uint32_t limit, int8_t *codes)
{
    cg_measures measures = from->measures;
    from->code->encode_query(from->loops, from->rest, limit, &measures, codes, from->scratch);
    return (cg_query_code){
        codes, sum_of_codes(codes, cg_code_length(from->shape->dim)),
        cg_query_terms_of(
            from->shape->metric,
            &(cg_query_measures){measures, (float)from->rest->share, from->mean_length})};
}

// Goes from the finest code to one whose runs are light enough. `scratch` has four bytes a code.
static void fill_lane_in_runs(const cg_batch *batch, cg_lanes *lanes, uint32_t lane,
                              const coding *from, cg_query_code code, int8_t *scratch)
{
    const uint64_t words = cg_code_words(from->shape);
    uint64_t limit = CG_CODE_LIMIT;
    uint64_t heaviest = cg_max(cg_heaviest_run(code.codes, words), 1);
    do {
        limit = cg_min(limit * CG_RUN_WEIGHT / heaviest, from->loops->tile_code_limit);
        code = encode_query(from, (uint32_t)limit, scratch);
        heaviest = cg_heaviest_run(code.codes, words);
    } while (heaviest > CG_RUN_WEIGHT);
    int8_t *runs = scratch + 4 * words;
    cg_lay_out_runs(code.codes, words, runs);
    fill_lane(batch, lanes, lane, runs, cg_words_in_runs(words), code.terms, 0);
}

// Returns the part of its keys that its bounds leave out.
static cg_constant prepare_part(const cg_batch *batch, const cg_chunk *chunk, uint32_t lane,
                                uint32_t p, const query_memory *memory)
{
    const cg_index_loops *loops = batch->scorer.loops;
    const cg_exact_query *query = &batch->queries[chunk->first + lane].exact;
    const cg_part *part = &batch->scorer.parts[p];
    const cg_space_shape *shape = &part->shape;
    const cg_space_view *space = &batch->scorer.view->spaces[part->space];
    const cg_codebook *codebook = space->codes.codebook;
    const double mean_length = sqrt(codebook->mean_squares);
    memset(memory->padded + shape->dim, 0, (shape->ld - shape->dim) * sizeof(float));
    memcpy(memory->padded, part->queries + query->number * part->query_ld,
           shape->dim * sizeof(float));
    cg_rest rest = {.values = memory->padded,
                    .storage = CG_STORAGE_F32,
                    .ld = shape->ld,
                    .factor = cg_unit_factor(shape->metric, query->squares[p]),
                    .mean = codebook->mean};
    const cg_measures whole = loops->measure(&rest);
    const float share = cg_share_of(shape->metric, whole.along_mean, codebook->mean_squares);
    rest.share = (double)share;
    cg_measures measures = loops->measure(&rest);

    if (chunk->plan != CG_PLAN_PRODUCT) {
        const coding from = {loops,    cg_code_of(space), shape,           &rest,
                             measures, mean_length,       memory->for_code};
        const bool shares_code = chunk->code_lanes && !chunk->in_runs;
        const cg_query_code code = encode_query(
            &from, shares_code ? loops->tile_code_limit : CG_CODE_LIMIT, memory->codes);
        memory->parts[p] = code;
        if (shares_code)
            fill_lane(batch, &chunk->code_lanes[p], lane, code.codes, cg_code_words(shape),
                      code.terms, loops->tile_flip ? 0 : 128 * code.sum);
        else if (chunk->code_lanes)
            fill_lane_in_runs(batch, &chunk->code_lanes[p], lane, &from, code,
                              (int8_t *)memory->centred);
    }
    if (chunk->value_lanes) {
        // The values stand for themselves, and the product's rounding takes the place of an error.
        loops->centre(&rest, 0, shape->ld, 1, memory->centred);
        measures.scale = 1;
        measures.fine_error =
            measures.length * cg_sum_error((uint32_t)cg_min(shape->ld, CG_TILE_DEPTH) +
                                           shape->ld / CG_TILE_DEPTH + 1);
        fill_lane(
            batch, &chunk->value_lanes[p], lane, memory->centred, shape->ld,
            cg_query_terms_of(shape->metric, &(cg_query_measures){measures, share, mean_length}),
            0);
    }
    return cg_constant_of(shape->metric, whole.along_mean, measures.length * measures.length,
                          whole.length * mean_length, CG_WIDE_ERROR);
}

static query_memory memory_of(const cg_batch *batch, uint32_t number)
{
    query_memory memory;
    lay_out(&batch->scorer, batch->query_memory + number * cg_query_bytes(&batch->scorer), &memory);
    return memory;
}

static void prepare_query(const cg_batch *batch, const cg_chunk *chunk, uint32_t lane,
                          query_memory memory)
{
    cg_pruned_query *query = &batch->queries[chunk->first + lane];
    query->prunable =
        chunk->plan != CG_PLAN_DIRECT && query->exact.has_hits && is_prunable(batch, &query->exact);
    query->refines = query->prunable && chunk->in_runs;
    query->codes = memory.parts;
    query->constant = (cg_constant){0, CG_UNDERFLOW};
    atomic_init(&query->threshold, query->exact.has_hits ? -INFINITY : NAN);
    if (!query->prunable) {
        clear_lanes(batch, chunk, lane);
        return;
    }
    for (uint32_t p = 0; p < batch->scorer.part_count; p++) {
        if (batch->scorer.parts[p].given_keys) {
            query->refines = false;
            continue;
        }
        const cg_constant constant = prepare_part(batch, chunk, lane, p, &memory);
        const double weight = cg_weight_of(&batch->scorer, p) / batch->total_weight;
        query->constant.value += weight * constant.value;
        query->constant.slack += weight * constant.slack;
        memory.codes += code_bytes(&batch->scorer.parts[p]);
    }
    cg_raise_threshold(batch, query, batch->job->least_key);
}

void cg_prepare_queries(const cg_batch *batch, const cg_chunk *chunk, uint32_t lane, uint32_t end)
{
    while (lane < cg_min(end, chunk->count)) {
        const uint32_t count = (uint32_t)cg_min(cg_min(end, chunk->count) - lane, CG_TEAM_QUERIES);
        cg_exact_query *queries[CG_TEAM_QUERIES];
        query_memory memory[CG_TEAM_QUERIES];
        for (uint32_t q = 0; q < count; q++) {
            const uint32_t number = chunk->first + lane + q;
            memory[q] = memory_of(batch, number);
            queries[q] = &batch->queries[number].exact;
            queries[q]->number = batch->first_query + number;
            queries[q]->values = memory[q].values;
        }
        cg_load_queries(&batch->scorer, queries, count);
        for (uint32_t q = 0; q < count; q++)
            prepare_query(batch, chunk, lane++, memory[q]);
    }
    for (; lane < end && (chunk->code_lanes || chunk->value_lanes); lane++)
        clear_lanes(batch, chunk, lane);
}

void cg_raise_threshold(const cg_batch *batch, cg_pruned_query *query, float key)
{
    // A key that is lower, before it is rounded, may still round to infinity or to a denormal.
    const double lowest = (fmin((double)key, (double)FLT_MAX) - 0x1p-148) / batch->total_weight;
    if (!query->prunable || !(fabs(lowest) <= DBL_MAX))
        return;
    const float threshold = fminf(cg_threshold_for(lowest, query->constant), FLT_MAX);
    float seen = cg_threshold_of(query);
    while (seen < threshold &&
           !atomic_compare_exchange_weak_explicit(&query->threshold, &seen, threshold,
                                                  memory_order_relaxed, memory_order_relaxed))
        ;
}

float cg_tie_threshold(const cg_batch *batch, const cg_pruned_query *query, float key)
{
    const double halfway =
        ((double)key + (double)nextafterf(key, INFINITY)) / 2 / batch->total_weight;
    const double gap =
        halfway - fabs(halfway) * CG_WIDE_ERROR - query->constant.value - query->constant.slack;
    return fabs(gap) <= (double)FLT_MAX / 2 ? (float)(gap - fabs(gap) * 0x1p-22) : -INFINITY;
}
