#include "model.h"

#include <stdlib.h>
#include <string.h>

const char *const attribute_names[MODEL_ATTRIBUTES] = {"session", "time"};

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

static void draw(model *m, uint64_t space, vector_list v, uint64_t first, uint64_t count)
{
    const uint64_t dim = m->spaces[space].dim;
    for (uint64_t i = v.offsets[first] * dim; i < v.offsets[first + count] * dim; i++)
        v.values[i] = m->whole_numbers ? (float)below(m, 3) - 1 : random_normal(&m->seed);
}

static vector_list vectors_new(model *m, uint64_t space, uint64_t count, uint64_t most_tokens)
{
    vector_list v = {.offsets = test_alloc(count + 1, sizeof *v.offsets)};
    for (uint64_t i = 0; i < count; i++) {
        const uint64_t tokens = i ? below(m, most_tokens + 1) : most_tokens;
        v.offsets[i + 1] = v.offsets[i] + (holds_tokens(m, space) ? tokens : 1);
    }
    v.values = test_alloc(v.offsets[count] * m->spaces[space].dim + 1, sizeof *v.values);
    return v;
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
}

void model_redraw(model *m, uint64_t first, uint64_t count)
{
    for (uint64_t space = 0; space < m->space_count; space++)
        draw(m, space, m->stored[space], first, count);
    for (uint64_t row = first; row < first + count; row++) {
        m->attributes[0][row] = below(m, 10);
        m->attributes[1][row] = below(m, 50) ? random_next(&m->seed) : UINT64_MAX;
    }
}

static model undrawn(const rig *r, const cgrt_space_config *spaces, uint64_t space_count,
                     uint64_t rows, uint64_t most_tokens, bool whole_numbers)
{
    model m = {.r = r,
               .space_count = space_count,
               .rows = rows,
               .present = test_alloc(rows + 1, sizeof *m.present),
               .whole_numbers = whole_numbers,
               .seed = rows * 31 + spaces[0].dim};
    memcpy(m.spaces, spaces, space_count * sizeof *spaces);
    for (uint64_t space = 0; space < space_count; space++)
        m.stored[space] = vectors_new(&m, space, rows, most_tokens);
    for (uint64_t i = 0; i < MODEL_ATTRIBUTES; i++)
        m.attributes[i] = test_alloc(rows + 1, sizeof(uint64_t));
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
    for (uint64_t space = 0; space < m->space_count; space++)
        vector_list_free(m->stored[space]);
    for (uint64_t i = 0; i < MODEL_ATTRIBUTES; i++)
        free(m->attributes[i]);
    free(m->present);
}
