// What the two tensor-core products share: how a tiling is chosen, and how scales are
// undone. Both multiply a raw fp32 operand, which they split in registers, by one already split.
#ifndef CG_KERNELS_CUDA_TILES_CUH
#define CG_KERNELS_CUDA_TILES_CUH

#include "cuda/split.cuh"

#include <type_traits>

namespace cgrt
{

enum class Mode { COSINE, DOT, DOT_TRANSPOSED };

// Takes sums that were scaled for one biased exponent to the scale of a larger one.
DEVICE_INLINE float rescale_between(uint32_t before, uint32_t after)
{
    return cg_float_from_bits((127 - smaller(after - before, 127U)) << 23);
}

// Divides by both scales, in two steps because their product may be out of range.
DEVICE_INLINE float unscale(float dot, float first_scale, float second_scale)
{
    const uint32_t twice_biased =
        508 - (cg_float_bits(first_scale) >> 23) - (cg_float_bits(second_scale) >> 23);
    return dot * cg_float_from_bits(twice_biased / 2 << 23) *
           cg_float_from_bits((twice_biased + 1) / 2 << 23);
}

DEVICE_INLINE void store_pair(float *place, bool aligned, float first, float second, bool both)
{
    if (both && aligned) {
        *reinterpret_cast<float2 *>(place) = {first, second};
        return;
    }
    place[0] = first;
    if (both)
        place[1] = second;
}

// Tells the finishing kernel how a part scaled a raw row.
DEVICE_INLINE void report_raw_row(const cg_tiling &tiling, uint32_t part, uint32_t row,
                                  uint32_t exponent, float squares)
{
    const uint64_t at = uint64_t{part} * tiling.raw_pitch + row;
    if (tiling.raw_exponents)
        tiling.raw_exponents[at] = static_cast<uint8_t>(exponent);
    if (tiling.raw_squares)
        tiling.raw_squares[at] = squares;
}

inline const cg_operand &raw_operand(const cg_product &job)
{
    return job.right.split ? job.left : job.right;
}

inline const cg_operand &split_operand(const cg_product &job)
{
    return job.right.split ? job.right : job.left;
}

constexpr uint32_t WIDTH_STEP = 32;

// The tiling with the fewest cycles on the busiest SM. `sm_cycles(units, width, chunks)` is a rough
// count for an SM with so many units, good enough to rank them.
//
// Each chunk that is added to a total may cost 2^-24 of it, so no part has more than
// `most_chunks(width)`.
// A cosine loses half as much again in its norm.
template <typename Chunks, typename Cycles>
cg_tiling cheapest_tiling(const cg_gpu &gpu, const cg_product &job, uint64_t raw_tiles,
                          uint64_t split_rows, Chunks most_chunks, Cycles sm_cycles)
{
    constexpr uint64_t MOST_PARTIALS = uint64_t{1} << 23;
    const bool cosines = job.kind == CG_COSINES;
    const uint64_t outputs = job.left.rows * job.right.rows;
    const uint64_t chunks = DIV_CEIL(job.depth, CHUNK);
    // Parts past these are slow to add up, so only a very long product has them, in coarse steps.
    constexpr uint64_t USUAL_PARTS = 48;
    constexpr uint32_t COARSE_STEP = 12;
    const uint64_t useful_parts = larger(smaller(DIV_CEIL(chunks, 2), USUAL_PARTS),
                                         smaller<uint64_t>(chunks / 8, gpu.sm_count));
    const uint64_t most_parts = cosines ? 1 : smaller(useful_parts, MOST_PARTIALS / outputs);
    cg_tiling best = {};
    uint64_t fewest = UINT64_MAX;
    for (uint32_t width = MAX_WIDTH; width > 0; width -= WIDTH_STEP) {
        if (width >= split_rows + WIDTH_STEP)
            continue;
        const uint32_t part_depth = most_chunks(width) * (cosines ? 2 : 3) / 3 * CHUNK;
        const auto least_parts = static_cast<uint32_t>(DIV_CEIL(job.depth, part_depth));
        const uint64_t tiles = raw_tiles * DIV_CEIL(split_rows, width);
        for (uint32_t parts = least_parts; parts == least_parts || parts <= most_parts;
             parts += parts < USUAL_PARTS ? 1 : COARSE_STEP) {
            const uint64_t late_parts = larger<uint64_t>(parts, USUAL_PARTS) - USUAL_PARTS;
            const uint64_t summing =
                parts > 1 ? 3000 + parts * outputs / 300 + 120 * late_parts : 0;
            const uint64_t cycles = sm_cycles(DIV_CEIL(tiles * parts, gpu.sm_count),
                                              uint64_t{width}, DIV_CEIL(chunks, parts)) +
                                    summing;
            if (cycles < fewest) {
                fewest = cycles;
                best.width = width;
                best.parts = parts;
            }
        }
    }
    return best;
}

// Calls `launch_kernel(width, mode)` with both as compile-time constants.
template <uint32_t WIDTH = MAX_WIDTH, typename Launch>
cudaError_t with_width_and_mode(const cg_product &job, uint32_t width, Launch launch_kernel)
{
    if constexpr (WIDTH > WIDTH_STEP)
        if (width < WIDTH)
            return with_width_and_mode<WIDTH - WIDTH_STEP>(job, width, launch_kernel);
    constexpr std::integral_constant<int, WIDTH> constant;
    if (job.kind == CG_COSINES)
        return launch_kernel(constant, std::integral_constant<Mode, Mode::COSINE>());
    if (job.kind == CG_WEIGHTED_SUMS)
        return launch_kernel(constant, std::integral_constant<Mode, Mode::DOT_TRANSPOSED>());
    return launch_kernel(constant, std::integral_constant<Mode, Mode::DOT>());
}

} // namespace cgrt

#endif
