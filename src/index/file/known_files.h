// The files that an index was loaded from or saved to, and what each held then. A save must not
// change one that holds anything else by now.
#ifndef CG_INDEX_FILE_KNOWN_FILES_H
#define CG_INDEX_FILE_KNOWN_FILES_H

#include "index/file/format.h"
#include "index/file/input.h"
#include "index/snapshot.h"

typedef struct cg_known_files cg_known_files;
typedef struct cg_known_file cg_known_file;

typedef struct cg_file_state {
    cg_file_extent extent;
    // Of the snapshot that the file holds.
    uint64_t version;
    uint64_t mark;
    uint64_t next_id;
    uint32_t space_count;
    uint32_t attribute_count;
    // The version that its sections hold; 0 after a load.
    uint64_t base_version;
    // After a rewrite has failed: the size up to which the next one waits.
    uint64_t tolerated_bytes;
    // Its format is older than records are.
    bool is_old;
    // The file holds more than was loaded from it.
    bool has_other_parts;
    bool has_unknown_section;
    // This index has synced both the file and its name. Another writer may have died before that.
    bool is_synced;
    // Its header is known to say that records follow.
    bool announces_records;
} cg_file_state;

void cg_file_state_describe(cg_file_state *state, const cg_snapshot *snapshot);

// Refuses to save that version of `saved` to a known file, if that would lose something.
cgrt_error *cg_file_state_check(const cg_file_state *known, cg_input *file, const cgrt_index *saved,
                                uint64_t version);

// A thread stays inside from checking a file until it has remembered its change, so that none takes
// another's save for a stranger's. The next three calls are made inside.
cgrt_error *cg_known_files_enter(cgrt_index *index, cg_known_files **files);
void cg_known_files_leave(cg_known_files *files);

// Gives NULL for a file that is not known.
const cg_file_state *cg_known_files_find(const cg_known_files *files, const cg_file_place *place);

// Two steps, so that nothing can fail once the file has changed. Remember `file`, or free() it.
cgrt_error *cg_known_file_make(const cg_file_place *place, cg_known_file **file);
void cg_known_files_remember(cg_known_files *files, cg_known_file *file, const cg_file_place *place,
                             const cg_file_state *state);

// One thread at a time rewrites a file to be rid of its records, while the others go on appending.
bool cg_known_files_claim_rewrite(cg_known_files *files);
void cg_known_files_end_rewrite(cg_known_files *files);

// Takes NULL.
void cg_known_files_free(cg_known_files *files);

#endif
