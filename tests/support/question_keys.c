// The model's answers.
#include "question.h"

#include <math.h>
#include <stdlib.h>

// Tokens have the slack of the accuracy contract. A dense space has only what the order of float64
// sums can change, which is far less, so a leaky bound cannot hide.
static row_key pair_key(const model *m, uint64_t space, const float *a, const float *b)
{
    const cgrt_metric metric = m->spaces[space].metric;
    const uint64_t dim = m->spaces[space].dim;
    const double slack = holds_tokens(m, space) ? 1e-5 : 1e-12;
    double sum = 0;
    double squares[2] = {0};
    for (uint64_t i = 0; i < dim; i++) {
        const double x = a[i];
        const double y = b[i];
        sum += metric == CGRT_METRIC_L2 ? (x - y) * (x - y) : x * y;
        squares[0] += x * x;
        squares[1] += y * y;
    }
    const double lengths = sqrt(squares[0] * squares[1]);
    if (metric == CGRT_METRIC_COSINE && lengths == 0)
        return (row_key){0, holds_tokens(m, space) ? slack : 0};
    if (metric == CGRT_METRIC_COSINE)
        return (row_key){sum / lengths, slack};
    return metric == CGRT_METRIC_L2 ? (row_key){-sum, slack * sum}
                                    : (row_key){sum, slack * lengths};
}

// Minus infinity if they share no term.
static row_key sparse_key(cgrt_metric metric, vector_list asked, uint64_t item, vector_list stored,
                          uint64_t row)
{
    double sum = 0;
    double magnitudes = 0;
    double squares[2] = {0};
    for (uint64_t j = stored.offsets[row]; j < stored.offsets[row + 1]; j++)
        squares[1] += (double)stored.values[j] * stored.values[j];
    for (uint64_t i = asked.offsets[item]; i < asked.offsets[item + 1]; i++) {
        squares[0] += (double)asked.values[i] * asked.values[i];
        for (uint64_t j = stored.offsets[row]; j < stored.offsets[row + 1]; j++)
            if (asked.terms[i] == stored.terms[j]) {
                sum += (double)asked.values[i] * stored.values[j];
                magnitudes += fabs((double)asked.values[i] * stored.values[j]);
            }
    }
    const double lengths = metric == CGRT_METRIC_COSINE ? sqrt(squares[0] * squares[1]) : 1;
    return magnitudes == 0 ? (row_key){-INFINITY, 0}
                           : (row_key){sum / lengths, 1e-12 * magnitudes / lengths};
}

static bool lacks_part(const model *m, const question *q, uint64_t part, uint64_t query)
{
    return q->desc.query_ids &&
           !m->has_vector[source_of(m, q, part)][row_of_id(q->desc.query_ids[query])];
}

bool lacks_vector(const model *m, const question *q, uint64_t query)
{
    bool any = false;
    for (uint64_t part = 0; part < q->desc.space_count; part++)
        any |= q->parts[part].weight > 0 && lacks_part(m, q, part, query);
    return any && q->desc.combination != CGRT_COMBINE_RANKS;
}

// A dense space counts as one of single tokens.
row_key part_key(const model *m, const question *q, uint64_t part, uint64_t query, uint64_t row)
{
    const uint64_t space = q->space_numbers[part];
    const uint64_t dim = m->spaces[space].dim;
    const vector_list stored = m->stored[space];
    if ((is_optional(m, space) && !m->has_vector[space][row]) || lacks_part(m, q, part, query))
        return (row_key){-INFINITY, 0};
    const vector_list asked = q->desc.query_ids ? m->stored[source_of(m, q, part)] : q->asked[part];
    const uint64_t item = q->desc.query_ids ? row_of_id(q->desc.query_ids[query]) : query;
    if (is_sparse(m, space))
        return sparse_key(m->spaces[space].metric, asked, item, stored, row);
    row_key total = {first_vector(stored, row) == first_vector(stored, row + 1) ? -INFINITY : 0, 0};
    for (uint64_t i = first_vector(asked, item); i < first_vector(asked, item + 1); i++) {
        row_key best = {-INFINITY, 0};
        for (uint64_t j = first_vector(stored, row); j < first_vector(stored, row + 1); j++) {
            const row_key each =
                pair_key(m, space, asked.values + i * dim, stored.values + j * dim);
            best = each.value > best.value ? each : best;
        }
        total = (row_key){total.value + best.value, total.slack + best.slack};
    }
    return total;
}

// A sparse space's key is rounded before it is weighted. Only where it ranks the rows alone is a
// row that shares no term left out.
static row_key as_summed(const question *q, row_key own)
{
    uint64_t spaces = 0;
    for (uint64_t part = 0; part < q->desc.space_count; part++)
        spaces += q->parts[part].weight > 0;
    if (own.value == -INFINITY)
        return spaces > 1 || q->is_scoring ? (row_key){0, 0} : own;
    const double low = (float)(own.value - own.slack);
    const double high = (float)(own.value + own.slack);
    return (row_key){(float)own.value, high - low + own.slack};
}

row_key summed_key(const model *m, const question *q, uint64_t query, uint64_t row)
{
    row_key sum = {0, 0};
    for (uint64_t part = 0; part < q->desc.space_count; part++) {
        if (q->parts[part].weight == 0)
            continue;
        row_key own = part_key(m, q, part, query, row);
        if (is_sparse(m, q->space_numbers[part]))
            own = as_summed(q, own);
        if (own.value == -INFINITY)
            return (row_key){-INFINITY, 0};
        sum.value += q->parts[part].weight * own.value;
        sum.slack += q->parts[part].weight * own.slack;
    }
    return (row_key){sum.value, q->exact ? 0 : sum.slack};
}

double oriented(const model *m, const question *q, double value)
{
    uint64_t spaces = 0;
    bool is_distance = false;
    for (uint64_t part = 0; part < q->desc.space_count; part++) {
        spaces += q->parts[part].weight > 0;
        is_distance |= q->parts[part].weight == 1 &&
                       m->spaces[q->space_numbers[part]].metric == CGRT_METRIC_L2;
    }
    return q->desc.combination == CGRT_COMBINE_AUTO && spaces == 1 && is_distance ? -value : value;
}

double retrieval_score(const model *m, const question *q, uint64_t query, uint64_t row)
{
    return oriented(m, q, summed_key(m, q, query, row).value);
}

// A query's part of a list, which is all of it if there are no offsets.
typedef struct span {
    uint64_t first;
    uint64_t end;
} span;

static span span_of(const uint64_t *offsets, uint64_t count, uint64_t query)
{
    return offsets ? (span){offsets[query], offsets[query + 1]} : (span){0, count};
}

static bool comparison_holds(const model *m, const cgrt_condition *c, uint64_t query, uint64_t row)
{
    const uint64_t attribute = attribute_named(c->attribute);
    const cgrt_attribute_type type = attribute_types[attribute];
    const uint64_t x = m->attributes[attribute][row];
    bool listed = false;
    const span own = span_of(c->value_offsets, c->value_count, query);
    for (uint64_t i = own.first; !listed && i < own.end; i++)
        listed = compare_values(type, c->values[i], x) == 0;
    const uint64_t y = c->query_values ? c->query_values[query] : c->value;
    const int order = compare_values(type, x, y);
    const bool by_comparison[] = {order == 0, order != 0, (order < 0),  order <= 0,   (order > 0),
                                  order >= 0, listed,     (x & y) == y, (x & y) != 0, (x & y) == 0};
    return by_comparison[c->comparison];
}

// NOLINTNEXTLINE(misc-no-recursion): expressions nest
static bool expression_holds(const model *m, const cgrt_condition **next, uint64_t query,
                             uint64_t row)
{
    const cgrt_condition *c = (*next)++;
    const bool negated = c->flags & CGRT_CONDITION_NOT;
    if (c->comparison != CGRT_AND && c->comparison != CGRT_OR)
        return negated != comparison_holds(m, c, query, row);
    uint64_t holding = 0;
    for (uint64_t i = 0; i < c->value; i++)
        holding += expression_holds(m, next, query, row);
    return negated != (c->comparison == CGRT_AND ? holding == c->value : holding > 0);
}

// Keeps the rows that are listed, or those that are not.
static void apply_list(const model *m, bool *passing, const uint64_t *ids, span own, bool among)
{
    if (!among && own.first == own.end)
        return;
    bool *listed = test_alloc(m->rows + 1, sizeof *listed);
    for (uint64_t i = own.first; i < own.end; i++)
        if (row_of_id(ids[i]) < m->rows && corpus_id(row_of_id(ids[i])) == ids[i])
            listed[row_of_id(ids[i])] = true;
    for (uint64_t row = 0; row < m->rows; row++)
        passing[row] &= listed[row] == among;
    free(listed);
}

bool *passing_rows(const model *m, const question *q, uint64_t query)
{
    const cgrt_query_desc *desc = &q->desc;
    bool *passing = test_alloc(m->rows + 1, sizeof *passing);
    for (uint64_t row = 0; row < m->rows; row++) {
        passing[row] = m->present[row];
        for (const cgrt_condition *next = desc->conditions;
             next < desc->conditions + desc->condition_count;)
            passing[row] &= expression_holds(m, &next, query, row);
    }
    if (desc->among_ids)
        apply_list(m, passing, desc->among_ids,
                   span_of(desc->among_offsets, desc->among_count, query), true);
    if (desc->among_set)
        apply_list(m, passing, q->among_set_ids, (span){0, q->among_set_count}, true);
    apply_list(m, passing, desc->exclude_ids,
               span_of(desc->exclude_offsets, desc->exclude_count, query), false);
    apply_list(m, passing, q->exclude_set_ids, (span){0, q->exclude_set_count}, false);
    if (desc->flags & CGRT_QUERY_EXCLUDE_SELF)
        passing[row_of_id(desc->query_ids[query])] = false;
    return passing;
}

typedef struct ranked {
    float value;
    uint64_t row;
} ranked;

// A later row has a lower id.
static int best_first(const void *a, const void *b)
{
    const ranked *x = a;
    const ranked *y = b;
    return x->value > y->value || (x->value == y->value && x->row > y->row) ? -1 : 1;
}

// MaxSim may order near ties otherwise than float64 does, so ranks go by the index's own scores.
static void take_token_keys(const model *m, const question *q, uint64_t part, uint64_t query,
                            ranked *order, uint64_t count)
{
    question one;
    question_init(&one, 1, 1);
    one.parts[0] = q->parts[part];
    one.parts[0].weight = 1;
    one.desc.space_count = 1;
    one.desc.combination = CGRT_COMBINE_SUM;
    if (q->desc.query_ids)
        one.desc.query_ids = q->desc.query_ids + query;
    else
        one.parts[0].token_offsets += query;
    uint64_t *ids = test_alloc(count + 1, sizeof *ids);
    float *scores = test_alloc(count + 1, sizeof *scores);
    for (uint64_t i = 0; i < count; i++)
        ids[i] = corpus_id(order[i].row);
    MUST(cgrt_index_score(m->index, m->r->stream, &one.desc, count, ids, scores));
    MUST(cgrt_stream_synchronize(m->r->stream));
    for (uint64_t i = 0; i < count; i++)
        order[i].value = scores[i];
    free(scores);
    free(ids);
}

// Whether the query has no tokens or, where that makes every score 0, no value but 0.
static bool is_blank(const model *m, const question *q, uint64_t part, uint64_t query)
{
    const uint64_t space = q->space_numbers[part];
    const vector_list asked = q->desc.query_ids ? m->stored[source_of(m, q, part)] : q->asked[part];
    const uint64_t item = q->desc.query_ids ? row_of_id(q->desc.query_ids[query]) : query;
    const uint64_t dim = width_of(m, space);
    bool blank = true;
    for (uint64_t i = first_vector(asked, item) * dim; i < first_vector(asked, item + 1) * dim; i++)
        blank &= asked.values[i] == 0 && m->spaces[space].metric != CGRT_METRIC_L2;
    return blank;
}

static void add_ranks(const model *m, const question *q, uint64_t part, uint64_t query,
                      const bool *passing, row_key *keys)
{
    ranked *order = test_alloc(m->rows + 1, sizeof *order);
    uint64_t count = 0;
    for (uint64_t row = 0; row < m->rows; row++) {
        const double value = passing[row] ? part_key(m, q, part, query, row).value : -INFINITY;
        if (value > -INFINITY)
            order[count++] = (ranked){(float)value, row};
    }
    if (holds_tokens(m, q->space_numbers[part]))
        take_token_keys(m, q, part, query, order, count);
    qsort(order, count, sizeof *order, best_first);
    const uint64_t usual = q->desc.k > 1000 ? q->desc.k : 1000;
    const uint64_t depth = q->desc.depth == CGRT_AUTO ? usual : q->desc.depth;
    for (uint64_t i = 0; i < count && i < depth; i++) {
        row_key *own = &keys[order[i].row];
        own->value = fmax(own->value, 0) + q->parts[part].weight / (q->desc.rrf_k + (double)i + 1);
        own->slack = own->value * 1e-12;
    }
    free(order);
}

row_key *model_keys(const model *m, const question *q, uint64_t query)
{
    const bool fused = q->desc.combination == CGRT_COMBINE_RANKS;
    bool *passing = passing_rows(m, q, query);
    row_key *keys = test_alloc(m->rows + 1, sizeof *keys);
    for (uint64_t row = 0; row < m->rows; row++)
        keys[row] = passing[row] && !fused ? summed_key(m, q, query, row) : (row_key){-INFINITY, 0};
    for (uint64_t part = 0; fused && part < q->desc.space_count; part++)
        if (q->parts[part].weight > 0 && !is_blank(m, q, part, query))
            add_ranks(m, q, part, query, passing, keys);
    free(passing);
    return keys;
}
