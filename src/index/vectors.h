// Storing and reading a space's vectors, wherever they are kept. Lists are in host memory and,
// unless noted, a call takes one batch at most.
#ifndef CG_INDEX_VECTORS_H
#define CG_INDEX_VECTORS_H

#include "index/code.h"
#include "index/work.h"

typedef struct cg_vectors {
    cg_space_shape shape;
    cg_row_home home;
    // For kernels, and for the host. They can differ only for pinned rows.
    char *rows;
    char *host_rows;
} cg_vectors;

static inline uint64_t cg_vector_batch(const cg_space_shape *shape)
{
    return cg_batch_of(shape->ld * sizeof(float));
}

// How many to copy or encode in one launch, where they need no buffer if the device has them.
uint64_t cg_vector_slice(const cg_index_work *work, const cg_vectors *vectors);

// Fills in the job's shape and rows.
cgrt_error *cg_vectors_store(cg_index_work *work, const cg_vectors *vectors, uint64_t count,
                             cg_store_rows job);

// As unpadded fp32, into device memory. A vector with no place gives NaNs.
cgrt_error *cg_vectors_fetch(cg_index_work *work, const cg_vectors *vectors, uint64_t count,
                             cg_places places, float *values);

// As they are stored, into host memory.
cgrt_error *cg_vectors_download(cg_index_work *work, const cg_vectors *vectors, uint64_t count,
                                cg_places places, void *host);

// Any number, within the column, as steps of the work. Places with no destination are skipped.
cgrt_error *cg_vectors_copy(cg_index_work *work, const cg_vectors *vectors, uint64_t count,
                            cg_places from, cg_places to);

// Readies rows for the code's kernels, which read them more than once.
cgrt_error *cg_vectors_batch(cg_index_work *work, const cg_vectors *vectors, uint64_t count,
                             const uint32_t *slots, cg_row_batch *batch);

#endif
