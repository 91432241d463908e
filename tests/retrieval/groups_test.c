// Groups that hide each other, and the ways in which their results come back.
#include "support/question.h"

#include <math.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

enum { SESSION, DIM = 16, K = 10 };

// A group's rows are near copies. Every seventh group is large, and the first is a third of all.
static model clustered_model(const rig *r, uint64_t rows)
{
    const cgrt_space_config spaces[] = {
        space_of("text", DIM, CGRT_METRIC_L2, CGRT_DTYPE_F32, 0),
        space_of("code", DIM, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0)};
    model m = model_new(r, spaces, COUNT(spaces), rows, 0, false);
    for (uint64_t first = 0, group = 0, end = 0; first < rows; first = end, group++) {
        end = first + (!group ? rows / 3 : group % 7 ? 1 + group % 5 : 300);
        for (uint64_t row = first; row < end && row < rows; row++) {
            m.attributes[SESSION][row] = group;
            for (uint64_t i = 0; row > first && i < COUNT(spaces) * DIM; i++) {
                float *values = m.stored[i / DIM].values + i % DIM;
                values[row * DIM] = values[first * DIM] + values[row * DIM] / 100;
            }
        }
    }
    model_write(&m, 0, rows);
    return m;
}

static void ask(question *q, model *m, uint64_t queries, uint64_t spaces)
{
    question_free(q);
    question_init(q, queries, K);
    q->desc.group_by = "session";
    for (uint64_t space = 0; space < spaces; space++) {
        question_add_space(q, m, space, 1, 0);
        memcpy(q->asked[space].values, m->stored[space].values, DIM * sizeof(float));
    }
}

static bool all_are_right(const model *m, const question *q, const uint64_t *ids,
                          const float *scores, const uint64_t *counts)
{
    bool right = true;
    for (uint64_t i = 0; right && i < q->desc.query_count; i++)
        right = hits_are_right(m, q, i, ids + i * q->desc.k, scores + i * q->desc.k, counts[i]);
    return right;
}

static void test_rounds(model *m, question *q)
{
    enum { QUERIES = 40 };
    uint64_t ids[QUERIES * K];
    float scores[QUERIES * K];
    uint64_t counts[QUERIES];
    uint64_t sessions[QUERIES];
    for (uint64_t i = 0; i < QUERIES; i++)
        sessions[i] = i % 3 ? UINT64_MAX : 30 - i / 2;
    ask(q, m, QUERIES, 1);
    question_add_condition(q, SESSION, CGRT_LESS, 0);
    q->conditions[0].query_values = sessions;
    MUST(cgrt_index_query(m->index, m->r->stream, &q->desc, ids, scores, counts));
    ok(all_are_right(m, q, ids, scores, counts) && counts[0] == K,
       "queries with filters of their own get their groups, however many rows hide them");

    ask(q, m, 3, 2);
    q->desc.k = 5000;
    ok(top_k_is_right(m, q), "a k past the number of groups gives them all");
    q->desc.k = K;
    q->desc.combination = CGRT_COMBINE_RANKS;
    q->desc.depth = m->rows / 2;
    ok(top_k_is_right(m, q), "in rank fusion a large group keeps its ranks");
    q->desc.depth = 100;
    ok(top_k_is_right(m, q), "and lists that one group fills give that one");
}

typedef struct results {
    uint64_t ids[2 * K];
    uint64_t counts[2];
    float scores[2 * K];
} results;

static cgrt_error *query_into(const model *m, const question *q, results *found)
{
    return cgrt_index_query(m->index, m->r->stream, &q->desc, found->ids, found->scores,
                            found->counts);
}

static void post(cgrt_error *error, void *done)
{
    MUST(error);
    sem_post(done);
}

static bool stop(uint64_t done, uint64_t total, void *user_data)
{
    (void)user_data;
    return done > total;
}

static void test_results(model *m, question *q)
{
    const rig *r = m->r;
    results found;
    results *on_device = take(r->pool, r->stream, sizeof found);
    ask(q, m, 2, 1);
    MUST(query_into(m, q, on_device));
    MUST(cgrt_memory_copy(r->stream, &found, on_device, sizeof found));
    ok(all_are_right(m, q, found.ids, found.scores, found.counts), "results go to the device");

    cgrt_graph *graph = NULL;
    MUST(cgrt_graph_begin(r->stream));
    q->parts[0].values = NULL;
    q->desc.query_ids = found.ids;
    ok(is_invalid(query_into(m, q, on_device), "groups"), "groups cannot be captured");
    MUST(cgrt_graph_end(r->stream, &graph));
    cgrt_graph_destroy(graph);
    MUST(cgrt_pool_free(r->pool, r->stream, on_device));

    sem_t done;
    sem_init(&done, 0, 0);
    ask(q, m, 2, 1);
    q->asked[0].values[DIM] = NAN;
    q->desc.on_done = post;
    q->desc.user_data = &done;
    MUST(query_into(m, q, &found));
    sem_wait(&done);
    sem_destroy(&done);
    ok(hits_are_right(m, q, 0, found.ids, found.scores, found.counts[0]) && !found.counts[1] &&
           found.ids[K] == UINT64_MAX && isnan(found.scores[2 * K - 1]),
       "a queued call has groups, and a query that is not finite has none");

    ask(q, m, 2, 1);
    q->desc.progress = stop;
    cgrt_error *error = query_into(m, q, &found);
    ok(error && cgrt_error_get_code(error) == CGRT_ERROR_CANCELLED, "a hook stops the rounds");
    cgrt_error_destroy(error);

    cgrt_hits *hits = NULL;
    ok(is_invalid(cgrt_index_range_query(m->index, r->stream, &q->desc, &hits), "group_by"),
       "a range search has no groups");
    q->desc.group_by = "owner";
    ok(is_invalid(query_into(m, q, &found), "\"owner\""), "an unknown attribute is refused");
}

static void run(rig *r)
{
    model m = clustered_model(r, 6000);
    question q = {0};
    test_rounds(&m, &q);
    test_results(&m, &q);
    if (!is_quick()) {
        ask(&q, &m, 4100, 1);
        q.desc.k = 2;
        ok(top_k_is_right(&m, &q), "4100 queries have groups");
    }
    question_free(&q);
    model_free(&m);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
