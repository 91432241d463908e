// Encoding stored rows. Bound by the latency of a block's reductions; a block owns a row.
#include "index/cuda/basis_launch.h"
#include "index/cuda/block.cuh"
#include "index/cuda/planes.cuh"
#include "index/cuda/rotated.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned MOST_THREADS = 128;

// The fewest warps that need no more rounds for a row's code blocks than the most would.
unsigned threads_for(const cg_row_batch &batch)
{
    const unsigned blocks = cg_code_blocks(batch.shape.dim);
    return DIV_CEIL(blocks, DIV_CEIL(blocks, MOST_THREADS / WARP_SIZE)) * WARP_SIZE;
}

// Of a vector whose values from a column on are `four_at(column)`.
template <typename Four>
DEVICE_INLINE UnitFactor unit_factor(const cg_space_shape &shape, Four four_at)
{
    float largest = 0;
    for (uint32_t column = threadIdx.x * 4; column < shape.ld; column += blockDim.x * 4)
        largest = largest_of(four_at(column), largest);
    const float lift = cg_scale_for(block_reduce(largest, Max(), 0.0F));
    float squares = 0;
    for (uint32_t column = threadIdx.x * 4; column < shape.ld; column += blockDim.x * 4) {
        const float4 values = four_at(column) * lift;
        squares = dot_add(values, values, squares);
    }
    squares = block_reduce(squares, Sum(), 0.0F);
    return {lift, squares == 0 ? 0 : 1 / sqrtf(squares)};
}

DEVICE_INLINE UnitFactor factor_of_row(const cg_space_shape &shape, const void *row)
{
    if (shape.metric != CG_COSINE)
        return {1, 1};
    return unit_factor(shape, [&](uint32_t column) { return stored_values(shape, row, column); });
}

__global__ void __launch_bounds__(MOST_THREADS)
    centre_rows(const __grid_constant__ cg_centre_rows job)
{
    wait_for_previous_kernel();
    const cg_space_shape &shape = job.batch.shape;
    const void *row = cg_batch_row(&job.batch, blockIdx.x);
    const UnitFactor unit = factor_of_row(shape, row);
    const auto rest_at = [&](uint32_t column) {
        return centred(stored_values(shape, row, column), unit, mean_at(job.codebook, column));
    };
    const UnitFactor own = job.lengths ? unit_factor(shape, rest_at) : UnitFactor{1, 1};
    if (job.lengths && threadIdx.x == 0)
        job.lengths[blockIdx.x] = own.rest == 0 ? 0 : 1 / own.rest / own.power_of_two;
    float *out = job.rests + blockIdx.x * job.row_stride;
    for (uint32_t column = threadIdx.x * 4; column < shape.ld; column += blockDim.x * 4) {
        const float4 four = rest_at(column) * own.power_of_two * own.rest;
        if (job.column_stride == 1) {
            *reinterpret_cast<float4 *>(out + column) = four;
            continue;
        }
        const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            if (column + i < shape.dim)
                out[(column + i) * job.column_stride] = values[i];
    }
}

// Every warp finds the same one.
DEVICE_INLINE uint32_t nearest_centre(const cg_codes &codes, const float *products)
{
    uint64_t best = uint64_t{ordered(0)} << 32;
    for (uint32_t i = lane_id(); i < codes.basis_rows; i += WARP_SIZE) {
        const float gain = 2 * products[i] - codes.basis->centre_squares[i];
        best = gain > 0 ? larger(best, uint64_t{ordered(gain)} << 32 | (i + 1)) : best;
    }
    return static_cast<uint32_t>(
        warp_reduce(best, [](uint64_t a, uint64_t b) { return larger(a, b); }));
}

// Every warp finds the same.
DEVICE_INLINE float worst_block(const float *lengths, uint32_t dim)
{
    return warp_reduce(
        static_cast<uint32_t>(lane_id()) < cg_code_blocks(dim) ? lengths[lane_id()] : 0, Max());
}

__global__ void __launch_bounds__(MOST_THREADS, 8)
    encode_rows(const __grid_constant__ cg_encode job)
{
    __shared__ BlockLengths blocks;
    wait_for_previous_kernel();
    const cg_space_shape &shape = job.batch.shape;
    const cg_codes &codes = job.codes;
    const uint32_t slot = cg_batch_slot(&job.batch, blockIdx.x);
    const void *row = cg_batch_row(&job.batch, blockIdx.x);
    const float *products = job.products + uint64_t{blockIdx.x} * job.products_ld;
    const UnitFactor unit = factor_of_row(shape, row);
    const uint32_t centre = cg_has_centres(&codes) ? nearest_centre(codes, products) : 0;
    const auto four_at = [&](uint32_t column) -> CodedFour {
        const float4 rest =
            centred(stored_values(shape, row, column), unit, mean_at(codes.codebook, column));
        if (cg_has_axes(&codes))
            return {rest, load4<false>(products, column, shape.dim) *
                              (1 / codes.basis->spreads[column / CG_CODE_BLOCK])};
        if (!centre)
            return {rest, rest};
        const float4 nearest = mean_at(cg_basis_vector(codes.basis, shape.dim, centre - 1), column);
        return {rest, multiply_add(nearest, -1.0F, rest)};
    };
    const auto emit = [&](uint32_t column, const int(&values)[4], float(&coarse)[4]) {
        store_in_planes(codes.columns[CG_HIGH_PLANE], codes.columns[CG_LOW_PLANE],
                        plane_offset(slot, column / CG_CODE_BLOCK, cg_code_blocks(shape.dim)),
                        packed_bytes(values));
#pragma unroll
        for (int i = 0; i < 4; i++)
            coarse[i] = static_cast<float>(coarse_value(values[i]));
    };
    cg_measures measures = encode_vector(shape.dim, codes, centre, four_at, emit, blocks);
    if (cg_has_axes(&codes)) {
        measures.reach = worst_block(blocks[0], shape.dim);
        measures.fine_error = worst_block(blocks[1], shape.dim);
        measures.coarse_error = worst_block(blocks[2], shape.dim);
    }
    if (threadIdx.x != 0)
        return;
    static_cast<cg_row_terms *>(codes.columns[CG_TERMS_COLUMN])[slot] =
        cg_row_terms_of(shape.metric, &measures, &codes);
    if (shape.metric == CG_COSINE)
        static_cast<UnitFactor *>(job.codes.columns[CG_FACTORS_COLUMN])[slot] = unit;
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cg_code_layout cg_cuda_code_layout(const cg_space_shape *shape)
{
    cg_code_layout layout = {};
    layout.slot_bytes[CG_HIGH_PLANE] = layout.slot_bytes[CG_LOW_PLANE] =
        cg_code_blocks(shape->dim) * PLANE_BLOCK_BYTES;
    layout.slot_bytes[CG_TERMS_COLUMN] = sizeof(cg_row_terms);
    layout.slot_bytes[CG_FACTORS_COLUMN] = shape->metric == CG_COSINE ? sizeof(UnitFactor) : 0;
    layout.group_slots = GROUP_SLOTS;
    layout.codebook_bytes = cg_code_length(shape->dim) * sizeof(float);
    return layout;
}

cudaError_t cg_launch_centre_rows(cg_launch on, const cg_centre_rows *job)
{
    return launch<centre_rows>(on, dim3(job->batch.count), threads_for(job->batch), *job);
}

cudaError_t cg_launch_encode(cg_launch on, const cg_encode *job)
{
    return launch<encode_rows>(on, dim3(job->batch.count), threads_for(job->batch), *job);
}
