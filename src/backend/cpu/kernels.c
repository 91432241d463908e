// Puts the CPU kernels on a stream, with the scratch memory that they will need.
#include "backend/cpu/cpu.h"

// An exponential costs as much as reading so many values.
enum { EXPONENTIAL_COST = 4, SCALAR_EXPONENTIAL_COST = 32 };

CG_DEFINE_OPERATION(weigh, job->recall.queries.rows * job->recall.patterns.rows * EXPONENTIAL_COST)
CG_DEFINE_OPERATION(merge, 4 * job->recall.queries.rows * job->recall.dim)
CG_DEFINE_OPERATION(summary,
                    (job->recall.patterns.rows + job->recall.dim) * job->recall.queries.rows)
CG_DEFINE_OPERATION(prepare, job->source.rows * job->depth)
CG_DEFINE_OPERATION(copy_rows, 2 * job->source.rows * job->columns)
CG_DEFINE_OPERATION(gather, 2 * job->padded.rows * job->packed_ld)
CG_DEFINE_OPERATION(gate, job->gates.rows * job->outputs * SCALAR_EXPONENTIAL_COST)
CG_DEFINE_OPERATION(fold, 4 * job->outputs * job->folded_ld)
CG_DEFINE_OPERATION(softmax, job->rows * job->columns * 2 * EXPONENTIAL_COST)
CG_DEFINE_STEP(product)
CG_DEFINE_STEP(recall)
CG_DEFINE_STEP(fuse)

static cgrt_error *product(cg_queue *queue, cgrt_kernel_path path, const cg_product *job,
                           cg_scratch *scratch)
{
    (void)path;
    return cg_cpu_enqueue_with_scratch(
        queue, run_product, job, sizeof *job, scratch,
        cg_cpu_product_scratch(cg_cpu_kernels_of(queue), job),
        cg_product_cost(job->left.rows, job->right.rows, job->depth));
}

static cgrt_error *fuse(cg_queue *queue, const cg_fold *fold, const cg_product *job,
                        cg_scratch *scratch)
{
    const cg_fuse both = {*fold, *job};
    return cg_cpu_enqueue_with_scratch(
        queue, run_fuse, &both, sizeof both, scratch,
        cg_cpu_fuse_scratch(cg_cpu_kernels_of(queue), &both),
        cg_product_cost(job->left.rows, job->right.rows, job->depth));
}

static cgrt_error *recall(cg_queue *queue, cgrt_kernel_path path, const cg_recall *job,
                          cg_scratch *scratch, bool *taken)
{
    (void)path;
    const uint64_t bytes = cg_cpu_recall_scratch(job);
    const uint64_t cost = cg_product_cost(4 * job->queries.rows, job->patterns.rows, job->dim);
    *taken = bytes > 0;
    return *taken ? cg_cpu_enqueue_with_scratch(queue, run_recall, job, sizeof *job, scratch, bytes,
                                                cost)
                  : NULL;
}

static void run_gemm(const cg_cpu *cpu, const void *job)
{
    cg_cpu_tiles(cpu, job, NULL, NULL);
}

static cgrt_error *gemm(cg_queue *queue, const cg_gemm *job, cg_scratch *scratch)
{
    return cg_cpu_enqueue_with_scratch(queue, run_gemm, job, sizeof *job, scratch,
                                       cg_cpu_tiles_scratch(cg_cpu_kernels_of(queue), job),
                                       cg_product_cost(job->m, job->n, job->k));
}

static cgrt_kernel_path choose_path(cg_backend *backend, uint64_t batch)
{
    (void)backend;
    (void)batch;
    return CGRT_KERNEL_PATH_CPU;
}

static cgrt_error *check_path(cg_backend *backend, cgrt_kernel_path path)
{
    (void)backend;
    return path == CGRT_KERNEL_PATH_CPU
               ? NULL
               : cg_error(CGRT_ERROR_UNSUPPORTED, "the CPU backend has only the cpu kernel path");
}

static cg_split_plan plan_split(cgrt_kernel_path path, uint64_t rows, uint64_t depth)
{
    (void)path;
    (void)rows;
    (void)depth;
    return (cg_split_plan){CG_SPLIT_NONE, 0};
}

static uint64_t longest_slab(cgrt_kernel_path path)
{
    (void)path;
    return CG_WEIGHED_AT_ONCE;
}

static cgrt_error *library_handle(cg_queue *queue, cgrt_domain library, void **handle)
{
    (void)queue;
    (void)handle;
    return cg_error(CGRT_ERROR_UNSUPPORTED, "the CPU backend has no %s handle",
                    library == CGRT_DOMAIN_CUBLAS ? "cuBLAS" : "cuDNN");
}

void cg_cpu_add_kernel_ops(cg_backend_ops *ops)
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
    ops->kernel.fuse = fuse;
    ops->index = cg_cpu_index_ops;
    ops->kernel.gemm = gemm;
    ops->kernel.softmax = softmax;
    ops->kernel.library_handle = library_handle;
}
