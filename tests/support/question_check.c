// Comparing the index's answers with the model's.
#include "question.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { CHECKED_QUERIES = 4 };

typedef struct list {
    const uint64_t *ids;
    const float *scores;
    uint64_t count;
} list;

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
    bool own_conditions = false;
    for (uint64_t i = 0; i < d->condition_count; i++)
        own_conditions |= d->conditions[i].query_values || d->conditions[i].value_offsets;
    note("each query has its own:%s%s%s", own_conditions ? " conditions" : "",
         d->among_offsets ? " among" : "", d->exclude_offsets ? " exclude" : "");
    for (uint64_t i = 0; i < d->condition_count; i++)
        note("condition on %s: comparison %u, flags %u, value %#" PRIx64 ", %" PRIu64 " listed",
             d->conditions[i].attribute ? d->conditions[i].attribute : "others",
             d->conditions[i].comparison, d->conditions[i].flags, d->conditions[i].value,
             d->conditions[i].value_count);
    if (d->group_by)
        note("grouped by %s", d->group_by);
    for (uint64_t i = 0; i < d->space_count; i++) {
        if (q->parts[i].from_space)
            note("from space %s:", q->parts[i].from_space);
        const cgrt_space_config *s = &m->spaces[q->space_numbers[i]];
        note("space %s: weight %g, dim %" PRIu64 ", metric %u, storage %u, placement %u, flags %u",
             s->name, q->parts[i].weight, s->dim, s->metric, s->storage, s->placement, s->flags);
    }
    return false;
}

static float lowest(row_key own)
{
    return (float)(own.value - own.slack);
}

static bool rounds_to(row_key own, double value)
{
    return value >= lowest(own) && value <= (float)(own.value + own.slack);
}

// The place of the first hit in this row's group, or else the number of hits.
static uint64_t place_of_group(const model *m, const question *q, list got, uint64_t row)
{
    if (!q->desc.group_by)
        return got.count;
    const uint64_t attribute = attribute_named(q->desc.group_by);
    const uint64_t *values = m->attributes[attribute];
    uint64_t place = 0;
    while (place < got.count && compare_values(attribute_types[attribute], values[row],
                                               values[row_of_id(got.ids[place])]) != 0)
        place++;
    return place;
}

static bool hits_are_sound(const model *m, const question *q, list got, const row_key *keys,
                           bool *is_hit)
{
    for (uint64_t i = 0; i < got.count; i++) {
        const uint64_t row = row_of_id(got.ids[i]);
        const double value = oriented(m, q, got.scores[i]);
        const double before = i ? oriented(m, q, got.scores[i - 1]) : INFINITY;
        const char *fault = NULL;
        if (row >= m->rows || corpus_id(row) != got.ids[i] || !m->present[row])
            fault = "is not in the index";
        else if (is_hit[row] || keys[row].value == -INFINITY)
            fault = "is a repeat, or filtered out, or in no list, or has no vector";
        else if (place_of_group(m, q, (list){got.ids, got.scores, i}, row) < i)
            fault = "repeats a group";
        else if (!rounds_to(keys[row], value))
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
        is_hit[row] = true;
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

// Whether a row that is no hit may come after the hit in this place.
static bool may_follow(const model *m, const question *q, list got, uint64_t place,
                       const row_key *keys, uint64_t row)
{
    const uint64_t hit = row_of_id(got.ids[place]);
    const double least = oriented(m, q, got.scores[place]);
    // A later row has a lower id, and so wins a tie.
    if (row < hit)
        return lowest(keys[row]) <= least;
    return lowest(keys[row]) < least && (scores_tokens(m, q) || keys[row].value != keys[hit].value);
}

// A row must come after its group's hit, or after the last of a full list. A list shorter than `k`
// must hold every other row within the threshold.
static bool list_is_right(const model *m, const question *q, uint64_t query, uint64_t k, list got)
{
    if (got.count > k) {
        note("there are %" PRIu64 " hits", got.count);
        return false;
    }
    row_key *keys = model_keys(m, q, query);
    bool *is_hit = test_alloc(m->rows + 1, sizeof *is_hit);
    const double least =
        q->desc.flags & CGRT_QUERY_THRESHOLD ? oriented(m, q, q->desc.threshold) : -INFINITY;
    bool right = hits_are_sound(m, q, got, keys, is_hit);
    for (uint64_t row = 0; right && row < m->rows; row++) {
        if (is_hit[row] || keys[row].value == -INFINITY)
            continue;
        const uint64_t grouped = place_of_group(m, q, got, row);
        const uint64_t place = grouped == k ? k - 1 : grouped;
        right =
            place < got.count ? may_follow(m, q, got, place, keys, row) : lowest(keys[row]) < least;
        if (!right)
            note("row %" PRIu64 ", of key %.9g, is missing from %" PRIu64
                 " hits, and should be before place %" PRIu64,
                 row, keys[row].value, got.count, place);
    }
    free(is_hit);
    free(keys);
    return right;
}

// Visits the first and the last query, and some between.
static uint64_t next_after(uint64_t query, uint64_t step, uint64_t count)
{
    return query + step >= count && query + 1 < count ? count - 1 : query + step;
}

static uint64_t usual_step(uint64_t count)
{
    return count / CHECKED_QUERIES + 1;
}

static uint64_t next_checked(uint64_t query, uint64_t count)
{
    return next_after(query, usual_step(count), count);
}

static bool is_padded(const model *m, const question *q, uint64_t query, list got)
{
    const bool with_nan = lacks_vector(m, q, query);
    for (uint64_t i = got.count; i < q->desc.k; i++)
        if (got.ids[i] != UINT64_MAX ||
            (with_nan ? !isnan(got.scores[i]) : oriented(m, q, got.scores[i]) != -INFINITY)) {
            note("place %" PRIu64 ", after %" PRIu64 " hits, has id %#" PRIx64 " and score %g", i,
                 got.count, got.ids[i], got.scores[i]);
            return false;
        }
    return true;
}

bool hits_are_right(const model *m, const question *q, uint64_t query, const uint64_t *ids,
                    const float *scores, uint64_t count)
{
    const list got = {ids, scores, count};
    return (list_is_right(m, q, query, q->desc.k, got) && is_padded(m, q, query, got)) ||
           explain(m, q, "top k", query);
}

bool top_k_is_right_every(const model *m, const question *q, uint64_t step)
{
    const uint64_t count = q->desc.query_count;
    const uint64_t k = q->desc.k;
    uint64_t *ids = test_alloc(count * k, sizeof *ids);
    float *scores = test_alloc(count * k, sizeof *scores);
    uint64_t *counts = test_alloc(count, sizeof *counts);
    MUST(cgrt_index_query(m->index, m->r->stream, &q->desc, ids, scores, counts));
    MUST(cgrt_stream_synchronize(m->r->stream));
    bool right = true;
    for (uint64_t query = 0; right && query < count; query = next_after(query, step, count))
        right = hits_are_right(m, q, query, ids + query * k, scores + query * k, counts[query]);
    free(counts);
    free(scores);
    free(ids);
    return right;
}

bool top_k_is_right(const model *m, const question *q)
{
    return top_k_is_right_every(m, q, usual_step(q->desc.query_count));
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

// The key that scoring should give, or NaN. `part` is used only for each space's scores.
static row_key listed_key(const model *m, const question *q, uint64_t part, uint64_t query,
                          uint64_t id)
{
    const uint64_t row = row_of_id(id);
    const bool is_there = row < m->rows && corpus_id(row) == id && m->present[row];
    if (!(q->desc.flags & CGRT_QUERY_EACH_SPACE)) {
        if (lacks_vector(m, q, query))
            return (row_key){NAN, 0};
        return is_there ? summed_key(m, q, query, row) : (row_key){-INFINITY, 0};
    }
    const row_key own = is_there ? part_key(m, q, part, query, row) : (row_key){NAN, 0};
    const double unmatched = is_sparse(m, q->space_numbers[part]) ? 0 : NAN;
    return own.value == -INFINITY ? (row_key){unmatched, 0} : own;
}

static bool line_is_right(const model *m, const question *q, uint64_t part, uint64_t query,
                          list got)
{
    const bool negated = m->spaces[q->space_numbers[part]].metric == CGRT_METRIC_L2;
    for (uint64_t i = 0; i < got.count; i++) {
        const row_key want = listed_key(m, q, part, query, got.ids[i]);
        const double key = q->desc.flags & CGRT_QUERY_EACH_SPACE
                               ? (negated ? -got.scores[i] : got.scores[i])
                               : oriented(m, q, got.scores[i]);
        if (isnan(want.value) ? isnan(key) : rounds_to(want, key))
            continue;
        note("id %" PRIu64 " of %" PRIu64 ", row %" PRIu64 ", has key %.9g in line %" PRIu64
             "; the model's is %.9g, within %.3g",
             i, got.count, row_of_id(got.ids[i]), key, part, want.value, want.slack);
        return explain(m, q, "scoring", query);
    }
    return true;
}

bool scores_are_right(const model *m, const question *q, uint64_t count, const uint64_t *ids)
{
    const uint64_t queries = q->desc.query_count;
    const uint64_t lines = q->desc.flags & CGRT_QUERY_EACH_SPACE ? q->desc.space_count : 1;
    float *scores = test_alloc(queries * lines * count + 1, sizeof *scores);
    MUST(cgrt_index_score(m->index, m->r->stream, &q->desc, count, ids, scores));
    MUST(cgrt_stream_synchronize(m->r->stream));
    question meant = *q;
    meant.is_scoring = true;
    bool right = true;
    for (uint64_t query = 0; right && query < queries; query = next_checked(query, queries)) {
        const uint64_t *own = q->desc.flags & CGRT_QUERY_OWN_IDS ? ids + query * count : ids;
        for (uint64_t line = 0; right && line < lines; line++)
            right = line_is_right(m, &meant, line, query,
                                  (list){own, scores + (query * lines + line) * count, count});
    }
    free(scores);
    return right;
}

bool selection_is_right(const model *m, const question *q)
{
    uint64_t *ids = test_alloc(m->rows + 1, sizeof *ids);
    uint64_t counted = 0;
    uint64_t listed = 0;
    cgrt_query_desc filter = q->desc;
    filter.query_count = 0;
    MUST(cgrt_index_select(m->index, m->r->stream, &filter, 0, NULL, &counted));
    MUST(cgrt_index_select(m->index, m->r->stream, &filter, counted, ids, &listed));
    bool *passing = passing_rows(m, q, 0);
    bool right = true;
    uint64_t count = 0;
    for (uint64_t row = m->rows; row-- > 0;)
        right &= !passing[row] || ids[count++] == corpus_id(row);
    free(passing);
    free(ids);
    if (right && counted == count && listed == count)
        return true;
    note("%" PRIu64 " rows were counted and %" PRIu64 " listed; the model has %" PRIu64, counted,
         listed, count);
    return explain(m, q, "a selection", 0);
}
