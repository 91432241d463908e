// The k-th largest of very many values, found a byte at a time.
#ifndef CG_KERNELS_INDEX_CUDA_DIGITS_CUH
#define CG_KERNELS_INDEX_CUDA_DIGITS_CUH

#include "index/cuda/block.cuh"

namespace cgrt
{

// Where the k-th largest of some values lies, by one byte of each.
struct Digit {
    // UINT32_MAX if there are fewer than k.
    uint32_t value;
    // How many have a higher one, and how many this one.
    uint32_t above;
    uint32_t equal;
};

constexpr uint32_t DIGITS = 256;

// One warp reads the counts and clears them. Lane 0 has the highest digits.
DEVICE_INLINE void find_digit(uint32_t *counts, uint32_t k, Digit &found)
{
    constexpr uint32_t OWN = DIGITS / WARP_SIZE;
    const uint32_t top = DIGITS - 1 - lane_id() * OWN;
    uint32_t own = 0;
#pragma unroll
    for (uint32_t i = 0; i < OWN; i++)
        own += counts[top - i];
    uint32_t through = own;
#pragma unroll
    for (int offset = 1; offset < WARP_SIZE; offset *= 2) {
        const uint32_t earlier = __shfl_up_sync(FULL_MASK, through, offset);
        through += lane_id() >= offset ? earlier : 0;
    }
    if (lane_id() == WARP_SIZE - 1 && through < k)
        found.value = UINT32_MAX;
    uint32_t above = through - own;
#pragma unroll
    for (uint32_t i = 0; i < OWN; i++) {
        const uint32_t equal = counts[top - i];
        counts[top - i] = 0;
        if (above < k && above + equal >= k)
            found = {top - i, above, equal};
        above += equal;
    }
}

// `each(use)` calls use(value) for a thread's share of the values, the same every time. Gives the
// k-th largest, or NaN if fewer are numbers. With some `spare`, it may give a lower value that at
// most so many more reach.
template <typename Each> DEVICE_INLINE float kth_by_digits(uint32_t k, uint32_t spare, Each each)
{
    __shared__ uint32_t counts[DIGITS];
    __shared__ Digit digit;
    for (uint32_t i = threadIdx.x; i < DIGITS; i += blockDim.x)
        counts[i] = 0;
    __syncthreads();
    uint32_t found = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
        each([&](float value) {
            const uint32_t rest = (ordered(value) ^ found) >> shift;
            if (rest < DIGITS && !isnan(value))
                atomicAdd(&counts[rest], 1);
        });
        __syncthreads();
        if (warp_id() == 0)
            find_digit(counts, k, digit);
        __syncthreads();
        if (digit.value == UINT32_MAX)
            return NAN;
        found |= digit.value << shift;
        k -= digit.above;
        if (spare && digit.equal <= k + spare)
            break;
    }
    return unordered(found);
}

constexpr uint32_t VALUES_AT_ONCE = 8;

// Calls use(values, first) for a thread's share of those from 0 to `count`. They are a block apart,
// and NaN past the end. Whole warps make each call.
template <typename Value, typename Use>
DEVICE_INLINE void for_values(uint32_t count, Value value_at, Use use)
{
#pragma unroll 1
    for (uint64_t first = threadIdx.x; first - lane_id() < count;
         first += VALUES_AT_ONCE * blockDim.x) {
        float values[VALUES_AT_ONCE];
#pragma unroll
        for (uint32_t i = 0; i < VALUES_AT_ONCE; i++) {
            const uint64_t place = first + i * blockDim.x;
            const float value =
                value_at(static_cast<uint32_t>(smaller<uint64_t>(place, count - 1)));
            values[i] = place < count ? value : NAN;
        }
        use(values, static_cast<uint32_t>(first));
    }
}

// The same as kth_by_digits, for value_at(0) to value_at(count - 1).
template <typename Value>
DEVICE_INLINE float kth_of_many(uint32_t count, uint32_t k, uint32_t spare, Value value_at)
{
    return kth_by_digits(k, spare, [&](auto use) {
        for_values(count, value_at, [&](const auto &values, uint32_t) {
#pragma unroll
            for (const float value : values)
                use(value);
        });
    });
}

} // namespace cgrt

#endif
