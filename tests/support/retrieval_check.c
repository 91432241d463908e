// The model's answers, and comparing the index's with them.
#include "retrieval_model.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { CHECKED_QUERIES = 4 };

// Higher is better, and minus infinity is no hit. The index's key may be `slack` away.
typedef struct key {
    double value;
    double slack;
} key;

typedef struct list {
    const uint64_t *ids;
    const float *scores;
    uint64_t count;
} list;

// The slack is that of the accuracy contract.
static key pair_key(cgrt_metric metric, const float *a, const float *b, uint64_t dim)
{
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
    if (metric == CGRT_METRIC_COSINE)
        return (key){lengths == 0 ? 0 : sum / lengths, 1e-5};
    return metric == CGRT_METRIC_L2 ? (key){-sum, 1e-5 * sum} : (key){sum, 1e-5 * lengths};
}

// A dense space counts as one of single tokens, but is scored in float64.
static key part_key(const model *m, const question *q, uint64_t part, uint64_t query, uint64_t row)
{
    const uint64_t space = q->space_numbers[part];
    const uint64_t dim = m->spaces[space].dim;
    const vectors stored = m->stored[space];
    const vectors asked = q->desc.query_ids ? stored : q->asked[part];
    const uint64_t item = q->desc.query_ids ? row_of_id(q->desc.query_ids[query]) : query;
    key total = {stored.offsets[row] == stored.offsets[row + 1] ? -INFINITY : 0, 0};
    for (uint64_t i = asked.offsets[item]; i < asked.offsets[item + 1]; i++) {
        key best = {-INFINITY, 0};
        for (uint64_t j = stored.offsets[row]; j < stored.offsets[row + 1]; j++) {
            const key each = pair_key(m->spaces[space].metric, asked.values + i * dim,
                                      stored.values + j * dim, dim);
            best = each.value > best.value ? each : best;
        }
        total = (key){total.value + best.value, total.slack + best.slack};
    }
    total.slack *= holds_tokens(m, space) ? 1 : 1e-7;
    return total;
}

static key summed_key(const model *m, const question *q, uint64_t query, uint64_t row)
{
    key sum = {0, 0};
    for (uint64_t part = 0; part < q->desc.space_count; part++) {
        const key own = part_key(m, q, part, query, row);
        if (own.value == -INFINITY)
            return (key){-INFINITY, 0};
        sum.value += q->parts[part].weight * own.value;
        sum.slack += q->parts[part].weight * own.slack;
    }
    sum.slack += fabs(sum.value) * 0x1p-24 + 0x1p-149;
    return sum;
}

// Turns a score into a key, and back.
static double oriented(const model *m, const question *q, double value)
{
    return q->desc.combination == CGRT_COMBINE_AUTO && q->desc.space_count == 1 &&
                   q->parts[0].weight == 1 &&
                   m->spaces[q->space_numbers[0]].metric == CGRT_METRIC_L2
               ? -value
               : value;
}

double retrieval_score(const model *m, const question *q, uint64_t query, uint64_t row)
{
    return oriented(m, q, summed_key(m, q, query, row).value);
}

static bool condition_holds(const model *m, const cgrt_condition *c, uint64_t row)
{
    const uint64_t x = m->attributes[c->attribute == attribute_names[1]][row];
    bool listed = false;
    for (uint64_t i = 0; i < c->value_count; i++)
        listed |= c->values[i] == x;
    const uint64_t y = c->value;
    const bool by_comparison[] = {x == y, x != y, (x < y),      x <= y,       (x > y),
                                  x >= y, listed, (x & y) == y, (x & y) != 0, (x & y) == 0};
    return by_comparison[c->comparison];
}

// Keeps the rows that are listed, or those that are not.
static void apply_list(const model *m, bool *passing, const uint64_t *ids, uint64_t count,
                       bool among)
{
    bool *listed = test_alloc(m->rows + 1, sizeof *listed);
    for (uint64_t i = 0; i < count; i++)
        if (row_of_id(ids[i]) < m->rows && corpus_id(row_of_id(ids[i])) == ids[i])
            listed[row_of_id(ids[i])] = true;
    for (uint64_t row = 0; row < m->rows; row++)
        passing[row] &= listed[row] == among;
    free(listed);
}

static bool *passing_rows(const model *m, const question *q, uint64_t query)
{
    const cgrt_query_desc *desc = &q->desc;
    bool *passing = test_alloc(m->rows + 1, sizeof *passing);
    for (uint64_t row = 0; row < m->rows; row++) {
        passing[row] = m->present[row];
        for (uint64_t i = 0; i < desc->condition_count; i++)
            passing[row] &= condition_holds(m, &desc->conditions[i], row);
    }
    if (desc->among_ids)
        apply_list(m, passing, desc->among_ids, desc->among_count, true);
    if (desc->among_set)
        apply_list(m, passing, q->among_set_ids, q->among_set_count, true);
    apply_list(m, passing, desc->exclude_ids, desc->exclude_count, false);
    apply_list(m, passing, q->exclude_set_ids, q->exclude_set_count, false);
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

static void add_ranks(const model *m, const question *q, uint64_t part, uint64_t query,
                      const bool *passing, key *keys)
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
    const uint64_t depth = q->desc.depth == CGRT_AUTO ? q->desc.k : q->desc.depth;
    for (uint64_t i = 0; i < count && i < depth; i++) {
        key *own = &keys[order[i].row];
        own->value = fmax(own->value, 0) + q->parts[part].weight / (q->desc.rrf_k + (double)i + 1);
        own->slack = own->value * 0x1p-24;
    }
    free(order);
}

static key *model_keys(const model *m, const question *q, uint64_t query)
{
    const bool fused = q->desc.combination == CGRT_COMBINE_RANKS;
    bool *passing = passing_rows(m, q, query);
    key *keys = test_alloc(m->rows + 1, sizeof *keys);
    for (uint64_t row = 0; row < m->rows; row++)
        keys[row] = passing[row] && !fused ? summed_key(m, q, query, row) : (key){-INFINITY, 0};
    for (uint64_t part = 0; fused && part < q->desc.space_count; part++)
        add_ranks(m, q, part, query, passing, keys);
    free(passing);
    return keys;
}

static bool explain(const model *m, const question *q, const char *operation, uint64_t query)
{
    const cgrt_query_desc *d = &q->desc;
    note("in %s, query %" PRIu64 " of %" PRIu64 "%s, on %" PRIu64 " rows of %s: k %" PRIu64
         ", combination %u, depth %" PRId64 ", flags %u, threshold %.9g",
         operation, query, d->query_count, d->query_ids ? " stored" : "", m->rows,
         m->whole_numbers ? "ties" : "normal values", d->k, d->combination, (int64_t)d->depth,
         d->flags, d->threshold);
    note("%" PRIu64 " conditions; among %s%" PRIu64 " and a set of %" PRIu64 "; exclude %" PRIu64
         " and a set of %" PRIu64,
         d->condition_count, d->among_ids ? "" : "no list, ", d->among_count, q->among_set_count,
         d->exclude_count, q->exclude_set_count);
    for (uint64_t i = 0; i < d->space_count; i++) {
        const cgrt_space_config *s = &m->spaces[q->space_numbers[i]];
        note("space %s: weight %g, dim %" PRIu64 ", metric %u, storage %u, placement %u, flags %u",
             s->name, q->parts[i].weight, s->dim, s->metric, s->storage, s->placement, s->flags);
    }
    return false;
}

// Strikes the hits from `keys`.
static bool hits_are_sound(const model *m, const question *q, list got, key *keys)
{
    for (uint64_t i = 0; i < got.count; i++) {
        const uint64_t row = row_of_id(got.ids[i]);
        const double value = oriented(m, q, got.scores[i]);
        const double before = i ? oriented(m, q, got.scores[i - 1]) : INFINITY;
        const char *fault = NULL;
        if (row >= m->rows || corpus_id(row) != got.ids[i] || !m->present[row])
            fault = "is not in the index";
        else if (keys[row].value == -INFINITY)
            fault = "is a repeat, or filtered out, or in no list, or has no tokens";
        else if (!(fabs(value - keys[row].value) <= keys[row].slack))
            fault = "has the wrong score";
        else if (value > before || (value == before && got.ids[i] < got.ids[i - 1]))
            fault = "is out of order";
        else if (q->desc.flags & CGRT_QUERY_THRESHOLD && value < oriented(m, q, q->desc.threshold))
            fault = "is past the threshold";
        if (fault) {
            note("hit %" PRIu64 " of %" PRIu64 " %s: id %#" PRIx64 ", row %" PRIu64
                 ", key %.9g after %.9g, the model's %.9g",
                 i, got.count, fault, got.ids[i], row, value, before,
                 row < m->rows ? keys[row].value : NAN);
            return false;
        }
        keys[row].value = -INFINITY;
    }
    return true;
}

static bool scores_tokens(const model *m, const question *q)
{
    bool tokens = false;
    for (uint64_t part = 0; part < q->desc.space_count; part++)
        tokens |= holds_tokens(m, q->space_numbers[part]);
    return tokens && q->desc.combination != CGRT_COMBINE_RANKS;
}

// A list shorter than `k` must hold every row within the threshold.
static bool list_is_right(const model *m, const question *q, uint64_t query, uint64_t k, list got)
{
    if (got.count > k) {
        note("there are %" PRIu64 " hits", got.count);
        return false;
    }
    key *keys = model_keys(m, q, query);
    const bool full = got.count == k;
    const uint64_t last = full ? row_of_id(got.ids[k - 1]) : m->rows;
    const double tied = last < m->rows && !scores_tokens(m, q) ? keys[last].value : NAN;
    double least =
        q->desc.flags & CGRT_QUERY_THRESHOLD ? oriented(m, q, q->desc.threshold) : -INFINITY;
    least = full ? oriented(m, q, got.scores[k - 1]) : least;
    bool right = hits_are_sound(m, q, got, keys);
    for (uint64_t row = 0; right && row < m->rows; row++) {
        right =
            keys[row].value - keys[row].slack <= least && (keys[row].value != tied || row < last);
        if (!right)
            note("row %" PRIu64 ", of key %.9g, is missing from %" PRIu64
                 " hits that go down to %.9g, at row %" PRIu64,
                 row, keys[row].value, got.count, least, last);
    }
    free(keys);
    return right;
}

// Visits the first and the last query, and some between.
static uint64_t next_checked(uint64_t query, uint64_t count)
{
    const uint64_t next = query + count / CHECKED_QUERIES + 1;
    return next >= count && query + 1 < count ? count - 1 : next;
}

static bool is_padded(const model *m, const question *q, list got)
{
    for (uint64_t i = got.count; i < q->desc.k; i++)
        if (got.ids[i] != UINT64_MAX || oriented(m, q, got.scores[i]) != -INFINITY) {
            note("place %" PRIu64 ", after %" PRIu64 " hits, has id %#" PRIx64 " and score %g", i,
                 got.count, got.ids[i], got.scores[i]);
            return false;
        }
    return true;
}

bool top_k_is_right(const model *m, const question *q)
{
    const uint64_t count = q->desc.query_count;
    const uint64_t k = q->desc.k;
    uint64_t *ids = test_alloc(count * k, sizeof *ids);
    float *scores = test_alloc(count * k, sizeof *scores);
    uint64_t *counts = test_alloc(count, sizeof *counts);
    MUST(cgrt_index_query(m->index, m->r->stream, &q->desc, ids, scores, counts));
    MUST(cgrt_stream_synchronize(m->r->stream));
    bool right = true;
    for (uint64_t query = 0; right && query < count; query = next_checked(query, count)) {
        const list got = {ids + query * k, scores + query * k, counts[query]};
        right = (list_is_right(m, q, query, k, got) && is_padded(m, q, got)) ||
                explain(m, q, "top k", query);
    }
    free(counts);
    free(scores);
    free(ids);
    return right;
}

// Destroys the hits.
static bool lists_are_right(const model *m, question q, const char *operation, uint64_t k,
                            cgrt_hits *hits)
{
    cgrt_hits_info info;
    cgrt_hits_info_init(&info, sizeof info);
    MUST(cgrt_hits_get_info(hits, &info));
    bool right = info.query_count == q.desc.query_count && info.limits[0] == 0;
    for (uint64_t i = 0; right && info.query_ids && i < info.query_count; i++)
        right = info.query_ids[i] == q.desc.query_ids[i];
    if (!right)
        note("%s has %" PRIu64 " lists, or the wrong ids for them", operation, info.query_count);
    for (uint64_t i = 0; right && i < info.query_count; i = next_checked(i, info.query_count)) {
        const list got = {info.ids + info.limits[i], info.scores + info.limits[i],
                          info.limits[i + 1] - info.limits[i]};
        right = list_is_right(m, &q, i, k, got) || explain(m, &q, operation, i);
    }
    cgrt_hits_destroy(hits);
    return right;
}

bool range_is_right(const model *m, const question *q)
{
    cgrt_hits *hits = NULL;
    MUST(cgrt_index_range_query(m->index, m->r->stream, &q->desc, &hits));
    question meant = *q;
    meant.desc.flags |= CGRT_QUERY_THRESHOLD;
    return lists_are_right(m, meant, "a range search", UINT64_MAX, hits);
}

bool graph_is_right(const model *m, const question *q)
{
    cgrt_hits *hits = NULL;
    MUST(cgrt_index_neighbour_graph(m->index, m->r->stream, &q->desc, NULL, NULL, &hits));
    uint64_t *ids = test_alloc(m->rows + 1, sizeof *ids);
    question meant = *q;
    meant.desc.query_ids = ids;
    meant.desc.query_count = 0;
    meant.desc.flags |= CGRT_QUERY_EXCLUDE_SELF;
    for (uint64_t row = m->rows; row-- > 0;)
        if (m->present[row])
            ids[meant.desc.query_count++] = corpus_id(row);
    const bool right = lists_are_right(m, meant, "a neighbour graph", q->desc.k, hits);
    free(ids);
    return right;
}

bool scores_are_right(const model *m, const question *q, uint64_t count, const uint64_t *ids)
{
    const uint64_t queries = q->desc.query_count;
    float *scores = test_alloc(queries * count + 1, sizeof *scores);
    MUST(cgrt_index_score(m->index, m->r->stream, &q->desc, count, ids, scores));
    MUST(cgrt_stream_synchronize(m->r->stream));
    bool right = true;
    for (uint64_t query = 0; right && query < queries; query = next_checked(query, queries))
        for (uint64_t i = 0; right && i < count; i++) {
            const key want = summed_key(m, q, query, row_of_id(ids[i]));
            const double got = oriented(m, q, scores[query * count + i]);
            if (got == want.value || fabs(got - want.value) <= want.slack)
                continue;
            note("id %" PRIu64 " of %" PRIu64 ", row %" PRIu64
                 ", has key %.9g; the model's is %.9g, within %.3g",
                 i, count, row_of_id(ids[i]), got, want.value, want.slack);
            right = explain(m, q, "scoring", query);
        }
    free(scores);
    return right;
}
