// Queries in tight clusters, which a GPU's batch codes from their own centres. It leaves the other
// centres' rows out, and must notice when that was wrong.
#include "bases.h"
#include "support/corpus.h"

enum { QUERIES = 20, PLANTED = 120 };

typedef struct sample {
    uint64_t dim;
    cgrt_metric metric;
    float length;
    double weight;
} sample;

static float *row_of(const model *m, uint64_t row)
{
    return m->stored[0].values + row * m->spaces[0].dim;
}

static bool is_right_on_codes(model *m, sample of, uint64_t queries, uint64_t k)
{
    question q;
    question_init(&q, queries, k);
    question_add_space(&q, m, 0, of.weight, 0);
    const corpus profiled = {.r = m->r, .index = m->index};
    const cgrt_search_profile before = search_profile(&profiled, NULL);
    const bool right = top_k_is_right(m, &q);
    const cgrt_search_profile p = search_profile(&profiled, &before);
    // A cluster has a twelfth of the rows. With no path forced, so few may be searched another way.
    const bool pruned =
        !m->r->gpu || !m->r->forced || (!p.product_queries && p.rows_read < p.rows_searched / 60);
    if (!pruned)
        note_profile(p);
    question_free(&q);
    return right && pruned;
}

static double distance_between(const float *a, const float *b, uint64_t dim)
{
    double distance = 0;
    for (uint64_t k = 0; k < dim; k++)
        distance = hypot(distance, (double)a[k] - (double)b[k]);
    return distance;
}

// All but `left` of the cluster's rows move away from the query: towards another cluster, or in the
// opposite direction. The nearest then belong to other centres, while farther ones keep this one.
static void scatter_cluster(model *m, sample of, const float *query, uint64_t left)
{
    uint64_t other = 0;
    while (distance_between(row_of(m, other), query, of.dim) < of.length / 2)
        other++;
    uint64_t moved = 0;
    for (uint64_t row = 0; row < m->rows; row++) {
        float *values = row_of(m, row);
        if (distance_between(values, query, of.dim) > of.length / 4 || ++moved <= left)
            continue;
        const float step = moved > PLANTED ? 1
                           : moved % 2     ? 0.52F + 0.001F * (float)below(m, 100)
                                           : -1.2F - 0.001F * (float)below(m, 100);
        for (uint64_t k = 0; k < of.dim; k++)
            values[k] += step * (row_of(m, other)[k] - query[k]);
    }
    // A write of all the rows would train the space again.
    model_write(m, 0, m->rows / 2);
    model_write(m, m->rows / 2, m->rows - m->rows / 2);
}

static bool finds_hits_abroad(model *m, sample of, uint64_t left)
{
    question q;
    question_init(&q, QUERIES, 10);
    question_add_space(&q, m, 0, of.weight, 0);
    const basis before = basis_of(m, 0);
    scatter_cluster(m, of, q.asked[0].values, left);
    const basis after = basis_of(m, 0);
    const bool right = is_same_basis(before, after) && top_k_is_right_every(m, &q, 4);
    basis_free(before);
    basis_free(after);
    question_free(&q);
    return right;
}

// Each query has more near copies than hits, at every distance from the centre.
static bool tells_near_copies_apart(model *m, sample of)
{
    enum { COPIES = 30 };
    question q;
    question_init(&q, QUERIES, 10);
    question_add_space(&q, m, 0, of.weight, 0);
    for (uint64_t row = 0; row < (uint64_t)QUERIES * COPIES; row++)
        for (uint64_t k = 0; k < of.dim; k++)
            row_of(m, row)[k] = q.asked[0].values[row / COPIES * of.dim + k] *
                                (1 + 2e-5F * ((float)below(m, 201) - 100));
    model_write(m, 0, (uint64_t)QUERIES * COPIES);
    const bool right = top_k_is_right_every(m, &q, 2);
    question_free(&q);
    return right;
}

static void test_sample(const rig *r, sample of)
{
    const cgrt_space_config space = space_of("text", of.dim, of.metric, CGRT_DTYPE_F32, 0);
    shaped s = shaped_new(r, &space, &(recipe){TIGHT_CLUSTERS, 0, of.length}, 1,
                          r->gpu ? 70000 : enough_rows(r));
    fix_bases(&s);
    write_drawn(&s, 0, s.m.rows);
    if (ok(train(&s), "tight clusters get centres: dimension %d, metric %d, length %g", (int)of.dim,
           (int)of.metric, (double)of.length)) {
        ok(is_right_on_codes(&s.m, of, 5, 1) && is_right_on_codes(&s.m, of, 64, 10) &&
               is_right_on_codes(&s.m, of, r->gpu ? 600 : 9, 10) &&
               is_right_on_codes(&s.m, of, 30, 50),
           "batches are exact, and read little of their clusters");
        ok(tells_near_copies_apart(&s.m, of), "near copies of a query are told apart");
        ok(finds_hits_abroad(&s.m, of, 0) && finds_hits_abroad(&s.m, of, 9),
           "a query whose cluster has moved away finds the rows of other centres");
    }
    model_free(&s.m);
}

static void run(rig *r)
{
    static const sample samples[] = {{131, CGRT_METRIC_L2, 1, 1},
                                     {257, CGRT_METRIC_COSINE, 1e20F, 0.3},
                                     {67, CGRT_METRIC_L2, 1e15F, 7},
                                     {100, CGRT_METRIC_L2, 1e-8F, 1}};
    for (size_t i = 0; i < (r->gpu && !is_quick() ? COUNT(samples) : 2); i++)
        if (r->gpu || r->primary)
            test_sample(r, samples[i]);
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
