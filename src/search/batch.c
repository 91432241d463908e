#include "search/batch.h"

#include "index/max_sim.h"
#include "search/own_filters.h"
#include "search/sparse_part.h"

#include <stdlib.h>
#include <string.h>

enum {
    // A hit costs about as much as so many rows that are only scanned.
    ROWS_PER_HIT = 64,
    // Fewer queries would be bound by memory, and take nearly as long.
    LEAST_SLICED_BATCH = 64,
    // More cross the bus sooner in one copy.
    MOST_MAILED_BYTES = 1 << 18,
    MOST_MAILED_TOKEN_BYTES = 1 << 16,
    // The host may read so few again, to send them with a launch.
    MOST_CACHED_BYTES = 1 << 14,
};

static bool is_dense(const cg_pass *pass, const cg_query_part *part)
{
    return cg_part_kind(pass->query, part) == CG_SPACE_DENSE;
}

// The scratch memory that a part needs for each query of a batch.
static uint64_t bytes_of_part(const cg_pass *pass, const cg_query_part *part)
{
    if (!is_dense(pass, part))
        return ((uint64_t)pass->view->slots + 1) * sizeof(float);
    return pass->query->stored || part->vectors.pageable ? part->vectors.columns * sizeof(float)
                                                         : 0;
}

// The multiply-adds of one query with so many rows. Token spaces are sliced by themselves.
static double dense_work(const cg_pass *pass, uint64_t rows)
{
    uint64_t values = 1;
    for (const cg_query_part *part = pass->query->parts;
         part < pass->query->parts + pass->query->part_count; part++)
        values += is_dense(pass, part) ? part->vectors.columns : 0;
    return (double)rows * (double)values;
}

// A GPU cuts a plain job into batches of its own, and needs very many queries on few rows.
static uint64_t most_in_job(const cg_pass *pass)
{
    const cg_checked_query *query = pass->query;
    const bool is_plain =
        !query->stored && !pass->one_launch && !query->has_own_filters && !cg_has_keyed_part(query);
    return is_plain && !query->index->context->backend->shares_host_memory ? CG_MAX_GPU_QUERIES
                                                                           : CG_MAX_QUERIES;
}

uint64_t cg_batch_size(const cg_pass *pass, uint64_t hits, uint64_t extra_bytes)
{
    if (cg_own_filters_divide(pass))
        return 1;
    uint64_t bytes = cg_max(extra_bytes, 1) + cg_own_filter_bytes(pass);
    for (uint32_t i = 0; i < pass->query->part_count; i++)
        bytes += bytes_of_part(pass, &pass->query->parts[i]);
    const uint64_t rows = pass->selection.most;
    const double in_slice = cg_slice_work(pass->query->index->context) /
                            dense_work(pass, rows + ROWS_PER_HIT * cg_min(hits, rows) + 1);
    const uint64_t fitting = cg_min(cg_min(CG_SCRATCH_BLOCK / bytes, most_in_job(pass)),
                                    cg_max((uint64_t)in_slice, LEAST_SLICED_BATCH));
    if (fitting >= pass->query_count)
        return pass->query_count;
    // The kernels' tiles of queries are powers of two.
    return (uint64_t)1 << cg_log2(cg_max(fitting, 1));
}

// Fetches the stored vectors that `spans` cover or, with no spans, those of `count` slots. One
// that is absent is NaNs, so that its query has no hits.
static cgrt_error *fetch(cg_pass *pass, uint32_t space, const uint32_t *slots,
                         const cg_token_span *spans, uint64_t count, float *vectors)
{
    _Static_assert(CG_MAX_TOKENS <= CG_MAX_QUERIES, "a job's tokens fit where a batch does");
    uint64_t *numbers = malloc(CG_MAX_QUERIES * sizeof *numbers);
    if (!numbers)
        return cg_error_no_host_memory();
    bool present[CG_MAX_QUERIES];
    if (!spans)
        cg_snapshot_presence(pass->snapshot, space, count, slots, present);
    uint64_t total = 0;
    for (uint64_t i = 0; i < count; i++)
        for (uint64_t token = 0; token < (spans ? spans[i].count : 1); token++)
            numbers[total++] = spans ? spans[i].first + token : present[i] ? slots[i] : UINT64_MAX;
    cgrt_error *error =
        cg_snapshot_fetch(pass->snapshot, &pass->call, space, total, numbers, vectors);
    free(numbers);
    return error;
}

// Puts the caller's vectors in the mailbox, if kernels cannot reach them and it has room.
static bool mail(cg_pass *pass, const cg_array *vectors, uint64_t first, uint64_t count,
                 cg_operand *rows)
{
    const uint64_t row_bytes = vectors->columns * sizeof(float);
    const uint64_t bytes = count * row_bytes;
    char *room = vectors->pageable && bytes <= MOST_MAILED_BYTES
                     ? cg_mailbox_room(&pass->mailbox, bytes)
                     : NULL;
    if (!room)
        return false;
    const float *values = (const float *)vectors->data + first * vectors->ld;
    if (vectors->ld == vectors->columns && bytes > MOST_CACHED_BYTES)
        cg_fill_pinned(room, (const char *)values, bytes);
    else
        for (uint64_t i = 0; i < count; i++)
            memcpy(room + i * row_bytes, values + i * vectors->ld, row_bytes);
    *rows = (cg_operand){.data = (void *)room, .rows = count, .ld = vectors->columns};
    return true;
}

// Gives `job` the tokens of as many of these queries as it takes, which is one at least.
static cgrt_error *load_tokens(cg_pass *pass, const cg_query_part *part, uint64_t first,
                               uint64_t count, cg_max_sim *job)
{
    const cg_checked_query *query = pass->query;
    cg_token_span spans[CG_MAX_SIM_QUERIES];
    count = cg_min(count, CG_MAX_SIM_QUERIES);
    if (query->stored)
        CG_TRY(cg_snapshot_spans(pass->snapshot, query->stream, part->source, count,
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
    // Only distances make kernels read a token more than twice.
    cg_operand rows = {.ld = job->shape.dim};
    const uint64_t bytes = tokens * job->shape.dim * sizeof(float);
    if (query->stored || job->shape.metric == CG_L2 || bytes > MOST_MAILED_TOKEN_BYTES ||
        !mail(pass, &part->vectors, part->token_offsets[first], tokens, &rows)) {
        void *buffer = NULL;
        if (query->stored || part->vectors.pageable)
            CG_TRY(cg_pass_take(pass, bytes, &buffer));
        rows.data = buffer;
        CG_TRY(query->stored
                   ? fetch(pass, part->source, NULL, spans, job->query_count, buffer)
                   : cg_reachable_rows(query->stream, &part->vectors, part->token_offsets[first],
                                       tokens, buffer, &rows));
    }
    job->tokens = rows.data;
    job->token_ld = rows.ld;
    return cg_kernel_call_fork(&pass->call);
}

// One query on a large space is long already, so the slices are of rows.
static cgrt_error *run_max_sim(cg_pass *pass, uint32_t space, cg_max_sim *job)
{
    cg_kernel_call *call = &pass->call;
    const uint64_t places = job->selection.slots ? job->selection.most : job->slots;
    const double row_tokens = (double)cg_snapshot_vector_count(pass->snapshot, space) /
                              (double)cg_max(pass->view->live_count, 1);
    // A GPU takes longer for a token than for a code, and for distances measures near ties singly.
    const double dearness = call->stream->context->backend->shares_host_memory ? 1
                            : job->shape.metric == CG_L2                       ? 128
                                                                               : 16;
    const double row_work =
        dearness * (row_tokens + 1) * (job->starts[job->query_count] + 1) * (double)job->shape.ld;
    job->row_tokens = (uint32_t)row_tokens;
    job->most_places = (uint32_t)cg_min(
        (uint64_t)(cg_slice_work(call->stream->context) / row_work) + 1, cg_max(places, 1));
    const unsigned kept = call->taken_count;
    do {
        CG_TRY(cg_slices_admit(&pass->slices, call, row_work * job->most_places));
        CG_TRY(cg_scratch_release(call, kept,
                                  call->ops->index.max_sim(call->queue, job, &call->scratch)));
        job->first_place += job->most_places;
    } while (job->first_place < places);
    return NULL;
}

// `keys` has room for the batch's keys, then for its faults.
static cgrt_error *score_tokens(cg_pass *pass, const cg_query_part *asked, uint64_t first,
                                uint64_t count, cg_selection rows, float *keys, cg_part *part)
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
                          .selection = rows,
                          .masks = pass->masks,
                          .first_masked = (uint32_t)done,
                          .keys = keys + done * view->slots,
                          .faults = faults + done};
        const unsigned kept = pass->call.taken_count;
        CG_TRY(load_tokens(pass, asked, first + done, count - done, &job));
        CG_TRY(cg_scratch_release(&pass->call, kept, run_max_sim(pass, part->space, &job)));
        done += job.query_count;
    }
    return NULL;
}

// The spaces' queries that are to cross the bus together.
typedef struct uploads {
    unsigned count;
    cg_array_pair pairs[CG_MAX_SPACES];
} uploads;

static cgrt_error *load_vectors(cg_pass *pass, const cg_query_part *asked, uint64_t first,
                                uint64_t count, float *buffer, uploads *later, cg_part *part)
{
    const cg_checked_query *query = pass->query;
    const cg_array *vectors = &asked->vectors;
    cg_operand rows = {.data = buffer, .ld = part->shape.dim};
    const uint64_t row_bytes = rows.ld * sizeof(float);
    if (query->stored)
        CG_TRY(fetch(pass, asked->source, pass->slots + first, NULL, count, buffer));
    else if (vectors->pageable && vectors->ld == vectors->columns)
        later->pairs[later->count++] =
            (cg_array_pair){(char *)buffer, (char *)cg_array_output(vectors) + first * row_bytes,
                            count * row_bytes};
    else
        CG_TRY(cg_reachable_rows(query->stream, vectors, first, count, buffer, &rows));
    part->queries = rows.data;
    part->query_ld = rows.ld;
    return NULL;
}

cgrt_error *cg_batch_load(cg_pass *pass, uint64_t first, uint64_t count, cg_selection rows,
                          cg_scoring *scoring)
{
    const cg_checked_query *query = pass->query;
    pass->slices.done_when_idle = pass->slices.total - pass->query_count + first;
    CG_TRY(
        cg_slices_admit(&pass->slices, &pass->call, (double)count * dense_work(pass, rows.most)));
    scoring->view = pass->cell;
    scoring->query_count = (uint32_t)count;
    scoring->part_count = query->part_count;
    scoring->as_distances = query->as_distances;
    uint64_t bytes = 0;
    uint64_t offsets[CG_MAX_SPACES];
    for (uint32_t i = 0; i < query->part_count; i++) {
        const cg_query_part *asked = &query->parts[i];
        cg_part *part = &scoring->parts[i];
        cg_operand mailed = {0};
        *part = cg_pass_part(pass, asked);
        part->mailed = is_dense(pass, asked) && mail(pass, &asked->vectors, first, count, &mailed);
        part->queries = mailed.data;
        part->query_ld = mailed.ld;
        offsets[i] = cg_place(&bytes, part->mailed ? 0 : count * bytes_of_part(pass, asked));
    }
    void *memory = NULL;
    CG_TRY(cg_pass_take(pass, bytes, &memory));
    uploads later;
    later.count = 0;
    for (uint32_t i = 0; i < query->part_count; i++) {
        const cg_query_part *asked = &query->parts[i];
        float *buffer = cg_pointer(cg_address(memory) + offsets[i]);
        cg_part *part = &scoring->parts[i];
        switch (cg_part_kind(query, asked)) {
        case CG_SPACE_DENSE:
            CG_TRY(part->mailed ? NULL
                                : load_vectors(pass, asked, first, count, buffer, &later, part));
            break;
        case CG_SPACE_TOKENS:
            CG_TRY(score_tokens(pass, asked, first, count, rows, buffer, part));
            break;
        case CG_SPACE_SPARSE:
            CG_TRY(cg_score_sparse_part(pass, asked, first, count, rows, buffer, part));
            break;
        }
    }
    if (later.count)
        CG_TRY(cg_copy_all(query->stream, later.pairs, later.count, true));
    return cg_kernel_call_fork(&pass->call);
}

cgrt_error *cg_batch_load_search(cg_pass *pass, uint64_t first, uint64_t count, cg_search *job)
{
    *job = (cg_search){.captured = !pass->call.reported,
                       .one_launch = pass->one_launch,
                       .in_steps = cg_pass_must_step(pass),
                       .slots = pass->view->slots,
                       .selection = pass->selection,
                       .own_slots = pass->own_slots ? pass->own_slots + first : NULL,
                       .least_key = pass->query->least_key,
                       .counters = pass->query->index->counters};
    CG_TRY(cg_apply_own_filters(pass, first, count, job));
    pass->masks = job->masks;
    return cg_batch_load(pass, first, count, job->selection, &job->scoring);
}

cgrt_error *cg_batch_search(cg_pass *pass, const cg_search *job)
{
    cg_kernel_call *call = &pass->call;
    const unsigned kept = call->taken_count;
    return cg_scratch_release(
        call, kept, call->ops->index.search(call->queue, call->path, job, &call->scratch));
}
