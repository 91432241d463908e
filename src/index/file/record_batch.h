// Applying many records as a few writes, so that a long run of small ones loads quickly.
#ifndef CG_INDEX_FILE_RECORD_BATCH_H
#define CG_INDEX_FILE_RECORD_BATCH_H

#include "index/file/contents.h"

// Where a record's arrays are in its body. They may have any alignment.
typedef struct cg_record_arrays {
    struct cg_record_arrays *older;
    char *body;
    cg_record_summary summary;
    const char *removed;
    const char *written;
    const char *relabelled;
    // One attribute's after another's.
    const char *written_values;
    const char *relabelled_values;
    struct {
        // NULL if each row has one item.
        const char *offsets;
        const char *items;
    } spaces[];
} cg_record_arrays;

typedef struct cg_record_batch {
    cg_writer *writer;
    // The parts take the written rows in turn. This counts them.
    const cgrt_load_desc *desc;
    uint64_t rows_dealt;
    // They all have the schema that the index has now.
    cg_record_arrays *newest;
    uint64_t bytes;
} cg_record_batch;

// Both leave the batch empty.
cgrt_error *cg_record_batch_apply(cg_record_batch *batch);
void cg_record_batch_clear(cg_record_batch *batch);

#endif
