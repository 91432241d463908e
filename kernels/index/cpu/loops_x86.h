// What loops_body.h needs on x86, with vectors of 8 or 16 lanes. Every processor that has AVX2 and
// FMA converts halves too.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_X86_H
#define CG_KERNELS_INDEX_CPU_LOOPS_X86_H

#include "index/cpu/loops_types.h"

#include <immintrin.h>

// Rows' codes stay unsigned, as one side of every x86 product of bytes is.
#define TILE_FLIP 0

INLINE __m256 load_two_terms(const cg_row_terms *terms, const uint32_t *slots)
{
    return _mm256_loadu2_m128(&terms[slots[4]].scale, &terms[slots[0]].scale);
}

#if LANES == 16
#define TILE_ROWS 12
#define X86(name) _mm512_##name
typedef __m512i integers;

INLINE wide widen(const float *values)
{
    return _mm512_cvtps_pd(_mm256_loadu_ps(values));
}

INLINE wide widen_halves(const uint16_t *values)
{
    return _mm512_cvtps_pd(_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)values)));
}

INLINE wide widen_bfloats(const uint16_t *values)
{
    const __m256i bits = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)values));
    return _mm512_cvtps_pd((__m256)_mm256_slli_epi32(bits, 16));
}

INLINE vector load_every_fourth(const cg_row_terms *terms, const uint32_t *slots)
{
    return _mm512_insertf32x8(_mm512_castps256_ps512(load_two_terms(terms, slots)),
                              load_two_terms(terms, slots + 8), 1);
}

INLINE vector look_up(const float *table, words places)
{
    return _mm512_i32gather_ps((__m512i)places, table, sizeof *table);
}

INLINE uint32_t lane_bits(vector a, vector b)
{
    return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}
#else
#define TILE_ROWS 6
#define X86(name) _mm256_##name
typedef __m256i integers;

INLINE wide widen(const float *values)
{
    return _mm256_cvtps_pd(_mm_loadu_ps(values));
}

INLINE wide widen_halves(const uint16_t *values)
{
    return _mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadl_epi64((const __m128i *)values)));
}

INLINE wide widen_bfloats(const uint16_t *values)
{
    const __m128i bits = _mm_loadl_epi64((const __m128i *)values);
    return _mm256_cvtps_pd((__m128)_mm_unpacklo_epi16(_mm_setzero_si128(), bits));
}

INLINE vector load_every_fourth(const cg_row_terms *terms, const uint32_t *slots)
{
    return load_two_terms(terms, slots);
}

INLINE vector look_up(const float *table, words places)
{
    return _mm256_i32gather_ps(table, (__m256i)places, sizeof *table);
}

INLINE uint32_t lane_bits(vector a, vector b)
{
    return (uint32_t)_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
}
#endif

#define MULTIPLY_ADD X86(fmadd_ps)

INLINE wide add_wide_product(wide sum, wide a, wide b)
{
    return X86(fmadd_pd)(a, b, sum);
}

// The instructions are written out because GCC copies each sum to a new register around the
// intrinsics, and then runs out of registers.
#ifdef HAS_VNNI
#define TILE_CODE_LIMIT 127

INLINE words add_code_dots(words sum, words rows, words query)
{
#if LANES == 16
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(rows), "v"(query));
#else
    // An assembler would choose AVX-512's encoding.
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(rows), "x"(query));
#endif
    return sum;
}

INLINE words add_nibble_dots(words sum, words a, words query_a, words b, words query_b)
{
    return sum + add_code_dots(add_code_dots((words){0}, a, query_a), b, query_b);
}
#else
// Two products with larger codes could overflow 16 bits.
#define TILE_CODE_LIMIT 64

INLINE words add_pairs(words sum, integers pairs)
{
    const integers fours = X86(madd_epi16)(pairs, X86(set1_epi16)(1));
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(fours));
    return sum;
}

INLINE integers pair_dots(words rows, words query)
{
    return X86(maddubs_epi16)((integers)rows, (integers)query);
}

INLINE words add_code_dots(words sum, words rows, words query)
{
    return add_pairs(sum, pair_dots(rows, query));
}

INLINE words add_nibble_dots(words sum, words a, words query_a, words b, words query_b)
{
    return add_pairs(sum, X86(add_epi16)(pair_dots(a, query_a), pair_dots(b, query_b)));
}
#endif

#endif
