// Scoring what survived the filter, and choosing the best. Bound by the latency of scattered rows.
// A block keeps its best hits in shared memory, and sorts them only when enough new ones have
// beaten the worst that it keeps.
#include "cuda/search_common.cuh"

namespace cgrt
{
namespace
{

constexpr uint32_t WARPS = THREADS / WARP_SIZE;
constexpr uint32_t ROOM = 4096;
constexpr size_t SHARED_BYTES = ROOM * (sizeof(uint64_t) + sizeof(float));

// The whole block makes each call but `offer`, of which at most THREADS come between two of the
// others.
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

// Queries are neighbours in the grid, so that full scans share rows in the L2 cache.
template <bool HALF>
__global__ void __launch_bounds__(THREADS, 2) score(const __grid_constant__ cg_search job)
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
        for (uint64_t i = first + warp_id() * job.parts;
             i < smaller<uint64_t>(count, first + step * ROWS_PER_WARP); i += step) {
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
    for_each_round(job.hits + uint64_t{blockIdx.x} * job.parts * job.k, query.hits,
                   [&](cg_hit hit, bool exists) {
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

    if (job.step == CG_SEARCH_SCORE)
        return launch<score<HALF>, SHARED_BYTES>(on, dim3(job.query_count, job.parts), THREADS,
                                                 job);
    return launch<select, SHARED_BYTES>(on, dim3(job.query_count), THREADS, job);
}

} // namespace
} // namespace cgrt

cudaError_t cg_launch_search_select(cg_launch on, const cg_search *job)
{
    return job->index.half ? cgrt::launch_step<true>(on, *job) : cgrt::launch_step<false>(on, *job);
}
