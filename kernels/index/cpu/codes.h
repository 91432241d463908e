// How the CPU keeps a space's codes: each row's by itself, so that a scan reads only the rows that
// it was asked about, and any list of rows costs the same for each.
//
// A code is stored with 128 added. Its 128-value blocks are cut into a plane of high nibbles and
// one of low nibbles, where byte i holds a nibble of value i and, above it, one of value 64 + i.
#ifndef CG_KERNELS_INDEX_CPU_CODES_H
#define CG_KERNELS_INDEX_CPU_CODES_H

#include "index/bound.h"
#include "index/rotation.h"

#define CG_PLANE_BLOCK (CG_CODE_BLOCK / 2)
// What float64 sums can be wrong by, at the longest dimension.
#define CG_WIDE_ERROR 1e-10

// The last holds, for cosine, the float64 factor that takes a row to unit length.
enum { CG_HIGH_PLANE, CG_LOW_PLANE, CG_TERMS, CG_UNIT_FACTORS };

// The mean is made of floats. It is kept as doubles and then, padded to whole blocks, as it is.
typedef struct cg_codebook {
    double mean_squares;
    double padding[7];
    double mean[];
} cg_codebook;

// values x factor - mean x share, which is what a code stands for.
typedef struct cg_rest {
    const void *values;
    cg_storage storage;
    uint32_t ld;
    double factor;
    double share;
    const double *mean;
} cg_rest;

static inline uint64_t cg_plane_bytes(const cg_space_shape *shape)
{
    return (uint64_t)cg_code_blocks(shape->dim) * CG_PLANE_BLOCK;
}

static inline float *cg_narrow_mean(const cg_codebook *codebook, const cg_space_shape *shape)
{
    return (float *)(codebook->mean + shape->ld);
}

static inline uint8_t *cg_plane_of(const cg_codes *codes, int plane, uint64_t bytes, uint64_t slot)
{
    return (uint8_t *)codes->columns[plane] + slot * bytes;
}

static inline cg_rest cg_rest_of_row(const cg_space_shape *shape, const void *row, double factor,
                                     const cg_codebook *codebook)
{
    return (cg_rest){row, shape->storage, shape->ld, factor, 1, codebook->mean};
}

static inline double cg_unit_factor(uint32_t metric, double squares)
{
    if (metric != CG_COSINE)
        return 1;
    return squares == 0 ? 0 : 1 / sqrt(squares);
}

#endif
