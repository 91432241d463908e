// One query's bounds on many rows' keys, for loops_body.h. Bound by memory: lanes run along a row's
// plane. Several rows go side by side, and share the query's loads. Then the sums cross lanes, so
// that each lane bounds a row.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_PLANES_H
#define CG_KERNELS_INDEX_CPU_LOOPS_PLANES_H

#include "index/cpu/loops_types.h"

// Far enough ahead to cover a read from memory.
enum { PREFETCH_LINES = 64, ABREAST = CG_ROWS_ABREAST };

// Adds up pairs of lanes that differ in this bit. Those of `a` go where it is clear.
INLINE words fold_pair(words a, words b, uint32_t bit)
{
    vector first = (vector)a;
    vector second = (vector)b;
    trade_lanes(&first, &second, bit);
    return (words)first + (words)second;
}

// The blocks of a plane that a climb reads, and what each product counts for.
typedef struct plane_part {
    const uint8_t *start;
    uint64_t blocks;
    const int8_t *query;
    uint32_t lead_weight;
} plane_part;

INLINE plane_part part_of(const cg_planes *planes, cg_plane plane, uint64_t first, uint64_t end,
                          const cg_query_code *query)
{
    return (plane_part){planes->starts[plane] + first * planes->step, end - first,
                        query->codes + first * CG_CODE_BLOCK, first ? 1 : query->lead_weight};
}

// Where some rows' first lines are, and those to prefetch. Rows in a run lie line by line.
typedef struct row_places {
    uint64_t count;
    bool in_a_run;
    uint64_t offsets[ABREAST];
    uint64_t later[ABREAST];
} row_places;

INLINE void add_block(const uint8_t *lines, const row_places *rows, const int8_t *query,
                      words *sums)
{
    UNROLL
    for (uint64_t r = 0; r < rows->count; r++) {
        const uint64_t along = rows->in_a_run ? r * CG_PLANE_BLOCK : 0;
        const uint8_t *line = lines + rows->offsets[rows->in_a_run ? 0 : r] + along;
        __builtin_prefetch(lines + rows->later[rows->in_a_run ? 0 : r] + along);
        UNROLL
        for (uint64_t i = 0; i < CG_PLANE_BLOCK; i += VECTOR_BYTES) {
            const words both = load_words(line + i);
            sums[r] =
                add_nibble_dots(sums[r], both & CG_LOW_NIBBLES, load_words(query + i),
                                both >> 4 & CG_LOW_NIBBLES, load_words(query + CG_PLANE_BLOCK + i));
        }
    }
}

// Makes one vector of so many. Their numbers take the place of the lanes' bits from `bit` up.
INLINE words fold(words *sums, uint32_t count, uint32_t bit)
{
    UNROLL
    for (uint32_t step = 1; step < LANES; step *= 2) {
        UNROLL
        for (uint64_t i = 0; i < LANES / 2; i++)
            if (i < count / step / 2)
                sums[i] = fold_pair(sums[2 * i], sums[2 * i + 1], bit * step);
    }
    return sums[0];
}

// Each lane has some of the sum of the row whose number is its own, modulo the count.
INLINE words plane_dots(plane_part part, uint64_t step, const row_places *rows)
{
    if (!part.blocks)
        return (words){0};
    words sums[LANES];
    UNROLL
    for (uint64_t r = 0; r < rows->count; r++)
        sums[r] = (words){0};
    add_block(part.start, rows, part.query, sums);
    if (part.lead_weight != 1) {
        UNROLL
        for (uint64_t r = 0; r < rows->count; r++)
            sums[r] *= part.lead_weight;
    }
    for (uint64_t block = 1; block < part.blocks; block++)
        add_block(part.start + block * step, rows, part.query + block * CG_CODE_BLOCK, sums);
    return fold(sums, (uint32_t)rows->count, 1);
}

// What a climb reads of each row.
typedef struct reading {
    cg_planes planes;
    plane_part high;
    plane_part low;
    const cg_row_terms *terms;
    // How many rows ahead it prefetches.
    uint64_t ahead;
} reading;

INLINE words row_dots(const reading *read, const row_places *rows)
{
    return (plane_dots(read->high, read->planes.step, rows) << 4) +
           plane_dots(read->low, read->planes.step, rows);
}

// Of up to LANES rows.
INLINE words listed_dots(const reading *read, const uint32_t *slots, uint64_t count)
{
    words dots[LANES / ABREAST] = {{0}};
    for (uint64_t i = 0; i < LANES && i < count; i += ABREAST) {
        row_places rows = {.count = ABREAST};
        UNROLL
        for (uint64_t r = 0; r < ABREAST; r++) {
            const uint32_t later = slots[i + read->ahead + r];
            __builtin_prefetch(read->terms + later);
            rows.offsets[r] = cg_plane_offset(&read->planes, slots[i + r]);
            rows.later[r] = cg_plane_offset(&read->planes, later);
        }
        dots[i / ABREAST] = row_dots(read, &rows);
    }
    return fold(dots, LANES / ABREAST, ABREAST);
}

// Of LANES rows that follow each other in a group.
INLINE words run_dots(const reading *read, const uint32_t *slots)
{
    const uint32_t later = slots[CG_LOOK_AHEAD] / LANES * LANES;
    UNROLL
    for (uint64_t r = 0; r < LANES; r += ABREAST)
        __builtin_prefetch(read->terms + later + r);
    const row_places rows = {LANES,
                             true,
                             {cg_plane_offset(&read->planes, slots[0])},
                             {cg_plane_offset(&read->planes, later)}};
    return row_dots(read, &rows);
}

INLINE bool is_a_run(const reading *read, const uint32_t *slots)
{
    if (read->planes.step == CG_PLANE_BLOCK ? read->high.blocks + read->low.blocks > 0
                                            : slots[0] % CG_GROUP_SLOTS > CG_GROUP_SLOTS - LANES)
        return false;
    // As a float, a lane that differs is a NaN.
    const mask apart = load_words(slots) != lane_numbers() + slots[0];
    return lane_bits((vector)apart, splat(0)) == (1U << LANES) - 1;
}

INLINE void prefetch_rows(const reading *read, const uint32_t *slots, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) {
        const uint64_t offset = cg_plane_offset(&read->planes, slots[i]);
        for (uint64_t block = 0; block < read->high.blocks; block++)
            __builtin_prefetch(read->high.start + offset + block * read->planes.step);
        for (uint64_t block = 0; block < read->low.blocks; block++)
            __builtin_prefetch(read->low.start + offset + block * read->planes.step);
    }
}

// The terms of LANES rows, as a vector for each field.
INLINE void gather_terms(const cg_row_terms *terms, const uint32_t *slots, vector *fields)
{
    UNROLL
    for (uint64_t r = 0; r < ABREAST; r++)
        fields[r] = load_every_fourth(terms, slots + r);
    trade_lanes(&fields[0], &fields[1], 1);
    trade_lanes(&fields[2], &fields[3], 1);
    trade_lanes(&fields[0], &fields[2], 2);
    trade_lanes(&fields[1], &fields[3], 2);
}

// This is cg_upper_bound in lanes.
INLINE vector upper_bounds(words dots, const vector *fields, const cg_query_rung *at,
                           const float *centres)
{
    const vector scales = fields[0];
    const vector offsets = fields[1];
    const vector reaches = (vector)((words)fields[2] << 16);
    const vector errors =
        (vector)(cg_plane_of_all(at->rung) == CG_HIGH_PLANE ? (words)fields[3] & 0xFFFF0000U
                                                            : (words)fields[3] << 16);
    const cg_query_terms query = at->terms;
    const vector bounds =
        __builtin_convertvector((mask)(dots - at->excess), vector) * scales * query.scale +
        (query.share * offsets + (query.length * errors + query.error * reaches));
    return centres ? bounds + look_up(centres, (words)scales & 0xFFU) : bounds;
}

// All of a row's work is in one loop, so that memory is never left idle.
static CG_TARGET void climb(const cg_row_list *rows, const cg_climb *given)
{
    const cg_climb job = *given;
    const cg_query_rung at = job.query->at[job.level];
    const cg_planes planes = cg_planes_of(&rows->space->codes, rows->shape->dim);
    reading read = {planes, part_of(&planes, CG_HIGH_PLANE, job.from.high, at.rung.high, job.query),
                    part_of(&planes, CG_LOW_PLANE, job.from.low, at.rung.low, job.query),
                    .terms = rows->space->codes.columns[CG_TERMS_COLUMN]};
    const uint64_t lines = read.high.blocks + read.low.blocks;
    const uint64_t count = rows->count;
    read.ahead =
        cg_min(PREFETCH_LINES / (uint32_t)cg_max(lines, 1) + ABREAST, CG_LOOK_AHEAD - ABREAST);
    if (job.is_cold)
        prefetch_rows(&read, rows->slots, cg_min(count, read.ahead));
    for (uint64_t first = 0; first < count; first += LANES) {
        const uint32_t *slots = rows->slots + first;
        words dots = first + LANES <= count && is_a_run(&read, slots)
                         ? run_dots(&read, slots)
                         : listed_dots(&read, slots, count - first);
        if (job.from.high)
            dots += load_words(job.carried + first);
        store_words(job.carried + first, dots);
        vector fields[ABREAST];
        gather_terms(read.terms, slots, fields);
        const vector bounds =
            weighted_bounds(upper_bounds(dots, fields, &at, job.query->centres), job.weight);
        store(job.uppers + first, job.add ? load(job.uppers + first) + bounds : bounds);
    }
}

#endif
