// Reading a snapshot's rows back, for gets, saves and merges.
#ifndef CG_INDEX_READING_H
#define CG_INDEX_READING_H

#include "index/history.h"
#include "index/token_list.h"
#include "index/vectors.h"

// A snapshot's rows in the order of their slots. All zeros is an empty list.
typedef struct cg_row_list {
    uint64_t count;
    uint32_t *slots;
    uint64_t *ids;
} cg_row_list;

// It is to be closed in any case.
cgrt_error *cg_row_list_open(cg_row_list *list, const cg_snapshot *snapshot);
void cg_row_list_close(cg_row_list *list);

// The vectors that some rows have in one space, numbered end to end.
typedef struct cg_vector_list {
    cg_vectors vectors;
    uint64_t count;
    // The most that are handled at a time, which the caller may lower.
    uint64_t batch;
    const uint32_t *slots;
    // Closed in a dense space.
    cg_token_list tokens;
    // In an optional space: whether each row has a vector, and the list's own `slots`, which are of
    // those that do. Otherwise NULL.
    bool *present;
    uint32_t *own_slots;
} cg_vector_list;

// It is to be closed in any case, and `slots` must last until then.
cgrt_error *cg_vector_list_open(cg_vector_list *list, const cg_snapshot *snapshot,
                                cg_index_work *work, uint32_t space, uint64_t rows,
                                const uint32_t *slots);
void cg_vector_list_close(cg_vector_list *list);

// Makes an optional space's list have a vector for each of the rows that it was opened with. Those
// that are absent are fetched as NaNs.
void cg_vector_list_include_absent(cg_vector_list *list, uint64_t rows);

// These three take the batch that starts at vector `first`. The last gives it as unpadded fp32, in
// the work's buffer for values.
uint64_t cg_vector_list_batch(const cg_vector_list *list, uint64_t first);
cg_places cg_vector_list_places(const cg_vector_list *list, uint64_t first);
cgrt_error *cg_vector_list_fetch(const cg_vector_list *list, cg_index_work *work, uint64_t first,
                                 float **values);

// Gives values of the attribute's type, not keys.
cgrt_error *cg_read_attribute(const cg_snapshot *snapshot, cg_index_work *work, uint32_t attribute,
                              uint64_t count, const uint32_t *slots, uint64_t *values);

#endif
