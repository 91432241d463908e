// Bad arguments to contexts, streams, pools, buffers and rings. Each error must name its cause.
#include "support/buffers.h"

#include <math.h>
#include <unistd.h>

// Gives `config` its defaults, applies `change`, and expects `call` to be refused with `text`.
#define REFUSES(type, change, call, text)                                \
    do {                                                                 \
        cgrt_##type config;                                              \
        cgrt_##type##_init(&config, sizeof config);                      \
        change;                                                          \
        ok(is_invalid(call, text), "%s is refused: %s", #type, #change); \
    } while (0)

static void test_contexts(void)
{
    cgrt_context *context = NULL;
#define CONTEXT(change, text) \
    REFUSES(context_config, change, cgrt_context_create(&config, &context), text)
    CONTEXT(config.backend = 3, "backend is 3");
    CONTEXT(config.fallback = 4, "fallback is 4");
    CONTEXT(config.kernel_path = 99, "kernel_path is 99");
    CONTEXT(config.device = -2, "device is -2");
    CONTEXT(config.worker_threads = 0, "worker_threads is 0");
    CONTEXT(config.worker_threads = 1025, "worker_threads is 1025");
    CONTEXT((config.backend = CGRT_BACKEND_CPU, config.kernel_path = CGRT_KERNEL_PATH_MMA),
            "the cpu backend has no mma");
    ok(!context, "no refusal wrote a context");
}

static cgrt_error *partition(const rig *r, uint64_t count, const uint64_t *sms,
                             const double *fractions)
{
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = cgrt_context_get_backend(r->context);
    config.partition_count = count;
    config.partition_sm_counts = sms;
    config.partition_fractions = fractions;
    cgrt_context *context = NULL;
    cgrt_error *error = cgrt_context_create(&config, &context);
    cgrt_context_destroy(context);
    return error;
}

static void test_partitions(const rig *r)
{
    ok(is_invalid(partition(r, 9, (uint64_t[9]){0}, NULL), "the most is 8"), "nine partitions");
    ok(is_invalid(partition(r, 1, (uint64_t[]){0}, NULL), "asks for 0") &&
           is_invalid(partition(r, 1, (uint64_t[]){5000}, NULL), "asks for 5000"),
       "a partition of no SMs, or of more than there are");
    ok(is_invalid(partition(r, 1, NULL, (double[]){0}), "has fraction 0") &&
           is_invalid(partition(r, 1, NULL, (double[]){NAN}), "has fraction"),
       "a fraction of 0 or NaN");
    ok(is_invalid(partition(r, 2, (uint64_t[]){CGRT_AUTO, CGRT_AUTO}, NULL), "only one"),
       "two partitions that both take the rest");
}

static void test_pools(const rig *r)
{
    cgrt_pool *pool = NULL;
#define POOL(change, text) \
    REFUSES(pool_config, change, cgrt_pool_create(r->context, &config, &pool), text)
    POOL(config.kind = CGRT_MEMORY_UNKNOWN, "kind is 0");
    POOL(config.kind = 5, "kind is 5");
    POOL(config.strategy = 2, "strategy is 2");
    POOL(config.mode = 2, "mode is 2");
    POOL(config.flags = 16, "flags is 0x10");
    POOL(config.max_size = 0, "max_size is 0");
    POOL(config.max_size = CGRT_AUTO - 1, "at most");
    POOL(config.spill_size = CGRT_AUTO - 1, "spill_size is");
    POOL((config.strategy = CGRT_POOL_DRIVER, config.kind = CGRT_MEMORY_HOST),
         "device memory only");
    ok(!pool, "no refusal wrote a pool");
}

static void test_memory(const rig *r)
{
    char bytes[8] = "";
    ok(is_invalid(cgrt_memory_copy(r->stream, NULL, bytes, 1), "destination is NULL") &&
           is_invalid(cgrt_memory_copy(r->stream, bytes, NULL, 1), "source is NULL"),
       "a copy to or from NULL");
    ok(!cgrt_memory_copy(r->stream, NULL, NULL, 0) && !cgrt_memory_fill(r->stream, NULL, 1, 0) &&
           !cgrt_memory_prefetch(r->stream, NULL, 0, CGRT_MEMORY_DEVICE),
       "but no bytes need no memory");
    ok(is_invalid(cgrt_memory_prefetch(r->stream, bytes, 1, CGRT_MEMORY_PINNED), "destination is"),
       "a prefetch towards pinned memory");
    ok(is_invalid(cgrt_memory_register(r->context, bytes, 0), "bytes is 0"), "pinning nothing");
}

static void test_events(const rig *r)
{
    cgrt_context *other = context_like(r);
    cgrt_event *events[2] = {NULL, NULL};
    double milliseconds = 0;
    ok(is_invalid(cgrt_event_create(r->context, 2, events), "flags is 0x2"), "an event flag");
    MUST(cgrt_event_create(r->context, CGRT_EVENT_TIMING, &events[0]));
    MUST(cgrt_event_create(other, CGRT_EVENT_TIMING, &events[1]));
    ok(is_invalid(cgrt_event_get_elapsed(events[0], events[1], &milliseconds),
                  "different contexts"),
       "the time between events of two contexts");
    cgrt_event_destroy(events[0]);
    cgrt_event_destroy(events[1]);

    unsigned started = 0;
    cgrt_error *error = NULL;
    while (started < 40000 && !(error = cgrt_power_kernel_start(other)))
        started++;
    ok(is_invalid(error, "started and not ended") && started == 32768,
       "more kernels than the power state can count");
    while (started--)
        MUST(cgrt_power_kernel_end(other));
    cgrt_context_destroy(other);
}

static void test_buffers_and_rings(const rig *r)
{
    cgrt_buffer *buffer = NULL;
    cgrt_ring *ring = NULL;
#define BUFFER(change, text)                          \
    REFUSES(buffer_config, (config.size = 1, change), \
            cgrt_buffer_create(r->context, &config, &buffer), text)
#define RING(change, text) \
    REFUSES(ring_config, change, cgrt_ring_create(r->context, &config, &ring), text)
    BUFFER(config.flags = 2, "flags is 0x2");
    BUFFER(config.numa_node = -2, "numa_node is -2");
    RING(config.entries = 0, "entries is 0");
    RING(config.entries = CGRT_RING_MAX_ENTRIES + 1, "entries is 1048577");

    buffer = buffer_of(r, CGRT_MEMORY_HOST, 1);
    ok(is_invalid(cgrt_buffer_sync(buffer, NULL, 2), "direction is 2"), "a direction of syncing");
    cgrt_buffer_destroy(buffer);
    cgrt_file *file = NULL;
    int descriptor = scratch_file("x", 1);
    ok(is_invalid(cgrt_file_wrap(descriptor, 2, &file), "flags is 0x2"), "a file flag");
    close(descriptor);
}

static void run(rig *r)
{
    test_partitions(r);
    test_pools(r);
    test_memory(r);
    test_events(r);
    test_buffers_and_rings(r);
}

int main(void)
{
    test_contexts();
    for_each_backend(run);
    return tap_done();
}
