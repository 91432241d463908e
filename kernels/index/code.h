// What a space asks of its code: how much room it takes, a codebook, and the codes of rows.
#ifndef CG_KERNELS_INDEX_CODE_H
#define CG_KERNELS_INDEX_CODE_H

#include "index/view.h"

typedef struct cg_code_layout {
    // For each slot; 0 for a column that is not used. Every column is aligned to 64 bytes.
    uint32_t slot_bytes[CG_CODE_COLUMNS];
    // Columns hold whole groups of so many slots, a power of two. The groups lie end to end.
    uint32_t group_slots;
    // A codebook of all zeros is valid.
    uint32_t codebook_bytes;
} cg_code_layout;

// Stored rows that the device can read.
typedef struct cg_row_batch {
    cg_space_shape shape;
    uint32_t count;
    // The slots are those listed or, with no list, those from `first_slot` on.
    const uint32_t *slots;
    uint32_t first_slot;
    // `rows` is the space's column. Otherwise it holds just these rows, in order.
    bool by_slot;
    const void *rows;
} cg_row_batch;

CG_INLINE uint32_t cg_batch_slot(const cg_row_batch *batch, uint32_t number)
{
    return batch->slots ? batch->slots[number] : batch->first_slot + number;
}

CG_INLINE const void *cg_batch_row(const cg_row_batch *batch, uint32_t number)
{
    return cg_stored_row(batch->rows, &batch->shape,
                         batch->by_slot ? cg_batch_slot(batch, number) : number);
}

// Writes the codes of these slots, and no byte of any other. A row that is not finite does no harm.
typedef struct cg_encode {
    cg_row_batch batch;
    cg_codes codes;
    // With a basis: [row][basis_rows], the products of its vectors with each centred row.
    const float *products;
    uint32_t products_ld;
} cg_encode;

#define CG_TRAINING_ROWS 2048
#define CG_TRAINING_SCRATCH (CG_TRAINING_ROWS * 16)

// Makes a codebook from 1 to CG_TRAINING_ROWS finite rows. Absurd rows do not move it.
typedef struct cg_train {
    cg_row_batch sample;
    const void *old_codebook;
    void *codebook;
    // Becomes 1 if codes would prune much better with the new codebook than the old, or else 0.
    uint32_t *worth_recoding;
    void *scratch;
} cg_train;

#endif
