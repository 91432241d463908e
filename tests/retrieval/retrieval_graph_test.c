// Whole neighbour graphs of awkward rows, against a search for each row and against float64.
#include "support/distortions.h"
#include "support/question.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// Two float64 sums in different orders may round to neighbouring floats.
static bool list_matches(const cgrt_hits_info *graph, uint64_t row, const uint64_t *ids,
                         const float *scores, uint64_t count)
{
    const uint64_t start = graph->limits[row];
    bool same = graph->limits[row + 1] - start == count;
    for (uint64_t i = 0; same && i < count; i++) {
        const float score = graph->scores[start + i];
        same = graph->ids[start + i] == ids[i] && nextafterf(score, scores[i]) == scores[i];
    }
    if (!same)
        note("list %u of %u has %u hits, and differs from a search's %u", (unsigned)row,
             (unsigned)graph->query_count, (unsigned)(graph->limits[row + 1] - start),
             (unsigned)count);
    return same;
}

static bool matches_searches(const model *m, cgrt_query_desc desc)
{
    cgrt_hits *hits = NULL;
    cgrt_hits_info graph;
    cgrt_hits_info_init(&graph, sizeof graph);
    MUST(cgrt_index_neighbour_graph(m->index, m->r->stream, &desc, NULL, NULL, &hits));
    MUST(cgrt_hits_get_info(hits, &graph));
    desc.query_count = graph.query_count;
    desc.query_ids = graph.query_ids;
    desc.flags |= CGRT_QUERY_EXCLUDE_SELF;
    uint64_t *ids = test_alloc(desc.query_count * desc.k, sizeof *ids);
    float *scores = test_alloc(desc.query_count * desc.k, sizeof *scores);
    uint64_t *counts = test_alloc(desc.query_count, sizeof *counts);
    MUST(cgrt_index_query(m->index, m->r->stream, &desc, ids, scores, counts));
    MUST(cgrt_stream_synchronize(m->r->stream));
    bool same = true;
    for (uint64_t row = 0; same && row < desc.query_count; row++)
        same = list_matches(&graph, row, ids + row * desc.k, scores + row * desc.k, counts[row]);
    free(counts);
    free(scores);
    free(ids);
    cgrt_hits_destroy(hits);
    return same;
}

typedef struct shape {
    uint64_t rows;
    uint64_t dim;
    uint64_t k;
} shape;

static bool is_right(const rig *r, cgrt_space_config space, shape s, const distortion *kind)
{
    space.dim = s.dim;
    model m = model_new(r, &space, 1, s.rows, 0, false);
    distort(&m, kind, m.stored[0].values, m.rows);
    model_write(&m, 0, m.rows);
    model_remove_every(&m, 5, 50);
    question q;
    question_init(&q, 0, s.k);
    question_add_space(&q, &m, 0, 1, STORED);
    bool right = matches_searches(&m, q.desc) && graph_is_right(&m, &q);

    const uint64_t first = corpus_id(0);
    question asked = q;
    asked.desc.query_ids = &first;
    q.desc.flags = CGRT_QUERY_THRESHOLD;
    q.desc.threshold = (float)retrieval_score(&m, &asked, 0, m.rows - 1);
    right &= matches_searches(&m, q.desc);
    if (!right)
        note("on %u rows of %u, with k %u", (unsigned)s.rows, (unsigned)s.dim, (unsigned)s.k);
    model_free(&m);
    return right;
}

static void test_space(const rig *r, cgrt_space_config space, const char *name)
{
    static const shape shapes[] = {{1, 5, 3},        {2, 1, 1},       {300, 70, 20},
                                   {600, 9, 116},    {520, 3, 117},   {3000, 200, 1},
                                   {2100, 2100, 16}, {13000, 64, 40}, {20000, 24, 300}};
    bool right = true;
    for (size_t i = 0; i < (r->gpu ? COUNT(shapes) : 5); i++)
        right &= is_right(r, space, shapes[i], NULL);
    ok(right, "%s: any number of rows, values and neighbours", name);
    const shape awkward = {r->gpu ? 2200 : 200, 136, 10};
    for (size_t i = 0; i < DISTORTIONS; i++)
        ok(is_right(r, space, awkward, &distortions[i]), "%s: rows %s", name, distortions[i].name);
}

static void run(rig *r)
{
    cgrt_space_config on_host = space_of("", 0, CGRT_METRIC_COSINE, CGRT_DTYPE_F16, 0);
    on_host.placement = CGRT_PLACEMENT_HOST;
    test_space(r, space_of("", 0, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0), "cosine");
    test_space(r, space_of("", 0, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0), "dot");
    test_space(r, space_of("", 0, CGRT_METRIC_L2, CGRT_DTYPE_F32, 0), "L2");
    test_space(r, on_host, "cosine in fp16 on the host");
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
