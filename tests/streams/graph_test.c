#include "support/matrix.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

enum { ROWS = 20, DIM = 96 };

// Hopfield on one stream, then cosines on another. Both take scratch memory.
static void enqueue(const rig *r, cgrt_stream *other, const matrix *rows, const matrix *states,
                    const matrix *scores)
{
    cgrt_hopfield_desc recall;
    cgrt_hopfield_desc_init(&recall, sizeof recall);
    cgrt_similarity_desc compare;
    cgrt_similarity_desc_init(&compare, sizeof compare);
    recall.query_count = recall.pattern_count = compare.query_count = compare.corpus_count = ROWS;
    recall.dim = compare.dim = DIM;
    recall.steps = 2;
    MUST(cgrt_hopfield_compute(r->stream, &recall, rows->device, rows->device, states->device, NULL,
                               NULL));
    MUST(cgrt_stream_wait_stream(other, r->stream));
    MUST(cgrt_similarity_compute(other, &compare, states->device, NULL, rows->device, NULL,
                                 scores->device));
    MUST(cgrt_stream_wait_stream(r->stream, other));
}

static bool scratch_comes_back(const rig *r)
{
    for (int i = 0; i < 2000 && scratch_stats(r).deferred_bytes; i++)
        usleep(1000);
    return scratch_stats(r).deferred_bytes == 0;
}

static void test_replay(const rig *r, cgrt_stream *other)
{
    matrix rows = matrix_random(r, ROWS, DIM, PACKED, 1, 0, 0.2F);
    matrix states = matrix_new(r, ROWS, DIM, PACKED);
    matrix replayed = matrix_new(r, ROWS, ROWS, PACKED);
    matrix direct = matrix_new(r, ROWS, ROWS, PACKED);
    cgrt_graph *graph = NULL;
    MUST(cgrt_graph_begin(r->stream));
    enqueue(r, other, &rows, &states, &replayed);
    MUST(cgrt_graph_end(r->stream, &graph));
    ok(matrix_pull(&replayed) && isnan(replayed.host[0]), "capturing runs nothing");

    bool same = true;
    bool kept = true;
    for (uint64_t round = 0; round < 3; round++) {
        matrix_scale_row(&rows, round, -2);
        matrix_push(&rows);
        MUST(cgrt_context_trim(r->context));
        kept &= scratch_stats(r).deferred_bytes > 0;
        enqueue(r, other, &rows, &states, &direct);
        MUST(cgrt_stream_wait_stream(other, r->stream));
        delay(other, 2000);
        MUST(cgrt_graph_launch(graph, other));
        if (round == 2)
            cgrt_graph_destroy(graph);
        MUST(cgrt_stream_wait_stream(r->stream, other));
        same &=
            matrix_pull(&replayed) && matrix_pull(&direct) && isfinite(direct.host[0]) &&
            memcmp((void *)direct.host, (void *)replayed.host, sizeof(float) * ROWS * ROWS) == 0;
    }
    ok(same, "replays across roles give the direct calls' bits, after trims and a destroy too");
    ok(kept && scratch_comes_back(r), "it keeps its scratch memory until then, and no longer");
    matrix_free(&rows);
    matrix_free(&states);
    matrix_free(&replayed);
    matrix_free(&direct);
}

static void test_reuse_in_capture(const rig *r)
{
    cgrt_pool *pool = pool_from(r, pool_config(CGRT_MEMORY_DEVICE, 8 * MIB));
    cgrt_graph *graph = NULL;
    MUST(cgrt_graph_begin(r->stream));
    void *first = take(pool, r->stream, MIB);
    MUST(cgrt_memory_fill_async(r->stream, first, 1, MIB));
    MUST(cgrt_pool_free(pool, r->stream, first));
    void *again = take(pool, r->stream, MIB);
    MUST(cgrt_pool_free(pool, r->stream, again));
    MUST(cgrt_graph_end(r->stream, &graph));
    void *outside = take(pool, r->stream, MIB);
    ok(again == first && outside != first, "a captured block is reused only within its capture");
    MUST(cgrt_pool_free(pool, r->stream, outside));
    cgrt_graph_destroy(graph);
    cgrt_pool_destroy(pool);
}

static void test_misuse(const rig *r, cgrt_stream *other)
{
    cgrt_graph *graph = NULL;
    void *block = take(r->pool, NULL, 64);
    ok(is_invalid(cgrt_graph_end(r->stream, &graph), "not being captured"), "an end needs a begin");
    MUST(cgrt_graph_begin(r->stream));
    ok(is_invalid(cgrt_graph_begin(r->stream), "captured") &&
           is_invalid(cgrt_memory_fill(r->stream, block, 0, 64), "captured"),
       "a second begin and a wait are refused");
    MUST(cgrt_stream_wait_stream(other, r->stream));
    MUST(cgrt_memory_fill_async(other, block, 1, 64));
    ok(is_invalid(cgrt_stream_synchronize(other), "is not possible while"),
       "so is a wait for a stream that joined");
    ok(fails_with(cgrt_graph_end(r->stream, &graph), CGRT_ERROR_SYNCHRONIZATION, "did not join") &&
           !graph,
       "so is a stream that never joined back");
    MUST(cgrt_memory_fill(other, block, 2, 64));
    ok(holds_byte(r->stream, block, 2, 64), "and both streams work afterwards");
    MUST(cgrt_pool_free(r->pool, NULL, block));
}

static void run(rig *r)
{
    cgrt_stream *other = role_stream(r, CGRT_ROLE_GRAPH);
    test_replay(r, other);
    test_reuse_in_capture(r);
    test_misuse(r, other);
    cgrt_stream_destroy(other);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
