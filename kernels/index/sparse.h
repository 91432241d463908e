// Sparse spaces. A row is a run of terms, as a token space's is a run of vectors. Each tile of
// slots also has postings, which are the same terms sorted by term, so that a query reads only its
// own.
//
// A row's key is the sum, in float64 and by rising term, of the products of the weights that it
// shares with the query. So it has the same bits whether it comes from the postings or the row.
#ifndef CG_KERNELS_INDEX_SPARSE_H
#define CG_KERNELS_INDEX_SPARSE_H

#include "index/search.h"

// A posting's label has its slot within the tile in these bits, and its term's other bits above.
#define CG_TILE_BITS 12
#define CG_TILE_SLOTS (1U << CG_TILE_BITS)
#define CG_MOST_BUILT_TILES 32
// A job holds its own queries if they take no more 8-byte words.
#define CG_HELD_QUERY_WORDS 384

// The columns of a sparse space's cg_codes. Its codebook is the cg_postings, or NULL.
enum { CG_STAMPS_COLUMN };

// A term whose weight is zero counts as not set.
typedef struct __attribute__((aligned(8))) cg_term {
    uint32_t term;
    float weight;
} cg_term;

// It never changes once it is built. All zeros is a tile with no postings.
typedef struct cg_posting_tile {
    // It has the rows that were live in this version of the index. A slot's stamp is the version
    // that wrote it, so a live slot with a later one is newer than the postings.
    uint64_t version;
    // A power of two, at least CG_TILE_SLOTS. A term's low bits are its bucket, whose postings are
    // those from starts[bucket] up to starts[bucket + 1], in no order. One more start is spare.
    uint32_t buckets;
    uint32_t *starts;
    // 16 bits each if the dimension allows, or else 32.
    void *labels;
    float *weights;
    // For cosines, what takes each row to unit length. Otherwise NULL.
    double *factors;
} cg_posting_tile;

typedef struct cg_postings {
    uint64_t tile_count;
    cg_posting_tile tiles[];
} cg_postings;

// A sparse space in one view. Its terms rise within each row, and are never pageable.
typedef struct cg_sparse_rows {
    cg_space_shape shape;
    const cg_term *terms;
    const cg_token_span *spans;
    const uint64_t *stamps;
    const cg_postings *postings;
    const uint32_t *live;
    uint32_t slots;
} cg_sparse_rows;

// Fills in the arrays of some tiles, which all have buckets.
typedef struct cg_build_postings {
    cg_sparse_rows rows;
    uint32_t count;
    uint32_t numbers[CG_MOST_BUILT_TILES];
    cg_posting_tile tiles[CG_MOST_BUILT_TILES];
} cg_build_postings;

typedef struct cg_sparse_query {
    // For cosines, what takes it to unit length; otherwise 1. NaN if it is not finite.
    double factor;
    // Its terms rise, and none has a weight of zero. They are counted from the end of the queries.
    uint32_t first;
    uint32_t count;
} cg_sparse_query;

typedef struct cg_score_terms {
    cg_sparse_rows rows;
    // Here the list may repeat a slot, or hold CG_NO_SLOT.
    cg_selection selection;
    // The key of a row that shares no term with the query.
    float unmatched_key;
    // A part's `given_keys` and `given_faults`.
    float *keys;
    uint32_t *faults;
    uint32_t query_count;
    // About how many terms it reads, for all its queries.
    uint64_t most_terms;
    // The queries, and then their terms. With NULL they are in `held`, which saves a copy.
    const cg_sparse_query *queries;
    cg_sparse_query held[CG_HELD_QUERY_WORDS / 2];
} cg_score_terms;

CG_INLINE cg_sparse_rows cg_sparse_rows_of(const cg_index_view *view, uint32_t space,
                                           cg_space_shape shape)
{
    const cg_space_view *own = &view->spaces[space];
    const cg_sparse_rows rows = {shape,
                                 (const cg_term *)own->rows,
                                 own->spans,
                                 (const uint64_t *)own->codes.columns[CG_STAMPS_COLUMN],
                                 (const cg_postings *)own->codes.codebook,
                                 view->live,
                                 view->slots};
    return rows;
}

CG_INLINE uint32_t cg_tiles_for(uint64_t slots)
{
    return (uint32_t)((slots + CG_TILE_SLOTS - 1) / CG_TILE_SLOTS);
}

CG_INLINE cg_posting_tile cg_tile_at(const cg_postings *postings, uint32_t number)
{
    const cg_posting_tile none = {0, 0, NULL, NULL, NULL, NULL};
    return number < postings->tile_count ? postings->tiles[number] : none;
}

CG_INLINE bool cg_has_short_labels(const cg_space_shape *shape)
{
    return shape->dim <= UINT16_MAX + 1U;
}

CG_INLINE void cg_store_posting(const cg_sparse_rows *rows, const cg_posting_tile *tile,
                                uint32_t place, uint32_t slot, cg_term term)
{
    const uint32_t label = (term.term & ~(CG_TILE_SLOTS - 1)) | slot % CG_TILE_SLOTS;
    if (cg_has_short_labels(&rows->shape))
        ((uint16_t *)tile->labels)[place] = (uint16_t)label;
    else
        ((uint32_t *)tile->labels)[place] = label;
    tile->weights[place] = term.weight;
}

// Whether so many listed rows would take longer to read whole than all rows' postings.
CG_INLINE bool cg_postings_pay(const cg_score_terms *job, uint32_t listed)
{
    enum { POSTINGS_GAIN = 16 };
    return job->rows.postings && job->rows.slots &&
           (!job->selection.slots || listed > job->rows.slots / POSTINGS_GAIN);
}

// CG_NO_SLOT where a place of the selection has nothing to score.
CG_INLINE uint32_t cg_scored_slot(const cg_score_terms *job, uint32_t place)
{
    const uint32_t slot = cg_slot_in(job->selection, place);
    return job->selection.slots || cg_is_live(job->rows.live, slot) ? slot : CG_NO_SLOT;
}

CG_INLINE const cg_sparse_query *cg_sparse_queries(const cg_score_terms *job)
{
    return job->queries ? job->queries : job->held;
}

CG_INLINE const cg_term *cg_terms_of_query(const cg_score_terms *job, cg_sparse_query query)
{
    return (const cg_term *)(cg_sparse_queries(job) + job->query_count) + query.first;
}

CG_INLINE uint32_t cg_status_of_query(cg_sparse_query query)
{
    if (isnan(query.factor))
        return CG_QUERY_FAULTY;
    return query.count ? CG_QUERY_SOUND : CG_QUERY_BLANK;
}

// The weight of a term among some that rise, or 0.
CG_INLINE float cg_weight_of_term(const cg_term *terms, uint32_t count, uint32_t term)
{
    if (!count)
        return 0;
    for (; count > 1; count -= count / 2)
        terms += terms[count / 2].term <= term ? count / 2 : 0;
    return terms->term == term ? terms->weight : 0;
}

CG_INLINE double cg_inverse_length(double squares)
{
    return squares == 0 ? 0 : 1 / sqrt(squares);
}

// Sums start at minus zero. No product is zero, and a sum that cancels is plus zero, so one that
// ends as it started had no terms. Nor is any sum so tiny that its high half would not tell.
#define CG_EMPTY_SUM (-0.0)

CG_INLINE bool cg_is_empty_sum(double sum)
{
    uint64_t bits = 0;
    memcpy(&bits, &sum, sizeof bits);
    return (uint32_t)(bits >> 32) == 1U << 31;
}

// Minus infinity is kept for rows that are no hits, so a sum that overflows stops short of it.
CG_INLINE float cg_sparse_key(double sum, double factor, float unmatched_key)
{
    float key = (float)(sum * factor);
    key = key < FLT_MAX ? key : FLT_MAX;
    key = key > -FLT_MAX ? key : -FLT_MAX;
    return cg_is_empty_sum(sum) ? unmatched_key : key;
}

#endif
