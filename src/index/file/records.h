// Finding the records that follow a file's sections, and telling a torn one from a damaged one.
#ifndef CG_INDEX_FILE_RECORDS_H
#define CG_INDEX_FILE_RECORDS_H

#include "index/file/format.h"
#include "index/file/input.h"

typedef enum cg_record_state {
    CG_RECORD_WHOLE,
    // The file ends here, or with a record whose writing never finished.
    CG_RECORD_ABSENT,
    CG_RECORD_DAMAGED
} cg_record_state;

typedef struct cg_record {
    cg_record_state state;
    // The caller frees it in any case.
    char *body;
    uint64_t length;
} cg_record;

// Reads what comes after `extent`, and extends that over a whole record.
cgrt_error *cg_record_read(cg_input *input, cg_file_extent *extent, cg_record *record);

// Whether a file holds just what `extent` describes, but for a torn record.
cgrt_error *cg_file_matches(cg_input *input, const cg_file_extent *extent, bool *matches);

#endif
