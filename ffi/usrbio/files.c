// Registered descriptors, and mount points.
#include "layer.h"

#include <fcntl.h>
#include <limits.h>
#include <mntent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct registration {
    cgrt_file *file;
    // Opened anew, on first use, because looking for holes moves the file position. -1 until then.
    int hole_finder;
} registration;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
// By descriptor.
static registration *table;
static size_t table_size;

int check_mount_point(const char *mount_point)
{
    struct stat status;
    if (!mount_point)
        return -EINVAL;
    if (strlen(mount_point) >= MOUNT_POINT_BYTES)
        return -ENAMETOOLONG;
    if (stat(mount_point, &status) != 0)
        return -errno;
    return S_ISDIR(status.st_mode) ? 0 : -ENOTDIR;
}

static registration *find(int descriptor)
{
    return descriptor >= 0 && (size_t)descriptor < table_size && table[descriptor].file
               ? &table[descriptor]
               : NULL;
}

static void forget(registration *entry)
{
    if (!entry)
        return;
    cgrt_file_destroy(entry->file);
    if (entry->hole_finder >= 0)
        close(entry->hole_finder);
    entry->file = NULL;
}

static bool make_room(size_t descriptor)
{
    if (descriptor < table_size)
        return true;
    size_t size = 2 * descriptor + 1;
    registration *grown = realloc(table, size * sizeof *table);
    if (!grown)
        return false;
    memset(grown + table_size, 0, (size - table_size) * sizeof *table);
    table = grown;
    table_size = size;
    return true;
}

int hf3fs_reg_fd(int fd, uint64_t flags)
{
    (void)flags;
    cgrt_file *file = NULL;
    TRY(-result_of(cgrt_file_wrap(fd, 0, &file)));
    pthread_mutex_lock(&lock);
    bool has_room = make_room((size_t)fd);
    if (has_room) {
        forget(find(fd));
        table[fd] = (registration){file, -1};
    }
    pthread_mutex_unlock(&lock);
    if (!has_room)
        cgrt_file_destroy(file);
    return has_room ? 0 : ENOMEM;
}

void hf3fs_dereg_fd(int fd)
{
    pthread_mutex_lock(&lock);
    forget(find(fd));
    pthread_mutex_unlock(&lock);
}

// The end of the file counts as a hole to lseek(), but a read there is merely short.
static int find_hole(int descriptor, registration *entry, const file_request *request, bool *hole)
{
    char path[48];
    struct stat status;
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    if (entry->hole_finder < 0)
        entry->hole_finder = open(path, O_RDONLY | O_CLOEXEC);
    if (entry->hole_finder < 0 || fstat(entry->hole_finder, &status) != 0)
        return -errno;
    off_t start = lseek(entry->hole_finder, (off_t)request->file_offset, SEEK_HOLE);
    *hole = start >= 0 && start < status.st_size &&
            (uint64_t)start - request->file_offset < request->bytes;
    return 0;
}

static int queue_locked(int descriptor, const file_request *request, bool *hole)
{
    registration *entry = find(descriptor);
    if (!entry)
        return -EBADF;
    *hole = false;
    if (request->read && request->forbid_holes)
        TRY(find_hole(descriptor, entry, request, hole));
    return result_of((request->read ? cgrt_ring_read : cgrt_ring_write)(
        request->ring, request->buffer, request->buffer_offset, entry->file, request->file_offset,
        *hole ? 0 : request->bytes, request->user_data));
}

int queue_on_file(int descriptor, const file_request *request, bool *hole)
{
    pthread_mutex_lock(&lock);
    int result = queue_locked(descriptor, request, hole);
    pthread_mutex_unlock(&lock);
    return result;
}

bool hf3fs_is_hf3fs(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 && (S_ISREG(status.st_mode) || S_ISBLK(status.st_mode));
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
