#include "corpus.h"

#include "matrix.h"

#include <math.h>
#include <stdlib.h>

void random_rows(float *values, uint64_t rows, uint64_t dim, float offset, uint64_t seed)
{
    for (uint64_t i = 0; i < rows; i++)
        for (uint64_t k = 0; k < dim; k++)
            values[i * dim + k] = random_normal(&seed) + (k % 3 ? offset : -offset);
}

corpus corpus_new(const rig *r, cgrt_metric metric, cgrt_dtype storage, uint64_t rows, uint64_t dim,
                  float offset)
{
    corpus c = {r,
                NULL,
                metric,
                dim,
                rows,
                test_alloc(rows * dim, sizeof(float)),
                test_alloc(rows, sizeof(bool))};
    cgrt_index_config config;
    cgrt_index_config_init(&config, sizeof config);
    config.dim = dim;
    config.metric = metric;
    config.storage = storage;
    MUST(cgrt_index_create(r->context, &config, &c.index));
    random_rows(c.values, rows, dim, offset, rows + dim);
    return c;
}

void corpus_free(corpus *c)
{
    cgrt_index_destroy(c->index);
    free(c->values);
    free(c->present);
}

void corpus_add(corpus *c, uint64_t first, uint64_t count)
{
    uint64_t *ids = test_alloc(count, sizeof *ids);
    for (uint64_t i = 0; i < count; i++) {
        ids[i] = corpus_id(first + i);
        c->present[first + i] = true;
    }
    cgrt_index_info info;
    cgrt_index_info_init(&info, sizeof info);
    MUST(cgrt_index_get_info(c->index, &info));
    MUST(cgrt_index_add(c->index, c->r->stream, count, ids, c->values + first * c->dim, CGRT_AUTO));
    if (info.storage == CGRT_DTYPE_F16)
        MUST(cgrt_index_get(c->index, c->r->stream, count, ids, c->values + first * c->dim,
                            CGRT_AUTO));
    free(ids);
}

cgrt_search_desc search_desc(uint64_t queries, uint64_t k)
{
    cgrt_search_desc desc;
    cgrt_search_desc_init(&desc, sizeof desc);
    desc.query_count = queries;
    desc.k = k;
    return desc;
}

cgrt_search_stats search_stats(const corpus *c)
{
    cgrt_search_stats stats;
    cgrt_search_stats_init(&stats, sizeof stats);
    MUST(cgrt_index_get_search_stats(c->index, c->r->stream, &stats));
    return stats;
}

// Higher is better. `slack` is far tighter than the contract, so that a leaky bound cannot hide.
static double key64(const corpus *c, const float *query, double query_squares, uint64_t row,
                    double *slack)
{
    const float *values = c->values + row * c->dim;
    double key = 0;
    double lengths =
        c->metric == CGRT_METRIC_L2 ? 0 : sqrt(query_squares * dot64(values, values, c->dim));
    if (c->metric == CGRT_METRIC_L2)
        for (uint64_t k = 0; k < c->dim; k++)
            key -= ((double)query[k] - values[k]) * ((double)query[k] - values[k]);
    else
        key = dot64(query, values, c->dim);
    if (c->metric == CGRT_METRIC_COSINE && lengths > 0) {
        key /= lengths;
        lengths = 1;
    }
    *slack = 1.3e-7 * fabs(key) + 1e-12 * lengths + 1e-44;
    return key;
}

bool hits_are_exact(const corpus *c, const float *query, uint64_t k, const uint64_t *ids,
                    const float *scores, uint64_t count)
{
    const double sign = c->metric == CGRT_METRIC_L2 ? -1 : 1;
    const double squares = dot64(query, query, c->dim);
    bool *returned = test_alloc(c->rows, sizeof(bool));
    bool right = count <= k;
    double slack = 0;
    for (uint64_t rank = 0; right && rank < k; rank++) {
        uint64_t row = (corpus_id(0) - ids[rank]) / 3;
        if (rank >= count) {
            right = ids[rank] == UINT64_MAX && scores[rank] == -sign * INFINITY;
            continue;
        }
        right = row < c->rows && corpus_id(row) == ids[rank] && c->present[row] && !returned[row];
        if (!right)
            break;
        returned[row] = true;
        double key = key64(c, query, squares, row, &slack);
        right = fabs(sign * scores[rank] - key) <= slack &&
                (rank == 0 || sign * scores[rank] < sign * scores[rank - 1] ||
                 (scores[rank] == scores[rank - 1] && ids[rank] > ids[rank - 1]));
    }
    for (uint64_t row = 0; right && row < c->rows; row++) {
        if (!c->present[row] || returned[row])
            continue;
        double key = key64(c, query, squares, row, &slack);
        right = count == k && key <= sign * scores[k - 1] + slack;
        if (!right)
            note("row %d, with key %.9g, was missed; the last of %d hits has %.9g", (int)row, key,
                 (int)count, sign * scores[k - 1]);
    }
    free(returned);
    return right;
}

bool search_is_exact(const corpus *c, const float *queries, cgrt_search_desc desc)
{
    uint64_t *ids = test_alloc(desc.query_count * desc.k, sizeof *ids);
    uint64_t *counts = test_alloc(desc.query_count, sizeof *counts);
    float *scores = test_alloc(desc.query_count * desc.k, sizeof *scores);
    uint64_t ld = desc.query_ld == CGRT_AUTO ? c->dim : desc.query_ld;
    MUST(cgrt_index_search(c->index, c->r->stream, &desc, queries, ids, scores, counts));
    MUST(cgrt_stream_synchronize(c->r->stream));
    bool right = true;
    for (uint64_t i = 0; right && i < desc.query_count;
         i += sampling_step(desc.query_count, 2 + (is_quick() ? 2000000 : 20000000) /
                                                      ((c->rows + 1) * (c->dim + 8)))) {
        right = hits_are_exact(c, queries + i * ld, desc.k, ids + i * desc.k, scores + i * desc.k,
                               counts[i]);
        if (!right)
            note("query %d of %d is wrong: metric %d, k %d, %d x %d", (int)i, (int)desc.query_count,
                 (int)c->metric, (int)desc.k, (int)c->rows, (int)c->dim);
    }
    free(ids);
    free(counts);
    free(scores);
    return right;
}
