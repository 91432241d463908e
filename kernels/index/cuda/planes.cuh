// How the values of codes lie on the GPU, and the loads that read them. Each value's high nibble is
// in one plane and its low nibble in another. The coarse rung is the first, with 8 for the second.
#ifndef CG_KERNELS_INDEX_CUDA_PLANES_CUH
#define CG_KERNELS_INDEX_CUDA_PLANES_CUH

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

// Where one space's codes are.
struct CodeSource {
    const uint8_t *high;
    const uint8_t *low;
    uint32_t blocks;
};

// Where a thread reads its rows in one part: 16 bytes of each block.
template <int UNITS> struct CodeCursor {
    const uint8_t *high[UNITS][2];
    // From the high plane to the low one.
    ptrdiff_t to_low;
    uint32_t blocks;

    CodeCursor() = default;

    // A row that does not exist reads the first slot.
    template <typename Pair>
    DEVICE_INLINE CodeCursor(const CodeSource &planes, const Pair (&rows)[UNITS])
        : to_low(planes.low - planes.high), blocks(planes.blocks)
    {
#pragma unroll
        for (int i = 0; i < 2 * UNITS; i++) {
            const uint32_t slot = rows[i / 2].slots[i % 2];
            high[i / 2][i % 2] = planes.high + lane_id() % 4 * sizeof(uint4) +
                                 plane_offset(slot == CG_NO_SLOT ? 0 : slot, 0, blocks);
        }
    }
};

// A thread's share of some blocks of its rows.
template <int UNITS, cg_plane RUNG> struct LoadedCodes {
    static constexpr bool COARSE = RUNG == CG_HIGH_PLANE;
    // Eight loads a thread are in flight.
    static constexpr uint32_t BLOCKS = (COARSE ? 4 : 2) / UNITS;
    uint4 high[BLOCKS][UNITS][2];
    uint4 low[BLOCKS][UNITS][2];

    // Loads what the cursor has left, up to BLOCKS, and moves it on.
    DEVICE_INLINE void load(CodeCursor<UNITS> &from)
    {
#pragma unroll
        for (int i = 0; i < 2 * UNITS; i++) {
            const uint8_t *&start = from.high[i / 2][i % 2];
#pragma unroll
            for (uint32_t b = 0; b < BLOCKS; b++) {
                stream_if(b < from.blocks, high[b][i / 2][i % 2], start + b * PLANE_BLOCK_STEP);
                if (!COARSE)
                    stream_if(b < from.blocks, low[b][i / 2][i % 2],
                              start + from.to_low + b * PLANE_BLOCK_STEP);
            }
            start += BLOCKS * PLANE_BLOCK_STEP;
        }
        from.blocks -= smaller(from.blocks, BLOCKS);
    }

    // All but the first block.
    DEVICE_INLINE LoadedCodes aside() const
    {
        LoadedCodes copy = {};
#pragma unroll
        for (uint32_t i = UNITS * 2; i < BLOCKS * UNITS * 2; i++) {
            const uint32_t b = i / (UNITS * 2);
            copy.high[b][i / 2 % UNITS][i % 2] = moved_aside(high[b][i / 2 % UNITS][i % 2]);
            if (!COARSE)
                copy.low[b][i / 2 % UNITS][i % 2] = moved_aside(low[b][i / 2 % UNITS][i % 2]);
        }
        return copy;
    }

    // Two shifts and masks turn each loaded word into two matrix operands.
    DEVICE_INLINE void decode(uint32_t b, uint32_t (&codes)[UNITS][16]) const
    {
#pragma unroll
        for (int i = 0; i < 2 * UNITS; i++) {
            const uint4 upper = high[b][i / 2][i % 2];
            const uint4 lower =
                COARSE ? uint4{MIDDLE_NIBBLES, MIDDLE_NIBBLES, MIDDLE_NIBBLES, MIDDLE_NIBBLES}
                       : low[b][i / 2][i % 2];
            const uint32_t uppers[] = {upper.x, upper.y, upper.z, upper.w};
            const uint32_t lowers[] = {lower.x, lower.y, lower.z, lower.w};
#pragma unroll
            for (int step = 0; step < 4; step++) {
                codes[i / 2][step * 4 + i % 2] = first_codes(uppers[step], lowers[step]);
                codes[i / 2][step * 4 + i % 2 + 2] = second_codes(uppers[step], lowers[step]);
            }
        }
    }
};

// A query's code has a second digit, of which so many make one of the first.
constexpr float DIGIT_BASE = 128;

// So many lanes share a row's code, two blocks at a time.
constexpr uint32_t REFINING_LANES = 8;

// The product of the row's code with both digits of the query's.
DEVICE_INLINE float refined_dot(const CodeSource &source, uint32_t slot, const uint4 *digits)
{
    constexpr uint32_t UNROLL = 4;
    const uint32_t turns = (source.blocks + 1 - lane_id() / 4 % 2) / 2;
    const uint64_t own =
        plane_offset(slot, lane_id() / 4 % 2, source.blocks) + lane_id() % 4 * sizeof(uint4);
    const uint8_t *planes[] = {source.high + own, source.low + own};
    digits += lane_id() % REFINING_LANES * 4;
    int sums[2] = {0, 0};
    const auto add = [&](uint32_t high, uint32_t low, uint4 asked) {
        const auto early = static_cast<int>(first_codes(high, low));
        const auto late = static_cast<int>(second_codes(high, low));
        sums[0] = __dp4a(early, static_cast<int>(asked.x), sums[0]);
        sums[1] = __dp4a(early, static_cast<int>(asked.y), sums[1]);
        sums[0] = __dp4a(late, static_cast<int>(asked.z), sums[0]);
        sums[1] = __dp4a(late, static_cast<int>(asked.w), sums[1]);
    };
#pragma unroll 1
    for (uint32_t first = 0; first < turns; first += UNROLL) {
        uint4 words[UNROLL][2] = {};
#pragma unroll
        for (uint32_t i = 0; i < 2 * UNROLL; i++)
            stream_if(first + i / 2 < turns, words[i / 2][i % 2],
                      planes[i % 2] + (first + i / 2) * 2 * PLANE_BLOCK_STEP);
#pragma unroll
        for (uint32_t u = 0; u < UNROLL; u++) {
            if (first + u >= turns)
                break;
            const uint4 *asked = digits + (first + u) * REFINING_LANES * 4;
            add(words[u][0].x, words[u][1].x, asked[0]);
            add(words[u][0].y, words[u][1].y, asked[1]);
            add(words[u][0].z, words[u][1].z, asked[2]);
            add(words[u][0].w, words[u][1].w, asked[3]);
        }
    }
    return fmaf(static_cast<float>(warp_reduce<REFINING_LANES>(sums[1], Sum())), 1 / DIGIT_BASE,
                static_cast<float>(warp_reduce<REFINING_LANES>(sums[0], Sum())));
}

// What a rung adds to the product of this lane's row with the query's first digits, so a row that
// climbs is never read twice. The slot may be CG_NO_SLOT. Four lanes share each row's loads.
template <cg_plane RUNG>
DEVICE_INLINE int dot_added_by(const CodeSource &source, uint32_t own_slot, const uint4 *digits)
{
    constexpr uint32_t ROWS = 4;
    constexpr uint32_t UNROLL = 4;
    constexpr bool COARSE = RUNG == CG_HIGH_PLANE;
    const uint8_t *starts[ROWS];
    uint32_t blocks[ROWS];
#pragma unroll
    for (uint32_t r = 0; r < ROWS; r++) {
        const uint32_t slot = __shfl_sync(FULL_MASK, own_slot, 8 * r + lane_id() / 4);
        blocks[r] = slot == CG_NO_SLOT ? 0 : source.blocks;
        starts[r] = (COARSE ? source.high : source.low) + plane_offset(slot, 0, source.blocks) +
                    lane_id() % 4 * sizeof(uint4);
    }
    // A low nibble less its 8 is multiplied in the high one's place, so those sums are 16 times
    // over.
    int sums[ROWS] = {};
    const auto add = [](int &sum, uint32_t word, uint4 asked) {
        const uint32_t centred = word ^ MIDDLE_NIBBLES;
        const uint32_t early =
            COARSE ? first_codes(word, MIDDLE_NIBBLES) : centred << 4 & UPPER_NIBBLES;
        const uint32_t late = COARSE ? second_codes(word, MIDDLE_NIBBLES) : centred & UPPER_NIBBLES;
        sum = __dp4a(static_cast<int>(early), static_cast<int>(asked.x), sum);
        sum = __dp4a(static_cast<int>(late), static_cast<int>(asked.z), sum);
    };
#pragma unroll 1
    for (uint32_t first = 0; first < source.blocks; first += UNROLL) {
        uint4 words[UNROLL][ROWS] = {};
#pragma unroll
        for (uint32_t i = 0; i < UNROLL * ROWS; i++)
            stream_if(first + i / ROWS < blocks[i % ROWS], words[i / ROWS][i % ROWS],
                      starts[i % ROWS] + (first + i / ROWS) * PLANE_BLOCK_STEP);
#pragma unroll
        for (uint32_t u = 0; u < UNROLL; u++) {
            if (first + u >= source.blocks)
                break;
            const uint4 *at = digits + ((first + u) * 4 + lane_id() % 4) * 4;
            const uint4 asked[] = {at[0], at[1], at[2], at[3]};
#pragma unroll
            for (uint32_t r = 0; r < ROWS; r++) {
                add(sums[r], words[u][r].x, asked[0]);
                add(sums[r], words[u][r].y, asked[1]);
                add(sums[r], words[u][r].z, asked[2]);
                add(sums[r], words[u][r].w, asked[3]);
            }
        }
    }
    const int total =
        __shfl_sync(FULL_MASK, warp_sum_each<ROWS, 4>(sums), lane_id() % 8 * 4 + lane_id() / 8);
    return COARSE ? total : total / 16;
}

// A lane sends for its own row's coarse rung.
DEVICE_INLINE void prefetch_coarse(const CodeSource &source, uint32_t slot)
{
#pragma unroll 1
    for (uint32_t block = 0; block < source.blocks; block++)
        prefetch(source.high + plane_offset(slot, block, source.blocks));
}

// The lanes that refine a row send for its whole code.
DEVICE_INLINE void prefetch_code(const CodeSource &source, uint32_t slot)
{
    const uint8_t *plane = lane_id() % 2 ? source.low : source.high;
#pragma unroll 1
    for (uint32_t block = lane_id() % REFINING_LANES / 2; block < source.blocks;
         block += REFINING_LANES / 2)
        prefetch(plane + plane_offset(slot, block, source.blocks));
}

} // namespace cgrt

#endif
