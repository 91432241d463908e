// A context's memory: its pools, the ranges registered with it, and its staging blocks.
#ifndef CG_MEMORY_MEMORY_H
#define CG_MEMORY_MEMORY_H

#include "memory/pool.h"
#include "memory/reclaim.h"
#include "memory/staging.h"

typedef struct cg_memory {
    // Guards the two lists.
    pthread_rwlock_t lock;
    cgrt_pool *pools;
    struct cg_registration *registrations;

    // For the length of one kernel call.
    cgrt_pool *scratch;
    // The same, but all its free memory is zero.
    cgrt_pool *zeroed;
    // For what kernel handles hold.
    cgrt_pool *operands;

    cg_staging staging;

    // The bytes outside pools, by holder, and by whether they are on the host.
    _Atomic uint64_t held[CG_HOLDER_COUNT][2];
    // Read-locked while the hook runs, so that replacing it waits for those calls.
    pthread_rwlock_t hook_lock;
    cgrt_memory_hook hook;
    void *hook_data;
} cg_memory;

cgrt_error *cg_memory_open(cgrt_context *context);
void cg_memory_close(cgrt_context *context);
void cg_memory_after_synchronize(cgrt_context *context);
void cg_memory_trim_all(cgrt_context *context);

// Describes the start of a range, and refuses one that leaves its block or is not memory at all.
// `name` is the caller's word for it.
cgrt_error *cg_memory_check(cgrt_context *context, const char *name, const void *pointer,
                            uint64_t bytes, cgrt_memory_info *info);

// cgrt_memory_copy, or with `wait` false its asynchronous twin.
cgrt_error *cg_copy(cgrt_stream *stream, void *destination, const void *source, uint64_t bytes,
                    bool wait);

// Copies each pair after the stream's work, and is done with the pageable sides when it returns.
// That is faster than a copy for each. The caller has checked the arrays, and refused capture.
cgrt_error *cg_copy_all(cgrt_stream *stream, const cg_array_pair *pairs, unsigned count,
                        bool to_device);

void cg_registrations_close(cgrt_context *context);

// Makes a range known to those checks until it is forgotten, and lets any address in it lead to its
// owner, which is NULL for other memory.
cgrt_error *cg_memory_announce(cgrt_context *context, void *start, uint64_t bytes,
                               cgrt_memory_kind kind, void *owner);
void cg_memory_forget(cgrt_context *context, const void *owner);
void *cg_memory_owner(cgrt_context *context, const void *pointer);

#endif
