// The USRBIO interface. Its settings are tried in child processes, with the GPU shown and hidden.
#include "support/buffers.h"
#include "support/child.h"
#include "support/driver.h"

#include <errno.h>
#include <fcntl.h>
#include <hf3fs_usrbio_gdr.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SIZE (4 * MIB)
static const char MOUNT[] = "/tmp";

typedef struct settings {
    char enabled[8];
    char fallback[8];
    char backend[8];
    char cgrt_fallback[8];
} settings;

// "device", "host", "host+log", "ENODEV" or "EINVAL", and "+available" if devices can be had.
static void try_settings(const settings *given, char *outcome, size_t size)
{
    setenv("HF3FS_GDR_ENABLED", given->enabled, 1);
    setenv("HF3FS_GDR_FALLBACK", given->fallback, 1);
    setenv("CGRT_BACKEND", given->backend, 1);
    setenv("CGRT_FALLBACK", given->cgrt_fallback, 1);
    int log = memfd_create("log", 0);
    int saved = dup(STDERR_FILENO);
    dup2(log, STDERR_FILENO);
    struct hf3fs_iov iov = {0};
    int result = hf3fs_iovcreate_device(&iov, MOUNT, 4096, 0, 0);
    bool logged = lseek(log, 0, SEEK_END) > 0;
    bool available = hf3fs_gdr_available() && hf3fs_gdr_device_count() > 0;
    dup2(saved, STDERR_FILENO);
    const char *place = hf3fs_iov_mem_type(&iov) == HF3FS_MEM_DEVICE ? "device" : "host";
    snprintf(outcome, size, "%s%s%s", result ? strerrorname_np(-result) : place,
             logged ? "+log" : "", available ? "+available" : "");
    hf3fs_iovdestroy(&iov);
    close(log);
    close(saved);
}

typedef struct invitation {
    uint8_t id[16];
    hf3fs_gpu_ipc_handle_t handle;
} invitation;

static bool play(rig *r, const char *role, int socket)
{
    settings given;
    char outcome[32];
    while (strcmp(role, "settings") == 0 && hear(socket, &given, sizeof given)) {
        try_settings(&given, outcome, sizeof outcome);
        tell(socket, outcome, sizeof outcome);
    }
    invitation theirs;
    while (hear(socket, &theirs, sizeof theirs)) {
        struct hf3fs_iov by_id = {0};
        struct hf3fs_iov by_handle = {0};
        bool right = !hf3fs_iovopen(&by_id, theirs.id, MOUNT, SIZE, 0, 0) &&
                     !hf3fs_iov_import_handle(&by_handle, &theirs.handle, MOUNT) &&
                     by_handle.size == SIZE && memcmp(by_handle.id, theirs.id, 16) == 0 &&
                     holds_random(r, by_id.base, SIZE, 1) &&
                     holds_random(r, by_handle.base, SIZE, 1);
        int type = right ? hf3fs_iov_mem_type(&by_id) : -1;
        hf3fs_iovdestroy(&by_id);
        hf3fs_iovdestroy(&by_handle);
        tell(socket, &type, sizeof type);
    }
    return true;
}

static void expect(const child *other, settings given, const char *expected)
{
    char outcome[32] = "";
    tell(other->socket, &given, sizeof given);
    hear(other->socket, outcome, sizeof outcome);
    if (!ok(strcmp(outcome, expected) == 0,
            "ENABLED=%s FALLBACK=%s CGRT_BACKEND=%s CGRT_FALLBACK=%s: %s", given.enabled,
            given.fallback, given.backend, given.cgrt_fallback, expected))
        note("got %s", outcome);
}

// On the CPU backend, the child sees no GPU even where there is one.
static void test_settings(rig *r)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    char *saved = visible ? strdup(visible) : NULL;
    if (!r->gpu)
        setenv("CUDA_VISIBLE_DEVICES", "", 1);
    child other = child_start(r, "settings");
    if (saved)
        setenv("CUDA_VISIBLE_DEVICES", saved, 1);
    else
        unsetenv("CUDA_VISIBLE_DEVICES");
    free(saved);
    static const char *const fallbacks[][2] = {
        {"", "host"}, {"auto", "host"}, {"host", "host+log"}, {"fail", "ENODEV"}};
    const char *const device = "device+available";
    for (size_t i = 0; i < COUNT(fallbacks); i++) {
        settings given = {0};
        snprintf(given.fallback, sizeof given.fallback, "%s", fallbacks[i][0]);
        expect(&other, given, r->gpu ? device : fallbacks[i][1]);
        given.enabled[0] = '0';
        expect(&other, given, "host");
        given.enabled[0] = '1';
        expect(&other, given, r->gpu ? device : "ENODEV");
    }
    expect(&other, (settings){"", "", "", "fail"}, r->gpu ? device : "ENODEV");
    expect(&other, (settings){"", "auto", "", "fail"}, r->gpu ? device : "host");
    expect(&other, (settings){"", "", "cuda", "auto"}, r->gpu ? device : "ENODEV");
    expect(&other, (settings){"", "auto", "cuda", ""}, r->gpu ? device : "host");
    expect(&other, (settings){"1", "", "cpu", ""}, r->gpu ? device : "ENODEV");
    expect(&other, (settings){"0", "", "cuda", "fail"}, "host");
    expect(&other, (settings){"", "", "cpu", "fail"}, "host");
    expect(&other, (settings){"yes", "", "", ""}, "EINVAL+log");
    expect(&other, (settings){"", "never", "", ""}, "EINVAL+log");
    ok(child_finish(&other), "the child ends cleanly");
}

static int read_whole(const struct hf3fs_iov *iov, int descriptor)
{
    enum { PARTS = 128 };
    struct hf3fs_ior ior;
    struct hf3fs_cqe done[PARTS + 1];
    const size_t part = SIZE / PARTS;
    bool right = !hf3fs_iorcreate4(&ior, MOUNT, PARTS, true, 0, 0, -1, 0);
    for (size_t i = 0; i < PARTS; i++)
        right &= hf3fs_prep_io(&ior, iov, true, iov->base + i * part, descriptor, i * part, part,
                               done + i) == (int)i;
    right &= hf3fs_prep_io(&ior, iov, true, iov->base, descriptor, 0, 1, NULL) == -EAGAIN &&
             !hf3fs_submit_ios(&ior) &&
             hf3fs_wait_for_ios(&ior, done, PARTS + 1, PARTS, NULL) == PARTS;
    for (size_t i = 0; right && i < PARTS; i++)
        right = done[i].result == (int64_t)part && done[i].userdata == done + done[i].index;
    hf3fs_iordestroy(&ior);
    return right && !hf3fs_iovsync(iov, 1);
}

static void test_buffers(rig *r, int descriptor, int numa, int type)
{
    struct hf3fs_iov iov;
    struct hf3fs_iov other_iov;
    MUST_SYSTEM(hf3fs_iovcreate(&iov, MOUNT, SIZE, MIB, numa) == 0);
    ok(iov.size == SIZE && iov.block_size == MIB && iov.numa == numa &&
           strcmp(iov.mount_point, MOUNT) == 0 && hf3fs_iov_mem_type(&iov) == type &&
           hf3fs_iov_device_id(&iov) == (type ? 0 : -1) && !hf3fs_iovsync(&iov, 0) &&
           read_whole(&iov, descriptor) && holds_random(r, iov.base, SIZE, 1),
       "numa %d gives memory of type %d, which a ring fills", numa, type);
    invitation ours;
    memcpy(ours.id, iov.id, sizeof ours.id);
    int seen = hf3fs_iov_export_handle(&iov, &ours.handle) - 1;
    child other = child_start(r, "opener");
    tell(other.socket, &ours, sizeof ours);
    hear(other.socket, &seen, sizeof seen);
    ok(child_finish(&other) && seen == type, "another process opens it by id, and by handle");
    bool too_large = hf3fs_iovopen(&other_iov, ours.id, MOUNT, SIZE + 1, 0, numa) == -EINVAL;
    hf3fs_iovunlink(&iov);
    ok(too_large && hf3fs_iovopen(&other_iov, ours.id, MOUNT, SIZE, 0, numa) == -ENOENT,
       "but not more than there is, and not after an unlink");
    hf3fs_iovdestroy(&iov);
    hf3fs_iovdestroy(&iov);
}

static void test_wrapping(rig *r, int descriptor)
{
    void *memory[3] = {test_alloc(SIZE, 1)};
    if (r->gpu) {
        CU(cuMemAlloc_v2(&memory[1], SIZE));
        CU(cuMemAllocManaged(&memory[2], SIZE, 1));
    }
    for (int type = 0; type < (r->gpu ? 3 : 1); type++) {
        struct hf3fs_iov iov;
        hf3fs_gpu_ipc_handle_t handle;
        uint8_t id[16];
        MUST_SYSTEM(getentropy(id, sizeof id) == 0);
        bool right = !hf3fs_iovwrap(&iov, memory[type], id, MOUNT, SIZE, 0, 0) &&
                     iov.base == memory[type] && memcmp(iov.id, id, sizeof id) == 0 &&
                     hf3fs_iov_mem_type(&iov) == type && read_whole(&iov, descriptor) &&
                     hf3fs_iov_export_handle(&iov, &handle) == (type == 1 ? 0 : -ENOTSUP);
        hf3fs_iovdestroy(&iov);
        ok(right && holds_random(r, memory[type], SIZE, 1),
           "wrapped memory of type %d is detected, filled, and stays the caller's", type);
        if (type)
            CU(cuMemFree_v2(memory[type]));
    }
    free(memory[0]);
}

static int wait_briefly(const struct hf3fs_ior *ior, struct hf3fs_cqe *done, int wanted)
{
    struct timespec soon;
    clock_gettime(CLOCK_REALTIME, &soon);
    soon.tv_nsec += 30000000;
    return hf3fs_wait_for_ios(ior, done, 4, wanted, &soon);
}

static void test_batches(const struct hf3fs_iov *iov, int descriptor)
{
    struct hf3fs_ior ior;
    struct hf3fs_cqe done[4];
    MUST_SYSTEM(hf3fs_iorcreate2(&ior, MOUNT, 4, true, 2, 1, 0) == 0);
    for (int i = 0; i < 3; i++)
        hf3fs_prep_io(&ior, iov, true, iov->base + i, descriptor, 0, 1, NULL);
    bool exact = !hf3fs_submit_ios(&ior) && hf3fs_wait_for_ios(&ior, done, 4, 2, NULL) == 2 &&
                 wait_briefly(&ior, done, 1) == 0;
    hf3fs_prep_io(&ior, iov, true, iov->base + 3, descriptor, SIZE - 5, 9, NULL);
    ok(exact && hf3fs_wait_for_ios(&ior, done, 4, 2, NULL) == 2 &&
           done[0].result + done[1].result == 6 && hf3fs_io_entries(&ior) == 4 && ior.priority == 1,
       "a positive io_depth works in batches of exactly that many");
    ok(hf3fs_prep_io(&ior, iov, false, iov->base, descriptor, 0, 1, NULL) == -EINVAL &&
           hf3fs_prep_io(&ior, iov, true, iov->base + 1, descriptor, 0, SIZE, NULL) == -EINVAL &&
           hf3fs_prep_io(&ior, iov, true, done, descriptor, 0, 1, NULL) == -EINVAL &&
           hf3fs_prep_io(&ior, iov, true, iov->base, STDIN_FILENO, 0, 1, NULL) == -EBADF,
       "the wrong direction, a range outside the iov and an unregistered file are refused");
    hf3fs_iordestroy(&ior);

    int sparse = scratch_file(NULL, 0);
    MUST_SYSTEM(hf3fs_reg_fd(sparse, 0) <= 0 &&
                !hf3fs_iorcreate3(&ior, MOUNT, 4, false, -3, 0, 5, 0));
    hf3fs_prep_io(&ior, iov, false, iov->base, sparse, 8 * MIB, 4096, NULL);
    ok(!hf3fs_submit_ios(&ior) && hf3fs_wait_for_ios(&ior, done, 4, 1, NULL) == 1 &&
           done->result == 4096,
       "a negative one starts a smaller batch on submission");
    hf3fs_iordestroy(&ior);
    bool has_holes = lseek(sparse, 0, SEEK_HOLE) == 0;
    MUST_SYSTEM(!hf3fs_iorcreate4(&ior, MOUNT, 4, true, 0, 0, 0, HF3FS_IOR_FORBID_READ_HOLES));
    for (int i = 0; i < 2; i++) {
        hf3fs_prep_io(&ior, iov, true, iov->base, sparse, i ? 8 * MIB : 0, 8192, NULL);
        hf3fs_wait_for_ios(&ior, done + i, 1, 1, NULL);
    }
    hf3fs_dereg_fd(sparse);
    ok(done[0].result == (has_holes ? -ENODATA : 8192) && done[1].result == 4096 &&
           hf3fs_prep_io(&ior, iov, true, iov->base, sparse, 0, 1, NULL) == -EBADF,
       "a hole is refused if that was asked for, and so is a file once deregistered");
    hf3fs_iordestroy(&ior);
    close(sparse);
}

static void test_host_side(int descriptor)
{
    struct hf3fs_iov iov;
    struct hf3fs_ior ior;
    ok(hf3fs_iovcreate(&iov, "/no/such/folder", 1, 0, 0) == -ENOENT &&
           hf3fs_iovcreate(&iov, "/dev/null", 1, 0, 0) == -ENOTDIR &&
           hf3fs_iovcreate(&iov, MOUNT, 0, 0, 0) == -EINVAL &&
           hf3fs_iovcreate(&iov, MOUNT, SIZE_MAX, 0, 0) == -ENOMEM &&
           hf3fs_iorcreate(&ior, MOUNT, 0, true, 0, 0) == -EINVAL &&
           hf3fs_iorcreate(&ior, MOUNT, 2, true, 3, 0) == -EINVAL && hf3fs_reg_fd(-1, 0) == EBADF &&
           hf3fs_iov_import_handle(&iov, &(hf3fs_gpu_ipc_handle_t){{1}}, MOUNT) == -EINVAL,
       "bad arguments give their errno");
    char point[8] = "";
    ok(hf3fs_extract_mount_point(point, 5, "/proc/self/../version") == 6 && !*point &&
           hf3fs_extract_mount_point(point, 6, "/proc/version") == 6 &&
           strcmp(point, "/proc") == 0 &&
           hf3fs_extract_mount_point(point, 8, "/no/such/file") == -1 &&
           hf3fs_is_hf3fs(descriptor) && !hf3fs_is_hf3fs(-1) &&
           hf3fs_ior_size(8) > hf3fs_ior_size(1),
       "mount points, files and sizes are told");
    MUST_SYSTEM(hf3fs_iovcreate(&iov, MOUNT, SIZE, 0, 99) == 0);
    test_batches(&iov, descriptor);

    iov.base[0] = 0;
#ifndef __SANITIZE_THREAD__ // it allows no new thread in a forked child
    pid_t forked = fork();
    if (forked == 0) {
        struct hf3fs_iov own;
        _exit(hf3fs_iovopen(&own, (uint8_t *)iov.id, MOUNT, 0, 0, 0) ||
              !read_whole(&own, descriptor));
    }
    int status = -1;
    char *expected = random_bytes(SIZE, 1);
    ok(waitpid(forked, &status, 0) == forked && status == 0 &&
           memcmp(iov.base, expected, SIZE) == 0,
       "a forked child opens its parent's buffer, and fills it");
    free(expected);
#endif
    hf3fs_iovdestroy(&iov);
}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
static void test_deprecated(const rig *r)
{
    struct hf3fs_iov made[4] = {0};
    hf3fs_gpu_ipc_handle_t handle;
    bool right = !hf3fs_iovcreate_gpu(&made[0], MOUNT, SIZE, 0, 0) && made[0].numa == -1 &&
                 !hf3fs_iovopen_gpu(&made[1], (uint8_t *)made[0].id, MOUNT, SIZE, 0, 0) &&
                 !hf3fs_iovwrap_gpu(&made[2], made[0].base, NULL, MOUNT, SIZE, 0, 0) &&
                 !hf3fs_iov_export_gpu(&made[2], &handle) &&
                 !hf3fs_iov_import_gpu(&made[3], &handle, MOUNT);
    if (right)
        put_random(r, made[0].base, SIZE, 3);
    hf3fs_iovunlink_gpu(&made[0]);
    struct hf3fs_iov late;
    right &= hf3fs_iovopen_gpu(&late, (uint8_t *)made[0].id, MOUNT, SIZE, 0, 0) == -ENOENT &&
             hf3fs_iovcreate_gpu(&late, MOUNT, SIZE, 0, -1) == -EINVAL;
    for (size_t i = 0; i < COUNT(made); i++) {
        right = right && hf3fs_iov_is_gpu(&made[i]) == r->gpu &&
                hf3fs_iov_gpu_device(&made[i]) == (r->gpu ? 0 : -1) &&
                !hf3fs_iovsync_gpu(&made[i], 0) && holds_random(r, made[i].base, SIZE, 3);
        hf3fs_iovdestroy_gpu(&made[i]);
    }
    ok(right && !made[0].iovh, "the ten deprecated calls work");
}

static void run(rig *r)
{
    char *contents = random_bytes(SIZE, 1);
    int descriptor = scratch_file(contents, SIZE);
    free(contents);
    MUST_SYSTEM(hf3fs_reg_fd(descriptor, 0) <= 0);
    test_settings(r);
    setenv("HF3FS_GDR_ENABLED", r->gpu ? "" : "0", 1);
    test_buffers(r, descriptor, 0, HF3FS_MEM_HOST);
    test_buffers(r, descriptor, -1, HF3FS_MEM_HOST);
    test_buffers(r, descriptor, INT32_MIN, HF3FS_MEM_HOST);
    if (r->gpu) {
        setenv("HF3FS_GDR_ENABLED", "1", 1);
        test_buffers(r, descriptor, -1, HF3FS_MEM_DEVICE);
        setenv("HF3FS_GDR_ENABLED", "", 1);
    }
    test_wrapping(r, descriptor);
    test_deprecated(r);
    if (!r->gpu)
        test_host_side(descriptor);
    hf3fs_dereg_fd(descriptor);
    close(descriptor);
}

int main(int count, char **words)
{
    play_if_child(count, words, play);
    for_each_backend(run);
    return tap_done();
}
