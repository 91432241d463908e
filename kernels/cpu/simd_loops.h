// The body of a cg_simd table, included once for each instruction set after these are defined:
// CG_TARGET, LANES, TILE_ROWS, SIMD_TABLE, SIMD_NAME, and MULTIPLY_ADD(a, b, sum).
#include "cpu/simd.h"
#include "cpu/simd_dots.h"

#define TILE_COLUMNS (2 * LANES)

// Each of so many additions in a row may cost 2^-24 of the sum, which is 7.6e-6 in all.
enum { RUN_DEPTH = 128 };

INLINE void tile_run(const float *left, uint64_t rows, const float *right, uint64_t begin,
                     uint64_t end, float *sums, bool add)
{
    vector near[TILE_ROWS];
    vector far[TILE_ROWS];
#pragma GCC unroll 16
    for (uint64_t r = 0; r < rows; r++) {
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
        for (uint64_t r = 0; r < rows; r++) {
            const vector factor = splat(left[r * CG_PANEL_DEPTH + k]);
            near[r] = MULTIPLY_ADD(factor, right_near, near[r]);
            far[r] = MULTIPLY_ADD(factor, right_far, far[r]);
        }
    }
#pragma GCC unroll 16
    for (uint64_t r = 0; r < rows; r++) {
        float *row = sums + r * CG_BLOCK_COLUMNS;
        store(row, add ? near[r] + load(row) : near[r]);
        store(row + LANES, add ? far[r] + load(row + LANES) : far[r]);
    }
}

INLINE void tile_of(const float *left, uint64_t rows, const float *right, uint64_t depth,
                    float *sums, bool add)
{
    for (uint64_t begin = 0; begin == 0 || begin < depth; begin += RUN_DEPTH)
        tile_run(left, rows, right, begin, cg_min(begin + RUN_DEPTH, depth), sums,
                 add || begin > 0);
}

static CG_TARGET void tile(const float *left, uint64_t rows, const float *right, uint64_t depth,
                           float *sums, bool add)
{
    enum { THIRD = TILE_ROWS / 3, TWO_THIRDS = 2 * THIRD };
    if (rows <= THIRD)
        tile_of(left, THIRD, right, depth, sums, add);
    else if (rows <= TWO_THIRDS)
        tile_of(left, TWO_THIRDS, right, depth, sums, add);
    else
        tile_of(left, TILE_ROWS, right, depth, sums, add);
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

static CG_TARGET void transpose(const cg_operand *rows, const float *factors, uint64_t depth,
                                float *panel)
{
    const float *values = rows->data;
    const uint64_t ld = rows->ld;
    const uint64_t count = rows->rows;
    if (count < (uint64_t)TILE_COLUMNS)
        memset(panel, 0, depth * 2 * sizeof(vector));
    for (uint64_t j = 0; j < count; j += 8) {
        uint64_t k = 0;
#if LANES >= 8
        for (; k + 8 <= depth && j + 8 <= count; k += 8)
            transpose_square(values + j * ld + k, ld, factors + j, panel + k * 2 * LANES + j);
#endif
        for (; k < depth; k++)
            for (uint64_t i = j; i < cg_min(j + 8, count); i++)
                panel[k * 2 * LANES + i] = values[i * ld + k] * factors[i];
    }
}

static CG_TARGET void pack(const cg_operand *rows, const float *factors, uint64_t columns,
                           float *panels)
{
    enum { ROWS_AHEAD = 8 };
    const cg_operand own = *rows;
    for (uint64_t k = 0; k < own.rows; k++) {
        const float *row = own.data + k * own.ld;
        for (uint64_t j = 0; j < columns; j += 2 * (uint64_t)LANES) {
            UNROLL
            for (uint64_t at = j; at < j + 2 * (uint64_t)LANES; at += LANES) {
                prefetch_past(row + at, ROWS_AHEAD * own.ld);
                store(panels + j * CG_PANEL_DEPTH + k * 2 * LANES + (at - j),
                      at < columns ? load_some(row + at, columns - at, 0) *
                                         load_some(factors + at, columns - at, 0)
                                   : splat(0));
            }
        }
    }
}

static CG_TARGET void scale(const float *values, uint64_t count, float factor, float *scaled)
{
    for (uint64_t i = 0; i < count; i += LANES)
        store_some(scaled + i, count - i, load_some(values + i, count - i, 0) * factor);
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

static CG_TARGET void gate(const cg_gate *job, uint64_t first, uint64_t count)
{
    const cg_operand gates = job->gates;
    for (uint64_t at = first; at < first + count; at += LANES) {
        const uint64_t left = first + count - at;
        vector weights[CG_RUN_EXPERTS];
        vector peak = splat(CG_NO_PEAK);
        vector sum = splat(0);
        for (uint64_t m = 0; m < gates.rows; m++) {
            weights[m] = load_some(gates.data + m * gates.ld + at, left, 0);
            peak = at_least(peak, weights[m]);
        }
        for (uint64_t m = 0; m < gates.rows; m++) {
            weights[m] = exponential(weights[m] - peak);
            sum += weights[m];
        }
        for (uint64_t m = 0; m < gates.rows; m++)
            store_some(job->shares + m * job->outputs + at, left, weights[m] / sum);
    }
}

typedef struct weighted_sum {
    float kept;
    const float *weights;
    cg_operand rows;
    const float *factors;
} weighted_sum;

// For so many vectors from `first` on, side by side. Only a lone one may be short.
INLINE void add_weighted_vectors(float *total, weighted_sum sum, uint64_t first, uint64_t vectors,
                                 uint64_t length)
{
    vector sums[8];
    UNROLL
    for (uint64_t v = 0; v < vectors; v++)
        sums[v] = splat(0);
    for (uint64_t r = 0; r < sum.rows.rows; r++) {
        UNROLL
        for (uint64_t v = 0; v < vectors; v++) {
            const uint64_t at = first + v * LANES;
            vector values = load_some(sum.rows.data + r * sum.rows.ld + at, length, 0);
            if (sum.factors)
                values *= load_some(sum.factors + at, length, 0);
            sums[v] = MULTIPLY_ADD(values, splat(sum.weights[r]), sums[v]);
        }
    }
    UNROLL
    for (uint64_t v = 0; v < vectors; v++) {
        float *place = total + first + v * LANES;
        store_some(place, length,
                   MULTIPLY_ADD(load_some(place, length, 0), splat(sum.kept), sums[v]));
    }
}

INLINE void add_weighted_columns(float *total, weighted_sum sum, uint64_t dim)
{
    uint64_t k = 0;
    UNROLL
    for (uint64_t vectors = 8; vectors > 1; vectors /= 2)
        for (; k + vectors * LANES <= dim; k += vectors * LANES)
            add_weighted_vectors(total, sum, k, vectors, LANES);
    for (; k < dim; k += LANES)
        add_weighted_vectors(total, sum, k, 1, dim - k);
}

static CG_TARGET void add_weighted(float *total, float kept, const float *weights,
                                   const cg_operand *rows, const float *factors, uint64_t dim)
{
    if (factors)
        add_weighted_columns(total, (weighted_sum){kept, weights, *rows, factors}, dim);
    else
        add_weighted_columns(total, (weighted_sum){kept, weights, *rows, NULL}, dim);
}

#define SIMD_LOOPS                                                                                \
    TILE_ROWS, TILE_COLUMNS, tile, transpose, pack, scale, dots, measure, inverse_norms, cosines, \
        weigh, gate, add_weighted

const cg_simd SIMD_TABLE = {SIMD_NAME, SIMD_LOOPS};
