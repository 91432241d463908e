// Vectors of LANES floats, for a file that has defined LANES and CG_TARGET.
#ifndef CG_KERNELS_CPU_SIMD_VECTORS_H
#define CG_KERNELS_CPU_SIMD_VECTORS_H

#include "numerics.h"

#if LANES > 4
#include <immintrin.h>
#endif

#define UNROLL _Pragma("GCC unroll 32")
#define INLINE static inline __attribute__((always_inline)) CG_TARGET

typedef float vector __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t mask __attribute__((vector_size(LANES * sizeof(float))));

INLINE vector splat(float value)
{
    return value - (vector){0};
}

INLINE vector load(const float *values)
{
    vector loaded;
    memcpy(&loaded, values, sizeof loaded);
    return loaded;
}

INLINE void store(float *values, vector stored)
{
    memcpy(values, &stored, sizeof stored);
}

INLINE mask lane_places(void)
{
    static const int32_t places[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    mask loaded;
    memcpy(&loaded, places, sizeof loaded);
    return loaded;
}

INLINE vector choose(mask condition, vector chosen, vector otherwise)
{
    return (vector)((condition & (mask)chosen) | (~condition & (mask)otherwise));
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

// The lanes of `a` that have this bit change places with those of `b` that do not.
INLINE void trade_lanes(vector *a, vector *b, uint32_t bit)
{
    const mask has_bit = (lane_places() & (int32_t)bit) != 0;
#ifdef __clang__
    const vector first = choose(has_bit, swap_lanes(*b, bit), *a);
    *b = choose(has_bit, *b, swap_lanes(*a, bit));
#else
    const mask from = lane_places() + (has_bit & (LANES - (int32_t)bit));
    const vector first = __builtin_shuffle(*a, *b, from);
    *b = __builtin_shuffle(*a, *b, from + (int32_t)bit);
#endif
    *a = first;
}

// Lanes `first`, `first` + 2 and so on, of two vectors.
INLINE vector every_second(const vector *two, int32_t first)
{
#ifdef __clang__
    vector picked = two[0];
    for (int32_t lane = 0; lane < LANES; lane++)
        picked[lane] = two[2 * lane / LANES][2 * lane % LANES + first];
    return picked;
#else
    return __builtin_shuffle(two[0], two[1], 2 * lane_places() + first);
#endif
}

// The other lanes are not read, and get 0.
INLINE vector load_where(const float *values, mask wanted)
{
#if LANES == 16
    return _mm512_maskz_loadu_ps(_mm512_movepi32_mask((__m512i)wanted), values);
#elif LANES == 8
    return _mm256_maskload_ps(values, (__m256i)wanted);
#else
    vector padded = splat(0);
    for (uint64_t i = 0; i < LANES && wanted[i]; i++)
        padded[i] = values[i];
    return padded;
#endif
}

// Of the `left` values that remain, up to a vector's worth; the other lanes get `filler`.
INLINE vector load_some(const float *values, uint64_t left, float filler)
{
    if (__builtin_expect(left >= LANES, 1))
        return load(values);
#if LANES == 16
    return _mm512_mask_loadu_ps(splat(filler), (__mmask16)((1U << left) - 1), values);
#else
    const mask wanted = lane_places() < (int32_t)left;
    return choose(wanted, load_where(values, wanted), splat(filler));
#endif
}

INLINE void store_some(float *values, uint64_t left, vector stored)
{
    if (__builtin_expect(left >= LANES, 1)) {
        store(values, stored);
        return;
    }
#if LANES == 16
    _mm512_mask_storeu_ps(values, (__mmask16)((1U << left) - 1), stored);
#else
    for (uint64_t i = 0; i < left; i++)
        values[i] = stored[i];
#endif
}

// Both keep a NaN in `value`, and ignore one in `bound`.
INLINE vector at_least(vector value, vector bound)
{
    return choose(value < bound, bound, value);
}

INLINE vector at_most(vector value, vector bound)
{
    return choose(value > bound, bound, value);
}

INLINE float lane_sum(vector values)
{
    UNROLL
    for (uint32_t bit = LANES / 2; bit; bit /= 2)
        values += swap_lanes(values, bit);
    return values[0];
}

// Of values that are not NaN.
INLINE float lane_max(vector values)
{
    UNROLL
    for (uint32_t bit = LANES / 2; bit; bit /= 2)
        values = at_least(values, swap_lanes(values, bit));
    return values[0];
}

#endif
