#include "model.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

const char *const attribute_names[MODEL_MOST_ATTRIBUTES] = {"session", "time", "balance", "rating"};
const cgrt_attribute_type attribute_types[MODEL_MOST_ATTRIBUTES] = {
    CGRT_ATTRIBUTE_UINT64, CGRT_ATTRIBUTE_UINT64, CGRT_ATTRIBUTE_INT64, CGRT_ATTRIBUTE_FLOAT64};

uint64_t bits_of_double(double value)
{
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

double double_of_bits(uint64_t bits)
{
    double value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

int compare_values(cgrt_attribute_type type, uint64_t a, uint64_t b)
{
    if (type == CGRT_ATTRIBUTE_FLOAT64)
        return (double_of_bits(a) > double_of_bits(b)) - (double_of_bits(a) < double_of_bits(b));
    if (type == CGRT_ATTRIBUTE_INT64)
        return ((int64_t)a > (int64_t)b) - ((int64_t)a < (int64_t)b);
    return (a > b) - (a < b);
}

cgrt_space_config space_of(const char *name, uint64_t dim, cgrt_metric metric, cgrt_dtype storage,
                           uint32_t flags)
{
    cgrt_space_config config;
    cgrt_space_config_init(&config, sizeof config);
    config.name = name;
    config.dim = dim;
    config.metric = metric;
    config.storage = storage;
    config.flags = flags;
    return config;
}

uint64_t below(model *m, uint64_t limit)
{
    return (random_next(&m->seed) >> 8) % limit;
}

uint64_t random_attribute(model *m, uint64_t attribute)
{
    static const int64_t whole_edges[] = {INT64_MIN, INT64_MIN + 1, INT64_MAX - 1, INT64_MAX};
    static const double real_edges[] = {-(double)INFINITY, -DBL_MAX, -DBL_TRUE_MIN,   -0.0,
                                        DBL_TRUE_MIN,      DBL_MAX,  (double)INFINITY};
    if (attribute == 0)
        return below(m, 10);
    if (attribute_types[attribute] == CGRT_ATTRIBUTE_UINT64)
        return below(m, 50) ? random_next(&m->seed) : UINT64_MAX;
    const int64_t small = (int64_t)below(m, 21) - 10;
    if (attribute_types[attribute] == CGRT_ATTRIBUTE_INT64)
        return (uint64_t)(below(m, 8) ? small : whole_edges[below(m, COUNT(whole_edges))]);
    return bits_of_double(below(m, 8) ? (double)small / 4
                                      : real_edges[below(m, COUNT(real_edges))]);
}

// Distinct, and about as uneven as words are. The last term of the space is the commonest.
static void draw_terms(model *m, uint64_t dim, uint32_t *terms, uint64_t count)
{
    for (uint64_t i = 0; i < count;) {
        const uint64_t rank = (uint64_t)pow((double)dim + 1, (double)below(m, 1 << 20) / (1 << 20));
        terms[i] = (uint32_t)(dim - 1 - (rank - 1) * 2654435761U % dim);
        uint64_t same = 0;
        while (terms[same] != terms[i])
            same++;
        i += same == i;
    }
}

static void draw(model *m, uint64_t space, vector_list v, uint64_t first, uint64_t count)
{
    const uint64_t dim = width_of(m, space);
    for (uint64_t i = first; v.terms && i < first + count; i++)
        draw_terms(m, m->spaces[space].dim, v.terms + v.offsets[i],
                   v.offsets[i + 1] - v.offsets[i]);
    for (uint64_t i = v.offsets[first] * dim; i < v.offsets[first + count] * dim; i++)
        v.values[i] = m->whole_numbers ? (float)below(m, 3) - 1 : random_normal(&m->seed);
    for (uint64_t i = first; m->reshape && !has_offsets(m, space) && i < first + count; i++)
        m->reshape(m, space, v.values + i * dim);
}

vector_list vector_list_with(const model *m, uint64_t space, uint64_t count, uint64_t *offsets)
{
    return (vector_list){
        test_alloc(offsets[count] * width_of(m, space) + 1, sizeof(float)), offsets,
        is_sparse(m, space) ? test_alloc(offsets[count] + 1, sizeof(uint32_t)) : NULL};
}

static vector_list vectors_new(model *m, uint64_t space, uint64_t count, uint64_t most_tokens)
{
    const uint64_t dim = m->spaces[space].dim;
    if (is_sparse(m, space))
        most_tokens = 8 * most_tokens < dim ? 8 * most_tokens : dim;
    uint64_t *offsets = test_alloc(count + 1, sizeof *offsets);
    for (uint64_t i = 0; i < count; i++) {
        const uint64_t tokens = i ? below(m, most_tokens + 1) : most_tokens;
        offsets[i + 1] = offsets[i] + (has_offsets(m, space) ? tokens : 1);
    }
    return vector_list_with(m, space, count, offsets);
}

vector_list random_vectors(model *m, uint64_t space, uint64_t count, uint64_t most_tokens)
{
    const vector_list list = vectors_new(m, space, count, most_tokens);
    draw(m, space, list, 0, count);
    return list;
}

void vector_list_free(vector_list list)
{
    free(list.values);
    free(list.offsets);
    free(list.terms);
}

void model_redraw(model *m, uint64_t first, uint64_t count)
{
    for (uint64_t space = 0; space < m->space_count; space++)
        draw(m, space, m->stored[space], first, count);
    for (uint64_t row = first; row < first + count; row++) {
        for (uint64_t i = 0; i < m->attribute_count; i++)
            m->attributes[i][row] = random_attribute(m, i);
        for (uint64_t space = 0; space < m->space_count; space++)
            m->has_vector[space][row] = !is_optional(m, space) || below(m, 3);
    }
}

static void add_space(model *m, cgrt_space_config config, uint64_t most_tokens)
{
    const uint64_t space = m->space_count++;
    m->spaces[space] = config;
    m->stored[space] = vectors_new(m, space, m->rows, most_tokens);
    m->has_vector[space] = test_alloc(m->rows + 1, sizeof(bool));
    memset(m->has_vector[space], !is_optional(m, space), m->rows);
}

void model_grow(model *m, const cgrt_index_schema *additions)
{
    for (uint64_t i = 0; i < additions->space_count; i++)
        add_space(m, additions->spaces[i], 0);
    for (uint64_t i = 0; i < additions->attribute_count; i++)
        m->attributes[m->attribute_count++] = test_alloc(m->rows + 1, sizeof(uint64_t));
}

static model undrawn(const rig *r, const cgrt_space_config *spaces, uint64_t space_count,
                     uint64_t rows, uint64_t most_tokens, bool whole_numbers)
{
    model m = {.r = r,
               .rows = rows,
               .present = test_alloc(rows + 1, sizeof *m.present),
               .whole_numbers = whole_numbers,
               .seed = rows * 31 + spaces[0].dim};
    for (uint64_t space = 0; space < space_count; space++)
        add_space(&m, spaces[space], most_tokens);
    model_grow(&m, &(cgrt_index_schema){.attribute_count = MODEL_ATTRIBUTES});
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    schema.spaces = spaces;
    schema.space_count = space_count;
    schema.attributes = attribute_names;
    schema.attribute_count = MODEL_ATTRIBUTES;
    MUST(cgrt_index_create_with_schema(r->context, &schema, &m.index));
    return m;
}

model model_new(const rig *r, const cgrt_space_config *spaces, uint64_t space_count, uint64_t rows,
                uint64_t most_tokens, bool whole_numbers)
{
    model m = undrawn(r, spaces, space_count, rows, most_tokens, whole_numbers);
    model_redraw(&m, 0, rows);
    return m;
}

model model_blank(const rig *r, const cgrt_space_config *spaces, uint64_t space_count,
                  uint64_t rows)
{
    return undrawn(r, spaces, space_count, rows, 0, false);
}

void model_free(model *m)
{
    cgrt_index_destroy(m->index);
    for (uint64_t space = 0; space < m->space_count; space++) {
        vector_list_free(m->stored[space]);
        free(m->has_vector[space]);
    }
    for (uint64_t i = 0; i < m->attribute_count; i++)
        free(m->attributes[i]);
    free(m->present);
}
