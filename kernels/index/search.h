// What the kernels of a search are asked to do, on both backends.
//
// Scores are handled as keys, where higher is better: a squared distance is negated. Every pointer
// here is one that the device can read, and no count of queries is zero.
#ifndef CG_KERNELS_INDEX_SEARCH_H
#define CG_KERNELS_INDEX_SEARCH_H

#include "index/filter.h"

// The most queries in one job.
#define CG_MAX_QUERIES 4096
// The same on a GPU, for dense parts with no filters of their own, unless it is one launch.
#define CG_MAX_GPU_QUERIES (1 << 20)

// What a query's vectors turned out to be. A blank one has no tokens or, unless the metric is L2,
// only zeros, so that every row ties.
enum { CG_QUERY_SOUND, CG_QUERY_FAULTY, CG_QUERY_BLANK };

// A search of one launch copies a query's filter to each of its blocks, if it is no larger.
#define CG_MAILED_FILTER_BYTES 4096

// One space's share of the queries.
typedef struct cg_part {
    uint32_t space;
    cg_space_shape shape;
    cg_row_home home;
    // Some rows may have no vector. A search leaves those out of its selection.
    bool optional;
    // As its codes have them when the job is made.
    bool has_steep_axes;
    uint32_t basis_rows;
    // Aligned to 4 bytes only.
    const float *queries;
    uint64_t query_ld;
    // They are unpadded, in pinned memory that the host can read now.
    bool mailed;
    // In place of those, keys that are known already: [query][view's slots]. Minus infinity makes
    // a row no hit. Only the slots that are searched need be filled.
    const float *given_keys;
    // With given keys, NULL or a CG_QUERY_ word for each query.
    const uint32_t *given_faults;
    double weight;
} cg_part;

typedef struct __attribute__((aligned(16))) cg_hit {
    uint64_t id;
    float key;
    // Only in the hits of a range search.
    uint32_t query;
} cg_hit;

// The fields of cgrt_search_profile, which kernels add to.
typedef enum cg_plan { CG_PLAN_COARSE, CG_PLAN_FINE, CG_PLAN_PRODUCT, CG_PLAN_DIRECT } cg_plan;
typedef enum cg_stage {
    CG_STAGE_SEARCHED,
    CG_STAGE_KEPT,
    CG_STAGE_READ,
    CG_STAGE_IN_FLOAT64
} cg_stage;

typedef struct cg_search_counters {
    unsigned long long queries[CG_PLAN_DIRECT + 1];
    unsigned long long rows[CG_STAGE_IN_FLOAT64 + 1];
} cg_search_counters;

// The rows, and the queries that they are scored against. A row's key is the sum over the parts, in
// order and in float64, of weight x the part's key, rounded to fp32 once.
typedef struct cg_scoring {
    cg_view_cell view;
    uint32_t query_count;
    uint32_t part_count;
    // Scores are written negated, as distances.
    bool as_distances;
    cg_part parts[CG_MAX_SPACES];
} cg_scoring;

// [query][k], best first, then padded with CG_NO_ID and a key of minus infinity, or of NaN for a
// query that is not finite. `counts` may be NULL.
typedef struct cg_results {
    uint64_t *ids;
    float *scores;
    uint64_t *counts;
} cg_results;

// Hits in no order. `count` starts at zero, and goes on counting past the capacity.
typedef struct cg_hit_pool {
    cg_hit *hits;
    uint64_t capacity;
    unsigned long long *count;
} cg_hit_pool;

typedef struct cg_search {
    cg_scoring scoring;
    // Each part is searched alone, with a weight of 1, and the results are [part][query][k]. A
    // blank query has no hits.
    bool separately;
    // The job may run again on a larger index, and `slots` is then only a hint.
    bool captured;
    // The backend has said that it fits.
    bool one_launch;
    // A kernel path is forced, so the search must be one that uses it.
    bool in_steps;
    uint32_t slots;
    // With no view: so many rows of fp32, unpadded, and a word that gets 1 + the number of a row
    // that an index would refuse.
    const void *callers_rows;
    uint32_t *bad_row;
    cg_selection selection;
    // The queries' own filters, if any: as masks, or for one launch as they are, with rising lists.
    // `selection.most` is then about how many rows a query has to test.
    cg_masks masks;
    const cg_own_filter *own_filters;
    // There is one query, and its filter is in pinned memory that the host can read now.
    bool filters_mailed;
    // NULL, or for each query a slot that is not its hit.
    const uint32_t *own_slots;
    // No hit has a lower key. Minus infinity for no limit.
    float least_key;
    // With 0, every hit goes to the pool instead of the results.
    uint32_t k;
    cg_results results;
    cg_hit_pool pool;
    cg_search_counters *counters;
} cg_search;

// scores[query][i] is that of slots[query * slots_ld + i], which may be CG_NO_SLOT; NaN for a query
// that is not finite.
typedef struct cg_score {
    cg_scoring scoring;
    // They are [query][part][i] instead, each in its part's own metric, with NaN for no hit.
    bool separately;
    const uint32_t *slots;
    uint64_t slots_ld;
    uint64_t count;
    float *scores;
} cg_score;

// Rank fusion of lists that are [list][query][depth], with keys as their scores. An id's key is the
// sum, in the lists' order and in float64, of weight / (rrf_k + rank). A query that is not finite
// in any list is so in the results.
typedef struct cg_fuse_ranks {
    cg_results lists;
    uint32_t list_count;
    uint32_t query_count;
    uint32_t depth;
    uint32_t k;
    double weights[CG_MAX_SPACES];
    double rrf_k;
    // For the table of ids.
    uint64_t seed;
    // Instead, such a list is only empty.
    bool skips_faulty_lists;
    float least_key;
    cg_results results;
} cg_fuse_ranks;

// Queries in one dense space, which each have `rows` to search, and `all_rows` between them.
typedef struct cg_search_size {
    cg_part part;
    uint64_t queries;
    uint64_t rows;
    uint64_t all_rows;
    uint64_t k;
} cg_search_size;

CG_INLINE uint32_t cg_given_status(const cg_part *part, uint32_t query)
{
    return part->given_faults ? part->given_faults[query] : (uint32_t)CG_QUERY_SOUND;
}

// `sum` is the dot product, or for L2 the squared distance.
CG_INLINE double cg_key(uint32_t metric, double sum, double query_squares, double row_squares)
{
    if (metric != CG_COSINE)
        return metric == CG_L2 ? -sum : sum;
    const double lengths = sqrt(query_squares * row_squares);
    return lengths == 0 ? 0 : sum / lengths;
}

CG_INLINE bool cg_is_better(cg_hit a, cg_hit b)
{
    return a.key > b.key || (a.key == b.key && a.id < b.id);
}

// Never minus zero.
CG_INLINE float cg_score_of(float key, bool as_distance)
{
    return as_distance ? 0 - key : key + 0;
}

// A score of a cg_score, for a finite query. `key` is NaN for no hit, and `part` is the one that is
// scored separately, if any.
CG_INLINE float cg_listed_score(float key, const cg_part *part, bool as_distance)
{
    return part ? cg_score_of(key, part->shape.metric == CG_L2)
                : cg_score_of(isnan(key) ? -INFINITY : key, as_distance);
}

CG_INLINE uint32_t cg_score_groups(const cg_score *job)
{
    return job->separately ? job->scoring.part_count : 1;
}

#endif
