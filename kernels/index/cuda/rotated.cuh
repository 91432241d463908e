// Making a code on the GPU: a centred vector is rotated and rounded, in fp32. A block owns the
// vector, a warp one code block at a time, and a thread four columns of that.
#ifndef CG_KERNELS_INDEX_CUDA_ROTATED_CUH
#define CG_KERNELS_INDEX_CUDA_ROTATED_CUH

#include "index/cuda/centring.cuh"
#include "index/rotation.h"

namespace cgrt
{

constexpr uint32_t SEGMENT_COLUMNS = CG_SEGMENT_BLOCKS * CG_CODE_BLOCK;

DEVICE_INLINE float negated_if(float value, uint32_t bits)
{
    return cg_float_from_bits(cg_float_bits(value) ^ bits << 31);
}

// One round of the rotation on a warp's block, before its scaling.
DEVICE_INLINE float4 transform(float4 four, uint32_t round, uint32_t column)
{
    const uint32_t flips = cg_sign_flips(round, column / 32) >> column % 32;
    const float a = negated_if(four.x, flips);
    const float b = negated_if(four.y, flips >> 1);
    const float c = negated_if(four.z, flips >> 2);
    const float d = negated_if(four.w, flips >> 3);
    float values[] = {(a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)};
#pragma unroll
    for (int level = 0; level < 5; level++)
#pragma unroll
        for (float &value : values)
            value = __shfl_xor_sync(FULL_MASK, value, 1 << level) +
                    negated_if(value, lane_id() >> level);
    return {values[0], values[1], values[2], values[3]};
}

DEVICE_INLINE uint32_t packed_bytes(const int (&values)[4])
{
    return (values[0] & 0xFFU) | (values[1] & 0xFFU) << 8 | (values[2] & 0xFFU) << 16 |
           static_cast<uint32_t>(values[3]) << 24;
}

// Four columns of a centred vector, and of what its code is to stand for.
struct CodedFour {
    float4 rest;
    float4 coded;
};

// With axes: each block's length, and those of its two errors, in the vector's own units.
using BlockLengths = float[3][CG_MOST_AXIS_BLOCKS];

// Every thread gets the block's totals, for one pair of barriers.
template <int COUNT, typename T> DEVICE_INLINE void block_totals(T (&values)[COUNT])
{
    __shared__ T of_warp[COUNT][MAX_WARPS];
#pragma unroll
    for (T &value : values)
        value = warp_reduce(value, Sum());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (lane_id() == 0)
            of_warp[i][warp_id()] = values[i];
    __syncthreads();
    const bool is_warp = lane_id() < static_cast<int>(blockDim.x / WARP_SIZE);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        values[i] = warp_reduce(is_warp ? of_warp[i][lane_id()] : 0, Sum());
}

// The whole block encodes. `four_at(column)` gives a CodedFour. `emit(column, values, exact)`
// stores four of the code's values, and replaces each unrounded one by that of a second code, whose
// error is measured as `coarse_error`. With axes, `blocks` has the reach and the errors instead.
template <typename Four, typename Emit>
DEVICE_INLINE cg_measures encode_vector(uint32_t dim, const cg_codes &codes, uint32_t centre,
                                        Four four_at, Emit emit, BlockLengths &blocks)
{
    // One word of padding in 32 keeps the dealing free of most bank conflicts.
    __shared__ float dealt[SEGMENT_COLUMNS + SEGMENT_COLUMNS / 32];
    __shared__ float4 rotated[SEGMENT_COLUMNS / 4];
    const uint32_t columns = cg_code_length(dim);
    const uint32_t step = blockDim.x * 4;
    const bool on_axes = cg_has_axes(&codes);

    // Scaled by a power of two, no square overflows or vanishes.
    float largest = 0;
    for (uint32_t column = threadIdx.x * 4; column < columns; column += step) {
        const CodedFour four = four_at(column);
        largest = largest_of(four.coded, largest_of(four.rest, largest));
    }
    const float lift = cg_scale_for(block_reduce(largest, Max(), 0.0F));
    const float lowered = 1 / lift;

    enum { REACH, FINE_ERROR, COARSE_ERROR, LENGTH, ALONG_MEAN, SUMS };
    float sums[SUMS] = {};
    const auto rotate = [&](uint32_t first, bool measures) {
        const uint32_t length = smaller(columns - first, SEGMENT_COLUMNS);
        __syncthreads();
        for (uint32_t at = threadIdx.x * 4; at < length; at += step) {
            const CodedFour own = four_at(first + at);
            if (measures) {
                const float4 rest = own.rest * lift;
                sums[LENGTH] = dot_add(rest, rest, sums[LENGTH]);
                sums[ALONG_MEAN] =
                    dot_add(rest, mean_at(codes.codebook, first + at), sums[ALONG_MEAN]);
            }
            const float4 four = transform(own.coded * lift, 0, first + at);
            float *place = dealt + at + at / 32;
            place[0] = four.x;
            place[1] = four.y;
            place[2] = four.z;
            place[3] = four.w;
        }
        __syncthreads();
        for (uint32_t at = threadIdx.x * 4; at < length; at += step) {
            const auto take = [&](uint32_t i) {
                const uint32_t from =
                    on_axes ? at + i
                            : cg_dealt_from(at / CG_CODE_BLOCK, at % CG_CODE_BLOCK + i,
                                            length / CG_CODE_BLOCK);
                return dealt[from + from / 32];
            };
            rotated[at / 4] = transform({take(0), take(1), take(2), take(3)}, 1, first + at) *
                              (1.0F / CG_CODE_BLOCK);
            largest = largest_of(rotated[at / 4], largest);
        }
    };
    largest = 0;
    for (uint32_t first = 0; first < columns; first += SEGMENT_COLUMNS)
        rotate(first, true);

    const float least_scale = block_reduce(largest, Max(), 0.0F) / CG_CODE_LIMIT * lowered;
    const bool vanishes = !(least_scale >= FLT_MIN);
    const float scale = cg_scale_with_centre(vanishes ? 0 : least_scale, centre);
    const float grid = vanishes ? 0 : scale * lift;
    const float inverse = vanishes ? 0 : 1 / grid;
    for (uint32_t first = 0; first < columns; first += SEGMENT_COLUMNS) {
        if (columns > SEGMENT_COLUMNS)
            rotate(first, false);
        for (uint32_t at = threadIdx.x * 4; at < smaller(columns - first, SEGMENT_COLUMNS);
             at += step) {
            const float4 four = rotated[at / 4];
            const float values[] = {four.x, four.y, four.z, four.w};
            float second[4];
            int rounded[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                second[i] = values[i] * inverse;
                rounded[i] = __float2int_rn(second[i]);
            }
            emit(first + at, rounded, second);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float own = fmaf(static_cast<float>(rounded[i]), -grid, values[i]);
                const float other = fmaf(second[i], -grid, values[i]);
                sums[REACH] = fmaf(values[i], values[i], sums[REACH]);
                sums[FINE_ERROR] = fmaf(own, own, sums[FINE_ERROR]);
                sums[COARSE_ERROR] = fmaf(other, other, sums[COARSE_ERROR]);
            }
            if (!on_axes)
                continue;
#pragma unroll
            for (int i = REACH; i <= COARSE_ERROR; i++) {
                const float total = warp_reduce(sums[i], Sum());
                if (lane_id() == 0)
                    blocks[i][(first + at) / CG_CODE_BLOCK] = sqrtf(total) * lowered;
                sums[i] = 0;
            }
        }
    }
    block_totals(sums);
    const auto root = [&](int i) { return sqrtf(sums[i]) * static_cast<double>(lowered); };
    return {scale,
            root(LENGTH),
            root(REACH),
            root(FINE_ERROR),
            root(COARSE_ERROR),
            sums[ALONG_MEAN] * static_cast<double>(lowered),
            sum_error_for(dim)};
}

} // namespace cgrt

#endif
