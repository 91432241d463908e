#include "rig.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// Both kinds of name count up from `first`, and end with "unknown". A mistyped one would run no
// test at all, so it ends the program.
static bool is_wanted(const char *variable, const char *(*name_of)(uint32_t), uint32_t first,
                      uint32_t candidate)
{
    const char *only = getenv(variable);
    if (!only || !*only)
        return true;
    for (uint32_t value = first; strcmp(name_of(value), "unknown") != 0; value++)
        if (strcmp(only, name_of(value)) == 0)
            return value == candidate;
    ok(false, "%s is \"%s\", which names nothing that the tests can run on", variable, only);
    _exit(tap_done());
}

static cgrt_error *make_context(cgrt_backend backend, cgrt_kernel_path path, cgrt_context **context)
{
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = backend;
    config.kernel_path = path;
    return cgrt_context_create(&config, context);
}

// Returns whether the device exists.
static bool run_on(suite run, cgrt_backend backend, cgrt_kernel_path path, const char *isa)
{
    const char *name = cgrt_backend_get_name(backend);
    // The CPU backend has one path, which "auto" and "cpu" both mean.
    bool path_is_wanted =
        is_wanted("CGRT_TEST_PATH", cgrt_kernel_path_get_name, 0, path) ||
        (backend == CGRT_BACKEND_CPU &&
         is_wanted("CGRT_TEST_PATH", cgrt_kernel_path_get_name, 0, CGRT_KERNEL_PATH_CPU));
    if (!is_wanted("CGRT_TEST_BACKEND", cgrt_backend_get_name, CGRT_BACKEND_CUDA, backend))
        return false;
    if (!path_is_wanted)
        return true;
    const char *variant = isa ? isa : cgrt_kernel_path_get_name(path);
    tap_group("%s%s%s", name, isa || path ? " " : "", isa || path ? variant : "");
    rig r = {.gpu = backend == CGRT_BACKEND_CUDA,
             .forced = path != CGRT_KERNEL_PATH_AUTO,
             .primary = !isa};
    if (isa)
        setenv("CGRT_CPU_ISA", isa, 1);
    cgrt_error *error = make_context(backend, path, &r.context);
    unsetenv("CGRT_CPU_ISA");
    if (error) {
        // Another kind of processor is not a missing GPU.
        (cgrt_error_get_code(error) == CGRT_ERROR_UNSUPPORTED ? skip : skip_gpu)(
            "the suite", cgrt_error_get_message(error));
        cgrt_error_destroy(error);
        tap_group("%s", "");
        return false;
    }
    // compute-sanitizer knows where the driver's blocks end, but not where ours do.
    cgrt_pool_config config = pool_config(CGRT_MEMORY_DEVICE, CGRT_AUTO);
    config.strategy = is_quick() ? CGRT_POOL_DRIVER : CGRT_POOL_BEST_FIT;
    r.pool = pool_from(&r, config);
    r.stream = role_stream(&r, CGRT_ROLE_SIMILARITY);
    run(&r);
    MUST(cgrt_context_check_last_error_sync(r.context));
    cgrt_context_destroy(r.context);
    cgrt_stream_destroy(r.stream);
    cgrt_pool_destroy(r.pool);
    tap_group("%s", "");
    return true;
}

void on_gpu(suite run)
{
    run_on(run, CGRT_BACKEND_CUDA, CGRT_KERNEL_PATH_AUTO, NULL);
}

void for_each_backend(suite run)
{
    run_on(run, CGRT_BACKEND_CPU, CGRT_KERNEL_PATH_AUTO, NULL);
    on_gpu(run);
}

void for_each_path(suite run)
{
    run_on(run, CGRT_BACKEND_CPU, CGRT_KERNEL_PATH_AUTO, NULL);
    run_on(run, CGRT_BACKEND_CPU, CGRT_KERNEL_PATH_AUTO, "avx-vnni");
    run_on(run, CGRT_BACKEND_CPU, CGRT_KERNEL_PATH_AUTO, "avx2");
    run_on(run, CGRT_BACKEND_CPU, CGRT_KERNEL_PATH_AUTO, "generic");
    if (!run_on(run, CGRT_BACKEND_CUDA, CGRT_KERNEL_PATH_AUTO, NULL))
        return;
    for (cgrt_kernel_path path = 1; strcmp(cgrt_kernel_path_get_name(path), "unknown") != 0; path++)
        if (path != CGRT_KERNEL_PATH_CPU)
            run_on(run, CGRT_BACKEND_CUDA, path, NULL);
}

cgrt_context *context_like(const rig *r)
{
    cgrt_context *context = NULL;
    MUST(make_context(cgrt_context_get_backend(r->context), CGRT_KERNEL_PATH_AUTO, &context));
    return context;
}

void with_stepped_searches(const rig *r, void (*run)(const rig *r))
{
    rig stepped = *r;
    stepped.forced = r->gpu;
    MUST(make_context(cgrt_context_get_backend(r->context),
                      r->gpu ? CGRT_KERNEL_PATH_PORTABLE : CGRT_KERNEL_PATH_AUTO,
                      &stepped.context));
    stepped.stream = role_stream(&stepped, CGRT_ROLE_SIMILARITY);
    stepped.pool = NULL;
    run(&stepped);
    cgrt_stream_destroy(stepped.stream);
    cgrt_context_destroy(stepped.context);
}

cgrt_kernel_path path_of(const rig *r, uint64_t batch)
{
    cgrt_kernel_path path = CGRT_KERNEL_PATH_AUTO;
    MUST(cgrt_context_get_kernel_path(r->context, batch, &path));
    return path;
}

cgrt_stream *role_stream(const rig *r, cgrt_role role)
{
    cgrt_stream *stream = NULL;
    MUST(cgrt_stream_get(r->context, role, &stream));
    return stream;
}

cgrt_pool_config pool_config(cgrt_memory_kind kind, uint64_t max_size)
{
    cgrt_pool_config config;
    cgrt_pool_config_init(&config, sizeof config);
    config.kind = kind;
    config.initial_size = 0;
    config.max_size = max_size;
    return config;
}

cgrt_pool *pool_from(const rig *r, cgrt_pool_config config)
{
    cgrt_pool *pool = NULL;
    MUST(cgrt_pool_create(r->context, &config, &pool));
    return pool;
}

cgrt_pool_stats pool_stats(cgrt_pool *pool)
{
    cgrt_pool_stats stats;
    cgrt_pool_stats_init(&stats, sizeof stats);
    MUST(cgrt_pool_get_stats(pool, &stats));
    return stats;
}

cgrt_pool_stats scratch_stats(const rig *r)
{
    cgrt_pool_stats stats;
    cgrt_pool_stats_init(&stats, sizeof stats);
    MUST(cgrt_context_get_scratch_stats(r->context, &stats));
    return stats;
}

void *take(cgrt_pool *pool, cgrt_stream *stream, uint64_t bytes)
{
    void *block = NULL;
    MUST(cgrt_pool_alloc(pool, stream, bytes, &block));
    return block;
}

bool holds_byte(cgrt_stream *stream, const void *memory, uint8_t value, uint64_t bytes)
{
    uint8_t *copy = test_alloc(bytes, 1);
    MUST(cgrt_memory_copy(stream, copy, memory, bytes));
    bool same = copy[0] == value && memcmp(copy, copy + 1, bytes - 1) == 0;
    free(copy);
    return same;
}

static void wait_at_gate(void *argument)
{
    gate *g = argument;
    const struct timespec deadline = {time(NULL) + 20, 0};
    pthread_mutex_lock(&g->lock);
    while (!g->open && pthread_cond_timedwait(&g->changed, &g->lock, &deadline) == 0)
        continue;
    g->passed = true;
    pthread_cond_broadcast(&g->changed);
    pthread_mutex_unlock(&g->lock);
}

void gate_close(gate *g, cgrt_stream *stream)
{
    *g = (gate){0};
    pthread_mutex_init(&g->lock, NULL);
    pthread_cond_init(&g->changed, NULL);
    MUST(cgrt_stream_add_callback(stream, wait_at_gate, g));
}

bool gate_open(gate *g)
{
    pthread_mutex_lock(&g->lock);
    bool held = !g->passed;
    g->open = true;
    pthread_cond_broadcast(&g->changed);
    while (!g->passed)
        pthread_cond_wait(&g->changed, &g->lock);
    pthread_mutex_unlock(&g->lock);
    pthread_cond_destroy(&g->changed);
    pthread_mutex_destroy(&g->lock);
    return held;
}

static void sleep_in_stream(void *microseconds)
{
    usleep((useconds_t)(uintptr_t)microseconds);
}

void delay(cgrt_stream *stream, unsigned microseconds)
{
    MUST(cgrt_stream_add_callback(
        stream, sleep_in_stream,
        (void *)(uintptr_t)microseconds)); // NOLINT(performance-no-int-to-ptr)
}
