// One rank of the tests of libcgrt-mpi. Prints a line for each check that holds on every rank.
#include "support/corpus.h"
#include "support/model.h"

#include <cgrt_mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS = 3000, DIM = 24 };
static int rank;
static int ranks;

static void all_ok(bool passed, const char *name)
{
    int everywhere = passed;
    MPI_Allreduce(MPI_IN_PLACE, &everywhere, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    if (rank == 0)
        ok(everywhere, "%s", name);
}

// Shards grow with the rank, and of three or more the second is empty. Rows repeat, for ties.
static corpus shard_of(const rig *r, cgrt_metric metric, uint64_t part, uint64_t parts)
{
    corpus c = corpus_new(r, metric, CGRT_DTYPE_F32, ROWS, DIM, 1);
    memcpy(c.values + (size_t)(ROWS - 100) * DIM, c.values, sizeof(float) * 100 * DIM);
    uint64_t cuts[2];
    for (uint64_t i = 0; i < 2; i++) {
        uint64_t at = parts >= 3 && part + i == 2 ? 1 : part + i;
        cuts[i] = ROWS * at * at * at / (parts * parts * parts);
    }
    corpus_add(&c, cuts[0], cuts[1] - cuts[0]);
    return c;
}

static bool equals_one_index(const rig *r, MPI_Comm communicator, cgrt_metric metric,
                             cgrt_search_desc desc)
{
    int part = 0;
    int parts = 0;
    MPI_Comm_rank(communicator, &part);
    MPI_Comm_size(communicator, &parts);
    corpus whole = shard_of(r, metric, 0, 1);
    corpus shard = shard_of(r, metric, part, parts);
    uint64_t hits = desc.query_count * desc.k;
    uint64_t *ids = test_alloc(2 * (hits + desc.query_count), sizeof *ids);
    uint64_t *want_ids = ids + hits + desc.query_count;
    float *scores = test_alloc(2 * hits, sizeof *scores);
    float *on_device = take(r->pool, r->stream, hits * sizeof *scores);
    MUST(cgrt_mpi_search(communicator, shard.index, r->stream, &desc, whole.values, ids, on_device,
                         ids + hits));
    MUST(cgrt_memory_copy(r->stream, scores, on_device, hits * sizeof *scores));
    MUST(cgrt_index_search(whole.index, r->stream, &desc, whole.values, want_ids, scores + hits,
                           want_ids + hits));
    MUST(cgrt_stream_synchronize(r->stream));
    bool same = memcmp(ids, want_ids, (hits + desc.query_count) * sizeof *ids) == 0 &&
                (!hits || desc.candidate_ids ||
                 hits_are_exact(&whole, whole.values, desc.k, ids, scores, ids[hits]));
    for (uint64_t i = 0; i < hits; i++)
        same &= scores[i] == scores[hits + i];
    MUST(cgrt_pool_free(r->pool, r->stream, on_device));
    free(ids);
    free(scores);
    corpus_free(&whole);
    corpus_free(&shard);
    return same;
}

static void test_results(const rig *r)
{
    bool same = true;
    for (cgrt_metric metric = CGRT_METRIC_COSINE; metric <= CGRT_METRIC_L2; metric++)
        same &= equals_one_index(r, MPI_COMM_WORLD, metric, search_desc(37, 10));
    all_ok(same, "uneven and empty shards give what one index does, by every metric");
    same = equals_one_index(r, MPI_COMM_WORLD, CGRT_METRIC_DOT, search_desc(1, 2048));
    same &= equals_one_index(r, MPI_COMM_WORLD, CGRT_METRIC_DOT, search_desc(0, 3));
    all_ok(same, "also with k above a shard's size, and with no queries");
    if (ranks == 2 && !is_quick())
        all_ok(equals_one_index(r, MPI_COMM_WORLD, CGRT_METRIC_L2, search_desc(2101, 2048)),
               "and with more hits than one exchange takes");
    const uint64_t candidates[] = {corpus_id(0), corpus_id(1500), corpus_id(ROWS - 100), 5};
    cgrt_search_desc desc = search_desc(5, 4);
    desc.candidate_ids = candidates;
    desc.candidate_count = COUNT(candidates);
    MPI_Comm half;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
    all_ok(equals_one_index(r, half, CGRT_METRIC_COSINE, desc),
           "among candidates, on a communicator of the caller's");
    MPI_Comm_free(&half);
}

static void test_errors(const rig *r)
{
    corpus shard = shard_of(r, CGRT_METRIC_COSINE, rank, ranks);
    bool is_last = rank == ranks - 1;
    char named[48];
    snprintf(named, sizeof named, "rank %d: queries is NULL", ranks - 1);
    uint64_t ids[4] = {7};
    float scores[4];
    cgrt_search_desc desc = search_desc(1, 2);
    bool told = is_invalid(cgrt_mpi_search(MPI_COMM_WORLD, shard.index, r->stream, &desc,
                                           is_last ? NULL : shard.values, ids, scores, NULL),
                           named);
    told &= is_invalid(cgrt_mpi_search(MPI_COMM_WORLD, is_last ? NULL : shard.index, r->stream,
                                       &desc, shard.values, ids, scores, NULL),
                       "is NULL");
    told &= ranks == 1 ||
            is_invalid(cgrt_mpi_search(MPI_COMM_WORLD, shard.index, r->stream, &desc,
                                       shard.values + (is_last ? DIM : 0), ids, scores, NULL),
                       "digest of the queries");
    desc.k += is_last;
    told &= ranks == 1 || is_invalid(cgrt_mpi_search(MPI_COMM_WORLD, shard.index, r->stream, &desc,
                                                     shard.values, ids, scores, NULL),
                                     "disagree on k: 2 and 3");
    all_ok(told && ids[0] == 7, "an error on one rank, or a disagreement, reaches all");
    cgrt_error *error =
        cgrt_mpi_agree(MPI_COMM_WORLD, is_last ? cgrt_error_from_cuda(700, "%s") : NULL);
    told = cgrt_error_is_fatal(error) && strcmp(cgrt_error_get_context(error), "%s") == 0;
    cgrt_error_destroy(error);
    all_ok(!cgrt_mpi_agree(MPI_COMM_WORLD, NULL) && told &&
               is_invalid(cgrt_mpi_agree(MPI_COMM_NULL, NULL), "MPI_COMM_NULL"),
           "so does an error of the caller's own, whole");
    corpus_free(&shard);
}

// The whole index comes from bytes here, which every rank has.
static void test_queries(const rig *r)
{
    enum { QUERIES = 3, K = 5, HITS = QUERIES * K };
    corpus whole = shard_of(r, CGRT_METRIC_L2, 0, 1);
    cgrt_save_desc save;
    cgrt_save_desc_init(&save, sizeof save);
    MUST(cgrt_index_save_to(whole.index, r->stream, &save, &save.capacity));
    save.memory = test_alloc(save.capacity, 1);
    MUST(cgrt_index_save_to(whole.index, r->stream, &save, NULL));
    cgrt_load_desc load;
    cgrt_load_desc_init(&load, sizeof load);
    load.memory = save.memory;
    load.bytes = save.capacity;
    load.placement = CGRT_PLACEMENT_HOST;
    cgrt_index *shard = NULL;
    MUST(cgrt_mpi_load_from(MPI_COMM_WORLD, r->stream, &load, &shard));

    cgrt_space_queries space;
    cgrt_space_queries_init(&space, sizeof space);
    space.values = whole.values;
    const uint64_t hidden = corpus_id(1);
    cgrt_query_desc desc;
    cgrt_query_desc_init(&desc, sizeof desc);
    desc.query_count = QUERIES;
    desc.k = K;
    desc.spaces = &space;
    desc.space_count = 1;
    desc.exclude_ids = &hidden;
    desc.exclude_count = 1;
    uint64_t ids[2][HITS];
    float scores[2][HITS];
    bool same = true;
    for (int weight = 1; weight <= 2; weight++) {
        space.weight = weight;
        MUST(cgrt_mpi_query(MPI_COMM_WORLD, shard, r->stream, &desc, ids[0], scores[0], NULL));
        MUST(cgrt_index_query(whole.index, r->stream, &desc, ids[1], scores[1], NULL));
        MUST(cgrt_stream_synchronize(r->stream));
        for (int i = 0; i < HITS; i++)
            same &= ids[0][i] == ids[1][i] && scores[0][i] == scores[1][i] && ids[0][i] != hidden;
    }
    all_ok(same, "a filter and a weight give what one index does");
    desc.combination = CGRT_COMBINE_RANKS;
    cgrt_error *error =
        cgrt_mpi_query(MPI_COMM_WORLD, shard, r->stream, &desc, ids[0], scores[0], NULL);
    all_ok(cgrt_error_get_code(error) == CGRT_ERROR_UNSUPPORTED, "rank fusion is refused");
    cgrt_error_destroy(error);
    cgrt_index_destroy(shard);
    free(save.memory);
    corpus_free(&whole);
}

// One rank holds the nearest row, so a merge that ranked distances as products would lose it.
static void test_space_that_is_off(const rig *r)
{
    const cgrt_space_config spaces[] = {
        {sizeof *spaces, "off", .dim = 1, .metric = CGRT_METRIC_DOT},
        {sizeof *spaces, "place", .dim = 1, .metric = CGRT_METRIC_L2}};
    const cgrt_index_schema schema = {sizeof schema, .spaces = spaces, .space_count = 2};
    cgrt_index *shard = NULL;
    MUST(cgrt_index_create_with_schema(r->context, &schema, &shard));
    uint64_t id = (uint64_t)rank;
    const float value = (float)rank + 2;
    const cgrt_space_rows rows[] = {{sizeof *rows, "off", &value, .ld = 1},
                                    {sizeof *rows, "place", &value, .ld = 1}};
    const cgrt_write_desc add = {sizeof add, 1, &id, rows, .space_count = 2};
    MUST(cgrt_index_write(shard, r->stream, &add, NULL));
    const float zero = 0;
    const cgrt_space_queries queries[] = {{sizeof *queries, "off", &zero, 1, .weight = 0},
                                          {sizeof *queries, "place", &zero, 1, .weight = 1}};
    cgrt_query_desc desc;
    cgrt_query_desc_init(&desc, sizeof desc);
    desc.query_count = desc.k = 1;
    desc.spaces = queries;
    desc.space_count = 2;
    float score = 0;
    MUST(cgrt_mpi_query(MPI_COMM_WORLD, shard, r->stream, &desc, &id, &score, NULL));
    all_ok(id == 0 && score == 4, "a space of weight 0 leaves the other's own order");
    cgrt_index_destroy(shard);
}

static bool is_as_in_one_index(const model *m, cgrt_index *shard, const cgrt_query_desc *desc)
{
    enum { MOST_HITS = 200 };
    uint64_t ids[2][MOST_HITS] = {0};
    uint32_t scores[2][MOST_HITS] = {0};
    cgrt_stream *stream = m->r->stream;
    MUST(cgrt_mpi_query(MPI_COMM_WORLD, shard, stream, desc, ids[0], (float *)scores[0], NULL));
    MUST(cgrt_index_query(m->index, stream, desc, ids[1], (float *)scores[1], NULL));
    MUST(cgrt_stream_synchronize(stream));
    return ids[1][0] != UINT64_MAX && memcmp(ids[0], ids[1], sizeof *ids) == 0 &&
           memcmp(scores[0], scores[1], sizeof *scores) == 0;
}

static cgrt_error *load_shard(const model *m, cgrt_index **shard)
{
    uint64_t bytes = 0;
    void *file = save_to_memory(m->index, m->r->stream, &bytes);
    const cgrt_load_desc desc = load_desc_of(file, bytes);
    cgrt_error *error = cgrt_mpi_load_from(MPI_COMM_WORLD, m->r->stream, &desc, shard);
    free(file);
    return error;
}

static void test_rich_queries(const rig *r)
{
    const cgrt_space_config spaces[] = {
        space_of("image", 6, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_OPTIONAL),
        space_of("", 6, CGRT_METRIC_L2, CGRT_DTYPE_F32, 0),
        space_of("terms", 40, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, CGRT_SPACE_SPARSE)};
    model m = model_new(r, spaces, COUNT(spaces), 90, 9, false);
    model_add_attribute(&m);
    model_redraw(&m, 0, m.rows);
    model_write(&m, 0, m.rows);
    cgrt_index *shard = NULL;
    MUST(load_shard(&m, &shard));
    cgrt_space_queries queries[] = {{sizeof *queries, NULL, m.stored[1].values, 6, .weight = 1},
                                    {sizeof *queries, "image", m.stored[1].values, 6, .weight = 2},
                                    {sizeof *queries, "terms", m.stored[2].values, CGRT_AUTO,
                                     m.stored[2].offsets, 1, .terms = m.stored[2].terms}};
    const uint64_t sessions[] = {3, 5};
    const cgrt_condition conditions[] = {
        {sizeof *conditions, .value = 2, .comparison = CGRT_OR},
        {sizeof *conditions, "session", .comparison = CGRT_EQUAL, .query_values = sessions},
        {sizeof *conditions, "balance", (uint64_t)-2, .comparison = CGRT_GREATER,
         .flags = CGRT_CONDITION_NOT}};
    cgrt_query_desc desc;
    cgrt_query_desc_init(&desc, sizeof desc);
    desc.query_count = COUNT(sessions);
    desc.k = 50;
    desc.spaces = queries;
    desc.conditions = conditions;
    desc.condition_count = COUNT(conditions);
    bool same = true;
    for (desc.space_count = 1; desc.space_count <= COUNT(queries); desc.space_count++)
        same &= is_as_in_one_index(&m, shard, &desc);
    desc.space_count = 1;
    desc.spaces = &queries[2];
    same &= is_as_in_one_index(&m, shard, &desc);
    desc.spaces = queries;
    const uint64_t listed[] = {corpus_id(0), corpus_id(89), corpus_id(1), corpus_id(45), 7};
    desc.condition_count = 0;
    desc.among_ids = listed;
    desc.among_count = COUNT(listed);
    desc.among_offsets = (const uint64_t[]){0, 2, COUNT(listed)};
    all_ok(same && is_as_in_one_index(&m, shard, &desc),
           "so do expressions, filters for each query, and every kind of space");
    desc.group_by = "session";
    all_ok(fails_with(cgrt_mpi_query(MPI_COMM_WORLD, shard, r->stream, &desc, NULL, NULL, NULL),
                      CGRT_ERROR_UNSUPPORTED, "group_by"),
           "groups are refused by name");
    cgrt_index_destroy(shard);
    if (rank == 1)
        model_remove_every(&m, 0, 9);
    if (ranks > 1)
        all_ok(fails_with(load_shard(&m, &shard), CGRT_ERROR_CONFLICT, "different states"),
               "ranks that read different states of a file are refused");
    model_free(&m);
}

static void run(rig *r)
{
    test_errors(r);
    test_results(r);
    test_queries(r);
    test_rich_queries(r);
    test_space_that_is_off(r);
}

int main(int count, char **words)
{
    bool refused = is_invalid(cgrt_mpi_agree(MPI_COMM_WORLD, NULL), "MPI is not running");
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    all_ok(refused, "a call before MPI_Init is refused");
    for_each_backend(run);
    MPI_Finalize();
    return rank == 0 ? tap_done() : EXIT_SUCCESS;
}
