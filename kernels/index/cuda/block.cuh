// What a block's threads do together: finding the k-th largest, and telling who ends last.
#ifndef CG_KERNELS_INDEX_CUDA_BLOCK_CUH
#define CG_KERNELS_INDEX_CUDA_BLOCK_CUH

#include "cuda/common.cuh"

namespace cgrt
{

// An integer that orders as the float does; a NaN gives 0, which is below every number.
DEVICE_INLINE uint32_t ordered(float value)
{
    const uint32_t bits = cg_float_bits(value);
    return isnan(value) ? 0 : (bits >> 31 ? ~bits : bits | 0x80000000U);
}

DEVICE_INLINE float unordered(uint32_t order)
{
    return cg_float_from_bits(order >> 31 ? order & 0x7FFFFFFFU : ~order);
}

// The k-th largest of value_at(0) to value_at(count - 1), bit by bit; NaN if fewer are numbers.
template <typename Value>
DEVICE_INLINE float kth_largest(uint32_t count, uint32_t k, Value value_at)
{
    // In registers: for a large block, all the probes of a search for the best 1,000.
    constexpr uint32_t KEPT = 8;
    __shared__ uint32_t totals[32];
    const auto order_at = [&](uint32_t i) { return i < count ? ordered(value_at(i)) : 0; };
    uint32_t kept[KEPT];
#pragma unroll
    for (uint32_t i = 0; i < KEPT; i++)
        kept[i] = order_at(threadIdx.x + i * blockDim.x);
    __syncthreads();
    if (threadIdx.x < 32)
        totals[threadIdx.x] = 0;
    __syncthreads();
    uint32_t found = 0;
    for (int bit = 31; bit >= 0; bit--) {
        const uint32_t tried = found | 1U << bit;
        if (count <= blockDim.x) {
            found =
                static_cast<uint32_t>(__syncthreads_count(kept[0] >= tried)) >= k ? tried : found;
            continue;
        }
        uint32_t reaching = 0;
#pragma unroll
        for (uint32_t order : kept)
            reaching += order >= tried;
#pragma unroll 4
        for (uint32_t i = threadIdx.x + KEPT * blockDim.x; i < count; i += blockDim.x)
            reaching += order_at(i) >= tried;
        reaching = __reduce_add_sync(FULL_MASK, reaching);
        if (lane_id() == 0)
            atomicAdd(&totals[bit], reaching);
        __syncthreads();
        found = totals[bit] >= k ? tried : found;
    }
    return unordered(found);
}

// The same for two ranks at once, where each thread has one value at most. Comparing every pair
// takes far fewer barriers. The first `count` threads' values count, rounded up to four.
DEVICE_INLINE uint2 ranked_orders(uint32_t own, uint32_t count, uint2 ranks, uint32_t *room)
{
    __shared__ uint2 found;
    __syncthreads();
    room[threadIdx.x] = own;
    if (threadIdx.x == 0)
        found = {0, 0};
    __syncthreads();
    // Where there are threads to spare, four share a value.
    const uint32_t lanes = count * 4 <= blockDim.x ? 4 : 1;
    const bool owns = threadIdx.x / lanes < count;
    own = room[threadIdx.x / lanes];
    uint32_t above = 0;
    uint32_t reaching = 0;
#pragma unroll 4
    for (uint32_t i = threadIdx.x % lanes; owns && i < DIV_CEIL(count, 4); i += lanes) {
        const uint4 four = reinterpret_cast<const uint4 *>(room)[i];
        above += (four.x > own) + (four.y > own) + (four.z > own) + (four.w > own);
        reaching += (four.x >= own) + (four.y >= own) + (four.z >= own) + (four.w >= own);
    }
    for (uint32_t offset = 1; offset < lanes; offset *= 2) {
        above += __shfl_xor_sync(FULL_MASK, above, offset);
        reaching += __shfl_xor_sync(FULL_MASK, reaching, offset);
    }
    if (above < ranks.x && reaching >= ranks.x)
        atomicExch(&found.x, own);
    if (above < ranks.y && reaching >= ranks.y)
        atomicExch(&found.y, own);
    __syncthreads();
    return found;
}

// A warp copies a struct between shared and global memory.
template <typename T> DEVICE_INLINE void copy_in_warp(T &to, const T &from)
{
    for (uint32_t i = lane_id(); i < sizeof(T) / sizeof(uint32_t); i += WARP_SIZE)
        reinterpret_cast<uint32_t *>(&to)[i] = reinterpret_cast<const uint32_t *>(&from)[i];
}

// True in the last of so many blocks to call it, which may then read past its L1 cache what the
// others wrote. The counter is zero before and after.
DEVICE_INLINE bool is_last_block(uint32_t *tickets, uint32_t blocks)
{
    __syncthreads();
    if (blocks == 1)
        return true;
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(tickets, blocks - 1) == blocks - 1;
        __threadfence();
    }
    return __syncthreads_or(last);
}

// Reads what another block of this kernel wrote.
template <typename T> DEVICE_INLINE T load_fresh(const T *place)
{
    using Words = std::conditional_t<sizeof(T) == sizeof(uint4), uint4, uint2>;
    static_assert(sizeof(T) == sizeof(Words));
    const Words words = __ldcg(reinterpret_cast<const Words *>(place));
    T value;
    memcpy(&value, &words, sizeof value);
    return value;
}

// Removes the lowest of some lanes, and gives it.
DEVICE_INLINE int take_lowest(uint32_t &lanes)
{
    const int lane = __ffs(static_cast<int>(lanes)) - 1;
    lanes &= lanes - 1;
    return lane;
}

// Gives each lane that wants one a place of its own, with one atomic for the warp.
template <typename Count> DEVICE_INLINE Count take_place(Count *count, bool wanted)
{
    const uint32_t lanes = __ballot_sync(FULL_MASK, wanted);
    if (!lanes)
        return 0;
    Count first = 0;
    if (lane_id() == 0)
        first = atomicAdd(count, static_cast<Count>(__popc(lanes)));
    return __shfl_sync(FULL_MASK, first, 0) + __popc(lanes & ((1U << lane_id()) - 1));
}

// The warp runs `work` on the slot of each lane that asks, and that lane gets the result.
template <typename Work> DEVICE_INLINE float for_each_asking(bool asks, uint32_t slot, Work work)
{
    float own = NAN;
    for (uint32_t lanes = __ballot_sync(FULL_MASK, asks); lanes;) {
        const int lane = take_lowest(lanes);
        const float result = work(__shfl_sync(FULL_MASK, slot, lane));
        own = lane == lane_id() ? result : own;
    }
    return own;
}

} // namespace cgrt

#endif
