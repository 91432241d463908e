// Merging top-k lists, beside one index of all the rows.
#include "support/corpus.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS = 500, DIM = 5, QUERIES = 9, SHARDS = 7, MOST_K = 600, HITS = QUERIES * MOST_K };

static cgrt_merge_desc merge_desc(uint64_t lists, uint64_t queries, uint64_t k, cgrt_metric metric)
{
    cgrt_merge_desc desc;
    cgrt_merge_desc_init(&desc, sizeof desc);
    desc.list_count = lists;
    desc.query_count = queries;
    desc.k = k;
    desc.metric = metric;
    return desc;
}

// Small whole numbers, so that ties abound. One shard is empty, and two overlap.
static void test_shards(rig *r, cgrt_metric metric, uint64_t k)
{
    static const uint64_t starts[SHARDS + 1] = {0, 1, 1, 40, 300, 290, 303, 0};
    static const uint64_t ends[SHARDS + 1] = {1, 1, 40, 300, 303, 310, ROWS, ROWS};
    static uint64_t ids[(SHARDS + 2) * HITS];
    static float scores[(SHARDS + 2) * HITS];
    uint64_t counts[2][QUERIES];
    float values[(ROWS + QUERIES) * DIM];
    uint64_t seed = metric;
    for (size_t i = 0; i < COUNT(values); i++)
        values[i] = (float)(random_next(&seed) % 3) - 1;
    values[COUNT(values) - 1] = NAN;
    const uint64_t hits = QUERIES * k;
    const cgrt_search_desc search = search_desc(QUERIES, k);
    for (size_t i = 0; i <= SHARDS; i++) {
        corpus c = corpus_new(r, metric, CGRT_DTYPE_F32, ROWS, DIM, 0);
        memcpy(c.values, values, sizeof(float) * ROWS * DIM);
        corpus_add(&c, starts[i], ends[i] - starts[i]);
        MUST(cgrt_index_search(c.index, r->stream, &search, values + (size_t)ROWS * DIM,
                               ids + i * hits, scores + i * hits, counts[0]));
        MUST(cgrt_stream_synchronize(r->stream));
        corpus_free(&c);
    }
    const cgrt_merge_desc desc = merge_desc(SHARDS, QUERIES, k, metric);
    const uint64_t whole = SHARDS * hits;
    MUST(cgrt_search_merge(&desc, ids, scores, ids + whole + hits, scores + whole + hits,
                           counts[1]));
    bool same = memcmp(ids + whole, ids + whole + hits, hits * sizeof *ids) == 0 &&
                memcmp(counts[0], counts[1], sizeof counts[0]) == 0;
    for (const float *want = scores + whole; want < scores + whole + hits; want++)
        same &= isnan(*want) ? isnan(want[hits]) : *want == want[hits];
    ok(same, "metric %u, k = %u: merged shards equal one index, in ties, padding and NaN too",
       metric, (unsigned)k);
}

static void test_by_hand(void)
{
    const uint64_t lists[] = {2, 3, 0, 1};
    const float scores[] = {3, 2, 3, 2};
    uint64_t ids[2] = {9, 9};
    float best[2];
    cgrt_merge_desc desc = merge_desc(2, 1, 2, CGRT_METRIC_L2);
    ok(is_invalid(cgrt_search_merge(&desc, lists, scores, ids, best, NULL), "out of order") &&
           ids[0] == 9,
       "lists of another metric are refused, and nothing is written");
    desc.metric = CGRT_METRIC_DOT;
    MUST(cgrt_search_merge(&desc, lists, scores, ids, best, NULL));
    ok(ids[0] == 0 && ids[1] == 2 && best[0] == 3 && best[1] == 3, "ties go to the lower id");
    MUST(cgrt_search_merge(&desc, (const uint64_t[]){7, 3, 7, 1}, (const float[]){5, 2, 9, 1}, ids,
                           best, NULL));
    ok(ids[0] == 7 && best[0] == 9 && ids[1] == 3 && best[1] == 2,
       "an id in two lists counts once, with its better score");
    bool refused =
        is_invalid(cgrt_search_merge(&desc, lists, NULL, ids, best, NULL), "list_scores") &&
        is_invalid(cgrt_search_merge(&desc, lists, scores, (uint64_t *)lists, best, NULL),
                   "ids overlaps list_ids");
    desc.list_count = UINT64_MAX;
    ok(refused && is_invalid(cgrt_search_merge(&desc, lists, scores, ids, best, NULL), "too large"),
       "a missing array, an overlap and an impossible size are refused");
    desc.query_count = 0;
    ok(!cgrt_search_merge(&desc, NULL, NULL, NULL, NULL, NULL), "no queries is success");
}

static void run(rig *r)
{
    for (cgrt_metric metric = CGRT_METRIC_COSINE; metric <= CGRT_METRIC_L2; metric++) {
        test_shards(r, metric, 10);
        test_shards(r, metric, MOST_K);
    }
}

int main(void)
{
    test_by_hand();
    for_each_backend(run);
    return tap_done();
}
