// Turns a library's dots into cosines. Bound by memory. A thread owns four neighbouring values of a
// row.
#include "cuda/common.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = 128;
constexpr uint64_t BLOCK_COLUMNS = uint64_t{THREADS} * 4;
constexpr uint64_t COSINE_ROWS_PER_BLOCK = 8;

// If every dot is done again, a launch of so many terms still ends soon.
constexpr uint64_t MOST_TERMS = uint64_t{1} << 33;

// For a right row so large or so small that the library's unscaled sum cannot be trusted.
__device__ __noinline__ float scaled_dot(const cg_product &job, uint64_t row, uint64_t column)
{
    const float scale = job.right.scales[column].scale;
    CompensatedSum dot;
    for (uint64_t k = 0; k < job.depth; k++)
        dot.add_product(job.left.data[row * job.left.ld + k],
                        job.right.data[column * job.right.ld + k] * scale);
    return dot.total;
}

__global__ void __launch_bounds__(THREADS) finish_cosines(const __grid_constant__ cg_product job)
{
    wait_for_previous_kernel();
    const auto columns = static_cast<uint32_t>(job.right.rows);
    const uint32_t column = (blockIdx.x * THREADS + threadIdx.x) * 4;
    if (column >= columns)
        return;
    const bool vector = is_vectorisable(job.out, job.out_ld, columns);
    cg_row_scale right[4];
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        right[i] = job.right.scales[smaller(column + i, columns - 1)];
    for (uint64_t row = blockIdx.y; row < job.left.rows; row += gridDim.y) {
        const cg_row_scale left = job.left.scales[row];
        const auto cosine = [&](float dot, uint32_t i) {
            const bool trusted = (right[i].scale > 0x1p-76F && right[i].scale < 0x1p114F) ||
                                 right[i].inverse_norm == 0;
            return cg_cosine(trusted ? dot * right[i].scale
                                     : scaled_dot(job, row, smaller(column + i, columns - 1)),
                             left, right[i], job.sqrt_epsilon);
        };
        float *out = job.out + row * job.out_ld;
        const float4 dots = load4(out, column, columns, vector);
        store4(out, column, columns, vector,
               {cosine(dots.x, 0), cosine(dots.y, 1), cosine(dots.z, 2), cosine(dots.w, 3)});
    }
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_library_cosines(cg_launch on, const cg_product *job)
{
    const uint64_t slab = larger<uint64_t>(MOST_TERMS / (job->right.rows * job->depth), 1);
    cudaError_t status = cudaSuccess;
    for (uint64_t first = 0; status == cudaSuccess && first < job->left.rows; first += slab) {
        const cg_product part = cg_product_rows(job, first, slab);
        status = launch<finish_cosines>(on,
                                        grid_over(DIV_CEIL(part.left.rows, COSINE_ROWS_PER_BLOCK),
                                                  part.right.rows, BLOCK_COLUMNS),
                                        THREADS, part);
    }
    return status;
}
