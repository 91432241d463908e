// Each query's best k rows.
#include "search/pass.h"

enum { IDS, SCORES, COUNTS, OUTPUTS };

static const cgrt_search_desc search_defaults = {.k = 10, .query_ld = CGRT_AUTO};
static const cg_layout search_layout = {"cgrt_search_desc", sizeof search_defaults,
                                        &search_defaults};

void cgrt_search_desc_init(cgrt_search_desc *desc, uint64_t size)
{
    cg_sized_init(&search_layout, desc, size);
}

// Of each space's list. No list can be longer than the rows that are searched.
static uint64_t depth_of(const cg_pass *pass)
{
    const uint64_t depth = pass->query->desc.depth;
    return pass->call.reported ? cg_min(depth, cg_max(pass->selection.most, 1)) : depth;
}

uint64_t cg_top_k_batch(const cg_pass *pass, uint64_t extra_bytes)
{
    if (pass->query->desc.combination == CGRT_COMBINE_RANKS)
        extra_bytes += pass->query->part_count * cg_results_bytes(depth_of(pass));
    return cg_pass_batch(pass, extra_bytes);
}

static cgrt_error *search_and_fuse(cg_pass *pass, cg_search *job)
{
    const cg_checked_query *query = pass->query;
    cg_fuse_ranks fusion = {.list_count = query->part_count,
                            .query_count = job->scoring.query_count,
                            .depth = (uint32_t)depth_of(pass),
                            .k = job->k,
                            .rrf_k = query->desc.rrf_k,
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
    CG_TRY(cg_pass_search(pass, job));
    return pass->call.ops->index.fuse_ranks(pass->call.queue, &fusion, &pass->call.scratch);
}

cgrt_error *cg_top_k(cg_pass *pass, uint64_t first, uint64_t count, uint64_t k, cg_results results)
{
    const unsigned kept = pass->call.taken_count;
    cg_search job;
    CG_TRY(cg_pass_load_search(pass, first, count, &job));
    job.k = (uint32_t)k;
    job.results = results;
    return cg_scratch_release(&pass->call, kept,
                              pass->query->desc.combination == CGRT_COMBINE_RANKS
                                  ? search_and_fuse(pass, &job)
                                  : cg_pass_search(pass, &job));
}

static cgrt_error *run_batches(cg_pass *pass, const cg_array *outputs)
{
    CG_TRY(cg_pass_start(pass));
    const uint64_t k = pass->query->desc.k;
    const bool staged =
        outputs[IDS].pageable || outputs[SCORES].pageable || outputs[COUNTS].pageable;
    const uint64_t batch = cg_top_k_batch(pass, staged ? cg_results_bytes(k) : 0);
    cg_results spare = {0};
    if (staged)
        CG_TRY(cg_pass_take_results(pass, batch, k, &spare));
    void *const stand_ins[OUTPUTS] = {spare.ids, spare.scores, spare.counts};
    for (uint64_t first = 0; first < pass->query_count; first += batch) {
        const uint64_t count = cg_min(pass->query_count - first, batch);
        void *targets[OUTPUTS];
        for (unsigned i = 0; i < OUTPUTS; i++)
            targets[i] = outputs[i].pageable ? stand_ins[i] : cg_output_row(&outputs[i], first);
        CG_TRY(cg_top_k(pass, first, count, k,
                        (cg_results){targets[IDS], targets[SCORES], targets[COUNTS]}));
        CG_TRY(cg_pass_deliver(pass, outputs, stand_ins, OUTPUTS, first, count));
    }
    return NULL;
}

static cgrt_error *run_query(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *desc,
                             uint64_t *ids, float *scores, uint64_t *counts)
{
    cg_checked_query query;
    CG_TRY(cg_query_check(&query, index, stream, CG_TOP_K, desc));
    cg_array outputs[OUTPUTS] = {
        cg_output_array(&query, "ids", ids, query.desc.k, sizeof *ids),
        cg_output_array(&query, "scores", scores, query.desc.k, sizeof *scores),
        cg_output_array(&query, "counts", counts, 1, sizeof *counts)};
    outputs[COUNTS].optional = true;
    CG_TRY(cg_query_check_arrays(&query, outputs, OUTPUTS));
    if (!query.desc.query_count)
        return NULL;
    cg_pass pass;
    cgrt_error *error = cg_pass_open(&pass, &query, 0, NULL);
    return cg_pass_close(&pass, error ? error : run_batches(&pass, outputs));
}

cgrt_error *cgrt_index_query(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *desc,
                             uint64_t *ids, float *scores, uint64_t *counts)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(index->context, run_query(index, stream, desc, ids, scores, counts));
}

static cgrt_error *run_search(cgrt_index *index, cgrt_stream *stream,
                              const cgrt_search_desc *theirs, const void *queries, uint64_t *ids,
                              float *scores, uint64_t *counts)
{
    cgrt_search_desc search;
    CG_TRY(cg_sized_read(&search_layout, theirs, &search));
    CG_TRY(cg_check_f32(search.dtype, search.flags));
    CG_TRY(cg_check_host_ids(index->context, "candidate_ids", search.candidate_ids,
                             search.candidate_count));
    const cgrt_space_queries space = {
        .struct_size = sizeof space, .values = queries, .ld = search.query_ld, .weight = 1};
    const cgrt_query_desc desc = {.struct_size = sizeof desc,
                                  .query_count = search.query_count,
                                  .k = search.k,
                                  .spaces = &space,
                                  .space_count = 1,
                                  .among_ids = search.candidate_ids,
                                  .among_count = search.candidate_count};
    return run_query(index, stream, &desc, ids, scores, counts);
}

cgrt_error *cgrt_index_search(cgrt_index *index, cgrt_stream *stream, const cgrt_search_desc *desc,
                              const void *queries, uint64_t *ids, float *scores, uint64_t *counts)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(index->context, run_search(index, stream, desc, queries, ids, scores, counts));
}
