#include "core/file.h"

#include "core/checksum.h"
#include "core/error.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static cgrt_error *failure(const cg_file *file)
{
    return cg_error_errno(errno, "%s", file->path);
}

cgrt_error *cg_file_open(cg_file *file, const char *path)
{
    // Without O_NONBLOCK, a named pipe would hang here instead of being refused.
    *file = (cg_file){.path = path, .descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    struct stat status;
    if (file->descriptor < 0 || fstat(file->descriptor, &status) != 0)
        return failure(file);
    file->size = (uint64_t)status.st_size;
    return S_ISREG(status.st_mode) ? NULL
                                   : cg_error(CGRT_ERROR_IO, "%s is not a regular file", path);
}

static int open_folder(const cg_file *file, int flags)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", file->target);
    return open(dirname(copy), flags | O_CLOEXEC, 0666);
}

static cgrt_error *choose_temporary_name(cg_file *file)
{
    size_t size = strlen(file->target) + 48;
    file->temporary = malloc(size);
    if (!file->temporary)
        return cg_error_no_host_memory();
    snprintf(file->temporary, size, "%s.%x-%" PRIx64, file->target, (unsigned)getpid(),
             cg_monotonic_ns());
    return NULL;
}

cgrt_error *cg_file_create(cg_file *file, const char *path)
{
    *file = (cg_file){.path = path, .descriptor = -1, .target = malloc(PATH_MAX)};
    if (!file->target)
        return cg_error_no_host_memory();
    struct stat old;
    bool replaces = stat(path, &old) == 0;
    if (replaces && !S_ISREG(old.st_mode))
        return cg_error(CGRT_ERROR_IO, "%s is not a regular file, so it cannot be replaced", path);
    // A symbolic link is written through, not replaced.
    if (replaces ? !realpath(path, file->target) : errno != ENOENT)
        return failure(file);
    if (!replaces)
        snprintf(file->target, PATH_MAX, "%s", path);
    // A file with no name leaves nothing behind after a kill; naming it later needs /proc.
    file->descriptor =
        access("/proc/self/fd", X_OK) == 0 ? open_folder(file, O_TMPFILE | O_WRONLY) : -1;
    if (file->descriptor < 0) {
        CG_TRY(choose_temporary_name(file));
        file->descriptor = open(file->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    }
    return file->descriptor < 0 || (replaces && fchmod(file->descriptor, old.st_mode & 0777) != 0)
               ? failure(file)
               : NULL;
}

cgrt_error *cg_file_read(cg_file *file, void *bytes, uint64_t count)
{
    for (uint64_t done = 0; done < count;) {
        ssize_t got = read(file->descriptor, (char *)bytes + done, count - done);
        if (got < 0 && errno != EINTR)
            return failure(file);
        if (got == 0)
            return cg_error(CGRT_ERROR_IO, "%s is truncated", file->path);
        done += got > 0 ? (uint64_t)got : 0;
    }
    file->checksum = cg_crc32(file->checksum, bytes, count);
    return NULL;
}

cgrt_error *cg_file_write(cg_file *file, const void *bytes, uint64_t count)
{
    for (uint64_t done = 0; done < count;) {
        ssize_t put = write(file->descriptor, (const char *)bytes + done, count - done);
        if (put < 0 && errno != EINTR)
            return failure(file);
        done += put > 0 ? (uint64_t)put : 0;
    }
    file->checksum = cg_crc32(file->checksum, bytes, count);
    return NULL;
}

cgrt_error *cg_file_commit(cg_file *file)
{
    if (fsync(file->descriptor) != 0)
        return failure(file);
    if (!file->temporary) {
        char nameless[64];
        snprintf(nameless, sizeof nameless, "/proc/self/fd/%d", file->descriptor);
        CG_TRY(choose_temporary_name(file));
        if (linkat(AT_FDCWD, nameless, AT_FDCWD, file->temporary, AT_SYMLINK_FOLLOW) != 0)
            return failure(file);
    }
    if (rename(file->temporary, file->target) != 0)
        return failure(file);
    free(file->temporary);
    file->temporary = NULL;
    // The file is in place by now, so a folder that cannot be synced is no failure to report.
    int folder = open_folder(file, O_RDONLY);
    if (folder >= 0) {
        fsync(folder);
        close(folder);
    }
    return NULL;
}

void cg_file_close(cg_file *file)
{
    if (file->descriptor >= 0 && file->temporary)
        unlink(file->temporary);
    if (file->descriptor >= 0)
        close(file->descriptor);
    free(file->temporary);
    free(file->target);
}
