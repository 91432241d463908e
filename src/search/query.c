// Checking a query's descriptor, its spaces and its arrays.
#include "search/query.h"

#include "search/conditions.h"
#include "search/sparse_part.h"

// At this depth, rank fusion's best hits are nearly those of unlimited lists, whatever k is.
enum { LEAST_DEFAULT_DEPTH = 1000 };

static const cgrt_query_desc desc_defaults = {.k = 10, .depth = CGRT_AUTO, .rrf_k = 60};
static const cg_layout desc_layout = {"cgrt_query_desc", sizeof desc_defaults, &desc_defaults};
static const cgrt_space_queries space_defaults = {.ld = CGRT_AUTO, .weight = 1};
static const cg_layout space_layout = {"cgrt_space_queries", sizeof space_defaults,
                                       &space_defaults};

void cgrt_query_desc_init(cgrt_query_desc *desc, uint64_t size)
{
    cg_sized_init(&desc_layout, desc, size);
}

void cgrt_space_queries_init(cgrt_space_queries *queries, uint64_t size)
{
    cg_sized_init(&space_layout, queries, size);
}

cgrt_error *cg_check_k(const char *name, uint64_t k)
{
    if (k >= 1 && k <= CGRT_SEARCH_MAX_K)
        return NULL;
    return cg_invalid("%s is %" PRIu64 "; it must be 1 to %d", name, k, CGRT_SEARCH_MAX_K);
}

cgrt_error *cg_query_check_list(const cg_checked_query *query, const char *name,
                                const uint64_t *list, uint64_t count)
{
    return list && query->desc.flags & CGRT_QUERY_HOST_ARRAYS
               ? NULL
               : cg_check_host_ids(query->index->context, name, list, count);
}

static cgrt_error *check_combination(cgrt_query_desc *desc, cg_operation operation)
{
    if (desc->combination > CGRT_COMBINE_RANKS)
        return cg_invalid("combination is %u; use CGRT_COMBINE_AUTO, _SUM or _RANKS",
                          desc->combination);
    if (desc->depth == CGRT_AUTO)
        desc->depth = cg_max(desc->k, LEAST_DEFAULT_DEPTH);
    if (desc->combination != CGRT_COMBINE_RANKS)
        return NULL;
    if (operation == CG_SCORES || operation == CG_RANGE)
        return cg_invalid("rank fusion needs a search for the best k; use a weighted sum here");
    if (!isfinite(desc->rrf_k) || desc->rrf_k < 0)
        return cg_invalid("rrf_k is %g; it must be finite and not negative", desc->rrf_k);
    return cg_check_k("depth", desc->depth);
}

static cgrt_error *check_flags(cgrt_query_desc *desc, cg_operation operation)
{
    const uint32_t leaving_out = CGRT_QUERY_THRESHOLD | CGRT_QUERY_EXCLUDE_SELF;
    const uint32_t others = CGRT_QUERY_OWN_IDS | CGRT_QUERY_WAIT | CGRT_QUERY_EACH_SPACE |
                            CGRT_QUERY_TAKE_TURNS | CGRT_QUERY_HOST_ARRAYS;
    if (desc->flags & ~(leaving_out | others))
        return cg_invalid("flags is %#x; use the CGRT_QUERY_ flags", desc->flags);
    if (operation == CG_SCORES && desc->flags & leaving_out)
        return cg_invalid("flags is %#x, but scoring leaves no row out", desc->flags);
    if (operation != CG_SCORES && desc->flags & CGRT_QUERY_OWN_IDS)
        return cg_invalid("CGRT_QUERY_OWN_IDS is for scoring; to search, use among_offsets");
    if (operation != CG_SCORES && desc->flags & CGRT_QUERY_EACH_SPACE)
        return cg_invalid("CGRT_QUERY_EACH_SPACE is for scoring listed ids");
    if (operation != CG_TOP_K && desc->group_by)
        return cg_invalid("group_by is set, but only a search for the best k has groups");
    if (operation != CG_TOP_K && desc->on_done)
        return cg_invalid("on_done is set, but only cgrt_index_query() calls it");
    if (operation == CG_GRAPH && desc->query_ids)
        return cg_invalid("query_ids is set, but a neighbour graph's queries are all the rows");
    if (operation != CG_GRAPH && desc->flags & CGRT_QUERY_EXCLUDE_SELF && !desc->query_ids &&
        desc->query_count)
        return cg_invalid("CGRT_QUERY_EXCLUDE_SELF needs query_ids");
    desc->flags |= operation == CG_RANGE ? CGRT_QUERY_THRESHOLD : 0;
    desc->flags |= operation == CG_GRAPH ? CGRT_QUERY_EXCLUDE_SELF : 0;
    if (desc->flags & CGRT_QUERY_THRESHOLD && isnan(desc->threshold))
        return cg_invalid("threshold is NaN");
    return NULL;
}

static cgrt_error *check_token_offsets(const cg_checked_query *query, const char *space,
                                       const cg_kind_traits *kind, const uint64_t *offsets)
{
    const uint64_t count = query->desc.query_count;
    if (!offsets)
        return cg_invalid("space \"%s\" holds %s, so its queries need token_offsets", space,
                          kind->holds);
    CG_TRY(cg_query_check_list(query, "token_offsets", offsets, cg_min(count, UINT64_MAX - 1) + 1));
    for (uint64_t i = 0; i < count; i++) {
        if (offsets[i + 1] < offsets[i])
            return cg_invalid("the token_offsets of space \"%s\" fall at query %" PRIu64, space, i);
        if (offsets[i + 1] - offsets[i] > kind->most_items)
            return cg_invalid("query %" PRIu64 " has %" PRIu64
                              " %s in space \"%s\"; the most is %u",
                              i, offsets[i + 1] - offsets[i], kind->holds, space, kind->most_items);
    }
    return NULL;
}

static cgrt_error *find_source(const cg_checked_query *query, const char *name, uint32_t space,
                               uint32_t *source)
{
    const cg_schema *schema = cg_index_schema(query->index);
    const char *searched = schema->space_names[space];
    if (!query->stored && query->desc.query_count)
        return cg_invalid("space \"%s\" is given from_space, but the queries are not stored rows",
                          searched);
    CG_TRY(cg_find_space(schema, name, source));
    if (cg_kind_of(schema, *source) != cg_kind_of(schema, space))
        return cg_invalid("space \"%s\" holds %s, so it cannot search \"%s\", which holds %s", name,
                          cg_kind_traits_of(schema, *source)->holds, searched,
                          cg_kind_traits_of(schema, space)->holds);
    if (schema->shapes[*source].dim != schema->shapes[space].dim)
        return cg_invalid("space \"%s\" has dim %u, so it cannot search \"%s\", which has %u", name,
                          schema->shapes[*source].dim, searched, schema->shapes[space].dim);
    return NULL;
}

// `given` has a bit for each space so far.
static cgrt_error *add_part(cg_checked_query *query, const cgrt_space_queries *theirs,
                            uint64_t *given)
{
    const cg_schema *schema = cg_index_schema(query->index);
    uint32_t space = 0;
    CG_TRY(cg_find_space(schema, theirs->space, &space));
    const char *name = schema->spaces[space].name;
    if (*given >> space & 1)
        return cg_invalid("space \"%s\" is given twice", name);
    *given |= (uint64_t)1 << space;
    if (!isfinite(theirs->weight) || theirs->weight < 0)
        return cg_invalid("the weight of space \"%s\" is %g; it must be finite and not negative",
                          name, theirs->weight);
    const double weight = query->desc.flags & CGRT_QUERY_EACH_SPACE ? 1 : theirs->weight;
    if (weight == 0)
        return NULL;
    uint32_t source = space;
    if (theirs->from_space)
        CG_TRY(find_source(query, theirs->from_space, space, &source));
    if (query->stored && (theirs->values || theirs->token_offsets || theirs->terms))
        return cg_invalid("space \"%s\" is given vectors, but the queries are stored rows", name);
    uint64_t rows = query->stored ? 0 : query->desc.query_count;
    if (rows && cg_kind_traits_of(schema, space)->has_offsets) {
        CG_TRY(check_token_offsets(query, name, cg_kind_traits_of(schema, space),
                                   theirs->token_offsets));
        rows = theirs->token_offsets[rows];
    } else if (rows && theirs->token_offsets) {
        return cg_invalid("space \"%s\" holds one vector a row, so it takes no token_offsets",
                          name);
    }
    query->parts[query->part_count++] =
        (cg_query_part){.space = space,
                        .source = source,
                        .weight = weight,
                        .vectors = {.name = *name ? name : "queries",
                                    .data = theirs->values,
                                    .rows = rows,
                                    .columns = schema->shapes[space].dim,
                                    .ld = theirs->ld,
                                    .element_bytes = sizeof(float),
                                    .anywhere = true},
                        .token_offsets = theirs->token_offsets};
    return cg_take_query_terms(query, theirs, &query->parts[query->part_count - 1]);
}

static cgrt_error *check_spaces(cg_checked_query *query)
{
    const cgrt_query_desc *desc = &query->desc;
    uint64_t given = 0;
    query->part_count = 0;
    if (!desc->space_count && (query->stored || !desc->query_count))
        return add_part(query, &space_defaults, &given);
    if (desc->space_count < 1 || desc->space_count > CGRT_INDEX_MAX_SPACES)
        return cg_invalid("space_count is %" PRIu64 "; it must be 1 to %d", desc->space_count,
                          CGRT_INDEX_MAX_SPACES);
    for (uint64_t i = 0; i < desc->space_count; i++) {
        cgrt_space_queries theirs;
        CG_TRY(cg_sized_read_element(&space_layout, "spaces", desc->spaces, i, &theirs));
        CG_TRY(add_part(query, &theirs, &given));
    }
    return query->part_count ? NULL
                             : cg_invalid("every space has a weight of 0, so nothing would rank "
                                          "the rows; give one a weight");
}

// To ignore what ranks rows would be to list, or remove, more than the caller meant.
static cgrt_error *check_selection(cg_checked_query *query)
{
    if (query->desc.query_count || query->desc.flags & CGRT_QUERY_THRESHOLD || query->desc.group_by)
        return cg_invalid(
            "a filter takes no queries, threshold or groups; search for such rows' ids");
    query->desc.flags = query->part_count = 0;
    query->desc.query_ids = NULL;
    query->stored = false;
    CG_TRY(cg_query_check_filters(query));
    return query->has_own_filters
               ? cg_invalid("a filter is given for each query, but there are no queries here")
               : NULL;
}

cgrt_error *cg_query_check(cg_checked_query *query, cgrt_index *index, cgrt_stream *stream,
                           cg_operation operation, const cgrt_query_desc *desc)
{
    query->index = index;
    query->stream = stream;
    query->operation = operation;
    query->snapshot = NULL;
    query->order = NULL;
    cgrt_query_desc *ours = &query->desc;
    CG_TRY(cg_sized_read(&desc_layout, desc, ours));
    CG_TRY(cg_check_f32(ours->dtype, 0));
    CG_TRY(cg_stream_check_context(stream, index->context));
    if (operation == CG_SELECT)
        return check_selection(query);
    if (operation == CG_TOP_K || operation == CG_GRAPH)
        CG_TRY(cg_check_k("k", ours->k));
    CG_TRY(check_combination(ours, operation));
    CG_TRY(check_flags(ours, operation));
    query->stored = ours->query_ids || operation == CG_GRAPH;
    if (operation == CG_GRAPH)
        ours->query_count = 0;
    if (ours->query_ids)
        CG_TRY(cg_query_check_list(query, "query_ids", ours->query_ids, ours->query_count));
    CG_TRY(check_spaces(query));
    CG_TRY(cg_query_check_filters(query));
    if (ours->group_by)
        CG_TRY(cg_find_attribute(cg_index_schema(index), ours->group_by, &query->group_column));
    if (operation == CG_SCORES &&
        (ours->condition_count || ours->among_ids || ours->among_set || ours->exclude_count ||
         ours->exclude_set || query->has_own_filters))
        return cg_invalid("the descriptor has a filter, but scoring leaves no row out");
    if (operation == CG_GRAPH && query->has_own_filters)
        return cg_invalid("a filter is given for each query, but a graph's rows share theirs");
    query->as_distances = ours->combination == CGRT_COMBINE_AUTO && query->part_count == 1 &&
                          query->parts[0].weight == 1 &&
                          cg_index_schema(index)->shapes[query->parts[0].space].metric == CG_L2;
    query->least_key = ours->flags & CGRT_QUERY_THRESHOLD
                           ? cg_score_of(ours->threshold, query->as_distances)
                           : -INFINITY;
    return NULL;
}

cgrt_error *cg_query_check_arrays(cg_checked_query *query, cg_array *outputs, unsigned count)
{
    // Each round sets as many spaces as fit beside the outputs.
    const unsigned room = CG_MAX_ARRAYS - count;
    bool pageable = false;
    for (unsigned first = 0; first < query->part_count; first += room) {
        const unsigned all = count + (unsigned)cg_min(query->part_count - first, room);
        cg_array arrays[CG_MAX_ARRAYS];
        for (unsigned i = 0; i < all; i++) {
            arrays[i] = i < count ? outputs[i] : query->parts[first + i - count].vectors;
            arrays[i].vouched_for = query->desc.flags & CGRT_QUERY_HOST_ARRAYS;
        }
        CG_TRY(cg_check_arrays(query->stream, arrays, all));
        for (unsigned i = 0; i < all; i++) {
            *(i < count ? &outputs[i] : &query->parts[first + i - count].vectors) = arrays[i];
            pageable |= arrays[i].pageable;
        }
    }
    return pageable ? cg_stream_refuse_capture(query->stream, "a search with pageable memory")
                    : NULL;
}

void cg_query_slice(cg_checked_query *query, uint64_t first, uint64_t count)
{
    query->own_listed = query->own_listed / query->desc.query_count * count;
    query->desc.query_count = count;
    if (query->stored)
        query->desc.query_ids += first;
    for (uint32_t i = 0; !query->stored && i < query->part_count; i++) {
        cg_query_part *part = &query->parts[i];
        if (part->token_offsets) {
            part->token_offsets += first;
            continue;
        }
        part->vectors.data = (const float *)part->vectors.data + first * part->vectors.ld;
        part->vectors.rows = count;
    }
    for (uint32_t i = 0; i < query->filters.count; i++) {
        cg_query_test *test = &query->filters.tests[i];
        test->query_values = test->query_values ? test->query_values + first : NULL;
        test->offsets = test->offsets ? test->offsets + first : NULL;
    }
}
