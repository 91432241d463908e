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
    for (uint64_t i = 0; i < d->space_count; i++) {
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

// Strikes the hits from `keys`.
static bool hits_are_sound(const model *m, const question *q, list got, row_key *keys)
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
    row_key *keys = model_keys(m, q, query);
    const bool full = got.count == k;
    const uint64_t last = full ? row_of_id(got.ids[k - 1]) : m->rows;
    const double tied = last < m->rows && !scores_tokens(m, q) ? keys[last].value : NAN;
    double least =
        q->desc.flags & CGRT_QUERY_THRESHOLD ? oriented(m, q, q->desc.threshold) : -INFINITY;
    least = full ? oriented(m, q, got.scores[k - 1]) : least;
    bool right = hits_are_sound(m, q, got, keys);
    for (uint64_t row = 0; right && row < m->rows; row++) {
        // A later row has a lower id, and so wins a tie.
        const bool loses_ties = full && row < last;
        right = keys[row].value == -INFINITY ||
                (loses_ties ? lowest(keys[row]) <= least
                            : lowest(keys[row]) < least && keys[row].value != tied);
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

bool hits_are_right(const model *m, const question *q, uint64_t query, const uint64_t *ids,
                    const float *scores, uint64_t count)
{
    const list got = {ids, scores, count};
    return (list_is_right(m, q, query, q->desc.k, got) && is_padded(m, q, got)) ||
           explain(m, q, "top k", query);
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
    for (uint64_t query = 0; right && query < count; query = next_checked(query, count))
        right = hits_are_right(m, q, query, ids + query * k, scores + query * k, counts[query]);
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
    question meant = *q;
    meant.is_scoring = true;
    bool right = true;
    for (uint64_t query = 0; right && query < queries; query = next_checked(query, queries))
        for (uint64_t i = 0; right && i < count; i++) {
            const uint64_t id = ids[(q->desc.flags & CGRT_QUERY_OWN_IDS ? query * count : 0) + i];
            const row_key want = id == UINT64_MAX ? (row_key){-INFINITY, 0}
                                                  : summed_key(m, &meant, query, row_of_id(id));
            const double got = oriented(m, q, scores[query * count + i]);
            if (rounds_to(want, got))
                continue;
            note("id %" PRIu64 " of %" PRIu64 ", row %" PRIu64
                 ", has key %.9g; the model's is %.9g, within %.3g",
                 i, count, row_of_id(id), got, want.value, want.slack);
            right = explain(m, q, "scoring", query);
        }
    free(scores);
    return right;
}
