// Which of a write's rows have a vector in each optional space.
#ifndef CG_INDEX_PRESENCE_H
#define CG_INDEX_PRESENCE_H

#include "index/write.h"

// With the slots' lock held, for a row that has just got a new slot. It has a vector in each space
// that will be given, until cg_write_presence says otherwise.
void cg_presence_place_row(const cg_write *write, uint64_t row);

// For each row, its new slot, or CG_NO_SLOT if it has none or no vector in that dense space. Valid
// until this or the next function is called again.
const uint32_t *cg_vector_slots(const cg_write *write, const cg_space *space);

// The same without CG_NO_SLOT if the space is optional. Gives the length of the list.
const uint32_t *cg_packed_vector_slots(const cg_write *write, const cg_space *space,
                                       uint64_t *count);

// How many vectors of a dense space there are in the latest snapshot, in the slots that the write
// leaves, and in those that it takes.
typedef struct cg_vector_turnover {
    uint64_t before;
    uint64_t dying;
    uint64_t born;
} cg_vector_turnover;

cg_vector_turnover cg_turnover_in(const cg_write *write, const cg_space *space);

// Fills in the bitmaps of the snapshot that the write is making, and its counts of rows and of
// optional vectors.
cgrt_error *cg_fill_bitmaps(const cg_write *write, cg_snapshot *next);

#endif
