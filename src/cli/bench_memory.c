// cgrt bench memory: what allocations and transfers cost on this machine. Each figure is the median
// of warm rounds, and includes the wait for the stream.
#include "cli/cli.h"

#include <stdlib.h>

#define MIB ((uint64_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))
enum { ROUNDS = 5, PAIRS = 2000, TRANSFERS = 4, TENSORS = 8 };

typedef struct bench {
    session work;
    // Small enough for any card, and large enough to leave the caches.
    uint64_t bytes;
    cgrt_pool *pool;
    void *to;
    void *from;
    bool wait;
} bench;

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double seconds_each(const bench *b, void (*step)(const bench *b), unsigned count)
{
    double seconds[ROUNDS + 1];
    for (unsigned round = 0; round <= ROUNDS; round++) {
        double start = seconds_now();
        for (unsigned i = 0; i < count; i++)
            step(b);
        check(cgrt_stream_synchronize(b->work.stream));
        seconds[round] = (seconds_now() - start) / count;
    }
    qsort(seconds + 1, ROUNDS, sizeof *seconds, by_value);
    return seconds[1 + ROUNDS / 2];
}

static cgrt_pool_config config_for(cgrt_memory_kind kind)
{
    cgrt_pool_config config;
    cgrt_pool_config_init(&config, sizeof config);
    config.kind = kind;
    config.initial_size = 0;
    return config;
}

static cgrt_pool *pool_from(const bench *b, cgrt_pool_config config)
{
    cgrt_pool *pool = NULL;
    check(cgrt_pool_create(b->work.context, &config, &pool));
    return pool;
}

static void allocate_and_free(const bench *b)
{
    void *block = NULL;
    check(cgrt_pool_alloc(b->pool, b->work.stream, 4096, &block));
    check(cgrt_pool_free(b->pool, b->work.stream, block));
}

static void time_allocations(bench *b)
{
    static const struct {
        const char *name;
        cgrt_memory_kind kind;
        cgrt_pool_strategy strategy;
    } cases[] = {{"device, best fit", CGRT_MEMORY_DEVICE, CGRT_POOL_BEST_FIT},
                 {"device, the driver's pool", CGRT_MEMORY_DEVICE, CGRT_POOL_DRIVER},
                 {"pinned", CGRT_MEMORY_PINNED, CGRT_POOL_BEST_FIT},
                 {"pageable", CGRT_MEMORY_HOST, CGRT_POOL_BEST_FIT},
                 {"managed", CGRT_MEMORY_MANAGED, CGRT_POOL_BEST_FIT}};
    printf("%-30s%10s\n", "Allocate and free 4 KiB", "ns");
    for (size_t i = 0; i < COUNT(cases); i++) {
        cgrt_pool_config config = config_for(cases[i].kind);
        config.strategy = cases[i].strategy;
        b->pool = pool_from(b, config);
        printf("  %-28s%10.0f\n", cases[i].name, 1e9 * seconds_each(b, allocate_and_free, PAIRS));
        cgrt_pool_destroy(b->pool);
    }
}

static void transfer(const bench *b)
{
    cgrt_stream *stream = b->work.stream;
    check(b->from
              ? (b->wait ? cgrt_memory_copy : cgrt_memory_copy_async)(stream, b->to, b->from,
                                                                      b->bytes)
              : (b->wait ? cgrt_memory_fill : cgrt_memory_fill_async)(stream, b->to, 1, b->bytes));
}

static void time_transfer(bench *b, const char *name, void *to, void *from)
{
    b->to = to;
    b->from = from;
    printf("  %-28s", name);
    for (int asynchronous = 0; asynchronous < 2; asynchronous++) {
        b->wait = !asynchronous;
        printf("%10.1f", (double)b->bytes / seconds_each(b, transfer, TRANSFERS) / 1e9);
    }
    putchar('\n');
}

static void time_transfers(bench *b)
{
    cgrt_pool *pinned_pool = pool_from(b, config_for(CGRT_MEMORY_PINNED));
    void *pinned = NULL;
    check(cgrt_pool_alloc(pinned_pool, NULL, b->bytes, &pinned));
    void *pageable = allocate(b->bytes, 1);
    float *device = session_floats(&b->work, b->bytes / sizeof(float));
    printf("\nTransfer %3" PRIu64 " MiB, in GB/s%5s%10s%10s\n", b->bytes / MIB, "", "sync",
           "async");
    time_transfer(b, "fill the device", device, NULL);
    time_transfer(b, "device to device", session_floats(&b->work, b->bytes / sizeof(float)),
                  device);
    time_transfer(b, "device to pinned", pinned, device);
    time_transfer(b, "pinned to device", device, pinned);
    time_transfer(b, "device to pageable", pageable, device);
    time_transfer(b, "pageable to device", device, pageable);
    free(pageable);
    check(cgrt_pool_free(pinned_pool, NULL, pinned));
    cgrt_pool_destroy(pinned_pool);
}

static void print_reserved(const bench *b, cgrt_pool *pool)
{
    cgrt_pool_stats stats;
    cgrt_pool_stats_init(&stats, sizeof stats);
    check(cgrt_stream_synchronize(b->work.stream));
    check(cgrt_pool_get_stats(pool, &stats));
    printf("%10" PRIu64, stats.reserved_bytes / MIB);
}

static void show_footprint(const bench *b, const char *name, cgrt_pool_mode mode, uint64_t limit)
{
    cgrt_pool_config config = config_for(CGRT_MEMORY_DEVICE);
    config.mode = mode;
    config.max_size = limit;
    cgrt_pool *pool = NULL;
    cgrt_error *error = cgrt_pool_create(b->work.context, &config, &pool);
    printf("  %-28s", name);
    if (error) {
        puts(cgrt_error_get_message(error));
        cgrt_error_destroy(error);
        return;
    }
    void *tensors[TENSORS];
    print_reserved(b, pool);
    for (int i = 0; i < TENSORS; i++)
        check(cgrt_pool_alloc(pool, b->work.stream, 3 * b->bytes / 4, &tensors[i]));
    print_reserved(b, pool);
    for (int i = 0; i < TENSORS; i++)
        check(cgrt_pool_free(pool, b->work.stream, tensors[i]));
    print_reserved(b, pool);
    check(cgrt_pool_trim(pool, 0));
    print_reserved(b, pool);
    putchar('\n');
    cgrt_pool_destroy(pool);
}

void command_bench_memory(const arguments *given)
{
    bench b = {.work = session_open(given, CGRT_DEVICE_AUTO)};
    b.bytes = (cgrt_context_get_backend(b.work.context) == CGRT_BACKEND_CUDA ? 256 : 32) * MIB;
    time_allocations(&b);
    time_transfers(&b);
    printf("\nMiB held for %d x %3" PRIu64 " MiB%6s%10s%10s%10s%10s\n", TENSORS,
           3 * b.bytes / 4 / MIB, "", "before", "live", "freed", "trimmed");
    show_footprint(&b, "greedy", CGRT_POOL_GREEDY, CGRT_AUTO);
    show_footprint(&b, "growth", CGRT_POOL_GROWTH, CGRT_AUTO);
    show_footprint(&b, "growth, 2 GiB limit", CGRT_POOL_GROWTH, 2048 * MIB);
    session_close(&b.work);
}
