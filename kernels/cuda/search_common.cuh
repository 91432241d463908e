// What the kernels that follow a scan share.
#ifndef CG_KERNELS_CUDA_SEARCH_COMMON_CUH
#define CG_KERNELS_CUDA_SEARCH_COMMON_CUH

#include "index_numerics.h"

namespace cgrt
{

constexpr uint32_t THREADS = 512;
constexpr uint32_t LOADS_IN_FLIGHT = 8;

// Loads several items a thread, then hands them over one round at a time.
template <typename T, typename Use>
DEVICE_INLINE void for_each_round(const T *items, uint32_t count, Use use)
{
    for (uint32_t first = 0; first < count; first += THREADS * LOADS_IN_FLIGHT) {
        T loaded[LOADS_IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
            loaded[i] = items[smaller(first + i * THREADS + threadIdx.x, count - 1)];
        __syncthreads();
#pragma unroll 1
        for (uint32_t round = first; round < smaller(count, first + THREADS * LOADS_IN_FLIGHT);
             round += THREADS) {
            use(loaded[0], round + threadIdx.x < count);
#pragma unroll
            for (uint32_t i = 1; i < LOADS_IN_FLIGHT; i++)
                loaded[i - 1] = loaded[i];
        }
    }
}

template <bool HALF> DEVICE_INLINE float4 load_stored(const void *row, uint32_t at, uint32_t length)
{
    if (!HALF)
        return load4<true, true>(static_cast<const float *>(row), at, length);
    const uint2 bits = at < length ? static_cast<const uint2 *>(row)[at / 4] : uint2{};
    __half2 pairs[2];
    memcpy(pairs, &bits, sizeof bits);
    return {__low2float(pairs[0]), __high2float(pairs[0]), __low2float(pairs[1]),
            __high2float(pairs[1])};
}

// A warp scores a row, always in one order, so a key depends on nothing but its query and its row.
template <bool HALF> DEVICE_INLINE float key_of(const cg_search &job, uint32_t query, uint32_t slot)
{
    constexpr uint32_t UNROLL = 6;
    const cg_index_view &index = job.index;
    const float *values = job.values + uint64_t{query} * index.ld;
    const void *row = cg_stored_row(&index, slot);
    const bool l2 = index.metric == CG_L2;
    double sum = 0;
    double squares = 0;
    const auto add = [&](double asked, double stored) {
        const double other = l2 ? stored - asked : stored;
        sum = fma(asked, stored, sum);
        squares = fma(other, other, squares);
    };
    for (uint32_t at = lane_id() * 4; at < index.ld; at += UNROLL * 4 * WARP_SIZE) {
        float4 stored[UNROLL];
#pragma unroll
        for (uint32_t u = 0; u < UNROLL; u++)
            stored[u] = load_stored<HALF>(row, at + u * 4 * WARP_SIZE, index.ld);
#pragma unroll
        for (uint32_t u = 0; u < UNROLL; u++) {
            const float4 asked = load4<true>(values, at + u * 4 * WARP_SIZE, index.ld);
            add(asked.x, stored[u].x);
            add(asked.y, stored[u].y);
            add(asked.z, stored[u].z);
            add(asked.w, stored[u].w);
        }
    }
    squares = warp_reduce(squares, Sum());
    return cg_key(index.metric, l2 ? squares : warp_reduce(sum, Sum()), job.queries[query].squares,
                  squares);
}

} // namespace cgrt

#endif
