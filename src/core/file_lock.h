// The turn that every writer of a file takes to replace it.
#ifndef CG_CORE_FILE_LOCK_H
#define CG_CORE_FILE_LOCK_H

#include "core/file_place.h"

#include <cgrt/file_lock.h>

typedef struct cg_turn_request {
    // NULL, or told that all of `total` is done for as long as the wait lasts.
    cgrt_progress_hook waiting;
    void *user_data;
    uint64_t total;
    // Otherwise a file system without locks is no error.
    bool needs_lock;
} cg_turn_request;

// Uses this process's lock on the place if there is one, and otherwise waits for a lock of its own.
cgrt_error *cg_file_turn_begin(const cg_file_place *place, const cg_turn_request *request,
                               cgrt_file_lock **turn);

// Renames the file `from`, which is open as `descriptor`, to the place. It is locked before anyone
// can see it there. Returns 0 or an errno value.
int cg_file_turn_rename(cgrt_file_lock *turn, const char *from, int descriptor);

// Takes NULL.
void cg_file_turn_end(cgrt_file_lock *turn);

#endif
