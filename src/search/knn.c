// One search of a caller's rows. The backend may read them where they lie. Otherwise they go into
// an index for this call, which also says what is wrong with a row that the backend had doubts of.
#include "index/transport.h"
#include "search/query.h"
#include "search/slices.h"

#include <cgrt/index_rows.h>
#include <cgrt/knn.h>
#include <stdlib.h>

// So few queries are bound by memory, and no slice of a call could be much shorter.
enum { FEW_QUERIES = 16 };
enum { QUERIES, ROWS, IDS, SCORES, ARRAYS };

static const cgrt_knn_desc defaults = {.k = 10, .query_ld = CGRT_AUTO, .row_ld = CGRT_AUTO};
static const cg_layout layout = {"cgrt_knn_desc", sizeof defaults, &defaults};

void cgrt_knn_desc_init(cgrt_knn_desc *desc, uint64_t size)
{
    cg_sized_init(&layout, desc, size);
}

static cgrt_error *read_desc(const cgrt_knn_desc *theirs, cgrt_knn_desc *desc)
{
    CG_TRY(cg_sized_read(&layout, theirs, desc));
    CG_TRY(cg_check_f32(desc->dtype, 0));
    if (desc->dim < 1 || desc->dim > CGRT_INDEX_MAX_DIM)
        return cg_invalid("dim is %" PRIu64 "; it must be 1 to %d", desc->dim, CGRT_INDEX_MAX_DIM);
    if (desc->row_count > CGRT_INDEX_MAX_ROWS)
        return cg_invalid("row_count is %" PRIu64 "; the most is %" PRIu64, desc->row_count,
                          (uint64_t)CGRT_INDEX_MAX_ROWS);
    if (desc->metric > CGRT_METRIC_L2)
        return cg_invalid("metric is %u; use CGRT_METRIC_COSINE, _DOT or _L2", desc->metric);
    return cg_check_k("k", desc->k);
}

static uint64_t bytes_of(const cg_array *array)
{
    return array->rows * array->columns *
           (array->element_bytes ? array->element_bytes : sizeof(float));
}

// An index of the rows would take more.
static bool has_room_for_rows(const cgrt_context *context, uint64_t bytes)
{
    uint64_t free_bytes = 0;
    return !cg_log_and_drop(cg_ops(context)->memory.free_bytes(context->backend, &free_bytes)) &&
           bytes <= free_bytes / 2;
}

static bool may_search_in_place(const cgrt_context *context, const cgrt_knn_desc *desc,
                                const cg_array *arrays)
{
    const double work = (double)desc->query_count * (double)desc->row_count * (double)desc->dim;
    bool fits = arrays[ROWS].ld <= UINT32_MAX / sizeof(float) && desc->query_count <= INT32_MAX;
    for (int i = 0; i < ARRAYS; i++)
        fits &= !arrays[i].pageable || bytes_of(&arrays[i]) <= CG_SCRATCH_BLOCK ||
                (i == ROWS && has_room_for_rows(context, bytes_of(&arrays[i])));
    return fits && desc->query_count && desc->row_count &&
           (desc->query_count <= FEW_QUERIES || work <= cg_slice_work(context));
}

static cgrt_error *run_in_place(cg_kernel_call *call, const cg_array *arrays, cg_search *job,
                                bool *done)
{
    // The arrays, or stand-ins for those that kernels cannot reach.
    void *places[ARRAYS];
    for (int i = 0; i < ARRAYS; i++) {
        places[i] = cg_array_output(&arrays[i]);
        if (arrays[i].pageable)
            CG_TRY(call->scratch.take(&call->scratch, bytes_of(&arrays[i]), &places[i]));
    }
    cg_operand inputs[IDS];
    for (int i = 0; i < IDS; i++)
        CG_TRY(
            cg_reachable_rows(call->stream, &arrays[i], 0, arrays[i].rows, places[i], &inputs[i]));
    job->scoring.parts[0].queries = inputs[QUERIES].data;
    job->scoring.parts[0].query_ld = inputs[QUERIES].ld;
    job->scoring.parts[0].shape.row_bytes = (uint32_t)(inputs[ROWS].ld * sizeof(float));
    job->results = (cg_results){places[IDS], places[SCORES], NULL};
    void *word = NULL;
    uint32_t doubt = 0;
    CG_TRY(call->scratch.take(&call->scratch, sizeof doubt, &word));
    CG_TRY(call->ops->memory.fill(call->queue, word, 0, sizeof doubt));
    CG_TRY(call->ops->index.search_in_place(call->queue, job, inputs[ROWS].data, word,
                                            &call->scratch));
    CG_TRY(cg_kernel_call_join(call));
    for (int i = IDS; i < ARRAYS; i++)
        if (arrays[i].pageable)
            CG_TRY(cg_copy(call->stream, cg_array_output(&arrays[i]), places[i],
                           bytes_of(&arrays[i]), false));
    CG_TRY(cg_copy(call->stream, &doubt, word, sizeof doubt, true));
    *done = !doubt;
    return NULL;
}

static cgrt_error *try_in_place(cgrt_stream *stream, const cgrt_knn_desc *desc,
                                const cg_array *arrays, bool *done)
{
    const cg_index_ops *ops = &cg_ops(stream->context)->index;
    if (!ops->search_in_place || !may_search_in_place(stream->context, desc, arrays))
        return NULL;
    const uint32_t dim = (uint32_t)desc->dim;
    cg_search job = {.scoring = {.query_count = (uint32_t)desc->query_count,
                                 .part_count = 1,
                                 .as_distances = desc->metric == CGRT_METRIC_L2,
                                 .parts = {{.shape = {.dim = dim,
                                                      .ld = dim,
                                                      .metric = desc->metric,
                                                      .storage = CG_STORAGE_F32},
                                            .weight = 1}}},
                     .slots = (uint32_t)desc->row_count,
                     .selection.most = (uint32_t)desc->row_count,
                     .least_key = -INFINITY,
                     .k = (uint32_t)desc->k};
    if (!ops->is_best_in_place(stream->queue, &job))
        return NULL;
    cg_kernel_call call;
    cgrt_error *error = cg_kernel_call_start(&call, stream, desc->query_count);
    error = cg_kernel_call_finish(&call, error ? error : run_in_place(&call, arrays, &job, done));
    // A caller that is told of a failure is free to drop its arrays.
    if (error)
        cg_log_and_drop(cg_stream_synchronize(stream));
    return error;
}

static cgrt_error *add_rows(cgrt_index *index, cgrt_stream *stream, const cgrt_knn_desc *desc,
                            const void *rows)
{
    uint64_t *numbers = malloc((desc->row_count + 1) * sizeof *numbers);
    if (!numbers)
        return cg_error_no_host_memory();
    for (uint64_t i = 0; i < desc->row_count; i++)
        numbers[i] = i;
    const cgrt_space_rows space = {.struct_size = sizeof space, .values = rows, .ld = desc->row_ld};
    const cgrt_write_desc write = {.struct_size = sizeof write,
                                   .count = desc->row_count,
                                   .ids = numbers,
                                   .spaces = &space,
                                   .space_count = 1,
                                   .progress = desc->progress,
                                   .user_data = desc->user_data};
    cgrt_error *error = cgrt_index_write(index, stream, &write, NULL);
    free(numbers);
    return error;
}

static cgrt_error *search_an_index(cgrt_stream *stream, const cgrt_knn_desc *desc,
                                   const void *queries, const void *rows, cg_results results)
{
    const cgrt_index_config config = {sizeof config, desc->dim, desc->metric, CGRT_DTYPE_F32};
    const cgrt_space_queries space = {
        .struct_size = sizeof space, .values = queries, .ld = desc->query_ld, .weight = 1};
    const cgrt_query_desc query = {.struct_size = sizeof query,
                                   .query_count = desc->query_count,
                                   .k = desc->k,
                                   .spaces = &space,
                                   .space_count = 1,
                                   .flags = CGRT_QUERY_WAIT,
                                   .progress = desc->progress,
                                   .user_data = desc->user_data};
    cgrt_index *index = NULL;
    CG_TRY(cgrt_index_create(stream->context, &config, &index));
    cgrt_error *error = add_rows(index, stream, desc, rows);
    if (!error)
        error = cgrt_index_query(index, stream, &query, results.ids, results.scores, NULL);
    cgrt_index_destroy(index);
    return error;
}

static cgrt_error *run(cgrt_stream *stream, const cgrt_knn_desc *theirs, const void *queries,
                       const void *rows, cg_results results)
{
    cgrt_knn_desc desc;
    CG_TRY(read_desc(theirs, &desc));
    CG_TRY(cg_stream_refuse_capture(stream, "a search with no index"));
    cg_array arrays[ARRAYS] = {
        [QUERIES] = {"queries", queries, desc.query_count, desc.dim, desc.query_ld,
                     .anywhere = true},
        [ROWS] = {"rows", rows, desc.row_count, desc.dim, desc.row_ld, .anywhere = true},
        [IDS] = {"ids", results.ids, desc.query_count, desc.k, CGRT_AUTO, sizeof *results.ids,
                 .written = true, .anywhere = true},
        [SCORES] = {"scores", results.scores, desc.query_count, desc.k, CGRT_AUTO, .written = true,
                    .anywhere = true}};
    CG_TRY(cg_check_arrays(stream, arrays, ARRAYS));
    bool done = false;
    CG_TRY(try_in_place(stream, &desc, arrays, &done));
    return done ? NULL : search_an_index(stream, &desc, queries, rows, results);
}

cgrt_error *cgrt_knn(cgrt_stream *stream, const cgrt_knn_desc *desc, const void *queries,
                     const void *rows, uint64_t *ids, float *scores)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(stream->context,
                   run(stream, desc, queries, rows, (cg_results){ids, scores, NULL}));
}
