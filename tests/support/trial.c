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

// Mostly a value that some row has.
static uint64_t some_value(model *m, uint64_t attribute, cgrt_comparison comparison)
{
    if (comparison > CGRT_IN)
        return below(m, 8) | (uint64_t)(attribute && !below(m, 3)) << 63;
    return below(m, 8) ? m->attributes[attribute][below(m, m->rows)]
                       : random_attribute(m, attribute);
}

static void add_comparison(model *m, trial *t, bool own)
{
    const uint64_t attribute = below(m, m->attribute_count);
    const bool has_bits = attribute_types[attribute] != CGRT_ATTRIBUTE_FLOAT64;
    const cgrt_comparison comparison =
        below(m, 8) ? (cgrt_comparison)below(m, (has_bits ? CGRT_NO_BITS : CGRT_IN) + 1) : CGRT_IN;
    cgrt_condition *added = &t->q.conditions[t->q.desc.condition_count];
    question_add_condition(&t->q, attribute, comparison, some_value(m, attribute, comparison));
    if (own && comparison != CGRT_IN) {
        uint64_t *values = new_list(t, t->q.desc.query_count);
        for (uint64_t i = 0; i < t->q.desc.query_count; i++)
            values[i] = some_value(m, attribute, comparison);
        added->query_values = values;
    }
    if (comparison != CGRT_IN)
        return;
    added->value_count = PICK(m, 0, 1, 3, 3, 100, 600);
    if (own)
        added->value_offsets = draw_offsets(m, t, &added->value_count);
    uint64_t *values = new_list(t, added->value_count);
    for (uint64_t i = 0; i < added->value_count; i++)
        values[i] = some_value(m, attribute, comparison);
    added->values = values;
}

// With so many comparisons, of which a junction of nothing is one. `own` is in sixteenths.
// NOLINTNEXTLINE(misc-no-recursion): expressions nest
static void add_expression(model *m, trial *t, uint64_t comparisons, uint64_t own)
{
    cgrt_condition *added = &t->q.conditions[t->q.desc.condition_count];
    const cgrt_comparison junction = (cgrt_comparison)PICK(m, CGRT_AND, CGRT_OR, CGRT_OR);
    if (comparisons == 1 && below(m, 30)) {
        add_comparison(m, t, below(m, 16) < own);
    } else {
        question_add_junction(&t->q, junction, 0);
        for (uint64_t left = comparisons; comparisons > 1 && left > 0; added->value++) {
            const uint64_t share = 1 + below(m, left - !added->value);
            add_expression(m, t, share, own);
            left -= share;
        }
    }
    added->flags = below(m, 4) ? 0 : CGRT_CONDITION_NOT;
}

void trial_add_filters(model *m, trial *t, bool own)
{
    question *q = &t->q;
    for (uint64_t left = PICK(m, 0, 0, 1, 1, 1, 3); left > 0; left--) {
        const uint64_t comparisons = PICK(m, 1, 1, 1, 2, 4, 10);
        add_expression(m, t, comparisons, !own ? 0 : comparisons > 1 ? 4 : 12);
    }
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
