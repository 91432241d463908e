// Files that are read or written front to back, with a running checksum.
#ifndef CG_CORE_FILE_H
#define CG_CORE_FILE_H

#include <cgrt/base.h>

typedef struct cg_file {
    const char *path;
    int descriptor;
    // For a file being read.
    uint64_t size;
    uint32_t checksum;
    // For a file being written: the name it will replace, and its own until then, if it has one.
    char *target;
    char *temporary;
} cg_file;

// Close the file whether or not either succeeds.
cgrt_error *cg_file_open(cg_file *file, const char *path);
cgrt_error *cg_file_create(cg_file *file, const char *path);

cgrt_error *cg_file_read(cg_file *file, void *bytes, uint64_t count);
cgrt_error *cg_file_write(cg_file *file, const void *bytes, uint64_t count);

// Puts a created file in place of the old one, durably. Closing without this discards it.
cgrt_error *cg_file_commit(cg_file *file);
void cg_file_close(cg_file *file);

#endif
