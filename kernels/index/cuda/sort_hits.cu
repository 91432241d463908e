// Sorts many lists of hits at once, however long. Bound by latency. Each block sorts a run, which
// may hold several lists or a part of one. Then each hit finds its rank by a binary search in its
// list's other runs. No id is in a list twice, so no two hits get one rank.
#include "index/cuda/long_lists.cuh"
#include "index/cuda/routes.h"

#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_scan.cuh>

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = 256;
constexpr uint32_t RUN = CG_SORTED_RUN;
constexpr unsigned SORTING_THREADS = 1024;
constexpr uint32_t OWN_HITS = RUN / SORTING_THREADS;
// So many runs become one in a pass.
constexpr uint32_t MERGED_RUNS = 32;

struct Span {
    uint64_t first;
    uint64_t end;
};

DEVICE_INLINE uint64_t thread_number()
{
    return uint64_t{blockIdx.x} * THREADS + threadIdx.x;
}

// Sorts the first `count` by query, and then best first.
DEVICE_INLINE void sort_run(cg_hit *run, uint32_t count, bool by_query)
{
    using Sort = cub::BlockMergeSort<cg_hit, SORTING_THREADS, OWN_HITS>;
    __shared__ Sort::TempStorage storage;
    cg_hit own[OWN_HITS];
#pragma unroll
    for (uint32_t i = 0; i < OWN_HITS; i++) {
        const uint32_t place = i * SORTING_THREADS + threadIdx.x;
        own[i] = place < count ? run[place] : cg_hit{CG_NO_ID, -INFINITY, UINT32_MAX};
        own[i].query = by_query ? own[i].query : 0;
    }
    Sort(storage).Sort(own, [](const cg_hit &a, const cg_hit &b) {
        return a.query != b.query ? a.query < b.query : cg_is_better(a, b);
    });
#pragma unroll
    for (uint32_t i = 0; i < OWN_HITS; i++)
        if (threadIdx.x * OWN_HITS + i < count)
            run[threadIdx.x * OWN_HITS + i] = own[i];
}

// How many hits of the span beat the one at `place`. Sorted runs begin at multiples of `run`.
DEVICE_INLINE uint64_t rank_in(const cg_hit *hits, Span span, uint64_t run, uint64_t place)
{
    const cg_hit own = hits[place];
    uint64_t rank = 0;
    for (uint64_t first = span.first, end = 0; first < span.end; first = end) {
        end = smaller((first | (run - 1)) + 1, span.end);
        const bool is_own = place >= first && place < end;
        uint64_t low = is_own ? place : first;
        for (uint64_t high = is_own ? place : end; low < high;) {
            const uint64_t middle = (low + high) / 2;
            if (cg_is_better(hits[middle], own))
                low = middle + 1;
            else
                high = middle;
        }
        rank += low - first;
    }
    return rank;
}

// In both kernels, lists go by blockIdx.y.
__global__ void __launch_bounds__(SORTING_THREADS, 1) sort_long_runs(const LongLists lists)
{
    wait_for_previous_kernel();
    const uint32_t count = lists.counts[blockIdx.y];
    const uint32_t first = blockIdx.x * RUN;
    if (count != LongLists::FAULTY && first < count)
        sort_run(lists.hits + uint64_t{blockIdx.y} * lists.stride + first,
                 smaller(count - first, RUN), false);
}

__global__ void __launch_bounds__(THREADS) write_long_lists(const LongLists lists)
{
    wait_for_previous_kernel();
    const bool faulty = lists.counts[blockIdx.y] == LongLists::FAULTY;
    const uint32_t count = faulty ? 0 : lists.counts[blockIdx.y];
    const cg_hit *hits = lists.hits + uint64_t{blockIdx.y} * lists.stride;
    const uint64_t number = lists.number_in_results(blockIdx.y);
    const uint64_t place = thread_number();
    if (place == 0 && lists.results.counts)
        lists.results.counts[number] = smaller(count, lists.k);
    const uint64_t rank = place < count ? rank_in(hits, {0, count}, RUN, place) : place;
    if (rank >= lists.k)
        return;
    const cg_hit hit = place < count ? hits[place] : cg_hit{CG_NO_ID, faulty ? NAN : -INFINITY};
    lists.results.ids[number * lists.k + rank] = hit.id;
    lists.results.scores[number * lists.k + rank] = cg_score_of(hit.key, lists.as_distances);
}

DEVICE_INLINE Span list_of(const cg_order_hits &job, uint32_t query)
{
    return {query ? job.ends[query - 1] : 0, job.ends[query]};
}

// Leaves each query's count as its end, and each hit's place in its list as its id.
__global__ void __launch_bounds__(THREADS) count_hits(const cg_order_hits job)
{
    wait_for_previous_kernel();
    const uint64_t place = thread_number();
    const uint32_t query = place < job.count ? job.hits[place].query : UINT32_MAX;
    const uint32_t lanes = __match_any_sync(FULL_MASK, query);
    const int leader = __ffs(static_cast<int>(lanes)) - 1;
    unsigned long long first = 0;
    if (lane_id() == leader && place < job.count)
        first = atomicAdd(reinterpret_cast<unsigned long long *>(job.ends + query), __popc(lanes));
    first = __shfl_sync(FULL_MASK, first, leader);
    if (place < job.count)
        job.ids[place] = first + __popc(lanes & ((1U << lane_id()) - 1));
}

__global__ void __launch_bounds__(THREADS) add_up_counts(const cg_order_hits job)
{
    using Scan = cub::BlockScan<uint64_t, THREADS>;
    __shared__ Scan::TempStorage storage;
    wait_for_previous_kernel();
    uint64_t before = 0;
    for (uint32_t first = 0; first < job.query_count; first += THREADS) {
        const uint32_t query = first + threadIdx.x;
        uint64_t end = query < job.query_count ? job.ends[query] : 0;
        uint64_t total = 0;
        Scan(storage).InclusiveSum(end, end, total);
        if (query < job.query_count)
            job.ends[query] = before + end;
        before += total;
        __syncthreads();
    }
}

__global__ void __launch_bounds__(THREADS) group_hits(const cg_order_hits job, cg_hit *const to)
{
    wait_for_previous_kernel();
    if (const uint64_t place = thread_number(); place < job.count)
        to[list_of(job, job.hits[place].query).first + job.ids[place]] = job.hits[place];
}

__global__ void __launch_bounds__(SORTING_THREADS, 1) sort_pooled_runs(const cg_order_hits job)
{
    wait_for_previous_kernel();
    const uint32_t first = blockIdx.x * RUN;
    sort_run(job.hits + first, smaller(job.count - first, RUN), true);
}

// Into longer runs or, with no `to`, into the results.
__global__ void __launch_bounds__(THREADS)
    merge_runs(const cg_order_hits job, const uint64_t run, cg_hit *const to)
{
    wait_for_previous_kernel();
    const uint64_t place = thread_number();
    if (place >= job.count)
        return;
    const cg_hit hit = job.hits[place];
    Span span = list_of(job, hit.query);
    if (to) {
        const uint64_t first = place & ~(run * MERGED_RUNS - 1);
        span = {larger(span.first, first), smaller(span.end, first + run * MERGED_RUNS)};
    }
    const uint64_t at = span.first + rank_in(job.hits, span, run, place);
    if (to) {
        to[at] = hit;
    } else {
        job.ids[at] = hit.id;
        job.scores[at] = cg_score_of(hit.key, job.as_distances);
    }
}

} // namespace

cudaError_t launch_sort(cg_launch on, const LongLists &lists)
{
    const uint32_t count = lists.groups * lists.queries;
    const cudaError_t status =
        launch<sort_long_runs>(on, dim3(lists.stride / RUN, count), SORTING_THREADS, lists);
    return status
               ? status
               : launch<write_long_lists>(on, dim3(lists.stride / THREADS, count), THREADS, lists);
}

} // namespace cgrt

using namespace cgrt;

uint64_t cg_order_hits_scratch(const cg_order_hits *job)
{
    return job->count * sizeof(cg_hit);
}

cudaError_t cg_launch_order_hits(cg_launch on, const cg_order_hits *asked, void *scratch)
{
    cg_order_hits job = *asked;
    auto *spare = static_cast<cg_hit *>(scratch);
    const auto take_turns = [&] {
        cg_hit *const written = spare;
        spare = job.hits;
        job.hits = written;
    };
    const dim3 grid(DIV_CEIL(uint64_t{job.count}, THREADS));
    cudaError_t status =
        cudaMemsetAsync(job.ends, 0, job.query_count * sizeof *job.ends, on.stream);
    status = status ? status : launch<count_hits>(on, grid, THREADS, job);
    status = status ? status : launch<add_up_counts>(on, dim3(1), THREADS, job);
    status = status ? status : launch<group_hits>(on, grid, THREADS, job, spare);
    take_turns();
    status = status ? status
                    : launch<sort_pooled_runs>(on, dim3(DIV_CEIL(uint64_t{job.count}, RUN)),
                                               SORTING_THREADS, job);
    uint64_t run = RUN;
    for (; run * MERGED_RUNS < job.longest && !status; run *= MERGED_RUNS) {
        status = launch<merge_runs>(on, grid, THREADS, job, run, spare);
        take_turns();
    }
    return status ? status
                  : launch<merge_runs>(on, grid, THREADS, job, run, static_cast<cg_hit *>(nullptr));
}
