#include "index/terms.h"

#include "index/transport.h"
#include "index/write.h"

#include <stdio.h>
#include <stdlib.h>

_Static_assert(CGRT_INDEX_MAX_TERMS <= CG_LIST_BATCH, "a batch holds a whole row");

cgrt_error *cg_check_given_terms(cgrt_context *context, const char *space, cg_given_terms given,
                                 uint64_t ld, uint64_t count)
{
    if (ld != CGRT_AUTO)
        return cg_invalid("space \"%s\" is sparse, so its ld must be CGRT_AUTO", space);
    if (count && !given.terms)
        return cg_invalid("space \"%s\" is sparse, so it needs terms beside its values", space);
    const uint64_t bytes = cg_min(count, UINT64_MAX / sizeof(float)) * sizeof(float);
    CG_TRY(cg_check_host_memory(context, "terms", given.terms, bytes));
    return cg_check_host_memory(context, "the array of a sparse space's weights", given.weights,
                                bytes);
}

static int by_term(const void *a, const void *b)
{
    const uint32_t first = ((const cg_term *)a)->term;
    const uint32_t second = ((const cg_term *)b)->term;
    return (first > second) - (first < second);
}

// The place of the first term that is not above the one before, or else `count`.
static uint64_t rising_length(const cg_term *terms, uint64_t count)
{
    uint64_t length = cg_min(count, 1);
    while (length < count && terms[length - 1].term < terms[length].term)
        length++;
    return length;
}

cg_terms_fault cg_sort_terms(cg_term *terms, uint64_t count, uint32_t dim)
{
    uint64_t rising = rising_length(terms, count);
    if (rising < count) {
        qsort(terms, count, sizeof *terms, by_term);
        rising = rising_length(terms, count);
    }
    cg_terms_fault fault = {""};
    if (count && terms[count - 1].term >= dim)
        snprintf(fault.text, sizeof fault.text, "has term %u, but the dimension is %u",
                 terms[count - 1].term, dim);
    else if (rising < count)
        snprintf(fault.text, sizeof fault.text, "has term %u twice", terms[rising].term);
    return fault;
}

cgrt_error *cg_read_given_terms(void *given_terms, uint64_t first, uint64_t count, cg_term *terms)
{
    const cg_given_terms *given = given_terms;
    for (uint64_t i = 0; i < count; i++)
        terms[i] = (cg_term){given->terms[first + i], given->weights[first + i]};
    return NULL;
}

cgrt_error *cg_read_stored_terms(void *stored_terms, uint64_t first, uint64_t count, cg_term *terms)
{
    const cg_stored_terms *stored = stored_terms;
    const cg_vector_list *list = stored->list;
    return count ? cg_vectors_download(stored->work, &list->vectors, count,
                                       cg_token_list_places(&list->tokens, first, count), terms)
                 : NULL;
}

// Of terms that are sorted already, so that a row that was taken is taken again from its file.
static cg_terms_fault check_weights(const cg_term *terms, uint64_t count, uint32_t metric)
{
    double squares = 0;
    for (uint64_t i = 0; i < count; i++)
        squares += (double)terms[i].weight * (double)terms[i].weight;
    if (!isfinite(squares))
        return (cg_terms_fault){"holds a NaN or an infinity"};
    if (metric != CG_COSINE && squares > CG_LONGEST_SQUARED)
        return (cg_terms_fault){"is longer than 1e18, the limit for dot"};
    return (cg_terms_fault){""};
}

static cgrt_error *check_row(cg_write *write, uint64_t row, cg_term *terms)
{
    const cg_space_shape *shape = &write->table->spaces[write->space].shape;
    const cg_token_span span = write->tokens.spans[row];
    if (span.first == CG_NO_PLACE)
        return NULL;
    cg_terms_fault fault = cg_sort_terms(terms, span.count, shape->dim);
    if (!*fault.text)
        fault = check_weights(terms, span.count, shape->metric);
    return *fault.text ? cg_write_refuse_row(write, write->space, row, "", fault.text) : NULL;
}

static cgrt_error *write_batches(cg_write *write, cg_term_reader read, void *source, cg_term *batch)
{
    const cg_token_list *list = &write->tokens;
    const uint64_t in_all = list->offsets[list->rows];
    void *column = cg_column_start(&write->table->spaces[write->space].columns[CG_ROWS_COLUMN]);
    for (uint64_t row = 0, first = 0; first < in_all; first = list->offsets[row]) {
        const uint64_t end = in_all - first <= CG_LIST_BATCH
                                 ? list->rows
                                 : cg_token_list_row_of(list, first + CG_LIST_BATCH);
        const uint64_t count = list->offsets[end] - first;
        CG_TRY(read(source, first, count, batch));
        for (; row < end; row++)
            CG_TRY(check_row(write, row, batch + (list->offsets[row] - first)));
        CG_TRY(cg_work_scatter(write->work, count, batch, sizeof *batch, column,
                               cg_token_list_places(list, first, count)));
        CG_TRY(cg_work_step(write->work, count * sizeof *batch, (double)count / (double)in_all));
    }
    return NULL;
}

static cg_term *make_batch(uint64_t in_all)
{
    return malloc(cg_min(in_all + 1, CG_LIST_BATCH) * sizeof(cg_term));
}

cgrt_error *cg_write_terms(cg_write *write, cg_term_reader read, void *source)
{
    if (!write->count)
        return NULL;
    cg_term *batch = make_batch(write->tokens.offsets[write->count]);
    cgrt_error *error =
        batch ? write_batches(write, read, source, batch) : cg_error_no_host_memory();
    free(batch);
    return error;
}

cgrt_error *cg_deliver_terms(cg_stored_terms stored, uint32_t *terms, float *weights)
{
    const uint64_t in_all = stored.list->count;
    cgrt_context *context = stored.work->call.stream->context;
    CG_TRY(cg_check_host_memory(context, "terms", terms, in_all * sizeof *terms));
    CG_TRY(cg_check_host_memory(context, "weights", weights, in_all * sizeof *weights));
    cg_term *batch = make_batch(in_all);
    cgrt_error *error = batch ? NULL : cg_error_no_host_memory();
    for (uint64_t first = 0; first < in_all && !error; first += CG_LIST_BATCH) {
        const uint64_t count = cg_min(in_all - first, CG_LIST_BATCH);
        error = cg_read_stored_terms(&stored, first, count, batch);
        for (uint64_t i = 0; i < count && !error; i++) {
            terms[first + i] = batch[i].term;
            weights[first + i] = batch[i].weight;
        }
    }
    free(batch);
    return error;
}
