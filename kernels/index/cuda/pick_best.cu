// The best rows of a token space that is searched alone, whose keys are all known. Bound by
// latency, so it is one launch where a search has three. A block owns a query. The k-th of its
// threads' best keys is a floor that little more than k rows reach.
#include "index/cuda/best.cuh"
#include "index/cuda/max_sim_launch.h"

namespace cgrt::tokens
{
namespace
{

constexpr unsigned THREADS = 1024;
// More rows are worth more blocks.
constexpr uint32_t MOST_ROWS = 64 * THREADS;

struct Keys {
    const cg_search &job;
    const uint32_t *live;
    const float *given;
    uint32_t own_slot;

    DEVICE_INLINE uint32_t slot(uint32_t place) const
    {
        return cg_slot_in(job.selection, place);
    }

    // NaN for a row that is no hit.
    DEVICE_INLINE float at(uint32_t place) const
    {
        const uint32_t found = slot(place);
        const float key = given[found];
        const bool is_hit = cg_is_live(live, found) && found != own_slot && key != -INFINITY &&
                            cg_is_wanted(job.masks, blockIdx.x, found);
        return is_hit ? static_cast<float>(job.scoring.parts[0].weight * key) : NAN;
    }
};

__global__ void __launch_bounds__(THREADS, 1) pick(const __grid_constant__ cg_search job)
{
    __shared__ cg_hit hits[CG_LARGE_BLOCK_HITS];
    wait_for_previous_kernel();
    const cg_index_view &view = **job.scoring.view;
    const cg_part &part = job.scoring.parts[0];
    const uint32_t query = blockIdx.x;
    const bool is_finite = cg_given_status(&part, query) != CG_QUERY_FAULTY;
    const bool blank = job.separately && cg_given_status(&part, query) == CG_QUERY_BLANK;
    const uint32_t listed = cg_places_in(job.selection, job.slots);
    const uint32_t places = is_finite && !blank ? listed : 0;
    const Keys keys = {job, view.live, part.given_keys + uint64_t{query} * job.slots,
                       job.own_slots ? job.own_slots[query] : CG_NO_SLOT};
    float own_best = NAN;
#pragma unroll 5
    for (uint32_t place = threadIdx.x; place < places; place += THREADS)
        own_best = fmaxf(own_best, keys.at(place));
    const float floor =
        fmaxf(job.least_key, kth_largest(THREADS, job.k, [&](uint32_t) { return own_best; }));

    Best best(hits, job.k, floor);
    for (uint32_t place = own_best >= floor ? threadIdx.x : places;; place += THREADS) {
        while (place < places && !(keys.at(place) >= floor))
            place += THREADS;
        if (!__syncthreads_or(place < places))
            break;
        best.offer(place < places ? cg_hit{view.ids[keys.slot(place)], keys.at(place)}
                                  : cg_hit{0, NAN});
    }
    best.write(job.results, query, is_finite, job.scoring.as_distances);
    if (threadIdx.x != 0)
        return;
    const unsigned long long searched = job.selection.slots ? listed : view.live_count;
    atomicAdd(&job.counters->queries[CG_PLAN_DIRECT], 1);
    atomicAdd(&job.counters->rows[CG_STAGE_SEARCHED], searched);
    atomicAdd(&job.counters->rows[CG_STAGE_KEPT], searched);
}

} // namespace
} // namespace cgrt::tokens

using namespace cgrt;
using namespace cgrt::tokens;

bool cg_can_pick_best(const cg_search *job)
{
    return job->scoring.part_count == 1 && job->scoring.parts[0].given_keys && job->k &&
           cg_hit_room(job->k, THREADS) <= CG_LARGE_BLOCK_HITS &&
           (job->selection.slots ? job->selection.most : job->slots) <= MOST_ROWS;
}

cudaError_t cg_launch_pick_best(cg_launch on, const cg_search *job)
{
    return launch<pick>(on, dim3(job->scoring.query_count), THREADS, *job);
}
