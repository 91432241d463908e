#include "support/driver.h"
#include "support/matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double TOLERANCE = 1e-5;
static const double ROW_TOLERANCE = 1e-4;
static const uint64_t BATCHES[] = {1, 3, 8, 20};

typedef struct options {
    double beta;
    uint64_t steps;
    layout shape;
    // No attention and no energies.
    bool output_only;
    bool through_handle;
} options;

typedef struct results {
    matrix output;
    matrix attention;
    matrix energies;
} results;

static cgrt_hopfield_desc describe(const matrix *queries, const matrix *patterns, double beta)
{
    cgrt_hopfield_desc desc;
    cgrt_hopfield_desc_init(&desc, sizeof desc);
    desc.query_count = queries->rows;
    desc.pattern_count = patterns->rows;
    desc.dim = patterns->columns;
    desc.query_ld = queries->ld;
    desc.pattern_ld = patterns->ld;
    desc.beta = beta;
    return desc;
}

static results retrieve(const matrix *queries, const matrix *patterns, options how)
{
    const rig *r = queries->r;
    results got = {matrix_new(r, queries->rows, queries->columns, how.shape),
                   matrix_new(r, how.output_only ? 0 : queries->rows, patterns->rows, how.shape),
                   matrix_new(r, queries->rows, how.steps, PACKED)};
    cgrt_hopfield_desc desc = describe(queries, patterns, how.beta);
    desc.output_ld = got.output.ld;
    desc.attention_ld = got.attention.ld;
    desc.steps = how.steps;
    float *attention = how.output_only ? NULL : got.attention.device;
    float *energies = how.output_only || how.beta == 0 ? NULL : got.energies.device;
    if (how.through_handle) {
        cgrt_hopfield *handle = NULL;
        MUST(cgrt_hopfield_create(r->stream, &desc, patterns->device, &handle));
        MUST(cgrt_hopfield_run(handle, r->stream, &desc, queries->device, got.output.device,
                               attention, energies));
        cgrt_hopfield_destroy(handle);
    } else {
        MUST(cgrt_hopfield_compute(r->stream, &desc, queries->device, patterns->device,
                                   got.output.device, attention, energies));
    }
    if (!matrix_pull(&got.output) || !matrix_pull(&got.attention) || !matrix_pull(&got.energies))
        got.output.host[0] = NAN;
    return got;
}

static void results_free(results *got)
{
    matrix_free(&got->output);
    matrix_free(&got->attention);
    matrix_free(&got->energies);
}

// One update in float64. Returns the energy of the state before it, and the size of its terms.
static double update64(const matrix *patterns, double beta, double *state, double *weights,
                       double *terms)
{
    double peak = -INFINITY;
    double squares = 0;
    double sum = 0;
    for (uint64_t j = 0; j < patterns->rows; j++) {
        weights[j] = 0;
        for (uint64_t k = 0; k < patterns->columns; k++)
            weights[j] += state[k] * row_of(patterns, j)[k];
        weights[j] *= beta;
        peak = fmax(peak, weights[j]);
    }
    for (uint64_t j = 0; j < patterns->rows; j++)
        sum += weights[j] = exp(weights[j] - peak);
    for (uint64_t k = 0; k < patterns->columns; k++) {
        squares += state[k] * state[k];
        state[k] = 0;
    }
    for (uint64_t j = 0; j < patterns->rows; j++) {
        weights[j] /= sum;
        for (uint64_t k = 0; k < patterns->columns; k++)
            state[k] += weights[j] * row_of(patterns, j)[k];
    }
    *terms = fmax(squares / 2, fabs((peak + log(sum)) / beta));
    return squares / 2 - (peak + log(sum)) / beta;
}

// The largest error against float64, with a row of attention's total scaled to the same tolerance.
static double error_of(const matrix *queries, const matrix *patterns, options how)
{
    results got = retrieve(queries, patterns, how);
    double *state = test_alloc(patterns->columns, sizeof(double));
    double *weights = test_alloc(patterns->rows, sizeof(double));
    double error = 0;
    for (uint64_t i = 0; i < queries->rows;
         i += sampling_step(queries->rows, 2 + 4000000 / (patterns->rows * patterns->columns))) {
        for (uint64_t k = 0; k < queries->columns; k++)
            state[k] = row_of(queries, i)[k];
        for (uint64_t step = 0; step < how.steps; step++) {
            double terms = 0;
            double energy = update64(patterns, how.beta, state, weights, &terms);
            if (!how.output_only && how.beta != 0)
                error = worse(error, row_of(&got.energies, i)[step], energy, terms);
        }
        error = fmax(error, row_error(row_of(&got.output, i), state, patterns->columns));
        double total = 0;
        for (uint64_t j = 0; j < patterns->rows && !how.output_only; j++) {
            error = worse(error, row_of(&got.attention, i)[j], weights[j], 1);
            total += fabs(row_of(&got.attention, i)[j] - weights[j]);
        }
        error = fmax(error, total * TOLERANCE / ROW_TOLERANCE);
    }
    free(state);
    free(weights);
    results_free(&got);
    return error;
}

// Rows of about unit length, with a median cosine of 0.5.
static matrix embeddings(const rig *r, uint64_t rows, uint64_t dim, layout shape, uint64_t seed)
{
    return matrix_random(r, rows, dim, shape, seed, 1, 1 / sqrtf(2.0F * (float)dim));
}

static double random_error(const rig *r, uint64_t rows, uint64_t pattern_rows, uint64_t dim,
                           options how)
{
    matrix queries = embeddings(r, rows, dim, how.shape, rows + dim);
    matrix patterns = embeddings(r, pattern_rows, dim, how.shape, 3 * pattern_rows);
    double error = error_of(&queries, &patterns, how);
    if (!(error <= TOLERANCE))
        note("%d x %d x %d, beta %g, %d steps, offset %d: error %g", (int)rows, (int)pattern_rows,
             (int)dim, how.beta, (int)how.steps, (int)how.shape.offset, error);
    matrix_free(&queries);
    matrix_free(&patterns);
    return error;
}

static void test_shapes(const rig *r)
{
    static const uint64_t dims[] = {1, 7, 17, 1535, 1536, 4096, 8000, 9001};
    static const uint64_t rows[] = {1, 4, 7, 16, 70, 131};
    static const uint64_t patterns[] = {1, 5, 130, 333};
    static const layout shapes[] = {{0, 0}, {1, 0}, {0, 4}, {2, 1}, {3, 3}};
    for (size_t d = 0; d < COUNT(dims); d++) {
        double error = 0;
        for (size_t i = d; i < d + (is_quick() ? 3 : 12); i++)
            error = fmax(
                error, random_error(r, rows[(i - d) % COUNT(rows)],
                                    patterns[i / 2 % COUNT(patterns)], dims[d],
                                    (options){dims[d] < 100 ? 2 : 20, 1 + (i % 4 == 3),
                                              shapes[i % COUNT(shapes)], i % 7 == 6, i % 3 == 2}));
        ok(error <= TOLERANCE, "dimension %d at many sizes, offsets and paddings (%.1e)",
           (int)dims[d], error);
    }
    static const double betas[] = {0, 1e-20, -8, 1e30, -3e38};
    double error = 0;
    for (size_t i = 0; i < COUNT(betas) * COUNT(BATCHES); i++)
        error = fmax(error, random_error(r, BATCHES[i % COUNT(BATCHES)], 300, 48,
                                         (options){.beta = betas[i / COUNT(BATCHES)], .steps = 1}));
    ok(error <= TOLERANCE, "a zero, tiny, negative or huge beta (%.1e)", error);
    ok(random_error(r, 1, 17000, 20, (options){.beta = 5, .steps = 3}) <= TOLERANCE &&
           random_error(r, 11, 17000, 20, (options){.beta = 5, .steps = 3}) <= TOLERANCE &&
           random_error(r, 11, 140001, 5, (options){.beta = 2, .steps = 2}) <= TOLERANCE,
       "several steps over more than one slab of patterns");
}

static void test_awkward_values(const rig *r)
{
    bool uniform = true;
    bool contained = true;
    for (size_t b = 0; b < COUNT(BATCHES); b++) {
        matrix patterns = matrix_new(r, 200, 64, PACKED);
        for (uint64_t j = 0; j < patterns.rows; j++)
            matrix_fill_row(&patterns, j, 133120);
        matrix_push(&patterns);
        matrix queries = patterns;
        queries.rows = BATCHES[b];
        uniform &= error_of(&queries, &patterns, (options){.beta = 0.18, .steps = 1}) <= TOLERANCE;
        matrix_free(&patterns);

        patterns = embeddings(r, 200, 64, PACKED, 1);
        queries = embeddings(r, BATCHES[b], 64, PACKED, 2);
        queries.host[63] = NAN;
        row_of(&queries, queries.rows - 1)[0] = INFINITY;
        matrix_push(&queries);
        results got = retrieve(&queries, &patterns, (options){.beta = 4, .steps = 1});
        for (uint64_t i = 0; i < queries.rows; i++)
            contained &= !!isnan(row_of(&got.output, i)[5]) == (i == 0 || i + 1 == queries.rows);
        results_free(&got);
        matrix_free(&patterns);
        matrix_free(&queries);
    }
    ok(uniform, "every value 133120 gives uniform attention");
    ok(contained, "a NaN or infinity in a query spoils only its own row");
}

static void test_outlier_dimensions(const rig *r)
{
    double error = 0;
    for (size_t b = 0; b < COUNT(BATCHES); b++) {
        matrix patterns = embeddings(r, 300, 256, PACKED, 3);
        matrix queries = embeddings(r, BATCHES[b], 256, PACKED, 4);
        for (uint64_t k = 7; k < patterns.columns; k += 64) {
            for (uint64_t i = 0; i < queries.rows; i++)
                row_of(&queries, i)[k] *= 300;
            for (uint64_t j = 0; j < patterns.rows; j++)
                row_of(&patterns, j)[k] /= 300;
        }
        matrix_push(&patterns);
        matrix_push(&queries);
        error = fmax(error, error_of(&queries, &patterns, (options){.beta = 30, .steps = 1}));
        matrix_free(&patterns);
        matrix_free(&queries);
    }
    ok(error <= TOLERANCE, "queries with outliers where the patterns are small (%.1e)", error);
}

// Where a huge value stands, and why it adds little or nothing to the result.
typedef enum outlier { REPELS, UNSEEN, IN_QUERY, FAINTLY_WEIGHED, OUTLIERS } outlier;

static double outlier_error(const rig *r, uint64_t batch, uint64_t count, outlier kind, float huge)
{
    const uint64_t dim = 37 + batch % 2 * 27;
    const float beta = 8;
    matrix patterns = embeddings(r, count, dim, PACKED, 5);
    matrix queries = embeddings(r, batch, dim, PACKED, 6);
    float *special = row_of(&patterns, count - 2);
    for (uint64_t j = 0; j < count; j++)
        row_of(&patterns, j)[0] = row_of(&patterns, j)[1] = 0;
    for (uint64_t i = 0; i < batch; i++) {
        row_of(&queries, i)[0] = kind == REPELS ? -2 : kind == IN_QUERY ? huge : 0;
        row_of(&queries, i)[1] = 1;
    }
    // The special pattern scores about 0.5 + special[1], and the others 0.5.
    special[0] = kind == IN_QUERY ? 0 : huge;
    special[1] = kind == UNSEEN ? -30 : kind == FAINTLY_WEIGHED ? -logf(huge) / beta : 0;
    matrix_push(&patterns);
    matrix_push(&queries);
    const double error =
        error_of(&queries, &patterns,
                 (options){beta, 1, .output_only = batch == 8 || batch > 20 || huge > 1e18F});
    if (!(error <= TOLERANCE))
        note("%d x %d, kind %d, %g: error %g", (int)batch, (int)count, kind, huge, error);
    matrix_free(&patterns);
    matrix_free(&queries);
    return error;
}

static void test_idle_outliers(const rig *r)
{
    static const char *const names[] = {
        "a pattern whose score it sinks", "a pattern with no weight",
        "a query, where all patterns are 0", "a pattern with a weight as tiny"};
    static const float sizes[] = {1e7F, 1e12F, 1e30F, 3e38F};
    static const uint64_t batches[] = {1, 8, 20, 41};
    for (outlier kind = 0; kind < OUTLIERS; kind++) {
        double error = outlier_error(r, 11, 17000, kind, 1e12F);
        error = fmax(error, outlier_error(r, 4096, 100, kind, 1e12F));
        // At 3e38 a weight as tiny is denormal, and fp32 itself is too coarse.
        for (size_t i = 0; i < COUNT(batches) * (COUNT(sizes) - (kind == FAINTLY_WEIGHED)); i++)
            error = fmax(error, outlier_error(r, batches[i % COUNT(batches)], 1500, kind,
                                              sizes[i / COUNT(batches)]));
        ok(error <= TOLERANCE, "one huge value in %s (%.1e)", names[kind], error);
    }
}

static void test_huge_patterns(const rig *r)
{
    double error = 0;
    for (size_t b = 0; b < COUNT(BATCHES); b++) {
        matrix patterns = matrix_random(r, 700, 24, PACKED, 7, 5, 1e37F);
        matrix queries = matrix_random(r, BATCHES[b], 24, PACKED, 8, 0, 1e-30F);
        error = fmax(error, error_of(&queries, &patterns, (options){.beta = 1e-9, .steps = 1}));
        matrix_free(&patterns);
        matrix_free(&queries);
    }
    ok(error <= TOLERANCE, "the mean of patterns whose sum would overflow (%.1e)", error);
}

static uint64_t strongest(const matrix *attention, uint64_t row)
{
    uint64_t best = 0;
    for (uint64_t j = 1; j < attention->columns; j++)
        best = row_of(attention, row)[j] > row_of(attention, row)[best] ? j : best;
    return best;
}

static void test_real_embeddings(const rig *r)
{
    matrix patterns;
    if (!matrix_ada002(r, "ada-002 embeddings", &patterns))
        return;
    matrix noisy = matrix_random(r, patterns.rows, patterns.columns, PACKED, 9, 0, 0.013F);
    for (uint64_t i = 0; i < patterns.rows * patterns.columns; i++)
        noisy.host[i] += patterns.host[i];
    matrix_push(&noisy);
    for (uint64_t rows = 1; rows <= patterns.rows; rows += 100) {
        matrix queries = noisy;
        queries.rows = rows;
        double error = fmax(error_of(&queries, &patterns, (options){.beta = 8, .steps = 2}),
                            error_of(&queries, &patterns, (options){.beta = 30, .steps = 1}));
        ok(error <= TOLERANCE, "%d ada-002 queries match float64 (%.1e)", (int)rows, error);

        results got = retrieve(&queries, &patterns, (options){.beta = 1000, .steps = 3});
        bool returned = true;
        for (uint64_t i = 0; i < rows; i++)
            returned &=
                strongest(&got.attention, i) == i &&
                dot64(row_of(&got.output, i), row_of(&patterns, i), patterns.columns) >= 0.9999;
        ok(returned, "with noise half their length, they return to their patterns");
        results_free(&got);

        got = retrieve(&queries, &patterns, (options){.beta = 25, .steps = 6});
        bool fell = true;
        for (uint64_t i = 0; i < rows * 6; i++)
            fell &= i % 6 == 0 ||
                    got.energies.host[i] <= got.energies.host[i - 1] + (i % 6 == 1 ? -0.01 : 1e-6);
        ok(fell, "their energy never rises from step to step");
        results_free(&got);
    }
    matrix_free(&noisy);
    matrix_free(&patterns);
}

static void test_repeatable(const rig *r, uint64_t rows)
{
    matrix queries = embeddings(r, rows, 256, PACKED, 1);
    matrix patterns = embeddings(r, 3000, 256, PACKED, 2);
    matrix again = matrix_new(r, rows, 256, PACKED);
    cgrt_hopfield_desc desc = describe(&queries, &patterns, 10);
    desc.steps = 2;
    if (r->gpu)
        capture_begin(r->stream);
    MUST(cgrt_hopfield_compute(r->stream, &desc, queries.device, patterns.device, again.device,
                               NULL, NULL));
    void *graph = r->gpu ? capture_end(r->stream) : NULL;
    results first =
        retrieve(&queries, &patterns, (options){.beta = 10, .steps = 2, .output_only = true});
    for (int i = 0; i < 3 && graph; i++)
        graph_run(graph, r->stream);
    ok(matrix_pull(&again) && isfinite(again.host[0]) &&
           memcmp((void *)again.host, (void *)first.output.host, rows * 256 * sizeof(float)) == 0,
       "%d queries give the same bits again%s", (int)rows, graph ? ", from a graph too" : "");
    if (graph)
        CU(cuGraphExecDestroy(graph));
    results_free(&first);
    matrix_free(&again);
    matrix_free(&queries);
    matrix_free(&patterns);
}

// The first pattern takes nearly all the weight. Each few of the rest are just too faint to change
// an fp32 sum.
static double faint_tail_error(const rig *r, uint64_t batch, uint64_t count, double faintness)
{
    matrix patterns = matrix_new(r, count, 4, PACKED);
    matrix queries = matrix_new(r, batch, 4, PACKED);
    for (uint64_t j = 0; j < patterns.rows; j++)
        matrix_fill_row(&patterns, j, j ? -1 : 1);
    for (uint64_t i = 0; i < batch; i++)
        matrix_fill_row(&queries, i, 1);
    matrix_push(&patterns);
    matrix_push(&queries);
    const double error = error_of(
        &queries, &patterns, (options){faintness * log(2) / 8, 1, .output_only = count > 1000000});
    matrix_free(&patterns);
    matrix_free(&queries);
    return error;
}

static void test_faint_tails(const rig *r)
{
    double error = 0;
    for (int i = 0; i < 8; i++)
        error = fmax(error,
                     faint_tail_error(r, (uint64_t[]){1, 8, 12}[i % 3], 1000000, 24.1 + 1.5 * i));
    ok(error <= TOLERANCE, "one pattern and a million faint ones (%.1e)", error);
}

// Like patterns make every slab round the same way, so that errors add up and do not cancel.
static double like_patterns_error(const rig *r, uint64_t batch, uint64_t count, double beta)
{
    matrix patterns = matrix_new(r, count, 4, PACKED);
    matrix queries = matrix_new(r, batch, 4, PACKED);
    for (uint64_t j = 0; j < patterns.rows; j++)
        for (uint64_t k = 0; k < 4; k++)
            row_of(&patterns, j)[k] = 1 + 0.2F * (float)k + 0.01F * (float)(j % 2);
    for (uint64_t i = 0; i < batch; i++)
        matrix_fill_row(&queries, i, 1 + (float)i);
    matrix_push(&patterns);
    matrix_push(&queries);
    const double error = error_of(&queries, &patterns, (options){beta, 1, .output_only = true});
    matrix_free(&patterns);
    matrix_free(&queries);
    return error;
}

static void test_millions(const rig *r)
{
    double error =
        fmax(faint_tail_error(r, 9, 6000000, 38.1), faint_tail_error(r, 2, 6000000, 33.1));
    ok(error <= TOLERANCE, "one pattern and 6,000,000 fainter ones (%.1e)", error);
    error = like_patterns_error(r, 9, 24000000, 0.001);
    ok(error <= TOLERANCE, "24,000,000 positive patterns of nearly equal weight (%.1e)", error);
}

// Every score of the first slabs is minus infinity.
static void test_sunken_slabs(const rig *r)
{
    matrix patterns = embeddings(r, 280000, 8, PACKED, 1);
    matrix queries = embeddings(r, 9, 8, PACKED, 2);
    for (uint64_t j = 0; j < patterns.rows; j++)
        row_of(&patterns, j)[0] = j < 140000 ? -3e38F : 0;
    for (uint64_t i = 0; i < queries.rows; i++)
        row_of(&queries, i)[0] = 4;
    matrix_push(&patterns);
    matrix_push(&queries);
    const double error = error_of(&queries, &patterns, (options){.beta = 2, .steps = 1});
    ok(error <= TOLERANCE, "whole slabs that get no weight (%.1e)", error);
    matrix_free(&patterns);
    matrix_free(&queries);
}

static void test_large(const rig *r)
{
    ok(random_error(r, 1, 100000, 192, (options){.beta = 20, .steps = 1}) <= TOLERANCE &&
           random_error(r, 12, 100000, 96, (options){.beta = 20, .steps = 1}) <= TOLERANCE,
       "100,000 patterns");
    ok(random_error(r, 2, 3000000, 4, (options){.beta = 1, .steps = 1}) <= TOLERANCE,
       "3,000,000 patterns");
    ok(random_error(r, 1, 80000, 1100, (options){.beta = 40, .steps = 1}) <= TOLERANCE &&
           random_error(r, 7, 40000, 1100, (options){.beta = 40, .steps = 1}) <= TOLERANCE,
       "many long patterns for a few queries");
    ok(random_error(r, 66000, 30, 8, (options){.beta = 2, .steps = 2}) <= TOLERANCE,
       "66,000 queries");
    ok(random_error(r, 4090, 131, 300, (options){.beta = 20, .steps = 2}) <= TOLERANCE,
       "many more queries than patterns");
    ok(random_error(r, 200, 10000, 1536, (options){.beta = 20, .steps = 1}) <= TOLERANCE,
       "200 x 10,000 at dimension 1536");
    ok(random_error(r, 9, 12000, 2701, (options){.beta = 20, .steps = 1}) <= TOLERANCE,
       "unaligned patterns larger than a scratch block");
    ok(random_error(r, 5000, 50000, 16, (options){.beta = 4, .steps = 1, .output_only = true}) <=
               TOLERANCE &&
           scratch_stats(r).peak_reserved_bytes < 512 * MIB,
       "a gigabyte of scores needs under 512 MiB of scratch");
}

static void test_refusals(const rig *r)
{
    matrix m = embeddings(r, 4, 8, PACKED, 1);
    matrix out = matrix_new(r, 8, 8, PACKED);
    cgrt_hopfield_desc desc;
#define REFUSES(change, text)                                                                 \
    (desc = describe(&m, &m, 1), (change),                                                    \
     is_invalid(cgrt_hopfield_compute(r->stream, &desc, m.device, m.device, out.device, NULL, \
                                      out.device + 32),                                       \
                text))
    ok(REFUSES(desc.pattern_count = 0, "pattern_count is 0"), "no patterns are refused");
    ok(REFUSES(desc.beta = NAN, "beta") && REFUSES(desc.beta = INFINITY, "beta") &&
           REFUSES(desc.beta = 1e39, "beta"),
       "so is a beta that is not finite");
    ok(REFUSES(desc.steps = 0, "steps is 0") && REFUSES(desc.beta = 0, "energy"),
       "so are no steps, and an energy at beta 0");
    desc = describe(&m, &m, 1);
    desc.query_count = 0;
    MUST(cgrt_hopfield_compute(r->stream, &desc, NULL, m.device, out.device, NULL, NULL));
    ok(matrix_pull(&out) && isnan(out.host[0]) && isnan(out.host[32]),
       "refused and empty calls write nothing");
    matrix_free(&m);
    matrix_free(&out);
}

static void run(rig *r)
{
    test_repeatable(r, 2);
    test_repeatable(r, 40);
    test_shapes(r);
    test_awkward_values(r);
    test_outlier_dimensions(r);
    test_idle_outliers(r);
    test_huge_patterns(r);
    test_sunken_slabs(r);
    test_real_embeddings(r);
    test_refusals(r);
    if (r->primary && !is_quick())
        test_large(r);
    // cuBLAS makes one long fp32 sum.
    if (r->primary && !is_quick() && path_of(r, 1) != CGRT_KERNEL_PATH_LIBRARY) {
        test_faint_tails(r);
        test_millions(r);
    }
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
