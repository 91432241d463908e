// The neighbour graph. Where the backend can, it joins the rows with themselves. Otherwise, and for
// the rows that the join gives up, each row is a query.
#include "index/self_join.h"
#include "search/hits.h"
#include "search/sets.h"
#include "search/top_k.h"

#include <stdlib.h>
#include <string.h>

// Batches are where progress is told, and a full one would take the CPU too long.
enum { CPU_BATCH = 512 };
// One worker touches so many at a time.
enum { TOUCHED_HITS = 1 << 18 };

// The share of the progress that the steps of a join stand for.
#define JOIN_SHARE 0.9

typedef struct graph {
    cg_pass pass;
    uint64_t all_rows;
    uint64_t k;
    uint64_t batch;
    cg_results results;
} graph;

typedef struct hit_span {
    cgrt_hits *hits;
    uint64_t first;
    uint64_t end;
} hit_span;

static void touch_piece(void *argument, uint64_t piece, unsigned slot)
{
    (void)slot;
    const hit_span *span = argument;
    const uint64_t first = span->first + piece * TOUCHED_HITS;
    const uint64_t count = cg_min(span->end - first, TOUCHED_HITS);
    memset(span->hits->ids + first, 0, count * sizeof *span->hits->ids);
    memset(span->hits->scores + first, 0, count * sizeof *span->hits->scores);
}

// So that new pages fault while a GPU works, and not during the copy.
static void touch_hits(const graph *g, hit_span span)
{
    const cgrt_context *context = g->pass.query->index->context;
    if (!context->backend->shares_host_memory && span.end - span.first > TOUCHED_HITS / 4)
        cg_workers_run(context->workers, cg_div_ceil(span.end - span.first, TOUCHED_HITS),
                       touch_piece, &span);
}

// Brings lists to the end of the hits, k apart, with their counts in place of their limits.
static cgrt_error *fetch_lists(graph *g, cgrt_hits *hits, uint64_t first, uint64_t rows)
{
    cgrt_stream *stream = g->pass.call.stream;
    const uint64_t start = hits->limits[first];
    const cg_results *from = &g->results;
    CG_TRY(cg_kernel_call_join(&g->pass.call));
    const cg_array_pair arrays[] = {
        {(char *)from->ids, (char *)(hits->ids + start), rows * g->k * sizeof *from->ids},
        {(char *)from->scores, (char *)(hits->scores + start), rows * g->k * sizeof *from->scores},
        {(char *)from->counts, (char *)(hits->limits + first + 1), rows * sizeof *from->counts}};
    if (!stream->context->backend->shares_host_memory)
        return cg_copy_all(stream, arrays, CG_COUNT(arrays), false);
    for (unsigned i = 0; i < CG_COUNT(arrays); i++)
        CG_TRY(cg_copy(stream, arrays[i].host, arrays[i].device, arrays[i].bytes, true));
    return NULL;
}

static void move_hits(cgrt_hits *to, uint64_t at, const cgrt_hits *from, uint64_t start,
                      uint64_t count)
{
    memmove(to->ids + at, from->ids + start, count * sizeof *to->ids);
    memmove(to->scores + at, from->scores + start, count * sizeof *to->scores);
}

// Turns fetched counts into limits.
static void close_gaps(cgrt_hits *hits, uint64_t first, uint64_t rows, uint64_t k)
{
    uint64_t *limits = hits->limits + first;
    for (uint64_t row = 0; row < rows; row++) {
        if (limits[0] + row * k != limits[row])
            move_hits(hits, limits[row], hits, limits[0] + row * k, limits[row + 1]);
        limits[row + 1] += limits[row];
    }
}

// A round's results stay on the device until all its batches are done.
static cgrt_error *run_round(graph *g, cgrt_hits *hits, uint64_t first, uint64_t rows)
{
    const uint64_t start = hits->limits[first];
    const uint64_t done_before = g->all_rows - g->pass.query_count + first;
    CG_TRY(cg_hits_reserve(hits, start + rows * g->k));
    for (uint64_t done = 0; done < rows; done += g->batch) {
        const uint64_t count = cg_min(rows - done, g->batch);
        const uint64_t at = done * g->k;
        CG_TRY(cg_top_k(
            &g->pass, first + done, count, g->k,
            (cg_results){g->results.ids + at, g->results.scores + at, g->results.counts + done}));
        touch_hits(g, (hit_span){hits, start + at, start + at + count * g->k});
        cg_slices_cut(&g->pass.slices);
    }
    CG_TRY(fetch_lists(g, hits, first, rows));
    close_gaps(hits, first, rows, g->k);
    return cg_slices_tell(&g->pass.slices, done_before + rows);
}

// Fills in a list for each of the pass's queries.
static cgrt_error *search_rows(graph *g, cgrt_hits *hits)
{
    cg_pass *pass = &g->pass;
    const uint64_t rows = pass->query_count;
    g->batch = cg_top_k_batch(pass, cg_results_bytes(g->k));
    if (pass->query->index->context->backend->shares_host_memory)
        g->batch = cg_min(g->batch, CPU_BATCH);
    const uint64_t fitting = cg_round_down(CG_SCRATCH_BLOCK / cg_results_bytes(g->k), g->batch);
    const uint64_t round = cg_min(cg_max(fitting, g->batch), rows);
    CG_TRY(cg_pass_take_results(pass, round, g->k, &g->results));
    for (uint64_t first = 0; first < rows; first += round)
        CG_TRY(run_round(g, hits, first, cg_min(rows - first, round)));
    return NULL;
}

// Gives the job scratch memory if the graph can be a join, and that leaves the device room.
static cgrt_error *plan_join(graph *g, cg_self_join *job)
{
    cg_pass *pass = &g->pass;
    const cg_checked_query *query = pass->query;
    const cg_backend_ops *ops = pass->call.ops;
    const uint32_t space = query->parts[0].space;
    *job = (cg_self_join){.shape = cg_index_schema(query->index)->shapes[space],
                          .home = cg_snapshot_row_home(pass->snapshot, space),
                          .rows = pass->view->spaces[space].rows,
                          .ids = pass->view->ids,
                          .slots = pass->own_slots,
                          .count = (uint32_t)g->all_rows,
                          .has_steep_axes = pass->view->spaces[space].codes.has_steep_axes,
                          .k = (uint32_t)g->k,
                          .least_key = query->least_key,
                          .as_distances = query->as_distances,
                          .counters = query->index->counters};
    if (!ops->index.self_join || cg_pass_is_filtered(pass) || query->parts[0].source != space ||
        query->part_count > 1 || query->parts[0].weight != 1 ||
        query->desc.combination == CGRT_COMBINE_RANKS ||
        cg_part_kind(query, query->parts) != CG_SPACE_DENSE || job->home == CG_ROWS_PAGEABLE)
        return NULL;
    const uint64_t bytes = ops->index.self_join->scratch_bytes(pass->call.path, job);
    uint64_t free_bytes = 0;
    if (bytes)
        CG_TRY(ops->memory.free_bytes(query->index->context->backend, &free_bytes));
    if (bytes + g->all_rows * cg_results_bytes(g->k) <= free_bytes / 2 &&
        cg_hits_fit((double)(g->all_rows * g->k)))
        cg_log_and_drop(cg_pass_take(pass, bytes, &job->scratch));
    return NULL;
}

static cgrt_error *run_join(graph *g, cg_self_join *job, cgrt_hits *hits)
{
    cg_kernel_call *call = &g->pass.call;
    const double rows = (double)g->all_rows;
    CG_TRY(cg_hits_reserve(hits, g->all_rows * g->k));
    CG_TRY(cg_pass_take_results(&g->pass, g->all_rows, g->k, &g->results));
    job->results = g->results;
    while (job->share_done < 1) {
        const double before = job->share_done;
        g->pass.slices.done_when_idle = (uint64_t)(before * rows * JOIN_SHARE);
        CG_TRY(cg_slices_admit(&g->pass.slices, call, INFINITY));
        CG_TRY(call->ops->index.self_join->step(call->queue, job));
        touch_hits(g, (hit_span){hits, (uint64_t)(before * rows) * g->k,
                                 (uint64_t)(job->share_done * rows) * g->k});
    }
    return fetch_lists(g, hits, 0, g->all_rows);
}

// Makes the rows that the join gave up the pass's queries, and puts their lists in their places.
static cgrt_error *search_unjoined(graph *g, cgrt_hits *hits)
{
    cg_pass *pass = &g->pass;
    uint64_t *counts = hits->limits + 1;
    pass->query_count = 0;
    for (uint64_t row = 0; row < g->all_rows; row++)
        if (counts[row] == CG_NOT_JOINED)
            pass->slots[pass->query_count++] = pass->slots[row];
    if (!pass->query_count)
        return cg_slices_tell(&pass->slices, g->all_rows);
    CG_TRY(cg_upload(pass->call.stream, pass->own_slots, pass->slots,
                     pass->query_count * sizeof *pass->slots));
    cgrt_hits *found = NULL;
    CG_TRY(cg_hits_create(pass->query_count, &found));
    cgrt_error *error = search_rows(g, found);
    for (uint64_t row = 0, list = 0; !error && row < g->all_rows; row++) {
        if (counts[row] != CG_NOT_JOINED)
            continue;
        counts[row] = found->limits[list + 1] - found->limits[list];
        move_hits(hits, row * g->k, found, found->limits[list++], counts[row]);
    }
    cgrt_hits_destroy(found);
    return error;
}

static cgrt_error *list_rows(graph *g, cgrt_hits **hits)
{
    cg_pass *pass = &g->pass;
    g->all_rows = pass->query_count = pass->view->live_count;
    CG_TRY(cg_hits_create(g->all_rows, hits));
    uint64_t *ids = (*hits)->query_ids = malloc((g->all_rows + 1) * sizeof *ids);
    pass->slots = malloc((g->all_rows + 1) * sizeof *pass->slots);
    if (!ids || !pass->slots)
        return cg_error_no_host_memory();
    return cg_snapshot_list(pass->snapshot, pass->query->stream, ids, pass->slots);
}

// Sets `hits` even if it then fails.
static cgrt_error *link_rows(graph *g, cgrt_hits **hits)
{
    cg_pass *pass = &g->pass;
    const cg_checked_query *query = pass->query;
    CG_TRY(list_rows(g, hits));
    pass->slices.total = g->all_rows;
    CG_TRY(cg_slices_tell(&pass->slices, 0));
    if (!g->all_rows)
        return NULL;
    CG_TRY(cg_pass_start(pass, 0));
    if (g->all_rows >= CG_WORTH_COUNTING)
        CG_TRY(cg_pass_count_rows(pass));
    g->k = cg_min(query->desc.k, pass->selection.most);
    if (!cg_pass_is_filtered(pass) && !(query->desc.flags & CGRT_QUERY_THRESHOLD))
        CG_TRY(cg_hits_check_room(g->all_rows * g->k));
    const unsigned kept = pass->call.taken_count;
    cg_self_join job;
    CG_TRY(plan_join(g, &job));
    if (!job.scratch)
        return search_rows(g, *hits);
    CG_TRY(cg_scratch_release(&pass->call, kept, run_join(g, &job, *hits)));
    CG_TRY(search_unjoined(g, *hits));
    close_gaps(*hits, 0, g->all_rows, g->k);
    return NULL;
}

static cgrt_error *run(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *desc,
                       cgrt_progress_hook progress, void *user_data, cgrt_hits **hits)
{
    cg_checked_query query;
    CG_TRY(cg_query_check(&query, index, stream, CG_GRAPH, desc));
    CG_TRY(cg_stream_refuse_capture(stream, "a neighbour graph"));
    if (progress) {
        query.desc.progress = progress;
        query.desc.user_data = user_data;
    }
    graph g = {0};
    cgrt_hits *made = NULL;
    cgrt_error *error = cg_pass_open(&g.pass, &query, NULL);
    error = cg_pass_close(&g.pass, error ? error : link_rows(&g, &made));
    return cg_hits_finish(made, error, hits);
}

cgrt_error *cgrt_index_neighbour_graph(cgrt_index *index, cgrt_stream *stream,
                                       const cgrt_query_desc *desc, cgrt_progress_hook progress,
                                       void *user_data, cgrt_hits **hits)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_REQUIRE(hits);
    CG_RETURN_CALL(index->context, run(index, stream, desc, progress, user_data, hits));
}
