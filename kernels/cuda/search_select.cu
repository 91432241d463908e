// Exact scores, and choosing the best of them. Bound by the latency of scattered rows. A warp
// scores one row at a time, always in the same order, so a score depends on nothing but its query
// and its row. A block keeps its best hits in shared memory, and sorts them only when enough new
// ones have beaten the worst that it keeps.
#include "index_numerics.h"

namespace cgrt {
namespace {

constexpr uint32_t THREADS = 512;
constexpr uint32_t WARPS = THREADS / WARP_SIZE;
constexpr uint32_t ROOM = 4096;
constexpr size_t SHARED_BYTES = ROOM * (sizeof(uint64_t) + sizeof(float));
constexpr uint32_t LOADS_IN_FLIGHT = 8;

// The whole block makes each call but `offer`, of which at most THREADS come between two of the others.
struct Best {
    uint64_t *ids;
    float *keys;
    uint32_t *count;
    uint32_t wanted;
    cg_hit worst_kept = {CG_NO_ID, -INFINITY};

    DEVICE_INLINE explicit Best(uint32_t how_many) : wanted(how_many)
    {
        extern __shared__ uint64_t shared_words[];
        __shared__ uint32_t shared_count;
        ids = shared_words;
        keys = reinterpret_cast<float *>(ids + ROOM);
        count = &shared_count;
        __syncthreads();
        if (threadIdx.x == 0)
            *count = 0;
        __syncthreads();
    }

    DEVICE_INLINE cg_hit at(uint32_t place) const
    {
        return {ids[place], keys[place]};
    }

    DEVICE_INLINE void put(uint32_t place, cg_hit hit)
    {
        ids[place] = hit.id;
        keys[place] = hit.key;
    }

    DEVICE_INLINE void offer(cg_hit hit)
    {
        if (cg_is_better(hit, worst_kept))
            put(atomicAdd(count, 1), hit);
    }

    DEVICE_INLINE uint32_t agreed_count() const
    {
        __syncthreads();
        const uint32_t held = *count;
        __syncthreads();
        return held;
    }

    // Leaves the best in order, and returns how many there are.
    __device__ uint32_t sort()
    {
        const uint32_t held = agreed_count();
        // A bitonic network whose comparisons all point one way, so missing places need no filler.
        for (uint32_t run = 2; run / 2 < held; run *= 2) {
            for (uint32_t gap = run / 2; gap > 0; gap /= 2) {
                for (uint32_t pair = threadIdx.x; pair < held; pair += THREADS) {
                    const uint32_t first = 2 * pair - (pair & (gap - 1));
                    const uint32_t second = first ^ (gap == run / 2 ? run - 1 : gap);
                    if (second < held && cg_is_better(at(second), at(first))) {
                        const cg_hit displaced = at(first);
                        put(first, at(second));
                        put(second, displaced);
                    }
                }
                __syncthreads();
            }
        }
        if (held >= wanted)
            worst_kept = at(wanted - 1);
        if (threadIdx.x == 0)
            *count = smaller(held, wanted);
        __syncthreads();
        return smaller(held, wanted);
    }

    DEVICE_INLINE void make_room()
    {
        if (agreed_count() > smaller(2 * wanted + 256, ROOM - THREADS))
            sort();
    }
};

// Loads several items a thread, then hands them over one round at a time.
template <typename T, typename Use> DEVICE_INLINE void for_each_round(const T *items, uint32_t count, Use use)
{
    for (uint32_t first = 0; first < count; first += THREADS * LOADS_IN_FLIGHT) {
        T loaded[LOADS_IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
            loaded[i] = items[smaller(first + i * THREADS + threadIdx.x, count - 1)];
        __syncthreads();
#pragma unroll 1
        for (uint32_t round = first; round < smaller(count, first + THREADS * LOADS_IN_FLIGHT); round += THREADS) {
            use(loaded[0], round + threadIdx.x < count);
#pragma unroll
            for (uint32_t i = 1; i < LOADS_IN_FLIGHT; i++)
                loaded[i - 1] = loaded[i];
        }
    }
}

template <bool HALF> DEVICE_INLINE float4 load_stored(const void *row, uint32_t at, uint32_t length)
{
    if (!HALF)
        return load4<true, true>(static_cast<const float *>(row), at, length);
    const uint2 bits = at < length ? static_cast<const uint2 *>(row)[at / 4] : uint2{};
    __half2 pairs[2];
    memcpy(pairs, &bits, sizeof bits);
    return {__low2float(pairs[0]), __high2float(pairs[0]), __low2float(pairs[1]), __high2float(pairs[1])};
}

template <bool HALF> DEVICE_INLINE float key_of(const cg_search &job, uint32_t query, uint32_t slot)
{
    constexpr uint32_t UNROLL = 6;
    const cg_index_view &index = job.index;
    const float *values = job.values + uint64_t{query} * index.ld;
    const void *row = cg_stored_row(&index, slot);
    const bool l2 = index.metric == CG_L2;
    double sum = 0;
    double squares = 0;
    const auto add = [&](double asked, double stored) {
        const double other = l2 ? stored - asked : stored;
        sum = fma(asked, stored, sum);
        squares = fma(other, other, squares);
    };
    for (uint32_t at = lane_id() * 4; at < index.ld; at += UNROLL * 4 * WARP_SIZE) {
        float4 stored[UNROLL];
#pragma unroll
        for (uint32_t u = 0; u < UNROLL; u++)
            stored[u] = load_stored<HALF>(row, at + u * 4 * WARP_SIZE, index.ld);
#pragma unroll
        for (uint32_t u = 0; u < UNROLL; u++) {
            const float4 asked = load4<true>(values, at + u * 4 * WARP_SIZE, index.ld);
            add(asked.x, stored[u].x);
            add(asked.y, stored[u].y);
            add(asked.z, stored[u].z);
            add(asked.w, stored[u].w);
        }
    }
    squares = warp_reduce(squares, Sum());
    return cg_key(index.metric, l2 ? squares : warp_reduce(sum, Sum()), job.queries[query].squares, squares);
}

template <bool HALF> __global__ void __launch_bounds__(THREADS, 2) tighten(const __grid_constant__ cg_search job)
{
    __shared__ uint32_t kept;
    wait_for_previous_kernel();
    cg_query &query = job.queries[blockIdx.x];
    cg_candidate *candidates = job.candidates + uint64_t{blockIdx.x} * job.capacity;
    const uint32_t count = query.candidates;
    const bool filtered = query.mode == CG_QUERY_FILTERED;
    float threshold = query.threshold;
    if (__syncthreads_or(!filtered || count > job.capacity || query.rows != job.queries[0].rows)) {
        if (threadIdx.x == 0 && filtered) {
            query.mode = CG_QUERY_FULL_SCAN;
            query.threshold = NAN;
        }
        return;
    }

    Best best(cg_promising(job.k));
    for_each_round(candidates, count, [&](cg_candidate candidate, bool exists) {
        if (exists)
            best.offer({candidate.slot, candidate.bound});
        best.make_room();
    });
    const uint32_t promising = best.sort();
    for (uint32_t i = warp_id(); i < promising; i += WARPS) {
        const float key = key_of<HALF>(job, blockIdx.x, static_cast<uint32_t>(best.ids[i]));
        if (lane_id() == 0)
            best.keys[i] = key;
    }
    if (threadIdx.x == 0)
        kept = 0;
    if (best.sort() >= job.k)
        threshold = fmaxf(threshold, cg_threshold_for(best.keys[job.k - 1], &query));

    for_each_round(candidates, count, [&](cg_candidate candidate, bool exists) {
        if (exists && candidate.bound >= threshold)
            candidates[atomicAdd(&kept, 1)] = candidate;
    });
    __syncthreads();
    if (threadIdx.x == 0) {
        query.threshold = threshold;
        query.candidates = kept;
    }
}

// Queries are neighbours in the grid, so that full scans share rows in the L2 cache.
template <bool HALF> __global__ void __launch_bounds__(THREADS, 2) score(const __grid_constant__ cg_search job)
{
    constexpr uint32_t ROWS_PER_WARP = 8;
    __shared__ uint32_t count;
    __shared__ uint32_t first_hit;
    wait_for_previous_kernel();
    cg_query &query = job.queries[blockIdx.x];
    if (threadIdx.x == 0)
        count = cg_rows_to_score(&job, &query);
    Best best(job.k);
    const uint64_t step = uint64_t{job.parts} * WARPS;
    for (uint64_t first = blockIdx.y; first < count; first += step * ROWS_PER_WARP) {
        for (uint64_t i = first + warp_id() * job.parts; i < smaller<uint64_t>(count, first + step * ROWS_PER_WARP); i += step) {
            const uint32_t slot = cg_slot_to_score(&job, blockIdx.x, static_cast<uint32_t>(i));
            const uint64_t id = job.index.ids[slot];
            const float key = key_of<HALF>(job, blockIdx.x, slot);
            if (lane_id() == 0)
                best.offer({id, key});
        }
        best.make_room();
    }
    const uint32_t found = best.sort();
    if (threadIdx.x == 0 && found)
        first_hit = atomicAdd(&query.hits, found);
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < found; i += THREADS)
        job.hits[uint64_t{blockIdx.x} * job.parts * job.k + first_hit + i] = best.at(i);
}

__global__ void __launch_bounds__(THREADS, 2) select(const __grid_constant__ cg_search job)
{
    wait_for_previous_kernel();
    const cg_query &query = job.queries[blockIdx.x];
    Best best(job.k);
    for_each_round(job.hits + uint64_t{blockIdx.x} * job.parts * job.k, query.hits, [&](cg_hit hit, bool exists) {
        if (exists)
            best.offer(hit);
        best.make_room();
    });
    const uint32_t found = best.sort();
    for (uint32_t rank = threadIdx.x; rank < job.k; rank += THREADS) {
        const cg_hit hit = rank < found ? best.at(rank) : cg_hit{};
        cg_write_result(&job, blockIdx.x, rank, rank < found ? &hit : nullptr);
    }
    if (threadIdx.x != 0)
        return;
    if (job.counts)
        job.counts[blockIdx.x] = found;
    atomicAdd(&job.index.header->queries, 1);
    atomicAdd(&job.index.header->survivors, cg_rows_to_score(&job, &query));
    atomicAdd(&job.index.header->full_scans, query.mode == CG_QUERY_FULL_SCAN && !job.unfiltered);
}

template <bool HALF> cudaError_t launch_step(cg_launch on, const cg_search &job)
{
    if (job.step == CG_SEARCH_TIGHTEN)
        return launch<tighten<HALF>, SHARED_BYTES>(on, dim3(job.query_count), THREADS, job);
    if (job.step == CG_SEARCH_SCORE)
        return launch<score<HALF>, SHARED_BYTES>(on, dim3(job.query_count, job.parts), THREADS, job);
    return launch<select, SHARED_BYTES>(on, dim3(job.query_count), THREADS, job);
}

} // namespace
} // namespace cgrt

cudaError_t cg_launch_search_select(cg_launch on, const cg_search *job)
{
    return job->index.half ? cgrt::launch_step<true>(on, *job) : cgrt::launch_step<false>(on, *job);
}
