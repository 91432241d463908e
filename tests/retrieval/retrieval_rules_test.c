// What the retrieval calls refuse, and how they behave around sets, progress, graphs and memory.
#include "support/question.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { TEXT, PLACE, WORDS, DIM = 24, QUERIES = 2, K = 5 };

static model written_model(const rig *r, uint64_t space_count, uint64_t dim, uint64_t rows)
{
    const cgrt_space_config spaces[] = {
        space_of("text", dim, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0),
        space_of("place", dim, CGRT_METRIC_L2, CGRT_DTYPE_F32, 0),
        space_of("words", dim, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_TOKENS)};
    model m = model_new(r, spaces, space_count, rows, 3, false);
    model_write(&m, 0, rows);
    return m;
}

// Over so many of the spaces, from the first.
static void ask(question *q, model *m, uint64_t space_count)
{
    question_free(q);
    question_init(q, QUERIES, K);
    for (uint64_t space = 0; space < space_count; space++)
        question_add_space(q, m, space, 1, 3);
}

// A search and a range search must both refuse, and leave their outputs alone.
static bool is_refused(const model *m, const question *q, const char *text)
{
    uint64_t ids[QUERIES * K] = {0};
    float scores[QUERIES * K] = {0};
    cgrt_hits *hits = NULL;
    return is_invalid(cgrt_index_query(m->index, m->r->stream, &q->desc, ids, scores, NULL),
                      text) &&
           is_invalid(cgrt_index_range_query(m->index, m->r->stream, &q->desc, &hits), text) &&
           !ids[0] && !hits;
}

static void test_bad_spaces(model *m, question *q)
{
    ask(q, m, 2);
    q->parts[1].space = "colour";
    ok(is_refused(m, q, "\"colour\""), "an unknown space is refused by name");
    q->parts[1].space = "text";
    ok(is_refused(m, q, "\"text\" is given twice"), "so is a space that is given twice");
    q->parts[1].space = NULL;
    ok(is_refused(m, q, "space"), "so is no name, among several spaces");

    ask(q, m, 2);
    q->parts[PLACE].ld = DIM - 1;
    ok(is_refused(m, q, "place"), "queries with too few values are refused, with their space");

    ask(q, m, 2);
    bool refused = true;
    static const double weights[] = {NAN, INFINITY, -1};
    for (size_t i = 0; i < COUNT(weights); i++) {
        q->parts[PLACE].weight = weights[i];
        refused &= is_refused(m, q, "the weight of space \"place\"");
    }
    ok(refused, "a weight that is NaN, infinite or negative is refused");
}

static void test_bad_tokens(model *m, question *q)
{
    static const uint64_t falling[] = {0, 2, 1};
    static const uint64_t too_many[] = {0, 0, CGRT_INDEX_MAX_TOKENS + 1};
    ask(q, m, 3);
    q->parts[WORDS].token_offsets = NULL;
    bool refused = is_refused(m, q, "need token_offsets");
    q->parts[WORDS].token_offsets = falling;
    refused &= is_refused(m, q, "fall at query 1");
    q->parts[WORDS].token_offsets = too_many;
    refused &= is_refused(m, q, "query 1 has 4097 tokens");
    q->parts[TEXT].token_offsets = falling;
    ok(refused && is_refused(m, q, "takes no token_offsets"),
       "token offsets that are missing, falling, too far apart or out of place are refused");
}

static void test_bad_filters(model *m, question *q)
{
    ask(q, m, 1);
    question_add_condition(q, 0, CGRT_EQUAL, 3);
    q->conditions[0].attribute = "owner";
    ok(is_refused(m, q, "\"owner\""), "an unknown attribute is refused by name");
    q->conditions[0].attribute = "session";
    q->conditions[0].comparison = CGRT_OR + 1;
    ok(is_refused(m, q, "no cgrt_comparison"), "so is an unknown comparison");
    q->desc.condition_count = 2 * CGRT_SEARCH_MAX_CONDITIONS + 1;
    ok(is_refused(m, q, "the most is 32"), "so are too many conditions");

    ask(q, m, 1);
    q->desc.flags = CGRT_QUERY_THRESHOLD;
    q->desc.threshold = NAN;
    ok(is_refused(m, q, "threshold is NaN"), "a NaN threshold is refused");
    q->desc.flags = CGRT_QUERY_EXCLUDE_SELF;
    ok(is_refused(m, q, "needs query_ids"), "only a stored row can exclude itself");

    ask(q, m, 1);
    q->desc.exclude_count = 2;
    ok(is_refused(m, q, "exclude_ids"), "a count of ids needs its list");

    ask(q, m, 1);
    cgrt_context *other = context_like(m->r);
    cgrt_stream *stream = NULL;
    MUST(cgrt_stream_get(other, CGRT_ROLE_SIMILARITY, &stream));
    MUST(cgrt_id_set_create(stream, 0, NULL, &q->desc.among_set));
    ok(is_refused(m, q, "another context"), "a set from another context is refused");
    cgrt_id_set_destroy(q->desc.among_set);
    cgrt_stream_destroy(stream);
    cgrt_context_destroy(other);
}

static void test_bad_operations(model *m, question *q)
{
    cgrt_stream *stream = m->r->stream;
    const uint64_t listed[QUERIES] = {corpus_id(0), 77};
    uint64_t ids[QUERIES * K];
    float scores[QUERIES * K];
    cgrt_hits *hits = NULL;
    ask(q, m, 2);
    ok(is_invalid(cgrt_index_score(m->index, stream, &q->desc, 2, listed, scores), "77"),
       "scoring an id that is not there is refused, with the id");
    question_add_condition(q, 0, CGRT_EQUAL, 3);
    ok(is_invalid(cgrt_index_score(m->index, stream, &q->desc, 1, listed, scores), "filter"),
       "scoring takes no filter");
    q->desc.combination = CGRT_COMBINE_RANKS;
    ok(is_invalid(cgrt_index_range_query(m->index, stream, &q->desc, &hits), "rank fusion"),
       "a range search takes no rank fusion");
    q->desc.depth = CGRT_SEARCH_MAX_K + 1;
    const bool too_deep =
        is_invalid(cgrt_index_query(m->index, stream, &q->desc, ids, scores, NULL), "depth is");
    q->desc.rrf_k = NAN;
    ok(too_deep &&
           is_invalid(cgrt_index_query(m->index, stream, &q->desc, ids, scores, NULL), "rrf_k"),
       "rank fusion refuses a depth past the limit, and a NaN constant");

    ask(q, m, 0);
    question_add_space(q, m, TEXT, 1, STORED);
    q->desc.query_ids = listed;
    ok(is_refused(m, q, "77"), "a query by an id that is not there is refused, with the id");
    q->desc.query_ids = NULL;
}

static void test_refusals(const rig *r)
{
    model m = written_model(r, 3, DIM, 50);
    question q = {0};
    test_bad_spaces(&m, &q);
    test_bad_tokens(&m, &q);
    test_bad_filters(&m, &q);
    test_bad_operations(&m, &q);
    ask(&q, &m, 3);
    ok(top_k_is_right(&m, &q), "after all those, a search is right");
    question_free(&q);
    model_free(&m);
}

static void test_set_follows_index(const rig *r)
{
    enum { ROWS = 600 };
    const cgrt_space_config space = space_of("text", DIM, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0);
    model m = model_new(r, &space, 1, ROWS, 0, false);
    uint64_t ids[ROWS / 4];
    for (uint64_t i = 0; i < COUNT(ids); i++)
        ids[i] = corpus_id(4 * i);
    question q = {0};
    ask(&q, &m, 1);
    q.among_set_ids = ids;
    q.among_set_count = COUNT(ids);
    MUST(cgrt_id_set_create(r->stream, COUNT(ids), ids, &q.desc.among_set));
    model_write(&m, 0, ROWS / 2);
    bool right = top_k_is_right(&m, &q);
    model_remove_every(&m, 0, 3);
    model_write(&m, ROWS / 2, ROWS / 2);
    right &= top_k_is_right(&m, &q);
    MUST(cgrt_index_optimize(m.index, r->stream));
    ok(right && top_k_is_right(&m, &q), "a set stays right as rows come, go and move");
    cgrt_id_set_destroy(q.desc.among_set);
    question_free(&q);
    model_free(&m);
}

static uint64_t rows_searched(const model *m)
{
    cgrt_search_profile profile;
    cgrt_search_profile_init(&profile, sizeof profile);
    MUST(cgrt_index_get_search_profile(m->index, m->r->stream, &profile));
    return profile.rows_searched;
}

// Lists that threads share out, and those so short that their ids are looked up, in both forms.
static void test_lists(const rig *r, bool far_off)
{
    const uint64_t rows = is_quick() ? 20000 : 150000;
    model m = written_model(r, 1, 4, rows);
    model_remove_every(&m, 0, rows / 2);
    uint64_t *ids = test_alloc(rows + 1, sizeof *ids);
    for (uint64_t i = 0; i < rows; i++)
        ids[i] = corpus_id(i * 7919 % rows);
    question q = {0};
    bool right = true;
    bool only_those = true;
    for (uint64_t count = rows - 1; count > 0; count /= 5) {
        ids[count] = far_off ? 7 : ids[count - 1];
        uint64_t present = 0;
        for (uint64_t i = 0; i < count; i++)
            present += m.present[row_of_id(ids[i])];
        ask(&q, &m, 1);
        q.desc.among_ids = ids;
        q.desc.among_count = count + 1;
        const uint64_t before = rows_searched(&m);
        right &= top_k_is_right(&m, &q);
        only_those &= rows_searched(&m) - before == QUERIES * present;
        question_add_condition(&q, 0, CGRT_LESS, 5);
        q.desc.exclude_ids = ids + count / 2;
        q.desc.exclude_count = count - count / 2 + 1;
        right &= top_k_is_right(&m, &q);
    }
    ok(right && only_those, "lists of %s ids, of any length, give just their rows to search",
       far_off ? "scattered" : "close");
    question_free(&q);
    free(ids);
    model_free(&m);
}

typedef struct watcher {
    uint64_t calls;
    uint64_t done;
    uint64_t total;
    bool fell;
    bool stops;
} watcher;

static bool watch(uint64_t done, uint64_t total, void *user_data)
{
    watcher *w = user_data;
    w->fell |= done < w->done;
    w->calls++;
    w->done = done;
    w->total = total;
    return !(w->stops && done > 0);
}

static void test_progress(const rig *r)
{
    const uint64_t rows = r->gpu ? 9000 : 1100;
    model m = written_model(r, 1, 8, rows);
    cgrt_query_desc desc;
    cgrt_query_desc_init(&desc, sizeof desc);
    cgrt_hits *hits = NULL;
    watcher w = {.stops = true};
    ok(fails_with(cgrt_index_neighbour_graph(m.index, r->stream, &desc, watch, &w, &hits),
                  CGRT_ERROR_CANCELLED, "progress hook") &&
           !hits && w.done < rows,
       "the progress hook stops a neighbour graph early");
    w = (watcher){0};
    MUST(cgrt_index_neighbour_graph(m.index, r->stream, &desc, watch, &w, &hits));
    ok(w.calls > 2 && !w.fell && w.done == rows && w.total == rows,
       "its progress rises in steps to the number of rows");
    cgrt_hits_destroy(hits);
    model_free(&m);
}

// 1.6 TB of hits.
static void test_too_many_hits(const rig *r)
{
    model m = written_model(r, 1, 1, 1 << 21);
    cgrt_query_desc desc;
    cgrt_query_desc_init(&desc, sizeof desc);
    desc.k = CGRT_SEARCH_MAX_K;
    cgrt_hits *hits = NULL;
    ok(fails_with(cgrt_index_neighbour_graph(m.index, r->stream, &desc, NULL, NULL, &hits),
                  CGRT_ERROR_OUT_OF_MEMORY, "137438953472 hits") &&
           !hits,
       "a result too large for memory is refused at once, with its size");
    model_free(&m);
}

// Every pair is a hit. Counting until they filled the memory would take minutes.
static void test_too_wide_a_range(const rig *r)
{
    model m = written_model(r, 1, 1, 1 << 17);
    question q;
    question_init(&q, 1 << 23, 1);
    question_add_space(&q, &m, 0, 1, 0);
    q.desc.flags = CGRT_QUERY_THRESHOLD;
    q.desc.threshold = -1e9F;
    cgrt_hits *hits = NULL;
    const bool refused = fails_with(cgrt_index_range_query(m.index, r->stream, &q.desc, &hits),
                                    CGRT_ERROR_OUT_OF_MEMORY, "tighten the threshold");
    cgrt_search_profile profile;
    cgrt_search_profile_init(&profile, sizeof profile);
    MUST(cgrt_index_get_search_profile(m.index, r->stream, &profile));
    ok(refused && !hits && profile.rows_searched < 200 * m.rows,
       "a range that cannot fit is refused after a few of its queries");
    question_free(&q);
    model_free(&m);
}

typedef struct outputs {
    uint64_t ids[QUERIES * K];
    float scores[QUERIES * K];
} outputs;

static cgrt_error *query_into(const model *m, const question *q, outputs *found)
{
    return cgrt_index_query(m->index, m->r->stream, &q->desc, found->ids, found->scores, NULL);
}

static void test_capture(const rig *r, cgrt_combination combination)
{
    model m = written_model(r, 2, DIM, 3000);
    question q = {0};
    ask(&q, &m, 2);
    q.desc.combination = combination;
    const uint64_t bytes = sizeof(float) * QUERIES * DIM;
    void *blocks[] = {take(r->pool, r->stream, bytes), take(r->pool, r->stream, bytes),
                      take(r->pool, r->stream, sizeof(outputs))};
    for (uint64_t space = 0; space < 2; space++) {
        MUST(cgrt_memory_copy(r->stream, blocks[space], q.asked[space].values, bytes));
        q.parts[space].values = blocks[space];
    }
    cgrt_graph *graph = NULL;
    MUST(cgrt_graph_begin(r->stream));
    MUST(query_into(&m, &q, blocks[2]));
    question_add_condition(&q, 0, CGRT_EQUAL, 3);
    const bool refused = is_invalid(query_into(&m, &q, blocks[2]), "filter");
    q.desc.condition_count = 0;
    MUST(cgrt_graph_end(r->stream, &graph));

    model_remove_every(&m, 0, 2);
    outputs replayed;
    outputs direct;
    MUST(cgrt_graph_launch(graph, r->stream));
    MUST(cgrt_memory_copy(r->stream, &replayed, blocks[2], sizeof replayed));
    MUST(query_into(&m, &q, &direct));
    MUST(cgrt_stream_synchronize(r->stream));
    ok(refused && top_k_is_right(&m, &q) && !memcmp(replayed.ids, direct.ids, sizeof direct.ids),
       "%s replays on the index as it is then, and a filter cannot be captured",
       combination == CGRT_COMBINE_SUM ? "a weighted sum" : "rank fusion");
    cgrt_graph_destroy(graph);
    for (size_t i = 0; i < COUNT(blocks); i++)
        MUST(cgrt_pool_free(r->pool, r->stream, blocks[i]));
    question_free(&q);
    model_free(&m);
}

static void test_faulty_part(const rig *r)
{
    model m = written_model(r, 2, DIM, 3000);
    question q = {0};
    ask(&q, &m, 2);
    q.asked[TEXT].values[DIM] = NAN;
    outputs found;
    MUST(query_into(&m, &q, &found));
    MUST(cgrt_stream_synchronize(r->stream));
    ok(hits_are_right(&m, &q, 0, found.ids, found.scores, K) && found.ids[K] == UINT64_MAX &&
           isnan(found.scores[K]),
       "a NaN in one space of a sum leaves that query no hits");
    question_free(&q);
    model_free(&m);
}

static void run(rig *r)
{
    test_refusals(r);
    test_set_follows_index(r);
    test_lists(r, false);
    test_lists(r, true);
    test_progress(r);
    test_faulty_part(r);
    test_capture(r, CGRT_COMBINE_SUM);
    test_capture(r, CGRT_COMBINE_RANKS);
    if (!is_quick())
        test_too_many_hits(r);
    test_too_wide_a_range(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
