#include "index_model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// What the last comparison on this thread found.
static _Thread_local const char *difference;

enum { HALF_DIM = 13, TOKEN_DIM = 100 };
static const char *const space_names[SPACES] = {"main", "half", "tokens"};
static const char *const attribute_names[ATTRIBUTES] = {"session", "time"};

static uint64_t dim_of(uint64_t main_dim, unsigned space)
{
    return (const uint64_t[]){main_dim, HALF_DIM, TOKEN_DIM}[space];
}

static uint64_t row_of_id(uint64_t id)
{
    return id >> 40;
}

static uint64_t vector_count(unsigned space, uint64_t row, uint32_t stamp)
{
    if (space != TOKEN_SPACE)
        return 1;
    return stamp ? (row + stamp) % (MOST_TOKENS + 1) : 0;
}

static float value_of(unsigned space, uint64_t row, uint32_t stamp, uint64_t place)
{
    uint64_t mixed = (row * 7919 + stamp * 104729ULL + space + place * 31337) * 0x9E3779B97F4A7C15U;
    return (float)((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9U >> 56) - 128;
}

static uint64_t attribute_of(unsigned attribute, uint64_t row, uint32_t stamp)
{
    return ~(row << 32 | stamp) - attribute;
}

cgrt_error *model_index_create(cgrt_context *context, uint64_t dim, cgrt_placement placement,
                               cgrt_index **index)
{
    cgrt_space_config spaces[SPACES];
    for (unsigned i = 0; i < SPACES; i++) {
        cgrt_space_config_init(&spaces[i], sizeof *spaces);
        spaces[i].name = space_names[i];
        spaces[i].dim = dim_of(dim, i);
        spaces[i].placement = placement;
    }
    spaces[MAIN_SPACE].metric = CGRT_METRIC_DOT;
    spaces[HALF_SPACE].storage = CGRT_DTYPE_F16;
    spaces[TOKEN_SPACE].flags = CGRT_SPACE_TOKENS;
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    schema.spaces = spaces;
    schema.space_count = SPACES;
    schema.attributes = attribute_names;
    schema.attribute_count = ATTRIBUTES;
    return cgrt_index_create_with_schema(context, &schema, index);
}

cgrt_index *model_index(const rig *r, uint64_t dim, cgrt_placement placement)
{
    cgrt_index *index = NULL;
    MUST(model_index_create(r->context, dim, placement, &index));
    return index;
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
        c.ids[i] = model_id(first + i * step);
    return c;
}

change random_change(const model *m, uint64_t first, uint64_t end, uint64_t most, uint32_t stamp,
                     uint64_t *seed)
{
    change c = {.mode = random_next(seed) % 4, .flags = random_next(seed) % 4, .stamp = stamp};
    bool adds = c.mode == CGRT_WRITE_ADD || c.mode == CGRT_WRITE_UPSERT;
    if (c.mode != CGRT_WRITE_REMOVE) {
        c.spaces = random_next(seed) % 3 ? random_next(seed) & ALL_SPACES : 0;
        c.spaces |= adds ? 1 << MAIN_SPACE | 1 << HALF_SPACE : 0;
        c.attributes = random_next(seed) & ALL_ATTRIBUTES;
    }
    bool takes_any = c.mode == CGRT_WRITE_UPSERT || (!adds && c.flags & CGRT_WRITE_IGNORE_MISSING);
    uint64_t wanted = 1 + random_next(seed) % most;
    // A prime step visits each row once.
    for (uint64_t i = 0, start = random_next(seed) % MODEL_ROWS;
         i < end - first && c.count < wanted; i++) {
        uint64_t row = first + (start + i * 419) % (end - first);
        if (takes_any || m->rows[row].present != adds)
            c.ids[c.count++] = model_id(row);
    }
    return c;
}

static void describe_space(described_change *d, const change *c, unsigned space, uint64_t dim)
{
    // Padded, and for tokens, not from the start.
    uint64_t ld = dim + c->stamp % 2;
    uint64_t next = d->offsets[0] = space == TOKEN_SPACE ? 2 : 0;
    float *vectors = d->vectors[space] =
        test_alloc((next + c->count * (next ? MOST_TOKENS : 1) + 1) * ld, sizeof *vectors);
    for (uint64_t i = 0; i < c->count; i++) {
        uint64_t row = row_of_id(c->ids[i]);
        for (uint64_t v = 0; v < vector_count(space, row, c->stamp); v++, next++)
            for (uint64_t k = 0; k < dim; k++)
                vectors[next * ld + k] = value_of(space, row, c->stamp, v * dim + k);
        d->offsets[i + 1] = next;
    }
    cgrt_space_rows *rows = &d->spaces[d->desc.space_count++];
    cgrt_space_rows_init(rows, sizeof *rows);
    rows->space = space_names[space];
    rows->values = vectors;
    rows->ld = ld;
    rows->token_offsets = space == TOKEN_SPACE ? d->offsets : NULL;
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
    for (unsigned space = 0; space < SPACES; space++)
        if (c->spaces >> space & 1)
            describe_space(d, c, space, dim_of(dim, space));
    for (unsigned a = 0; a < ATTRIBUTES; a++) {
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
    for (unsigned space = 0; space < SPACES; space++)
        free(d->vectors[space]);
    free(d);
}

uint64_t model_apply(model *m, const change *c)
{
    uint64_t changed = 0;
    for (uint64_t i = 0; i < c->count; i++) {
        uint64_t number = row_of_id(c->ids[i]);
        model_row *row = &m->rows[number];
        if (!row->present && (c->mode == CGRT_WRITE_REPLACE || c->mode == CGRT_WRITE_REMOVE))
            continue;
        changed++;
        if (c->mode == CGRT_WRITE_REMOVE)
            *row = (model_row){.present = false};
        else
            row->present = true;
        for (unsigned space = 0; space < SPACES; space++)
            if (c->spaces >> space & 1)
                row->stamps[space] = c->stamp;
        for (unsigned a = 0; a < ATTRIBUTES; a++)
            if (c->attributes >> a & 1)
                row->attributes[a] = attribute_of(a, number, c->stamp);
    }
    if (c->flags & CGRT_WRITE_SET_MARK)
        m->mark = c->stamp;
    return changed;
}

void change_both(model *m, cgrt_index *index, cgrt_stream *stream, const change *c)
{
    described_change *d = describe_change(c, m->dim);
    uint64_t changed = UINT64_MAX;
    MUST(cgrt_index_write(index, stream, &d->desc, &changed));
    if (changed != model_apply(m, c))
        ok(false, "a write counts the rows that it changed");
    described_change_free(d);
}

// The query has three ones.
float model_score(const model *m, uint64_t row)
{
    uint32_t stamp = m->rows[row].stamps[MAIN_SPACE];
    if (!m->rows[row].present)
        return -INFINITY;
    return value_of(MAIN_SPACE, row, stamp, 0) + value_of(MAIN_SPACE, row, stamp, 1) +
           value_of(MAIN_SPACE, row, stamp, m->dim - 1);
}

static void search_best_rows(cgrt_index *index, cgrt_stream *stream, uint64_t dim, uint64_t k,
                             float *scores)
{
    float *query = test_alloc(dim, sizeof *query);
    query[0] = query[1] = query[dim - 1] = 1;
    cgrt_space_queries queries;
    cgrt_space_queries_init(&queries, sizeof queries);
    queries.space = space_names[MAIN_SPACE];
    queries.values = query;
    cgrt_query_desc desc;
    cgrt_query_desc_init(&desc, sizeof desc);
    desc.query_count = desc.space_count = 1;
    desc.spaces = &queries;
    desc.k = k;
    uint64_t ids[MODEL_ROWS];
    float found[MODEL_ROWS];
    uint64_t count = 0;
    MUST(cgrt_index_query(index, stream, &desc, ids, found, &count));
    MUST(cgrt_stream_synchronize(stream));
    for (uint64_t row = 0; row < MODEL_ROWS; row++)
        scores[row] = -INFINITY;
    for (uint64_t i = 0; i < count; i++) {
        float *score = &scores[row_of_id(ids[i]) % MODEL_ROWS];
        *score = isinf(*score) ? found[i] : NAN;
    }
    free(query);
}

void search_all_rows(cgrt_index *index, cgrt_stream *stream, uint64_t dim, float *scores)
{
    search_best_rows(index, stream, dim, MODEL_ROWS, scores);
}

// A small k makes the search rely on the codes.
static bool search_matches(const model *m, cgrt_index *index, cgrt_stream *stream, uint64_t k)
{
    float scores[MODEL_ROWS];
    float wanted[MODEL_ROWS];
    search_best_rows(index, stream, m->dim, k, scores);
    for (uint64_t row = 0; row < MODEL_ROWS; row++)
        wanted[row] = model_score(m, row);
    for (uint64_t row = 0; row < MODEL_ROWS; row++) {
        uint64_t better = 0;
        for (uint64_t other = 0; other < MODEL_ROWS; other++)
            better += wanted[other] > wanted[row] || (wanted[other] == wanted[row] && other < row);
        if (scores[row] != (better < k ? wanted[row] : -INFINITY)) {
            difference = "the hits";
            return false;
        }
    }
    return true;
}

static bool space_matches(const model *m, cgrt_index *index, cgrt_stream *stream, unsigned space,
                          uint64_t count, const uint64_t *ids)
{
    uint64_t dim = dim_of(m->dim, space);
    uint64_t room = space == TOKEN_SPACE ? count * MOST_TOKENS : count;
    uint64_t offsets[MODEL_ROWS + 1];
    float *got = test_alloc(room * dim + 1, sizeof *got);
    MUST(space == TOKEN_SPACE ? cgrt_index_get_tokens(index, stream, space_names[space], count, ids,
                                                      room, got, offsets)
                              : cgrt_index_get_vectors(index, stream, space_names[space], count,
                                                       ids, got, CGRT_AUTO));
    bool right = true;
    for (uint64_t i = 0, next = 0; i < count && right; i++) {
        uint64_t row = row_of_id(ids[i]);
        uint32_t stamp = m->rows[row].stamps[space];
        uint64_t vectors = vector_count(space, row, stamp);
        for (uint64_t k = 0; k < vectors * dim; k++)
            right &= got[next * dim + k] == value_of(space, row, stamp, k);
        next += vectors;
        right &= space != TOKEN_SPACE || offsets[i + 1] == next;
        if (!right)
            difference = space_names[space];
    }
    free(got);
    return right;
}

bool index_is(const model *m, cgrt_index *index, cgrt_stream *stream)
{
    uint64_t ids[MODEL_ROWS];
    uint64_t count = 0;
    uint64_t mark = 0;
    MUST(cgrt_index_list_ids(index, stream, MODEL_ROWS, ids, &count));
    MUST(cgrt_index_get_mark(index, &mark));
    uint64_t listed = 0;
    bool right = mark == m->mark;
    for (uint64_t row = 0; row < MODEL_ROWS; row++) {
        bool found = false;
        MUST(cgrt_index_contains(index, model_id(row), &found));
        right &= found == m->rows[row].present &&
                 (!found || (listed < count && ids[listed++] == model_id(row)));
    }
    if (!right || listed != count) {
        difference = "the ids or the mark";
        return false;
    }
    for (unsigned a = 0; a < ATTRIBUTES; a++) {
        uint64_t values[MODEL_ROWS];
        MUST(cgrt_index_get_attribute(index, stream, attribute_names[a], count, ids, values));
        for (uint64_t i = 0; i < count; i++)
            right &= values[i] == m->rows[row_of_id(ids[i])].attributes[a];
    }
    if (!right)
        difference = "the attributes";
    for (unsigned space = 0; space < SPACES; space++)
        right &= space_matches(m, index, stream, space, count, ids);
    return right && search_matches(m, index, stream, MODEL_ROWS) &&
           search_matches(m, index, stream, 3);
}

bool index_matches(const model *m, cgrt_index *index, cgrt_stream *stream)
{
    bool same = index_is(m, index, stream);
    if (!same)
        note("the index differs from the model in: %s", difference);
    return same;
}

cgrt_index_usage usage_of(cgrt_index *index)
{
    cgrt_index_usage usage;
    cgrt_index_usage_init(&usage, sizeof usage);
    MUST(cgrt_index_get_usage(index, &usage));
    return usage;
}

uint64_t bytes_of(cgrt_index *index)
{
    cgrt_index_usage usage = usage_of(index);
    return usage.device_bytes + usage.host_bytes;
}

void *save_to_memory(cgrt_index *index, cgrt_stream *stream, uint64_t *bytes)
{
    cgrt_save_desc desc;
    cgrt_save_desc_init(&desc, sizeof desc);
    // Writers may make it grow in between.
    for (;;) {
        MUST(cgrt_index_save_to(index, stream, &desc, bytes));
        if (*bytes <= desc.capacity)
            return desc.memory;
        free(desc.memory);
        desc.capacity = *bytes + *bytes / 4;
        desc.memory = test_alloc(desc.capacity, 1);
    }
}

cgrt_load_desc load_desc_of(const void *memory, uint64_t bytes)
{
    cgrt_load_desc desc;
    cgrt_load_desc_init(&desc, sizeof desc);
    desc.memory = memory;
    desc.bytes = bytes;
    return desc;
}
