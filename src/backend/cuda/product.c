// A product on each GPU path: what is prepared first, in which scratch memory, and what follows.
#include "backend/cuda/cuda_backend.h"

#include <string.h>

// cuBLAS sums the whole depth in sequence; longer products go in pieces to keep the error down.
enum { LIBRARY_DEPTH = 2048 };

// Gives an operand its scales, if it has none. With `scaled_copy`, it is replaced by one.
static cgrt_error *measure(cg_queue *queue, cg_operand *operand, uint64_t depth, bool scaled_copy,
                           cg_scratch *scratch)
{
    if (operand->scales && !scaled_copy)
        return NULL;
    void *scales = NULL;
    void *scaled = NULL;
    uint64_t ld = cg_round_up(depth, 4);
    CG_TRY(scratch->take(scratch, operand->rows * sizeof(cg_row_scale), &scales));
    if (scaled_copy)
        CG_TRY(scratch->take(scratch, operand->rows * ld * sizeof(float), &scaled));
    CG_TRY(queue->backend->ops->kernel.prepare(queue, &(cg_prepare){.source = *operand,
                                                                    .depth = depth,
                                                                    .scales = scales,
                                                                    .scaled = scaled,
                                                                    .scaled_ld = ld}));
    operand->scales = scales;
    if (scaled_copy) {
        operand->data = scaled;
        operand->ld = ld;
    }
    return NULL;
}

// The most values that the parts of one launch may have.
enum { MOST_PARTIALS = 1 << 24 };

static cgrt_error *take_partials(const cg_product *job, cg_tiling *tiling, cg_scratch *scratch)
{
    void *partials = NULL;
    if (tiling->parts > 1)
        CG_TRY(scratch->take(
            scratch, tiling->parts * job->left.rows * job->right.rows * sizeof(float), &partials));
    tiling->partials = partials;
    return NULL;
}

static cgrt_error *finish(cg_queue *queue, const cg_product *job, cg_tiling tiling)
{
    if (!tiling.partials && !tiling.raw_exponents)
        return NULL;
    return CG_CUDA((job->kind == CG_COSINES ? cg_launch_finish_cosines : cg_launch_finish_dots)(
                       cg_launch_on(queue), job, tiling),
                   "finishing a product");
}

static cgrt_error *few_product(cg_queue *queue, const cg_product *job)
{
    return CG_CUDA(cg_launch_few_product(cg_launch_on(queue), job),
                   "launching the one-pass product");
}

// Up to these sizes, one launch in fp32 ends before the tensor cores' two or three would.
enum { SMALL_RIGHT_VALUES = 1 << 23, SMALL_DEPTH = 16384 };

cgrt_error *cg_cuda_product(cg_queue *queue, const cg_gpu_path *path, const cg_product *job,
                            cg_scratch *scratch)
{
    if (job->may_change_path && job->kind != CG_WEIGHTED_SUMS) {
        cg_launch on = cg_launch_on(queue);
        if (job->left.rows <= CG_FEW_ROWS && job->depth <= SMALL_DEPTH &&
            job->right.rows * job->depth <= SMALL_RIGHT_VALUES)
            return few_product(queue, job);
        const uint32_t plan = cg_plan_small_product(on.gpu, job);
        if (plan)
            return CG_CUDA(cg_launch_small_product(on, job, plan), "launching the small product");
    }
    return path->product(queue, path, *job, scratch);
}

cgrt_error *cg_unfolded_product(cg_queue *queue, const cg_fold *fold, const cg_product *job,
                                cg_scratch *scratch)
{
    cg_launch on = cg_launch_on(queue);
    cg_tiling tiling = cg_plan_fuse(on.gpu, job);
    CG_TRY(take_partials(job, &tiling, scratch));
    CG_TRY(CG_CUDA(cg_launch_fuse(on, fold, job, tiling), "launching the unfolded product"));
    return finish(queue, job, tiling);
}

cgrt_error *cg_portable_product(cg_queue *queue, const cg_gpu_path *path, cg_product job,
                                cg_scratch *scratch)
{
    (void)path;
    cg_launch on = cg_launch_on(queue);
    if (job.left.rows <= CG_FEW_ROWS && job.kind != CG_WEIGHTED_SUMS)
        return few_product(queue, &job);
    if (job.kind == CG_COSINES) {
        CG_TRY(measure(queue, &job.left, job.depth, false, scratch));
        CG_TRY(measure(queue, &job.right, job.depth, false, scratch));
    }
    cg_tiling tiling = cg_plan_portable(on.gpu, &job);
    CG_TRY(take_partials(&job, &tiling, scratch));
    CG_TRY(CG_CUDA(cg_launch_portable(on, &job, tiling), "launching the fp32 product"));
    return finish(queue, &job, tiling);
}

cgrt_error *cg_library_product(cg_queue *queue, const cg_gpu_path *path, cg_product job,
                               cg_scratch *scratch)
{
    // cuBLAS counts in 32 bits.
    if (cg_max(cg_max(job.left.ld, job.right.ld), job.out_ld) > INT32_MAX)
        return cg_portable_product(queue, path, job, scratch);
    if (job.kind == CG_COSINES) {
        CG_TRY(measure(queue, &job.left, job.depth, true, scratch));
        CG_TRY(measure(queue, &job.right, job.depth, false, scratch));
    }
    cg_gemm gemm = cg_product_as_gemm(&job);
    CG_TRY(cg_cublas_gemm_in_pieces(queue, &gemm, LIBRARY_DEPTH, scratch));
    return job.kind == CG_COSINES ? CG_CUDA(cg_launch_library_cosines(cg_launch_on(queue), &job),
                                            "finishing the cosines")
                                  : NULL;
}

static cgrt_error *describe_raw(const cg_product *job, const cg_operand *raw, CUtensorMap *map)
{
    const bool transposed = job->kind == CG_WEIGHTED_SUMS;
    const cuuint64_t sizes[] = {transposed ? raw->rows : job->depth,
                                transposed ? job->depth : raw->rows};
    const cuuint64_t stride = raw->ld * sizeof(float);
    const cuuint32_t box[] = {CG_BOX_FLOATS, cg_hopper_box_lines(job, raw->rows)};
    const cuuint32_t steps[] = {1, 1};
    return CG_CUDA(cg_cu.cuTensorMapEncodeTiled(
                       map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, cg_pointer(cg_address(raw->data)),
                       sizes, &stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                       CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                   "describing a matrix to the copy engine");
}

cgrt_error *cg_start_hopper_tiles(cg_queue *queue, const cg_product *job, cg_tiling tiling)
{
    _Alignas(128) CUtensorMap map;
    CG_TRY(describe_raw(job, job->right.split ? &job->left : &job->right, &map));
    return CG_CUDA(cg_launch_hopper(cg_launch_on(queue), job, tiling, &map),
                   "launching the hopper product");
}

cgrt_error *cg_start_mma_tiles(cg_queue *queue, const cg_product *job, cg_tiling tiling)
{
    return CG_CUDA(cg_launch_mma(cg_launch_on(queue), job, tiling), "launching the mma product");
}

// The operand that the tensor-core kernels split as they go.
static cg_operand *raw_of(cg_product *job)
{
    return job->right.split ? &job->left : &job->right;
}

static cg_product raw_slab(const cg_product *job, uint64_t first, uint64_t most)
{
    return (job->right.split ? cg_product_rows : cg_product_columns)(job, first, most);
}

static cgrt_error *take_reports(const cg_product *job, uint64_t raw_rows, cg_tiling *tiling,
                                cg_scratch *scratch)
{
    const bool cosines = job->kind == CG_COSINES;
    if (cosines && !tiling->partials && !tiling->fails_tiny_rows)
        return NULL;
    tiling->raw_pitch = (uint32_t)cg_round_up(raw_rows, 4);
    const uint64_t count = (uint64_t)tiling->parts * tiling->raw_pitch;
    void *memory = NULL;
    CG_TRY(scratch->take(scratch, count * (1 + cosines * sizeof(float)), &memory));
    tiling->raw_exponents = memory;
    tiling->raw_squares = cosines ? (void *)(tiling->raw_exponents + count) : NULL;
    return NULL;
}

// Planning takes as long as a small product runs, and calls repeat their shapes.
static cg_tiling plan_tiles(const cg_gpu_path *path, const cg_gpu *gpu, const cg_product *job)
{
    enum { KEY_WORDS = 6 };
    static _Thread_local struct {
        uint64_t key[KEY_WORDS];
        cg_tiling tiling;
    } last[CG_WEIGHTED_SUMS + 1];
    const uint64_t key[KEY_WORDS] = {cg_address(path), (uint64_t)gpu->sm_count,
                                     job->left.rows,   job->right.rows,
                                     job->depth,       job->right.split != NULL};
    if (memcmp(key, last[job->kind].key, sizeof key) != 0) {
        memcpy(last[job->kind].key, key, sizeof key);
        last[job->kind].tiling = path->plan(gpu, job);
    }
    return last[job->kind].tiling;
}

// Copies the raw operand to `aligned`, and points the job there.
static cgrt_error *realign(cg_queue *queue, cg_product *job, float *aligned)
{
    cg_operand *raw = raw_of(job);
    cg_copy_rows copy = {*raw, job->depth, aligned, 0};
    if (job->kind == CG_WEIGHTED_SUMS) {
        copy.source.rows = job->depth;
        copy.columns = raw->rows;
    }
    copy.destination_ld = cg_round_up(copy.columns, 4);
    raw->data = aligned;
    raw->ld = copy.destination_ld;
    return queue->backend->ops->kernel.copy_rows(queue, &copy);
}

// The raw operand goes in slabs if its parts would not fit in scratch memory. It also does if its
// rows must first be aligned to 16 bytes, as asynchronous copies need.
static cgrt_error *multiply_split(cg_queue *queue, const cg_gpu_path *path, cg_product *job,
                                  cg_scratch *scratch)
{
    const cg_gpu *gpu = &cg_cuda_of(queue)->gpu;
    const cg_operand *raw = raw_of(job);
    const uint64_t padded_depth = cg_round_up(job->depth, 4);
    const bool unaligned = cg_address(raw->data) % 16 || raw->ld % 4;
    cg_tiling tiling = plan_tiles(path, gpu, job);
    uint64_t slab = unaligned ? CG_SCRATCH_BLOCK / sizeof(float) / padded_depth : raw->rows;
    if (tiling.parts > 1)
        slab = cg_min(slab, MOST_PARTIALS / tiling.parts /
                                (raw == &job->left ? job->right.rows : job->left.rows));
    slab = slab >= raw->rows ? raw->rows : cg_max(cg_round_down(slab, slab >= 128 ? 128 : 4), 4);
    cg_product part = raw_slab(job, 0, slab);
    if (slab < raw->rows)
        tiling = path->plan(gpu, &part);
    void *aligned = NULL;
    if (unaligned)
        CG_TRY(
            scratch->take(scratch, cg_round_up(slab, 4) * padded_depth * sizeof(float), &aligned));
    CG_TRY(take_partials(&part, &tiling, scratch));
    CG_TRY(take_reports(job, slab, &tiling, scratch));
    for (uint64_t first = 0; first < raw->rows; first += slab) {
        part = raw_slab(job, first, slab);
        if (unaligned)
            CG_TRY(realign(queue, &part, aligned));
        CG_TRY(path->launch(queue, &part, tiling));
        CG_TRY(finish(queue, &part, tiling));
    }
    return NULL;
}

// Splitting an operand is a pass of its own, so the shorter one is best. But the batch is only
// worth leaving raw if it nearly fills its tiles.
static bool splits_right(const cg_gpu_path *path, const cg_product *job)
{
    const uint64_t batch = job->left.rows;
    if (job->left.split || job->kind == CG_COSINES ||
        (path->raw_batch_tile && cg_round_up(batch, path->raw_batch_tile) - batch > batch / 16))
        return false;
    return job->right.split || (job->kind != CG_WEIGHTED_SUMS && batch >= 4 * job->right.rows);
}

cgrt_error *cg_split_product(cg_queue *queue, const cg_gpu_path *path, cg_product job,
                             cg_scratch *scratch)
{
    cg_operand *operand = splits_right(path, &job) ? &job.right : &job.left;
    if (operand == &job.left)
        job.right.split = NULL;
    if (!operand->split) {
        const cg_split_format format = path->split_format;
        void *split = NULL;
        CG_TRY(scratch->take(scratch, cg_split_bytes(format, operand->rows, job.depth), &split));
        CG_TRY(queue->backend->ops->kernel.prepare(queue, &(cg_prepare){.source = *operand,
                                                                        .depth = job.depth,
                                                                        .split = split,
                                                                        .split_format = format}));
        operand->split = split;
    }
    return multiply_split(queue, path, &job, scratch);
}
