// Transactions on an index with several spaces, tokens and attributes, against a model.
#include "support/changes.h"
#include "support/corpus.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { NARROW = 21, WIDE = 4099 };

static void test_random_changes(const rig *r, uint64_t dim, cgrt_placement placement, int rounds)
{
    model m = three_space_model(r, dim, placement);
    uint64_t seed = dim + placement;
    bool right = index_matches(&m, m.index, r->stream);
    for (int round = 1; round <= rounds && right; round++) {
        const change c =
            random_change(&m, 0, MODEL_ROWS, round % 3 ? MODEL_ROWS : 4, (uint32_t)round, &seed);
        change_both(&m, &c);
        if (round % 17 == 0)
            MUST(cgrt_index_optimize(m.index, r->stream));
        right = index_matches(&m, m.index, r->stream);
    }
    ok(right, "seeded writes of every kind match the model, with %s rows on the %s",
       dim == WIDE ? "wide" : "narrow", placement ? "host" : "device");
    model_free(&m);
}

typedef struct trial {
    const rig *r;
    cgrt_index *index;
    change c;
    described_change *d;
    uint64_t refused_row;
} trial;

static cgrt_write_desc *begin_trial(trial *t, cgrt_write_mode mode, uint64_t first)
{
    t->c = change_of(mode, first, 5, 1, 2);
    t->d = describe_change(&t->c, NARROW);
    t->d->desc.refused_row = &t->refused_row;
    return &t->d->desc;
}

static cgrt_error *end_trial(trial *t)
{
    cgrt_error *error = cgrt_index_write(t->index, t->r->stream, &t->d->desc, NULL);
    described_change_free(t->d);
    return error;
}

static bool stop(uint64_t done, uint64_t total, void *user_data)
{
    (void)user_data;
    return done < total;
}

static bool write_again(uint64_t done, uint64_t total, void *argument)
{
    const trial *t = argument;
    return done < total ||
           !is_invalid(cgrt_index_remove(t->index, t->r->stream, 0, NULL), "must not write");
}

static void test_refused_rows(trial *t)
{
    begin_trial(t, CGRT_WRITE_REPLACE, 7);
    cgrt_error *error = end_trial(t);
    bool right = cgrt_error_get_native_code(error) == ENOENT &&
                 is_invalid(error, "(row 3) is not in the index") && t->refused_row == 3;
    begin_trial(t, CGRT_WRITE_UPSERT, 7);
    t->c.ids[4] = t->c.ids[3];
    right &= is_invalid(end_trial(t), "(row 4) is listed twice") && t->refused_row == 4;
    begin_trial(t, CGRT_WRITE_REPLACE, 0)->space_count = 0;
    t->c.ids[2] = t->c.ids[0];
    right &= is_invalid(end_trial(t), "(row 2) is listed twice");
    begin_trial(t, CGRT_WRITE_UPSERT, 7)->space_count = 1;
    right &= is_invalid(end_trial(t), "(row 3) is new, so it needs a vector in space \"half\"");
    ok(right, "a missing, repeated or incomplete id is refused, and its row is told");

    begin_trial(t, CGRT_WRITE_UPSERT, 7);
    t->d->vectors[HALF_SPACE][13] = 1e5F;
    right = is_invalid(end_trial(t), "65504, the largest that fp16 stores, in space \"half\"") &&
            t->refused_row == 1;
    begin_trial(t, CGRT_WRITE_UPSERT, 7);
    t->d->vectors[TOKEN_SPACE][(t->d->offsets[2] + 1) * 100] = NAN;
    right &= is_invalid(end_trial(t), "token 1 of row 2") && t->refused_row == 2;
    begin_trial(t, CGRT_WRITE_UPSERT, 7);
    t->d->offsets[1] = 5000;
    right &= is_invalid(end_trial(t), "a row has 0 to 4096 tokens") && t->refused_row == 0;
    begin_trial(t, CGRT_WRITE_UPSERT, 7);
    t->d->vectors[MAIN_SPACE][0] = 1.00001e18F;
    right &= is_invalid(end_trial(t), "longer than 1e18");
    ok(right, "so is a bad vector, token or offset");
}

static void test_refused_descriptors(trial *t)
{
    begin_trial(t, CGRT_WRITE_UPSERT, 0);
    t->d->spaces[1].space = "other";
    bool right = is_invalid(end_trial(t), "no space \"other\"; it has \"main\", \"half\", \"tok");
    begin_trial(t, CGRT_WRITE_UPSERT, 0);
    t->d->attributes[1].attribute = "session";
    right &= is_invalid(end_trial(t), "\"session\" is given twice");
    begin_trial(t, CGRT_WRITE_UPSERT, 0);
    t->d->spaces[TOKEN_SPACE].token_offsets = NULL;
    right &= is_invalid(end_trial(t), "needs token_offsets");
    begin_trial(t, CGRT_WRITE_UPSERT, 0);
    t->d->spaces[1].struct_size = 0;
    right &= is_invalid(end_trial(t), "spaces[1] has another struct_size");
    begin_trial(t, CGRT_WRITE_UPSERT, 0)->mode = CGRT_WRITE_REMOVE;
    right &= is_invalid(end_trial(t), "a removal takes no vectors");
    begin_trial(t, CGRT_WRITE_UPSERT, 0)->mode = 6;
    right &= is_invalid(end_trial(t), "mode is 6") && t->refused_row == UINT64_MAX;
    float vector[NARROW] = {0};
    right &= is_invalid(cgrt_index_add(t->index, t->r->stream, 1, t->c.ids, vector, CGRT_AUTO),
                        "no space is named");
    right &= is_invalid(
        cgrt_index_get_vectors(t->index, t->r->stream, "tokens", 1, t->c.ids, vector, CGRT_AUTO),
        "use cgrt_index_get_tokens");
    ok(right, "a descriptor that does not fit the schema is refused");

    begin_trial(t, CGRT_WRITE_UPSERT, 7)->progress = stop;
    right = fails_with(end_trial(t), CGRT_ERROR_CANCELLED, "stopped");
    begin_trial(t, CGRT_WRITE_UPSERT, 7)->progress = write_again;
    t->d->desc.user_data = t;
    ok(fails_with(end_trial(t), CGRT_ERROR_CANCELLED, "stopped") && right,
       "a progress hook can stop a write, and cannot start another");
}

static void test_refusals(const rig *r)
{
    model m = three_space_model(r, NARROW, CGRT_PLACEMENT_DEVICE);
    trial t = {.r = r, .index = m.index};
    const change first = change_of(CGRT_WRITE_ADD, 0, 10, 1, 1);
    change_both(&m, &first);
    test_refused_rows(&t);
    test_refused_descriptors(&t);
    ok(index_matches(&m, t.index, r->stream), "and none of them changed anything");

    uint64_t count = 0;
    uint64_t offsets[11];
    MUST(cgrt_index_list_ids(t.index, r->stream, 9, NULL, &count));
    MUST(cgrt_index_get_tokens(t.index, r->stream, "tokens", 10, first.ids, 0, NULL, offsets));
    ok(count == 10 && offsets[10] == 27, "with too little room, a list only tells its size");
    model_free(&m);
}

static void test_schemas(const rig *r)
{
    model m = three_space_model(r, NARROW, CGRT_PLACEMENT_HOST);
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    MUST(cgrt_index_get_schema(m.index, &schema));
    ok(schema.space_count == SPACES && strcmp(schema.spaces[1].name, "half") == 0 &&
           schema.spaces[1].storage == CGRT_DTYPE_F16 && schema.spaces[2].placement &&
           schema.attribute_count == MODEL_ATTRIBUTES && strcmp(schema.attributes[1], "time") == 0,
       "an index tells its schema");

    cgrt_index *made = NULL;
    cgrt_space_config spaces[] = {schema.spaces[0], schema.spaces[0]};
    char long_name[CGRT_INDEX_MAX_NAME + 2] = "";
    memset(long_name, 'n', CGRT_INDEX_MAX_NAME + 1);
    schema.spaces = spaces;
    schema.space_count = 2;
#define REFUSED(text) is_invalid(cgrt_index_create_with_schema(r->context, &schema, &made), text)
    bool right = REFUSED("two spaces are named \"main\"");
    spaces[1].name = long_name;
    right &= REFUSED("longer than 63 bytes");
    const char *const unfit[] = {"caf\xE9",  "a\nb",         "\x1B[2J",
                                 "\xC2\x9B", "\xED\xA0\x80", "\xC0\xAF"};
    for (size_t i = 0; i < COUNT(unfit); i++) {
        spaces[1].name = unfit[i];
        right &= REFUSED("space 1 is not UTF-8, or has a control character");
    }
    spaces[1].name = "caf\xC3\xA9 \xF0\x9F\x99\x82";
    MUST(cgrt_index_create_with_schema(r->context, &schema, &made));
    cgrt_index_destroy(made);
    schema.attributes = (const char *const[]){"a", "b\t"};
    right &= REFUSED("attribute 1 is not UTF-8");
    schema.space_count = 33;
    right &= REFUSED("1 to 32 spaces");
    schema.space_count = 1;
    schema.attributes = (const char *const[]){"a", ""};
    ok(REFUSED("attribute 1 has no name") && right, "a schema past a limit is refused");
    model_free(&m);
}

static void test_merging(const rig *r)
{
    model m = three_space_model(r, NARROW, CGRT_PLACEMENT_DEVICE);
    model other = three_space_model(r, NARROW, CGRT_PLACEMENT_HOST);
    model wider = three_space_model(r, NARROW + 1, CGRT_PLACEMENT_DEVICE);
    cgrt_index *index = m.index;
    cgrt_index *source = other.index;
    MUST(cgrt_index_merge(index, r->stream, source, CGRT_WRITE_ADD));
    change c = change_of(CGRT_WRITE_ADD, 0, 100, 2, 1);
    change_both(&m, &c);
    c = change_of(CGRT_WRITE_UPSERT, 0, 100, 3, 2);
    change_both(&other, &c);
    ok(is_invalid(cgrt_index_merge(index, r->stream, source, CGRT_WRITE_ADD), "already") &&
           is_invalid(cgrt_index_merge(index, r->stream, wider.index, CGRT_WRITE_ADD),
                      "has dimension 21, but 22 in the source") &&
           index_matches(&m, index, r->stream),
       "a merge of shared ids or of another schema changes nothing");
    MUST(cgrt_index_merge(index, r->stream, source, CGRT_WRITE_UPSERT));
    MUST(cgrt_index_merge(index, r->stream, index, CGRT_WRITE_UPSERT));
    c.flags = 0;
    change_model(&m, &c);
    ok(index_matches(&m, index, r->stream) && index_matches(&other, source, r->stream),
       "a merge brings every space and attribute, and keeps the mark");
    model_free(&m);
    model_free(&other);
    model_free(&wider);
}

// New ids take a quicker way than others, and one larger than any before it a quicker one still.
static void test_long_runs_of_ids(const rig *r)
{
    enum { ROWS = 3000, HELD = 50000 };
    corpus c = corpus_new(r, CGRT_METRIC_L2, CGRT_DTYPE_F32, ROWS, 1, 0);
    MUST(cgrt_index_add(c.index, r->stream, 1, (uint64_t[]){HELD}, c.values, 1));
    uint64_t ids[ROWS];
    for (uint64_t i = 0; i < ROWS; i++)
        ids[i] = HELD - ROWS + 1 + 2 * i;
    const struct {
        uint64_t id;
        const char *text;
    } faults[] = {
        {HELD, "already"}, {UINT64_MAX, "no hit"}, {ids[9], "twice"}, {ids[2046], "twice"}};
    bool refused = true;
    for (size_t i = 0; i < COUNT(faults); i++)
        for (uint64_t row = 2047; row <= 2050; row++) {
            const uint64_t own = ids[row];
            ids[row] = faults[i].id;
            refused &= is_invalid(cgrt_index_add(c.index, r->stream, ROWS, ids, c.values, 1),
                                  faults[i].text);
            ids[row] = own;
        }
    ok(refused, "a bad id is found anywhere among thousands of new ones");
    ids[1700] = HELD;
    const cgrt_space_rows rows = {sizeof rows, .values = c.values, .ld = 1};
    const cgrt_write_desc upsert = {sizeof upsert, ROWS, ids, &rows, 1, .mode = CGRT_WRITE_UPSERT};
    MUST(cgrt_index_write(c.index, r->stream, &upsert, NULL));
    float stored[ROWS];
    MUST(cgrt_index_get_vectors(c.index, r->stream, NULL, ROWS, ids, stored, 1));
    cgrt_index_info info = {.struct_size = sizeof info};
    MUST(cgrt_index_get_info(c.index, &info));
    bool is_stored = info.count == ROWS && info.next_id == ids[ROWS - 1] + 1;
    for (uint64_t i = 0; i < ROWS; i++)
        is_stored &= stored[i] == c.values[i];
    ok(is_stored, "and so is one that is to be replaced");
    corpus_free(&c);
}

static void run(rig *r)
{
    for (cgrt_placement placement = 0; placement <= r->gpu; placement++) {
        test_random_changes(r, NARROW, placement, is_quick() ? 60 : 300);
        test_random_changes(r, WIDE, placement, is_quick() ? 10 : 40);
    }
    test_refusals(r);
    test_schemas(r);
    test_merging(r);
    test_long_runs_of_ids(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
