#include "core/file.h"

#include "core/error.h"
#include "core/system.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define ACCESS_LIST "system.posix_acl_access"

struct cgrt_file_writer {
    cg_file_place place;
    int descriptor;
    // Of the file whose rights it has taken, if any.
    struct stat old;
    cgrt_file_lock *turn;
    // Its name in the folder until it is committed, if it has one.
    char temporary[48];
    bool failed;
};

static cgrt_error *failure(cgrt_file_writer *writer)
{
    writer->failed = true;
    return cg_error_errno(errno, "%s", writer->place.path);
}

static cgrt_error *not_atomic(cgrt_file_writer *writer, const char *cause, const char *way_out)
{
    writer->failed = true;
    return cg_error_errno(errno, "%s cannot be replaced atomically, because %s; %s",
                          writer->place.path, cause, way_out);
}

// The target's own name may be as long as a name can be, so it is no part of this one.
static void choose_temporary_name(cgrt_file_writer *writer)
{
    static atomic_uint made;
    snprintf(writer->temporary, sizeof writer->temporary, ".cgrt-%x-%x-%" PRIx64,
             (unsigned)getpid(), made++, cg_monotonic_ns());
}

static cgrt_error *open_beside(cgrt_file_writer *writer, bool replaces)
{
    // Nobody else may open it before it has the old file's permissions.
    mode_t mode = replaces ? 0600 : 0666;
    // A file with no name leaves nothing behind after a kill; naming it later needs /proc.
    if (access("/proc/self/fd", X_OK) == 0)
        writer->descriptor =
            openat(writer->place.folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
    if (writer->descriptor >= 0)
        return NULL;
    choose_temporary_name(writer);
    writer->descriptor = openat(writer->place.folder, writer->temporary,
                                O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (writer->descriptor >= 0)
        return NULL;
    writer->temporary[0] = '\0';
    return replaces && (errno == EACCES || errno == EROFS)
               ? not_atomic(writer, "no file can be made beside it",
                            "make its folder writable, or write elsewhere")
               : failure(writer);
}

// The old file is open to others by these alone, so losing one would change who may read it.
static bool holds_rights(const char *attribute)
{
    return strncmp(attribute, "system.", strlen("system.")) == 0;
}

// Returns 0 or an errno value. Any other attribute is no reason to lose the contents.
static int copy_extended_attributes(const cgrt_file_writer *writer)
{
    const cg_file_place *place = &writer->place;
    const char *old = *place->resolved_path ? place->resolved_path : place->target;
    char *names = malloc(XATTR_LIST_MAX + XATTR_SIZE_MAX);
    if (!names)
        return ENOMEM;
    ssize_t length = listxattr(old, names, XATTR_LIST_MAX);
    int number = length < 0 && errno != ENOTSUP && errno != ENOENT ? errno : 0;
    // The new file may have got a list from its folder.
    if (fgetxattr(writer->descriptor, ACCESS_LIST, NULL, 0) > 0 &&
        fremovexattr(writer->descriptor, ACCESS_LIST) != 0)
        number = errno;
    for (ssize_t at = 0; at < length; at += (ssize_t)strlen(names + at) + 1) {
        char *value = names + XATTR_LIST_MAX;
        ssize_t size = getxattr(old, names + at, value, XATTR_SIZE_MAX);
        if ((size < 0 || fsetxattr(writer->descriptor, names + at, value, (size_t)size, 0) != 0) &&
            holds_rights(names + at) && errno != ENOENT)
            number = errno;
    }
    free(names);
    return number;
}

static cgrt_error *take_rights(cgrt_file_writer *writer, const struct stat *old)
{
    struct stat made;
    // Closed meanwhile, so that no mixture of the two files' rights ever holds.
    if (fstat(writer->descriptor, &made) != 0 || fchmod(writer->descriptor, 0600) != 0)
        return failure(writer);
    if ((made.st_uid != old->st_uid || made.st_gid != old->st_gid) &&
        fchown(writer->descriptor, old->st_uid, old->st_gid) != 0)
        return not_atomic(writer, "the new file cannot be given its owner and group",
                          "remove it first, or write as its owner");
    if ((errno = copy_extended_attributes(writer)))
        return not_atomic(writer, "the new file cannot be given its access list",
                          "remove it first");
    writer->old = *old;
    return fchmod(writer->descriptor, old->st_mode & 0777) != 0 ? failure(writer) : NULL;
}

static cgrt_error *start(cgrt_file_writer *writer, const char *path)
{
    cg_file_place *place = &writer->place;
    CG_TRY(cg_file_place_open(place, path));
    if (place->folder >= 0) {
        struct stat old;
        bool exists = cg_file_place_status(place, &old);
        CG_TRY(open_beside(writer, exists));
        if (exists)
            CG_TRY(take_rights(writer, &old));
        return cg_file_place_check_writable(place);
    }
    // A copy of the descriptor, so that a shell's `>>` holds.
    writer->descriptor = place->named_descriptor >= 0
                             ? fcntl(place->named_descriptor, F_DUPFD_CLOEXEC, 0)
                             : open(path, O_WRONLY | O_NOCTTY | O_CLOEXEC);
    return writer->descriptor < 0 ? failure(writer) : NULL;
}

cgrt_error *cg_file_create(const char *path, cgrt_file_writer **writer)
{
    cgrt_file_writer *made = calloc(1, sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    made->descriptor = -1;
    cgrt_error *error = start(made, path);
    if (error)
        cgrt_file_writer_destroy(made);
    else
        *writer = made;
    return error;
}

static cgrt_error *check_open(const cgrt_file_writer *writer)
{
    if (writer->failed)
        return cg_error(CGRT_ERROR_IO, "%s is incomplete, since an earlier step failed",
                        writer->place.path);
    return writer->descriptor < 0 ? cg_invalid("%s is committed already", writer->place.path)
                                  : NULL;
}

cgrt_error *cg_file_append(cgrt_file_writer *writer, const void *bytes, uint64_t count)
{
    CG_TRY(check_open(writer));
    for (uint64_t done = 0; done < count;) {
        ssize_t put = write(writer->descriptor, (const char *)bytes + done, count - done);
        if (put < 0 && errno != EINTR)
            return failure(writer);
        done += put > 0 ? (uint64_t)put : 0;
    }
    return NULL;
}

const cg_file_place *cg_file_place_of(const cgrt_file_writer *writer)
{
    return &writer->place;
}

int cg_file_descriptor(const cgrt_file_writer *writer)
{
    return writer->descriptor;
}

static bool has_same_rights(const struct stat *one, const struct stat *other)
{
    return cg_is_same_inode(one, other) && one->st_mode == other->st_mode &&
           one->st_uid == other->st_uid && one->st_gid == other->st_gid &&
           memcmp(&one->st_ctim, &other->st_ctim, sizeof one->st_ctim) == 0;
}

cgrt_error *cg_file_await_turn(cgrt_file_writer *writer, const cg_turn_request *request)
{
    CG_TRY(check_open(writer));
    if (fsync(writer->descriptor) != 0)
        return failure(writer);
    return cg_file_turn_begin(&writer->place, request, &writer->turn);
}

cgrt_error *cg_file_replace(cgrt_file_writer *writer)
{
    // The old file may have come, or had its rights changed, since this one was begun.
    struct stat old;
    if (cg_file_place_status(&writer->place, &old) && !has_same_rights(&old, &writer->old)) {
        CG_TRY(cg_file_place_check_writable(&writer->place));
        CG_TRY(take_rights(writer, &old));
        if (fsync(writer->descriptor) != 0)
            return failure(writer);
    }
    if (!*writer->temporary) {
        char nameless[64];
        snprintf(nameless, sizeof nameless, "/proc/self/fd/%d", writer->descriptor);
        choose_temporary_name(writer);
        if (linkat(AT_FDCWD, nameless, writer->place.folder, writer->temporary,
                   AT_SYMLINK_FOLLOW) != 0)
            return failure(writer);
    }
    if ((errno = cg_file_turn_rename(writer->turn, writer->temporary, writer->descriptor)))
        return errno == EBUSY || errno == EXDEV
                   ? not_atomic(writer, "it is a mount point", "mount its folder instead")
                   : failure(writer);
    writer->temporary[0] = '\0';
    return NULL;
}

static void close_file(cgrt_file_writer *writer)
{
    cg_file_turn_end(writer->turn);
    writer->turn = NULL;
    cg_close(writer->descriptor);
    writer->descriptor = -1;
}

cgrt_error *cg_file_finish(cgrt_file_writer *writer)
{
    int number =
        writer->place.folder >= 0 ? cg_file_place_sync(&writer->place, writer->descriptor) : 0;
    close_file(writer);
    return number ? cg_error_errno(number,
                                   "%s is in place, but a crash could bring the old file back, "
                                   "because its folder cannot be synced",
                                   writer->place.path)
                  : NULL;
}

cgrt_error *cg_file_commit(cgrt_file_writer *writer)
{
    CG_TRY(check_open(writer));
    if (writer->place.folder < 0)
        return cg_file_finish(writer);
    cgrt_error *error = cg_file_await_turn(writer, &(cg_turn_request){0});
    if (!error)
        error = cg_file_replace(writer);
    if (!error)
        return cg_file_finish(writer);
    writer->failed = true;
    close_file(writer);
    return error;
}

cgrt_error *cgrt_file_writer_create(const char *path, cgrt_file_writer **writer)
{
    CG_REQUIRE(path);
    CG_REQUIRE(writer);
    return cg_result_in(cg_file_create(path, writer), __func__);
}

cgrt_error *cgrt_file_writer_append(cgrt_file_writer *writer, const void *bytes, uint64_t count)
{
    CG_REQUIRE(writer);
    if (count)
        CG_REQUIRE(bytes);
    return cg_result_in(cg_file_append(writer, bytes, count), __func__);
}

cgrt_error *cgrt_file_writer_commit(cgrt_file_writer *writer)
{
    CG_REQUIRE(writer);
    return cg_result_in(cg_file_commit(writer), __func__);
}

void cgrt_file_writer_destroy(cgrt_file_writer *writer)
{
    if (!writer)
        return;
    if (*writer->temporary)
        unlinkat(writer->place.folder, writer->temporary, 0);
    close_file(writer);
    cg_file_place_close(&writer->place);
    free(writer);
}
