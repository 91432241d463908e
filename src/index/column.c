#include "index/column.h"

#include <string.h>

static cgrt_error *copy_contents(cg_index_work *work, cg_area *to, const cg_area *from,
                                 uint64_t bytes)
{
    if (!from || !bytes)
        return NULL;
    // One side is small, and so within one pinned piece, which is all that the driver copies.
    if (to->site == CG_SITE_DEVICE || from->site == CG_SITE_DEVICE)
        return work->call.ops->memory.copy(work->call.queue, to->start, from->start, bytes);
    CG_TRY(cg_work_wait(work));
    memcpy(to->start, from->start, bytes);
    return NULL;
}

void cg_column_adopt(cg_column *column, cg_area *area, uint64_t bytes)
{
    if (column->area != column->shown)
        cg_area_destroy(column->area);
    column->area = area;
    column->bytes = bytes;
}

static cgrt_error *move(cg_column *column, cg_index_work *work, uint64_t room, bool grows)
{
    cg_area *made = NULL;
    CG_TRY(cg_area_create(column->ledger, column->site, room, grows, &made));
    cgrt_error *error = copy_contents(work, made, column->area, column->bytes);
    if (error || column->area != column->shown)
        error = cg_first_error(error, cg_work_wait(work));
    if (error)
        cg_area_destroy(made);
    else
        cg_column_adopt(column, made, column->bytes);
    return error;
}

cgrt_error *cg_column_reserve(cg_column *column, cg_index_work *work, uint64_t bytes)
{
    if (bytes <= column->bytes)
        return NULL;
    bool in_place = false;
    if (column->area)
        CG_TRY(cg_area_grow(column->area, bytes, &in_place));
    // The first rows get no spare room, since many indexes are written only once.
    if (!in_place)
        CG_TRY(move(column, work, column->area ? cg_area_roomy_size(column->area, bytes) : bytes,
                    true));
    column->bytes = bytes;
    return NULL;
}

cgrt_error *cg_column_fork(cg_column *column, cg_index_work *work)
{
    // Spare room saves the next addition a move.
    return move(column, work, column->bytes + column->bytes / 16, false);
}

void cg_column_trim(cg_column *column, uint64_t bytes, uint64_t *allowance)
{
    if (!column->area)
        return;
    column->shown_bytes = column->bytes = cg_min(column->bytes, bytes);
    cg_area_trim_slack(column->area, column->bytes, allowance);
    column->shown_backed = column->area->backed;
}

cgrt_error *cg_column_shrink(cg_column *column, cg_index_work *work, bool *moved)
{
    if (!column->area || !cg_area_is_oversized(column->area, column->bytes))
        return NULL;
    *moved = true;
    return move(column, work, column->bytes, true);
}

cg_area *cg_column_show(cg_column *column, uint64_t version)
{
    cg_area *old = column->shown != column->area ? column->shown : NULL;
    if (column->area && column->area != column->shown)
        column->area->born = version;
    column->shown = column->area;
    column->shown_bytes = column->bytes;
    column->shown_backed = column->area ? column->area->backed : 0;
    return old;
}

void cg_column_undo(cg_column *column)
{
    cg_column_adopt(column, column->shown, column->shown_bytes);
    if (column->area)
        cg_area_trim(column->area, column->shown_backed, &(uint64_t){UINT64_MAX});
}

void cg_column_destroy(cg_column *column)
{
    cg_column_adopt(column, NULL, 0);
    cg_area_destroy(column->shown);
    column->shown = NULL;
}
