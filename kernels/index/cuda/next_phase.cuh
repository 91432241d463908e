// Planning a task's next phase from what the rows so far have shown.
#ifndef CG_KERNELS_INDEX_CUDA_NEXT_PHASE_CUH
#define CG_KERNELS_INDEX_CUDA_NEXT_PHASE_CUH

#include "index/cuda/survey.cuh"

namespace cgrt
{

// Thresholds, or how many candidates reach each: the true one, and a guess at the one that the next
// phase will end with.
template <typename T> struct NowAndLater {
    T now;
    T later;
};
using Kept = NowAndLater<uint32_t>;

// The next phase that has rows, or the last.
struct NextPhase {
    uint32_t number;
    // All the rows up to its end, over those so far.
    float growth;
    bool is_last;

    DEVICE_INLINE NextPhase(const cg_batch &batch, const Phase &phase) : number(batch.phase + 1)
    {
        while (number + 1 < batch.phases[batch.round] && !Phase(batch, number).units)
            number++;
        growth = static_cast<float>(Phase(batch, number).units_so_far) /
                 static_cast<float>(phase.units_so_far);
        is_last = number + 1 == batch.phases[batch.round];
    }
};

// In bytes a row, when this share of the rows passes for one query: listing them, going through
// the list in one block, and refining those that the final threshold leaves.
DEVICE_INLINE float passing_cost(const Task &task, float share, bool is_last, bool is_loose)
{
    const cg_batch &batch = task.batch;
    const uint32_t blocks =
        batch.groups > 1 ? cg_code_blocks(task.part(0).part.shape.dim) : batch.all_blocks;
    // A loose bound that keeps a tight cluster keeps it at the final threshold too.
    const bool thins = batch.k && !(is_loose && cg_has_centres(&task.part(0).view.codes));
    // A query with a filter of its own has seen few of its rows, so its threshold rises less.
    const float left =
        thins ? fmaxf(sqrtf(share), 0.12F) * (is_last ? 1 : 0.25F) *
                    (batch.masks.words || batch.guesses ? 3 : (batch.scouts ? 1.5F : 1))
              : 1;
    return share * ((batch.queries > 64 ? 450 : 200) + 3840 / static_cast<float>(batch.queries) +
                    3 * CG_CODE_BLOCK * static_cast<float>(blocks) * fminf(left, 1));
}

// Rows are probed in the order of their bounds. Loose ones give a poor threshold, which fails the
// check of a guess, and slows the later phases of a task whose best rows lie close together.
DEVICE_INLINE bool ranks_well_enough(const Task &task, NextPhase next, float share, float at_top,
                                     float rows)
{
    const cg_batch &batch = task.batch;
    if (cg_round_guesses(&batch))
        return batch.picks_probes && share <= 16 * at_top;
    return next.is_last || at_top * rows <= 8 * static_cast<float>(batch.k) * (next.growth - 1);
}

// A lane for each level says how many rows the next phase would keep there, and what those cost.
// `passing` is the share that the last phase kept.
DEVICE_INLINE void weigh_levels(const Task &task, const cg_survey &survey, NextPhase next,
                                float threshold, float passing, uint32_t last_level, float rows)
{
    const cg_batch &batch = task.batch;
    const uint32_t level = lane_id();
    if (level >= CG_LEVELS)
        return;
    const float at_top = last_level == CG_TOP_LEVEL ? passing : passing / 4;
    const float more = sampled_gain(survey, threshold, level);
    const float share = fmaxf(at_top + more / survey.rows, level <= last_level ? passing : 0);
    // So few rows of the sample say little, and a list that is too short slows the scan.
    const float doubt = survey.rises[level] > 0 ? sqrtf(more + 1) / survey.rows : 0;
    const float expected = task.state().expected[level] = (share + doubt) * rows;
    const bool may = expected <= static_cast<float>(batch.capacity / 2) &&
                     ranks_well_enough(task, next, share, at_top, rows);
    atomicAdd(&batch.group_states[task.group].passing_costs[next.number][level],
              may || level == CG_TOP_LEVEL
                  ? passing_cost(task, share, next.is_last, level < CG_TOP_LEVEL)
                  : INFINITY);
}

// One warp plans, from the share of the rows so far that has been kept at this level. Gives whether
// the next phase may overflow the list.
DEVICE_INLINE bool plan_next_phase(const Task &task, const Phase &phase, uint32_t level, Kept kept,
                                   float threshold, const cg_survey &survey)
{
    const cg_batch &batch = task.batch;
    const NextPhase next(batch, phase);
    cg_task &state = task.state();
    cg_group &group = batch.group_states[task.group];
    const auto marked = static_cast<float>(state.marked[batch.round]);
    const auto seen = static_cast<float>(phase.units_so_far) * CG_UNIT_ROWS;
    const NowAndLater<float> passing = {(static_cast<float>(kept.now) + marked) / seen,
                                        (static_cast<float>(kept.later) + marked) / seen};
    const bool guessed = cg_round_guesses(&batch);
    const float next_rows = seen * (next.growth - (guessed ? 0 : 1));
    const bool over_codes = batch.round == CG_OVER_CODES;
    if (over_codes)
        weigh_levels(task, survey, next, threshold, passing.now, level, next_rows);
    else if (lane_id() == 0)
        state.expected[CG_TOP_LEVEL] = passing.now * next_rows;
    const bool overflows =
        passing.now * seen * next.growth > static_cast<float>(batch.capacity / 2);
    if (lane_id() != 0 || level < CG_TOP_LEVEL || next_rows == 0 || !batch.k)
        return overflows;

    const float unavoidable = 4 * static_cast<float>(batch.k);
    state.gave_up[batch.round] = batch.rows_are_near && passing.now - unavoidable / seen >
                                                            (batch.phase || guessed ? 0.4F : 0.9F);
    // No later threshold thins out the rows in a bitmap.
    const auto rows = static_cast<float>(phase.rows.count);
    const float left = (overflows ? passing.now : passing.later) * rows - unavoidable;
    state.heavy = over_codes && batch.runs[CG_OVER_ROWS] && (overflows || next.is_last) &&
                  left > rows / CG_PRODUCT_CHUNK;
    if (state.heavy) {
        atomicAdd(&group.heavy_tasks[next.number], 1);
        atomicAdd(&group.heavy_rows[next.number], static_cast<unsigned long long>(left));
    }
    return overflows;
}

// The block makes room for a bitmap at the end of the list. The candidates that are in its way move
// into it. While it is cleared, their slots wait in place of the bounds of as many others, which
// therefore move too.
DEVICE_INLINE void start_spilling(const Task &task, uint32_t count)
{
    const cg_batch &batch = task.batch;
    const uint32_t entries = task.mark_entries();
    if (uint64_t{entries} + count / 2 + batch.probes >= batch.capacity)
        return;
    const uint32_t room = batch.capacity - entries;
    const uint32_t excess = count - smaller(count, room);
    auto *pairs = reinterpret_cast<uint2 *>(task.candidates() + room - excess);
    static_assert(offsetof(cg_candidate, slot) == offsetof(uint2, y));
    for (uint32_t i = threadIdx.x; i < excess; i += blockDim.x)
        pairs[i].x = pairs[excess + i].y;
    __syncthreads();
    for (uint32_t word = threadIdx.x; word < 2 * entries; word += blockDim.x)
        task.marks()[word] = 0;
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < excess; i += blockDim.x) {
        Task::mark(task.candidates() + room, pairs[i].x);
        Task::mark(task.candidates() + room, pairs[i].y);
    }
    if (threadIdx.x == 0) {
        cg_task &state = task.state();
        state.spills[batch.round] = true;
        state.candidates[batch.round] -= 2 * excess;
        state.marked[batch.round] += 2 * excess;
    }
}

} // namespace cgrt

#endif
