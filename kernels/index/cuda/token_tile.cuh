// Dot products of a tile of stored tokens with a group of 32 query tokens, by one warp.
//
// Stored tokens go from global memory straight into mma fragments, 16 bytes a load. That shuffles
// the order of a token's values, which a dot product does not mind if the query is shuffled alike.
// Each value is hi + lo in fp16, after scaling by a power of two; a stored half is its own hi.
#ifndef CG_KERNELS_INDEX_CUDA_TOKEN_TILE_CUH
#define CG_KERNELS_INDEX_CUDA_TOKEN_TILE_CUH

#include "cuda/mma.cuh"
#include "cuda/split.cuh"
#include "index/max_sim.h"

namespace cgrt::tokens
{

constexpr int GROUP_TOKENS = 32;
// An mma takes 8 query tokens, and a step of 16 values. A warp holds a slice of 8 steps at once.
constexpr int OCTETS = GROUP_TOKENS / 8;
constexpr int STEP_VALUES = 16;
constexpr int SLICE_STEPS = 8;
constexpr int SLICE_VALUES = SLICE_STEPS * STEP_VALUES;
// A group's slice is [step][octet][lane]: two words of hi, then two of lo.
constexpr int SLICE_FRAGMENTS = SLICE_STEPS * OCTETS * WARP_SIZE;
// Query tokens are scaled by a power of two, which rounds nothing, to this length at most.
constexpr float QUERY_LENGTH = 0x1p14F;

// A tile has so many stored tokens. A lane has the products of ROWS of them with OWN_COLUMNS of the
// group's tokens.
constexpr int TILE_TOKENS = 16;
constexpr int ROWS = TILE_TOKENS / 8;
constexpr int OWN_COLUMNS = 2 * OCTETS;

DEVICE_INLINE int column_of(int own)
{
    return own / 2 * 8 + lane_id() % 4 * 2 + own % 2;
}

DEVICE_INLINE uint4 load_once(const void *source, bool wanted)
{
    uint4 words = {0, 0, 0, 0};
    if (wanted)
        asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                     : "l"(source));
    return words;
}

DEVICE_INLINE float4 as_floats(uint4 words)
{
    return {__uint_as_float(words.x), __uint_as_float(words.y), __uint_as_float(words.z),
            __uint_as_float(words.w)};
}

DEVICE_INLINE __half2 as_halves(uint32_t word)
{
    __half2 pair;
    memcpy(static_cast<void *>(&pair), &word, sizeof pair);
    return pair;
}

DEVICE_INLINE float4 widen(uint32_t first, uint32_t second)
{
    const float2 low = __half22float2(as_halves(first));
    const float2 high = __half22float2(as_halves(second));
    return {low.x, low.y, high.x, high.y};
}

DEVICE_INLINE uint32_t scale_halves(uint32_t word, __half2 factor)
{
    const __half2 scaled = __hmul2(as_halves(word), factor);
    memcpy(&word, &scaled, sizeof word);
    return word;
}

// For a power of two whose inverse is normal too.
DEVICE_INLINE float inverse_of_power(float power)
{
    return __uint_as_float((254U << 23) - __float_as_uint(power));
}

// One slice of a tile. Lane 4 g + t has a quarter of tokens g and g + 8, which are its rows.
template <typename Value> struct Slice {
    static constexpr bool HALVES = sizeof(Value) == 2;
    static constexpr int VECTOR_VALUES = sizeof(uint4) / sizeof(Value);
    static constexpr int VECTORS = SLICE_VALUES / 4 / VECTOR_VALUES;

    // The first of the 4 values that lane `t` of a quad holds in a step.
    static DEVICE_INLINE uint32_t first_value(uint32_t step, uint32_t t)
    {
        return HALVES ? step / 2 * 32 + t * 8 + step % 2 * 4 : step * 16 + t * 4;
    }

    // Of the scaled rows; a row's `unit` undoes its scale.
    float dots[OCTETS][4];
    float squares[ROWS];
    float units[ROWS];

    DEVICE_INLINE float &dot(int row, int own)
    {
        return dots[own / 2][row * 2 + own % 2];
    }

    // Each row goes on in the larger of its two units. Zeros have no unit.
    DEVICE_INLINE void add(Slice &other)
    {
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const float added_unit = other.squares[row] == 0 ? 0 : other.units[row];
            const float unit = fmaxf(fmaxf(units[row], added_unit), FLT_MIN);
            const float kept = units[row] * inverse_of_power(unit);
            const float added = added_unit * inverse_of_power(unit);
            units[row] = unit;
            squares[row] = fmaf(other.squares[row] * added, added, squares[row] * kept * kept);
#pragma unroll
            for (int own = 0; own < OWN_COLUMNS; own++)
                dot(row, own) = fmaf(other.dot(row, own), added, dot(row, own) * kept);
        }
    }

    // `rows` point at the slice's start, from which `left` values remain.
    DEVICE_INLINE void multiply(const Value *const (&rows)[ROWS], uint32_t left,
                                const uint4 *fragments)
    {
        uint4 words[ROWS][VECTORS];
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            const uint32_t at = (4 * v + lane_id() % 4) * VECTOR_VALUES;
#pragma unroll
            for (int row = 0; row < ROWS; row++)
                words[row][v] = load_once(rows[row] + at, at < left);
        }
        memset(dots, 0, sizeof dots);
        if constexpr (HALVES)
            multiply_halves(words, left, fragments + lane_id());
        else
            multiply_floats(words, left, fragments + lane_id());
    }

  private:
    // A short slice stops halfway. The branch also keeps the compiler from loading every fragment
    // at once, for which there are too few registers.
    static DEVICE_INLINE bool ends_before(int step, uint32_t left)
    {
        return step == SLICE_STEPS / 2 && opaque(left) <= SLICE_VALUES / 2;
    }

    DEVICE_INLINE void multiply_floats(const uint4 (&words)[ROWS][VECTORS], uint32_t left,
                                       const uint4 *fragments)
    {
        float scales[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            float largest = 0;
#pragma unroll
            for (int v = 0; v < VECTORS; v++) {
                const float4 x = as_floats(words[row][v]);
                largest = fmaxf(
                    largest, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
            }
            scales[row] = cg_scale_for(warp_reduce<4>(largest, Max()));
            units[row] = inverse_of_power(scales[row]);
            squares[row] = 0;
        }
#pragma unroll
        for (int step = 0; step < SLICE_STEPS && !ends_before(step, left); step++) {
            uint32_t hi[4];
            uint32_t lo[4];
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                const float4 x = as_floats(words[row][step]) * scales[row];
                squares[row] = dot_add(x, x, squares[row]);
                split_pair(x.x, x.y, hi[row], lo[row]);
                split_pair(x.z, x.w, hi[row + 2], lo[row + 2]);
            }
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                const uint4 both = fragments[(step * OCTETS + octet) * WARP_SIZE];
                const uint32_t query[4] = {both.x, both.y, both.z, both.w};
                mma_f16(dots[octet], lo, query);
                mma_f16(dots[octet], hi, query + 2);
                mma_f16(dots[octet], hi, query);
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++)
            squares[row] = warp_reduce<4>(squares[row], Sum());
    }

    DEVICE_INLINE void multiply_halves(const uint4 (&words)[ROWS][VECTORS], uint32_t left,
                                       const uint4 *fragments)
    {
        __half2 scales[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            float sum = 0;
#pragma unroll
            for (int v = 0; v < VECTORS; v++) {
                const float4 low = widen(words[row][v].x, words[row][v].y);
                const float4 high = widen(words[row][v].z, words[row][v].w);
                sum = dot_add(high, high, dot_add(low, low, sum));
            }
            sum = warp_reduce<4>(sum, Sum());
            // The tensor cores would drop low bits of the sums of denormal halves.
            const bool small = sum < 1;
            scales[row] = __float2half2_rn(small ? 0x1p14F : 1);
            units[row] = small ? 0x1p-14F : 1;
            squares[row] = small ? sum * 0x1p28F : sum;
        }
#pragma unroll
        for (int step = 0; step < SLICE_STEPS && !ends_before(step, left); step++) {
            uint32_t stored[4];
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                const uint4 x = words[row][step / 2];
                stored[row] = scale_halves(step % 2 ? x.z : x.x, scales[row]);
                stored[row + 2] = scale_halves(step % 2 ? x.w : x.y, scales[row]);
            }
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                const uint4 both = fragments[(step * OCTETS + octet) * WARP_SIZE];
                const uint32_t query[4] = {both.x, both.y, both.z, both.w};
                mma_f16(dots[octet], stored, query + 2);
                mma_f16(dots[octet], stored, query);
            }
        }
    }
};

// A lane's results for a whole tile.
struct Products {
    // The row's dot product with the query token, times the row's gain.
    float values[ROWS][OWN_COLUMNS];
    float squares[ROWS];
};

// The gain of dot products. It keeps those of tiny rows normal, and those of the longest finite.
constexpr float DOT_GAIN = 0x1p46F;

// What turns a row's scaled dots into values: cosines x the scaled query's length, or unscaled
// dots.
DEVICE_INLINE float gain_of(uint32_t metric, float squares, float unit)
{
    if (metric != CG_COSINE)
        return metric == CG_DOT ? unit * DOT_GAIN : unit;
    return squares == 0 ? 0 : rsqrtf(squares);
}

// LONG tokens have several slices.
template <typename Value, bool LONG>
DEVICE_INLINE Products multiply_tile(const Value *(&rows)[ROWS], const cg_space_shape &shape,
                                     const uint4 *fragments)
{
    Slice<Value> total = {};
    if constexpr (LONG) {
        for (uint32_t at = 0; at < shape.ld; at += SLICE_VALUES, fragments += SLICE_FRAGMENTS) {
            Slice<Value> slice;
            slice.multiply(rows, shape.ld - at, fragments);
            total.add(slice);
#pragma unroll
            for (int row = 0; row < ROWS; row++)
                rows[row] += SLICE_VALUES;
        }
    } else {
        total.multiply(rows, shape.ld, fragments);
    }
    Products products;
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        const float gain = gain_of(shape.metric, total.squares[row], total.units[row]);
        products.squares[row] = total.squares[row] * total.units[row] * total.units[row];
#pragma unroll
        for (int own = 0; own < OWN_COLUMNS; own++)
            products.values[row][own] = total.dot(row, own) * gain;
    }
    return products;
}

} // namespace cgrt::tokens

#endif
