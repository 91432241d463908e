// Dot products of int8 codes. Bound by memory for a few queries, and by multiplies beyond. Each
// lane follows one row, and four bytes of a query are broadcast to all, so no sum crosses lanes.
#include "cpu/scan.h"

#include <string.h>

#define GROUP_STEP ((uint64_t)CG_GROUP_ROWS * 4)
// Far enough ahead to cover a read from memory.
#define PREFETCH_BYTES 2048

static void dots_generic(const int8_t *groups, const int8_t *queries, const cg_query *states,
                         uint32_t query_count, uint32_t code_ld, int32_t (*dots)[CG_SCAN_ROWS])
{
    for (uint64_t q = 0; q < query_count; q++) {
        for (uint64_t first = 0; first < CG_SCAN_ROWS; first += CG_GROUP_ROWS) {
            const uint8_t *codes = (const uint8_t *)groups + first * code_ld;
            int32_t sums[GROUP_STEP] = {0};
            for (uint64_t k = 0; k < code_ld; k += 4) {
                int8_t repeated[GROUP_STEP];
                for (uint64_t i = 0; i < GROUP_STEP; i += 4)
                    memcpy(repeated + i, queries + q * code_ld + k, 4);
                for (uint64_t i = 0; i < GROUP_STEP; i++)
                    sums[i] += (int16_t)(codes[k * CG_GROUP_ROWS + i] * repeated[i]);
            }
            for (uint64_t row = 0; row < CG_GROUP_ROWS; row++)
                dots[q][first + row] = sums[row * 4] + sums[row * 4 + 1] + sums[row * 4 + 2] +
                                       sums[row * 4 + 3] - 128 * states[q].code_sum;
        }
    }
}

#ifdef __x86_64__
#include <immintrin.h>

#define VNNI __attribute__((target("avx512f,avx512vnni")))
#define AVX2 __attribute__((target("avx2")))
#define UNROLLED inline __attribute__((always_inline))

static inline int32_t four_codes(const int8_t *codes)
{
    int32_t four = 0;
    memcpy(&four, codes, sizeof four);
    return four;
}

// Written out because GCC copies the sum to a new register around the intrinsic.
static UNROLLED VNNI __m512i add_dots(__m512i sum, __m512i unsigned_bytes, __m512i signed_bytes)
{
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
}

static UNROLLED VNNI void tile_vnni(const int8_t *groups, const int8_t *queries,
                                    const cg_query *states, uint64_t count, uint64_t code_ld,
                                    int32_t (*dots)[CG_SCAN_ROWS])
{
    __m512i near[CG_SCAN_QUERIES];
    __m512i far[CG_SCAN_QUERIES];
#pragma GCC unroll 8
    for (uint64_t q = 0; q < count; q++)
        near[q] = far[q] = _mm512_set1_epi32(-128 * states[q].code_sum);
    for (uint64_t k = 0; k < code_ld; k += 4) {
        const int8_t *at = groups + k * CG_GROUP_ROWS;
        __builtin_prefetch(at + PREFETCH_BYTES);
        __builtin_prefetch(at + CG_GROUP_ROWS * code_ld + PREFETCH_BYTES);
        const __m512i near_codes = _mm512_loadu_si512(at);
        const __m512i far_codes = _mm512_loadu_si512(at + CG_GROUP_ROWS * code_ld);
#pragma GCC unroll 8
        for (uint64_t q = 0; q < count; q++) {
            const __m512i query = _mm512_set1_epi32(four_codes(queries + q * code_ld + k));
            near[q] = add_dots(near[q], near_codes, query);
            far[q] = add_dots(far[q], far_codes, query);
        }
    }
#pragma GCC unroll 8
    for (uint64_t q = 0; q < count; q++) {
        _mm512_storeu_si512(dots[q], near[q]);
        _mm512_storeu_si512(dots[q] + CG_GROUP_ROWS, far[q]);
    }
}

static VNNI void dots_vnni(const int8_t *groups, const int8_t *queries, const cg_query *states,
                           uint32_t query_count, uint32_t code_ld, int32_t (*dots)[CG_SCAN_ROWS])
{
    if (query_count == CG_SCAN_QUERIES) {
        tile_vnni(groups, queries, states, CG_SCAN_QUERIES, code_ld, dots);
        return;
    }
    uint64_t q = 0;
    for (; q + 3 <= query_count; q += 3)
        tile_vnni(groups, queries + q * code_ld, states + q, 3, code_ld, dots + q);
    for (; q < query_count; q++)
        tile_vnni(groups, queries + q * code_ld, states + q, 1, code_ld, dots + q);
}

// A pair of unsigned-by-signed products could saturate 16 bits, so the row's sign moves to the
// query.
static UNROLLED AVX2 void tile_avx2(const int8_t *codes, const int8_t *queries, uint64_t count,
                                    uint64_t code_ld, int32_t *dots)
{
    __m256i sums[4][2];
#pragma GCC unroll 8
    for (uint64_t i = 0; i < 2 * count; i++)
        sums[i / 2][i % 2] = _mm256_setzero_si256();
    for (uint64_t k = 0; k < code_ld; k += 4) {
        __builtin_prefetch(codes + k * CG_GROUP_ROWS + PREFETCH_BYTES);
#pragma GCC unroll 2
        for (uint64_t half = 0; half < 2; half++) {
            const __m256i rows = _mm256_xor_si256(
                _mm256_loadu_si256((const __m256i *)(codes + k * CG_GROUP_ROWS) + half),
                _mm256_set1_epi8(-128));
#pragma GCC unroll 4
            for (uint64_t q = 0; q < count; q++) {
                const __m256i pairs = _mm256_maddubs_epi16(
                    _mm256_abs_epi8(rows),
                    _mm256_sign_epi8(_mm256_set1_epi32(four_codes(queries + q * code_ld + k)),
                                     rows));
                sums[q][half] =
                    _mm256_add_epi32(sums[q][half], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            }
        }
    }
#pragma GCC unroll 8
    for (uint64_t i = 0; i < 2 * count; i++)
        _mm256_storeu_si256((__m256i *)(dots + i / 2 * CG_SCAN_ROWS) + i % 2, sums[i / 2][i % 2]);
}

static AVX2 void dots_avx2(const int8_t *groups, const int8_t *queries, const cg_query *states,
                           uint32_t query_count, uint32_t code_ld, int32_t (*dots)[CG_SCAN_ROWS])
{
    (void)states;
    for (uint64_t first = 0; first < CG_SCAN_ROWS; first += CG_GROUP_ROWS) {
        uint64_t q = 0;
        for (; q + 4 <= query_count; q += 4)
            tile_avx2(groups + first * code_ld, queries + q * code_ld, 4, code_ld, dots[q] + first);
        for (; q < query_count; q++)
            tile_avx2(groups + first * code_ld, queries + q * code_ld, 1, code_ld, dots[q] + first);
    }
}
#endif

cg_code_dots cg_code_dots_for(unsigned lanes)
{
#ifdef __x86_64__
    if (lanes >= 16 && __builtin_cpu_supports("avx512vnni"))
        return dots_vnni;
    if (lanes >= 8)
        return dots_avx2;
#endif
    (void)lanes;
    return dots_generic;
}
