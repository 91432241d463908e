// The inside of a buffer.
#ifndef CG_BUFFER_BUFFER_H
#define CG_BUFFER_BUFFER_H

#include "buffer/listing.h"
#include "memory/memory.h"

struct cgrt_buffer {
    cgrt_context *context;
    // The handle, and the requests, regions and wrapped parts that need the memory.
    atomic_uint references;
    // Whether the context's watchers must hear of its end.
    atomic_bool watched;

    char *address;
    cgrt_memory_kind kind;
    // Has the size and the id, whether or not it can be shared.
    cg_share_offer offer;
    int descriptor;

    // The whole allocation, if it is this buffer's to give back.
    void *mapping;
    void (*unmap)(cgrt_buffer *buffer);
    // Whether it was made here, and so counts as this context's memory.
    bool counted;
    cgrt_buffer *parent;

    pthread_mutex_t lock;
    // Its id is to be listed once somebody asks for it.
    atomic_bool awaits_listing;
    cg_listing *id_listing;
    cg_listing *token_listing;
    uint8_t token_name[CGRT_BUFFER_ID_BYTES];
};

// One with no memory yet.
cgrt_error *cg_buffer_new(cgrt_context *context, cgrt_buffer **buffer);

// Hands it out, or after an error releases it.
cgrt_error *cg_buffer_deliver(cgrt_buffer *made, cgrt_error *error, cgrt_buffer **buffer);

// Both work outside `enter`.
cgrt_buffer *cg_buffer_retain(cgrt_buffer *buffer);
void cg_buffer_release(cgrt_buffer *buffer);

// Called when a watched buffer of the context has no references left, before its memory goes.
typedef struct cg_buffer_watcher {
    struct cg_buffer_watcher *next;
    void (*notify)(struct cg_buffer_watcher *watcher);
} cg_buffer_watcher;

// Removing one waits until it is no longer being called.
void cg_buffer_watcher_add(cgrt_context *context, cg_buffer_watcher *watcher);
void cg_buffer_watcher_remove(cgrt_context *context, const cg_buffer_watcher *watcher);

// Wraps memory for use inside the library.
cgrt_error *cg_buffer_wrap(cgrt_context *context, void *pointer, uint64_t size,
                           cgrt_buffer **buffer);

cgrt_error *cg_buffer_write_info(const cgrt_buffer_info *ours, cgrt_buffer_info *theirs);

// Whether the host cannot read and write it as ordinary memory.
static inline bool cg_buffer_is_on_device(const cgrt_buffer *buffer)
{
    return buffer->kind == CGRT_MEMORY_DEVICE || buffer->kind == CGRT_MEMORY_MANAGED;
}

// Each gives the buffer its memory: new, the caller's, or what the offer and descriptor stand for.
// The first two fill in the offer, of which they need the size.
cgrt_error *cg_backing_create(cgrt_buffer *buffer, cgrt_memory_kind kind, int32_t numa_node);
cgrt_error *cg_backing_wrap(cgrt_buffer *buffer, void *pointer);
cgrt_error *cg_backing_open(cgrt_buffer *buffer);

// Undoes any of them, also halfway.
void cg_backing_close(cgrt_buffer *buffer);

#endif
