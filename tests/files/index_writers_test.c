// Several writers of one index file: indexes, threads and processes. Files do not depend on the
// backend, and a child of fork() cannot use CUDA, so this runs on the CPU.
#include "support/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WRITERS = 3, ROUNDS = 20 };

static cgrt_context *context;
static cgrt_stream *stream;
static bool has_no_locks;
// Of save(). Most tests run with and without CGRT_SAVE_CHANGES.
static uint64_t save_flags;

// The library's calls come here. Like NFS, it refuses to lock a read-only descriptor.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
__attribute__((visibility("default"))) int flock(int descriptor, int operation)
{
    if (has_no_locks ||
        (operation & LOCK_EX && (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY)) {
        errno = has_no_locks ? ENOLCK : EBADF;
        return -1;
    }
    return (int)syscall(SYS_flock, descriptor, operation);
}

static void open_context(void)
{
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = CGRT_BACKEND_CPU;
    config.kernel_path = CGRT_KERNEL_PATH_CPU;
    MUST(cgrt_context_create(&config, &context));
    MUST(cgrt_stream_get(context, CGRT_ROLE_GENERAL, &stream));
}

static void add(cgrt_index *index, uint64_t id)
{
    MUST(cgrt_index_add(index, stream, 1, &id, (const float[]){1, 2}, CGRT_AUTO));
}

static cgrt_index *index_of(uint64_t id)
{
    cgrt_index *index = NULL;
    MUST(cgrt_index_create(context, &(cgrt_index_config){sizeof(cgrt_index_config), .dim = 2},
                           &index));
    add(index, id);
    return index;
}

static cgrt_index *load(const char *path)
{
    cgrt_index *index = NULL;
    MUST(cgrt_index_load(stream, path, NULL, NULL, &index));
    return index;
}

static cgrt_error *save(cgrt_index *index, const char *path)
{
    const cgrt_save_desc desc = {sizeof desc, path, .flags = save_flags};
    return cgrt_index_save_to(index, stream, &desc, NULL);
}

static cgrt_error *overwrite(cgrt_index *index, const char *path)
{
    const cgrt_save_desc desc = {sizeof desc, path, .flags = CGRT_SAVE_OVERWRITE};
    return cgrt_index_save_to(index, stream, &desc, NULL);
}

// As another writer would.
static void put(const char *path, uint64_t id)
{
    cgrt_index *index = index_of(id);
    MUST(save(index, path));
    cgrt_index_destroy(index);
}

static uint64_t rows_in(const char *path)
{
    cgrt_index_info info = {.struct_size = sizeof info};
    MUST(cgrt_index_inspect(path, NULL, NULL, &info));
    return info.count;
}

static bool conflicts(cgrt_index *index, const char *path)
{
    return fails_with(save(index, path), CGRT_ERROR_CONFLICT, "another writer");
}

static void test_conflicts(void)
{
    put("file", 1);
    cgrt_index *index = load("file");
    add(index, 2);
    MUST(save(index, "file"));
    MUST(save(index, "file"));
    MUST(save(index, "backup"));
    put("file", 3);
    put("backup", 3);
    ok(conflicts(index, "file") && conflicts(index, "backup") && rows_in("file") == 1,
       "a save keeps a file that another writer has changed");
    MUST(overwrite(index, "file"));
    MUST_SYSTEM(unlink("backup") == 0 && chmod("file", 0600) == 0);
    MUST(save(index, "file"));
    MUST(save(index, "backup"));
    ok(rows_in("file") == 2 && rows_in("backup") == 2, "unless it overwrites, or the file is gone");
    cgrt_index_destroy(index);
    MUST(cgrt_index_load_part(stream, "file", 0, 2, NULL, NULL, NULL, &index));
    ok(is_invalid(save(index, "file"), "only a part") && rows_in("file") == 2,
       "a part does not replace the whole");
    cgrt_index_destroy(index);
}

static void test_other_names(void)
{
    MUST_SYSTEM(mkdir("a", 0700) == 0 && symlink("a/file", "link") == 0 &&
                symlink("a", "to-a") == 0);
    put("a/file", 1);
    cgrt_index *index = load("link");
    put("a/file", 2);
    bool noticed = conflicts(index, "a/file") && conflicts(index, "to-a/./file");
    MUST_SYSTEM(chdir("a") == 0);
    noticed &= conflicts(index, "file") && conflicts(index, "../link");
    put("link", 3);
    MUST(save(index, "link"));
    MUST_SYSTEM(chdir("..") == 0 && rename("a", "moved") == 0 && mkdir("a", 0700) == 0);
    put("a/file", 4);
    noticed &= conflicts(index, "moved/file") && conflicts(index, "a/file");
    put("elsewhere", 5);
    MUST_SYSTEM(unlink("link") == 0 && symlink("elsewhere", "link") == 0);
    ok(noticed && conflicts(index, "link"), "a file is known under any name, and after moves");
    cgrt_index_destroy(index);
}

static void test_disguised_change(void)
{
    put("file", 1);
    put("other", 2);
    cgrt_index *index = load("file");
    char bytes[512];
    struct stat old;
    int from = open("other", O_RDONLY);
    int to = open("file", O_WRONLY);
    MUST_SYSTEM(fstat(to, &old) == 0 && read(from, bytes, sizeof bytes) == old.st_size &&
                write(to, bytes, old.st_size) == old.st_size &&
                futimens(to, (struct timespec[]){old.st_atim, old.st_mtim}) == 0);
    close(from);
    close(to);
    ok(conflicts(index, "file"), "a change that keeps the inode, the size and the time is noticed");
    cgrt_index_destroy(index);
}

// These two run inside a save, after it has taken its snapshot and before its turn.
static void save_later_state(uint64_t done, uint64_t total, void *index)
{
    add(index, 100 + done + total);
    MUST(save(index, "file"));
}

static void put_other(uint64_t done, uint64_t total, void *path)
{
    put(path, 100 + done + total);
}

static void test_overtaking(void)
{
    cgrt_index *index = index_of(1);
    cgrt_index *snapshot = NULL;
    MUST(cgrt_index_snapshot(index, &snapshot));
    MUST(cgrt_index_save(index, stream, "file", save_later_state, index));
    ok(rows_in("file") == 2, "a slow save does not replace a later one of the same index");
    bool refused = fails_with(save(snapshot, "file"), CGRT_ERROR_CONFLICT, "later state");
    MUST(overwrite(snapshot, "file"));
    ok(refused && rows_in("file") == 1, "nor does an old snapshot, unless it overwrites");
    ok(fails_with(cgrt_index_save(index, stream, "file", put_other, "file"), CGRT_ERROR_CONFLICT,
                  "another writer"),
       "a change during the save is noticed");
    cgrt_index_destroy(snapshot);
    cgrt_index_destroy(index);
}

static cgrt_index *index_of_many(uint64_t rows)
{
    cgrt_index *index = index_of(1000);
    for (uint64_t i = 1; i < rows; i++)
        add(index, 1000 + i);
    return index;
}

static ino_t inode_of(const char *path)
{
    struct stat status;
    MUST_SYSTEM(stat(path, &status) == 0);
    return status.st_ino;
}

static void test_appenders(void)
{
    cgrt_index *index = index_of_many(100);
    MUST(save(index, "file"));
    const ino_t first = inode_of("file");
    cgrt_index *other = load("file");
    add(other, 1);
    MUST(save(other, "file"));
    add(index, 2);
    bool noticed =
        conflicts(index, "file") && fails_with(cgrt_index_save(index, stream, "file", NULL, NULL),
                                               CGRT_ERROR_CONFLICT, "another writer");
    ok(noticed && rows_in("file") == 101 && inode_of("file") == first,
       "another writer's record is noticed by both kinds of save");
    MUST(cgrt_index_save(other, stream, "file", save_later_state, other));
    ok(rows_in("file") == 102 && inode_of("file") != first,
       "a whole save still rewrites the file if a record overtakes it, and keeps that record");
    MUST_SYSTEM(link("file", "hard") == 0);
    add(other, 3);
    MUST(save(other, "file"));
    ok(rows_in("file") == 103 && rows_in("hard") == 102, "another hard link keeps its contents");
    cgrt_index_destroy(other);
    cgrt_index_destroy(index);
}

static void test_many_files(void)
{
    cgrt_index *index = index_of(1);
    MUST(save(index, "file"));
    for (int i = 0; i < 1100; i++) {
        char name[16];
        snprintf(name, sizeof name, "copy-%d", i);
        MUST(save(index, name));
    }
    put("file", 2);
    ok(conflicts(index, "file"), "no file is forgotten, however many came after it");
    cgrt_index_destroy(index);
}

static void *add_and_save(void *index)
{
    static _Atomic uint64_t next_id = 1;
    for (int round = 0; round < ROUNDS; round++) {
        add(index, next_id++);
        MUST(save(index, "threads"));
    }
    return NULL;
}

static void test_threads(void)
{
    cgrt_index *index = index_of(0);
    pthread_t threads[WRITERS];
    MUST(save(index, "threads"));
    for (int i = 0; i < WRITERS; i++)
        MUST_SYSTEM(pthread_create(&threads[i], NULL, add_and_save, index) == 0);
    bool only_grows = true;
    for (uint64_t seen = 0, round = 0; seen <= (uint64_t)WRITERS * ROUNDS && round < 2000;
         round++) {
        uint64_t rows = rows_in("threads");
        only_grows &= rows >= seen;
        seen = rows;
    }
    for (int i = 0; i < WRITERS; i++)
        pthread_join(threads[i], NULL);
    ok(only_grows && rows_in("threads") == 1 + WRITERS * ROUNDS,
       "threads that save one index lose no row, and a reader beside them sees whole states");
    cgrt_index_destroy(index);
}

// With the lock, the first writer also makes the file. Without it, a writer tries again.
static void add_one_row(const char *path, uint64_t id, bool locks)
{
    cgrt_file_lock *lock = NULL;
    if (locks)
        MUST(cgrt_file_lock_create(path, NULL, NULL, &lock));
    for (bool is_saved = false; !is_saved;) {
        bool exists = access(path, F_OK) == 0;
        cgrt_index *index = exists ? load(path) : index_of(id);
        if (exists)
            add(index, id);
        cgrt_error *error = save(index, path);
        is_saved = locks || cgrt_error_get_code(error) != CGRT_ERROR_CONFLICT;
        if (is_saved)
            MUST(error);
        cgrt_error_destroy(error);
        cgrt_index_destroy(index);
    }
    cgrt_file_lock_destroy(lock);
}

// Before this process has threads. The first `locking` writers take the lock.
static bool run_writers(const char *path, uint64_t first_id, int locking)
{
    fflush(stdout);
    for (int writer = 0; writer < WRITERS; writer++) {
        if (fork() != 0)
            continue;
        open_context();
        for (int round = 0; round < ROUNDS; round++)
            add_one_row(path, first_id + (uint64_t)writer * ROUNDS + round, writer < locking);
        _exit(0);
    }
    bool succeeded = true;
    for (int status = 0; wait(&status) > 0;)
        succeeded &= status == 0;
    return succeeded;
}

static bool give_up(uint64_t done, uint64_t total, void *unused)
{
    (void)unused;
    return done != total;
}

static bool is_locked(const char *path)
{
    cgrt_file_lock *lock = NULL;
    cgrt_error *error = cgrt_file_lock_create(path, give_up, NULL, &lock);
    cgrt_file_lock_destroy(lock);
    return error && fails_with(error, CGRT_ERROR_CANCELLED, "waiting");
}

static void test_processes(void)
{
    const uint64_t rows = (uint64_t)WRITERS * ROUNDS;
    ok(run_writers("shared", 0, WRITERS) && rows_in("shared") == rows,
       "processes that lock a file, from before it exists, lose no row");
    ok(run_writers("shared", rows, 1) && rows_in("shared") == 2 * rows,
       "nor do those that try again after a conflict");
    save_flags = CGRT_SAVE_CHANGES;
    ok(run_writers("shared", 2 * rows, 1) && rows_in("shared") == 3 * rows,
       "nor do those that save only their changes");
    save_flags = 0;
    cgrt_file_lock *lock = NULL;
    MUST(cgrt_file_lock_create("shared", NULL, NULL, &lock));
    fflush(stdout);
    if (fork() == 0) {
        cgrt_file_lock_destroy(lock);
        _exit(0);
    }
    ok(wait(NULL) > 0 && is_locked("shared"), "a forked child cannot end its parent's turn");
    cgrt_file_lock_destroy(lock);
}

static void test_locks(void)
{
    cgrt_file_lock *lock = NULL;
    MUST(cgrt_file_lock_create("new", NULL, NULL, &lock));
    bool held = is_locked("./new") && !is_locked("another") && access("new", F_OK) != 0;
    put("new", 1);
    put("new", 2);
    held &= is_locked("new");
    cgrt_file_lock_destroy(lock);
    glob_t found;
    ok(held && !is_locked("new") && glob(".cgrt*", 0, NULL, &found) == GLOB_NOMATCH,
       "a lock lasts through its holder's saves, and leaves nothing behind");

    cgrt_index *index = load("new");
    has_no_locks = true;
    bool refused = fails_with(save(index, "new"), CGRT_ERROR_IO, "cannot be locked") &&
                   fails_with(cgrt_file_lock_create("new", NULL, NULL, &lock), CGRT_ERROR_IO,
                              "cannot be locked");
    add(index, 3);
    MUST(overwrite(index, "new"));
    has_no_locks = false;
    ok(refused && rows_in("new") == 2, "without locks, a file's own index can only overwrite it");
    cgrt_index_destroy(index);
}

int main(void)
{
    char folder[] = "/tmp/cgrt-test-XXXXXX";
    MUST_SYSTEM(mkdtemp(folder) && chdir(folder) == 0);
    test_processes();
    open_context();
    test_many_files();
    for (save_flags = 0; save_flags <= CGRT_SAVE_CHANGES; save_flags += CGRT_SAVE_CHANGES) {
        const char *kind = save_flags ? "changes" : "whole";
        tap_group("%s", kind);
        MUST_SYSTEM(mkdir(kind, 0700) == 0 && chdir(kind) == 0);
        test_conflicts();
        test_other_names();
        test_disguised_change();
        test_overtaking();
        test_threads();
        test_locks();
        if (save_flags)
            test_appenders();
    }
    cgrt_stream_destroy(stream);
    cgrt_context_destroy(context);
    remove_folder(folder);
    return tap_done();
}
