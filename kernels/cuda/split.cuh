// How the tensor cores get fp32 accuracy: each scaled value is hi + lo in fp16, and a product is
// hi hi plus the two corrections lo hi and hi lo. Two neighbouring values make one word of each.
//
// In memory, row scales come first. Then, for each chunk of 64 columns and each group of 8 rows,
// come 1024 bytes of hi and 1024 of lo, swizzled as wgmma and ldmatrix read them. Any number of
// groups of one chunk are contiguous, so one plain copy fetches a tile of any width.
#ifndef CG_KERNELS_CUDA_SPLIT_CUH
#define CG_KERNELS_CUDA_SPLIT_CUH

#include "cuda/common.cuh"

#include <cuda_fp16.h>

namespace cgrt
{

constexpr uint32_t CHUNK = CG_SPLIT_CHUNK;
constexpr uint32_t GROUP_ROWS = 8;
constexpr uint32_t HALF_GROUP_BYTES = GROUP_ROWS * CHUNK * sizeof(__half);
constexpr uint32_t GROUP_BYTES = 2 * HALF_GROUP_BYTES;
// A tile may be read whole although the operand ends inside it.
constexpr uint32_t MAX_WIDTH = 128;
constexpr uint32_t SPLIT_SLACK_BYTES = MAX_WIDTH / GROUP_ROWS * GROUP_BYTES;

// Where a group's chunk starts.
__host__ __device__ inline uint64_t split_offset(uint64_t rows, uint64_t chunk, uint64_t group)
{
    const uint64_t scale_bytes = DIV_CEIL(rows * sizeof(cg_row_scale), GROUP_BYTES) * GROUP_BYTES;
    return scale_bytes + (chunk * DIV_CEIL(rows, GROUP_ROWS) + group) * GROUP_BYTES;
}

struct SplitPair {
    uint32_t hi;
    uint32_t lo;
};

DEVICE_INLINE uint32_t word_of(__half2 pair)
{
    uint32_t word;
    memcpy(&word, &pair, sizeof word);
    return word;
}

// CG_SPLIT_HALVES.
DEVICE_INLINE SplitPair split_into_halves(float first, float second)
{
    const __half2 hi = __floats2half2_rn(first, second);
    return {word_of(hi),
            word_of(__floats2half2_rn(first - __low2float(hi), second - __high2float(hi)))};
}

// The same, into two operands' words.
DEVICE_INLINE void split_pair(float first, float second, uint32_t &hi, uint32_t &lo)
{
    const SplitPair pair = split_into_halves(first, second);
    hi = pair.hi;
    lo = pair.lo;
}

// CG_SPLIT_SMALL_HALVES: the same with hi divided by this. Then hi <= 2^5 and lo <= 2^3, so the
// 128 corrections of a chunk cannot overflow an fp16 sum. What hi loses to underflow goes into lo.
constexpr float HI_DIVISOR = 1024;

DEVICE_INLINE SplitPair split_into_small_halves(float first, float second)
{
    const __half2 hi = __floats2half2_rn(first, second) * __float2half2_rn(1 / HI_DIVISOR);
    return {word_of(hi), word_of(__floats2half2_rn(fmaf(__low2float(hi), -HI_DIVISOR, first),
                                                   fmaf(__high2float(hi), -HI_DIVISOR, second)))};
}

// Stores four scaled values of a row, from a `column` that is a multiple of 4. The last chunk of a
// row must be filled up with zeros.
DEVICE_INLINE void store_split(void *split, cg_split_format format, uint64_t rows, uint32_t row,
                               uint32_t column, float4 scaled)
{
    auto *bytes = static_cast<uint8_t *>(split);
    const auto split_two = [&](float a, float b) {
        return format == CG_SPLIT_SMALL_HALVES ? split_into_small_halves(a, b)
                                               : split_into_halves(a, b);
    };
    const SplitPair first = split_two(scaled.x, scaled.y);
    const SplitPair second = split_two(scaled.z, scaled.w);
    const uint32_t line = row % GROUP_ROWS;
    const uint32_t within = (line * CHUNK + column % CHUNK) * sizeof(__half) ^ line * 16;
    uint8_t *place = bytes + split_offset(rows, column / CHUNK, row / GROUP_ROWS) + within;
    *reinterpret_cast<uint2 *>(place) = {first.hi, second.hi};
    *reinterpret_cast<uint2 *>(place + HALF_GROUP_BYTES) = {first.lo, second.lo};
}

} // namespace cgrt

#endif
