#include "index/file/append.h"

#include "index/file/record_output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct appending {
    cgrt_index *index;
    cgrt_stream *stream;
    cg_append *outcome;
    cg_file_place place;
    cg_known_files *files;
    cg_known_file *entry;
    cg_input file;
} appending;

// Drops a torn record. All before the new one is synced first, so that a crash can tear only that.
static cgrt_error *settle_end(const cg_input *file, const cg_file_state *known)
{
    const bool is_torn = file->size > known->extent.end;
    if ((is_torn && ftruncate(file->descriptor, (off_t)known->extent.end) != 0) ||
        ((is_torn || !known->is_synced) && fdatasync(file->descriptor) != 0))
        return cg_error_errno(errno, "%s", file->name);
    return NULL;
}

static cgrt_error *append_record(appending *a, cg_new_record *record)
{
    const cg_file_state *known = &record->before;
    const cg_file_extent *extent = &known->extent;
    // Another hard link may be a backup, which must keep its contents.
    if (!record->is_possible || (record->bytes && (known->is_old || a->file.has_other_links)))
        return NULL;
    if (record->bytes && !a->outcome->cannot_rewrite &&
        extent->end + record->bytes > cg_max(2 * extent->base_bytes, known->tolerated_bytes) &&
        cg_known_files_claim_rewrite(a->files)) {
        a->outcome->claim = a->files;
        return NULL;
    }
    if (!known->is_synced && (errno = cg_file_place_sync(&a->place, a->file.descriptor)))
        return cg_error_errno(errno, "the folder of %s cannot be synced", a->place.path);
    if (record->bytes)
        CG_TRY(settle_end(&a->file, known));
    cg_file_state after;
    CG_TRY(cg_new_record_append(record, a->file.descriptor, a->place.path, &after));
    after.is_synced = true;
    if (a->outcome->cannot_rewrite)
        after.tolerated_bytes = after.extent.end + extent->base_bytes / 4;
    cg_known_files_remember(a->files, a->entry, &a->place, &after);
    a->entry = NULL;
    a->outcome->bytes = after.extent.end;
    return NULL;
}

static cgrt_error *append_snapshot(appending *a, const cg_snapshot *snapshot)
{
    const cg_file_state *known = cg_known_files_find(a->files, &a->place);
    CG_TRY(cg_file_state_check(known, &a->file, a->index, snapshot->version));
    cg_index_work work = cg_work_begin(a->stream);
    cg_new_record record;
    cgrt_error *error = cg_new_record_open(&record, known, snapshot, &work);
    if (!error)
        error = append_record(a, &record);
    cg_new_record_close(&record);
    // The record is in the file or not by now, so the result stands.
    cg_log_and_drop(cg_work_end(&work, NULL));
    return error;
}

// The snapshot is taken in the turn, so one record also serves the threads that are waiting.
static cgrt_error *append_in_turn(appending *a)
{
    CG_TRY(cg_file_place_check_writable(&a->place));
    CG_TRY(cg_input_open_place(&a->file, &a->place, O_RDWR));
    if (a->file.descriptor < 0)
        return NULL;
    CG_TRY(cg_known_files_enter(a->index, &a->files));
    cg_snapshot *snapshot = cg_snapshot_take(a->index);
    cgrt_error *error = append_snapshot(a, snapshot);
    cg_snapshot_release(snapshot);
    cg_known_files_leave(a->files);
    return error;
}

static cgrt_error *append_if_known(appending *a, const cgrt_save_desc *desc)
{
    CG_TRY(cg_file_place_open(&a->place, desc->path));
    if (a->place.folder < 0)
        return NULL;
    CG_TRY(cg_known_files_enter(a->index, &a->files));
    bool is_known = cg_known_files_find(a->files, &a->place) != NULL;
    cg_known_files_leave(a->files);
    if (!is_known)
        return NULL;
    CG_TRY(cg_known_file_make(&a->place, &a->entry));
    const cg_turn_request request = {desc->progress, desc->user_data, .needs_lock = true};
    cgrt_file_lock *turn = NULL;
    CG_TRY(cg_file_turn_begin(&a->place, &request, &turn));
    cgrt_error *error = append_in_turn(a);
    cg_file_turn_end(turn);
    return error;
}

cgrt_error *cg_append_changes(cgrt_index *index, cgrt_stream *stream, const cgrt_save_desc *desc,
                              cg_append *append)
{
    appending a = {index, stream, append, .file.descriptor = -1};
    cgrt_error *error = append_if_known(&a, desc);
    free(a.entry);
    cg_input_close(&a.file);
    cg_file_place_close(&a.place);
    return error;
}
