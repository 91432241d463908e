// Sparse spaces against the float64 model, as their postings are built, go stale and are built
// again. Random queries of every kind are in retrieval_test.
#include "support/trial.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { TERMS, HASHED, TILE_ROWS = 4096 };

static model two_spaces(const rig *r, uint64_t rows, uint64_t most_tokens, bool ties,
                        cgrt_placement placement)
{
    cgrt_space_config spaces[] = {
        space_of("terms", 30522, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_SPARSE),
        space_of("hashed", CGRT_INDEX_MAX_SPARSE_DIM, CGRT_METRIC_COSINE, CGRT_DTYPE_F32,
                 CGRT_SPACE_SPARSE)};
    spaces[TERMS].placement = placement;
    return model_new(r, spaces, COUNT(spaces), rows, most_tokens, ties);
}

static bool searches_are_right(model *m, uint64_t queries, uint64_t most_tokens)
{
    bool right = true;
    for (uint64_t space = 0; space < m->space_count; space++) {
        trial t = {0};
        question_init(&t.q, queries, PICK(m, 1, 10, 1000, 5000));
        question_add_space(&t.q, m, space, 1, most_tokens);
        right &= top_k_is_right(m, &t.q);
        trial_add_filters(m, &t, below(m, 2));
        right &= top_k_is_right(m, &t.q);
        trial_free(&t);
    }
    return right;
}

static void remove_rows(model *m, uint64_t first, uint64_t count)
{
    uint64_t *ids = test_alloc(count + 1, sizeof *ids);
    for (uint64_t i = 0; i < count; i++)
        ids[i] = corpus_id(first + i);
    const cgrt_write_desc desc = {sizeof desc, count, ids, .mode = CGRT_WRITE_REMOVE,
                                  .flags = CGRT_WRITE_IGNORE_MISSING};
    MUST(cgrt_index_write(m->index, m->r->stream, &desc, NULL));
    model_apply(m, &desc);
    free(ids);
}

// The rows get the terms of others in one space, so their lengths change, and keep the other space.
static void borrow_terms(model *m, uint64_t first, uint64_t count)
{
    const uint64_t space = below(m, m->space_count);
    const vector_list lent = random_vectors(m, space, count, 2);
    uint64_t *ids = test_alloc(count + 1, sizeof *ids);
    for (uint64_t i = 0; i < count; i++)
        ids[i] = corpus_id(first + i);
    const cgrt_space_rows rows = {sizeof rows, m->spaces[space].name, lent.values,
                                  CGRT_AUTO,   lent.offsets,          .terms = lent.terms};
    const cgrt_write_desc desc = {sizeof desc,
                                  count,
                                  ids,
                                  &rows,
                                  1,
                                  .mode = below(m, 2) ? CGRT_WRITE_UPSERT : CGRT_WRITE_REPLACE,
                                  .flags = CGRT_WRITE_IGNORE_MISSING};
    MUST(cgrt_index_write(m->index, m->r->stream, &desc, NULL));
    model_apply(m, &desc);
    vector_list_free(lent);
    free(ids);
}

static void change_at_random(model *m)
{
    const uint64_t count = PICK(m, 1, 1, 40, 255, 256, 700, m->rows / 2);
    const uint64_t first = below(m, m->rows - count);
    const uint64_t kind = below(m, 8);
    if (kind < 3) {
        model_redraw(m, first, count);
        model_write(m, first, count);
    } else if (kind < 5) {
        borrow_terms(m, first, count);
    } else if (kind < 7) {
        remove_rows(m, first, count);
    } else {
        MUST(cgrt_index_optimize(m->index, m->r->stream));
    }
}

static void test_life(rig *r, bool ties, cgrt_placement placement, uint64_t steps)
{
    model m = two_spaces(r, 2 * TILE_ROWS + 900 + ties, 2, ties, placement);
    model_write(&m, 0, m.rows - 700);
    bool right = searches_are_right(&m, 3, 2);
    for (uint64_t step = 0; step < steps && right; step++) {
        change_at_random(&m);
        right = searches_are_right(&m, PICK(&m, 1, 1, 3, 20), 2);
    }
    const char *kind = ties ? "ties, on the host" : "normal weights";
    ok(right && index_matches(&m, m.index, r->stream), "%s: right after each of %u random writes",
       kind, (unsigned)steps);
    model_save_and_load(&m);
    ok(index_matches(&m, m.index, r->stream) && searches_are_right(&m, 2, 2),
       "%s: right when saved and loaded", kind);
    model_free(&m);
}

// Of the first query, for the rows from 0 on.
static float *scores_of(cgrt_index *index, const rig *r, const question *q, uint64_t count,
                        uint64_t at_once)
{
    float *scores = test_alloc(count, sizeof *scores);
    uint64_t *ids = test_alloc(count, sizeof *ids);
    for (uint64_t row = 0; row < count; row++)
        ids[row] = corpus_id(row);
    for (uint64_t row = 0; row < count; row += at_once)
        MUST(cgrt_index_score(index, r->stream, &q->desc, at_once, ids + row, scores + row));
    MUST(cgrt_stream_synchronize(r->stream));
    free(ids);
    return scores;
}

static bool same_bits(float *a, float *b, uint64_t count)
{
    uint64_t matched = 0;
    for (uint64_t i = 0; i < count; i++)
        matched += a[i] != 0;
    const bool same = memcmp((void *)a, (void *)b, count * sizeof *a) == 0 && matched > count / 2;
    free(a);
    free(b);
    return same;
}

// Weights that span many powers of two, and cancel, show any change in the order of a sum.
static void test_bits_do_not_depend_on_the_plan(rig *r)
{
    enum { ROWS = 5000 };
    model m = two_spaces(r, ROWS, 12, true, CGRT_PLACEMENT_DEVICE);
    for (uint64_t space = 0; space < m.space_count; space++)
        for (uint64_t i = 0; i < m.stored[space].offsets[ROWS]; i++)
            m.stored[space].values[i] *= below(&m, 2) ? 0x1p50F : 1e-3F * (float)(i % 1000);
    model_write(&m, 0, ROWS);
    for (uint64_t space = 0; space < m.space_count; space++) {
        question q;
        question_init(&q, 1, 1);
        question_add_space(&q, &m, space, 1, 150);
        ok(same_bits(scores_of(m.index, r, &q, ROWS, ROWS), scores_of(m.index, r, &q, ROWS, 50),
                     ROWS),
           "%s: postings and whole rows give the same bits", m.spaces[space].name);
        question_free(&q);
    }
    model_free(&m);
}

static void test_snapshot_keeps_its_postings(rig *r)
{
    enum { ROWS = TILE_ROWS + 500 };
    model m = two_spaces(r, ROWS, 4, false, CGRT_PLACEMENT_DEVICE);
    model_write(&m, 0, ROWS);
    question q;
    question_init(&q, 1, 1);
    question_add_space(&q, &m, TERMS, 1, 8);
    float *before = scores_of(m.index, r, &q, ROWS, ROWS);
    cgrt_index *snapshot = NULL;
    MUST(cgrt_index_snapshot(m.index, &snapshot));
    uint64_t held[6];
    for (size_t i = 0; i < COUNT(held); i++) {
        model_redraw(&m, 0, ROWS);
        model_write(&m, 0, ROWS);
        held[i] = usage_of(m.index).device_bytes;
    }
    ok(same_bits(before, scores_of(snapshot, r, &q, ROWS, ROWS), ROWS) &&
           searches_are_right(&m, 1, 4),
       "a snapshot keeps its scores while every row is rewritten");
    ok(held[5] < held[1] * 3 / 2, "and holds no postings but its own");
    cgrt_index_destroy(snapshot);
    question_free(&q);
    model_free(&m);
}

typedef struct rewriting {
    model m;
    atomic_bool stops;
    _Atomic uint64_t writes;
} rewriting;

// Rows move to other slots and tiles, with the terms that they had.
static void *keep_rewriting(void *argument)
{
    rewriting *w = argument;
    for (; !w->stops; w->writes++)
        model_write(&w->m, below(&w->m, w->m.rows - 150), 150);
    return NULL;
}

static void test_searches_beside_writes(rig *r)
{
    enum { ROWS = TILE_ROWS + 500, WRITES = 60 };
    rig writing = *r;
    writing.stream = role_stream(r, CGRT_ROLE_GENERAL);
    rewriting w = {.m = two_spaces(&writing, ROWS, 4, false, CGRT_PLACEMENT_DEVICE)};
    model_write(&w.m, 0, ROWS);
    cgrt_index *index = w.m.index;
    question q;
    question_init(&q, 1, 1);
    question_add_space(&q, &w.m, TERMS, 1, 8);
    float *before = scores_of(index, r, &q, ROWS, ROWS);
    pthread_t writer;
    MUST_SYSTEM(pthread_create(&writer, NULL, keep_rewriting, &w) == 0);
    bool right = true;
    for (int searches = 0; w.writes < WRITES || searches < WRITES; searches++) {
        float *now = scores_of(index, r, &q, ROWS, ROWS);
        right &= memcmp((void *)now, (void *)before, ROWS * sizeof *now) == 0;
        free(now);
    }
    w.stops = true;
    pthread_join(writer, NULL);
    ok(same_bits(before, scores_of(index, r, &q, ROWS, ROWS), ROWS) && right,
       "no score changes while another thread rewrites the rows");
    question_free(&q);
    model_free(&w.m);
    cgrt_stream_destroy(writing.stream);
}

static void test_merge_and_growth(rig *r)
{
    enum { ROWS = TILE_ROWS + 100 };
    model m = two_spaces(r, ROWS, 2, false, CGRT_PLACEMENT_DEVICE);
    model other = two_spaces(r, 1, 0, false, CGRT_PLACEMENT_HOST);
    model_write(&m, 0, ROWS);
    model_remove_every(&m, 2, 5);
    MUST(cgrt_index_merge(other.index, r->stream, m.index, CGRT_WRITE_ADD));
    ok(index_matches(&m, other.index, r->stream), "a merge brings every term");
    model_free(&other);

    model_add_space(&m,
                    space_of("late", 70000, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_SPARSE));
    bool right = searches_are_right(&m, 1, 2);
    for (int i = 0; i < 12; i++)
        borrow_terms(&m, below(&m, ROWS - 200), 200);
    right &= m.stored[2].offsets[ROWS] > 0 && searches_are_right(&m, 2, 2);
    ok(right && index_matches(&m, m.index, r->stream),
       "a sparse space is added to an index with rows");
    model_free(&m);
}

// More terms than a block has threads, more queries than a job holds, and more steps than its
// table.
static void test_long_rows_and_queries(rig *r)
{
    const cgrt_space_config space =
        space_of("terms", 200, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, CGRT_SPACE_SPARSE);
    model full = model_new(r, &space, 1, TILE_ROWS, 22, false);
    model_write(&full, 0, full.rows);
    ok(searches_are_right(&full, 1, 25), "a query of every term finds rows that are nearly dense");
    model_free(&full);
    model m = two_spaces(r, 600, 80, false, CGRT_PLACEMENT_DEVICE);
    model_write(&m, 0, m.rows);
    ok(searches_are_right(&m, 2, 140), "queries of 1,120 terms find rows of 640");
    ok(searches_are_right(&m, 4200, 1), "4,200 queries are one call");
    model_free(&m);
}

static void test_many_tiles(rig *r)
{
    model m = two_spaces(r, (uint64_t)40 * TILE_ROWS, 1, false, CGRT_PLACEMENT_DEVICE);
    model_write(&m, 0, m.rows);
    ok(searches_are_right(&m, 2, 2), "more tiles than one transaction builds");
    const uint64_t full = usage_of(m.index).device_bytes;
    remove_rows(&m, 100, m.rows - 200);
    MUST(cgrt_index_optimize(m.index, r->stream));
    ok(searches_are_right(&m, 2, 2) && usage_of(m.index).device_bytes < full / 20,
       "removing them gives their memory back");
    model_free(&m);
}

static void run(rig *r)
{
    test_life(r, false, CGRT_PLACEMENT_DEVICE, is_quick() ? 8 : 60);
    test_life(r, true, CGRT_PLACEMENT_HOST, is_quick() ? 4 : 30);
    test_bits_do_not_depend_on_the_plan(r);
    test_snapshot_keeps_its_postings(r);
    test_searches_beside_writes(r);
    test_merge_and_growth(r);
    test_long_rows_and_queries(r);
    if (!is_quick())
        test_many_tiles(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
