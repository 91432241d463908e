// The mean that a space's vectors are centred on, before any code stands for them.
#ifndef CG_KERNELS_INDEX_CPU_CENTRING_H
#define CG_KERNELS_INDEX_CPU_CENTRING_H

#include "index/bound.h"

// What float64 sums can be wrong by, at the longest dimension.
#define CG_WIDE_ERROR 1e-10

// The mean is made of floats. It is kept as doubles and then, padded to whole blocks, as it is.
typedef struct cg_codebook {
    double mean_squares;
    double padding[7];
    double mean[];
} cg_codebook;

// values x factor - mean x share - centre, which is what a code stands for.
typedef struct cg_rest {
    const void *values;
    cg_storage storage;
    uint32_t ld;
    double factor;
    double share;
    const double *mean;
    // NULL for none.
    const float *centre;
} cg_rest;

static inline uint32_t cg_mean_bytes(const cg_space_shape *shape)
{
    return (uint32_t)(sizeof(cg_codebook) + shape->ld * sizeof(double) +
                      cg_code_length(shape->dim) * sizeof(float));
}

static inline float *cg_narrow_mean(const cg_codebook *codebook, const cg_space_shape *shape)
{
    return (float *)(codebook->mean + shape->ld);
}

static inline cg_rest cg_rest_of_row(const cg_space_shape *shape, const void *row, double factor,
                                     const cg_codebook *codebook)
{
    return (cg_rest){row, shape->storage, shape->ld, factor, 1, codebook->mean, NULL};
}

static inline double cg_unit_factor(uint32_t metric, double squares)
{
    if (metric != CG_COSINE)
        return 1;
    return squares == 0 ? 0 : 1 / sqrt(squares);
}

#endif
