// The inside of an RDMA node. Unless noted, its lock is held and its device is current.
//
// Data moves by UCX's put and get wherever UCX reaches the region, and otherwise by messages that
// the region's node stages. UCX's emulated put checks nothing, so a region knows who has it open,
// and is given up only once they have let go.
#ifndef CG_RDMA_NODE_H
#define CG_RDMA_NODE_H

#include "buffer/ring.h"
#include "rdma/fabric.h"

typedef enum cg_message_type {
    // With the sender's address, so that the receiver can connect back. Both carry no other field.
    CG_HELLO,
    CG_GOODBYE,
    // Answers the message with the same `call`.
    CG_REPLY,
    // Opens region `key` for `holder`. The reply has its address in `offset`, its size, `access`
    // and `on_device`, and as data UCX's key, unless the region is staged.
    CG_ATTACH,
    CG_DETACH,
    // Asks `holder` to detach, once it has nothing in flight.
    CG_REVOKE,
    CG_READ,
    CG_WRITE,
} cg_message_type;

// Nodes of different releases exchange this, so it may only grow at its end.
typedef struct cg_message {
    uint64_t sender;
    uint64_t call;
    uint64_t key;
    uint64_t holder;
    uint64_t offset;
    uint64_t bytes;
    uint16_t type;
    uint8_t access;
    uint8_t on_device;
    int32_t error_number;
} cg_message;

// The one connection between two nodes, for both directions.
typedef struct cg_link {
    cg_endpoint endpoint;
    struct cg_link *next;
    cgrt_rdma *node;
    uint64_t other_id;
    // The node's list, and whoever points here.
    unsigned references;
    // The other node has answered or greeted.
    bool established;
    // Once set, it stays, and the endpoint is soon closed.
    int error_number;
    // When the other node counts as dead, if something is waited for.
    uint64_t deadline;
} cg_link;

// A message that waits for its reply.
typedef struct cg_call {
    cg_message message;
    const void *data;
    uint64_t bytes;
    cg_message reply;
    // Where the reply's data goes. The size becomes what came.
    void *reply_data;
    uint64_t reply_bytes;

    struct cg_call *next;
    cg_link *link;
    bool answered;
} cg_call;

typedef struct cg_registered {
    struct cg_registered *next;
    // Not retained.
    cgrt_buffer *buffer;
    uint64_t allocation_id;
    cgrt_access access;
    void *registration;
    unsigned users;
    bool stale;
} cg_registered;

struct cgrt_rdma {
    cg_watcher watcher;
    cgrt_context *context;
    atomic_uint references;
    cgrt_rdma_config config;
    uint64_t id;
    uint8_t *address;
    uint64_t address_bytes;
    const cg_fabric_ops *ops;
    cg_fabric *fabric;
    cg_fabric_user fabric_user;
    bool has_rdma_card;

    pthread_mutex_t lock;
    // Threads that want the lock, which a spinning holder then gives up.
    atomic_uint knocking;
    pthread_cond_t changed;
    pthread_cond_t handed_over;
    // A waiting thread is making progress itself, which spares it two wake-ups.
    bool caller_drives;
    unsigned sleepers;
    bool stopping;
    bool has_thread;
    pthread_t thread;

    uint64_t last_serial;
    cg_link *links;
    bool links_failed;
    // Received during this round of progress, and answered at its end.
    struct cg_letter *greetings;
    cg_call *calls;
    cgrt_region *regions;
    cgrt_remote *remotes;
    cg_channel *channel;
    // Most recently used first.
    cg_registered *cache;
    cgrt_rdma_stats stats;
};

struct cgrt_peer {
    cg_link *link;
    char transports[256];
};

// These four work without the lock. Releasing also works outside `enter`.
cgrt_rdma *cg_node_retain(cgrt_rdma *node);
void cg_node_release(cgrt_rdma *node);
void cg_node_lock(cgrt_rdma *node);
bool cg_node_must_stage(const cgrt_rdma *node, const cgrt_buffer *buffer);

// Evaluates `statement` with the device current and the lock held.
#define CG_WITH_NODE(node, statement)        \
    CG_CLEAN_UP((node)->context, {           \
        cg_node_lock(node);                  \
        statement;                           \
        pthread_mutex_unlock(&(node)->lock); \
    })

void *cg_progress_main(void *argument);

// Handles what has arrived, and returns whether there was anything.
bool cg_node_progress(cgrt_rdma *node);

// Lets go of the lock meanwhile. False once the deadline, which may move, has passed.
bool cg_node_await(cgrt_rdma *node, bool (*is_ready)(const void *subject), const void *subject,
                   const uint64_t *deadline);

static inline uint64_t cg_node_deadline(const cgrt_rdma *node)
{
    return cg_deadline_after(node->config.timeout_ms, 1000000);
}

// Finds the working link to a node, or makes it and waits for the other to answer. It is retained.
cgrt_error *cg_link_open(cgrt_rdma *node, uint64_t other_id, const void *address, cg_link **link);
void cg_link_release(cg_link *link);
void cg_link_fail(cg_link *link, int error_number);
cgrt_error *cg_link_error(int error_number);

// Closes the endpoints of failed links; not from inside a callback.
void cg_links_tidy(cgrt_rdma *node);
void cg_links_answer_greetings(cgrt_rdma *node);
void cg_links_close(cgrt_rdma *node);
void cg_links_receive(void *node, const void *header, uint64_t header_bytes, void *data,
                      uint64_t bytes);

// A message with room for `bytes` of data, which is freed once it is sent. NULL without memory.
typedef struct cg_letter cg_letter;
cg_letter *cg_letter_new(uint64_t bytes, void **data);
void cg_letter_send(cg_letter *letter, cg_link *link, cg_message message);

// One with no data.
void cg_link_tell(cg_link *link, cg_message message);

// Both wait, and give 0 or an errno. A timeout fails the link.
int cg_link_call(cg_link *link, cg_call *call);
int cg_link_access(cg_link *link, const cg_access *access);

void cg_regions_receive(cg_link *link, const cg_message *message, void *data, uint64_t bytes);
void cg_remotes_revoke(cg_link *link, const cg_message *message);

// Takes a descriptor apart.
cgrt_error *cg_descriptor_read(const uint8_t *descriptor, uint64_t *node_id, uint64_t *key);

// With no access, any registration of the buffer will do.
cgrt_error *cg_cache_take(cgrt_rdma *node, cgrt_buffer *buffer, cgrt_access access,
                          cg_registered **entry);
void cg_cache_give(cgrt_rdma *node, cg_registered *entry);

// Drops what is stale, and the unused beyond `keep`.
void cg_cache_sweep(cgrt_rdma *node, uint64_t keep);

// Takes the lock itself.
void cg_cache_notify(cg_watcher *watcher);

#endif
