// What a backend does for an index.
#ifndef CG_BACKEND_INDEX_OPS_H
#define CG_BACKEND_INDEX_OPS_H

#include "backend/kernel_ops.h"
#include "index/code.h"
#include "index/search.h"

// Each is defined with its kernels, under kernels/index.
typedef struct cg_build_postings cg_build_postings;
typedef struct cg_centre_rows cg_centre_rows;
typedef struct cg_edit_axes cg_edit_axes;
typedef struct cg_edit_rows cg_edit_rows;
typedef struct cg_max_sim cg_max_sim;
typedef struct cg_score_terms cg_score_terms;
typedef struct cg_order_hits cg_order_hits;
typedef struct cg_self_join cg_self_join;

typedef struct cg_self_join_ops {
    // 0 if this path cannot do the job.
    uint64_t (*scratch_bytes)(cgrt_kernel_path path, const cg_self_join *job);
    cgrt_error *(*step)(cg_queue *queue, cg_self_join *job);
} cg_self_join_ops;

// An operation with a scratch takes one block of each kind at most.
typedef struct cg_index_ops {
    cgrt_error *(*edit_rows)(cg_queue *queue, const cg_edit_rows *job);

    cg_code_layout (*code_layout)(const cg_space_shape *shape);
    // Codes on axes are in groups of at least so many slots.
    uint32_t axes_group_slots;
    cgrt_error *(*train)(cg_queue *queue, const cg_train *job);
    cgrt_error *(*encode)(cg_queue *queue, const cg_encode *job);
    cgrt_error *(*centre_rows)(cg_queue *queue, const cg_centre_rows *job);
    cgrt_error *(*edit_axes)(cg_queue *queue, const cg_edit_axes *job);

    cgrt_error *(*fill_set)(cg_queue *queue, const cg_fill_set *job);
    cgrt_error *(*make_masks)(cg_queue *queue, const cg_make_masks *job);
    cgrt_error *(*filter)(cg_queue *queue, const cg_filter *job);
    // Whether a search could be one launch, and would be quickest so. NULL in a backend with none.
    bool (*fits_one_launch)(cg_queue *queue, const cg_search_size *size);
    // With pageable rows on a GPU, these two wait for the queue.
    cgrt_error *(*search)(cg_queue *queue, cgrt_kernel_path path, const cg_search *job,
                          cg_scratch *scratch);
    cgrt_error *(*score)(cg_queue *queue, const cg_score *job, cg_scratch *scratch);
    // A search of `slots` fp32 rows that are in no index, and whose ids are their numbers. The job
    // has no view, and its one part's `ld` is its `dim`. `doubt` is 0, and the search sets it if it
    // cannot vouch for its results, as when a row is not finite. Both are NULL in a backend that
    // has none.
    bool (*is_best_in_place)(cg_queue *queue, const cg_search *job);
    cgrt_error *(*search_in_place)(cg_queue *queue, const cg_search *job, const void *rows,
                                   uint32_t *doubt, cg_scratch *scratch);
    cgrt_error *(*fuse_ranks)(cg_queue *queue, const cg_fuse_ranks *job, cg_scratch *scratch);
    // NULL in a backend that leaves it to the host.
    cgrt_error *(*order_hits)(cg_queue *queue, const cg_order_hits *job, cg_scratch *scratch);
    cgrt_error *(*max_sim)(cg_queue *queue, const cg_max_sim *job, cg_scratch *scratch);
    cgrt_error *(*build_postings)(cg_queue *queue, const cg_build_postings *job);
    cgrt_error *(*score_terms)(cg_queue *queue, const cg_score_terms *job, cg_scratch *scratch);
    // NULL in a backend that has none.
    const cg_self_join_ops *self_join;
} cg_index_ops;

extern const cg_index_ops cg_cpu_index_ops;
extern const cg_index_ops cg_cuda_index_ops;

#endif
