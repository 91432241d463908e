#include "search/sparse_part.h"

#include "index/terms.h"
#include "index/transport.h"

#include <stdlib.h>

enum {
    // A term that is read takes as long as so many multiply-adds of codes.
    TERM_COST_ON_CPU = 16,
    TERM_COST_ON_GPU = 512,
    // Fewer would share too little of what they read.
    LEAST_SLICED_QUERIES = 8,
};

cgrt_error *cg_take_query_terms(const cg_checked_query *query, const cgrt_space_queries *theirs,
                                cg_query_part *part)
{
    const cgrt_space_config *space = &cg_index_schema(query->index)->spaces[part->space];
    const uint64_t *offsets = part->token_offsets;
    const uint64_t count = query->desc.query_count;
    if (cg_part_kind(query, part) != CG_SPACE_SPARSE)
        return theirs->terms
                   ? cg_invalid("space \"%s\" is not sparse, so it takes no terms", space->name)
                   : NULL;
    part->vectors.rows = 0;
    if (query->stored || !count)
        return NULL;
    part->terms = theirs->terms;
    cg_given_terms given = {theirs->terms, theirs->values};
    CG_TRY(cg_check_given_terms(query->index->context, space->name, given, theirs->ld,
                                offsets[count]));
    cg_term *terms =
        malloc(cg_min(offsets[count] - offsets[0] + 1, CGRT_INDEX_MAX_TERMS) * sizeof *terms);
    cgrt_error *error = terms ? NULL : cg_error_no_host_memory();
    for (uint64_t i = 0; i < count && !error; i++) {
        const uint64_t length = offsets[i + 1] - offsets[i];
        cg_read_given_terms(&given, offsets[i], length, terms);
        const cg_terms_fault fault = cg_sort_terms(terms, length, (uint32_t)space->dim);
        if (*fault.text)
            error = cg_invalid("query %" PRIu64 " %s, in space \"%s\"", i, fault.text, space->name);
    }
    free(terms);
    return error;
}

// Query i has the source's terms from offsets[i] up to offsets[i + 1].
typedef struct query_source {
    const uint64_t *offsets;
    cg_term_reader read;
    void *terms;
} query_source;

// Sorts a query's terms, and moves those that count to their start.
static cg_sparse_query prepare_query(const cg_space_shape *shape, cg_term *terms, uint32_t first,
                                     uint64_t count)
{
    cg_sparse_query query = {.first = first};
    cg_sort_terms(terms + first, count, shape->dim);
    double squares = 0;
    for (const cg_term *term = terms + first; term < terms + first + count; term++) {
        squares += (double)term->weight * (double)term->weight;
        if (term->weight != 0)
            terms[first + query.count++] = *term;
    }
    if (!isfinite(squares))
        return (cg_sparse_query){.factor = (double)NAN};
    query.factor = shape->metric == CG_COSINE ? cg_inverse_length(squares) : 1;
    return query;
}

static cgrt_error *prepare_queries(const cg_score_terms *job, query_source source,
                                   cg_sparse_query *queries)
{
    const uint64_t *offsets = source.offsets;
    cg_term *terms = (cg_term *)(queries + job->query_count);
    CG_TRY(source.read(source.terms, offsets[0], offsets[job->query_count] - offsets[0], terms));
    for (uint32_t i = 0; i < job->query_count; i++)
        queries[i] = prepare_query(&job->rows.shape, terms, (uint32_t)(offsets[i] - offsets[0]),
                                   offsets[i + 1] - offsets[i]);
    return NULL;
}

static cgrt_error *load_queries(cg_pass *pass, query_source source, cg_score_terms *job)
{
    const uint64_t bytes = job->query_count * sizeof(cg_sparse_query) +
                           (source.offsets[job->query_count] - source.offsets[0]) * sizeof(cg_term);
    job->queries = NULL;
    if (bytes <= sizeof job->held)
        return prepare_queries(job, source, job->held);
    void *memory = NULL;
    CG_TRY(cg_pass_take(pass, bytes, &memory));
    job->queries = memory;
    cg_sparse_query *queries = malloc(bytes);
    cgrt_error *error = queries ? prepare_queries(job, source, queries) : cg_error_no_host_memory();
    // A GPU's driver stages them before the copy returns.
    cgrt_stream *stream = pass->query->stream;
    if (!error)
        error =
            cg_copy(stream, memory, queries, bytes, stream->context->backend->shares_host_memory);
    free(queries);
    return error ? error : cg_kernel_call_fork(&pass->call);
}

// How many one query reads, at most.
static double terms_read(const cg_pass *pass, uint32_t space, const cg_score_terms *job)
{
    const uint32_t live = (uint32_t)cg_max(pass->view->live_count, 1);
    const uint32_t listed = job->selection.most;
    const double rows = !job->selection.slots || cg_postings_pay(job, listed) ? live : listed;
    const double row_terms = (double)cg_snapshot_vector_count(pass->snapshot, space) / live;
    return (rows + 1) * (row_terms + 1);
}

static cgrt_error *run_jobs(cg_pass *pass, uint32_t space, query_source source, uint64_t count,
                            cg_score_terms *job)
{
    cg_kernel_call *call = &pass->call;
    const double terms = terms_read(pass, space, job);
    const bool on_cpu = call->stream->context->backend->shares_host_memory;
    const double work = terms * (on_cpu ? TERM_COST_ON_CPU : TERM_COST_ON_GPU);
    const uint64_t most =
        cg_max((uint64_t)(cg_slice_work(call->stream->context) / work), LEAST_SLICED_QUERIES);
    const unsigned kept = call->taken_count;
    while (count) {
        job->query_count = 1;
        while (job->query_count < cg_min(count, most) &&
               source.offsets[job->query_count + 1] - source.offsets[0] <= CG_LIST_BATCH)
            job->query_count++;
        job->most_terms = (uint64_t)(terms * job->query_count);
        CG_TRY(cg_slices_admit(&pass->slices, call, work * job->query_count));
        CG_TRY(load_queries(pass, source, job));
        CG_TRY(cg_scratch_release(call, kept,
                                  call->ops->index.score_terms(call->queue, job, &call->scratch)));
        count -= job->query_count;
        source.offsets += job->query_count;
        job->faults += job->query_count;
        job->keys += (uint64_t)job->query_count * job->rows.slots;
    }
    return NULL;
}

// A space that ranks rows by itself leaves out those that share no term.
static bool ranks_alone(const cg_checked_query *query)
{
    return query->operation != CG_SCORES &&
           (query->part_count == 1 || query->desc.combination == CGRT_COMBINE_RANKS);
}

cgrt_error *cg_score_sparse_part(cg_pass *pass, const cg_query_part *asked, uint64_t first,
                                 uint64_t count, cg_selection rows, float *keys, cg_part *part)
{
    const cg_checked_query *query = pass->query;
    cg_score_terms job = {.rows = cg_sparse_rows_of(pass->view, part->space, part->shape),
                          .selection = rows,
                          .unmatched_key = ranks_alone(query) ? -INFINITY : 0,
                          .faults = (void *)(keys + count * pass->view->slots)};
    part->given_keys = job.keys = keys;
    part->given_faults = job.faults;
    if (!query->stored) {
        const query_source given = {asked->token_offsets + first, cg_read_given_terms,
                                    &(cg_given_terms){asked->terms, asked->vectors.data}};
        return run_jobs(pass, part->space, given, count, &job);
    }
    cg_index_work work = cg_work_begin(query->stream);
    cg_vector_list list;
    cgrt_error *error = cg_vector_list_open(&list, pass->snapshot, &work, asked->source, count,
                                            pass->slots + first);
    const query_source stored = {list.tokens.offsets, cg_read_stored_terms,
                                 &(cg_stored_terms){&list, &work}};
    error = cg_work_end(&work, error ? error : run_jobs(pass, part->space, stored, count, &job));
    cg_vector_list_close(&list);
    return error;
}
