#include "search/pass.h"

#include "search/filters.h"
#include "search/sets.h"
#include "search/stream_order.h"
#include "stream/power.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_PACKED_COPIES = 16384,
    // One launch needs its lists sorted, which for longer ones takes longer than masks do. But with
    // masks, each query meets the rows of all the lists.
    LONGEST_SORTED_LIST = 4096,
    MOST_MASKED_LISTS = 64,
    // It leaves the mailbox room for the queries and their hits.
    MOST_SENT_BY_MAIL = 1 << 18,
    // Between looks at the stream, which show a fault, and make WSL2 send on what it has queued.
    POLLING_NS = 100000,
    MOST_POLLING_ROUNDS = 20,
};

cgrt_error *cg_pass_find(const cg_pass *pass, uint64_t count, const uint64_t *ids, bool padded,
                         uint32_t *slots)
{
    const uint64_t absent = cg_snapshot_find(pass->snapshot, count, ids, slots);
    for (uint64_t i = 0; absent && i < count; i++)
        if (slots[i] == CG_NO_SLOT && !(padded && ids[i] == CG_NO_ID))
            return cg_error_missing_id(ids[i], i);
    return NULL;
}

static bool returns_when_done(const cg_pass *pass)
{
    return !pass->outputs || pass->query->desc.flags & CGRT_QUERY_WAIT ||
           cg_outputs_staged_bytes(pass->outputs);
}

uint32_t cg_pass_rows_in(const cg_pass *pass, uint32_t space)
{
    return cg_is_optional(cg_index_schema(pass->query->index), space)
               ? (uint32_t)cg_snapshot_vector_count(pass->snapshot, space)
               : pass->view->live_count;
}

// Rank fusion narrows each list by itself, and scoring leaves no row out.
static uint32_t needed_spaces(const cg_pass *pass)
{
    const cg_checked_query *query = pass->query;
    uint32_t spaces = 0;
    if (query->operation == CG_SCORES || query->desc.combination == CGRT_COMBINE_RANKS)
        return 0;
    for (const cg_query_part *part = query->parts; part < query->parts + query->part_count; part++)
        spaces |= (uint32_t)(cg_pass_rows_in(pass, part->space) < pass->view->live_count)
                  << part->space;
    return spaces;
}

cgrt_error *cg_pass_open(cg_pass *pass, const cg_checked_query *query, cg_outputs *outputs)
{
    const cgrt_query_desc *desc = &query->desc;
    *pass =
        (cg_pass){.query = query,
                  .snapshot = query->snapshot ? query->snapshot : cg_snapshot_take(query->index),
                  .query_count = desc->query_count,
                  .slices = {desc->progress, desc->user_data, .total = desc->query_count},
                  .outputs = outputs};
    pass->view = cg_snapshot_view(pass->snapshot);
    pass->needed_spaces = needed_spaces(pass);
    if (returns_when_done(pass))
        pass->mailbox = cg_mailbox_open(query->index->context);
    if (!desc->query_ids || !pass->query_count)
        return NULL;
    pass->slots = malloc(pass->query_count * sizeof *pass->slots);
    return pass->slots ? cg_pass_find(pass, pass->query_count, desc->query_ids, false, pass->slots)
                       : cg_error_no_host_memory();
}

// Results are seen some microseconds sooner than the end of their kernel.
static cgrt_error *wait_for_kernels(const cg_pass *pass, bool succeeded)
{
    cgrt_stream *stream = pass->call.stream;
    if (pass->query->order)
        cg_stream_order_ask(pass->query->order);
    bool idle = !succeeded || !pass->watches_outputs || stream->context->resting;
    for (unsigned round = 0; !idle && round < MOST_POLLING_ROUNDS; round++) {
        if (cg_outputs_watch(pass->outputs, cg_monotonic_ns() + POLLING_NS)) {
            cg_timeline_advance(stream, stream->marks);
            cg_power_note_progress(stream);
            return NULL;
        }
        idle = cg_log_and_drop(pass->call.ops->queue.query(stream->queue, &idle)) || idle;
    }
    return cg_stream_synchronize(stream);
}

cgrt_error *cg_pass_close(cg_pass *pass, cgrt_error *error)
{
    cgrt_context *context = pass->query->index->context;
    const bool started = pass->call.stream != NULL;
    if (started)
        error = cg_kernel_call_finish(&pass->call, error);
    if (!pass->query->snapshot)
        cg_snapshot_release(pass->snapshot);
    free(pass->slots);
    // A caller that is told of a failure is free to drop its arrays.
    if (started && pass->call.reported &&
        (returns_when_done(pass) ||
         (error && (pass->slices.work_in_slice > 0 || pass->slices.ended)))) {
        error = cg_first_error(error, wait_for_kernels(pass, !error));
        context->after_synchronize(context);
    }
    if (!error && pass->outputs)
        cg_outputs_collect(pass->outputs);
    cg_mailbox_close(&pass->mailbox);
    cg_slices_close(&pass->slices, context);
    return error;
}

// NULL if the pass can be captured.
static const char *what_prevents_capture(const cg_pass *pass)
{
    const cg_checked_query *query = pass->query;
    if (cg_query_is_filtered(query))
        return "a search with a filter or candidate ids";
    if (query->stored)
        return "a search by stored rows";
    if (query->desc.flags & CGRT_QUERY_WAIT)
        return "waiting";
    if (cg_has_keyed_part(query))
        return "a search of a token space or a sparse one";
    for (uint32_t i = 0; i < query->part_count; i++)
        if (cg_is_optional(cg_index_schema(query->index), query->parts[i].space))
            return "a search of an optional space";
    for (uint32_t i = 0; i < query->part_count; i++)
        if (cg_snapshot_row_home(pass->snapshot, query->parts[i].space) == CG_ROWS_PAGEABLE &&
            !query->index->context->backend->shares_host_memory)
            return "a search of rows in pageable memory";
    return NULL;
}

cgrt_error *cg_pass_count_rows(cg_pass *pass)
{
    uint32_t count = 0;
    if (!pass->selection.slots)
        return NULL;
    CG_TRY(cg_kernel_call_join(&pass->call));
    CG_TRY(cg_copy(pass->call.stream, &count, pass->selection.count, sizeof count, true));
    pass->selection.most = (uint32_t)cg_min(pass->selection.most, cg_max(count, 1));
    return cg_kernel_call_fork(&pass->call);
}

cgrt_error *cg_pass_take(cg_pass *pass, uint64_t bytes, void **block)
{
    *block = NULL;
    return bytes ? pass->call.scratch.take(&pass->call.scratch, bytes, block) : NULL;
}

cgrt_error *cg_pass_send(cg_pass *pass, void *device, const void *host, uint64_t bytes)
{
    void *pinned = bytes <= MOST_SENT_BY_MAIL ? cg_mailbox_room(&pass->mailbox, bytes) : NULL;
    if (pinned)
        return pass->call.ops->memory.copy(pass->call.queue, device, memcpy(pinned, host, bytes),
                                           bytes);
    CG_TRY(cg_upload(pass->call.stream, device, host, bytes));
    return cg_kernel_call_fork(&pass->call);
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

cg_part cg_pass_part(const cg_pass *pass, const cg_query_part *asked)
{
    const cg_codes *codes = &pass->view->spaces[asked->space].codes;
    return (cg_part){.space = asked->space,
                     .shape = cg_index_schema(pass->query->index)->shapes[asked->space],
                     .home = cg_snapshot_row_home(pass->snapshot, asked->space),
                     .optional = cg_is_optional(cg_index_schema(pass->query->index), asked->space),
                     .has_steep_axes = codes->has_steep_axes,
                     .basis_rows = codes->basis_rows,
                     .weight = asked->weight};
}

// Whether a batch would be one launch, if each query searched so many rows.
static bool fits_one_launch(const cg_pass *pass, uint64_t rows, uint64_t k)
{
    const cg_checked_query *query = pass->query;
    const cg_index_ops *ops = &pass->call.ops->index;
    if (!ops->fits_one_launch || cg_pass_must_step(pass) || !k || query->part_count > 1 ||
        cg_has_keyed_part(query) || query->desc.combination == CGRT_COMBINE_RANKS)
        return false;
    const uint64_t sharing = query->has_own_filters ? cg_min(pass->query_count, CG_MAX_QUERIES) : 1;
    const cg_search_size size = {cg_pass_part(pass, &query->parts[0]), pass->query_count, rows,
                                 cg_min(rows * sharing, pass->view->slots), k};
    return ops->fits_one_launch(pass->call.queue, &size);
}

static cgrt_error *choose_rows(cg_pass *pass, uint64_t k)
{
    const cg_checked_query *query = pass->query;
    pass->selection = (cg_selection){.most = pass->view->live_count};
    const uint64_t own_rows = cg_min(query->most_own_rows, pass->view->slots);
    if (cg_pass_is_filtered(pass) && query->shared_listed <= CG_LONGEST_PACKED_LIST &&
        query->shared_listed * pass->query_count <= MOST_PACKED_COPIES &&
        (query->own_listed <= LONGEST_SORTED_LIST * pass->query_count ||
         (query->has_own_choices && pass->query_count > MOST_MASKED_LISTS)) &&
        fits_one_launch(pass, own_rows, k)) {
        pass->one_launch = pass->packs_filters = true;
        pass->selection.most = (uint32_t)own_rows;
        return NULL;
    }
    cg_test_list tests;
    cg_shared_tests(query, &tests);
    cg_add_presence_test(&tests, pass->needed_spaces);
    uint64_t most = query->most_rows;
    for (uint32_t spaces = pass->needed_spaces; spaces; spaces &= spaces - 1)
        most = cg_min(most, cg_pass_rows_in(pass, (uint32_t)__builtin_ctz(spaces)));
    CG_TRY(cg_narrow(pass, &tests, (cg_masks){0}, most, &pass->selection));
    pass->one_launch =
        !query->has_own_filters &&
        fits_one_launch(pass, pass->selection.slots ? pass->selection.most : pass->view->slots, k);
    return NULL;
}

cgrt_error *cg_pass_start(cg_pass *pass, uint64_t k)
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
        CG_TRY(cg_pass_send(pass, memory, pass->slots, bytes));
        pass->own_slots = memory;
    }
    return choose_rows(pass, k);
}
