// The inner loops of the CPU kernels, one table for each instruction set.
#ifndef CG_KERNELS_CPU_SIMD_H
#define CG_KERNELS_CPU_SIMD_H

#include "jobs.h"

// The depth of one packed panel. A left panel stays in the L1 cache.
#define CG_PANEL_DEPTH 256
// The columns of one task's block of sums.
#define CG_BLOCK_COLUMNS 128

// Hopfield's weights are kept times this. Even the faintest that fp32 can hold may meet a huge
// value, so none is dropped; and as denormals they would slow every product.
#define CG_WEIGHT_GAIN_BITS 40
#define CG_WEIGHT_GAIN ((float)((uint64_t)1 << CG_WEIGHT_GAIN_BITS))

typedef struct cg_simd {
    const char *name;
    unsigned tile_rows;
    unsigned tile_columns;

    // sums[tile_rows][tile_columns] (+)= left[tile_rows][depth] right[depth][tile_columns], where
    // rows of `left` are CG_PANEL_DEPTH apart and rows of `sums` CG_BLOCK_COLUMNS.
    void (*tile)(const float *left, const float *right, uint64_t depth, float *sums, bool add);
    // panel[k][j] = rows[j][k] x factors[j], for tile_columns rows.
    void (*transpose)(const float *rows, uint64_t ld, const float *factors, uint64_t depth,
                      float *panel);
    void (*scale)(const float *values, uint64_t count, float factor, float *scaled);
    cg_row_scale (*measure)(const cg_operand *operand, uint64_t row, uint64_t depth);
    float (*dot)(const float *a, const float *b, uint64_t count);
    // cg_cosine with no epsilon, in place.
    void (*cosines)(float *dots, uint64_t count, float left_inverse_norm,
                    const float *right_inverse_norms);
    // Replaces scores by their weights against the new peak, times CG_WEIGHT_GAIN, and updates the
    // state. Returns the factor by which earlier weights have shrunk.
    float (*weigh)(float *scores, uint64_t count, float beta, cg_softmax_state *state);
    // total = total x kept + weights . rows
    void (*add_weighted)(float *total, float kept, const float *weights, const cg_operand *rows,
                         uint64_t dim);
} cg_simd;

extern const cg_simd cg_simd_generic;
#ifdef __x86_64__
extern const cg_simd cg_simd_avx2;
extern const cg_simd cg_simd_avx512;
#endif

#endif
