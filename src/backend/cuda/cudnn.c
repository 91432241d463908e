// cuDNN, opened on first use.
#include "backend/cuda/cuda_backend.h"
#include "core/loader.h"

#ifdef CG_CUDNN_FOLDER
#include <cudnn.h>

// clang-format off
#define FUNCTIONS(X) \
    X(cudnnCreate) \
    X(cudnnDestroy) \
    X(cudnnSetStream) \
    X(cudnnGetErrorString) \
    X(cudnnCreateTensorDescriptor) \
    X(cudnnDestroyTensorDescriptor) \
    X(cudnnSetTensor4dDescriptorEx) \
    X(cudnnSoftmaxForward)
// clang-format on
#define SYMBOL(name) {#name, &dnn.name},

static struct {
    FUNCTIONS(CG_FUNCTION_POINTER)
} dnn;

cgrt_error *cg_cudnn_load(void)
{
    static const cg_symbol symbols[] = {FUNCTIONS(SYMBOL){NULL, NULL}};
    static cg_library library = {"cuDNN",         "libcudnn.so." CG_TEXT(CUDNN_MAJOR),
                                 CG_CUDNN_FOLDER, CGRT_DOMAIN_CUDNN,
                                 symbols,         false};
    return cg_library_load(&library);
}

static cgrt_error *result(cudnnStatus_t status, const char *action)
{
    if (status == CUDNN_STATUS_SUCCESS)
        return NULL;
    return cg_error_native(CGRT_ERROR_LIBRARY_CALL, CGRT_DOMAIN_CUDNN, (int32_t)status,
                           "%s: %s (cuDNN status %d)", action, dnn.cudnnGetErrorString(status),
                           (int)status);
}

cgrt_error *cg_cudnn_bind(void **handle, cudaStream_t stream)
{
    CG_TRY(cg_cudnn_load());
    cudnnHandle_t bound = *handle;
    if (!bound)
        CG_TRY(result(dnn.cudnnCreate(&bound), "starting cuDNN"));
    *handle = bound;
    return result(dnn.cudnnSetStream(bound, stream), "binding cuDNN to the stream");
}

void cg_cudnn_destroy(void *handle)
{
    if (handle)
        dnn.cudnnDestroy(handle);
}

static cgrt_error *describe(const cg_softmax *job, uint64_t rows, uint64_t ld,
                            cudnnTensorDescriptor_t *tensor)
{
    static const cudnnDataType_t types[] = {[CGRT_DTYPE_F32] = CUDNN_DATA_FLOAT,
                                            [CGRT_DTYPE_F16] = CUDNN_DATA_HALF,
                                            [CGRT_DTYPE_BF16] = CUDNN_DATA_BFLOAT16};
    CG_TRY(result(dnn.cudnnCreateTensorDescriptor(tensor), "describing a tensor"));
    return result(dnn.cudnnSetTensor4dDescriptorEx(*tensor, types[job->dtype], (int)rows,
                                                   (int)job->columns, 1, 1, (int)ld, 1, 1, 1),
                  "describing a tensor");
}

static cgrt_error *softmax_rows(cudnnHandle_t handle, const cg_softmax *job, uint64_t first,
                                uint64_t rows)
{
    const float one = 1;
    const float zero = 0;
    const uint64_t element = job->dtype == CGRT_DTYPE_F32 ? 4 : 2;
    cudnnTensorDescriptor_t input = NULL;
    cudnnTensorDescriptor_t output = NULL;
    cgrt_error *error = describe(job, rows, job->input_ld, &input);
    if (!error)
        error = describe(job, rows, job->output_ld, &output);
    if (!error)
        error = result(dnn.cudnnSoftmaxForward(
                           handle, CUDNN_SOFTMAX_ACCURATE, CUDNN_SOFTMAX_MODE_CHANNEL, &one, input,
                           (const char *)job->input + first * job->input_ld * element, &zero,
                           output, (char *)job->output + first * job->output_ld * element),
                       "taking the softmax");
    if (output)
        dnn.cudnnDestroyTensorDescriptor(output);
    if (input)
        dnn.cudnnDestroyTensorDescriptor(input);
    return error;
}

cgrt_error *cg_cudnn_softmax(cg_queue *queue, const cg_softmax *job)
{
    cg_shared_handle *shared = &cg_cuda_of(queue)->cudnn;
    // A cuDNN tensor spans under 2^31 elements.
    uint64_t slab = cg_max(INT32_MAX / 2 / cg_max(job->input_ld, job->output_ld), 1);
    pthread_mutex_lock(&shared->lock);
    cgrt_error *error = cg_cudnn_bind(&shared->handle, queue->native);
    for (uint64_t first = 0; !error && first < job->rows; first += slab)
        error = softmax_rows(shared->handle, job, first, cg_min(job->rows - first, slab));
    pthread_mutex_unlock(&shared->lock);
    return error;
}

#else

cgrt_error *cg_cudnn_load(void)
{
    return cg_error_native(CGRT_ERROR_LIBRARY_ABSENT, CGRT_DOMAIN_CUDNN, 0,
                           "this build of cgrt has no cuDNN; configure it with --with-cudnn");
}

cgrt_error *cg_cudnn_bind(void **handle, cudaStream_t stream)
{
    (void)handle;
    (void)stream;
    return cg_cudnn_load();
}

void cg_cudnn_destroy(void *handle)
{
    (void)handle;
}

cgrt_error *cg_cudnn_softmax(cg_queue *queue, const cg_softmax *job)
{
    (void)queue;
    (void)job;
    return cg_cudnn_load();
}

#endif
