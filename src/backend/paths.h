// The kernel paths. A new one is a row here, a constant in <cgrt/context.h>, and its kernels.
//
// X(constant, name, backend, fields of cg_gpu_path). With no path forced, a batch takes the first
// path that can run and whose `least_batch` it reaches.
#ifndef CG_BACKEND_PATHS_H
#define CG_BACKEND_PATHS_H

#include <cgrt/context.h>

// clang-format off
#define CG_KERNEL_PATHS(X) \
    X(CGRT_KERNEL_PATH_HOPPER, "hopper", CGRT_BACKEND_CUDA, \
      .needs = CG_NEEDS_WGMMA, \
      .least_batch = 5, \
      .product = cg_split_product, \
      .plan = cg_plan_hopper, \
      .launch = cg_start_hopper_tiles, \
      .split_format = CG_SPLIT_HALVES) \
    X(CGRT_KERNEL_PATH_MMA, "mma", CGRT_BACKEND_CUDA, \
      .least_batch = CG_FEW_ROWS + 1, \
      .product = cg_split_product, \
      .plan = cg_plan_mma, \
      .launch = cg_start_mma_tiles, \
      .split_format = CG_SPLIT_SMALL_HALVES, \
      .raw_batch_tile = CG_MMA_ROWS) \
    X(CGRT_KERNEL_PATH_PORTABLE, "portable", CGRT_BACKEND_CUDA, \
      .product = cg_portable_product, \
      .recalls_in_one_pass = true) \
    X(CGRT_KERNEL_PATH_LIBRARY, "library", CGRT_BACKEND_CUDA, \
      .needs = CG_NEEDS_CUBLAS, \
      .product = cg_library_product) \
    X(CGRT_KERNEL_PATH_CPU, "cpu", CGRT_BACKEND_CPU, \
      .needs = CG_NEEDS_CPU_BACKEND)
// clang-format on

#endif
