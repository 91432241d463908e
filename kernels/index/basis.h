// What a space asks of a backend, beside the library's products, to make a basis and to use it.
#ifndef CG_KERNELS_INDEX_BASIS_H
#define CG_KERNELS_INDEX_BASIS_H

#include "index/code.h"

// Writes each row less the mean, as encoding takes it, in fp32.
typedef struct cg_centre_rows {
    cg_row_batch batch;
    const void *codebook;
    // A row whose values are neighbours starts on 16 bytes, and is padded as a stored one is.
    float *rests;
    uint64_t row_stride;
    uint64_t column_stride;
    // Unless NULL, gets each one's length, and they are written at unit length or as zeros.
    float *lengths;
} cg_centre_rows;

typedef enum cg_axes_step {
    // Fills the axes with signs, and adds `ridge` to the covariance's diagonal beside each.
    CG_START_AXES,
    // Gram-Schmidt, for axes that are at right angles to those before them. Makes them
    // orthonormal, and takes them out of all that follow.
    CG_ORTHOGONALISE,
    // In float64: each one's share of the squares of their Gram matrix less the identity.
    CG_MEASURE_DEFECT,
} cg_axes_step;

// Axes are handled in panels of so many.
#define CG_AXES_PANEL 8

// Both matrices have `dim` rows, which are padded with zeros to the length of a code.
typedef struct cg_edit_axes {
    cg_axes_step step;
    uint32_t dim;
    // Whole panels, but for the last of all.
    uint32_t first;
    uint32_t count;
    float *axes;
    float *covariance;
    float ridge;
    double *defects;
} cg_edit_axes;

// Any signs with no pattern would do, and these are the same on every machine.
CG_INLINE float cg_starting_value(uint32_t dim, uint32_t axis, uint32_t column)
{
    uint32_t bits = (axis * CG_MOST_AXES + column + 1) * 0x9E3779B1U;
    bits = (bits ^ bits >> 15) * 0x85EBCA77U;
    bits = (bits ^ bits >> 13) * 0xC2B2AE3DU;
    return column >= dim ? 0.0F : bits >> 31 ? 1.0F : -1.0F;
}

#endif
