// The index file, which docs/index-files.md describes. It holds no codes: they are made again on
// loading, so they can change without a new version.
#ifndef CG_INDEX_FILE_FORMAT_H
#define CG_INDEX_FILE_FORMAT_H

#include "core/checksum.h"
#include "index/file/plain_progress.h"
#include "index/transport.h"

#include <cgrt/index_file.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the file is read and written in place");

#define CG_INDEX_MAGIC "CGRTINDX"
enum { CG_FORMAT_VERSION = 2, CG_CHECKSUM_BYTES = sizeof(uint32_t) };

typedef struct cg_file_header {
    char magic[8];
    uint32_t version;
    // In version 1; later 0.
    uint32_t metric;
    union {
        struct {
            uint32_t storage;
            uint32_t dim;
        } first_version;
        uint64_t file_bytes;
    };
    uint64_t count;
    uint32_t reserved;
    uint32_t checksum;
} cg_file_header;

static inline uint32_t cg_header_checksum(const cg_file_header *header)
{
    return cg_crc32(0, header, offsetof(cg_file_header, checksum));
}

// A body of `length` bytes follows, and then the checksum of both.
typedef struct cg_section_head {
    char tag[4];
    // Which space or attribute it is about; otherwise 0.
    uint32_t number;
    uint64_t length;
} cg_section_head;

#define CG_TAG_SPACE "SPAC"
#define CG_TAG_ATTRIBUTE "ATTR"
#define CG_TAG_MARK "MARK"
#define CG_TAG_IDS "KEYS"
#define CG_TAG_OFFSETS "OFFS"
#define CG_TAG_VECTORS "VECS"
#define CG_TAG_VALUES "VALS"
// Optional, and before the ids. Each is written only where leaving it out would lose something.
#define CG_TAG_ON_HOST "host"
#define CG_TAG_NEXT_ID "next"

// The section ends with the name, so `name` is filled only that far.
typedef struct cg_space_record {
    uint32_t dim;
    uint32_t metric;
    uint32_t storage;
    uint32_t flags;
    char name[CGRT_INDEX_MAX_NAME + 1];
} cg_space_record;

// A file has no padding.
static inline uint64_t cg_file_vector_bytes(const cg_space_shape *shape)
{
    return (uint64_t)shape->dim * cg_traits_of(shape->storage).value_bytes;
}

typedef struct cg_progress {
    cgrt_progress_hook hook;
    void *user_data;
    uint64_t rows;
    uint32_t spaces;
} cg_progress;

// Each space counts as an equal share of the rows.
static inline cgrt_error *cg_progress_report(const cg_progress *progress, uint32_t space,
                                             uint64_t vectors_done, uint64_t vectors)
{
    if (!progress->rows)
        return NULL;
    uint64_t rows = progress->rows;
    if (vectors == rows)
        rows = vectors_done;
    else if (vectors_done < vectors)
        rows = (uint64_t)((double)vectors_done / (double)vectors * (double)rows);
    uint64_t done = (space * progress->rows + rows) / progress->spaces;
    return cg_report(progress->hook, progress->user_data, done, progress->rows);
}

#endif
