// Where nothing prunes, a GPU scores the rows in several launches. Planned for one multiprocessor,
// these small searches need three or more.
#include "support/question.h"

#include <stdlib.h>

enum { ROWS = 20000, QUERIES = 600, LISTED = 15000 };

// Weights so far apart are never pruned. Whole numbers tie, so the ids decide across launches too.
static void test_sum(const rig *r, cgrt_metric metric, bool whole_numbers)
{
    const cgrt_space_config spaces[] = {space_of("a", 9, metric, CGRT_DTYPE_F32, 0),
                                        space_of("b", 5, metric, CGRT_DTYPE_F16, 0)};
    model m = model_new(r, spaces, COUNT(spaces), ROWS, 0, whole_numbers);
    model_write(&m, 0, ROWS);
    model_remove_every(&m, 3, 11);
    question q;
    question_init(&q, QUERIES, 1);
    question_add_space(&q, &m, 0, 1, 0);
    question_add_space(&q, &m, 1, 1e-30, 0);
    bool right = true;
    for (q.desc.k = 1; q.desc.k < 2000; q.desc.k *= 40)
        right &= top_k_is_right(&m, &q);
    ok(right, "metric %u: each launch hands its hits on to the next", metric);

    uint64_t *ids = test_alloc(LISTED, sizeof *ids);
    for (uint64_t row = 0, count = 0; count < LISTED; row++)
        if (m.present[row])
            ids[count++] = corpus_id(row);
    ok(scores_are_right(&m, &q, LISTED, ids), "metric %u: a long list is scored whole", metric);
    free(ids);
    question_free(&q);
    model_free(&m);
}

static void run(rig *r)
{
    test_sum(r, CGRT_METRIC_L2, true);
    test_sum(r, CGRT_METRIC_COSINE, false);
}

int main(void)
{
    MUST_SYSTEM(setenv("CGRT_GPU_SM_COUNT", "1", 1) == 0);
    on_gpu(run);
    return tap_done();
}
