#include "search/select.h"

#include "index/work.h"
#include "search/filters.h"

#include <stdlib.h>
#include <string.h>

// `slots` has room for twice as many.
static cgrt_error *read_ids(const cg_pass *pass, uint32_t count, uint32_t *slots, uint64_t *ids)
{
    cgrt_stream *stream = pass->query->stream;
    if (!pass->selection.slots)
        return cg_snapshot_list(pass->snapshot, stream, ids, slots);
    CG_TRY(cg_copy(stream, slots, pass->selection.slots, count * sizeof *slots, true));
    // Ids mostly rise with their slots, which are quicker to sort.
    cg_sort_slots(slots, count, slots + count);
    cg_index_work work = cg_work_begin(stream);
    CG_TRY(cg_work_end(&work, cg_work_gather(&work, count, pass->view->ids,
                                             (cg_places){.slots = slots}, sizeof *ids, ids)));
    cg_sort_numbers(ids, count);
    return NULL;
}

// Sets `ids` even if it then fails.
static cgrt_error *list_rows(cg_pass *pass, uint64_t capacity, uint64_t **ids, uint32_t *count)
{
    pass->query_count = 1;
    CG_TRY(cg_pass_start(pass, 0));
    CG_TRY(cg_kernel_call_join(&pass->call));
    *count = pass->view->live_count;
    if (pass->selection.slots)
        CG_TRY(cg_copy(pass->call.stream, count, pass->selection.count, sizeof *count, true));
    if (!*count || *count > capacity)
        return NULL;
    *ids = malloc(*count * sizeof **ids);
    uint32_t *slots = malloc(2 * (uint64_t)*count * sizeof *slots);
    cgrt_error *error =
        *ids && slots ? read_ids(pass, *count, slots, *ids) : cg_error_no_host_memory();
    free(slots);
    return error;
}

// The ids are NULL if there are none, or more than `capacity`.
static cgrt_error *list_up_to(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *filter,
                              uint64_t capacity, uint64_t **ids, uint64_t *count)
{
    cg_checked_query query;
    CG_TRY(cg_query_check(&query, index, stream, CG_SELECT, filter));
    CG_TRY(cg_stream_refuse_capture(stream, "listing rows"));
    cg_pass pass;
    uint64_t *listed = NULL;
    uint32_t passing = 0;
    cgrt_error *error = cg_pass_open(&pass, &query, NULL);
    error = cg_pass_close(&pass, error ? error : list_rows(&pass, capacity, &listed, &passing));
    if (error) {
        free(listed);
        return error;
    }
    *ids = listed;
    *count = passing;
    return NULL;
}

cgrt_error *cg_list_passing(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *filter,
                            uint64_t **ids, uint64_t *count)
{
    return list_up_to(index, stream, filter, UINT64_MAX, ids, count);
}

static cgrt_error *run(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *filter,
                       uint64_t capacity, uint64_t *ids, uint64_t *count)
{
    CG_TRY(cg_check_host_ids(index->context, "ids", ids, capacity));
    uint64_t *listed = NULL;
    CG_TRY(list_up_to(index, stream, filter, capacity, &listed, count));
    if (listed)
        memcpy(ids, listed, *count * sizeof *ids);
    free(listed);
    return NULL;
}

cgrt_error *cgrt_index_select(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *filter,
                              uint64_t capacity, uint64_t *ids, uint64_t *count)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(filter);
    CG_REQUIRE(count);
    CG_RETURN_CALL(index->context, run(index, stream, filter, capacity, ids, count));
}
