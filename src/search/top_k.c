#include "search/top_k.h"

#include "search/filters.h"
#include "search/groups.h"
#include "search/stream_order.h"

#include <string.h>

// Of each space's list. No list can be longer than the rows that are searched.
static uint64_t depth_of(const cg_pass *pass)
{
    const uint64_t depth = pass->query->desc.depth;
    return pass->call.reported ? cg_min(depth, cg_max(pass->selection.most, 1)) : depth;
}

uint64_t cg_top_k_batch(const cg_pass *pass, uint64_t extra_bytes)
{
    const cg_checked_query *query = pass->query;
    if (query->desc.combination != CGRT_COMBINE_RANKS)
        return cg_batch_size(pass, query->desc.k, extra_bytes);
    return cg_batch_size(pass, depth_of(pass),
                         extra_bytes + query->part_count * cg_results_bytes(depth_of(pass)));
}

static bool lacks_rows(const cg_pass *pass, const cg_part *part)
{
    return cg_pass_rows_in(pass, part->space) < pass->view->live_count;
}

// Fills in the lists of these parts, which are one that lacks rows or any that lack none.
static cgrt_error *search_run(cg_pass *pass, const cg_search *all, uint32_t first, uint32_t end)
{
    const cg_part *parts = all->scoring.parts + first;
    const uint64_t lists = (uint64_t)first * all->scoring.query_count;
    cg_search job = *all;
    job.scoring.part_count = end - first;
    memcpy(job.scoring.parts, parts, (end - first) * sizeof *parts);
    job.results = (cg_results){all->results.ids + lists * all->k,
                               all->results.scores + lists * all->k, all->results.counts + lists};
    if (lacks_rows(pass, parts)) {
        cg_test_list tests;
        tests.count = 0;
        cg_add_presence_test(&tests, 1U << parts->space);
        CG_TRY(cg_narrow(pass, &tests, (cg_masks){0}, cg_pass_rows_in(pass, parts->space),
                         &job.selection));
    }
    return cg_batch_search(pass, &job);
}

static cgrt_error *search_each_part(cg_pass *pass, const cg_search *job)
{
    const cg_part *parts = job->scoring.parts;
    const uint32_t count = job->scoring.part_count;
    const unsigned kept = pass->call.taken_count;
    for (uint32_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && !lacks_rows(pass, &parts[first]) && !lacks_rows(pass, &parts[end]))
            end++;
        CG_TRY(cg_scratch_release(&pass->call, kept, search_run(pass, job, first, end)));
    }
    return NULL;
}

static cgrt_error *search_and_fuse(cg_pass *pass, cg_search *job)
{
    const cg_checked_query *query = pass->query;
    cg_fuse_ranks fusion = {.list_count = query->part_count,
                            .query_count = job->scoring.query_count,
                            .depth = (uint32_t)depth_of(pass),
                            .k = job->k,
                            .rrf_k = query->desc.rrf_k,
                            .seed = cg_random_seed(),
                            .skips_faulty_lists = query->stored,
                            .least_key = query->least_key,
                            .results = job->results};
    for (uint32_t i = 0; i < query->part_count; i++) {
        fusion.weights[i] = query->parts[i].weight;
        job->scoring.parts[i].weight = 1;
    }
    CG_TRY(cg_pass_take_results(pass, (uint64_t)fusion.list_count * fusion.query_count,
                                fusion.depth, &fusion.lists));
    job->separately = true;
    job->least_key = -INFINITY;
    job->k = fusion.depth;
    job->results = fusion.lists;
    CG_TRY(search_each_part(pass, job));
    return pass->call.ops->index.fuse_ranks(pass->call.queue, &fusion, &pass->call.scratch);
}

cgrt_error *cg_top_k(cg_pass *pass, uint64_t first, uint64_t count, uint64_t k, cg_results results)
{
    const unsigned kept = pass->call.taken_count;
    cg_search job;
    CG_TRY(cg_batch_load_search(pass, first, count, &job));
    job.k = (uint32_t)k;
    job.results = results;
    return cg_scratch_release(&pass->call, kept,
                              pass->query->desc.combination == CGRT_COMBINE_RANKS
                                  ? search_and_fuse(pass, &job)
                                  : cg_batch_search(pass, &job));
}

void cg_top_k_outputs(cg_outputs *outputs, const cg_checked_query *query, cg_results arrays)
{
    *outputs = (cg_outputs){0};
    cg_outputs_add(outputs, query, "ids", arrays.ids, query->desc.k, sizeof *arrays.ids);
    cg_outputs_add(outputs, query, "scores", arrays.scores, query->desc.k, sizeof *arrays.scores);
    cg_outputs_add(outputs, query, "counts", arrays.counts, 1, sizeof *arrays.counts)->optional =
        true;
}

static cgrt_error *run_batches(cg_pass *pass, cg_outputs *outputs)
{
    const uint64_t k = pass->query->desc.k;
    cgrt_stream *stream = pass->query->stream;
    // A call with results on the device must not wait for its stream's earlier work.
    const bool counts_rows =
        pass->query_count >= CG_WORTH_COUNTING && cg_pass_is_filtered(pass) &&
        (cg_outputs_staged_bytes(outputs) ||
         (cg_is_gpu(stream->context) && !cg_stream_capture(stream) && cg_stream_is_idle(stream)));
    CG_TRY(cg_pass_start(pass, k));
    if (counts_rows && !pass->one_launch)
        CG_TRY(cg_pass_count_rows(pass));
    const uint64_t batch = cg_top_k_batch(pass, cg_outputs_staged_bytes(outputs));
    CG_TRY(cg_outputs_prepare(outputs, &pass->call, &pass->mailbox, batch));
    // Results say nothing of what other threads have queued, so the stream must be the call's own.
    pass->watches_outputs =
        pass->one_launch && pass->query->stream->hidden && cg_outputs_blank(outputs);
    for (uint64_t first = 0; first < pass->query_count; first += batch) {
        const uint64_t count = cg_min(pass->query_count - first, batch);
        const cg_results targets = {cg_outputs_target(outputs, CG_HIT_IDS, first),
                                    cg_outputs_target(outputs, CG_HIT_SCORES, first),
                                    cg_outputs_target(outputs, CG_HIT_COUNTS, first)};
        CG_TRY(cg_top_k(pass, first, count, k, targets));
        CG_TRY(cg_outputs_deliver(outputs, &pass->call, first, count));
    }
    return NULL;
}

cgrt_error *cg_top_k_run(const cg_checked_query *query, cg_outputs *outputs)
{
    if (!query->desc.query_count)
        return NULL;
    if (query->desc.group_by)
        return cg_search_groups(query, outputs);
    cg_pass pass;
    cgrt_error *error = cg_pass_open(&pass, query, outputs);
    return cg_pass_close(&pass, error ? error : run_batches(&pass, outputs));
}
