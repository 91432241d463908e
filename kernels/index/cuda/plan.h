// The plan of a search on the GPU, and the launches that carry it out.
#ifndef CG_KERNELS_INDEX_CUDA_PLAN_H
#define CG_KERNELS_INDEX_CUDA_PLAN_H

#include "index/cuda/launch.h"

#include <cgrt/context.h>

// What one search may take.
#define CG_SEARCH_SCRATCH (192 * CG_MIB)
// Of each array in it, as wgmma needs.
#define CG_SEARCH_ALIGNMENT 1024

typedef struct cg_search_plan {
    const cg_gpu *gpu;
    const cg_search *job;
    // `queries` is the most that a batch has.
    cg_batch batch;
    uint64_t scratch_bytes;
} cg_search_plan;

// Chooses what the shape alone can tell, for batches of at most `most_queries` in about
// `scratch_bytes`. Without `prunes`, every row is scored.
cg_search_plan cg_plan_search(const cg_gpu *gpu, cgrt_kernel_path path, const cg_search *job,
                              bool prunes, uint32_t most_queries, uint64_t scratch_bytes);

// Most data needs no second round, whose launches take time even so. While the searches before it
// have needed none, a small batch keeps just one of them, which is slower at that work. The word is
// in pinned memory, starts at 0, and is shared by those searches.
void cg_expect_easy_data(cg_search_plan *plan, uint32_t *wary_searches);

// Points the plan into `scratch_bytes` of device memory.
void cg_place_search(cg_search_plan *plan, void *scratch);

// Enqueues all but the last step for the batch from this query on, and describes that batch.
cudaError_t cg_prune_batch(cg_launch on, const cg_search_plan *plan, uint32_t first_query,
                           cg_batch *batch);

// A search with no results of its own, whose queries cg_launch_score can use.
cg_search cg_search_for_scores(const cg_score *job);

// Whether some rows are where the device cannot read them.
bool cg_has_pageable_rows(const cg_scoring *scoring);

#endif
