#include "core/file_place.h"

#include "core/error.h"
#include "core/system.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_LINKS = 40 };

const char *cg_file_place_name(const cg_file_place *place)
{
    const char *slash = strrchr(place->target, '/');
    return slash ? slash + 1 : place->target;
}

static const char *folder_path(const cg_file_place *place, char room[PATH_MAX])
{
    return dirname(memcpy(room, place->target, PATH_MAX));
}

static bool lists_own_descriptors(int folder)
{
    struct stat ours;
    struct stat theirs;
    return fstat(folder, &theirs) == 0 && stat("/proc/self/fd", &ours) == 0 &&
           cg_is_same_inode(&ours, &theirs);
}

// As open() would, also to a file that does not exist yet. Returns 0 or an errno value.
static int follow_links(cg_file_place *place)
{
    for (int links = 0; links < MOST_LINKS; links++) {
        char next[PATH_MAX];
        cg_close(place->folder);
        place->folder = open(folder_path(place, next), O_PATH | O_DIRECTORY | O_CLOEXEC);
        if (place->folder < 0)
            return errno;
        const char *name = cg_file_place_name(place);
        ssize_t length = readlinkat(place->folder, name, next, sizeof next);
        if (length <= 0)
            return 0;
        if (lists_own_descriptors(place->folder)) {
            place->named_descriptor = (int)strtol(name, NULL, 10);
            return 0;
        }
        size_t kept = *next == '/' ? 0 : (size_t)(name - place->target);
        if (kept + (size_t)length >= sizeof place->target)
            return ENAMETOOLONG;
        memcpy(place->target + kept, next, (size_t)length);
        place->target[kept + (size_t)length] = '\0';
    }
    return ELOOP;
}

static int identify_folder(cg_file_place *place)
{
    struct statx status;
    if (statx(place->folder, "", AT_EMPTY_PATH, STATX_INO | STATX_BTIME, &status) != 0)
        return errno;
    place->folder_id = (cg_folder_id){(uint64_t)status.stx_dev_major << 32 | status.stx_dev_minor,
                                      .inode = status.stx_ino};
    if (status.stx_mask & STATX_BTIME)
        place->folder_id.birth_ns =
            (uint64_t)status.stx_btime.tv_sec * 1000000000 + status.stx_btime.tv_nsec;
    return 0;
}

static void join(const char *folder, const char *name, char path[PATH_MAX])
{
    if (!folder || snprintf(path, PATH_MAX, "%s/%s", folder, name) >= PATH_MAX)
        *path = '\0';
}

// The working directory may change later.
static void note_full_paths(cg_file_place *place)
{
    char room[PATH_MAX];
    char folder[PATH_MAX];
    join(realpath(folder_path(place, room), folder), cg_file_place_name(place),
         place->resolved_path);
    if (*place->path == '/')
        memcpy(place->absolute_path, place->path, PATH_MAX);
    else
        join(getcwd(folder, sizeof folder), place->path, place->absolute_path);
}

cgrt_error *cg_file_place_open(cg_file_place *place, const char *path)
{
    *place = (cg_file_place){.folder = -1, .named_descriptor = -1};
    snprintf(place->path, sizeof place->path, "%s", path);
    memcpy(place->target, place->path, sizeof place->target);
    struct stat status;
    bool exists = stat(path, &status) == 0;
    int number = exists || (errno == ENOENT && *cg_file_place_name(place)) ? 0 : errno;
    if (!number)
        number = follow_links(place);
    if (!number)
        number = identify_folder(place);
    if (number || place->named_descriptor >= 0 || (exists && !S_ISREG(status.st_mode)))
        cg_file_place_close(place);
    else
        note_full_paths(place);
    return number ? cg_error_errno(number, "%s", place->path) : NULL;
}

void cg_file_place_close(cg_file_place *place)
{
    cg_close(place->folder);
    place->folder = -1;
}

bool cg_file_place_status(const cg_file_place *place, struct stat *status)
{
    return fstatat(place->folder, cg_file_place_name(place), status, 0) == 0;
}

cgrt_error *cg_file_place_check_writable(const cg_file_place *place)
{
    struct stat status;
    if (!cg_file_place_status(place, &status))
        return NULL;
    // Root may write to anything, but a file that nobody may write was protected on purpose.
    if (!(status.st_mode & 0222) ||
        (faccessat(place->folder, cg_file_place_name(place), W_OK, AT_EACCESS) != 0 &&
         errno == EACCES))
        return cg_error_errno(EACCES, "%s is read-only; make it writable, or write elsewhere",
                              place->path);
    return NULL;
}

int cg_file_place_sync(const cg_file_place *place, int descriptor)
{
    int folder = openat(place->folder, ".", O_RDONLY | O_CLOEXEC);
    // A folder that may not be read can be synced only with its whole file system.
    int number = (folder >= 0 ? fsync(folder) : syncfs(descriptor)) == 0 ? 0 : errno;
    cg_close(folder);
    // Some file systems have no such call for folders.
    return number == EINVAL || number == ENOTSUP ? 0 : number;
}
