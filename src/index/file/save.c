// Writing a snapshot as a file, front to back.
#include "index/file/format.h"
#include "index/file/known_files.h"
#include "index/reading.h"
#include "index/upkeep.h"

#include <stdlib.h>
#include <string.h>

#define BLOCK_BYTES (16 * CG_MIB)

static const cg_layout desc_layout = {"cgrt_save_desc", sizeof(cgrt_save_desc), NULL};

void cgrt_save_desc_init(cgrt_save_desc *desc, uint64_t size)
{
    cg_sized_init(&desc_layout, desc, size);
}

typedef struct saving {
    cgrt_save_desc desc;
    cg_progress progress;
    const cg_schema *schema;
    cg_snapshot *snapshot;
    cg_index_work work;
    cg_row_list rows;
    cg_vector_list vectors[CG_MAX_SPACES];
    cg_replacement to_path;
    char *block;

    // The header gives the file's size, so a first pass only counts the bytes.
    bool counting;
    uint64_t written;
    uint32_t checksum;
} saving;

static cgrt_error *put(saving *s, const void *bytes, uint64_t count)
{
    uint64_t offset = s->written;
    s->written += count;
    if (s->counting || !count)
        return NULL;
    s->checksum = cg_crc32(s->checksum, bytes, count);
    if (s->to_path.file)
        return cg_file_append(s->to_path.file, bytes, count);
    if (s->desc.memory) {
        memcpy((char *)s->desc.memory + offset, bytes, count);
        return NULL;
    }
    int32_t number = s->desc.write(bytes, count, s->desc.user_data);
    return number ? cg_error_errno(number, "the write callback failed") : NULL;
}

static cgrt_error *begin_section(saving *s, const char *tag, uint32_t number, uint64_t length)
{
    cg_section_head head = {.number = number, .length = length};
    memcpy(head.tag, tag, sizeof head.tag);
    s->checksum = 0;
    return put(s, &head, sizeof head);
}

static cgrt_error *end_section(saving *s)
{
    const uint32_t checksum = s->checksum;
    return put(s, &checksum, sizeof checksum);
}

static cgrt_error *put_section(saving *s, const char *tag, uint32_t number, const void *body,
                               uint64_t length)
{
    CG_TRY(begin_section(s, tag, number, length));
    CG_TRY(put(s, body, length));
    return end_section(s);
}

static cgrt_error *put_schema(saving *s)
{
    const cg_schema *schema = s->schema;
    for (uint32_t i = 0; i < schema->space_count; i++) {
        const cgrt_space_config *space = &schema->spaces[i];
        cg_space_record record = {(uint32_t)space->dim, space->metric, space->storage, space->flags,
                                  ""};
        size_t length = strlen(space->name);
        memcpy(record.name, space->name, length + 1);
        CG_TRY(put_section(s, CG_TAG_SPACE, i, &record, offsetof(cg_space_record, name) + length));
    }
    for (uint32_t i = 0; i < schema->attribute_count; i++)
        CG_TRY(put_section(s, CG_TAG_ATTRIBUTE, i, schema->attributes[i],
                           strlen(schema->attributes[i])));
    return NULL;
}

static cgrt_error *put_optional_sections(saving *s)
{
    for (uint32_t i = 0; i < s->schema->space_count; i++)
        if (s->schema->spaces[i].placement == CGRT_PLACEMENT_HOST)
            CG_TRY(put_section(s, CG_TAG_ON_HOST, i, NULL, 0));
    const uint64_t next_id = s->snapshot->next_id;
    for (uint64_t i = s->rows.count; i-- > 0;)
        if (s->rows.ids[i] + 1 == next_id)
            return NULL;
    return next_id ? put_section(s, CG_TAG_NEXT_ID, 0, &next_id, sizeof next_id) : NULL;
}

static cgrt_error *put_vectors(saving *s, uint32_t space)
{
    const cg_vector_list *list = &s->vectors[space];
    uint64_t stored_bytes = list->vectors.shape.row_bytes;
    uint64_t bytes = cg_file_vector_bytes(&list->vectors.shape);
    if (s->counting)
        return put(s, NULL, list->count * bytes);
    for (uint64_t first = 0; first < list->count; first += list->batch) {
        uint64_t count = cg_vector_list_batch(list, first);
        CG_TRY(cg_vectors_download(&s->work, &list->vectors, count,
                                   cg_vector_list_places(list, first), s->block));
        for (uint64_t i = 1; i < count && bytes < stored_bytes; i++)
            memmove(s->block + i * bytes, s->block + i * stored_bytes, bytes);
        CG_TRY(put(s, s->block, count * bytes));
        CG_TRY(cg_progress_report(&s->progress, space, first + count, list->count));
    }
    return list->count ? NULL : cg_progress_report(&s->progress, space, 0, 0);
}

static cgrt_error *put_space(saving *s, uint32_t space)
{
    const cg_vector_list *list = &s->vectors[space];
    if (list->tokens.offsets)
        CG_TRY(put_section(s, CG_TAG_OFFSETS, space, list->tokens.offsets,
                           (s->rows.count + 1) * sizeof(uint64_t)));
    CG_TRY(begin_section(s, CG_TAG_VECTORS, space,
                         list->count * cg_file_vector_bytes(&list->vectors.shape)));
    CG_TRY(put_vectors(s, space));
    return end_section(s);
}

static cgrt_error *put_attribute(saving *s, uint32_t attribute)
{
    const uint64_t batch = BLOCK_BYTES / sizeof(uint64_t);
    CG_TRY(begin_section(s, CG_TAG_VALUES, attribute, s->rows.count * sizeof(uint64_t)));
    for (uint64_t first = 0; first < s->rows.count; first += batch) {
        uint64_t count = cg_min(s->rows.count - first, batch);
        if (!s->counting)
            CG_TRY(cg_read_attribute(s->snapshot, &s->work, attribute, count, s->rows.slots + first,
                                     (uint64_t *)s->block));
        CG_TRY(put(s, s->block, count * sizeof(uint64_t)));
    }
    return end_section(s);
}

static cgrt_error *put_file(saving *s)
{
    cg_file_header header = {.magic = CG_INDEX_MAGIC,
                             .version = CG_FORMAT_VERSION,
                             .file_bytes = s->written,
                             .count = s->rows.count};
    header.checksum = cg_header_checksum(&header);
    s->written = 0;
    CG_TRY(put(s, &header, sizeof header));
    CG_TRY(put_schema(s));
    CG_TRY(put_optional_sections(s));
    CG_TRY(put_section(s, CG_TAG_MARK, 0, &s->snapshot->mark, sizeof s->snapshot->mark));
    CG_TRY(put_section(s, CG_TAG_IDS, 0, s->rows.ids, s->rows.count * sizeof(uint64_t)));
    for (uint32_t i = 0; i < s->schema->space_count; i++)
        CG_TRY(put_space(s, i));
    for (uint32_t i = 0; i < s->schema->attribute_count; i++)
        CG_TRY(put_attribute(s, i));
    return NULL;
}

static cgrt_error *open_file(saving *s)
{
    cg_replacement *save = &s->to_path;
    save->version = s->snapshot->version;
    save->overwrites = s->desc.flags & CGRT_SAVE_OVERWRITE;
    save->turn = (cg_turn_request){s->desc.progress, s->desc.user_data, .total = s->rows.count};
    CG_TRY(cg_file_create(s->desc.path, &save->file));
    return cg_replacement_check(save);
}

static cgrt_error *write_snapshot(saving *s, bool tells_size)
{
    bool has_types = false;
    for (uint32_t i = 0; i < s->schema->attribute_count; i++)
        has_types |= s->schema->attribute_types[i] != CGRT_ATTRIBUTE_UINT64;
    if (has_types || s->schema->optional_spaces)
        return cg_error(CGRT_ERROR_UNSUPPORTED,
                        "a file cannot hold optional spaces or typed attributes");
    CG_TRY(cg_row_list_open(&s->rows, s->snapshot));
    uint64_t block_bytes = (s->rows.count + 1) * sizeof(uint64_t);
    for (uint32_t i = 0; i < s->schema->space_count; i++) {
        cg_vector_list *list = &s->vectors[i];
        CG_TRY(cg_vector_list_open(list, s->snapshot, &s->work, i, s->rows.count, s->rows.slots));
        list->batch = cg_min(list->batch, BLOCK_BYTES / list->vectors.shape.row_bytes);
        block_bytes = cg_max(block_bytes, list->count * list->vectors.shape.row_bytes);
    }
    s->counting = true;
    CG_TRY(put_file(s));
    if (!s->desc.path && !s->desc.write && (!s->desc.memory || s->written > s->desc.capacity))
        return tells_size ? NULL
                          : cg_invalid("the index takes %" PRIu64 " bytes, but capacity is %" PRIu64
                                       "; give more memory, or pass `bytes` to get the size",
                                       s->written, s->desc.capacity);
    s->counting = false;
    s->progress.rows = s->rows.count;
    s->progress.spaces = s->schema->space_count;
    s->block = malloc(cg_min(block_bytes, BLOCK_BYTES));
    if (!s->block)
        return cg_error_no_host_memory();
    if (s->desc.path)
        CG_TRY(open_file(s));
    return put_file(s);
}

static cgrt_error *save(cgrt_index *index, cgrt_stream *stream, const cgrt_save_desc *desc,
                        uint64_t *bytes)
{
    saving s = {.to_path.index = index};
    CG_TRY(cg_sized_read(&desc_layout, desc, &s.desc));
    if (!!s.desc.path + !!s.desc.write + !!s.desc.memory > 1)
        return cg_invalid("set only one of path, write and memory");
    if (!s.desc.path && !s.desc.write && !s.desc.memory && !bytes)
        return cg_invalid("set one of path, write and memory, or pass `bytes` to get the size");
    if (s.desc.flags & ~(uint64_t)CGRT_SAVE_OVERWRITE)
        return cg_invalid("flags is %#" PRIx64 "; use 0 or CGRT_SAVE_OVERWRITE", s.desc.flags);
    if (s.desc.memory)
        CG_TRY(cg_check_host_memory(index->context, "memory", s.desc.memory, s.desc.capacity));
    CG_TRY(cg_index_begin(index, stream));
    s.progress = (cg_progress){s.desc.progress, .user_data = s.desc.user_data};
    s.snapshot = cg_snapshot_take(index);
    s.schema = s.snapshot->schema;
    s.work = cg_work_begin(stream);
    cgrt_error *error = cg_work_end(&s.work, write_snapshot(&s, bytes != NULL));
    cg_snapshot_release(s.snapshot);
    cg_maintain_after_reading(index, stream);
    if (!error && s.to_path.file)
        error = cg_replacement_commit(&s.to_path);
    if (!error && bytes)
        *bytes = s.written;
    cgrt_file_writer_destroy(s.to_path.file);
    for (uint32_t i = 0; i < CG_MAX_SPACES; i++)
        cg_vector_list_close(&s.vectors[i]);
    cg_row_list_close(&s.rows);
    free(s.block);
    return error;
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
