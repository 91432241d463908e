#include "index/changes.h"

#include <stdlib.h>

typedef struct touch {
    uint64_t id;
    bool has_vectors;
} touch;

void cg_changes_track(cgrt_index *index)
{
    index->live->changes.is_kept = true;
}

// Of one id's touches, one with vectors comes first.
static int by_id(const void *a, const void *b)
{
    const touch *first = a;
    const touch *second = b;
    if (first->id != second->id)
        return first->id < second->id ? -1 : 1;
    return second->has_vectors - first->has_vectors;
}

// With no `touches`, it only counts them.
static uint64_t list_touches(const cg_change *change, uint64_t since, uint64_t until,
                             touch *touches)
{
    uint64_t count = 0;
    for (; change && change->version > since; change = change->older) {
        if (change->version > until)
            continue;
        for (uint32_t i = 0; touches && i < change->count; i++)
            touches[count + i] = (touch){change->ids[i], change->has_vectors};
        count += change->count;
    }
    return count;
}

static cgrt_error *make_room(cg_row_list *list, uint64_t count)
{
    list->ids = calloc(count + 1, sizeof *list->ids);
    list->slots = calloc(count + 1, sizeof *list->slots);
    return list->ids && list->slots ? NULL : cg_error_no_host_memory();
}

static cgrt_error *sort_out(cg_changes *changes, const cg_snapshot *snapshot, touch *touches,
                            uint64_t count)
{
    CG_TRY(make_room(&changes->written, count));
    CG_TRY(make_room(&changes->relabelled, count));
    changes->removed = calloc(count + 1, sizeof *changes->removed);
    if (!changes->removed)
        return cg_error_no_host_memory();
    qsort(touches, count, sizeof *touches, by_id);
    for (uint64_t i = 0; i < count; i++) {
        if (i && touches[i].id == touches[i - 1].id)
            continue;
        uint32_t slot = CG_NO_SLOT;
        cg_snapshot_find(snapshot, 1, &touches[i].id, &slot);
        if (slot == CG_NO_SLOT) {
            changes->removed[changes->removed_count++] = touches[i].id;
            continue;
        }
        cg_row_list *list = touches[i].has_vectors ? &changes->written : &changes->relabelled;
        list->ids[list->count] = touches[i].id;
        list->slots[list->count++] = slot;
    }
    return NULL;
}

cgrt_error *cg_changes_open(cg_changes *changes, const cg_snapshot *snapshot, uint64_t since)
{
    cg_change_log *log = &snapshot->index->changes;
    const cg_change *newest = NULL;
    *changes = (cg_changes){0};
    if (since > snapshot->version || !cg_change_log_hold(log, since, &newest))
        return NULL;
    uint64_t count = list_touches(newest, since, snapshot->version, NULL);
    touch *touches = calloc(count + 1, sizeof *touches);
    if (touches)
        list_touches(newest, since, snapshot->version, touches);
    cg_change_log_release(log);
    cgrt_error *error =
        touches ? sort_out(changes, snapshot, touches, count) : cg_error_no_host_memory();
    free(touches);
    changes->is_known = !error;
    return error;
}

void cg_changes_close(cg_changes *changes)
{
    free(changes->removed);
    cg_row_list_close(&changes->written);
    cg_row_list_close(&changes->relabelled);
}
