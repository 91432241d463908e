// Each storage type rounds as it should, refuses what it cannot hold, and is searched exactly.
#include "support/corpus.h"
#include "support/question.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct format {
    const char *name;
    cgrt_dtype storage;
    // From 1 to the next value, the least value, and the greatest.
    float step;
    float least;
    float greatest;
    // Halfway from there to the next power of two.
    float overflow;
} format;

static const format formats[] = {
    {"fp16", CGRT_DTYPE_F16, 0x1p-10F, 0x1p-24F, 65504, 65520},
    {"bf16", CGRT_DTYPE_BF16, 0x1p-7F, 0x1p-133F, 0x1.fep127F, 0x1.ffp127F}};

static void test_rounding(const rig *r, const format *f)
{
    const float half = f->step / 2;
    const float pairs[][2] = {{1 + half, 1},
                              {nextafterf(1 + half, 2), 1 + f->step},
                              {-1 - 3 * half, -1 - 2 * f->step},
                              {nextafterf(1 + 3 * half, 0), 1 + f->step},
                              {2 - half, 2},
                              {f->least / 2, 0},
                              {0.75F * f->least, f->least},
                              {1.5F * f->least, 2 * f->least},
                              {-nextafterf(f->overflow, 0), -f->greatest}};
    corpus c = corpus_new(r, CGRT_METRIC_COSINE, f->storage, 1, COUNT(pairs), 0);
    for (size_t i = 0; i < COUNT(pairs); i++)
        c.values[i] = pairs[i][0];
    corpus_add(&c, 0, 1);
    float got[COUNT(pairs)];
    MUST(cgrt_index_get(c.index, r->stream, 1, (uint64_t[]){corpus_id(0)}, got, CGRT_AUTO));
    MUST(cgrt_stream_synchronize(r->stream));
    bool right = true;
    for (size_t i = 0; i < COUNT(pairs); i++)
        right &= got[i] == pairs[i][1];
    ok(right, "%s rounds to nearest, and ties to even", f->name);
    got[2] = f->overflow;
    ok(is_invalid(cgrt_index_add(c.index, r->stream, 1, (uint64_t[]){5}, got, CGRT_AUTO), "beyond"),
       "%s refuses the least value that it would make infinite", f->name);
    corpus_free(&c);
}

// Were it taken, the index's own file would be refused.
static void test_rounding_past_the_length(const rig *r)
{
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_BF16, 0, 2, 0);
    float row[] = {156.501F * 0x1p52F, 157.501F * 0x1p52F};
    const double given = hypot((double)row[0], (double)row[1]);
    cgrt_error *error = cgrt_index_add(c.index, r->stream, 1, (uint64_t[]){5}, row, CGRT_AUTO);
    round_as_stored(CGRT_DTYPE_BF16, row, 2);
    ok(is_invalid(error, "longer") && given < 1e18 &&
           hypot((double)row[0], (double)row[1]) > 1.00001e18,
       "a row that is too long only once it is rounded is refused");
    corpus_free(&c);
}

static void test_searches(const rig *r, const format *f, cgrt_metric metric)
{
    cgrt_space_config spaces[] = {space_of("dense", 77, metric, f->storage, 0),
                                  space_of("far", 130, metric, f->storage, 0),
                                  space_of("tokens", 24, metric, f->storage, CGRT_SPACE_TOKENS),
                                  space_of("long", 150, metric, f->storage, CGRT_SPACE_TOKENS)};
    spaces[1].placement = CGRT_PLACEMENT_HOST;
    model m = model_new(r, spaces, COUNT(spaces), r->gpu ? 1500 : 400, 5, false);
    model_write(&m, 0, m.rows);
    model_save_and_load(&m);
    bool right = index_matches(&m, m.index, r->stream);
    question sum;
    question_init(&sum, 10, 5);
    for (uint64_t space = 0; space < COUNT(spaces); space++) {
        question q;
        question_init(&q, 10, 5);
        question_add_space(&q, &m, space, 1, 4);
        right &= top_k_is_right(&m, &q);
        question_free(&q);
        question_add_space(&sum, &m, space, 0.5, 4);
    }
    ok(right && top_k_is_right(&m, &sum), "%s, metric %u: dense rows, on the host too, and tokens",
       f->name, metric);
    question_free(&sum);
    question graph;
    question_init(&graph, 0, 5);
    question_add_space(&graph, &m, metric % 2, 1, STORED);
    ok(graph_is_right(&m, &graph), "%s, metric %u: the neighbour graph", f->name, metric);
    question_free(&graph);
    model_free(&m);
}

static void run(rig *r)
{
    for (const format *f = formats; f < formats + COUNT(formats); f++) {
        test_rounding(r, f);
        for (cgrt_metric metric = 0; metric <= CGRT_METRIC_L2; metric++)
            test_searches(r, f, metric);
    }
    test_rounding_past_the_length(r);
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
