// A search with no index must give the bits that an index gives, which search_test.c checks against
// float64.
#include "support/rig.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct problem {
    cgrt_knn_desc desc;
    float *queries;
    float *rows;
} problem;

// The padding between rows is NaN, and the last row has none, so that reading past a row shows.
static float *random_rows(uint64_t count, uint64_t dim, uint64_t ld, int levels)
{
    static uint64_t state = 1;
    const uint64_t length = count ? (count - 1) * ld + dim : 1;
    float *values = test_alloc(length, sizeof *values);
    for (uint64_t i = 0; i < length; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        values[i] =
            i % ld < dim ? (float)((state >> 33) % (uint64_t)levels) - (float)levels / 4 : NAN;
    }
    return values;
}

static problem problem_of(cgrt_metric metric, uint64_t queries, uint64_t rows, uint64_t dim,
                          uint64_t k, int levels)
{
    problem p;
    cgrt_knn_desc_init(&p.desc, sizeof p.desc);
    p.desc.metric = metric;
    p.desc.query_count = queries;
    p.desc.row_count = rows;
    p.desc.dim = dim;
    p.desc.k = k;
    p.desc.query_ld = dim + rows % 2;
    p.desc.row_ld = dim + k % 3;
    p.queries = random_rows(queries, dim, p.desc.query_ld, levels);
    p.rows = random_rows(rows, dim, p.desc.row_ld, levels);
    return p;
}

static void search_an_index(const rig *r, const problem *p, uint64_t *ids, float *scores)
{
    cgrt_index_config config;
    cgrt_index_config_init(&config, sizeof config);
    config.dim = p->desc.dim;
    config.metric = p->desc.metric;
    cgrt_index *index = NULL;
    MUST(cgrt_index_create(r->context, &config, &index));
    uint64_t *numbers = test_alloc(p->desc.row_count + 1, sizeof *numbers);
    for (uint64_t i = 0; i < p->desc.row_count; i++)
        numbers[i] = i;
    MUST(cgrt_index_add(index, r->stream, p->desc.row_count, numbers, p->rows, p->desc.row_ld));
    cgrt_search_desc desc;
    cgrt_search_desc_init(&desc, sizeof desc);
    desc.query_count = p->desc.query_count;
    desc.query_ld = p->desc.query_ld;
    desc.k = p->desc.k;
    MUST(cgrt_index_search(index, r->stream, &desc, p->queries, ids, scores, NULL));
    MUST(cgrt_stream_synchronize(r->stream));
    cgrt_index_destroy(index);
    free(numbers);
}

// Frees the problem.
static bool matches_an_index(const rig *r, problem p)
{
    const uint64_t hits = p.desc.query_count * p.desc.k;
    uint64_t *ids = test_alloc(2 * hits, sizeof *ids);
    float *scores = test_alloc(2 * hits, sizeof *scores);
    MUST(cgrt_knn(r->stream, &p.desc, p.queries, p.rows, ids, scores));
    search_an_index(r, &p, ids + hits, scores + hits);
    const bool same = !memcmp(ids, ids + hits, hits * sizeof *ids) &&
                      !memcmp(scores, scores + hits, hits * sizeof *scores);
    if (!same)
        note("%d queries on %d x %d, k = %d", (int)p.desc.query_count, (int)p.desc.row_count,
             (int)p.desc.dim, (int)p.desc.k);
    free(scores);
    free(ids);
    free(p.rows);
    free(p.queries);
    return same;
}

static void test_shapes(const rig *r, cgrt_metric metric)
{
    // Queries, rows, dim and k.
    static const uint64_t shapes[][4] = {{1, 0, 5, 3},       {1, 1, 1, 4},      {1, 3001, 67, 10},
                                         {5, 900, 261, 300}, {20, 2500, 35, 9}, {70, 1201, 300, 40},
                                         {33, 300, 12, 200}, {30, 2500, 35, 9}, {1100, 1500, 8, 1}};
    static const int levels[] = {4, 4000000};
    bool same = true;
    for (size_t i = 0; i < COUNT(shapes); i++)
        for (const int *each = levels; each < levels + COUNT(levels); each++)
            same &= matches_an_index(r, problem_of(metric, shapes[i][0], shapes[i][1], shapes[i][2],
                                                   shapes[i][3], *each));
    ok(same, "metric %u: it gives an index's hits, with ties and without", metric);
}

static void test_odd_vectors(const rig *r, cgrt_metric metric, uint64_t queries)
{
    static const float scales[] = {0, 1e-44F, 1e-25F, 1e12F};
    bool same = true;
    for (size_t i = 0; i < 2 * COUNT(scales); i++) {
        const problem p = problem_of(metric, queries, 400, 11, 6, 100);
        float *vector = i % 2 ? p.queries : p.rows + 399 * p.desc.row_ld;
        for (uint64_t k = 0; k < p.desc.dim; k++)
            vector[k] *= scales[i / 2];
        same &= matches_an_index(r, p);
    }
    ok(same, "metric %u, %d queries: so it does with zero, tiny and huge vectors", metric,
       (int)queries);

    bool refused = true;
    for (int turn = 0; turn < 3; turn++) {
        const problem p = problem_of(metric, queries, 400, 11, 1, 100);
        uint64_t ids[20];
        float scores[20];
        p.rows[123 * p.desc.row_ld + 10] = turn ? -INFINITY : NAN;
        if (turn == 2)
            memset(p.queries, 0, queries * p.desc.dim * sizeof *p.queries);
        cgrt_error *error = cgrt_knn(r->stream, &p.desc, p.queries, p.rows, ids, scores);
        refused &= error && strstr(cgrt_error_get_message(error), "123");
        cgrt_error_destroy(error);
        free(p.rows);
        free(p.queries);
    }
    ok(refused, "metric %u, %d queries: a row that is not finite is named", metric, (int)queries);
}

// The crowd comes late, among rows that fp32 products do rule out.
static void test_near_ties(const rig *r, cgrt_metric metric)
{
    static const float scales[] = {1e-9F, 1e-4F, 1, 1e-14F};
    bool same = true;
    for (size_t i = 0; i < COUNT(scales); i++) {
        const problem p = problem_of(metric, 5, 3000, 131, 7, 4000000);
        for (uint64_t row = 0; row < p.desc.row_count; row++) {
            float *values = p.rows + row * p.desc.row_ld;
            for (uint64_t k = 0; k < p.desc.dim; k++) {
                const float near = p.queries[k] + values[k] * 1e-6F;
                values[k] = (row > 200 && row % 7 == 0 ? near : values[k]) * scales[i];
            }
        }
        for (uint64_t query = 0; query < p.desc.query_count; query++)
            for (uint64_t k = 0; k < p.desc.dim; k++)
                p.queries[query * p.desc.query_ld + k] *= scales[i];
        same &= matches_an_index(r, p);
    }
    ok(same, "metric %u: so it does with rows that fp32 cannot tell apart", metric);
}

static void run(rig *r)
{
    for (cgrt_metric metric = 0; metric <= CGRT_METRIC_L2; metric++) {
        test_shapes(r, metric);
        test_near_ties(r, metric);
        test_odd_vectors(r, metric, 1);
        test_odd_vectors(r, metric, 5);
        test_odd_vectors(r, metric, 20);
    }
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
