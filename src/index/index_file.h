// The index file, whose format is in docs/search.md. It holds only ids and rows: the codes are made
// again on loading, so they can change without a new version.
#ifndef CG_INDEX_INDEX_FILE_H
#define CG_INDEX_INDEX_FILE_H

#include "core/checksum.h"
#include "core/file.h"
#include "index/index.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the file is read and written in place");

#define CG_INDEX_MAGIC "CGRTINDX"
enum { CG_FORMAT_VERSION = 1 };

typedef struct cg_file_header {
    char magic[8];
    uint32_t version;
    uint32_t metric;
    uint32_t storage;
    uint32_t dim;
    uint64_t count;
    uint32_t reserved;
    uint32_t checksum;
} cg_file_header;

typedef struct cg_progress {
    cgrt_progress_callback callback;
    void *user_data;
} cg_progress;

static inline void cg_report(cg_progress progress, uint64_t done, uint64_t total)
{
    if (progress.callback)
        progress.callback(done, total, progress.user_data);
}

static inline uint64_t cg_file_row_bytes(const cg_file_header *header)
{
    return (uint64_t)header->dim * (header->storage == CGRT_DTYPE_F16 ? 2 : 4);
}

// The most that a row takes in the file, in the index or as fp32.
static inline uint64_t cg_file_widest_row(const cg_file_header *header)
{
    return cg_round_up(header->dim, CG_ROW_ALIGNMENT) * sizeof(float);
}

// How many rows to handle at a time; at least 1.
static inline uint64_t cg_file_batch(const cg_file_header *header)
{
    return cg_max(cg_min(16 * CG_MIB / cg_file_widest_row(header), header->count), 1);
}

static inline uint32_t cg_header_checksum(const cg_file_header *header)
{
    return cg_crc32(0, header, offsetof(cg_file_header, checksum));
}

// Opens the file, which the caller closes in any case, and reads and checks its header.
cgrt_error *cg_index_file_open(cg_file *file, const char *path, cg_file_header *header);
cgrt_error *cg_index_file_damaged(const cg_file *file, const char *how);

#endif
