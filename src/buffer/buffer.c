// A buffer's life within one process.
#include "buffer/buffer.h"

#include "core/log.h"
#include "core/sized.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const cgrt_buffer_config defaults = {.kind = CGRT_MEMORY_DEVICE, .numa_node = CGRT_ANY_NODE};
static const cg_layout config_layout = {"cgrt_buffer_config", sizeof defaults, &defaults};
static const cg_layout info_layout = {"cgrt_buffer_info", sizeof(cgrt_buffer_info), NULL};

void cgrt_buffer_config_init(cgrt_buffer_config *config, uint64_t size)
{
    cg_sized_init(&config_layout, config, size);
}

void cgrt_buffer_info_init(cgrt_buffer_info *info, uint64_t size)
{
    cg_sized_init(&info_layout, info, size);
}

cgrt_error *cg_buffer_new(cgrt_context *context, cgrt_buffer **buffer)
{
    cgrt_buffer *made = malloc(sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    *made = (cgrt_buffer){.context = cg_context_retain(context), .references = 1, .descriptor = -1};
    pthread_mutex_init(&made->lock, NULL);
    *buffer = made;
    return NULL;
}

cgrt_buffer *cg_buffer_retain(cgrt_buffer *buffer)
{
    buffer->references++;
    return buffer;
}

void cg_buffer_watcher_add(cgrt_context *context, cg_buffer_watcher *watcher)
{
    cg_lock_take(&context->watchers_lock);
    watcher->next = context->watchers;
    context->watchers = watcher;
    cg_lock_release(&context->watchers_lock);
}

void cg_buffer_watcher_remove(cgrt_context *context, const cg_buffer_watcher *watcher)
{
    cg_lock_take(&context->watchers_lock);
    cg_buffer_watcher **link = &context->watchers;
    while (*link != watcher)
        link = &(*link)->next;
    *link = watcher->next;
    cg_lock_release(&context->watchers_lock);
}

static void notify_watchers(cgrt_context *context)
{
    cg_lock_take(&context->watchers_lock);
    for (cg_buffer_watcher *each = context->watchers; each; each = each->next)
        each->notify(each);
    cg_lock_release(&context->watchers_lock);
}

void cg_buffer_release(cgrt_buffer *buffer)
{
    if (!buffer || --buffer->references > 0)
        return;
    cgrt_context *context = buffer->context;
    if (buffer->watched)
        notify_watchers(context);
    CG_CLEAN_UP(context, cg_backing_close(buffer));
    pthread_mutex_destroy(&buffer->lock);
    free(buffer);
    cg_context_release(context);
}

cgrt_error *cg_buffer_deliver(cgrt_buffer *made, cgrt_error *error, cgrt_buffer **buffer)
{
    if (error)
        cg_buffer_release(made);
    else
        *buffer = made;
    return error;
}

void cgrt_buffer_destroy(cgrt_buffer *buffer)
{
    if (!buffer || cg_context_forked(buffer->context))
        return;
    cgrt_buffer_unlink(buffer);
    cg_buffer_release(buffer);
}

static cgrt_error *read_config(const cgrt_buffer_config *theirs, cgrt_buffer_config *config)
{
    CG_TRY(cg_sized_read(&config_layout, theirs, config));
    if (!config->size)
        return cg_invalid("size is 0; a buffer has at least 1 byte");
    if (config->flags & ~(uint32_t)CGRT_BUFFER_UNLISTED)
        return cg_invalid("flags is %#x; the only one is CGRT_BUFFER_UNLISTED", config->flags);
    return NULL;
}

static cgrt_error *check_placement(const cgrt_buffer_config *config)
{
    if (config->kind < CGRT_MEMORY_HOST || config->kind > CGRT_MEMORY_MANAGED)
        return cg_invalid("kind is %u; use CGRT_MEMORY_HOST, _PINNED, _DEVICE or _MANAGED",
                          config->kind);
    if (config->numa_node < CGRT_ANY_NODE)
        return cg_invalid("numa_node is %d; use a node's number or CGRT_ANY_NODE",
                          config->numa_node);
    if (config->numa_node != CGRT_ANY_NODE && config->kind > CGRT_MEMORY_PINNED)
        return cg_invalid("numa_node is for host and pinned memory only");
    return cg_check_fallback(config->fallback);
}

// Nothing is probed here: the context looked for a GPU once.
static cgrt_error *fall_back(const cgrt_context *context, cgrt_buffer_config *config)
{
    const char *reason =
        context->fallback_reason ? context->fallback_reason : "the context is on the CPU backend";
    cgrt_fallback fallback = config->fallback ? config->fallback : context->fallback;
    if (config->kind > CGRT_MEMORY_PINNED && fallback == CGRT_FALLBACK_FAIL)
        return cg_error(CGRT_ERROR_NO_DEVICE, "there is no device memory: %s", reason);
    if (config->kind > CGRT_MEMORY_PINNED && fallback == CGRT_FALLBACK_HOST)
        cg_log_requested("a device buffer falls back to host memory: %s", reason);
    config->kind = CGRT_MEMORY_HOST;
    return NULL;
}

// Whether `id` is that of the live buffer whose memory this one wraps.
static bool is_id_of_wrapped(const cgrt_buffer *buffer, const uint8_t *id)
{
    if (buffer->parent)
        return memcmp(buffer->parent->offer.id, id, CGRT_BUFFER_ID_BYTES) == 0;
    cg_share_offer listed;
    int descriptor = -1;
    bool same = buffer->offer.method == CG_SHARE_IPC_HANDLE &&
                !cg_log_and_drop(cg_listing_fetch(id, &listed, &descriptor)) &&
                listed.maker == buffer->offer.maker &&
                listed.address_in_maker == buffer->offer.address_in_maker;
    cg_close(descriptor);
    return same;
}

static cgrt_error *give_id(cgrt_buffer *buffer, const cgrt_buffer_config *config)
{
    cg_share_offer *offer = &buffer->offer;
    bool shareable = offer->method != CG_SHARE_REFUSED;
    if (config->id)
        memcpy(offer->id, config->id, sizeof offer->id);
    else if (shareable)
        CG_TRY(cg_random_bytes(offer->id, sizeof offer->id));
    if (config->flags & CGRT_BUFFER_UNLISTED)
        return NULL;
    if (!config->id) {
        buffer->awaits_listing = shareable;
        return NULL;
    }
    cgrt_error *error =
        cg_listing_open(buffer->context, offer->id, offer, buffer->descriptor, &buffer->id_listing);
    // A refusal is listed only so that others learn its reason.
    bool harmless = !shareable || (cgrt_error_get_native_code(error) == EEXIST &&
                                   is_id_of_wrapped(buffer, config->id));
    if (harmless)
        cg_log_and_drop(error);
    return harmless ? NULL : error;
}

// Wraps `pointer` unless it is NULL.
static cgrt_error *make(cgrt_context *context, const cgrt_buffer_config *theirs, void *pointer,
                        cgrt_buffer **buffer)
{
    cgrt_buffer_config config;
    cgrt_buffer *made = NULL;
    CG_TRY(read_config(theirs, &config));
    if (!pointer)
        CG_TRY(check_placement(&config));
    if (!pointer && context->backend_kind == CGRT_BACKEND_CPU)
        CG_TRY(fall_back(context, &config));
    CG_TRY(cg_buffer_new(context, &made));
    made->offer.size = config.size;
    cgrt_error *error = pointer ? cg_backing_wrap(made, pointer)
                                : cg_backing_create(made, config.kind, config.numa_node);
    return cg_buffer_deliver(made, error ? error : give_id(made, &config), buffer);
}

cgrt_error *cgrt_buffer_create(cgrt_context *context, const cgrt_buffer_config *config,
                               cgrt_buffer **buffer)
{
    CG_REQUIRE(context);
    CG_REQUIRE(config);
    CG_REQUIRE(buffer);
    CG_RETURN_CALL(context, make(context, config, NULL, buffer));
}

cgrt_error *cgrt_buffer_wrap(cgrt_context *context, const cgrt_buffer_config *config, void *pointer,
                             cgrt_buffer **buffer)
{
    CG_REQUIRE(context);
    CG_REQUIRE(config);
    CG_REQUIRE(pointer);
    CG_REQUIRE(buffer);
    CG_RETURN_CALL(context, make(context, config, pointer, buffer));
}

cgrt_error *cg_buffer_wrap(cgrt_context *context, void *pointer, uint64_t size,
                           cgrt_buffer **buffer)
{
    const cgrt_buffer_config config = {sizeof config, size, .flags = CGRT_BUFFER_UNLISTED};
    return make(context, &config, pointer, buffer);
}

cgrt_error *cg_buffer_write_info(const cgrt_buffer_info *ours, cgrt_buffer_info *theirs)
{
    return cg_sized_write(&info_layout, ours, theirs);
}

cgrt_error *cgrt_buffer_get_info(const cgrt_buffer *buffer, cgrt_buffer_info *info)
{
    CG_REQUIRE(buffer);
    CG_REQUIRE(info);
    const cgrt_device_info *device = &buffer->context->backend->device;
    bool plain = buffer->kind == CGRT_MEMORY_HOST;
    const cgrt_buffer_info ours = {.address = buffer->address,
                                   .size = buffer->offer.size,
                                   .kind = buffer->kind,
                                   .vendor = plain ? CGRT_VENDOR_NONE : device->vendor,
                                   .device = plain ? -1 : device->ordinal,
                                   .numa_node = buffer->offer.numa_node};
    return cg_result_in(cg_buffer_write_info(&ours, info), __func__);
}

static cgrt_error *sync_buffer(const cgrt_buffer *buffer, cgrt_stream *stream,
                               cgrt_sync_direction direction)
{
    cg_backend *backend = buffer->context->backend;
    if (direction > CGRT_SYNC_AFTER_IO)
        return cg_invalid("direction is %u; use CGRT_SYNC_BEFORE_IO or _AFTER_IO", direction);
    if (direction == CGRT_SYNC_AFTER_IO)
        return buffer->kind == CGRT_MEMORY_DEVICE ? backend->sharing->flush_remote_writes(backend)
                                                  : NULL;
    if (stream) {
        CG_TRY(cg_stream_check_context(stream, buffer->context));
        return cg_stream_synchronize(stream);
    }
    // Transfers of pageable memory have let go of it by the time that they return.
    return buffer->kind == CGRT_MEMORY_HOST && !backend->shares_host_memory
               ? NULL
               : backend->ops->check(backend, true);
}

cgrt_error *cgrt_buffer_sync(cgrt_buffer *buffer, cgrt_stream *stream,
                             cgrt_sync_direction direction)
{
    CG_REQUIRE(buffer);
    CG_RETURN_CALL(buffer->context, sync_buffer(buffer, stream, direction));
}

static cgrt_error *export_dmabuf(const cgrt_buffer *buffer, int32_t *descriptor, uint64_t *offset)
{
    cg_backend *backend = buffer->context->backend;
    if (buffer->kind != CGRT_MEMORY_DEVICE)
        return cg_error(CGRT_ERROR_UNSUPPORTED, "only device memory can become a dma-buf");
    uint64_t start = cg_round_down(cg_address(buffer->address), cg_host_page_bytes());
    uint64_t lead = cg_address(buffer->address) - start;
    int made = -1;
    CG_TRY(backend->sharing->export_dmabuf(
        backend, start, cg_round_up(lead + buffer->offer.size, cg_host_page_bytes()), &made));
    *descriptor = made;
    *offset = lead;
    return NULL;
}

cgrt_error *cgrt_buffer_export_dmabuf(cgrt_buffer *buffer, int32_t *descriptor, uint64_t *offset)
{
    CG_REQUIRE(buffer);
    CG_REQUIRE(descriptor);
    CG_REQUIRE(offset);
    CG_RETURN_CALL(buffer->context, export_dmabuf(buffer, descriptor, offset));
}
