// Reading and writing one value of a public dtype.
#ifndef CG_KERNELS_CPU_ELEMENTS_H
#define CG_KERNELS_CPU_ELEMENTS_H

#include "numerics.h"

#include <cgrt/base.h>

static inline float cg_half_to_float(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000U) << 16;
    uint32_t rest = (uint32_t)(half & 0x7FFFU) << 13;
    if (rest >= 0x0F800000U)
        return cg_float_from_bits(sign | rest | 0x7F800000U);
    if (rest < 0x00800000U)
        return cg_float_from_bits(sign | cg_float_bits((float)(half & 0x3FFU) * 0x1p-24F));
    return cg_float_from_bits(sign | (rest + 0x38000000U));
}

// Rounds to nearest, ties to even.
static inline uint16_t cg_float_to_half(float value)
{
    uint32_t sign = cg_float_bits(value) >> 16 & 0x8000U;
    uint32_t rest = cg_float_bits(value) & 0x7FFFFFFFU;
    if (rest >= 0x47800000U)
        return (uint16_t)(sign | (rest > 0x7F800000U ? 0x7E00U : 0x7C00U));
    if (rest < 0x38800000U) // adding 0.5 leaves a denormal half in the low bits
        return (uint16_t)(sign | (cg_float_bits(cg_float_from_bits(rest) + 0.5F) & 0x7FFU));
    return (uint16_t)(sign | (rest - 0x38000000U + 0xFFFU + (rest >> 13 & 1)) >> 13);
}

static inline float cg_element_get(const void *array, uint64_t index, cgrt_dtype dtype)
{
    if (dtype == CGRT_DTYPE_F32)
        return ((const float *)array)[index];
    uint16_t bits = ((const uint16_t *)array)[index];
    return dtype == CGRT_DTYPE_F16 ? cg_half_to_float(bits)
                                   : cg_float_from_bits((uint32_t)bits << 16);
}

static inline void cg_element_set(void *array, uint64_t index, cgrt_dtype dtype, float value)
{
    uint32_t bits = cg_float_bits(value);
    if (dtype == CGRT_DTYPE_F32)
        ((float *)array)[index] = value;
    else if (dtype == CGRT_DTYPE_F16)
        ((uint16_t *)array)[index] = cg_float_to_half(value);
    else
        ((uint16_t *)array)[index] =
            isnan(value) ? 0x7FC0 : (uint16_t)((bits + 0x7FFFU + (bits >> 16 & 1)) >> 16);
}

#endif
