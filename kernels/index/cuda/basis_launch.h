// The launchers of the kernels for a basis, under the rules of cuda/launch.h.
#ifndef CG_KERNELS_INDEX_CUDA_BASIS_LAUNCH_H
#define CG_KERNELS_INDEX_CUDA_BASIS_LAUNCH_H

#include "cuda/launch.h"
#include "index/basis.h"

#ifdef __cplusplus
extern "C" {
#endif

cudaError_t cg_launch_centre_rows(cg_launch on, const cg_centre_rows *job);
cudaError_t cg_launch_edit_axes(cg_launch on, const cg_edit_axes *job);

#ifdef __cplusplus
}
#endif

#endif
