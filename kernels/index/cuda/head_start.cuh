// A wide scan on wgmma starts each sum at minus what it must reach, so that its epilogue only
// compares integers. One more matrix instruction works those starts out, in tf32: between 2^23 and
// 2^24 the bits of a float count in ones, so the products of the codes can be added to them.
#ifndef CG_KERNELS_INDEX_CUDA_HEAD_START_CUH
#define CG_KERNELS_INDEX_CUDA_HEAD_START_CUH

#include "cuda/mma.cuh"
#include "index/cuda/sieve.cuh"

namespace cgrt
{

// Where a sum would start with nothing to reach, as a float and as its bits.
constexpr float START_ORIGIN = 0x1.8p23F;
constexpr uint32_t START_ORIGIN_BITS = 0x4B400000;
// A query and a row each have so many factors, which are multiplied pair by pair.
constexpr uint32_t START_FACTORS = 8;

// The largest of each term of a block's hurdles, over the lead weight.
struct __align__(16) LargestHurdle
{
    float height;
    float share;
    float length;
    float error;
};

// Writes a query's factors to a tile that is not swizzled. Every start errs upwards.
DEVICE_INLINE void write_start_factors(Hurdle hurdle, int32_t lead_weight, uint32_t query,
                                       uint4 *tile, LargestHurdle &largest)
{
    // For rounding both factors of a term to tf32, and for what the sum of the terms cuts off.
    constexpr float ROUNDING = 0x1.1p-10F;
    constexpr float CUT_OFF = 16;
    const bool is_idle = isnan(hurdle.height);
    const float step = -1 / static_cast<float>(lead_weight);
    const float height = is_idle ? 0 : hurdle.height * step;
    const float share = hurdle.share * step;
    const float length = hurdle.length * step;
    const float error = hurdle.error * step;
    uint4 *own = tile + query / 8 * 16 + query % 8;
    // With a hurdle that every row clears, no row is given a start.
    own[0] = {as_tf32(isinf(height) ? 0 : fmaf(fabsf(height), ROUNDING, height)), as_tf32(share),
              as_tf32(length * (1 + ROUNDING)), as_tf32(error * (1 + ROUNDING))};
    own[8] = {as_tf32(fabsf(share) * ROUNDING), as_tf32(START_ORIGIN),
              as_tf32(is_idle ? -0x1p20F : CUT_OFF), 0};
    // Floats that are not negative order as their bits do.
    const auto raise = [](float &most, float value) {
        atomicMax(reinterpret_cast<uint32_t *>(&most), cg_float_bits(fabsf(value)));
    };
    raise(largest.height, height);
    raise(largest.share, share);
    raise(largest.length, length);
    raise(largest.error, error);
}

// A thread's factors for its two rows.
struct HeadStart {
    uint32_t factors[4];
    // NaN for a row that is not searched.
    float scales[2];
    // Otherwise a start would be out of range, and both rows' sums start at the origin.
    bool is_given;

    HeadStart() = default;

    DEVICE_INLINE HeadStart(const cg_row_terms (&rows)[2], LargestHurdle largest) : is_given(true)
    {
        constexpr float RANGE = 0x1.ep21F;
        const uint32_t own = opaque(threadIdx.x) % 4;
        float firsts[2];
        float seconds[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const cg_row_terms row = rows[r];
            const bool is_searched = !isnan(row.offset);
            const float error = cg_row_error(row, CG_LOW_PLANE);
            const float reach = cg_row_reach(row);
            const float inverse = __fdividef(1, row.scale);
            const float farthest =
                fmaf(fabsf(row.offset), largest.share,
                     fmaf(error, largest.length, fmaf(reach, largest.error, largest.height)));
            const float first = own < 2 ? (own ? row.offset : 1) : (own == 2 ? error : reach);
            const float longest = fmaxf(fabsf(row.offset), fmaxf(fmaxf(error, reach), 1));
            is_given &=
                !is_searched || (farthest * inverse < RANGE && longest * inverse < 0x1p120F);
            scales[r] = is_searched ? row.scale : NAN;
            firsts[r] = is_searched ? first * inverse : 0;
            // A row that is not searched starts so low that it seldom passes.
            seconds[r] =
                is_searched ? (own ? 1 : fabsf(row.offset) * inverse) : (own == 1 ? 0.75F : 0);
        }
#pragma unroll
        for (int r = 0; r < 2; r++) {
            factors[r] = as_tf32(is_given ? firsts[r] : 0);
            factors[2 + r] = as_tf32(is_given ? seconds[r] : own == 1);
        }
    }
};

} // namespace cgrt

#endif
