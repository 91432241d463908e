// Writing a query as the second round's product takes it: centred, scaled, and split into two
// halves of fp16 precision.
#ifndef CG_KERNELS_INDEX_CUDA_PRODUCT_QUERY_CUH
#define CG_KERNELS_INDEX_CUDA_PRODUCT_QUERY_CUH

#include "cuda/split.cuh"
#include "index/cuda/task.cuh"

namespace cgrt
{

// The tensor cores sum so many columns at a time, in one line of each half.
constexpr uint32_t PRODUCT_COLUMNS = LINE_BYTES / sizeof(__half);
// In roundings of fp32, relative to |p||r|: 2 for centring, 12 for splitting, and 20 for each of
// the four instructions that sum a line, which truncate. One more comes with each line.
constexpr uint32_t PRODUCT_ROUNDINGS = 96;

// query x factor - mean x share, rounded once.
DEVICE_INLINE float4 centred_query(const float *values, const void *codebook, uint32_t column,
                                   double factor, double share)
{
    const float4 query = reinterpret_cast<const float4 *>(values)[column / 4];
    const float4 mean = mean_at(codebook, column);
    const auto rest = [&](double value, double centre) {
        return static_cast<float>(value * factor - centre * share);
    };
    return {rest(query.x, mean.x), rest(query.y, mean.y), rest(query.z, mean.z),
            rest(query.w, mean.w)};
}

DEVICE_INLINE bool is_multiplied(const cg_part_state &part)
{
    return !part.part.given_keys && part.weight_share > 0;
}

DEVICE_INLINE uint8_t *product_lines(const cg_batch &batch, const cg_part_state &part)
{
    return batch.halves + first_column(batch, part.first_block) * 2 * sizeof(__half);
}

// The terms of a query whose only error is the product's.
DEVICE_INLINE cg_query_terms product_terms_of(const cg_space_shape &shape, cg_query_measures query)
{
    cg_measures &measures = query.code;
    measures.scale = 1 / cg_scale_for(static_cast<float>(measures.length));
    measures.reach = measures.length;
    measures.fine_error =
        measures.length * cg_sum_error(PRODUCT_ROUNDINGS + DIV_CEIL(shape.ld, PRODUCT_COLUMNS));
    return cg_query_terms_of(shape.metric, &query);
}

// The block puts the task's query in this place among the second round's.
DEVICE_INLINE void write_product_query(const Task &task, const cg_part_state &part,
                                       const cg_coded_query &coded, uint32_t place)
{
    const cg_batch &batch = task.batch;
    const float *values = batch.values + query_column(batch, part, task.query);
    const float lift = (part.part.shape.metric == CG_L2 ? 2 : 1) / coded.product_terms.scale;
    const uint32_t columns = cg_code_length(part.part.shape.dim);
    for (uint32_t column = threadIdx.x * 4; column < columns; column += blockDim.x * 4) {
        const float4 rest = centred_query(values, part.view.codes.codebook, column, coded.factor,
                                          coded.product_terms.share) *
                            lift;
        const auto word = [&](uint32_t half, uint32_t pair) -> uint32_t & {
            return *line_word(product_lines(batch, part), batch, batch.on_wgmma[CG_OVER_ROWS],
                              column / PRODUCT_COLUMNS * 2 + half, place, column / 4 % 4,
                              column / 16 % 4 * 2 + pair);
        };
        split_pair(rest.x, rest.y, word(0, 0), word(1, 0));
        split_pair(rest.z, rest.w, word(0, 1), word(1, 1));
    }
    for (uint32_t hand = threadIdx.x; batch.scans_crowds && hand < batch.k; hand += blockDim.x)
        batch.crowd_hands[task.number() * batch.k + hand] = {-INFINITY, CG_NO_SLOT};
    if (threadIdx.x == 0)
        batch.product_queries[task.group * batch.queries + place] = task.query;
}

} // namespace cgrt

#endif
