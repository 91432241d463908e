// The launchers of the CUDA kernels. Each returns a cudaError_t, and none allocates or throws.
#ifndef CG_KERNELS_CUDA_LAUNCH_H
#define CG_KERNELS_CUDA_LAUNCH_H

#include "jobs.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

// What the code that the driver picked for this device can do.
typedef struct cg_gpu {
    int ordinal;
    // Of the whole device, so that the order of a sum never depends on a partition.
    int sm_count;
    int threads_per_sm;
    size_t shared_per_sm;
    // The most that one block may ask for: 99 KB on a GeForce. A launch past it fails.
    size_t shared_per_block;
    size_t l2_bytes;
    bool has_wgmma;
    // A kernel may start while the one before it drains.
    bool overlaps_launches;
} cg_gpu;

typedef struct cg_launch {
    const cg_gpu *gpu;
    cudaStream_t stream;
} cg_launch;

// Sets `has_wgmma` and `overlaps_launches`. Fails if the library holds no code for the device.
cudaError_t cg_probe_gpu(cg_gpu *gpu);

cudaError_t cg_launch_prepare(cg_launch on, const cg_prepare *job);
cudaError_t cg_launch_copy_rows(cg_launch on, const cg_copy_rows *job);

#define CG_FEW_ROWS 8

// For at most CG_FEW_ROWS left rows, and not for weighted sums.
cudaError_t cg_launch_few_product(cg_launch on, const cg_product *job);

// The plan is 0 for a product that this kernel does not take, or would be slow at.
uint32_t cg_plan_small_product(const cg_gpu *gpu, const cg_product *job);
cudaError_t cg_launch_small_product(cg_launch on, const cg_product *job, uint32_t plan);

// How a product is cut up along its depth, and what its tiles leave to be finished.
typedef struct cg_tiling {
    uint32_t width;
    uint32_t parts;
    // [part][left rows][right rows], or NULL if the one part goes straight to the output.
    float *partials;
    // The rest is for the tensor cores. Both arrays are [part][raw_pitch], with a value for each
    // row of the operand that was not split beforehand: the biased exponent that its scale was for,
    // and for cosines its scaled sum of squares. The partials of cosines are still scaled.
    uint8_t *raw_exponents;
    float *raw_squares;
    uint32_t raw_pitch;
    // The most that one term of a scaled sum loses to fp16's range.
    float term_error;
    // The cosines of a row that no scale can bring up to fp16's top must be computed again.
    bool fails_tiny_rows;
} cg_tiling;

cudaError_t cg_launch_finish_dots(cg_launch on, const cg_product *job, cg_tiling tiling);
cudaError_t cg_launch_finish_cosines(cg_launch on, const cg_product *job, cg_tiling tiling);

// A cosine needs the scales of both operands.
cg_tiling cg_plan_portable(const cg_gpu *gpu, const cg_product *job);
cudaError_t cg_launch_portable(cg_launch on, const cg_product *job, cg_tiling tiling);

// The tensor cores sum so many columns at a time.
#define CG_SPLIT_CHUNK 64

// The size of a split operand; 0 for CG_SPLIT_NONE.
uint64_t cg_split_bytes(cg_split_format format, uint64_t rows, uint64_t depth);

// One operand is split into small halves, the right one if both are. The other's rows start on 16
// bytes.
#define CG_MMA_ROWS 128
cg_tiling cg_plan_mma(const cg_gpu *gpu, const cg_product *job);
cudaError_t cg_launch_mma(cg_launch on, const cg_product *job, cg_tiling tiling);

// One operand is split into halves, the right one if both are.
// `raw_map` describes the other, in boxes of CG_BOX_FLOATS by cg_hopper_box_lines().
#define CG_BOX_FLOATS 32
#define CG_HOPPER_ROWS 128

// No more lines than there are rows: the copy engine takes longer to fill in zeros than to load.
static inline uint32_t cg_hopper_box_lines(const cg_product *job, uint64_t raw_rows)
{
    if (job->kind == CG_WEIGHTED_SUMS)
        return CG_SPLIT_CHUNK;
    return raw_rows < CG_HOPPER_ROWS ? (uint32_t)raw_rows : CG_HOPPER_ROWS;
}

cg_tiling cg_plan_hopper(const cg_gpu *gpu, const cg_product *job);
cudaError_t cg_launch_hopper(cg_launch on, const cg_product *job, cg_tiling tiling,
                             const CUtensorMap *raw_map);

// `out` holds the dots of scaled left rows with unscaled right rows, and gets their cosines.
cudaError_t cg_launch_library_cosines(cg_launch on, const cg_product *job);

cudaError_t cg_launch_weigh(cg_launch on, const cg_weigh *job);
cudaError_t cg_launch_merge(cg_launch on, const cg_merge *job);
cudaError_t cg_launch_summary(cg_launch on, const cg_summary *job);

// One Hopfield update in one pass. `slices` is 0 for a shape that this kernel does not take.
typedef struct cg_recall_plan {
    uint32_t slices;
    uint32_t threads;
    // Of one launch.
    uint32_t first_slice;
    uint32_t most_slices;
    uint64_t slice_rows;
    uint64_t partial_bytes;
    uint64_t ticket_bytes;
    void *partials;
    // Zero before and after the launch.
    unsigned *tickets;
} cg_recall_plan;

cg_recall_plan cg_plan_recall(const cg_gpu *gpu, const cg_recall *job);
cudaError_t cg_launch_recall(cg_launch on, const cg_recall *job, const cg_recall_plan *plan);

cudaError_t cg_launch_gather(cg_launch on, const cg_gather *job);
cudaError_t cg_launch_gate(cg_launch on, const cg_gate *job);
cudaError_t cg_launch_fold(cg_launch on, const cg_fold *job);

// The product with the rows that `fold` would make, from one run of all the experts.
cg_tiling cg_plan_fuse(const cg_gpu *gpu, const cg_product *job);
cudaError_t cg_launch_fuse(cg_launch on, const cg_fold *fold, const cg_product *job,
                           cg_tiling tiling);

#ifdef __cplusplus
}
#endif

#endif
