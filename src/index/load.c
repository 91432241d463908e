// Reading an index file, or a part of one. A ring fetches the next batch of rows while this one is
// checked and added.
#include "buffer/ring.h"
#include "cpu/elements.h"
#include "index/index_file.h"

#include <stdlib.h>

typedef struct loading {
    cgrt_stream *stream;
    cg_progress progress;
    uint64_t part;
    uint64_t parts;

    cg_file file;
    cg_file_header header;
    uint64_t first_row;
    uint64_t rows;
    uint64_t batch;
    // The part's ids, two batches as stored, and one as fp32.
    char *memory;
    uint64_t block_offsets[3];
    cgrt_buffer *buffer;
    cgrt_file *source;
    cgrt_ring *ring;
    // The read in flight.
    uint64_t memory_offset, file_offset, bytes;

    uint32_t residue;
    cgrt_error *refusal;
    cgrt_index *index;
} loading;

// The failure is the load's, and not that of a call that the user never made.
#define TRY_INNER(call) CG_TRY(cg_result_unnamed(call))

static cgrt_error *start_read(loading *l, uint64_t memory_offset, uint64_t file_offset,
                              uint64_t bytes)
{
    l->memory_offset = memory_offset;
    l->file_offset = file_offset;
    l->bytes = bytes;
    TRY_INNER(cgrt_ring_read(l->ring, l->buffer, memory_offset, l->source, file_offset, bytes, 0));
    return cg_result_unnamed(cgrt_ring_submit(l->ring));
}

static cgrt_error *await_read(loading *l)
{
    cgrt_completion done;
    uint64_t count = 0;
    TRY_INNER(cgrt_ring_wait(l->ring, 1, 1, CGRT_NO_TIMEOUT, sizeof done, &done, &count));
    if (done.error_number)
        return cg_error_errno(done.error_number, "%s", l->file.path);
    return done.bytes == l->bytes ? NULL : cg_index_file_damaged(&l->file, "it is truncated");
}

static cgrt_error *start_batch(loading *l, uint64_t first)
{
    uint64_t row_bytes = cg_file_row_bytes(&l->header);
    uint64_t rows_at = sizeof l->header + l->header.count * sizeof(uint64_t);
    return start_read(l, l->block_offsets[first / l->batch % 2],
                      rows_at + (l->first_row + first) * row_bytes,
                      cg_min(l->rows - first, l->batch) * row_bytes);
}

static void count_bytes(loading *l, const void *bytes, uint64_t file_offset, uint64_t count)
{
    l->residue ^= cg_crc32_share(cg_crc32_in_parallel(l->stream->context->workers, bytes, count),
                                 l->file.size - sizeof(uint32_t) - file_offset - count);
}

// Ends the read in flight, and starts that of the batch at `next`, if there is one.
static cgrt_error *advance(loading *l, uint64_t next, const void **bytes)
{
    CG_TRY(await_read(l));
    uint64_t file_offset = l->file_offset;
    uint64_t count = l->bytes;
    *bytes = l->memory + l->memory_offset;
    if (next < l->rows)
        CG_TRY(start_batch(l, next));
    count_bytes(l, *bytes, file_offset, count);
    return NULL;
}

// A row that the index refuses is reported only if the checksum does not explain it.
static cgrt_error *add_batch(loading *l, const void *ids, const void *stored, uint64_t first,
                             uint64_t rows)
{
    float *values = (float *)(l->memory + l->block_offsets[2]);
    bool half = l->header.storage == CGRT_DTYPE_F16;
    for (uint64_t i = 0; half && i < rows * l->header.dim; i++)
        values[i] = cg_element_get(stored, i, CGRT_DTYPE_F16);
    cgrt_error *error = cg_index_add(l->index, l->stream, rows, (const uint64_t *)ids + first,
                                     half ? values : stored, l->first_row + first);
    if (cgrt_error_get_code(error) != CGRT_ERROR_INVALID_ARGUMENT)
        return error;
    l->refusal = error;
    return NULL;
}

static cgrt_error *read_contents(loading *l)
{
    const void *ids = NULL;
    CG_TRY(start_read(l, 0, sizeof l->header + l->first_row * sizeof(uint64_t),
                      l->rows * sizeof(uint64_t)));
    CG_TRY(advance(l, 0, &ids));
    for (uint64_t first = 0; first < l->rows; first += l->batch) {
        uint64_t rows = cg_min(l->rows - first, l->batch);
        const void *stored = NULL;
        CG_TRY(advance(l, first + rows, &stored));
        if (!l->refusal)
            CG_TRY(add_batch(l, ids, stored, first, rows));
        cg_report(l->progress, first + rows, l->rows);
    }
    if (l->part > 0)
        return NULL;
    count_bytes(l, &l->header, 0, sizeof l->header);
    CG_TRY(start_read(l, 0, l->file.size - sizeof l->residue, sizeof l->residue));
    CG_TRY(await_read(l));
    l->residue ^= *(const uint32_t *)l->memory;
    return NULL;
}

static cgrt_error *prepare(loading *l)
{
    cgrt_context *context = l->stream->context;
    const cg_file_header *header = &l->header;
    l->first_row = header->count * l->part / l->parts;
    l->rows = header->count * (l->part + 1) / l->parts - l->first_row;
    l->batch = cg_file_batch(header);
    const cgrt_index_config config = {sizeof config, header->dim, header->metric, header->storage};
    CG_TRY(cg_index_open(context, &config, &l->index));
    CG_TRY(cg_index_resize(l->index, l->rows));
    uint64_t bytes = 0;
    cg_place(&bytes, l->rows * sizeof(uint64_t));
    for (unsigned i = 0; i < CG_COUNT(l->block_offsets); i++)
        l->block_offsets[i] = cg_place(&bytes, l->batch * cg_file_widest_row(header));
    l->memory = malloc(bytes);
    if (!l->memory)
        return cg_error_no_host_memory();
    CG_TRY(cg_buffer_wrap(context, l->memory, bytes, &l->buffer));
    TRY_INNER(cgrt_file_wrap(l->file.descriptor, 0, &l->source));
    return cg_result_unnamed(cgrt_ring_create(context, NULL, &l->ring));
}

static cgrt_error *read_file(loading *l, const char *path)
{
    CG_TRY(cg_index_file_open(&l->file, path, &l->header));
    CG_TRY(prepare(l));
    CG_TRY(read_contents(l));
    if (l->parts == 1 && l->residue)
        return cg_index_file_damaged(&l->file, "its checksum does not match");
    return l->refusal ? cg_index_file_damaged(&l->file, cgrt_error_get_message(l->refusal)) : NULL;
}

static cgrt_error *load(loading l, const char *path, uint32_t *residue, cgrt_index **index)
{
    if (l.part >= l.parts || l.parts > CGRT_INDEX_MAX_ROWS)
        return cg_invalid("there is no part %" PRIu64 " of %" PRIu64
                          "; parts count from 0, and there are 2^31 at most",
                          l.part, l.parts);
    CG_TRY(cg_stream_refuse_capture(l.stream, "loading"));
    cgrt_error *error = read_file(&l, path);
    cgrt_ring_destroy(l.ring);
    cgrt_file_destroy(l.source);
    cgrt_buffer_destroy(l.buffer);
    cg_file_close(&l.file);
    cgrt_error_destroy(l.refusal);
    free(l.memory);
    if (error) {
        cgrt_index_destroy(l.index);
        return error;
    }
    *residue = l.residue;
    *index = l.index;
    return NULL;
}

cgrt_error *cgrt_index_load(cgrt_stream *stream, const char *path, cgrt_progress_callback progress,
                            void *user_data, cgrt_index **index)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(path);
    CG_REQUIRE(index);
    const loading whole = {stream, {progress, user_data}, .parts = 1};
    uint32_t residue = 0;
    CG_RETURN_CALL(stream->context, load(whole, path, &residue, index));
}

cgrt_error *cgrt_index_load_part(cgrt_stream *stream, const char *path, uint64_t part,
                                 uint64_t parts, cgrt_progress_callback progress, void *user_data,
                                 uint32_t *residue, cgrt_index **index)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(path);
    CG_REQUIRE(residue);
    CG_REQUIRE(index);
    const loading one = {stream, {progress, user_data}, .part = part, .parts = parts};
    CG_RETURN_CALL(stream->context, load(one, path, residue, index));
}
