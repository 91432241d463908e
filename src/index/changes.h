// The rows that differ between an earlier version of an index and a snapshot, at a cost in
// proportion to the writes between them. The mark and the schema are the snapshot's to tell.
#ifndef CG_INDEX_CHANGES_H
#define CG_INDEX_CHANGES_H

#include "index/reading.h"

// An id is in one list at most, and each list rises by id.
typedef struct cg_changes {
    // False if the index does not remember that far back. The lists are then empty.
    bool is_known;
    // Among them may be ids that came only after the earlier version.
    uint64_t removed_count;
    uint64_t *removed;
    // Rows that are new, or were given vectors.
    cg_row_list written;
    // Rows that were given only attributes.
    cg_row_list relabelled;
} cg_changes;

// The index remembers its writes from now on. Any thread may call it, with any handle.
void cg_changes_track(cgrt_index *index);

// `since` is the `version` of an earlier snapshot. They are to be closed in any case.
cgrt_error *cg_changes_open(cg_changes *changes, const cg_snapshot *snapshot, uint64_t since);
void cg_changes_close(cg_changes *changes);

#endif
