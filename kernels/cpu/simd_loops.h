// The body of a cg_simd table, included once for each instruction set after these are defined:
// CG_TARGET, LANES, TILE_ROWS, SIMD_TABLE, SIMD_NAME, and MULTIPLY_ADD(a, b, sum).
#include "cpu/simd.h"
#include "cpu/simd_vectors.h"

#define TILE_COLUMNS (2 * LANES)

// Longer sums move into float64 this often, so their error does not grow with the length.
enum { SUM_BLOCK = 64 * LANES };
// Each of so many additions in a row may cost 2^-24 of the sum, which is 7.6e-6 in all.
enum { RUN_DEPTH = 128 };

INLINE void tile_run(const float *left, const float *right, uint64_t begin, uint64_t end,
                     float *sums, bool add)
{
    vector near[TILE_ROWS];
    vector far[TILE_ROWS];
#pragma GCC unroll 16
    for (uint64_t r = 0; r < TILE_ROWS; r++) {
        near[r] = far[r] = splat(0);
        __builtin_prefetch(sums + r * CG_BLOCK_COLUMNS, 1, 2);
        __builtin_prefetch(sums + r * CG_BLOCK_COLUMNS + LANES, 1, 2);
    }
#pragma GCC unroll 2
    for (uint64_t k = begin; k < end; k++) {
        // The next left panel lies right behind this one.
        __builtin_prefetch(left + (CG_PANEL_DEPTH + k) * TILE_ROWS, 0, 2);
        const vector right_near = load(right + k * 2 * LANES);
        const vector right_far = load(right + (k * 2 + 1) * LANES);
#pragma GCC unroll 16
        for (uint64_t r = 0; r < TILE_ROWS; r++) {
            const vector factor = splat(left[r * CG_PANEL_DEPTH + k]);
            near[r] = MULTIPLY_ADD(factor, right_near, near[r]);
            far[r] = MULTIPLY_ADD(factor, right_far, far[r]);
        }
    }
#pragma GCC unroll 16
    for (uint64_t r = 0; r < TILE_ROWS; r++) {
        float *row = sums + r * CG_BLOCK_COLUMNS;
        store(row, add ? near[r] + load(row) : near[r]);
        store(row + LANES, add ? far[r] + load(row + LANES) : far[r]);
    }
}

static CG_TARGET void tile(const float *left, const float *right, uint64_t depth, float *sums,
                           bool add)
{
    for (uint64_t begin = 0; begin == 0 || begin < depth; begin += RUN_DEPTH)
        tile_run(left, right, begin, depth - begin > RUN_DEPTH ? begin + RUN_DEPTH : depth, sums,
                 add || begin > 0);
}

#if LANES >= 8
INLINE void transpose_square(const float *rows, uint64_t ld, const float *factors, float *panel)
{
    const __m256 factor = _mm256_loadu_ps(factors);
#pragma GCC unroll 2
    for (uint64_t k = 0; k < 8; k += 4) {
        __m256 line[4];
#pragma GCC unroll 4
        for (uint64_t j = 0; j < 4; j++)
            line[j] = _mm256_loadu2_m128(rows + (j + 4) * ld + k, rows + j * ld + k);
        const __m256 pairs[4] = {
            _mm256_unpacklo_ps(line[0], line[1]), _mm256_unpacklo_ps(line[2], line[3]),
            _mm256_unpackhi_ps(line[0], line[1]), _mm256_unpackhi_ps(line[2], line[3])};
#pragma GCC unroll 2
        for (uint64_t i = 0; i < 4; i += 2) {
            _mm256_storeu_ps(panel + (k + i) * 2 * LANES,
                             _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0x44) * factor);
            _mm256_storeu_ps(panel + (k + i + 1) * 2 * LANES,
                             _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0xEE) * factor);
        }
    }
}
#endif

static CG_TARGET void transpose(const float *rows, uint64_t ld, const float *factors,
                                uint64_t depth, float *panel)
{
    for (uint64_t j = 0; j < (uint64_t)TILE_COLUMNS; j += 8) {
        uint64_t k = 0;
#if LANES >= 8
        for (; k + 8 <= depth; k += 8)
            transpose_square(rows + j * ld + k, ld, factors + j, panel + k * 2 * LANES + j);
#endif
        for (; k < depth; k++)
            for (uint64_t i = j; i < j + 8; i++)
                panel[k * 2 * LANES + i] = rows[i * ld + k] * factors[i];
    }
}

static CG_TARGET void scale(const float *values, uint64_t count, float factor, float *scaled)
{
    for (uint64_t i = 0; i < count; i += LANES)
        store_some(scaled + i, count - i, load_some(values + i, count - i, 0) * factor);
}

INLINE float scaled_dot(const float *a, const float *b, uint64_t count, float factor)
{
    double total = 0;
    for (uint64_t i = 0; i < count;) {
        const uint64_t end = count - i > SUM_BLOCK ? i + SUM_BLOCK : count;
        vector sums[4] = {0};
        for (; i + (uint64_t)4 * LANES <= end; i += (uint64_t)4 * LANES)
#pragma GCC unroll 4
            for (uint64_t u = 0; u < 4; u++)
                sums[u] = MULTIPLY_ADD(load(a + i + u * LANES) * factor,
                                       load(b + i + u * LANES) * factor, sums[u]);
        for (; i < end; i += LANES)
            sums[0] = MULTIPLY_ADD(load_some(a + i, end - i, 0) * factor,
                                   load_some(b + i, end - i, 0) * factor, sums[0]);
        total += (double)lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    return (float)total;
}

static CG_TARGET float dot(const float *a, const float *b, uint64_t count)
{
    return scaled_dot(a, b, count, 1);
}

static CG_TARGET cg_row_scale measure(const cg_operand *operand, uint64_t row, uint64_t depth)
{
    const float *values = operand->data + row * operand->ld;
    const float squares = dot(values, values, depth);
    if (cg_squares_in_range(squares))
        return cg_row_scale_of(1, squares, operand->norms, row);
    vector largest = splat(0);
    for (uint64_t i = 0; i < depth; i += LANES)
        largest =
            at_least(largest, (vector)((mask)load_some(values + i, depth - i, 0) & INT32_MAX));
    const float factor = cg_scale_for(lane_max(largest));
    return cg_row_scale_of(factor, scaled_dot(values, values, depth, factor), operand->norms, row);
}

static CG_TARGET void cosines(float *dots, uint64_t count, float left_inverse_norm,
                              const float *right_inverse_norms)
{
    for (uint64_t i = 0; i < count; i += LANES) {
        const vector cosine = load_some(dots + i, count - i, 0) * left_inverse_norm *
                              load_some(right_inverse_norms + i, count - i, 0);
        store_some(dots + i, count - i,
                   at_most(at_least(cosine, splat(-1)), splat(1)) + cosine * 0.0F);
    }
}

// Below this, e^x is 0 in fp32.
#define LEAST_LOGIT (-104.0F)

// CG_WEIGHT_GAIN e^x for x <= 0, within 2e-7.
INLINE vector exponential(vector x)
{
    const float rounder = 0x1.8p23F;
    const vector shifted =
        MULTIPLY_ADD(at_least(x, splat(LEAST_LOGIT)), splat(0x1.715476p0F), splat(rounder));
    const vector whole = shifted - rounder;
    const vector rest =
        MULTIPLY_ADD(whole, splat(-0x1.7f7d1cp-20F), MULTIPLY_ADD(whole, splat(-0x1.62e4p-1F), x));
    static const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    vector series = splat(1.0F / 5040);
#pragma GCC unroll 7
    for (int i = 0; i < 7; i++)
        series = MULTIPLY_ADD(series, rest, splat(taylor[i]));
    const vector power = (vector)((((mask)shifted + 127 + CG_WEIGHT_GAIN_BITS) & 0xFF) << 23);
    return choose(x < splat(LEAST_LOGIT), splat(0), series * power);
}

static CG_TARGET float weigh(float *scores, uint64_t count, float beta, cg_softmax_state *state)
{
    const float sign = cg_softmax_key(1, beta);
    vector peaks = splat(state->peak);
    for (uint64_t i = 0; i < count; i += LANES)
        peaks = at_least(peaks, load_some(scores + i, count - i, sign * CG_NO_PEAK) * sign);
    const float peak = lane_max(peaks);
    const float kept = cg_softmax_weight(state->peak, peak, beta);
    double sum = (double)(state->sum * kept);
    for (uint64_t i = 0; i < count;) {
        vector sums = splat(0);
        for (const uint64_t end = i + SUM_BLOCK / 2; i < count && i < end; i += LANES) {
            const vector gaps =
                at_least(load_some(scores + i, count - i, 0) * sign - peak, splat(-FLT_MAX));
            store_some(scores + i, count - i, exponential(gaps * fabsf(beta)));
            sums += load_some(scores + i, count - i, 0);
        }
        sum += (double)(lane_sum(sums) / CG_WEIGHT_GAIN);
    }
    *state = (cg_softmax_state){peak, (float)sum};
    return kept;
}

static CG_TARGET void add_weighted(float *total, float kept, const float *weights,
                                   const cg_operand *rows, uint64_t dim)
{
    for (uint64_t k = 0; k < dim; k += LANES) {
        vector sum = splat(0);
        for (uint64_t r = 0; r < rows->rows; r++)
            sum = MULTIPLY_ADD(load_some(rows->data + r * rows->ld + k, dim - k, 0),
                               splat(weights[r]), sum);
        store_some(total + k, dim - k,
                   MULTIPLY_ADD(load_some(total + k, dim - k, 0), splat(kept), sum));
    }
}

const cg_simd SIMD_TABLE = {SIMD_NAME, TILE_ROWS, TILE_COLUMNS, tile,  transpose,   scale,
                            measure,   dot,       cosines,      weigh, add_weighted};
