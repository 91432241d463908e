// What the files of the CUDA backend share.
#ifndef CG_BACKEND_CUDA_CUDA_BACKEND_H
#define CG_BACKEND_CUDA_CUDA_BACKEND_H

#include "backend/backend.h"
#include "core/error.h"
#include "core/loader.h"
#include "cuda/launch.h"

#include <pthread.h>

// The driver functions in use, as of CUDA 12.5. They come through the runtime, so that nothing
// links against libcuda.
// clang-format off
#define CG_DRIVER_FUNCTIONS(X) \
    X(cuCtxGetCurrent) \
    X(cuCtxSetCurrent) \
    X(cuDeviceGet) \
    X(cuDeviceGetAttribute) \
    X(cuDeviceGetName) \
    X(cuDeviceGetUuid) \
    X(cuDeviceTotalMem) \
    X(cuDevicePrimaryCtxRetain) \
    X(cuDevicePrimaryCtxRelease) \
    X(cuThreadExchangeStreamCaptureMode) \
    X(cuStreamIsCapturing) \
    X(cuMemAddressReserve) \
    X(cuMemAddressFree) \
    X(cuMemCreate) \
    X(cuMemRelease) \
    X(cuMemMap) \
    X(cuMemUnmap) \
    X(cuMemSetAccess) \
    X(cuMemGetAllocationGranularity) \
    X(cuMemExportToShareableHandle) \
    X(cuMemImportFromShareableHandle) \
    X(cuMemGetHandleForAddressRange) \
    X(cuMemsetD32Async) \
    X(cuPointerGetAttributes) \
    X(cuTensorMapEncodeTiled) \
    X(cuLibraryLoadData) \
    X(cuLibraryUnload) \
    X(cuLibraryGetKernel) \
    X(cuLibraryGetKernelCount) \
    X(cuLibraryEnumerateKernels) \
    X(cuKernelGetName) \
    X(cuKernelGetFunction) \
    X(cuKernelGetParamInfo) \
    X(cuKernelGetAttribute) \
    X(cuKernelSetAttribute) \
    X(cuLaunchKernel) \
    X(cuDeviceGetDevResource) \
    X(cuDevSmResourceSplitByCount) \
    X(cuDevResourceGenerateDesc) \
    X(cuGreenCtxCreate) \
    X(cuGreenCtxDestroy) \
    X(cuGreenCtxGetDevResource) \
    X(cuGreenCtxStreamCreate)
// clang-format on

typedef struct cg_driver {
    CG_DRIVER_FUNCTIONS(CG_FUNCTION_POINTER)
} cg_driver;

// Complete once cg_cuda_device_count has succeeded.
extern cg_driver cg_cu;

// A cuBLAS or cuDNN handle that all streams share, one call at a time.
typedef struct cg_shared_handle {
    pthread_mutex_t lock;
    void *handle;
} cg_shared_handle;

typedef struct cg_cuda_backend {
    cg_backend base;
    cg_backend_ops ops;
    cg_gpu gpu;
    CUdevice device;
    CUcontext context;
    // For work that belongs to no stream of the caller's.
    cudaStream_t own_stream;
    // For cg_expect_easy_data.
    uint32_t *wary_searches;
    pthread_mutex_t graph_lock;
    cg_shared_handle cublas;
    cg_shared_handle cudnn;
} cg_cuda_backend;

typedef struct cg_cuda_queue {
    cg_queue base;
    bool owns_stream;
    // The device as this queue sees it: with only the SMs of its partition.
    cg_gpu visible_gpu;
    // Made for the caller on request, under the shared handle's lock.
    void *cublas;
    void *cudnn;
} cg_cuda_queue;

static inline cg_cuda_backend *cg_cuda_of(const cg_queue *queue)
{
    return (cg_cuda_backend *)queue->backend;
}

static inline cg_launch cg_launch_on(const cg_queue *queue)
{
    return (cg_launch){&cg_cuda_of(queue)->gpu, queue->native};
}

// For kernels whose results do not depend on their grid, which can then fit the queue's partition.
static inline cg_launch cg_launch_in_partition(const cg_queue *queue)
{
    return (cg_launch){&((const cg_cuda_queue *)queue)->visible_gpu, queue->native};
}

// Takes a runtime or driver status. A failure is cleared from the runtime, so no later call sees
// it.
static inline cgrt_error *cg_cuda_result(int status, const char *action)
{
    if (status == 0)
        return NULL;
    (void)cudaGetLastError();
    return cg_error_cuda(status, action);
}

#define CG_CUDA(call, action) cg_cuda_result((int)(call), action)

// 0 if the driver does not know it.
static inline int cg_cuda_attribute(const cg_backend *backend, CUdevice_attribute attribute)
{
    int value = 0;
    cg_cu.cuDeviceGetAttribute(&value, attribute, ((const cg_cuda_backend *)backend)->device);
    return value;
}

static inline CUmemAllocationProp cg_page_properties(const cg_backend *backend)
{
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, backend->device.ordinal}};
}

// Each file fills in its part of the table.
void cg_cuda_add_queue_ops(cg_backend_ops *ops);
void cg_cuda_add_partition_ops(cg_backend_ops *ops);
void cg_cuda_add_memory_ops(cg_cuda_backend *cuda);
void cg_cuda_add_sharing_ops(cg_backend *backend);
void cg_cuda_add_kernel_ops(cg_backend_ops *ops);
void cg_cuda_add_program_ops(cg_backend_ops *ops);

typedef enum cg_path_needs {
    CG_NEEDS_NOTHING,
    CG_NEEDS_WGMMA,
    CG_NEEDS_CUBLAS,
    CG_NEEDS_CPU_BACKEND
} cg_path_needs;

// A row of the table in backend/paths.h.
typedef struct cg_gpu_path cg_gpu_path;
typedef cgrt_error *cg_path_product(cg_queue *queue, const cg_gpu_path *path, cg_product job,
                                    cg_scratch *scratch);
typedef cgrt_error *cg_tile_launch(cg_queue *queue, const cg_product *job, cg_tiling tiling);

struct cg_gpu_path {
    cg_path_product *product;
    cg_path_needs needs;
    uint32_t least_batch;
    bool recalls_in_one_pass;
    // The rest is for cg_split_product.
    // If set, a split right operand is used only for a batch that nearly fills tiles of this size.
    uint32_t raw_batch_tile;
    cg_split_format split_format;
    cg_tiling (*plan)(const cg_gpu *gpu, const cg_product *job);
    cg_tile_launch *launch;
};

cg_path_product cg_split_product;
cg_path_product cg_portable_product;
cg_path_product cg_library_product;
cgrt_error *cg_cuda_product(cg_queue *queue, const cg_gpu_path *path, const cg_product *job,
                            cg_scratch *scratch);
cgrt_error *cg_unfolded_product(cg_queue *queue, const cg_fold *fold, const cg_product *job,
                                cg_scratch *scratch);
cg_tile_launch cg_start_hopper_tiles;
cg_tile_launch cg_start_mma_tiles;

cgrt_error *cg_nvml_read_energy(cg_backend *backend, double *watts, double *joules);

// Each library has these, also in a build that was configured without it.
cgrt_error *cg_cublas_load(void);
cgrt_error *cg_cublas_bind(void **handle, cudaStream_t stream);
void cg_cublas_destroy(void *handle);
// Sums `piece_depth` columns at a time; only fp32 may be cut into pieces.
cgrt_error *cg_cublas_gemm_in_pieces(cg_queue *queue, const cg_gemm *job, uint64_t piece_depth,
                                     cg_scratch *scratch);

cgrt_error *cg_cudnn_load(void);
cgrt_error *cg_cudnn_bind(void **handle, cudaStream_t stream);
void cg_cudnn_destroy(void *handle);
cgrt_error *cg_cudnn_softmax(cg_queue *queue, const cg_softmax *job);

#endif
