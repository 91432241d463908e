// Scoring what survived pruning, and choosing the best. Bound by the latency of scattered rows.
// Each task has a block of its own, and helpers in proportion to what it has left. The last of them
// to end merges their hits.
//
// Where nothing prunes, that is too long for one launch. It is then cut into legs, which take turns
// with the rows and hand their hits on through the results. Legs that are not needed end at once.
#include "index/cuda/long_lists.cuh"
#include "index/cuda/rater.cuh"
#include "index/cuda/shares.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned SHARE_THREADS = 512;
// Stepping by a prime visits every turn once, so that sorted rows do not each beat the last.
constexpr uint64_t TURN_STEP = 2654435761;

// With so few tasks, each block works its role out for itself, which is quicker than a launch.
__host__ __device__ bool finds_own_role(const cg_batch &batch)
{
    return batch.queries * batch.groups <= batch.threads;
}

// So many blocks come first in the first leg, and only add the tasks to the profile.
__host__ __device__ uint32_t counting_blocks(const cg_batch &batch, uint32_t threads)
{
    return batch.leg ? 0 : DIV_CEIL(batch.queries * batch.groups, threads);
}

__host__ __device__ uint32_t most_roles(const cg_batch &batch)
{
    return batch.helpers + batch.queries * batch.groups;
}

// For many tasks, one block writes all the roles down.
__global__ void __launch_bounds__(SHARE_THREADS, 1)
    share_out(const __grid_constant__ cg_batch batch, const Legs legs)
{
    wait_for_previous_kernel();
    for (uint32_t i = threadIdx.x; i < most_roles(batch); i += SHARE_THREADS)
        batch.roles[i].blocks = 0;
    const uint32_t needed = deal_blocks<CG_MOST_TASKS>(batch, legs, [&](cg_role role) {
        for (uint32_t i = 0; i < role.blocks; i++)
            batch.roles[role.first_block + i] = role;
    });
    if (threadIdx.x == 0)
        batch.table->legs = needed;
}

// In shared memory.
struct BlockState {
    cg_role role;
    uint32_t legs;
    // Among all the roles.
    uint32_t block;
    // For the profile.
    uint32_t rows[CG_STAGE_IN_FLOAT64 + 1];

    // Among the task's blocks.
    DEVICE_INLINE uint32_t number() const
    {
        return block - role.first_block;
    }

    template <unsigned THREADS>
    DEVICE_INLINE void start(const cg_batch &batch, uint32_t own_block, Legs limit)
    {
        if (threadIdx.x == 0)
            *this = finds_own_role(batch)
                        ? BlockState{{}, 0, own_block}
                        : BlockState{batch.roles[own_block], batch.table->legs, own_block};
        if (finds_own_role(batch)) {
            const uint32_t needed = deal_blocks<THREADS>(batch, limit, [&](cg_role dealt) {
                if (block - dealt.first_block < dealt.blocks)
                    role = dealt;
            });
            if (threadIdx.x == 0)
                legs = needed;
            if (threadIdx.x == 0 && block == 0 && batch.leg == 0)
                batch.table->legs = needed;
        }
        __syncthreads();
    }

    DEVICE_INLINE void count(cg_stage stage, uint32_t own)
    {
        const uint32_t total = __reduce_add_sync(FULL_MASK, own);
        if (lane_id() == 0)
            atomicAdd(&rows[stage], total);
    }

    DEVICE_INLINE void add_to_profile(const cg_batch &batch) const
    {
        __syncthreads();
        if (threadIdx.x <= CG_STAGE_IN_FLOAT64 && rows[threadIdx.x])
            atomicAdd(&batch.counters->rows[threadIdx.x], rows[threadIdx.x]);
    }
};

// One block's share of a task.
struct Scorer : Rater {
    const BlockState &shared;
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
        const uint32_t blocks = shared.role.blocks;
        const uint32_t turn_size = blocks * blockDim.x;
        const uint32_t turns = DIV_CEIL(count, turn_size);
        const uint32_t in_turn =
            by_warps ? (lane_id() * (blockDim.x / WARP_SIZE) + warp_id()) * blocks + shared.number()
                     : shared.number() * blockDim.x + threadIdx.x;
        for (uint32_t done = task.batch.leg; done < turns; done += shared.legs) {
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

    // A crowd's list has the keys that its rows can reach, and many were kept by an early
    // threshold.
    DEVICE_INLINE bool is_beaten(cg_candidate candidate) const
    {
        const cg_task &state = task.state();
        return state.crowded &&
               cg_is_better({state.last_tying_id, state.least_key},
                            {task.batch.table->ids[candidate.slot], candidate.bound});
    }

    // Goes through the list, then the bitmap; or through every row, if pruning was given up.
    DEVICE_INLINE void score_share()
    {
        const cg_batch &batch = task.batch;
        const Leftovers left(task);
        const bool direct = left.direct;
        const bool from_codes = left.round == CG_OVER_CODES && !direct;
        const int sources = direct ? task.has_hits() : 1 + (left.marked > 0);
#pragma unroll 1
        for (int marks = 0; marks < sources; marks++) {
            const uint32_t count = direct
                                       ? Rows(batch, left.round).count
                                       : (marks ? DIV_CEIL(batch.table->slots, 32) : left.listed);
            score(count, from_codes, batch.rows_are_near && (direct || from_codes || marks),
                  [&](uint32_t place) -> uint2 {
                      if (direct)
                          return {Rows(batch, left.round).live_slot(batch, place), 1};
                      if (marks)
                          return {place * 32, task.marks()[place]};
                      const cg_candidate candidate = task.candidates()[place];
                      return {candidate.slot, !is_beaten(candidate)};
                  });
        }

        for (uint32_t first = shared.number() * blockDim.x;
             from_codes && !batch.leg && first < batch.probes;
             first += shared.role.blocks * blockDim.x) {
            const uint32_t hand = first + threadIdx.x;
            const cg_candidate probe =
                hand < batch.probes ? task.probed()[hand] : cg_candidate{NAN, CG_NO_SLOT};
            probed += probe.slot != CG_NO_SLOT;
            deliver(probe.slot, probe.slot == CG_NO_SLOT ? NAN : probe.bound);
        }
    }

    // Sorting many hits for a small k takes longer than finding a key that k of them reach: the
    // lowest of k hands' highest.
    DEVICE_INLINE float key_reached(const cg_hit *hits, uint32_t count) const
    {
        __shared__ uint32_t hands[WARP_SIZE];
        if (best.wanted > WARP_SIZE || count <= 2 * WARP_SIZE + 2 * best.wanted)
            return -INFINITY;
        if (threadIdx.x < WARP_SIZE)
            hands[threadIdx.x] = threadIdx.x < best.wanted ? 0 : UINT32_MAX;
        __syncthreads();
        // Each block's hits are in order, so they are dealt unevenly.
        for (uint32_t i = threadIdx.x; i < count; i += blockDim.x)
            atomicMax(&hands[__umulhi(i * Phase::GOLDEN_RATIO, best.wanted)],
                      ordered(load_fresh(hits + i).key));
        __syncthreads();
        return unordered(__reduce_min_sync(FULL_MASK, hands[lane_id()]));
    }

    // Gives whether this block now holds the best of all the task's.
    DEVICE_INLINE bool merge(cg_hit *room)
    {
        __shared__ uint32_t first_hit;
        const cg_role &role = shared.role;
        if (role.blocks == 1)
            return true;
        cg_task &state = task.state();
        // There are two for each helper, and so many helpers come before this task's.
        cg_hit *lists = task.batch.lists + uint64_t{role.first_block - role.task} * 2 * best.wanted;
        if (best.count > best.wanted)
            best.sort();
        if (threadIdx.x == 0 && best.count)
            first_hit = atomicAdd(&state.hits, best.count);
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < best.count; i += blockDim.x)
            lists[first_hit + i] = best.hits[i];
        if (!is_last_block(&state.tickets, role.blocks))
            return false;
        const uint32_t hits = __ldcg(&state.hits);
        best = Best(room, best.wanted, fmaxf(best.floor.key, key_reached(lists, hits)));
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

// Sends for the first of what a task's steps would each wait for in turn.
DEVICE_INLINE void prefetch_query(const Task &task)
{
    const auto send_for = [](const void *start, uint32_t bytes) {
        if (threadIdx.x * 128 < bytes + 128)
            prefetch_near(static_cast<const char *>(start) + smaller(threadIdx.x * 128, bytes - 1));
    };
    send_for(&task.part(0), sizeof(cg_part_state));
    send_for(&task.coded(0), sizeof(cg_coded_query));
    if (task.batch.groups * task.batch.group_parts > 1 || !task.batch.runs[CG_OVER_CODES])
        return;
    const uint32_t columns = task.batch.row_values;
    send_for(task.batch.digits + uint64_t{task.query} * columns * 2, columns * 2);
    send_for(task.batch.values + uint64_t{task.query} * columns, columns * sizeof(float));
}

template <unsigned THREADS, uint32_t SHARED_HITS>
DEVICE_INLINE void play_role(const cg_batch &batch, BlockState &shared)
{
    __shared__ cg_hit shared_hits[larger(SHARED_HITS, 1U)];
    const Task task = task_of(batch, shared.role.task);
    prefetch_query(task);
    // The helpers' rooms come before those of the tasks' first blocks.
    const auto room_of = [&](bool helper) {
        const uint64_t room =
            helper ? shared.block - task.number() - 1 : batch.helpers + task.number();
        return SHARED_HITS ? shared_hits : batch.rooms + room * cg_long_list_room(batch.k, THREADS);
    };
    Scorer scorer = {{task, Best(room_of(shared.number() > 0), batch.k, task.state().least_key)},
                     shared};
    scorer.score_share();
    shared.count(CG_STAGE_KEPT, scorer.probed);
    shared.count(CG_STAGE_READ, scorer.read + scorer.probed);
    shared.count(CG_STAGE_IN_FLOAT64, scorer.in_float64 + scorer.probed);
    shared.add_to_profile(batch);
    if (!batch.k || !scorer.merge(room_of(false)))
        return;
    const uint64_t list = uint64_t{task.group} * batch.all_queries + batch.first_query + task.query;
    if (batch.leg)
        scorer.best.read(batch.results, list, batch.as_distances);
    if (SHARED_HITS)
        scorer.best.write(batch.results, list, task.is_finite(), batch.as_distances);
    else if (threadIdx.x == 0)
        batch.room_counts[task.number()] = task.is_finite() ? scorer.best.count : LongLists::FAULTY;
}

// With no SHARED_HITS, the rooms are in global memory, and their addresses take too many registers
// for two blocks of some GPUs.
template <unsigned THREADS, uint32_t SHARED_HITS>
__global__ void
__launch_bounds__(THREADS, SHARED_HITS || COMPILED_ARCH < 1000 ? CG_RESIDENT_THREADS / THREADS : 1)
    finish(const __grid_constant__ cg_batch batch, const Legs legs)
{
    __shared__ BlockState shared;
    wait_for_previous_kernel();
    if (batch.leg && batch.leg >= batch.table->legs)
        return;
    const uint32_t counting = counting_blocks(batch, THREADS);
    if (blockIdx.x < counting)
        return count_tasks(batch, blockIdx.x * THREADS + threadIdx.x);
    for (uint32_t block = blockIdx.x - counting; block < most_roles(batch);) {
        shared.start<THREADS>(batch, block, legs);
        if (!shared.role.blocks)
            return;
        play_role<THREADS, SHARED_HITS>(batch, shared);
        if (!SHARED_HITS)
            return;
        block = shared.block + gridDim.x;
        __syncthreads();
    }
}

// Later legs are seldom needed. One wave of blocks finds that out soonest, and else plays every
// role in turn.
template <unsigned THREADS, uint32_t SHARED_HITS>
cudaError_t launch_blocks(cg_launch on, const cg_batch &batch, Legs legs)
{
    const uint32_t wave = on.gpu->sm_count * (CG_RESIDENT_THREADS / THREADS);
    const uint32_t blocks =
        smaller(most_roles(batch), batch.leg && SHARED_HITS ? wave : UINT32_MAX);
    return launch<finish<THREADS, SHARED_HITS>>(on, dim3(counting_blocks(batch, THREADS) + blocks),
                                                THREADS, batch, legs);
}

cudaError_t launch_leg(cg_launch on, const cg_batch &batch, Legs legs)
{
    if (batch.threads == CG_SMALL_BLOCK)
        return launch_blocks<CG_SMALL_BLOCK, CG_SMALL_BLOCK_HITS>(on, batch, legs);
    if (cg_hit_room(batch.k, CG_LARGE_BLOCK) <= CG_LARGE_BLOCK_HITS)
        return launch_blocks<CG_LARGE_BLOCK, CG_LARGE_BLOCK_HITS>(on, batch, legs);
    if (const cudaError_t status = launch_blocks<CG_LARGE_BLOCK, 0>(on, batch, legs))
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
    const Legs legs = {leg_rows,
                       static_cast<uint32_t>(uint64_t{tasks} * batch->planned_rows / leg_rows + 1)};
    cudaError_t status = finds_own_role(*batch)
                             ? cudaSuccess
                             : launch<share_out>(on, dim3(1), SHARE_THREADS, *batch, legs);
    for (cg_batch own = *batch; own.leg < legs.most && status == cudaSuccess; own.leg++)
        status = launch_leg(on, own, legs);
    return status;
}
