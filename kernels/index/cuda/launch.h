// The launchers of the index's CUDA kernels, under the rules of cuda/launch.h.
#ifndef CG_KERNELS_INDEX_CUDA_LAUNCH_H
#define CG_KERNELS_INDEX_CUDA_LAUNCH_H

#include "cuda/launch.h"
#include "index/code.h"
#include "index/cuda/batch.h"
#include "index/edit.h"
#include "index/self_join.h"

#ifdef __cplusplus
extern "C" {
#endif

// How many pairs of a query and a row one launch may score in float64, for rows of so many values,
// of which so many bytes are on the host. That takes about 0.2 s on Hopper, and 0.6 s on a card
// whose float64 is slow, or across the bus. A display's watchdog allows 2 s.
static inline uint64_t cg_pairs_per_launch(const cg_gpu *gpu, uint64_t values, uint64_t far_bytes)
{
    const double most_values = gpu->sm_count * (gpu->has_wgmma ? 0x1p30 : 0x1p29);
    return (uint64_t)(1 / ((double)values / most_values + (double)far_bytes / 0x1p34)) + 1;
}

cudaError_t cg_launch_edit_rows(cg_launch on, const cg_edit_rows *job);

cg_code_layout cg_cuda_code_layout(const cg_space_shape *shape);
cudaError_t cg_launch_train(cg_launch on, const cg_train *job);
cudaError_t cg_launch_encode(cg_launch on, const cg_encode *job);

cudaError_t cg_launch_fill_set(cg_launch on, const cg_fill_set *job);
cudaError_t cg_launch_make_masks(cg_launch on, const cg_make_masks *job);
cudaError_t cg_launch_filter(cg_launch on, const cg_filter *job);

// A whole search in one launch.
typedef struct cg_one_launch_plan {
    // For each query.
    uint32_t blocks;
    uint64_t scratch_bytes;
    uint64_t zeroed_bytes;
    void *scratch;
    // Zero before and after the launch.
    void *zeroed;
} cg_one_launch_plan;

bool cg_fits_one_launch(const cg_gpu *gpu, const cg_search_size *size);
cg_one_launch_plan cg_plan_one_launch(const cg_gpu *gpu, const cg_search *job);
cudaError_t cg_launch_whole_search(cg_launch on, const cg_search *job,
                                   const cg_one_launch_plan *plan);

// The steps of a batch, in order.
cudaError_t cg_launch_prepare_queries(cg_launch on, const cg_batch *batch, const cg_search *job);
cudaError_t cg_launch_turn_queries(cg_launch on, const cg_batch *batch, uint32_t parts);
cudaError_t cg_launch_scan_codes(cg_launch on, const cg_batch *batch);
cudaError_t cg_launch_scan_codes_hopper(cg_launch on, const cg_batch *batch);
cudaError_t cg_launch_scan_codes_wide(cg_launch on, const cg_batch *batch);
cudaError_t cg_launch_guess(cg_launch on, const cg_batch *batch);
cudaError_t cg_launch_pick_probes(cg_launch on, const cg_batch *batch);
cudaError_t cg_launch_thin_twins(cg_launch on, const cg_batch *batch);
cudaError_t cg_launch_scan_rows(cg_launch on, const cg_batch *batch);
cudaError_t cg_launch_scan_crowds(cg_launch on, const cg_batch *batch);
cudaError_t cg_launch_tighten(cg_launch on, const cg_batch *batch);
cudaError_t cg_launch_finish(cg_launch on, const cg_batch *batch);

// Exact scores of listed slots, once the queries are prepared. Pageable rows are staged in order.
typedef struct cg_listed_scores {
    // As in cg_score.
    const uint32_t *slots;
    uint64_t slots_ld;
    uint64_t count;
    // [query][group][ld], by a slot's place in the list.
    float *scores;
    uint64_t ld;
    // Instead they go by slot, as keys, and only where cg_launch_mark_survivors left a mark.
    bool at_marks;
    bool separately;
} cg_listed_scores;

cudaError_t cg_launch_score(cg_launch on, const cg_batch *batch, const cg_listed_scores *list);

// After the first round, for pageable rows. Sets keys[query][slot] to 0 for the rows that may be
// hits, and to NaN for the rest. `wanted` gets a bit for each slot of the first.
cudaError_t cg_launch_mark_survivors(cg_launch on, const cg_batch *batch, uint32_t slots,
                                     float *keys, uint32_t *wanted);

// The self-join needs wgmma. A step is the next few milliseconds of work.
uint64_t cg_self_join_scratch(const cg_self_join *job);
cudaError_t cg_launch_self_join_step(cg_launch on, cg_self_join *job);

#ifdef __cplusplus
}
#endif

#endif
