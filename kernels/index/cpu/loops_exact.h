// Exact keys of stored rows, for loops_body.h. A sum has eight lanes, each taking every eighth
// value, which are then added from first to last. Several rows go side by side to hide its latency.
// A product of two floats is exact, so fusing it changes no bit; that of two differences is not.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_EXACT_H
#define CG_KERNELS_INDEX_CPU_LOOPS_EXACT_H

#include "index/cpu/loops_storage.h"

enum { SUM_VECTORS = 8 / WIDE_LANES, SIDE_BY_SIDE = 4 / SUM_VECTORS };

// A sum whose lanes have not been added yet.
typedef wide open_sum[SUM_VECTORS];

// Finishes WIDE_LANES sums at once, by transposing them.
INLINE wide close_sums(open_sum *sums)
{
    wide total = {0};
    UNROLL
    for (uint64_t v = 0; v < SUM_VECTORS; v++) {
        vector lines[WIDE_LANES];
        UNROLL
        for (uint64_t i = 0; i < WIDE_LANES; i++)
            lines[i] = (vector)sums[i][v];
        UNROLL
        for (uint32_t bit = 1; bit < WIDE_LANES; bit *= 2) {
            UNROLL
            for (uint32_t i = 0; i < WIDE_LANES; i++)
                if (!(i & bit))
                    trade_lanes(&lines[i], &lines[i + bit], 2 * bit);
        }
        UNROLL
        for (uint64_t i = 0; i < WIDE_LANES; i++)
            total += (wide)lines[i];
    }
    return total;
}

// This is cg_key in lanes.
INLINE wide keys_of(uint32_t metric, wide sums, wide query_squares, wide row_squares)
{
    if (metric != CG_COSINE)
        return metric == CG_L2 ? -sums : sums;
    wide lengths = query_squares * row_squares;
    UNROLL
    for (int lane = 0; lane < WIDE_LANES; lane++)
        lengths[lane] = sqrt(lengths[lane]);
    return choose_wide(lengths == 0, (wide){0}, sums / lengths);
}

INLINE wide add_term(uint32_t metric, wide sum, wide asked, wide stored)
{
    return metric == CG_L2 ? sum + (stored - asked) * (stored - asked)
                           : add_wide_product(sum, asked, stored);
}

// What a call sums. All but the first are constants wherever it is inlined.
typedef struct sum_task {
    const cg_key_task *given;
    uint64_t query_count;
    bool paired;
    cg_storage storage;
    uint32_t metric;
} sum_task;

// For each query, and then for the rows' squares.
typedef open_sum open_sums[CG_TEAM_QUERIES + 1][CG_KEYS_ABREAST];

// Takes a row's values from `at` on, and the queries' from `k` on.
INLINE void add_eight(sum_task task, const void *row, uint64_t at, const double *const *queries,
                      uint64_t k, open_sum *scores)
{
    UNROLL
    for (uint64_t v = 0; v < SUM_VECTORS; v++) {
        const wide stored = load_stored(row, task.storage, at + v * WIDE_LANES);
        UNROLL
        for (uint64_t q = 0; q < task.query_count; q++)
            scores[q][v] = add_term(task.metric, scores[q][v],
                                    load_wide(queries[q] + k + v * WIDE_LANES), stored);
        if (task.metric == CG_COSINE)
            scores[task.query_count][v] =
                add_wide_product(scores[task.query_count][v], stored, stored);
    }
}

INLINE void sum_rows(sum_task task, uint64_t first, uint64_t count, open_sums sums)
{
    const cg_row_list *list = &task.given->rows;
    const char *rows[SIDE_BY_SIDE];
    const char *later[SIDE_BY_SIDE];
    const double *queries[CG_TEAM_QUERIES];
    open_sum scores[SIDE_BY_SIDE][CG_TEAM_QUERIES + 1];
    const uint64_t query_count = task.paired ? count : task.query_count;
    UNROLL
    for (uint64_t q = 0; q < query_count; q++)
        queries[q] = task.given->queries[task.paired ? first + q : q];
    UNROLL
    for (uint64_t r = 0; r < count; r++) {
        rows[r] = cg_stored_row(list->space->rows, list->shape, list->slots[first + r]);
        later[r] = cg_stored_row(list->space->rows, list->shape, list->slots[first + r + count]);
        UNROLL
        for (uint64_t i = 0; i < (task.query_count + 1) * SUM_VECTORS; i++)
            scores[r][i / SUM_VECTORS][i % SUM_VECTORS] = (wide){0};
    }
    // A caller's rows are not padded.
    const uint64_t dim = list->shape->dim;
    const uint64_t whole = task.storage == CG_STORAGE_F32 ? cg_round_down(dim, 8) : list->shape->ld;
    for (uint64_t k = 0; k < whole; k += 8) {
        UNROLL
        for (uint64_t r = 0; r < count; r++) {
            if (!task.paired)
                __builtin_prefetch(later[r] + k * cg_traits_of(task.storage).value_bytes, 0, 2);
            add_eight(task, rows[r], k, queries + task.paired * r, k, scores[r]);
        }
    }
    if (task.storage == CG_STORAGE_F32 && whole < dim) {
        UNROLL
        for (uint64_t r = 0; r < count; r++) {
            const float *rest = (const float *)(const void *)rows[r] + whole;
            vector last[2] = {load_some(rest, dim % 8, 0)};
            if (dim % 8 > LANES)
                last[1] = load_some(rest + LANES, dim % 8 - LANES, 0);
            add_eight(task, last, 0, queries + task.paired * r, whole, scores[r]);
        }
    }
    UNROLL
    for (uint64_t r = 0; r < count; r++) {
        UNROLL
        for (uint64_t i = 0; i < (task.query_count + (task.metric == CG_COSINE)) * SUM_VECTORS; i++)
            sums[i / SUM_VECTORS][first % CG_KEYS_ABREAST + r][i % SUM_VECTORS] =
                scores[r][i / SUM_VECTORS][i % SUM_VECTORS];
    }
}

static CG_TARGET void add_to_totals(const cg_key_task *task, uint64_t first, open_sums sums)
{
    const uint32_t metric = task->rows.shape->metric;
    for (uint64_t r = 0; r < CG_KEYS_ABREAST && first + r < task->rows.count; r += WIDE_LANES) {
        const wide squares =
            metric == CG_COSINE ? close_sums(&sums[task->query_count][r]) : (wide){0};
        for (uint64_t q = 0; q < task->query_count; q++) {
            const wide asked = task->paired ? load_wide(task->query_squares + first + r)
                                            : task->query_squares[q] - (wide){0};
            double *totals = task->totals + q * task->total_ld + first + r;
            const wide keys = keys_of(metric, close_sums(&sums[q][r]), asked, squares);
            store_words(totals, (words)(load_wide(totals) + task->weight * keys));
        }
    }
}

INLINE void sum_list(sum_task task, uint32_t metric)
{
    task.metric = metric;
    const uint64_t count = task.given->rows.count;
    open_sums sums;
    for (uint64_t q = 0; count < CG_KEYS_ABREAST && q <= task.query_count; q++)
        memset(sums[q], 0, sizeof sums[q]);
    for (uint64_t first = 0; first < count; first += CG_KEYS_ABREAST) {
        const uint64_t end = cg_min(first + CG_KEYS_ABREAST, count);
        uint64_t row = first;
        // Rows past the list's end cost less than a second turn's latency.
        for (; row + 1 < end; row += SIDE_BY_SIDE)
            sum_rows(task, row, SIDE_BY_SIDE, sums);
        if (row < end)
            sum_rows(task, row, 1, sums);
        add_to_totals(task.given, first, sums);
    }
}

INLINE void sum_by_metric(sum_task task, cg_storage storage)
{
    task.storage = storage;
    if (task.given->rows.shape->metric == CG_COSINE)
        sum_list(task, CG_COSINE);
    else if (task.given->rows.shape->metric == CG_DOT)
        sum_list(task, CG_DOT);
    else
        sum_list(task, CG_L2);
}

INLINE void sum_by_storage(sum_task task)
{
#define SUM_AS(TYPE, ...)                       \
    case CG_STORAGE_##TYPE:                     \
        sum_by_metric(task, CG_STORAGE_##TYPE); \
        break;
    switch (task.given->rows.shape->storage) {
        CG_STORAGE_TABLE(SUM_AS)
    }
}

static CG_TARGET void add_keys(const cg_key_task *task)
{
    if (task->paired)
        sum_by_metric((sum_task){task, 1, .paired = true}, CG_STORAGE_F32);
    else if (task->query_count == 1)
        sum_by_storage((sum_task){task, .query_count = 1});
    else
        sum_by_storage((sum_task){task, .query_count = CG_TEAM_QUERIES});
}

INLINE vector signed_square(vector values)
{
    return values * (vector)((words)values & INT32_MAX);
}

// Lengths are compared as their squares, which needs no root.
static CG_TARGET void screen(const cg_screen *given, const float *dots, const float *squares,
                             uint32_t count, float *verdicts)
{
    const cg_screen job = *given;
    const float least_cosine = job.least_key - job.slack;
    for (uint32_t first = 0; first < count; first += LANES) {
        const vector dot = load_some(dots + first, count - first, 0);
        const vector row = load_some(squares + first, count - first, 0);
        const vector both = row * job.query_squares;
        mask below = (row >= 1 / CG_MOST_SCREENED_SQUARES) & (row <= CG_MOST_SCREENED_SQUARES);
        if (job.metric == CG_COSINE)
            below &= signed_square(dot) < least_cosine * fabsf(least_cosine) * both;
        else if (job.metric == CG_DOT)
            below &= signed_square(job.least_key - dot) > job.slack * job.slack * both;
        else
            below &= 2 * dot - (row + job.query_squares) * (1 - job.slack) < job.least_key;
        store(verdicts + first, __builtin_convertvector(below, vector));
    }
}

#endif
