// The vectors that the index's loops use besides those of floats.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_TYPES_H
#define CG_KERNELS_INDEX_CPU_LOOPS_TYPES_H

#include "core/util.h"
#include "cpu/simd_vectors.h"
#include "index/cpu/loops.h"

enum { WIDE_LANES = LANES / 2, VECTOR_BYTES = LANES * 4 };

typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef double wide __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t wide_mask __attribute__((vector_size(VECTOR_BYTES)));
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
    return (words)lane_places();
}

INLINE wide choose_wide(wide_mask condition, wide chosen, wide otherwise)
{
    return (wide)((condition & (wide_mask)chosen) | (~condition & (wide_mask)otherwise));
}

// On axes a bound may overflow, though no key does, and a weight of 0 would then make it NaN.
INLINE vector weighted_bounds(vector bounds, float weight)
{
    return at_most(bounds, splat(FLT_MAX)) * weight;
}

INLINE wide load_wide(const double *values)
{
    return (wide)load_words(values);
}

#endif
