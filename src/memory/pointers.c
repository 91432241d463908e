// What an address is, and the ranges that callers register.
#include "core/sized.h"
#include "memory/memory.h"
#include "memory/supply.h"

#include <stdlib.h>

enum { SMALLEST_PAGE = 4096 };

typedef struct cg_registration {
    struct cg_registration *next;
    void *start;
    uint64_t bytes;
    cgrt_memory_kind kind;
    // NULL if the caller registered it.
    void *owner;
} cg_registration;

static const cg_layout layout = {"cgrt_memory_info", sizeof(cgrt_memory_info), NULL};

void cgrt_memory_info_init(cgrt_memory_info *info, uint64_t size)
{
    cg_sized_init(&layout, info, size);
}

static cgrt_memory_info describe_known(const cgrt_context *context, cgrt_memory_kind kind,
                                       const void *pointer, uint64_t base, uint64_t size)
{
    const cg_backend *backend = context->backend;
    cgrt_memory_info info = {.kind = kind, .base = cg_pointer(base), .size = size, .device = -1};
    if (kind != CGRT_MEMORY_HOST) {
        info.vendor = backend->device.vendor;
        info.device = backend->device.ordinal;
    }
    if (kind != CGRT_MEMORY_HOST || backend->shares_host_memory)
        info.device_pointer = cg_pointer(cg_address(pointer));
    return info;
}

// Registered and write-combined memory may have another address on the device.
static void ask_device_pointer(const cgrt_context *context, const void *pointer,
                               cgrt_memory_info *info)
{
    cgrt_memory_info mapping;
    cg_ops(context)->memory.pointer_query(context->backend, pointer, &mapping);
    info->device_pointer = mapping.device_pointer;
}

// An address of the pool that is in no live block is known, but of no kind.
static bool find_in_pool(cgrt_pool *pool, const void *pointer, cgrt_memory_info *info)
{
    cg_lock_take(&pool->lock);
    bool in_span = cg_heap_span_of(&pool->heap, cg_address(pointer));
    const cg_block *block = in_span || !pool->heap.pages
                                ? (cg_block *)cg_block_map_around(&pool->live, cg_address(pointer))
                                : NULL;
    if (block)
        *info = describe_known(pool->context, pool->config.kind, pointer, block->entry.address,
                               block->requested);
    cg_lock_release(&pool->lock);
    if (block && pool->config.flags & CGRT_POOL_WRITE_COMBINED)
        ask_device_pointer(pool->context, pointer, info);
    return block || in_span;
}

static cg_registration *find_registration(const cg_memory *memory, const void *pointer,
                                          uint64_t bytes)
{
    cg_registration *each = memory->registrations;
    while (each && !cg_overlaps(each->start, each->bytes, pointer, bytes))
        each = each->next;
    return each;
}

static bool find_known(cgrt_context *context, const void *pointer, cgrt_memory_info *info)
{
    cg_memory *memory = context->memory;
    bool known = false;
    *info = (cgrt_memory_info){.device = -1};
    pthread_rwlock_rdlock(&memory->lock);
    for (cgrt_pool *pool = memory->pools; pool && !known; pool = pool->next)
        known = find_in_pool(pool, pointer, info);
    const cg_registration *registration = known ? NULL : find_registration(memory, pointer, 1);
    if (registration)
        *info = describe_known(context, registration->kind, pointer,
                               cg_address(registration->start), registration->bytes);
    if (registration && registration->kind == CGRT_MEMORY_PINNED)
        ask_device_pointer(context, pointer, info);
    pthread_rwlock_unlock(&memory->lock);
    return known || registration;
}

static void describe_foreign(cgrt_context *context, const void *pointer, cgrt_memory_info *info)
{
    cg_ops(context)->memory.pointer_query(context->backend, pointer, info);
    if (info->kind == CGRT_MEMORY_HOST && !cg_host_readable(pointer))
        *info = (cgrt_memory_info){.device = -1};
}

static bool ends_inside(const cgrt_memory_info *info, const void *pointer, uint64_t bytes)
{
    return cg_address(pointer) + bytes <= cg_address(info->base) + info->size;
}

cgrt_error *cg_memory_check(cgrt_context *context, const char *name, const void *pointer,
                            uint64_t bytes, cgrt_memory_info *info)
{
    if (!pointer)
        return cg_invalid("%s is NULL", name);
    if (bytes > UINT64_MAX - cg_address(pointer))
        return cg_invalid("%s cannot hold %s: that is past the end of the address space", name,
                          CG_SIZE(bytes));
    bool known = find_known(context, pointer, info);
    if (!known)
        describe_foreign(context, pointer, info);
    if (info->kind == CGRT_MEMORY_UNKNOWN)
        return cg_invalid("%s (%p) is %s", name, pointer,
                          known ? "in no live block of its pool" : "not allocated memory");
    if (ends_inside(info, pointer, bytes))
        return NULL;
    if (known)
        return cg_invalid("%s needs %" PRIu64 " bytes at offset %" PRIu64
                          ", but its block has %" PRIu64,
                          name, bytes, cg_address(pointer) - cg_address(info->base), info->size);
    // Foreign memory may be several mappings in a row, so only its last byte can be checked. That
    // takes a call to the system, which a small search would feel.
    const uint64_t end = cg_address(pointer) + bytes - 1;
    if (info->kind == CGRT_MEMORY_HOST &&
        cg_address(pointer) / SMALLEST_PAGE == end / SMALLEST_PAGE)
        return NULL;
    cgrt_memory_info last;
    describe_foreign(context, cg_pointer(end), &last);
    if (last.kind == CGRT_MEMORY_UNKNOWN ||
        (last.kind != info->kind && info->kind != CGRT_MEMORY_HOST))
        return cg_invalid("%s needs %" PRIu64 " bytes, but the memory at %p ends before that", name,
                          bytes, pointer);
    return NULL;
}

static cgrt_error *query(cgrt_context *context, const void *pointer, cgrt_memory_info *info)
{
    cgrt_memory_info ours;
    if (!find_known(context, pointer, &ours)) {
        describe_foreign(context, pointer, &ours);
        ours.base = NULL;
        ours.size = 0;
    }
    return cg_sized_write(&layout, &ours, info);
}

cgrt_error *cgrt_memory_query(cgrt_context *context, const void *pointer, cgrt_memory_info *info)
{
    CG_REQUIRE(context);
    CG_REQUIRE(info);
    CG_RETURN_CALL(context, query(context, pointer, info));
}

static cgrt_error *check_unclaimed(cgrt_context *context, const void *pointer)
{
    cgrt_memory_info info;
    bool known = find_known(context, pointer, &info);
    if (!known)
        describe_foreign(context, pointer, &info);
    if (known || (info.kind != CGRT_MEMORY_HOST && info.kind != CGRT_MEMORY_UNKNOWN))
        return cg_invalid("%p is registered already, or is pinned, pooled, buffer or device memory",
                          pointer);
    return NULL;
}

static cgrt_error *register_range(cgrt_context *context, void *pointer, uint64_t bytes)
{
    cg_memory *memory = context->memory;
    if (!bytes)
        return cg_invalid("bytes is 0");
    CG_TRY(check_unclaimed(context, pointer));
    if (!cg_host_range_mapped(pointer, bytes))
        return cg_invalid("the %s at %p are not all mapped host memory", CG_SIZE(bytes), pointer);
    CG_TRY(check_unclaimed(context, (char *)pointer + bytes - 1));
    cg_registration *made = malloc(sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    pthread_rwlock_wrlock(&memory->lock);
    const cg_registration *other = find_registration(memory, pointer, bytes);
    cgrt_error *error =
        other ? cg_invalid("the range overlaps the %s registered at %p", CG_SIZE(other->bytes),
                           other->start)
              : cg_supply_result(cg_ops(context)->memory.host_register(pointer, bytes));
    if (error) {
        free(made);
    } else {
        *made = (cg_registration){memory->registrations, pointer, bytes, CGRT_MEMORY_PINNED, NULL};
        memory->registrations = made;
    }
    pthread_rwlock_unlock(&memory->lock);
    return error;
}

cgrt_error *cgrt_memory_register(cgrt_context *context, void *pointer, uint64_t bytes)
{
    CG_REQUIRE(context);
    CG_REQUIRE(pointer);
    CG_RETURN_CALL(context, register_range(context, pointer, bytes));
}

// Takes out the owner's range, or with a NULL owner the caller's at `start`. False if there is
// none.
static bool remove_range(cg_memory *memory, const void *owner, const void *start)
{
    pthread_rwlock_wrlock(&memory->lock);
    cg_registration **link = &memory->registrations;
    while (*link && ((*link)->owner != owner || (!owner && (*link)->start != start)))
        link = &(*link)->next;
    cg_registration *found = *link;
    bool was_there = found;
    if (found)
        *link = found->next;
    pthread_rwlock_unlock(&memory->lock);
    free(found);
    return was_there;
}

static cgrt_error *unregister_range(cgrt_context *context, void *pointer)
{
    if (!remove_range(context->memory, NULL, pointer))
        return cg_invalid("%p is not the start of a range registered with this context; memory "
                          "that was allocated pinned is freed instead",
                          pointer);
    return cg_ops(context)->memory.host_unregister(pointer);
}

cgrt_error *cgrt_memory_unregister(cgrt_context *context, void *pointer)
{
    CG_REQUIRE(context);
    CG_RETURN_CALL(context, unregister_range(context, pointer));
}

void cg_registrations_close(cgrt_context *context)
{
    while (context->memory->registrations)
        cg_log_and_drop(unregister_range(context, context->memory->registrations->start));
}

cgrt_error *cg_memory_announce(cgrt_context *context, void *start, uint64_t bytes,
                               cgrt_memory_kind kind, void *owner)
{
    cg_memory *memory = context->memory;
    cg_registration *made = malloc(sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    pthread_rwlock_wrlock(&memory->lock);
    *made = (cg_registration){memory->registrations, start, bytes, kind, owner};
    memory->registrations = made;
    pthread_rwlock_unlock(&memory->lock);
    return NULL;
}

void cg_memory_forget(cgrt_context *context, const void *owner)
{
    remove_range(context->memory, owner, NULL);
}

void *cg_memory_owner(cgrt_context *context, const void *pointer)
{
    pthread_rwlock_rdlock(&context->memory->lock);
    const cg_registration *found = find_registration(context->memory, pointer, 1);
    void *owner = found ? found->owner : NULL;
    pthread_rwlock_unlock(&context->memory->lock);
    return owner;
}
