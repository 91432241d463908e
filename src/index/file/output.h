// Putting a snapshot's rows out front to back, as a file's sections or as a record's arrays.
#ifndef CG_INDEX_FILE_OUTPUT_H
#define CG_INDEX_FILE_OUTPUT_H

#include "core/file.h"
#include "index/file/format.h"
#include "index/reading.h"

// A size comes before what it measures, so a first pass, with no destination, only counts.
typedef struct cg_output {
    const cg_snapshot *snapshot;
    cg_index_work *work;
    cg_progress progress;
    // A section is then just its body.
    bool is_record;

    // One of these, or none.
    cgrt_file_writer *file;
    char *memory;
    cgrt_write_callback write;
    void *user_data;

    const cg_row_list *rows;
    cg_vector_list vectors[CG_MAX_SPACES];
    char *block;
    uint64_t block_bytes;

    uint64_t written;
    uint64_t fingerprint;
    // Of the section that is being put. Only one of several blocks has `sums`.
    uint32_t checksum;
    uint64_t length;
    uint64_t body_done;
    uint32_t *sums;
} cg_output;

// Finds the vectors of the rows that are to be put. The output is to be closed in any case.
cgrt_error *cg_output_open(cg_output *out, const cg_row_list *rows);
void cg_output_close(cg_output *out);

cgrt_error *cg_put(cg_output *out, const void *bytes, uint64_t count);
cgrt_error *cg_put_section(cg_output *out, const char *tag, uint32_t number, const void *body,
                           uint64_t length);

// The ids, vectors and attributes of the output's rows.
cgrt_error *cg_put_rows(cg_output *out);

// The attributes of any rows.
cgrt_error *cg_put_attributes(cg_output *out, const cg_row_list *rows);

cg_saved_space cg_saved_space_of(const cg_schema *schema, uint32_t space);
cg_saved_attribute cg_saved_attribute_of(const cg_schema *schema, uint32_t attribute);

#endif
