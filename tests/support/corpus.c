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

corpus corpus_placed(const rig *r, cgrt_metric metric, cgrt_dtype storage, cgrt_placement placement,
                     uint64_t rows, uint64_t dim, float offset)
{
    corpus c = {.r = r, .metric = metric, .storage = storage, .dim = dim, .rows = rows};
    c.values = test_alloc(rows * dim, sizeof(float));
    c.present = test_alloc(rows, sizeof(bool));
    random_rows(c.values, rows, dim, offset, rows + dim);
    if (placement == CGRT_PLACEMENT_DEVICE) {
        cgrt_index_config config;
        cgrt_index_config_init(&config, sizeof config);
        config.dim = dim;
        config.metric = metric;
        config.storage = storage;
        MUST(cgrt_index_create(r->context, &config, &c.index));
        return c;
    }
    cgrt_space_config space;
    cgrt_space_config_init(&space, sizeof space);
    space.dim = dim;
    space.metric = metric;
    space.storage = storage;
    space.placement = placement;
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    schema.spaces = &space;
    schema.space_count = 1;
    MUST(cgrt_index_create_with_schema(r->context, &schema, &c.index));
    return c;
}

corpus corpus_new(const rig *r, cgrt_metric metric, cgrt_dtype storage, uint64_t rows, uint64_t dim,
                  float offset)
{
    return corpus_placed(r, metric, storage, CGRT_PLACEMENT_DEVICE, rows, dim, offset);
}

void corpus_free(corpus *c)
{
    cgrt_index_destroy(c->index);
    free(c->values);
    free(c->present);
}

// The nearest fp16, which has 11 significant bits and no finer step than 2^-24. Ties go to even.
static float rounded_to_half(float value)
{
    int exponent = 0;
    (void)frexpf(value, &exponent);
    const int step = exponent - 11 < -24 ? -24 : exponent - 11;
    return ldexpf(rintf(ldexpf(value, -step)), step);
}

void corpus_add(corpus *c, uint64_t first, uint64_t count)
{
    uint64_t *ids = test_alloc(count, sizeof *ids);
    for (uint64_t i = 0; i < count; i++) {
        ids[i] = corpus_id(first + i);
        c->present[first + i] = true;
    }
    float *values = c->values + first * c->dim;
    MUST(cgrt_index_add(c->index, c->r->stream, count, ids, values, CGRT_AUTO));
    for (uint64_t i = 0; c->storage == CGRT_DTYPE_F16 && i < count * c->dim; i++)
        values[i] = rounded_to_half(values[i]);
    free(ids);
}

void corpus_remove(corpus *c, uint64_t row)
{
    MUST(cgrt_index_remove(c->index, c->r->stream, 1, (uint64_t[]){corpus_id(row)}));
    c->present[row] = false;
}

cgrt_search_desc search_desc(uint64_t queries, uint64_t k)
{
    cgrt_search_desc desc;
    cgrt_search_desc_init(&desc, sizeof desc);
    desc.query_count = queries;
    desc.k = k;
    return desc;
}

cgrt_search_profile search_profile(const corpus *c, const cgrt_search_profile *before)
{
    cgrt_search_profile profile;
    cgrt_search_profile_init(&profile, sizeof profile);
    MUST(cgrt_index_get_search_profile(c->index, c->r->stream, &profile));
    if (before) {
        profile.coarse_queries -= before->coarse_queries;
        profile.fine_queries -= before->fine_queries;
        profile.product_queries -= before->product_queries;
        profile.direct_queries -= before->direct_queries;
        profile.rows_searched -= before->rows_searched;
        profile.rows_kept -= before->rows_kept;
        profile.rows_read -= before->rows_read;
        profile.rows_in_float64 -= before->rows_in_float64;
    }
    return profile;
}

void note_profile(cgrt_search_profile profile)
{
    note("queries: %ld coarse, %ld fine, %ld product, %ld direct; "
         "rows: %ld searched, %ld kept, %ld read, %ld in float64",
         (long)profile.coarse_queries, (long)profile.fine_queries, (long)profile.product_queries,
         (long)profile.direct_queries, (long)profile.rows_searched, (long)profile.rows_kept,
         (long)profile.rows_read, (long)profile.rows_in_float64);
}

// The floats that a key can round to, whatever the order of its float64 sums. That is far tighter
// than the contract, so a leaky bound cannot hide.
typedef struct key_range {
    double key;
    float lowest;
    float highest;
} key_range;

static key_range key64(const corpus *c, const float *query, double query_squares, uint64_t row)
{
    const float *values = c->values + row * c->dim;
    double key = 0;
    double squares = 0;
    for (uint64_t k = 0; k < c->dim; k++) {
        const double gap = (double)query[k] - values[k];
        key += c->metric == CGRT_METRIC_L2 ? -gap * gap : (double)query[k] * values[k];
        squares += (double)values[k] * values[k];
    }
    double scale = c->metric == CGRT_METRIC_L2 ? -key : sqrt(query_squares * squares);
    if (c->metric == CGRT_METRIC_COSINE && scale > 0) {
        key /= scale;
        scale = 1;
    }
    return (key_range){key, (float)(key - 1e-12 * scale), (float)(key + 1e-12 * scale)};
}

double corpus_key(const corpus *c, const float *query, uint64_t row)
{
    return key64(c, query, dot64(query, query, c->dim), row).key;
}

// NULL if nothing is wrong with the hit at this rank. Keys are scores times `sign`.
static const char *fault_of_hit(const corpus *c, const float *query, double squares,
                                const uint64_t *ids, const float *scores, uint64_t rank, float sign,
                                bool *returned)
{
    const uint64_t row = (corpus_id(0) - ids[rank]) / 3;
    if (row >= c->rows || corpus_id(row) != ids[rank] || !c->present[row])
        return "its id is not in the index";
    if (returned[row])
        return "it is listed twice";
    returned[row] = true;
    const key_range want = key64(c, query, squares, row);
    const float key = sign * scores[rank];
    if (!(key >= want.lowest && key <= want.highest)) {
        note("row %ld should score %.9g", (long)row, sign * want.key);
        return "its score is wrong";
    }
    if (rank && key > sign * scores[rank - 1])
        return "it is better than the one before";
    if (rank && scores[rank] == scores[rank - 1] && ids[rank] < ids[rank - 1])
        return "it ties with the one before, and has a lower id";
    return NULL;
}

bool hits_are_exact(const corpus *c, const float *query, uint64_t k, const uint64_t *ids,
                    const float *scores, uint64_t count)
{
    const float sign = c->metric == CGRT_METRIC_L2 ? -1 : 1;
    const double squares = dot64(query, query, c->dim);
    bool *returned = test_alloc(c->rows, sizeof(bool));
    const char *fault = count > k ? "the count is more than k" : NULL;
    uint64_t rank = 0;
    for (; !fault && rank < k; rank += !fault) {
        if (rank < count)
            fault = fault_of_hit(c, query, squares, ids, scores, rank, sign, returned);
        else if (ids[rank] != UINT64_MAX || scores[rank] != -sign * INFINITY)
            fault = "it should be padding";
    }
    if (fault)
        note("rank %ld of %ld has id %#lx and score %.9g: %s", (long)rank, (long)count,
             (unsigned long)ids[rank], scores[rank], fault);
    uint64_t missed = 0;
    for (uint64_t row = 0; !fault && row < c->rows; row++) {
        if (!c->present[row] || returned[row])
            continue;
        const key_range own = key64(c, query, squares, row);
        const float last = sign * scores[k - 1];
        const bool loses_tie = own.lowest == last && corpus_id(row) > ids[k - 1];
        if ((count < k || !(own.lowest < last || loses_tie)) && ++missed <= 3)
            note("row %ld, with key %.9g, was missed%s; the last of %ld hits has %.9g", (long)row,
                 own.key, own.lowest == last ? " in a tie that its id wins" : "", (long)count,
                 last);
    }
    if (missed > 3)
        note("%ld rows were missed in all", (long)missed);
    free(returned);
    return !fault && !missed;
}

bool search_is_exact(const corpus *c, const float *queries, cgrt_search_desc desc)
{
    uint64_t *ids = test_alloc(desc.query_count * desc.k, sizeof *ids);
    uint64_t *counts = test_alloc(desc.query_count, sizeof *counts);
    float *scores = test_alloc(desc.query_count * desc.k, sizeof *scores);
    uint64_t ld = desc.query_ld == CGRT_AUTO ? c->dim : desc.query_ld;
    const cgrt_search_profile before = search_profile(c, NULL);
    MUST(cgrt_index_search(c->index, c->r->stream, &desc, queries, ids, scores, counts));
    MUST(cgrt_stream_synchronize(c->r->stream));
    bool right = true;
    for (uint64_t i = 0; right && i < desc.query_count;
         i += sampling_step(desc.query_count, 2 + (is_quick() ? 2000000 : 20000000) /
                                                      ((c->rows + 1) * (c->dim + 8)))) {
        right = hits_are_exact(c, queries + i * ld, desc.k, ids + i * desc.k, scores + i * desc.k,
                               counts[i]);
        if (!right) {
            note("query %d of %d is wrong: metric %d, storage %d, k %d, %d x %d", (int)i,
                 (int)desc.query_count, (int)c->metric, (int)c->storage, (int)desc.k, (int)c->rows,
                 (int)c->dim);
            note_profile(search_profile(c, &before));
        }
    }
    free(ids);
    free(counts);
    free(scores);
    return right;
}
