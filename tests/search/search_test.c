// Searches are exact, on data chosen to break the bound that pruning rests on.
#include "support/corpus.h"
#include "support/driver.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { METRICS = 3 };

static void test_shapes(const rig *r)
{
    static const uint64_t shapes[][4] = {
        {0, 5, 3, 4},         {1, 1, 1, 1},           {7, 7, 9, 10},      {129, 17, 70, 129},
        {900, 1535, 5, 10},   {3000, 130, 131, 2048}, {9000, 24, 300, 3}, {40000, 16, 1, 100},
        {50000, 8, 20, 2048}, {200, 4, 1100, 2},      {40, 65536, 2, 5},
    };
    for (size_t i = 0; i < (is_quick() ? 7 : COUNT(shapes)); i++) {
        const uint64_t *shape = shapes[i];
        uint64_t count = is_quick() && shape[2] > 200 ? 9 : shape[2];
        float *queries = test_alloc(count * (shape[1] + 1) + 1, sizeof(float));
        random_rows(queries + 1, count, shape[1] + 1, 0.5F, 1);
        bool right = true;
        for (cgrt_metric metric = is_quick() ? i % METRICS : 0; metric < METRICS;
             metric += is_quick() ? METRICS : 1) {
            corpus c = corpus_new(r, metric, (i + metric) % 2, shape[0], shape[1], (float)metric);
            corpus_add(&c, 0, c.rows);
            cgrt_search_desc desc = search_desc(count, shape[3]);
            desc.query_ld = shape[1] + (metric == 1);
            right &= search_is_exact(&c, queries + 1, desc);
            corpus_free(&c);
        }
        ok(right, "%d rows of %d, %d queries, k %d", (int)shape[0], (int)shape[1], (int)count,
           (int)shape[3]);
        free(queries);
    }
}

typedef enum attack {
    NEAR_DUPLICATES,
    OUTLIER_DIMENSIONS,
    LARGE_OFFSET,
    WIDE_NORMS,
    TINY_NORMS,
    ALIGNED_ERRORS,
    SORTED,
    ATTACKS
} attack;

static void distort(attack kind, cgrt_metric metric, float *values, uint64_t rows, uint64_t dim,
                    uint64_t seed)
{
    for (uint64_t i = 0; i < rows; i++) {
        double decades = metric == CGRT_METRIC_COSINE ? 39 : 15.5;
        float length =
            (float)pow(10, decades * ((double)(random_next(&seed) % 2001) / 1000 - 1) - 1.5);
        for (uint64_t k = 0; k < dim; k++) {
            float *value = &values[i * dim + k];
            if (kind == NEAR_DUPLICATES)
                *value = sinf((float)((i % 50 + 1) * (k + 1))) + *value * 1e-5F;
            else if (kind == OUTLIER_DIMENSIONS)
                *value *= k == i % 2 ? 3000 : 1;
            else if (kind == LARGE_OFFSET)
                *value += 5000;
            else if (kind == WIDE_NORMS || kind == TINY_NORMS)
                *value *= kind == WIDE_NORMS ? length : 1e-16F;
            else if (kind == ALIGNED_ERRORS) // just under half a step, all along the queries
                *value =
                    k ? roundf(*value) + (i % 4 < 2 ? 0.499F : -0.499F) * (rows < 100 ? 80.F : 1.F)
                      : (i % 2 ? 127.F : -127.F) * (rows < 100 ? 0.F : 1.F);
            else
                *value += 6.0F * (float)(i + 1) / (float)rows;
        }
    }
}

static void test_attacks(const rig *r)
{
    enum { ROWS = 12000, DIM = 48, QUERIES = 12 };
    static const char *const names[ATTACKS] = {"near-duplicates",
                                               "outlier dimensions",
                                               "a large common offset",
                                               "norms over their whole range",
                                               "tiny norms",
                                               "rounding errors that all point at the query",
                                               "rows sorted from worst to best"};
    for (attack kind = 0; kind < ATTACKS; kind++) {
        bool right = true;
        for (cgrt_metric metric = is_quick() ? kind % METRICS : 0; metric < METRICS;
             metric += is_quick() ? METRICS : 1) {
            float queries[QUERIES * DIM];
            corpus c = corpus_new(r, metric, CGRT_DTYPE_F32, ROWS, DIM, 0);
            random_rows(queries, QUERIES, DIM, 0, kind);
            distort(kind, metric, c.values, ROWS, DIM, 1);
            distort(kind, metric, queries, QUERIES, DIM, 2);
            memcpy(queries, c.values + (size_t)777 * DIM, DIM * sizeof(float));
            corpus_add(&c, 0, ROWS);
            right &= search_is_exact(&c, queries, search_desc(QUERIES, 10)) &&
                     search_is_exact(&c, queries, search_desc(2, 1));
            corpus_free(&c);
        }
        ok(right, "%s", names[kind]);
    }
}

static void test_edge_values(const rig *r)
{
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0, 1, 0);
    MUST(cgrt_index_add(c.index, r->stream, 6, (uint64_t[]){5, 4, 3, 2, 1, 0},
                        (float[]){1, 1, 2, 3, 2, 3}, CGRT_AUTO));
    uint64_t ids[10];
    uint64_t counts[5];
    float scores[10];
    cgrt_search_desc desc = search_desc(5, 2);
    MUST(cgrt_index_search(c.index, r->stream, &desc, (float[]){1, NAN, 0, -INFINITY, -1e30F}, ids,
                           scores, counts));
    MUST(cgrt_stream_synchronize(r->stream));
    ok(ids[0] == 0 && ids[1] == 2 && scores[1] == 3 && ids[4] == 0 && ids[5] == 1 && ids[8] == 4 &&
           scores[9] == -1e30F,
       "ties go to the lower id");
    ok(counts[0] == 2 && counts[1] == 0 && counts[3] == 0 && isnan(scores[2]) && isnan(scores[7]) &&
           ids[2] == UINT64_MAX,
       "only a query that is not finite has NaN scores");
    desc = search_desc(0, 2);
    MUST(cgrt_index_search(c.index, r->stream, &desc, NULL, NULL, NULL, NULL));
    desc = search_desc(1, CGRT_SEARCH_MAX_K + 1);
    ok(is_invalid(cgrt_index_search(c.index, r->stream, &desc, scores, ids, scores, NULL),
                  "1 to 65536"),
       "k has a limit, and no queries are fine");
    corpus_free(&c);

    c = corpus_new(r, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 6, 8, 0);
    memset(c.values + 8, 0, 8 * sizeof(float));
    corpus_add(&c, 0, 6);
    ok(search_is_exact(&c, c.values, search_desc(2, 6)), "a zero row or query has cosine 0");
    corpus_free(&c);
}

static void test_candidates(const rig *r)
{
    corpus c = corpus_new(r, CGRT_METRIC_L2, CGRT_DTYPE_F32, 20000, 32, 1);
    corpus_add(&c, 0, c.rows);
    uint64_t *candidates = test_alloc(c.rows, sizeof *candidates);
    bool right = true;
    static const uint64_t sizes[] = {0, 7, 400, 20000};
    for (size_t s = 0; s < COUNT(sizes); s++) {
        memset(c.present, 0, c.rows);
        for (uint64_t i = 0, seed = s; i < sizes[s]; i++) {
            uint64_t row = random_next(&seed) % c.rows;
            c.present[row] |= i % 5 != 0;
            candidates[i] = i % 5 ? corpus_id(row) : i;
        }
        for (uint64_t queries = 1; queries < 40; queries += 30) {
            cgrt_search_desc desc = search_desc(queries, 10);
            desc.candidate_ids = candidates;
            desc.candidate_count = sizes[s];
            right &= search_is_exact(&c, c.values, desc);
        }
    }
    ok(right, "a search within candidates, with unknown and repeated ids among them");
    free(candidates);
    corpus_free(&c);
}

static void test_device_arrays(const rig *r)
{
    enum { QUERIES = 70, DIM = 200, K = 5 };
    typedef struct arrays {
        float queries[QUERIES][DIM];
        uint64_t ids[QUERIES][K];
        float scores[QUERIES][K];
        uint64_t counts[QUERIES];
    } arrays;
    corpus c = corpus_new(r, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, is_quick() ? 2000 : 30000, DIM, 2);
    corpus_add(&c, 0, 500);
    arrays *host = test_alloc(1, sizeof *host);
    arrays *device = take(r->pool, r->stream, sizeof *device);
    random_rows(host->queries[0], QUERIES, DIM, 2, 5);
    MUST(cgrt_memory_copy(r->stream, device, host, sizeof *host));
    cgrt_search_desc desc = search_desc(QUERIES, K);
    if (r->gpu)
        capture_begin(r->stream);
    MUST(cgrt_index_search(c.index, r->stream, &desc, device->queries, device->ids[0],
                           device->scores[0], device->counts));
    void *graph = r->gpu ? capture_end(r->stream) : NULL;
    // Small and large growth, since the capture fixed the plan.
    for (uint64_t rows = 500, round = 0; graph && round < 2; round++) {
        corpus_add(&c, rows, round ? c.rows - rows : 1000);
        rows += 1000;
        graph_run(graph, r->stream);
        MUST(cgrt_memory_copy(r->stream, host, device, sizeof *host));
        ok(hits_are_exact(&c, host->queries[69], K, host->ids[69], host->scores[69],
                          host->counts[69]),
           "a replay searches the index as it has grown");
    }
    MUST(cgrt_memory_copy(r->stream, host, device, sizeof *host));
    bool same =
        hits_are_exact(&c, host->queries[0], K, host->ids[0], host->scores[0], host->counts[0]);
    desc.query_count = 1;
    for (int i = 0; i < QUERIES; i += 23) {
        uint64_t ids[K];
        float scores[K];
        MUST(cgrt_index_search(c.index, r->stream, &desc, host->queries[i], ids, scores, NULL));
        MUST(cgrt_stream_synchronize(r->stream));
        same &= memcmp(ids, host->ids[i], sizeof ids) == 0 &&
                memcmp((void *)scores, (void *)host->scores[i], sizeof scores) == 0;
    }
    ok(same, "a query gets the same bits alone from the host as in a batch on the device");
    if (graph)
        CU(cuGraphExecDestroy(graph));
    MUST(cgrt_pool_free(r->pool, r->stream, device));
    free(host);
    corpus_free(&c);
}

// The graph's memory was planned for 20 rows.
static void test_replay(const rig *r)
{
    enum { QUERIES = 20, DIM = 24, K = 30 };
    typedef struct arrays {
        float queries[QUERIES][DIM];
        uint64_t ids[QUERIES][K];
        float scores[QUERIES][K];
    } arrays;
    corpus c = corpus_new(r, CGRT_METRIC_L2, CGRT_DTYPE_F32, 9000, DIM, 1);
    arrays host = {0};
    arrays *device = take(r->pool, r->stream, sizeof *device);
    random_rows(host.queries[0], QUERIES, DIM, 1, 5);
    MUST(cgrt_memory_copy(r->stream, device, &host, sizeof host));
    corpus_add(&c, 0, 20);
    const cgrt_search_desc desc = search_desc(QUERIES, K);
    cgrt_graph *graph = NULL;
    MUST(cgrt_graph_begin(r->stream));
    MUST(cgrt_index_search(c.index, r->stream, &desc, device->queries, device->ids[0],
                           device->scores[0], NULL));
    MUST(cgrt_graph_end(r->stream, &graph));
    corpus_add(&c, 20, c.rows - 20);
    MUST(cgrt_graph_launch(graph, r->stream));
    MUST(cgrt_memory_copy(r->stream, &host, device, sizeof host));
    bool right = true;
    for (int i = 0; right && i < QUERIES; i++)
        right = hits_are_exact(&c, host.queries[i], K, host.ids[i], host.scores[i], K);
    ok(right, "a search captured on a tiny index is exact on a large one");
    cgrt_graph_destroy(graph);
    MUST(cgrt_pool_free(r->pool, r->stream, device));
    corpus_free(&c);
}

// Large results reach pageable memory in pieces, on several threads; small ones go at once.
static void test_large_results(const rig *r)
{
    enum { QUERIES = 700, FEW = 50, K = 333, HITS = QUERIES * K, DIM = 8 };
    typedef struct results {
        uint64_t ids[HITS];
        float scores[HITS];
        uint64_t counts[QUERIES];
    } results;
    corpus c = corpus_new(r, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, QUERIES, DIM, 0);
    corpus_add(&c, 0, c.rows);
    results *whole = test_alloc(1, sizeof *whole);
    results *in_parts = test_alloc(1, sizeof *in_parts);
    cgrt_search_desc desc = search_desc(QUERIES, K);
    MUST(cgrt_index_search(c.index, r->stream, &desc, c.values, whole->ids, whole->scores,
                           whole->counts));
    desc.query_count = FEW;
    for (uint64_t first = 0; first < QUERIES; first += FEW)
        MUST(cgrt_index_search(c.index, r->stream, &desc, c.values + first * DIM,
                               in_parts->ids + first * K, in_parts->scores + first * K,
                               in_parts->counts + first));
    MUST(cgrt_stream_synchronize(r->stream));
    bool same = true;
    for (uint64_t i = 0; i < HITS; i++)
        same &= whole->ids[i] == in_parts->ids[i] && whole->scores[i] == in_parts->scores[i] &&
                whole->counts[i / K] == K;
    ok(same, "megabytes of results arrive whole in pageable memory");
    free(in_parts);
    free(whole);
    corpus_free(&c);
}

// A small search on a GPU knows that its results have come when no word of them is a marker.
static void test_id_like_marker(const rig *r)
{
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0, 2, 0);
    const uint64_t ids[] = {0xFFC5A3E1FFC5A3E1, 0xFFC5A3E1};
    const float rows[] = {2, 0, 1, 0};
    MUST(cgrt_index_add(c.index, r->stream, 2, ids, rows, CGRT_AUTO));
    uint64_t found[2];
    float scores[2];
    const cgrt_search_desc desc = search_desc(1, 2);
    MUST(cgrt_index_search(c.index, r->stream, &desc, rows, found, scores, NULL));
    MUST(cgrt_stream_synchronize(r->stream));
    ok(found[0] == ids[0] && found[1] == ids[1] && scores[0] == 4 && scores[1] == 2,
       "ids with the bits of a blank result are found");
    corpus_free(&c);
}

static void test_large(const rig *r)
{
    corpus c = corpus_new(r, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 1000000, 4, 0);
    for (uint64_t i = 4; i < c.rows * 4; i++)
        c.values[i] = c.values[i % 4];
    corpus_add(&c, 0, c.rows);
    uint64_t ids[10];
    float scores[10];
    cgrt_search_desc desc = search_desc(1, 10);
    MUST(cgrt_index_search(c.index, r->stream, &desc, c.values, ids, scores, NULL));
    const bool in_steps = r->forced || !r->gpu;
    ok((!in_steps || search_profile(&c, NULL).direct_queries == 1) &&
           ids[0] == corpus_id(c.rows - 1) && ids[9] == corpus_id(c.rows - 10) && scores[9] == 1,
       "a million equal rows give the lowest ids, by a full scan");
    corpus_free(&c);

    c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F16, 300000, 32, 0);
    corpus_add(&c, 0, c.rows);
    if (!ok(search_is_exact(&c, c.values, search_desc(300, 10)) &&
                search_is_exact(&c, c.values, search_desc(200, 2048)) &&
                search_profile(&c, NULL).direct_queries == 0,
            "300,000 rows need no full scan"))
        note_profile(search_profile(&c, NULL));
    corpus_free(&c);

    c = corpus_new(r, CGRT_METRIC_L2, CGRT_DTYPE_F32, 66000, 3, 0);
    corpus_add(&c, 0, 300);
    ok(search_is_exact(&c, c.values, search_desc(66000, 2)) &&
           scratch_stats(r).peak_reserved_bytes < 512 * MIB,
       "66,000 queries, with scratch under 512 MiB");
    corpus_free(&c);
}

static void run(rig *r)
{
    test_shapes(r);
    test_attacks(r);
    test_edge_values(r);
    test_candidates(r);
    test_device_arrays(r);
    test_replay(r);
    test_large_results(r);
    test_id_like_marker(r);
    if (r->primary && !is_quick())
        test_large(r);
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
