// Codes one part of a query, for a climb and for tiles.
#ifndef CG_KERNELS_INDEX_CPU_QUERY_CODE_H
#define CG_KERNELS_INDEX_CPU_QUERY_CODE_H

#include "index/cpu/batch.h"

// What the codes are made from.
typedef struct cg_coding {
    const cg_index_loops *loops;
    const cg_space_shape *shape;
    const cg_codes *codes;
    cg_rest rest;
    // With the length, but nothing of a code.
    cg_query_measures measures;
    // With a basis, those of its vectors with the rest at unit length.
    const float *products;
    // Four bytes for each value of a code.
    int8_t *scratch;
} cg_coding;

// Writes the values of the code and, with centres, their CG_MOST_CENTRES + 1 terms. If the chunk
// has lanes of codes, it also fills this one of part `p`.
void cg_code_query(const cg_coding *from, const cg_chunk *chunk, uint32_t p, uint32_t lane,
                   int8_t *values, float *centres, cg_query_code *code);

// With no words, the lane is all zeros.
void cg_fill_lane(const cg_index_loops *loops, cg_lanes *lanes, uint64_t lane, const void *words,
                  uint64_t depth);

static inline void cg_set_lane_terms(cg_lane_terms *lanes, uint64_t lane, cg_query_terms terms,
                                     uint32_t excess)
{
    lanes->scale[lane] = terms.scale;
    lanes->share[lane] = terms.share;
    lanes->error[lane] = terms.error;
    lanes->length[lane] = terms.length;
    lanes->excess[lane] = excess;
}

#endif
