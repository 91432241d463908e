// Reading a basis: a warp's product of a centred query with one of its vectors, in fp32.
#ifndef CG_KERNELS_INDEX_CUDA_BASIS_CUH
#define CG_KERNELS_INDEX_CUDA_BASIS_CUH

#include "index/codes.h"
#include "index/cuda/streaming.cuh"

namespace cgrt
{

// No term is rounded more often than cg_basis_product_error allows, for up to CG_MOST_AXES values.
DEVICE_INLINE float multiply_by_basis(const float *query, const cg_codes &codes, uint32_t dim,
                                      uint32_t number)
{
    constexpr uint32_t UNROLL = 8;
    const uint32_t fours = cg_code_length(dim) / 4;
    const auto *asked = reinterpret_cast<const float4 *>(query);
    const auto *vector =
        reinterpret_cast<const float4 *>(cg_basis_vector(codes.basis, dim, number));
    float sum = 0;
#pragma unroll 1
    for (uint32_t start = lane_id(); start < fours; start += UNROLL * WARP_SIZE) {
        float4 loaded[UNROLL];
#pragma unroll
        for (uint32_t i = 0; i < UNROLL; i++)
            loaded[i] = __ldg(vector + smaller(start + i * WARP_SIZE, fours - 1));
#pragma unroll
        for (uint32_t i = 0; i < UNROLL && start + i * WARP_SIZE < fours; i++)
            sum = dot_add(asked[start + i * WARP_SIZE], loaded[i], sum);
    }
    return warp_reduce(sum, Sum());
}

// So many threads send for these vectors, which a scan has mostly pushed out of the cache.
DEVICE_INLINE void prefetch_basis(const cg_codes &codes, uint32_t dim, uint32_t first, uint32_t end,
                                  uint32_t thread, uint32_t threads)
{
    constexpr uint32_t LINE_FLOATS = 32;
    const float *last = cg_basis_vector(codes.basis, dim, smaller(end, codes.basis_rows));
#pragma unroll 1
    for (const float *at = cg_basis_vector(codes.basis, dim, first) + thread * LINE_FLOATS;
         at < last; at += threads * LINE_FLOATS)
        prefetch(at);
}

} // namespace cgrt

#endif
