// The scores of given rows.
#include "search/pass.h"

// The rows to score become the pass's selection, so that token spaces score no others.
static cgrt_error *select_slots(cg_pass *pass, uint32_t count)
{
    const uint32_t *slots = pass->slots + (pass->query->stored ? pass->query_count : 0);
    void *memory = NULL;
    CG_TRY(cg_pass_take(pass, ((uint64_t)count + 1) * sizeof count, &memory));
    pass->selection = (cg_selection){memory, (uint32_t *)memory + count, count};
    CG_TRY(cg_upload(pass->call.stream, memory, slots, count * sizeof count));
    CG_TRY(pass->call.ops->memory.fill(pass->call.stream->queue, pass->selection.count, count,
                                       sizeof count));
    return cg_kernel_call_fork(&pass->call);
}

static cgrt_error *run_batches(cg_pass *pass, const cg_array *scores)
{
    cg_kernel_call *call = &pass->call;
    CG_TRY(cg_pass_start(pass));
    CG_TRY(select_slots(pass, (uint32_t)scores->columns));
    const uint64_t staged_bytes = scores->pageable ? scores->columns * sizeof(float) : 0;
    const uint64_t batch = cg_pass_batch(pass, staged_bytes);
    void *stand_in = NULL;
    CG_TRY(cg_pass_take(pass, batch * staged_bytes, &stand_in));
    for (uint64_t first = 0; first < pass->query_count; first += batch) {
        const uint64_t count = cg_min(pass->query_count - first, batch);
        const unsigned kept = call->taken_count;
        cg_score job = {.slots = pass->selection.slots,
                        .count = scores->columns,
                        .scores = scores->pageable ? stand_in : cg_output_row(scores, first)};
        CG_TRY(cg_pass_load(pass, first, count, &job.scoring));
        CG_TRY(cg_scratch_release(call, kept,
                                  call->ops->index.score(call->queue, &job, &call->scratch)));
        CG_TRY(cg_pass_deliver(pass, scores, &stand_in, 1, first, count));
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
    CG_TRY(cg_check_host_ids(index->context, "ids", ids, count));
    cg_array output = cg_output_array(&query, "scores", scores, count, sizeof *scores);
    CG_TRY(cg_query_check_arrays(&query, &output, 1));
    cg_pass pass;
    cgrt_error *error = cg_pass_open(&pass, &query, count, ids);
    if (!error && count && pass.query_count)
        error = run_batches(&pass, &output);
    return cg_pass_close(&pass, error);
}

cgrt_error *cgrt_index_score(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *desc,
                             uint64_t count, const uint64_t *ids, float *scores)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(index->context, run(index, stream, desc, count, ids, scores));
}
