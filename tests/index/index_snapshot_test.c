// Handles that show one moment of an index, and what keeps an index alive.
#include "support/changes.h"
#include "support/corpus.h"

#include <stdlib.h>

enum { DIM = 21 };

static void test_each_moment_stays(const rig *r, uint64_t dim, cgrt_placement placement)
{
    enum { MOMENTS = 6, WRITES_BETWEEN = 5 };
    model m = three_space_model(r, dim, placement);
    model then[MOMENTS];
    cgrt_index *snapshots[MOMENTS];
    uint64_t seed = dim;
    for (size_t i = 0; i < MOMENTS; i++)
        then[i] = three_space_model(r, dim, placement);
    for (uint32_t round = 0; round < (MOMENTS + 1) * WRITES_BETWEEN; round++) {
        if (round % WRITES_BETWEEN == 0 && round < MOMENTS * WRITES_BETWEEN)
            MUST(cgrt_index_snapshot(m.index, &snapshots[round / WRITES_BETWEEN]));
        const change c = random_change(&m, 0, MODEL_ROWS, MODEL_ROWS, round + 1, &seed);
        change_both(&m, &c);
        for (size_t i = round / WRITES_BETWEEN + 1; i < MOMENTS; i++)
            change_model(&then[i], &c);
        if (round % 7 == 6)
            MUST(cgrt_index_optimize(m.index, r->stream));
    }
    bool right = index_matches(&m, m.index, r->stream);
    model_free(&m);
    for (size_t i = 0; i < MOMENTS; i++) {
        right &= index_matches(&then[i], snapshots[i], r->stream);
        cgrt_index_destroy(snapshots[i]);
        model_free(&then[i]);
    }
    ok(right, "snapshots of dimension %d on the %s keep their moments, and outlive their index",
       (int)dim, placement ? "host" : "device");
}

static void test_uses(const rig *r)
{
    model m = three_space_model(r, DIM, CGRT_PLACEMENT_DEVICE);
    model target = three_space_model(r, DIM, CGRT_PLACEMENT_DEVICE);
    change c = change_of(CGRT_WRITE_ADD, 0, 100, 1, 1);
    change_both(&m, &c);
    cgrt_index *first = NULL;
    cgrt_index *second = NULL;
    MUST(cgrt_index_snapshot(m.index, &first));
    ok(is_invalid(cgrt_index_remove(first, r->stream, 1, c.ids), "read-only") &&
           is_invalid(cgrt_index_optimize(first, r->stream), "read-only") &&
           is_invalid(cgrt_index_merge(first, r->stream, m.index, CGRT_WRITE_UPSERT), "read-only"),
       "a snapshot refuses every write");

    MUST(cgrt_index_remove(m.index, r->stream, 100, c.ids));
    MUST(cgrt_index_snapshot(first, &second));
    cgrt_index_destroy(first);
    uint64_t bytes = 0;
    void *file = save_to_memory(second, r->stream, &bytes);
    const cgrt_load_desc load = load_desc_of(file, bytes);
    cgrt_index *loaded = NULL;
    MUST(cgrt_index_load_from(r->stream, &load, NULL, &loaded));
    ok(index_matches(&m, loaded, r->stream) && bytes_of(second) == bytes_of(m.index),
       "a snapshot of a snapshot saves the first one's moment");

    MUST(cgrt_index_merge(target.index, r->stream, second, CGRT_WRITE_ADD));
    MUST(cgrt_index_merge(m.index, r->stream, second, CGRT_WRITE_ADD));
    c.flags = 0;
    change_model(&target, &c);
    ok(index_matches(&target, target.index, r->stream) && index_matches(&m, m.index, r->stream),
       "and can be merged, even into its own index");
    cgrt_index_destroy(loaded);
    cgrt_index_destroy(second);
    free(file);
    model_free(&target);
    model_free(&m);
}

static bool contains(cgrt_index *index, uint64_t id)
{
    bool found = false;
    MUST(cgrt_index_contains(index, id, &found));
    return found;
}

// Ids that count up are found without the table, until a write breaks their run.
static void test_ids_that_count_up(const rig *r)
{
    enum { ROWS = 300, FIRST = 1000 };
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0, 1, 0);
    float expected[ROWS] = {0};
    uint64_t seed = 5;
    bool right = true;
    for (uint64_t round = 0; round < 900; round++) {
        uint64_t row = round < ROWS / 2 ? round : random_next(&seed) % ROWS;
        const uint64_t id = FIRST + row;
        bool was_there = expected[row] != 0;
        expected[row] = was_there && round % 2 ? 0 : (float)round + 1;
        if (expected[row] == 0)
            MUST(cgrt_index_remove(c.index, r->stream, 1, &id));
        else
            MUST((was_there ? cgrt_index_replace : cgrt_index_add)(c.index, r->stream, 1, &id,
                                                                   &expected[row], CGRT_AUTO));
        for (uint64_t i = 0; i < ROWS; i++)
            right &= contains(c.index, FIRST + i) == (expected[i] != 0);
        float value = 0;
        if (expected[row] != 0)
            MUST(cgrt_index_get(c.index, r->stream, 1, &id, &value, CGRT_AUTO));
        right &= value == expected[row] && !contains(c.index, FIRST - 1) &&
                 !contains(c.index, UINT64_MAX);
    }
    ok(right, "ids that count up are found through every change");
    corpus_free(&c);
}

typedef struct captured {
    float query[DIM];
    uint64_t ids[3];
    float scores[3];
} captured;

static void test_graph(const rig *r, bool of_snapshot)
{
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 70000, DIM, 0);
    corpus_add(&c, 0, c.rows);
    cgrt_stream *stream = role_stream(r, CGRT_ROLE_GRAPH);
    cgrt_pool *pinned = pool_from(r, pool_config(CGRT_MEMORY_PINNED, 4 * MIB));
    captured *s = take(pinned, NULL, sizeof *s);
    random_rows(s->query, 1, DIM, 0, 9);
    const cgrt_search_desc desc = search_desc(1, 3);
    MUST(cgrt_index_search(c.index, stream, &desc, s->query, s->ids, s->scores, NULL));
    MUST(cgrt_stream_synchronize(stream));
    const uint64_t best = s->ids[0];

    cgrt_index *snapshot = NULL;
    cgrt_graph *graph = NULL;
    MUST(cgrt_index_snapshot(c.index, &snapshot));
    MUST(cgrt_graph_begin(stream));
    MUST(cgrt_index_search(of_snapshot ? snapshot : c.index, stream, &desc, s->query, s->ids,
                           s->scores, NULL));
    MUST(cgrt_graph_end(stream, &graph));
    cgrt_index_destroy(snapshot);
    MUST(cgrt_index_remove(c.index, r->stream, 1, &best));
    MUST(cgrt_index_optimize(c.index, r->stream));
    c.present[row_of_id(best)] = of_snapshot;
    cgrt_index_destroy(c.index);
    c.index = NULL;
    s->ids[0] = 0;
    MUST(cgrt_graph_launch(graph, stream));
    MUST(cgrt_stream_synchronize(stream));
    ok(hits_are_exact(&c, s->query, 3, s->ids, s->scores, 3) && (s->ids[0] == best) == of_snapshot,
       "a graph outlives its %s",
       of_snapshot ? "snapshot, and keeps to that moment" : "index, and sees its last write");
    cgrt_graph_destroy(graph);
    MUST(cgrt_pool_free(pinned, NULL, s));
    cgrt_pool_destroy(pinned);
    cgrt_stream_destroy(stream);
    corpus_free(&c);
}

static void run(rig *r)
{
    for (cgrt_placement placement = 0; placement <= r->gpu; placement++) {
        test_each_moment_stays(r, DIM, placement);
        if (!is_quick())
            test_each_moment_stays(r, 4099, placement);
    }
    test_uses(r);
    test_ids_that_count_up(r);
    test_graph(r, false);
    test_graph(r, true);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
