// A warp's products of a few centred queries with a few vectors of a basis, in fp32.
#ifndef CG_KERNELS_INDEX_CUDA_BASIS_CUH
#define CG_KERNELS_INDEX_CUDA_BASIS_CUH

#include "index/codes.h"
#include "index/cuda/streaming.cuh"

namespace cgrt
{

// The queries lie end to end, each as long as a code. A lane gets the product of query
// lane / VECTORS % QUERIES with vector first + lane % VECTORS, or with the last if there is none.
// No term is rounded more often than cg_basis_product_error allows.
template <uint32_t QUERIES, uint32_t VECTORS, uint32_t UNROLL>
DEVICE_INLINE float multiply_by_basis(const float *queries, const cg_codes &codes, uint32_t dim,
                                      uint32_t first)
{
    constexpr uint32_t CHAINED_FOURS = 48 * WARP_SIZE;
    static_assert(CHAINED_FOURS % (UNROLL * WARP_SIZE) == 0);
    const uint32_t fours = cg_code_length(dim) / 4;
    const auto *asked = reinterpret_cast<const float4 *>(queries);
    const float4 *vectors[VECTORS];
#pragma unroll
    for (uint32_t v = 0; v < VECTORS; v++)
        vectors[v] = reinterpret_cast<const float4 *>(
            cg_basis_vector(codes.basis, dim, smaller(first + v, codes.basis_rows - 1)));
    float sums[QUERIES * VECTORS] = {};
    float total = 0;
#pragma unroll 1
    for (uint32_t start = lane_id(); start < fours; start += UNROLL * WARP_SIZE) {
        float4 loaded[UNROLL][VECTORS];
#pragma unroll
        for (uint32_t i = 0; i < UNROLL * VECTORS; i++)
            loaded[i / VECTORS][i % VECTORS] =
                __ldg(vectors[i % VECTORS] + smaller(start + i / VECTORS * WARP_SIZE, fours - 1));
#pragma unroll
        for (uint32_t u = 0; u < UNROLL && start + u * WARP_SIZE < fours; u++) {
#pragma unroll
            for (uint32_t q = 0; q < QUERIES; q++) {
                const float4 query = asked[q * fours + start + u * WARP_SIZE];
#pragma unroll
                for (uint32_t v = 0; v < VECTORS; v++)
                    sums[q * VECTORS + v] = dot_add(query, loaded[u][v], sums[q * VECTORS + v]);
            }
        }
        const uint32_t next = start - lane_id() + UNROLL * WARP_SIZE;
        if (next >= fours || next % CHAINED_FOURS == 0) {
            total += warp_sum_each<QUERIES * VECTORS>(sums);
#pragma unroll
            for (float &sum : sums)
                sum = 0;
        }
    }
    return total;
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
