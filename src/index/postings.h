// A sparse space's postings, as its writer keeps them. A write only stamps its slots, so that
// searches read those rows whole. Upkeep builds a tile again once enough of it has changed.
#ifndef CG_INDEX_POSTINGS_H
#define CG_INDEX_POSTINGS_H

#include "index/sparse.h"
#include "index/write.h"

typedef struct cg_kept_tile {
    cg_posting_tile shown;
    // NULL for a tile with no postings.
    cg_area *area;
    // The rows that it was built from, and the worth of the changes since.
    uint64_t rows;
    uint64_t changes;
} cg_kept_tile;

// All zeros is a space with no rows.
typedef struct cg_kept_postings {
    cg_kept_tile *tiles;
    uint32_t room;
    // How many the latest snapshot shows.
    uint32_t shown;
    // Some tile may have changed enough.
    bool is_due;
} cg_kept_postings;

void cg_postings_destroy(cg_kept_postings *postings);

cgrt_error *cg_postings_fit(cg_kept_postings *postings, uint64_t slots);
void cg_postings_note_taken(cg_kept_postings *postings, uint32_t slot);
void cg_postings_note_freed(cg_kept_postings *postings, uint32_t slot);

// Marks the new slots of a write as newer than all postings so far.
cgrt_error *cg_postings_stamp(cg_write *write, const cg_space *space);

// Builds some of the tiles that are due, in a transaction of its own, and tells whether there were
// any. With `thorough`, any change makes a tile due.
cgrt_error *cg_postings_renew(cg_writer *writer, cg_space *space, bool thorough, bool *renewed);

#endif
