// MaxSim, against float64: every shape of tile, and the values that are hard for split fp16.
#include "support/question.h"

#include <math.h>
#include <stdlib.h>

static const char *const metric_names[] = {"cosine", "dot", "L2"};
static const char *const storage_names[] = {"fp32", "fp16", "bf16"};

typedef struct shape {
    uint64_t dim;
    uint64_t rows;
    uint64_t row_tokens;
    uint64_t queries;
    uint64_t query_tokens;
} shape;

// Changes token number `token` of the rows, or of the queries.
typedef void (*distortion)(const model *m, float *values, uint64_t token, bool stored);

static void scale(const model *m, float *values, double factor)
{
    for (uint64_t i = 0; i < m->spaces[0].dim; i++)
        values[i] = (float)(values[i] * factor);
}

// Rounding in one direction shows, and L2 cancels.
static void far_from_origin(const model *m, float *values, uint64_t token, bool stored)
{
    (void)token;
    (void)stored;
    for (uint64_t i = 0; i < m->spaces[0].dim; i++)
        values[i] += 300;
}

// Cosines about a half, where L2 changes its method.
static void half_alike(const model *m, float *values, uint64_t token, bool stored)
{
    (void)token;
    (void)stored;
    for (uint64_t i = 0; i < m->spaces[0].dim; i++)
        values[i] += 0.9F;
}

static void copied_from_rows(const model *m, float *values, uint64_t token, bool stored)
{
    if (stored)
        return;
    const uint64_t dim = m->spaces[0].dim;
    const float *source = m->stored[0].values + token * 7 % m->stored[0].offsets[m->rows] * dim;
    for (uint64_t i = 0; i < dim; i++)
        values[i] = source[i] + values[i] * 1e-4F * (float)(token % 2);
}

// All of a row's tokens have one size, or the largest would hide the others.
static void of_any_length(const model *m, float *values, uint64_t token, bool stored)
{
    static const double halves[] = {1, 0, 1e4, 1e-3, 3e-6, 1e-7};
    static const double floats[][6] = {{1, 0, 1e37, 1e-20, 1e-36, 1e-42},
                                       {1, 0, 1e16, 1e-10, 1e-20, 1e-30},
                                       {1, 0, 1e16, 1e-5, 1e-10, 1e-15}};
    uint64_t row = 0;
    while (stored && m->stored[0].offsets[row + 1] <= token)
        row++;
    const cgrt_space_config *space = &m->spaces[0];
    const double *sizes =
        stored && space->storage == CGRT_DTYPE_F16 ? halves : floats[space->metric];
    scale(m, values, sizes[(stored ? row : token) % 6]);
}

static void one_huge_value(const model *m, float *values, uint64_t token, bool stored)
{
    values[(token + stored) * 37 % m->spaces[0].dim] *= 3000;
}

// Tensor cores cut each later term short, and always in the same direction. The first two values
// are the worst found for the sums of Hopper and of Ampere.
static void faint_tail(const model *m, float *values, uint64_t token, bool stored)
{
    (void)stored;
    const float tail = token % 24 == 0   ? 0.010066106F
                       : token % 24 == 1 ? 0.016273146F
                                         : exp2f((float)(token % 24) / 3 - 17.05F);
    for (uint64_t i = 0; i < m->spaces[0].dim; i++)
        values[i] = i ? tail : 1;
}

static void distort(const model *m, vector_list v, uint64_t items, distortion change, bool stored)
{
    for (uint64_t token = 0; change && token < v.offsets[items]; token++)
        change(m, v.values + token * m->spaces[0].dim, token, stored);
}

static uint64_t *all_ids(const model *m)
{
    uint64_t *ids = test_alloc(m->rows, sizeof *ids);
    for (uint64_t row = 0; row < m->rows; row++)
        ids[row] = corpus_id(row);
    return ids;
}

static bool is_right(rig *r, shape s, cgrt_metric metric, cgrt_dtype storage, distortion change)
{
    const cgrt_space_config space = space_of("words", s.dim, metric, storage, CGRT_SPACE_TOKENS);
    model m = model_new(r, &space, 1, s.rows, s.row_tokens, false);
    distort(&m, m.stored[0], m.rows, change, true);
    model_write(&m, 0, m.rows);
    question q;
    question_init(&q, s.queries, 5);
    question_add_space(&q, &m, 0, 1, s.query_tokens);
    distort(&m, q.asked[0], s.queries, change, false);
    uint64_t *ids = all_ids(&m);
    const bool right = scores_are_right(&m, &q, m.rows, ids) && top_k_is_right(&m, &q);
    free(ids);
    question_free(&q);
    model_free(&m);
    return right;
}

static void test_shapes(rig *r, cgrt_metric metric, cgrt_dtype storage)
{
    static const shape shapes[] = {{1, 9, 3, 2, 2},       {7, 30, 17, 70, 3},  {128, 12, 70, 2, 32},
                                   {100, 5, 33, 2, 65},   {129, 8, 20, 3, 33}, {300, 6, 40, 2, 5},
                                   {200, 20, 9, 300, 12}, {5000, 3, 5, 1, 2},  {16, 3, 4096, 1, 4},
                                   {8, 3, 3, 3, 4096},    {24, 9000, 3, 1, 2}, {40, 150, 90, 1, 3},
                                   {65536, 2, 2, 1, 1}};
    bool right = true;
    for (size_t i = 0; i < (is_quick() || !r->primary ? 7 : COUNT(shapes)); i++)
        right &= is_right(r, shapes[i], metric, storage, NULL);
    ok(right, "%s, %s: any dimension, and any number of tokens in rows and queries",
       metric_names[metric], storage_names[storage]);
}

// Most queries have one token, so that no error hides in a sum.
static void test_values(rig *r, cgrt_metric metric, cgrt_dtype storage)
{
    static const struct {
        const char *name;
        distortion change;
    } kinds[] = {{"far from the origin", far_from_origin},
                 {"half alike", half_alike},
                 {"that are copies, or nearly", copied_from_rows},
                 {"of any length", of_any_length},
                 {"with one huge value", one_huge_value}};
    for (size_t i = 0; i < COUNT(kinds); i++) {
        bool right = is_right(r, (shape){128, 12, 40, 2, 6}, metric, storage, kinds[i].change);
        for (uint64_t dim = 120; dim < 600; dim += 277)
            right &= is_right(r, (shape){dim, 12, 20, 24, 1}, metric, storage, kinds[i].change);
        ok(right, "%s, %s: tokens %s", metric_names[metric], storage_names[storage], kinds[i].name);
    }
}

static void test_faint_tails(rig *r, cgrt_metric metric, cgrt_dtype storage)
{
    ok(is_right(r, (shape){128, 60, 1, 24, 1}, metric, storage, faint_tail) &&
           is_right(r, (shape){is_quick() ? 1000 : 60000, 60, 1, 24, 1}, metric, storage,
                    faint_tail),
       "%s, %s: tokens of a 1 and then faint values", metric_names[metric], storage_names[storage]);
}

// Such a row is scored in several launches, by groups of the query's tokens or by its own.
static void test_costly_rows(rig *r, cgrt_metric metric, cgrt_dtype storage)
{
    ok(is_right(r, (shape){1000, 7, 20, 3, 600}, metric, storage, NULL) &&
           is_right(r, (shape){33000, 2, 1100, 1, 2}, metric, storage, NULL) &&
           is_right(r, (shape){9000, 5, 9, 2, 70}, metric, storage, NULL) &&
           is_right(r, (shape){8200, 2100, 1, 64, 1}, metric, storage, NULL),
       "%s, %s: rows that could outlast one launch", metric_names[metric], storage_names[storage]);
}

static void test_independence(rig *r, cgrt_metric metric, cgrt_dtype storage, uint64_t tokens)
{
    enum { ROWS = 1200, QUERIES = 40, K = 3 };
    const cgrt_space_config space = space_of("words", 8, metric, storage, CGRT_SPACE_TOKENS);
    model m = model_new(r, &space, 1, r->gpu ? ROWS : ROWS / 20, 70, false);
    model_write(&m, 0, m.rows);
    question q;
    question_init(&q, QUERIES, K);
    question_add_space(&q, &m, 0, 1, tokens);
    const uint64_t *offsets = q.parts[0].token_offsets;
    uint64_t faulty = 0;
    while (!offsets[faulty + 1])
        faulty++;
    q.asked[0].values[1] = NAN;
    uint64_t ids[QUERIES][K];
    float scores[QUERIES][K];
    uint64_t counts[QUERIES];
    MUST(cgrt_index_query(m.index, r->stream, &q.desc, ids[0], scores[0], counts));
    MUST(cgrt_stream_synchronize(r->stream));
    bool same = counts[faulty] == 0 && isnan(scores[faulty][0]);
    q.desc.query_count = 1;
    for (uint64_t query = faulty + 1; same && query < QUERIES; query++) {
        float alone[K];
        q.parts[0].token_offsets = offsets + query;
        MUST(cgrt_index_score(m.index, r->stream, &q.desc, K, ids[query], alone));
        MUST(cgrt_stream_synchronize(r->stream));
        for (int i = 0; i < K; i++)
            same &= alone[i] == scores[query][i];
    }
    ok(same, "%s, %s: up to %u tokens score the same alone as in a batch, even beside a NaN",
       metric_names[metric], storage_names[storage], (unsigned)tokens);
    question_free(&q);
    model_free(&m);
}

// As binary or int8 tokens are, where any rounding would break ties.
static void test_whole_numbers(rig *r, cgrt_metric metric, cgrt_dtype storage)
{
    enum { ROWS = 60 };
    const cgrt_space_config space = space_of("words", 45, metric, storage, CGRT_SPACE_TOKENS);
    model m = model_new(r, &space, 1, ROWS, 20, true);
    model_write(&m, 0, ROWS);
    question q;
    question_init(&q, 1, 1);
    question_add_space(&q, &m, 0, 1, 9);
    uint64_t *ids = all_ids(&m);
    float scores[ROWS];
    MUST(cgrt_index_score(m.index, r->stream, &q.desc, ROWS, ids, scores));
    MUST(cgrt_stream_synchronize(r->stream));
    bool exact = true;
    for (uint64_t row = 0; row < ROWS; row++)
        exact &= scores[row] == retrieval_score(&m, &q, 0, row);
    ok(exact, "%s, %s: tokens of small whole numbers score exactly", metric_names[metric],
       storage_names[storage]);
    free(ids);
    question_free(&q);
    model_free(&m);
}

static void run(rig *r)
{
    for (cgrt_metric metric = CGRT_METRIC_COSINE; metric <= CGRT_METRIC_L2; metric++)
        for (cgrt_dtype storage = CGRT_DTYPE_F32; storage <= CGRT_DTYPE_BF16; storage++) {
            test_shapes(r, metric, storage);
            test_values(r, metric, storage);
            test_faint_tails(r, metric, storage);
            if (r->gpu && r->primary && !is_quick() && metric == storage)
                test_costly_rows(r, metric, storage);
            test_independence(r, metric, storage, 40);
            test_independence(r, metric, storage, 9);
            if (metric != CGRT_METRIC_COSINE)
                test_whole_numbers(r, metric, storage);
        }
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
