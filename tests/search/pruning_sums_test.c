// Bounds add up: a weighted sum over spaces that is pruned finds what scoring every row finds.
#include "support/corpus.h"
#include "support/question.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SPACES = 3, QUERIES = 24, K = 7 };

static const char *const names[SPACES] = {"a", "b", "c"};
static const uint64_t dims[SPACES] = {45, 130, 17};

// Only the rig and the index of `c` are set. Ids are the rows' numbers.
typedef struct memory {
    corpus c;
    uint64_t rows;
    uint64_t *ids;
    // The queries follow the rows.
    float *values[SPACES];
} memory;

// Rows and queries lie within `noise` of one of two centres, three in four at the first.
static void crowd(float *values, uint64_t count, uint64_t dim, float noise)
{
    for (uint64_t i = 0; i < count * dim; i++)
        values[i] = values[i] * noise + (i / dim % 4 || i % dim % 2 ? 1.F : -1.F);
}

// With little noise, rows crowd around two centres, and their codes cannot tell them apart.
static memory memory_new(const rig *r, float noise)
{
    memory m = {.c = {.r = r}, .rows = r->gpu ? 30000 : 7000};
    cgrt_space_config configs[SPACES];
    cgrt_space_rows rows[SPACES];
    for (uint32_t s = 0; s < SPACES; s++) {
        cgrt_space_config_init(&configs[s], sizeof configs[s]);
        configs[s].name = names[s];
        configs[s].dim = dims[s];
        configs[s].metric = s;
        configs[s].storage = s;
        configs[s].placement = s == 2;
        m.values[s] = test_alloc((m.rows + QUERIES) * dims[s], sizeof(float));
        random_rows(m.values[s], m.rows + QUERIES, dims[s], 0, s);
        crowd(m.values[s], m.rows + QUERIES, dims[s], noise);
        cgrt_space_rows_init(&rows[s], sizeof rows[s]);
        rows[s].space = names[s];
        rows[s].values = m.values[s];
    }
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    schema.spaces = configs;
    schema.space_count = SPACES;
    MUST(cgrt_index_create_with_schema(r->context, &schema, &m.c.index));
    m.ids = test_alloc(m.rows, sizeof *m.ids);
    for (uint64_t i = 0; i < m.rows; i++)
        m.ids[i] = i;
    cgrt_write_desc write;
    cgrt_write_desc_init(&write, sizeof write);
    write.count = m.rows;
    write.ids = m.ids;
    write.spaces = rows;
    write.space_count = SPACES;
    MUST(cgrt_index_write(m.c.index, r->stream, &write, NULL));
    return m;
}

static void memory_free(memory *m)
{
    cgrt_index_destroy(m->c.index);
    for (uint32_t s = 0; s < SPACES; s++)
        free(m->values[s]);
    free(m->ids);
}

// Whether these are the best of the first `rows` scores in `all`, in order. It spoils `all`.
static bool are_best(float *all, uint64_t rows, const uint64_t *ids, const float *scores,
                     uint64_t count)
{
    for (uint64_t rank = 0; rank < count; rank++) {
        uint64_t best = 0;
        for (uint64_t row = 1; row < rows; row++)
            best = all[row] > all[best] || isnan(all[best]) ? row : best;
        if (ids[rank] != best || scores[rank] != all[best]) {
            note("rank %d is row %ld with %.9g, but should be row %ld with %.9g", (int)rank,
                 (long)ids[rank], scores[rank], (long)best, all[best]);
            return false;
        }
        all[best] = NAN;
    }
    return true;
}

// A range search down to the first query's k-th score starts with the same hits.
static bool range_agrees(const memory *m, cgrt_query_desc desc, const uint64_t *ids,
                         const float *scores)
{
    cgrt_hits *hits = NULL;
    cgrt_hits_info info;
    cgrt_hits_info_init(&info, sizeof info);
    desc.flags = CGRT_QUERY_THRESHOLD;
    desc.threshold = scores[K - 1];
    MUST(cgrt_index_range_query(m->c.index, m->c.r->stream, &desc, &hits));
    MUST(cgrt_hits_get_info(hits, &info));
    const bool same = info.limits[1] >= K && memcmp(info.ids, ids, K * sizeof *ids) == 0 &&
                      info.scores[info.limits[1] - 1] == desc.threshold;
    if (!same)
        note("a range search down to %.9g differs, with %ld hits", desc.threshold,
             (long)info.limits[1]);
    cgrt_hits_destroy(hits);
    return same;
}

// Searches among the first `among` rows.
static bool sum_is_exact(const memory *m, const double *weights, uint64_t queries, uint64_t among)
{
    cgrt_space_queries spaces[SPACES];
    for (uint32_t s = 0; s < SPACES; s++) {
        cgrt_space_queries_init(&spaces[s], sizeof spaces[s]);
        spaces[s].space = names[s];
        spaces[s].values = m->values[s] + m->rows * dims[s];
        spaces[s].weight = weights[s];
    }
    cgrt_query_desc desc;
    cgrt_query_desc_init(&desc, sizeof desc);
    desc.query_count = queries < 3 ? queries : 3;
    desc.spaces = spaces;
    desc.space_count = SPACES;
    float *all = test_alloc(desc.query_count * among, sizeof *all);
    MUST(cgrt_index_score(m->c.index, m->c.r->stream, &desc, among, m->ids, all));
    const uint64_t checked = desc.query_count;
    desc.query_count = queries;
    desc.k = K;
    desc.among_ids = among < m->rows ? m->ids : NULL;
    desc.among_count = among < m->rows ? among : 0;
    uint64_t ids[QUERIES][K];
    float scores[QUERIES][K];
    const cgrt_search_profile before = search_profile(&m->c, NULL);
    MUST(cgrt_index_query(m->c.index, m->c.r->stream, &desc, ids[0], scores[0], NULL));
    const cgrt_search_profile profile = search_profile(&m->c, &before);
    bool right = true;
    for (uint64_t i = 0; right && i < checked; i++)
        right = are_best(all + i * among, among, ids[i], scores[i], K);
    if (right && isnormal(scores[0][K - 1]))
        right = range_agrees(m, desc, ids[0], scores[0]);
    if (!right) {
        note("weights %g, %g and %g; %d queries among %d rows", weights[0], weights[1], weights[2],
             (int)queries, (int)among);
        note_profile(profile);
    }
    free(all);
    return right;
}

// With no noise the rows are copies. Tokens add a part whose keys are given.
static void test_shared_pass(const rig *r, float noise, bool with_tokens, cgrt_placement placement)
{
    enum { BATCH = 70 };
    cgrt_space_config spaces[] = {space_of("a", 70, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0),
                                  space_of("b", 130, CGRT_METRIC_L2, CGRT_DTYPE_F16, 0),
                                  space_of("c", 9, CGRT_METRIC_COSINE, CGRT_DTYPE_BF16, 0),
                                  space_of("t", 8, CGRT_METRIC_DOT, 0, CGRT_SPACE_TOKENS)};
    const double weights[] = {30, 0.01, 0.5, 1e-6};
    spaces[0].placement = placement;
    model m = model_new(r, spaces, SPACES + with_tokens, 20000, 2, false);
    question q;
    question_init(&q, BATCH, K);
    for (uint64_t s = 0; s < m.space_count; s++)
        question_add_space(&q, &m, s, weights[s], 2);
    for (uint64_t s = 0; s < SPACES; s++) {
        crowd(m.stored[s].values, m.rows, spaces[s].dim, noise);
        crowd(q.asked[s].values, BATCH, spaces[s].dim, 0.02F);
    }
    model_write(&m, 0, m.rows);
    model_remove_every(&m, 1, 13);
    const corpus profiled = {.r = r, .index = m.index};
    bool right = top_k_is_right(&m, &q);
    const cgrt_search_profile p = search_profile(&profiled, NULL);
    q.desc.k = 200;
    right &= top_k_is_right(&m, &q);
    const bool prunes = p.product_queries > BATCH / 2 && p.rows_in_float64 < p.rows_searched / 10;
    // Unless a path is forced, a GPU may get every key from one product in float64.
    if (!ok(right && (prunes || (r->gpu && !r->forced && p.direct_queries == BATCH)),
            "a batch of sums shares a product: noise %g, tokens %d, placement %u", noise,
            with_tokens, placement))
        note_profile(p);
    question_free(&q);
    model_free(&m);
}

static void run(rig *r)
{
    static const double usual[SPACES] = {30, 0.5, 0.25};
    static const double extreme[][SPACES] = {
        {0, 1, 0},       {1, 0, 0},     {1, 1e-30, 1e-50}, {1e-46, 1e-47, 0},
        {0, 1e37, 1e36}, {1e300, 0, 0}, {0, 0, 1e300},     {1e-300, 0, 1e-300}};
    memory m = memory_new(r, 1);
    bool right = sum_is_exact(&m, usual, 1, m.rows) && sum_is_exact(&m, usual, QUERIES, m.rows);
    ok(right, "a sum over a cosine, a dot and an L2 space");
    const cgrt_search_profile before = search_profile(&m.c, NULL);
    right = sum_is_exact(&m, usual, 2, m.rows - 500);
    const cgrt_search_profile profile = search_profile(&m.c, &before);
    if (!ok(right && profile.coarse_queries + profile.fine_queries >= 2, "its codes prune"))
        note_profile(profile);
    right = true;
    for (uint64_t among = 10; among < m.rows; among *= 5)
        right &= sum_is_exact(&m, usual, 1, among) && sum_is_exact(&m, usual, QUERIES, among);
    ok(right, "among lists of any length");
    right = true;
    for (size_t i = 0; i < COUNT(extreme); i++)
        right &= sum_is_exact(&m, extreme[i], i % 2 ? 1 : 13, m.rows) &&
                 (is_quick() || sum_is_exact(&m, extreme[i], i % 2 ? 13 : 1, m.rows));
    ok(right, "weights that are zero, far apart, or that take scores out of fp32's range");
    memory_free(&m);

    m = memory_new(r, 0.003F);
    ok(sum_is_exact(&m, usual, 1, m.rows) && sum_is_exact(&m, usual, 4, m.rows) &&
           sum_is_exact(&m, usual, QUERIES, m.rows) && sum_is_exact(&m, usual, QUERIES, 6000),
       "a sum whose codes do not prune");
    memory_free(&m);
    if (!r->gpu)
        return;
    test_shared_pass(r, 0.02F, false, CGRT_PLACEMENT_DEVICE);
    test_shared_pass(r, 0.02F, true, CGRT_PLACEMENT_HOST);
    test_shared_pass(r, 0, false, CGRT_PLACEMENT_DEVICE);
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
