// Limits, statistics and refusals of each kind of pool. Ordering is in pool_order_test.c.
#include "support/matrix.h"

#include <stdio.h>
#include <string.h>

static cgrt_pool_config resolved(uint64_t total_memory, uint64_t initial_size, uint64_t max_size,
                                 cgrt_error **error)
{
    cgrt_pool_config config = pool_config(CGRT_MEMORY_DEVICE, max_size);
    config.initial_size = initial_size;
    *error = cgrt_pool_config_resolve(&config, total_memory);
    return config;
}

static void test_config(void)
{
    static const uint64_t cases[][4] = {{80 * GIB, GIB, 24 * GIB, 8 * GIB},
                                        {32 * GIB, GIB, 24 * GIB, 8 * GIB},
                                        {8 * GIB, GIB, 6 * GIB, 2 * GIB},
                                        {GIB, 768 * MIB, 768 * MIB, 256 * MIB}};
    cgrt_error *error = NULL;
    for (size_t i = 0; i < COUNT(cases); i++) {
        cgrt_pool_config config = resolved(cases[i][0], CGRT_AUTO, CGRT_AUTO, &error);
        ok(!error && config.initial_size == cases[i][1] && config.max_size == cases[i][2] &&
               config.reserve == cases[i][3] && config.release_threshold == 0.5,
           "the defaults fit a card of %d GiB", (int)(cases[i][0] / GIB));
    }
    resolved(24 * GIB, CGRT_AUTO, 24 * GIB, &error);
    ok(is_invalid(error, "6.0 GiB reserve"), "an explicit size that does not fit is refused");
    resolved(80 * GIB, 2 * GIB, GIB, &error);
    ok(is_invalid(error, "initial_size is 2.0 GiB"), "so is an initial size over the limit");
    cgrt_pool_config config = pool_config(CGRT_MEMORY_MANAGED, CGRT_AUTO);
    config.flags = CGRT_POOL_OVERCOMMIT;
    ok(is_invalid(cgrt_pool_config_resolve(&config, GIB), "managed"),
       "so is overcommitted managed memory");
    config = pool_config(CGRT_MEMORY_DEVICE, CGRT_AUTO);
    config.release_threshold = 1.5;
    ok(is_invalid(cgrt_pool_config_resolve(&config, GIB), "0 to 1"), "so is a threshold above 1");
}

static bool is_refused(cgrt_pool *pool, cgrt_stream *stream, uint64_t bytes, const char *text)
{
    void *block = &block;
    cgrt_error *error = cgrt_pool_alloc(pool, stream, bytes, &block);
    bool recoverable =
        cgrt_error_get_category(error) == CGRT_CATEGORY_MEMORY && cgrt_error_is_recoverable(error);
    return fails_with(error, CGRT_ERROR_OUT_OF_MEMORY, text) && recoverable && block == &block;
}

static void test_limit(const rig *r, cgrt_pool_config config)
{
    cgrt_pool *pool = pool_from(r, config);
    void *blocks[20];
    bool aligned = true;
    for (size_t i = 0; i < COUNT(blocks); i++) {
        blocks[i] = take(pool, r->stream, 3 * MIB - i);
        aligned &= (uintptr_t)blocks[i] % 256 == 0;
        MUST(cgrt_memory_fill_async(r->stream, blocks[i], (uint8_t)i, 3 * MIB - i));
    }
    cgrt_pool_stats stats = pool_stats(pool);
    ok(aligned && stats.requested_bytes == 60 * MIB - 190 && stats.live_blocks == 20 &&
           stats.reserved_bytes >= 60 * MIB && !take(pool, r->stream, 0),
       "blocks are aligned and counted");
    ok(is_refused(pool, r->stream, 40 * MIB,
                  "40.0 MiB requested, but 60.0 MiB of the 96.0 MiB limit is in use (20 blocks"),
       "a request past the limit is refused with the figures");
    ok(is_refused(pool, r->stream, UINT64_MAX, "16.0 EiB") &&
           is_refused(pool, r->stream, UINT64_MAX - 300, "EiB") &&
           pool_stats(pool).failed_allocations == 3,
       "a size near 2^64 does not wrap");
    bool intact = pool_stats(pool).reserved_bytes == stats.reserved_bytes;
    for (size_t i = 0; i < COUNT(blocks); i++) {
        intact &= holds_byte(r->stream, blocks[i], (uint8_t)i, 3 * MIB - i);
        MUST(cgrt_pool_free(pool, r->stream, blocks[i]));
    }
    ok(intact, "a refusal changes nothing");
    void *whole = take(pool, r->stream, config.max_size);
    MUST(cgrt_memory_fill_async(r->stream, whole, 5, config.max_size));
    ok(holds_byte(r->stream, whole, 5, config.max_size) &&
           pool_stats(pool).peak_reserved_bytes == config.max_size,
       "an emptied pool that grew in steps gives its whole limit");
    MUST(cgrt_pool_free(pool, r->stream, whole));
    MUST(cgrt_stream_synchronize(r->stream));
    ok(pool_stats(pool).reserved_bytes <= config.max_size / 2,
       "synchronising trims it to the release threshold");
    MUST(cgrt_pool_trim(pool, 0));
    ok(pool_stats(pool).reserved_bytes == 0, "a trim gives back the rest");
    cgrt_pool_destroy(pool);
}

static void keep_message(cgrt_log_level level, const char *message, void *kept)
{
    (void)level;
    snprintf(kept, 200, "%s", message);
}

static void test_bad_frees_and_leaks(const rig *r, cgrt_pool_config config)
{
    cgrt_pool *pool = pool_from(r, config);
    char *block = take(pool, r->stream, 5000);
    void *freed = take(pool, r->stream, 300);
    void *others = take(r->pool, r->stream, 300);
    MUST(cgrt_pool_free(pool, r->stream, freed));
    MUST(cgrt_pool_free(pool, r->stream, NULL));
    ok(is_invalid(cgrt_pool_free(pool, r->stream, freed), "freed already") &&
           is_invalid(cgrt_pool_free(pool, r->stream, &config), "not a live block") &&
           is_invalid(cgrt_pool_free(pool, r->stream, others), "not a live block") &&
           is_invalid(cgrt_pool_free(pool, r->stream, block + 4352), "4352 bytes into a block") &&
           is_invalid(cgrt_pool_record_stream(pool, r->stream, freed), "not a live block") &&
           pool_stats(pool).requested_bytes == 5000,
       "a double free, a foreign, another pool's or an interior pointer is refused");
    MUST(cgrt_pool_free(r->pool, r->stream, others));
    ok((cgrt_pool_get_native(pool) != NULL) == (r->gpu && config.strategy == CGRT_POOL_DRIVER),
       "only the driver's pool has a native handle");

    char message[200] = "";
    cgrt_log_set_callback(CGRT_LOG_WARN, keep_message, message);
    delay(r->stream, 20000);
    MUST(cgrt_memory_fill_async(r->stream, block, 1, 5000));
    cgrt_pool_destroy(pool);
    cgrt_log_set_callback(CGRT_LOG_OFF, NULL, NULL);
    MUST(cgrt_stream_synchronize(r->stream));
    ok(strstr(message, "leak") && strstr(message, "1 live blocks of 4.9 KiB"),
       "destroying it waits for the work on a live block, and reports the leak");
}

static bool note_state(void *block, uint64_t bytes, cgrt_block_state state, void *text)
{
    (void)block;
    sprintf((char *)text + strlen(text), "%c%d ", "LFP"[state], (int)(bytes / MIB));
    return true;
}

static void test_holes(const rig *r)
{
    cgrt_pool *pool = pool_from(r, pool_config(CGRT_MEMORY_DEVICE, 64 * MIB));
    void *blocks[8];
    for (size_t i = 0; i < COUNT(blocks); i++) {
        blocks[i] = take(pool, r->stream, 8 * MIB);
        MUST(cgrt_memory_fill(r->stream, blocks[i], (uint8_t)i, 8 * MIB));
    }
    static const int freed[] = {0, 2, 3, 5};
    for (size_t i = 0; i < COUNT(freed); i++)
        MUST(cgrt_pool_free(pool, r->stream, blocks[freed[i]]));
    cgrt_pool_stats stats = pool_stats(pool);
    ok(stats.free_bytes == 32 * MIB && stats.free_blocks == 3 &&
           stats.largest_free_block == 16 * MIB && stats.fragmentation == 0.5,
       "free neighbours merge, and fragmentation is measured");
    char walk[100] = "";
    MUST(cgrt_pool_walk(pool, note_state, walk));
    ok(strcmp(walk, "F8 L8 F16 L8 F8 L8 L8 ") == 0, "a walk shows the blocks in order (%s)", walk);
    void *fit = take(pool, r->stream, 7 * MIB);
    ok(fit == blocks[0] || fit == blocks[5], "the smallest hole that fits is taken");
    MUST(cgrt_pool_free(pool, r->stream, fit));
    void *large = take(pool, r->stream, 32 * MIB);
    MUST(cgrt_memory_fill(r->stream, large, 99, 32 * MIB));
    ok(holds_byte(r->stream, blocks[1], 1, 8 * MIB) &&
           holds_byte(r->stream, blocks[4], 4, 8 * MIB) &&
           pool_stats(pool).peak_reserved_bytes == 64 * MIB,
       "holes give up their pages for a block larger than any of them");
    cgrt_pool_destroy(pool);
}

static void test_modes(const rig *r)
{
    cgrt_pool_config config = pool_config(CGRT_MEMORY_DEVICE, 32 * MIB);
    config.mode = CGRT_POOL_GREEDY;
    cgrt_pool *pool = pool_from(r, config);
    MUST(cgrt_stream_synchronize(r->stream));
    cgrt_pool_stats stats = pool_stats(pool);
    ok(stats.reserved_bytes == 32 * MIB && stats.allocations == 0 &&
           stats.peak_requested_bytes == 0,
       "a greedy pool takes its whole limit at once, and keeps it");
    cgrt_pool_destroy(pool);

    pool = pool_from(r, pool_config(CGRT_MEMORY_DEVICE, 3000001));
    MUST(cgrt_pool_free(pool, r->stream, take(pool, r->stream, 3000001)));
    ok(is_refused(pool, r->stream, 3000002, "limit"),
       "a limit need not be a whole number of pages");
    cgrt_pool_destroy(pool);

    MUST(cgrt_pool_create(r->context, NULL, &pool));
    MUST(cgrt_pool_get_config(pool, &config));
    ok(pool_stats(pool).reserved_bytes == config.initial_size && config.initial_size > 0 &&
           config.max_size <= 24 * GIB && config.strategy == CGRT_POOL_BEST_FIT,
       "a default pool reserves its initial size");
    if (config.max_size > 5 * GIB && !is_quick()) {
        char *block = take(pool, r->stream, 4 * GIB + 1000);
        MUST(cgrt_memory_fill(r->stream, block, 1, 1000));
        MUST(cgrt_memory_fill(r->stream, block + 4 * GIB, 2, 1000));
        ok(holds_byte(r->stream, block, 1, 1000) &&
               holds_byte(r->stream, block + 4 * GIB, 2, 1000) &&
               !cgrt_pool_free(pool, r->stream, block),
           "a block over 4 GiB is whole");
    }
    cgrt_pool_destroy(pool);
}

static void test_device_full(const rig *r, cgrt_pool_config config)
{
    config.flags |= CGRT_POOL_OVERCOMMIT;
    config.max_size = 1024 * GIB;
    cgrt_pool *pool = pool_from(r, config);
    ok(is_refused(pool, r->stream, 1000 * GIB, "the system has no more"),
       "a request that the device cannot back is refused");
    matrix m = matrix_random(r, 1, 64, PACKED, 1, 0, 1);
    matrix score = matrix_new(r, 1, 1, PACKED);
    cgrt_similarity_desc desc;
    cgrt_similarity_desc_init(&desc, sizeof desc);
    desc.query_count = desc.corpus_count = 1;
    desc.dim = 64;
    MUST(cgrt_similarity_compute(r->stream, &desc, m.device, NULL, m.device, NULL, score.device));
    ok(!cgrt_context_check_last_error(r->context) && matrix_pull(&score) && score.host[0] > 0.9999F,
       "and the next launch sees no stale error");
    matrix_free(&m);
    matrix_free(&score);
    cgrt_pool_destroy(pool);
}

static void run(rig *r)
{
    static const struct {
        const char *name;
        cgrt_memory_kind kind;
        cgrt_pool_strategy strategy;
        cgrt_pool_flags flags;
    } pools[] = {{"best fit", CGRT_MEMORY_DEVICE, CGRT_POOL_BEST_FIT, 0},
                 {"regions", CGRT_MEMORY_DEVICE, CGRT_POOL_BEST_FIT, CGRT_POOL_PLAIN_REGIONS},
                 {"driver", CGRT_MEMORY_DEVICE, CGRT_POOL_DRIVER, 0},
                 {"pinned", CGRT_MEMORY_PINNED, CGRT_POOL_BEST_FIT, 0},
                 {"pageable", CGRT_MEMORY_HOST, CGRT_POOL_BEST_FIT, 0},
                 {"managed", CGRT_MEMORY_MANAGED, CGRT_POOL_BEST_FIT, 0}};
    test_holes(r);
    test_modes(r);
    for (size_t i = 0; i < COUNT(pools); i++) {
        tap_group("%s %s", r->gpu ? "cuda" : "cpu", pools[i].name);
        cgrt_pool_config config = pool_config(pools[i].kind, 96 * MIB);
        config.strategy = pools[i].strategy;
        config.flags = pools[i].flags;
        test_limit(r, config);
        test_bad_frees_and_leaks(r, config);
        if (r->gpu && config.kind == CGRT_MEMORY_DEVICE && !is_quick())
            test_device_full(r, config);
    }
}

int main(void)
{
    test_config();
    for_each_backend(run);
    return tap_done();
}
