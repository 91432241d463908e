/* Taking turns to change a file. */
#ifndef CGRT_FILE_LOCK_H
#define CGRT_FILE_LOCK_H

#include <cgrt/index.h>

CGRT_BEGIN_DECLS

/** The turn to change one file, such as for a load, some writes and a save. */
typedef struct cgrt_file_lock cgrt_file_lock;

/**
 * Waits until no process or thread has a lock on `path`, which need not exist, and takes it.
 *
 * Other processes' saves to that file then wait. This process's saves go through, from any thread,
 * and the lock stays on the new file. Loads never wait. A forked child does not hold the lock.
 *
 * `waiting`, which may be NULL, is called with 0 of 0 during the wait, and can cancel it. A
 * read-only file, or a file system without locks, gives CGRT_ERROR_IO. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_file_lock_create(const char *path,
                                                         cgrt_progress_hook waiting,
                                                         void *user_data, cgrt_file_lock **lock);

/** Ends the turn, as the end of the process also does. Any thread may call it. Takes NULL. */
CGRT_API void cgrt_file_lock_destroy(cgrt_file_lock *lock);

CGRT_END_DECLS

#endif
