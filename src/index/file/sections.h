// Walking through a saved index's sections, and checking them. A version 1 file counts as one
// section, whose head is the file's header.
#ifndef CG_INDEX_FILE_SECTIONS_H
#define CG_INDEX_FILE_SECTIONS_H

#include "index/file/format.h"
#include "index/file/input.h"

typedef struct cg_sections {
    cg_input input;
    cg_file_header header;
    // Of what has been read.
    cg_file_extent extent;

    // What the optional sections so far have said.
    bool is_on_host[CG_MAX_SPACES];
    uint64_t next_id;
    bool has_unknown_section;
    bool has_reached_ids;

    // Its tag is all zeros past the last section.
    cg_section_head head;
    uint64_t offset;
    uint64_t body_end;
    // Of the section up to `offset`.
    uint32_t checksum;
    // A part jumps over the blocks that it does not need, if the section's sums follow it.
    bool may_jump;
} cg_sections;

// Reads and checks the header, and enters the first section. Close the input in any case.
cgrt_error *cg_sections_open(cg_sections *file, const cgrt_load_desc *desc);

// Checks the rest of this section, and enters the next one that is not optional.
cgrt_error *cg_sections_next(cg_sections *file);

bool cg_section_is(const cg_sections *file, const char *tag);

// For a section that is not the one that must come here.
CG_NONNULL_RESULT cgrt_error *cg_section_unexpected(cg_sections *file);

// Refuses any other section than this one, with a body of `least` to `most` bytes.
cgrt_error *cg_section_expect(cg_sections *file, const char *tag, uint32_t number, uint64_t least,
                              uint64_t most);

// Each goes on through the body.
cgrt_error *cg_section_read(cg_sections *file, void *bytes, uint64_t count);
cgrt_error *cg_section_upload(cg_sections *file, cg_index_work *work, void *device, uint64_t count);
cgrt_error *cg_section_skip(cg_sections *file, uint64_t count);

// The error for contents that make no sense: that of the checksum, if it explains them.
CG_NONNULL_RESULT cgrt_error *cg_section_refuse(cg_sections *file, const char *how);

// The fingerprint of any file's first `base_bytes`, from two small reads for each section.
cgrt_error *cg_sections_fingerprint(cg_input *input, uint64_t base_bytes, uint64_t *fingerprint);

#endif
