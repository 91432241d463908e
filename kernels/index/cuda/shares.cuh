// What pruning has left of each task, and how the blocks of the last step share that out.
#ifndef CG_KERNELS_INDEX_CUDA_SHARES_CUH
#define CG_KERNELS_INDEX_CUDA_SHARES_CUH

#include "index/cuda/row_keys.cuh"

namespace cgrt
{

struct Leftovers {
    cg_round round;
    // Pruning was given up, so every row of the round is left.
    bool direct;
    uint32_t listed;
    uint32_t marked;

    DEVICE_INLINE explicit Leftovers(const Task &task)
    {
        const cg_task &state = task.state();
        const bool multiplied = state.wants_product && runs_product(task.batch, task.group);
        round = multiplied ? CG_OVER_ROWS : CG_OVER_CODES;
        // A sum is scanned even if one of its parts is not finite. Its candidates are dropped here.
        direct = (state.gave_up[round] && !state.crowded) ||
                 (task.batch.group_parts > 1 && !task.is_finite());
        listed = state.crowded ? state.crowd_candidates : state.candidates[round];
        marked = state.crowded ? 0 : state.marked[round];
    }

    // In rows that a warp reads.
    DEVICE_INLINE uint32_t work(const Task &task) const
    {
        const cg_batch &batch = task.batch;
        if (!direct)
            return smaller<uint64_t>(uint64_t{listed} + marked +
                                         (marked ? batch.table->slots / WARP_SIZE : 0),
                                     UINT32_MAX);
        return task.has_hits() ? Rows(batch, round).count / (needs_rows(task) ? 1 : WARP_SIZE) : 0;
    }
};

DEVICE_INLINE Task task_of(const cg_batch &batch, uint32_t number)
{
    return {batch, number / batch.queries, number % batch.queries};
}

// How many rows one launch may read, and how many launches there are.
struct Legs {
    uint64_t rows;
    uint32_t most;
};

// The sum of `own` over the threads before this one.
DEVICE_INLINE uint32_t sum_before(uint32_t own)
{
    __shared__ uint32_t of_warp[MAX_WARPS];
    uint32_t sum = own;
#pragma unroll
    for (int offset = 1; offset < WARP_SIZE; offset *= 2) {
        const uint32_t earlier = __shfl_up_sync(FULL_MASK, sum, offset);
        sum += lane_id() >= offset ? earlier : 0;
    }
    if (lane_id() == WARP_SIZE - 1)
        of_warp[warp_id()] = sum;
    __syncthreads();
    return sum - own + __reduce_add_sync(FULL_MASK, lane_id() < warp_id() ? of_warp[lane_id()] : 0);
}

// Gives each task a run of blocks, in order and in proportion to its work, and calls use(role) with
// the first of each. Any block that does this gets the same answer, which is the legs needed.
template <uint32_t MOST_TASKS, typename Use>
DEVICE_INLINE uint32_t deal_blocks(const cg_batch &batch, Legs legs, Use use)
{
    __shared__ uint32_t amounts[MOST_TASKS];
    const uint32_t tasks = batch.queries * batch.groups;
    const uint32_t each = DIV_CEIL(tasks, blockDim.x);
    const uint32_t first = threadIdx.x * each;
    const uint32_t end = smaller(first + each, tasks);
    uint64_t total = 0;
#pragma unroll 1
    for (uint32_t number = first; number < end; number++) {
        const Task task = task_of(batch, number);
        total += amounts[number] = Leftovers(task).work(task);
    }
    total = block_reduce(total, Sum(), uint64_t{0});

    // Each task's last block is only part full. The margin is for the division's rounding.
    const auto share_in = [&](uint32_t blocks) {
        const uint32_t full = larger(blocks - smaller(tasks, blocks / 3), 1U);
        return __fdividef(static_cast<float>(total) * 1.00001F, static_cast<float>(full));
    };
    // One wave of blocks has the fewest lists to merge. With long shares, more waves end evenly.
    const float one_wave = share_in(batch.helpers / CG_MOST_HELPER_WAVES);
    const float even = one_wave <= 2 * batch.threads ? one_wave : share_in(batch.helpers);
    const uint32_t share = larger(__float2uint_ru(even), batch.threads / WARP_SIZE);
    uint32_t own_blocks = 0;
#pragma unroll 1
    for (uint32_t number = first; number < end; number++)
        own_blocks += amounts[number] = (larger(amounts[number], 1U) - 1) / share + 1;
#pragma unroll 1
    for (uint32_t number = first, block = sum_before(own_blocks); number < end;
         block += amounts[number++])
        use(cg_role{number, block, amounts[number]});
    return total <= legs.rows ? 1 : smaller<uint64_t>(total / legs.rows + 1, legs.most);
}

DEVICE_INLINE cg_plan plan_of(const Task &task, Leftovers left)
{
    const cg_batch &batch = task.batch;
    if (left.direct)
        return CG_PLAN_DIRECT;
    if (left.round == CG_OVER_ROWS)
        return CG_PLAN_PRODUCT;
    const uint32_t last = batch.phases[CG_OVER_CODES] - 1;
    return level_of(batch, task.group, last) < CG_TOP_LEVEL && Phase(batch, last).units
               ? CG_PLAN_COARSE
               : CG_PLAN_FINE;
}

// Each thread adds one task to the profile, if there are so many.
DEVICE_INLINE void count_tasks(const cg_batch &batch, uint32_t number)
{
    const bool exists = number < batch.queries * batch.groups;
    const auto add = [&](unsigned long long &counter, unsigned long long own) {
        const unsigned long long total = warp_reduce(exists ? own : 0, Sum());
        if (lane_id() == 0 && total)
            atomicAdd(&counter, total);
    };
    const Task task = task_of(batch, exists ? number : 0);
    const Leftovers left(task);
    const cg_plan plan = plan_of(task, left);
#pragma unroll 1
    for (int each = 0; each <= CG_PLAN_DIRECT; each++)
        add(batch.counters->queries[each], each == plan);
    add(batch.counters->rows[CG_STAGE_SEARCHED], batch.table->live_rows);
    add(batch.counters->rows[CG_STAGE_KEPT],
        left.direct ? batch.table->live_rows : uint64_t{left.listed} + left.marked);
}

} // namespace cgrt

#endif
