// Random queries of every kind, with random filters, against a float64 model.
#include "support/trial.h"

enum { MOST_GRAPH_ROWS = 3000 };

static bool run_trial(model *m, operation kind)
{
    const uint64_t many = m->r->gpu ? 300 : 17;
    const uint64_t k = kind == GRAPH    ? PICK(m, 1, 16)
                       : kind == GROUPS ? PICK(m, 1, 3, 10, 25, 200)
                                        : PICK(m, 1, 10, 10, 100, 3000);
    return trial_is_right(m, kind, PICK(m, 1, 1, 2, 9, many / 4, many), k);
}

static void run_trials(model *m, const char *state, uint64_t trials)
{
    for (operation kind = 0; kind < OPERATIONS; kind++) {
        if (kind == GRAPH && m->rows > (m->r->gpu ? 30 * MOST_GRAPH_ROWS : MOST_GRAPH_ROWS / 3))
            continue;
        bool right = true;
        for (uint64_t i = 0; i < (kind == GRAPH ? trials / 4 + 1 : trials); i++)
            right &= run_trial(m, kind);
        ok(right, "%u rows%s%s, %s: %s", (unsigned)m->rows, m->whole_numbers ? " of ties" : "",
           m->spaces[0].placement == CGRT_PLACEMENT_HOST ? " on the host" : "", state,
           operation_names[kind]);
    }
}

static void test_life(rig *r, uint64_t rows, bool ties, cgrt_placement placement, uint64_t trials)
{
    cgrt_space_config spaces[] = {
        space_of("text", ties ? 6 : 136, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0),
        space_of("code", ties ? 3 : 33, CGRT_METRIC_DOT, CGRT_DTYPE_F16, 0),
        space_of("place", ties ? 4 : 64, CGRT_METRIC_L2, CGRT_DTYPE_F32, 0),
        space_of("words", 10, (cgrt_metric)(rows % 3), CGRT_DTYPE_F32, CGRT_SPACE_TOKENS),
        space_of("terms", ties ? 40 : 30522, (cgrt_metric)(rows % 2), CGRT_DTYPE_F32,
                 CGRT_SPACE_SPARSE),
        space_of("hashed", 5000000, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_SPARSE),
        space_of("tags", ties ? 40 : 30522, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_SPARSE),
        space_of("image", ties ? 6 : 136, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_OPTIONAL),
        space_of("home", ties ? 4 : 64, CGRT_METRIC_L2, CGRT_DTYPE_BF16, CGRT_SPACE_OPTIONAL)};
    for (size_t i = 0; i < COUNT(spaces); i++)
        spaces[i].placement = placement;
    model m = model_new(r, spaces, COUNT(spaces), rows, 4, ties);
    while (m.attribute_count < MODEL_MOST_ATTRIBUTES)
        model_add_attribute(&m);
    model_redraw(&m, 0, rows);
    model_write(&m, 0, rows);
    run_trials(&m, "as added", trials);
    model_remove_every(&m, 1, 3);
    model_redraw(&m, rows / 2, rows / 5);
    model_write(&m, rows / 2, rows / 5);
    run_trials(&m, "removed and rewritten", trials);
    model_save_and_load(&m);
    run_trials(&m, "saved and loaded", trials / 4 + 1);
    model_free(&m);
}

static void test_empty(rig *r)
{
    const cgrt_space_config spaces[] = {
        space_of("text", 8, CGRT_METRIC_L2, CGRT_DTYPE_F32, 0),
        space_of("words", 8, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_TOKENS),
        space_of("terms", 99, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_SPARSE)};
    model m = model_new(r, spaces, COUNT(spaces), 5, 2, false);
    for (int emptied = 0; emptied < 2; emptied++) {
        question q;
        question stored;
        question_init(&q, 3, 4);
        question_init(&stored, 0, 4);
        bool right = true;
        for (uint64_t space = 0; space < COUNT(spaces); space++) {
            question_add_space(&q, &m, space, 1, 2);
            question_add_space(&stored, &m, space, 1, STORED);
            right &= top_k_is_right(&m, &q) && range_is_right(&m, &q) &&
                     scores_are_right(&m, &q, 0, NULL) && graph_is_right(&m, &stored);
        }
        question_add_condition(&q, 0, CGRT_LESS, 5);
        q.desc.combination = CGRT_COMBINE_RANKS;
        ok(right && top_k_is_right(&m, &q), "an index that %s finds nothing, in any way",
           emptied ? "was emptied" : "is new");
        question_free(&q);
        model_write(&m, 0, m.rows);
        model_remove_every(&m, 0, 1);
    }
    model_free(&m);
}

// More queries than one job takes, and more hits than the first pool holds.
static void test_many_queries(rig *r)
{
    const cgrt_space_config space = space_of("text", 12, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0);
    model m = model_new(r, &space, 1, 400, 0, false);
    model_write(&m, 0, m.rows);
    question q;
    question_init(&q, 4100, 5);
    question_add_space(&q, &m, 0, 1, 0);
    const uint64_t ids[] = {corpus_id(9), corpus_id(3), corpus_id(9)};
    ok(top_k_is_right(&m, &q) && scores_are_right(&m, &q, COUNT(ids), ids),
       "4100 queries are searched and scored");
    q.desc.threshold = -0.2F;
    ok(range_is_right(&m, &q), "a range search finds over a million hits");
    question_free(&q);
    model_free(&m);
}

static void test_fifteen_spaces(rig *r, uint64_t rows)
{
    static const char names[15][2] = {"a", "b", "c", "d", "e", "f", "g", "h",
                                      "i", "j", "k", "l", "m", "n", "o"};
    cgrt_space_config spaces[COUNT(names)];
    for (uint32_t i = 0; i < COUNT(names); i++)
        spaces[i] = space_of(names[i], 8 + 9 * i, i % 3, i % 2, 0);
    model m = model_new(r, spaces, COUNT(spaces), rows, 0, false);
    model_write(&m, 0, rows);
    question q;
    question_init(&q, 2, 100);
    for (uint64_t i = 0; i < COUNT(spaces); i++)
        question_add_space(&q, &m, i, i % 3 ? 0.05 : 2, 0);
    const bool summed = top_k_is_right(&m, &q);
    q.desc.combination = CGRT_COMBINE_RANKS;
    ok(summed && top_k_is_right(&m, &q), "fifteen spaces of %u rows, summed and fused",
       (unsigned)rows);
    question_free(&q);
    model_free(&m);
}

static void run(rig *r)
{
    const bool thorough = r->primary && !is_quick();
    test_empty(r);
    test_life(r, 300, false, CGRT_PLACEMENT_DEVICE, thorough ? 20 : 4);
    test_life(r, 301, true, CGRT_PLACEMENT_DEVICE, thorough ? 20 : 4);
    test_fifteen_spaces(r, thorough && r->gpu ? 25000 : 1500);
    if (r->primary)
        test_life(r, 2999, false, CGRT_PLACEMENT_HOST, thorough ? 8 : 2);
    if (!thorough)
        return;
    test_many_queries(r);
    test_life(r, 24000, false, CGRT_PLACEMENT_DEVICE, r->gpu ? 10 : 3);
    if (r->gpu) {
        test_life(r, 24001, true, CGRT_PLACEMENT_DEVICE, 8);
        test_life(r, 24002, false, CGRT_PLACEMENT_HOST, 4);
    }
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
