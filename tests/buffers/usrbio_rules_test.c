// What 3FS's clients rely on.
#include "support/buffers.h"
#include "support/driver.h"

#include <errno.h>
#include <fcntl.h>
#include <hf3fs_usrbio_gdr.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

_Static_assert(HF3FS_SUPER_MAGIC == 0x8f3f5fff && HF3FS_MEM_MANAGED == 2, "3FS's values");

enum { SIZE = 65536, BLOCK = 4096 };
static const char MOUNT[] = "/tmp";
static const char TEXT[] = "0123456789";

static struct hf3fs_iov iov;

static struct hf3fs_ior ring_for(bool read, int entries, int io_depth, int timeout)
{
    struct hf3fs_ior ior;
    MUST_SYSTEM(!hf3fs_iorcreate4(&ior, MOUNT, entries, read, io_depth, timeout, -1, 0));
    return ior;
}

static int prep(const struct hf3fs_ior *ior, size_t at, int fd, size_t offset, uint64_t bytes)
{
    return hf3fs_prep_io(ior, &iov, ior->for_read, iov.base + at, fd, offset, bytes, NULL);
}

// The result of one whole I/O, or the error of queueing it.
static int64_t transfer(bool read, size_t at, int fd, size_t offset, uint64_t bytes)
{
    struct hf3fs_ior ior = ring_for(read, 1, 0, 0);
    struct hf3fs_cqe done = {.result = prep(&ior, at, fd, offset, bytes)};
    if (done.result >= 0)
        MUST_SYSTEM(hf3fs_wait_for_ios(&ior, &done, 1, 1, NULL) == 1);
    hf3fs_iordestroy(&ior);
    return done.result;
}

static int wait_for(const struct hf3fs_ior *ior, int wanted, long milliseconds)
{
    struct hf3fs_cqe done[8];
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec / 1000000 + milliseconds) / 1000;
    until.tv_nsec = (until.tv_nsec / 1000000 + milliseconds) % 1000 * 1000000;
    return hf3fs_wait_for_ios(ior, done, COUNT(done), wanted, &until);
}

static int reopened(int descriptor, int flags)
{
    char path[48];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    int made = open(path, flags);
    MUST_SYSTEM(made >= 0 && hf3fs_reg_fd(made, 0) <= 0);
    return made;
}

static void forget(int descriptor)
{
    hf3fs_dereg_fd(descriptor);
    close(descriptor);
}

static void test_registration(void)
{
    unsigned before = open_descriptors();
    int file = scratch_file(TEXT, 10);
    int other = scratch_file("abc", 3);
    int name = hf3fs_reg_fd(file, 0);
    struct stat original;
    struct stat duplicate;
    ok(name < 0 && -name != file && !fstat(file, &original) && !fstat(-name, &duplicate) &&
           original.st_ino == duplicate.st_ino,
       "reg_fd gives a negated duplicate");
    ok(transfer(true, 0, name, 0, 20) == 10 && transfer(true, 0, -name, 0, 20) == 10 &&
           transfer(true, 0, file, 0, 20) == 10 && transfer(true, 0, -file, 0, 20) == 10,
       "prep_io takes either descriptor, with either sign");
    MUST_SYSTEM(dup2(other, file) == file);
    ok(hf3fs_reg_fd(file, 0) == EINVAL && transfer(true, 0, name, 0, 20) == 10,
       "registering a number again is refused");
    close(file);
    int second_name = hf3fs_reg_fd(other, 0);
    ok(second_name != -file && transfer(true, 0, name, 0, 2) == 2,
       "a file that was closed stays registered, under both numbers");
    hf3fs_dereg_fd(file);
    forget(other);
    ok(transfer(true, 0, name, 0, 1) == -EBADF && transfer(true, 0, file, 0, 1) == -EBADF &&
           open_descriptors() == before,
       "dereg_fd ends both, and leaves no descriptor open");
    int ends[4];
    MUST_SYSTEM(pipe(ends) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, ends + 2) == 0);
    ok(hf3fs_reg_fd(ends[0], 0) == EBADF && hf3fs_reg_fd(ends[2], 0) == EBADF &&
           !hf3fs_is_hf3fs(ends[0]),
       "a pipe or a socket is EBADF");
    for (size_t i = 0; i < COUNT(ends); i++)
        close(ends[i]);
    int folder = open(MOUNT, O_RDONLY);
    ok(hf3fs_is_hf3fs(folder), "a directory is of 3FS");
    close(folder);
}

static void test_requests(int file)
{
    int write_only = reopened(file, O_WRONLY | O_APPEND);
    int read_only = reopened(file, O_RDONLY);
    struct hf3fs_ior full = ring_for(true, 1, 0, 0);
    MUST_SYSTEM(prep(&full, 0, file, 0, 1) == 0);
    ok(hf3fs_prep_io(&full, &iov, false, iov.base, STDIN_FILENO, 0, 1, NULL) == -EINVAL &&
           prep(&full, SIZE, STDIN_FILENO, 0, 1) == -EINVAL &&
           prep(&full, 0, INT_MAX, 0, 1) == -EINVAL && prep(&full, 0, INT_MIN, 0, 1) == -EINVAL &&
           prep(&full, 0, STDIN_FILENO, 0, 1) == -EBADF &&
           prep(&full, 0, write_only, 0, 1) == -EACCES && prep(&full, 0, file, 0, 1) == -EAGAIN &&
           transfer(false, 0, read_only, 0, 1) == -EACCES,
       "errors come in order: EINVAL, EBADF, EACCES, EAGAIN");
    hf3fs_iordestroy(&full);
    char text[16] = "";
    memcpy(iov.base, "xy", sizeof "xy");
    ok(transfer(false, 0, write_only, 3, 2) == 2 && pread(file, text, 15, 0) == 10 &&
           strcmp(text, "012xy56789") == 0 && fcntl(write_only, F_GETFL) & O_APPEND,
       "a write lands at its offset despite O_APPEND, which the caller keeps");
    ok(transfer(true, 0, file, 0, 0) == -EINVAL, "a length of 0 is refused");
    iov.base[BLOCK] = 0;
    ok(transfer(true, BLOCK - 4, file, 0, 4) == 4 &&
           transfer(true, BLOCK - 4, file, 0, 5) == -EINVAL && iov.base[BLOCK] == 0,
       "I/O across two blocks completes with EINVAL");
    forget(write_only);
    forget(read_only);
}

typedef struct producer {
    const struct hf3fs_ior *ior;
    int file;
} producer;

static void *produce_six(void *argument)
{
    const producer *job = argument;
    for (size_t queued = 0; queued < 6; usleep(1000))
        queued += prep(job->ior, queued, job->file, 0, 1) >= 0;
    return NULL;
}

static void test_batches(int file)
{
    struct hf3fs_ior ior = ring_for(true, 8, -4, 20);
    bool started = true;
    for (int round = 0; round < 2; round++)
        started &= prep(&ior, 0, file, 0, 1) >= 0 && wait_for(&ior, 1, 20000) == 1;
    ok(started, "a short batch starts within its timeout, though nobody submits it");
    hf3fs_iordestroy(&ior);

    ior = ring_for(true, 8, -4, 600000);
    for (size_t i = 0; i < 5; i++)
        prep(&ior, i, file, 0, 1);
    ok(wait_for(&ior, 4, 20000) == 4 && wait_for(&ior, 1, 30) == 0,
       "a full batch starts at once, and the rest waits");
    ok(!hf3fs_submit_ios(&ior) && wait_for(&ior, 1, 30) == 0,
       "submitting a short batch awaits the timeout");
    hf3fs_iordestroy(&ior);

    char written = 0;
    ior = ring_for(false, 8, -4, 600000);
    iov.base[0] = '!';
    MUST_SYSTEM(prep(&ior, 0, file, 9, 1) >= 0 && !hf3fs_submit_ios(&ior));
    hf3fs_iordestroy(&ior);
    ok(pread(file, &written, 1, 9) == 1 && written == '!',
       "destroying the ring does not lose a write that awaits its batch");

    ior = ring_for(true, 2, -4, 0);
    prep(&ior, 0, file, 0, 1);
    ok(!hf3fs_submit_ios(&ior) && wait_for(&ior, 1, 20000) == 1, "with no timeout, it starts it");
    hf3fs_iordestroy(&ior);

    ior = ring_for(true, 2, 0, 0);
    pthread_t thread;
    MUST_SYSTEM(pthread_create(&thread, NULL, produce_six, &(producer){&ior, file}) == 0);
    int first = wait_for(&ior, 6, 20000);
    for (int total = first; total < 6;)
        total += wait_for(&ior, 1, 20000);
    pthread_join(thread, NULL);
    ok(first == 6, "min_results is not capped at the ring's entries");
    hf3fs_iordestroy(&ior);
}

static void test_creation(void)
{
    struct hf3fs_ior ior = {0};
    struct hf3fs_iov made = {0};
    char long_path[257] = "";
    memset(long_path, '/', 256);
    ok(hf3fs_iorcreate(&ior, "", 1, true, 0, 0) == -EINVAL &&
           hf3fs_iorcreate(&ior, long_path, 1, true, 0, 0) == -EINVAL &&
           hf3fs_iovcreate(&made, long_path, 1, 0, 0) == -EINVAL &&
           !hf3fs_iorcreate4(&ior, long_path + 1, 1, true, 0, 0, 0, 1 | 1024),
       "a mount point has 1 to 255 bytes, and unknown flags are ignored");
    hf3fs_iordestroy(&ior);
    ok(hf3fs_iorcreate3(&ior, MOUNT, 1, true, -1, 0, -5, 0) == -EINVAL &&
           hf3fs_iovcreate(&made, MOUNT, 100, 101, 0) == -EINVAL,
       "a negative timeout and a block over the size are refused");
    const enum hf3fs_mem_type of_null = hf3fs_iov_mem_type(NULL);
    ok(of_null == HF3FS_MEM_HOST && hf3fs_iov_device_id(NULL) == -1 && !hf3fs_iovsync(&iov, 7),
       "NULL is host memory, and syncing host memory always works");
}

static bool wraps_under_own_id(const rig *r, const struct hf3fs_iov *live)
{
    struct hf3fs_iov again = {0};
    const uint8_t *id = (const uint8_t *)live->id;
    put_random(r, live->base, SIZE, 4);
    bool right = !hf3fs_iovwrap(&again, live->base, id, MOUNT, SIZE, 0, -1) &&
                 again.base == live->base && memcmp(again.id, id, sizeof again.id) == 0;
    hf3fs_iovdestroy(&again);
    right &= !hf3fs_iovopen(&again, id, MOUNT, SIZE, 0, -1) && holds_random(r, again.base, SIZE, 4);
    hf3fs_iovdestroy(&again);
    return right &&
           hf3fs_iovwrap(&again, live->base, (uint8_t *)iov.id, MOUNT, SIZE, 0, -1) == -EEXIST;
}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
static void test_devices(const rig *r)
{
    struct hf3fs_iov made[5] = {0};
    const int on_device = r->gpu ? HF3FS_MEM_DEVICE : HF3FS_MEM_HOST;
    ok(!hf3fs_iovcreate(&made[0], MOUNT, SIZE, 0, -1) && made[0].numa == -1 &&
           hf3fs_iov_mem_type(&made[0]) == HF3FS_MEM_HOST,
       "a negative numa means the host");
    ok(!hf3fs_iovcreate_device(&made[1], MOUNT, SIZE, 0, 0) && made[1].numa == (r->gpu ? -1 : 0) &&
           !hf3fs_iovcreate_gpu(&made[2], MOUNT, SIZE, 0, 0) &&
           hf3fs_iov_mem_type(&made[1]) == on_device && hf3fs_iov_mem_type(&made[2]) == on_device,
       "the _device and _gpu calls give %s", r->gpu ? "the device" : "the host");
    ok(wraps_under_own_id(r, &made[0]) && wraps_under_own_id(r, &made[1]),
       "a live buffer can be wrapped under its own id, which outlasts the wrapper");
    const uint8_t *id = (uint8_t *)made[1].id;
    const int without = r->gpu ? 0 : -ENOTSUP;
    ok(hf3fs_iovopen_device(&made[3], id, MOUNT, SIZE, 0, 0) == without &&
           hf3fs_iovwrap_device(&made[4], made[1].base, id, MOUNT, SIZE, 0, 0) == without &&
           hf3fs_iov_mem_type(&made[3]) == on_device && hf3fs_iov_mem_type(&made[4]) == on_device,
       "opening and wrapping on a device %s", r->gpu ? "work" : "are ENOTSUP");
    for (size_t i = 0; i < COUNT(made); i++)
        hf3fs_iovdestroy(&made[i]);
    const int bad = r->gpu ? hf3fs_gdr_device_count() : -1;
    ok(hf3fs_iovcreate_device(made, MOUNT, SIZE, 0, bad) == -ENODEV &&
           hf3fs_iovopen_device(made, (uint8_t *)iov.id, MOUNT, SIZE, 0, bad) == -ENODEV &&
           hf3fs_iovwrap_device(made, iov.base, NULL, MOUNT, SIZE, 0, bad) == -ENODEV,
       "a bad device is ENODEV");
    if (!r->gpu)
        return;
    void *memory = NULL;
    CU(cuMemAlloc_v2(&memory, SIZE));
    ok(!hf3fs_iovwrap_device(made, memory, NULL, MOUNT, SIZE, 0, 0) && wraps_under_own_id(r, made),
       "cudaMalloc memory can be wrapped twice under one id");
    hf3fs_iovdestroy(made);
    CU(cuMemFree_v2(memory));
}

static void test_links_and_holes(void)
{
    char target[] = "/tmp/cgrt-XXXXXX";
    char link_name[32];
    struct stat status = {0};
    int file = mkstemp(target);
    snprintf(link_name, sizeof link_name, "%s-link", target);
    ok(!hf3fs_hardlink(target, link_name) && !fstat(file, &status) && status.st_nlink == 2 &&
           hf3fs_hardlink(target, link_name) == EEXIST && !unlink(target) &&
           hf3fs_hardlink(target, link_name) == ENOENT,
       "hardlink gives 0 or a positive errno");
    MUST_SYSTEM(!unlink(link_name) && !fstat(file, &status));
    const size_t chunk = (size_t)status.st_blksize;
    char *bytes = test_alloc(4, chunk);
    memset(bytes, 1, 4 * chunk);
    MUST_SYSTEM(write(file, bytes, 4 * chunk) == (ssize_t)(4 * chunk));
    static const size_t zeros[1001];
    const size_t starts[] = {chunk, 3 * chunk};
    ok(hf3fs_punchhole(file, 2, starts, (size_t[]){2 * chunk, 4 * chunk - 1}, 0) == EINVAL &&
           hf3fs_punchhole(file, 1, starts, zeros, 0) == EINVAL &&
           hf3fs_punchhole(file, 1001, zeros, zeros, 0) == EINVAL &&
           !hf3fs_punchhole(file, 1000, zeros, zeros, 0) &&
           hf3fs_punchhole(-1, 1, zeros, zeros, 0) == EBADF &&
           pread(file, bytes, 1, (off_t)chunk) == 1 && bytes[0] == 1,
       "punchhole refuses a bad bound or count, and then frees nothing");
    int result = hf3fs_punchhole(file, 2, starts, (size_t[]){2 * chunk, 5 * chunk}, 9);
    if (result == EOPNOTSUPP)
        skip("punching holes", "the file system of /tmp has none");
    else
        ok(!result && pread(file, bytes, 4 * chunk, 0) == (ssize_t)(4 * chunk) &&
               bytes[chunk - 1] && !bytes[chunk] && !bytes[2 * chunk - 1] && bytes[2 * chunk] &&
               !bytes[4 * chunk - 1] && lseek(file, 0, SEEK_END) == (off_t)(4 * chunk),
           "it frees each range, and keeps the length");
    free(bytes);
    close(file);
}

static void run(rig *r)
{
    setenv("HF3FS_GDR_ENABLED", r->gpu ? "" : "0", 1);
    MUST_SYSTEM(!hf3fs_iovcreate(&iov, MOUNT, SIZE, BLOCK, 0));
    test_devices(r);
    if (!r->gpu) {
        int file = scratch_file(TEXT, 10);
        MUST_SYSTEM(hf3fs_reg_fd(file, 0) <= 0);
        test_registration();
        test_requests(file);
        test_batches(file);
        test_creation();
        test_links_and_holes();
        forget(file);
    }
    hf3fs_iovdestroy(&iov);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
