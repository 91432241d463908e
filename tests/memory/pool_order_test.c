// Freed memory is reused as early as is safe, and no earlier. A gate holds back a stream that is
// about to write to a block, so an early reuse shows as that write landing in the new owner's data.
#include "support/driver.h"

#include <unistd.h>

enum { BLOCK = 16 << 20, STALE = 0xAA };

typedef struct scene {
    const rig *r;
    cgrt_pool_config config;
    cgrt_stream *a;
    cgrt_stream *b;
    cgrt_stream *c;
} scene;

static cgrt_pool *pool_of(const scene *s, uint64_t blocks)
{
    cgrt_pool_config config = s->config;
    config.initial_size = config.max_size = blocks * BLOCK;
    return pool_from(s->r, config);
}

static void write_late(cgrt_stream *stream, gate *g, void *block, uint64_t bytes)
{
    gate_close(g, stream);
    MUST(cgrt_memory_fill_async(stream, block, STALE, bytes));
}

// Fills the block, lets the gated stream go, and tells whether the fill survived.
static bool survives(const scene *s, cgrt_stream *stream, void *block, uint64_t bytes, gate *g)
{
    MUST(cgrt_memory_fill_async(stream, block, 1, bytes));
    usleep(20000);
    bool held = !g || gate_open(g);
    MUST(cgrt_context_check_last_error_sync(s->r->context));
    return held && holds_byte(stream, block, 1, bytes);
}

static void test_streams(const scene *s)
{
    cgrt_pool *pool = pool_of(s, 4);
    gate g;
    void *first = take(pool, s->a, BLOCK);
    write_late(s->a, &g, first, BLOCK);
    MUST(cgrt_pool_free(pool, s->a, first));
    void *again = take(pool, s->a, BLOCK);
    MUST(cgrt_pool_free(pool, s->a, again));
    ok(again == first, "a stream reuses its own freed block at once");
    ok(survives(s, s->b, take(pool, s->b, BLOCK), BLOCK, &g), "another stream does not");
    cgrt_pool_destroy(pool);

    pool = pool_of(s, 2);
    void *lower = take(pool, s->a, BLOCK);
    void *upper = take(pool, s->c, BLOCK);
    // The driver cannot merge blocks across streams, so there the caller waits instead.
    bool may_block = cgrt_pool_get_native(pool) != NULL;
    if (!may_block)
        gate_close(&g, s->a);
    delay(s->a, 50000);
    MUST(cgrt_memory_fill_async(s->a, lower, STALE, BLOCK));
    MUST(cgrt_pool_free(pool, s->a, lower));
    MUST(cgrt_pool_free(pool, s->c, upper));
    MUST(cgrt_pool_free(pool, s->b, take(pool, s->b, 2 * (uint64_t)BLOCK)));
    ok(survives(s, s->c, take(pool, s->c, 2 * (uint64_t)BLOCK), 2 * (uint64_t)BLOCK,
                may_block ? NULL : &g),
       "a full pool passes merged blocks from A to B to C in order%s",
       may_block ? "" : ", without blocking");
    cgrt_pool_destroy(pool);
}

static void test_second_stream(const scene *s, bool recorded)
{
    cgrt_pool *pool = pool_of(s, 2);
    gate g;
    void *block = take(pool, recorded ? s->a : s->b, BLOCK);
    MUST(cgrt_context_synchronize(s->r->context));
    if (recorded)
        MUST(cgrt_pool_record_stream(pool, s->b, block));
    write_late(s->b, &g, block, BLOCK);
    MUST(cgrt_pool_free(pool, s->a, block));
    bool deferred = pool_stats(pool).deferred_bytes == BLOCK;
    ok(survives(s, s->a, take(pool, s->a, BLOCK), BLOCK, &g) && deferred, "reuse waits for %s",
       recorded ? "a recorded stream" : "the stream that took the block");
    ok(take(pool, s->a, BLOCK) && pool_stats(pool).deferred_bytes == 0,
       "and happens once that stream has passed");
    cgrt_pool_destroy(pool);
}

static void test_freeing_stream(const scene *s)
{
    cgrt_pool *pool = pool_of(s, 2);
    gate g;
    void *block = take(pool, s->a, BLOCK);
    MUST(cgrt_context_synchronize(s->r->context));
    write_late(s->b, &g, block, BLOCK);
    MUST(cgrt_pool_free(pool, s->b, block));
    ok(survives(s, s->a, take(pool, s->a, BLOCK), BLOCK, &g),
       "reuse waits for the stream that freed the block, though another took it");
    cgrt_pool_destroy(pool);
}

static void test_borrowed(const scene *s)
{
    cgrt_pool *pool = pool_of(s, 2);
    gate g;
    foreign_stream foreign = foreign_stream_create(s->r);
    cgrt_stream *stream = borrow(s->r, foreign.native);
    void *block = take(pool, stream, BLOCK);
    write_late(stream, &g, block, BLOCK);
    MUST(cgrt_pool_free(pool, stream, block));
    cgrt_stream_destroy(stream);
    // CUDA destroys a busy stream without waiting, and may hand its value out again.
    if (s->r->gpu)
        foreign_stream_destroy(&foreign);
    foreign_stream next = foreign_stream_create(s->r);
    stream = borrow(s->r, next.native);
    ok(survives(s, stream, take(pool, stream, BLOCK), BLOCK, &g),
       "a released stream's pending work still guards its blocks");
    cgrt_stream_destroy(stream);
    foreign_stream_destroy(&next);
    if (!s->r->gpu)
        foreign_stream_destroy(&foreign);
    cgrt_pool_destroy(pool);

    pool = pool_of(s, 2);
    bool right = true;
    for (uint8_t round = 0; round < 20; round++) {
        foreign = foreign_stream_create(s->r);
        stream = borrow(s->r, foreign.native);
        block = take(pool, stream, 2 * (uint64_t)BLOCK);
        MUST(cgrt_memory_fill_async(stream, block, round, 64));
        right &= holds_byte(stream, block, round, 64);
        delay(stream, 500);
        MUST(cgrt_memory_fill_async(stream, block, STALE, 64));
        MUST(cgrt_pool_free(pool, stream, block));
        cgrt_stream_destroy(stream);
        foreign_stream_destroy(&foreign);
    }
    ok(right, "streams that come and go leave no stale event");
    cgrt_pool_destroy(pool);
}

static void test_pinned(const scene *s)
{
    cgrt_pool_config config = pool_config(CGRT_MEMORY_PINNED, 2 * (uint64_t)BLOCK);
    config.mode = CGRT_POOL_GREEDY;
    cgrt_pool *pool = pool_from(s->r, config);
    gate g;
    void *block = take(pool, s->a, BLOCK);
    write_late(s->a, &g, block, BLOCK);
    MUST(cgrt_pool_free(pool, s->a, block));
    void *next = take(pool, s->a, BLOCK);
    ok(gate_open(&g) && next != block,
       "the host may write to a new pinned block at once, so even its own stream waits");
    ok(take(pool, s->a, BLOCK) == block, "and gets the block afterwards");
    cgrt_pool_destroy(pool);
}

static bool becomes_free(cgrt_pool *pool)
{
    for (int i = 0; i < 2000 && pool_stats(pool).deferred_bytes; i++)
        usleep(1000);
    return pool_stats(pool).deferred_bytes == 0;
}

static void test_capture(const scene *s)
{
    cgrt_pool *pool = pool_of(s, 4);
    void *result = take(s->r->pool, NULL, BLOCK);
    void *earlier = take(pool, s->a, BLOCK);
    void *refused = NULL;
    capture_begin(s->a);
    void *block = take(pool, s->a, BLOCK);
    MUST(cgrt_pool_free(pool, s->a, block));
    ok(take(pool, s->a, BLOCK) == block, "a capture reuses what it freed");
    MUST(cgrt_memory_fill_async(s->a, earlier, STALE, BLOCK));
    MUST(cgrt_stream_wait_stream(s->b, s->a));
    MUST(cgrt_memory_copy_async(s->b, block, earlier, BLOCK));
    MUST(cgrt_pool_free(pool, s->b, take(pool, s->b, 1000)));
    MUST(cgrt_stream_wait_stream(s->a, s->b));
    MUST(cgrt_memory_copy_async(s->a, result, block, BLOCK));
    MUST(cgrt_pool_free(pool, s->a, block));
    MUST(cgrt_pool_free(pool, s->a, earlier));
    bool refusals =
        fails_with(cgrt_pool_alloc(pool, s->a, 3 * (uint64_t)BLOCK, &refused),
                   CGRT_ERROR_OUT_OF_MEMORY, "deferred") &&
        is_invalid(cgrt_stream_synchronize(s->a), "captured") &&
        is_invalid(cgrt_memory_copy_async(s->a, result, &refused, sizeof refused), "pageable");
    void *meanwhile = take(pool, s->c, BLOCK);
    void *graph = capture_end(s->a);
    ok(refusals, "running out of memory, and work on other streams, leave the capture valid");

    MUST(cgrt_memory_fill(s->c, meanwhile, 1, BLOCK));
    MUST(cgrt_pool_trim(pool, 0));
    graph_run(graph, s->b);
    graph_run(graph, s->b);
    ok(holds_byte(s->b, result, STALE, BLOCK) && holds_byte(s->b, meanwhile, 1, BLOCK) &&
           pool_stats(pool).deferred_bytes > 2 * (uint64_t)BLOCK,
       "the graph's memory stays its own across replays");
    CU(cuGraphExecDestroy(graph));
    MUST(cgrt_context_synchronize(s->r->context));
    ok(becomes_free(pool), "and comes back when the graph is destroyed");
    MUST(cgrt_pool_free(s->r->pool, NULL, result));
    cgrt_pool_destroy(pool);
}

static void run(rig *r)
{
    scene s = {r, pool_config(CGRT_MEMORY_DEVICE, 0), r->stream, role_stream(r, CGRT_ROLE_GRAPH),
               role_stream(r, CGRT_ROLE_GENERAL)};
    // Loading the fill kernel later would wait for a closed gate.
    void *warm = take(r->pool, s.a, BLOCK);
    MUST(cgrt_memory_fill(s.a, warm, 0, BLOCK));
    MUST(cgrt_pool_free(r->pool, s.a, warm));
    test_pinned(&s);
    static const char *const names[] = {"best fit", "regions", "driver"};
    for (size_t i = 0; i < COUNT(names); i++) {
        tap_group("%s %s", r->gpu ? "cuda" : "cpu", names[i]);
        s.config.flags = i == 1 ? CGRT_POOL_PLAIN_REGIONS : 0;
        s.config.strategy = i == 2 ? CGRT_POOL_DRIVER : CGRT_POOL_BEST_FIT;
        test_streams(&s);
        test_second_stream(&s, true);
        test_second_stream(&s, false);
        test_freeing_stream(&s);
        test_borrowed(&s);
        if (r->gpu)
            test_capture(&s);
    }
    cgrt_stream_destroy(s.b);
    cgrt_stream_destroy(s.c);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
