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

    // sums[rows][tile_columns] (+)= left[rows][depth] right[depth][tile_columns], where rows of
    // `left` are CG_PANEL_DEPTH apart and rows of `sums` CG_BLOCK_COLUMNS. It does from `rows` up
    // to tile_rows of them.
    void (*tile)(const float *left, uint64_t rows, const float *right, uint64_t depth, float *sums,
                 bool add);
    // panel[k][j] = rows[j][k] x factors[j], for up to tile_columns rows, and 0 past them.
    void (*transpose)(const cg_operand *rows, const float *factors, uint64_t depth, float *panel);
    // The same from rows[k][j], for up to CG_BLOCK_COLUMNS columns. Each tile's panel has room for
    // CG_PANEL_DEPTH rows.
    void (*pack)(const cg_operand *rows, const float *factors, uint64_t columns, float *panels);
    void (*scale)(const float *values, uint64_t count, float factor, float *scaled);
    // out[i][j] = left[i] . right[j], from the rows where they lie; and right[j] . right[j] if
    // there is room for `squares`. A sum's bits depend on its two rows alone.
    void (*dots)(const cg_operand *left, const cg_operand *right, uint64_t depth, float *out,
                 uint64_t out_ld, float *squares);
    // From each row's `squares`.
    void (*measure)(const cg_operand *rows, uint64_t depth, const float *squares,
                    cg_row_scale *scales);
    // Copies them out of `scales`, and returns whether every scale is 1.
    bool (*inverse_norms)(const cg_row_scale *scales, uint64_t count, float *inverses);
    // cg_cosine with no epsilon, in place.
    void (*cosines)(float *dots, uint64_t count, float left_inverse_norm,
                    const float *right_inverse_norms);
    // Replaces scores by their weights against the new peak, times CG_WEIGHT_GAIN, and updates the
    // state. Returns the factor by which earlier weights have shrunk.
    float (*weigh)(float *scores, uint64_t count, float beta, cg_softmax_state *state);
    // The shares of so many outputs from `first` on, for up to CG_RUN_EXPERTS.
    void (*gate)(const cg_gate *job, uint64_t first, uint64_t count);
    // total = total x kept + weights . rows, where each row is first multiplied by `factors`, if
    // any.
    void (*add_weighted)(float *total, float kept, const float *weights, const cg_operand *rows,
                         const float *factors, uint64_t dim);
} cg_simd;

extern const cg_simd cg_simd_generic;
#ifdef __x86_64__
extern const cg_simd cg_simd_avx2;
extern const cg_simd cg_simd_avx_vnni;
extern const cg_simd cg_simd_avx512;
#endif

#endif
