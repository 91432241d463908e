// An index, as the layers above see it. They read its rows through snapshots.
#ifndef CG_INDEX_INDEX_H
#define CG_INDEX_INDEX_H

#include "index/area.h"
#include "index/caretaker.h"
#include "index/change_log.h"
#include "index/schema.h"
#include "index/snapshot.h"
#include "index/transport.h"

// A handle from cgrt_index_snapshot shares all that `live` points to, and has no ledger,
// caretaker or log of changes.
struct cgrt_index {
    cgrt_context *context;
    // That of the snapshot that it shows.
    cg_schema *_Atomic schema;
    // In device memory, and zero at first. A kernel may use them while it may use a snapshot.
    cg_search_counters *counters;
    cg_ledger ledger;
    struct cg_history *history;
    struct cg_table *table;
    // The index that takes the writes, which is this one unless it is `frozen`.
    cgrt_index *live;
    cg_snapshot *frozen;
    // Of the live one: how many handles and graphs share it, its own handle included.
    _Atomic uint64_t handles;
    // Of the live one; NULL until it meets a file.
    struct cg_known_files *_Atomic known_files;
    // Of the live one: cg_spaces_in_training(), as of the last writer's turn.
    _Atomic uint32_t spaces_in_training;
    cg_caretaker caretaker;
    cg_change_log changes;
};

// It lasts as long as the index. Each of its spaces and attributes is in every snapshot that is
// taken afterwards, under the same number.
static inline const cg_schema *cg_index_schema(const cgrt_index *index)
{
    return index->schema;
}

cgrt_error *cg_index_open(cgrt_context *context, const cgrt_index_schema *schema,
                          cgrt_index **index);

// For the callback that tells of a graph's end, where the device may not be used.
void cg_index_release_from_graph(cgrt_index *index);

// Checks the stream of a synchronous call, and waits for its earlier work.
cgrt_error *cg_index_begin(const cgrt_index *index, cgrt_stream *stream);

// Waits for the searches that are queued, on every stream, so that the counters are up to date.
cgrt_error *cg_index_wait_for_searches(cgrt_index *index);

cgrt_error *cg_index_write_info(const cgrt_index_info *ours, cgrt_index_info *theirs);

#endif
