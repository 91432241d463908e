// The arithmetic that decides edge cases, written once for the CPU and the GPU.
#ifndef CG_KERNELS_NUMERICS_H
#define CG_KERNELS_NUMERICS_H

#include "jobs.h"

#include <float.h>
#include <math.h>
#include <string.h>

#ifdef __CUDACC__
#define CG_INLINE static __host__ __device__ __forceinline__
#else
#define CG_INLINE static inline
#endif

CG_INLINE uint32_t cg_float_bits(float value)
{
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

CG_INLINE float cg_float_from_bits(uint32_t bits)
{
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Biased exponents below this share one scale, the largest that a float can hold with room.
#define CG_LOWEST_EXPONENT 15U

// Brings a magnitude with this biased exponent into [2^14, 2^15), the top of fp16's range.
CG_INLINE float cg_scale_for_exponent(uint32_t exponent)
{
    return cg_float_from_bits((268U - exponent) << 23);
}

CG_INLINE uint32_t cg_exponent_for_scale(float scale)
{
    return 268U - (cg_float_bits(scale) >> 23);
}

CG_INLINE float cg_scale_for(float largest_magnitude)
{
    uint32_t exponent = (cg_float_bits(largest_magnitude) >> 23) & 0xFFU;
    return cg_scale_for_exponent(exponent < CG_LOWEST_EXPONENT ? CG_LOWEST_EXPONENT : exponent);
}

// `squares` is the sum over the scaled row. A norm from the caller replaces it.
CG_INLINE cg_row_scale cg_row_scale_of(float scale, float squares, const float *norms, uint64_t row)
{
    float norm = norms ? norms[row] * scale : sqrtf(squares);
    cg_row_scale result = {scale, norm == 0 ? 0 : 1 / norm};
    return result;
}

// `dot` is of the scaled rows. Dividing by |q||c| + epsilon is dividing the cosine by
// 1 + epsilon / (|q||c|), which needs no product that could overflow.
CG_INLINE float cg_cosine(float dot, cg_row_scale a, cg_row_scale b, float sqrt_epsilon)
{
    float cosine = dot * a.inverse_norm * b.inverse_norm;
    if (sqrt_epsilon != 0) {
        // The two scales are shared out evenly, since one may be huge and the other tiny.
        uint32_t exponents = (cg_float_bits(a.scale) + cg_float_bits(b.scale)) >> 23;
        float first = sqrt_epsilon * a.inverse_norm * cg_float_from_bits(exponents / 2 << 23);
        float second =
            sqrt_epsilon * b.inverse_norm * cg_float_from_bits((exponents + 1) / 2 << 23);
        float divisor = 1 + fminf(first, FLT_MAX) * fminf(second, FLT_MAX);
#ifdef __CUDA_ARCH__
        cosine = __fdividef(cosine, divisor); // 2 ulp, and 0 past 2^126 where the result is 0 too
#else
        cosine /= divisor;
#endif
    }
    // The clamp alone would turn NaN and infinity into numbers.
    return fminf(fmaxf(cosine, -1.0F), 1.0F) + cosine * 0.0F;
}

// Whether unscaled fp32 sums over a row with this sum of squares can be trusted.
CG_INLINE bool cg_squares_in_range(float squares)
{
    return squares >= 0x1p-80F && squares <= 0x1p100F;
}

// For the rows that cannot: float64 has the range for any fp32 input.
CG_INLINE float cg_wide_cosine(const cg_product *job, uint64_t left_row, uint64_t right_row,
                               double dot, double left_squares, double right_squares)
{
    double left = job->left.norms ? (double)job->left.norms[left_row] : sqrt(left_squares);
    double right = job->right.norms ? (double)job->right.norms[right_row] : sqrt(right_squares);
    double epsilon = (double)job->sqrt_epsilon * (double)job->sqrt_epsilon;
    double cosine = left * right == 0 ? dot * 0 : dot / (left * right + epsilon);
    return (float)(fmin(fmax(cosine, -1.0), 1.0) + cosine * 0);
}

CG_INLINE float cg_softmax_key(float score, float beta)
{
    return beta < 0 ? -score : score;
}

#define CG_NO_PEAK (-FLT_MAX)

// Subtracts before it scales, so that equal scores give exactly 0 however large they are.
CG_INLINE float cg_softmax_logit(float key, float peak, float beta)
{
    float gap = key - peak;
    return fabsf(beta) * (gap < -FLT_MAX ? -FLT_MAX : gap);
}

CG_INLINE float cg_softmax_weight(float key, float peak, float beta)
{
    return expf(cg_softmax_logit(key, peak, beta));
}

// The state of two parts, and the factors for the first's weighted sums and the second's means.
typedef struct cg_joined_state {
    cg_wide_state state;
    double kept;
    double added;
} cg_joined_state;

CG_INLINE cg_joined_state cg_join_states(cg_wide_state first, cg_softmax_state second, float beta)
{
    const double peak = fmax(first.peak, (double)second.peak);
    const double kept = exp((double)fabsf(beta) * (first.peak - peak));
    const double added =
        exp((double)fabsf(beta) * ((double)second.peak - peak)) * (double)second.sum;
    const cg_joined_state joined = {{peak, first.sum * kept + added}, kept, added};
    return joined;
}

CG_INLINE cg_wide_state *cg_merge_state(const cg_merge *job, uint64_t query)
{
    return (cg_wide_state *)(void *)(job->totals + query * (job->recall.dim + 2));
}

// Merges every `step`-th column from `first` on. It leaves the states as they are.
CG_INLINE cg_wide_state cg_merge_columns(const cg_merge *job, uint64_t query, uint64_t first,
                                         uint64_t step)
{
    const cg_wide_state empty = {(double)CG_NO_PEAK, 0};
    const cg_softmax_state part = job->recall.states[query];
    const cg_joined_state joined =
        cg_join_states(job->is_first ? empty : *cg_merge_state(job, query), part, job->recall.beta);
    double *totals = (double *)(void *)(cg_merge_state(job, query) + 1);
    float *means = job->recall.out + query * job->recall.out_ld;
    const double to_mean = 1 / joined.state.sum;
    for (uint64_t k = first; k < job->recall.dim; k += step) {
        // A part whose scores are all minus infinity has no mean.
        totals[k] = (job->is_first ? 0 : totals[k] * joined.kept) +
                    (part.sum == 0 ? 0 : (double)means[k] * joined.added);
        if (job->is_last)
            means[k] = (float)(totals[k] * to_mean);
    }
    return joined.state;
}

CG_INLINE void cg_end_merge(const cg_merge *job, uint64_t query, cg_wide_state state)
{
    const cg_softmax_state narrow = {(float)state.peak, (float)state.sum};
    *cg_merge_state(job, query) = state;
    job->recall.states[query] = narrow;
}

CG_INLINE float cg_energy(cg_softmax_state state, float beta, double query_squares)
{
    double log_sum_over_beta =
        (double)cg_softmax_key(state.peak, beta) + log((double)state.sum) / (double)beta;
    return (float)(query_squares / 2 - log_sum_over_beta);
}

// The place in its run of the expert that owns a packed position.
CG_INLINE uint32_t cg_expert_at(const cg_expert_run *run, uint32_t position)
{
    uint32_t low = 0;
    uint32_t high = run->count;
    while (high - low > 1) {
        uint32_t middle = (low + high) / 2;
        if (run->starts[middle] <= position)
            low = middle;
        else
            high = middle;
    }
    return low;
}

// Where a packed position lies once experts are `stride` apart; a stride of 0 means packed.
CG_INLINE uint64_t cg_padded_position(const cg_expert_run *run, uint32_t expert, uint32_t position,
                                      uint64_t stride)
{
    return stride ? (run->first + expert) * stride + (position - run->starts[expert]) : position;
}

// There may be a million experts, so a GPU thread must have several loads in flight.
#ifdef __CUDA_ARCH__
#define CG_UNROLLED _Pragma("unroll 16")
#else
#define CG_UNROLLED
#endif

CG_INLINE void cg_softmax_column(const float *__restrict gates, uint64_t gate_ld, uint64_t count,
                                 float *__restrict shares, uint64_t share_ld)
{
    float peak = CG_NO_PEAK;
    CG_UNROLLED
    for (uint64_t m = 0; m < count; m++)
        peak = fmaxf(peak, gates[m * gate_ld]);
    double sum = 0;
    CG_UNROLLED
    for (uint64_t m = 0; m < count; m++)
        sum += (double)expf(gates[m * gate_ld] - peak);
    const float inverse = (float)(1 / sum);
    CG_UNROLLED
    for (uint64_t m = 0; m < count; m++)
        shares[m * share_ld] = expf(gates[m * gate_ld] - peak) * inverse;
}

CG_INLINE void cg_gate_column(const cg_gate *job, uint64_t column)
{
    cg_softmax_column(job->gates.data + column, job->gates.ld, job->gates.rows,
                      job->shares + column, job->outputs);
}

#endif
