// Every hit within a threshold. A batch's hits are gathered on the device in a pool, which counts
// past its end. If they did not fit, the batch runs again with a pool of the right size.
#include "core/system.h"
#include "index/cpu/best.h"
#include "index/order_hits.h"
#include "search/batch.h"
#include "search/hits.h"

#include <stdlib.h>

enum {
    FIRST_CAPACITY = 1 << 20,
    // A GPU's scratch costs nothing until it is written.
    FIRST_GPU_CAPACITY = 1 << 22,
    // Up to so many hits, the host sorts them sooner than a device's launches do.
    FEW_HITS = 1024,
    // The first batch of a search that may have too many hits. Each next one is four times as
    // large.
    CAUTIOUS_BATCH = 16,
    // So many hits take about as long to count as a GPU's slice of work.
    SOON_COUNTED = 1 << 28,
    MOST_SAMPLED_QUERIES = 1024,
    // A batch that finds more is cut, unless it is one query.
    MOST_CAPACITY = CG_SCRATCH_BLOCK / sizeof(cg_hit)
};

typedef struct range_search {
    cg_pass pass;
    cgrt_hits *hits;
    uint64_t batch;
    uint64_t full_batch;
    uint64_t capacity;
    // The hits of all the queries are known to fit.
    bool counted;
} range_search;

// A batch's hits, grouped by query.
typedef struct batch_hits {
    cg_hit *grouped;
    cg_hit *spare;
    const uint64_t *limits;
    cgrt_hits *hits;
    bool as_distances;
} batch_hits;

static void sort_query(void *argument, uint64_t query, unsigned slot)
{
    (void)slot;
    const batch_hits *batch = argument;
    const uint64_t start = batch->limits[query];
    const uint64_t count = batch->limits[query + 1] - start;
    cg_hit *own = batch->grouped + (start - batch->limits[0]);
    cg_sort_hits(own, batch->spare + (own - batch->grouped), (uint32_t)count, (uint32_t)count);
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

static cgrt_error *sort_on_host(range_search *search, uint64_t *limits, uint64_t queries,
                                const cg_hit *pool, uint64_t count)
{
    const cg_checked_query *query = search->pass.query;
    cg_hit *found = malloc((2 * count + 1) * sizeof *found);
    if (!found)
        return cg_error_too_many_hits(limits[0] + count);
    cgrt_error *error = cg_copy(query->stream, found, pool, count * sizeof *found, true);
    if (!error) {
        batch_hits batch = {found + count, found, limits, search->hits, query->as_distances};
        group_by_query(found, count, queries, limits, batch.grouped);
        if (count > FEW_HITS)
            cg_workers_run(query->index->context->workers, queries, sort_query, &batch);
        for (uint64_t i = 0; count <= FEW_HITS && i < queries; i++)
            sort_query(&batch, i, 0);
    }
    free(found);
    return error;
}

static cgrt_error *sort_on_device(range_search *search, uint64_t *limits, uint64_t queries,
                                  cg_hit *pool, uint64_t count)
{
    cg_pass *pass = &search->pass;
    cg_kernel_call *call = &pass->call;
    cg_order_hits job = {.hits = pool,
                         .count = (uint32_t)count,
                         .query_count = (uint32_t)queries,
                         .longest = (uint32_t)cg_min(count, pass->selection.most),
                         .as_distances = pass->query->as_distances};
    cg_array_pair arrays[] = {
        {NULL, (char *)(limits + 1), queries * sizeof *job.ends},
        {NULL, (char *)(search->hits->ids + limits[0]), count * sizeof *job.ids},
        {NULL, (char *)(search->hits->scores + limits[0]), count * sizeof *job.scores}};
    void *memory = NULL;
    CG_TRY(cg_pass_take(pass, cg_total_bytes(arrays, CG_COUNT(arrays)), &memory));
    arrays[0].device = (char *)(job.ends = memory);
    arrays[1].device = (char *)(job.ids = job.ends + queries);
    arrays[2].device = (char *)(job.scores = (void *)(job.ids + count));
    CG_TRY(cg_kernel_call_fork(call));
    CG_TRY(call->ops->index.order_hits(call->queue, &job, &call->scratch));
    CG_TRY(cg_kernel_call_join(call));
    CG_TRY(cg_copy_all(call->stream, arrays, CG_COUNT(arrays), false));
    for (uint64_t i = 1; i <= queries; i++)
        limits[i] += limits[0];
    return NULL;
}

static cgrt_error *keep_hits(range_search *search, uint64_t first, uint64_t queries, cg_hit *pool,
                             uint64_t count)
{
    uint64_t *limits = search->hits->limits + first;
    CG_TRY(cg_hits_reserve(search->hits, limits[0] + count));
    return search->pass.call.ops->index.order_hits && count > FEW_HITS
               ? sort_on_device(search, limits, queries, pool, count)
               : sort_on_host(search, limits, queries, pool, count);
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

static cgrt_error *count_hits(cg_pass *pass, uint64_t first, uint64_t queries, uint64_t *count)
{
    const unsigned kept = pass->call.taken_count;
    return cg_scratch_release(&pass->call, kept,
                              find_hits(pass, first, queries, &(cg_hit_pool){0}, count));
}

// Refuses a search if queries drawn at random have far too many hits. Were the whole to fit, the
// chance of drawing so many would be below 1e-12, by Chernoff's bound.
static cgrt_error *check_room_by_sample(cg_pass *pass)
{
    const double rows = pass->selection.most;
    const double fitting_share = (double)cg_most_hits() / (double)pass->query_count / rows;
    const uint64_t draws = cg_min(pass->query_count / 16, MOST_SAMPLED_QUERIES);
    double shares = 0;
    for (uint64_t drawn = 1; drawn <= draws; drawn++) {
        uint64_t count = 0;
        CG_TRY(count_hits(pass, cg_random_seed() % pass->query_count, 1, &count));
        shares += (double)count / rows;
        const double fitting = (double)drawn * fitting_share;
        if (shares > fitting &&
            shares - fitting + shares * log(fitting / shares) < log(1e-12 / MOST_SAMPLED_QUERIES))
            return cg_error_too_many_hits(cg_most_hits());
    }
    return NULL;
}

// `total` is the hits of the queries before `first`. If the rest would be too many at that rate,
// they are counted now, so that a refusal comes before memory is filled.
static cgrt_error *check_room_ahead(range_search *search, uint64_t first, uint64_t total)
{
    cg_pass *pass = &search->pass;
    CG_TRY(cg_hits_check_room(total));
    if (search->counted || cg_hits_fit((double)total / (double)first * (double)pass->query_count))
        return NULL;
    CG_TRY(check_room_by_sample(pass));
    for (; first < pass->query_count; first += search->full_batch) {
        uint64_t count = 0;
        CG_TRY(
            count_hits(pass, first, cg_min(pass->query_count - first, search->full_batch), &count));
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
    // Sorting and copying many hits takes longer than finding them did.
    if (count >= FIRST_CAPACITY)
        cg_slices_cut(&search->pass.slices);
    CG_TRY(check_room_ahead(search, *first + queries, search->hits->limits[*first] + count));
    if (count <= search->capacity) {
        CG_TRY(keep_hits(search, *first, queries, pool.hits, count));
        *first += queries;
        search->batch = cg_min(4 * search->batch, search->full_batch);
        return NULL;
    }
    if (count > MOST_CAPACITY)
        search->full_batch = search->batch =
            cg_max(queries / (2 * cg_div_ceil(count, MOST_CAPACITY)), 1);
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
    if (pass->query_count >= CG_WORTH_COUNTING)
        CG_TRY(cg_pass_count_rows(pass));
    const uint64_t rows = pass->selection.most;
    search->batch = search->full_batch = cg_batch_size(pass, 0, 0);
    search->capacity =
        cg_min(search->batch * rows,
               pass->call.ops->index.order_hits ? FIRST_GPU_CAPACITY : FIRST_CAPACITY);
    const double pairs = (double)pass->query_count * (double)rows;
    if (pairs > SOON_COUNTED && !cg_hits_fit(pairs))
        search->batch = cg_min(search->batch, CAUTIOUS_BATCH);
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
