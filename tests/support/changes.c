#include "changes.h"

#include <math.h>
#include <stdlib.h>

enum { HALF_DIM = 13, TOKEN_DIM = 100 };
static const char *const space_names[MOST_SPACES] = {"main", "half", "tokens", "extra", "late"};

static bool has_tokens(unsigned space)
{
    return space == TOKEN_SPACE || space == LATE_TOKEN_SPACE;
}

static uint64_t dim_of(uint64_t main_dim, unsigned space)
{
    return (const uint64_t[]){main_dim, HALF_DIM, TOKEN_DIM, main_dim + 1, HALF_DIM}[space];
}

static uint64_t vector_count(unsigned space, uint64_t row, uint32_t stamp)
{
    if (!has_tokens(space))
        return 1;
    return (row + stamp) % (MOST_TOKENS + 1);
}

static float value_of(unsigned space, uint64_t row, uint32_t stamp, uint64_t place)
{
    uint64_t mixed = (row * 7919 + stamp * 104729ULL + space + place * 31337) * 0x9E3779B97F4A7C15U;
    return (float)((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9U >> 56) - 128;
}

static uint64_t attribute_of(unsigned attribute, uint64_t row, uint32_t stamp)
{
    const int64_t small = (int64_t)((row + stamp) % 41) - 20;
    if (attribute_types[attribute] == CGRT_ATTRIBUTE_FLOAT64)
        return bits_of_double((double)small / -8);
    if (attribute_types[attribute] == CGRT_ATTRIBUTE_INT64)
        return (uint64_t)small;
    return ~(row << 32 | stamp) - attribute;
}

model three_space_model(const rig *r, uint64_t dim, cgrt_placement placement)
{
    cgrt_space_config spaces[SPACES];
    for (unsigned i = 0; i < SPACES; i++) {
        spaces[i] = space_of(space_names[i], dim_of(dim, i), CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0);
        spaces[i].placement = placement;
    }
    spaces[MAIN_SPACE].metric = CGRT_METRIC_DOT;
    spaces[HALF_SPACE].storage = CGRT_DTYPE_F16;
    spaces[TOKEN_SPACE].flags = CGRT_SPACE_TOKENS;
    model m = model_blank(r, spaces, SPACES, MODEL_ROWS);
    m.whole_numbers = true;
    return m;
}

cgrt_index_schema additions_for(const model *m, uint64_t spaces, uint64_t attributes,
                                cgrt_space_config room[MOST_SPACES])
{
    cgrt_index_schema additions = {sizeof additions, room,
                                   .attributes = attribute_names + m->attribute_count,
                                   .attribute_types = attribute_types + m->attribute_count};
    for (unsigned i = (unsigned)m->space_count; i < MOST_SPACES && spaces--; i++) {
        room[additions.space_count] =
            space_of(space_names[i], dim_of(m->spaces[MAIN_SPACE].dim, i), CGRT_METRIC_DOT,
                     CGRT_DTYPE_F32, has_tokens(i) ? CGRT_SPACE_TOKENS : CGRT_SPACE_OPTIONAL);
        room[additions.space_count++].placement = m->spaces[MAIN_SPACE].placement;
    }
    const uint64_t left = MODEL_MOST_ATTRIBUTES - m->attribute_count;
    additions.attribute_count = attributes < left ? attributes : left;
    return additions;
}

void grow_both_by(model *m, uint64_t spaces, uint64_t attributes)
{
    cgrt_space_config room[MOST_SPACES];
    model_add(m, additions_for(m, spaces, attributes, room));
}

change change_of(cgrt_write_mode mode, uint64_t first, uint64_t count, uint64_t step,
                 uint32_t stamp)
{
    bool gives = mode != CGRT_WRITE_REMOVE;
    change c = {.mode = mode,
                .flags = CGRT_WRITE_SET_MARK,
                .spaces = gives ? ALL_SPACES : 0,
                .attributes = gives ? ALL_ATTRIBUTES : 0,
                .stamp = stamp,
                .count = count};
    for (uint64_t i = 0; i < count; i++)
        c.ids[i] = corpus_id(first + i * step);
    return c;
}

change random_change(const model *m, uint64_t first, uint64_t end, uint64_t most, uint32_t stamp,
                     uint64_t *seed)
{
    change c = {.mode = random_next(seed) % 4, .flags = random_next(seed) % 4, .stamp = stamp};
    bool adds = c.mode == CGRT_WRITE_ADD || c.mode == CGRT_WRITE_UPSERT;
    if (c.mode != CGRT_WRITE_REMOVE) {
        c.spaces = random_next(seed) % 3 ? random_next(seed) % (1U << m->space_count) : 0;
        c.spaces |= adds ? 1 << MAIN_SPACE | 1 << HALF_SPACE : 0;
        c.attributes = random_next(seed) % (1U << m->attribute_count);
    }
    bool takes_any = c.mode == CGRT_WRITE_UPSERT || (!adds && c.flags & CGRT_WRITE_IGNORE_MISSING);
    uint64_t wanted = 1 + random_next(seed) % most;
    // A prime step visits each row once.
    for (uint64_t i = 0, start = random_next(seed) % MODEL_ROWS;
         i < end - first && c.count < wanted; i++) {
        uint64_t row = first + (start + i * 419) % (end - first);
        if (takes_any || m->present[row] != adds)
            c.ids[c.count++] = corpus_id(row);
    }
    return c;
}

static void describe_space(described_change *d, const change *c, unsigned space, uint64_t dim)
{
    // Padded, and for tokens, not from the start.
    uint64_t ld = dim + c->stamp % 2;
    uint64_t next = has_tokens(space) ? 2 : 0;
    d->offsets[0] = 2;
    float *vectors = d->vectors[space] =
        test_alloc((next + c->count * (next ? MOST_TOKENS : 1) + 1) * ld, sizeof *vectors);
    for (uint64_t i = 0; i < c->count; i++) {
        uint64_t row = row_of_id(c->ids[i]);
        // Of some writes every row has a vector, and of others none.
        d->present[i] = (row * 5 / 3 + c->stamp) % 4 < c->stamp % 5;
        const bool is_absent = space == OPTIONAL_SPACE && !d->present[i];
        for (uint64_t v = 0; v < vector_count(space, row, c->stamp); v++, next++)
            for (uint64_t k = 0; k < dim; k++)
                vectors[next * ld + k] =
                    is_absent ? NAN : value_of(space, row, c->stamp, v * dim + k);
        if (has_tokens(space))
            d->offsets[i + 1] = next;
    }
    cgrt_space_rows *rows = &d->spaces[d->desc.space_count++];
    cgrt_space_rows_init(rows, sizeof *rows);
    rows->space = space_names[space];
    rows->values = vectors;
    rows->ld = ld;
    rows->token_offsets = has_tokens(space) ? d->offsets : NULL;
    rows->present = space == OPTIONAL_SPACE ? d->present : NULL;
}

described_change *describe_change(const change *c, uint64_t dim)
{
    described_change *d = test_alloc(1, sizeof *d);
    cgrt_write_desc_init(&d->desc, sizeof d->desc);
    d->desc.count = c->count;
    d->desc.ids = c->ids;
    d->desc.mode = c->mode;
    d->desc.flags = c->flags;
    d->desc.mark = c->stamp;
    d->desc.spaces = d->spaces;
    d->desc.attributes = d->attributes;
    for (unsigned space = 0; space < MOST_SPACES; space++)
        if (c->spaces >> space & 1)
            describe_space(d, c, space, dim_of(dim, space));
    for (unsigned a = 0; a < MODEL_MOST_ATTRIBUTES; a++) {
        if (!(c->attributes >> a & 1))
            continue;
        for (uint64_t i = 0; i < c->count; i++)
            d->values[a][i] = attribute_of(a, row_of_id(c->ids[i]), c->stamp);
        cgrt_attribute_values *values = &d->attributes[d->desc.attribute_count++];
        cgrt_attribute_values_init(values, sizeof *values);
        values->attribute = attribute_names[a];
        values->values = d->values[a];
    }
    return d;
}

void described_change_free(described_change *d)
{
    for (unsigned space = 0; space < MOST_SPACES; space++)
        free(d->vectors[space]);
    free(d);
}

void change_model(model *m, const change *c)
{
    described_change *d = describe_change(c, m->spaces[MAIN_SPACE].dim);
    model_apply(m, &d->desc);
    described_change_free(d);
}

void change_both(model *m, const change *c)
{
    described_change *d = describe_change(c, m->spaces[MAIN_SPACE].dim);
    uint64_t changed = UINT64_MAX;
    MUST(cgrt_index_write(m->index, m->r->stream, &d->desc, &changed));
    if (changed != model_apply(m, &d->desc))
        ok(false, "a write counts the rows that it changed");
    described_change_free(d);
}
