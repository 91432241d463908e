// Adds up a product's parts, and checks the dots that the tensor cores gave. Bound by latency. A
// thread owns four neighbouring results.
//
// fp16 keeps a value only to about 2^-40 of the largest in its row. That is too coarse where a huge
// value adds nothing to the result. The rows' scales bound what a dot can have lost this way. If
// that is not small beside the results that it is measured against, a warp sums it again in fp32.
#include "cuda/finish.cuh"

namespace cgrt
{
namespace
{

// So many parts can be in flight in few enough registers for several blocks to share an SM.
constexpr uint32_t FEW_PARTS = 6;
// The share of its measure that a result may lose. A score must be as good as fp32 can hold it.
constexpr float DOT_TOLERANCE = 0x1p-18F;
constexpr float SCORE_TOLERANCE = 0x1p-22F;

// A thread's four results. Exponents are biased, in a byte for each.
struct Results {
    uint32_t row;
    uint32_t column;
    float4 sums;
    uint32_t left_exponent;
    uint32_t right_exponents;
};

DEVICE_INLINE float &element(float4 &four, uint32_t i)
{
    return i == 0 ? four.x : i == 1 ? four.y : i == 2 ? four.z : four.w;
}

DEVICE_INLINE uint32_t byte_of(uint32_t word, uint32_t i)
{
    return word >> 8 * i & 0xFF;
}

DEVICE_INLINE uint32_t largest_byte(uint32_t word)
{
    return larger(larger(byte_of(word, 0), byte_of(word, 1)),
                  larger(byte_of(word, 2), byte_of(word, 3)));
}

// Results with no sums yet, and only the exponents of the operand that was split beforehand.
DEVICE_INLINE Results start_results(const Finish &finish, uint32_t row, uint32_t column)
{
    const cg_product &job = finish.job;
    Results results = {row, column, {0, 0, 0, 0}, 0, 0};
    if (finish.tiling.raw_exponents && job.right.split) {
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            results.right_exponents |=
                cg_exponent_for_scale(split_scale(job.right, column + i).scale) << 8 * i;
    } else if (finish.tiling.raw_exponents) {
        results.left_exponent = cg_exponent_for_scale(split_scale(job.left, row).scale);
    }
    return results;
}

// The word that has a part's exponents of the other operand.
DEVICE_INLINE uint32_t load_raw_exponents(const Finish &finish, const Results &results,
                                          uint32_t part)
{
    const cg_tiling &tiling = finish.tiling;
    const uint32_t first = finish.job.right.split ? results.row / 4 * 4 : results.column;
    if (!tiling.raw_exponents || part >= tiling.parts || first >= tiling.raw_pitch)
        return 0;
    return __ldcg(reinterpret_cast<const uint32_t *>(tiling.raw_exponents +
                                                     (part * tiling.raw_pitch + first)));
}

DEVICE_INLINE void set_raw_exponents(const Finish &finish, Results &results, uint32_t word)
{
    // Nothing writes the bytes past the last column, and they would raise false doubts.
    const uint64_t past =
        results.column + 4 - smaller<uint64_t>(results.column + 4, finish.job.right.rows);
    if (finish.job.right.split)
        results.left_exponent = byte_of(word, results.row % 4);
    else
        results.right_exponents = past < 4 ? word & ~0U >> 8 * past : 0;
}

template <bool VECTOR>
DEVICE_INLINE float4 load_part(const Finish &finish, uint32_t part, uint32_t row, uint32_t column)
{
    const cg_product &job = finish.job;
    const auto columns = static_cast<uint32_t>(job.right.rows);
    const float *line = finish.tiling.partials
                            ? finish.tiling.partials + (part * job.left.rows + row) * columns
                            : job.out + row * job.out_ld;
    return load4<VECTOR, true>(line, column, part < finish.tiling.parts ? columns : 0);
}

// Adds the parts in order, so results repeat.
template <bool VECTOR, uint32_t IN_FLIGHT>
DEVICE_INLINE void sum_parts(const Finish &finish, Results &results)
{
    float4 rest = {0, 0, 0, 0};
    uint32_t raw = 0;
    for (uint32_t first = 0; first < finish.tiling.parts; first += IN_FLIGHT) {
        float4 parts[IN_FLIGHT];
        uint32_t exponents[IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < IN_FLIGHT; i++) {
            parts[i] = load_part<VECTOR>(finish, first + i, results.row, results.column);
            exponents[i] = load_raw_exponents(finish, results, first + i);
        }
#pragma unroll
        for (uint32_t i = 0; i < IN_FLIGHT; i++) {
            rest = rest + parts[i];
            raw = __vmaxu4(raw, exponents[i]);
        }
        add_exactly(results.sums, rest);
    }
    set_raw_exponents(finish, results, raw);
}

DEVICE_INLINE float most_lost(const Finish &finish, uint32_t left_exponent, uint32_t right_exponent)
{
    return unscale(static_cast<float>(finish.job.depth) * finish.tiling.term_error,
                   cg_scale_for_exponent(left_exponent), cg_scale_for_exponent(right_exponent));
}

// A lower bound of what the errors in a row with these results are measured against.
DEVICE_INLINE float measure_of(const cg_product &job, float4 values)
{
    float measure = 0;
#pragma unroll
    for (uint32_t i = 0; i < 4; i++) {
        const float value = element(values, i);
        measure = fmaxf(measure, job.kind == CG_ATTENTION_SCORES ? cg_softmax_key(value, job.beta)
                                                                 : fabsf(value));
    }
    return measure;
}

DEVICE_INLINE float allowed_error(const cg_product &job, float measure)
{
    return fmaxf(measure * (job.kind == CG_ATTENTION_SCORES ? SCORE_TOLERANCE : DOT_TOLERANCE),
                 job.harmless_error);
}

// For results that are in place already. Returns a bit for each of the block's rows that a few of
// its results do not show to be good. `results` are those of the lane's own row.
template <bool VECTOR> DEVICE_INLINE unsigned rows_to_check(const Finish &finish, Results results)
{
    constexpr uint32_t SAMPLES = 4;
    set_raw_exponents(finish, results, load_raw_exponents(finish, results, 0));
    float measure = 0;
#pragma unroll
    for (uint32_t i = 0; i < SAMPLES; i++)
        measure = fmaxf(
            measure, measure_of(finish.job, load_part<VECTOR>(finish, 0, results.row,
                                                              (blockIdx.y * blockDim.x + i) * 4)));
    const uint32_t right = __reduce_max_sync(FULL_MASK, largest_byte(results.right_exponents));
    const bool unsure =
        lane_id() < finish.block_rows() &&
        most_lost(finish, results.left_exponent, right) > allowed_error(finish.job, measure);
    if (!__syncthreads_or(unsure))
        return 0;
    return block_reduce(
        unsure ? 1U << lane_id() : 0, [](unsigned a, unsigned b) { return a | b; }, 0U);
}

// NaN and infinity stand: fp32 gives them too.
DEVICE_INLINE bool is_doubtful(const Finish &finish, const Results &results)
{
    const cg_product &job = finish.job;
    float4 values = results.sums;
    float measure = __uint_as_float(
        __reduce_max_sync(FULL_MASK, __float_as_uint(fabsf(measure_of(job, values)))));
    if (!__syncthreads_or(
            results.column < job.right.rows &&
            most_lost(finish, results.left_exponent, largest_byte(results.right_exponents)) >
                allowed_error(job, measure)))
        return false;
    measure = block_reduce(measure, Max(), 0.0F);
    bool doubtful = false;
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        doubtful |= results.column + i < job.right.rows && !isnan(element(values, i)) &&
                    most_lost(finish, results.left_exponent, byte_of(results.right_exponents, i)) >
                        allowed_error(job, fmaxf(fabsf(element(values, i)), measure));
    return doubtful;
}

// For a whole warp. A batch is often padded with such rows.
DEVICE_INLINE bool is_zero_row(const cg_product &job, uint32_t row)
{
    float largest = 0;
#pragma unroll 8
    for (uint32_t k = lane_id(); k < job.depth; k += WARP_SIZE)
        largest = fmaxf(largest, fabsf(job.left.data[row * job.left.ld + k]));
    return warp_reduce(largest, Max()) == 0;
}

// For a whole warp: the results of four right rows, from `column` on.
DEVICE_INLINE float4 dots_in_fp32(const cg_product &job, uint32_t row, uint32_t column)
{
    const auto columns = static_cast<uint32_t>(job.right.rows);
    const float *left = job.left.data + row * job.left.ld;
    float4 sums = {0, 0, 0, 0};
    float4 rest = {0, 0, 0, 0};
    if (job.kind == CG_WEIGHTED_SUMS) {
        const cg_softmax_state state = job.states[row];
        const float share = __frcp_rn(state.sum);
#pragma unroll 2
        for (uint32_t k = lane_id(); k < job.depth; k += WARP_SIZE) {
            const float weight =
                cg_softmax_weight(cg_softmax_key(left[k], job.beta), state.peak, job.beta) * share;
            rest = multiply_add(
                load4(job.right.data + k * job.right.ld, column, columns, column + 4 <= columns),
                weight, rest);
            add_exactly(sums, rest);
        }
    } else {
#pragma unroll 2
        for (uint32_t k = lane_id(); k < job.depth; k += WARP_SIZE) {
            float4 right;
#pragma unroll
            for (uint32_t i = 0; i < 4; i++)
                element(right, i) =
                    job.right.data[smaller(column + i, columns - 1) * job.right.ld + k];
            rest = multiply_add(right, left[k], rest);
            add_exactly(sums, rest);
        }
    }
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        element(sums, i) = warp_reduce(element(sums, i), Sum());
    return sums;
}

// Returns whether this thread's sums changed.
DEVICE_INLINE bool sum_doubtful_again(const Finish &finish, Results &results)
{
    const bool doubtful = is_doubtful(finish, results);
    unsigned lanes = __ballot_sync(FULL_MASK, doubtful);
    if (!lanes ||
        (results.left_exponent == CG_LOWEST_EXPONENT && is_zero_row(finish.job, results.row)))
        return false;
    for (; lanes; lanes &= lanes - 1) {
        const int owner = __ffs(static_cast<int>(lanes)) - 1;
        const float4 sums =
            dots_in_fp32(finish.job, results.row, __shfl_sync(FULL_MASK, results.column, owner));
        if (lane_id() == owner)
            results.sums = sums;
    }
    return doubtful;
}

template <bool VECTOR, uint32_t IN_FLIGHT>
__global__ void __launch_bounds__(FINISH_THREADS, IN_FLIGHT > FEW_PARTS || !VECTOR ? 2 : 3)
    finish_dots(const __grid_constant__ Finish finish)
{
    const cg_product &job = finish.job;
    const auto columns = static_cast<uint32_t>(job.right.rows);
    const uint32_t column = (blockIdx.y * blockDim.x + threadIdx.x) * 4;
    // The product has started, so the split operand is complete, and can be read while it runs.
    Results results = start_results(
        finish, finish.block_row() + smaller<uint32_t>(lane_id(), finish.block_rows() - 1), column);
    wait_for_previous_kernel();
    const bool in_place = !finish.tiling.partials;
    for (unsigned rows = in_place ? rows_to_check<VECTOR>(finish, results) : 1; rows;
         rows &= rows - 1) {
        if (in_place)
            results = start_results(finish, finish.block_row() + __ffs(static_cast<int>(rows)) - 1,
                                    column);
        float *out = job.out + results.row * job.out_ld;
        sum_parts<VECTOR, IN_FLIGHT>(finish, results);
        if (!in_place)
            store4(out, column, columns, VECTOR, results.sums);
        if (finish.tiling.raw_exponents && sum_doubtful_again(finish, results))
            store4(out, column, columns, VECTOR, results.sums);
    }
}

template <bool VECTOR> cudaError_t launch_dots(cg_launch on, const Finish &finish)
{
    return finish.tiling.parts <= FEW_PARTS
               ? launch_finish<finish_dots<VECTOR, FEW_PARTS>>(on, finish, 4)
               : launch_finish<finish_dots<VECTOR, 2 * FEW_PARTS>>(on, finish, 4);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_finish_dots(cg_launch on, const cg_product *job, cg_tiling tiling)
{
    const Finish finish = {*job, tiling, tiling.partials ? 1U : WARP_SIZE, 0, 0};
    return is_vectorisable(job->out, job->out_ld, job->right.rows) ? launch_dots<true>(on, finish)
                                                                   : launch_dots<false>(on, finish);
}
