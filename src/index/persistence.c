// The index file, whose format is in docs/search.md. It holds only ids and rows: the codes are made
// again on loading, so they can change without a new version.
#include "core/file.h"
#include "cpu/elements.h"
#include "index/index.h"

#include <stdlib.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the file is read and written in place");

#define BATCH_BYTES (16 * CG_MIB)
enum { FORMAT_VERSION = 1 };
static const char MAGIC[8] = {'C', 'G', 'R', 'T', 'I', 'N', 'D', 'X'};

typedef struct file_header {
    char magic[8];
    uint32_t version;
    uint32_t metric;
    uint32_t storage;
    uint32_t dim;
    uint64_t count;
    uint32_t reserved;
    uint32_t checksum;
} file_header;

typedef struct transfer {
    cg_file file;
    file_header header;
    cgrt_progress_callback progress;
    void *user_data;
    cgrt_stream *stream;
    cgrt_index *index;
    uint64_t *ids;
    cgrt_error *refusal;
    // One batch of rows, as fp32 and as stored.
    float *values;
    char *stored;
} transfer;

static uint64_t row_bytes(const file_header *header)
{
    return (uint64_t)header->dim * (header->storage == CGRT_DTYPE_F16 ? 2 : 4);
}

static uint32_t header_checksum(const file_header *header)
{
    return cg_crc32(0, header, offsetof(file_header, checksum));
}

static cgrt_error *for_each_batch(transfer *t,
                                  cgrt_error *(*handle)(transfer *t, uint64_t first, uint64_t rows))
{
    uint64_t padded_bytes = cg_round_up(t->header.dim, CG_ROW_ALIGNMENT) * sizeof(float);
    uint64_t batch = cg_max(cg_min(BATCH_BYTES / padded_bytes, t->header.count), 1);
    t->values = malloc(batch * padded_bytes);
    t->stored = malloc(batch * padded_bytes);
    if (!t->values || !t->stored)
        return cg_error_no_host_memory();
    for (uint64_t first = 0; first < t->header.count; first += batch) {
        uint64_t rows = cg_min(t->header.count - first, batch);
        CG_TRY(handle(t, first, rows));
        if (t->progress)
            t->progress(first + rows, t->header.count, t->user_data);
    }
    return NULL;
}

static cgrt_error *finish(transfer *t, cgrt_error *error)
{
    cg_file_close(&t->file);
    cgrt_error_destroy(t->refusal);
    free(t->ids);
    free(t->values);
    free(t->stored);
    return error;
}

static cgrt_error *write_rows(transfer *t, uint64_t first, uint64_t rows)
{
    const cg_column *column = &t->index->columns[CG_COLUMN_ROWS];
    uint64_t bytes = row_bytes(&t->header);
    CG_TRY(cg_copy(t->stream, t->stored, cg_pointer(column->address + first * column->row_bytes),
                   rows * column->row_bytes, true));
    for (uint64_t i = 1; i < rows && bytes < column->row_bytes; i++)
        memmove(t->stored + i * bytes, t->stored + i * column->row_bytes, bytes);
    return cg_file_write(&t->file, t->stored, rows * bytes);
}

static cgrt_error *write_contents(transfer *t)
{
    const cgrt_index *index = t->index;
    t->header = (file_header){.version = FORMAT_VERSION,
                              .metric = index->view.metric,
                              .storage = index->view.half ? CGRT_DTYPE_F16 : CGRT_DTYPE_F32,
                              .dim = index->view.dim,
                              .count = index->map.count};
    memcpy(t->header.magic, MAGIC, sizeof MAGIC);
    t->header.checksum = header_checksum(&t->header);
    CG_TRY(cg_file_write(&t->file, &t->header, sizeof t->header));
    CG_TRY(cg_file_write(&t->file, index->map.ids, index->map.count * sizeof(uint64_t)));
    CG_TRY(for_each_batch(t, write_rows));
    uint32_t checksum = t->file.checksum;
    return cg_file_write(&t->file, &checksum, sizeof checksum);
}

static cgrt_error *save(transfer t, const char *path)
{
    CG_TRY(cg_index_begin(t.index, t.stream));
    cgrt_error *error = cg_file_create(&t.file, path);
    if (!error) {
        pthread_rwlock_rdlock(&t.index->lock);
        error = write_contents(&t);
        pthread_rwlock_unlock(&t.index->lock);
    }
    return finish(&t, error ? error : cg_file_commit(&t.file));
}

cgrt_error *cgrt_index_save(cgrt_index *index, cgrt_stream *stream, const char *path,
                            cgrt_progress_callback progress, void *user_data)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(path);
    CG_RETURN_CALL(index->context, save((transfer){.progress = progress,
                                                   .user_data = user_data,
                                                   .stream = stream,
                                                   .index = index},
                                        path));
}

static cgrt_error *damaged(const transfer *t, const char *how)
{
    return cg_error(CGRT_ERROR_IO, "%s is damaged: %s", t->file.path, how);
}

// Nothing is allocated for a count that the file's size does not bear out.
static cgrt_error *read_header(transfer *t, const char *path)
{
    const file_header *header = &t->header;
    CG_TRY(cg_file_open(&t->file, path));
    CG_TRY(cg_file_read(&t->file, &t->header, cg_min(t->file.size, sizeof *header)));
    if (memcmp(header->magic, MAGIC, sizeof MAGIC) != 0)
        return cg_error(CGRT_ERROR_IO, "%s is not a cgrt index", path);
    if (header->version > FORMAT_VERSION)
        return cg_error(
            CGRT_ERROR_UNSUPPORTED,
            "%s has format version %u, but cgrt %s reads up to version %d; upgrade the library",
            path, header->version, cgrt_version(), FORMAT_VERSION);
    if (t->file.size < sizeof *header + sizeof(uint32_t))
        return damaged(t, "it is truncated");
    if (header->checksum != header_checksum(header))
        return damaged(t, "its header's checksum does not match");
    if (!header->version || header->metric > CGRT_METRIC_L2 || header->storage > CGRT_DTYPE_F16 ||
        header->dim < 1 || header->dim > CGRT_INDEX_MAX_DIM ||
        header->count > CGRT_INDEX_MAX_ROWS || header->reserved)
        return damaged(t, "its header is out of range");
    uint64_t size =
        sizeof *header + header->count * (sizeof(uint64_t) + row_bytes(header)) + sizeof(uint32_t);
    return size == t->file.size
               ? NULL
               : damaged(t, size > t->file.size ? "it is truncated"
                                                : "it is longer than its header says");
}

// A row that the index refuses is reported only if the checksum does not explain it.
static cgrt_error *read_rows(transfer *t, uint64_t first, uint64_t rows)
{
    CG_TRY(cg_file_read(&t->file, t->stored, rows * row_bytes(&t->header)));
    if (!t->index || t->refusal)
        return NULL;
    bool half = t->header.storage == CGRT_DTYPE_F16;
    for (uint64_t i = 0; half && i < rows * t->header.dim; i++)
        t->values[i] = cg_element_get(t->stored, i, CGRT_DTYPE_F16);
    cgrt_error *error = cg_index_add(t->index, t->stream, rows, t->ids + first,
                                     half ? t->values : (void *)t->stored, first);
    if (cgrt_error_get_code(error) != CGRT_ERROR_INVALID_ARGUMENT)
        return error;
    t->refusal = error;
    return NULL;
}

static cgrt_error *read_contents(transfer *t)
{
    t->ids = malloc((t->header.count + 1) * sizeof *t->ids);
    if (!t->ids)
        return cg_error_no_host_memory();
    CG_TRY(cg_file_read(&t->file, t->ids, t->header.count * sizeof *t->ids));
    CG_TRY(for_each_batch(t, read_rows));
    uint32_t computed = t->file.checksum;
    uint32_t recorded = 0;
    CG_TRY(cg_file_read(&t->file, &recorded, sizeof recorded));
    if (recorded != computed)
        return damaged(t, "its checksum does not match");
    return t->refusal ? damaged(t, cgrt_error_get_message(t->refusal)) : NULL;
}

static cgrt_error *load(transfer t, const char *path, cgrt_index **index)
{
    CG_TRY(cg_stream_refuse_capture(t.stream, "loading"));
    cgrt_error *error = read_header(&t, path);
    if (!error)
        error = cg_index_open(t.stream->context,
                              &(cgrt_index_config){sizeof(cgrt_index_config), t.header.dim,
                                                   t.header.metric, t.header.storage},
                              &t.index);
    if (!error)
        error = cg_index_resize(t.index, t.header.count);
    if (!error)
        error = read_contents(&t);
    if (error)
        cgrt_index_destroy(t.index);
    else
        *index = t.index;
    return finish(&t, error);
}

cgrt_error *cgrt_index_load(cgrt_stream *stream, const char *path, cgrt_progress_callback progress,
                            void *user_data, cgrt_index **index)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(path);
    CG_REQUIRE(index);
    CG_RETURN_CALL(stream->context,
                   load((transfer){.progress = progress, .user_data = user_data, .stream = stream},
                        path, index));
}

cgrt_error *cgrt_index_inspect(const char *path, cgrt_progress_callback progress, void *user_data,
                               cgrt_index_info *info)
{
    CG_REQUIRE(path);
    CG_REQUIRE(info);
    transfer t = {.progress = progress, .user_data = user_data};
    cgrt_error *error = read_header(&t, path);
    if (!error)
        error = read_contents(&t);
    if (!error)
        error = cg_index_write_info(&(cgrt_index_info){0, t.header.count, t.header.dim, t.file.size,
                                                       t.header.metric, t.header.storage},
                                    info);
    return cg_result_in(finish(&t, error), __func__);
}
