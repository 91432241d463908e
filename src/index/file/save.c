// Writing a snapshot as a whole file, which takes the old one's place.
#include "index/file/append.h"
#include "index/file/record_output.h"
#include "index/upkeep.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

static const cg_layout desc_layout = {"cgrt_save_desc", sizeof(cgrt_save_desc), NULL};

void cgrt_save_desc_init(cgrt_save_desc *desc, uint64_t size)
{
    cg_sized_init(&desc_layout, desc, size);
}

typedef struct saving {
    // The live index or a snapshot of it.
    cgrt_index *index;
    cgrt_stream *stream;
    const cgrt_save_desc *desc;
    cg_row_list rows;
    cg_output out;

    // For a path that can be replaced.
    const cg_file_place *place;
    cg_known_files *files;
    cg_known_file *entry;
    cg_turn_request turn;
    cg_file_state state;
    // Other threads have saved more changes meanwhile than a record holds.
    bool must_start_again;
} saving;

static cgrt_error *put_schema(cg_output *out)
{
    const cg_schema *schema = cg_snapshot_schema(out->snapshot);
    for (uint32_t i = 0; i < schema->space_count; i++) {
        const cg_saved_space space = cg_saved_space_of(schema, i);
        CG_TRY(cg_put_section(out, CG_TAG_SPACE, i, &space,
                              offsetof(cg_saved_space, name) + strlen(space.name)));
    }
    for (uint32_t i = 0; i < schema->attribute_count; i++) {
        const cg_saved_attribute attribute = cg_saved_attribute_of(schema, i);
        CG_TRY(cg_put_section(out, CG_TAG_ATTRIBUTE, i, &attribute,
                              offsetof(cg_saved_attribute, name) + strlen(attribute.name)));
    }
    for (uint32_t i = 0; i < schema->space_count; i++)
        if (schema->spaces[i].placement == CGRT_PLACEMENT_HOST)
            CG_TRY(cg_put_section(out, CG_TAG_ON_HOST, i, NULL, 0));
    return NULL;
}

static cgrt_error *put_next_id(cg_output *out)
{
    const uint64_t next_id = out->snapshot->next_id;
    for (uint64_t i = out->rows->count; i-- > 0;)
        if (out->rows->ids[i] + 1 == next_id)
            return NULL;
    return next_id ? cg_put_section(out, CG_TAG_NEXT_ID, 0, &next_id, sizeof next_id) : NULL;
}

static cgrt_error *put_file(cg_output *out)
{
    cg_file_header header = {.magic = CG_INDEX_MAGIC,
                             .version = CG_FORMAT_VERSION,
                             .base_bytes = out->written,
                             .count = out->rows->count};
    header.checksum = cg_header_checksum(header);
    out->written = 0;
    out->fingerprint = cg_fingerprint_begin(header);
    CG_TRY(cg_put(out, &header, sizeof header));
    CG_TRY(put_schema(out));
    CG_TRY(put_next_id(out));
    CG_TRY(cg_put_section(out, CG_TAG_MARK, 0, &out->snapshot->mark, sizeof out->snapshot->mark));
    return cg_put_rows(out);
}

// Inside the known files. Sets `later` if another thread has saved a later state there.
static cgrt_error *judge(saving *s, const cg_file_state **later)
{
    const cg_file_state *known = cg_known_files_find(s->files, s->place);
    const bool overwrites = s->desc->flags & CGRT_SAVE_OVERWRITE;
    const bool is_later = known && known->version > s->state.version && !s->index->frozen;
    s->turn.needs_lock = known && !overwrites;
    if (!s->turn.needs_lock && !is_later)
        return NULL;
    cg_input file;
    cgrt_error *error = cg_input_open_place(&file, s->place, O_RDONLY);
    // Where there is no file, there is nothing to lose.
    if (!error && file.descriptor >= 0) {
        error = cg_file_state_check(known, &file, s->index, s->state.version);
        *later = !error && is_later ? known : NULL;
    }
    cg_input_close(&file);
    if (!overwrites || cgrt_error_get_code(error) != CGRT_ERROR_CONFLICT)
        return error;
    cgrt_error_destroy(error);
    return NULL;
}

// Refuses, before anything is written, what the commit would refuse now.
static cgrt_error *open_file(saving *s)
{
    s->turn = (cg_turn_request){s->desc->progress, s->desc->user_data, .total = s->rows.count};
    CG_TRY(cg_file_create(s->desc->path, &s->out.file));
    s->place = cg_file_place_of(s->out.file);
    if (s->place->folder < 0)
        return NULL;
    CG_TRY(cg_known_file_make(s->place, &s->entry));
    CG_TRY(cg_known_files_enter(s->index, &s->files));
    cgrt_error *error = judge(s, &(const cg_file_state *){NULL});
    cg_known_files_leave(s->files);
    return error;
}

static cgrt_error *write_snapshot(saving *s)
{
    const cgrt_save_desc *desc = s->desc;
    cg_output *out = &s->out;
    CG_TRY(cg_row_list_open(&s->rows, out->snapshot));
    CG_TRY(cg_output_open(out, &s->rows));
    CG_TRY(put_file(out));
    s->state.extent = (cg_file_extent){.base_bytes = out->written, .end = out->written};
    if (!desc->path && !desc->write && !desc->memory)
        return NULL;
    if (desc->memory && out->written > desc->capacity)
        return cg_invalid("the index takes %" PRIu64 " bytes, but capacity is %" PRIu64
                          "; give more memory",
                          out->written, desc->capacity);
    out->progress = (cg_progress){desc->progress, desc->user_data, s->rows.count,
                                  cg_snapshot_schema(out->snapshot)->space_count};
    out->memory = desc->memory;
    out->write = desc->write;
    out->user_data = desc->user_data;
    if (desc->path)
        CG_TRY(open_file(s));
    CG_TRY(put_file(out));
    s->state.extent.fingerprint = out->fingerprint;
    return NULL;
}

// Changes that were appended to the old file meanwhile are acknowledged, so the new one needs them.
static cgrt_error *catch_up(saving *s)
{
    cg_snapshot *latest = cg_snapshot_take(s->index);
    cg_index_work work = cg_work_begin(s->stream);
    cg_new_record record;
    cgrt_error *error = cg_new_record_open(&record, &s->state, latest, &work);
    s->must_start_again = !record.is_possible;
    if (!error && record.is_possible)
        error = cg_new_record_append(&record, cg_file_descriptor(s->out.file), s->place->path,
                                     &s->state);
    cg_new_record_close(&record);
    error = cg_work_end(&work, error);
    cg_snapshot_release(latest);
    return error;
}

static cgrt_error *replace_in_turn(saving *s)
{
    const cg_file_state *later = NULL;
    CG_TRY(judge(s, &later));
    if (later && later->base_version > s->state.version)
        return NULL;
    if (later)
        CG_TRY(catch_up(s));
    if (s->must_start_again)
        return NULL;
    CG_TRY(cg_file_replace(s->out.file));
    cg_known_files_remember(s->files, s->entry, s->place, &s->state);
    s->entry = NULL;
    return NULL;
}

static cgrt_error *commit(saving *s)
{
    if (s->place->folder >= 0) {
        CG_TRY(cg_file_await_turn(s->out.file, &s->turn));
        CG_TRY(cg_known_files_enter(s->index, &s->files));
        cgrt_error *error = replace_in_turn(s);
        cg_known_files_leave(s->files);
        CG_TRY(error);
    }
    return cg_file_finish(s->out.file);
}

static cgrt_error *save_once(saving *s)
{
    if (s->desc->path)
        cg_changes_track(s->index);
    cg_snapshot *snapshot = cg_snapshot_take(s->index);
    cg_index_work work = cg_work_begin(s->stream);
    s->out = (cg_output){snapshot, .work = &work};
    cg_file_state_describe(&s->state, snapshot);
    s->state.base_version = snapshot->version;
    cgrt_error *error = cg_work_end(&work, write_snapshot(s));
    cg_output_close(&s->out);
    cg_row_list_close(&s->rows);
    cg_snapshot_release(snapshot);
    cg_maintain_after_reading(s->index, s->stream);
    if (!error && s->out.file)
        error = commit(s);
    cgrt_file_writer_destroy(s->out.file);
    free(s->entry);
    return error;
}

static cgrt_error *save_whole(cgrt_index *index, cgrt_stream *stream, const cgrt_save_desc *desc,
                              uint64_t *bytes)
{
    saving s;
    cgrt_error *error = NULL;
    do {
        s = (saving){index, stream, .desc = desc};
        error = save_once(&s);
    } while (!error && s.must_start_again);
    if (bytes && (!error || (desc->memory && s.state.extent.end > desc->capacity)))
        *bytes = s.state.extent.end;
    return error;
}

static cgrt_error *save_changes(cgrt_index *index, cgrt_stream *stream, const cgrt_save_desc *desc,
                                uint64_t *bytes)
{
    cg_append append = {0};
    CG_TRY(cg_append_changes(index, stream, desc, &append));
    cgrt_error *error = append.bytes ? NULL : save_whole(index, stream, desc, &append.bytes);
    // A disk with no room for a second file may still have room for a record.
    append.cannot_rewrite = append.claim && cgrt_error_get_code(error) == CGRT_ERROR_IO;
    if (append.cannot_rewrite)
        cg_log_and_drop(cg_append_changes(index, stream, desc, &append));
    if (append.claim)
        cg_known_files_end_rewrite(append.claim);
    if (!append.bytes)
        return error;
    cg_log_and_drop(error);
    if (bytes)
        *bytes = append.bytes;
    return NULL;
}

static cgrt_error *check_desc(const cgrt_index *index, const cgrt_save_desc *desc, bool tells_size)
{
    if (!!desc->path + !!desc->write + !!desc->memory > 1)
        return cg_invalid("set only one of path, write and memory");
    if (!desc->path && !desc->write && !desc->memory && !tells_size)
        return cg_invalid("set one of path, write and memory, or pass `bytes` to get the size");
    if (desc->flags && desc->flags != CGRT_SAVE_OVERWRITE && desc->flags != CGRT_SAVE_CHANGES)
        return cg_invalid("flags is %#" PRIx64 "; use 0, CGRT_SAVE_OVERWRITE or CGRT_SAVE_CHANGES",
                          desc->flags);
    if (desc->flags == CGRT_SAVE_CHANGES && !desc->path)
        return cg_invalid("changes are saved only to a path");
    return desc->memory
               ? cg_check_host_memory(index->context, "memory", desc->memory, desc->capacity)
               : NULL;
}

static cgrt_error *save(cgrt_index *index, cgrt_stream *stream, const cgrt_save_desc *theirs,
                        uint64_t *bytes)
{
    cgrt_save_desc desc;
    CG_TRY(cg_sized_read(&desc_layout, theirs, &desc));
    CG_TRY(check_desc(index, &desc, bytes != NULL));
    CG_TRY(cg_index_begin(index, stream));
    return (desc.flags == CGRT_SAVE_CHANGES ? save_changes : save_whole)(index, stream, &desc,
                                                                         bytes);
}

cgrt_error *cgrt_index_save_to(cgrt_index *index, cgrt_stream *stream, const cgrt_save_desc *desc,
                               uint64_t *bytes)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(index->context, save(index, stream, desc, bytes));
}

cgrt_error *cgrt_index_save(cgrt_index *index, cgrt_stream *stream, const char *path,
                            cgrt_progress_callback progress, void *user_data)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(path);
    cg_plain_progress plain = {progress, user_data};
    const cgrt_save_desc desc = {sizeof desc, path,
                                 .progress = progress ? cg_plain_progress_hook : NULL,
                                 .user_data = &plain};
    CG_RETURN_CALL(index->context, save(index, stream, &desc, NULL));
}
