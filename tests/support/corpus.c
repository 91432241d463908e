#include "corpus.h"

#include "matrix.h"
#include "question.h"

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

void corpus_add(corpus *c, uint64_t first, uint64_t count)
{
    uint64_t *ids = test_alloc(count, sizeof *ids);
    for (uint64_t i = 0; i < count; i++) {
        ids[i] = corpus_id(first + i);
        c->present[first + i] = true;
    }
    float *values = c->values + first * c->dim;
    MUST(cgrt_index_add(c->index, c->r->stream, count, ids, values, CGRT_AUTO));
    round_as_stored(c->storage, values, count * c->dim);
    free(ids);
}

void corpus_remove(corpus *c, uint64_t row)
{
    MUST(cgrt_index_remove(c->index, c->r->stream, 1, (uint64_t[]){corpus_id(row)}));
    c->present[row] = false;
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

// Both borrow all that they point to.
static model as_model(const corpus *c, const float *query, uint64_t k, question *q)
{
    question_init(q, 1, k);
    q->desc.space_count = 1;
    q->parts[0].weight = 1;
    q->asked[0].values = (float *)query;
    return (model){.space_count = 1,
                   .spaces = {space_of("", c->dim, c->metric, c->storage, 0)},
                   .rows = c->rows,
                   .stored = {{.values = c->values}},
                   .present = c->present};
}

double corpus_key(const corpus *c, const float *query, uint64_t row)
{
    question q;
    const model m = as_model(c, query, 1, &q);
    return summed_key(&m, &q, 0, row).value;
}

bool hits_are_exact(const corpus *c, const float *query, uint64_t k, const uint64_t *ids,
                    const float *scores, uint64_t count)
{
    question q;
    const model m = as_model(c, query, k, &q);
    return hits_are_right(&m, &q, 0, ids, scores, count);
}

static bool search_and_check(const corpus *c, const float *queries, cgrt_search_desc desc,
                             uint64_t step)
{
    uint64_t *ids = test_alloc(desc.query_count * desc.k, sizeof *ids);
    uint64_t *counts = test_alloc(desc.query_count, sizeof *counts);
    float *scores = test_alloc(desc.query_count * desc.k, sizeof *scores);
    uint64_t ld = desc.query_ld == CGRT_AUTO ? c->dim : desc.query_ld;
    const cgrt_search_profile before = search_profile(c, NULL);
    MUST(cgrt_index_search(c->index, c->r->stream, &desc, queries, ids, scores, counts));
    MUST(cgrt_stream_synchronize(c->r->stream));
    bool right = true;
    for (uint64_t i = 0; right && i < desc.query_count; i += step) {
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

bool search_is_exact(const corpus *c, const float *queries, cgrt_search_desc desc)
{
    const uint64_t affordable = (is_quick() ? 2000000 : 20000000) / ((c->rows + 1) * (c->dim + 8));
    return search_and_check(c, queries, desc, sampling_step(desc.query_count, 2 + affordable));
}

bool all_hits_are_exact(const corpus *c, const float *queries, cgrt_search_desc desc)
{
    return is_quick() ? search_is_exact(c, queries, desc) : search_and_check(c, queries, desc, 1);
}
