// What the kernels that finish a product share. A block owns a run of columns in one or more rows.
#ifndef CG_KERNELS_CUDA_FINISH_CUH
#define CG_KERNELS_CUDA_FINISH_CUH

#include "cuda/tiles.cuh"

namespace cgrt
{

constexpr uint32_t FINISH_THREADS = 256;

struct Finish {
    cg_product job;
    cg_tiling tiling;
    // At most one for each lane.
    uint32_t rows_per_block;
    // Of one launch.
    uint32_t first_row;
    uint32_t end_row;

    DEVICE_INLINE uint32_t block_row() const
    {
        return first_row + blockIdx.x * rows_per_block;
    }

    DEVICE_INLINE uint32_t block_rows() const
    {
        return smaller(rows_per_block, end_row - block_row());
    }
};

// Past the L1 cache, which may hold an older operand's until the kernel before has been waited for.
DEVICE_INLINE cg_row_scale split_scale(const cg_operand &operand, uint64_t row)
{
    const float2 both =
        __ldcg(static_cast<const float2 *>(operand.split) + smaller(row, operand.rows - 1));
    return {both.x, both.y};
}

template <auto KERNEL>
cudaError_t launch_finish(cg_launch on, Finish finish, uint64_t columns_per_thread)
{
    // Even if every result is computed again, a small card ends such a launch within a second.
    constexpr uint64_t MOST_TERMS = 20'000'000'000;
    const cg_product &job = finish.job;
    const uint64_t slab = larger<uint64_t>(MOST_TERMS / (job.right.rows * job.depth), 1);
    const uint64_t warps = DIV_CEIL(job.right.rows, columns_per_thread * WARP_SIZE);
    const auto blocks = static_cast<unsigned>(DIV_CEIL(warps, FINISH_THREADS / WARP_SIZE));
    const auto threads = static_cast<unsigned>(DIV_CEIL(warps, blocks) * WARP_SIZE);
    // And so does one block.
    finish.rows_per_block = static_cast<uint32_t>(smaller<uint64_t>(
        finish.rows_per_block,
        larger<uint64_t>(MOST_TERMS / 16 / (threads * columns_per_thread * job.depth), 1)));
    cudaError_t status = cudaSuccess;
    for (; status == cudaSuccess && finish.end_row < job.left.rows;
         finish.first_row = finish.end_row) {
        finish.end_row = static_cast<uint32_t>(smaller(finish.first_row + slab, job.left.rows));
        const dim3 grid(DIV_CEIL(finish.end_row - finish.first_row, finish.rows_per_block), blocks);
        status = launch<KERNEL>(on, grid, threads, finish);
    }
    return status;
}

} // namespace cgrt

#endif
