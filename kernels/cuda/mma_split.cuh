// Splitting the mma product's raw operand in registers, straight into the fragments that the tensor
// cores take. Four neighbouring lanes share OWN_ROWS rows, and values[r][i] is columns 8 i + 2
// (lane % 4) and the next of a chunk of row r.
#ifndef CG_KERNELS_CUDA_MMA_SPLIT_CUH
#define CG_KERNELS_CUDA_MMA_SPLIT_CUH

#include "cuda/tiles.cuh"

namespace cgrt::mma
{

constexpr uint32_t OWN_ROWS = 4;
constexpr uint32_t OWN_PAIRS = CHUNK / 8;
// A step is one matrix instruction deep: 16 columns, or four words of a fragment.
constexpr uint32_t STEPS = CHUNK / 16;

struct RawRows {
    // The biased exponent that each row's scale is for, in a byte each.
    uint32_t exponents = CG_LOWEST_EXPONENT * 0x01010101U;
    // Of row lane % 4.
    float squares = 0;

    DEVICE_INLINE uint32_t exponent(uint32_t r) const
    {
        return exponents >> r * 8 & 0xFF;
    }

    DEVICE_INLINE float scale(uint32_t r) const
    {
        return cg_scale_for_exponent(exponent(r));
    }

    // Returns the factor that takes the row's sums to the new scale.
    DEVICE_INLINE float raise(uint32_t r, uint32_t wanted)
    {
        const uint32_t before = exponent(r);
        const uint32_t after = larger(before, wanted);
        exponents += (after - before) << r * 8;
        return rescale_between(before, after);
    }
};

// Row r is in fragment r / 2.
struct RawChunk {
    uint32_t hi[OWN_ROWS / 2][4 * STEPS];
    uint32_t lo[OWN_ROWS / 2][4 * STEPS];
    // What takes the totals to the chunk's scale.
    float factor[OWN_ROWS];

    DEVICE_INLINE void set(uint32_t r, uint32_t pair, SplitPair words)
    {
        hi[r / 2][pair * 2 + r % 2] = words.hi;
        lo[r / 2][pair * 2 + r % 2] = words.lo;
    }
};

DEVICE_INLINE void find_largest(const float2 (&values)[OWN_ROWS][OWN_PAIRS],
                                float (&largest)[OWN_ROWS])
{
#pragma unroll
    for (uint32_t r = 0; r < OWN_ROWS; r++) {
        largest[r] = 0;
#pragma unroll
        for (const float2 &pair : values[r])
            largest[r] = fmaxf(largest[r], fmaxf(fabsf(pair.x), fabsf(pair.y)));
        largest[r] = warp_reduce<4>(largest[r], Max());
    }
}

// A row's scale follows its largest value so far.
template <bool WITH_SQUARES>
DEVICE_INLINE void split_chunk(const float2 (&values)[OWN_ROWS][OWN_PAIRS], RawRows &rows,
                               RawChunk &chunk)
{
    float largest[OWN_ROWS];
    float squares[OWN_ROWS] = {};
    find_largest(values, largest);
#pragma unroll
    for (uint32_t r = 0; r < OWN_ROWS; r++) {
        chunk.factor[r] = rows.raise(r, cg_float_bits(largest[r]) >> 23);
        const float scale = rows.scale(r);
#pragma unroll
        for (uint32_t i = 0; i < OWN_PAIRS; i++) {
            const float first = values[r][i].x * scale;
            const float second = values[r][i].y * scale;
            squares[r] = fmaf(first, first, fmaf(second, second, squares[r]));
            chunk.set(r, i, split_into_small_halves(first, second));
        }
        if (WITH_SQUARES && r == opaque(threadIdx.x) % OWN_ROWS)
            rows.squares = rows.squares * chunk.factor[r] * chunk.factor[r];
    }
    if (WITH_SQUARES)
        rows.squares += warp_sum_each<OWN_ROWS, OWN_ROWS>(squares);
}

} // namespace cgrt::mma

#endif
