// The files that an index was loaded from or saved to, and what each held then. A save must not
// replace one that holds anything else by now.
#ifndef CG_INDEX_FILE_KNOWN_FILES_H
#define CG_INDEX_FILE_KNOWN_FILES_H

#include "core/file.h"

typedef struct cg_known_files cg_known_files;

typedef struct cg_file_state {
    uint64_t fingerprint;
    // The index's, when it was saved; 0 for a load.
    uint64_t version;
    // The file holds more than was loaded from it.
    bool has_other_parts;
    bool has_unknown_section;
} cg_file_state;

// For an index that no other thread has yet.
cgrt_error *cg_known_files_add_source(cgrt_index *index, const cg_file_place *place,
                                      const cg_file_state *state);

typedef struct cg_replacement {
    // The live index or a snapshot of it.
    cgrt_index *index;
    uint64_t version;
    bool overwrites;
    cgrt_file_writer *file;
    cg_turn_request turn;
} cg_replacement;

// Comes first. Refuses, before anything is written, what the commit would refuse now.
cgrt_error *cg_replacement_check(cg_replacement *save);

// Checks and replaces the file in one turn.
cgrt_error *cg_replacement_commit(const cg_replacement *save);

// Takes NULL.
void cg_known_files_free(cg_known_files *files);

#endif
