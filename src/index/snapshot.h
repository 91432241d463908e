// An index at one moment, for whatever reads it: searches, gets and saves.
#ifndef CG_INDEX_SNAPSHOT_H
#define CG_INDEX_SNAPSHOT_H

#include "compute/kernel_call.h"
#include "index/schema.h"
#include "index/search.h"

typedef struct cg_snapshot cg_snapshot;

// Never waits for a write or a save, and cannot fail. Nothing that the snapshot shows is changed or
// freed until it is released.
cg_snapshot *cg_snapshot_take(cgrt_index *index);
void cg_snapshot_release(cg_snapshot *snapshot);

// The same, with the slots of ids in that snapshot. An id that is not there is an error.
cgrt_error *cg_snapshot_take_with_slots(cgrt_index *index, uint64_t count, const uint64_t *ids,
                                        uint32_t *slots, cg_snapshot **snapshot);

// Gives each id's slot, or CG_NO_SLOT, and returns how many got that.
uint64_t cg_snapshot_find(const cg_snapshot *snapshot, uint64_t count, const uint64_t *ids,
                          uint32_t *slots);

// Every id, rising, and its slot; each array has room for the view's `live_count`.
cgrt_error *cg_snapshot_list(const cg_snapshot *snapshot, cgrt_stream *stream, uint64_t *ids,
                             uint32_t *slots);

const cg_schema *cg_snapshot_schema(const cg_snapshot *snapshot);

// The host's copy of the view.
const cg_index_view *cg_snapshot_view(const cg_snapshot *snapshot);
cg_row_home cg_snapshot_row_home(const cg_snapshot *snapshot, uint32_t space);

// At least as many as the space holds, and seldom many more. Exact for an optional space.
uint64_t cg_snapshot_vector_count(const cg_snapshot *snapshot, uint32_t space);

// Whether each of these slots has a vector in a dense space. CG_NO_SLOT has none.
void cg_snapshot_presence(const cg_snapshot *snapshot, uint32_t space, uint64_t count,
                          const uint32_t *slots, bool *present);

// Before a started call enqueues kernels that read the snapshot: gives their cell, and keeps all
// that they read until the stream has passed them. Release the snapshot after finishing the call.
// In a capture, the cell follows the latest view, and the index frees nothing while the graph
// lives.
cgrt_error *cg_snapshot_lend(cg_snapshot *snapshot, cg_kernel_call *call, cg_view_cell *cell);

// Enqueues a copy of stored vectors, as unpadded fp32, into device memory. `numbers`, in host
// memory, are slots or, in a token space, the places of tokens. UINT64_MAX gives NaNs.
cgrt_error *cg_snapshot_fetch(const cg_snapshot *snapshot, cg_kernel_call *call, uint32_t space,
                              uint64_t count, const uint64_t *numbers, float *vectors);

// Gives the host the spans of these slots in a token space.
cgrt_error *cg_snapshot_spans(const cg_snapshot *snapshot, cgrt_stream *stream, uint32_t space,
                              uint64_t count, const uint32_t *slots, cg_token_span *spans);

#endif
