// The CPU kernels. Each returns when its job is done, and none can fail: one that needs memory
// says how much beforehand. The order of a sum never depends on the number of threads.
#ifndef CG_KERNELS_CPU_KERNELS_H
#define CG_KERNELS_CPU_KERNELS_H

#include "core/util.h"
#include "core/workers.h"
#include "cpu/simd.h"
#include "numerics.h"

#include <math.h>

typedef struct cg_cpu {
    const cg_simd *simd;
    cg_workers *workers;
    // Aligned to 64 bytes.
    void *scratch;
} cg_cpu;

// A product whose right rows are folded as they are read.
typedef struct cg_fuse {
    cg_fold fold;
    cg_product product;
} cg_fuse;

// The tile core. If `job` was made from a product, that says what the results are.
uint64_t cg_cpu_tiles_scratch(const cg_cpu *cpu, const cg_gemm *job);
void cg_cpu_tiles(const cg_cpu *cpu, const cg_gemm *job, const cg_product *product,
                  const cg_fold *fold);

// The weights from packed position `first` on, up to `end` or that of their expert; and its shares.
cg_operand cg_expert_rows(const cg_fold *fold, uint64_t first, uint64_t end, const float **shares);

uint64_t cg_cpu_fuse_scratch(const cg_cpu *cpu, const cg_fuse *job);
void cg_cpu_fuse(const cg_cpu *cpu, const cg_fuse *job);

uint64_t cg_cpu_product_scratch(const cg_cpu *cpu, const cg_product *job);
void cg_cpu_product(const cg_cpu *cpu, const cg_product *job);

// 0 for a shape that is better served by two products.
uint64_t cg_cpu_recall_scratch(const cg_recall *job);
void cg_cpu_recall(const cg_cpu *cpu, const cg_recall *job);
void cg_cpu_weigh(const cg_cpu *cpu, const cg_weigh *job);
void cg_cpu_merge(const cg_cpu *cpu, const cg_merge *job);
void cg_cpu_summary(const cg_cpu *cpu, const cg_summary *job);
void cg_cpu_softmax(const cg_cpu *cpu, const cg_softmax *job);

// Fills in `scales` only.
void cg_cpu_prepare(const cg_cpu *cpu, const cg_prepare *job);
void cg_cpu_copy_rows(const cg_cpu *cpu, const cg_copy_rows *job);
void cg_cpu_gather(const cg_cpu *cpu, const cg_gather *job);
void cg_cpu_gate(const cg_cpu *cpu, const cg_gate *job);
void cg_cpu_fold(const cg_cpu *cpu, const cg_fold *job);

// Fewer values than this are not worth another thread.
#define CG_PIECE_VALUES 32768

// The rows of each of at most so many slices, whose sums of `length` values are joined in the end.
// Joining a slice costs as much as several of its rows. A power of two shares out evenly among the
// usual numbers of threads.
static inline uint64_t cg_slice_rows(uint64_t rows, uint64_t length, uint64_t most_slices)
{
    const uint64_t for_joining = cg_max(rows / most_slices + 1, 2 * (uint64_t)sqrt((double)rows));
    const uint64_t good_rows = cg_max(for_joining, CG_PIECE_VALUES / length);
    uint64_t slices = 1;
    while (3 * slices * good_rows <= 2 * rows)
        slices *= 2;
    return cg_round_up(cg_div_ceil(rows, slices), 8);
}

typedef void (*cg_row_work)(const cg_cpu *cpu, const void *job, uint64_t row);

// Shares rows of `length` values among the workers, in pieces large enough to be worth it.
void cg_cpu_for_rows(const cg_cpu *cpu, uint64_t rows, uint64_t length, cg_row_work work,
                     const void *job);

// The scales of up to CG_BLOCK_COLUMNS rows: their own, or else `room` filled in.
const cg_row_scale *cg_cpu_scales(const cg_cpu *cpu, const cg_operand *rows, uint64_t depth,
                                  cg_row_scale *room);

// How many values could be read from memory in the time of a product.
static inline uint64_t cg_product_cost(uint64_t left_rows, uint64_t right_rows, uint64_t depth)
{
    return (left_rows + right_rows) * depth + left_rows * right_rows * (depth / 16 + 1);
}

static inline bool cg_all_finite(const float *values, uint64_t count)
{
    // An exponent of all ones carries into the top bit. Whole groups let the compiler use vectors.
    enum { GROUP = 8 };
    uint32_t carried[GROUP] = {0};
    uint64_t i = 0;
    for (; i + GROUP <= count; i += GROUP)
        for (uint64_t lane = 0; lane < GROUP; lane++)
            carried[lane] |= (cg_float_bits(values[i + lane]) & 0x7F800000U) + 0x800000U;
    bool finite = true;
    for (uint64_t lane = 0; lane < GROUP; lane++)
        finite &= carried[lane] >> 31 == 0 && (i + lane >= count || isfinite(values[i + lane]));
    return finite;
}

#endif
