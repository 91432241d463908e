// The rotated code on the GPU: a centred vector is rotated and rounded, in fp32. A block owns the
// vector, a warp one code block at a time, and a thread four columns of that.
#ifndef CG_KERNELS_INDEX_CUDA_ROTATED_CUH
#define CG_KERNELS_INDEX_CUDA_ROTATED_CUH

#include "index/cuda/centring.cuh"
#include "index/cuda/planes.cuh"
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

// As a code's encode_query.
template <typename Rest, typename Emit>
DEVICE_INLINE cg_measures encode_vector(uint32_t dim, const void *codebook, Rest rest_at, Emit emit)
{
    // One word of padding in 32 keeps the dealing free of most bank conflicts.
    __shared__ float dealt[SEGMENT_COLUMNS + SEGMENT_COLUMNS / 32];
    __shared__ float4 rotated[SEGMENT_COLUMNS / 4];
    const uint32_t columns = cg_code_length(dim);
    const uint32_t step = blockDim.x * 4;

    // Scaled by a power of two, no square overflows or vanishes.
    float largest = 0;
    for (uint32_t column = threadIdx.x * 4; column < columns; column += step)
        largest = largest_of(rest_at(column), largest);
    const float lift = cg_scale_for(block_reduce(largest, Max(), 0.0F));

    float squares = 0;
    float along_mean = 0;
    const auto rotate = [&](uint32_t first, bool measures) {
        const uint32_t length = smaller(columns - first, SEGMENT_COLUMNS);
        __syncthreads();
        for (uint32_t at = threadIdx.x * 4; at < length; at += step) {
            const float4 rest = rest_at(first + at) * lift;
            if (measures) {
                squares = dot_add(rest, rest, squares);
                along_mean = dot_add(rest, mean_at(codebook, first + at), along_mean);
            }
            const float4 four = transform(rest, 0, first + at);
            float *place = dealt + at + at / 32;
            place[0] = four.x;
            place[1] = four.y;
            place[2] = four.z;
            place[3] = four.w;
        }
        __syncthreads();
        for (uint32_t at = threadIdx.x * 4; at < length; at += step) {
            const auto take = [&](uint32_t i) {
                const uint32_t from = cg_dealt_from(at / CG_CODE_BLOCK, at % CG_CODE_BLOCK + i,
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

    float grid = block_reduce(largest, Max(), 0.0F) / CG_CODE_LIMIT;
    grid = grid / lift >= FLT_MIN ? grid : 0;
    const float inverse = grid == 0 ? 0 : 1 / grid;
    float errors[2] = {0, 0};
    for (uint32_t first = 0; first < columns; first += SEGMENT_COLUMNS) {
        if (columns > SEGMENT_COLUMNS)
            rotate(first, false);
        for (uint32_t at = threadIdx.x * 4; at < smaller(columns - first, SEGMENT_COLUMNS);
             at += step) {
            const float4 four = rotated[at / 4];
            const float values[] = {four.x, four.y, four.z, four.w};
            float second[4];
            int codes[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                second[i] = values[i] * inverse;
                codes[i] = __float2int_rn(second[i]);
            }
            emit(first + at, codes, second);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float own = fmaf(static_cast<float>(codes[i]), -grid, values[i]);
                const float other = fmaf(second[i], -grid, values[i]);
                errors[0] = fmaf(own, own, errors[0]);
                errors[1] = fmaf(other, other, errors[1]);
            }
        }
    }
    const auto total = [](float value) { return block_reduce(value, Sum(), 0.0F); };
    const double lowered = 1 / lift;
    return {grid / lift,
            sqrtf(total(squares)) * lowered,
            sqrtf(total(errors[0])) * lowered,
            sqrtf(total(errors[1])) * lowered,
            total(along_mean) * lowered,
            sum_error_for(dim)};
}

struct RotatedCode {
    // Its own columns.
    enum { HIGH_PLANE, LOW_PLANE };

    static cg_code_layout layout(const cg_space_shape &shape)
    {
        cg_code_layout layout = {};
        layout.slot_bytes[HIGH_PLANE] = layout.slot_bytes[LOW_PLANE] =
            cg_code_blocks(shape.dim) * PLANE_BLOCK_BYTES;
        layout.slot_bytes[CG_TERMS_COLUMN] = sizeof(cg_row_terms);
        layout.slot_bytes[CG_FACTORS_COLUMN] = shape.metric == CG_COSINE ? sizeof(UnitFactor) : 0;
        layout.group_slots = GROUP_SLOTS;
        layout.codebook_bytes = cg_code_length(shape.dim) * sizeof(float);
        return layout;
    }

    static cudaError_t train(cg_launch on, const cg_train &job)
    {
        return launch_train_mean(on, job);
    }

    template <typename Rest>
    static DEVICE_INLINE cg_measures encode_row(uint32_t dim, const cg_codes &codes, uint32_t slot,
                                                Rest rest_at)
    {
        const auto emit = [&](uint32_t column, const int(&values)[4], float(&coarse)[4]) {
            store_in_planes(codes.columns[HIGH_PLANE], codes.columns[LOW_PLANE],
                            plane_offset(slot, column / CG_CODE_BLOCK, cg_code_blocks(dim)),
                            packed_bytes(values));
#pragma unroll
            for (int i = 0; i < 4; i++)
                coarse[i] = static_cast<float>(coarse_value(values[i]));
        };
        return encode_vector(dim, codes.codebook, rest_at, emit);
    }

    template <typename Rest, typename Emit>
    static DEVICE_INLINE cg_measures encode_query(uint32_t dim, const void *codebook, Rest rest_at,
                                                  Emit emit)
    {
        return encode_vector(dim, codebook, rest_at, emit);
    }

    static DEVICE_INLINE CodeSource source(const cg_codes &codes, uint32_t blocks)
    {
        return {static_cast<const uint8_t *>(codes.columns[HIGH_PLANE]),
                static_cast<const uint8_t *>(codes.columns[LOW_PLANE]), blocks};
    }
};

} // namespace cgrt

#endif
