// The folder and the name that a path leads to, whether or not a file is there.
#ifndef CG_CORE_FILE_PLACE_H
#define CG_CORE_FILE_PLACE_H

#include <cgrt/base.h>
#include <linux/limits.h>
#include <sys/stat.h>

// It outlasts a rename. The birth time, where there is one, tells apart the folders that get the
// same inode one after the other.
typedef struct cg_folder_id {
    uint64_t device;
    uint64_t inode;
    uint64_t birth_ns;
} cg_folder_id;

typedef struct cg_file_place {
    // As the caller gave it, and with its last links followed.
    char path[PATH_MAX];
    char target[PATH_MAX];
    // The target's; -1 for a pipe, a device or a descriptor, which cannot be replaced.
    int folder;
    cg_folder_id folder_id;
    // The same two from the root, the second with no link left in it; "" if they are not known.
    char absolute_path[PATH_MAX];
    char resolved_path[PATH_MAX];
    // The descriptor of this process that the path names, or -1.
    int named_descriptor;
} cg_file_place;

// It is to be closed in any case.
cgrt_error *cg_file_place_open(cg_file_place *place, const char *path);
void cg_file_place_close(cg_file_place *place);

const char *cg_file_place_name(const cg_file_place *place);

// Whether a file is there now.
bool cg_file_place_status(const cg_file_place *place, struct stat *status);

// A rename asks only for rights to the folder, so it would replace a read-only file.
cgrt_error *cg_file_place_check_writable(const cg_file_place *place);

// Makes the name last through a crash. `descriptor` is the file's. Returns 0 or an errno value.
int cg_file_place_sync(const cg_file_place *place, int descriptor);

static inline bool cg_is_same_inode(const struct stat *one, const struct stat *other)
{
    return one->st_dev == other->st_dev && one->st_ino == other->st_ino;
}

static inline bool cg_is_same_folder(const cg_folder_id *one, const cg_folder_id *other)
{
    return one->device == other->device && one->inode == other->inode &&
           one->birth_ns == other->birth_ns;
}

#endif
