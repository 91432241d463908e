// Copies, fills and prefetches: their checks, and the way each takes.
#include "memory/memory.h"
#include "stream/power.h"

#include <string.h>

// Below this, waking the workers costs more than the driver's own staging.
#define STAGED_COPY_BYTES (256 * CG_KIB)

static bool is_pageable(const cgrt_stream *stream, const cgrt_memory_info *info)
{
    return info->kind == CGRT_MEMORY_HOST && !stream->context->backend->shares_host_memory;
}

static bool is_on_host(const cgrt_memory_info *info)
{
    return info->kind == CGRT_MEMORY_HOST || info->kind == CGRT_MEMORY_PINNED;
}

static cgrt_error *begin(cgrt_stream *stream, bool wait, const void *destination, uint64_t bytes,
                         cgrt_memory_info *to)
{
    CG_TRY(cg_stream_check_context(stream, stream->context));
    cg_power_wake(stream->context);
    if (wait)
        CG_TRY(cg_stream_refuse_capture(stream, "a synchronous transfer"));
    return cg_memory_check(stream->context, "destination", destination, bytes, to);
}

// For pageable memory. Copies large arrays through pinned blocks, and sets `staged` if it could.
// Otherwise the stream is ready for CUDA's own copy: left to wait for the stream itself, a download
// holds a lock that other threads need to allocate, or to make a stream or an event.
static cgrt_error *stage_if_large(cgrt_stream *stream, const cg_array_pair *pairs, unsigned count,
                                  bool to_device, bool *staged)
{
    const bool large = cg_total_bytes(pairs, count) >= STAGED_COPY_BYTES;
    if (large || !to_device)
        CG_TRY(cg_stream_synchronize(stream));
    return large ? cg_staging_copy(stream->context, pairs, count, to_device, staged) : NULL;
}

cgrt_error *cg_copy(cgrt_stream *stream, void *destination, const void *source, uint64_t bytes,
                    bool wait)
{
    cgrt_context *context = stream->context;
    cgrt_memory_info to;
    cgrt_memory_info from;
    if (!bytes)
        return NULL;
    CG_TRY(begin(stream, wait, destination, bytes, &to));
    CG_TRY(cg_memory_check(context, "source", source, bytes, &from));
    if (cg_overlaps(destination, bytes, source, bytes))
        return cg_invalid("the source and the destination overlap");
    if (is_pageable(stream, &to) || is_pageable(stream, &from)) {
        CG_TRY(cg_stream_refuse_capture(stream, "a copy of pageable memory"));
        if (is_on_host(&to) && is_on_host(&from)) {
            CG_TRY(cg_stream_synchronize(stream));
            memcpy(destination, source, bytes);
            return NULL;
        }
        const bool up = is_on_host(&from);
        const cg_array_pair pair = {up ? destination : (void *)source,
                                    up ? (void *)source : destination, bytes};
        bool staged = false;
        CG_TRY(stage_if_large(stream, &pair, 1, up, &staged));
        if (staged)
            return NULL;
    }
    CG_TRY(cg_ops(context)->memory.copy(stream->queue, destination, source, bytes));
    return wait ? cg_stream_synchronize(stream) : NULL;
}

cgrt_error *cg_copy_all(cgrt_stream *stream, const cg_array_pair *pairs, unsigned count,
                        bool to_device)
{
    bool staged = false;
    CG_TRY(stage_if_large(stream, pairs, count, to_device, &staged));
    for (const cg_array_pair *pair = pairs; !staged && pair < pairs + count; pair++)
        CG_TRY(cg_ops(stream->context)
                   ->memory.copy(stream->queue, to_device ? pair->device : pair->host,
                                 to_device ? pair->host : pair->device, pair->bytes));
    return NULL;
}

static cgrt_error *fill(cgrt_stream *stream, void *destination, uint32_t pattern, uint64_t bytes,
                        bool wait)
{
    cgrt_memory_info to;
    if (!bytes)
        return NULL;
    CG_TRY(begin(stream, wait, destination, bytes, &to));
    if (is_pageable(stream, &to)) {
        CG_TRY(cg_stream_refuse_capture(stream, "a fill of pageable memory"));
        CG_TRY(cg_stream_synchronize(stream));
        cg_fill_pattern(destination, pattern, bytes);
        return NULL;
    }
    CG_TRY(cg_ops(stream->context)
               ->memory.fill(stream->queue, to.device_pointer ? to.device_pointer : destination,
                             pattern, bytes));
    return wait ? cg_stream_synchronize(stream) : NULL;
}

static cgrt_error *fill_words(cgrt_stream *stream, void *destination, uint32_t value,
                              uint64_t count, bool wait)
{
    if (cg_address(destination) % sizeof value)
        return cg_invalid("destination (%p) is not aligned to 4 bytes", destination);
    return fill(stream, destination, value, cg_min(count, UINT64_MAX / sizeof value) * sizeof value,
                wait);
}

static cgrt_error *prefetch(cgrt_stream *stream, const void *pointer, uint64_t bytes,
                            cgrt_memory_kind destination)
{
    cgrt_memory_info info;
    if (destination != CGRT_MEMORY_DEVICE && destination != CGRT_MEMORY_HOST)
        return cg_invalid("destination is %u; use CGRT_MEMORY_DEVICE or CGRT_MEMORY_HOST",
                          destination);
    if (!bytes)
        return NULL;
    CG_TRY(cg_memory_check(stream->context, "pointer", pointer, bytes, &info));
    if (info.kind != CGRT_MEMORY_MANAGED)
        return cg_invalid("%p is not managed memory", pointer);
    if (cg_ops(stream->context)->memory.traits.managed_needs_idle_device)
        return NULL; // such a driver refuses, and moving is only a hint
    return cg_ops(stream->context)
        ->memory.prefetch(stream->queue, pointer, bytes, destination == CGRT_MEMORY_DEVICE);
}

cgrt_error *cgrt_memory_copy(cgrt_stream *stream, void *destination, const void *source,
                             uint64_t bytes)
{
    CG_REQUIRE(stream);
    CG_RETURN_CALL(stream->context, cg_copy(stream, destination, source, bytes, true));
}

cgrt_error *cgrt_memory_copy_async(cgrt_stream *stream, void *destination, const void *source,
                                   uint64_t bytes)
{
    CG_REQUIRE(stream);
    CG_RETURN_CALL(stream->context, cg_copy(stream, destination, source, bytes, false));
}

cgrt_error *cgrt_memory_fill(cgrt_stream *stream, void *destination, uint8_t value, uint64_t bytes)
{
    CG_REQUIRE(stream);
    CG_RETURN_CALL(stream->context, fill(stream, destination, value * 0x01010101U, bytes, true));
}

cgrt_error *cgrt_memory_fill_async(cgrt_stream *stream, void *destination, uint8_t value,
                                   uint64_t bytes)
{
    CG_REQUIRE(stream);
    CG_RETURN_CALL(stream->context, fill(stream, destination, value * 0x01010101U, bytes, false));
}

cgrt_error *cgrt_memory_fill32(cgrt_stream *stream, void *destination, uint32_t value,
                               uint64_t count)
{
    CG_REQUIRE(stream);
    CG_RETURN_CALL(stream->context, fill_words(stream, destination, value, count, true));
}

cgrt_error *cgrt_memory_fill32_async(cgrt_stream *stream, void *destination, uint32_t value,
                                     uint64_t count)
{
    CG_REQUIRE(stream);
    CG_RETURN_CALL(stream->context, fill_words(stream, destination, value, count, false));
}

cgrt_error *cgrt_memory_prefetch(cgrt_stream *stream, const void *pointer, uint64_t bytes,
                                 cgrt_memory_kind destination)
{
    CG_REQUIRE(stream);
    CG_RETURN_CALL(stream->context, prefetch(stream, pointer, bytes, destination));
}
