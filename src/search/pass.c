#include "search/pass.h"

#include "index/max_sim.h"

#include <stdlib.h>
#include <string.h>

static cgrt_error *take_with_slots(cg_pass *pass, uint64_t count, const uint64_t *ids)
{
    const cgrt_query_desc *desc = &pass->query->desc;
    const uint64_t asking = desc->query_ids ? desc->query_count : 0;
    const uint64_t *all = asking ? desc->query_ids : ids;
    uint64_t *joined = NULL;
    pass->slots = malloc((asking + count + 1) * sizeof *pass->slots);
    if (!pass->slots)
        return cg_error_no_host_memory();
    if (asking && count) {
        all = joined = malloc((asking + count) * sizeof *joined);
        if (!joined)
            return cg_error_no_host_memory();
        memcpy(joined, desc->query_ids, asking * sizeof *joined);
        memcpy(joined + asking, ids, count * sizeof *joined);
    }
    cgrt_error *error = cg_snapshot_take_with_slots(pass->query->index, asking + count, all,
                                                    pass->slots, &pass->snapshot);
    free(joined);
    return error;
}

cgrt_error *cg_pass_open(cg_pass *pass, const cg_checked_query *query, uint64_t count,
                         const uint64_t *ids)
{
    *pass = (cg_pass){.query = query, .query_count = query->desc.query_count};
    if (count || (query->desc.query_ids && pass->query_count))
        CG_TRY(take_with_slots(pass, count, ids));
    else
        pass->snapshot = cg_snapshot_take(query->index);
    pass->view = cg_snapshot_view(pass->snapshot);
    return NULL;
}

cgrt_error *cg_pass_close(cg_pass *pass, cgrt_error *error)
{
    if (pass->call.stream)
        error = cg_kernel_call_finish(&pass->call, error);
    if (pass->snapshot)
        cg_snapshot_release(pass->snapshot);
    free(pass->slots);
    return error;
}

// NULL if the pass can be captured.
static const char *what_prevents_capture(const cg_pass *pass)
{
    const cg_checked_query *query = pass->query;
    if (query->test_count)
        return "a search with a filter or candidate ids";
    if (query->stored)
        return "a search by stored rows";
    for (uint32_t i = 0; i < query->part_count; i++) {
        if (cg_holds_tokens(&query->index->schema, query->parts[i].space))
            return "a search of a token space";
        if (cg_snapshot_row_home(pass->snapshot, query->parts[i].space) == CG_ROWS_PAGEABLE &&
            !query->index->context->backend->shares_host_memory)
            return "a search of rows in pageable memory";
    }
    return NULL;
}

cgrt_error *cg_pass_take(cg_pass *pass, uint64_t bytes, void **block)
{
    *block = NULL;
    return bytes ? pass->call.scratch.take(&pass->call.scratch, bytes, block) : NULL;
}

cgrt_error *cg_pass_take_results(cg_pass *pass, uint64_t lists, uint64_t k, cg_results *results)
{
    uint64_t bytes = 0;
    cg_place(&bytes, lists * k * sizeof *results->ids);
    const uint64_t scores_at = cg_place(&bytes, lists * k * sizeof *results->scores);
    const uint64_t counts_at = cg_place(&bytes, lists * sizeof *results->counts);
    void *memory = NULL;
    CG_TRY(cg_pass_take(pass, bytes, &memory));
    *results = (cg_results){memory, cg_pointer(cg_address(memory) + scores_at),
                            cg_pointer(cg_address(memory) + counts_at)};
    return NULL;
}

cgrt_error *cg_pass_deliver(cg_pass *pass, const cg_array *outputs, void *const *stand_ins,
                            unsigned output_count, uint64_t first, uint64_t count)
{
    cg_array_pair pairs[CG_MAX_ARRAYS];
    unsigned pair_count = 0;
    for (unsigned i = 0; i < output_count; i++)
        if (outputs[i].pageable)
            pairs[pair_count++] =
                (cg_array_pair){stand_ins[i], cg_output_row(&outputs[i], first),
                                count * outputs[i].columns * outputs[i].element_bytes};
    if (!pair_count)
        return NULL;
    CG_TRY(cg_kernel_call_join(&pass->call));
    return cg_download_all(pass->call.stream, pairs, pair_count);
}

cgrt_error *cg_pass_start(cg_pass *pass)
{
    const cg_checked_query *query = pass->query;
    const char *obstacle = what_prevents_capture(pass);
    if (obstacle)
        CG_TRY(cg_stream_refuse_capture(query->stream, obstacle));
    CG_TRY(cg_kernel_call_start(&pass->call, query->stream, pass->query_count));
    CG_TRY(cg_snapshot_lend(pass->snapshot, &pass->call, &pass->cell));
    if (query->desc.flags & CGRT_QUERY_EXCLUDE_SELF) {
        void *memory = NULL;
        const uint64_t bytes = pass->query_count * sizeof *pass->slots;
        CG_TRY(cg_pass_take(pass, bytes, &memory));
        CG_TRY(cg_upload(query->stream, memory, pass->slots, bytes));
        pass->own_slots = memory;
    }
    return cg_select_rows(query, &pass->call, pass->snapshot, pass->cell, &pass->selection);
}

// The scratch memory that a part needs for each query of a batch.
static uint64_t bytes_of_part(const cg_pass *pass, const cg_query_part *part)
{
    if (cg_holds_tokens(&pass->query->index->schema, part->space))
        return ((uint64_t)pass->view->slots + 1) * sizeof(float);
    return pass->query->stored || part->vectors.pageable ? part->vectors.columns * sizeof(float)
                                                         : 0;
}

uint64_t cg_pass_batch(const cg_pass *pass, uint64_t extra_bytes)
{
    uint64_t bytes = cg_max(extra_bytes, 1);
    for (uint32_t i = 0; i < pass->query->part_count; i++)
        bytes += bytes_of_part(pass, &pass->query->parts[i]);
    const uint64_t fitting = cg_min(CG_SCRATCH_BLOCK / bytes, CG_MAX_QUERIES);
    if (fitting >= pass->query_count)
        return pass->query_count;
    // The kernels' tiles of queries are powers of two.
    return (uint64_t)1 << cg_log2(cg_max(fitting, 1));
}

// Fetches the stored vectors that `spans` cover or, with no spans, those of `count` slots.
static cgrt_error *fetch(cg_pass *pass, uint32_t space, const uint32_t *slots,
                         const cg_token_span *spans, uint64_t count, float *vectors)
{
    _Static_assert(CG_MAX_TOKENS <= CG_MAX_QUERIES, "a job's tokens fit where a batch does");
    uint64_t *numbers = malloc(CG_MAX_QUERIES * sizeof *numbers);
    if (!numbers)
        return cg_error_no_host_memory();
    uint64_t total = 0;
    for (uint64_t i = 0; i < count; i++)
        for (uint64_t token = 0; token < (spans ? spans[i].count : 1); token++)
            numbers[total++] = spans ? spans[i].first + token : slots[i];
    cgrt_error *error =
        cg_snapshot_fetch(pass->snapshot, &pass->call, space, total, numbers, vectors);
    free(numbers);
    return error;
}

// Gives `job` the tokens of as many of these queries as it takes, which is one at least.
static cgrt_error *load_tokens(cg_pass *pass, const cg_query_part *part, uint64_t first,
                               uint64_t count, cg_max_sim *job)
{
    const cg_checked_query *query = pass->query;
    cg_token_span spans[CG_MAX_SIM_QUERIES];
    count = cg_min(count, CG_MAX_SIM_QUERIES);
    if (query->stored)
        CG_TRY(cg_snapshot_spans(pass->snapshot, query->stream, part->space, count,
                                 pass->slots + first, spans));
    uint64_t tokens = 0;
    for (job->query_count = 0; job->query_count < count;) {
        const uint64_t at = first + job->query_count;
        const uint64_t more = query->stored ? spans[job->query_count].count
                                            : part->token_offsets[at + 1] - part->token_offsets[at];
        if (tokens + more > CG_MAX_TOKENS)
            break;
        tokens += more;
        job->starts[++job->query_count] = (uint32_t)tokens;
    }
    if (!tokens)
        return NULL;
    void *buffer = NULL;
    if (query->stored || part->vectors.pageable)
        CG_TRY(cg_pass_take(pass, tokens * job->shape.dim * sizeof(float), &buffer));
    cg_operand rows = {.data = buffer, .ld = job->shape.dim};
    CG_TRY(query->stored ? fetch(pass, part->space, NULL, spans, job->query_count, buffer)
                         : cg_reachable_rows(query->stream, &part->vectors,
                                             part->token_offsets[first], tokens, buffer, &rows));
    job->tokens = rows.data;
    job->token_ld = rows.ld;
    return cg_kernel_call_fork(&pass->call);
}

// `keys` has room for the batch's keys, then for its faults.
static cgrt_error *score_tokens(cg_pass *pass, const cg_query_part *asked, uint64_t first,
                                uint64_t count, float *keys, cg_part *part)
{
    const cg_index_view *view = pass->view;
    uint32_t *faults = (void *)(keys + count * view->slots);
    part->given_keys = keys;
    part->given_faults = faults;
    for (uint64_t done = 0; done < count;) {
        cg_max_sim job = {.shape = part->shape,
                          .rows = view->spaces[part->space].rows,
                          .spans = view->spaces[part->space].spans,
                          .live = view->live,
                          .slots = view->slots,
                          .selection = pass->selection,
                          .keys = keys + done * view->slots,
                          .faults = faults + done};
        cg_kernel_call *call = &pass->call;
        const unsigned kept = call->taken_count;
        CG_TRY(load_tokens(pass, asked, first + done, count - done, &job));
        CG_TRY(cg_scratch_release(call, kept,
                                  call->ops->index.max_sim(call->queue, &job, &call->scratch)));
        done += job.query_count;
    }
    return NULL;
}

static cgrt_error *load_part(cg_pass *pass, const cg_query_part *asked, uint64_t first,
                             uint64_t count, float *buffer, cg_part *part)
{
    const cg_checked_query *query = pass->query;
    *part = (cg_part){.space = asked->space,
                      .shape = query->index->schema.shapes[asked->space],
                      .home = cg_snapshot_row_home(pass->snapshot, asked->space),
                      .weight = asked->weight};
    if (cg_holds_tokens(&query->index->schema, asked->space))
        return score_tokens(pass, asked, first, count, buffer, part);
    cg_operand rows = {.data = buffer, .ld = part->shape.dim};
    CG_TRY(query->stored
               ? fetch(pass, asked->space, pass->slots + first, NULL, count, buffer)
               : cg_reachable_rows(query->stream, &asked->vectors, first, count, buffer, &rows));
    part->queries = rows.data;
    part->query_ld = rows.ld;
    return NULL;
}

cgrt_error *cg_pass_load(cg_pass *pass, uint64_t first, uint64_t count, cg_scoring *scoring)
{
    const cg_checked_query *query = pass->query;
    scoring->view = pass->cell;
    scoring->query_count = (uint32_t)count;
    scoring->part_count = query->part_count;
    scoring->as_distances = query->as_distances;
    uint64_t bytes = 0;
    uint64_t offsets[CG_MAX_SPACES];
    for (uint32_t i = 0; i < query->part_count; i++)
        offsets[i] = cg_place(&bytes, count * bytes_of_part(pass, &query->parts[i]));
    void *memory = NULL;
    CG_TRY(cg_pass_take(pass, bytes, &memory));
    for (uint32_t i = 0; i < query->part_count; i++)
        CG_TRY(load_part(pass, &query->parts[i], first, count,
                         cg_pointer(cg_address(memory) + offsets[i]), &scoring->parts[i]));
    return cg_kernel_call_fork(&pass->call);
}

cgrt_error *cg_pass_load_search(cg_pass *pass, uint64_t first, uint64_t count, cg_search *job)
{
    *job = (cg_search){.captured = !pass->call.reported,
                       .slots = pass->view->slots,
                       .selection = pass->selection,
                       .own_slots = pass->own_slots ? pass->own_slots + first : NULL,
                       .least_key = pass->query->least_key,
                       .counters = pass->query->index->counters};
    return cg_pass_load(pass, first, count, &job->scoring);
}

cgrt_error *cg_pass_search(cg_pass *pass, const cg_search *job)
{
    cg_kernel_call *call = &pass->call;
    const unsigned kept = call->taken_count;
    return cg_scratch_release(
        call, kept, call->ops->index.search(call->queue, call->path, job, &call->scratch));
}
