// Replacing files, in a folder of the test's own.
#include "support/tap.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { OTHER_USER = 54321 };

static int folder_sync_error;

// The library's calls come here.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
__attribute__((visibility("default"))) int fsync(int descriptor)
{
    struct stat status;
    if (folder_sync_error && fstat(descriptor, &status) == 0 && S_ISDIR(status.st_mode)) {
        errno = folder_sync_error;
        return -1;
    }
    return (int)syscall(SYS_fsync, descriptor);
}

static cgrt_error *replace(const char *path, const char *text)
{
    cgrt_file_writer *writer = NULL;
    CGRT_CHECK(cgrt_file_writer_create(path, &writer));
    cgrt_error *error = cgrt_file_writer_append(writer, text, strlen(text));
    if (!error)
        error = cgrt_file_writer_commit(writer);
    cgrt_file_writer_destroy(writer);
    return error;
}

static bool holds(const char *path, const char *text)
{
    char got[64] = "";
    int descriptor = open(path, O_RDONLY | O_NONBLOCK);
    bool same = read(descriptor, got, sizeof got - 1) >= 0 && strcmp(got, text) == 0;
    close(descriptor);
    return same;
}

static struct stat status_of(const char *path)
{
    struct stat status;
    MUST_SYSTEM(lstat(path, &status) == 0);
    return status;
}

// Returns how many entries there were.
static int empty_folder(void)
{
    int count = 0;
    DIR *folder = opendir(".");
    MUST_SYSTEM(folder);
    for (const struct dirent *entry = NULL; folder && (entry = readdir(folder));)
        count += unlink(entry->d_name) == 0;
    if (folder)
        closedir(folder);
    return count;
}

static void test_atomicity(void)
{
    MUST(replace("file", "old"));
    MUST_SYSTEM(chmod("file", 0640) == 0);
    cgrt_file_writer *writer = NULL;
    MUST(cgrt_file_writer_create("file", &writer));
    MUST(cgrt_file_writer_append(writer, "dropped", 7));
    cgrt_file_writer_destroy(writer);
    bool kept = holds("file", "old");
    MUST(cgrt_file_writer_create("file", &writer));
    MUST(cgrt_file_writer_append(writer, "new", 3));
    kept &= holds("file", "old");
    MUST(cgrt_file_writer_commit(writer));
    ok(kept && holds("file", "new") && (status_of("file").st_mode & 0777) == 0640 &&
           is_invalid(cgrt_file_writer_commit(writer), "committed already") && empty_folder() == 1,
       "a file changes only at the commit, and keeps its permissions");
    cgrt_file_writer_destroy(writer);
}

static void test_names(void)
{
    char longest[256] = "";
    memset(longest, 'n', sizeof longest - 1);
    MUST_SYSTEM(symlink("target", "link") == 0 && symlink("./link", "chain") == 0 &&
                symlink("loop", "loop") == 0);
    MUST(replace("chain", "through"));
    MUST(replace(longest, "long"));
    ok(holds("target", "through") && S_ISLNK(status_of("chain").st_mode) &&
           S_ISLNK(status_of("link").st_mode) && holds(longest, "long"),
       "links to a file that does not exist yet, and the longest name, work as in a plain write");
    ok(fails_with(replace("loop", ""), CGRT_ERROR_IO, "loop") &&
           fails_with(replace(".", ""), CGRT_ERROR_IO, "directory") &&
           fails_with(replace("absent/", ""), CGRT_ERROR_IO, "No such") &&
           fails_with(replace("absent/file", ""), CGRT_ERROR_IO, "absent/file") &&
           empty_folder() == 5,
       "and what a plain write refuses is refused");
}

static void test_streams(void)
{
    MUST(replace("log", "first, "));
    MUST_SYSTEM(mkfifo("pipe", 0600) == 0);
    int log = open("log", O_WRONLY | O_APPEND);
    int reader = open("pipe", O_RDONLY | O_NONBLOCK);
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", log);
    MUST(replace(path, "second"));
    MUST(replace("pipe", "piped"));
    ok(holds("log", "first, second") && holds("pipe", "piped") && empty_folder() == 2,
       "a descriptor and a pipe are written in place");
    close(log);
    close(reader);
}

static void test_owners(void)
{
    MUST(replace("theirs", "old"));
    MUST(replace("ours", "old"));
    if (geteuid() != 0 || chown("theirs", OTHER_USER, OTHER_USER) != 0) {
        skip("a file's owner", "it takes root to have two users");
        MUST_SYSTEM(chmod(".", 0555) == 0);
    } else {
        MUST(replace("theirs", "new"));
        ok(status_of("theirs").st_uid == OTHER_USER && status_of("theirs").st_gid == OTHER_USER,
           "root's write keeps another user's file theirs");
        MUST_SYSTEM(chmod("ours", 0666) == 0 && chmod(".", 0777) == 0 && seteuid(OTHER_USER) == 0);
        cgrt_error *error = replace("ours", "new");
        MUST_SYSTEM(seteuid(0) == 0 && chmod(".", 0555) == 0 && seteuid(OTHER_USER) == 0);
        ok(fails_with(error, CGRT_ERROR_IO, "write as its owner") && holds("ours", "old"),
           "a file whose owner cannot be kept is refused, with a way out");
    }
    if (access(".", W_OK) == 0 && geteuid() == 0)
        skip("a folder that cannot be written", "root can write to any");
    else
        ok(fails_with(replace("ours", "new"), CGRT_ERROR_IO, "make its folder writable"),
           "a file in a folder that cannot be written is refused, with a way out");
    MUST_SYSTEM(seteuid(getuid()) == 0 && chmod(".", 0700) == 0);
    empty_folder();
}

static void test_folder_sync(void)
{
    folder_sync_error = EIO;
    ok(fails_with(replace("file", "new"), CGRT_ERROR_IO, "folder cannot be synced"),
       "a folder's failed sync is an error");
    folder_sync_error = EINVAL;
    MUST(replace("file", "newer"));
    folder_sync_error = 0;
    ok(holds("file", "newer") && empty_folder() == 1, "but a file system without one is not");
}

static void test_changed_rights(void)
{
    MUST(replace("file", "old"));
    cgrt_file_writer *writer = NULL;
    MUST(cgrt_file_writer_create("file", &writer));
    MUST_SYSTEM(chmod("file", 0444) == 0);
    ok(fails_with(replace("file", "new"), CGRT_ERROR_IO, "read-only") &&
           fails_with(cgrt_file_writer_commit(writer), CGRT_ERROR_IO, "read-only") &&
           holds("file", "old"),
       "a read-only file is kept, also if it became so during the write");
    cgrt_file_writer_destroy(writer);
    MUST(cgrt_file_writer_create("late", &writer));
    close(open("late", O_WRONLY | O_CREAT, 0600));
    MUST(cgrt_file_writer_commit(writer));
    cgrt_file_writer_destroy(writer);
    ok((status_of("late").st_mode & 0777) == 0600 && empty_folder() == 2,
       "a private file that appears during the write stays private");
}

static void test_access_lists(void)
{
    static const char name[] = "system.posix_acl_access";
    // The kernel's form: a version, and then a tag, rights and an id for each entry.
    const uint32_t list[] = {2,          0x60001, UINT32_MAX, 0x40002, OTHER_USER, 0x4,
                             UINT32_MAX, 0x40010, UINT32_MAX, 0x20,    UINT32_MAX};
    MUST(replace("plain", "old"));
    MUST(replace("listed", "old"));
    MUST_SYSTEM(chmod("plain", 0640) == 0);
    if (setxattr("listed", name, list, sizeof list, 0) != 0) {
        skip("access lists", "this file system has none");
    } else {
        MUST_SYSTEM(setxattr(".", "system.posix_acl_default", list, sizeof list, 0) == 0);
        MUST(replace("plain", "new"));
        MUST_SYSTEM(removexattr(".", "system.posix_acl_default") == 0);
        MUST(replace("listed", "new"));
        uint32_t kept[COUNT(list)];
        ok(getxattr("plain", name, NULL, 0) < 0 && (status_of("plain").st_mode & 0777) == 0640 &&
               getxattr("listed", name, kept, sizeof kept) == sizeof kept &&
               memcmp(kept, list, sizeof list) == 0,
           "a file keeps its access list, and gains none from its folder");
    }
    empty_folder();
}

int main(void)
{
    char folder[] = "/tmp/cgrt-test-XXXXXX";
    MUST_SYSTEM(mkdtemp(folder) && chdir(folder) == 0);
    test_atomicity();
    test_names();
    test_streams();
    test_folder_sync();
    test_changed_rights();
    test_access_lists();
    test_owners();
    MUST_SYSTEM(rmdir(folder) == 0);
    return tap_done();
}
