// How the blocks of a scan of codes share the work. Queries go by blockIdx.x, rows by y, and groups
// by z.
#ifndef CG_KERNELS_INDEX_CUDA_COURSE_CUH
#define CG_KERNELS_INDEX_CUDA_COURSE_CUH

#include "index/cuda/code.cuh"

namespace cgrt
{

// What stays the same while a block scans. The columns are those of its first part.
struct Course {
    Phase phase;
    // The blocks that share the rows.
    uint32_t slices;
    // Those of them that get any.
    uint32_t busy_slices;
    uint32_t level;
    CodeSource source;
    cg_rung rung;
    const cg_row_terms *terms;
    // From the block's first query on; NULL with no centres.
    const float *centre_terms;
    const uint32_t *live;
    uint64_t policy;
};

// Spaces that are searched separately share the SMs by their widths, where there are enough. A
// block costs some microseconds to start, so a wave of them for each space would be slow.
__host__ __device__ inline uint32_t slices_for(const cg_batch &batch, uint32_t blocks)
{
    if (batch.scan_slices < 2 * batch.groups)
        return batch.scan_slices;
    return 1 +
           (batch.scan_slices - batch.groups) * (blocks + 1) / (batch.all_blocks + batch.groups);
}

// Once the first block has been multiplied.
template <int UNITS, uint32_t SUMS>
DEVICE_INLINE void weigh_lead(uint32_t (&sums)[UNITS][SUMS], int32_t weight)
{
#pragma unroll
    for (uint32_t i = 0; i < UNITS * SUMS; i++)
        sums[i / SUMS][i % SUMS] *= weight;
}

// For a block that has so many queries, and whose warps take so many units in step.
DEVICE_INLINE const Course &read_course(const cg_batch &batch, uint32_t queries,
                                        uint32_t team_units)
{
    __shared__ Course course;
    if (threadIdx.x == 0) {
        const cg_part_state &part = batch.parts[blockIdx.z];
        const CodeSource source = source_of(part);
        const uint32_t level = level_of(batch, blockIdx.z, batch.phase);
        const Phase phase(batch, batch.phase);
        const uint32_t slices = batch.groups > 1 ? slices_for(batch, source.blocks) : gridDim.y;
        course = {phase,
                  slices,
                  smaller(slices, DIV_CEIL(phase.units, team_units)),
                  level,
                  source,
                  part.rungs[level],
                  terms_of(part),
                  cg_has_centres(&part.view.codes) ? products_of(batch, part) + blockIdx.x * queries
                                                   : nullptr,
                  batch.table->live,
                  cache_policy(batch.kept_share)};
    }
    __syncthreads();
    return course;
}

// Blocks with different queries pass over the same rows at about the same time, so most reads hit
// the L2 cache. The long last phase takes as many waves as it needs to leave few SMs idle.
inline dim3 plan_scan(const cg_gpu &gpu, cg_batch &batch, uint32_t block_queries)
{
    const uint32_t query_blocks = DIV_CEIL(batch.queries, block_queries);
    uint32_t slices = larger(gpu.sm_count / query_blocks, 1U);
    for (uint32_t waves = 1; cg_is_last_phase(&batch) && waves < 4 &&
                             slices * query_blocks * 100 < waves * gpu.sm_count * 95;)
        slices = larger(++waves * gpu.sm_count / query_blocks, 1U);
    batch.scan_slices = slices = cg_scouts_now(&batch) ? batch.scouts : slices;
    batch.kept_share =
        query_blocks > 1 ? 1 : kept_code_share(gpu, batch.planned_rows, batch.all_blocks);
    return {query_blocks, batch.groups > 1 ? slices_for(batch, batch.widest_blocks) : slices,
            batch.groups};
}

} // namespace cgrt

#endif
