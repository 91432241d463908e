// Writing an index file.
#include "index/index_file.h"

#include <stdlib.h>
#include <string.h>

typedef struct saving {
    cgrt_index *index;
    cgrt_stream *stream;
    cg_progress progress;
    cg_file file;
    char *block;
} saving;

static cgrt_error *write_rows(saving *s, uint64_t first, uint64_t rows, uint64_t row_bytes)
{
    const cg_column *column = &s->index->columns[CG_COLUMN_ROWS];
    CG_TRY(cg_copy(s->stream, s->block, cg_pointer(column->address + first * column->row_bytes),
                   rows * column->row_bytes, true));
    for (uint64_t i = 1; i < rows && row_bytes < column->row_bytes; i++)
        memmove(s->block + i * row_bytes, s->block + i * column->row_bytes, row_bytes);
    return cg_file_write(&s->file, s->block, rows * row_bytes);
}

static cgrt_error *write_contents(saving *s)
{
    const cgrt_index *index = s->index;
    cg_file_header header = {.magic = CG_INDEX_MAGIC,
                             .version = CG_FORMAT_VERSION,
                             .metric = index->view.metric,
                             .storage = index->view.half ? CGRT_DTYPE_F16 : CGRT_DTYPE_F32,
                             .dim = index->view.dim,
                             .count = index->map.count};
    header.checksum = cg_header_checksum(&header);
    uint64_t batch = cg_file_batch(&header);
    s->block = malloc(batch * cg_file_widest_row(&header));
    if (!s->block)
        return cg_error_no_host_memory();
    CG_TRY(cg_file_write(&s->file, &header, sizeof header));
    CG_TRY(cg_file_write(&s->file, index->map.ids, header.count * sizeof(uint64_t)));
    for (uint64_t first = 0; first < header.count; first += batch) {
        uint64_t rows = cg_min(header.count - first, batch);
        CG_TRY(write_rows(s, first, rows, cg_file_row_bytes(&header)));
        cg_report(s->progress, first + rows, header.count);
    }
    uint32_t checksum = s->file.checksum;
    return cg_file_write(&s->file, &checksum, sizeof checksum);
}

static cgrt_error *save(saving s, const char *path)
{
    CG_TRY(cg_index_begin(s.index, s.stream));
    cgrt_error *error = cg_file_create(&s.file, path);
    if (!error) {
        pthread_rwlock_rdlock(&s.index->lock);
        error = write_contents(&s);
        pthread_rwlock_unlock(&s.index->lock);
    }
    if (!error)
        error = cg_file_commit(&s.file);
    cg_file_close(&s.file);
    free(s.block);
    return error;
}

cgrt_error *cgrt_index_save(cgrt_index *index, cgrt_stream *stream, const char *path,
                            cgrt_progress_callback progress, void *user_data)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(path);
    CG_RETURN_CALL(index->context,
                   save((saving){index, stream, .progress = {progress, user_data}}, path));
}
