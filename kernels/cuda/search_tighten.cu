// Raises each query's threshold after a scan. Bound by latency, so nothing is sorted: the k-th best
// of any rows is a true threshold. The candidates are dealt out to warps like cards, each warp
// scores the one of its hand with the highest bound, and the k-th of those keys is found by
// halving.
#include "cuda/search_common.cuh"

namespace cgrt
{
namespace
{

constexpr uint32_t SAMPLE_WARPS = 4;

// An integer that orders as the float does; 0 is below every number.
DEVICE_INLINE uint32_t ordered(float value)
{
    const uint32_t bits = cg_float_bits(value);
    return isnan(value) ? 0 : (bits >> 31 ? ~bits : bits | 0x80000000U);
}

DEVICE_INLINE float unordered(uint32_t order)
{
    return cg_float_from_bits(order >> 31 ? order & 0x7FFFFFFFU : ~order);
}

DEVICE_INLINE bool has_all_candidates(const cg_search &job, const cg_query &query)
{
    return query.mode == CG_QUERY_FILTERED && query.candidates <= job.capacity &&
           query.rows == job.queries[0].rows;
}

template <bool HALF>
__global__ void __launch_bounds__(SAMPLE_WARPS *WARP_SIZE, 8)
    score_promising(const __grid_constant__ cg_search job)
{
    wait_for_previous_kernel();
    const uint32_t hands = CG_PROMISING(job.k);
    const uint32_t hand = blockIdx.x * SAMPLE_WARPS + warp_id();
    const cg_query &query = job.queries[blockIdx.y];
    if (hand >= hands || !has_all_candidates(job, query))
        return;
    const cg_candidate *candidates = job.candidates + uint64_t{blockIdx.y} * job.capacity;
    uint64_t best = 0;
#pragma unroll 4
    for (uint32_t i = hand + lane_id() * hands; i < query.candidates; i += WARP_SIZE * hands) {
        const cg_candidate candidate = candidates[i];
        best = larger(best, uint64_t{ordered(candidate.bound)} << 32 | candidate.slot);
    }
    best = warp_reduce(best, [](uint64_t a, uint64_t b) { return larger(a, b); });
    const uint32_t key =
        best >> 32 ? ordered(key_of<HALF>(job, blockIdx.y, static_cast<uint32_t>(best))) : 0;
    if (lane_id() == 0)
        job.promising[blockIdx.y * hands + hand] = key;
}

// For a warp. Gives 0 if fewer than k keys exist.
DEVICE_INLINE uint32_t kth_largest(const uint32_t *keys, uint32_t count, uint32_t k)
{
    uint32_t found = 0;
    for (uint32_t bit = 1U << 31; bit; bit >>= 1) {
        uint32_t reaching = 0;
        for (uint32_t i = lane_id(); i < count; i += WARP_SIZE)
            reaching += keys[i] >= (found | bit);
        if (__reduce_add_sync(FULL_MASK, reaching) >= k)
            found |= bit;
    }
    return found;
}

__global__ void __launch_bounds__(THREADS, 2) tighten(const __grid_constant__ cg_search job)
{
    __shared__ uint32_t keys[CG_PROMISING(CG_MAX_K)];
    __shared__ uint32_t kept;
    __shared__ float threshold;
    wait_for_previous_kernel();
    cg_query &query = job.queries[blockIdx.x];
    const uint32_t count = query.candidates;
    if (__syncthreads_or(!has_all_candidates(job, query))) {
        if (threadIdx.x == 0 && query.mode == CG_QUERY_FILTERED) {
            query.mode = CG_QUERY_FULL_SCAN;
            query.threshold = NAN;
        }
        return;
    }
    const uint32_t hands = CG_PROMISING(job.k);
    for (uint32_t i = threadIdx.x; i < hands; i += THREADS)
        keys[i] = job.promising[blockIdx.x * hands + i];
    __syncthreads();
    const uint32_t kth = warp_id() == 0 ? kth_largest(keys, hands, job.k) : 0;
    if (threadIdx.x == 0) {
        threshold = kth ? fmaxf(query.threshold, cg_threshold_for(unordered(kth), &query))
                        : query.threshold;
        query.threshold = threshold;
        kept = 0;
    }
    cg_candidate *candidates = job.candidates + uint64_t{blockIdx.x} * job.capacity;
    for_each_round(candidates, count, [&](cg_candidate candidate, bool exists) {
        if (exists && candidate.bound >= threshold)
            candidates[atomicAdd(&kept, 1)] = candidate;
    });
    __syncthreads();
    if (threadIdx.x == 0)
        query.candidates = kept;
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_search_tighten(cg_launch on, const cg_search *job)
{
    const dim3 grid(DIV_CEIL(CG_PROMISING(job->k), SAMPLE_WARPS), job->query_count);
    const cudaError_t status =
        job->index.half ? launch<score_promising<true>>(on, grid, SAMPLE_WARPS * WARP_SIZE, *job)
                        : launch<score_promising<false>>(on, grid, SAMPLE_WARPS * WARP_SIZE, *job);
    return status == cudaSuccess ? launch<tighten>(on, dim3(job->query_count), THREADS, *job)
                                 : status;
}
