// Threads share a tight pool across delayed streams. Each block is filled with a tag and read back
// later in stream order, perhaps on a second stream, so any early reuse shows as a wrong tag.
#include "support/rig.h"

#include <stdlib.h>

enum { THREADS = 4, ROUNDS = 600, LARGEST_WORDS = 1 << 19 };

typedef struct worker {
    const rig *r;
    cgrt_pool *pool;
    // Two for each round: the block's first word and its last.
    uint32_t *seen;
    uint32_t number;
    pthread_t thread;
} worker;

static uint32_t tag_of(uint32_t number, uint32_t round)
{
    return (number + 1) << 24 | round;
}

static void use_block(worker *w, cgrt_stream *const *streams, uint32_t round, uint64_t random)
{
    cgrt_stream *own = streams[random % CGRT_ROLE_COUNT];
    cgrt_stream *reader = random >> 8 & 3 ? own : streams[(random >> 16) % CGRT_ROLE_COUNT];
    uint64_t words = 1 + (random >> 32) % (random >> 10 & 7 ? 4096 : LARGEST_WORDS);
    uint32_t *block = take(w->pool, own, words * sizeof *block);
    MUST(cgrt_memory_fill32_async(own, block, tag_of(w->number, round), words));
    MUST(cgrt_stream_wait_stream(reader, own));
    MUST(cgrt_pool_record_stream(w->pool, reader, block));
    if ((random >> 20 & 15) == 0)
        delay(reader, 300);
    MUST(cgrt_memory_copy_async(reader, &w->seen[2 * (size_t)round], block, sizeof *block));
    MUST(cgrt_memory_copy_async(reader, &w->seen[2 * (size_t)round + 1], block + words - 1,
                                sizeof *block));
    MUST(cgrt_pool_free(w->pool, own, block));
    if (round % 97 == 0)
        MUST(cgrt_pool_trim(w->pool, 0));
    if (round % 131 == 0)
        MUST(cgrt_stream_synchronize(own));
}

static void *work(void *argument)
{
    worker *w = argument;
    cgrt_stream *streams[CGRT_ROLE_COUNT];
    for (cgrt_role role = 0; role < CGRT_ROLE_COUNT; role++)
        streams[role] = role_stream(w->r, role);
    uint64_t seed = w->number;
    for (uint32_t round = 0; round < ROUNDS; round++)
        use_block(w, streams, round, random_next(&seed));
    for (cgrt_role role = 0; role < CGRT_ROLE_COUNT; role++)
        cgrt_stream_destroy(streams[role]);
    return NULL;
}

static void stress(const rig *r, cgrt_pool_config config, const char *name)
{
    cgrt_pool *pool = pool_from(r, config);
    cgrt_pool *pinned = pool_from(r, pool_config(CGRT_MEMORY_PINNED, 4 * MIB));
    worker workers[THREADS];
    for (uint32_t i = 0; i < THREADS; i++) {
        workers[i] = (worker){.r = r,
                              .pool = pool,
                              .seen = take(pinned, NULL, sizeof(uint32_t) * 2 * ROUNDS),
                              .number = i};
        if (pthread_create(&workers[i].thread, NULL, work, &workers[i]) != 0)
            abort();
    }
    for (uint32_t i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    MUST(cgrt_context_synchronize(r->context));
    unsigned wrong = 0;
    for (uint32_t i = 0; i < THREADS; i++) {
        for (uint32_t k = 0; k < 2 * ROUNDS; k++)
            wrong += workers[i].seen[k] != tag_of(i, k / 2);
        MUST(cgrt_pool_free(pinned, NULL, workers[i].seen));
    }
    cgrt_pool_stats stats = pool_stats(pool);
    ok(wrong == 0 && stats.frees == (uint64_t)THREADS * ROUNDS && stats.requested_bytes == 0 &&
           stats.deferred_bytes == 0,
       "%s: every block kept its contents, and came back", name);
    cgrt_pool_destroy(pinned);
    cgrt_pool_destroy(pool);
}

static void run(rig *r)
{
    cgrt_pool_config config = pool_config(CGRT_MEMORY_DEVICE, 20 * MIB);
    stress(r, config, "best fit");
    config.flags = CGRT_POOL_PLAIN_REGIONS;
    stress(r, config, "regions");
    config.flags = 0;
    config.strategy = CGRT_POOL_DRIVER;
    stress(r, config, "driver");
    // Streams whose native handles are out are polled by events alone.
    for (cgrt_role role = 0; role < CGRT_ROLE_COUNT; role++) {
        cgrt_stream *stream = role_stream(r, role);
        cgrt_stream_get_native(stream);
        cgrt_stream_destroy(stream);
    }
    stress(r, pool_config(CGRT_MEMORY_DEVICE, 20 * MIB), "best fit on exposed streams");
    stress(r, pool_config(CGRT_MEMORY_PINNED, 20 * MIB), "pinned");
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
