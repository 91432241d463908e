// Planning a task's next phase from what the rows so far have shown.
#ifndef CG_KERNELS_INDEX_CUDA_NEXT_PHASE_CUH
#define CG_KERNELS_INDEX_CUDA_NEXT_PHASE_CUH

#include "index/cuda/task.cuh"

namespace cgrt
{

// Thresholds, or how many candidates reach each: the true one; the one that coarse bounds would
// have to be held to for the same rows to pass; and a guess at the one that the next phase will end
// with.
template <typename T> struct Levels {
    T now;
    T if_coarse;
    T later;
};
using Kept = Levels<uint32_t>;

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

// Half the bytes are saved, and each row that then passes costs about as much as two. The share
// that passes falls about eightfold from the last phase's threshold to the final one. Where even
// whole codes keep many rows, they are needed to see how many.
DEVICE_INLINE uint32_t coarse_cost(const cg_batch &batch, Levels<float> passing, bool is_last)
{
    // A query with a filter of its own has seen few of its rows, so its threshold falls less.
    const float gathered =
        passing.if_coarse * (is_last ? 1.25F : 0.08F) * (batch.masks.words ? 4.0F : 1.0F);
    const float appended =
        passing.if_coarse / (is_last ? 0.1F : 0.3F) / static_cast<float>(batch.queries);
    const float cost = fmaxf(fmaxf(gathered, appended), is_last ? 0 : passing.later);
    return static_cast<uint32_t>(fminf(cost, 1) * COARSE_BUDGET);
}

// One thread plans, from the share of the rows so far that has been kept. Gives whether the next
// phase may overflow the list.
DEVICE_INLINE bool plan_next_phase(const Task &task, const Phase &phase, NextPhase next, Kept kept)
{
    const cg_batch &batch = task.batch;
    cg_task &state = task.state();
    cg_group &group = batch.group_states[task.group];
    const auto marked = static_cast<float>(state.marked[batch.round]);
    const auto seen = static_cast<float>(phase.units_so_far) * CG_UNIT_ROWS;
    const Levels<float> passing = {(static_cast<float>(kept.now) + marked) / seen,
                                   (static_cast<float>(kept.if_coarse) + marked) / seen,
                                   (static_cast<float>(kept.later) + marked) / seen};
    const bool guessed = cg_round_guesses(&batch);
    const float next_rows = seen * (next.growth - (guessed ? 0 : 1));
    const auto half_room = static_cast<float>(batch.capacity / 2);
    const bool over_codes = batch.round == CG_OVER_CODES;
    const bool was_coarse = over_codes && is_coarse(batch, task.group, batch.phase);
    state.expected[0] = passing.now * next_rows / (was_coarse ? 8 : 1);
    state.expected[1] = passing.if_coarse * next_rows;
    if (over_codes && batch.queries <= CG_MOST_COARSE_QUERIES) {
        // Coarse bounds rank rows too loosely for a guess to be checked by them.
        // With masks, a scan for many queries is not bound by its bytes.
        const bool may = !(batch.masks.words && batch.queries > CG_MOST_COARSE_QUERIES / 2) &&
                         !guessed && (phase.keeps_all || was_coarse) &&
                         state.expected[1] <= half_room;
        atomicAdd(&group.coarse_costs[next.number],
                  may ? coarse_cost(batch, passing, next.is_last) : COARSE_BUDGET);
    }
    const bool overflows = passing.now * seen * next.growth > half_room;
    if (was_coarse || next_rows == 0)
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

// The block makes room for a bitmap at the end of the list.
DEVICE_INLINE void start_spilling(const Task &task, uint32_t count)
{
    const cg_batch &batch = task.batch;
    const uint32_t entries = task.mark_entries();
    if (uint64_t{entries} + count + batch.probes > batch.capacity)
        return;
    for (uint32_t word = threadIdx.x; word < 2 * entries; word += blockDim.x)
        task.marks()[word] = 0;
    if (threadIdx.x == 0)
        task.state().spills[batch.round] = true;
}

} // namespace cgrt

#endif
