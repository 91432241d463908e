// The codes that a dense space keeps, and the rungs at which a scan can read them.
//
// A code stands for a row less the space's mean, by int8 values and a scale. The values lie in
// blocks, and each block in two planes: one of high nibbles, and one of low ones. A space may have
// a basis, which is either principal axes or centres. With axes, the row is turned onto them, so
// that the first blocks hold most of it. With centres, its code stands for what is left of it once
// the nearest is taken off.
#ifndef CG_KERNELS_INDEX_CODES_H
#define CG_KERNELS_INDEX_CODES_H

#include "numerics.h"

// Every code has whole blocks of so many values.
#define CG_CODE_BLOCK 128
// No value is larger in magnitude.
#define CG_CODE_LIMIT 127

#define CG_MOST_CENTRES 255
// A space with axes has one for each dimension, so it has more of them than any has centres.
#define CG_LEAST_AXES (CG_MOST_CENTRES + 1)
#define CG_MOST_AXES 4096
#define CG_MOST_AXIS_BLOCKS (CG_MOST_AXES / CG_CODE_BLOCK)
#define CG_LEAST_SPREAD 0x1p-5F
// The first block's product times this still leaves room for the others' in 31 bits.
#define CG_MOST_LEAD_WEIGHT 256

typedef enum cg_plane { CG_HIGH_PLANE, CG_LOW_PLANE } cg_plane;

// The terms are cg_row_terms. The factors take a cosine's rows to unit length, and other metrics
// have none.
enum { CG_TERMS_COLUMN = CG_LOW_PLANE + 1, CG_FACTORS_COLUMN, CG_CODE_COLUMNS };

// A rung reads the first `high` blocks of one plane, and the first `low` of the other, which are
// no more. A low nibble that is not read counts as 8, and a block that is not read as zeros.
typedef struct __attribute__((aligned(4))) cg_rung {
    uint16_t high;
    uint16_t low;
} cg_rung;

// A ladder has a rung for each level, and each reads all that those below it do. Neighbouring
// levels may have the same one. The top one is the whole code.
#define CG_LEVELS 8
#define CG_TOP_LEVEL (CG_LEVELS - 1)
// The highest that reads no more than half of the code.
#define CG_HALF_LEVEL 4

// The basis's vectors follow this, as fp32, each padded with zeros to the length of a code.
typedef struct __attribute__((aligned(256))) cg_basis {
    // The share of a sample's squares that the basis left over when it was made.
    float residue;
    // With centres, none is longer. With axes, it is the root of the sum of the spreads' squares.
    float extent;

    // With axes. No eigenvalue of their Gram matrix is further than this from 1.
    float defect;
    // A step of a query's first block is so many of its other blocks' steps.
    uint32_t lead_weight;
    cg_rung rungs[CG_LEVELS];
    // A row's block is divided by its spread, and a query's multiplied. The largest is 1.
    float spreads[CG_MOST_AXIS_BLOCKS];

    // With centres, which are relative to the mean; and how far their rows typically are from them.
    float centre_squares[CG_MOST_CENTRES];
    float centre_radii[CG_MOST_CENTRES];
} cg_basis;

// A dense space's codes. Only the backend that made them knows how their columns are laid out.
// Neither the mean nor the basis changes once codes refer to them.
typedef struct cg_codes {
    void *columns[CG_CODE_COLUMNS];
    // It starts with the mean, padded with zeros to the length of a code.
    const void *codebook;
    // NULL, and 0, for none.
    const cg_basis *basis;
    uint32_t basis_rows;
    // The first two blocks alone tell fairly well which rows are best. Only plans depend on it.
    bool has_steep_axes;
} cg_codes;

CG_INLINE uint32_t cg_code_blocks(uint32_t dim)
{
    return (dim + CG_CODE_BLOCK - 1) / CG_CODE_BLOCK;
}

CG_INLINE uint32_t cg_code_length(uint32_t dim)
{
    return cg_code_blocks(dim) * CG_CODE_BLOCK;
}

CG_INLINE bool cg_has_axes(const cg_codes *codes)
{
    return codes->basis_rows >= CG_LEAST_AXES;
}

CG_INLINE bool cg_has_centres(const cg_codes *codes)
{
    return codes->basis_rows && !cg_has_axes(codes);
}

// Centre 0 is the mean itself, and has no vector. Centre n has vector n - 1.
CG_INLINE const float *cg_basis_vector(const cg_basis *basis, uint32_t dim, uint32_t number)
{
    return (const float *)(basis + 1) + (uint64_t)number * cg_code_length(dim);
}

CG_INLINE int32_t cg_lead_weight(const cg_codes *codes)
{
    return cg_has_axes(codes) ? (int32_t)codes->basis->lead_weight : 1;
}

// Without axes all blocks weigh the same, so a plane is read whole or not at all. A row's centre
// alone can rule it out.
CG_INLINE cg_rung cg_rung_at(const cg_codes *codes, uint32_t dim, uint32_t level)
{
    if (cg_has_axes(codes))
        return codes->basis->rungs[level];
    const uint16_t blocks = (uint16_t)cg_code_blocks(dim);
    const cg_rung rung = {(uint16_t)(codes->basis_rows && level == 0 ? 0 : blocks),
                          (uint16_t)(level > CG_HALF_LEVEL ? blocks : 0)};
    return rung;
}

// Says which of a row's two errors holds at the rung.
CG_INLINE cg_plane cg_plane_of_all(cg_rung rung)
{
    return rung.low == rung.high ? CG_LOW_PLANE : CG_HIGH_PLANE;
}

#endif
