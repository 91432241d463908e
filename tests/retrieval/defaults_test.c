// What a search does when its caller says nothing, or says that a space does not matter.
#include "search/sets.h"
#include "support/question.h"

#include <stdlib.h>
#include <string.h>

enum { TEXT, PLACE, WORDS, DIM = 16, QUERIES = 20, K = 10 };

typedef struct answer {
    uint64_t ids[QUERIES][K];
    float scores[QUERIES][K];
} answer;

// With a k below K, the lists lie end to end.
static answer answer_to(const model *m, const question *q)
{
    answer got = {0};
    MUST(cgrt_index_query(m->index, m->r->stream, &q->desc, got.ids[0], got.scores[0], NULL));
    MUST(cgrt_stream_synchronize(m->r->stream));
    return got;
}

static bool are_same(const answer *a, const answer *b)
{
    bool same = true;
    for (uint64_t i = 0; i < (uint64_t)QUERIES * K; i++)
        same &= a->ids[i / K][i % K] == b->ids[i / K][i % K] &&
                a->scores[i / K][i % K] == b->scores[i / K][i % K];
    return same;
}

static void test_default_depth(model *m)
{
    question q;
    question_init(&q, QUERIES, K);
    question_add_space(&q, m, TEXT, 1, 0);
    question_add_space(&q, m, PLACE, 1, 0);
    q.desc.combination = CGRT_COMBINE_RANKS;
    const answer ten = answer_to(m, &q);
    bool same = top_k_is_right(m, &q);
    q.desc.k = 1;
    const answer one = answer_to(m, &q);
    for (uint64_t i = 0; i < QUERIES; i++)
        same &= one.ids[i / K][i % K] == ten.ids[i][0];
    ok(same, "by default, rank fusion's best hit does not depend on k");
    question_free(&q);
}

static void test_off_spaces(model *m)
{
    for (cgrt_combination way = CGRT_COMBINE_AUTO; way <= CGRT_COMBINE_RANKS; way++) {
        question q;
        question_init(&q, QUERIES, K);
        question_add_space(&q, m, PLACE, 1, 0);
        q.desc.combination = way;
        const answer alone = answer_to(m, &q);
        question_add_space(&q, m, WORDS, 0, 3);
        question_add_space(&q, m, TEXT, 0, STORED);
        const answer beside = answer_to(m, &q);
        ok(are_same(&alone, &beside) && top_k_is_right(m, &q),
           "combination %u: spaces of weight 0 change nothing, and need no vectors", way);
        q.parts[0].weight = 0;
        answer none;
        ok(is_invalid(
               cgrt_index_query(m->index, m->r->stream, &q.desc, none.ids[0], none.scores[0], NULL),
               "every space has a weight of 0"),
           "and with every space off, the search is refused");
        question_free(&q);
    }
}

static void test_blank_queries(model *m)
{
    question q;
    question_init(&q, QUERIES, K);
    question_add_space(&q, m, PLACE, 1, 0);
    q.desc.combination = CGRT_COMBINE_RANKS;
    const answer alone = answer_to(m, &q);
    question_add_space(&q, m, TEXT, 1, 0);
    question_add_space(&q, m, WORDS, 1, 3);
    memset(q.asked[1].values, 0, sizeof(float[QUERIES][DIM]));
    memset(q.asked[2].values, 0, q.asked[2].offsets[QUERIES] * sizeof(float[DIM]));
    const answer beside = answer_to(m, &q);
    ok(are_same(&alone, &beside),
       "in rank fusion, a zero query or one with no tokens ranks nothing");
    memset(q.asked[0].values, 0, sizeof(float[QUERIES][DIM]));
    ok(answer_to(m, &q).ids[0][0] != UINT64_MAX && top_k_is_right(m, &q),
       "but under L2, a zero query asks for the rows nearest the origin");
    question_free(&q);
}

// The ids all have one home in one table, as they would for someone who knew its hash.
static void test_colliding_ids(const rig *r)
{
    enum { IDS = 500 };
    uint64_t ids[IDS];
    uint64_t seed = 1;
    for (uint64_t i = 0; i < IDS; i++)
        ids[i] = random_next(&seed);
    const cg_set known = cg_set_for(r->context, ids, IDS);
    for (uint64_t i = 0; i < IDS; i += cg_set_home(known.seed, known.bits, ids[i]) == 0)
        ids[i] = random_next(&seed);
    const cg_set next = cg_set_for(r->context, ids, IDS);
    uint64_t colliding = 0;
    for (uint64_t i = 1; i < IDS; i++)
        colliding +=
            cg_set_home(next.seed, next.bits, ids[i]) == cg_set_home(next.seed, next.bits, ids[0]);
    ok(known.bits && next.bits && colliding < IDS / 10,
       "ids that collide in one set do not in the next");
}

static void run(rig *r)
{
    const cgrt_space_config spaces[] = {
        space_of("text", DIM, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0),
        space_of("place", DIM, CGRT_METRIC_L2, CGRT_DTYPE_F32, 0),
        space_of("words", DIM, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_TOKENS)};
    model m = model_new(r, spaces, COUNT(spaces), 3000, 3, false);
    model_write(&m, 0, m.rows);
    test_default_depth(&m);
    test_off_spaces(&m);
    test_blank_queries(&m);
    test_colliding_ids(r);
    model_free(&m);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
