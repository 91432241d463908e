// Registered descriptors.
#include "layer.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct registration {
    cgrt_file *file;
    int access_mode;
    // The second name that the caller is given for it.
    int duplicate;
    // Opened anew, on first use, because looking for holes moves the file position. -1 until then.
    int hole_finder;
} registration;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
// Each registration is here twice: by the caller's descriptor, and by its duplicate.
static registration **table;
static size_t table_size;

static registration *find(long long descriptor)
{
    return descriptor >= 0 && (size_t)descriptor < table_size ? table[descriptor] : NULL;
}

static bool make_room(size_t descriptor)
{
    if (descriptor < table_size)
        return true;
    size_t size = 2 * descriptor + 1;
    registration **grown = realloc(table, size * sizeof(registration *));
    if (!grown)
        return false;
    memset(grown + table_size, 0, (size - table_size) * sizeof(registration *));
    table = grown;
    table_size = size;
    return true;
}

static int reopen(int descriptor, int status_flags)
{
    char path[48];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return open(path, (status_flags & (O_ACCMODE | O_DIRECT | O_SYNC)) | O_CLOEXEC);
}

// O_APPEND would ignore the offsets of writes, and a duplicate cannot drop it alone.
static int wrap_file(int descriptor, int status_flags, cgrt_file **file)
{
    int plain = status_flags & O_APPEND && hf3fs_is_hf3fs(descriptor)
                    ? reopen(descriptor, status_flags)
                    : -1;
    int result = result_of(cgrt_file_wrap(plain < 0 ? descriptor : plain, 0, file));
    if (plain >= 0)
        close(plain);
    return result == -ESPIPE ? -EBADF : result;
}

static void drop_file(registration *entry)
{
    cgrt_file_destroy(entry->file);
    if (entry->hole_finder >= 0)
        close(entry->hole_finder);
}

static int add_entry(int descriptor, registration entry)
{
    int duplicate = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    // The number of a file that was closed, but never deregistered, still names that file here.
    while (find(duplicate)) {
        close(duplicate);
        duplicate = fcntl(descriptor, F_DUPFD_CLOEXEC, duplicate + 1);
    }
    if (duplicate < 0)
        return -errno;
    registration *made = malloc(sizeof *made);
    if (!made || !make_room((size_t)descriptor) || !make_room((size_t)duplicate)) {
        free(made);
        close(duplicate);
        return -ENOMEM;
    }
    *made = entry;
    made->duplicate = duplicate;
    table[descriptor] = table[duplicate] = made;
    return 0;
}

static int register_locked(int descriptor, int *duplicate)
{
    int status_flags = fcntl(descriptor, F_GETFL);
    registration entry = {.access_mode = status_flags & O_ACCMODE, .hole_finder = -1};
    if (status_flags < 0)
        return -EBADF;
    if (find(descriptor))
        return -EINVAL;
    TRY(wrap_file(descriptor, status_flags, &entry.file));
    int result = add_entry(descriptor, entry);
    if (result)
        drop_file(&entry);
    else
        *duplicate = table[descriptor]->duplicate;
    return result;
}

int hf3fs_reg_fd(int fd, uint64_t flags)
{
    (void)flags;
    int duplicate = 0;
    pthread_mutex_lock(&lock);
    int result = register_locked(fd, &duplicate);
    pthread_mutex_unlock(&lock);
    return result ? -result : -duplicate;
}

void hf3fs_dereg_fd(int fd)
{
    pthread_mutex_lock(&lock);
    registration *entry = find(fd);
    if (entry && entry->duplicate != fd) {
        table[fd] = table[entry->duplicate] = NULL;
        drop_file(entry);
        close(entry->duplicate);
        free(entry);
    }
    pthread_mutex_unlock(&lock);
}

// The end of the file counts as a hole to lseek(), but a read there is merely short.
static int refuse_holes(registration *entry, file_request *request)
{
    struct stat status;
    if (entry->hole_finder < 0)
        entry->hole_finder = reopen(entry->duplicate, O_RDONLY);
    if (entry->hole_finder < 0 || fstat(entry->hole_finder, &status) != 0)
        return -errno;
    off_t start = lseek(entry->hole_finder, (off_t)request->file_offset, SEEK_HOLE);
    if (start >= 0 && start < status.st_size &&
        (uint64_t)start - request->file_offset < request->bytes)
        request->failure = ENODATA;
    return 0;
}

static int queue_locked(long long descriptor, file_request *request)
{
    registration *entry = find(descriptor);
    struct rlimit limit;
    if (!entry)
        return getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)descriptor >= limit.rlim_max
                   ? -EINVAL
                   : -EBADF;
    if (entry->access_mode == (request->read ? O_WRONLY : O_RDONLY))
        return -EACCES;
    if (!request->ring)
        return -EAGAIN;
    if (request->read && request->forbid_holes && !request->failure)
        TRY(refuse_holes(entry, request));
    return result_of((request->read ? cgrt_ring_read : cgrt_ring_write)(
        request->ring, request->buffer, request->buffer_offset, entry->file, request->file_offset,
        request->failure ? 0 : request->bytes, request->user_data));
}

int queue_on_file(int descriptor, file_request *request)
{
    pthread_mutex_lock(&lock);
    int result = queue_locked(llabs(descriptor), request);
    pthread_mutex_unlock(&lock);
    return result;
}
