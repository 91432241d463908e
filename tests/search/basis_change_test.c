// Searches that were captured, or are running, while a space gains, changes or loses its basis.
#include "bases.h"

#include <stdatomic.h>
#include <stdlib.h>

// So many rows earn a basis by themselves.
enum { K = 10, DIM = 384, ROWS = 20000 };

static const recipe stages[] = {{TAPERING, 0, 1}, {TAPERING, 1, 1}, {CLUSTERS, 0, 1},
                                {CLUSTERS, 1, 1}, {ROUND, 0, 1},    {LOW_RANK, 0, 1}};

typedef struct captured {
    question q;
    cgrt_graph *graph;
    // On the device.
    float *queries;
    uint64_t *ids;
    float *scores;
} captured;

static void capture(captured *c, model *m, uint64_t count)
{
    const rig *r = m->r;
    question_init(&c->q, count, K);
    question_add_space(&c->q, m, 0, 1, 0);
    c->queries = take(r->pool, r->stream, count * DIM * sizeof *c->queries);
    c->ids = take(r->pool, r->stream, count * K * sizeof *c->ids);
    c->scores = take(r->pool, r->stream, count * K * sizeof *c->scores);
    const cgrt_search_desc desc = search_desc(count, K);
    MUST(cgrt_graph_begin(r->stream));
    MUST(cgrt_index_search(m->index, r->stream, &desc, c->queries, c->ids, c->scores, NULL));
    MUST(cgrt_graph_end(r->stream, &c->graph));
}

static void release(captured *c, const rig *r)
{
    cgrt_graph_destroy(c->graph);
    MUST(cgrt_pool_free(r->pool, r->stream, c->queries));
    MUST(cgrt_pool_free(r->pool, r->stream, c->ids));
    MUST(cgrt_pool_free(r->pool, r->stream, c->scores));
    question_free(&c->q);
}

// With new queries, which are like the rows as they are now.
static bool replay_is_right(captured *c, model *m)
{
    cgrt_stream *stream = m->r->stream;
    const uint64_t count = c->q.desc.query_count;
    uint64_t(*ids)[K] = test_alloc(count, sizeof *ids);
    float(*scores)[K] = test_alloc(count, sizeof *scores);
    vector_list_free(c->q.asked[0]);
    c->q.asked[0] = random_vectors(m, 0, count, 0);
    MUST(cgrt_memory_copy(stream, c->queries, c->q.asked[0].values, count * DIM * sizeof(float)));
    MUST(cgrt_graph_launch(c->graph, stream));
    MUST(cgrt_memory_copy(stream, ids, c->ids, count * sizeof *ids));
    MUST(cgrt_memory_copy(stream, scores, c->scores, count * sizeof *scores));
    const uint64_t some = below(m, count);
    const bool right = hits_are_right(m, &c->q, some, ids[some], scores[some], K);
    free(scores);
    free(ids);
    return right;
}

// Searches are captured at each of the first stages, and all are replayed at every later one.
static void test_replays(const rig *r)
{
    static const uint64_t counts[] = {1, 8, 200};
    enum { CAPTURES = 3 * COUNT(counts) };
    const cgrt_space_config space = space_of("text", DIM, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0);
    shaped s = shaped_new(r, &space, stages, 1, ROWS);
    captured all[CAPTURES];
    size_t made = 0;
    write_drawn(&s, 0, 100);
    for (size_t stage = 0; stage < COUNT(stages); stage++) {
        const basis_kind before = kind_of_basis(&s.m, 0);
        for (size_t i = 0; stage == 0 || stage == 1 || stage == 3 ? i < COUNT(counts) : 0; i++)
            capture(&all[made++], &s.m, counts[i]);
        s.recipes[0] = stages[stage];
        write_drawn(&s, 0, s.m.rows);
        bool right = train(&s);
        for (size_t i = 0; right && i < made; i++)
            right = replay_is_right(&all[i], &s.m);
        ok(right, "replays are exact once the space has gone from %s to %s", basis_names[before],
           basis_names[basis_earned(stages[stage].shape)]);
    }
    for (size_t i = 0; i < made; i++)
        release(&all[i], r);
    model_free(&s.m);
}

typedef struct reader {
    // The rows that it may find, which never change.
    model m;
    const atomic_bool *is_over;
    uint64_t query_count;
    atomic_uint searches;
    atomic_bool has_failed;
} reader;

static void *keep_searching(void *argument)
{
    reader *self = argument;
    rig own = *self->m.r;
    MUST(cgrt_stream_create(own.context, CGRT_ROLE_SIMILARITY, &own.stream));
    self->m.r = &own;
    question q;
    question_init(&q, self->query_count, K);
    question_add_space(&q, &self->m, 0, 1, 0);
    question_add_condition(&q, 0, CGRT_LESS, 10);
    for (; !*self->is_over; self->searches++)
        if (!self->has_failed && !top_k_is_right(&self->m, &q))
            self->has_failed = true;
    question_free(&q);
    cgrt_stream_destroy(own.stream);
    self->m.r = NULL;
    return NULL;
}

// A filter keeps the readers to a few rows that stay. The writer replaces all the others in lots,
// so the space is trained while writes go on.
static void test_searches_beside_training(const rig *r)
{
    enum { STAYING = 400, LOTS = 8, READERS = 2 };
    const cgrt_space_config space = space_of("text", DIM, CGRT_METRIC_L2, CGRT_DTYPE_F32, 0);
    const uint64_t lot = ROWS / LOTS;
    shaped s = shaped_new(r, &space, stages, 1, STAYING + LOTS * lot);
    write_drawn(&s, 0, STAYING);
    atomic_bool is_over = false;
    reader readers[READERS];
    pthread_t threads[READERS];
    for (size_t i = 0; i < READERS; i++) {
        readers[i] = (reader){s.m, &is_over, i ? 70 : 1, 0, false};
        readers[i].m.rows = STAYING;
        readers[i].m.reshape = NULL;
        MUST_SYSTEM(pthread_create(&threads[i], NULL, keep_searching, &readers[i]) == 0);
    }
    bool right = true;
    for (size_t stage = 0; stage <= 2; stage += 2) {
        s.recipes[0] = stages[stage];
        for (uint64_t first = STAYING; first < s.m.rows; first += lot) {
            model_redraw(&s.m, first, lot);
            for (uint64_t row = first; row < first + lot; row++)
                s.m.attributes[0][row] = 10;
            model_write(&s.m, first, lot);
        }
        right &= train(&s) && trial_is_right(&s.m, TOP_K, 8, K);
    }
    is_over = true;
    for (size_t i = 0; i < READERS; i++) {
        MUST_SYSTEM(pthread_join(threads[i], NULL) == 0);
        right &= readers[i].searches > 0 && !readers[i].has_failed;
    }
    ok(right, "searches are exact while a writer's rows earn axes, and then centres");
    model_free(&s.m);
}

static void run(rig *r)
{
    if (r->gpu || !is_quick())
        test_replays(r);
    test_searches_beside_training(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
