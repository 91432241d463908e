// Every plan is exact and is really reached, on easy data and on hard.
#include "index/table.h"
#include "support/corpus.h"
#include "support/matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { METRICS = 3, STORAGES = 3, MOST_QUERIES = 140 };

typedef enum kind {
    GAUSSIAN,
    LOW_RANK,
    TOPICS,
    TIGHT_TOPICS,
    OUTLIERS,
    COPIES,
    ZERO_QUERY,
    FEW_VECTORS,
    NEAR_DUPLICATES,
    ALMOST_EQUAL,
    SORTED,
    WIDE_NORMS,
    ONE_CROWD,
    TIGHT_CROWD,
    EVEN_STEPS,
    KINDS
} kind;

static const char *const kind_names[KINDS] = {"Gaussian rows",
                                              "rows of low rank",
                                              "topics",
                                              "very tight topics",
                                              "outlier dimensions",
                                              "copies of a query",
                                              "a zero query",
                                              "copies of five vectors",
                                              "near-duplicates",
                                              "rows that tie only once their scores are rounded",
                                              "sorted rows",
                                              "lengths over six decades",
                                              "one crowd, far from the mean",
                                              "a crowd that only float64 tells apart",
                                              "best rows at even steps"};

enum { CENTRES = 20, RANK = 4 };

// Turns a normal row into the `number`th of `count` of its kind.
static void shape_row(kind data, const float *centres, uint64_t dim, uint64_t number,
                      uint64_t count, float *row)
{
    uint64_t seed = number;
    float mix[RANK];
    for (int i = 0; i < RANK; i++)
        mix[i] = random_normal(&seed);
    const float length = powf(10, fminf(fmaxf(mix[0], -3), 3));
    for (uint64_t k = 0; k < dim; k++) {
        if (data == LOW_RANK)
            row[k] = 0.05F * row[k] + mix[0] * centres[k] + mix[1] * centres[dim + k] +
                     mix[2] * centres[2 * dim + k] + mix[3] * centres[3 * dim + k];
        else if (data == TOPICS || data == TIGHT_TOPICS)
            row[k] =
                centres[number % CENTRES * dim + k] + row[k] * (data == TOPICS ? 0.33F : 0.01F);
        else if (data == OUTLIERS)
            row[k] *= k % 50 == 7 ? 30 : 1;
        else if (data == COPIES && number % 40 == 0)
            row[k] = centres[k];
        else if (data == FEW_VECTORS || data == NEAR_DUPLICATES)
            row[k] = centres[number % 5 * dim + k] + row[k] * (data == FEW_VECTORS ? 0 : 1e-5F);
        else if (data == ALMOST_EQUAL)
            row[k] = centres[k] + row[k] * 3e-4F;
        else if (data == SORTED)
            row[k] += 3 * (float)number / (float)count * centres[k];
        else if (data == EVEN_STEPS && (number % 1024 == 0 || number + MOST_QUERIES >= count))
            row[k] = 2 * centres[k] + 0.1F * row[k];
        else if (data == WIDE_NORMS)
            row[k] *= length;
        else if (data == ONE_CROWD || data == TIGHT_CROWD)
            row[k] = centres[(number % 4 == 3) * dim + k] +
                     row[k] * (data == ONE_CROWD ? 0.02F : 0.002F);
    }
}

// The rows are added. The queries are drawn like them, and stay in `values` behind them.
static corpus corpus_of(const rig *r, kind data, cgrt_metric metric, cgrt_dtype storage,
                        cgrt_placement placement, uint64_t rows, uint64_t dim)
{
    corpus c = corpus_placed(r, metric, storage, placement, rows + MOST_QUERIES, dim, 0);
    float *centres = test_alloc(CENTRES * dim, sizeof *centres);
    random_rows(centres, CENTRES, dim, 0, data);
    for (uint64_t row = 0; row < c.rows; row++)
        shape_row(data, centres, dim, row, c.rows, c.values + row * dim);
    if (data == ZERO_QUERY)
        memset(c.values + rows * dim, 0, dim * sizeof(float));
    free(centres);
    corpus_add(&c, 0, rows);
    return c;
}

static float *queries_of(const corpus *c)
{
    return c->values + (c->rows - MOST_QUERIES) * c->dim;
}

static bool profiled_search(const corpus *c, uint64_t queries, uint64_t k,
                            cgrt_search_profile *profile)
{
    const cgrt_search_profile before = search_profile(c, NULL);
    const bool right = all_hits_are_exact(c, queries_of(c), search_desc(queries, k));
    *profile = search_profile(c, &before);
    return right;
}

static bool as_expected(bool holds, const corpus *c, cgrt_search_profile profile)
{
    if (!holds) {
        note("the hits are right, but not the profile: metric %d, storage %d, dimension %d",
             (int)c->metric, (int)c->storage, (int)c->dim);
        note_profile(profile);
    }
    return holds;
}

// A GPU needs more rows before pruning pays.
static uint64_t enough_rows(const rig *r)
{
    return r->gpu ? 40000 : 8000;
}

// Large cases take one metric where they are repeated: in a quick run, or with narrower SIMD.
static bool is_left_out(const rig *r, uint64_t number, cgrt_metric metric)
{
    return (is_quick() || !r->primary) && number % METRICS != metric;
}

static void test_plans(const rig *r)
{
    static const struct {
        const char *name;
        kind data;
        uint64_t dim;
        uint64_t queries;
    } plans[] = {{"coarse", LOW_RANK, 131, 2},
                 {"fine", GAUSSIAN, 201, MOST_QUERIES},
                 {"product", ONE_CROWD, 67, 52},
                 {"direct", FEW_VECTORS, 33, 2}};
    for (uint64_t i = 0; i < COUNT(plans); i++) {
        bool right = true;
        for (cgrt_metric metric = 0; metric < METRICS; metric++) {
            if (is_left_out(r, i, metric))
                continue;
            // Dot products spread further than distances, so their codes fail later.
            const kind data = i == 2 && metric == CGRT_METRIC_DOT ? TIGHT_CROWD : plans[i].data;
            corpus c = corpus_of(r, data, metric, (i + metric) % STORAGES, metric == i % METRICS,
                                 enough_rows(r), plans[i].dim);
            // A centre would let the codes prune the crowd.
            if (i == 2) {
                c.index->table->spaces[0].fixed_basis = CG_BASIS_NONE;
                MUST(cgrt_index_optimize(c.index, r->stream));
            }
            // Too long for the bound's arithmetic or, for cosine, tied with every row.
            for (uint64_t k = 0; i == 3 && k < plans[i].queries * c.dim; k++)
                queries_of(&c)[k] *= metric == CGRT_METRIC_COSINE ? 0 : 1e18F;
            cgrt_search_profile p;
            // With so large a k, the CPU starts with the product.
            const uint64_t k = i == 2 && !r->gpu ? 500 : 10;
            const bool exact = profiled_search(&c, plans[i].queries, k, &p);
            const uint64_t taken[] = {p.coarse_queries, p.fine_queries, p.product_queries,
                                      p.direct_queries};
            const bool counted = taken[0] + taken[1] + taken[2] + taken[3] == plans[i].queries &&
                                 p.rows_searched == plans[i].queries * (c.rows - MOST_QUERIES);
            const bool pruned =
                i > 1 || (p.rows_in_float64 <= p.rows_read && p.rows_read < p.rows_searched / 10);
            // Unless a path is forced, a GPU has quicker ways than the product for so few queries.
            const bool is_taken =
                2 * taken[i] > plans[i].queries || (i == 2 && r->gpu && !r->forced);
            right &= exact && as_expected(is_taken && counted && pruned, &c, p);
            corpus_free(&c);
        }
        ok(right, "the %s plan is taken, counted and exact", plans[i].name);
    }
}

// Each of the CPU's threads changes its own plan, so only a single one always does the same.
static void test_changes_of_plan(const rig *r)
{
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = CGRT_BACKEND_CPU;
    config.worker_threads = 1;
    rig alone = *r;
    MUST(cgrt_context_create(&config, &alone.context));
    alone.stream = role_stream(&alone, CGRT_ROLE_SIMILARITY);
    for (kind data = ONE_CROWD; data <= TIGHT_CROWD; data++) {
        // With more rows, the crowd would get a centre.
        corpus c = corpus_of(&alone, data, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0, 8000, 67);
        cgrt_search_profile p;
        const bool exact = profiled_search(&c, 40, 10, &p);
        const bool tried = p.rows_read > p.rows_in_float64;
        ok(exact && as_expected(tried && (p.product_queries > 20) == (data == ONE_CROWD), &c, p),
           data == ONE_CROWD ? "the product takes over from codes that do not prune"
                             : "a product that does not prune either is given up");
        corpus_free(&c);
    }
    cgrt_stream_destroy(alone.stream);
    cgrt_context_destroy(alone.context);
}

static void test_hard_data(const rig *r)
{
    for (kind data = TOPICS; data < KINDS; data++) {
        bool right = true;
        for (cgrt_metric metric = 0; metric < METRICS; metric++) {
            if (is_left_out(r, data, metric))
                continue;
            corpus c = corpus_of(r, data, metric, (data + 2 * metric) % 5 % STORAGES,
                                 (data + metric) % 5 == 0, enough_rows(r), 40 + data);
            right &= search_is_exact(&c, queries_of(&c), search_desc(1, 10)) &&
                     search_is_exact(&c, queries_of(&c), search_desc(5, 1)) &&
                     search_is_exact(&c, queries_of(&c), search_desc(is_quick() ? 20 : 70, 33));
            corpus_free(&c);
        }
        ok(right, "%s", kind_names[data]);
    }
}

// On both sides of a block, a tile's depth and a segment of the rotation.
static void test_dimensions(const rig *r)
{
    static const uint64_t dims[] = {1, 2, 3, 9, 127, 128, 129, 257, 1023, 1031, 2047, 2049, 4243};
    bool right = true;
    for (uint64_t i = 0; i < COUNT(dims); i += is_quick() ? 3 : 1) {
        const uint64_t rows = (uint64_t)(dims[i] < 300 ? 2000 : 400) * (r->gpu ? 12 : 1);
        corpus c =
            corpus_of(r, LOW_RANK, i % METRICS, i / METRICS % STORAGES, i % 4 == 1, rows, dims[i]);
        right &= search_is_exact(&c, queries_of(&c), search_desc(2, 3)) &&
                 search_is_exact(&c, queries_of(&c), search_desc(19, 3)) &&
                 search_is_exact(&c, queries_of(&c), search_desc(19, 60));
        corpus_free(&c);
    }
    ok(right, "dimensions that are multiples of nothing");
}

static void test_large_k(const rig *r)
{
    static const uint64_t shapes[][3] = {{12000, 3, 3000},
                                         {9000, 20, 10000},
                                         {150000, 1, 65536},
                                         {70000, 35, 65536},
                                         {200000, 9, 5000}};
    for (uint64_t i = 0; i < (is_quick() || !r->primary ? 2 : COUNT(shapes)); i++) {
        corpus c = corpus_of(r, COPIES, i % METRICS, (i + 1) % STORAGES, i == 4, shapes[i][0], 12);
        ok(search_is_exact(&c, queries_of(&c), search_desc(shapes[i][1], shapes[i][2])),
           "k %d of %d rows, for %d queries", (int)shapes[i][2], (int)shapes[i][0],
           (int)shapes[i][1]);
        corpus_free(&c);
    }
}

// A GPU guesses the threshold for such a k from a sample, which no order of the rows may mislead
// into wrong hits.
static void test_guessed_thresholds(const rig *r)
{
    enum { ROWS = 100000, DIM = 21 };
    static const struct {
        kind data;
        uint64_t k;
    } cases[] = {
        {COPIES, 1500}, {TOPICS, 128}, {SORTED, 700}, {FEW_VECTORS, 300}, {EVEN_STEPS, 130}};
    uint64_t *ids = test_alloc(ROWS, sizeof *ids);
    for (uint64_t i = is_quick() ? COUNT(cases) - 1 : 0; i < COUNT(cases); i++) {
        corpus c = corpus_of(r, cases[i].data, i % METRICS, i % 2, i == 2, ROWS, DIM);
        cgrt_search_desc desc = search_desc(70, cases[i].k);
        bool right = search_is_exact(&c, queries_of(&c), search_desc(1, desc.k)) &&
                     search_is_exact(&c, queries_of(&c), desc);
        desc.candidate_ids = ids;
        for (uint64_t row = 0; row < ROWS; row++) {
            c.present[row] = row % 37 != 5;
            if (c.present[row])
                ids[desc.candidate_count++] = corpus_id(row);
        }
        ok(right && search_is_exact(&c, queries_of(&c), desc),
           "k %d of many rows, with a filter or none: %s", (int)desc.k, kind_names[cases[i].data]);
        corpus_free(&c);
    }
    free(ids);
}

static void test_absurd_row(const rig *r)
{
    bool right = true;
    for (cgrt_metric metric = CGRT_METRIC_DOT; metric <= CGRT_METRIC_L2; metric++) {
        corpus c = corpus_new(r, metric, CGRT_DTYPE_F32, enough_rows(r) + MOST_QUERIES, 48, 2);
        for (uint64_t k = 0; k < c.dim; k++)
            c.values[k] *= 1e15F;
        // It comes first, so the first codebook is made from it alone.
        corpus_add(&c, 0, 1);
        corpus_add(&c, 1, enough_rows(r) - 1);
        for (int removed = 0; removed < 2; removed++) {
            if (removed)
                corpus_remove(&c, 0);
            right &= search_is_exact(&c, queries_of(&c), search_desc(3, 10));
            MUST(cgrt_index_optimize(c.index, r->stream));
            cgrt_search_profile p;
            right &= profiled_search(&c, 3, 10, &p) &&
                     as_expected(p.rows_read < p.rows_searched / 10, &c, p);
        }
        corpus_free(&c);
    }
    ok(right, "one absurd row spoils neither the hits nor the pruning, added or removed");
}

// Mixtures of real rows keep their large common offset, and their few long dimensions.
static void test_real_rows(const rig *r)
{
    matrix real;
    if (!matrix_ada002(r, "real embeddings", &real))
        return;
    bool right = true;
    for (cgrt_metric metric = 0; metric < METRICS; metric++) {
        if (is_left_out(r, 0, metric))
            continue;
        const uint64_t rows = r->gpu ? 24000 : 1500;
        corpus c = corpus_new(r, metric, metric == 1, rows + MOST_QUERIES, real.columns, 0);
        for (uint64_t row = 0, seed = 1; row < c.rows; row++) {
            const float *a = row_of(&real, row % real.rows);
            const float *b = row_of(&real, random_next(&seed) % real.rows);
            const float part = row < real.rows ? 0 : 0.3F * random_normal(&seed);
            for (uint64_t k = 0; k < c.dim; k++)
                c.values[row * c.dim + k] = a[k] + part * (b[k] - a[k]);
        }
        corpus_add(&c, 0, rows);
        cgrt_search_profile p;
        right &= search_is_exact(&c, c.values, search_desc(20, 10)) &&
                 profiled_search(&c, 2, 10, &p) &&
                 as_expected(p.rows_read < p.rows_searched / 10, &c, p);
        corpus_free(&c);
    }
    ok(right, "ada-002 embeddings are pruned, and exact");
    matrix_free(&real);
}

static void run(rig *r)
{
    test_plans(r);
    if (r->primary && !r->gpu)
        test_changes_of_plan(r);
    test_hard_data(r);
    test_dimensions(r);
    test_large_k(r);
    if (r->primary)
        test_guessed_thresholds(r);
    test_absurd_row(r);
    test_real_rows(r);
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
