// Every hit within a threshold. A batch's hits are gathered on the device in a pool, which counts
// past its end. If they did not fit, the batch runs again with a pool of the right size.
#include "search/batch.h"
#include "search/hits.h"

#include <stdlib.h>

enum {
    FIRST_CAPACITY = 1 << 20,
    // A batch that finds more is cut, unless it is one query.
    MOST_CAPACITY = CG_SCRATCH_BLOCK / sizeof(cg_hit)
};

typedef struct range_search {
    cg_pass pass;
    cgrt_hits *hits;
    uint64_t batch;
    uint64_t capacity;
    // The hits of all the queries are known to fit.
    bool counted;
} range_search;

// A batch's hits, grouped by query.
typedef struct batch_hits {
    cg_hit *grouped;
    const uint64_t *limits;
    cgrt_hits *hits;
    bool as_distances;
} batch_hits;

static int best_first(const void *a, const void *b)
{
    const cg_hit *first = a;
    const cg_hit *second = b;
    return cg_is_better(*second, *first) - cg_is_better(*first, *second);
}

static void sort_query(void *argument, uint64_t query, unsigned slot)
{
    (void)slot;
    const batch_hits *batch = argument;
    const uint64_t start = batch->limits[query];
    const uint64_t count = batch->limits[query + 1] - start;
    cg_hit *own = batch->grouped + (start - batch->limits[0]);
    qsort(own, count, sizeof *own, best_first);
    for (uint64_t i = 0; i < count; i++) {
        batch->hits->ids[start + i] = own[i].id;
        batch->hits->scores[start + i] = cg_score_of(own[i].key, batch->as_distances);
    }
}

// Sets limits[1] to limits[queries], which are 0 before.
static void group_by_query(const cg_hit *found, uint64_t count, uint64_t queries, uint64_t *limits,
                           cg_hit *grouped)
{
    uint64_t *ends = limits + 1;
    for (uint64_t i = 0; i < count; i++)
        ends[found[i].query]++;
    uint64_t start = limits[0];
    for (uint64_t query = 0; query < queries; query++) {
        const uint64_t own = ends[query];
        ends[query] = start;
        start += own;
    }
    for (uint64_t i = 0; i < count; i++)
        grouped[ends[found[i].query]++ - limits[0]] = found[i];
}

static cgrt_error *keep_hits(range_search *search, uint64_t first, uint64_t queries,
                             const cg_hit *pool, uint64_t count)
{
    const cg_checked_query *query = search->pass.query;
    uint64_t *limits = search->hits->limits + first;
    CG_TRY(cg_hits_reserve(search->hits, limits[0] + count));
    cg_hit *found = malloc((2 * count + 1) * sizeof *found);
    if (!found)
        return cg_error_too_many_hits(limits[0] + count);
    cgrt_error *error = cg_copy(query->stream, found, pool, count * sizeof *found, true);
    if (!error) {
        batch_hits batch = {found + count, limits, search->hits, query->as_distances};
        group_by_query(found, count, queries, limits, batch.grouped);
        cg_workers_run(query->index->context->workers, queries, sort_query, &batch);
    }
    free(found);
    return error;
}

// The pool and the queries last until the call's scratch is released.
static cgrt_error *find_hits(cg_pass *pass, uint64_t first, uint64_t queries, cg_hit_pool *pool,
                             uint64_t *count)
{
    cg_kernel_call *call = &pass->call;
    void *memory = NULL;
    CG_TRY(cg_pass_take(pass, CG_ALIGNMENT + pool->capacity * sizeof(cg_hit), &memory));
    pool->count = memory;
    pool->hits = cg_pointer(cg_address(memory) + CG_ALIGNMENT);
    CG_TRY(call->ops->memory.fill(call->queue, pool->count, 0, sizeof *pool->count));
    cg_search job;
    CG_TRY(cg_batch_load_search(pass, first, queries, &job));
    job.pool = *pool;
    CG_TRY(cg_batch_search(pass, &job));
    CG_TRY(cg_kernel_call_join(call));
    return cg_copy(call->stream, count, pool->count, sizeof *count, true);
}

// `total` is the hits of the queries before `first`. If the rest would be too many at that rate,
// they are counted now, so that a refusal comes before memory is filled.
static cgrt_error *check_room_ahead(range_search *search, uint64_t first, uint64_t total)
{
    cg_pass *pass = &search->pass;
    CG_TRY(cg_hits_check_room(total));
    if (search->counted || cg_hits_fit((double)total / (double)first * (double)pass->query_count))
        return NULL;
    const unsigned kept = pass->call.taken_count;
    for (; first < pass->query_count; first += search->batch) {
        const uint64_t queries = cg_min(pass->query_count - first, search->batch);
        uint64_t count = 0;
        CG_TRY(cg_scratch_release(&pass->call, kept,
                                  find_hits(pass, first, queries, &(cg_hit_pool){0}, &count)));
        total += count;
        CG_TRY(cg_hits_check_room(total));
    }
    search->counted = true;
    return NULL;
}

// Runs a batch, and keeps its hits if they fit the pool. Otherwise it changes the pool or the
// batch.
static cgrt_error *try_batch(range_search *search, uint64_t *first)
{
    const uint64_t queries = cg_min(search->pass.query_count - *first, search->batch);
    cg_hit_pool pool = {.capacity = search->capacity};
    uint64_t count = 0;
    CG_TRY(find_hits(&search->pass, *first, queries, &pool, &count));
    // Sorting many hits takes the host longer than finding them took the device.
    if (count >= FIRST_CAPACITY)
        cg_slices_cut(&search->pass.slices);
    CG_TRY(check_room_ahead(search, *first + queries, search->hits->limits[*first] + count));
    if (count <= search->capacity) {
        CG_TRY(keep_hits(search, *first, queries, pool.hits, count));
        *first += queries;
        return NULL;
    }
    if (count > MOST_CAPACITY)
        search->batch = cg_max(queries / (2 * cg_div_ceil(count, MOST_CAPACITY)), 1);
    search->capacity = queries == 1 ? count : cg_min(count, MOST_CAPACITY);
    return NULL;
}

static cgrt_error *run_batches(range_search *search)
{
    cg_pass *pass = &search->pass;
    CG_TRY(cg_hits_create(pass->query_count, &search->hits));
    if (!pass->query_count || !pass->view->live_count)
        return NULL;
    CG_TRY(cg_pass_start(pass, 0));
    search->batch = cg_batch_size(pass, 0, 0);
    search->capacity = cg_min(search->batch * pass->selection.most, FIRST_CAPACITY);
    const unsigned kept = pass->call.taken_count;
    for (uint64_t first = 0; first < pass->query_count;)
        CG_TRY(cg_scratch_release(&pass->call, kept, try_batch(search, &first)));
    return NULL;
}

static cgrt_error *run(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *desc,
                       cgrt_hits **hits)
{
    cg_checked_query query;
    CG_TRY(cg_query_check(&query, index, stream, CG_RANGE, desc));
    CG_TRY(cg_stream_refuse_capture(stream, "a range search"));
    CG_TRY(cg_query_check_arrays(&query, NULL, 0));
    range_search search = {0};
    cgrt_error *error = cg_pass_open(&search.pass, &query, NULL);
    error = cg_pass_close(&search.pass, error ? error : run_batches(&search));
    return cg_hits_finish(search.hits, error, hits);
}

cgrt_error *cgrt_index_range_query(cgrt_index *index, cgrt_stream *stream,
                                   const cgrt_query_desc *desc, cgrt_hits **hits)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_REQUIRE(hits);
    CG_RETURN_CALL(index->context, run(index, stream, desc, hits));
}
