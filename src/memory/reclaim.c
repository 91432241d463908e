#include "memory/memory.h"
#include "memory/supply.h"

static _Thread_local bool inside_hook;

bool cg_is_exhaustion(const cgrt_error *error)
{
    return cgrt_error_get_code(error) == CGRT_ERROR_OUT_OF_MEMORY &&
           error != cg_error_no_host_memory() && !cgrt_error_is_fatal(error);
}

void cg_reclaim_idle(cgrt_context *context, cgrt_memory_kind kind)
{
    cg_memory *memory = context->memory;
    const cg_memory_traits *traits = &cg_ops(context)->memory.traits;
    bool any_side = traits->integrated || traits->managed_needs_idle_device;
    pthread_rwlock_rdlock(&memory->lock);
    for (cgrt_pool *pool = memory->pools; pool; pool = pool->next)
        if (pool->config.mode != CGRT_POOL_GREEDY &&
            (any_side || cg_is_on_host(pool->config.kind) == cg_is_on_host(kind)))
            cg_log_and_drop(cg_pool_drain(pool));
    pthread_rwlock_unlock(&memory->lock);
    if (any_side || cg_is_on_host(kind))
        cg_staging_trim(&memory->staging);
}

bool cg_reclaim_by_hook(cgrt_context *context, cgrt_memory_kind kind, uint64_t bytes)
{
    cg_memory *memory = context->memory;
    if (inside_hook)
        return false;
    pthread_rwlock_rdlock(&memory->hook_lock);
    inside_hook = true;
    bool freed = memory->hook && memory->hook(kind, bytes, memory->hook_data);
    inside_hook = false;
    pthread_rwlock_unlock(&memory->hook_lock);
    return freed;
}

void cg_reclaim_never_by_hook(void)
{
    inside_hook = true;
}

static cgrt_error *set_hook(cgrt_context *context, cgrt_memory_hook hook, void *user_data)
{
    cg_memory *memory = context->memory;
    CG_TRY(cg_context_check_process(context));
    if (inside_hook)
        return cg_error(CGRT_ERROR_WOULD_BLOCK, "a hook cannot be set from inside a hook");
    pthread_rwlock_wrlock(&memory->hook_lock);
    memory->hook = hook;
    memory->hook_data = user_data;
    pthread_rwlock_unlock(&memory->hook_lock);
    return NULL;
}

cgrt_error *cgrt_memory_set_hook(cgrt_context *context, cgrt_memory_hook hook, void *user_data)
{
    CG_REQUIRE(context);
    return cg_result_in(set_hook(context, hook, user_data), __func__);
}

cgrt_error *cg_alloc_or_reclaim(cgrt_context *context, cgrt_memory_kind kind, uint64_t bytes,
                                cg_attempt attempt, void *argument)
{
    cgrt_error *error = cg_supply_result(attempt(argument));
    for (unsigned round = 0; round <= CGRT_MEMORY_HOOK_CALLS && cg_is_exhaustion(error); round++) {
        if (round > 0 && !cg_reclaim_by_hook(context, kind, bytes))
            break;
        cg_reclaim_idle(context, kind); // also after the hook, which may have freed to a pool
        cgrt_error_destroy(error);
        error = cg_supply_result(attempt(argument));
    }
    if (!cg_is_exhaustion(error))
        return error;
    cgrt_error *told = cg_error_native(
        CGRT_ERROR_OUT_OF_MEMORY, cgrt_error_get_native_domain(error),
        cgrt_error_get_native_code(error), "%s requested, but the system has no more to give: %s",
        CG_SIZE(bytes), cg_describe_holders(context, kind).text);
    cg_log_and_drop(error);
    return told;
}

typedef struct order {
    cg_backend *backend;
    cgrt_memory_kind kind;
    uint64_t bytes;
    void *memory;
} order;

static cgrt_error *try_pages(void *argument)
{
    const order *wanted = argument;
    return cg_supply_pages(wanted->backend, cg_address(wanted->memory), wanted->bytes);
}

static cgrt_error *try_region(void *argument)
{
    order *wanted = argument;
    return cg_supply_region(wanted->backend, wanted->kind, wanted->bytes, &wanted->memory);
}

cgrt_error *cg_pages_map(cgrt_context *context, cg_holder holder, uint64_t address, uint64_t bytes)
{
    order wanted = {context->backend, CGRT_MEMORY_DEVICE, bytes, cg_pointer(address)};
    CG_TRY(cg_alloc_or_reclaim(context, wanted.kind, bytes, try_pages, &wanted));
    cg_count_held(context, holder, wanted.kind, (int64_t)bytes);
    return NULL;
}

void cg_pages_unmap(cgrt_context *context, cg_holder holder, uint64_t address, uint64_t bytes)
{
    context->backend->device_pages->unmap(context->backend, address, bytes);
    cg_count_held(context, holder, CGRT_MEMORY_DEVICE, -(int64_t)bytes);
}

cgrt_error *cg_region_alloc(cgrt_context *context, cg_holder holder, cgrt_memory_kind kind,
                            uint64_t bytes, void **region)
{
    order wanted = {context->backend, kind, bytes, NULL};
    CG_TRY(cg_alloc_or_reclaim(context, kind, bytes, try_region, &wanted));
    cg_count_held(context, holder, kind, (int64_t)bytes);
    *region = wanted.memory;
    return NULL;
}

void cg_region_free(cgrt_context *context, cg_holder holder, cgrt_memory_kind kind, void *region,
                    uint64_t bytes)
{
    cg_supply_free_region(context->backend, kind, region, bytes);
    cg_count_held(context, holder, kind, -(int64_t)bytes);
}
