// What the kernels of a self-join keep in its scratch memory.
#ifndef CG_KERNELS_INDEX_CUDA_SELF_JOIN_CUH
#define CG_KERNELS_INDEX_CUDA_SELF_JOIN_CUH

#include "cuda/common.cuh"
#include "index/cuda/launch.h"

namespace cgrt::graph
{

// The halves are [block][chunk][row][CHUNK_VALUES], swizzled as wgmma reads them.
constexpr uint32_t BLOCK_ROWS = 256;
constexpr uint32_t CHUNK_VALUES = 64;
constexpr uint32_t CHUNK_LINE_BYTES = 2 * CHUNK_VALUES;
constexpr uint32_t CHUNK_BYTES = BLOCK_ROWS * CHUNK_LINE_BYTES;
// Rows are scaled to this length, so that few of their halves are denormal.
constexpr float HALVES_LENGTH = 0x1p14F;

// Two rows' key is their halves' product x both scales + both offsets.
struct __align__(16) Terms
{
    // NaN for a row that pads the last blocks, so that none of its pairs passes.
    float scale;
    float offset;
    // So many others are known to reach this key, or the caller wants none below it.
    float least_key;
};

struct __align__(8) Candidate
{
    float bound;
    uint32_t row;
};

struct Join {
    cg_self_join job;
    // Odd, so that going half way round from each block meets each pair of blocks once.
    uint32_t blocks;
    uint32_t chunks;
    uint32_t capacity;

    // The farthest that rounding moved any row, as a share of its length.
    float *rounding;
    uint8_t *halves;
    Terms *terms;
    double *squares;
    // Goes on counting past the capacity.
    uint32_t *listed;
    Candidate *candidates;

    DEVICE_INLINE Candidate *list_of(uint32_t row) const
    {
        return candidates + uint64_t{row} * capacity;
    }

    DEVICE_INLINE uint8_t *chunk_of(uint32_t block, uint32_t chunk) const
    {
        return halves + (uint64_t{block} * chunks + chunk) * CHUNK_BYTES;
    }

    // Of a product of halves: from rounding both rows, from the tensor cores, which cut off their
    // sums, and from the few fp32 steps that make it a bound.
    DEVICE_INLINE float product_error() const
    {
        const float summing = static_cast<float>(chunks * CHUNK_VALUES) * 0x1p-24F;
        return (2.01F * *rounding + summing + 2e-6F) * HALVES_LENGTH * HALVES_LENGTH;
    }
};

// Offsets are raised by this share, which covers their rounding.
constexpr float OFFSET_SLACK = 1e-6F;

DEVICE_INLINE float upper_bound(float product, float error, Terms a, Terms b)
{
    return fmaf((product + error) * b.scale, a.scale, a.offset + b.offset);
}

DEVICE_INLINE float lower_bound(float upper, float error, Terms a, Terms b)
{
    return upper - 2.01F * error * b.scale * a.scale + 3 * OFFSET_SLACK * (a.offset + b.offset);
}

// Each block meets those from `reach` up to `end_reach` after it.
cudaError_t launch_pairs(cg_launch on, const Join &join, uint32_t reach, uint32_t end_reach);

} // namespace cgrt::graph

#endif
