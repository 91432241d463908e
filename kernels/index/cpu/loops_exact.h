// Float64 sums with stored rows, for loops_body.h. A sum has eight lanes, each taking every eighth
// value, which are then added from first to last. Several rows go side by side to hide its latency.
// A product of two floats is exact, so fusing it changes no bit; that of two differences is not.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_EXACT_H
#define CG_KERNELS_INDEX_CPU_LOOPS_EXACT_H

#include "index/cpu/loops_storage.h"

enum { SUM_VECTORS = 8 / WIDE_LANES, SIDE_BY_SIDE = 4 / SUM_VECTORS };

INLINE double sum_in_order(const wide *lanes)
{
    double sum = 0;
    UNROLL
    for (int i = 0; i < 8; i++)
        sum += lanes[i / WIDE_LANES][i % WIDE_LANES];
    return sum;
}

INLINE wide add_term(uint32_t metric, wide sum, wide asked, wide stored)
{
    return metric == CG_L2 ? sum + (stored - asked) * (stored - asked)
                           : add_wide_product(sum, asked, stored);
}

// What a call sums. The last three are constants wherever it is inlined.
typedef struct sum_task {
    const cg_row_list *list;
    const double *const *queries;
    cg_wide_sums *sums;
    uint64_t query_count;
    cg_storage storage;
    uint32_t metric;
} sum_task;

INLINE void sum_rows(sum_task task, uint64_t first, uint64_t count)
{
    const cg_row_list *list = task.list;
    const char *rows[SIDE_BY_SIDE];
    const char *later[SIDE_BY_SIDE];
    wide scores[SIDE_BY_SIDE][CG_TEAM_QUERIES][SUM_VECTORS];
    wide squares[SIDE_BY_SIDE][SUM_VECTORS];
    UNROLL
    for (uint64_t r = 0; r < count; r++) {
        rows[r] = cg_stored_row(list->space->rows, list->shape, list->slots[first + r]);
        later[r] = cg_stored_row(list->space->rows, list->shape, list->slots[first + r + count]);
        UNROLL
        for (uint64_t i = 0; i < task.query_count * SUM_VECTORS; i++)
            scores[r][i / SUM_VECTORS][i % SUM_VECTORS] = squares[r][i % SUM_VECTORS] = (wide){0};
    }
    const uint64_t ld = list->shape->ld;
    for (uint64_t k = 0; k < ld; k += 8) {
        UNROLL
        for (uint64_t i = 0; i < count * SUM_VECTORS; i++) {
            const uint64_t r = i / SUM_VECTORS;
            const uint64_t v = i % SUM_VECTORS;
            if (v == 0)
                __builtin_prefetch(later[r] + k * cg_traits_of(task.storage).value_bytes, 0, 2);
            const wide stored = load_stored(rows[r], task.storage, k + v * WIDE_LANES);
            UNROLL
            for (uint64_t q = 0; q < task.query_count; q++)
                scores[r][q][v] = add_term(task.metric, scores[r][q][v],
                                           load_wide(task.queries[q] + k + v * WIDE_LANES), stored);
            if (task.metric == CG_COSINE)
                squares[r][v] = add_wide_product(squares[r][v], stored, stored);
        }
    }
    UNROLL
    for (uint64_t r = 0; r < count; r++) {
        cg_wide_sums *sums = &task.sums[first + r];
        sums->squares = task.metric == CG_COSINE ? sum_in_order(squares[r]) : 0;
        UNROLL
        for (uint64_t q = 0; q < task.query_count; q++)
            sums->with_query[q] = sum_in_order(scores[r][q]);
    }
}

INLINE void sum_list(sum_task task, uint32_t metric)
{
    task.metric = metric;
    uint64_t first = 0;
    // Rows past the list's end cost less than a second turn's latency.
    for (; first + 1 < task.list->count; first += SIDE_BY_SIDE)
        sum_rows(task, first, SIDE_BY_SIDE);
    if (first < task.list->count)
        sum_rows(task, first, 1);
}

INLINE void sum_by_metric(sum_task task, cg_storage storage)
{
    task.storage = storage;
    if (task.list->shape->metric == CG_COSINE)
        sum_list(task, CG_COSINE);
    else if (task.list->shape->metric == CG_DOT)
        sum_list(task, CG_DOT);
    else
        sum_list(task, CG_L2);
}

INLINE void sum_by_storage(sum_task task, uint64_t query_count)
{
    task.query_count = query_count;
#define SUM_AS(TYPE, ...)                       \
    case CG_STORAGE_##TYPE:                     \
        sum_by_metric(task, CG_STORAGE_##TYPE); \
        break;
    switch (task.list->shape->storage) {
        CG_STORAGE_TABLE(SUM_AS)
    }
}

static CG_TARGET void wide_sums(const cg_row_list *rows, const double *const *queries,
                                uint32_t query_count, cg_wide_sums *sums)
{
    const sum_task task = {.list = rows, .queries = queries, .sums = sums};
    if (query_count == 1)
        sum_by_storage(task, 1);
    else
        sum_by_storage(task, CG_TEAM_QUERIES);
}

#endif
