// Giving stored rows their codes, and the products with a basis that those need.
#ifndef CG_INDEX_ENCODING_H
#define CG_INDEX_ENCODING_H

#include "index/sample.h"

// Encodes the source's items from `first` on, but only the slots below `limit`.
cgrt_error *cg_encode_slots(const cg_space *space, cg_index_work *work,
                            const cg_slot_source *source, uint64_t first, uint64_t limit,
                            cg_codes codes);

// out[i][j] = left[i] . right[j], as exactly as the bound needs, whatever path is forced.
cgrt_error *cg_multiply(cg_index_work *work, cg_operand left, cg_operand right, uint64_t depth,
                        float *out, uint64_t out_ld);

static inline cg_operand cg_matrix(const float *values, uint64_t rows, uint64_t ld)
{
    return (cg_operand){.data = values, .rows = rows, .ld = ld};
}

static inline cg_operand cg_basis_operand(const cg_codes *codes, uint32_t dim)
{
    return cg_matrix(cg_basis_vector(codes->basis, dim, 0), codes->basis_rows, cg_code_length(dim));
}

// How many multiplications take as long as coding a byte of a row with no basis.
static inline uint64_t cg_multiplications_per_byte(const cg_index_work *work)
{
    return cg_is_gpu(work->call.stream->context) ? 128 : 32;
}

#endif
