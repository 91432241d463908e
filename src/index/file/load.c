// Reading a saved index, or a part of one, as one write into an empty index, and then its records.
// Inspecting a file takes the same way, with no index to write to.
#include "index/changes.h"
#include "index/file/known_files.h"
#include "index/file/names.h"
#include "index/file/replay.h"
#include "index/terms.h"
#include "index/upkeep.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const cgrt_load_desc defaults = {.parts = 1, .placement = CGRT_PLACEMENT_SAVED};
static const cg_layout desc_layout = {"cgrt_load_desc", sizeof defaults, &defaults};

void cgrt_load_desc_init(cgrt_load_desc *desc, uint64_t size)
{
    cg_sized_init(&desc_layout, desc, size);
}

typedef struct loading {
    cgrt_load_desc desc;
    cg_progress progress;
    cg_sections file;
    cg_file_place source;

    cg_saved_schema saved;
    cg_schema *schema;
    // Only its count, mark and next id are used.
    cg_record_summary summary;

    // The part's.
    uint64_t first_row;
    uint64_t rows;
    uint64_t *ids;
    // One more than the rows: a space's offsets, or an attribute's values.
    uint64_t *numbers;
    // NULL while inspecting.
    cg_write *write;
} loading;

static bool has_sections(const loading *l)
{
    return l->file.header.version > 1;
}

static cgrt_error *as_damage(loading *l, cgrt_error *error)
{
    if (!cg_means_damage(error))
        return error;
    cgrt_error *damage = cg_section_refuse(&l->file, cgrt_error_get_message(error));
    cgrt_error_destroy(error);
    return damage;
}

// Reads a whole section that ends with a name, into zeroed memory.
static cgrt_error *read_named(loading *l, const char *tag, uint32_t number, void *body,
                              uint64_t name_at)
{
    cg_sections *file = &l->file;
    CG_TRY(cg_section_expect(file, tag, number, name_at, name_at + CGRT_INDEX_MAX_NAME));
    CG_TRY(cg_section_read(file, body, file->head.length));
    if (name_at + strlen((const char *)body + name_at) != file->head.length)
        return cg_section_refuse(file, "a name holds a zero byte");
    return cg_sections_next(file);
}

static cgrt_error *read_attribute_name(loading *l, uint32_t number)
{
    cg_saved_attribute *attribute = &l->saved.attributes[number];
    return l->file.header.version < 3 ? read_named(l, CG_TAG_ATTRIBUTE, number, attribute->name, 0)
                                      : read_named(l, CG_TAG_ATTRIBUTE, number, attribute,
                                                   offsetof(cg_saved_attribute, name));
}

static cgrt_error *read_names(loading *l)
{
    cg_sections *file = &l->file;
    cg_saved_schema *saved = &l->saved;
    char *names[CG_MAX_SPACES + CG_MAX_ATTRIBUTES];
    for (uint32_t i = 0; i < CG_MAX_SPACES && (!i || cg_section_is(file, CG_TAG_SPACE)); i++) {
        CG_TRY(read_named(l, CG_TAG_SPACE, i, &saved->spaces[i], offsetof(cg_saved_space, name)));
        names[saved->space_count++] = saved->spaces[i].name;
    }
    for (uint32_t i = 0; i < CG_MAX_ATTRIBUTES && cg_section_is(file, CG_TAG_ATTRIBUTE); i++) {
        CG_TRY(read_attribute_name(l, i));
        names[saved->space_count + saved->attribute_count++] = saved->attributes[i].name;
    }
    cg_repair_names(names, saved->space_count);
    cg_repair_names(names + saved->space_count, saved->attribute_count);
    CG_TRY(cg_section_expect(file, CG_TAG_MARK, 0, sizeof(uint64_t), sizeof(uint64_t)));
    CG_TRY(cg_section_read(file, &l->summary.mark, sizeof(uint64_t)));
    return cg_sections_next(file);
}

static cgrt_error *read_schema(loading *l)
{
    const cg_file_header *header = &l->file.header;
    cg_saved_schema *saved = &l->saved;
    if (has_sections(l))
        CG_TRY(read_names(l));
    else
        saved->spaces[saved->space_count++] = (cg_saved_space){
            header->first_version.dim, header->metric, header->first_version.storage, 0, ""};
    for (uint32_t i = 0; i < saved->space_count; i++)
        saved->placements[i] = l->file.is_on_host[i] ? CGRT_PLACEMENT_HOST : CGRT_PLACEMENT_DEVICE;
    CG_TRY(as_damage(l, cg_saved_schema_add(saved, &l->desc, &l->schema)));
    uint64_t least_row_bytes = (1 + (uint64_t)saved->attribute_count) * sizeof(uint64_t);
    for (uint32_t i = 0; i < saved->space_count; i++) {
        const cg_item_layout items = cg_item_layout_of(l->schema, i);
        least_row_bytes += items.has_offsets ? sizeof(uint64_t) : items.bytes;
    }
    if (header->count * least_row_bytes > l->file.extent.base_bytes)
        return cg_input_damaged(&l->file.input, "it is too short for its rows");
    return NULL;
}

static cgrt_error *check_placed_spaces(const loading *l)
{
    for (uint64_t i = 0; i < l->desc.placement_count; i++)
        CG_TRY(cg_find_space(l->schema, l->desc.placed_spaces[i], &(uint32_t){0}));
    return NULL;
}

// Goes to the part's slice of an array of `count` items, from item `first` on.
static cgrt_error *enter_array(loading *l, const char *tag, uint32_t number, uint64_t count,
                               uint64_t item_bytes, uint64_t first)
{
    if (has_sections(l))
        CG_TRY(cg_section_expect(&l->file, tag, number, count * item_bytes, count * item_bytes));
    return cg_section_skip(&l->file, first * item_bytes);
}

static cgrt_error *read_numbers(loading *l, const char *tag, uint32_t number, uint64_t *numbers)
{
    uint64_t count = l->file.header.count;
    CG_TRY(enter_array(l, tag, number, count, sizeof *numbers, l->first_row));
    CG_TRY(cg_section_read(&l->file, numbers, l->rows * sizeof *numbers));
    return has_sections(l)
               ? cg_sections_next(&l->file)
               : cg_section_skip(&l->file, (count - l->first_row - l->rows) * sizeof *numbers);
}

// Gives the number of items in the whole file. The first offset is also the last of the part
// before.
static cgrt_error *read_offsets(loading *l, uint32_t space, const cg_item_layout *items,
                                uint64_t *count)
{
    cg_sections *file = &l->file;
    uint64_t *offsets = l->numbers;
    CG_TRY(enter_array(l, CG_TAG_OFFSETS, space, file->header.count + 1, sizeof *offsets,
                       l->first_row));
    CG_TRY(cg_section_read(file, offsets, (l->rows + 1) * sizeof *offsets));
    CG_TRY(cg_sections_next(file));
    if (!cg_section_is(file, CG_TAG_VECTORS))
        return cg_section_unexpected(file);
    *count = file->head.length / items->bytes;
    bool is_last = l->first_row + l->rows == file->header.count;
    bool fit = (l->first_row || !offsets[0]) &&
               (is_last ? offsets[l->rows] == *count : offsets[l->rows] <= *count) &&
               cg_offsets_fit(offsets, l->rows, items);
    return fit ? NULL : cg_input_damaged(&file->input, "its token offsets are out of range");
}

// Where the space's vectors can be read straight to, or NULL. An empty index gives its slots out in
// order, so its column is the file's array, unless it is padded.
static char *column_to_read_into(const loading *l, uint32_t space)
{
    if (!l->write || cg_item_layout_of(l->schema, space).has_offsets)
        return NULL;
    const cg_vectors vectors = cg_space_vectors(&l->write->table->spaces[space]);
    bool fits = vectors.home == CG_ROWS_ON_DEVICE && vectors.shape.ld == vectors.shape.dim;
    return fits ? vectors.rows : NULL;
}

// The workers wait for each other after a batch, so it is large where it needs no buffer.
static uint64_t batch_size(const loading *l, const cg_space_shape *shape, const char *column)
{
    return column && !l->desc.read ? cg_min(256 * CG_MIB / shape->row_bytes, CG_LIST_BATCH)
                                   : cg_vector_batch(shape);
}

// Vectors that are in place already are stored onto themselves, which checks them.
static cgrt_error *read_batch(loading *l, uint32_t space, char *column, uint64_t first,
                              uint64_t count)
{
    const cg_space_shape *shape = &l->schema->shapes[space];
    uint64_t bytes = count * cg_item_layout_of(l->schema, space).bytes;
    if (!l->write)
        return cg_section_skip(&l->file, bytes);
    void *buffer = column ? column + first * shape->row_bytes : NULL;
    if (!column)
        CG_TRY(cg_work_buffer(l->write->work, CG_FOR_VALUES, bytes, &buffer));
    CG_TRY(cg_section_upload(&l->file, l->write->work, buffer, bytes));
    return cg_write_vectors(l->write, first, count,
                            (cg_source){buffer, shape->dim, shape->storage});
}

static cgrt_error *read_terms(void *argument, uint64_t first, uint64_t count, cg_term *terms)
{
    loading *l = argument;
    CG_TRY(cg_section_read(&l->file, terms, count * sizeof *terms));
    return cg_progress_report(&l->progress, l->write->space, first + count,
                              l->numbers[l->rows] - l->numbers[0]);
}

static cgrt_error *read_items(loading *l, uint32_t space, uint64_t count)
{
    if (l->write && cg_kind_of(l->schema, space) == CG_SPACE_SPARSE)
        return as_damage(l, cg_write_terms(l->write, read_terms, l));
    char *column = column_to_read_into(l, space);
    const uint64_t batch = batch_size(l, &l->schema->shapes[space], column);
    for (uint64_t first = 0; first < count; first += batch) {
        CG_TRY(read_batch(l, space, column, first, cg_min(count - first, batch)));
        CG_TRY(cg_progress_report(&l->progress, space, cg_min(first + batch, count), count));
    }
    return NULL;
}

static cgrt_error *read_space(loading *l, uint32_t space)
{
    const cg_item_layout items = cg_item_layout_of(l->schema, space);
    uint64_t in_file = l->file.header.count;
    uint64_t start = l->first_row;
    uint64_t count = l->rows;
    if (items.has_offsets) {
        CG_TRY(read_offsets(l, space, &items, &in_file));
        start = l->numbers[0];
        count = l->numbers[l->rows] - start;
    }
    CG_TRY(enter_array(l, CG_TAG_VECTORS, space, in_file, items.bytes, start));
    if (l->write)
        CG_TRY(cg_open_saved_space(l->write, space, l->numbers));
    CG_TRY(read_items(l, space, count));
    if (!count)
        CG_TRY(cg_progress_report(&l->progress, space, 0, 0));
    CG_TRY(cg_sections_next(&l->file));
    return l->write ? as_damage(l, cg_write_close_space(l->write)) : NULL;
}

static cgrt_error *read_rows(loading *l)
{
    uint64_t count = l->file.header.count;
    l->first_row = count * l->desc.part / l->desc.parts;
    l->progress.rows = l->rows = count * (l->desc.part + 1) / l->desc.parts - l->first_row;
    l->progress.spaces = l->schema->space_count;
    l->ids = calloc(2 * l->rows + 1, sizeof *l->ids);
    if (!l->ids)
        return cg_error_no_host_memory();
    l->numbers = l->ids + l->rows;
    CG_TRY(read_numbers(l, CG_TAG_IDS, 0, l->ids));
    for (uint64_t row = 0; row < l->rows; row++)
        l->file.next_id = cg_max(l->file.next_id, l->ids[row] + 1);
    if (l->write) {
        l->write->count = l->rows;
        l->write->ids = l->ids;
        l->write->given_spaces = l->write->given_attributes = UINT32_MAX;
        l->write->first_number = l->first_row;
        l->write->mark = l->summary.mark;
        l->write->next_id = l->file.next_id;
        CG_TRY(as_damage(l, cg_write_place(l->write)));
    }
    for (uint32_t i = 0; i < l->schema->space_count; i++)
        CG_TRY(read_space(l, i));
    for (uint32_t i = 0; i < l->schema->attribute_count; i++) {
        CG_TRY(read_numbers(l, CG_TAG_VALUES, i, l->numbers));
        if (l->write)
            CG_TRY(as_damage(l, cg_write_attribute(l->write, i, l->numbers)));
    }
    l->summary.count = count;
    l->summary.next_id = l->file.next_id;
    return l->file.head.tag[0] ? cg_section_unexpected(&l->file) : NULL;
}

static cgrt_error *read_records(loading *l, cg_writer *writer)
{
    return cg_replay_records(&l->file, &l->progress, writer, &l->schema, &l->summary);
}

// Encoding comes after all the rows are read, so the count stands still.
static bool may_go_on(uint64_t done, uint64_t total, void *argument)
{
    (void)done;
    (void)total;
    const cg_progress *progress = argument;
    return progress->hook(progress->rows, progress->rows, progress->user_data);
}

static cgrt_error *fill_index(loading *l, cgrt_stream *stream, cgrt_index **index)
{
    cgrt_index_schema schema = {.struct_size = sizeof schema};
    CG_TRY(cg_schema_describe(l->schema, &schema));
    CG_TRY(cg_index_open(stream->context, &schema, index));
    cg_writer writer;
    CG_TRY(cg_writer_enter(&writer, *index, stream));
    writer.work.defers_training = true;
    cg_write write = cg_write_begin(&writer);
    l->write = &write;
    cgrt_error *error = read_rows(l);
    l->write = NULL;
    if (l->progress.hook)
        writer.work.pace = (cg_pace){may_go_on, &l->progress, .total = l->rows, .stages = 1};
    error = error ? cg_write_end(&write, error) : as_damage(l, cg_write_end(&write, NULL));
    writer.work.pace = (cg_pace){0};
    if (!error) {
        cg_maintain(&writer, 0);
        error = read_records(l, &writer);
    }
    return cg_writer_leave(&writer, error);
}

static cgrt_error *note_source(const loading *l, cgrt_index *index)
{
    const cg_sections *file = &l->file;
    cg_file_state state = {file->extent,
                           .is_old = file->header.version<3, .has_other_parts = l->desc.parts> 1 &&
                                     (l->rows < file->header.count || file->extent.last_record),
                           .has_unknown_section = file->has_unknown_section,
                           .announces_records = file->header.records_follow};
    cg_changes_track(index);
    cg_snapshot *snapshot = cg_snapshot_take(index);
    cg_file_state_describe(&state, snapshot);
    cg_snapshot_release(snapshot);
    cg_known_files *files = NULL;
    cg_known_file *entry = NULL;
    CG_TRY(cg_known_files_enter(index, &files));
    cgrt_error *error = cg_known_file_make(&l->source, &entry);
    if (!error)
        cg_known_files_remember(files, entry, &l->source, &state);
    cg_known_files_leave(files);
    return error;
}

// A file can be open without being anywhere, such as another process's deleted one.
static cgrt_error *find_source(loading *l)
{
    cgrt_error *error = cg_file_place_open(&l->source, l->desc.path);
    if (cgrt_error_get_native_code(error) != ENOENT && cgrt_error_get_native_code(error) != EACCES)
        return error;
    cg_log_and_drop(error);
    return NULL;
}

// With no stream, it only inspects. Either way `l` is then to be closed.
static cgrt_error *read_file(loading *l, cgrt_stream *stream, cgrt_index **index)
{
    l->progress.hook = l->desc.progress;
    l->progress.user_data = l->desc.user_data;
    l->source.folder = -1;
    CG_TRY(cg_sections_open(&l->file, &l->desc));
    if (stream && l->desc.path)
        CG_TRY(find_source(l));
    CG_TRY(read_schema(l));
    if (!stream) {
        CG_TRY(read_rows(l));
        return read_records(l, NULL);
    }
    // A record may add the space.
    if (!l->file.header.records_follow &&
        (l->desc.read || l->file.input.size == l->file.extent.end))
        CG_TRY(check_placed_spaces(l));
    CG_TRY(fill_index(l, stream, index));
    CG_TRY(check_placed_spaces(l));
    return l->source.folder < 0 ? NULL : note_source(l, *index);
}

// Each part shares one term with either neighbour, so all cancel if all have read the same state.
static uint32_t residue_of(const loading *l)
{
    const uint64_t fingerprint = l->file.extent.fingerprint;
    return (uint32_t)(cg_mix(fingerprint + l->desc.part) ^
                      cg_mix(fingerprint + (l->desc.part + 1) % l->desc.parts));
}

static void close_loading(loading *l)
{
    cg_input_close(&l->file.input);
    cg_file_place_close(&l->source);
    cg_saved_schema_free(l->schema);
    free(l->ids);
}

static cgrt_error *check_placement(cgrt_placement placement)
{
    return placement == CGRT_PLACEMENT_SAVED ? NULL : cg_check_placement(placement);
}

static cgrt_error *check_placements(const cgrt_load_desc *desc)
{
    if (desc->placement_count > CGRT_INDEX_MAX_SPACES)
        return cg_invalid("placement_count is %" PRIu64 "; an index has %d spaces at most",
                          desc->placement_count, CGRT_INDEX_MAX_SPACES);
    if (desc->placement_count && (!desc->placed_spaces || !desc->placements))
        return cg_invalid("placed_spaces or placements is NULL");
    for (uint64_t i = 0; i < desc->placement_count; i++) {
        if (!desc->placed_spaces[i])
            return cg_invalid("placed_spaces[%" PRIu64 "] is NULL; the unnamed space is \"\"", i);
        for (uint64_t earlier = 0; earlier < i; earlier++)
            if (strcmp(desc->placed_spaces[earlier], desc->placed_spaces[i]) == 0)
                return cg_invalid("the space \"%.80s\" is placed twice", desc->placed_spaces[i]);
        CG_TRY(check_placement(desc->placements[i]));
    }
    return check_placement(desc->placement);
}

static cgrt_error *check_desc(cgrt_stream *stream, const cgrt_load_desc *desc)
{
    if (!!desc->path + !!desc->read + !!desc->memory != 1)
        return cg_invalid("set exactly one of path, read and memory");
    if (desc->part >= desc->parts || desc->parts > CGRT_INDEX_MAX_ROWS)
        return cg_invalid("there is no part %" PRIu64 " of %" PRIu64
                          "; parts count from 0, and there are 2^31 at most",
                          desc->part, desc->parts);
    if (desc->flags)
        return cg_invalid("flags is %#x, but loading has none", desc->flags);
    CG_TRY(check_placements(desc));
    if (desc->memory)
        CG_TRY(cg_check_host_memory(stream->context, "memory", desc->memory, desc->bytes));
    return cg_stream_refuse_capture(stream, "loading");
}

static cgrt_error *load(cgrt_stream *stream, const cgrt_load_desc *desc, uint32_t *residue,
                        cgrt_index **index)
{
    loading l = {0};
    CG_TRY(cg_sized_read(&desc_layout, desc, &l.desc));
    CG_TRY(check_desc(stream, &l.desc));
    cgrt_index *made = NULL;
    cgrt_error *error = read_file(&l, stream, &made);
    close_loading(&l);
    if (error) {
        cgrt_index_destroy(made);
        return error;
    }
    if (residue)
        *residue = residue_of(&l);
    if (l.desc.route)
        *l.desc.route = l.file.input.route;
    *index = made;
    return NULL;
}

cgrt_error *cgrt_index_load_from(cgrt_stream *stream, const cgrt_load_desc *desc, uint32_t *residue,
                                 cgrt_index **index)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_REQUIRE(index);
    CG_RETURN_CALL(stream->context, load(stream, desc, residue, index));
}

static cgrt_load_desc part_of(const char *path, uint64_t part, uint64_t parts,
                              cg_plain_progress *progress)
{
    cgrt_load_desc desc;
    cgrt_load_desc_init(&desc, sizeof desc);
    desc.path = path;
    desc.part = part;
    desc.parts = parts;
    desc.progress = progress->callback ? cg_plain_progress_hook : NULL;
    desc.user_data = progress;
    return desc;
}

cgrt_error *cgrt_index_load(cgrt_stream *stream, const char *path, cgrt_progress_callback progress,
                            void *user_data, cgrt_index **index)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(path);
    CG_REQUIRE(index);
    const cgrt_load_desc desc = part_of(path, 0, 1, &(cg_plain_progress){progress, user_data});
    CG_RETURN_CALL(stream->context, load(stream, &desc, NULL, index));
}

cgrt_error *cgrt_index_load_part(cgrt_stream *stream, const char *path, uint64_t part,
                                 uint64_t parts, cgrt_progress_callback progress, void *user_data,
                                 uint32_t *residue, cgrt_index **index)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(path);
    CG_REQUIRE(index);
    const cgrt_load_desc desc =
        part_of(path, part, parts, &(cg_plain_progress){progress, user_data});
    CG_RETURN_CALL(stream->context, load(stream, &desc, residue, index));
}

cgrt_error *cgrt_index_inspect(const char *path, cgrt_progress_callback progress, void *user_data,
                               cgrt_index_info *info)
{
    CG_REQUIRE(path);
    CG_REQUIRE(info);
    loading l = {.desc = part_of(path, 0, 1, &(cg_plain_progress){progress, user_data})};
    cgrt_error *error = read_file(&l, NULL, NULL);
    const cg_saved_space *first = l.saved.spaces;
    if (!error)
        error = cg_index_write_info(
            &(cgrt_index_info){.count = l.summary.count,
                               .dim = first->dim,
                               .bytes = l.file.extent.end,
                               .metric = first->metric,
                               .storage = first->storage,
                               .next_id = cg_max(l.file.next_id, l.summary.next_id)},
            info);
    close_loading(&l);
    return cg_result_in(error, __func__);
}
