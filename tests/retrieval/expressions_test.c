// Nested and typed conditions, at their limits and where the random trials seldom go.
#include "support/question.h"

#include <math.h>
#include <stdlib.h>

enum { SESSION, TIME, BALANCE, RATING, QUERIES = 70, K = 5 };

static void ask(question *q, model *m, uint64_t queries)
{
    question_free(q);
    question_init(q, queries, K);
    question_add_space(q, m, 0, 1, 0);
}

static cgrt_condition *add(question *q, uint64_t attribute, cgrt_comparison comparison,
                           uint64_t value)
{
    question_add_condition(q, attribute, comparison, value);
    return &q->conditions[q->desc.condition_count - 1];
}

static bool is_refused(const model *m, const question *q, const char *text)
{
    uint64_t ids[K];
    float scores[K];
    uint64_t count = 77;
    cgrt_query_desc filter = q->desc;
    filter.query_count = 0;
    return is_invalid(cgrt_index_query(m->index, m->r->stream, &q->desc, ids, scores, NULL),
                      text) &&
           is_invalid(cgrt_index_select(m->index, m->r->stream, &filter, 0, NULL, &count), text) &&
           count == 77;
}

static void test_refusals(model *m, question *q)
{
    ask(q, m, 1);
    cgrt_condition *junction = question_add_junction(q, CGRT_OR, UINT64_MAX);
    add(q, SESSION, CGRT_EQUAL, 3);
    ok(is_refused(m, q, "but 1 follow it"), "a junction needs all its expressions");
    junction->value = 1;
    junction->attribute = "session";
    ok(is_refused(m, q, "takes no attribute"), "it names no attribute");
    junction->attribute = NULL;
    junction->flags = 2;
    ok(is_refused(m, q, "CGRT_CONDITION_NOT"), "an unknown flag is refused");

    ask(q, m, 1);
    while (q->desc.condition_count <= CGRT_SEARCH_MAX_CONDITIONS)
        add(q, SESSION, CGRT_LESS, 9);
    ok(is_refused(m, q, "the most is 32"), "so is one comparison too many");

    const uint64_t values[] = {bits_of_double(1), bits_of_double(NAN)};
    ask(q, m, 1);
    cgrt_condition *rating = add(q, RATING, CGRT_LESS, values[1]);
    bool refused = is_refused(m, q, "\"rating\" is compared with NaN");
    *rating = (cgrt_condition){sizeof *rating, "rating", 0, values, 2, .comparison = CGRT_IN};
    refused &= is_refused(m, q, "NaN");
    ask(q, m, 2);
    add(q, RATING, CGRT_LESS, 0)->query_values = values;
    ok(refused &&
           is_invalid(cgrt_index_query(m->index, m->r->stream, &q->desc, NULL, NULL, NULL), "NaN"),
       "NaN is refused, alone, in a list, and as one query's value");

    const cgrt_write_desc removal = {sizeof removal, .mode = CGRT_WRITE_REMOVE, .filter = &q->desc};
    q->desc.query_count = 0;
    refused = is_invalid(cgrt_index_write(m->index, m->r->stream, &removal, NULL), "each query");
    ask(q, m, 1);
    refused &= is_invalid(cgrt_index_write(m->index, m->r->stream, &removal, NULL), "no queries");
    ask(q, m, 0);
    q->desc.flags = CGRT_QUERY_THRESHOLD;
    ok(refused && is_invalid(cgrt_index_write(m->index, m->r->stream, &removal, NULL), "threshold"),
       "a filter that removes rows takes no queries or threshold");
    ask(q, m, 1);
    add(q, RATING, CGRT_ANY_BITS, 1);
    ok(is_refused(m, q, "no bits"), "a float64 has no bits to test");
}

// Every junction has a comparison and the next junction, in one order or the other.
static void test_deepest(model *m, question *q, bool leans_left)
{
    uint64_t balances[QUERIES];
    for (uint64_t i = 0; i < QUERIES; i++)
        balances[i] = i % 21 - 10;
    ask(q, m, QUERIES);
    question_add_junction(q, CGRT_AND, 1)->flags = CGRT_CONDITION_NOT;
    for (uint64_t i = 1; leans_left && i < CGRT_SEARCH_MAX_CONDITIONS; i++)
        question_add_junction(q, CGRT_AND + i % 2, 2);
    for (uint64_t i = 1; i <= CGRT_SEARCH_MAX_CONDITIONS; i++) {
        if (!leans_left && i < CGRT_SEARCH_MAX_CONDITIONS)
            question_add_junction(q, CGRT_AND + i % 2, 2);
        add(q, BALANCE, i % 2 == leans_left ? CGRT_NOT_EQUAL : CGRT_EQUAL, i * 5 % 23 - 11);
    }
    bool right = selection_is_right(m, q) && top_k_is_right(m, q);
    q->conditions[MOST_CONDITIONS - 1].query_values = balances;
    right &= top_k_is_right(m, q);
    q->desc.query_count = 2;
    ok(right && top_k_is_right(m, q), "%u entries nest to the %s, shared and for each query",
       (unsigned)q->desc.condition_count, leans_left ? "left" : "right");
}

// Each query's own value, in each comparison, and with a second test on the same or another column.
static void test_own_ranges(model *m, question *q)
{
    uint64_t values[2][QUERIES];
    uint64_t *ids = test_alloc(QUERIES * m->rows, sizeof *ids);
    float *scores = test_alloc(QUERIES * m->rows, sizeof *scores);
    uint64_t counts[QUERIES];
    bool right = true;
    for (uint64_t round = 0; round < 24; round++) {
        ask(q, m, QUERIES);
        q->desc.k = m->rows;
        for (uint64_t test = 0; test <= round / 12; test++) {
            const uint64_t attribute = below(m, MODEL_MOST_ATTRIBUTES);
            for (uint64_t i = 0; i < QUERIES; i++)
                values[test][i] = random_attribute(m, attribute);
            add(q, attribute, (round + test * below(m, 6)) % CGRT_IN, 0)->query_values =
                values[test];
        }
        MUST(cgrt_index_query(m->index, m->r->stream, &q->desc, ids, scores, counts));
        MUST(cgrt_stream_synchronize(m->r->stream));
        for (uint64_t i = 0; right && i < QUERIES; i++)
            right = hits_are_right(m, q, i, ids + i * m->rows, scores + i * m->rows, counts[i]);
    }
    ok(right, "each of %d queries gets just the rows of its own range", QUERIES);
    free(scores);
    free(ids);
}

static void test_long_list(model *m, question *q)
{
    enum { LISTED = 50000 };
    uint64_t *ratings = test_alloc(LISTED, sizeof *ratings);
    uint64_t sessions[QUERIES];
    for (uint64_t i = 0; i < LISTED; i++)
        ratings[i] = bits_of_double(-(double)i / 2);
    for (uint64_t i = 0; i < QUERIES; i++)
        sessions[i] = i % 10;
    ask(q, m, QUERIES);
    question_add_junction(q, CGRT_OR, 2);
    cgrt_condition *listed = add(q, RATING, CGRT_IN, 0);
    listed->values = ratings;
    listed->value_count = LISTED;
    cgrt_condition *own = add(q, SESSION, CGRT_EQUAL, 3);
    const bool shared = selection_is_right(m, q);
    own->query_values = sessions;
    ok(shared && top_k_is_right(m, q),
       "a long list of floats, in which minus zero is zero, joins a test for each query");
    free(ratings);
}

static void test_too_little_room(model *m, question *q)
{
    uint64_t ids[2] = {7, 7};
    uint64_t count = 0;
    ask(q, m, 0);
    add(q, SESSION, CGRT_LESS, 5);
    MUST(cgrt_index_select(m->index, m->r->stream, &q->desc, COUNT(ids), ids, &count));
    ok(count > COUNT(ids) && ids[0] == 7, "ids that do not all fit are only counted");
}

static void run(rig *r)
{
    const cgrt_space_config space = space_of("text", 8, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0);
    model m = model_new(r, &space, 1, 700, 0, false);
    model_add_attribute(&m);
    model_add_attribute(&m);
    question q = {0};
    ask(&q, &m, 1);
    add(&q, RATING, CGRT_LESS, 0);
    ok(selection_is_right(&m, &q), "an empty index lists nothing");
    model_redraw(&m, 0, m.rows);
    model_write(&m, 0, m.rows);
    model_remove_every(&m, 2, 9);
    test_refusals(&m, &q);
    test_deepest(&m, &q, true);
    test_deepest(&m, &q, false);
    test_own_ranges(&m, &q);
    test_long_list(&m, &q);
    test_too_little_room(&m, &q);
    question_free(&q);
    model_free(&m);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
