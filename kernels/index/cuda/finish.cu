// Scoring what survived pruning, and choosing the best. Bound by the latency of scattered rows.
// Each task has a block of its own, and helpers in proportion to what it has left. The last of them
// to end merges their hits.
//
// Where nothing prunes, that is too long for one launch. It is then cut into legs, which take turns
// with the rows and hand their hits on through the results. Legs that are not needed end at once.
#include "index/cuda/long_lists.cuh"
#include "index/cuda/rater.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned SHARE_THREADS = 512;
// Stepping by a prime visits every turn once, so that sorted rows do not each beat the last.
constexpr uint64_t TURN_STEP = 2654435761;

DEVICE_INLINE Task task_of(const cg_batch &batch, uint32_t number)
{
    return {batch, number / batch.queries, number % batch.queries};
}

DEVICE_INLINE cg_round last_round(const Task &task)
{
    return task.state().wants_product && runs_product(task.batch, task.group) ? CG_OVER_ROWS
                                                                              : CG_OVER_CODES;
}

// In rows that a warp reads.
DEVICE_INLINE uint64_t work_left(const Task &task, cg_round round)
{
    const cg_task &state = task.state();
    if (!state.gave_up[round])
        return uint64_t{state.candidates[round]} + state.marked[round] +
               (state.marked[round] ? task.batch.table->slots / WARP_SIZE : 0);
    return task.has_hits() ? Rows(task.batch, round).count / (needs_rows(task) ? 1 : WARP_SIZE) : 0;
}

DEVICE_INLINE cg_plan plan_of(const Task &task, cg_round round)
{
    const cg_batch &batch = task.batch;
    if (task.state().gave_up[round])
        return CG_PLAN_DIRECT;
    if (round == CG_OVER_ROWS)
        return CG_PLAN_PRODUCT;
    const uint32_t last = batch.phases[CG_OVER_CODES] - 1;
    return level_of(batch, task.group, last) < CG_TOP_LEVEL && Phase(batch, last).units
               ? CG_PLAN_COARSE
               : CG_PLAN_FINE;
}

DEVICE_INLINE void count_task(const Task &task, cg_round round, cg_search_counters &counters)
{
    const cg_task &state = task.state();
    const cg_plan plan = plan_of(task, round);
#pragma unroll
    for (int each = 0; each <= CG_PLAN_DIRECT; each++)
        counters.queries[each] += each == plan;
    counters.rows[CG_STAGE_SEARCHED] += task.batch.table->live_rows;
    counters.rows[CG_STAGE_KEPT] += plan == CG_PLAN_DIRECT
                                        ? task.batch.table->live_rows
                                        : uint64_t{state.candidates[round]} + state.marked[round];
}

DEVICE_INLINE void add_for_warp(unsigned long long &counter, unsigned long long own)
{
    if (__any_sync(FULL_MASK, own != 0)) {
        const unsigned long long total = warp_reduce(own, Sum());
        if (lane_id() == 0)
            atomicAdd(&counter, total);
    }
}

// One block deals the helpers out.
__global__ void __launch_bounds__(SHARE_THREADS, 1)
    share_out(const __grid_constant__ cg_batch batch, const uint64_t leg_rows,
              const uint32_t most_legs)
{
    __shared__ uint32_t helpers_taken;
    __shared__ uint32_t lists_taken;
    if (threadIdx.x == 0)
        helpers_taken = lists_taken = 0;
    wait_for_previous_kernel();
    const uint32_t tasks = batch.queries * batch.groups;
    const uint64_t least_share = batch.threads / WARP_SIZE;
    uint64_t total = 0;
    for (uint32_t number = threadIdx.x; number < tasks; number += blockDim.x) {
        const Task task = task_of(batch, number);
        // A sum is scanned even if one of its parts is not finite. Its candidates are dropped here.
        if (batch.group_parts > 1 && !task.is_finite())
            task.state().gave_up[last_round(task)] = true;
        total += work_left(task, last_round(task));
    }
    total = block_reduce(total, Sum(), uint64_t{0});
    if (threadIdx.x == 0)
        batch.table->legs =
            total <= leg_rows ? 1 : smaller<uint64_t>(total / leg_rows + 1, most_legs);
    // One wave of blocks has the fewest lists to merge. With long shares, more waves end evenly.
    const uint64_t in_all_waves = total / batch.helpers + 1;
    const uint64_t in_one_wave = total * CG_MOST_HELPER_WAVES / batch.helpers + 1;
    const uint64_t long_share = 2 * uint64_t{batch.threads};
    const uint64_t share =
        larger(larger(least_share, in_all_waves), smaller(in_one_wave, long_share));
    for (uint32_t i = threadIdx.x; i < batch.helpers; i += blockDim.x)
        batch.helper_tasks[i].number = 0;
    __syncthreads();

    cg_search_counters counters = {};
    for (uint32_t first = 0; first < tasks; first += blockDim.x) {
        const uint32_t number = first + threadIdx.x;
        uint32_t helpers = 0;
        uint32_t first_helper = 0;
        if (number < tasks) {
            const Task task = task_of(batch, number);
            cg_task &state = task.state();
            state.round = last_round(task);
            const uint64_t work = work_left(task, state.round);
            helpers = static_cast<uint32_t>((work - smaller(work, share / 2 + 1)) / share);
            state.blocks = helpers + 1;
            if (helpers) {
                first_helper = atomicAdd(&helpers_taken, helpers);
                state.first_list = atomicAdd(&lists_taken, helpers + 1);
            }
            count_task(task, state.round, counters);
        }
        for (uint32_t lanes = __ballot_sync(FULL_MASK, helpers); lanes;) {
            const int lane = take_lowest(lanes);
            const uint32_t count = __shfl_sync(FULL_MASK, helpers, lane);
            cg_helper *own = batch.helper_tasks + __shfl_sync(FULL_MASK, first_helper, lane);
            for (uint32_t i = lane_id(); i < count; i += WARP_SIZE)
                own[i] = {number - lane_id() + lane, i + 1};
        }
    }
#pragma unroll
    for (int i = 0; i <= CG_PLAN_DIRECT; i++)
        add_for_warp(batch.counters->queries[i], counters.queries[i]);
    add_for_warp(batch.counters->rows[CG_STAGE_SEARCHED], counters.rows[CG_STAGE_SEARCHED]);
    add_for_warp(batch.counters->rows[CG_STAGE_KEPT], counters.rows[CG_STAGE_KEPT]);
}

// One block's share of a task.
struct Scorer : Rater {
    uint32_t block;
    uint32_t blocks;
    uint32_t probed = 0;

    DEVICE_INLINE void deliver(uint32_t slot, float key)
    {
        const cg_batch &batch = task.batch;
        const bool reaches = key >= best.floor.key;
        const cg_hit hit = {reaches ? batch.table->ids[slot] : 0, reaches ? key : NAN,
                            batch.first_query + task.query};
        if (batch.k) {
            best.offer(hit);
            return;
        }
        const unsigned long long place = take_place(batch.pool.count, reaches);
        if (reaches && place < batch.pool.capacity)
            batch.pool.hits[place] = hit;
    }

    DEVICE_INLINE float known_key(uint32_t slot)
    {
        if (slot == CG_NO_SLOT)
            return NAN;
        if (!needs_rows(task))
            return summed_key(task, true, slot);
        const cg_batch &batch = task.batch;
        const float key = batch.fetched_keys[uint64_t{task.query} * batch.table->slots + slot];
        read += !isnan(key);
        in_float64 += !isnan(key);
        return key;
    }

    // Neighbouring places go to different blocks and warps, unless a thread can score its own. A
    // place holds a run of up to 32 slots: the first, and a bit for each.
    template <typename Run>
    DEVICE_INLINE void score(uint32_t count, bool refines, bool estimates, Run run_at)
    {
        const bool by_warps = needs_rows(task) && !task.batch.fetched_keys;
        const uint32_t turn_size = blocks * blockDim.x;
        const uint32_t turns = DIV_CEIL(count, turn_size);
        const uint32_t in_turn =
            by_warps ? (lane_id() * (blockDim.x / WARP_SIZE) + warp_id()) * blocks + block
                     : block * blockDim.x + threadIdx.x;
        for (uint32_t done = task.batch.leg; done < turns; done += task.batch.table->legs) {
            const uint32_t place =
                static_cast<uint32_t>(done ? done * TURN_STEP % turns : 0) * turn_size + in_turn;
            uint2 run = place < count ? run_at(place) : uint2{0, 0};
            do {
                uint32_t slot = run.y ? run.x + take_lowest(run.y) : CG_NO_SLOT;
                if (slot == task.own_slot() || (slot != CG_NO_SLOT && !task.wants(slot)))
                    slot = CG_NO_SLOT;
                deliver(slot, by_warps ? rate(slot, refines, estimates) : known_key(slot));
            } while (__syncthreads_or(run.y != 0));
        }
    }

    // Goes through the list, then the bitmap; or through every row, if pruning was given up.
    DEVICE_INLINE void score_share()
    {
        const cg_batch &batch = task.batch;
        const cg_task &state = task.state();
        const bool direct = state.gave_up[state.round];
        const bool from_codes = state.round == CG_OVER_CODES && !direct;
        const int sources = direct ? task.has_hits() : 1 + (state.marked[state.round] > 0);
#pragma unroll 1
        for (int marks = 0; marks < sources; marks++) {
            const uint32_t count =
                direct ? Rows(batch, state.round).count
                       : (marks ? DIV_CEIL(batch.table->slots, 32) : state.candidates[state.round]);
            score(count, from_codes, batch.rows_are_near && (direct || from_codes || marks),
                  [&](uint32_t place) -> uint2 {
                      if (direct)
                          return {Rows(batch, state.round).live_slot(batch, place), 1};
                      if (marks)
                          return {place * 32, task.marks()[place]};
                      return {task.candidates()[place].slot, 1};
                  });
        }

        for (uint32_t first = block * blockDim.x; from_codes && !batch.leg && first < batch.probes;
             first += blocks * blockDim.x) {
            const uint32_t hand = first + threadIdx.x;
            const cg_candidate probe =
                hand < batch.probes ? task.probed()[hand] : cg_candidate{NAN, CG_NO_SLOT};
            probed += probe.slot != CG_NO_SLOT;
            deliver(probe.slot, probe.slot == CG_NO_SLOT ? NAN : probe.bound);
        }
    }

    // Gives whether this block now holds the best of all the task's.
    DEVICE_INLINE bool merge(cg_hit *room)
    {
        __shared__ uint32_t first_hit;
        if (blocks == 1)
            return true;
        cg_task &state = task.state();
        cg_hit *lists = task.batch.lists + uint64_t{state.first_list} * best.wanted;
        if (best.count > best.wanted)
            best.sort();
        if (threadIdx.x == 0 && best.count)
            first_hit = atomicAdd(&state.hits, best.count);
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < best.count; i += blockDim.x)
            lists[first_hit + i] = best.hits[i];
        if (!is_last_block(&state.tickets, blocks))
            return false;
        best = Best(room, best.wanted, best.floor.key);
        const uint32_t hits = __ldcg(&state.hits);
        if (hits > CG_LARGE_BLOCK && hits <= 2 * best.wanted) {
#pragma unroll 8
            for (uint32_t i = threadIdx.x; i < hits; i += blockDim.x)
                room[i] = load_fresh(lists + i);
            best.count = hits;
            __syncthreads();
        } else {
            best.offer_each(hits, [&](uint32_t i) { return load_fresh(lists + i); });
        }
        if (threadIdx.x == 0)
            state.hits = 0;
        return true;
    }
};

// The helpers come first in the grid, since the longest tasks are theirs. With no
// SHARED_HITS, the rooms are in global memory, and their addresses take too many registers for two
// blocks of some GPUs.
template <unsigned THREADS, uint32_t SHARED_HITS>
__global__ void __launch_bounds__(THREADS, SHARED_HITS || COMPILED_ARCH < 1000
                                               ? CG_RESIDENT_THREADS / THREADS
                                               : 1) finish(const __grid_constant__ cg_batch batch)
{
    __shared__ cg_hit shared_hits[larger(SHARED_HITS, 1U)];
    wait_for_previous_kernel();
    if (batch.leg && batch.leg >= batch.table->legs)
        return;
    const bool helps = blockIdx.x < batch.helpers;
    const cg_helper role =
        helps ? batch.helper_tasks[blockIdx.x] : cg_helper{blockIdx.x - batch.helpers, 0};
    if (helps && !role.number)
        return;
    const Task task = task_of(batch, role.task);
    const auto room_of = [&](uint64_t block) {
        return SHARED_HITS ? shared_hits
                           : batch.rooms + block * cg_long_list_room(batch.k, THREADS);
    };
    Scorer scorer = {{task, Best(room_of(blockIdx.x), batch.k, task.state().least_key)},
                     role.number,
                     task.state().blocks};
    scorer.score_share();
    const uint32_t probed = block_reduce(scorer.probed, Sum(), 0U);
    const uint32_t read = block_reduce(scorer.read, Sum(), 0U) + probed;
    const uint32_t in_float64 = block_reduce(scorer.in_float64, Sum(), 0U) + probed;
    if (threadIdx.x == 0 && read) {
        atomicAdd(&batch.counters->rows[CG_STAGE_KEPT], probed);
        atomicAdd(&batch.counters->rows[CG_STAGE_READ], read);
        atomicAdd(&batch.counters->rows[CG_STAGE_IN_FLOAT64], in_float64);
    }
    if (!batch.k || !scorer.merge(room_of(batch.helpers + task.number())))
        return;
    const uint64_t list = uint64_t{task.group} * batch.all_queries + batch.first_query + task.query;
    if (batch.leg)
        scorer.best.read(batch.results, list, batch.as_distances);
    if (SHARED_HITS)
        scorer.best.write(batch.results, list, task.is_finite(), batch.as_distances);
    else if (threadIdx.x == 0)
        batch.room_counts[task.number()] = task.is_finite() ? scorer.best.count : LongLists::FAULTY;
}

cudaError_t launch_leg(cg_launch on, const cg_batch &batch)
{
    const dim3 grid(batch.helpers + batch.queries * batch.groups);
    if (batch.threads == CG_SMALL_BLOCK)
        return launch<finish<CG_SMALL_BLOCK, CG_SMALL_BLOCK_HITS>>(on, grid, CG_SMALL_BLOCK, batch);
    if (cg_hit_room(batch.k, CG_LARGE_BLOCK) <= CG_LARGE_BLOCK_HITS)
        return launch<finish<CG_LARGE_BLOCK, CG_LARGE_BLOCK_HITS>>(on, grid, CG_LARGE_BLOCK, batch);
    if (const cudaError_t status =
            launch<finish<CG_LARGE_BLOCK, 0>>(on, grid, CG_LARGE_BLOCK, batch))
        return status;
    const uint32_t room = cg_long_list_room(batch.k, CG_LARGE_BLOCK);
    return launch_sort(on, {batch.rooms + uint64_t{batch.helpers} * room, batch.room_counts, room,
                            batch.groups, batch.queries, batch.all_queries, batch.first_query,
                            batch.k, batch.as_distances, batch.results});
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_finish(cg_launch on, const cg_batch *batch)
{
    const uint32_t tasks = batch->queries * batch->groups;
    const uint64_t leg_rows = cg_pairs_per_launch(on.gpu, batch->row_values, batch->far_row_bytes);
    const auto legs = static_cast<uint32_t>(uint64_t{tasks} * batch->planned_rows / leg_rows + 1);
    cudaError_t status = launch<share_out>(
        on, dim3(1), smaller(DIV_CEIL(tasks, 128) * 128, SHARE_THREADS), *batch, leg_rows, legs);
    for (cg_batch own = *batch; own.leg < legs && status == cudaSuccess; own.leg++)
        status = launch_leg(on, own);
    return status;
}
