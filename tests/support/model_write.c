// Changing a model.
#include "model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void round_as_stored(cgrt_dtype storage, float *values, uint64_t count)
{
    // By cgrt_dtype: fp32, fp16 and bf16. No step is finer than 2 to the power `finest_step`.
    static const struct {
        int significant_bits;
        int finest_step;
    } formats[] = {{24, -149}, {11, -24}, {8, -133}};
    MUST_SYSTEM(storage < COUNT(formats));
    for (uint64_t i = 0; storage != CGRT_DTYPE_F32 && i < count; i++) {
        int step = 0;
        (void)frexpf(values[i], &step);
        step -= formats[storage].significant_bits;
        step = step < formats[storage].finest_step ? formats[storage].finest_step : step;
        values[i] = ldexpf(rintf(ldexpf(values[i], -step)), step);
    }
}

static void round_rows(model *m, uint64_t space, uint64_t first, uint64_t count)
{
    const vector_list v = m->stored[space];
    const uint64_t dim = width_of(m, space);
    round_as_stored(m->spaces[space].storage, v.values + v.offsets[first] * dim,
                    (v.offsets[first + count] - v.offsets[first]) * dim);
}

// A row's place in the write, if it has one.
#define NOT_WRITTEN UINT64_MAX

static const cgrt_space_rows *given_rows(const model *m, const cgrt_write_desc *write,
                                         uint64_t space)
{
    for (uint64_t i = 0; i < write->space_count; i++)
        if (!write->spaces[i].space || strcmp(write->spaces[i].space, m->spaces[space].name) == 0)
            return &write->spaces[i];
    return NULL;
}

static uint64_t given_start(const cgrt_space_rows *given, uint64_t place)
{
    return given->token_offsets ? given->token_offsets[place] : place;
}

static void store_row(model *m, uint64_t space, uint64_t row, const cgrt_space_rows *given,
                      uint64_t place)
{
    const uint64_t dim = width_of(m, space);
    m->has_vector[space][row] = !given->present || given->present[place];
    if (!m->has_vector[space][row])
        return;
    const uint64_t ld = given->ld == CGRT_AUTO ? dim : given->ld;
    float *next = m->stored[space].values + m->stored[space].offsets[row] * dim;
    for (uint64_t i = given_start(given, place); i < given_start(given, place + 1);
         i++, next += dim)
        memcpy(next, (const float *)given->values + i * ld, dim * sizeof *next);
    if (given->terms)
        memcpy(m->stored[space].terms + m->stored[space].offsets[row],
               given->terms + given_start(given, place),
               (given_start(given, place + 1) - given_start(given, place)) * sizeof(uint32_t));
    round_rows(m, space, row, 1);
}

// Makes room for the tokens that are given. A new row that is given none has none.
static void resize_rows(model *m, uint64_t space, const cgrt_space_rows *given,
                        const uint64_t *places)
{
    const uint64_t dim = width_of(m, space);
    const vector_list old = m->stored[space];
    uint64_t *offsets = test_alloc(m->rows + 1, sizeof *offsets);
    for (uint64_t row = 0; row < m->rows; row++) {
        uint64_t count = old.offsets[row + 1] - old.offsets[row];
        if (places[row] != NOT_WRITTEN && given)
            count = given_start(given, places[row] + 1) - given_start(given, places[row]);
        else if (places[row] != NOT_WRITTEN && !m->present[row])
            count = 0;
        offsets[row + 1] = offsets[row] + count;
    }
    const vector_list made = m->stored[space] = vector_list_with(m, space, m->rows, offsets);
    for (uint64_t row = 0; row < m->rows; row++) {
        const uint64_t kept =
            places[row] == NOT_WRITTEN || !given ? offsets[row + 1] - offsets[row] : 0;
        memcpy(made.values + offsets[row] * dim, old.values + old.offsets[row] * dim,
               kept * dim * sizeof *made.values);
        if (made.terms)
            memcpy(made.terms + offsets[row], old.terms + old.offsets[row],
                   kept * sizeof *made.terms);
    }
    vector_list_free(old);
}

static void store_attributes(model *m, const cgrt_write_desc *write, uint64_t row, uint64_t place)
{
    for (uint64_t a = 0; a < m->attribute_count; a++) {
        if (!m->present[row])
            m->attributes[a][row] = 0;
        for (uint64_t i = 0; i < write->attribute_count; i++)
            if (strcmp(write->attributes[i].attribute, attribute_names[a]) == 0)
                m->attributes[a][row] = write->attributes[i].values[place];
    }
}

uint64_t model_apply(model *m, const cgrt_write_desc *write)
{
    const bool adds = write->mode == CGRT_WRITE_ADD || write->mode == CGRT_WRITE_UPSERT;
    if (write->additions)
        model_grow(m, write->additions);
    uint64_t *places = test_alloc(m->rows + 1, sizeof *places);
    memset(places, 0xFF, m->rows * sizeof *places);
    for (uint64_t i = 0; i < write->count; i++)
        if (adds || m->present[row_of_id(write->ids[i])])
            places[row_of_id(write->ids[i])] = i;
    for (uint64_t space = 0; space < m->space_count; space++) {
        const cgrt_space_rows *given = given_rows(m, write, space);
        if (has_offsets(m, space) && (given || adds))
            resize_rows(m, space, given, places);
        for (uint64_t row = 0; row < m->rows; row++) {
            if (places[row] != NOT_WRITTEN && given)
                store_row(m, space, row, given, places[row]);
            else if (places[row] != NOT_WRITTEN && !m->present[row])
                m->has_vector[space][row] = !is_optional(m, space);
        }
    }
    uint64_t changed = 0;
    for (uint64_t row = 0; row < m->rows; row++) {
        if (places[row] == NOT_WRITTEN)
            continue;
        store_attributes(m, write, row, places[row]);
        m->present[row] = write->mode != CGRT_WRITE_REMOVE;
        changed++;
    }
    if (write->flags & CGRT_WRITE_SET_MARK)
        m->mark = write->mark;
    free(places);
    return changed;
}

void model_write(model *m, uint64_t first, uint64_t count)
{
    cgrt_space_rows rows[MODEL_SPACES];
    for (uint64_t space = 0; space < m->space_count; space++) {
        const vector_list v = m->stored[space];
        const uint64_t dim = width_of(m, space);
        cgrt_space_rows_init(&rows[space], sizeof rows[space]);
        rows[space].space = m->spaces[space].name;
        rows[space].values = has_offsets(m, space) ? v.values : v.values + first * dim;
        rows[space].token_offsets = has_offsets(m, space) ? v.offsets + first : NULL;
        rows[space].terms = v.terms;
        rows[space].present = is_optional(m, space) ? m->has_vector[space] + first : NULL;
    }
    cgrt_attribute_values attributes[MODEL_MOST_ATTRIBUTES];
    for (uint64_t i = 0; i < m->attribute_count; i++) {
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
    desc.attribute_count = m->attribute_count;
    MUST(cgrt_index_write(m->index, m->r->stream, &desc, NULL));
    for (uint64_t space = 0; space < m->space_count; space++)
        round_rows(m, space, first, count);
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

void model_add(model *m, cgrt_index_schema additions)
{
    additions.struct_size = sizeof additions;
    const cgrt_write_desc desc = {sizeof desc, .mode = CGRT_WRITE_GROW, .additions = &additions};
    MUST(cgrt_index_write(m->index, m->r->stream, &desc, NULL));
    model_grow(m, &additions);
}

void model_add_attribute(model *m)
{
    model_add(m, (cgrt_index_schema){.attributes = attribute_names + m->attribute_count,
                                     .attribute_count = 1,
                                     .attribute_types = attribute_types + m->attribute_count});
}

void model_add_space(model *m, cgrt_space_config space)
{
    model_add(m, (cgrt_index_schema){.spaces = &space, .space_count = 1});
}

void model_save_and_load(model *m)
{
    char path[] = "/tmp/cgrt-model-XXXXXX";
    const int descriptor = mkstemp(path);
    MUST_SYSTEM(descriptor >= 0 && close(descriptor) == 0);
    MUST(cgrt_index_save(m->index, m->r->stream, path, NULL, NULL));
    cgrt_index_destroy(m->index);
    MUST(cgrt_index_load(m->r->stream, path, NULL, NULL, &m->index));
    MUST_SYSTEM(unlink(path) == 0);
}
