// How int8 codes lie on the GPU, and what both scans do with their sums.
#ifndef CG_KERNELS_CUDA_INDEX_CODES_CUH
#define CG_KERNELS_CUDA_INDEX_CODES_CUH

#include "index_numerics.h"

namespace cgrt
{

// Codes come in groups of 8 vectors by one chunk of columns.
constexpr uint32_t CODE_GROUP_BYTES = 8 * CG_CODE_CHUNK;
constexpr uint32_t CODE_TILE_BYTES = CG_TILE_ROWS * CG_CODE_CHUNK;

// Swizzled as wgmma reads it: [chunk][group], with `groups` side by side.
DEVICE_INLINE cg_code_place swizzled_place(int8_t *codes, uint32_t vector, uint32_t groups)
{
    return {codes + vector * CG_CODE_CHUNK,
            uint64_t{groups} * CODE_GROUP_BYTES,
            {64, 16, 4},
            vector % 8 * 16,
            0};
}

// Rows are swizzled tile by tile, whichever path reads them.
DEVICE_INLINE int8_t *tile_codes(const cg_index_view &index, uint64_t tile)
{
    return index.codes + tile * CG_TILE_ROWS * index.code_ld;
}

// For the portable scan's queries, [chunk][group] with each half of a group in lane order.
DEVICE_INLINE cg_code_place lane_order_place(int8_t *codes, uint32_t vector, uint32_t groups)
{
    return {codes + vector / 8 * CODE_GROUP_BYTES + vector % 8 * 64,
            uint64_t{groups} * CODE_GROUP_BYTES,
            {CODE_GROUP_BYTES / 2, 16, 4},
            0,
            0};
}

// Turns a block's sums into candidates. An atomic on global memory would stall a warp for each
// one, so a warp collects them in shared memory and appends a warp's worth at a time.
template <int QUERIES, int WARPS> struct Sieve {
    static constexpr uint32_t HELD = 128;
    cg_bound_terms terms[QUERIES];
    float thresholds[QUERIES];
    cg_candidate held[WARPS][HELD];
    uint8_t held_queries[WARPS][HELD];
    uint32_t held_counts[WARPS];

    // The whole block calls this, ahead of a barrier. No bound reaches a threshold of NaN.
    DEVICE_INLINE void load(const cg_search &job)
    {
        for (uint32_t i = threadIdx.x; i < QUERIES; i += blockDim.x) {
            const uint32_t query = blockIdx.y * QUERIES + i;
            terms[i] = job.queries[smaller(query, job.query_count - 1)].terms;
            thresholds[i] = query < job.query_count ? job.queries[query].threshold : NAN;
        }
        if (threadIdx.x < WARPS)
            held_counts[threadIdx.x] = 0;
    }

    static DEVICE_INLINE cg_candidate *candidates_of(const cg_search &job, uint32_t query)
    {
        return job.candidates + uint64_t{blockIdx.y * QUERIES + query} * job.capacity;
    }

    static DEVICE_INLINE void append(const cg_search &job, uint32_t query, cg_candidate candidate)
    {
        const uint32_t place = atomicAdd(&job.queries[blockIdx.y * QUERIES + query].candidates, 1);
        if (place < job.capacity)
            candidates_of(job, query)[place] = candidate;
    }

    DEVICE_INLINE void flush(const cg_search &job, uint32_t at_least)
    {
        __syncwarp();
        const uint32_t count = smaller(held_counts[warp_id()], HELD);
        __syncwarp();
        if (count < at_least)
            return;
        for (uint32_t i = lane_id(); i < count; i += WARP_SIZE)
            append(job, held_queries[warp_id()][i], held[warp_id()][i]);
        if (lane_id() == 0)
            held_counts[warp_id()] = 0;
        __syncwarp();
    }

    DEVICE_INLINE void hold(const cg_search &job, uint32_t query, cg_candidate candidate)
    {
        const uint32_t place = atomicAdd(&held_counts[warp_id()], 1);
        if (place >= HELD) {
            append(job, query, candidate);
            return;
        }
        held[warp_id()][place] = candidate;
        held_queries[warp_id()][place] = static_cast<uint8_t>(query);
    }

    // The two rows of a thread, 8 apart, with terms of NaN for one that is not searched.
    struct Rows {
        cg_bound_terms terms[2];
        uint32_t slot;
        uint32_t place_in_phase;

        // For 16 rows from `first` on, in the phase's tile of this number.
        DEVICE_INLINE Rows(const cg_search &job, uint64_t rows, uint32_t number, uint32_t first)
            : slot(cg_phase_tile(&job, number) * CG_TILE_ROWS + first + lane_id() / 4),
              place_in_phase(number * CG_TILE_ROWS + first + lane_id() / 4)
        {
#pragma unroll
            for (uint32_t r = 0; r < 2; r++)
                terms[r] = cg_is_searched(&job, slot + r * 8, rows) ? job.index.terms[slot + r * 8]
                                                                    : cg_bound_terms{NAN, 0, 0, 0};
        }
    };

    // sums[4 j + 2 r + e] is for row r and the block's query 8 j + 2 (lane % 4) + e.
    template <int COUNT>
    DEVICE_INLINE void sift(const cg_search &job, const Rows &rows, const uint32_t (&sums)[COUNT])
    {
        const auto for_each_four = [&](auto use) {
#pragma unroll
            for (int j = 0; j < COUNT / 4; j++) {
                const uint32_t query = j * 8 + lane_id() % 4 * 2;
                float bounds[4];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    bounds[i] = cg_upper_bound(static_cast<int32_t>(sums[j * 4 + i]),
                                               rows.terms[i / 2], terms[query + i % 2]);
                use(query, bounds);
            }
        };
        if (!job.growth) {
            for_each_four([&](uint32_t query, const float(&bounds)[4]) {
#pragma unroll
                for (uint32_t i = 0; i < 4; i++)
                    if (blockIdx.y * QUERIES + query + i % 2 < job.query_count &&
                        rows.place_in_phase < job.capacity)
                        candidates_of(job, query + i % 2)[rows.place_in_phase + i / 2 * 8] = {
                            bounds[i], rows.slot + i / 2 * 8};
            });
            return;
        }
        for_each_four([&](uint32_t query, const float(&bounds)[4]) {
            const float2 both = *reinterpret_cast<const float2 *>(&thresholds[query]);
            uint32_t passed = (bounds[0] >= both.x) | (bounds[1] >= both.y) << 1 |
                              (bounds[2] >= both.x) << 2 | (bounds[3] >= both.y) << 3;
#pragma unroll 1
            for (; passed; passed &= passed - 1) {
                const uint32_t i = __ffs(static_cast<int>(passed)) - 1;
                hold(job, query + i % 2,
                     {i < 2 ? (i ? bounds[1] : bounds[0]) : (i == 2 ? bounds[2] : bounds[3]),
                      rows.slot + i / 2 * 8});
            }
        });
        flush(job, WARP_SIZE);
    }
};

// Blocks that differ in y take different queries past the same rows, at about the same time.
inline dim3 scan_grid(const cg_search &job, uint32_t block_queries, uint32_t resident_blocks)
{
    const uint32_t query_blocks = DIV_CEIL(job.query_count, block_queries);
    return {larger(resident_blocks / query_blocks, 1U), query_blocks};
}

} // namespace cgrt

#endif
