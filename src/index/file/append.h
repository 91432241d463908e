// Saving only what has changed, where the file allows that.
#ifndef CG_INDEX_FILE_APPEND_H
#define CG_INDEX_FILE_APPEND_H

#include "index/file/known_files.h"

typedef struct cg_append {
    // The file's size, or 0 if the caller must save the whole index instead.
    uint64_t bytes;
    // If set, the caller has the claim to rewrite, and ends it after that save.
    cg_known_files *claim;
    // Set by a caller whose rewrite has failed, and who asks again.
    bool cannot_rewrite;
} cg_append;

cgrt_error *cg_append_changes(cgrt_index *index, cgrt_stream *stream, const cgrt_save_desc *desc,
                              cg_append *append);

#endif
