// Random operations of every kind, checked against the model.
#include "trial.h"

#include <math.h>

const char *const operation_names[OPERATIONS] = {
    "top k in one space",  "weighted sums", "rank fusion",          "ranges",          "scores",
    "each space's scores", "groups",        "listing and counting", "neighbour graphs"};

// Perhaps another space of the same kind and dim.
static const char *some_source(model *m, uint64_t space)
{
    const uint64_t first = below(m, m->space_count);
    for (uint64_t i = 0; i < m->space_count; i++) {
        const cgrt_space_config *other = &m->spaces[(first + i) % m->space_count];
        if (other->dim == m->spaces[space].dim &&
            !((other->flags ^ m->spaces[space].flags) & ~(uint32_t)CGRT_SPACE_OPTIONAL))
            return other->name;
    }
    return NULL;
}

static void add_spaces(model *m, question *q, operation kind)
{
    static const double weights[] = {1, 1, 0.3, 0.01, 7, 0};
    const uint64_t count =
        kind == TOP_K || (kind == GROUPS && below(m, 2)) ? 1 : 1 + below(m, m->space_count);
    const uint64_t first = below(m, m->space_count);
    for (uint64_t i = 0; i < count; i++)
        question_add_space(q, m, (first + i) % m->space_count,
                           kind == TOP_K ? 1 : weights[below(m, COUNT(weights) - (i == count - 1))],
                           q->desc.query_ids ? STORED : 3);
    for (uint64_t i = 0; q->desc.query_ids && i < count; i++)
        q->parts[i].from_space = below(m, 2) ? some_source(m, q->space_numbers[i]) : NULL;
    if (kind == RANKS || ((kind == GRAPH || kind == GROUPS) && !below(m, 3))) {
        q->desc.combination = CGRT_COMBINE_RANKS;
        q->desc.depth = PICK(m, CGRT_AUTO, 1, 20, 100, 1000);
        q->desc.rrf_k = (double)PICK(m, 60, 60, 0);
    } else if (kind != TOP_K && below(m, 2)) {
        q->desc.combination = CGRT_COMBINE_SUM;
    }
}

// The highest or the lowest score of a few rows, so that it cuts through the hits.
static float some_threshold(model *m, const question *q)
{
    if (q->desc.combination == CGRT_COMBINE_RANKS)
        return (float)(q->parts[0].weight / (q->desc.rrf_k + 5));
    const bool highest = below(m, 4) > 0;
    double found = NAN;
    for (uint64_t left = PICK(m, 1, 30, m->rows / 5); left > 0; left--)
        found = (highest ? fmax : fmin)(found, retrieval_score(m, q, 0, below(m, m->rows)));
    return isnan(found) ? 0 : (float)found;
}

static bool run_operation(model *m, trial *t, operation kind)
{
    question *q = &t->q;
    if (kind == SCORES || kind == EACH_SCORE) {
        const uint64_t count = PICK(m, 1, 50, 2000);
        const uint64_t lists = below(m, 2) ? q->desc.query_count : 1;
        uint64_t *ids = trial_present_ids(m, t, lists * count);
        q->desc.flags |= lists > 1 ? CGRT_QUERY_OWN_IDS : 0;
        ids[below(m, lists * count)] = below(m, 2) ? UINT64_MAX : ids[0];
        if (kind == EACH_SCORE) {
            q->desc.flags |= CGRT_QUERY_EACH_SPACE;
            for (uint64_t i = below(m, 7); i < lists * count; i += 7)
                ids[i] = corpus_id(below(m, m->rows + 20));
        }
        return scores_are_right(m, q, count, ids);
    }
    trial_add_filters(m, t, kind != GRAPH && kind != SELECT && below(m, 2));
    if (kind == SELECT)
        return selection_is_right(m, q);
    if (kind == GROUPS)
        q->desc.group_by = attribute_names[below(m, m->attribute_count)];
    if (kind == RANGE || !below(m, 4)) {
        q->desc.flags |= kind == RANGE ? 0 : CGRT_QUERY_THRESHOLD;
        q->desc.threshold = some_threshold(m, q);
    }
    if (kind == GRAPH) {
        q->desc.query_ids = NULL;
        return graph_is_right(m, q);
    }
    if (q->desc.query_ids && below(m, 2))
        q->desc.flags |= CGRT_QUERY_EXCLUDE_SELF;
    return kind == RANGE ? range_is_right(m, q) : top_k_is_right(m, q);
}

bool trial_is_right(model *m, operation kind, uint64_t query_count, uint64_t k)
{
    trial t = {0};
    question_init(&t.q, query_count, k);
    if (kind == GRAPH || !below(m, 4))
        t.q.desc.query_ids = trial_present_ids(m, &t, t.q.desc.query_count);
    add_spaces(m, &t.q, kind);
    const bool right = run_operation(m, &t, kind);
    trial_free(&t);
    return right;
}
