// Merging the results of several searches, on the host.
#include "search/query.h"

#include <stdlib.h>
#include <string.h>

static const cgrt_merge_desc defaults = {.k = 10};
static const cg_layout layout = {"cgrt_merge_desc", sizeof defaults, &defaults};

void cgrt_merge_desc_init(cgrt_merge_desc *desc, uint64_t size)
{
    cg_sized_init(&layout, desc, size);
}

// A list's best hit that has not been taken, and where the list goes on and ends.
typedef struct head {
    cg_hit hit;
    uint64_t at;
    uint64_t end;
} head;

typedef struct merge {
    cgrt_merge_desc desc;
    const uint64_t *ids;
    const float *scores;
    // The best on top.
    head *heap;
    uint64_t heads;
    // The ids that the query has got so far.
    cg_set taken;
} merge;

// Turns a score into a key, of which higher is better, and back.
static float oriented(const merge *m, float value)
{
    return m->desc.metric == CGRT_METRIC_L2 ? 0 - value : value;
}

static cg_hit hit_at(const merge *m, uint64_t at)
{
    return (cg_hit){.id = m->ids[at], .key = oriented(m, m->scores[at])};
}

static cgrt_error *check_order(const merge *m)
{
    const cgrt_merge_desc *desc = &m->desc;
    for (uint64_t row = 0; row < desc->list_count * desc->query_count; row++)
        for (uint64_t first = row * desc->k, at = first; at < first + desc->k; at++)
            if (m->ids[at] != CG_NO_ID &&
                (isnan(m->scores[at]) ||
                 (at > first &&
                  (m->ids[at - 1] == CG_NO_ID || cg_is_better(hit_at(m, at), hit_at(m, at - 1))))))
                return cg_invalid("list %" PRIu64 " of query %" PRIu64
                                  " is out of order at rank %" PRIu64
                                  "; was it searched with this metric?",
                                  row / desc->query_count, row % desc->query_count, at - first);
    return NULL;
}

static void sift_down(merge *m, uint64_t at)
{
    const head sinking = m->heap[at];
    for (uint64_t child = 0; (child = 2 * at + 1) < m->heads; at = child) {
        child += child + 1 < m->heads && cg_is_better(m->heap[child + 1].hit, m->heap[child].hit);
        if (!cg_is_better(m->heap[child].hit, sinking.hit))
            break;
        m->heap[at] = m->heap[child];
    }
    m->heap[at] = sinking;
}

static cg_hit take_best(merge *m)
{
    head *top = m->heap;
    cg_hit best = top->hit;
    if (++top->at < top->end && m->ids[top->at] != CG_NO_ID)
        top->hit = hit_at(m, top->at);
    else
        *top = m->heap[--m->heads];
    sift_down(m, 0);
    return best;
}

// Returns whether the id is new. Hits come best first, so a repeat is never the better one.
static bool take_id(cg_set taken, uint64_t id)
{
    uint64_t cell = cg_set_home(taken.seed, taken.bits, id);
    while (taken.cells[cell] != id && taken.cells[cell] != CG_NO_ID)
        cell = (cell + 1) & (((uint64_t)1 << taken.bits) - 1);
    const bool is_new = taken.cells[cell] != id;
    taken.cells[cell] = id;
    return is_new;
}

static uint64_t merge_query(merge *m, uint64_t query, uint64_t *ids, float *scores)
{
    uint64_t k = m->desc.k;
    float padding = oriented(m, -INFINITY);
    m->heads = 0;
    for (uint64_t list = 0; list < m->desc.list_count; list++) {
        uint64_t at = (list * m->desc.query_count + query) * k;
        if (m->ids[at] != CG_NO_ID)
            m->heap[m->heads++] = (head){hit_at(m, at), at, at + k};
        else if (isnan(m->scores[at]))
            padding = NAN;
    }
    for (uint64_t at = m->heads / 2; at-- > 0;)
        sift_down(m, at);
    memset(m->taken.cells, 0xFF, cg_set_bytes(m->taken));
    uint64_t count = 0;
    while (count < k && m->heads) {
        cg_hit best = take_best(m);
        ids[count] = best.id;
        scores[count] = oriented(m, best.key);
        count += take_id(m->taken, best.id);
    }
    for (uint64_t rank = count; rank < k; rank++) {
        ids[rank] = CG_NO_ID;
        scores[rank] = padding;
    }
    return count;
}

static cgrt_error *check_arrays(const merge *m, const uint64_t *ids, const float *scores,
                                const uint64_t *counts)
{
    uint64_t hits = 0;
    uint64_t bytes = 0;
    if (__builtin_mul_overflow(m->desc.query_count, m->desc.k, &hits) ||
        __builtin_mul_overflow(hits, m->desc.list_count, &bytes) || bytes > UINT64_MAX / 16)
        return cg_invalid("list_count times query_count times k is too large");
    enum { INPUTS = 2 };
    const struct {
        const char *name;
        const void *data;
        uint64_t bytes;
    } arrays[] = {{"list_ids", m->ids, bytes * sizeof *ids},
                  {"list_scores", m->scores, bytes * sizeof *scores},
                  {"ids", ids, hits * sizeof *ids},
                  {"scores", scores, hits * sizeof *scores},
                  {"counts", counts, m->desc.query_count * sizeof *counts}};
    for (unsigned i = 0; i < CG_COUNT(arrays) - !counts; i++) {
        if (!cg_host_range_mapped(arrays[i].data, arrays[i].bytes))
            return cg_invalid("%s (%p) is not %" PRIu64 " bytes of host memory", arrays[i].name,
                              arrays[i].data, arrays[i].bytes);
        for (unsigned j = 0; i >= INPUTS && j < i; j++)
            if (cg_overlaps(arrays[i].data, arrays[i].bytes, arrays[j].data, arrays[j].bytes))
                return cg_invalid("%s overlaps %s", arrays[i].name, arrays[j].name);
    }
    return NULL;
}

static cgrt_error *run(const cgrt_merge_desc *desc, merge m, uint64_t *ids, float *scores,
                       uint64_t *counts)
{
    CG_TRY(cg_sized_read(&layout, desc, &m.desc));
    CG_TRY(cg_check_k("k", m.desc.k));
    CG_TRY(cg_check_metric(m.desc.metric));
    if (m.desc.flags)
        return cg_invalid("flags is %#x, but a merge has none", m.desc.flags);
    if (!m.desc.list_count)
        return cg_invalid("list_count is 0");
    if (!m.desc.query_count)
        return NULL;
    CG_TRY(check_arrays(&m, ids, scores, counts));
    CG_TRY(check_order(&m));
    m.heap = calloc(m.desc.list_count, sizeof *m.heap);
    m.taken.seed = cg_random_seed();
    m.taken.bits = cg_set_bits(m.desc.k);
    m.taken.cells = malloc(cg_set_bytes(m.taken));
    cgrt_error *error = m.heap && m.taken.cells ? NULL : cg_error_no_host_memory();
    for (uint64_t query = 0; !error && query < m.desc.query_count; query++) {
        uint64_t count = merge_query(&m, query, ids + query * m.desc.k, scores + query * m.desc.k);
        if (counts)
            counts[query] = count;
    }
    free(m.taken.cells);
    free(m.heap);
    return error;
}

cgrt_error *cgrt_search_merge(const cgrt_merge_desc *desc, const uint64_t *list_ids,
                              const float *list_scores, uint64_t *ids, float *scores,
                              uint64_t *counts)
{
    CG_REQUIRE(desc);
    return cg_result_in(
        run(desc, (merge){.ids = list_ids, .scores = list_scores}, ids, scores, counts), __func__);
}
