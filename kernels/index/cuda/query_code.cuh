// A block loads one query, and encodes it.
#ifndef CG_KERNELS_INDEX_CUDA_QUERY_CODE_CUH
#define CG_KERNELS_INDEX_CUDA_QUERY_CODE_CUH

#include "index/cuda/home.cuh"
#include "index/cuda/product_query.cuh"
#include "index/cuda/rotated.cuh"

namespace cgrt
{

// The order of the sum of a query's squares, and so the last bit of a cosine, depends on this.
constexpr unsigned QUERY_THREADS = 384;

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
    coded.squares = squares = block_reduce(squares, Sum(), 0.0);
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

// Chooses the share of the mean, and fills in the constant. `coded` has its squares and its factor.
DEVICE_INLINE void centre_query(const cg_batch &batch, const cg_part_state &part,
                                const float *values, cg_coded_query &coded)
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
    block_totals(sums);
    if (threadIdx.x == 0) {
        const double along_mean = sums[0] * coded.factor;
        coded.mean_length = sqrt(sums[1]);
        coded.share =
            may_have_home(batch, part) ? 1 : cg_share_of(shape.metric, along_mean, sums[1]);
        coded.constant = cg_constant_of(shape.metric, along_mean, along_mean,
                                        sqrt(coded.squares) * coded.factor * coded.mean_length,
                                        sum_error_for(shape.dim));
    }
    __syncthreads();
}

// What a basis is multiplied by.
DEVICE_INLINE void write_rest(const cg_part_state &part, const float *values,
                              const cg_coded_query &coded, float *rest)
{
    for (uint32_t column = threadIdx.x * 4; column < cg_code_length(part.part.shape.dim);
         column += QUERY_THREADS * 4)
        reinterpret_cast<float4 *>(rest)[column / 4] =
            centred_query(values, part.view.codes.codebook, column, coded.factor, coded.share);
}

// Turns the query's products with the centres, times `factor`, into what its bounds add.
DEVICE_INLINE void finish_centre_terms(const Task &task, const cg_part_state &part, float factor,
                                       float slack)
{
    if (!cg_has_centres(&part.view.codes) || threadIdx.x > part.view.codes.basis_rows)
        return;
    static_assert(CG_MOST_CENTRES < QUERY_THREADS);
    float &term = centre_term(task, part, threadIdx.x);
    term = threadIdx.x && factor != 0 ? fmaf(term, factor, slack) : slack;
}

// The first thread of each warp fills in one set of terms, so that all are made at once.
DEVICE_INLINE void write_terms(const cg_part_state &part, cg_query_measures query, Home home,
                               const BlockLengths &lengths, cg_coded_query &coded)
{
    constexpr int REFINING_WARP = CG_LEVELS;
    constexpr int PRODUCT_WARP = CG_LEVELS + 1;
    static_assert(PRODUCT_WARP < QUERY_THREADS / WARP_SIZE);
    __shared__ cg_block_measures blocks[2][CG_MOST_AXIS_BLOCKS];
    const cg_space_shape &shape = part.part.shape;
    if (cg_has_axes(&part.view.codes)) {
        if (const uint32_t b = lane_id(); warp_id() < 2 && b < cg_code_blocks(shape.dim)) {
            const auto weight = static_cast<float>(b ? 1 : part.lead_weight);
            blocks[warp_id()][b] = {lengths[0][b] * weight, lengths[1 + warp_id()][b] * weight};
        }
        __syncthreads();
    }
    if (lane_id() != 0 || warp_id() > PRODUCT_WARP)
        return;
    if (warp_id() == PRODUCT_WARP) {
        coded.product_terms = product_terms_of(shape, query);
        return;
    }
    const bool refines = warp_id() == REFINING_WARP;
    query = home.centre ? Home::measures_of(query) : query;
    query.code.fine_error = refines ? query.code.coarse_error : query.code.fine_error;
    cg_query_terms terms = cg_query_terms_at(&shape, &part.view.codes, &query, blocks[refines],
                                             part.rungs[refines ? CG_TOP_LEVEL : warp_id()]);
    terms.error -= home.slope(shape.metric);
    (refines ? coded.refined_terms : coded.terms[warp_id()]) = terms;
}

// Fills in what bounds need, for a query that is centred and has its products with any basis.
DEVICE_INLINE void encode_query(const Task &task, const cg_part_state &part, const float *values,
                                cg_coded_query &coded)
{
    __shared__ BlockLengths lengths;
    const cg_space_shape &shape = part.part.shape;
    const cg_codes &codes = part.view.codes;
    const double factor = coded.factor;
    const float share = coded.share;
    const Home home = may_have_home(task.batch, part) ? Home(task, part, coded) : Home();
    const auto four_at = [&](uint32_t column) -> CodedFour {
        const float4 rest = centred_query(values, codes.codebook, column, factor, share);
        if (!cg_has_axes(&codes))
            return {rest, home.centre ? home.rest_of(rest, part, column) : rest};
        const float steps = column < CG_CODE_BLOCK ? static_cast<float>(part.lead_weight) : 1;
        return {rest,
                load4<false>(&product_with(task.batch, part, task.query, 0), column, shape.dim) *
                    (codes.basis->spreads[column / CG_CODE_BLOCK] / steps)};
    };
    const auto emit = [&](uint32_t column, const int(&rounded)[4], float(&refined)[4]) {
        store_codes(task, part, column, rounded, refined);
    };
    const cg_query_measures query = {encode_vector(shape.dim, codes, 0, four_at, emit, lengths),
                                     share, coded.mean_length};
    write_terms(part, query, home, lengths, coded);
    if (home.centre) {
        if (threadIdx.x <= codes.basis_rows)
            centre_term(task, part, threadIdx.x) =
                threadIdx.x == home.centre ? home.term(part, coded, query.code) : NAN;
        if (threadIdx.x == 0)
            coded.home_slope = home.slope(shape.metric);
    } else if (cg_has_centres(&codes)) {
        const float slack = cg_rounded_up(cg_centre_slack(&shape, &codes, &query));
        finish_centre_terms(task, part, shape.metric == CG_L2 ? 2 : 1, slack);
        if (threadIdx.x == 0)
            coded.centre_slack = slack;
    }
    __syncthreads();
}

} // namespace cgrt

#endif
