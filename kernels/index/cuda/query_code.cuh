// A block loads one query, and encodes it.
#ifndef CG_KERNELS_INDEX_CUDA_QUERY_CODE_CUH
#define CG_KERNELS_INDEX_CUDA_QUERY_CODE_CUH

#include "index/cuda/code.cuh"
#include "index/cuda/product_query.cuh"

namespace cgrt
{

// The order of the sum of a query's squares, and so the last bit of a cosine, depends on this.
constexpr unsigned QUERY_THREADS = 384;

DEVICE_INLINE double block_total(double value)
{
    return block_reduce(value, Sum(), 0.0);
}

// Copies the query to `values`, in whole code blocks. Until it is encoded, it has terms that let
// every row pass.
DEVICE_INLINE cg_coded_query load_query(const cg_space_shape &shape, const float *source,
                                        float *values)
{
    double squares = 0;
    // The source may be across the bus, so several loads are waited for together.
    constexpr uint32_t AT_ONCE = 4;
    const uint32_t length = cg_code_length(shape.dim);
    for (uint32_t first = threadIdx.x; first < length; first += AT_ONCE * QUERY_THREADS) {
        float loaded[AT_ONCE];
#pragma unroll
        for (uint32_t i = 0, k = first; i < AT_ONCE; i++, k += QUERY_THREADS)
            loaded[i] = k < shape.dim ? source[k] : 0;
#pragma unroll
        for (uint32_t i = 0, k = first; i < AT_ONCE; i++, k += QUERY_THREADS) {
            if (k < length)
                values[k] = loaded[i];
            squares += static_cast<double>(loaded[i]) * loaded[i];
        }
    }
    cg_coded_query coded = {};
    coded.squares = squares = block_total(squares);
    coded.factor = shape.metric != CG_COSINE ? 1 : (squares == 0 ? 0 : 1 / sqrt(squares));
    coded.constant.slack = INFINITY;
    return coded;
}

DEVICE_INLINE bool can_be_bounded(const cg_coded_query &coded)
{
    return coded.squares * coded.factor * coded.factor <= CG_LONGEST_SQUARED;
}

// Against it, every row has a dot product and a cosine of 0.
DEVICE_INLINE bool is_zero(const cg_space_shape &shape, const cg_coded_query &coded)
{
    return coded.squares == 0 && shape.metric != CG_L2;
}

// Stores the codes for the scan, and with a second digit in the order of a row's.
DEVICE_INLINE void store_codes(const Task &task, const cg_part_state &part, uint32_t column,
                               const int (&codes)[4], float (&refined)[4])
{
    const cg_batch &batch = task.batch;
    int digits[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const auto first = static_cast<float>(codes[i]);
        digits[i] = __float2int_rn((refined[i] - first) * DIGIT_BASE);
        refined[i] = first + static_cast<float>(digits[i]) / DIGIT_BASE;
    }
    if (batch.codes)
        *line_word(batch.codes + first_column(batch, part.first_block), batch,
                   batch.on_wgmma[CG_OVER_CODES], column / CG_CODE_BLOCK, task.query, lane_id() / 8,
                   lane_id() % 8) = packed_bytes(codes);
    reinterpret_cast<uint2 *>(
        batch.digits)[(query_column(batch, part, task.query) + column) / 4] = {
        packed_bytes(codes), packed_bytes(digits)};
}

// Fills in what bounds need. `coded` has its squares and its factor.
DEVICE_INLINE void encode_query(const Task &task, const cg_part_state &part, const float *values,
                                cg_coded_query &coded)
{
    const cg_space_shape &shape = part.part.shape;
    const auto *mean = static_cast<const float *>(part.view.codes.codebook);
    const bool l2 = shape.metric == CG_L2;
    // For L2, the first is the squared distance from the mean.
    double sums[2] = {0, 0};
    for (uint32_t k = threadIdx.x; k < shape.dim; k += QUERY_THREADS) {
        const double value = values[k];
        sums[0] += l2 ? (value - mean[k]) * (value - mean[k]) : value * mean[k];
        sums[1] += static_cast<double>(mean[k]) * mean[k];
    }
    const double along_mean = block_total(sums[0]) * coded.factor;
    const double mean_squares = block_total(sums[1]);
    const double mean_length = sqrt(mean_squares);
    const float share = cg_share_of(shape.metric, along_mean, mean_squares);
    const auto rest_at = [&](uint32_t column) {
        return centred_query(values, mean, column, coded.factor, share);
    };
    const auto emit = [&](uint32_t column, const int(&codes)[4], float(&refined)[4]) {
        store_codes(task, part, column, codes, refined);
    };
    cg_measures measures = with_code(part.view.codes.code, [&](auto code) {
        return code.encode_query(shape.dim, mean, rest_at, emit);
    });
    coded.terms = cg_query_terms_of(shape.metric, &measures, share, mean_length);
    measures.fine_error = measures.coarse_error;
    coded.refined_terms = cg_query_terms_of(shape.metric, &measures, share, mean_length);
    coded.product_terms = product_terms_of(shape, measures, share, mean_length);
    coded.constant =
        cg_constant_of(shape.metric, along_mean, along_mean,
                       sqrt(coded.squares) * coded.factor * mean_length, measures.sum_error);
}

} // namespace cgrt

#endif
