// Ids and tokens: giving them out, withdrawing them, and opening what they stand for.
#include "buffer/buffer.h"
#include "core/checksum.h"

#include <errno.h>
#include <string.h>

static const char TOKEN_MAGIC[8] = "cgrtTOK1";

// The name of a listing of its own, so that it says nothing of the id.
typedef struct token_fields {
    char magic[8];
    uint8_t name[CGRT_BUFFER_ID_BYTES];
    uint8_t reserved[36];
    uint32_t checksum;
} token_fields;

_Static_assert(sizeof(token_fields) == CGRT_BUFFER_TOKEN_BYTES, "it is copied whole");

static token_fields token_for(const uint8_t *name)
{
    token_fields fields = {0};
    memcpy(fields.magic, TOKEN_MAGIC, sizeof TOKEN_MAGIC);
    memcpy(fields.name, name, sizeof fields.name);
    fields.checksum = cg_crc32(0, &fields, offsetof(token_fields, checksum));
    return fields;
}

static cgrt_error *check_shareable(const cg_share_offer *offer)
{
    if (offer->method != CG_SHARE_REFUSED)
        return NULL;
    return cg_error(CGRT_ERROR_UNSUPPORTED, "the buffer cannot be shared: %.*s",
                    (int)sizeof offer->refusal, offer->refusal);
}

static cgrt_error *list_id(cgrt_buffer *buffer)
{
    pthread_mutex_lock(&buffer->lock);
    cgrt_error *error = buffer->awaits_listing
                            ? cg_listing_open(buffer->context, buffer->offer.id, &buffer->offer,
                                              buffer->descriptor, &buffer->id_listing)
                            : NULL;
    buffer->awaits_listing = error != NULL;
    pthread_mutex_unlock(&buffer->lock);
    return error;
}

static cgrt_error *give_out_id(cgrt_buffer *buffer, uint8_t *id)
{
    CG_TRY(list_id(buffer));
    memcpy(id, buffer->offer.id, sizeof buffer->offer.id);
    return NULL;
}

cgrt_error *cgrt_buffer_get_id(const cgrt_buffer *buffer, uint8_t *id)
{
    CG_REQUIRE(buffer);
    CG_REQUIRE(id);
    CG_TRY(cg_result_in(check_shareable(&buffer->offer), __func__));
    if (buffer->awaits_listing)
        CG_RETURN_CALL(buffer->context, give_out_id(cg_pointer(cg_address(buffer)), id));
    // A forked child can get this far.
    memcpy(id, buffer->offer.id, sizeof buffer->offer.id);
    return NULL;
}

void cgrt_buffer_unlink(cgrt_buffer *buffer)
{
    if (!buffer || cg_context_forked(buffer->context))
        return;
    pthread_mutex_lock(&buffer->lock);
    cg_listing_close(buffer->id_listing);
    cg_listing_close(buffer->token_listing);
    buffer->id_listing = buffer->token_listing = NULL;
    buffer->awaits_listing = false;
    pthread_mutex_unlock(&buffer->lock);
}

static cgrt_error *list_token(cgrt_buffer *buffer)
{
    CG_TRY(cg_random_bytes(buffer->token_name, sizeof buffer->token_name));
    return cg_listing_open(buffer->context, buffer->token_name, &buffer->offer, buffer->descriptor,
                           &buffer->token_listing);
}

static cgrt_error *export_token(cgrt_buffer *buffer, uint8_t *token)
{
    CG_TRY(check_shareable(&buffer->offer));
    pthread_mutex_lock(&buffer->lock);
    cgrt_error *error = buffer->token_listing ? NULL : list_token(buffer);
    const token_fields fields = token_for(buffer->token_name);
    pthread_mutex_unlock(&buffer->lock);
    if (!error)
        memcpy(token, &fields, sizeof fields);
    return error;
}

cgrt_error *cgrt_buffer_export(cgrt_buffer *buffer, uint8_t *token)
{
    CG_REQUIRE(buffer);
    CG_REQUIRE(token);
    CG_RETURN_CALL(buffer->context, export_token(buffer, token));
}

static cgrt_error *fetch(const uint8_t *name, cg_share_offer *offer, int *descriptor)
{
    CG_TRY(cg_listing_fetch(name, offer, descriptor));
    CG_TRY(check_shareable(offer));
    if (offer->method > CG_SHARE_IPC_HANDLE || !offer->size || offer->size > offer->whole_size ||
        offer->offset > offer->whole_size - offer->size ||
        (*descriptor < 0) != (offer->method == CG_SHARE_IPC_HANDLE))
        return cg_error_errno(EPROTO, "the buffer is offered in a way that cgrt %s does not know",
                              cgrt_version());
    return NULL;
}

// Ordinals differ between processes, as CUDA_VISIBLE_DEVICES says. Gives -1 if there is none.
static int32_t find_device(const uint8_t *uuid)
{
    cgrt_device_info device;
    for (int32_t ordinal = 0; !cg_log_and_drop(cg_cuda_device_info(ordinal, &device)); ordinal++)
        if (memcmp(device.uuid, uuid, sizeof device.uuid) == 0)
            return ordinal;
    return -1;
}

static cgrt_error *check_device(const cgrt_context *context, const cg_share_offer *offer)
{
    if (offer->method == CG_SHARE_MEMFD ||
        (context->backend->sharing &&
         memcmp(context->backend->device.uuid, offer->device_uuid, sizeof offer->device_uuid) == 0))
        return NULL;
    int32_t ordinal = find_device(offer->device_uuid);
    if (ordinal < 0)
        return cg_error(CGRT_ERROR_NO_DEVICE,
                        "the buffer is on a GPU that this process does not see");
    return cg_error(CGRT_ERROR_NO_DEVICE, "the buffer is on GPU %d; open it in a context there",
                    ordinal);
}

static cgrt_error *open_listed(cgrt_context *context, const uint8_t *name, cgrt_buffer **buffer)
{
    cgrt_buffer *made = NULL;
    CG_TRY(cg_buffer_new(context, &made));
    cgrt_error *error = fetch(name, &made->offer, &made->descriptor);
    if (!error)
        error = check_device(context, &made->offer);
    return cg_buffer_deliver(made, error ? error : cg_backing_open(made), buffer);
}

cgrt_error *cgrt_buffer_open(cgrt_context *context, const uint8_t *id, cgrt_buffer **buffer)
{
    CG_REQUIRE(context);
    CG_REQUIRE(id);
    CG_REQUIRE(buffer);
    CG_RETURN_CALL(context, open_listed(context, id, buffer));
}

cgrt_error *cgrt_buffer_import(cgrt_context *context, const uint8_t *token, cgrt_buffer **buffer)
{
    CG_REQUIRE(context);
    CG_REQUIRE(token);
    CG_REQUIRE(buffer);
    const token_fields expected = token_for(token + offsetof(token_fields, name));
    if (memcmp(token, &expected, sizeof expected) != 0)
        return cg_error_in(cg_invalid("the token is damaged, or not from cgrt_buffer_export"),
                           __func__);
    CG_RETURN_CALL(context, open_listed(context, expected.name, buffer));
}

cgrt_error *cgrt_buffer_inspect(const uint8_t *id, cgrt_buffer_info *info)
{
    CG_REQUIRE(id);
    CG_REQUIRE(info);
    cg_share_offer offer = {0};
    int descriptor = -1;
    cgrt_error *error = fetch(id, &offer, &descriptor);
    cg_close(descriptor);
    if (error)
        return cg_error_in(error, __func__);
    const cgrt_buffer_info ours = {
        .size = offer.size,
        .kind = offer.kind,
        .vendor = offer.vendor,
        .device = offer.kind == CGRT_MEMORY_HOST ? -1 : find_device(offer.device_uuid),
        .numa_node = offer.numa_node};
    return cg_result_in(cg_buffer_write_info(&ours, info), __func__);
}
