// What loops_body.h needs, apart from dot products of bytes, in plain C with four lanes.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_PORTABLE_H
#define CG_KERNELS_INDEX_CPU_LOOPS_PORTABLE_H

#define LANES 4
#define TILE_ROWS 6
#define TILE_CODE_LIMIT 127
#include "cpu/elements.h"
#include "index/cpu/loops_types.h"

INLINE wide widen(const float *values)
{
    narrow loaded;
    memcpy(&loaded, values, sizeof loaded);
    return __builtin_convertvector(loaded, wide);
}

INLINE wide widen_halves(const uint16_t *values)
{
    return (wide){(double)cg_half_to_float(values[0]), (double)cg_half_to_float(values[1])};
}

INLINE wide widen_bfloats(const uint16_t *values)
{
    return (wide){(double)cg_element_get(values, 0, CGRT_DTYPE_BF16),
                  (double)cg_element_get(values, 1, CGRT_DTYPE_BF16)};
}

INLINE wide add_wide_product(wide sum, wide a, wide b)
{
    return sum + a * b;
}

INLINE vector load_every_fourth(const cg_row_terms *terms, const uint32_t *slots)
{
    return (vector)load_words(terms + slots[0]);
}

INLINE vector look_up(const float *table, words places)
{
    return (vector){table[places[0]], table[places[1]], table[places[2]], table[places[3]]};
}

INLINE uint32_t lane_bits(vector a, vector b)
{
    const words bits = (words)(a >= b) & (words){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}

#endif
