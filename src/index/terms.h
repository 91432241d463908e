// A sparse space's terms on the host: checking them, and moving them to and from an index.
#ifndef CG_INDEX_TERMS_H
#define CG_INDEX_TERMS_H

#include "index/reading.h"
#include "index/sparse.h"

struct cg_write;

// A caller's rows or queries.
typedef struct cg_given_terms {
    const uint32_t *terms;
    const float *weights;
} cg_given_terms;

// For the arrays of a descriptor, whose offsets end at `count`.
cgrt_error *cg_check_given_terms(cgrt_context *context, const char *space, cg_given_terms given,
                                 uint64_t ld, uint64_t count);

// Empty, or what follows "row 3" in a message.
typedef struct cg_terms_fault {
    char text[96];
} cg_terms_fault;

// Sorts one row's terms, and finds any that is past the dimension, or there twice.
cg_terms_fault cg_sort_terms(cg_term *terms, uint64_t count, uint32_t dim);

// Copies some of a source's terms, which are numbered end to end: CG_LIST_BATCH at most.
typedef cgrt_error *(*cg_term_reader)(void *source, uint64_t first, uint64_t count, cg_term *terms);

// Two such sources. The second needs an open list.
cgrt_error *cg_read_given_terms(void *given_terms, uint64_t first, uint64_t count, cg_term *terms);

typedef struct cg_stored_terms {
    const cg_vector_list *list;
    cg_index_work *work;
} cg_stored_terms;

cgrt_error *cg_read_stored_terms(void *stored_terms, uint64_t first, uint64_t count,
                                 cg_term *terms);

// Gives all its terms to the sparse space that a write has open. It reads them once, in order.
cgrt_error *cg_write_terms(struct cg_write *write, cg_term_reader read, void *source);

// Copies all of a list's into a caller's arrays.
cgrt_error *cg_deliver_terms(cg_stored_terms stored, uint32_t *terms, float *weights);

#endif
