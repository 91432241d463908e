// Whether an index holds what a model does.
#include "question.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// Fills `ids`, in rising order. A later row has a lower id.
static bool ids_match(const model *m, uint64_t *ids, uint64_t *count)
{
    uint64_t mark = 0;
    MUST(cgrt_index_list_ids(m->index, m->r->stream, m->rows, ids, count));
    MUST(cgrt_index_get_mark(m->index, &mark));
    uint64_t listed = 0;
    bool right = mark == m->mark;
    for (uint64_t row = m->rows; row-- > 0;) {
        bool found = false;
        MUST(cgrt_index_contains(m->index, corpus_id(row), &found));
        right &= found == m->present[row] &&
                 (!found || (listed < *count && ids[listed++] == corpus_id(row)));
    }
    return right && listed == *count;
}

static bool schema_matches(const model *m)
{
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    MUST(cgrt_index_get_schema(m->index, &schema));
    bool right =
        schema.space_count == m->space_count && schema.attribute_count == m->attribute_count;
    for (uint64_t i = 0; right && i < m->space_count; i++)
        right = schema.spaces[i].flags == m->spaces[i].flags &&
                schema.spaces[i].dim == m->spaces[i].dim;
    for (uint64_t i = 0; right && i < m->attribute_count; i++)
        right = strcmp(schema.attributes[i], attribute_names[i]) == 0 &&
                schema.attribute_types[i] == attribute_types[i];
    return right;
}

static bool attribute_matches(const model *m, uint64_t attribute, uint64_t count,
                              const uint64_t *ids)
{
    uint64_t *values = test_alloc(count + 1, sizeof *values);
    MUST(cgrt_index_get_attribute(m->index, m->r->stream, attribute_names[attribute], count, ids,
                                  values));
    bool right = true;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t wanted = m->attributes[attribute][row_of_id(ids[i])];
        if (attribute_types[attribute] == CGRT_ATTRIBUTE_FLOAT64 && double_of_bits(wanted) == 0)
            wanted = 0;
        right &= values[i] == wanted;
    }
    free(values);
    return right;
}

// The index gives each row's terms rising.
static bool terms_match(const model *m, uint64_t space, uint64_t count, const uint64_t *ids)
{
    const vector_list stored = m->stored[space];
    const uint64_t room = stored.offsets[m->rows];
    const vector_list got = {test_alloc(room + 1, sizeof(float)),
                             test_alloc(count + 1, sizeof(uint64_t)),
                             test_alloc(room + 1, sizeof(uint32_t))};
    MUST(cgrt_index_get_terms(m->index, m->r->stream, m->spaces[space].name, count, ids, room,
                              got.terms, got.values, got.offsets));
    bool right = true;
    for (uint64_t i = 0; i < count && right; i++) {
        const uint64_t *own = stored.offsets + row_of_id(ids[i]);
        right = got.offsets[i + 1] - got.offsets[i] == own[1] - own[0];
        for (uint64_t k = own[0]; k < own[1] && right; k++) {
            uint64_t place = got.offsets[i];
            for (uint64_t other = own[0]; other < own[1]; other++)
                place += stored.terms[other] < stored.terms[k];
            right = got.terms[place] == stored.terms[k] && got.values[place] == stored.values[k];
        }
    }
    vector_list_free(got);
    return right;
}

static bool space_matches(const model *m, uint64_t space, uint64_t count, const uint64_t *ids)
{
    if (is_sparse(m, space))
        return terms_match(m, space, count, ids);
    const char *name = m->spaces[space].name;
    const uint64_t dim = m->spaces[space].dim;
    const vector_list stored = m->stored[space];
    const uint64_t room = stored.offsets[m->rows];
    vector_list got = {.values = test_alloc(room * dim + 1, sizeof(float))};
    if (holds_tokens(m, space)) {
        got.offsets = test_alloc(count + 1, sizeof *got.offsets);
        MUST(cgrt_index_get_tokens(m->index, m->r->stream, name, count, ids, room, got.values,
                                   got.offsets));
    } else {
        MUST(cgrt_index_get_vectors(m->index, m->r->stream, name, count, ids, got.values,
                                    CGRT_AUTO));
    }
    bool right = true;
    for (uint64_t i = 0, next = 0; i < count && right; i++) {
        const uint64_t *own = stored.offsets + row_of_id(ids[i]);
        for (uint64_t k = 0; k < (own[1] - own[0]) * dim; k++)
            right &= m->has_vector[space][row_of_id(ids[i])]
                         ? got.values[next * dim + k] == stored.values[own[0] * dim + k]
                         : isnan(got.values[next * dim + k]) != 0;
        next += own[1] - own[0];
        right &= first_vector(got, i + 1) == next;
    }
    vector_list_free(got);
    return right;
}

static bool search_matches(const model *m, uint64_t k)
{
    question q;
    question_init_probe(&q, m, k);
    const bool right = top_k_is_right(m, &q);
    question_free(&q);
    return right;
}

// NULL if there is none.
static const char *first_difference(const model *original, cgrt_index *index, cgrt_stream *stream)
{
    const rig r = {.stream = stream};
    model m = *original;
    m.r = &r;
    m.index = index;
    uint64_t *ids = test_alloc(m.rows + 1, sizeof *ids);
    uint64_t count = 0;
    const char *found = ids_match(&m, ids, &count) ? NULL : "the ids or the mark";
    if (!schema_matches(&m))
        found = "the schema";
    for (uint64_t i = 0; !found && i < m.attribute_count; i++)
        found = attribute_matches(&m, i, count, ids) ? NULL : attribute_names[i];
    for (uint64_t i = 0; !found && i < m.space_count; i++)
        found = space_matches(&m, i, count, ids) ? NULL : m.spaces[i].name;
    free(ids);
    // A small k makes the search rely on the codes.
    const uint64_t all = m.rows < CGRT_SEARCH_MAX_K ? m.rows : CGRT_SEARCH_MAX_K;
    return found || (search_matches(&m, all) && search_matches(&m, 3)) ? found : "the hits";
}

bool index_is(const model *m, cgrt_index *index, cgrt_stream *stream)
{
    return !first_difference(m, index, stream);
}

bool index_matches(const model *m, cgrt_index *index, cgrt_stream *stream)
{
    const char *difference = first_difference(m, index, stream);
    if (difference)
        note("the index differs from the model in: %s", difference);
    return !difference;
}
