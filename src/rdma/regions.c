#include "rdma/regions.h"
#include "core/checksum.h"
#include "rdma/cache.h"
#include "rdma/progress.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const char DESCRIPTOR_MAGIC[8] = "cgrtREG1";

typedef struct descriptor_fields {
    char magic[8];
    uint64_t node_id;
    uint64_t key;
    uint32_t reserved;
    uint32_t checksum;
} descriptor_fields;

_Static_assert(sizeof(descriptor_fields) == CGRT_REGION_DESCRIPTOR_BYTES, "it is copied whole");

typedef struct holder {
    struct holder *next;
    cg_link *link;
    uint64_t id;
} holder;

struct cgrt_region {
    cgrt_region *next;
    cgrt_rdma *node;
    cgrt_buffer *buffer;
    cgrt_access access;
    uint64_t key;
    // Both are NULL if it is staged.
    cg_ucx_cache_entry *registered;
    void *packed_key;
    uint64_t packed_bytes;
    holder *holders;
    bool closing;
};

static descriptor_fields descriptor_for(uint64_t node_id, uint64_t key)
{
    descriptor_fields fields = {.node_id = node_id, .key = key};
    memcpy(fields.magic, DESCRIPTOR_MAGIC, sizeof fields.magic);
    fields.checksum = cg_crc32(0, &fields, offsetof(descriptor_fields, checksum));
    return fields;
}

cgrt_error *cg_descriptor_read(const uint8_t *descriptor, uint64_t *node_id, uint64_t *key)
{
    descriptor_fields fields;
    memcpy(&fields, descriptor, sizeof fields);
    const descriptor_fields expected = descriptor_for(fields.node_id, fields.key);
    if (memcmp(&fields, &expected, sizeof fields) != 0)
        return cg_invalid("the descriptor is damaged, or not from cgrt_region_get_descriptor");
    *node_id = fields.node_id;
    *key = fields.key;
    return NULL;
}

cgrt_error *cgrt_region_get_descriptor(const cgrt_region *region, uint8_t *descriptor)
{
    CG_REQUIRE(region);
    CG_REQUIRE(descriptor);
    const descriptor_fields fields = descriptor_for(region->node->id, region->key);
    memcpy(descriptor, &fields, sizeof fields);
    return NULL;
}

// Also drops those whose link has failed.
static void drop_holder(cgrt_region *region, const cg_link *link, uint64_t id)
{
    for (holder **place = &region->holders; *place;) {
        holder *each = *place;
        if (!each->link->error_number && (each->link != link || each->id != id)) {
            place = &each->next;
            continue;
        }
        *place = each->next;
        cg_link_release(each->link);
        free(each);
    }
}

static int attach(cgrt_region *region, cg_link *link, const cg_message *message, cg_message reply)
{
    if (region->closing)
        return ESTALE;
    void *data = NULL;
    holder *made = malloc(sizeof *made);
    cg_outgoing *outgoing = made ? cg_outgoing_new(region->packed_bytes, &data) : NULL;
    if (!outgoing) {
        free(made);
        return ENOMEM;
    }
    *made = (holder){region->holders, link, message->holder};
    region->holders = made;
    link->references++;
    if (region->packed_key)
        memcpy(data, region->packed_key, region->packed_bytes);
    reply.offset = cg_address(region->buffer->address);
    reply.bytes = region->buffer->offer.size;
    reply.access = (uint8_t)region->access;
    reply.on_device = cg_buffer_is_on_device(region->buffer);
    cg_outgoing_send(outgoing, link, reply);
    return 0;
}

static int stage(cgrt_region *region, const cg_message *message, void *data)
{
    cgrt_rdma *node = region->node;
    char *memory = region->buffer->address + message->offset;
    bool writes = message->type == CG_WRITE;
    if (!cg_buffer_is_on_device(region->buffer) && !cg_node_must_stage(node, region->buffer)) {
        memcpy(writes ? memory : data, writes ? data : memory, message->bytes);
        return 0;
    }
    if (!node->channel && cg_log_and_drop(cg_channel_create(node->context, &node->channel)))
        return ENOMEM;
    return cg_log_and_drop(cg_channel_copy(node->channel, memory, data, message->bytes, writes))
               ? EIO
               : 0;
}

static int move(cgrt_region *region, cg_link *link, const cg_message *message, void *data,
                uint64_t bytes, cg_message reply)
{
    bool writes = message->type == CG_WRITE;
    if (!(region->access & (writes ? CGRT_ACCESS_WRITE : CGRT_ACCESS_READ)))
        return EACCES;
    if (!cg_fits(message->offset, message->bytes, region->buffer->offer.size) ||
        message->bytes > CG_STAGING_BLOCK || (writes && bytes != message->bytes))
        return EINVAL;
    cg_outgoing *outgoing = cg_outgoing_new(writes ? 0 : message->bytes, writes ? NULL : &data);
    if (!outgoing)
        return ENOMEM;
    reply.error_number = stage(region, message, data);
    cg_outgoing_send(outgoing, link, reply);
    return 0;
}

void cg_regions_receive(cg_link *link, const cg_message *message, void *data, uint64_t bytes)
{
    cgrt_region *region = link->node->regions;
    while (region && region->key != message->key)
        region = region->next;
    cg_message reply = {.type = CG_REPLY, .call = message->call};
    if (message->type == CG_DETACH) {
        if (region)
            drop_holder(region, link, message->holder);
    } else if (!region) {
        reply.error_number = ESTALE;
    } else if (message->type == CG_ATTACH) {
        reply.error_number = attach(region, link, message, reply);
    } else if (message->type == CG_READ || message->type == CG_WRITE) {
        reply.error_number = move(region, link, message, data, bytes, reply);
    } else {
        reply.error_number = EPROTO;
    }
    if (reply.error_number)
        cg_link_send(link, reply);
}

static cgrt_error *add_to_node(cgrt_region *region)
{
    cgrt_rdma *node = region->node;
    if (!cg_node_must_stage(node, region->buffer)) {
        CG_TRY(cg_ucx_cache_take(node, region->buffer, region->access, &region->registered));
        cgrt_error *error = node->ops->pack_key(node->fabric, region->registered->registration,
                                                &region->packed_key, &region->packed_bytes);
        if (error) {
            cg_ucx_cache_give(node, region->registered);
            return error;
        }
    }
    region->next = node->regions;
    node->regions = region;
    return NULL;
}

static cgrt_error *create(cgrt_rdma *node, cgrt_buffer *buffer, cgrt_access access,
                          cgrt_region **region)
{
    if (buffer->context != node->context)
        return cg_invalid("the buffer belongs to another context than the node");
    if (!access || access > (CGRT_ACCESS_READ | CGRT_ACCESS_WRITE))
        return cg_invalid("access is %#x; use CGRT_ACCESS_READ, CGRT_ACCESS_WRITE or both", access);
    // Random, so that a peer can open only the regions whose descriptors it was sent.
    uint64_t key = 0;
    CG_TRY(cg_random_bytes(&key, sizeof key));
    cgrt_region *made = malloc(sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    *made = (cgrt_region){.node = node, .buffer = buffer, .access = access, .key = key};
    cg_node_lock(node);
    cgrt_error *error = add_to_node(made);
    pthread_mutex_unlock(&node->lock);
    if (error) {
        free(made);
        return error;
    }
    cg_node_retain(node);
    cg_buffer_retain(buffer);
    *region = made;
    return NULL;
}

cgrt_error *cgrt_region_create(cgrt_rdma *rdma, cgrt_buffer *buffer, cgrt_access access,
                               cgrt_region **region)
{
    CG_REQUIRE(rdma);
    CG_REQUIRE(buffer);
    CG_REQUIRE(region);
    CG_RETURN_CALL(rdma->context, create(rdma, buffer, access, region));
}

static bool has_no_holders(const void *region)
{
    for (const holder *each = ((const cgrt_region *)region)->holders; each; each = each->next)
        if (!each->link->error_number)
            return false;
    return true;
}

static void withdraw(cgrt_region *region)
{
    cgrt_rdma *node = region->node;
    region->closing = true;
    for (const holder *each = region->holders; each; each = each->next)
        cg_link_send(each->link,
                     (cg_message){.type = CG_REVOKE, .key = region->key, .holder = each->id});
    uint64_t deadline = cg_node_deadline(node);
    cg_node_await(node, has_no_holders, region, &deadline);
    for (const holder *each = region->holders; each; each = each->next)
        cg_link_fail(each->link, ETIMEDOUT);
    drop_holder(region, NULL, 0);
    cg_links_close_failed(node);
    cgrt_region **place = &node->regions;
    while (*place != region)
        place = &(*place)->next;
    *place = region->next;
    if (region->packed_key)
        node->ops->free_packed(region->packed_key);
    cg_ucx_cache_give(node, region->registered);
}

void cgrt_region_destroy(cgrt_region *region)
{
    if (!region || cg_context_forked(region->node->context))
        return;
    CG_WITH_NODE(region->node, withdraw(region));
    cg_node_release(region->node);
    cg_buffer_release(region->buffer);
    free(region);
}
