/* Replacing a file all at once, as an index's save does. */
#ifndef CGRT_FILE_WRITER_H
#define CGRT_FILE_WRITER_H

#include <cgrt/base.h>

CGRT_BEGIN_DECLS

/** A new file that nobody sees until it is committed. One thread may use it at a time. */
typedef struct cgrt_file_writer cgrt_file_writer;

/**
 * Begins a file that will take the place of `path`, with the old one's owner and permissions. A
 * symbolic link is written through. A pipe, a device or /dev/fd/N is written in place instead.
 * Fails with CGRT_ERROR_IO, and names a way out, for a file that is read-only or cannot be replaced
 * atomically.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_file_writer_create(const char *path,
                                                           cgrt_file_writer **writer);

/** Adds `count` bytes of host memory at the end. After a failure, the file cannot be committed. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_file_writer_append(cgrt_file_writer *writer,
                                                           const void *bytes, uint64_t count);

/**
 * Waits while another process has a cgrt_file_lock on the file, and puts the new one in place,
 * durably. A failure or a kill before that leaves the old file. If only the folder's sync fails,
 * the error says that the new file is in place.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_file_writer_commit(cgrt_file_writer *writer);

/** Discards the file unless it was committed. Takes NULL. */
CGRT_API void cgrt_file_writer_destroy(cgrt_file_writer *writer);

CGRT_END_DECLS

#endif
