// Kernels that move values without summing them: row copies, and fusion's packing and folding.
// All are bound by memory, and keep a warp's reads and writes contiguous.
#include "cuda/common.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = 256;
constexpr unsigned COPIES_PER_THREAD = 4;
constexpr unsigned FOLD_TILE = 64;

// A row has `width` threads of a block, so that short rows share one.
__global__ void __launch_bounds__(THREADS) copy_rows(const cg_copy_rows job, const unsigned width)
{
    wait_for_previous_kernel();
    const uint64_t first = uint64_t{blockIdx.x} * width * COPIES_PER_THREAD + threadIdx.x % width;
    const uint64_t rows = THREADS / width;
    for (uint64_t row = blockIdx.y * rows + threadIdx.x / width; row < job.source.rows;
         row += gridDim.y * rows) {
        float values[COPIES_PER_THREAD];
#pragma unroll
        for (uint64_t i = 0; i < COPIES_PER_THREAD; i++)
            if (first + i * width < job.columns)
                values[i] = job.source.data[row * job.source.ld + first + i * width];
#pragma unroll
        for (uint64_t i = 0; i < COPIES_PER_THREAD; i++)
            if (first + i * width < job.columns)
                job.destination[row * job.destination_ld + first + i * width] = values[i];
    }
}

__global__ void __launch_bounds__(THREADS) gather(const __grid_constant__ cg_gather job)
{
    wait_for_previous_kernel();
    const uint32_t position = job.run.starts[0] + blockIdx.x * THREADS + threadIdx.x;
    if (position >= job.run.starts[job.run.count])
        return;
    const uint64_t from =
        cg_padded_position(&job.run, cg_expert_at(&job.run, position), position, job.expert_stride);
#pragma unroll 4
    for (uint64_t row = blockIdx.y; row < job.padded.rows; row += gridDim.y)
        job.packed[row * job.packed_ld + position] = job.padded.data[row * job.padded.ld + from];
}

__global__ void __launch_bounds__(THREADS) gate(const __grid_constant__ cg_gate job)
{
    wait_for_previous_kernel();
    const uint64_t column = uint64_t{blockIdx.x} * THREADS + threadIdx.x;
    if (column < job.outputs)
        cg_gate_column(&job, column);
}

// A block transposes one square tile through shared memory.
__global__ void __launch_bounds__(THREADS) fold(const __grid_constant__ cg_fold job)
{
    __shared__ float tile[FOLD_TILE][FOLD_TILE + 1];
    wait_for_previous_kernel();
    const uint32_t first_position = job.run.starts[0] + blockIdx.x * FOLD_TILE;
    const uint32_t end = job.run.starts[job.run.count];
    const uint64_t first_output = uint64_t{blockIdx.y} * FOLD_TILE;
    const uint32_t across = threadIdx.x % FOLD_TILE;
    uint32_t expert = cg_expert_at(&job.run, first_position);
#pragma unroll 4
    for (uint32_t down = threadIdx.x / FOLD_TILE; down < FOLD_TILE; down += THREADS / FOLD_TILE) {
        const uint32_t position = first_position + down;
        const uint64_t output = first_output + across;
        if (position < end && output < job.outputs) {
            while (job.run.starts[expert + 1] <= position)
                expert++;
            const uint64_t row = cg_padded_position(&job.run, expert, position, job.expert_stride);
            tile[down][across] = job.shares[(job.run.first + expert) * job.outputs + output] *
                                 job.weights[row * job.weight_ld + output];
        }
    }
    __syncthreads();
    for (uint32_t down = threadIdx.x / FOLD_TILE; down < FOLD_TILE; down += THREADS / FOLD_TILE)
        if (first_position + across < end && first_output + down < job.outputs)
            job.folded[(first_output + down) * job.folded_ld + first_position + across] =
                tile[across][down];
}

uint64_t positions_in(const cg_expert_run &run)
{
    return run.starts[run.count] - run.starts[0];
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_copy_rows(cg_launch on, const cg_copy_rows *job)
{
    unsigned width = THREADS;
    while (width > 4 && width / 2 * COPIES_PER_THREAD >= job->columns)
        width /= 2;
    const dim3 grid = grid_over(DIV_CEIL(job->source.rows, THREADS / width), job->columns,
                                uint64_t{width} * COPIES_PER_THREAD);
    return launch<copy_rows>(on, grid, THREADS, *job, width);
}

cudaError_t cg_launch_gather(cg_launch on, const cg_gather *job)
{
    return launch<gather>(
        on,
        grid_over(DIV_CEIL(job->padded.rows, COPIES_PER_THREAD), positions_in(job->run), THREADS),
        THREADS, *job);
}

cudaError_t cg_launch_gate(cg_launch on, const cg_gate *job)
{
    return launch<gate>(on, grid_over(1, job->outputs, THREADS), THREADS, *job);
}

cudaError_t cg_launch_fold(cg_launch on, const cg_fold *job)
{
    return launch<fold>(
        on, grid_over(DIV_CEIL(job->outputs, FOLD_TILE), positions_in(job->run), FOLD_TILE),
        THREADS, *job);
}
