// Encoding stored rows. Bound by the latency of a block's reductions; a block owns a row.
#include "index/cuda/code.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = 128;

DEVICE_INLINE UnitFactor unit_factor(const cg_space_shape &shape, const void *row)
{
    float largest = 0;
    for (uint32_t column = threadIdx.x * 4; column < shape.ld; column += THREADS * 4)
        largest = largest_of(stored_values(shape, row, column), largest);
    const float lift = cg_scale_for(block_reduce(largest, Max(), 0.0F));
    float squares = 0;
    for (uint32_t column = threadIdx.x * 4; column < shape.ld; column += THREADS * 4) {
        const float4 values = stored_values(shape, row, column) * lift;
        squares = dot_add(values, values, squares);
    }
    squares = block_reduce(squares, Sum(), 0.0F);
    return {lift, squares == 0 ? 0 : 1 / sqrtf(squares)};
}

__global__ void __launch_bounds__(THREADS) encode_rows(const __grid_constant__ cg_encode job)
{
    wait_for_previous_kernel();
    const cg_space_shape &shape = job.batch.shape;
    const uint32_t slot = cg_batch_slot(&job.batch, blockIdx.x);
    const void *row = cg_batch_row(&job.batch, blockIdx.x);
    const UnitFactor unit = shape.metric == CG_COSINE ? unit_factor(shape, row) : UnitFactor{1, 1};
    const auto rest_at = [&](uint32_t column) {
        return centred(stored_values(shape, row, column), unit,
                       mean_at(job.codes.codebook, column));
    };
    const cg_measures measures = with_code(job.codes.code, [&](auto code) {
        return code.encode_row(shape.dim, job.codes, slot, rest_at);
    });
    if (threadIdx.x != 0)
        return;
    static_cast<cg_row_terms *>(job.codes.columns[CG_TERMS_COLUMN])[slot] =
        cg_row_terms_of(shape.metric, &measures);
    if (shape.metric == CG_COSINE)
        static_cast<UnitFactor *>(job.codes.columns[CG_FACTORS_COLUMN])[slot] = unit;
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cg_code_layout cg_cuda_code_layout(cg_code code, const cg_space_shape *shape)
{
    return with_code(code, [&](auto chosen) { return chosen.layout(*shape); });
}

cudaError_t cg_launch_train(cg_launch on, const cg_train *job)
{
    return with_code(job->code, [&](auto code) { return code.train(on, *job); });
}

cudaError_t cg_launch_encode(cg_launch on, const cg_encode *job)
{
    return launch<encode_rows>(on, dim3(job->batch.count), THREADS, *job);
}
