// The public calls that find each query's best k rows.
#include "search/shared_scans.h"
#include "search/turns.h"

static const cgrt_search_desc search_defaults = {.k = 10, .query_ld = CGRT_AUTO};
static const cg_layout search_layout = {"cgrt_search_desc", sizeof search_defaults,
                                        &search_defaults};

void cgrt_search_desc_init(cgrt_search_desc *desc, uint64_t size)
{
    cg_sized_init(&search_layout, desc, size);
}

static cgrt_error *run_query(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *desc,
                             uint64_t *ids, float *scores, uint64_t *counts)
{
    cg_checked_query query;
    cg_outputs outputs;
    CG_TRY(cg_query_check(&query, index, stream, CG_TOP_K, desc));
    cg_top_k_outputs(&outputs, &query, (cg_results){ids, scores, counts});
    CG_TRY(cg_query_check_arrays(&query, outputs.arrays, outputs.count));
    return cg_search_in_turn(&query, &outputs);
}

cgrt_error *cgrt_index_query(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *desc,
                             uint64_t *ids, float *scores, uint64_t *counts)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    cg_turn_end(index->context);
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
