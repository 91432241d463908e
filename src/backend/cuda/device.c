// Finding the driver and its devices, and opening the backend on one.
#include "backend/cuda/cuda_backend.h"
#include "core/settings.h"

#include <nvtx3/nvToolsExt.h>
#include <stdlib.h>
#include <string.h>

enum { DRIVER_API_VERSION = 12050, MAX_SM_COUNT = 1024 };
// What a block needs on every GPU, and on the hopper path.
enum { LEAST_SHARED_KIB = 99, HOPPER_SHARED_KIB = 227 };

cg_driver cg_cu;
static cudaError_t driver_status;

static void find_function(const char *name, void *function_pointer)
{
    void *address = NULL;
    if (driver_status == cudaSuccess)
        driver_status = cudaGetDriverEntryPointByVersion(name, &address, DRIVER_API_VERSION,
                                                         cudaEnableLegacyStream, NULL);
    if (driver_status == cudaSuccess && !address)
        driver_status = cudaErrorCallRequiresNewerDriver;
    memcpy(function_pointer, &address, sizeof address);
}

static void find_driver_functions(void)
{
#define FIND(name) find_function(#name, &cg_cu.name);
    CG_DRIVER_FUNCTIONS(FIND)
}

cgrt_error *cg_cuda_device_count(int32_t *count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    CG_TRY(CG_CUDA(cudaGetDeviceCount(count), NULL));
    pthread_once(&once, find_driver_functions);
    return CG_CUDA(driver_status, "finding the driver's functions");
}

static cgrt_error *check_ordinal(int32_t ordinal)
{
    int32_t count = 0;
    CG_TRY(cg_cuda_device_count(&count));
    if (ordinal < 0 || ordinal >= count)
        return cg_error(CGRT_ERROR_NO_DEVICE, "there is no GPU %d; the ordinals here are 0 to %d",
                        ordinal, count - 1);
    return NULL;
}

static uint32_t attribute_of(CUdevice device, CUdevice_attribute attribute)
{
    int value = 0;
    cg_cu.cuDeviceGetAttribute(&value, attribute, device);
    return (uint32_t)value;
}

// One fact at a time, because cudaGetDeviceProperties is reported to crash under WSL2.
cgrt_error *cg_cuda_device_info(int32_t ordinal, cgrt_device_info *info)
{
    CUdevice device = 0;
    CUuuid uuid;
    size_t memory = 0;
    CG_TRY(check_ordinal(ordinal));
    CG_TRY(CG_CUDA(cg_cu.cuDeviceGet(&device, ordinal), "finding the device"));
    CG_TRY(CG_CUDA(cg_cu.cuDeviceTotalMem(&memory, device), "reading the device's memory size"));
    CG_TRY(CG_CUDA(cg_cu.cuDeviceGetUuid(&uuid, device), "reading the device's UUID"));
    *info = (cgrt_device_info){
        .total_memory = memory,
        .sm_count = attribute_of(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        .ordinal = ordinal,
        .vendor = CGRT_VENDOR_NVIDIA,
        .capability_major = attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
        .capability_minor = attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)};
    memcpy(info->uuid, &uuid, sizeof info->uuid);
    return CG_CUDA(cg_cu.cuDeviceGetName(info->name, sizeof info->name, device),
                   "reading the device's name");
}

static cgrt_error *retain_primary_context(int32_t ordinal, CUdevice *device, CUcontext *context)
{
    CG_TRY(check_ordinal(ordinal));
    CG_TRY(CG_CUDA(cg_cu.cuDeviceGet(device, ordinal), "finding the device"));
    return CG_CUDA(cg_cu.cuDevicePrimaryCtxRetain(context, *device), "starting the device");
}

cgrt_error *cg_cuda_device_initialize(int32_t ordinal)
{
    CUdevice device = 0;
    CUcontext context = NULL;
    return retain_primary_context(ordinal, &device, &context);
}

static cgrt_error *enter(cg_backend *backend, const char *name, cg_thread_state *saved)
{
    CUcontext ours = ((cg_cuda_backend *)backend)->context;
    CUcontext theirs = NULL;
    CG_TRY(CG_CUDA(cg_cu.cuCtxGetCurrent(&theirs), "reading the current context"));
    if (theirs != ours)
        CG_TRY(CG_CUDA(cg_cu.cuCtxSetCurrent(ours), "making the device current"));
    // In the default mode, growing a pool here would invalidate a capture on any other thread.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cg_cu.cuThreadExchangeStreamCaptureMode(&mode);
    *saved = (cg_thread_state){theirs, (int)mode, name != NULL};
    if (name)
        nvtxRangePushA(name);
    return NULL;
}

static void leave(cg_backend *backend, const cg_thread_state *saved)
{
    if (saved->named)
        nvtxRangePop();
    CUstreamCaptureMode mode = (CUstreamCaptureMode)saved->capture_mode;
    cg_cu.cuThreadExchangeStreamCaptureMode(&mode);
    if (saved->context != ((cg_cuda_backend *)backend)->context)
        cg_cu.cuCtxSetCurrent(saved->context);
}

static cgrt_error *check(cg_backend *backend, bool wait)
{
    CG_TRY(CG_CUDA(cudaGetLastError(), NULL));
    // A poisoned context fails any call that reaches the driver.
    cudaError_t status =
        wait ? cudaDeviceSynchronize() : cudaStreamQuery(((cg_cuda_backend *)backend)->own_stream);
    return status == cudaErrorNotReady ? NULL : CG_CUDA(status, NULL);
}

static void close_backend(cg_backend *backend)
{
    cg_cuda_backend *cuda = (cg_cuda_backend *)backend;
    cg_thread_state saved = {0};
    if (!cg_log_and_drop(enter(backend, NULL, &saved))) {
        cg_cublas_destroy(cuda->cublas.handle);
        cg_cudnn_destroy(cuda->cudnn.handle);
        if (cuda->own_stream)
            cg_log_and_drop(CG_CUDA(cudaStreamDestroy(cuda->own_stream), "destroying a stream"));
        cg_log_and_drop(CG_CUDA(cudaFreeHost(cuda->wary_searches), "freeing pinned memory"));
        leave(backend, &saved);
    }
    cg_cu.cuDevicePrimaryCtxRelease(cuda->device);
    pthread_mutex_destroy(&cuda->graph_lock);
    pthread_mutex_destroy(&cuda->cublas.lock);
    pthread_mutex_destroy(&cuda->cudnn.lock);
    free(cuda);
}

// The two settings make this card plan and launch as another would, which is how the launch shapes
// of cards that are not at hand get tested.
static cgrt_error *describe_gpu(cg_cuda_backend *cuda)
{
    const uint64_t own_shared =
        attribute_of(cuda->device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    uint64_t shared_kib = own_shared / 1024;
    uint64_t sm_count = cuda->base.device.sm_count;
    CG_TRY(cg_setting_count("CGRT_GPU_SHARED_KIB", shared_kib, &shared_kib));
    CG_TRY(cg_setting_count("CGRT_GPU_SM_COUNT", MAX_SM_COUNT, &sm_count));
    if (shared_kib < LEAST_SHARED_KIB)
        return cg_invalid("a block may use %" PRIu64 " KiB of shared memory, but the kernels need "
                          "%d; check CGRT_GPU_SHARED_KIB",
                          shared_kib, LEAST_SHARED_KIB);
    const uint64_t withheld = own_shared - shared_kib * 1024;
    cuda->gpu = (cg_gpu){
        .ordinal = cuda->base.device.ordinal,
        .sm_count = (int)sm_count,
        .threads_per_sm =
            (int)attribute_of(cuda->device, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
        .shared_per_sm =
            attribute_of(cuda->device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) -
            withheld,
        .shared_per_block = shared_kib * 1024,
        .l2_bytes = attribute_of(cuda->device, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)};
    CG_TRY(CG_CUDA(cg_probe_gpu(&cuda->gpu), "loading the kernels"));
    cuda->gpu.has_wgmma &= shared_kib >= HOPPER_SHARED_KIB;
    return NULL;
}

static cgrt_error *start(cg_cuda_backend *cuda)
{
    cg_thread_state saved = {0};
    CG_TRY(enter(&cuda->base, NULL, &saved));
    cgrt_error *error = describe_gpu(cuda);
    if (!error)
        error = CG_CUDA(cudaStreamCreateWithFlags(&cuda->own_stream, cudaStreamNonBlocking),
                        "making a stream");
    if (!error)
        error = CG_CUDA(cudaMallocHost((void **)&cuda->wary_searches, sizeof *cuda->wary_searches),
                        "allocating pinned memory");
    if (!error) {
        *cuda->wary_searches = 0;
        cg_cuda_add_memory_ops(cuda);
        cg_cuda_add_sharing_ops(&cuda->base);
    }
    leave(&cuda->base, &saved);
    return error;
}

cgrt_error *cg_cuda_open(int32_t ordinal, cg_backend **backend)
{
    cg_cuda_backend *cuda = calloc(1, sizeof *cuda);
    if (!cuda)
        return cg_error_no_host_memory();
    cgrt_error *error = cg_cuda_device_info(ordinal, &cuda->base.device);
    if (!error)
        error = retain_primary_context(ordinal, &cuda->device, &cuda->context);
    if (error) {
        free(cuda);
        return error;
    }
    pthread_mutex_init(&cuda->graph_lock, NULL);
    pthread_mutex_init(&cuda->cublas.lock, NULL);
    pthread_mutex_init(&cuda->cudnn.lock, NULL);
    cuda->ops = (cg_backend_ops){.close = close_backend,
                                 .enter = enter,
                                 .leave = leave,
                                 .check = check,
                                 .read_energy = cg_nvml_read_energy};
    cuda->base.ops = &cuda->ops;
    cg_cuda_add_queue_ops(&cuda->ops);
    cg_cuda_add_partition_ops(&cuda->ops);
    cg_cuda_add_kernel_ops(&cuda->ops);
    cg_cuda_add_program_ops(&cuda->ops);
    error = start(cuda);
    if (error)
        close_backend(&cuda->base);
    else
        *backend = &cuda->base;
    return error;
}
