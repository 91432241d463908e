// What the index's kernels are asked to do, on both backends.
//
// Beside each stored row is an int8 code of its difference from the corpus mean, from which a
// search bounds its score from above. A search scans the codes in phases, each over many more rows
// than the one before, and keeps the rows whose bound reaches the k-th best exact score so far.
// Scores are handled as keys, where higher is better: a squared distance is negated.
#ifndef CG_KERNELS_INDEX_JOBS_H
#define CG_KERNELS_INDEX_JOBS_H

#include <stdbool.h>
#include <stdint.h>

// Codes are laid out, and phases are counted, in tiles of this many rows.
#define CG_TILE_ROWS 128
// A row's code is padded with zeros to a multiple of this.
#define CG_CODE_CHUNK 128
// A stored row is padded with zeros to a multiple of this.
#define CG_ROW_ALIGNMENT 8
#define CG_CENTRE_SAMPLE 4096U
#define CG_NO_ID UINT64_MAX

enum { CG_COSINE, CG_DOT, CG_L2 };

// On the device, so that a captured search sees the index as it is when replayed.
typedef struct cg_index_header {
    uint32_t count;
    unsigned long long queries;
    unsigned long long survivors;
    unsigned long long full_scans;
    // The lowest (row number * 4 + cg_row_fault) that a store has seen.
    unsigned long long first_fault;
} cg_index_header;

typedef enum cg_row_fault {
    CG_ROW_FINE,
    CG_ROW_NOT_FINITE,
    CG_ROW_PAST_HALF,
    CG_ROW_TOO_LONG
} cg_row_fault;

// A row's and a query's side of the bound: see cg_upper_bound.
typedef struct __attribute__((aligned(16))) cg_bound_terms {
    float scale;
    float offset;
    float error;
    float length;
} cg_bound_terms;

// Rows live in slots 0 to count - 1. No address here ever changes.
typedef struct cg_index_view {
    cg_index_header *header;
    float *mean;
    uint64_t *ids;
    void *rows;
    // In the backend's own layout.
    int8_t *codes;
    cg_bound_terms *terms;
    uint32_t dim;
    uint32_t ld;
    uint32_t code_ld;
    uint32_t metric;
    bool half;
} cg_index_view;

typedef enum cg_row_step {
    // Notes the first fault in `vectors`, whose first row has number `first`.
    CG_ROWS_CHECK,
    // Copies `vectors` and `ids` into their slots.
    CG_ROWS_STORE,
    CG_ROWS_FETCH,
    CG_ROWS_ENCODE,
    // Sets the mean from a sample of the first `count` slots.
    CG_ROWS_CENTRE,
} cg_row_step;

typedef struct cg_index_rows {
    cg_index_view index;
    cg_row_step step;
    uint64_t count;
    // The slots are those listed or, with no list, those from `first` on.
    const uint32_t *slots;
    uint64_t first;
    const uint64_t *ids;
    float *vectors;
    uint64_t vector_ld;
    // Scratch for centring: one value for each row of the sample.
    double *factors;
} cg_index_rows;

typedef enum cg_query_mode {
    CG_QUERY_FILTERED,
    CG_QUERY_FULL_SCAN,
    CG_QUERY_NOT_FINITE
} cg_query_mode;

typedef struct cg_query {
    cg_bound_terms terms;
    // The part of every key that the bound leaves out.
    double constant;
    double squares;
    // A row whose bound is below this is not among the best k.
    float threshold;
    int32_t code_sum;
    cg_query_mode mode;
    // The index's count when the search began; a scan goes by its first query's.
    uint32_t rows;
    // May run past the capacity, which forces a full scan.
    uint32_t candidates;
    uint32_t hits;
} cg_query;

typedef struct __attribute__((aligned(8))) cg_candidate {
    float bound;
    uint32_t slot;
} cg_candidate;

typedef struct __attribute__((aligned(16))) cg_hit {
    uint64_t id;
    float key;
} cg_hit;

// How many candidates a tightening scores.
#define CG_PROMISING(k) (2 * (k) + 12)
#define CG_MAX_K 2048

typedef enum cg_search_step {
    CG_SEARCH_ENCODE,
    // Adds the rows of one phase whose bounds reach the threshold to the candidates.
    CG_SEARCH_SCAN,
    // Scores the most promising candidates, raises the threshold, and drops those below it.
    CG_SEARCH_TIGHTEN,
    // Each of `parts` scores its share of what is left, and adds its best k to the hits.
    CG_SEARCH_SCORE,
    CG_SEARCH_SELECT,
} cg_search_step;

typedef struct cg_search {
    cg_index_view index;
    cg_search_step step;
    uint32_t query_count;
    uint32_t k;
    uint32_t capacity;
    uint32_t parts;
    // A phase has every stride-th tile. The first has `growth` 0, and keeps all its rows; a later
    // one leaves out every growth-th of those tiles, which it has seen.
    uint32_t stride;
    uint32_t growth;
    // No phases will run.
    bool unfiltered;

    // Both NULL, or the same set of slots: as a list, and as one bit a slot.
    const uint32_t *allowed;
    const uint32_t *allowed_bits;
    uint32_t allowed_count;

    const float *source;
    uint64_t source_ld;
    uint64_t *ids;
    float *scores;
    uint64_t *counts;

    // Scratch, for each query: its state, [ld] values, [code_ld] codes in the backend's layout with
    // room for a multiple of 8 queries, [capacity] candidates, CG_PROMISING keys, and [parts][k]
    // hits.
    cg_query *queries;
    float *values;
    int8_t *codes;
    cg_candidate *candidates;
    uint32_t *promising;
    cg_hit *hits;
} cg_search;

#endif
