#include "trial.h"

#include <stdlib.h>

static uint64_t *new_list(trial *t, uint64_t count)
{
    return t->lists[t->list_count++] = test_alloc(count + 1, sizeof(uint64_t));
}

uint64_t *trial_present_ids(model *m, trial *t, uint64_t count)
{
    uint64_t *ids = new_list(t, count);
    for (uint64_t i = 0; i < count;) {
        const uint64_t row = below(m, m->rows);
        ids[i] = corpus_id(row);
        i += m->present[row];
    }
    return ids;
}

// Makes `count` the length of a list in which each query has up to that many. The first is not at
// 0.
static const uint64_t *draw_offsets(model *m, trial *t, uint64_t *count)
{
    const uint64_t queries = t->q.desc.query_count;
    const uint64_t most = *count * queries > 10 * m->rows ? 10 * m->rows / queries : *count;
    uint64_t *offsets = new_list(t, queries + 1);
    offsets[0] = 2;
    for (uint64_t i = 0; i < queries; i++)
        offsets[i + 1] = offsets[i] + (below(m, 3) ? most : below(m, most + 1));
    *count = offsets[queries];
    return offsets;
}

// With repeats, removed ids and unknown ones. Far-off ids make a set a hash table, not a bitmap.
static uint64_t *any_ids(model *m, trial *t, uint64_t *count, const uint64_t **offsets)
{
    *count = PICK(m, 0, 1, 2, 30, m->rows / 20, m->rows, 3 * m->rows);
    if (offsets && below(m, 4))
        *offsets = draw_offsets(m, t, count);
    uint64_t *ids = new_list(t, *count);
    const bool far_off = below(m, 2);
    for (uint64_t i = 0; i < *count; i++) {
        ids[i] = corpus_id(below(m, m->rows));
        if (!below(m, 20))
            ids[i] = far_off ? PICK(m, 0, 7, UINT64_MAX) : ids[i] + 1;
    }
    return ids;
}

static void add_condition(model *m, trial *t, bool own)
{
    const uint64_t attribute = below(m, MODEL_ATTRIBUTES);
    const uint64_t *column = m->attributes[attribute];
    const cgrt_comparison comparison = (cgrt_comparison)below(m, CGRT_NO_BITS + 1);
    cgrt_condition *added = &t->q.conditions[t->q.desc.condition_count];
    question_add_condition(&t->q, attribute, comparison,
                           comparison > CGRT_IN ? below(m, 8) : column[below(m, m->rows)]);
    if (own && comparison != CGRT_IN) {
        uint64_t *values = new_list(t, t->q.desc.query_count);
        for (uint64_t i = 0; i < t->q.desc.query_count; i++)
            values[i] = comparison > CGRT_IN ? below(m, 8) : column[below(m, m->rows)];
        added->query_values = values;
    }
    if (comparison != CGRT_IN)
        return;
    added->value_count = PICK(m, 0, 1, 3, 3, 100);
    if (own)
        added->value_offsets = draw_offsets(m, t, &added->value_count);
    uint64_t *values = new_list(t, added->value_count);
    for (uint64_t i = 0; i < added->value_count; i++)
        values[i] = column[below(m, m->rows)];
    added->values = values;
}

void trial_add_filters(model *m, trial *t, bool own)
{
    question *q = &t->q;
    for (uint64_t left = PICK(m, 0, 0, 1, 1, MOST_CONDITIONS); left > 0; left--)
        add_condition(m, t, own && below(m, 4));
    if (!below(m, own ? 3 : 5))
        q->desc.among_ids =
            any_ids(m, t, &q->desc.among_count, own ? &q->desc.among_offsets : NULL);
    if (!below(m, 4))
        q->desc.exclude_ids =
            any_ids(m, t, &q->desc.exclude_count, own ? &q->desc.exclude_offsets : NULL);
    if (!below(m, 6)) {
        q->among_set_ids = any_ids(m, t, &q->among_set_count, NULL);
        MUST(cgrt_id_set_create(m->r->stream, q->among_set_count, q->among_set_ids,
                                &q->desc.among_set));
    }
    if (!below(m, 6)) {
        q->exclude_set_ids = any_ids(m, t, &q->exclude_set_count, NULL);
        MUST(cgrt_id_set_create(m->r->stream, q->exclude_set_count, q->exclude_set_ids,
                                &q->desc.exclude_set));
    }
}

void trial_free(trial *t)
{
    cgrt_id_set_destroy(t->q.desc.among_set);
    cgrt_id_set_destroy(t->q.desc.exclude_set);
    for (uint64_t i = 0; i < t->list_count; i++)
        free(t->lists[i]);
    question_free(&t->q);
}
