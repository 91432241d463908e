// What a task's sample shows about the levels of its codes. The sample is scanned at the top level.
// A lower one raises a typical bound by a known amount, so a count of the sample's bounds tells how
// many more rows it would let pass.
#ifndef CG_KERNELS_INDEX_CUDA_SURVEY_CUH
#define CG_KERNELS_INDEX_CUDA_SURVEY_CUH

#include "index/cuda/code.cuh"

namespace cgrt
{

DEVICE_INLINE cg_survey &survey_of(const Task &task)
{
    return task.batch.surveys[task.number()];
}

// In bytes a row: reading it, and the multiplying that the reading does not hide.
// With masks, a scan for many queries is not bound by its bytes.
DEVICE_INLINE float scan_cost(const cg_batch &batch, cg_rung rung)
{
    const auto queries = static_cast<float>(batch.queries);
    if (batch.masks.words && batch.queries > 32)
        return static_cast<float>(rung.high) * (CG_CODE_BLOCK + queries / 2);
    return static_cast<float>(half_blocks_of(rung) * PLANE_BLOCK_BYTES) +
           static_cast<float>(rung.high) * fmaxf(queries - 64, 0) * 0.4F;
}

// One warp measures the first rows of the sample. Its lanes share out the parts and the rows.
DEVICE_INLINE void measure_levels(const Task &task, uint32_t count, cg_survey &survey)
{
    const cg_batch &batch = task.batch;
    const uint32_t part_lanes = 1U << (32 - __clz(static_cast<int>(batch.group_parts - 1)));
    const uint32_t i = lane_id() % part_lanes;
    const bool has_codes = i < batch.group_parts && !task.part(i).part.given_keys;
    // A filter may have left few rows, so each lane looks at several.
    uint32_t slot = CG_NO_SLOT;
    task.for_candidates(
        lane_id() / part_lanes, smaller(count, LOADS_IN_FLIGHT * WARP_SIZE), WARP_SIZE,
        [&](cg_candidate row, uint32_t) { slot = isnan(row.bound) ? slot : row.slot; });
    const bool measures = has_codes && slot != CG_NO_SLOT;
    const cg_row_terms row = measures ? row_terms(task.part(i), slot) : cg_row_terms{};
    const auto rows =
        static_cast<float>(__popc(__ballot_sync(FULL_MASK, !i && slot != CG_NO_SLOT)));
    const float weight = measures ? static_cast<float>(task.part(i).weight_share) / rows : 0;
    float slacks[CG_LEVELS] = {};
    float costs[CG_LEVELS] = {};
    float error = 0;
#pragma unroll
    for (uint32_t level = 0; has_codes && level < CG_LEVELS; level++) {
        const cg_rung rung = task.part(i).rungs[level];
        const cg_query_terms query = task.coded(i).terms[level];
        error = weight * query.length * cg_row_error(row, cg_plane_of_all(rung));
        slacks[level] = fmaf(weight * query.error, cg_row_reach(row), error);
        costs[level] = lane_id() == static_cast<int>(i) ? scan_cost(batch, rung) : 0;
    }
    const float slack = warp_sum_each<CG_LEVELS>(slacks);
    const float cost = warp_sum_each<CG_LEVELS>(costs);
    const float rise = slack - __shfl_sync(FULL_MASK, slack, CG_TOP_LEVEL);
    error = warp_reduce(error, Sum());
    // Of levels that cost the same, only the highest may be chosen.
    const bool is_outdone =
        cost == __shfl_down_sync(FULL_MASK, cost, 1) && lane_id() < CG_TOP_LEVEL;
    if (lane_id() < CG_LEVELS) {
        survey.rises[lane_id()] = rise;
        batch.group_states[task.group].scan_costs[lane_id()] = is_outdone ? INFINITY : cost;
    }
    if (lane_id() == 0)
        survey.error = error;
    __syncwarp();
}

// The block counts the sample's bounds around this threshold, once the levels are measured.
DEVICE_INLINE void count_sample(const Task &task, uint32_t count, float threshold,
                                cg_survey &survey)
{
    __shared__ uint32_t counts[CG_SURVEY_BINS];
    static_assert(CG_SURVEY_BINS == 2 * WARP_SIZE && CG_SURVEY_BINS <= CG_SMALL_BLOCK);
    // A level that reads no codes would leave no bins for the others.
    const float span = 1.01F * survey.rises[cg_has_centres(&task.part(0).view.codes)];
    const float lowest = threshold - span;
    const float density = CG_SURVEY_BINS / 2 / span;
    if (threadIdx.x < CG_SURVEY_BINS)
        counts[threadIdx.x] = 0;
    __syncthreads();
    task.for_candidates(threadIdx.x, count, blockDim.x, [&](cg_candidate row, uint32_t) {
        const float bin = (row.bound - lowest) * density;
        if (bin >= 0)
            atomicAdd(&counts[static_cast<uint32_t>(fminf(bin, CG_SURVEY_BINS - 1))], 1);
    });
    __syncthreads();
    if (warp_id() == 0) {
        const uint32_t odd = counts[2 * lane_id() + 1];
        const uint32_t own = counts[2 * lane_id()] + odd;
        uint32_t through = own;
#pragma unroll
        for (int offset = 1; offset < WARP_SIZE; offset *= 2) {
            const uint32_t later = __shfl_down_sync(FULL_MASK, through, offset);
            through += lane_id() + offset < WARP_SIZE ? later : 0;
        }
        survey.reaching[2 * lane_id()] = static_cast<float>(through);
        survey.reaching[2 * lane_id() + 1] = static_cast<float>(through - own + odd);
        if (lane_id() == 0) {
            survey.rows = static_cast<float>(count);
            survey.lowest = lowest;
            survey.density = density;
        }
        __syncwarp();
    }
}

// How many of the sample's rows reach this bound. Where that is not known, all may.
DEVICE_INLINE float sampled_reaching(const cg_survey &survey, float bound)
{
    const float bin = (bound - survey.lowest) * survey.density;
    if (!(bin >= 0))
        return survey.rows;
    const float place = fminf(bin, CG_SURVEY_BINS - 1.001F);
    const auto below = static_cast<uint32_t>(place);
    return fmaf(survey.reaching[below + 1] - survey.reaching[below], place - floorf(place),
                survey.reaching[below]);
}

// How many more of them would reach this threshold at a level than do at the top.
DEVICE_INLINE float sampled_gain(const cg_survey &survey, float threshold, uint32_t level)
{
    const float rise = survey.rises[level];
    if (!(rise > 0) || threshold == -INFINITY)
        return 0;
    // The sample had too few rows for a threshold, so all were counted in one bin.
    if (survey.lowest == -INFINITY)
        return survey.reaching[0];
    return sampled_reaching(survey, threshold - rise) - sampled_reaching(survey, threshold);
}

} // namespace cgrt

#endif
