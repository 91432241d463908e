// The CUDA backend's kernel operations, and its choice of path.
#include "backend/cuda/cuda_backend.h"
#include "backend/paths.h"

#define PATH_FIELDS(constant, name, backend, ...) [constant] = {__VA_ARGS__},
#define PATH_CONSTANT(constant, ...) constant,
static const cg_gpu_path paths[] = {CG_KERNEL_PATHS(PATH_FIELDS)};
static const cgrt_kernel_path preferred_paths[] = {CG_KERNEL_PATHS(PATH_CONSTANT)};

#define DEFINE_OPERATION(name, action)                                      \
    static cgrt_error *name(cg_queue *queue, const cg_##name *job)          \
    {                                                                       \
        return CG_CUDA(cg_launch_##name(cg_launch_on(queue), job), action); \
    }

DEFINE_OPERATION(weigh, "weighing the patterns")
DEFINE_OPERATION(merge, "merging the patterns' parts")
DEFINE_OPERATION(summary, "finishing the attention")
DEFINE_OPERATION(prepare, "preparing rows")
DEFINE_OPERATION(copy_rows, "copying rows")
DEFINE_OPERATION(gather, "packing the input")
DEFINE_OPERATION(gate, "weighing the experts")
DEFINE_OPERATION(fold, "folding the gates")

// The portable path takes any batch on any GPU, so the search ends there at the latest.
static cgrt_kernel_path choose_path(cg_backend *backend, uint64_t batch)
{
    const bool has_wgmma = ((cg_cuda_backend *)backend)->gpu.has_wgmma;
    const cgrt_kernel_path *path = preferred_paths;
    while (batch < paths[*path].least_batch || (paths[*path].needs == CG_NEEDS_WGMMA && !has_wgmma))
        path++;
    return *path;
}

static cgrt_error *check_path(cg_backend *backend, cgrt_kernel_path path)
{
    const cg_path_needs needs = paths[path].needs;
    if (needs == CG_NEEDS_CPU_BACKEND)
        return cg_error(CGRT_ERROR_UNSUPPORTED, "the CUDA backend has no cpu kernel path");
    if (needs == CG_NEEDS_WGMMA && !((cg_cuda_backend *)backend)->gpu.has_wgmma)
        return cg_error(CGRT_ERROR_UNSUPPORTED,
                        "the hopper path needs compute capability 9.0, all its shared memory and "
                        "a build for sm_90a; %s has %u.%u",
                        backend->device.name, backend->device.capability_major,
                        backend->device.capability_minor);
    return needs == CG_NEEDS_CUBLAS ? cg_cublas_load() : NULL;
}

static cg_split_plan plan_split(cgrt_kernel_path path, uint64_t rows, uint64_t depth)
{
    const cg_split_format format = paths[path].split_format;
    return (cg_split_plan){format, cg_split_bytes(format, rows, depth)};
}

static cgrt_error *product(cg_queue *queue, cgrt_kernel_path path, const cg_product *job,
                           cg_scratch *scratch)
{
    return cg_cuda_product(queue, &paths[path], job, scratch);
}

static cgrt_error *recall(cg_queue *queue, cgrt_kernel_path path, const cg_recall *job,
                          cg_scratch *scratch, bool *taken)
{
    cg_launch on = cg_launch_on(queue);
    cg_recall_plan plan = cg_plan_recall(on.gpu, job);
    *taken = paths[path].recalls_in_one_pass && plan.slices;
    if (!*taken)
        return NULL;
    void *tickets = NULL;
    CG_TRY(scratch->take(scratch, plan.partial_bytes, &plan.partials));
    CG_TRY(scratch->take_zeroed(scratch, plan.ticket_bytes, &tickets));
    plan.tickets = tickets;
    return CG_CUDA(cg_launch_recall(on, job, &plan), "launching the one-pass update");
}

static cgrt_error *gemm(cg_queue *queue, const cg_gemm *job, cg_scratch *scratch)
{
    return cg_cublas_gemm_in_pieces(queue, job, INT32_MAX, scratch);
}

static uint64_t longest_slab(cgrt_kernel_path path)
{
    // Small halves lose four times as much of a faint weight.
    return paths[path].split_format == CG_SPLIT_SMALL_HALVES ? CG_MAX_SLAB / 4 : CG_MAX_SLAB;
}

static cgrt_error *library_handle(cg_queue *queue, cgrt_domain library, void **handle)
{
    cg_cuda_backend *cuda = cg_cuda_of(queue);
    cg_cuda_queue *ours = (cg_cuda_queue *)queue;
    bool cublas = library == CGRT_DOMAIN_CUBLAS;
    pthread_mutex_t *lock = cublas ? &cuda->cublas.lock : &cuda->cudnn.lock;
    void **own = cublas ? &ours->cublas : &ours->cudnn;
    pthread_mutex_lock(lock);
    cgrt_error *error = *own ? NULL : (cublas ? cg_cublas_bind : cg_cudnn_bind)(own, queue->native);
    if (!error)
        *handle = *own;
    pthread_mutex_unlock(lock);
    return error;
}

void cg_cuda_add_kernel_ops(cg_backend_ops *ops)
{
    ops->kernel.choose_path = choose_path;
    ops->kernel.check_path = check_path;
    ops->kernel.plan_split = plan_split;
    ops->kernel.product = product;
    ops->kernel.recall = recall;
    ops->kernel.longest_slab = longest_slab;
    ops->kernel.weigh = weigh;
    ops->kernel.merge = merge;
    ops->kernel.summary = summary;
    ops->kernel.prepare = prepare;
    ops->kernel.copy_rows = copy_rows;
    ops->kernel.gather = gather;
    ops->kernel.gate = gate;
    ops->kernel.fold = fold;
    ops->kernel.fuse = cg_unfolded_product;
    ops->index = cg_cuda_index_ops;
    ops->kernel.gemm = gemm;
    ops->kernel.softmax = cg_cudnn_softmax;
    ops->kernel.library_handle = library_handle;
}
