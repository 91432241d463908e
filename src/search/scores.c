// The scores of given rows.
#include "search/batch.h"
#include "search/filters.h"

#include <stdlib.h>

typedef struct scoring_call {
    cg_pass pass;
    cg_outputs outputs;
    uint64_t count;
    bool has_own_lists;
    bool each_space;
    // Those of every listed id, with a word of room before them.
    uint32_t *slots;
} scoring_call;

// Token spaces, and rows that the host must fetch, take one list at a time.
static bool takes_many_lists(const cg_pass *pass)
{
    const cg_checked_query *query = pass->query;
    bool fetches = false;
    for (uint32_t i = 0; i < query->part_count; i++)
        fetches |= cg_pass_part(pass, &query->parts[i]).home == CG_ROWS_PAGEABLE;
    return !cg_has_keyed_part(query) &&
           (!fetches || query->index->context->backend->shares_host_memory);
}

// The rows to score are a selection, so that token spaces score no others.
static cgrt_error *run_batch(scoring_call *s, uint64_t first, uint64_t queries)
{
    cg_pass *pass = &s->pass;
    cg_kernel_call *call = &pass->call;
    cg_selection rows = pass->selection;
    if (s->has_own_lists)
        CG_TRY(cg_select_listed(pass, s->slots + first * s->count, (uint32_t)(queries * s->count),
                                &rows));
    rows.most = (uint32_t)s->count;
    cg_score job = {.separately = s->each_space,
                    .slots = rows.slots,
                    .slots_ld = s->has_own_lists ? s->count : 0,
                    .count = s->count,
                    .scores = cg_outputs_target(&s->outputs, 0, first)};
    CG_TRY(cg_batch_load(pass, first, queries, rows, &job.scoring));
    return call->ops->index.score(call->queue, &job, &call->scratch);
}

static cgrt_error *run_batches(scoring_call *s)
{
    cg_pass *pass = &s->pass;
    CG_TRY(cg_pass_start(pass, 0));
    pass->selection.most = (uint32_t)s->count;
    if (!s->has_own_lists)
        CG_TRY(cg_select_listed(pass, s->slots, (uint32_t)s->count, &pass->selection));
    const uint64_t list_bytes = s->has_own_lists ? s->count * sizeof *s->slots : 0;
    const uint64_t batch =
        s->has_own_lists && !takes_many_lists(pass)
            ? 1
            : cg_batch_size(pass, s->count, cg_outputs_staged_bytes(&s->outputs) + list_bytes);
    CG_TRY(cg_outputs_prepare(&s->outputs, &pass->call, &pass->mailbox, batch));
    const unsigned kept = pass->call.taken_count;
    for (uint64_t first = 0; first < pass->query_count; first += batch) {
        const uint64_t queries = cg_min(pass->query_count - first, batch);
        CG_TRY(cg_scratch_release(&pass->call, kept, run_batch(s, first, queries)));
        CG_TRY(cg_outputs_deliver(&s->outputs, &pass->call, first, queries));
    }
    return NULL;
}

static cgrt_error *run(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *desc,
                       uint64_t count, const uint64_t *ids, float *scores)
{
    cg_checked_query query;
    CG_TRY(cg_query_check(&query, index, stream, CG_SCORES, desc));
    CG_TRY(cg_stream_refuse_capture(stream, "scoring ids"));
    if (count > CGRT_INDEX_MAX_ROWS)
        return cg_invalid("count is %" PRIu64 "; the most is %" PRIu64, count,
                          (uint64_t)CGRT_INDEX_MAX_ROWS);
    scoring_call s = {.count = count,
                      .has_own_lists = query.desc.flags & CGRT_QUERY_OWN_IDS,
                      .each_space = query.desc.flags & CGRT_QUERY_EACH_SPACE};
    cg_outputs_add(&s.outputs, &query, "scores", scores,
                   count * (s.each_space ? query.part_count : 1), sizeof *scores);
    CG_TRY(cg_query_check_arrays(&query, s.outputs.arrays, 1));
    const uint64_t listed = s.has_own_lists ? count * query.desc.query_count : count;
    CG_TRY(cg_query_check_list(&query, "ids", ids, listed));
    uint32_t *words = malloc((listed + 1) * sizeof *words);
    if (!words)
        return cg_error_no_host_memory();
    s.slots = words + 1;
    cgrt_error *error = cg_pass_open(&s.pass, &query, &s.outputs);
    if (s.each_space)
        cg_snapshot_find(s.pass.snapshot, listed, ids, s.slots);
    else if (!error)
        error = cg_pass_find(&s.pass, listed, ids, true, s.slots);
    if (!error && count && s.pass.query_count)
        error = run_batches(&s);
    error = cg_pass_close(&s.pass, error);
    free(words);
    return error;
}

cgrt_error *cgrt_index_score(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *desc,
                             uint64_t count, const uint64_t *ids, float *scores)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(index->context, run(index, stream, desc, count, ids, scores));
}
