// Adding spaces and attributes to an index that has rows, and typed attributes.
#include "support/changes.h"
#include "support/question.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NARROW = 21, WIDE = 4099 };

static cgrt_error *grow(const model *m, cgrt_index_schema additions)
{
    additions.struct_size = sizeof additions;
    const cgrt_write_desc desc = {sizeof desc, .mode = CGRT_WRITE_GROW, .additions = &additions};
    return cgrt_index_write(m->index, m->r->stream, &desc, NULL);
}

static cgrt_index_schema schema_of(cgrt_index *index)
{
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    MUST(cgrt_index_get_schema(index, &schema));
    return schema;
}

static model filled_model(const rig *r, uint64_t first, uint64_t count)
{
    model m = three_space_model(r, NARROW, CGRT_PLACEMENT_DEVICE);
    const change c = change_of(CGRT_WRITE_ADD, first, count, 1, 1);
    change_both(&m, &c);
    return m;
}

static bool each_space_searches_right(model *m)
{
    bool right = true;
    for (uint64_t space = 0; space < m->space_count; space++) {
        question q;
        question_init(&q, 2, 5);
        question_add_space(&q, m, space, 1, 3);
        right &= top_k_is_right(m, &q);
        question_free(&q);
    }
    return right;
}

static void test_random_changes(const rig *r, uint64_t dim, cgrt_placement placement, int rounds)
{
    model m = three_space_model(r, dim, placement);
    uint64_t seed = dim + placement;
    bool right = true;
    for (int round = 1; round <= rounds && right; round++) {
        const change c =
            random_change(&m, 0, MODEL_ROWS, round % 3 ? MODEL_ROWS : 4, (uint32_t)round, &seed);
        change_both(&m, &c);
        if (round % 4 == 0)
            grow_both_by(&m, round % 8 / 4, 1);
        if (round % 13 == 0)
            MUST(cgrt_index_optimize(m.index, r->stream));
        if (round % 7 == 0)
            model_save_and_load(&m);
        right = index_matches(&m, m.index, r->stream) && each_space_searches_right(&m);
    }
    ok(right && m.space_count == MOST_SPACES,
       "seeded writes, growth, saves and loads match the model, with %s rows on the %s",
       dim == WIDE ? "wide" : "narrow", placement ? "host" : "device");
    model_free(&m);
}

static bool refuse_commit(uint64_t *mark, void *user_data)
{
    *(uint64_t *)user_data = ++*mark;
    return false;
}

static void test_refusals(const rig *r)
{
    model m = filled_model(r, 0, 20);
    cgrt_space_config space = space_of("new", 4, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0);
    const cgrt_index_schema one_space = {.spaces = &space, .space_count = 1};
    bool right = is_invalid(grow(&m, one_space), "no vector in space \"new\"; make it optional");
    space.flags = CGRT_SPACE_OPTIONAL;
    space.name = "half";
    right &= is_invalid(grow(&m, one_space), "two spaces are named \"half\"");
    space.name = NULL;
    right &= is_invalid(grow(&m, one_space), "needs a name");
    cgrt_index_schema attribute = {.attributes = attribute_names, .attribute_count = 1};
    right &= is_invalid(grow(&m, attribute), "two attributes are named \"session\"");
    attribute.attribute_types = &(cgrt_attribute_type){3};
    right &= is_invalid(grow(&m, attribute), "the type of attribute 0 is 3");
    attribute.attribute_count = UINT64_MAX;
    right &= is_invalid(grow(&m, attribute), "do not fit beside 3 and 2");
    ok(right, "a required, unnamed or repeated space is refused, as is a bad attribute");

    cgrt_space_config room[MOST_SPACES];
    const cgrt_index_schema additions = additions_for(&m, 2, 2, room);
    uint64_t mark = 0;
    cgrt_write_desc desc = {sizeof desc, .additions = &additions};
    right = is_invalid(cgrt_index_write(m.index, r->stream, &desc, NULL), "no other mode");
    desc.mode = CGRT_WRITE_GROW;
    desc.before_commit = refuse_commit;
    desc.user_data = &mark;
    right &= fails_with(cgrt_index_write(m.index, r->stream, &desc, NULL), CGRT_ERROR_CANCELLED,
                        "commit hook");
    ok(right && mark && index_matches(&m, m.index, r->stream),
       "growth that is stopped at its commit changes nothing");
    model_free(&m);
}

static void test_merging(const rig *r)
{
    model old = filled_model(r, 10, 30);
    model m = filled_model(r, 0, 0);
    grow_both_by(&m, 2, 2);
    change c = change_of(CGRT_WRITE_ADD, 0, 20, 1, 2);
    c.spaces = GROWN_SPACES;
    c.attributes = GROWN_ATTRIBUTES;
    change_both(&m, &c);
    MUST(cgrt_index_merge(m.index, r->stream, old.index, CGRT_WRITE_UPSERT));
    c = change_of(CGRT_WRITE_UPSERT, 10, 30, 1, 1);
    c.flags = 0;
    change_model(&m, &c);
    ok(index_matches(&m, m.index, r->stream), "an index from before the growth can be merged in");

    bool right = is_invalid(cgrt_index_merge(old.index, r->stream, m.index, CGRT_WRITE_UPSERT),
                            "the source has 5 and 4");
    MUST(grow(&old, (cgrt_index_schema){.attributes = attribute_names + 2, .attribute_count = 1}));
    right &= is_invalid(cgrt_index_merge(m.index, r->stream, old.index, CGRT_WRITE_UPSERT),
                        "\"balance\" is int64, but uint64 in the source");
    ok(right, "but not one with more, or with another type");
    model_free(&old);
    model_free(&m);
}

static void test_typed_values(const rig *r)
{
    const cgrt_space_config space = space_of("", 3, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0);
    model m = model_new(r, &space, 1, 500, 0, true);
    model_write(&m, 0, m.rows);
    model_add_attribute(&m);
    model_add_attribute(&m);
    model_redraw(&m, 100, 400);
    model_write(&m, 100, 400);
    ok(index_matches(&m, m.index, r->stream),
       "values come back whole, minus zero as zero, and those that were never set as 0");

    const uint64_t ids[] = {corpus_id(0), corpus_id(1)};
    const uint64_t values[] = {bits_of_double(1), bits_of_double(-(double)NAN)};
    const cgrt_attribute_values ratings = {sizeof ratings, "rating", values};
    uint64_t row = 0;
    const cgrt_write_desc desc = {sizeof desc,
                                  2,
                                  ids,
                                  .attributes = &ratings,
                                  .attribute_count = 1,
                                  .mode = CGRT_WRITE_REPLACE,
                                  .refused_row = &row};
    ok(is_invalid(cgrt_index_write(m.index, r->stream, &desc, NULL),
                  "NaN in attribute \"rating\"") &&
           row == 1 && index_matches(&m, m.index, r->stream),
       "a NaN is refused by its row");
    model_free(&m);
}

typedef struct probe {
    float query[NARROW];
    uint64_t ids[3];
    float scores[3];
} probe;

typedef struct reader {
    const model *m;
    probe wanted;
    atomic_bool stops;
    _Atomic uint64_t rounds;
    bool right;
} reader;

static cgrt_error *search(cgrt_index *index, cgrt_stream *stream, probe *p)
{
    const cgrt_search_desc desc = search_desc(1, COUNT(p->ids));
    return cgrt_index_search(index, stream, &desc, p->query, p->ids, p->scores, NULL);
}

// Whatever a schema names can be read at once, from the index or from the same snapshot.
static bool newest_parts_are_empty(cgrt_index *index, cgrt_stream *stream)
{
    const cgrt_index_schema schema = schema_of(index);
    const uint64_t id = corpus_id(7);
    uint64_t value = 0;
    float vector[NARROW];
    const uint64_t last = schema.attribute_count - 1;
    MUST(cgrt_index_get_attribute(index, stream, schema.attributes[last], 1, &id, &value));
    MUST(cgrt_index_get_vectors(index, stream, schema.spaces[schema.space_count - 1].name, 1, &id,
                                vector, CGRT_AUTO));
    return schema.space_count == last && (last == 1 || (!value && isnan(vector[0])));
}

static void *read_on(void *argument)
{
    reader *self = argument;
    cgrt_stream *stream = role_stream(self->m->r, CGRT_ROLE_GENERAL);
    for (; !self->stops; self->rounds++) {
        probe p = self->wanted;
        cgrt_index *index = self->m->index;
        cgrt_index *snapshot = NULL;
        MUST(cgrt_index_snapshot(index, &snapshot));
        MUST(search(index, stream, &p));
        uint64_t bytes = 0;
        void *file = save_to_memory(index, stream, &bytes);
        const cgrt_load_desc load = load_desc_of(file, bytes);
        cgrt_index *loaded = NULL;
        MUST(cgrt_index_load_from(stream, &load, NULL, &loaded));
        self->right &= newest_parts_are_empty(index, stream) &&
                       newest_parts_are_empty(snapshot, stream) &&
                       newest_parts_are_empty(loaded, stream) &&
                       memcmp(p.ids, self->wanted.ids, sizeof p.ids) == 0;
        cgrt_index_destroy(loaded);
        cgrt_index_destroy(snapshot);
        free(file);
    }
    cgrt_stream_destroy(stream);
    return NULL;
}

static cgrt_error *add_numbered(const model *m, uint64_t number)
{
    char name[32];
    snprintf(name, sizeof name, "n%u", (unsigned)number);
    const cgrt_space_config space =
        space_of(name, 1 + number % NARROW, CGRT_METRIC_L2, CGRT_DTYPE_F16, CGRT_SPACE_OPTIONAL);
    return grow(
        m, (cgrt_index_schema){0, &space, 1, &space.name, 1, &(cgrt_attribute_type){number % 3}});
}

static void test_beside_readers(const rig *r)
{
    const cgrt_space_config space = space_of("", NARROW, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0);
    model m = model_new(r, &space, 1, 3000, 0, false);
    model_write(&m, 0, m.rows);
    const cgrt_index_schema first = schema_of(m.index);
    cgrt_index *snapshot = NULL;
    MUST(cgrt_index_snapshot(m.index, &snapshot));

    cgrt_stream *stream = role_stream(r, CGRT_ROLE_GRAPH);
    cgrt_pool *pinned = pool_from(r, pool_config(CGRT_MEMORY_PINNED, 4 * MIB));
    probe *p = take(pinned, NULL, sizeof *p);
    memcpy(p->query, m.stored[0].values, sizeof p->query);
    MUST(search(m.index, stream, p));
    MUST(cgrt_stream_synchronize(stream));
    reader other = {&m, *p, .right = true};
    cgrt_graph *graph = NULL;
    MUST(cgrt_graph_begin(stream));
    MUST(search(m.index, stream, p));
    MUST(cgrt_graph_end(stream, &graph));

    pthread_t thread;
    MUST_SYSTEM(pthread_create(&thread, NULL, read_on, &other) == 0);
    bool replays = true;
    for (uint64_t i = MODEL_ATTRIBUTES; i < CGRT_INDEX_MAX_ATTRIBUTES; i++) {
        for (const uint64_t seen = other.rounds; i % 3 == 0 && other.rounds == seen;)
            sched_yield();
        p->ids[0] = 0;
        MUST(cgrt_graph_launch(graph, stream));
        MUST(add_numbered(&m, i));
        MUST(cgrt_stream_synchronize(stream));
        replays &= memcmp(p->ids, other.wanted.ids, sizeof p->ids) == 0;
    }
    other.stops = true;
    MUST_SYSTEM(pthread_join(thread, NULL) == 0);
    ok(other.right && replays, "searches, gets, saves and a graph each see one schema as it grows");
    ok(is_invalid(add_numbered(&m, 99), "32 and 32 at most"), "it stops at the limit");
    ok(index_matches(&m, snapshot, r->stream) && strcmp(first.attributes[1], "time") == 0 &&
           first.spaces[0].dim == NARROW,
       "an earlier snapshot and an earlier description stay as they were");
    cgrt_index_destroy(snapshot);
    cgrt_graph_destroy(graph);
    MUST(cgrt_pool_free(pinned, NULL, p));
    cgrt_pool_destroy(pinned);
    cgrt_stream_destroy(stream);
    model_free(&m);
}

static void run(rig *r)
{
    for (cgrt_placement placement = 0; placement <= r->gpu; placement++) {
        test_random_changes(r, NARROW, placement, is_quick() ? 20 : 80);
        if (!is_quick())
            test_random_changes(r, WIDE, placement, 24);
    }
    test_refusals(r);
    test_merging(r);
    test_typed_values(r);
    test_beside_readers(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
