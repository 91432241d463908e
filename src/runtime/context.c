// Putting a context together from the layers below, and taking it apart.
#include "backend/paths.h"
#include "buffer/listing.h"
#include "core/log.h"
#include "core/settings.h"
#include "core/sized.h"
#include "memory/memory.h"
#include "runtime/device.h"
#include "search/searches.h"
#include "stream/power.h"

#include <stdlib.h>
#include <string.h>

static const char *const backend_names[] = {"auto", "cuda", "cpu", NULL};
#define PATH_NAME(constant, name, ...) [constant] = (name),
#define PATH_BACKEND(constant, name, backend, ...) [constant] = (backend),
static const cgrt_backend path_backends[] = {CGRT_BACKEND_AUTO, CG_KERNEL_PATHS(PATH_BACKEND)};
enum { PATH_COUNT = sizeof path_backends / sizeof path_backends[0] };
static const char *const path_names[PATH_COUNT + 1] = {"auto", CG_KERNEL_PATHS(PATH_NAME)};
// From CGRT_FALLBACK_SILENT on.
static const char *const fallback_names[] = {"auto", "host", "fail", NULL};

static const cgrt_context_config defaults = {
    .worker_threads = CGRT_AUTO,
    .device = CGRT_DEVICE_AUTO,
    .role_partitions = {CGRT_WHOLE_DEVICE, CGRT_WHOLE_DEVICE, CGRT_WHOLE_DEVICE, CGRT_WHOLE_DEVICE,
                        CGRT_WHOLE_DEVICE, CGRT_WHOLE_DEVICE, CGRT_WHOLE_DEVICE,
                        CGRT_WHOLE_DEVICE}};
static const cg_layout layout = {"cgrt_context_config", sizeof defaults, &defaults};

void cgrt_context_config_init(cgrt_context_config *config, uint64_t size)
{
    cg_sized_init(&layout, config, size);
}

const char *cgrt_backend_get_name(cgrt_backend backend)
{
    return backend <= CGRT_BACKEND_CPU ? backend_names[backend] : "unknown";
}

const char *cgrt_kernel_path_get_name(cgrt_kernel_path path)
{
    return path < PATH_COUNT ? path_names[path] : "unknown";
}

static cgrt_error *check_config(const cgrt_context_config *config)
{
    if (config->backend > CGRT_BACKEND_CPU)
        return cg_invalid("backend is %u; use CGRT_BACKEND_AUTO, _CUDA or _CPU", config->backend);
    CG_TRY(cg_check_fallback(config->fallback));
    if (config->kernel_path >= PATH_COUNT)
        return cg_invalid("kernel_path is %u; use one of the CGRT_KERNEL_PATH_ constants",
                          config->kernel_path);
    if (config->device < CGRT_DEVICE_AUTO)
        return cg_invalid("device is %d; use an ordinal or CGRT_DEVICE_AUTO", config->device);
    if (config->worker_threads != CGRT_AUTO &&
        (config->worker_threads < 1 || config->worker_threads > CG_MAX_WORKERS))
        return cg_invalid("worker_threads is %" PRIu64 "; use 1 to %d, or CGRT_AUTO",
                          config->worker_threads, CG_MAX_WORKERS);
    return NULL;
}

static bool disagree(cgrt_backend backend, cgrt_kernel_path path)
{
    return backend != CGRT_BACKEND_AUTO && path != CGRT_KERNEL_PATH_AUTO &&
           backend != path_backends[path];
}

static cgrt_error *apply_environment(cgrt_context_config *config)
{
    CG_TRY(cg_log_check_setting());
    bool backend_is_explicit = config->backend != CGRT_BACKEND_AUTO;
    if (!backend_is_explicit && config->kernel_path == CGRT_KERNEL_PATH_AUTO)
        CG_TRY(cg_setting_choice("CGRT_BACKEND", backend_names, &config->backend));
    if (config->kernel_path == CGRT_KERNEL_PATH_AUTO) {
        CG_TRY(cg_setting_choice("CGRT_KERNEL_PATH", path_names, &config->kernel_path));
        if (backend_is_explicit && disagree(config->backend, config->kernel_path))
            config->kernel_path = CGRT_KERNEL_PATH_AUTO;
    }
    if (disagree(config->backend, config->kernel_path))
        return cg_invalid("the %s backend has no %s kernel path", backend_names[config->backend],
                          path_names[config->kernel_path]);
    if (config->backend == CGRT_BACKEND_AUTO)
        config->backend = path_backends[config->kernel_path];
    if (config->fallback == CGRT_FALLBACK_AUTO) {
        CG_TRY(cg_setting_choice("CGRT_FALLBACK", fallback_names, &config->fallback));
        config->fallback += CGRT_FALLBACK_SILENT;
    }
    if (config->worker_threads != CGRT_AUTO)
        return NULL;
    config->worker_threads = cg_min(cg_usable_processors(), CG_MAX_WORKERS);
    return cg_setting_count("CGRT_THREADS", CG_MAX_WORKERS, &config->worker_threads);
}

static cgrt_error *open_cuda(cgrt_context *context, int32_t wanted)
{
    int32_t ordinal = 0;
    CG_TRY(cg_device_choose(wanted, &ordinal));
    return cg_cuda_open(ordinal, &context->backend);
}

static cgrt_error *open_backend(cgrt_context *context, const cgrt_context_config *config)
{
    if (config->backend != CGRT_BACKEND_CPU) {
        context->backend_kind = CGRT_BACKEND_CUDA;
        cgrt_error *error = open_cuda(context, config->device);
        if (!error || error == cg_error_no_host_memory() || config->backend == CGRT_BACKEND_CUDA ||
            config->fallback == CGRT_FALLBACK_FAIL)
            return error;
        context->fallback = config->fallback;
        context->fallback_reason = strdup(cgrt_error_get_message(error));
        cgrt_error_destroy(error);
        if (!context->fallback_reason)
            return cg_error_no_host_memory();
        if (config->fallback == CGRT_FALLBACK_HOST)
            cg_log_requested("falling back to the CPU: %s", context->fallback_reason);
    }
    context->backend_kind = CGRT_BACKEND_CPU;
    return cg_cpu_open(context->workers, &context->backend);
}

static cgrt_error *open_layers(cgrt_context *context, const cgrt_context_config *config)
{
    if (context->forced_path != CGRT_KERNEL_PATH_AUTO)
        CG_TRY(cg_ops(context)->kernel.check_path(context->backend, context->forced_path));
    CG_TRY(cg_streams_open(context, config));
    CG_TRY(cg_memory_open(context));
    CG_TRY(cg_searches_open(context));
    return cg_power_open(context);
}

static void close_layers(cgrt_context *context)
{
    cg_listings_stop(context);
    cg_monitor_stop(context);
    for (cgrt_role role = 0; context->memory && role < CGRT_ROLE_COUNT; role++)
        cg_log_and_drop(cg_stream_synchronize(context->streams->roles[role]));
    cg_searches_close(context);
    cg_memory_close(context);
    cg_streams_close(context);
    cg_power_close(context);
}

static void tear_down(cgrt_context *context)
{
    if (context->backend) {
        CG_CLEAN_UP(context, close_layers(context));
        cg_ops(context)->close(context->backend);
    }
    cg_workers_destroy(context->workers);
    free(context->fallback_reason);
    free(context);
}

static cgrt_error *open_context(cgrt_context *context, const cgrt_context_config *config)
{
    CG_TRY(
        cg_workers_create((unsigned)config->worker_threads, &context->resting, &context->workers));
    CG_TRY(open_backend(context, config));
    cg_thread_state saved;
    CG_TRY(cg_enter(context, NULL, &saved));
    cgrt_error *error = open_layers(context, config);
    cg_leave(context, &saved);
    return error;
}

static cgrt_error *create(const cgrt_context_config *theirs, cgrt_context **context)
{
    cgrt_context_config config;
    CG_TRY(cg_sized_read(&layout, theirs, &config));
    CG_TRY(check_config(&config));
    CG_TRY(apply_environment(&config));
    cg_watch_forks();
    cgrt_context *made = malloc(sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    *made = (cgrt_context){.references = 1,
                           .fork_depth = cg_fork_depth,
                           .forced_path = config.kernel_path,
                           .after_synchronize = cg_memory_after_synchronize,
                           .trim_pools = cg_memory_trim_all,
                           .tear_down = tear_down};
    cgrt_error *error = open_context(made, &config);
    if (error) {
        tear_down(made);
        return error;
    }
    cg_log(CGRT_LOG_INFO, "using the %s backend on %s", backend_names[made->backend_kind],
           made->backend->device.name);
    *context = made;
    return NULL;
}

cgrt_error *cgrt_context_create(const cgrt_context_config *config, cgrt_context **context)
{
    CG_REQUIRE(context);
    return cg_result_in(create(config, context), __func__);
}

void cgrt_context_destroy(cgrt_context *context)
{
    if (context && !cg_context_forked(context))
        cg_context_release(context);
}

cgrt_backend cgrt_context_get_backend(const cgrt_context *context)
{
    return context ? context->backend_kind : CGRT_BACKEND_AUTO;
}

const char *cgrt_context_get_fallback_reason(const cgrt_context *context)
{
    return context ? context->fallback_reason : NULL;
}

cgrt_error *cgrt_context_check_last_error(cgrt_context *context)
{
    CG_REQUIRE(context);
    CG_RETURN_CALL(context, cg_ops(context)->check(context->backend, false));
}

cgrt_error *cgrt_context_check_last_error_sync(cgrt_context *context)
{
    CG_REQUIRE(context);
    CG_RETURN_CALL(context, cg_ops(context)->check(context->backend, true));
}
