// A caller's query, once it has been checked against an index's schema.
#ifndef CG_SEARCH_QUERY_H
#define CG_SEARCH_QUERY_H

#include "index/index.h"

#include <cgrt/search.h>

typedef struct cg_query_part {
    uint32_t space;
    // Where stored queries have their vectors.
    uint32_t source;
    double weight;
    // Without rows, if the queries are stored ones.
    cg_array vectors;
    const uint64_t *token_offsets;
    // In a sparse space. `vectors` then points to their weights, and has no rows.
    const uint32_t *terms;
} cg_query_part;

// A test as the caller gave it, for all queries or for each.
typedef struct cg_query_test {
    uint32_t column;
    cgrt_comparison comparison;
    bool negated;
    uint64_t value;
    // For CGRT_IN, one of these two.
    const uint64_t *list;
    uint64_t list_count;
    cgrt_id_set *id_set;
    // If one is set, each query has its own value, or its own part of the list.
    const uint64_t *query_values;
    const uint64_t *offsets;
    // Of the values, which are not yet keys.
    cgrt_attribute_type type;
    // As in cg_test.
    uint8_t jump;
    // It differs from query to query, or belongs to an expression that does.
    bool is_own;
} cg_query_test;

typedef struct cg_test_list {
    uint32_t count;
    cg_query_test tests[CG_MAX_TESTS];
} cg_test_list;

// One query of a call, in a search that several calls share.
typedef struct cg_asker {
    const struct cg_checked_query *call;
    uint64_t number;
} cg_asker;

typedef enum cg_operation { CG_TOP_K, CG_SCORES, CG_RANGE, CG_GRAPH, CG_SELECT } cg_operation;

typedef struct cg_checked_query {
    cgrt_index *index;
    cgrt_stream *stream;
    cg_operation operation;
    // NULL for the latest. Otherwise the caller holds it.
    cg_snapshot *snapshot;
    // NULL, or what to ask before waiting for the kernels.
    struct cg_stream_order *order;
    // Its `depth` is never CGRT_AUTO.
    cgrt_query_desc desc;
    // The queries are rows of the index.
    bool stored;
    bool as_distances;
    float least_key;
    // The attribute that the descriptor groups by, if any.
    uint32_t group_column;
    // The spaces that are not off.
    uint32_t part_count;
    cg_query_part parts[CG_MAX_SPACES];

    // NULL, or whose each query is. They then have the filters of those calls.
    const cg_asker *askers;
    // Whether the queries' filters differ, and whether they then choose rows or only leave some
    // out.
    bool has_own_filters;
    bool has_own_choices;
    // No more rows than this pass the tests that all queries share; and no more than this on
    // average are in each query's list of the ids to search.
    uint64_t most_rows;
    uint64_t most_own_rows;
    // The numbers in the lists that all queries share, and in all the others together.
    uint64_t shared_listed;
    uint64_t own_listed;
    cg_test_list filters;
} cg_checked_query;

// Checks all but the vectors.
cgrt_error *cg_query_check(cg_checked_query *query, cgrt_index *index, cgrt_stream *stream,
                           cg_operation operation, const cgrt_query_desc *desc);

// Checks the vectors, with the `count` arrays that the call writes, which are 3 at most.
cgrt_error *cg_query_check_arrays(cg_checked_query *query, cg_array *outputs, unsigned count);

// Refuses one of the call's lists if the host cannot read it.
cgrt_error *cg_query_check_list(const cg_checked_query *query, const char *name,
                                const uint64_t *list, uint64_t count);

// Leaves only these of its queries.
void cg_query_slice(cg_checked_query *query, uint64_t first, uint64_t count);

static inline bool cg_query_is_filtered(const cg_checked_query *query)
{
    return query->filters.count || query->has_own_filters;
}

static inline cg_space_kind cg_part_kind(const cg_checked_query *query, const cg_query_part *part)
{
    return cg_kind_of(cg_index_schema(query->index), part->space);
}

// Whether some part is not dense, so that a job of its own gives its keys.
static inline bool cg_has_keyed_part(const cg_checked_query *query)
{
    bool any = false;
    for (uint32_t i = 0; i < query->part_count; i++)
        any |= cg_part_kind(query, &query->parts[i]) != CG_SPACE_DENSE;
    return any;
}

// `name` is "k" or "depth".
cgrt_error *cg_check_k(const char *name, uint64_t k);

#endif
