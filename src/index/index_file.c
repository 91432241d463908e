// Checking an index file without loading it.
#include "index/index_file.h"

#include <stdlib.h>
#include <string.h>

cgrt_error *cg_index_file_damaged(const cg_file *file, const char *how)
{
    return cg_error(CGRT_ERROR_IO, "%s is damaged: %s", file->path, how);
}

// Nothing is allocated for a count that the file's size does not bear out.
cgrt_error *cg_index_file_open(cg_file *file, const char *path, cg_file_header *header)
{
    *header = (cg_file_header){0};
    CG_TRY(cg_file_open(file, path));
    CG_TRY(cg_file_read(file, header, cg_min(file->size, sizeof *header)));
    if (memcmp(header->magic, CG_INDEX_MAGIC, sizeof header->magic) != 0)
        return cg_error(CGRT_ERROR_IO, "%s is not a cgrt index", path);
    if (header->version > CG_FORMAT_VERSION)
        return cg_error(
            CGRT_ERROR_UNSUPPORTED,
            "%s has format version %u, but cgrt %s reads up to version %d; upgrade the library",
            path, header->version, cgrt_version(), CG_FORMAT_VERSION);
    if (file->size < sizeof *header + sizeof(uint32_t))
        return cg_index_file_damaged(file, "it is truncated");
    if (header->checksum != cg_header_checksum(header))
        return cg_index_file_damaged(file, "its header's checksum does not match");
    if (!header->version || header->metric > CGRT_METRIC_L2 || header->storage > CGRT_DTYPE_F16 ||
        header->dim < 1 || header->dim > CGRT_INDEX_MAX_DIM ||
        header->count > CGRT_INDEX_MAX_ROWS || header->reserved)
        return cg_index_file_damaged(file, "its header is out of range");
    uint64_t size = sizeof *header +
                    header->count * (sizeof(uint64_t) + cg_file_row_bytes(header)) +
                    sizeof(uint32_t);
    if (size == file->size)
        return NULL;
    return cg_index_file_damaged(file, size > file->size ? "it is truncated"
                                                         : "it is longer than its header says");
}

// The checksum does not care which bytes are ids, so each row is read with one id's worth.
static cgrt_error *verify(cg_file *file, const cg_file_header *header, cg_progress progress)
{
    uint64_t batch = cg_file_batch(header);
    uint64_t row_bytes = sizeof(uint64_t) + cg_file_row_bytes(header);
    void *block = malloc(batch * row_bytes);
    cgrt_error *error = block ? NULL : cg_error_no_host_memory();
    for (uint64_t first = 0; first < header->count && !error; first += batch) {
        uint64_t rows = cg_min(header->count - first, batch);
        error = cg_file_read(file, block, rows * row_bytes);
        cg_report(progress, first + rows, header->count);
    }
    free(block);
    CG_TRY(error);
    uint32_t computed = file->checksum;
    uint32_t recorded = 0;
    CG_TRY(cg_file_read(file, &recorded, sizeof recorded));
    return recorded == computed ? NULL : cg_index_file_damaged(file, "its checksum does not match");
}

cgrt_error *cgrt_index_inspect(const char *path, cgrt_progress_callback progress, void *user_data,
                               cgrt_index_info *info)
{
    CG_REQUIRE(path);
    CG_REQUIRE(info);
    cg_file file;
    cg_file_header header;
    cgrt_error *error = cg_index_file_open(&file, path, &header);
    if (!error)
        error = verify(&file, &header, (cg_progress){progress, user_data});
    if (!error)
        error = cg_index_write_info(&(cgrt_index_info){0, header.count, header.dim, file.size,
                                                       header.metric, header.storage},
                                    info);
    cg_file_close(&file);
    return cg_result_in(error, __func__);
}
