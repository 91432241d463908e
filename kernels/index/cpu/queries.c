// Turns a query into what scans need: codes, centred values, the terms of its bounds, a threshold.
#include "index/cpu/pruning.h"

// A smaller share of the total weight could underflow in fp32.
#define LEAST_WEIGHT 0x1p-60
#define FINEST_LIMIT 127

// The pieces of a query's own memory. `padded`, `centred` and `planes` serve each part in turn.
typedef struct query_memory {
    double *values;
    float *padded;
    float *centred;
    uint8_t *planes;
    int8_t *codes;
    cg_query_code *parts;
} query_memory;

static uint64_t code_bytes(const cg_part *part)
{
    return part->given_keys ? 0 : 2 * cg_plane_bytes(&part->shape);
}

static void count_codes(const cg_scorer *scorer, uint64_t *all, uint64_t *longest)
{
    *all = *longest = 0;
    for (uint32_t p = 0; p < scorer->part_count; p++) {
        *all += code_bytes(&scorer->parts[p]);
        *longest = cg_max(*longest, code_bytes(&scorer->parts[p]));
    }
}

uint64_t cg_query_bytes(const cg_scorer *scorer)
{
    uint64_t all;
    uint64_t longest;
    count_codes(scorer, &all, &longest);
    return all * (sizeof(double) + 1) + longest * (2 * sizeof(float) + 1) +
           cg_round_up(scorer->part_count * sizeof(cg_query_code), 64);
}

static query_memory memory_of(const cg_wave *wave, uint64_t number)
{
    uint64_t all;
    uint64_t longest;
    count_codes(&wave->scorer, &all, &longest);
    query_memory memory;
    memory.values = (double *)(wave->query_memory + number * cg_query_bytes(&wave->scorer));
    memory.padded = (float *)(memory.values + all);
    memory.centred = memory.padded + longest;
    memory.planes = (uint8_t *)(memory.centred + longest);
    memory.codes = (int8_t *)(memory.planes + longest);
    memory.parts = (cg_query_code *)(memory.codes + all);
    return memory;
}

// With no words, the lane is all zeros.
static void fill_lane(const cg_wave *wave, cg_lanes *lanes, uint64_t lane, const void *words,
                      uint64_t depth, cg_query_terms terms, int32_t excess)
{
    const uint64_t width = wave->scorer.loops->tile_columns;
    uint32_t *place = lanes->words + lane / width * depth * width + lane % width;
    for (uint64_t k = 0; k < depth; k++) {
        uint32_t word = 0;
        if (words)
            memcpy(&word, (const char *)words + k * sizeof word, sizeof word);
        place[k * width] = word;
    }
    lanes->terms.scale[lane] = terms.scale;
    lanes->terms.share[lane] = terms.share;
    lanes->terms.error[lane] = terms.error;
    lanes->terms.length[lane] = terms.length;
    lanes->terms.excess[lane] = excess;
}

static void clear_lanes(const cg_wave *wave, const cg_chunk *chunk, uint32_t lane)
{
    const cg_query_terms none = {0};
    for (uint32_t p = 0; p < wave->scorer.part_count; p++) {
        const cg_part *part = &wave->scorer.parts[p];
        if (chunk->code_lanes)
            fill_lane(wave, &chunk->code_lanes[p], lane, NULL,
                      cg_lane_words(chunk, true, code_bytes(part) / 4), none, 0);
        if (chunk->value_lanes)
            fill_lane(wave, &chunk->value_lanes[p], lane, NULL, cg_part_ld(part), none, 0);
    }
}

static bool is_prunable(const cg_wave *wave, const cg_exact_query *query)
{
    bool prunable = query->finite && wave->total_weight > 0 && wave->total_weight <= DBL_MAX;
    for (uint32_t p = 0; prunable && p < wave->scorer.part_count; p++) {
        const double weight = cg_weight_of(&wave->scorer, p);
        prunable = (weight == 0 || weight / wave->total_weight >= LEAST_WEIGHT) &&
                   (wave->scorer.parts[p].shape.metric == CG_COSINE ||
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
    const cg_space_shape *shape;
    const cg_rest *rest;
    cg_measures measures;
    double mean_length;
    uint8_t *planes;
} coding;

static cg_query_code encode_query(const coding *from, uint32_t limit, int8_t *codes)
{
    const uint64_t bytes = cg_plane_bytes(from->shape);
    cg_measures measures = from->measures;
    from->loops->encode(from->rest, limit, &measures, from->planes, from->planes + bytes);
    from->loops->unpack(from->planes, from->planes + bytes, bytes, 0x80, codes);
    return (cg_query_code){codes, sum_of_codes(codes, 2 * bytes),
                           cg_query_terms_of(from->shape->metric, &measures,
                                             (float)from->rest->share, from->mean_length)};
}

// Goes from the finest code to one whose runs are light enough. `scratch` has four bytes a code.
static void fill_lane_in_runs(const cg_wave *wave, cg_lanes *lanes, uint32_t lane,
                              const coding *from, cg_query_code code, int8_t *scratch)
{
    const uint64_t words = cg_plane_bytes(from->shape) / 2;
    uint64_t limit = FINEST_LIMIT;
    uint64_t heaviest = cg_max(cg_heaviest_run(code.codes, words), 1);
    do {
        limit = cg_min(limit * CG_RUN_WEIGHT / heaviest, from->loops->tile_code_limit);
        code = encode_query(from, (uint32_t)limit, scratch);
        heaviest = cg_heaviest_run(code.codes, words);
    } while (heaviest > CG_RUN_WEIGHT);
    int8_t *runs = scratch + 4 * words;
    cg_lay_out_runs(code.codes, words, runs);
    fill_lane(wave, lanes, lane, runs, cg_words_in_runs(words), code.terms, 0);
}

// Returns the part of its keys that its bounds leave out.
static cg_constant prepare_part(const cg_wave *wave, const cg_chunk *chunk, uint32_t lane,
                                uint32_t p, const query_memory *memory)
{
    const cg_index_loops *loops = wave->scorer.loops;
    const cg_exact_query *query = &wave->queries[chunk->first + lane].exact;
    const cg_part *part = &wave->scorer.parts[p];
    const cg_space_shape *shape = &part->shape;
    const cg_codebook *codebook = wave->scorer.view->spaces[part->space].codes.codebook;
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
        const coding from = {loops, shape, &rest, measures, mean_length, memory->planes};
        const bool shares_code = chunk->code_lanes && !chunk->in_runs;
        const cg_query_code code =
            encode_query(&from, shares_code ? loops->tile_code_limit : FINEST_LIMIT, memory->codes);
        memory->parts[p] = code;
        if (shares_code)
            fill_lane(wave, &chunk->code_lanes[p], lane, code.codes, cg_plane_bytes(shape) / 2,
                      code.terms, loops->tile_flip ? 0 : 128 * code.sum);
        else if (chunk->code_lanes)
            fill_lane_in_runs(wave, &chunk->code_lanes[p], lane, &from, code,
                              (int8_t *)memory->centred);
    }
    if (chunk->value_lanes) {
        // The values stand for themselves, and the product's rounding takes the place of an error.
        loops->centre(&rest, 0, shape->ld, 1, memory->centred);
        measures.scale = 1;
        measures.fine_error =
            measures.length * cg_sum_error((uint32_t)cg_min(shape->ld, CG_TILE_DEPTH) +
                                           shape->ld / CG_TILE_DEPTH + 1);
        fill_lane(wave, &chunk->value_lanes[p], lane, memory->centred, shape->ld,
                  cg_query_terms_of(shape->metric, &measures, share, mean_length), 0);
    }
    return cg_constant_of(shape->metric, whole.along_mean, measures.length * measures.length,
                          whole.length * mean_length, CG_WIDE_ERROR);
}

void cg_prepare_query(const cg_wave *wave, const cg_chunk *chunk, uint32_t lane)
{
    if (lane >= chunk->count) {
        clear_lanes(wave, chunk, lane);
        return;
    }
    const uint32_t number = chunk->first + lane;
    cg_pruned_query *query = &wave->queries[number];
    query_memory memory = memory_of(wave, number);
    cg_load_query(&wave->scorer, wave->first_query + number, memory.values, &query->exact);
    query->prunable = chunk->plan != CG_PLAN_DIRECT && is_prunable(wave, &query->exact);
    query->looks_again = query->prunable && chunk->in_runs;
    query->codes = memory.parts;
    query->constant = (cg_constant){0, CG_UNDERFLOW};
    atomic_init(&query->threshold, query->exact.finite ? -INFINITY : NAN);
    if (!query->prunable) {
        clear_lanes(wave, chunk, lane);
        return;
    }
    for (uint32_t p = 0; p < wave->scorer.part_count; p++) {
        if (wave->scorer.parts[p].given_keys) {
            query->looks_again = false;
            continue;
        }
        const cg_constant constant = prepare_part(wave, chunk, lane, p, &memory);
        const double weight = cg_weight_of(&wave->scorer, p) / wave->total_weight;
        query->constant.value += weight * constant.value;
        query->constant.slack += weight * constant.slack;
        memory.codes += code_bytes(&wave->scorer.parts[p]);
    }
    cg_raise_threshold(wave, query, wave->job->least_key);
}

void cg_raise_threshold(const cg_wave *wave, cg_pruned_query *query, float key)
{
    // A key that is lower, before it is rounded, may still round to infinity or to a denormal.
    const double lowest = (fmin((double)key, (double)FLT_MAX) - 0x1p-148) / wave->total_weight;
    if (!query->prunable || !(fabs(lowest) <= DBL_MAX))
        return;
    const float threshold = fminf(cg_threshold_for(lowest, query->constant), FLT_MAX);
    float seen = cg_threshold_of(query);
    while (seen < threshold &&
           !atomic_compare_exchange_weak_explicit(&query->threshold, &seen, threshold,
                                                  memory_order_relaxed, memory_order_relaxed))
        ;
}

float cg_tie_threshold(const cg_wave *wave, const cg_pruned_query *query, float key)
{
    const double halfway =
        ((double)key + (double)nextafterf(key, INFINITY)) / 2 / wave->total_weight;
    const double gap =
        halfway - fabs(halfway) * CG_WIDE_ERROR - query->constant.value - query->constant.slack;
    return fabs(gap) <= (double)FLT_MAX / 2 ? (float)(gap - fabs(gap) * 0x1p-22) : -INFINITY;
}
