// The best rows of a space that is searched alone, and whose keys are all given.
#include "index/cuda/pick.cuh"

namespace cgrt
{
namespace
{

constexpr uint64_t MOST_SCRATCH = uint64_t{128} << 20;

struct Batch {
    cg_search job;
    uint32_t first_query;
};

struct GivenKeys : SureKeys {
    const cg_search &job;
    const cg_index_view &view;
    const uint32_t query;
    const uint32_t own_slot;
    uint32_t count;
    bool is_finite;

    DEVICE_INLINE GivenKeys(const Batch &batch, uint32_t, uint32_t in_batch)
        : job(batch.job), view(**job.scoring.view), query(batch.first_query + in_batch),
          own_slot(job.own_slots ? job.own_slots[query] : CG_NO_SLOT)
    {
        const uint32_t status = cg_given_status(job.scoring.parts, query);
        const uint32_t places = cg_places_in(job.selection, job.slots);
        is_finite = status != CG_QUERY_FAULTY;
        count = is_finite && !(job.separately && status == CG_QUERY_BLANK) ? places : 0;
        if (threadIdx.x || blockIdx.y)
            return;
        const unsigned long long searched = job.selection.slots ? places : view.live_count;
        atomicAdd(&job.counters->queries[CG_PLAN_DIRECT], 1);
        atomicAdd(&job.counters->rows[CG_STAGE_SEARCHED], searched);
        atomicAdd(&job.counters->rows[CG_STAGE_KEPT], searched);
    }

    DEVICE_INLINE float key(uint32_t place) const
    {
        const cg_part &part = job.scoring.parts[0];
        const uint32_t slot = cg_slot_in(job.selection, place);
        const float given = part.given_keys[uint64_t{query} * job.slots + slot];
        const bool is_hit = cg_is_live(view.live, slot) & (slot != own_slot) &
                            (given != -INFINITY) & cg_is_wanted(job.masks, query, slot);
        if (!is_hit)
            return NAN;
        return part.weight == 1 ? given : static_cast<float>(part.weight * given);
    }

    DEVICE_INLINE uint64_t id(uint32_t place) const
    {
        return view.ids[cg_slot_in(job.selection, place)];
    }
};

Pick lay_out(const cg_gpu &gpu, const cg_search &job, cg_route_memory &memory)
{
    const uint64_t fitting = MOST_SCRATCH / (pick_bytes_for(job.k) + 1);
    Pick pick = pick_for(gpu, job, smaller<uint64_t>(job.scoring.query_count, fitting));
    cg_arena arena = cg_arena_at(memory.scratch, sizeof(cg_hit));
    memory.zeroed_bytes = pick.lay_out(arena, memory.zeroed);
    memory.scratch_bytes = arena.used;
    return pick;
}

cg_route_memory needs(const cg_gpu *gpu, const cg_search *job)
{
    cg_route_memory memory = {};
    lay_out(*gpu, *job, memory);
    return memory;
}

cudaError_t run(cg_launch on, const cg_search *job, cg_route_memory memory)
{
    const Pick pick = lay_out(*on.gpu, *job, memory);
    const uint32_t all = job->scoring.query_count;
    cudaError_t status = cudaSuccess;
    for (uint32_t first = 0; first < all && !status; first += pick.lists.queries)
        status = launch_pick<GivenKeys>(on, pick, first, smaller(all - first, pick.lists.queries),
                                        Batch{*job, first});
    return status;
}

} // namespace
} // namespace cgrt

const cg_route cg_given_keys_route = {cgrt::needs, cgrt::run};
