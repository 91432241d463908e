// Making a space's axes orthonormal, and measuring how nearly they are. Bound by latency, since
// each panel waits for the one before. A block owns a panel, and a thread four of its columns.
#include "cuda/common.cuh"
#include "index/cuda/basis_launch.h"

namespace cgrt
{
namespace
{

constexpr int PANEL = CG_AXES_PANEL;
constexpr unsigned MOST_THREADS = CG_MOST_AXES / 4;
constexpr unsigned DEFECT_THREADS = 256;

DEVICE_INLINE float4 *axis_at(const cg_edit_axes &job, uint32_t axis)
{
    return reinterpret_cast<float4 *>(job.axes + uint64_t{axis} * cg_code_length(job.dim));
}

__global__ void __launch_bounds__(MOST_THREADS) start_axes(const __grid_constant__ cg_edit_axes job)
{
    wait_for_previous_kernel();
    const uint32_t axis = job.first + blockIdx.x;
    const auto value = [&](uint32_t i) {
        return cg_starting_value(job.dim, axis, threadIdx.x * 4 + i);
    };
    axis_at(job, axis)[threadIdx.x] = {value(0), value(1), value(2), value(3)};
    if (threadIdx.x == 0)
        job.covariance[uint64_t{axis} * cg_code_length(job.dim) + axis] += job.ridge;
}

// Gives lane i the product of the pivot with axis i % PANEL. Turns alternate between two halves of
// shared memory, so that each needs only one barrier.
DEVICE_INLINE float products_with(float4 pivot, const float4 (&own)[PANEL], int turn)
{
    __shared__ float of_warp[2][MAX_WARPS * PANEL];
    float products[PANEL];
#pragma unroll
    for (int i = 0; i < PANEL; i++)
        products[i] = dot_add(pivot, own[i], 0);
    const float in_warp = warp_sum_each(products);
    if (lane_id() < PANEL)
        of_warp[turn % 2][warp_id() * PANEL + lane_id()] = in_warp;
    __syncthreads();
    float total = 0;
    for (uint32_t i = lane_id(); i < blockDim.x / WARP_SIZE * PANEL; i += WARP_SIZE)
        total += of_warp[turn % 2][i];
#pragma unroll
    for (int offset = PANEL; offset < WARP_SIZE; offset *= 2)
        total += __shfl_xor_sync(FULL_MASK, total, offset);
    return total;
}

// Takes the finished panel that ends at `first` out of the axes from there on, if `takes_out`. The
// first block then finishes its own, if `finishes`.
__global__ void __launch_bounds__(MOST_THREADS)
    orthogonalise(const __grid_constant__ cg_edit_axes job, const uint32_t first,
                  const bool takes_out, const bool finishes)
{
    wait_for_previous_kernel();
    const uint32_t start = first + blockIdx.x * PANEL;
    float4 own[PANEL];
#pragma unroll
    for (int i = 0; i < PANEL; i++)
        own[i] = start + i < job.dim ? axis_at(job, start + i)[threadIdx.x] : float4{};
    float4 next = takes_out ? axis_at(job, first - PANEL)[threadIdx.x] : float4{};
#pragma unroll 1
    for (int turn = 0; takes_out && turn < PANEL; turn++) {
        const float4 pivot = next;
        next = axis_at(job, first - PANEL + smaller(turn + 1, PANEL - 1))[threadIdx.x];
        const float product = products_with(pivot, own, turn);
#pragma unroll
        for (int i = 0; i < PANEL; i++)
            own[i] = multiply_add(pivot, -__shfl_sync(FULL_MASK, product, i), own[i]);
    }
    if (finishes && blockIdx.x == 0) {
#pragma unroll
        for (int turn = 0; turn < PANEL; turn++) {
            const float product = products_with(own[turn], own, turn);
            const float squares = __shfl_sync(FULL_MASK, product, turn);
            const float inverse = squares > 0 ? rsqrtf(squares) : 0;
            own[turn] = own[turn] * inverse;
#pragma unroll
            for (int i = turn + 1; i < PANEL; i++)
                own[i] =
                    multiply_add(own[turn], -__shfl_sync(FULL_MASK, product, i) * inverse, own[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < PANEL; i++)
        if (start + i < job.dim)
            axis_at(job, start + i)[threadIdx.x] = own[i];
}

// Here a block owns an axis, and its warps share out those up to it.
__global__ void __launch_bounds__(DEFECT_THREADS)
    measure_defect(const __grid_constant__ cg_edit_axes job)
{
    wait_for_previous_kernel();
    const uint32_t axis = job.first + blockIdx.x;
    double squares = 0;
    for (uint32_t other = warp_id(); other <= axis; other += DEFECT_THREADS / WARP_SIZE) {
        double product = 0;
#pragma unroll 2
        for (uint32_t k = lane_id(); k < cg_code_length(job.dim) / 4; k += WARP_SIZE) {
            const float4 a = axis_at(job, axis)[k];
            const float4 b = axis_at(job, other)[k];
            product +=
                double{a.x} * b.x + double{a.y} * b.y + double{a.z} * b.z + double{a.w} * b.w;
        }
        const double off = warp_reduce(product, Sum()) - (other == axis);
        squares += (other == axis ? 1 : 2) * off * off;
    }
    squares = block_reduce(lane_id() == 0 ? squares : 0, Sum(), 0.0);
    if (threadIdx.x == 0)
        job.defects[axis] = squares;
}

cudaError_t launch_orthogonalise(cg_launch on, const cg_edit_axes &job, unsigned threads)
{
    const uint32_t end = job.first + job.count;
    cudaError_t status = cudaSuccess;
    for (uint32_t first = job.first; first <= end && first < job.dim && status == cudaSuccess;
         first += PANEL) {
        const bool takes_out = first > job.first;
        status = launch<orthogonalise>(on, dim3(takes_out ? DIV_CEIL(job.dim - first, PANEL) : 1),
                                       threads, job, first, takes_out, first < end);
    }
    return status;
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_edit_axes(cg_launch on, const cg_edit_axes *job)
{
    const unsigned threads = cg_code_length(job->dim) / 4;
    switch (job->step) {
    case CG_START_AXES:
        return launch<start_axes>(on, dim3(job->count), threads, *job);
    case CG_ORTHOGONALISE:
        return launch_orthogonalise(on, *job, threads);
    case CG_MEASURE_DEFECT:
        return launch<measure_defect>(on, dim3(job->count), DEFECT_THREADS, *job);
    }
    return cudaErrorInvalidValue;
}
