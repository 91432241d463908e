// How rows, their codes and the queries' operands lie on the GPU.
#ifndef CG_KERNELS_INDEX_CUDA_LAYOUT_CUH
#define CG_KERNELS_INDEX_CUDA_LAYOUT_CUH

#include "index/cuda/launch.h"
#include "index/cuda/storage.cuh"

namespace cgrt
{

// The code's columns. Only a cosine has factors.
enum { HIGH_NIBBLES, LOW_NIBBLES, ROW_TERMS, UNIT_FACTORS };

// A row at unit length is row x power_of_two x rest; one float could not hold their product.
struct __attribute__((aligned(8))) UnitFactor {
    float power_of_two;
    float rest;
};

DEVICE_INLINE float4 centred(float4 row, UnitFactor unit, float4 mean)
{
    return multiply_add(row * unit.power_of_two, unit.rest, mean * -1.0F);
}

// The codebook is the mean, padded with zeros to whole blocks.
DEVICE_INLINE float4 mean_at(const void *codebook, uint32_t column)
{
    return static_cast<const float4 *>(codebook)[column / 4];
}

DEVICE_INLINE double sum_error_for(uint32_t dim)
{
    return cg_sum_error(cg_code_blocks(dim) + 16);
}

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

// A query's code has a second digit, of which so many make one of the first.
constexpr float DIGIT_BASE = 128;

// The queries' side of a matrix product is [line][query][128 bytes]. A line serves four matrix
// instructions: lane 4 g + t gives words 2 s and 2 s + 1 of its 8 to instruction s.
constexpr uint32_t LINE_BYTES = 128;
constexpr uint32_t LINE_GROUP_BYTES = 8 * LINE_BYTES;

// Swizzled for wgmma, or else so that a warp loads 8 queries' lines in two contiguous halves.
DEVICE_INLINE uint32_t *line_word(uint8_t *lines, const cg_batch &batch, bool for_wgmma,
                                  uint32_t line, uint32_t query, uint32_t t, uint32_t word)
{
    const uint32_t g = query % 8;
    const uint32_t within = for_wgmma ? g * LINE_BYTES + (word ^ g) * 16 + t * 4
                                      : word / 4 * 512 + g * 64 + t * 16 + word % 4 * 4;
    return reinterpret_cast<uint32_t *>(
        lines + (uint64_t{line} * batch.padded_queries + query - g) * LINE_BYTES + within);
}

// Where a part's share of a scratch array begins, in columns.
DEVICE_INLINE uint64_t first_column(const cg_batch &batch, uint32_t first_block)
{
    return uint64_t{first_block} * CG_CODE_BLOCK * batch.padded_queries;
}

// The same for one query, in an array that is not in lines.
DEVICE_INLINE uint64_t query_column(const cg_batch &batch, const cg_part_state &part,
                                    uint32_t query)
{
    return first_column(batch, part.first_block) +
           uint64_t{query} * cg_code_blocks(part.part.shape.dim) * CG_CODE_BLOCK;
}

} // namespace cgrt

#endif
