// The searches that need no codes, under the rules of cuda/launch.h. Each is a few launches for any
// number of queries, where a search in steps gives every query a block in each step.
#ifndef CG_KERNELS_INDEX_CUDA_ROUTES_H
#define CG_KERNELS_INDEX_CUDA_ROUTES_H

#include "index/cuda/launch.h"
#include "index/order_hits.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct cg_route_memory {
    uint64_t scratch_bytes;
    uint64_t zeroed_bytes;
    void *scratch;
    // Zero before and after the launches.
    void *zeroed;
} cg_route_memory;

typedef struct cg_route {
    cg_route_memory (*needs)(const cg_gpu *gpu, const cg_search *job);
    cudaError_t (*launch)(cg_launch on, const cg_search *job, cg_route_memory memory);
} cg_route;

// For one part whose keys are given.
extern const cg_route cg_given_keys_route;
// Every key, from a product in float64.
extern const cg_route cg_all_keys_route;
// Many queries on few rows, pruned by a product in fp16.
extern const cg_route cg_few_rows_route;

#define CG_FEW_ROWS_MOST_K 16
// So many queries share a block, which multiplies them by so many rows at a time.
#define CG_FEW_ROWS_QUERIES 128
#define CG_FEW_ROWS_TILE 256

// How many tiles of rows a block takes. Where blocks of queries leave SMs idle, they share them.
uint32_t cg_few_rows_block_tiles(const cg_gpu *gpu, const cg_search *job);

// NULL if the search is quickest in steps.
const cg_route *cg_choose_route(const cg_gpu *gpu, const cg_search *job);

// Whether a search that could be one launch has so many queries that a route is quicker.
bool cg_route_beats_one_launch(const cg_gpu *gpu, const cg_search_size *size);

// The scores of listed rows, by the same kernels as cg_all_keys_route.
bool cg_can_give_all_scores(const cg_gpu *gpu, const cg_score *job);
uint64_t cg_all_scores_scratch(const cg_gpu *gpu, const cg_score *job);
cudaError_t cg_launch_all_scores(cg_launch on, const cg_score *job, void *scratch);

// The most rows that a job's queries each meet.
CG_INLINE uint32_t cg_most_places(const cg_search *job)
{
    return job->selection.slots ? job->selection.most : job->slots;
}

cg_route_memory cg_fuse_ranks_needs(const cg_gpu *gpu, const cg_fuse_ranks *job);
cudaError_t cg_launch_fuse_ranks(cg_launch on, const cg_fuse_ranks *job, cg_route_memory memory);

uint64_t cg_order_hits_scratch(const cg_order_hits *job);
cudaError_t cg_launch_order_hits(cg_launch on, const cg_order_hits *job, void *scratch);

#ifdef __cplusplus
}
#endif

#endif
