// One block's share of a search of one launch.
#ifndef CG_KERNELS_INDEX_CUDA_ONE_LAUNCH_SLICE_CUH
#define CG_KERNELS_INDEX_CUDA_ONE_LAUNCH_SLICE_CUH

#include "index/cuda/basis.cuh"
#include "index/cuda/one_launch_job.cuh"
#include "index/cuda/rater.cuh"
#include "index/cuda/warp_rows.cuh"

namespace cgrt::one_launch
{

struct Slice : Rater {
    const Job &job;
    Meeting &meeting;
    uint32_t *counts;
    WarpRows rows;
    long long started;
    bool encoded = false;
    uint32_t arrivals = 0;

    DEVICE_INLINE void count(Count what, uint32_t in_warp) const
    {
        if (lane_id() == 0 && in_warp)
            atomicAdd(&counts[what], in_warp);
    }

    // The lanes that have the same number among a warp's probes share a hand.
    DEVICE_INLINE void add_to_hand(float key) const
    {
        const uint32_t hand =
            (warp_id() * gridDim.x + blockIdx.x) * job.probes + lane_id() % job.probes;
        if (!isnan(key))
            atomicMax(&meeting.hands[hand % job.hands], ordered(key));
    }

    DEVICE_INLINE void add_best_to_hands(float key) const
    {
        for (uint32_t offset = job.probes; offset < WARP_SIZE; offset *= 2)
            key = fmaxf(key, __shfl_xor_sync(FULL_MASK, key, offset));
        add_to_hand(static_cast<uint32_t>(lane_id()) < job.probes ? key : NAN);
    }

    // Says that the block's keys from this probing are in the hands.
    DEVICE_INLINE void arrive(uint32_t probing, bool waits)
    {
        if (waits)
            __syncthreads();
        if (arrivals <= probing && gridDim.x > 1 && threadIdx.x == 0) {
            if (waits)
                __threadfence();
            volatile uint32_t &arrived = meeting.arrived[probing];
            atomicAdd(&meeting.arrived[probing], 1);
            const long long now = clock64();
            const long long deadline = now + PATIENCE + (now - started) / 2;
            while (waits && arrived < gridDim.x && clock64() < deadline)
                continue;
        }
        arrivals = larger(arrivals, probing + 1);
    }

    DEVICE_INLINE uint32_t own_hand() const
    {
        return threadIdx.x < job.hands
                   ? static_cast<volatile uint32_t *>(meeting.hands)[threadIdx.x]
                   : 0;
    }

    DEVICE_INLINE void raise_floor_to_hands(uint32_t own)
    {
        __shared__ __align__(16) uint32_t hands[THREADS];
        const float kth = unordered(ranked_orders(own, job.hands, {job.k, 0}, hands).x);
        if (kth > best.floor.key)
            best.floor = {CG_NO_ID, kth};
    }

    // Scores the likeliest rows, and prunes the rest by the hands. A probe's key is a hit, unless
    // rows are far: then it is only what the row's code shows that it reaches.
    DEVICE_INLINE float probe(uint32_t probing, uint64_t likeliest)
    {
        for (uint32_t offset = job.probes; offset < WARP_SIZE; offset *= 2)
            likeliest = larger<uint64_t>(likeliest, __shfl_xor_sync(FULL_MASK, likeliest, offset));
        const bool probes = static_cast<uint32_t>(lane_id()) < job.probes && likeliest;
        const auto place = static_cast<uint32_t>(likeliest);
        const uint32_t slot = probes ? rows.slots[place] : CG_NO_SLOT;
        cg_hit hit = {0, NAN};
        if (task.batch.rows_are_near) {
            hit = rate_hit(slot, false, false);
            if (probes)
                rows.bounds[place] = NAN;
            count(KEPT, __popc(__ballot_sync(FULL_MASK, probes)));
        }
        add_to_hand(task.batch.rows_are_near ? hit.key : refine(task, probes, slot).lower);
        arrive(probing, true);
        __syncthreads();
        raise_floor_to_hands(own_hand());
        best.offer(hit);
        const float threshold = task.threshold_for(best.floor.key);
        rows.keep_reaching(threshold);
        return threshold;
    }

    // Each step waits for memory, so it reads two half-blocks at least, and more for a few rows.
    DEVICE_INLINE uint32_t next_level(uint32_t level) const
    {
        const cg_rung *rungs = task.part(0).rungs;
        const uint32_t read = half_blocks_of(rungs[level]);
        while (level < CG_TOP_LEVEL &&
               (half_blocks_of(rungs[level]) < read + 2 ||
                half_blocks_of(rungs[level + 1]) == half_blocks_of(rungs[level]) ||
                (half_blocks_of(rungs[level + 1]) - read) * rows.count <= 2 * WARP_SIZE))
            level++;
        return level;
    }

    // One loop serves every rung and both probings, since code that runs once is slow to fetch.
    DEVICE_INLINE void prune()
    {
        constexpr uint32_t ROWS_WORTH_A_PROBING = 4;
        const cg_part_state &part = task.part(0);
        // A far row stays in the list, and must not get into a second hand.
        const bool may_probe_again =
            part.view.codes.basis_rows && (task.batch.rows_are_near || job.probes == 1);
        cg_rung reached = {0, 0};
        float threshold = 0;
#pragma unroll 1
        for (uint32_t level = 0;; level = next_level(level)) {
            const bool is_top = level == CG_TOP_LEVEL;
            if (is_top)
                count(CLIMBED, rows.count);
            uint64_t likeliest = rows.climb(task, reached, level);
            reached = part.rungs[level];
            if (level)
                rows.keep_reaching(threshold);
            const bool again =
                is_top && may_probe_again && __syncthreads_or(rows.count > ROWS_WORTH_A_PROBING);
            if (!level || again)
                threshold = probe(again, again ? rows.highest() : likeliest);
            if (is_top)
                break;
        }
        if (part.view.codes.basis_rows)
            arrive(1, false);
    }

    DEVICE_INLINE cg_hit rate_hit(uint32_t slot, bool refines, bool estimates)
    {
        // The id is on its way while the row is.
        const uint64_t id = slot == CG_NO_SLOT ? 0 : task.batch.table->ids[slot];
        return {id, rate(slot, refines, estimates)};
    }

    // The blocks share out the query's product with the basis. Each takes shares until none is
    // left, so one that then waits does so only for blocks that are running.
    DEVICE_INLINE void multiply_together(const cg_part_state &part, uint32_t first_share)
    {
        __shared__ uint32_t share;
        const cg_codes &codes = part.view.codes;
        const uint32_t share_rows = DIV_CEIL(codes.basis_rows, WARPS * gridDim.x) * WARPS;
        const uint32_t shares = DIV_CEIL(codes.basis_rows, share_rows);
        float *gathered = job.products + blockIdx.y * job.product_room;
        write_rest(part, task.batch.values, task.coded(0), task.batch.products);
        if (threadIdx.x == 0)
            share = first_share;
        for (__syncthreads(); share < shares; __syncthreads()) {
            const uint32_t end = smaller((share + 1) * share_rows, codes.basis_rows);
            for (uint32_t vector = share * share_rows + warp_id(); vector < end; vector += WARPS) {
                const float product =
                    multiply_by_basis(task.batch.products, codes, part.part.shape.dim, vector);
                if (lane_id() == 0)
                    gathered[vector] = product;
            }
            __syncthreads();
            if (threadIdx.x == 0) {
                __threadfence();
                atomicAdd(&meeting.shares_done, 1);
                share = atomicAdd(&meeting.shares_taken, 1);
            }
        }
        if (threadIdx.x == 0) {
            while (*static_cast<volatile uint32_t *>(&meeting.shares_done) < shares)
                continue;
            __threadfence();
        }
        __syncthreads();
        for (uint32_t vector = threadIdx.x; vector < codes.basis_rows; vector += THREADS)
            product_with(task.batch, part, 0, vector) = __ldcg(gathered + vector);
        __syncthreads();
    }

    DEVICE_INLINE void encode()
    {
        cg_part_state &part = task.batch.parts[0];
        const cg_codes &codes = part.view.codes;
        const uint32_t first_share =
            codes.basis_rows && threadIdx.x == 0 ? atomicAdd(&meeting.shares_taken, 1) : 0;
        if (threadIdx.x == THREADS - 1) {
            read_ladder(part, 1);
            counts[SCANNING_BLOCKS] = 1;
        }
        if (codes.basis_rows) {
            const uint32_t own = DIV_CEIL(codes.basis_rows, gridDim.x);
            prefetch_basis(codes, part.part.shape.dim, blockIdx.x * own, (blockIdx.x + 1) * own,
                           threadIdx.x, THREADS);
        }
        centre_query(task.batch, part, task.batch.values, task.coded(0));
        if (codes.basis_rows)
            multiply_together(part, first_share);
        for (uint32_t place = lane_id(); place < smaller<uint32_t>(rows.count, 2 * WARP_SIZE);
             place += WARP_SIZE) {
            prefetch_rung(source_of(part), part.rungs[0], rows.slots[place]);
            prefetch(terms_of(part) + rows.slots[place]);
        }
        encode_query(task, part, task.batch.values, task.coded(0));
        encoded = true;
    }

    DEVICE_INLINE void search_listed()
    {
        const cg_coded_query &coded = task.coded(0);
        count(SEARCHED, rows.count);
        const bool scans = __syncthreads_or(rows.count > job.direct_rows) &&
                           can_be_bounded(coded) && !is_zero(job.part.shape, coded);
        if (scans && !encoded)
            encode();
        if (scans)
            prune();
        count(KEPT, rows.count);
        // Each look waits for memory, which a pair of rows is not worth.
        const bool near = task.batch.rows_are_near;
        const bool looks = rows.count > 2 || !near;
        for (uint32_t first = 0; __syncthreads_or(first < rows.count); first += WARP_SIZE) {
            const uint32_t slot = rows.slot_at(first + lane_id());
            const cg_hit hit = rate_hit(slot, scans && looks, near && looks && needs_rows(task));
            if (!scans && first == 0)
                add_best_to_hands(hit.key);
            best.offer(hit);
        }
        arrive(0, false);
        if (task.part(0).view.codes.basis_rows)
            arrive(1, false);
    }

    // Gives whether this block now holds the best of all the query's.
    DEVICE_INLINE bool merge()
    {
        __shared__ uint32_t first_hit;
        count(READ, needs_rows(task) ? __reduce_add_sync(FULL_MASK, read) : 0);
        count(IN_FLOAT64, needs_rows(task) ? __reduce_add_sync(FULL_MASK, in_float64) : 0);
        if (gridDim.x == 1)
            return true;
        cg_hit *lists = job.lists + uint64_t{blockIdx.y} * gridDim.x * job.k;
        if (best.count > job.k)
            best.sort();
        if (threadIdx.x == 0 && best.count)
            first_hit = atomicAdd(&meeting.hits, best.count);
        __syncthreads();
        if (threadIdx.x < best.count)
            lists[first_hit + threadIdx.x] = best.hits[threadIdx.x];
        if (threadIdx.x < COUNTS)
            atomicAdd(&meeting.counts[threadIdx.x], counts[threadIdx.x]);
        if (!is_last_block(&meeting.tickets, gridDim.x))
            return false;
        // All that the block needs is sent for at once, though the list's length is not yet known.
        const uint32_t hand = own_hand();
        const uint32_t total = threadIdx.x < COUNTS ? __ldcg(&meeting.counts[threadIdx.x]) : 0;
        const uint32_t hits = __ldcg(&meeting.hits);
        for (uint32_t i = threadIdx.x; i < smaller(gridDim.x * job.k, 4 * THREADS); i += THREADS)
            prefetch_near(lists + i);
        best = Best(best.hits, job.k, best.floor.key);
        if (hits > 2 * job.k + WARP_SIZE)
            raise_floor_to_hands(hand);
        best.offer_each(hits, [&](uint32_t i) { return lists[i]; });
        if (threadIdx.x < COUNTS)
            counts[threadIdx.x] = total;
        __syncthreads();
        meeting.clear();
        return true;
    }

    DEVICE_INLINE void add_to_profile() const
    {
        const uint32_t half = counts[SEARCHED] / 2;
        const cg_plan plan = !counts[SCANNING_BLOCKS] || counts[READ] > half
                                 ? CG_PLAN_DIRECT
                                 : (counts[CLIMBED] > half ? CG_PLAN_FINE : CG_PLAN_COARSE);
        atomicAdd(&job.counters->queries[plan], 1);
        atomicAdd(&job.counters->rows[CG_STAGE_SEARCHED], counts[SEARCHED]);
        atomicAdd(&job.counters->rows[CG_STAGE_KEPT], counts[KEPT]);
        atomicAdd(&job.counters->rows[CG_STAGE_READ], counts[READ]);
        atomicAdd(&job.counters->rows[CG_STAGE_IN_FLOAT64], counts[IN_FLOAT64]);
    }
};

} // namespace cgrt::one_launch

#endif
