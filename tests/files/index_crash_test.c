// Saving changes with a kill, a full disk or an error at every call that changes a file. Files do
// not depend on the backend, and a child of fork() cannot use CUDA, so this runs on the CPU.
#include "support/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DIM = 40, FIRST_ROWS = 4, STEPS = 9 };

typedef enum fault { KILL, KILL_HALFWAY, DISK_FULL, ONE_ERROR } fault;

// Shared with the children.
typedef struct trial {
    fault kind;
    uint64_t failing_call;
    uint64_t calls;
    uint64_t renames;
    uint64_t acknowledged;
    uint64_t failed_saves;
    bool acknowledged_unsynced;
    bool has_no_room_for_copies;
} trial;

static trial *shared;
static bool is_armed;
static bool has_unsynced_data;
static bool has_unsynced_name;
static cgrt_context *context;
static cgrt_stream *stream;

// Whether the call is to fail. A write may do half its work first.
static bool fails(size_t *count)
{
    if (!is_armed || ++shared->calls < shared->failing_call)
        return false;
    bool is_first = shared->calls == shared->failing_call;
    if (is_first && count && *count > 1 && shared->kind != KILL && shared->kind != ONE_ERROR) {
        *count /= 2;
        return false;
    }
    if (shared->kind == KILL || shared->kind == KILL_HALFWAY)
        raise(SIGKILL);
    errno = shared->kind == DISK_FULL ? ENOSPC : EIO;
    return is_first || shared->kind == DISK_FULL;
}

static int sync_unless_failing(int descriptor)
{
    if (fails(NULL))
        return -1;
    // Only a file is open for writing. A real sync would add nothing but time.
    *((fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY ? &has_unsynced_name
                                                           : &has_unsynced_data) = false;
    return 0;
}

// The library's calls come here.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
ssize_t write(int descriptor, const void *bytes, size_t count)
{
    if (is_armed && shared->has_no_room_for_copies) {
        errno = ENOSPC;
        return -1;
    }
    has_unsynced_data = true;
    return fails(&count) ? -1 : syscall(SYS_write, descriptor, bytes, count);
}

ssize_t pwrite(int descriptor, const void *bytes, size_t count, off_t offset)
{
    has_unsynced_data = true;
    return fails(&count) ? -1 : syscall(SYS_pwrite64, descriptor, bytes, count, offset);
}

int ftruncate(int descriptor, off_t size)
{
    return fails(NULL) ? -1 : (int)syscall(SYS_ftruncate, descriptor, size);
}

int renameat(int from_folder, const char *from, int to_folder, const char *to)
{
    if (fails(NULL))
        return -1;
    shared->renames += is_armed;
    shared->acknowledged_unsynced |= has_unsynced_data;
    has_unsynced_name = true;
    return (int)syscall(SYS_renameat2, from_folder, from, to_folder, to, 0);
}

int fsync(int descriptor)
{
    return sync_unless_failing(descriptor);
}

int fdatasync(int descriptor)
{
    return sync_unless_failing(descriptor);
}
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

static void add_row(cgrt_index *index, uint64_t id)
{
    float row[DIM];
    for (int i = 0; i < DIM; i++)
        row[i] = (float)(id * DIM + (uint64_t)i);
    MUST(cgrt_index_add(index, stream, 1, &id, row, CGRT_AUTO));
}

static bool saves_changes(cgrt_index *index)
{
    const cgrt_save_desc desc = {sizeof desc, "file", .flags = CGRT_SAVE_CHANGES};
    cgrt_error *error = cgrt_index_save_to(index, stream, &desc, NULL);
    if (!error)
        shared->acknowledged_unsynced |= has_unsynced_data || has_unsynced_name;
    shared->failed_saves += error != NULL;
    cgrt_error_destroy(error);
    return !error;
}

// Gives how many rows the file has. Their ids count up from 0, and their values must be right.
static uint64_t load(cgrt_index **index)
{
    cgrt_index_info info = {.struct_size = sizeof info};
    MUST(cgrt_index_load(stream, "file", NULL, NULL, index));
    MUST(cgrt_index_get_info(*index, &info));
    for (uint64_t id = 0; id < info.count; id++) {
        float row[DIM];
        MUST(cgrt_index_get(*index, stream, 1, &id, row, CGRT_AUTO));
        for (int i = 0; i < DIM; i++)
            MUST_SYSTEM(row[i] == (float)(id * DIM + (uint64_t)i));
    }
    return info.count;
}

// It starts from a file with a torn record, and goes on until the file has been rewritten.
static bool write_rows(void)
{
    cgrt_index *index = NULL;
    const cgrt_index_config config = {sizeof config, DIM, .metric = CGRT_METRIC_DOT};
    MUST(cgrt_index_create(context, &config, &index));
    for (uint64_t id = 0; id < FIRST_ROWS; id++)
        add_row(index, id);
    MUST(cgrt_index_save(index, stream, "file", NULL, NULL));
    int descriptor = open("file", O_WRONLY | O_APPEND);
    MUST_SYSTEM(write(descriptor, "CHNG", 4) == 4 && close(descriptor) == 0);
    shared->acknowledged = FIRST_ROWS;
    is_armed = true;
    for (uint64_t id = FIRST_ROWS; id < FIRST_ROWS + STEPS; id++) {
        add_row(index, id);
        if (saves_changes(index))
            shared->acknowledged = id + 1;
    }
    is_armed = false;
    // After one error, the same index must be able to go on.
    return shared->kind != ONE_ERROR || saves_changes(index);
}

static bool recover(void)
{
    cgrt_index *index = NULL;
    const uint64_t rows = load(&index);
    bool is_whole = shared->kind == ONE_ERROR
                        ? rows == FIRST_ROWS + STEPS
                        : rows == shared->acknowledged || rows == shared->acknowledged + 1;
    add_row(index, rows);
    return is_whole && saves_changes(index) && load(&index) == rows + 1;
}

// Returns the child's status.
static int in_child(bool (*body)(void))
{
    fflush(stdout);
    if (fork() == 0) {
        cgrt_context_config config;
        cgrt_context_config_init(&config, sizeof config);
        config.backend = CGRT_BACKEND_CPU;
        config.kernel_path = CGRT_KERNEL_PATH_CPU;
        MUST(cgrt_context_create(&config, &context));
        MUST(cgrt_stream_get(context, CGRT_ROLE_GENERAL, &stream));
        _exit(!body());
    }
    int status = 0;
    MUST_SYSTEM(wait(&status) > 0);
    return status;
}

static void test_fault(fault kind, uint64_t calls, const char *name)
{
    uint64_t wrong = 0;
    for (uint64_t call = 1; call <= calls; call++) {
        *shared = (trial){kind, .failing_call = call};
        int status = in_child(write_rows);
        bool has_struck = kind <= KILL_HALFWAY ? WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL
                                               : status == 0 && shared->calls >= call &&
                                                     (kind == ONE_ERROR || shared->failed_saves);
        if (has_struck && in_child(recover) == 0 && !shared->acknowledged_unsynced)
            continue;
        note("call %d: status %d, %d rows acknowledged", (int)call, status,
             (int)shared->acknowledged);
        wrong++;
    }
    ok(!wrong, "%s at each of %d calls loses nothing that was acknowledged", name, (int)calls);
}

int main(void)
{
    char folder[] = "/tmp/cgrt-test-XXXXXX";
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    MUST_SYSTEM(shared != MAP_FAILED && mkdtemp(folder) && chdir(folder) == 0);
    shared->failing_call = UINT64_MAX;
    bool succeeded = in_child(write_rows) == 0 && !shared->failed_saves;
    const uint64_t calls = shared->calls;
    ok(succeeded && shared->renames && shared->renames < STEPS / 2 && calls > (uint64_t)2 * STEPS &&
           !shared->acknowledged_unsynced,
       "appends and rewrites are synced before they return");
    *shared = (trial){.failing_call = UINT64_MAX, .has_no_room_for_copies = true};
    ok(in_child(write_rows) == 0 && !shared->failed_saves && !shared->renames &&
           in_child(recover) == 0,
       "with no room to rewrite the file, changes are still appended");
    test_fault(KILL, calls, "a kill");
    test_fault(KILL_HALFWAY, calls, "a kill halfway through a write");
    test_fault(DISK_FULL, calls, "a full disk");
    test_fault(ONE_ERROR, calls, "an error");
    remove_folder(folder);
    return tap_done();
}
