// A batch's bounds on many rows' keys, for loops_body.h. Bound by multiplies: each lane follows a
// query, and a word of the row is broadcast to all, so no sum crosses lanes and no row needs
// transposing.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_TILES_H
#define CG_KERNELS_INDEX_CPU_LOOPS_TILES_H

#include "index/cpu/loops_types.h"

// A tile has two vectors of sums for each row. It prefetches once in so many steps.
enum { TILE_SUMS = 2 * TILE_ROWS, TILE_STEPS = 4 };

INLINE void prefetch_some(cg_next_reads *next)
{
    if (next->done == next->count)
        return;
    UNROLL
    for (uint64_t line = 0; line < CG_LINES_AT_ONCE; line++)
        __builtin_prefetch(next->lines[next->done + line], 0, 3);
    next->done += CG_LINES_AT_ONCE;
}

// A `step` of 2 leaves out the second half of the columns.
// Only one of `whole` and `real` is used. GCC keeps sums that change type out of the registers.
INLINE void multiply_words(const cg_tile_rows *rows, const uint32_t *queries, uint64_t first,
                           uint64_t end, bool of_codes, uint64_t step, words *whole, vector *real,
                           cg_next_reads *next)
{
    for (; first < end; first += TILE_STEPS) {
        prefetch_some(next);
        for (uint64_t k = first; k < first + TILE_STEPS; k++) {
            UNROLL
            for (uint64_t i = 0; i < TILE_SUMS; i += step) {
                const words row = (words){0} + rows->words[i / 2][k];
                const words asked = load_words(queries + (k * 2 + i % 2) * LANES);
                if (of_codes)
                    whole[i] = add_code_dots(whole[i], row, asked);
                else
                    real[i] = MULTIPLY_ADD((vector)row, (vector)asked, real[i]);
            }
        }
    }
}

INLINE void multiply_tile(const cg_tile_rows *rows, const uint32_t *queries, uint64_t depth,
                          bool of_codes, uint64_t step, bool add, cg_tile_sums *sums,
                          uint64_t column, cg_next_reads *next)
{
    words whole[TILE_SUMS];
    vector real[TILE_SUMS];
    UNROLL
    for (uint64_t i = 0; i < TILE_SUMS; i++) {
        whole[i] = (words){0};
        real[i] = (vector){0};
    }
    uint64_t first = 0;
    if (of_codes && rows->lead_weight != 1) {
        first = CG_BLOCK_WORDS;
        multiply_words(rows, queries, 0, first, true, step, whole, real, next);
        UNROLL
        for (uint64_t i = 0; i < TILE_SUMS; i += step)
            whole[i] *= rows->lead_weight;
    }
    multiply_words(rows, queries, first, depth, of_codes, step, whole, real, next);
    UNROLL
    for (uint64_t i = 0; i < TILE_SUMS; i += step) {
        int32_t *place = &sums->whole[i / 2][column + i % 2 * LANES];
        const words before = add ? load_words(place) : (words){0};
        store_words(place, of_codes ? before + whole[i] : (words)((vector)before + real[i]));
    }
}

static CG_TARGET void tile(const cg_tile_rows *rows, const uint32_t *queries, uint64_t depth,
                           bool of_codes, bool add, cg_tile_sums *sums, uint64_t column,
                           cg_next_reads *next)
{
    const bool is_half = column + LANES == rows->columns;
    if (of_codes && is_half)
        multiply_tile(rows, queries, depth, true, 2, add, sums, column, next);
    else if (of_codes)
        multiply_tile(rows, queries, depth, true, 1, add, sums, column, next);
    else if (is_half)
        multiply_tile(rows, queries, depth, false, 2, add, sums, column, next);
    else
        multiply_tile(rows, queries, depth, false, 1, add, sums, column, next);
}

// This is cg_upper_bound in lanes. A row's own values need no scale. They err by underflow or,
// for cosine, by two roundings at unit length.
static CG_TARGET void bound_tile(const cg_row_list *rows, const cg_tile_sums *sums,
                                 const cg_tile_terms *given, cg_lane_bounds *uppers)
{
    const cg_tile_terms job = *given;
    const cg_lane_terms *queries = job.queries;
    const bool of_codes = job.of_codes;
    const cg_row_terms *terms = rows->space->codes.columns[CG_TERMS_COLUMN];
    const float value_error = rows->shape->metric == CG_COSINE ? 0x1.1p-23F : FLT_MIN;
    for (uint64_t r = 0; r < rows->count; r++) {
        __builtin_prefetch(terms + rows->slots[r + (uint64_t)2 * TILE_ROWS]);
        const cg_row_terms row = terms[rows->slots[r]];
        const vector row_error = splat(of_codes ? cg_row_error(row, CG_LOW_PLANE) : value_error);
        for (uint64_t j = 0; j < job.columns; j += LANES) {
            const words sum = load_words(&sums->whole[r][j]);
            const mask whole = (mask)(sum - load_words(queries->excess + j));
            const vector dot =
                of_codes ? __builtin_convertvector(whole, vector) * row.scale : (vector)sum;
            vector bound =
                load(queries->error + j) * (of_codes ? cg_row_reach(row) : cg_row_length(row));
            bound = MULTIPLY_ADD(load(queries->length + j), row_error, bound);
            bound = MULTIPLY_ADD(load(queries->share + j), splat(row.offset), bound);
            bound = MULTIPLY_ADD(dot, load(queries->scale + j), bound);
            if (job.centres)
                bound += load(&job.centres[cg_row_centre(row)][j]);
            bound = weighted_bounds(bound, job.weight);
            store(&uppers[r][j], job.add ? load(&uppers[r][j]) + bound : bound);
        }
    }
}

static CG_TARGET uint32_t list_reaching(const float *uppers, uint32_t count, float threshold,
                                        uint32_t *places)
{
    uint32_t found = 0;
    for (uint32_t first = 0; first < count; first += LANES) {
        uint32_t bits = lane_bits(load_some(uppers + first, count - first, NAN), splat(threshold));
#if LANES == 16
        // How many lanes pass cannot be predicted, and this takes no branch.
        const __m512i listed =
            _mm512_maskz_compress_epi32((__mmask16)bits, (__m512i)(lane_numbers() + first));
        bits = (uint32_t)__builtin_popcount(bits);
        _mm512_mask_storeu_epi32(places + found, (__mmask16)((1U << bits) - 1), listed);
        found += bits;
#else
        if (bits == (1U << LANES) - 1) {
            store_words(places + found, lane_numbers() + first);
            found += LANES;
            continue;
        }
        for (; bits; bits &= bits - 1)
            places[found++] = first + (uint32_t)__builtin_ctz(bits);
#endif
    }
    return found;
}

static CG_TARGET void sift_lanes(const float *uppers, uint64_t rows, const float *thresholds,
                                 uint64_t columns, uint64_t *passed)
{
    for (uint64_t r = 0; r < rows; r++, uppers += CG_CHUNK_QUERIES) {
        uint64_t bits = 0;
        for (uint64_t j = 0; j < columns; j += LANES)
            bits |= (uint64_t)lane_bits(load(uppers + j), load(thresholds + j)) << j;
        passed[r] = bits;
    }
}

// The floats whose order is that of these numbers.
INLINE vector floats_in_order(words numbers)
{
    return (vector)(numbers ^ ((words)((mask)~numbers >> 31) | 1U << 31));
}

static CG_TARGET void rank_lanes(const float *uppers, uint64_t rows, uint64_t columns,
                                 uint32_t rank, uint64_t hands, float *peaks, float *cutoffs)
{
    for (uint64_t i = 0; i < hands * columns; i += LANES)
        store(peaks + i, splat(-INFINITY));
    for (uint64_t r = 0, hand = 0; r < rows; r++, hand = hand + 1 < hands ? hand + 1 : 0) {
        for (uint64_t j = 0; j < columns; j += LANES) {
            float *peak = peaks + j * hands + hand * LANES;
            store(peak, at_least(load(peak), load(uppers + r * CG_CHUNK_QUERIES + j)));
        }
    }
    for (uint64_t j = 0; j < columns; j += LANES) {
        words found = {0};
        for (uint32_t bit = 1U << 31; bit; bit /= 2) {
            const vector tried = floats_in_order(found | bit);
            mask reached = {0};
            for (uint64_t hand = 0; hand < hands; hand++)
                reached -= load(peaks + j * hands + hand * LANES) >= tried;
            found |= (words)(reached >= (int32_t)rank) & bit;
        }
        store(cutoffs + j, floats_in_order(found));
    }
}

#endif
