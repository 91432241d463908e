// Keeping an index in shape, and what goes on beside its writes.
#include "support/corpus.h"

#include <stdatomic.h>
#include <stdlib.h>

static uint64_t survivors(const corpus *c, uint64_t row, bool *exact)
{
    uint64_t before = search_profile(c, NULL).rows_read;
    *exact &= search_is_exact(c, c->values + row * c->dim, search_desc(4, 10));
    return (search_profile(c, NULL).rows_read - before) / 4;
}

static void test_absurd_row(const rig *r, uint64_t absurd)
{
    enum { ROWS = 6000, DIM = 64 };
    corpus c = corpus_new(r, CGRT_METRIC_L2, CGRT_DTYPE_F32, ROWS, DIM, 10);
    c.values[absurd * DIM] = 1e15F;
    for (uint64_t first = 0, count = 1; first < ROWS; first += count, count += count / 3 + 1)
        corpus_add(&c, first, count < ROWS - first ? count : ROWS - first);
    bool exact = true;
    uint64_t with = survivors(&c, 100, &exact);
    corpus_remove(&c, absurd);
    uint64_t without = survivors(&c, 100, &exact);
    ok(exact && with < ROWS / 10 && without < ROWS / 10,
       "pruning does not suffer from a row of length 1e15 that came %s", absurd ? "last" : "first");
    corpus_free(&c);
}

static void test_absurd_rows(const rig *r)
{
    test_absurd_row(r, 0);
    test_absurd_row(r, 5999);
}

// Where a search's arrays are, for searches that must not wait.
typedef struct one_search {
    float query[16];
    uint64_t ids[2];
    float scores[2];
} one_search;

static void enqueue_search(cgrt_index *index, cgrt_stream *stream, one_search *s)
{
    const cgrt_search_desc desc = search_desc(1, 2);
    MUST(cgrt_index_search(index, stream, &desc, s->query, s->ids, s->scores, NULL));
}

// Leaves the two rows with these ids as the best.
static void rewrite_everything(const rig *r, cgrt_index *index, uint64_t first, uint64_t count)
{
    uint64_t old = 0;
    MUST(cgrt_index_list_ids(index, r->stream, 0, NULL, &old));
    uint64_t *ids = test_alloc(old + count, sizeof *ids);
    float *rows = test_alloc(count * 16, sizeof *rows);
    MUST(cgrt_index_list_ids(index, r->stream, old, ids, &old));
    MUST(cgrt_index_remove(index, r->stream, old, ids));
    for (uint64_t i = 0; i < count; i++) {
        ids[i] = first + i;
        rows[i * 16] = (float)(count - i);
    }
    MUST(cgrt_index_add(index, r->stream, count, ids, rows, CGRT_AUTO));
    free(ids);
    free(rows);
}

static void test_queued_and_captured(const rig *r)
{
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0, 16, 0);
    cgrt_stream *other = role_stream(r, CGRT_ROLE_GRAPH);
    cgrt_pool *pinned = pool_from(r, pool_config(CGRT_MEMORY_PINNED, 4 * MIB));
    one_search *s = take(pinned, NULL, sizeof *s);
    *s = (one_search){.query = {1}};
    // A GPU loads a kernel at its first launch, and may then wait for every stream.
    for (uint64_t count = 300; count <= 600; count += 300) {
        rewrite_everything(r, c.index, 1000, count);
        MUST(cgrt_index_optimize(c.index, r->stream));
        enqueue_search(c.index, other, s);
    }
    gate held;
    gate_close(&held, other);
    enqueue_search(c.index, other, s);
    for (uint64_t round = 2; round < 6; round++)
        rewrite_everything(r, c.index, round * 1000, round * 100);
    bool unblocked = gate_open(&held);
    MUST(cgrt_stream_synchronize(other));
    ok(unblocked && s->ids[0] == 1000 && s->ids[1] == 1001 && s->scores[0] == 600,
       "writes do not wait for a queued search, which sees the index as it was");

    cgrt_graph *graph = NULL;
    MUST(cgrt_graph_begin(other));
    enqueue_search(c.index, other, s);
    MUST(cgrt_graph_end(other, &graph));
    bool right = true;
    uint64_t early = 0;
    for (uint64_t round = 10; round < 60; round++) {
        // This one overlaps the write.
        MUST(cgrt_graph_launch(graph, other));
        rewrite_everything(r, c.index, round * 1000, 900);
        if (round < 40)
            MUST(cgrt_graph_launch(graph, other));
        MUST(cgrt_stream_synchronize(other));
        right &= round >= 40 || (s->ids[0] == round * 1000 && s->scores[1] == 899);
        early = early ? early : bytes_of(c.index);
    }
    ok(right && bytes_of(c.index) < 4 * early,
       "a captured search follows every write, and keeps no more than one old version alive");
    cgrt_graph_destroy(graph);
    MUST(cgrt_pool_free(pinned, NULL, s));
    cgrt_pool_destroy(pinned);
    cgrt_stream_destroy(other);
    corpus_free(&c);
}

typedef struct optimizing {
    corpus *c;
    atomic_bool done;
} optimizing;

static void *optimize(void *argument)
{
    optimizing *o = argument;
    cgrt_stream *stream = role_stream(o->c->r, CGRT_ROLE_GRAPH);
    MUST(cgrt_index_optimize(o->c->index, stream));
    cgrt_stream_destroy(stream);
    o->done = true;
    return NULL;
}

// The index is large enough for several slices.
static void test_writes_beside_optimize(const rig *r)
{
    enum { DIM = 1024, FIRST_ROWS = 7000, LATER_ROWS = 500 };
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, FIRST_ROWS + LATER_ROWS, DIM, 1);
    corpus_add(&c, 0, FIRST_ROWS);
    optimizing o = {.c = &c};
    pthread_t thread;
    MUST_SYSTEM(pthread_create(&thread, NULL, optimize, &o) == 0);
    uint64_t rounds = 0;
    for (; rounds < LATER_ROWS && !o.done; rounds++) {
        corpus_remove(&c, rounds * 13);
        corpus_add(&c, FIRST_ROWS + rounds, 1);
    }
    pthread_join(thread, NULL);
    // These rows went into slots that were recoded already.
    ok(search_is_exact(&c, c.values + (size_t)FIRST_ROWS * DIM, search_desc(8, 3)),
       "%d writes beside optimize are all found", 2 * (int)rounds);
    corpus_free(&c);
}

// A callback of a save, whose snapshot keeps whatever this write replaces.
typedef struct flagging {
    const rig *r;
    cgrt_index *index;
    uint64_t growth;
    bool done;
} flagging;

static int32_t set_one_flag(const void *bytes, uint64_t count, void *argument)
{
    (void)bytes;
    (void)count;
    flagging *f = argument;
    if (f->done)
        return 0;
    const uint64_t id = 5;
    const uint64_t value = 77;
    const cgrt_attribute_values flag = {sizeof flag, "flag", &value};
    const cgrt_write_desc desc = {
        sizeof desc, 1, &id, .attributes = &flag, .attribute_count = 1, .mode = CGRT_WRITE_REPLACE};
    uint64_t before = usage_of(f->index).device_bytes;
    MUST(cgrt_index_write(f->index, f->r->stream, &desc, NULL));
    f->growth = usage_of(f->index).device_bytes - before;
    f->done = true;
    return 0;
}

static void test_one_attribute(const rig *r)
{
    const uint64_t rows = r->gpu ? 2500000 : 50000;
    const cgrt_space_config space = {sizeof space, .dim = 1};
    const cgrt_index_schema schema = {sizeof schema, &space, 1, (const char *[]){"flag"},
                                      .attribute_count = 1};
    flagging f = {.r = r};
    MUST(cgrt_index_create_with_schema(r->context, &schema, &f.index));
    uint64_t *ids = test_alloc(rows, sizeof *ids);
    float *values = test_alloc(rows, sizeof *values);
    for (uint64_t i = 0; i < rows; i++)
        values[i] = (float)(ids[i] = i);
    // The second write leaves the columns with room to spare.
    MUST(cgrt_index_add(f.index, r->stream, rows - 100, ids, values, CGRT_AUTO));
    MUST(cgrt_index_add(f.index, r->stream, 100, ids + rows - 100, values, CGRT_AUTO));
    const cgrt_save_desc save = {sizeof save, .write = set_one_flag, .user_data = &f};
    MUST(cgrt_index_save_to(f.index, r->stream, &save, NULL));
    uint64_t flags[2];
    MUST(cgrt_index_get_attribute(f.index, r->stream, "flag", 2, ids + 4, flags));
    MUST(cgrt_index_get(f.index, r->stream, 1, ids + 5, values, CGRT_AUTO));
    ok(f.growth < rows * sizeof *flags / 2 && flags[0] == 0 && flags[1] == 77 && values[0] == 5,
       "setting one row's attribute does not copy everybody's");
    cgrt_index_destroy(f.index);
    free(ids);
    free(values);
}

static void run(rig *r)
{
    with_stepped_searches(r, test_absurd_rows);
    test_queued_and_captured(r);
    test_writes_beside_optimize(r);
    test_one_attribute(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
