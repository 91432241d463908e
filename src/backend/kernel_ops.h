// What a backend does for similarity, Hopfield and fusion.
#ifndef CG_BACKEND_KERNEL_OPS_H
#define CG_BACKEND_KERNEL_OPS_H

#include "backend/stream_ops.h"
#include "jobs.h"

#include <cgrt/context.h>

// Memory for one kernel call, which the caller frees in stream order.
typedef struct cg_scratch {
    cgrt_error *(*take)(struct cg_scratch *scratch, uint64_t bytes, void **block);
    // The kernel must leave it zero again.
    cgrt_error *(*take_zeroed)(struct cg_scratch *scratch, uint64_t bytes, void **block);
} cg_scratch;

// No backend asks for more in one block, given at most CG_MAX_RIGHT_ROWS right rows and left rows
// of at most this size.
#define CG_SCRATCH_BLOCK ((uint64_t)120 << 20)
#define CG_MAX_RIGHT_ROWS ((uint64_t)1 << 21)

typedef struct cg_split_plan {
    cg_split_format format;
    // 0 for CG_SPLIT_NONE.
    uint64_t bytes;
} cg_split_plan;

typedef struct cg_kernel_ops {
    // The path for a batch when none is forced, and whether a forced one can run.
    cgrt_kernel_path (*choose_path)(cg_backend *backend, uint64_t batch);
    cgrt_error *(*check_path)(cg_backend *backend, cgrt_kernel_path path);
    // How an operand of a plain product may be split ahead of time, if at all.
    cg_split_plan (*plan_split)(cgrt_kernel_path path, uint64_t rows, uint64_t depth);
    cgrt_error *(*product)(cg_queue *queue, cgrt_kernel_path path, const cg_product *job,
                           cg_scratch *scratch);
    // Sets `taken` only if the path has a one-pass kernel for this shape.
    cgrt_error *(*recall)(cg_queue *queue, cgrt_kernel_path path, const cg_recall *job,
                          cg_scratch *scratch, bool *taken);
    // The most patterns that are weighed together: CG_WEIGHED_AT_ONCE to CG_MAX_SLAB.
    uint64_t (*longest_slab)(cgrt_kernel_path path);
    cgrt_error *(*weigh)(cg_queue *queue, const cg_weigh *job);
    cgrt_error *(*merge)(cg_queue *queue, const cg_merge *job);
    cgrt_error *(*summary)(cg_queue *queue, const cg_summary *job);
    cgrt_error *(*prepare)(cg_queue *queue, const cg_prepare *job);
    cgrt_error *(*copy_rows)(cg_queue *queue, const cg_copy_rows *job);
    cgrt_error *(*gather)(cg_queue *queue, const cg_gather *job);
    cgrt_error *(*gate)(cg_queue *queue, const cg_gate *job);
    cgrt_error *(*fold)(cg_queue *queue, const cg_fold *job);
    // The product with the rows that `fold` would make, of all the experts, without making them.
    cgrt_error *(*fuse)(cg_queue *queue, const cg_fold *fold, const cg_product *job,
                        cg_scratch *scratch);
    cgrt_error *(*gemm)(cg_queue *queue, const cg_gemm *job, cg_scratch *scratch);
    cgrt_error *(*softmax)(cg_queue *queue, const cg_softmax *job);
    cgrt_error *(*library_handle)(cg_queue *queue, cgrt_domain library, void **handle);
} cg_kernel_ops;

#endif
