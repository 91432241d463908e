// How the queries' operands lie in a batch's scratch.
#ifndef CG_KERNELS_INDEX_CUDA_QUERY_LINES_CUH
#define CG_KERNELS_INDEX_CUDA_QUERY_LINES_CUH

#include "cuda/common.cuh"
#include "index/cuda/launch.h"

namespace cgrt
{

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
           uint64_t{query} * cg_code_length(part.part.shape.dim);
}

} // namespace cgrt

#endif
