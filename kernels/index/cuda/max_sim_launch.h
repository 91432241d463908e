// MaxSim on the GPU, under the rules of cuda/launch.h.
#ifndef CG_KERNELS_INDEX_CUDA_MAX_SIM_LAUNCH_H
#define CG_KERNELS_INDEX_CUDA_MAX_SIM_LAUNCH_H

#include "cuda/launch.h"
#include "index/max_sim.h"

#ifdef __cplusplus
extern "C" {
#endif

// Never 0.
uint64_t cg_max_sim_scratch(const cg_max_sim *job);
cudaError_t cg_launch_max_sim(cg_launch on, const cg_max_sim *job, void *scratch);

#ifdef __cplusplus
}
#endif

#endif
