// Allocating on a full device: what is tried before giving up, and the count of who holds what.
// Everything here runs between `enter` and `leave`, with no pool's lock held.
#ifndef CG_MEMORY_RECLAIM_H
#define CG_MEMORY_RECLAIM_H

#include "backend/call.h"

// Those who take memory from the backend rather than from a pool.
typedef enum cg_holder { CG_HOLDER_INDEXES, CG_HOLDER_BUFFERS, CG_HOLDER_COUNT } cg_holder;

// Backs reserved addresses with whole pages of device memory, and counts them. It and
// cg_region_alloc go through cg_alloc_or_reclaim.
cgrt_error *cg_pages_map(cgrt_context *context, cg_holder holder, uint64_t address, uint64_t bytes);
void cg_pages_unmap(cgrt_context *context, cg_holder holder, uint64_t address, uint64_t bytes);

// One allocation of any kind, counted likewise.
cgrt_error *cg_region_alloc(cgrt_context *context, cg_holder holder, cgrt_memory_kind kind,
                            uint64_t bytes, void **region);
void cg_region_free(cgrt_context *context, cg_holder holder, cgrt_memory_kind kind, void *region,
                    uint64_t bytes);

// For memory that was got in another way. A negative `change` gives it back.
void cg_count_held(cgrt_context *context, cg_holder holder, cgrt_memory_kind kind, int64_t change);

// Tries to allocate, and leaves nothing behind if it fails.
typedef cgrt_error *(*cg_attempt)(void *argument);

// Runs `attempt`. If memory is out, it trims the context's pools, which waits for their pending
// frees, then asks the caller's hook, and tries again after each. The final error lists who holds
// what. Not for use during graph capture.
cgrt_error *cg_alloc_or_reclaim(cgrt_context *context, cgrt_memory_kind kind, uint64_t bytes,
                                cg_attempt attempt, void *argument);

// The parts of that, for pools, which have a limit of their own to run into.

// Whether the device or the system refused. A failed malloc or a poisoned context is not that.
bool cg_is_exhaustion(const cgrt_error *error);

// Gives back what pools hold unused on the same side of the bus as `kind`. Greedy pools keep
// theirs.
void cg_reclaim_idle(cgrt_context *context, cgrt_memory_kind kind);

// Returns whether the hook freed something.
bool cg_reclaim_by_hook(cgrt_context *context, cgrt_memory_kind kind, uint64_t bytes);

// For a thread of the library's own, which a hook that destroys things might end up waiting for.
void cg_reclaim_never_by_hook(void);

typedef struct cg_holders_text {
    char text[320];
} cg_holders_text;

// "of the device's 80.0 GiB, 1.0 GiB is free, ...", for the side of the bus that `kind` is on.
cg_holders_text cg_describe_holders(cgrt_context *context, cgrt_memory_kind kind);

#endif
