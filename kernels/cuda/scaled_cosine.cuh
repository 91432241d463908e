// The slow way to a cosine, for the rare row that is too large or too small for a kernel's own.
#ifndef CG_KERNELS_CUDA_SCALED_COSINE_CUH
#define CG_KERNELS_CUDA_SCALED_COSINE_CUH

#include "cuda/common.cuh"

namespace cgrt
{

// All lanes of a warp call this for the same pair.
static __device__ __noinline__ float scaled_cosine(const cg_product &job, uint64_t left_row,
                                                   uint64_t right_row)
{
    const float *left = job.left.data + left_row * job.left.ld;
    const float *right = job.right.data + right_row * job.right.ld;
    const auto depth = static_cast<uint32_t>(job.depth);
    float left_largest = 0;
    float right_largest = 0;
#pragma unroll 2
    for (uint32_t k = lane_id(); k < depth; k += WARP_SIZE) {
        left_largest = fmaxf(left_largest, fabsf(left[k]));
        right_largest = fmaxf(right_largest, fabsf(right[k]));
    }
    const float left_scale = cg_scale_for(warp_reduce(left_largest, Max()));
    const float right_scale = cg_scale_for(warp_reduce(right_largest, Max()));
    CompensatedSum dot;
    CompensatedSum left_squares;
    CompensatedSum right_squares;
#pragma unroll 2
    for (uint32_t k = lane_id(); k < depth; k += WARP_SIZE) {
        const float a = left[k] * left_scale;
        const float b = right[k] * right_scale;
        dot.add_product(a, b);
        left_squares.add_product(a, a);
        right_squares.add_product(b, b);
    }
    return cg_cosine(warp_reduce(dot.total, Sum()),
                     cg_row_scale_of(left_scale, warp_reduce(left_squares.total, Sum()),
                                     job.left.norms, left_row),
                     cg_row_scale_of(right_scale, warp_reduce(right_squares.total, Sum()),
                                     job.right.norms, right_row),
                     job.sqrt_epsilon);
}

} // namespace cgrt

#endif
