// The codes that a dense space can keep, and what they all have in common.
//
// A code stands for a row less the space's mean, by int8 values and a scale. A scan can read it at
// several rungs: each higher one costs more bytes, and leaves a smaller error. How a row becomes
// those values, and how they lie in memory, is known only to the code's row in cpu/code.h and in
// cuda/code.cuh.
#ifndef CG_KERNELS_INDEX_CODE_TABLE_H
#define CG_KERNELS_INDEX_CODE_TABLE_H

#include "numerics.h"

// X(its constant's name, its CUDA type's, its CPU table's). A space starts with the first.
#define CG_CODE_TABLE(X) X(ROTATED, Rotated, rotated)

#define CG_CODE_CONSTANT(CODE, ...) CG_CODE_##CODE,
typedef enum cg_code { CG_CODE_TABLE(CG_CODE_CONSTANT) } cg_code;

typedef enum cg_rung { CG_RUNG_COARSE, CG_RUNG_WHOLE } cg_rung;

// A code uses the columns before these as it likes. The terms are cg_row_terms. The factors take a
// cosine's rows to unit length, and other metrics have none.
enum { CG_TERMS_COLUMN = 2, CG_FACTORS_COLUMN, CG_CODE_COLUMNS };

// A dense space's codes. Only the backend that made them knows what is in them.
typedef struct cg_codes {
    void *columns[CG_CODE_COLUMNS];
    // What they were made against, starting with the mean. It never changes once codes refer to it.
    const void *codebook;
    cg_code code;
} cg_codes;

// Every code has whole blocks of so many values, so a search's scratch fits whichever it finds.
#define CG_CODE_BLOCK 128
// No value is larger in magnitude.
#define CG_CODE_LIMIT 127

CG_INLINE uint32_t cg_code_blocks(uint32_t dim)
{
    return (dim + CG_CODE_BLOCK - 1) / CG_CODE_BLOCK;
}

CG_INLINE uint32_t cg_code_length(uint32_t dim)
{
    return cg_code_blocks(dim) * CG_CODE_BLOCK;
}

#endif
