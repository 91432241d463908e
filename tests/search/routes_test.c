// A GPU's searches that need no codes. Each must agree with float64, and to the bit with a search
// in steps.
#include "support/corpus.h"
#include "support/distortions.h"
#include "support/question.h"

#include <math.h>
#include <stdlib.h>

typedef enum route { FEW_ROWS, ALL_KEYS, STEPS } route;

typedef struct shape {
    route route;
    uint64_t rows;
    uint64_t dim;
    uint64_t queries;
    uint64_t k;
} shape;

// Of every result so far.
static uint64_t digest;

static void add_to_digest(const void *data, uint64_t bytes)
{
    for (uint64_t i = 0; i < bytes; i++)
        digest = (digest ^ ((const uint8_t *)data)[i]) * 0x100000001B3;
}

static cgrt_search_profile profile_of(const model *m, const cgrt_search_profile *before)
{
    return search_profile(&(corpus){.r = m->r, .index = m->index}, before);
}

// Steps give few rows a phase whose threshold is only a bound, so they read more than they score.
static bool took(route wanted, cgrt_search_profile seen, uint64_t lists)
{
    if (wanted == STEPS)
        return seen.rows_read < seen.rows_searched;
    if (wanted == FEW_ROWS)
        return seen.product_queries == lists && seen.rows_kept == seen.rows_in_float64;
    return seen.direct_queries == lists && seen.rows_in_float64 == seen.rows_searched;
}

static cgrt_search_profile add_search_to_digest(const model *m, const question *q)
{
    const uint64_t hits = q->desc.query_count * q->desc.k;
    uint64_t *ids = test_alloc(hits, sizeof *ids);
    float *scores = test_alloc(hits, sizeof *scores);
    const cgrt_search_profile before = profile_of(m, NULL);
    MUST(cgrt_index_query(m->index, m->r->stream, &q->desc, ids, scores, NULL));
    const cgrt_search_profile seen = profile_of(m, &before);
    add_to_digest(ids, hits * sizeof *ids);
    for (uint64_t i = 0; i < hits; i++)
        add_to_digest(isnan(scores[i]) ? &(float){NAN} : &scores[i], sizeof *scores);
    free(scores);
    free(ids);
    return seen;
}

static bool search_takes(const model *m, const question *q, route wanted, uint64_t groups)
{
    const cgrt_search_profile seen = add_search_to_digest(m, q);
    if (m->r->forced)
        return true;
    if (took(wanted, seen, groups * q->desc.query_count))
        return top_k_is_right(m, q);
    note_profile(seen);
    return false;
}

// The products of two columns cancel, and leave sums that depend on their order.
static void cancel(const model *m, float *values, uint64_t row)
{
    const bool is_row = values == m->stored[0].values + row * m->spaces[0].dim;
    values[3] = is_row ? 60000 : 1e9F;
    values[41] = is_row ? 60000 : -1e9F;
}

static const distortion cancelling = {"that cancel", cancel};

static bool is_right(const rig *r, shape s, uint64_t variety, const distortion *kind)
{
    static const cgrt_dtype storages[] = {CGRT_DTYPE_F32, CGRT_DTYPE_F16, CGRT_DTYPE_BF16};
    const cgrt_space_config space =
        space_of("", s.dim, variety % 3, storages[kind ? 0 : variety / 2 % 3], 0);
    model m = model_new(r, &space, 1, s.rows, 0, !kind && variety % 4 == 3);
    distort(&m, kind, m.stored[0].values, m.rows);
    model_write(&m, 0, m.rows);
    model_remove_every(&m, 5, 13);
    question q;
    question_init(&q, s.queries, s.k);
    question_add_space(&q, &m, 0, 1, 0);
    distort(&m, kind, q.asked[0].values, s.queries);
    bool right = search_takes(&m, &q, s.route, 1);
    question_add_condition(&q, 0, CGRT_NOT_EQUAL, 3);
    right &= search_takes(&m, &q, s.route, 1);
    // The model has no answer for this, but the steps do.
    q.asked[0].values[0] = NAN;
    add_search_to_digest(&m, &q);
    if (!right)
        note("%u x best %u of %u rows of %u, variety %u", (unsigned)s.queries, (unsigned)s.k,
             (unsigned)s.rows, (unsigned)s.dim, (unsigned)variety);
    question_free(&q);
    model_free(&m);
    return right;
}

static bool shapes_are_right(const rig *r)
{
    static const shape shapes[] = {{FEW_ROWS, 1024, 128, 20000, 1}, {FEW_ROWS, 300, 389, 17000, 3},
                                   {FEW_ROWS, 2500, 72, 9000, 16},  {FEW_ROWS, 4100, 53, 3100, 2},
                                   {ALL_KEYS, 7, 3, 3000, 20},      {ALL_KEYS, 900, 1101, 70, 300},
                                   {ALL_KEYS, 333, 5003, 41, 150},  {ALL_KEYS, 200, 4100, 2, 150},
                                   {ALL_KEYS, 3001, 64, 700, 100},  {ALL_KEYS, 9000, 40, 3, 5000},
                                   {ALL_KEYS, 60000, 16, 2, 200},   {ALL_KEYS, 50000, 16, 2, 2000},
                                   {STEPS, 600000, 8, 3, 9000}};
    bool right = true;
    for (uint64_t i = 0; i < COUNT(shapes); i++)
        for (uint64_t variety = i; variety < i + (is_quick() || shapes[i].route == STEPS ? 1 : 4);
             variety++)
            right &= is_right(r, shapes[i], variety, NULL);
    return right;
}

static bool awkward_rows_are_right(const rig *r)
{
    bool right = true;
    for (uint64_t i = 0; i < UINT64_C(3) * (DISTORTIONS + 1); i += is_quick() ? 4 : 1) {
        const distortion *kind = i / 3 < DISTORTIONS ? &distortions[i / 3] : &cancelling;
        if (!is_right(r, (shape){FEW_ROWS, 700, 136, 9000, 2}, i, kind) ||
            !is_right(r, (shape){ALL_KEYS, 700, 136, 90, 150}, i, kind)) {
            note("with vectors %s", kind->name);
            right = false;
        }
    }
    return right;
}

static bool scores_agree(const model *m, const question *q)
{
    enum { LISTED = 333 };
    uint64_t ids[LISTED];
    for (uint64_t i = 0; i < LISTED; i++)
        ids[i] = i % 50 < 33 && i < 100 ? UINT64_MAX : corpus_id(i * 7 % m->rows);
    float *scores = test_alloc(q->desc.query_count * LISTED, sizeof *scores);
    MUST(cgrt_index_score(m->index, m->r->stream, &q->desc, LISTED, ids, scores));
    add_to_digest(scores, q->desc.query_count * LISTED * sizeof *scores);
    free(scores);
    return scores_are_right(m, q, LISTED, ids);
}

static bool spaces_are_right(const rig *r, const cgrt_space_config *spaces, uint64_t count,
                             uint64_t rows)
{
    model m = model_new(r, spaces, count, rows, 0, false);
    model_write(&m, 0, m.rows);
    bool right = true;
    for (uint64_t queries = 1; queries < 100; queries *= 7) {
        question q;
        question_init(&q, queries, 10);
        for (uint64_t i = 0; i < count; i++)
            question_add_space(&q, &m, i, 1.5 / (double)(1 + i * i), 0);
        right &= search_takes(&m, &q, ALL_KEYS, 1) && scores_agree(&m, &q);
        q.desc.combination = CGRT_COMBINE_RANKS;
        q.desc.depth = q.desc.k = 2000 / queries;
        right &= search_takes(&m, &q, ALL_KEYS, count);
        question_free(&q);
    }
    model_free(&m);
    return right;
}

// Warps share a long space's columns, and each take a short one. With few rows, blocks share them.
static bool several_spaces_are_right(const rig *r)
{
    const cgrt_space_config spaces[] = {space_of("c", 520, CGRT_METRIC_L2, CGRT_DTYPE_BF16, 0),
                                        space_of("a", 130, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0),
                                        space_of("b", 33, CGRT_METRIC_DOT, CGRT_DTYPE_F16, 0),
                                        space_of("d", 9, CGRT_METRIC_L2, CGRT_DTYPE_F32, 0),
                                        space_of("e", 64, CGRT_METRIC_COSINE, CGRT_DTYPE_BF16, 0),
                                        space_of("f", 50, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0)};
    return spaces_are_right(r, spaces, 3, 3000) && spaces_are_right(r, spaces + 1, 5, 3000) &&
           spaces_are_right(r, spaces, 6, 400);
}

// The device sorts them: several lists to a run, several runs to a list, and in several passes.
static bool many_hits_are_right(const rig *r, uint64_t rows, uint64_t queries, bool ties)
{
    const cgrt_space_config space = space_of("", 12, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0);
    model m = model_new(r, &space, 1, rows, 0, ties);
    model_write(&m, 0, rows);
    question q;
    question_init(&q, queries, 10);
    question_add_space(&q, &m, 0, 1, 0);
    q.desc.flags = CGRT_QUERY_THRESHOLD;
    const bool right = range_is_right(&m, &q);
    question_free(&q);
    model_free(&m);
    return right;
}

static bool (*current)(const rig *r);

static void run_in_steps(const rig *r)
{
    current(r);
}

static void test(const rig *r, bool (*check)(const rig *r), const char *what)
{
    digest = 0;
    ok(check(r), "%s: the hits are right, and by the route that is meant", what);
    const uint64_t first = digest;
    digest = 0;
    current = check;
    with_stepped_searches(r, run_in_steps);
    ok(digest == first, "%s: a search in steps gives the same bits", what);
}

static void run(rig *r)
{
    test(r, shapes_are_right, "any shape");
    test(r, awkward_rows_are_right, "awkward vectors");
    test(r, several_spaces_are_right, "sums, ranks and scores");
    ok(many_hits_are_right(r, 70, 900, false) && many_hits_are_right(r, 9000, 40, true) &&
           many_hits_are_right(r, 200000, 3, false) && many_hits_are_right(r, 600000, 2, true),
       "ranges with many hits are in order");
}

int main(void)
{
    on_gpu(run);
    return tap_done();
}
