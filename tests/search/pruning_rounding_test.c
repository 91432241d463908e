// Attacks on the bound's allowances for rounding, with seeded random cases. Rows crowd so closely
// that the k-th score is within a few roundings of many others, at any magnitude and dimension.
#include "support/corpus.h"
#include "support/matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { METRICS = 3, QUERIES = 140, MOST_K = 40 };

typedef enum arrangement {
    ONE_CROWD,
    TWO_CROWDS,
    ALONG_A_LINE,
    FAR_QUERIES,
    AT_RIGHT_ANGLES,
    ARRANGEMENTS
} arrangement;

static double uniform(uint64_t *seed, double least, double most)
{
    return least + (most - least) * (double)(random_next(seed) >> 20 & 0xFFFF) / 0xFFFF;
}

// Then scores are sums that cancel, and their roundings are large beside them.
static void make_perpendicular(const float *fixed, float *turned, uint64_t dim)
{
    const double along = dot64(fixed, turned, dim) / dot64(fixed, fixed, dim);
    for (uint64_t k = 0; k < dim; k++)
        turned[k] = (float)(turned[k] - along * fixed[k]);
}

// The queries follow the rows.
static corpus draw_corpus(const rig *r, arrangement rows_lie, uint64_t number, uint64_t *seed)
{
    const cgrt_metric metric = number % METRICS;
    const cgrt_dtype storage =
        number % 5 < 3 ? CGRT_DTYPE_F32 : (number % 5 == 3 ? CGRT_DTYPE_BF16 : CGRT_DTYPE_F16);
    const uint64_t dim = (uint64_t)exp(uniform(seed, 0.1, 5.8));
    const uint64_t rows = number % 2 ? 700 : (r->gpu ? 20000 : 6000);
    const double size = storage == CGRT_DTYPE_F16 ? 1 : pow(10, uniform(seed, -20, 14));
    const double noise = pow(10, uniform(seed, -7, -1.5));
    corpus c = corpus_placed(r, metric, storage, number % 7 == 6, rows + QUERIES, dim, 0);
    float *centres = test_alloc(2 * dim, sizeof *centres);
    random_rows(centres, 2, dim, 0, random_next(seed));
    if (rows_lie == AT_RIGHT_ANGLES)
        make_perpendicular(centres, centres + dim, dim);
    for (uint64_t row = 0; row < c.rows; row++) {
        const bool apart =
            rows_lie >= FAR_QUERIES ? row >= rows : rows_lie != ONE_CROWD && row % 4 == 3;
        // Where rows are multiples of one vector, so are their rounding errors.
        const double along = rows_lie == ALONG_A_LINE ? 1 + noise * random_normal(seed) : 1;
        const double side = rows_lie == AT_RIGHT_ANGLES && row % 2 ? -size : size;
        for (uint64_t k = 0; k < dim; k++) {
            float *value = &c.values[row * dim + k];
            const double across = rows_lie == ALONG_A_LINE ? 0 : noise * *value;
            *value = (float)(side * (along * centres[apart * dim + k] + across));
        }
    }
    free(centres);
    corpus_add(&c, 0, rows);
    return c;
}

// A threshold that is the first query's k-th score leaves the bound no slack from the first row on.
static bool threshold_changes_nothing(const corpus *c, const float *queries, uint64_t count,
                                      uint64_t k)
{
    static uint64_t ids[2][QUERIES * MOST_K];
    static float scores[2][QUERIES * MOST_K];
    cgrt_space_queries space;
    cgrt_space_queries_init(&space, sizeof space);
    space.values = queries;
    cgrt_query_desc desc;
    cgrt_query_desc_init(&desc, sizeof desc);
    desc.query_count = count;
    desc.k = k;
    desc.spaces = &space;
    desc.space_count = 1;
    MUST(cgrt_index_query(c->index, c->r->stream, &desc, ids[0], scores[0], NULL));
    MUST(cgrt_stream_synchronize(c->r->stream));
    desc.flags = CGRT_QUERY_THRESHOLD;
    desc.threshold = scores[0][k - 1];
    MUST(cgrt_index_query(c->index, c->r->stream, &desc, ids[1], scores[1], NULL));
    MUST(cgrt_stream_synchronize(c->r->stream));
    const bool same = memcmp(ids[0], ids[1], k * sizeof ids[0][0]) == 0;
    if (!same)
        note("a threshold of %.9g loses hits: metric %d, dimension %d, %d queries, k %d",
             desc.threshold, (int)c->metric, (int)c->dim, (int)count, (int)k);
    return same;
}

static bool case_holds(const rig *r, arrangement rows_lie, uint64_t number, uint64_t *plans_taken)
{
    static const uint64_t counts[] = {1, 12, QUERIES};
    uint64_t seed = number * ARRANGEMENTS + rows_lie;
    corpus c = draw_corpus(r, rows_lie, number, &seed);
    const float *queries = c.values + (c.rows - QUERIES) * c.dim;
    bool right = true;
    for (size_t i = 0; right && i < COUNT(counts) - (c.rows > 1000); i++) {
        const uint64_t k = (uint64_t)uniform(&seed, counts[i] == QUERIES ? 30 : 1, MOST_K);
        right = search_is_exact(&c, queries, search_desc(counts[i], k)) &&
                threshold_changes_nothing(&c, queries, counts[i], k);
    }
    if (!right)
        note("case %d fails", (int)number);
    const cgrt_search_profile profile = search_profile(&c, NULL);
    plans_taken[0] += profile.coarse_queries + profile.fine_queries;
    plans_taken[1] += profile.product_queries;
    corpus_free(&c);
    return right;
}

static void run(rig *r)
{
    static const char *const names[ARRANGEMENTS] = {
        "one crowd", "two crowds", "multiples of two vectors", "a crowd far from the queries",
        "rows at right angles to the queries"};
    uint64_t plans_taken[2] = {0};
    for (arrangement rows_lie = 0; rows_lie < ARRANGEMENTS; rows_lie++) {
        bool right = true;
        for (uint64_t number = 0; number < (is_quick() || !r->primary ? 6 : 24); number++)
            right &= case_holds(r, rows_lie, number, plans_taken);
        ok(right, "no hit is lost to rounding among %s", names[rows_lie]);
    }
    // Unless a path is forced, a GPU takes such small searches in one launch, which has no product.
    const bool has_product = !r->gpu || r->forced;
    ok(plans_taken[0] && (plans_taken[1] || !has_product),
       "those cases were pruned by codes, and by the product");
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
