// A long search tells its progress, and can be stopped; a short one does neither.
#include "support/question.h"

#include <stdlib.h>

typedef struct watcher {
    uint64_t calls;
    uint64_t done;
    bool fell;
    bool stops;
} watcher;

static bool watch(uint64_t done, uint64_t total, void *user_data)
{
    watcher *w = user_data;
    w->fell |= done < w->done || done >= total;
    w->calls++;
    w->done = done;
    return !w->stops;
}

static bool is_stopped(const model *m, question *q)
{
    watcher w = {.stops = true};
    q->desc.user_data = &w;
    uint64_t *ids = test_alloc(q->desc.query_count * q->desc.k, sizeof *ids);
    float *scores = test_alloc(q->desc.query_count * q->desc.k, sizeof *scores);
    bool idle = false;
    const bool stopped =
        fails_with(cgrt_index_query(m->index, m->r->stream, &q->desc, ids, scores, NULL),
                   CGRT_ERROR_CANCELLED, "progress hook");
    MUST(cgrt_stream_query(m->r->stream, &idle));
    free(scores);
    free(ids);
    q->desc.user_data = NULL;
    return stopped && idle && w.calls == 1;
}

static void test_many_queries(const rig *r)
{
    const cgrt_space_config space = space_of("text", 256, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0);
    model m = model_new(r, &space, 1, r->gpu ? 200000 : 8000, 0, false);
    model_write(&m, 0, m.rows);
    question q;
    question_init(&q, 3, 1);
    question_add_space(&q, &m, 0, 1, 0);
    watcher w = {0};
    q.desc.progress = watch;
    q.desc.user_data = &w;
    ok(top_k_is_right(&m, &q) && !w.calls, "a short search never calls its hook");
    question_free(&q);

    question_init(&q, r->gpu ? 150000 : 4500, 1);
    question_add_space(&q, &m, 0, 1, 0);
    q.desc.progress = watch;
    q.desc.user_data = &w;
    ok(top_k_is_right(&m, &q) && w.calls > 1 && w.done && !w.fell,
       "a long one tells a rising number of queries");
    ok(is_stopped(&m, &q), "and can be stopped, which leaves nothing queued");
    question_free(&q);
    model_free(&m);
}

static void test_one_long_query(const rig *r)
{
    const cgrt_space_config space =
        space_of("words", 64, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_TOKENS);
    model m = model_new(r, &space, 1, 600, 128, false);
    model_write(&m, 0, m.rows);
    question q;
    question_init(&q, 1, 3);
    question_add_space(&q, &m, 0, 1, CGRT_INDEX_MAX_TOKENS);
    q.desc.progress = watch;
    ok(is_stopped(&m, &q), "so can a single query of many tokens");
    watcher w = {0};
    q.desc.user_data = &w;
    uint64_t ids[3];
    float scores[3];
    q.desc.flags = CGRT_QUERY_WAIT;
    MUST(cgrt_index_query(m.index, r->stream, &q.desc, ids, scores, NULL));
    bool right = w.calls > 1;
    // Scoring every row takes no slices of rows, if it is done a few at a time.
    for (uint64_t row = 0; row < m.rows; row++) {
        float score = 0;
        const uint64_t id = corpus_id(row);
        MUST(cgrt_index_score(m.index, r->stream, &q.desc, 1, &id, &score));
        right &= id == ids[0] ? score == scores[0] : (id == ids[1] || score <= scores[2]);
    }
    ok(right, "whose slices leave out no row");
    question_free(&q);
    model_free(&m);
}

// One thread, so that a slice is as small as it can be.
static void run(rig *r)
{
    if (is_quick() && !r->gpu) {
        skip("long searches", "CGRT_TEST_QUICK is set");
        return;
    }
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = cgrt_context_get_backend(r->context);
    config.worker_threads = 1;
    rig narrow = *r;
    MUST(cgrt_context_create(&config, &narrow.context));
    narrow.stream = role_stream(&narrow, CGRT_ROLE_SIMILARITY);
    test_many_queries(&narrow);
    if (!r->gpu)
        test_one_long_query(&narrow);
    cgrt_stream_destroy(narrow.stream);
    cgrt_context_destroy(narrow.context);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
