// One query's bounds on many rows' keys, for loops_body.h. Bound by memory: lanes run along a row's
// plane. Four rows go side by side, and share the query's loads. Then the sums cross lanes, so that
// each lane bounds a row.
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

INLINE void add_block(const uint8_t *lines, const uint64_t *offsets, const uint64_t *later,
                      const int8_t *query, words *sums)
{
    UNROLL
    for (uint64_t r = 0; r < ABREAST; r++) {
        __builtin_prefetch(lines + later[r]);
        UNROLL
        for (uint64_t i = 0; i < CG_PLANE_BLOCK; i += VECTOR_BYTES) {
            const words both = load_words(lines + offsets[r] + i);
            sums[r] =
                add_nibble_dots(sums[r], both & CG_LOW_NIBBLES, load_words(query + i),
                                both >> 4 & CG_LOW_NIBBLES, load_words(query + CG_PLANE_BLOCK + i));
        }
    }
}

// Each lane has some of the sum of the row whose number is its own, modulo four.
INLINE words plane_dots(plane_part part, uint64_t step, const uint64_t *offsets,
                        const uint64_t *later)
{
    if (!part.blocks)
        return (words){0};
    words sums[ABREAST] = {{0}};
    add_block(part.start, offsets, later, part.query, sums);
    UNROLL
    for (uint64_t r = 0; r < ABREAST; r++)
        if (part.lead_weight != 1)
            sums[r] *= part.lead_weight;
    for (uint64_t block = 1; block < part.blocks; block++)
        add_block(part.start + block * step, offsets, later, part.query + block * CG_CODE_BLOCK,
                  sums);
    return fold_pair(fold_pair(sums[0], sums[1], 1), fold_pair(sums[2], sums[3], 1), 2);
}

// This is cg_upper_bound in lanes.
INLINE vector upper_bounds(words dots, const cg_row_terms *terms, const uint32_t *slots,
                           const cg_query_rung *at, const float *centres)
{
    vector fields[ABREAST];
    UNROLL
    for (uint64_t r = 0; r < ABREAST; r++)
        fields[r] = load_every_fourth(terms, slots + r);
    trade_lanes(&fields[0], &fields[1], 1);
    trade_lanes(&fields[2], &fields[3], 1);
    trade_lanes(&fields[0], &fields[2], 2);
    trade_lanes(&fields[1], &fields[3], 2);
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
    const cg_row_terms *terms = rows->space->codes.columns[CG_TERMS_COLUMN];
    const plane_part high = part_of(&planes, CG_HIGH_PLANE, job.from.high, at.rung.high, job.query);
    const plane_part low = part_of(&planes, CG_LOW_PLANE, job.from.low, at.rung.low, job.query);
    const uint64_t lines = high.blocks + low.blocks;
    const uint64_t ahead =
        cg_min(PREFETCH_LINES / cg_max(lines, 1) + ABREAST, CG_LOOK_AHEAD - ABREAST);
    const uint64_t count = rows->count;
    for (uint64_t first = 0; first < count; first += LANES) {
        words dots[LANES / ABREAST] = {{0}};
        for (uint64_t i = 0; i < LANES && first + i < count; i += ABREAST) {
            const uint32_t *slots = rows->slots + first + i;
            uint64_t offsets[ABREAST];
            uint64_t later[ABREAST];
            UNROLL
            for (uint64_t r = 0; r < ABREAST; r++) {
                __builtin_prefetch(terms + slots[ahead + r]);
                offsets[r] = cg_plane_offset(&planes, slots[r]);
                later[r] = cg_plane_offset(&planes, slots[ahead + r]);
            }
            dots[i / ABREAST] = (plane_dots(high, planes.step, offsets, later) << 4) +
                                plane_dots(low, planes.step, offsets, later);
        }
        UNROLL
        for (uint32_t bit = ABREAST; bit < LANES; bit *= 2) {
            UNROLL
            for (uint64_t i = 0; i < LANES / bit / 2; i++)
                dots[i] = fold_pair(dots[2 * i], dots[2 * i + 1], bit);
        }
        if (job.from.high)
            dots[0] += load_words(job.carried + first);
        store_words(job.carried + first, dots[0]);
        const vector bounds = weighted_bounds(
            upper_bounds(dots[0], terms, rows->slots + first, &at, job.query->centres), job.weight);
        store(job.uppers + first, job.add ? load(job.uppers + first) + bounds : bounds);
    }
}

#endif
