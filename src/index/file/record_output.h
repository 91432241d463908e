// Making a record of what has changed since a file was written, and adding it to that file.
#ifndef CG_INDEX_FILE_RECORD_OUTPUT_H
#define CG_INDEX_FILE_RECORD_OUTPUT_H

#include "index/changes.h"
#include "index/file/known_files.h"
#include "index/file/output.h"

typedef struct cg_new_record {
    cg_file_state before;
    cg_changes changes;
    cg_output out;
    // Otherwise the changes are too old or too large, and the file must be rewritten.
    bool is_possible;
    // What it adds to the file; 0 if nothing has changed.
    uint64_t bytes;
} cg_new_record;

// Only measures it. It is to be closed in any case.
cgrt_error *cg_new_record_open(cg_new_record *record, const cg_file_state *before,
                               const cg_snapshot *snapshot, cg_index_work *work);
void cg_new_record_close(cg_new_record *record);

// Writes it where `before` ends, and syncs. After a failure, the file holds what it did.
cgrt_error *cg_new_record_append(cg_new_record *record, int descriptor, const char *path,
                                 cg_file_state *after);

#endif
