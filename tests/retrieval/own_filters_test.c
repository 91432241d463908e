// Filters that differ from query to query, at the sizes where each plan takes them. retrieval_test
// draws them at random.
#include "support/question.h"

#include <stdlib.h>

enum { SESSION, TIME };

static bool is_right(const model *m, const question *q)
{
    // A prime, so that every place in a word of the masks is met in time.
    return top_k_is_right_every(m, q, m->rows > 20000 && q->desc.query_count > 20 ? 7 : 1);
}

// Each query is a stored row, and hides that row, which would be its best hit.
static bool hides_own_rows(model *m, question *q)
{
    const uint64_t count = q->desc.query_count;
    const uint64_t dim = m->spaces[0].dim;
    uint64_t *hidden = test_alloc(count, sizeof *hidden);
    uint64_t *offsets = test_alloc(count + 1, sizeof *offsets);
    for (uint64_t i = 0; i < count; i++) {
        const uint64_t row = below(m, m->rows);
        for (uint64_t j = 0; j < dim; j++)
            q->asked[0].values[i * dim + j] = m->stored[0].values[row * dim + j];
        hidden[i] = corpus_id(row);
        offsets[i + 1] = i + 1;
    }
    question hiding = *q;
    hiding.desc.exclude_ids = hidden;
    hiding.desc.exclude_count = count;
    hiding.desc.exclude_offsets = offsets;
    const bool right = is_right(m, &hiding);
    free(offsets);
    free(hidden);
    return right;
}

// From nearly every row down to none.
static bool keeps_to_own_times(model *m, question *q)
{
    uint64_t *times = test_alloc(q->desc.query_count, sizeof *times);
    for (uint64_t i = 0; i < q->desc.query_count; i++)
        times[i] = UINT64_MAX >> below(m, 20);
    question_add_condition(q, TIME, CGRT_LESS, 0);
    q->conditions[0].query_values = times;
    const bool right = is_right(m, q);
    q->desc.condition_count = 0;
    free(times);
    return right;
}

// In no order, with repeats, ids that are absent, and empty lists.
static bool keeps_to_own_lists(model *m, const question *q, uint64_t longest)
{
    const uint64_t count = q->desc.query_count;
    uint64_t *ids = test_alloc(count * longest, sizeof *ids);
    uint64_t *offsets = test_alloc(count + 1, sizeof *offsets);
    for (uint64_t i = 0; i < count; i++) {
        offsets[i + 1] = offsets[i] + (i % 5 == 1 ? 0 : below(m, longest));
        for (uint64_t j = offsets[i]; j < offsets[i + 1]; j++)
            ids[j] = j > offsets[i] && j % 3 == 0 ? ids[offsets[i] + below(m, j - offsets[i])]
                                                  : corpus_id(below(m, m->rows + 99));
    }
    question listing = *q;
    listing.desc.among_ids = ids;
    listing.desc.among_count = offsets[count];
    listing.desc.among_offsets = offsets;
    const bool right = is_right(m, &listing);
    free(offsets);
    free(ids);
    return right;
}

static void test_sizes(const rig *r, uint64_t rows, uint64_t dim, bool ties)
{
    static const uint64_t shapes[][2] = {{2, 10}, {7, 1}, {33, 10}, {70, 130}, {150, 5}};
    const cgrt_space_config space = space_of("text", dim, rows % 3, CGRT_DTYPE_F32, 0);
    model m = model_new(r, &space, 1, rows, 0, ties);
    model_write(&m, 0, rows);
    model_remove_every(&m, 5, 11);
    for (size_t i = 0; i < COUNT(shapes); i++) {
        question q;
        question_init(&q, shapes[i][0], shapes[i][1]);
        question_add_space(&q, &m, 0, 1, 0);
        ok(keeps_to_own_times(&m, &q) && hides_own_rows(&m, &q),
           "%u queries for %u of %u rows%s have conditions and exclusions of their own",
           (unsigned)shapes[i][0], (unsigned)shapes[i][1], (unsigned)rows, ties ? " of ties" : "");
        ok(keeps_to_own_lists(&m, &q, 40) && keeps_to_own_lists(&m, &q, 3000),
           "and short or long among lists of their own");
        question_free(&q);
    }
    model_free(&m);
}

static bool is_refused(const model *m, const question *q, const char *text)
{
    uint64_t ids[2];
    float scores[2];
    return is_invalid(cgrt_index_query(m->index, m->r->stream, &q->desc, ids, scores, NULL), text);
}

static void test_refusals(const rig *r)
{
    const cgrt_space_config space = space_of("text", 4, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0);
    model m = model_new(r, &space, 1, 10, 0, false);
    model_write(&m, 0, m.rows);
    static const uint64_t numbers[] = {0, 1, 2};
    question q;
    question_init(&q, 2, 1);
    question_add_space(&q, &m, 0, 1, 0);
    q.desc.among_ids = numbers;
    q.desc.among_count = 1;
    q.desc.among_offsets = numbers;
    bool refused = is_refused(&m, &q, "among_offsets end at 2, but their list has 1");
    q.desc.among_offsets = (const uint64_t[]){0, 1, 0};
    ok(refused && is_refused(&m, &q, "among_offsets fall at query 1"),
       "offsets that fall, or pass the end of their list, are refused");
    q.desc.among_offsets = NULL;
    question_add_condition(&q, SESSION, CGRT_IN, 0);
    q.conditions[0].query_values = numbers;
    refused = is_refused(&m, &q, "query_values for the other comparisons");
    q.conditions[0].comparison = CGRT_EQUAL;
    q.parts[0].values = NULL;
    cgrt_hits *hits = NULL;
    ok(refused &&
           is_invalid(cgrt_index_neighbour_graph(m.index, r->stream, &q.desc, NULL, NULL, &hits),
                      "a graph's rows share theirs"),
       "so are a value for each query where a list belongs, and in a graph");
    question_free(&q);
    model_free(&m);
}

static void run(rig *r)
{
    test_refusals(r);
    test_sizes(r, 3000, 40, false);
    if (!r->primary)
        return;
    test_sizes(r, 9001, 6, true);
    if (r->gpu || !is_quick())
        test_sizes(r, is_quick() ? 40001 : (r->gpu ? 200000 : 30002), 48, false);
    if (r->gpu && !is_quick())
        test_sizes(r, 100000, 5, true);
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
