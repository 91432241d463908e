// Sparse spaces on the GPU, under the rules of cuda/launch.h.
#ifndef CG_KERNELS_INDEX_CUDA_SPARSE_LAUNCH_H
#define CG_KERNELS_INDEX_CUDA_SPARSE_LAUNCH_H

#include "cuda/launch.h"
#include "index/sparse.h"

#ifdef __cplusplus
extern "C" {
#endif

cudaError_t cg_launch_build_postings(cg_launch on, const cg_build_postings *job);

// The rows that are newer than their postings. All NULL if the job cannot read postings.
typedef struct cg_newer_rows {
    // Room for every slot.
    uint32_t *slots;
    // Their number, and a ticket counter. Both are zero before and after.
    uint32_t *counters;
} cg_newer_rows;

cudaError_t cg_launch_score_terms(cg_launch on, const cg_score_terms *job, cg_newer_rows newer);

#ifdef __cplusplus
}
#endif

#endif
