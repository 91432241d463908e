// The GPU at hand, behind a driver that answers as an RTX 5090's does under WSL2. The differences
// go in below the backend, so this also tests how it finds them out.
#include "backend/cuda/cuda_backend.h"
#include "core/context.h"
#include "selftest_capture.h"
#include "support/buffers.h"
#include "support/corpus.h"
#include "support/question.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define WSL_ADDRESSES (1024 * GIB)

static const struct {
    CUdevice_attribute attribute;
    int value;
} ANSWERS[] = {
    {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 1536},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 99 * 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 100 * 1024},
    {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 96 << 20},
    {CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, 0},
    {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, 0},
    {CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 0},
};

static cg_driver real;
static uint64_t address_limit = WSL_ADDRESSES;
static _Atomic uint64_t addresses;
static _Atomic unsigned refused_reservations;
static _Atomic unsigned refused_handles;
static _Atomic unsigned forbidden_calls;

static CUresult get_attribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    const CUresult status = real.cuDeviceGetAttribute(value, attribute, device);
    for (size_t i = 0; i < COUNT(ANSWERS); i++)
        if (ANSWERS[i].attribute == attribute)
            *value = ANSWERS[i].value;
    return status;
}

static CUresult reserve_addresses(CUdeviceptr *start, size_t bytes, size_t alignment,
                                  CUdeviceptr wanted, unsigned long long flags)
{
    if (addresses + bytes > address_limit) {
        refused_reservations++;
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    const CUresult status = real.cuMemAddressReserve(start, bytes, alignment, wanted, flags);
    addresses += status == CUDA_SUCCESS ? bytes : 0;
    return status;
}

static CUresult free_addresses(CUdeviceptr start, size_t bytes)
{
    addresses -= bytes;
    return real.cuMemAddressFree(start, bytes);
}

// The attributes promise both of these, as they are reported to.
static CUresult create_memory(CUmemGenericAllocationHandle *memory, size_t bytes,
                              const CUmemAllocationProp *properties, unsigned long long flags)
{
    if (!properties->allocFlags.gpuDirectRDMACapable && !properties->requestedHandleTypes)
        return real.cuMemCreate(memory, bytes, properties, flags);
    refused_handles++;
    return CUDA_ERROR_INVALID_DEVICE;
}

static cudaError_t forbidden_call(void)
{
    forbidden_calls++;
    return cudaErrorUnknown;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
#define FORBID(name) cudaError_t __wrap_##name(void) __attribute__((alias("forbidden_call")))
FORBID(cudaMallocManaged);
FORBID(cudaGetDeviceProperties);
FORBID(cudaGetDeviceProperties_v2);

int __real_access(const char *path, int mode);
int __wrap_access(const char *path, int mode);

int __wrap_access(const char *path, int mode)
{
    return strcmp(path, "/dev/dxg") == 0 ? 0 : __real_access(path, mode);
}
// NOLINTEND(bugprone-reserved-identifier)

// Registered memory has another address on the device. Here the same pages are mapped a second
// time, and only that mapping is registered.
typedef struct registration {
    char *host;
    char *alias;
    uint64_t bytes;
} registration;

static registration registrations[64];
static const cg_backend_ops *real_ops;
static unsigned registrations_made;

static registration *registration_of(const void *host)
{
    for (registration *each = registrations; each < registrations + COUNT(registrations); each++)
        if (host ? cg_overlaps(each->host, each->bytes, host, 1) : !each->host)
            return each;
    return NULL;
}

// NOLINTBEGIN(performance-no-int-to-ptr): MAP_FAILED
static cgrt_error *register_elsewhere(void *host, uint64_t bytes)
{
    int pages = memfd_create("registered", 0);
    MUST_SYSTEM(pages >= 0 && ftruncate(pages, (off_t)bytes) == 0);
    char *alias = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, pages, 0);
    MUST_SYSTEM(alias != MAP_FAILED && registration_of(NULL));
    memcpy(alias, host, bytes);
    MUST_SYSTEM(mmap(host, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, pages, 0) ==
                host);
    close(pages);
    *registration_of(NULL) = (registration){host, alias, bytes};
    registrations_made++;
    return real_ops->memory.host_register(alias, bytes);
}

static cgrt_error *unregister_elsewhere(void *host)
{
    registration *found = registration_of(host);
    if (!found)
        return real_ops->memory.host_unregister(host);
    cgrt_error *error = real_ops->memory.host_unregister(found->alias);
    MUST_SYSTEM(mmap(host, found->bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == host);
    memcpy(host, found->alias, found->bytes);
    munmap(found->alias, found->bytes);
    *found = (registration){0};
    return error;
}
// NOLINTEND(performance-no-int-to-ptr)

static void query_elsewhere(cg_backend *backend, const void *pointer, cgrt_memory_info *info)
{
    const registration *found = pointer ? registration_of(pointer) : NULL;
    real_ops->memory.pointer_query(
        backend, found ? found->alias + ((const char *)pointer - found->host) : pointer, info);
    if (found)
        info->base = found->host;
}

static unsigned count_registrations(void)
{
    unsigned count = 0;
    for (size_t i = 0; i < COUNT(registrations); i++)
        count += registrations[i].host != NULL;
    return count;
}

static bool answers_in_each_space(model *m)
{
    bool right = index_matches(m, m->index, m->r->stream);
    for (uint64_t space = 0; space < m->space_count; space++) {
        question q;
        question_init(&q, 2, 5);
        question_add_space(&q, m, space, 1, 4);
        right &= top_k_is_right(m, &q);
        question_free(&q);
    }
    return right;
}

static void test_rows_on_the_host(const rig *r)
{
    enum { ROWS = 9000, STEP = 300 };
    static cg_backend_ops ops;
    real_ops = r->context->backend->ops;
    ops = *real_ops;
    ops.memory.host_register = register_elsewhere;
    ops.memory.host_unregister = unregister_elsewhere;
    ops.memory.pointer_query = query_elsewhere;
    r->context->backend->ops = &ops;
    cgrt_space_config spaces[] = {
        space_of("dense", 1024, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0),
        space_of("tokens", 128, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, CGRT_SPACE_TOKENS)};
    spaces[0].placement = spaces[1].placement = CGRT_PLACEMENT_HOST;
    model m = model_new(r, spaces, COUNT(spaces), ROWS, 12, false);
    for (uint64_t first = 0; first < ROWS; first += STEP)
        model_write(&m, first, STEP);
    ok(count_registrations() == 2 && registrations_made < 3 * ROWS / STEP &&
           answers_in_each_space(&m),
       "rows and tokens on the host are pinned at another address, and grow");
    model_remove_every(&m, 0, 2);
    MUST(cgrt_index_optimize(m.index, r->stream));
    model_save_and_load(&m);
    ok(count_registrations() == 2 && answers_in_each_space(&m),
       "they shrink, and are saved and loaded");
    model_free(&m);
    ok(!count_registrations(), "and they are unpinned in the end");
    r->context->backend->ops = real_ops;
}

static bool finds_its_own_rows(corpus *rows)
{
    corpus_add(rows, 0, rows->rows);
    return search_is_exact(rows, rows->values, search_desc(3, 5));
}

static void test_many_indexes_and_pools(const rig *r)
{
    enum { EACH = 40 };
    corpus indexes[EACH];
    cgrt_pool *pools[EACH];
    void *blocks[EACH];
    bool exact = true;
    for (size_t i = 0; i < EACH; i++) {
        indexes[i] = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 300, 64, 0);
        exact &= finds_its_own_rows(&indexes[i]);
        pools[i] = pool_from(r, pool_config(CGRT_MEMORY_DEVICE, CGRT_AUTO));
        blocks[i] = take(pools[i], r->stream, MIB);
    }
    ok(exact && !refused_reservations && addresses < WSL_ADDRESSES / 16,
       "%d indexes and %d pools leave most of the addresses free", EACH, EACH);
    for (size_t i = 0; i < EACH; i++) {
        corpus_free(&indexes[i]);
        MUST(cgrt_pool_free(pools[i], r->stream, blocks[i]));
        cgrt_pool_destroy(pools[i]);
    }
}

static void test_few_addresses_left(const rig *r)
{
    address_limit = addresses + 7 * GIB;
    corpus large = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 70000, 1024, 0);
    ok(finds_its_own_rows(&large), "a large index makes do with the addresses that are left");
    corpus_free(&large);
    address_limit = WSL_ADDRESSES;
}

static void test_sharing(const rig *r)
{
    cgrt_buffer *buffer = buffer_of(r, CGRT_MEMORY_DEVICE, 4 * MIB);
    put_random(r, address_of(buffer), 4 * MIB, 1);
    ok(refused_handles && holds_random(r, address_of(buffer), 4 * MIB, 1),
       "a buffer does without GPUDirect and descriptors");
    cgrt_buffer_destroy(buffer);
    bool missing = true;
    for (cgrt_direct_path path = CGRT_DIRECT_RDMA; path <= CGRT_DIRECT_SHARING; path++)
        missing &= fails_with(cgrt_direct_path_check(r->context, path), CGRT_ERROR_UNSUPPORTED, "");
    ok(missing, "the direct paths that need those are reported as missing");
}

static void test_selftest(const rig *r)
{
    static char report[32 * KIB];
    if (!ok(capture_selftest(context_like(r), report, sizeof report) == EXIT_SUCCESS &&
                strstr(report, "\nok      -        managed pool") &&
                strstr(report, "\nok      mma      search by l2"),
            "the selftest passes"))
        for (char *line = report; line;)
            note("%s", strsep(&line, "\n"));
}

static void run(rig *usual)
{
    // Not among the answers, because cuBLAS would refuse more SMs than it can see.
    setenv("CGRT_GPU_SM_COUNT", "170", 1);
    real = cg_cu;
    cg_cu.cuDeviceGetAttribute = get_attribute;
    cg_cu.cuMemAddressReserve = reserve_addresses;
    cg_cu.cuMemAddressFree = free_addresses;
    cg_cu.cuMemCreate = create_memory;
    rig r = {.context = context_like(usual), .gpu = true};
    r.stream = role_stream(&r, CGRT_ROLE_GENERAL);
    r.pool = pool_from(&r, pool_config(CGRT_MEMORY_DEVICE, CGRT_AUTO));
    ok(path_of(&r, 1024) == CGRT_KERNEL_PATH_MMA, "batches take the mma path");
    test_many_indexes_and_pools(&r);
    test_sharing(&r);
    test_rows_on_the_host(&r);
    if (!is_quick()) {
        test_few_addresses_left(&r);
        test_selftest(&r);
    }
    ok(!forbidden_calls, "nothing asks for managed memory or for cudaGetDeviceProperties");
    cgrt_pool_destroy(r.pool);
    cgrt_stream_destroy(r.stream);
    cgrt_context_destroy(r.context);
    cg_cu = real;
}

int main(void)
{
    on_gpu(run);
    return tap_done();
}
