// Writing a file that takes another's place all at once.
#ifndef CG_CORE_FILE_H
#define CG_CORE_FILE_H

#include "core/file_lock.h"

#include <cgrt/file_writer.h>

// The public calls, without their names in errors.
cgrt_error *cg_file_create(const char *path, cgrt_file_writer **writer);
cgrt_error *cg_file_append(cgrt_file_writer *writer, const void *bytes, uint64_t count);
cgrt_error *cg_file_commit(cgrt_file_writer *writer);

const cg_file_place *cg_file_place_of(const cgrt_file_writer *writer);

// Unless the file is written in place, it can be read through this.
int cg_file_descriptor(const cgrt_file_writer *writer);

// The steps of a commit, for a file that is not written in place. No other writer replaces the old
// file from the first until the last, so the caller can look at it, and leave the second out.
cgrt_error *cg_file_await_turn(cgrt_file_writer *writer, const cg_turn_request *request);
cgrt_error *cg_file_replace(cgrt_file_writer *writer);
cgrt_error *cg_file_finish(cgrt_file_writer *writer);

#endif
