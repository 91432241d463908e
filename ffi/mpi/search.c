// The collective search. Each rank searches its shard, then merges the lists of a share of the
// queries, so that traffic and merging for a rank do not grow with their number.
#include "layer.h"

#include <inttypes.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

// Hits that a rank exchanges at a time, which also keeps MPI's counts within an int.
enum { BATCH_HITS = 1 << 22, DIGESTED_VALUES = 1 << 18 };

typedef struct hits {
    uint64_t *ids;
    float *scores;
} hits;

typedef struct search {
    team all;
    cgrt_stream *stream;
    uint64_t query_count;
    uint64_t k;
    uint64_t dim;
    // What orders the scores.
    cgrt_metric metric;
    // Of the queries and their weights, to see that all ranks were given the same.
    uint64_t digest;
    // Queries that each rank merges in one round.
    uint64_t share;
    // This rank's, padded to whole rounds, which become the result; and one round's lists to merge.
    hits own;
    hits lists;
    hits merged;
    uint64_t *counts;
} search;

static bool allocate(hits *made, uint64_t count)
{
    made->ids = calloc(count, sizeof *made->ids);
    made->scores = calloc(count, sizeof *made->scores);
    return made->ids && made->scores;
}

static cgrt_error *read_shape(search *s, cgrt_index *shard, uint64_t query_count, uint64_t k)
{
    s->query_count = query_count;
    s->k = k;
    if (k < 1 || k > CGRT_SEARCH_MAX_K || query_count > UINT32_MAX)
        return team_error(&s->all, CGRT_ERROR_INVALID_ARGUMENT,
                          "k must be 1 to %d, and query_count below 2^32", CGRT_SEARCH_MAX_K);
    cgrt_index_info info;
    cgrt_index_info_init(&info, sizeof info);
    CGRT_CHECK(cgrt_index_get_info(shard, &info));
    s->dim = info.dim;
    s->metric = info.metric;
    return NULL;
}

static const cgrt_space_queries *listed_space(const cgrt_query_desc *desc, uint64_t number)
{
    return (const void *)((const char *)desc->spaces + number * desc->spaces->struct_size);
}

static void add_to_digest(search *s, const void *words, uint64_t count)
{
    // Each word has a factor of its own, and no step waits for a product.
    uint64_t sum = 0;
    for (uint64_t i = 0; i < count; i++) {
        uint32_t word = 0;
        memcpy(&word, (const char *)words + i * sizeof word, sizeof word);
        sum += (uint64_t)word * ((uint32_t)i * 0x9E3779B2U + 1);
    }
    s->digest = (s->digest ^ sum) * 0x9E3779B97F4A7C15U;
    s->digest ^= s->digest >> 32;
}

// The search has checked the array, which may be in any kind of memory.
static cgrt_error *digest_vectors(search *s, const float *values, uint64_t first, uint64_t end,
                                  uint64_t dim, uint64_t ld)
{
    if (first == end)
        return NULL;
    ld = ld == CGRT_AUTO ? dim : ld;
    const uint64_t batch = DIGESTED_VALUES / ld + 1;
    const uint64_t most = end - first < batch ? end - first : batch;
    float *rows = malloc(((most - 1) * ld + dim) * sizeof *rows);
    if (!rows)
        return team_error(&s->all, CGRT_ERROR_OUT_OF_MEMORY, "out of host memory for the queries");
    cgrt_error *error = NULL;
    for (; first < end && !error; first += batch) {
        uint64_t count = end - first < batch ? end - first : batch;
        error = cgrt_memory_copy(s->stream, rows, values + first * ld,
                                 ((count - 1) * ld + dim) * sizeof *rows);
        for (uint64_t i = 0; i < count && !error; i++)
            add_to_digest(s, rows + i * ld, dim);
    }
    free(rows);
    return error;
}

// After the search, which has checked the list. One space's own scores are ordered by its metric,
// and a weighted sum as dot products are.
static cgrt_error *read_spaces(search *s, cgrt_index *shard, const cgrt_query_desc *desc)
{
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    CGRT_CHECK(cgrt_index_get_schema(shard, &schema));
    uint64_t used = 0;
    for (uint64_t i = 0; i < desc->space_count; i++) {
        const cgrt_space_queries *given = listed_space(desc, i);
        if (given->weight == 0)
            continue;
        const cgrt_space_config *space = schema.spaces;
        while (schema.space_count > 1 && strcmp(space->name, given->space ? given->space : "") != 0)
            space = (const void *)((const char *)space + space->struct_size);
        bool has_own_scores =
            !used++ && given->weight == 1 && desc->combination == CGRT_COMBINE_AUTO;
        s->metric = has_own_scores ? space->metric : CGRT_METRIC_DOT;
        add_to_digest(s, &given->weight, sizeof given->weight / sizeof(uint32_t));
        const uint64_t *offsets = given->token_offsets;
        for (uint64_t query = 0; offsets && query < s->query_count; query++)
            add_to_digest(s, &(uint32_t){(uint32_t)(offsets[query + 1] - offsets[query])}, 1);
        const uint64_t first = offsets ? offsets[0] : 0;
        const uint64_t end = offsets ? offsets[s->query_count] : s->query_count;
        const bool is_sparse = space->flags & CGRT_SPACE_SPARSE;
        CGRT_CHECK(
            digest_vectors(s, given->values, first, end, is_sparse ? 1 : space->dim, given->ld));
        if (is_sparse && first < end)
            add_to_digest(s, given->terms + first, end - first);
    }
    return NULL;
}

static cgrt_error *check_query(const search *s, const cgrt_query_desc *desc)
{
    if (desc->combination == CGRT_COMBINE_RANKS || desc->query_ids)
        return team_error(&s->all, CGRT_ERROR_UNSUPPORTED,
                          "rank fusion and query_ids need all rows in one index");
    if (desc->struct_size > offsetof(cgrt_query_desc, group_by) && desc->group_by)
        return team_error(&s->all, CGRT_ERROR_UNSUPPORTED, "group_by needs all rows in one index");
    if (desc->struct_size > offsetof(cgrt_query_desc, on_done) && desc->on_done)
        return team_error(&s->all, CGRT_ERROR_UNSUPPORTED,
                          "a collective search is done on return; leave on_done NULL");
    if (!desc->spaces || !desc->space_count ||
        desc->spaces->struct_size < offsetof(cgrt_space_queries, terms))
        return team_error(&s->all, CGRT_ERROR_INVALID_ARGUMENT,
                          "desc has no spaces that cgrt_space_queries_init prepared");
    return NULL;
}

static cgrt_error *make_room(search *s)
{
    uint64_t ranks = (uint64_t)s->all.size;
    uint64_t k = s->k;
    uint64_t even_share = (s->query_count + ranks - 1) / ranks;
    uint64_t most = BATCH_HITS / k / ranks + 1;
    s->share = even_share < most ? even_share : most;
    if (!allocate(&s->own, (s->query_count + s->share * ranks) * k + 1) ||
        !allocate(&s->lists, s->share * ranks * k + 1) || !allocate(&s->merged, s->share * k + 1) ||
        !(s->counts = calloc(s->query_count + 1, sizeof *s->counts)))
        return team_error(&s->all, CGRT_ERROR_OUT_OF_MEMORY, "out of host memory for the hits");
    memset(s->own.ids + s->query_count * k, 0xFF, s->share * ranks * k * sizeof *s->own.ids);
    return NULL;
}

// Also after a failure: a part of the search may be queued, and the arrays are soon freed.
static cgrt_error *wait_for_shard(const search *s, cgrt_error *error)
{
    cgrt_error *waiting = cgrt_stream_synchronize(s->stream);
    if (error)
        cgrt_error_destroy(waiting);
    return error ? error : waiting;
}

static cgrt_error *check_pointers(const search *s, const cgrt_index *shard, const void *desc)
{
    if (!shard || !s->stream || !desc)
        return team_error(&s->all, CGRT_ERROR_INVALID_ARGUMENT, "shard, stream or desc is NULL");
    return NULL;
}

static cgrt_error *search_shard(search *s, cgrt_index *shard, const cgrt_search_desc *desc,
                                const void *queries)
{
    CGRT_CHECK(check_pointers(s, shard, desc));
    if (desc->struct_size < offsetof(cgrt_search_desc, query_ld))
        return team_error(&s->all, CGRT_ERROR_INVALID_ARGUMENT,
                          "desc has no query_count and k; prepare it with cgrt_search_desc_init");
    CGRT_CHECK(read_shape(s, shard, desc->query_count, desc->k));
    CGRT_CHECK(make_room(s));
    CGRT_CHECK(wait_for_shard(
        s, cgrt_index_search(shard, s->stream, desc, queries, s->own.ids, s->own.scores, NULL)));
    bool has_ld = desc->struct_size > offsetof(cgrt_search_desc, query_ld);
    return digest_vectors(s, queries, 0, s->query_count, s->dim,
                          has_ld ? desc->query_ld : CGRT_AUTO);
}

static cgrt_error *query_shard(search *s, cgrt_index *shard, const cgrt_query_desc *desc)
{
    CGRT_CHECK(check_pointers(s, shard, desc));
    if (desc->struct_size < offsetof(cgrt_query_desc, dtype))
        return team_error(&s->all, CGRT_ERROR_INVALID_ARGUMENT,
                          "desc is too short; prepare it with cgrt_query_desc_init");
    CGRT_CHECK(read_shape(s, shard, desc->query_count, desc->k));
    CGRT_CHECK(check_query(s, desc));
    CGRT_CHECK(make_room(s));
    CGRT_CHECK(wait_for_shard(
        s, cgrt_index_query(shard, s->stream, desc, s->own.ids, s->own.scores, NULL)));
    return s->query_count ? read_spaces(s, shard, desc) : NULL;
}

static cgrt_error *check_same_shape(const search *s)
{
    enum { FIELDS = 5 };
    static const char *const names[FIELDS] = {"query_count", "k", "the shards' dim",
                                              "the shards' metric",
                                              "the digest of the queries and their weights"};
    // The largest of each, and of its complement, which gives the smallest.
    uint64_t values[2 * FIELDS] = {s->query_count, s->k, s->dim, s->metric, s->digest & INT64_MAX};
    for (int i = 0; i < FIELDS; i++)
        values[FIELDS + i] = INT64_MAX - values[i];
    CGRT_CHECK(team_result(&s->all, MPI_Allreduce(MPI_IN_PLACE, values, 2 * FIELDS, MPI_UINT64_T,
                                                  MPI_MAX, s->all.communicator)));
    for (int i = 0; i < FIELDS; i++)
        if (values[i] != INT64_MAX - values[FIELDS + i])
            return team_error(&s->all, CGRT_ERROR_INVALID_ARGUMENT,
                              "the ranks disagree on %s: %" PRIu64 " and %" PRIu64, names[i],
                              INT64_MAX - values[FIELDS + i], values[i]);
    return NULL;
}

typedef int (*collective)(const void *, int, MPI_Datatype, void *, int, MPI_Datatype, MPI_Comm);

static cgrt_error *exchange(const search *s, collective move, hits from, hits to)
{
    int count = (int)(s->share * s->k);
    CGRT_CHECK(team_result(&s->all, move(from.ids, count, MPI_UINT64_T, to.ids, count, MPI_UINT64_T,
                                         s->all.communicator)));
    return team_result(&s->all, move(from.scores, count, MPI_FLOAT, to.scores, count, MPI_FLOAT,
                                     s->all.communicator));
}

// A rank whose merge fails goes on exchanging, so that nobody waits for it in vain.
static cgrt_error *merge_all(search *s, cgrt_error **failure)
{
    cgrt_merge_desc merge;
    cgrt_merge_desc_init(&merge, sizeof merge);
    merge.list_count = (uint64_t)s->all.size;
    merge.query_count = s->share;
    merge.k = s->k;
    merge.metric = s->metric;
    for (uint64_t first = 0; first < s->query_count; first += s->share * merge.list_count) {
        const hits round = {s->own.ids + first * merge.k, s->own.scores + first * merge.k};
        CGRT_CHECK(exchange(s, MPI_Alltoall, round, s->lists));
        if (!*failure)
            *failure = cgrt_search_merge(&merge, s->lists.ids, s->lists.scores, s->merged.ids,
                                         s->merged.scores, NULL);
        CGRT_CHECK(exchange(s, MPI_Allgather, s->merged, round));
    }
    return NULL;
}

static cgrt_error *deliver(const search *s, uint64_t *ids, float *scores, uint64_t *counts)
{
    uint64_t total = s->query_count * s->k;
    CGRT_CHECK(cgrt_memory_copy(s->stream, ids, s->own.ids, total * sizeof *ids));
    CGRT_CHECK(cgrt_memory_copy(s->stream, scores, s->own.scores, total * sizeof *scores));
    if (!counts)
        return NULL;
    for (uint64_t i = 0; i < total; i++)
        s->counts[i / s->k] += s->own.ids[i] != UINT64_MAX;
    return cgrt_memory_copy(s->stream, counts, s->counts, s->query_count * sizeof *counts);
}

static cgrt_error *run(search *s, cgrt_error *local, uint64_t *ids, float *scores, uint64_t *counts)
{
    CGRT_CHECK(team_agree(&s->all, local));
    CGRT_CHECK(check_same_shape(s));
    cgrt_error *failure = NULL;
    cgrt_error *broken = merge_all(s, &failure);
    if (broken) {
        cgrt_error_destroy(failure);
        return broken;
    }
    return team_agree(&s->all, failure ? failure : deliver(s, ids, scores, counts));
}

// Takes how this rank's own search ended.
static cgrt_error *finish(search *s, cgrt_error *local, uint64_t *ids, float *scores,
                          uint64_t *counts)
{
    if (!local && s->query_count && (!ids || !scores))
        local = team_error(&s->all, CGRT_ERROR_INVALID_ARGUMENT, "ids or scores is NULL");
    cgrt_error *error = run(s, local, ids, scores, counts);
    const hits held[] = {s->own, s->lists, s->merged};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) {
        free(held[i].ids);
        free(held[i].scores);
    }
    free(s->counts);
    return error;
}

cgrt_error *cgrt_mpi_search(MPI_Comm communicator, cgrt_index *shard, cgrt_stream *stream,
                            const cgrt_search_desc *desc, const void *queries, uint64_t *ids,
                            float *scores, uint64_t *counts)
{
    search s = {.stream = stream};
    CGRT_CHECK(team_open(communicator, __func__, &s.all));
    return finish(&s, search_shard(&s, shard, desc, queries), ids, scores, counts);
}

cgrt_error *cgrt_mpi_query(MPI_Comm communicator, cgrt_index *shard, cgrt_stream *stream,
                           const cgrt_query_desc *desc, uint64_t *ids, float *scores,
                           uint64_t *counts)
{
    search s = {.stream = stream};
    CGRT_CHECK(team_open(communicator, __func__, &s.all));
    return finish(&s, query_shard(&s, shard, desc), ids, scores, counts);
}
