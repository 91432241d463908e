// The CUDA backend's index operations: they take scratch, and put launches on a stream.
#include "backend/cuda/search_pageable.h"
#include "index/cuda/basis_launch.h"
#include "index/cuda/max_sim_launch.h"
#include "index/cuda/plan.h"
#include "index/cuda/routes.h"
#include "index/cuda/sparse_launch.h"

#define DEFINE_OPERATION(name, action)                                      \
    static cgrt_error *name(cg_queue *queue, const cg_##name *job)          \
    {                                                                       \
        return CG_CUDA(cg_launch_##name(cg_launch_on(queue), job), action); \
    }

DEFINE_OPERATION(edit_rows, "editing the index")
DEFINE_OPERATION(train, "finding the rows' mean")
DEFINE_OPERATION(encode, "encoding rows")
DEFINE_OPERATION(centre_rows, "centring rows")
DEFINE_OPERATION(edit_axes, "finding the rows' axes")
DEFINE_OPERATION(fill_set, "filling a set")
DEFINE_OPERATION(make_masks, "testing each query's filter")
DEFINE_OPERATION(filter, "filtering rows")
DEFINE_OPERATION(build_postings, "sorting terms")

static cgrt_error *place(cg_search_plan *plan, cg_scratch *scratch)
{
    void *memory = NULL;
    CG_TRY(scratch->take(scratch, plan->scratch_bytes, &memory));
    cg_place_search(plan, memory);
    return NULL;
}

static cgrt_error *take(cg_scratch *scratch, cg_route_memory *memory)
{
    if (memory->scratch_bytes)
        CG_TRY(scratch->take(scratch, memory->scratch_bytes, &memory->scratch));
    return memory->zeroed_bytes
               ? scratch->take_zeroed(scratch, memory->zeroed_bytes, &memory->zeroed)
               : NULL;
}

static bool fits_one_launch(cg_queue *queue, const cg_search_size *size)
{
    const cg_gpu *gpu = cg_launch_in_partition(queue).gpu;
    return cg_fits_one_launch(gpu, size) && !cg_route_beats_one_launch(gpu, size);
}

static cgrt_error *search_in_one_launch(cg_queue *queue, const cg_search *job, cg_scratch *scratch)
{
    const cg_launch on = cg_launch_in_partition(queue);
    cg_one_launch_plan plan = cg_plan_one_launch(on.gpu, job);
    if (plan.blocks > 1 || cg_most_basis_rows(job, job->scoring.parts))
        CG_TRY(scratch->take(scratch, plan.scratch_bytes, &plan.scratch));
    if (plan.blocks > 1)
        CG_TRY(scratch->take_zeroed(scratch, plan.zeroed_bytes, &plan.zeroed));
    return CG_CUDA(cg_launch_whole_search(on, job, &plan), "searching the index");
}

static cgrt_error *take_route(cg_launch on, const cg_route *route, const cg_search *job,
                              cg_scratch *scratch)
{
    cg_route_memory memory = route->needs(on.gpu, job);
    CG_TRY(take(scratch, &memory));
    return CG_CUDA(route->launch(on, job, memory), "searching the rows");
}

static bool is_best_in_place(cg_queue *queue, const cg_search *job)
{
    return cg_choose_route(cg_launch_in_partition(queue).gpu, job) != NULL;
}

static cgrt_error *search_in_place(cg_queue *queue, const cg_search *job, const void *rows,
                                   uint32_t *doubt, cg_scratch *scratch)
{
    const cg_launch on = cg_launch_in_partition(queue);
    cg_search own = *job;
    own.callers_rows = rows;
    own.bad_row = doubt;
    return take_route(on, cg_choose_route(on.gpu, job), &own, scratch);
}

static cgrt_error *search(cg_queue *queue, cgrt_kernel_path path, const cg_search *job,
                          cg_scratch *scratch)
{
    if (job->one_launch)
        return search_in_one_launch(queue, job, scratch);
    if (cg_has_pageable_rows(&job->scoring))
        return cg_search_pageable(queue, path, job, scratch);
    const cg_launch on = cg_launch_in_partition(queue);
    const cg_route *route = cg_choose_route(on.gpu, job);
    if (route)
        return take_route(on, route, job, scratch);
    cg_search_plan plan =
        cg_plan_search(&cg_cuda_of(queue)->gpu, path, job, true, CG_MAX_QUERIES, CG_SEARCH_SCRATCH);
    cg_expect_easy_data(&plan, cg_cuda_of(queue)->wary_searches);
    CG_TRY(place(&plan, scratch));
    for (uint32_t first = 0; first < plan.batch.all_queries; first += plan.batch.queries) {
        cg_batch batch;
        CG_TRY(CG_CUDA(cg_prune_batch(cg_launch_in_partition(queue), &plan, first, &batch),
                       "scanning the index"));
        CG_TRY(CG_CUDA(cg_launch_finish(cg_launch_in_partition(queue), &batch),
                       "scoring the candidates"));
    }
    return NULL;
}

static cgrt_error *score(cg_queue *queue, const cg_score *job, cg_scratch *scratch)
{
    if (cg_has_pageable_rows(&job->scoring))
        return cg_score_pageable(queue, job, scratch);
    const cg_launch on = cg_launch_in_partition(queue);
    if (cg_can_give_all_scores(on.gpu, job)) {
        void *memory = NULL;
        CG_TRY(scratch->take(scratch, cg_all_scores_scratch(on.gpu, job), &memory));
        return CG_CUDA(cg_launch_all_scores(on, job, memory), "scoring rows");
    }
    const cg_search queries = cg_search_for_scores(job);
    cg_search_plan plan = cg_plan_search(&cg_cuda_of(queue)->gpu, CGRT_KERNEL_PATH_PORTABLE,
                                         &queries, false, CG_MAX_QUERIES, CG_SEARCH_SCRATCH);
    CG_TRY(place(&plan, scratch));
    for (uint32_t first = 0; first < plan.batch.all_queries; first += plan.batch.queries) {
        const cg_listed_scores list = {.slots = job->slots + first * job->slots_ld,
                                       .slots_ld = job->slots_ld,
                                       .count = job->count,
                                       .scores =
                                           job->scores + first * job->count * cg_score_groups(job),
                                       .ld = job->count,
                                       .separately = job->separately};
        cg_batch batch;
        CG_TRY(CG_CUDA(cg_prune_batch(cg_launch_in_partition(queue), &plan, first, &batch),
                       "preparing the queries"));
        CG_TRY(
            CG_CUDA(cg_launch_score(cg_launch_in_partition(queue), &batch, &list), "scoring rows"));
    }
    return NULL;
}

static cgrt_error *fuse_ranks(cg_queue *queue, const cg_fuse_ranks *job, cg_scratch *scratch)
{
    const cg_launch on = cg_launch_in_partition(queue);
    cg_route_memory memory = cg_fuse_ranks_needs(on.gpu, job);
    CG_TRY(take(scratch, &memory));
    return CG_CUDA(cg_launch_fuse_ranks(on, job, memory), "fusing ranks");
}

static cgrt_error *order_hits(cg_queue *queue, const cg_order_hits *job, cg_scratch *scratch)
{
    void *memory = NULL;
    CG_TRY(scratch->take(scratch, cg_order_hits_scratch(job), &memory));
    return CG_CUDA(cg_launch_order_hits(cg_launch_on(queue), job, memory), "sorting hits");
}

static cgrt_error *max_sim(cg_queue *queue, const cg_max_sim *job, cg_scratch *scratch)
{
    void *memory = NULL;
    CG_TRY(scratch->take(scratch, cg_max_sim_scratch(job), &memory));
    return CG_CUDA(cg_launch_max_sim(cg_launch_on(queue), job, memory), "scoring tokens");
}

static cgrt_error *score_terms(cg_queue *queue, const cg_score_terms *job, cg_scratch *scratch)
{
    void *slots = NULL;
    void *counters = NULL;
    if (cg_postings_pay(job, job->selection.most)) {
        CG_TRY(scratch->take(scratch, job->rows.slots * sizeof(uint32_t), &slots));
        CG_TRY(scratch->take_zeroed(scratch, 2 * sizeof(uint32_t), &counters));
    }
    const cg_newer_rows newer = {slots, counters};
    return CG_CUDA(cg_launch_score_terms(cg_launch_on(queue), job, newer), "scoring terms");
}

static uint64_t self_join_scratch(cgrt_kernel_path path, const cg_self_join *job)
{
    // With few rows, or few for each hit, a product in float64 is quicker.
    const bool can = path == CGRT_KERNEL_PATH_HOPPER && job->k <= CG_JOIN_MAX_K &&
                     job->count >= cg_max(2048, 64 * (uint64_t)job->k);
    // Searches multiply every pair twice, but in int8, and with steep axes only half of it.
    const bool searches_win = job->has_steep_axes && job->shape.dim > 512 && job->k < 32 &&
                              job->home == CG_ROWS_ON_DEVICE &&
                              (uint64_t)job->count * job->shape.dim > 400000000;
    return can && !searches_win ? cg_self_join_scratch(job) : 0;
}

static cgrt_error *self_join_step(cg_queue *queue, cg_self_join *job)
{
    return CG_CUDA(cg_launch_self_join_step(cg_launch_on(queue), job), "linking rows");
}

static const cg_self_join_ops self_join = {self_join_scratch, self_join_step};

const cg_index_ops cg_cuda_index_ops = {
    .edit_rows = edit_rows,
    .code_layout = cg_cuda_code_layout,
    .train = train,
    .encode = encode,
    .centre_rows = centre_rows,
    .edit_axes = edit_axes,
    .fill_set = fill_set,
    .make_masks = make_masks,
    .filter = filter,
    .fits_one_launch = fits_one_launch,
    .search = search,
    .score = score,
    .is_best_in_place = is_best_in_place,
    .search_in_place = search_in_place,
    .fuse_ranks = fuse_ranks,
    .order_hits = order_hits,
    .max_sim = max_sim,
    .build_postings = build_postings,
    .score_terms = score_terms,
    .self_join = &self_join,
};
