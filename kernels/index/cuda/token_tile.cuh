// Dot products of a tile of stored tokens with a group of 32 query tokens, by one warp.
//
// Stored tokens go from global memory straight into mma fragments, 16 bytes a load. That shuffles
// the order of a token's values, which a dot product does not mind if the query is shuffled alike.
// Each value is hi + lo in fp16, after scaling by a power of two; a value stored in 16 bits is its
// own hi.
//
// Tensor cores cut each term toward zero, at 2^-24 of the largest so far. So each chunk of 64
// values is summed alone, its small corrections first, and then added in fp32.
#ifndef CG_KERNELS_INDEX_CUDA_TOKEN_TILE_CUH
#define CG_KERNELS_INDEX_CUDA_TOKEN_TILE_CUH

#include "cuda/mma.cuh"
#include "cuda/split.cuh"
#include "index/cuda/storage.cuh"
#include "index/max_sim.h"

#include <type_traits>

namespace cgrt::tokens
{

constexpr int GROUP_TOKENS = 32;
// An mma takes 8 query tokens, and a step of 16 values. A warp holds a slice of 8 steps at once.
constexpr int OCTETS = GROUP_TOKENS / 8;
constexpr int STEP_VALUES = 16;
constexpr int SLICE_STEPS = 8;
constexpr int CHUNK_STEPS = CHUNK / STEP_VALUES;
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

DEVICE_INLINE uint32_t scale_halves(uint32_t word, float factor)
{
    __half2 pair;
    memcpy(static_cast<void *>(&pair), &word, sizeof pair);
    return word_of(__hmul2(pair, __float2half2_rn(factor)));
}

// For a power of two whose inverse is normal too.
DEVICE_INLINE float inverse_of_power(float power)
{
    return __uint_as_float((254U << 23) - __float_as_uint(power));
}

// One slice of a tile. Lane 4 g + t has a quarter of tokens g and g + 8, which are its rows.
template <typename Stored> struct Slice {
    using Value = typename Stored::Value;
    using Four = typename Stored::Four;
    // So few bits need no lo, and a load holds two steps of them.
    static constexpr bool NARROW = sizeof(Value) == 2;
    static constexpr bool HALVES = std::is_same_v<Value, __half>;
    static constexpr int VECTOR_VALUES = sizeof(uint4) / sizeof(Value);
    static constexpr int VECTORS = SLICE_VALUES / 4 / VECTOR_VALUES;

    // The first of the 4 values that lane `t` of a quad holds in a step.
    static DEVICE_INLINE uint32_t first_value(uint32_t step, uint32_t t)
    {
        return NARROW ? step / 2 * 32 + t * 8 + step % 2 * 4 : step * 16 + t * 4;
    }

    // Of the scaled rows; a row's `unit` undoes its scale.
    float dots[OCTETS][4];
    float squares[ROWS];
    float units[ROWS];

    DEVICE_INLINE float &dot(int row, int own)
    {
        return dots[own / 2][row * 2 + own % 2];
    }

    // Each row goes on in the larger of its two units. Zeros have no unit. `lost` has what rounding
    // took from each sum, which goes into the next one.
    DEVICE_INLINE void add(Slice &other, Slice &lost)
    {
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const float added_unit = other.squares[row] == 0 ? 0 : other.units[row];
            const float unit = fmaxf(fmaxf(units[row], added_unit), FLT_MIN);
            const float kept = units[row] * inverse_of_power(unit);
            const float added = added_unit * inverse_of_power(unit);
            const auto add_to = [](float &total, float &rest, float term, float factor) {
                const float before = total * factor;
                term = fmaf(rest, factor, term);
                total = before + term;
                rest = term - (total - before);
            };
            units[row] = unit;
            add_to(squares[row], lost.squares[row], other.squares[row] * added * added,
                   kept * kept);
#pragma unroll
            for (int own = 0; own < OWN_COLUMNS; own++)
                add_to(dot(row, own), lost.dot(row, own), other.dot(row, own) * added, kept);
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
        Four fours[ROWS][SLICE_STEPS];
        memcpy(fours, words, sizeof words);
        float scales[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++)
            scales[row] = choose_scale(fours[row], row);
        multiply_chunk<0>(fours, scales, left, fragments + lane_id());
        if (opaque(left) > CHUNK)
            multiply_chunk<CHUNK_STEPS>(fours, scales, left, fragments + lane_id());
#pragma unroll
        for (int row = 0; row < ROWS && !HALVES; row++)
            squares[row] = warp_reduce<4>(squares[row], Sum());
    }

  private:
    // Two at a time, since there are no registers to keep them widened. Magnitudes are in the
    // order of their bits.
    static DEVICE_INLINE float largest_narrow(const Four (&fours)[SLICE_STEPS])
    {
        constexpr uint32_t MAGNITUDES = 0x7FFF7FFF;
        Four most = {0, 0};
#pragma unroll
        for (const Four &four : fours)
            most = {__vmaxu2(most.x, four.x & MAGNITUDES), __vmaxu2(most.y, four.y & MAGNITUDES)};
        return largest_of(Stored::widen(most), 0);
    }

    // Also sets the row's unit, and starts its squares.
    DEVICE_INLINE float choose_scale(const Four (&fours)[SLICE_STEPS], int row)
    {
        float size = 0;
        if constexpr (NARROW && !HALVES) {
            size = largest_narrow(fours);
        } else {
#pragma unroll
            for (const Four &four : fours) {
                const float4 x = Stored::widen(four);
                size = HALVES ? dot_add(x, x, size) : largest_of(x, size);
            }
        }
        size = HALVES ? warp_reduce<4>(size, Sum()) : warp_reduce<4>(size, Max());
        // Halves are in range already, but the tensor cores would drop low bits of denormal ones.
        const float scale = !HALVES ? cg_scale_for(size) : size < 1 ? 0x1p14F : 1;
        units[row] = inverse_of_power(scale);
        squares[row] = HALVES ? size * scale * scale : 0;
        return scale;
    }

    template <int FIRST_STEP>
    DEVICE_INLINE void multiply_chunk(const Four (&fours)[ROWS][SLICE_STEPS],
                                      const float (&scales)[ROWS], uint32_t left,
                                      const uint4 *fragments)
    {
        constexpr int AT_ONCE = FIRST_STEP || (HALVES && COMPILED_ARCH < 1000) ? 2 : 1;
        uint32_t hi[CHUNK_STEPS][4];
        uint32_t lo[CHUNK_STEPS][4];
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            float sum = 0;
#pragma unroll
            for (int step = 0; step < CHUNK_STEPS; step++) {
                const Four &four = fours[row][FIRST_STEP + step];
                if constexpr (HALVES) {
                    hi[step][row] = scale_halves(four.x, scales[row]);
                    hi[step][row + 2] = scale_halves(four.y, scales[row]);
                } else {
                    const float4 x = Stored::widen(four) * scales[row];
                    sum = dot_add(x, x, sum);
                    split_pair(x.x, x.y, hi[step][row], lo[step][row]);
                    split_pair(x.z, x.w, hi[step][row + 2], lo[step][row + 2]);
                }
            }
            if constexpr (!HALVES)
                squares[row] = FIRST_STEP ? squares[row] + sum : sum;
        }
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            // Never taken. It keeps the compiler from loading more fragments at once than there are
            // registers for.
            if (octet && octet % AT_ONCE == 0 && left % CG_ROW_ALIGNMENT == octet + FIRST_STEP)
                return;
            float sums[4] = {};
            uint32_t query[CHUNK_STEPS][4];
#pragma unroll
            for (int step = 0; step < CHUNK_STEPS; step++) {
                const uint4 both = fragments[((FIRST_STEP + step) * OCTETS + octet) * WARP_SIZE];
                memcpy(query[step], &both, sizeof both);
                if constexpr (!NARROW)
                    mma_f16(sums, lo[step], query[step]);
                mma_f16(sums, hi[step], query[step] + 2);
            }
#pragma unroll
            for (int step = 0; step < CHUNK_STEPS; step++)
                mma_f16(sums, hi[step], query[step]);
#pragma unroll
            for (int i = 0; i < 4; i++)
                dots[octet][i] = FIRST_STEP ? dots[octet][i] + sums[i] : sums[i];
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
template <typename Stored, bool LONG>
DEVICE_INLINE Products multiply_tile(const typename Stored::Value *(&rows)[ROWS],
                                     const cg_space_shape &shape, const uint4 *fragments)
{
    Slice<Stored> total = {};
    if constexpr (LONG) {
        Slice<Stored> lost = {};
        for (uint32_t at = 0; at < shape.ld; at += SLICE_VALUES, fragments += SLICE_FRAGMENTS) {
            Slice<Stored> slice;
            slice.multiply(rows, shape.ld - at, fragments);
            total.add(slice, lost);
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
