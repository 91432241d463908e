// The inside of an index.
#ifndef CG_INDEX_INDEX_H
#define CG_INDEX_INDEX_H

#include "compute/kernel_call.h"
#include "index/id_map.h"

#include <cgrt/index.h>

// An array that grows in place, by backing more of its reserved addresses.
typedef struct cg_column {
    uint64_t address;
    uint64_t span;
    uint64_t backed;
    uint64_t lead_bytes;
    uint64_t row_bytes;
} cg_column;

enum { CG_COLUMN_IDS, CG_COLUMN_ROWS, CG_COLUMN_CODES, CG_COLUMN_TERMS, CG_COLUMNS };

struct cgrt_index {
    cgrt_context *context;
    cg_index_view view;
    uint64_t most_rows;

    // Searches hold it for reading while they enqueue; a write holds it until it is done.
    pthread_rwlock_t lock;
    cg_column columns[CG_COLUMNS];
    // Never lowered by a removal, since a captured search may be reading those rows.
    uint64_t backed_rows;
    cg_id_map map;
    // Rows added, replaced or removed since the mean was taken.
    uint64_t changes;

    // The streams that may still be searching.
    pthread_mutex_t readers_lock;
    struct cg_reader *readers;
};

cgrt_error *cg_index_open(cgrt_context *context, const cgrt_index_config *config,
                          cgrt_index **index);
cgrt_error *cg_index_write_info(const cgrt_index_info *ours, cgrt_index_info *theirs);

// Backs `rows` rows, or changes nothing. Shrinking is only for rows that were never searched.
cgrt_error *cg_index_resize(cgrt_index *index, uint64_t rows);

// With the lock held for reading, before a search is enqueued; a timeline mark must follow it.
cgrt_error *cg_index_note_reader(cgrt_index *index, cgrt_stream *stream);

// With the lock held for writing.
cgrt_error *cg_index_wait_for_readers(cgrt_index *index);

// Checks the stream of a synchronous call, and waits for its earlier work.
cgrt_error *cg_index_begin(const cgrt_index *index, cgrt_stream *stream);

cgrt_error *cg_check_k(uint64_t k);
cgrt_error *cg_check_metric(cgrt_metric metric);
cgrt_error *cg_check_host_ids(cgrt_context *context, const char *name, const uint64_t *ids,
                              uint64_t count);

// Rows of a caller's array as kernels can read them: in place, or copied into `buffer` with no
// padding.
cgrt_error *cg_reachable_rows(cgrt_stream *stream, const cg_array *array, uint64_t first,
                              uint64_t count, float *buffer, cg_operand *rows);

// Copies unpadded device rows into a caller's array, from row `first` on.
cgrt_error *cg_deliver_rows(cgrt_stream *stream, const float *rows, uint64_t first, uint64_t count,
                            const cg_array *array);

// cgrt_index_add, with rows numbered from `first_number` in its errors.
cgrt_error *cg_index_add(cgrt_index *index, cgrt_stream *stream, uint64_t count,
                         const uint64_t *ids, const void *vectors, uint64_t first_number);

#endif
