// The small jobs that put rows into an index's columns, take them out, and publish a view.
#ifndef CG_KERNELS_INDEX_EDIT_H
#define CG_KERNELS_INDEX_EDIT_H

#include "index/view.h"

#define CG_NO_PLACE UINT64_MAX

// Where a job's items are in an array: as one of the lists says or, with neither, from `first` on.
typedef struct cg_places {
    // CG_NO_SLOT stands for an item that has no place.
    const uint32_t *slots;
    const uint64_t *numbers;
    uint64_t first;
} cg_places;

CG_INLINE uint64_t cg_place_of(const cg_places *places, uint64_t item)
{
    if (places->slots)
        return places->slots[item] == CG_NO_SLOT ? CG_NO_PLACE : places->slots[item];
    return places->numbers ? places->numbers[item] : places->first + item;
}

typedef enum cg_row_fault {
    CG_ROW_FINE,
    CG_ROW_NOT_FINITE,
    CG_ROW_OVERFLOWS,
    CG_ROW_TOO_LONG,
    CG_ROW_FAULTS
} cg_row_fault;

// Checks vectors, and stores them. Those with no place are skipped.
typedef struct cg_store_rows {
    cg_space_shape shape;
    const void *source;
    uint64_t source_ld;
    cg_storage source_storage;
    void *rows;
    cg_places places;
    // Is lowered to the cg_fault_word of each bad vector.
    unsigned long long *first_fault;
    uint64_t first_number;
    uint32_t space;
} cg_store_rows;

CG_INLINE unsigned long long cg_fault_word(const cg_store_rows *job, uint64_t item,
                                           cg_row_fault fault)
{
    return ((job->first_number + item) * CG_MAX_SPACES + job->space) * CG_ROW_FAULTS + fault;
}

#define CG_LONGEST_SQUARED 1.000001e36

// An fp32 sum of squares settles the length, unless it is this near the limit. Then the stored
// values decide, so that a row that was taken is taken again when its file is loaded.
CG_INLINE bool cg_length_is_doubtful(float squares)
{
    return squares > 0.98e36F && squares < 1.02e36F;
}

// `largest` is the bits of the largest magnitude, which rank a NaN above everything.
CG_INLINE cg_row_fault cg_fault_of(const cg_space_shape *shape, uint32_t largest, double squares)
{
    if (largest >= cg_float_bits(INFINITY))
        return CG_ROW_NOT_FINITE;
    if (largest >= cg_float_bits(cg_traits_of(shape->storage).overflow))
        return CG_ROW_OVERFLOWS;
    return shape->metric != CG_COSINE && squares > CG_LONGEST_SQUARED ? CG_ROW_TOO_LONG
                                                                      : CG_ROW_FINE;
}

// Gives stored vectors as unpadded fp32. Those with no place become NaNs.
typedef struct cg_fetch_rows {
    cg_space_shape shape;
    const void *rows;
    cg_places places;
    float *vectors;
} cg_fetch_rows;

// Items are 8 bytes, or a multiple of 16, and so aligned. One that has no source becomes `blank`
// and then zeros, and one that has no destination is skipped.
typedef struct cg_copy_items {
    uint32_t item_bytes;
    const void *from;
    cg_places from_places;
    void *to;
    cg_places to_places;
    uint64_t blank;
} cg_copy_items;

// The items are the words of `to`. Those past `from_words` become zero.
typedef struct cg_carry_bits {
    const uint32_t *from;
    uint64_t from_words;
    uint32_t *to;
} cg_carry_bits;

// Slots past the words are skipped.
typedef struct cg_flip_bits {
    uint32_t *bits;
    uint64_t words;
    const uint32_t *slots;
} cg_flip_bits;

// Copies a view from the host to its `self`, and then points `latest` there.
typedef struct cg_publish_view {
    const cg_index_view *view;
    const cg_index_view **latest;
} cg_publish_view;

// Points `cell` at the latest view. A writer that publishes, and then reads the cell, sees any
// older view that this job has settled on.
typedef struct cg_follow_view {
    const cg_index_view **latest;
    const cg_index_view **cell;
} cg_follow_view;

typedef enum cg_edit_step {
    CG_STORE_ROWS,
    CG_FETCH_ROWS,
    CG_COPY_ITEMS,
    CG_CARRY_BITS,
    CG_FLIP_BITS,
    CG_PUBLISH_VIEW,
    CG_FOLLOW_VIEW,
} cg_edit_step;

typedef struct cg_edit_rows {
    cg_edit_step step;
    // 1 to 2^31 - 1 vectors, items, words or slots.
    uint64_t count;
    union {
        cg_store_rows store;
        cg_fetch_rows fetch;
        cg_copy_items copy;
        cg_carry_bits carry;
        cg_flip_bits flip;
        cg_publish_view publish;
        cg_follow_view follow;
    };
} cg_edit_rows;

#endif
