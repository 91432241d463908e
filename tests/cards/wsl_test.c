// The GPU at hand, behind a driver that answers as an RTX 5090's does under WSL2. The differences
// go in below the backend, so this also tests how it finds them out.
#include "backend/cuda/cuda_backend.h"
#include "selftest_capture.h"
#include "support/buffers.h"
#include "support/corpus.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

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
