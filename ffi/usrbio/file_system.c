// Calls on paths and descriptors that need no ring.
#include "layer.h"

#include <fcntl.h>
#include <limits.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_HOLES = 1000 };

int check_mount_point(const char *mount_point)
{
    struct stat status;
    if (!mount_point || strlen(mount_point) >= MOUNT_POINT_BYTES)
        return -EINVAL;
    if (stat(mount_point, &status) != 0)
        return -errno;
    return S_ISDIR(status.st_mode) ? 0 : -ENOTDIR;
}

bool hf3fs_is_hf3fs(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 &&
           (S_ISREG(status.st_mode) || S_ISBLK(status.st_mode) || S_ISDIR(status.st_mode));
}

int hf3fs_extract_mount_point(char *mount_point, int size, const char *path)
{
    char resolved[PATH_MAX];
    FILE *mounts = path && realpath(path, resolved) ? setmntent("/proc/self/mounts", "re") : NULL;
    if (!mounts)
        return -1;
    size_t longest = 1;
    struct mntent entry;
    char line[4 * PATH_MAX];
    while (getmntent_r(mounts, &entry, line, sizeof line)) {
        size_t length = strlen(entry.mnt_dir);
        if (length > longest && strncmp(resolved, entry.mnt_dir, length) == 0 &&
            (resolved[length] == '/' || !resolved[length]))
            longest = length;
    }
    endmntent(mounts);
    resolved[longest] = '\0';
    if (mount_point && size > (int)longest)
        memcpy(mount_point, resolved, longest + 1);
    return (int)longest + 1;
}

int hf3fs_hardlink(const char *target, const char *link_name)
{
    if (!target || !link_name)
        return EINVAL;
    return linkat(AT_FDCWD, target, AT_FDCWD, link_name, AT_SYMLINK_FOLLOW) == 0 ? 0 : errno;
}

int hf3fs_punchhole(int fd, int n, const size_t *start, const size_t *end, size_t flags)
{
    (void)flags;
    struct stat status;
    if (fstat(fd, &status) != 0)
        return errno;
    if (n < 0 || n > MOST_HOLES || (n && (!start || !end)))
        return EINVAL;
    // All are checked first, so that a bad one destroys no data.
    size_t chunk = (size_t)status.st_blksize;
    for (int i = 0; i < n; i++)
        if (start[i] % chunk || end[i] % chunk || start[i] > end[i] || end[i] > INT64_MAX)
            return EINVAL;
    for (int i = 0; i < n; i++)
        if (start[i] < end[i] && fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                           (off_t)start[i], (off_t)(end[i] - start[i])) != 0)
            return errno;
    return 0;
}
