// How the values of codes lie on the GPU, and the loads that read them. Each value's high nibble is
// in one plane and its low nibble in another.
#ifndef CG_KERNELS_INDEX_CUDA_PLANES_CUH
#define CG_KERNELS_INDEX_CUDA_PLANES_CUH

#include "index/cuda/block.cuh"
#include "index/cuda/streaming.cuh"
#include "index/view.h"

namespace cgrt
{

// A plane is [group][block][slot in the group][64 bytes], so that a warp's load is contiguous.
constexpr uint32_t GROUP_SLOTS = 8;
constexpr uint32_t PLANE_BLOCK_BYTES = CG_CODE_BLOCK / 2;
constexpr uint32_t PLANE_BLOCK_STEP = GROUP_SLOTS * PLANE_BLOCK_BYTES;

DEVICE_INLINE uint64_t plane_offset(uint32_t slot, uint32_t block, uint32_t blocks)
{
    return ((uint64_t{slot / GROUP_SLOTS} * blocks + block) * GROUP_SLOTS + slot % GROUP_SLOTS) *
           PLANE_BLOCK_BYTES;
}

// A word of each plane holds eight codes, arranged so that the first four need no shift.
constexpr uint32_t UPPER_NIBBLES = 0xF0F0F0F0U;
// In place of the low plane's word, gives the coarse codes.
constexpr uint32_t MIDDLE_NIBBLES = 0x88888888U;

// One instruction; the compiler would make two.
DEVICE_INLINE uint32_t mix_nibbles(uint32_t upper, uint32_t lower)
{
    uint32_t mixed;
    asm("lop3.b32 %0, %1, %2, %3, 0xE4;"
        : "=r"(mixed)
        : "r"(upper), "r"(lower), "n"(UPPER_NIBBLES));
    return mixed;
}

DEVICE_INLINE uint32_t high_word(uint32_t first, uint32_t second)
{
    return mix_nibbles(first, second >> 4);
}

DEVICE_INLINE uint32_t low_word(uint32_t first, uint32_t second)
{
    return mix_nibbles(second << 4, first);
}

DEVICE_INLINE uint32_t first_codes(uint32_t high, uint32_t low)
{
    return mix_nibbles(high, low);
}

DEVICE_INLINE uint32_t second_codes(uint32_t high, uint32_t low)
{
    return mix_nibbles(high << 4, low >> 4);
}

// A warp stores a block of a row's values, four from each lane. Two neighbouring lanes hold the
// eight of a word, and each stores that of one plane.
DEVICE_INLINE void store_in_planes(void *high, void *low, uint64_t offset, uint32_t own)
{
    const uint32_t other = __shfl_xor_sync(FULL_MASK, own, 1);
    const bool is_low = lane_id() % 2;
    uint8_t *block = static_cast<uint8_t *>(is_low ? low : high) + offset;
    reinterpret_cast<uint32_t *>(block)[lane_id() / 2] =
        is_low ? low_word(other, own) : high_word(own, other);
}

DEVICE_INLINE int coarse_value(int value)
{
    return (value & ~15) + 8;
}

// A scan of more than the L2 cache holds would push out all that the next steps need.
inline float kept_code_share(const cg_gpu &gpu, uint64_t rows, uint32_t blocks)
{
    return kept_share(gpu, rows, blocks * (CG_CODE_BLOCK / sizeof(float)));
}

// Where one space's codes are.
struct CodeSource {
    const uint8_t *high;
    const uint8_t *low;
    uint32_t blocks;
    int32_t lead_weight;
};

// A rung is read in pairs of half-blocks: both planes of a block while there are such, and then the
// high planes of two. This is what is left of one, in a single register.
struct RungLeft {
    uint32_t both;

    RungLeft() = default;

    DEVICE_INLINE explicit RungLeft(cg_rung rung) : both(rung.high << 16 | rung.low)
    {
    }

    DEVICE_INLINE uint32_t high() const
    {
        return both >> 16;
    }

    DEVICE_INLINE bool is_whole() const
    {
        return both & 0xFFFFU;
    }

    DEVICE_INLINE void pass_pair()
    {
        both -= is_whole() ? 0x10001U : smaller(both, 0x20000U);
    }
};

// Where a thread reads its rows in one part: 16 bytes of each block.
template <int UNITS> struct CodeCursor {
    const uint8_t *high[UNITS][2];
    // From the high plane to the low one.
    ptrdiff_t to_low;
    RungLeft left;

    CodeCursor() = default;

    // A row that does not exist reads the first slot.
    template <typename Pair>
    DEVICE_INLINE CodeCursor(const CodeSource &planes, cg_rung rung, const Pair (&rows)[UNITS])
        : to_low(planes.low - planes.high), left(rung)
    {
#pragma unroll
        for (int i = 0; i < 2 * UNITS; i++) {
            const uint32_t slot = rows[i / 2].slots[i % 2];
            high[i / 2][i % 2] = planes.high + lane_id() % 4 * sizeof(uint4) +
                                 plane_offset(slot == CG_NO_SLOT ? 0 : slot, 0, planes.blocks);
        }
    }
};

// A thread's share of some pairs of its rows' half-blocks.
template <int UNITS> struct LoadedCodes {
    // Eight loads a thread are in flight.
    static constexpr uint32_t PAIRS = 2 / UNITS;
    static constexpr uint32_t ROWS = 2 * UNITS;
    uint4 halves[2 * PAIRS][ROWS];

    // Loads the cursor's next pair, if it has one, and moves it on.
    DEVICE_INLINE void load_pair(uint32_t pair, CodeCursor<UNITS> &from, uint64_t policy)
    {
        const bool whole = from.left.is_whole();
        const ptrdiff_t to_second = whole ? from.to_low : PLANE_BLOCK_STEP;
#pragma unroll
        for (uint32_t r = 0; r < ROWS; r++) {
            const uint8_t *&start = from.high[r / 2][r % 2];
            stream_if(from.left.both, halves[2 * pair][r], start, policy);
            stream_if(whole || from.left.high() > 1, halves[2 * pair + 1][r], start + to_second,
                      policy);
            start += whole ? PLANE_BLOCK_STEP : 2 * PLANE_BLOCK_STEP;
        }
        from.left.pass_pair();
    }

    DEVICE_INLINE void load(CodeCursor<UNITS> &from, uint64_t policy)
    {
#pragma unroll
        for (uint32_t pair = 0; pair < PAIRS; pair++)
            load_pair(pair, from, policy);
    }

    // All but the first half-block.
    DEVICE_INLINE LoadedCodes aside() const
    {
        LoadedCodes copy = {};
#pragma unroll
        for (uint32_t i = ROWS; i < 2 * PAIRS * ROWS; i++)
            copy.halves[i / ROWS][i % ROWS] = moved_aside(halves[i / ROWS][i % ROWS]);
        return copy;
    }

    // Two shifts and masks turn each loaded word into two matrix operands. With WHOLE, the next
    // half-block is this one's low plane.
    template <bool WHOLE>
    DEVICE_INLINE void decode(uint32_t half, uint32_t (&codes)[UNITS][16]) const
    {
#pragma unroll
        for (uint32_t r = 0; r < ROWS; r++) {
            const uint4 upper = halves[half][r];
            const uint4 lower =
                WHOLE ? halves[half | 1][r]
                      : uint4{MIDDLE_NIBBLES, MIDDLE_NIBBLES, MIDDLE_NIBBLES, MIDDLE_NIBBLES};
            const uint32_t uppers[] = {upper.x, upper.y, upper.z, upper.w};
            const uint32_t lowers[] = {lower.x, lower.y, lower.z, lower.w};
#pragma unroll
            for (int step = 0; step < 4; step++) {
                codes[r / 2][step * 4 + r % 2] = first_codes(uppers[step], lowers[step]);
                codes[r / 2][step * 4 + r % 2 + 2] = second_codes(uppers[step], lowers[step]);
            }
        }
    }

    DEVICE_INLINE void decode_first(uint32_t pair, bool whole, uint32_t (&codes)[UNITS][16]) const
    {
        if (whole)
            decode<true>(2 * pair, codes);
        else
            decode<false>(2 * pair, codes);
    }
};

// A query's code has a second digit, of which so many make one of the first.
constexpr float DIGIT_BASE = 128;

// The product of each asking lane's row with both digits of the query's code. A lane has a quarter
// of one block of every row, so that it loads its digits once for them all.
DEVICE_INLINE float refined_dot(const CodeSource &source, uint32_t asking, uint32_t own_slot,
                                const uint4 *digits)
{
    constexpr uint32_t ROWS = 4;
    int own[2] = {0, 0};
#pragma unroll 1
    for (uint32_t first = 0; first < source.blocks; first += WARP_SIZE / 4) {
        const uint32_t block = first + lane_id() / 4;
        const bool has_block = block < source.blocks;
        const int weight = block ? 1 : source.lead_weight;
        uint4 asked[4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            asked[i] = has_block ? digits[(block * 4 + lane_id() % 4) * 4 + i] : uint4{};
#pragma unroll 1
        for (uint32_t lanes = asking; lanes;) {
            uint4 words[ROWS][2] = {};
            uint32_t loading = lanes;
#pragma unroll
            for (auto &[high, low] : words) {
                const bool loads = has_block && loading;
                const uint32_t slot = __shfl_sync(FULL_MASK, own_slot, take_lowest(loading));
                const uint64_t offset =
                    plane_offset(slot, block, source.blocks) + lane_id() % 4 * sizeof(uint4);
                stream_if(loads, high, source.high + offset);
                stream_if(loads, low, source.low + offset);
            }
#pragma unroll
            for (const auto &[high, low] : words) {
                const uint32_t highs[] = {high.x, high.y, high.z, high.w};
                const uint32_t lows[] = {low.x, low.y, low.z, low.w};
                int sums[2] = {0, 0};
#pragma unroll
                for (uint32_t i = 0; i < 4; i++) {
                    const auto early = static_cast<int>(first_codes(highs[i], lows[i]));
                    const auto late = static_cast<int>(second_codes(highs[i], lows[i]));
                    sums[0] = __dp4a(early, static_cast<int>(asked[i].x), sums[0]);
                    sums[1] = __dp4a(early, static_cast<int>(asked[i].y), sums[1]);
                    sums[0] = __dp4a(late, static_cast<int>(asked[i].z), sums[0]);
                    sums[1] = __dp4a(late, static_cast<int>(asked[i].w), sums[1]);
                }
                const bool is_own = take_lowest(lanes) == lane_id();
#pragma unroll
                for (int digit = 0; digit < 2; digit++) {
                    const int total = __reduce_add_sync(FULL_MASK, sums[digit] * weight);
                    own[digit] += is_own ? total : 0;
                }
            }
        }
    }
    return fmaf(static_cast<float>(own[1]), 1 / DIGIT_BASE, static_cast<float>(own[0]));
}

// What climbing from one rung to another adds to the product of this lane's row with the query's
// first digits, so a row is never read twice. The slot may be CG_NO_SLOT. Four lanes share each
// row's loads.
DEVICE_INLINE int dot_added_by(const CodeSource &source, cg_rung from, cg_rung to,
                               uint32_t own_slot, const uint4 *digits, uint64_t policy)
{
    constexpr uint32_t ROWS = 4;
    // Registers allow no more.
    constexpr uint32_t UNROLL = COMPILED_ARCH < 900 ? 3 : 4;
    const uint32_t highs = to.high - from.high;
    const uint32_t halves = highs + to.low - from.low;
    const auto block_of = [&](uint32_t half) {
        return half < highs ? from.high + half : from.low + half - highs;
    };
    uint64_t offsets[ROWS];
    uint32_t counts[ROWS];
#pragma unroll
    for (uint32_t r = 0; r < ROWS; r++) {
        const uint32_t slot = __shfl_sync(FULL_MASK, own_slot, 8 * r + lane_id() / 4);
        counts[r] = slot == CG_NO_SLOT ? 0 : halves;
        offsets[r] = plane_offset(slot, 0, source.blocks) + lane_id() % 4 * sizeof(uint4);
    }
    int high_sums[ROWS] = {};
    int low_sums[ROWS] = {};
    // A low nibble less its 8 is multiplied in a high one's place, so those sums are 16 times over.
    const auto add = [&](bool is_low, int(&sums)[ROWS], const uint4(&words)[ROWS], uint32_t block) {
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            const uint4 asked = digits[(block * 4 + lane_id() % 4) * 4 + i];
#pragma unroll
            for (uint32_t r = 0; r < ROWS; r++) {
                const uint32_t each[] = {words[r].x, words[r].y, words[r].z, words[r].w};
                const uint32_t early = is_low ? (each[i] << 4 ^ MIDDLE_NIBBLES) & UPPER_NIBBLES
                                              : first_codes(each[i], MIDDLE_NIBBLES);
                const uint32_t late = is_low ? (each[i] ^ MIDDLE_NIBBLES) & UPPER_NIBBLES
                                             : second_codes(each[i], MIDDLE_NIBBLES);
                sums[r] = __dp4a(static_cast<int>(early), static_cast<int>(asked.x), sums[r]);
                sums[r] = __dp4a(static_cast<int>(late), static_cast<int>(asked.z), sums[r]);
            }
        }
        // No other block is in the sums yet.
#pragma unroll
        for (uint32_t r = 0; r < ROWS && block == 0; r++)
            sums[r] *= source.lead_weight;
    };
#pragma unroll 1
    for (uint32_t first = 0; first < halves; first += UNROLL) {
        uint4 words[UNROLL][ROWS] = {};
#pragma unroll
        for (uint32_t u = 0; u < UNROLL; u++) {
            const uint8_t *block = (first + u < highs ? source.high : source.low) +
                                   block_of(first + u) * PLANE_BLOCK_STEP;
#pragma unroll
            for (uint32_t r = 0; r < ROWS; r++)
                stream_if(first + u < counts[r], words[u][r], block + offsets[r], policy);
        }
#pragma unroll
        for (uint32_t u = 0; u < UNROLL && first + u < halves; u++) {
            if (first + u < highs)
                add(false, high_sums, words[u], block_of(first + u));
            else
                add(true, low_sums, words[u], block_of(first + u));
        }
    }
    int sums[ROWS];
#pragma unroll
    for (uint32_t r = 0; r < ROWS; r++)
        sums[r] = high_sums[r] + (low_sums[r] >> 4);
    return __shfl_sync(FULL_MASK, warp_sum_each<ROWS, 4>(sums), lane_id() % 8 * 4 + lane_id() / 8);
}

// A lane sends for its own row at this rung.
DEVICE_INLINE void prefetch_rung(const CodeSource &source, cg_rung rung, uint32_t slot)
{
#pragma unroll 1
    for (uint32_t block = 0; block < rung.high; block++) {
        prefetch(source.high + plane_offset(slot, block, source.blocks));
        if (block < rung.low)
            prefetch(source.low + plane_offset(slot, block, source.blocks));
    }
}

// A warp sends for a row's whole code.
DEVICE_INLINE void prefetch_code(const CodeSource &source, uint32_t slot)
{
    const uint8_t *plane = lane_id() % 2 ? source.low : source.high;
#pragma unroll 1
    for (uint32_t block = lane_id() / 2; block < source.blocks; block += WARP_SIZE / 2)
        prefetch(plane + plane_offset(slot, block, source.blocks));
}

} // namespace cgrt

#endif
