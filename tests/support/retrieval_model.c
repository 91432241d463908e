// Making and changing a model, and making questions.
#include "retrieval_model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

static void draw(model *m, uint64_t space, vectors v, uint64_t first, uint64_t count)
{
    const uint64_t dim = m->spaces[space].dim;
    for (uint64_t i = v.offsets[first] * dim; i < v.offsets[first + count] * dim; i++)
        v.values[i] = m->whole_numbers ? (float)below(m, 3) - 1 : random_normal(&m->seed);
}

// The first item has the most tokens.
static vectors vectors_new(model *m, uint64_t space, uint64_t count, uint64_t most_tokens)
{
    vectors v = {.offsets = test_alloc(count + 1, sizeof *v.offsets)};
    for (uint64_t i = 0; i < count; i++) {
        const uint64_t tokens = i ? below(m, most_tokens + 1) : most_tokens;
        v.offsets[i + 1] = v.offsets[i] + (holds_tokens(m, space) ? tokens : 1);
    }
    v.values = test_alloc(v.offsets[count] * m->spaces[space].dim + 1, sizeof *v.values);
    return v;
}

static void vectors_free(vectors *all)
{
    for (uint64_t i = 0; i < MODEL_SPACES; i++) {
        free(all[i].values);
        free(all[i].offsets);
    }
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

model model_new(const rig *r, const cgrt_space_config *spaces, uint64_t space_count, uint64_t rows,
                uint64_t most_tokens, bool whole_numbers)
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
    model_redraw(&m, 0, rows);
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    schema.spaces = spaces;
    schema.space_count = space_count;
    schema.attributes = attribute_names;
    schema.attribute_count = MODEL_ATTRIBUTES;
    MUST(cgrt_index_create_with_schema(r->context, &schema, &m.index));
    return m;
}

void model_free(model *m)
{
    cgrt_index_destroy(m->index);
    vectors_free(m->stored);
    for (uint64_t i = 0; i < MODEL_ATTRIBUTES; i++)
        free(m->attributes[i]);
    free(m->present);
}

static float rounded_to_half(float value)
{
    int exponent = 0;
    (void)frexpf(value, &exponent);
    const int last_bit = exponent < -13 ? -24 : exponent - 11;
    return ldexpf(nearbyintf(ldexpf(value, -last_bit)), last_bit);
}

void model_write(model *m, uint64_t first, uint64_t count)
{
    cgrt_space_rows rows[MODEL_SPACES];
    for (uint64_t space = 0; space < m->space_count; space++) {
        const vectors v = m->stored[space];
        const uint64_t dim = m->spaces[space].dim;
        if (m->spaces[space].storage == CGRT_DTYPE_F16)
            for (uint64_t i = v.offsets[first] * dim; i < v.offsets[first + count] * dim; i++)
                v.values[i] = rounded_to_half(v.values[i]);
        cgrt_space_rows_init(&rows[space], sizeof rows[space]);
        rows[space].space = m->spaces[space].name;
        rows[space].values = holds_tokens(m, space) ? v.values : v.values + first * dim;
        rows[space].token_offsets = holds_tokens(m, space) ? v.offsets + first : NULL;
    }
    cgrt_attribute_values attributes[MODEL_ATTRIBUTES];
    for (uint64_t i = 0; i < MODEL_ATTRIBUTES; i++) {
        cgrt_attribute_values_init(&attributes[i], sizeof attributes[i]);
        attributes[i].attribute = attribute_names[i];
        attributes[i].values = m->attributes[i] + first;
    }
    uint64_t *ids = test_alloc(count + 1, sizeof *ids);
    for (uint64_t i = 0; i < count; i++) {
        ids[i] = corpus_id(first + i);
        m->present[first + i] = true;
    }
    cgrt_write_desc desc;
    cgrt_write_desc_init(&desc, sizeof desc);
    desc.mode = CGRT_WRITE_UPSERT;
    desc.count = count;
    desc.ids = ids;
    desc.spaces = rows;
    desc.space_count = m->space_count;
    desc.attributes = attributes;
    desc.attribute_count = MODEL_ATTRIBUTES;
    MUST(cgrt_index_write(m->index, m->r->stream, &desc, NULL));
    free(ids);
}

void model_remove_every(model *m, uint64_t first, uint64_t step)
{
    uint64_t *ids = test_alloc(m->rows + 1, sizeof *ids);
    uint64_t count = 0;
    for (uint64_t row = first; row < m->rows; row += step) {
        ids[count] = corpus_id(row);
        count += m->present[row];
        m->present[row] = false;
    }
    MUST(cgrt_index_remove(m->index, m->r->stream, count, ids));
    free(ids);
}

void model_save_and_load(model *m)
{
    char path[] = "/tmp/cgrt-retrieval-XXXXXX";
    const int descriptor = mkstemp(path);
    MUST_SYSTEM(descriptor >= 0 && close(descriptor) == 0);
    MUST(cgrt_index_save(m->index, m->r->stream, path, NULL, NULL));
    cgrt_index_destroy(m->index);
    MUST(cgrt_index_load(m->r->stream, path, NULL, NULL, &m->index));
    MUST_SYSTEM(unlink(path) == 0);
}

void question_init(question *q, uint64_t query_count, uint64_t k)
{
    *q = (question){0};
    cgrt_query_desc_init(&q->desc, sizeof q->desc);
    q->desc.query_count = query_count;
    q->desc.k = k;
    q->desc.spaces = q->parts;
    q->desc.conditions = q->conditions;
}

void question_free(question *q)
{
    vectors_free(q->asked);
}

void question_add_space(question *q, model *m, uint64_t space, double weight, uint64_t most_tokens)
{
    const uint64_t i = q->desc.space_count++;
    cgrt_space_queries *part = &q->parts[i];
    cgrt_space_queries_init(part, sizeof *part);
    part->space = m->spaces[space].name;
    part->weight = weight;
    q->space_numbers[i] = space;
    if (most_tokens == STORED)
        return;
    q->asked[i] = vectors_new(m, space, q->desc.query_count, most_tokens);
    draw(m, space, q->asked[i], 0, q->desc.query_count);
    part->values = q->asked[i].values;
    part->token_offsets = holds_tokens(m, space) ? q->asked[i].offsets : NULL;
}

void question_add_condition(question *q, uint64_t attribute, cgrt_comparison comparison,
                            uint64_t value)
{
    cgrt_condition *condition = &q->conditions[q->desc.condition_count++];
    cgrt_condition_init(condition, sizeof *condition);
    condition->attribute = attribute_names[attribute];
    condition->comparison = comparison;
    condition->value = value;
}
