#include "index/cpu/queries.h"

#include "index/cpu/query_code.h"

// The pieces of a query's own memory. `padded` and `scratch` serve each part in turn, and the
// others hold all the parts end to end.
typedef struct query_memory {
    double *values;
    float *padded;
    float *scratch;
    int8_t *codes;
    // With a basis: the rest at unit length, its products, and the terms of the centres.
    float *units;
    float *products;
    float *centres;
    cg_query_code *parts;
} query_memory;

enum { CENTRE_TERMS = CG_MOST_CENTRES + 1 };

static uint64_t code_bytes(const cg_part *part)
{
    return part->given_keys ? 0 : cg_code_length(part->shape.dim);
}

static uint64_t most_products(const cg_part *part)
{
    return cg_max(code_bytes(part), CENTRE_TERMS);
}

static void skip_part(query_memory *memory, const cg_part *part)
{
    memory->codes += code_bytes(part);
    memory->units += code_bytes(part);
    memory->products += most_products(part);
    memory->centres += CENTRE_TERMS;
    memory->parts++;
}

// Returns the bytes that one query takes.
static uint64_t lay_out(const cg_scorer *scorer, void *start, query_memory *memory)
{
    uint64_t all = 0;
    uint64_t products = 0;
    uint64_t longest = 0;
    for (uint32_t p = 0; p < scorer->part_count; p++) {
        all += code_bytes(&scorer->parts[p]);
        products += most_products(&scorer->parts[p]);
        longest = cg_max(longest, code_bytes(&scorer->parts[p]));
    }
    cg_arena arena = cg_arena_at(start, CG_CACHE_LINE);
    CG_TAKE(&arena, memory->values, all);
    CG_TAKE(&arena, memory->padded, longest);
    CG_TAKE(&arena, memory->scratch, longest);
    CG_TAKE(&arena, memory->codes, all);
    CG_TAKE(&arena, memory->parts, scorer->part_count);
    CG_TAKE(&arena, memory->units, all);
    CG_TAKE(&arena, memory->products, products);
    CG_TAKE(&arena, memory->centres, scorer->part_count * CENTRE_TERMS);
    return arena.used;
}

uint64_t cg_query_bytes(const cg_scorer *scorer)
{
    query_memory unused;
    return lay_out(scorer, NULL, &unused);
}

static query_memory memory_of(const cg_batch *batch, uint32_t number)
{
    query_memory memory;
    char *start = batch->query_memory + number * batch->query_bytes;
    if (!start)
        __builtin_unreachable();
    lay_out(&batch->scorer, start, &memory);
    return memory;
}

// NULL for a part with given keys.
static const cg_codes *codes_of(const cg_batch *batch, const cg_part *part)
{
    return part->given_keys ? NULL : &batch->scorer.view->spaces[part->space].codes;
}

static uint32_t basis_rows_of(const cg_batch *batch, const cg_chunk *chunk, const cg_part *part)
{
    const bool uses_codes = chunk->plan == CG_PLAN_COARSE || chunk->plan == CG_PLAN_FINE;
    return uses_codes && !part->given_keys ? codes_of(batch, part)->basis_rows : 0;
}

static void clear_lanes(const cg_batch *batch, const cg_chunk *chunk, uint32_t lane)
{
    const cg_index_loops *loops = batch->scorer.loops;
    const cg_query_terms none = {0};
    for (uint32_t p = 0; p < batch->scorer.part_count; p++) {
        const cg_part *part = &batch->scorer.parts[p];
        if (chunk->value_lanes) {
            cg_fill_lane(loops, &chunk->value_lanes[p], lane, NULL, cg_part_ld(part));
            cg_set_lane_terms(&chunk->value_lanes[p].terms[CG_TOP_LEVEL], lane, none, 0);
        }
        if (!chunk->code_lanes || part->given_keys)
            continue;
        cg_lanes *lanes = &chunk->code_lanes[p];
        cg_fill_lane(loops, lanes, lane, NULL, cg_lane_words(chunk, true, code_bytes(part) / 4));
        for (uint32_t level = 0; level < CG_LEVELS; level++)
            cg_set_lane_terms(&lanes->terms[level], lane, none, 0);
        const cg_codes *codes = codes_of(batch, part);
        for (uint32_t centre = 0; cg_has_centres(codes) && centre <= codes->basis_rows; centre++)
            lanes->centres[centre][lane] = 0;
    }
}

// With axes, a row's code can stand for 25 times its length. Its product with the query's is
// rounded by itself here, and must not overflow.
static bool is_short_enough(const cg_batch *batch, const cg_part *part, double squares)
{
    const cg_codes *codes = codes_of(batch, part);
    if (!codes || !cg_has_axes(codes))
        return squares <= CG_LONGEST_SQUARED;
    const cg_codebook *codebook = codes->codebook;
    return fmax(squares, codebook->mean_squares) <= CG_LONGEST_SQUARED / 100;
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
                    is_short_enough(batch, &batch->scorer.parts[p], query->squares[p]));
    }
    return prunable;
}

// Takes the mean off one part of a query, and gives the part of its keys that its bounds leave out.
static cg_coding centre_part(const cg_batch *batch, const cg_exact_query *query, uint32_t p,
                             const query_memory *memory, cg_constant *constant)
{
    const cg_index_loops *loops = batch->scorer.loops;
    const cg_part *part = &batch->scorer.parts[p];
    const cg_space_shape *shape = &part->shape;
    const cg_codes *codes = &batch->scorer.view->spaces[part->space].codes;
    const cg_codebook *codebook = codes->codebook;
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
    measures.reach = measures.length;
    *constant = cg_constant_of(shape->metric, whole.along_mean, measures.length * measures.length,
                               whole.length * mean_length, CG_WIDE_ERROR);
    return (cg_coding){.loops = loops,
                       .shape = shape,
                       .codes = codes,
                       .rest = rest,
                       .measures = {measures, share, mean_length},
                       .products = memory->products,
                       .scratch = (int8_t *)memory->scratch};
}

// At unit length, no product with a basis can overflow, or lose a tiny query.
static void make_units(const cg_batch *batch, const cg_chunk *chunk, const cg_pruned_query *query,
                       query_memory memory)
{
    const cg_part *parts = batch->scorer.parts;
    for (uint32_t p = 0; p < batch->scorer.part_count; skip_part(&memory, &parts[p++])) {
        if (!basis_rows_of(batch, chunk, &parts[p]))
            continue;
        if (!query->prunable) {
            memset(memory.units, 0, parts[p].shape.ld * sizeof(float));
            continue;
        }
        cg_constant unused;
        const cg_coding from = centre_part(batch, &query->exact, p, &memory, &unused);
        const double length = from.measures.code.length;
        from.loops->centre(&from.rest, 0, from.shape->ld, length > 0 ? 1 / length : 0,
                           memory.units);
    }
}

void cg_load_lanes(const cg_batch *batch, cg_lane_range lanes)
{
    const cg_chunk *chunk = lanes.chunk;
    const uint32_t end = chunk->first + (uint32_t)cg_min(lanes.end, chunk->count);
    for (uint32_t first = chunk->first + lanes.first; first < end; first += CG_TEAM_QUERIES) {
        const uint32_t count = (uint32_t)cg_min(end - first, CG_TEAM_QUERIES);
        cg_exact_query *queries[CG_TEAM_QUERIES];
        for (uint32_t q = 0; q < count; q++) {
            queries[q] = &batch->queries[first + q].exact;
            queries[q]->number = batch->first_query + first + q;
            queries[q]->values = memory_of(batch, first + q).values;
        }
        cg_load_queries(&batch->scorer, queries, count);
        for (uint32_t q = 0; q < count; q++) {
            cg_pruned_query *query = &batch->queries[first + q];
            query->prunable = chunk->plan != CG_PLAN_DIRECT && query->exact.has_hits &&
                              is_prunable(batch, &query->exact);
            if (batch->ladder.basis_values)
                make_units(batch, chunk, query, memory_of(batch, first + q));
        }
    }
}

void cg_turn_chunk(const cg_batch *batch, const cg_chunk *chunk, uint64_t piece, uint64_t pieces)
{
    const uint64_t ld = batch->query_bytes / sizeof(float);
    query_memory memory = memory_of(batch, chunk->first);
    const cg_part *parts = batch->scorer.parts;
    for (const cg_part *part = parts; part < parts + batch->scorer.part_count;
         skip_part(&memory, part++)) {
        // No two pieces write one cache line.
        const uint64_t rows = basis_rows_of(batch, chunk, part);
        const uint64_t each = cg_round_up(cg_div_ceil(rows, pieces), CG_CACHE_LINE / sizeof(float));
        const uint64_t first = piece * each;
        if (first >= rows)
            continue;
        const uint32_t dim = part->shape.dim;
        const cg_operand units = {.data = memory.units, .rows = chunk->count, .ld = ld};
        const cg_operand basis = {
            .data = cg_basis_vector(codes_of(batch, part)->basis, dim, (uint32_t)first),
            .rows = cg_min(rows - first, each),
            .ld = cg_code_length(dim)};
        batch->cpu->simd->dots(&units, &basis, dim, memory.products + first, ld, NULL);
    }
}

// The values stand for themselves, and the product's rounding takes the place of an error.
static void fill_value_lane(const cg_coding *from, cg_lanes *lanes, uint32_t lane, float *centred)
{
    const uint32_t ld = from->shape->ld;
    cg_query_measures measures = from->measures;
    from->loops->centre(&from->rest, 0, ld, 1, centred);
    measures.code.scale = 1;
    measures.code.fine_error =
        measures.code.length *
        cg_sum_error((uint32_t)cg_min(ld, CG_TILE_DEPTH) + ld / CG_TILE_DEPTH + 1);
    cg_fill_lane(from->loops, lanes, lane, centred, ld);
    cg_set_lane_terms(&lanes->terms[CG_TOP_LEVEL], lane,
                      cg_query_terms_of(from->shape->metric, &measures), 0);
}

static void code_query(const cg_batch *batch, const cg_chunk *chunk, uint32_t lane)
{
    cg_pruned_query *query = &batch->queries[chunk->first + lane];
    query_memory memory = memory_of(batch, chunk->first + lane);
    query->refines = query->prunable && chunk->refines;
    query->codes = memory.parts;
    query->constant = (cg_constant){0, CG_UNDERFLOW};
    atomic_init(&query->threshold, query->exact.has_hits ? -INFINITY : NAN);
    if (!query->prunable) {
        clear_lanes(batch, chunk, lane);
        return;
    }
    const cg_part *parts = batch->scorer.parts;
    for (uint32_t p = 0; p < batch->scorer.part_count; skip_part(&memory, &parts[p++])) {
        if (parts[p].given_keys)
            continue;
        cg_constant constant;
        const cg_coding from = centre_part(batch, &query->exact, p, &memory, &constant);
        if (chunk->plan != CG_PLAN_PRODUCT)
            cg_code_query(&from, chunk, p, lane, memory.codes, memory.centres, memory.parts);
        if (chunk->value_lanes)
            fill_value_lane(&from, &chunk->value_lanes[p], lane, memory.scratch);
        const double weight = cg_weight_of(&batch->scorer, p) / batch->total_weight;
        query->constant.value += weight * constant.value;
        query->constant.slack += weight * constant.slack;
    }
    cg_raise_threshold(batch, query, batch->job->least_key);
}

void cg_code_lanes(const cg_batch *batch, cg_lane_range lanes)
{
    const cg_chunk *chunk = lanes.chunk;
    uint32_t lane = lanes.first;
    for (; lane < cg_min(lanes.end, chunk->count); lane++)
        code_query(batch, chunk, lane);
    for (; lane < lanes.end && (chunk->code_lanes || chunk->value_lanes); lane++)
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
