// Spaces that few rows or none have a vector in, and stored queries that cross spaces.
#include "support/question.h"

enum { CAUSE, EFFECT, NARROW, WORDS, DIM = 12, ROWS = 1500, K = 5 };

// In `EFFECT` alone and with `CAUSE`, from the vectors in `source`.
static bool all_ways_are_right(model *m, const char *source)
{
    const uint64_t ids[] = {corpus_id(0), corpus_id(1), corpus_id(ROWS - 1)};
    question q;
    question_init(&q, COUNT(ids), K);
    q.desc.threshold = -1e9F;
    bool right = true;
    for (uint64_t space = EFFECT + 1; space-- > 0;) {
        question_add_space(&q, m, space, 1, STORED);
        q.parts[0].from_space = source;
        right &= graph_is_right(m, &q);
        q.desc.query_ids = ids;
        right &= top_k_is_right(m, &q) && range_is_right(m, &q) &&
                 scores_are_right(m, &q, COUNT(ids), ids);
        q.desc.flags = CGRT_QUERY_EACH_SPACE;
        right &= scores_are_right(m, &q, COUNT(ids), ids);
        q.desc.flags = 0;
        q.desc.combination = CGRT_COMBINE_RANKS;
        right &= top_k_is_right(m, &q);
        q.desc.combination = CGRT_COMBINE_AUTO;
        q.desc.query_ids = NULL;
    }
    return right;
}

static void test_presence(model *m)
{
    static const uint64_t steps[] = {ROWS + 1, ROWS, 1};
    static const char *const holders[] = {"no row", "one row", "every row"};
    for (size_t i = 0; i < COUNT(steps); i++) {
        for (uint64_t row = 0; row < ROWS; row++)
            m->has_vector[EFFECT][row] = (row + 1) % steps[i] == 0;
        model_write(m, 0, ROWS);
        ok(all_ways_are_right(m, NULL) && all_ways_are_right(m, "cause"),
           "a space in which %s has a vector is searched by its own vectors and by another's",
           holders[i]);
    }
}

static cgrt_error *query_into(const model *m, const question *q, uint64_t *ids)
{
    return cgrt_index_query(m->index, m->r->stream, &q->desc, ids, (void *)(ids + K), NULL);
}

static void test_refusals(model *m)
{
    const rig *r = m->r;
    uint64_t *block = take(r->pool, r->stream, 2 * sizeof(uint64_t[K]) + sizeof(float[DIM]));
    question q;
    question_init(&q, 1, K);
    question_add_space(&q, m, EFFECT, 1, STORED);
    q.parts[0].values = block + 2 * (size_t)K;
    cgrt_graph *graph = NULL;
    MUST(cgrt_graph_begin(r->stream));
    ok(is_invalid(query_into(m, &q, block), "optional"),
       "an optional space cannot be captured, even while every row has a vector");
    MUST(cgrt_graph_end(r->stream, &graph));
    cgrt_graph_destroy(graph);

    q.desc.flags = CGRT_QUERY_EACH_SPACE;
    ok(is_invalid(query_into(m, &q, block), "for scoring"), "only scoring gives each space's");
    q.desc.flags = 0;
    q.parts[0].from_space = "cause";
    ok(is_invalid(query_into(m, &q, block), "not stored"), "from_space needs stored queries");
    q.parts[0].values = NULL;
    q.desc.query_ids = (const uint64_t[]){corpus_id(0)};
    q.parts[0].from_space = "narrow";
    bool refused = is_invalid(query_into(m, &q, block), "\"narrow\" has dim 11");
    q.parts[0].from_space = "words";
    refused &= is_invalid(query_into(m, &q, block), "\"words\" holds");
    q.parts[0].from_space = "colour";
    ok(refused && is_invalid(query_into(m, &q, block), "\"colour\""),
       "a source of another dim or kind, or an unknown one, is refused by name");
    MUST(cgrt_pool_free(r->pool, r->stream, block));
}

static void test_token_source(model *m)
{
    model_add_space(m,
                    space_of("phrases", DIM, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_TOKENS));
    question q;
    question_init(&q, 1, K);
    question_add_space(&q, m, WORDS, 1, STORED);
    q.parts[0].from_space = "phrases";
    q.desc.query_ids = (const uint64_t[]){corpus_id(0)};
    ok(top_k_is_right(m, &q), "a stored query takes its tokens from the space that it names");
}

static void run(rig *r)
{
    const cgrt_space_config spaces[] = {
        space_of("cause", DIM, CGRT_METRIC_COSINE, CGRT_DTYPE_F16, 0),
        space_of("effect", DIM, CGRT_METRIC_L2, CGRT_DTYPE_F32, CGRT_SPACE_OPTIONAL),
        space_of("narrow", DIM - 1, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0),
        space_of("words", DIM, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_TOKENS)};
    model m = model_new(r, spaces, COUNT(spaces), ROWS, 2, false);
    test_presence(&m);
    test_refusals(&m);
    test_token_source(&m);
    model_free(&m);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
