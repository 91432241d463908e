// The state that all layers share. Each layer owns its part; src/runtime puts them together.
#ifndef CG_CORE_CONTEXT_H
#define CG_CORE_CONTEXT_H

#include "core/error.h"
#include "core/lock.h"
#include "core/system.h"

#include <cgrt/context.h>

struct cgrt_context {
    atomic_uint references;
    unsigned fork_depth;
    cgrt_backend backend_kind;
    cgrt_kernel_path forced_path;
    // Both are set only if it fell back to the CPU.
    cgrt_fallback fallback;
    char *fallback_reason;
    struct cg_workers *workers;
    struct cg_backend *backend;
    struct cg_streams *streams;
    struct cg_power *power;
    struct cg_memory *memory;
    struct cg_searches *searches;
    struct cg_listing_server *server;
    cg_lock watchers_lock;
    struct cg_buffer_watcher *watchers;
    // In Idle or Sleep, nothing spins.
    atomic_bool resting;
    // Lower layers reach upper ones only through these.
    void (*after_synchronize)(cgrt_context *context);
    void (*trim_pools)(cgrt_context *context);
    void (*tear_down)(cgrt_context *context);
};

static inline cgrt_context *cg_context_retain(cgrt_context *context)
{
    atomic_fetch_add(&context->references, 1);
    return context;
}

static inline void cg_context_release(cgrt_context *context)
{
    if (atomic_fetch_sub(&context->references, 1) == 1)
        context->tear_down(context);
}

// A child has neither the parent's threads nor its GPU, so it may not even clean up.
static inline bool cg_context_forked(const cgrt_context *context)
{
    return context->fork_depth != atomic_load_explicit(&cg_fork_depth, memory_order_relaxed);
}

static inline cgrt_error *cg_context_check_process(const cgrt_context *context)
{
    if (!cg_context_forked(context))
        return NULL;
    return cg_error(CGRT_ERROR_FORKED, "this handle was made before fork() and does not work in "
                                       "the child; make a new context there, or exec");
}

static inline cgrt_error *cg_check_fallback(cgrt_fallback fallback)
{
    if (fallback <= CGRT_FALLBACK_FAIL)
        return NULL;
    return cg_invalid("fallback is %u; use CGRT_FALLBACK_AUTO, _SILENT, _HOST or _FAIL", fallback);
}

#endif
