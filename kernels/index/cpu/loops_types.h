// The vectors that the index's loops use besides those of floats.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_TYPES_H
#define CG_KERNELS_INDEX_CPU_LOOPS_TYPES_H

#include "core/util.h"
#include "cpu/simd_vectors.h"
#include "index/cpu/loops.h"

#define UNROLL _Pragma("GCC unroll 32")

enum { WIDE_LANES = LANES / 2, VECTOR_BYTES = LANES * 4 };

typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef double wide __attribute__((vector_size(VECTOR_BYTES)));
typedef float narrow __attribute__((vector_size(VECTOR_BYTES / 2)));

INLINE words load_words(const void *bytes)
{
    words loaded;
    memcpy(&loaded, bytes, sizeof loaded);
    return loaded;
}

INLINE void store_words(void *bytes, words stored)
{
    memcpy(bytes, &stored, sizeof stored);
}

INLINE words lane_numbers(void)
{
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_words(numbers);
}

// Swaps each lane with the one whose number differs in this bit. It compiles to one shuffle.
INLINE vector swap_lanes(vector values, uint32_t bit)
{
    vector swapped = values;
    UNROLL
    for (uint32_t lane = 0; lane < LANES; lane++)
        swapped[lane] = values[lane ^ bit];
    return swapped;
}

INLINE wide load_wide(const double *values)
{
    return (wide)load_words(values);
}

#endif
