// MaxSim's loops, for loops_body.h.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_TOKENS_H
#define CG_KERNELS_INDEX_CPU_LOOPS_TOKENS_H

#include "index/cpu/loops_storage.h"

INLINE void narrow_values(const void *values, cg_storage storage, uint64_t count, float *floats)
{
    for (uint64_t k = 0; k < count; k += WIDE_LANES) {
        const narrow some = __builtin_convertvector(load_stored(values, storage, k), narrow);
        memcpy(floats + k, &some, sizeof some);
    }
}

static CG_TARGET cg_operand as_floats(const cg_space_shape *shape, const void *rows, uint64_t count,
                                      float *buffer)
{
    if (shape->storage == CG_STORAGE_F32)
        return (cg_operand){.data = rows, .rows = count, .ld = shape->row_bytes / sizeof(float)};
#define NARROW_AS(TYPE, ...)                                                      \
    case CG_STORAGE_##TYPE:                                                       \
        narrow_values(row, CG_STORAGE_##TYPE, shape->ld, buffer + r * shape->ld); \
        break;
    for (uint64_t r = 0; r < count; r++) {
        const void *row = cg_stored_row(rows, shape, r);
        switch (shape->storage) {
            CG_STORAGE_TABLE(NARROW_AS)
        }
    }
    return (cg_operand){.data = buffer, .rows = count, .ld = shape->ld};
}

static CG_TARGET void find_peaks(const float *sums, uint64_t rows, const cg_token_terms *stored,
                                 uint64_t columns, const cg_token_terms *asked,
                                 cg_token_peaks *peaks)
{
    for (uint64_t j = 0; j < columns; j += WIDE_LANES) {
        const wide gain = load_wide(asked->gains + j);
        wide highest = (wide){0} - (double)INFINITY;
        wide second = highest;
        wide likeliest = {0};
        wide row = {0};
        for (uint64_t r = 0; r < rows; r++, row += 1) {
            const wide bound =
                (widen(sums + r * CG_BLOCK_COLUMNS + j) * stored->gains[r] + stored->margins[r]) *
                    gain -
                stored->costs[r];
            const wide_mask is_higher = bound > highest;
            const wide lower = choose_wide(is_higher, highest, bound);
            second = choose_wide(lower > second, lower, second);
            likeliest = choose_wide(is_higher, row, likeliest);
            highest = choose_wide(is_higher, bound, highest);
        }
        store_words(peaks->highest + j, (words)(highest - load_wide(asked->costs + j)));
        store_words(peaks->second + j, (words)(second - load_wide(asked->costs + j)));
        store_words(peaks->likeliest + j, (words)likeliest);
    }
}

#endif
