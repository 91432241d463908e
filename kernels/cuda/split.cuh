// The hopper path's operand format: each scaled value as hi + lo in fp16.
//
// Row scales come first. Then, for each chunk of 64 columns and each group of 8 rows, come 1024
// bytes of hi and 1024 of lo, swizzled as wgmma reads them. Any number of groups of one chunk are
// contiguous, so one plain bulk copy fetches a tile of any width.
#ifndef CG_KERNELS_CUDA_SPLIT_CUH
#define CG_KERNELS_CUDA_SPLIT_CUH

#include "cuda/common.cuh"

#include <cuda_fp16.h>

namespace cgrt
{

constexpr uint32_t CHUNK = CG_HOPPER_CHUNK;
constexpr uint32_t GROUP_ROWS = 8;
constexpr uint32_t HALF_GROUP_BYTES = GROUP_ROWS * CHUNK * sizeof(__half);
constexpr uint32_t GROUP_BYTES = 2 * HALF_GROUP_BYTES;

// Where a group's chunk starts.
__host__ __device__ inline uint64_t split_offset(uint64_t rows, uint64_t chunk, uint64_t group)
{
    const uint64_t scale_bytes = DIV_CEIL(rows * sizeof(cg_row_scale), GROUP_BYTES) * GROUP_BYTES;
    return scale_bytes + (chunk * DIV_CEIL(rows, GROUP_ROWS) + group) * GROUP_BYTES;
}

DEVICE_INLINE void split_pair(float first, float second, uint32_t &hi, uint32_t &lo)
{
    const __half2 rounded = __floats2half2_rn(first, second);
    const __half2 rest =
        __floats2half2_rn(first - __low2float(rounded), second - __high2float(rounded));
    memcpy(&hi, &rounded, sizeof hi);
    memcpy(&lo, &rest, sizeof lo);
}

// `column` is a multiple of 4. The last chunk of a row must be filled up with zeros.
DEVICE_INLINE void store_split(void *split, uint64_t rows, uint32_t row, uint32_t column,
                               float4 scaled)
{
    uint2 hi;
    uint2 lo;
    split_pair(scaled.x, scaled.y, hi.x, lo.x);
    split_pair(scaled.z, scaled.w, hi.y, lo.y);
    const uint32_t line = row % GROUP_ROWS;
    const uint32_t within = (line * CHUNK + column % CHUNK) * sizeof(__half) ^ line * 16;
    uint8_t *place = static_cast<uint8_t *>(split) +
                     split_offset(rows, column / CHUNK, row / GROUP_ROWS) + within;
    *reinterpret_cast<uint2 *>(place) = hi;
    *reinterpret_cast<uint2 *>(place + HALF_GROUP_BYTES) = lo;
}

} // namespace cgrt

#endif
