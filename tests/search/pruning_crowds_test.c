// Crowds of rows that fp32 cannot tell apart, and whose keys tie once they are rounded. A GPU's
// batch must share one pass over them, and not leave each query to read its crowd.
#include "support/corpus.h"
#include "support/question.h"

#include <stdlib.h>

enum { TIME = 1, CROWDS = 2 };

typedef struct trial {
    cgrt_metric metric;
    cgrt_dtype storage;
    float noise;
    uint64_t rows;
    uint64_t dim;
    uint64_t queries;
    uint64_t k;
} trial;

// Moves every `step`-th vector into a crowd, of which the first has three in four.
static void gather(float *values, uint64_t count, uint64_t step, const trial *t)
{
    float *centres = test_alloc(CROWDS * t->dim, sizeof *centres);
    random_rows(centres, CROWDS, t->dim, 0, 1);
    for (uint64_t i = 0; i < count; i += step) {
        const float *centre = centres + (i / step % 4 == 3) * t->dim;
        for (uint64_t k = 0; k < t->dim; k++)
            values[i * t->dim + k] = centre[k] + t->noise * values[i * t->dim + k];
    }
    free(centres);
}

static model crowded_model(const rig *r, const trial *t)
{
    const cgrt_space_config space = space_of("text", t->dim, t->metric, t->storage, 0);
    model m = model_new(r, &space, 1, t->rows, 0, false);
    gather(m.stored[0].values, t->rows, 1, t);
    model_write(&m, 0, t->rows);
    model_remove_every(&m, 2, 13);
    return m;
}

// Few queries on few rows are quicker by other ways, unless a path is forced.
static bool is_right_and_shared(const model *m, const question *q)
{
    const corpus profiled = {.r = m->r, .index = m->index};
    const cgrt_search_profile before = search_profile(&profiled, NULL);
    const bool right = top_k_is_right(m, q);
    const cgrt_search_profile p = search_profile(&profiled, &before);
    const bool shared = !m->r->gpu || !m->r->forced || p.rows_read < p.rows_searched / 8;
    if (!shared)
        note_profile(p);
    return right && shared;
}

// Each is its own best hit, which it must leave out.
static bool stored_queries_are_right(model *m, const trial *t)
{
    uint64_t *ids = test_alloc(t->queries, sizeof *ids);
    for (uint64_t row = t->rows - 1, count = 0; count < t->queries; row--)
        if (m->present[row])
            ids[count++] = corpus_id(row);
    question q;
    question_init(&q, t->queries, t->k);
    question_add_space(&q, m, 0, 0.3, STORED);
    q.desc.query_ids = ids;
    q.desc.flags |= CGRT_QUERY_EXCLUDE_SELF;
    const bool right = top_k_is_right(m, &q);
    question_free(&q);
    free(ids);
    return right;
}

static bool filters_are_kept(model *m, question *q)
{
    question_add_condition(q, TIME, CGRT_LESS, UINT64_MAX / 8 * 7);
    bool right = is_right_and_shared(m, q);
    uint64_t *times = test_alloc(q->desc.query_count, sizeof *times);
    for (uint64_t i = 0; i < q->desc.query_count; i++)
        times[i] = UINT64_MAX >> (i % 8 ? i % 2 : 14);
    q->conditions[0].query_values = times;
    right &= is_right_and_shared(m, q);
    free(times);
    return right;
}

static void test_trial(const rig *r, const trial *t)
{
    model m = crowded_model(r, t);
    question q;
    question_init(&q, t->queries, t->k);
    question_add_space(&q, &m, 0, 1, 0);
    gather(q.asked[0].values, t->queries, 1, t);
    ok(is_right_and_shared(&m, &q) && stored_queries_are_right(&m, t) && filters_are_kept(&m, &q),
       "metric %u, storage %u, noise %g: %d queries for %d of %d rows", t->metric, t->storage,
       t->noise, (int)t->queries, (int)t->k, (int)t->rows);
    question_free(&q);
    model_free(&m);
}

// The others need no second round, and each has a list too short for a crowd.
static void test_few_crowded_queries(const rig *r)
{
    const trial t = {CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 3e-4F, 50000, 33, 1500, 10};
    const cgrt_space_config space = space_of("text", t.dim, t.metric, t.storage, 0);
    model m = model_new(r, &space, 1, t.rows, 0, false);
    gather(m.stored[0].values, t.rows, 2, &t);
    model_write(&m, 0, t.rows);
    question q;
    question_init(&q, t.queries, t.k);
    question_add_space(&q, &m, 0, 1, 0);
    gather(q.asked[0].values, t.queries, 3, &t);
    ok(is_right_and_shared(&m, &q),
       "some queries of a large batch are in crowds, and some are not");
    question_free(&q);
    model_free(&m);
}

// Two queries' lists outgrow the room beside their bitmaps before they are seen to overflow. No
// other query needs the product, so each would otherwise read every row.
static void test_late_overflow(const rig *r)
{
    const trial t = {CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 1e-2F, 1000000, 48, 1024, 10};
    const cgrt_space_config space = space_of("text", t.dim, t.metric, t.storage, 0);
    model m = model_new(r, &space, 1, t.rows, 0, false);
    question q;
    question_init(&q, t.queries, t.k);
    question_add_space(&q, &m, 0, 1, 0);
    gather(m.stored[0].values, t.rows, 19, &t);
    gather(q.asked[0].values, t.queries, t.queries / 2, &t);
    model_write(&m, 0, t.rows);
    const corpus profiled = {.r = r, .index = m.index};
    const bool right = top_k_is_right_every(&m, &q, t.queries / 2);
    const cgrt_search_profile p = search_profile(&profiled, NULL);
    if (!ok(right && p.rows_read < t.rows / 2 && !p.product_queries,
            "a list that overflows late loses no hit, and costs no pass over the rows"))
        note_profile(p);
    question_free(&q);
    model_free(&m);
}

// A context's first batch does not expect hard data, and its second does. So many rows go in steps
// with no path forced.
static void test_surprise(const rig *r, const trial *t)
{
    rig fresh = *r;
    fresh.context = context_like(r);
    fresh.stream = role_stream(&fresh, CGRT_ROLE_SIMILARITY);
    model m = crowded_model(&fresh, t);
    question q;
    question_init(&q, t->queries, t->k);
    question_add_space(&q, &m, 0, 1, 0);
    gather(q.asked[0].values, t->queries, 1, t);
    // Only so that the profile is checked.
    fresh.forced = true;
    bool right = true;
    for (int search = 0; search < 2; search++)
        right &= is_right_and_shared(&m, &q);
    ok(right, "metric %u, noise %g: hard data that comes as a surprise", t->metric, t->noise);
    question_free(&q);
    model_free(&m);
    cgrt_stream_destroy(fresh.stream);
    cgrt_context_destroy(fresh.context);
}

static void run(rig *r)
{
    static const trial trials[] = {
        {CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 3e-4F, 30000, 67, 64, 10},
        {CGRT_METRIC_L2, CGRT_DTYPE_F32, 1e-4F, 140000, 37, 31, 3},
        {CGRT_METRIC_DOT, CGRT_DTYPE_F32, 1e-6F, 40000, 29, 128, 1},
        {CGRT_METRIC_COSINE, CGRT_DTYPE_F16, 3e-4F, 60000, 131, 64, 100},
        {CGRT_METRIC_COSINE, CGRT_DTYPE_BF16, 1e-4F, 20000, 200, 180, 17},
        {CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 1e-5F, 8000, 65, 600, 10},
        {CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 1e-3F, 200000, 16, 64, 700},
    };
    static const trial surprises[] = {
        {CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0, 600000, 9, 50, 10},
        {CGRT_METRIC_L2, CGRT_DTYPE_F32, 1e-3F, 600000, 18, 24, 40},
    };
    for (size_t i = 0; r->gpu && !r->forced && i < COUNT(surprises); i++)
        test_surprise(r, &surprises[i]);
    if (!r->gpu && !r->primary)
        return;
    for (size_t i = 0; i < (is_quick() || !r->gpu ? 2 : COUNT(trials)); i++)
        test_trial(r, &trials[i]);
    if (r->gpu)
        test_few_crowded_queries(r);
    if (r->gpu && !r->forced)
        test_late_overflow(r);
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
