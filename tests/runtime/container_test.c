// A process with less than the whole machine: mock cgroups of both versions, and `ulimit -v`.
#include "core/cgroup.h"
#include "core/system.h"
#include "memory/memory.h"
#include "support/child.h"
#include "support/folder.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define V2_MOUNT "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"

static char root[PATH_MAX / 2];

static void put(const char *name, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    MUST_SYSTEM(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static bool limits_are(uint64_t processors, uint64_t memory_bytes, uint64_t free_bytes)
{
    const cg_cgroup_limits got = cg_cgroup_read(root);
    return got.processors == processors && got.memory_bytes == memory_bytes &&
           got.free_bytes == free_bytes;
}

static void test_version_1(void)
{
    put("proc/self/cgroup",
        "5:cpuset:/other\n4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n0::/\n");
    put("proc/self/mountinfo",
        "7 6 0:31 /docker/1f /v1/cpuset ro - cgroup cgroup rw,cpuset\n"
        "8 6 0:32 /docker/1f /v1/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
        "9 6 0:33 /docker/1f /v1/memory ro - cgroup cgroup rw,memory\n");
    put("v1/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    put("v1/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    put("v1/memory/memory.limit_in_bytes", "9223372036854771712\n");
    ok(limits_are(UINT64_MAX, UINT64_MAX, UINT64_MAX),
       "v1: -1 and a number near 2^63 are no limit");
    put("v1/cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
    put("v1/memory/memory.limit_in_bytes", "4294967296\n");
    put("v1/memory/memory.usage_in_bytes", "3221225472\n");
    put("v1/memory/memory.stat",
        "active_file 5\ntotal_inactive_file 1073741824\ntotal_active_file 0\n");
    ok(limits_are(2, 4 * GIB, 2 * GIB), "v1: a container's own mounts give 2 CPUs and 4 GiB");
}

static void test_version_2(void)
{
    put("proc/self/cgroup", "0::/pods/one\n");
    put("proc/self/mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" V2_MOUNT);
    put("sys/fs/cgroup/pods/one/cpu.max", "max 100000\n");
    put("sys/fs/cgroup/pods/one/memory.max", "max\n");
    ok(limits_are(UINT64_MAX, UINT64_MAX, UINT64_MAX), "v2: \"max\" is no limit");
    put("sys/fs/cgroup/pods/cpu.max", "150000 100000\n");
    put("sys/fs/cgroup/pods/memory.max", "4294967296\n");
    put("sys/fs/cgroup/pods/memory.current", "2147483648\n");
    put("sys/fs/cgroup/pods/memory.stat",
        "anon 7\ninactive_file 536870912\nactive_file 536870912\n");
    put("sys/fs/cgroup/pods/one/memory.max", "8589934592\n");
    ok(limits_are(2, 4 * GIB, 3 * GIB), "v2: a parent's tighter limits count, and 1.5 CPUs are 2");
    put("proc/self/cgroup", "0::/\n");
    put("sys/fs/cgroup/cpu.max", "5000 100000\n");
    put("sys/fs/cgroup/memory.max", "1073741824\n");
    ok(limits_are(1, GIB, GIB), "v2: a namespace's root counts, and a sliver of a CPU is 1");
}

static void test_defaults_follow(void)
{
    rig r = {0};
    cg_system_root = root;
    unsetenv("CGRT_THREADS");
    cgrt_context_config settings;
    cgrt_context_config_init(&settings, sizeof settings);
    settings.backend = CGRT_BACKEND_CPU;
    MUST(cgrt_context_create(&settings, &r.context));
    const cgrt_device_info *device = &r.context->backend->device;
    ok(device->sm_count == 1 && device->total_memory == GIB, "a context is sized for its cgroup");
    cgrt_pool *pool = pool_from(&r, pool_config(CGRT_MEMORY_PINNED, CGRT_AUTO));
    ok(pool->config.max_size == 768 * MIB, "so is a pool's default limit");
    cgrt_pool_destroy(pool);
    pool = pool_from(&r, pool_config(CGRT_MEMORY_DEVICE, GIB + MIB));
    ok(pool->config.max_size == GIB + MIB, "an explicit limit need only fit the machine");
    cgrt_pool_destroy(pool);
    cgrt_context_destroy(r.context);
    cg_system_root = "";
}

static uint64_t addresses_of(const cgrt_pool *pool)
{
    uint64_t bytes = 0;
    for (const cg_span *span = pool->heap.spans; span; span = span->older)
        bytes += span->size;
    return bytes;
}

static void test_addresses(rig *r)
{
    cgrt_pool *pool = pool_from(r, pool_config(CGRT_MEMORY_DEVICE, 2 * GIB));
    char *blocks[12];
    bool in_proportion = true;
    for (size_t i = 0; i < COUNT(blocks); i++) {
        blocks[i] = take(pool, r->stream, (i + 1) * 7 * MIB + 256);
        MUST(cgrt_memory_fill(r->stream, blocks[i] + (i + 1) * 7 * MIB, (uint8_t)i, 256));
        in_proportion &= addresses_of(pool) <= 256 * MIB + 17 * pool_stats(pool).reserved_bytes;
    }
    ok(in_proportion && pool->heap.spans->older, "a pool's addresses grow with its memory");
    bool intact = true;
    for (size_t i = 0; i < COUNT(blocks); i++) {
        intact &= holds_byte(r->stream, blocks[i] + (i + 1) * 7 * MIB, (uint8_t)i, 256);
        MUST(cgrt_pool_free(pool, r->stream, blocks[i]));
        MUST(cgrt_stream_synchronize(r->stream));
        MUST(cgrt_pool_trim(pool, 0));
    }
    ok(intact && !addresses_of(pool) && !pool_stats(pool).reserved_bytes,
       "and go back with it, leaving the other blocks as they were");
    cgrt_pool_destroy(pool);
}

static bool play(rig *r, const char *role, int socket)
{
    (void)role;
    (void)socket;
    const struct rlimit limit = {8000000 * KIB, 8000000 * KIB};
    MUST_SYSTEM(setrlimit(RLIMIT_AS, &limit) == 0);
    static cgrt_pool *pools[8];
    bool by_pages = true;
    r->context = context_like(r);
    for (size_t i = 0; i < COUNT(pools); i++) {
        pools[i] = pool_from(r, pool_config(CGRT_MEMORY_DEVICE, CGRT_AUTO));
        for (int block = 0; block < 4; block++)
            *(char *)take(pools[i], NULL, 100 * MIB) = 1;
        by_pages &= pools[i]->heap.spans != NULL;
    }
    return by_pages;
}

static void test_address_limit(void)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    skip("ulimit -v", "a sanitizer needs terabytes of addresses");
#else
    child other = child_start(&(rig){0}, "limited");
    ok(child_finish(&other), "a context and eight pools work under ulimit -v 8000000");
#endif
}

int main(int count, char **words)
{
    play_if_child(count, words, play);
    const char *folder = getenv("TMPDIR");
    snprintf(root, sizeof root, "%s/cgrt-XXXXXX", folder ? folder : "/tmp");
    MUST_SYSTEM(mkdtemp(root) != NULL);
    ok(limits_are(UINT64_MAX, UINT64_MAX, UINT64_MAX), "with no /proc there are no limits");
    test_version_1();
    test_version_2();
    test_defaults_follow();
    remove_folder(root);
    for_each_backend(test_addresses);
    test_address_limit();
    return tap_done();
}
