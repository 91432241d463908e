// One query's bounds on many rows' keys, for loops_body.h. Bound by memory: lanes run along a row's
// plane. Four rows go side by side, and share the query's loads and the sums across lanes.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_PLANES_H
#define CG_KERNELS_INDEX_CPU_LOOPS_PLANES_H

#include "index/cpu/loops_types.h"
#include "index/cpu/rotated.h"

// Far enough ahead to cover a read from memory.
enum { PREFETCH_BYTES = 4096, ABREAST = CG_ROWS_ABREAST };

// A lane for each of the rows that go side by side.
typedef float row_floats __attribute__((vector_size(ABREAST * 4)));
typedef int32_t row_numbers __attribute__((vector_size(ABREAST * 4)));
typedef uint32_t row_words __attribute__((vector_size(ABREAST * 4)));

// Adds up pairs of lanes that differ in this bit. Those of `a` go where it is clear.
INLINE words fold_pair(words a, words b, uint32_t bit)
{
    const mask set = (lane_numbers() & bit) != 0;
    return (words)choose(set, (vector)b, (vector)a) +
           (words)swap_lanes(choose(set, (vector)a, (vector)b), bit);
}

INLINE row_words plane_dots(const uint8_t *plane, uint64_t bytes, const uint32_t *slots,
                            const uint32_t *later, const int8_t *query)
{
    words sums[ABREAST] = {{0}};
    for (uint64_t block = 0; block < bytes; block += CG_PLANE_BLOCK) {
        UNROLL
        for (uint64_t r = 0; r < ABREAST; r++) {
            __builtin_prefetch(plane + later[r] * bytes + block);
            UNROLL
            for (uint64_t i = 0; i < CG_PLANE_BLOCK; i += VECTOR_BYTES) {
                const words both = load_words(plane + slots[r] * bytes + block + i);
                const int8_t *codes = query + 2 * block + i;
                sums[r] =
                    add_nibble_dots(sums[r], both & CG_LOW_NIBBLES, load_words(codes),
                                    both >> 4 & CG_LOW_NIBBLES, load_words(codes + CG_PLANE_BLOCK));
            }
        }
    }
    words all = fold_pair(fold_pair(sums[0], sums[1], 1), fold_pair(sums[2], sums[3], 1), 2);
    UNROLL
    for (uint32_t bit = ABREAST; bit < LANES; bit *= 2)
        all += (words)swap_lanes((vector)all, bit);
    return (row_words){all[0], all[1], all[2], all[3]};
}

// This is cg_upper_bound in lanes.
INLINE row_floats upper_bounds(row_words dots, const cg_row_terms *terms, const uint32_t *slots,
                               bool coarse, cg_query_terms query)
{
    const cg_row_terms *a = terms + slots[0];
    const cg_row_terms *b = terms + slots[1];
    const cg_row_terms *c = terms + slots[2];
    const cg_row_terms *d = terms + slots[3];
    const row_floats scales = {a->scale, b->scale, c->scale, d->scale};
    const row_floats offsets = {a->offset, b->offset, c->offset, d->offset};
    const row_floats lengths =
        (row_floats)((row_words){a->lengths, b->lengths, c->lengths, d->lengths} << 16);
    const row_words both = {a->errors, b->errors, c->errors, d->errors};
    const row_floats errors = (row_floats)(coarse ? both & 0xFFFF0000U : both << 16);
    return __builtin_convertvector((row_numbers)dots, row_floats) * scales * query.scale +
           (query.share * offsets + (query.length * errors + query.error * lengths));
}

// All of a row's work is in one loop, so that memory is never left idle.
INLINE void scan_rows(const cg_row_list *rows, bool coarse, cg_query_code query, float weight,
                      float promising, uint32_t *dots, float *uppers)
{
    const cg_codes codes = rows->space->codes;
    const cg_row_terms *terms = codes.columns[CG_TERMS_COLUMN];
    const uint64_t count = rows->count;
    const uint64_t bytes = cg_plane_bytes(rows->shape->dim);
    const uint64_t ahead = cg_min(PREFETCH_BYTES / bytes + ABREAST, CG_LOOK_AHEAD - ABREAST);
    const uint32_t eights = 8 * (uint32_t)query.sum;
    const uint32_t *slots = rows->slots;
    for (uint64_t i = 0; i < count; i += ABREAST, slots += ABREAST) {
        UNROLL
        for (uint64_t r = 0; r < ABREAST; r++)
            __builtin_prefetch(terms + slots[ahead + r]);
        row_words sums = plane_dots(codes.columns[coarse ? CG_HIGH_PLANE : CG_LOW_PLANE], bytes,
                                    slots, slots + ahead, query.codes);
        // `dots` has the sums with codes whose low nibble is 0, where a coarse code has 8.
        row_words high = 16 * (sums - eights);
        if (coarse)
            memcpy(dots + i, &high, sizeof high);
        else
            memcpy(&high, dots + i, sizeof high);
        sums = coarse ? high + eights : high + sums;
        row_floats bounds;
        memcpy(&bounds, uppers + i, sizeof bounds);
        bounds += weight * upper_bounds(sums, terms, slots, coarse, query.terms);
        memcpy(uppers + i, &bounds, sizeof bounds);
        if (!coarse)
            continue;
        UNROLL
        for (uint64_t r = 0; r < ABREAST; r++)
            if (__builtin_expect(bounds[r] >= promising, 0))
                for (uint64_t at = 0; at < bytes; at += 64)
                    __builtin_prefetch(cg_plane_of(&codes, CG_LOW_PLANE, bytes, slots[r]) + at);
    }
}

static CG_TARGET void climb(const cg_row_list *rows, cg_plane rung, const cg_climb *job)
{
    if (rung == CG_HIGH_PLANE)
        scan_rows(rows, true, *job->query, job->weight, job->promising, job->carried, job->uppers);
    else
        scan_rows(rows, false, *job->query, job->weight, job->promising, job->carried, job->uppers);
}

#endif
