// UCX wants each remote key freed before its endpoint is closed. A node's calls to UCX are wrapped
// to watch that order, while its peer goes away.
#include "rdma/progress.h"
#include "rdma/regions.h"
#include "support/buffers.h"

static cg_fabric_ops real;
static atomic_int live_keys;
static atomic_int closed_endpoints;
static atomic_int keys_at_closing;

static cgrt_error *unpack_key(const cg_endpoint *endpoint, const void *packed, void **key)
{
    live_keys++;
    return real.unpack_key(endpoint, packed, key);
}

static void free_key(void *key)
{
    live_keys--;
    real.free_key(key);
}

static void disconnect(cg_endpoint *endpoint)
{
    closed_endpoints++;
    keys_at_closing += live_keys;
    real.disconnect(endpoint);
}

static bool has_closed(const void *unused)
{
    (void)unused;
    return closed_endpoints > 0;
}

static void watch(cgrt_rdma *node)
{
    static cg_fabric_ops wrapped;
    wrapped = real = *node->ops;
    wrapped.unpack_key = unpack_key;
    wrapped.free_key = free_key;
    wrapped.disconnect = disconnect;
    node->ops = &wrapped;
    closed_endpoints = 0;
}

static uint64_t key_of_new_region(cgrt_rdma *node, cgrt_buffer *buffer)
{
    cgrt_region *region = NULL;
    uint8_t descriptor[CGRT_REGION_DESCRIPTOR_BYTES];
    uint64_t node_id = 0;
    uint64_t key = 0;
    MUST(cgrt_region_create(node, buffer, CGRT_ACCESS_READ, &region));
    MUST(cgrt_region_get_descriptor(region, descriptor));
    MUST(cg_descriptor_read(descriptor, &node_id, &key));
    cgrt_region_destroy(region);
    return key;
}

static void run(rig *r)
{
    cgrt_rdma *ours = NULL;
    cgrt_rdma *theirs = NULL;
    cgrt_error *error = cgrt_rdma_create(r->context, NULL, &ours);
    if (cgrt_error_get_code(error) == CGRT_ERROR_LIBRARY_ABSENT) {
        (r->gpu ? skip_gpu : skip)("the suite", cgrt_error_get_message(error));
        cgrt_error_destroy(error);
        return;
    }
    MUST(error);
    MUST(cgrt_rdma_create(r->context, NULL, &theirs));
    CG_WITH_NODE(ours, watch(ours));
    cgrt_buffer *buffer = buffer_of(r, CGRT_MEMORY_HOST, 4096);
    const uint64_t first_key = key_of_new_region(theirs, buffer);
    ok(__builtin_popcountll(first_key ^ key_of_new_region(theirs, buffer)) > 8,
       "one region's key says nothing of the next one's");
    cgrt_region *region = NULL;
    cgrt_peer *peer = NULL;
    cgrt_remote *remotes[3];
    uint8_t descriptor[CGRT_REGION_DESCRIPTOR_BYTES];
    MUST(cgrt_region_create(theirs, buffer, CGRT_ACCESS_WRITE, &region));
    MUST(cgrt_region_get_descriptor(region, descriptor));
    MUST(cgrt_peer_connect(ours, theirs->address, theirs->address_bytes, &peer));
    for (size_t i = 0; i < COUNT(remotes); i++)
        MUST(cgrt_remote_open(peer, descriptor, &remotes[i]));
    cgrt_remote_destroy(remotes[1]);
    int held = live_keys;
    cgrt_region_destroy(region);
    cgrt_rdma_destroy(theirs);
    bool closed = false;
    for (int tries = 0; tries < 2000 && !closed; tries++) {
        const uint64_t deadline = cg_deadline_after(10, 1000000);
        CG_WITH_NODE(ours, closed = cg_node_await(ours, has_closed, NULL, &deadline));
    }
    ok(held == 2 && closed && !keys_at_closing, "a lost link frees its keys before its endpoint");
    cgrt_remote_destroy(remotes[0]);
    cgrt_remote_destroy(remotes[2]);
    ok(!live_keys, "and its remotes do not free them again");
    cgrt_peer_destroy(peer);
    cgrt_rdma_destroy(ours);
    cgrt_buffer_destroy(buffer);
}

int main(void)
{
    ready_for_ucx();
    for_each_backend(run);
    return tap_done();
}
