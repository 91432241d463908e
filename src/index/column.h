// One growable array that snapshots show. A write changes its size or its area on trial, and then
// either shows the result or undoes it.
#ifndef CG_INDEX_COLUMN_H
#define CG_INDEX_COLUMN_H

#include "index/area.h"
#include "index/work.h"

// With a ledger and a site, all zeros is an empty column.
typedef struct cg_column {
    cg_ledger *ledger;
    cg_site site;
    // 0 for a column that is not indexed by slot. The others hold whole groups of slots.
    uint32_t slot_bytes;
    uint32_t group_slots;

    cg_area *area;
    // How many of its bytes matter.
    uint64_t bytes;

    // As of the latest snapshot.
    cg_area *shown;
    uint64_t shown_bytes;
    uint64_t shown_backed;
} cg_column;

// As kernels see it.
static inline void *cg_column_start(const cg_column *column)
{
    return column->area ? cg_area_device_start(column->area) : NULL;
}

static inline uint64_t cg_column_bytes_for(const cg_column *column, uint64_t slots)
{
    return column->slot_bytes ? cg_round_up(slots, column->group_slots) * column->slot_bytes : 0;
}

// Makes room for `bytes` in all. The column may move, with its contents.
cgrt_error *cg_column_reserve(cg_column *column, cg_index_work *work, uint64_t bytes);

// Moves the column to a new area of its own size, where it can be changed unseen.
cgrt_error *cg_column_fork(cg_column *column, cg_index_work *work);

// Gives the column an area that it now owns, in place of its contents.
void cg_column_adopt(cg_column *column, cg_area *area, uint64_t bytes);

// No snapshot needs more than `bytes` of it any more.
void cg_column_trim(cg_column *column, uint64_t bytes, uint64_t *allowance);

// Forks it if that would free much memory, and then sets `moved`.
cgrt_error *cg_column_shrink(cg_column *column, cg_index_work *work, bool *moved);

// For both, the work has ended. The first returns the area that older snapshots show, if it is not
// the column's any more.
cg_area *cg_column_show(cg_column *column, uint64_t version);
void cg_column_undo(cg_column *column);

void cg_column_destroy(cg_column *column);

#endif
