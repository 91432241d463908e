// Attacks on the bound where it is tightest: rows and queries whose rounding errors all point at
// each other. They are built as codes, and rotated backwards.
#include "index/rotation.h"
#include "support/corpus.h"
#include "support/unrotate.h"

#include <stdlib.h>

enum { METRICS = 3, PLANTED = 8, MANY_QUERIES = 400, MOST_COLUMNS = 384 };

typedef enum target { COARSE_ROWS, FINE_ROWS, QUERY_CODES, LARGEST_SUMS } target;

// Codes are whole blocks long. A vector that is one value shorter is padded with a zero, so the
// peak and the seed are chosen to leave nothing there.
typedef struct design {
    target aim;
    uint32_t columns;
    // The place of the largest code.
    uint32_t peak;
    uint64_t seed;
} design;

static void make_axis(const design *d, float *values)
{
    memset(values, 0, d->columns * sizeof *values);
    values[d->peak] = 127;
    unrotate(values, d->columns);
}

// A peak of 127 makes the codes' step 1. Then 0.45 rounds to nothing, and 15 and 0 have the same
// coarse code, 8: the codes alone say that such a row is no nearer to the query than any.
static void plant(const design *d, bool is_query, float *values)
{
    uint64_t seed = d->seed;
    for (uint32_t k = 0; k < d->columns; k++) {
        const bool up = random_next(&seed) >> 20 & 1;
        if (d->aim == COARSE_ROWS)
            values[k] = is_query ? (up ? 20.F : -20.F) : (up ? 15.F : 0.F);
        else if (d->aim == LARGEST_SUMS)
            values[k] = up ? 127.F : -127.F;
        else
            values[k] = up ? 0.45F : -0.45F;
    }
    values[d->peak] = is_query == (d->aim == QUERY_CODES) ? 127 : 0;
    unrotate(values, d->columns);
}

static design design_for(target aim, uint32_t dim)
{
    design d = {aim, cg_code_blocks(dim) * CG_CODE_BLOCK, 0, dim};
    float values[MOST_COLUMNS];
    if (dim == d.columns)
        return d;
    for (make_axis(&d, values); values[dim] != 0; make_axis(&d, values))
        d.peak++;
    do {
        d.seed++;
        plant(&d, false, values);
    } while (fabsf(values[dim]) > (aim == COARSE_ROWS ? 0.2F : 0.01F));
    return d;
}

// The other rows are short and of low rank, so they prune well and leave the mean near zero.
static void fill_rows(corpus *c, const design *d)
{
    float axes[3][MOST_COLUMNS] = {{0}};
    // The query's error counts for each row by its length.
    const float spread = d->aim == QUERY_CODES ? 0.07F : 0.2F;
    uint64_t seed = d->aim;
    for (int axis = 0; axis < 2; axis++) {
        random_rows(axes[axis], 1, d->columns, 0, axis + 1);
        axes[axis][d->peak] = 0;
        unrotate(axes[axis], d->columns);
    }
    if (d->aim != QUERY_CODES)
        make_axis(d, axes[2]);
    for (uint64_t row = 0; row < c->rows; row++) {
        const float a = spread * random_normal(&seed);
        const float b = spread * random_normal(&seed);
        const float side = random_next(&seed) >> 20 & 1 ? 1 : -1;
        for (uint64_t k = 0; k < c->dim; k++)
            c->values[row * c->dim + k] = a * axes[0][k] + b * axes[1][k] + side * axes[2][k];
    }
    float planted[MOST_COLUMNS];
    plant(d, false, planted);
    for (uint64_t i = 0; i < PLANTED; i++)
        memcpy(c->values + (c->rows - 1 - i * (c->rows / PLANTED)) * c->dim, planted,
               c->dim * sizeof *planted);
}

// With the threshold a hair below the planted rows' score, a bound that is short loses them all.
static bool finds_planted(const corpus *c, const float *queries, uint64_t query_count)
{
    const double key = corpus_key(c, queries, c->rows - 1);
    cgrt_space_queries space;
    cgrt_space_queries_init(&space, sizeof space);
    space.values = queries;
    cgrt_query_desc desc;
    cgrt_query_desc_init(&desc, sizeof desc);
    desc.query_count = query_count;
    desc.k = PLANTED;
    desc.spaces = &space;
    desc.space_count = 1;
    desc.flags = CGRT_QUERY_THRESHOLD;
    desc.threshold = (float)((key - fabs(key) * 2e-7) * (c->metric == CGRT_METRIC_L2 ? -1 : 1));
    uint64_t ids[MANY_QUERIES][PLANTED];
    float scores[MANY_QUERIES][PLANTED];
    uint64_t counts[MANY_QUERIES];
    const cgrt_search_profile before = search_profile(c, NULL);
    MUST(cgrt_index_query(c->index, c->r->stream, &desc, ids[0], scores[0], counts));
    const cgrt_search_profile profile = search_profile(c, &before);
    bool right = hits_are_exact(c, queries, PLANTED, ids[0], scores[0], counts[0]);
    for (uint64_t i = 1; right && i < query_count; i++) {
        right = memcmp(ids[i], ids[0], sizeof ids[0]) == 0;
        if (!right)
            note("query %d is the same as the first, but has other hits", (int)i);
    }
    // Unless a path is forced, a GPU may search so few rows for a batch without their codes. So
    // many queries share the product, on any path, once their codes keep many rows.
    const bool pruned = profile.coarse_queries + profile.fine_queries == query_count ||
                        (c->r->gpu && !c->r->forced && query_count > 8) ||
                        query_count == MANY_QUERIES;
    if (!right || !pruned) {
        note("%s: metric %d, dimension %d, %d queries", right ? "not pruned by codes" : "wrong",
             (int)c->metric, (int)c->dim, (int)query_count);
        note_profile(profile);
    }
    return right && pruned;
}

static bool survives(const rig *r, target aim, cgrt_metric metric, uint32_t dim)
{
    const design d = design_for(aim, dim);
    // A GPU needs many rows before it scans coarse codes. Those would keep so many against a query
    // with a large error that the product would take over.
    const uint64_t rows = r->gpu ? (aim == QUERY_CODES ? 8000 : 40000) : 2000;
    corpus c = corpus_new(r, metric, CGRT_DTYPE_F32, rows, dim, 0);
    // Each query's padding is overwritten by the next.
    float *queries = test_alloc((uint64_t)MANY_QUERIES * d.columns, sizeof *queries);
    fill_rows(&c, &d);
    for (uint64_t i = 0; i < MANY_QUERIES; i++)
        plant(&d, true, queries + i * dim);
    corpus_add(&c, 0, c.rows);
    // In one launch, a lone query has so many warps that they would just score so few rows.
    const uint64_t few = r->gpu && !r->forced && aim == QUERY_CODES ? 8 : 1;
    const bool right = finds_planted(&c, queries, few) && finds_planted(&c, queries, 20) &&
                       finds_planted(&c, queries, 130) &&
                       (!r->gpu || finds_planted(&c, queries, MANY_QUERIES));
    free(queries);
    corpus_free(&c);
    return right;
}

static void run(rig *r)
{
    static const char *const names[] = {"the rows' coarse codes", "the rows' whole codes",
                                        "the query's code"};
    for (target aim = 0; aim < COUNT(names); aim++) {
        for (uint32_t odd = 0; odd < 2; odd++) {
            bool right = true;
            for (cgrt_metric metric = is_quick() ? aim : 0; metric < METRICS;
                 metric += is_quick() ? METRICS : 1) {
                // At unit length, the query's error would let every other row through as well.
                if (aim != QUERY_CODES || metric != CGRT_METRIC_COSINE)
                    right &=
                        survives(r, aim, metric, ((aim + metric) % 3 ? 128 : MOST_COLUMNS) - odd);
            }
            ok(right, "the bound covers the worst error of %s, at %s", names[aim],
               odd ? "a prime dimension" : "whole blocks");
        }
    }
    ok(survives(r, LARGEST_SUMS, CGRT_METRIC_DOT, 128) &&
           survives(r, LARGEST_SUMS, CGRT_METRIC_L2, 384),
       "no sum overflows where every code of a row and a query is the largest");
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
