// Makes a progress hook of the short calls' callback. It needs only the public API.
#ifndef CG_INDEX_FILE_PLAIN_PROGRESS_H
#define CG_INDEX_FILE_PLAIN_PROGRESS_H

#include <cgrt/index.h>

// The hook's data.
typedef struct cg_plain_progress {
    cgrt_progress_callback callback;
    void *user_data;
} cg_plain_progress;

static inline bool cg_plain_progress_hook(uint64_t done, uint64_t total, void *data)
{
    const cg_plain_progress *progress = data;
    progress->callback(done, total, progress->user_data);
    return true;
}

#endif
