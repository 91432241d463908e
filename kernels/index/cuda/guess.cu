// Guesses each task's threshold from the bounds of a sample, and plans the scan of all rows. Bound
// by latency: a block owns a task, and reads no row or code.
//
// A sample of one row in 64 has about 16 of the best 1,000. That it has 50 is all but impossible,
// so its 50th best key is a threshold, and a much higher one than its 1,000th. Similar rows are
// often neighbours, so each unit counts once. A wrong guess is found out later, and costs only
// time.
#include "index/cuda/block.cuh"
#include "index/cuda/next_phase.cuh"
#include "index/cuda/refine.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = 512;

// How far the best key in a unit is likely to be below this bound, at most. The codes' errors point
// anywhere, so their sum is about a square root of the dimension smaller than its bound. Where rows
// are far, the guess is checked against lower bounds, and so needs all of that.
DEVICE_INLINE float likely_gap(const Task &task, uint32_t slot)
{
    float gap = 0;
    for (uint32_t i = 0; i < task.batch.group_parts; i++) {
        const cg_part_state &part = task.part(i);
        if (part.part.given_keys)
            continue;
        const cg_space_shape &shape = part.part.shape;
        const cg_row_terms row = row_terms(part, slot);
        const cg_coded_query &coded = task.coded(i);
        cg_query_terms terms = coded.terms[CG_TOP_LEVEL];
        // The reach was rounded up by as much as this share, and the slope allows for that.
        terms.error += coded.home_slope * (1 + 0x1p-6F);
        const double width = cg_bound_width(shape.metric, row, cg_row_error(row, CG_LOW_PLANE),
                                            terms, sum_error_for(shape.dim));
        const float margin =
            task.batch.rows_are_near ? 5 * rsqrtf(static_cast<float>(shape.dim)) : 1;
        gap += static_cast<float>(part.weight_share * width) * (1 + fminf(margin, 1)) / 2;
    }
    return gap;
}

// For each unit, a value that the summed bound of its best row would reach if it had no slack.
DEVICE_INLINE void rate_units(const Task &task, uint32_t units, float *values)
{
    const uint32_t own_slot = task.own_slot();
    for (uint32_t unit = threadIdx.x; unit < units; unit += blockDim.x) {
        cg_candidate best = {-INFINITY, CG_NO_SLOT};
        task.for_candidates(unit * CG_UNIT_ROWS, (unit + 1) * CG_UNIT_ROWS, 1,
                            [&](cg_candidate row, uint32_t) {
                                best = row.bound > best.bound && row.slot != own_slot ? row : best;
                            });
        values[unit] = best.slot == CG_NO_SLOT ? NAN
                                               : best.bound - fabsf(best.bound) * 0x1p-17F -
                                                     likely_gap(task, best.slot);
    }
    __syncthreads();
}

// The key for one of those values, or minus infinity for NaN.
DEVICE_INLINE float key_for(const Task &task, float value)
{
    const cg_constant constant = task.constant();
    const double key = (value + constant.value - 2 * constant.slack) * task.batch.total_weight;
    return fmaxf(static_cast<float>(key - fabs(key) * 0x1p-22), -INFINITY);
}

DEVICE_INLINE Kept count_reaching(const Task &task, uint32_t count, NowAndLater<float> thresholds)
{
    uint64_t counts = 0;
    task.for_candidates(threadIdx.x, count, blockDim.x, [&](cg_candidate row, uint32_t) {
        counts += uint64_t{row.bound >= thresholds.later} << 32 | (row.bound >= thresholds.now);
    });
    counts = block_reduce(counts, Sum(), uint64_t{0});
    return {static_cast<uint32_t>(counts), static_cast<uint32_t>(counts >> 32)};
}

// Tasks go by blockIdx.x and y.
__global__ void __launch_bounds__(THREADS, 1) guess(const __grid_constant__ cg_batch batch)
{
    __shared__ float values[CG_MOST_GUESSING_UNITS];
    __shared__ cg_survey survey;
    wait_for_previous_kernel();
    const Task task = {batch, blockIdx.y, blockIdx.x};
    cg_task &state = task.state();
    const Phase phase(batch, 0);
    if (!phase.units || state.gave_up[CG_OVER_CODES])
        return;
    const NextPhase next(batch, phase);
    const uint32_t units = smaller(phase.units, batch.capacity / CG_UNIT_ROWS);
    const uint32_t count = units * CG_UNIT_ROWS;
    const float least_key = state.least_key;
    const float earlier_guess = state.guessed_key;
    if (warp_id() == THREADS / WARP_SIZE - 1)
        measure_levels(task, count, survey);
    rate_units(task, units, values);
    const auto key_at_rank = [&](float rank) {
        return key_for(task, kth_largest(units, static_cast<uint32_t>(ceilf(rank)),
                                         [&](uint32_t unit) { return values[unit]; }));
    };
    const auto k = static_cast<float>(batch.k);
    const float later = batch.runs[CG_OVER_ROWS]
                            ? task.threshold_for(fmaxf(least_key, key_at_rank(k / next.growth)))
                            : INFINITY;

    // The check finds about the 1.4 k-th best key of the rows in the list. If the list will have
    // room for only some, the guess is made again for those.
    float mean_rank = (1.5F * k + 2) / next.growth;
    float guessed_key = 0;
    float threshold = 0;
    Kept kept = {};
#pragma unroll 1
    for (int attempt = 0; attempt < 2; attempt++) {
        guessed_key = fmaxf(key_at_rank(mean_rank + 5 * sqrtf(mean_rank) + 3), earlier_guess);
        threshold = task.threshold_for(fmaxf(least_key, guessed_key));
        kept = count_reaching(task, count, {threshold, later});
        const float lists =
            static_cast<float>(kept.now) * next.growth / static_cast<float>(batch.capacity / 2);
        if (lists <= 1)
            break;
        mean_rank *= 2 * lists;
    }
    count_sample(task, count, threshold, survey);
    if (threadIdx.x == 0)
        state.guessed_key = guessed_key;
    const bool overflows =
        warp_id() == 0 && plan_next_phase(task, phase, CG_TOP_LEVEL, kept, threshold, survey);
    if (__syncthreads_or(overflows))
        start_spilling(task, 0);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_guess(cg_launch on, const cg_batch *batch)
{
    return launch<guess>(on, dim3(batch->queries, batch->groups), THREADS, *batch);
}
