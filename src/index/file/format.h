// The index file, which docs/index-files.md describes. It holds no codes: they are made again on
// loading, so they can change without a new version.
#ifndef CG_INDEX_FILE_FORMAT_H
#define CG_INDEX_FILE_FORMAT_H

#include "core/checksum.h"
#include "index/file/plain_progress.h"
#include "index/schema.h"
#include "index/transport.h"

#include <cgrt/index_file.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the file is read and written in place");

#define CG_INDEX_MAGIC "CGRTINDX"
enum { CG_FORMAT_VERSION = 3, CG_CHECKSUM_BYTES = sizeof(uint32_t) };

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
        // Where the sections end, and the records begin.
        uint64_t base_bytes;
    };
    uint64_t count;
    // 0, or CG_RECORDS_FOLLOW, so that a reader of a stream knows whether to wait for more. It is
    // one byte, which no checksum covers, so that it can be set in place.
    uint8_t records_follow;
    uint8_t reserved[3];
    uint32_t checksum;
} cg_file_header;

#define CG_RECORDS_FOLLOW 0xFF

static inline uint32_t cg_header_checksum(cg_file_header header)
{
    header.records_follow = 0;
    return cg_crc32(0, &header, offsetof(cg_file_header, checksum));
}

// A fingerprint follows a file's contents, where inodes and times can repeat. It is the FNV-1a hash
// of the header, and of each section's and record's head and checksum. A CRC would not do: that of
// a header with its own CRC is always the same.
static inline uint64_t cg_fingerprint_add(uint64_t fingerprint, const void *bytes, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++)
        fingerprint = (fingerprint ^ ((const uint8_t *)bytes)[i]) * 0x100000001B3;
    return fingerprint;
}

static inline uint64_t cg_fingerprint_begin(cg_file_header header)
{
    header.records_follow = 0;
    return cg_fingerprint_add(0xCBF29CE484222325, &header, sizeof header);
}

// How far a file's contents go, and what they are.
typedef struct cg_file_extent {
    uint64_t fingerprint;
    uint64_t base_bytes;
    // Where the last whole record starts, or 0; and where that or the base ends.
    uint64_t last_record;
    uint64_t end;
} cg_file_extent;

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
// Optional, after a section of more than one block: its checksum so far after each block but the
// last. A part of the section can then be checked alone.
#define CG_TAG_SUMS "sums"
#define CG_SUMMED_BLOCK CG_MIB

static inline uint64_t cg_sum_count(uint64_t length)
{
    return length ? (length - 1) / CG_SUMMED_BLOCK : 0;
}

// A section ends with the name, so it holds these two only that far. A record holds them whole.
typedef struct cg_saved_space {
    uint32_t dim;
    uint32_t metric;
    uint32_t storage;
    uint32_t flags;
    char name[CGRT_INDEX_MAX_NAME + 1];
} cg_saved_space;

typedef struct cg_saved_attribute {
    // Since version 3.
    uint32_t type;
    char name[CGRT_INDEX_MAX_NAME + 1];
} cg_saved_attribute;

// A space's rows are an array of items: vectors without padding, or terms with their weights.
typedef struct cg_item_layout {
    uint64_t bytes;
    // Otherwise each row has one.
    bool has_offsets;
    uint64_t most_in_a_row;
} cg_item_layout;

static inline cg_item_layout cg_item_layout_of(const cg_schema *schema, uint32_t space)
{
    const cg_space_shape *shape = &schema->shapes[space];
    const uint64_t vector_bytes = (uint64_t)shape->dim * cg_traits_of(shape->storage).value_bytes;
    switch (cg_kind_of(schema, space)) {
    case CG_SPACE_DENSE:
        return (cg_item_layout){vector_bytes, cg_is_optional(schema, space), 1};
    case CG_SPACE_TOKENS:
        return (cg_item_layout){vector_bytes, true, CGRT_INDEX_MAX_TOKENS};
    case CG_SPACE_SPARSE:
        return (cg_item_layout){shape->row_bytes, true, CGRT_INDEX_MAX_TERMS};
    }
    __builtin_unreachable();
}

#define CG_TAG_RECORD "CHNG"
// Writer and reader both hold a record in memory.
#define CG_MOST_RECORD_BYTES CG_GIB

// A body of `length` bytes follows, and then the checksum of the body.
typedef struct cg_record_head {
    char tag[4];
    // Of the next two, so that a damaged length does not pass for a record that was cut short.
    uint32_t checksum;
    uint64_t length;
    // The fingerprint of all that comes before.
    uint64_t previous;
} cg_record_head;

static inline uint32_t cg_record_head_checksum(const cg_record_head *head)
{
    return cg_crc32(0, (const char *)head + offsetof(cg_record_head, length),
                    sizeof *head - offsetof(cg_record_head, length));
}

static inline uint64_t cg_fingerprint_after(const cg_record_head *head, uint32_t checksum)
{
    return cg_fingerprint_add(cg_fingerprint_add(head->previous, head, sizeof *head), &checksum,
                              sizeof checksum);
}

// The start of a record's body.
typedef struct cg_record_summary {
    // The index's, after the record.
    uint64_t count;
    uint64_t mark;
    uint64_t next_id;
    // How many of each follow.
    uint32_t new_spaces;
    uint32_t new_attributes;
    uint64_t removed;
    uint64_t written;
    uint64_t relabelled;
} cg_record_summary;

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
