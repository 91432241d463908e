#include "support/driver.h"
#include "support/matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double TOLERANCE = 1e-5;

// One row count for each kernel behind a path: one pass, and tiles.
static const uint64_t BATCHES[] = {1, 3, 20};

typedef struct options {
    layout shape;
    double epsilon;
    bool given_norms;
    bool through_handle;
} options;

static cgrt_similarity_desc describe(uint64_t queries, uint64_t corpus, uint64_t dim)
{
    cgrt_similarity_desc desc;
    cgrt_similarity_desc_init(&desc, sizeof desc);
    desc.query_count = queries;
    desc.corpus_count = corpus;
    desc.dim = dim;
    return desc;
}

static double norm64(const matrix *m, uint64_t row)
{
    return sqrt(dot64(row_of(m, row), row_of(m, row), m->columns));
}

static matrix norms_of(const matrix *m)
{
    matrix norms = matrix_new(m->r, m->rows, 1, PACKED);
    for (uint64_t i = 0; i < m->rows; i++)
        norms.host[i] = (float)norm64(m, i);
    matrix_push(&norms);
    return norms;
}

static matrix score(const matrix *queries, const matrix *corpus, options how)
{
    const rig *r = queries->r;
    matrix scores = matrix_new(r, queries->rows, corpus->rows, how.shape);
    matrix norms[] = {norms_of(queries), norms_of(corpus)};
    const float *query_norms = how.given_norms ? norms[0].device : NULL;
    const float *corpus_norms = how.given_norms ? norms[1].device : NULL;
    cgrt_similarity_desc desc = describe(queries->rows, corpus->rows, corpus->columns);
    desc.query_ld = queries->ld;
    desc.corpus_ld = corpus->ld;
    desc.score_ld = scores.ld;
    desc.epsilon = how.epsilon;
    if (how.through_handle) {
        cgrt_similarity *handle = NULL;
        MUST(cgrt_similarity_create(r->stream, &desc, corpus->device, corpus_norms, &handle));
        MUST(cgrt_similarity_run(handle, r->stream, &desc, queries->device, query_norms,
                                 scores.device));
        cgrt_similarity_destroy(handle);
    } else {
        MUST(cgrt_similarity_compute(r->stream, &desc, queries->device, query_norms, corpus->device,
                                     corpus_norms, scores.device));
    }
    matrix_free(&norms[0]);
    matrix_free(&norms[1]);
    return scores;
}

// The largest error against float64. A score outside [-1, 1] or a stray write gives infinity.
static double error_of(const matrix *queries, const matrix *corpus, options how)
{
    matrix scores = score(queries, corpus, how);
    double error = matrix_pull(&scores) ? 0 : INFINITY;
    uint64_t step = sampling_step(queries->rows, 2 + 40000000 / (corpus->rows * corpus->columns));
    for (uint64_t j = 0; j < corpus->rows; j++) {
        double corpus_norm = norm64(corpus, j);
        for (uint64_t i = 0; i < queries->rows; i += step) {
            double dot = dot64(row_of(queries, i), row_of(corpus, j), corpus->columns);
            double norms = norm64(queries, i) * corpus_norm;
            double want = norms == 0 ? 0 : dot / (norms + how.epsilon);
            float got = row_of(&scores, i)[j];
            error = fabsf(got) > 1 ? INFINITY : worse(error, got, want, 1);
        }
    }
    matrix_free(&scores);
    return error;
}

static double random_error(const rig *r, uint64_t rows, uint64_t corpus_rows, uint64_t dim,
                           float offset, options how)
{
    matrix queries = matrix_random(r, rows, dim, how.shape, rows + dim, offset, 1);
    matrix corpus = matrix_random(r, corpus_rows, dim, how.shape, 7 * corpus_rows, offset, 3);
    double error = error_of(&queries, &corpus, how);
    if (!(error <= TOLERANCE))
        note("%d x %d x %d, offset %d, padding %d: error %g", (int)rows, (int)corpus_rows, (int)dim,
             (int)how.shape.offset, (int)how.shape.padding, error);
    matrix_free(&queries);
    matrix_free(&corpus);
    return error;
}

static void test_shapes(const rig *r)
{
    static const uint64_t dims[] = {1, 7, 17, 64, 1535, 1536};
    static const uint64_t rows[] = {1, 4, 7, 9, 70, 131};
    static const layout shapes[] = {{0, 0}, {1, 0}, {2, 1}, {3, 3}, {0, 4}};
    for (size_t d = 0; d < COUNT(dims); d++) {
        double error = 0;
        for (size_t q = 0; q < COUNT(rows); q++)
            for (size_t s = is_quick() ? q % COUNT(shapes) : 0; s < COUNT(shapes);
                 s += is_quick() ? COUNT(shapes) : 1)
                error =
                    fmax(error,
                         random_error(r, rows[q], s % 2 ? 141 : 38, dims[d], (float)(q % 2),
                                      (options){shapes[s], 0, (q + s) % 3 == 1, (d + s) % 4 == 3}));
        ok(error <= TOLERANCE, "dimension %d at every batch size, offset and padding (%.1e)",
           (int)dims[d], error);
    }
    uint64_t seed = 2;
    double error = 0;
    for (int i = 0; i < (is_quick() ? 4 : 40); i++) {
        uint64_t bits = random_next(&seed);
        options how = {{bits & 1, bits >> 1 & 3}, bits & 8 ? 1e-8 : 0, bits & 16, bits & 32};
        error = fmax(error, random_error(r, 1 + (bits >> 8) % 300, 1 + (bits >> 20) % 700,
                                         1 + (bits >> 32) % 200, 0.5F, how));
    }
    ok(error <= TOLERANCE, "seeded random shapes and options (%.1e)", error);
}

static void test_real_embeddings(const rig *r)
{
    matrix all;
    if (!matrix_ada002(r, "ada-002 embeddings", &all))
        return;
    matrix first = all;
    first.rows = 1;
    double error = fmax(error_of(&all, &all, (options){0}), error_of(&first, &all, (options){0}));
    error = fmax(error,
                 error_of(&all, &all,
                          (options){.epsilon = 1e-8, .given_norms = true, .through_handle = true}));
    ok(error <= TOLERANCE, "ada-002 embeddings (%.1e)", error);
    matrix_free(&all);
}

// Every awkward row is scored against every other, in each batch size's kernel.
static double pairwise_error(const matrix *rows, options how)
{
    matrix_push(rows);
    double error = 0;
    for (size_t b = 0; b < COUNT(BATCHES); b++) {
        for (uint64_t first = 0; first + BATCHES[b] <= rows->rows; first += BATCHES[b]) {
            matrix some = *rows;
            some.host += first * rows->ld;
            some.device += first * rows->ld;
            some.rows = BATCHES[b];
            error = fmax(error, error_of(&some, rows, how));
        }
    }
    return error;
}

static void test_awkward_values(const rig *r)
{
    static const float magnitudes[] = {0, 1e-4F, 1e20F, 1e-30F, 3e38F, 1e-44F, 0.1F, -1e20F};
    static const uint64_t dims[] = {3, 8, 64, 84, 200};
    double error = 0;
    for (size_t d = is_quick() ? COUNT(dims) - 1 : 0; d < COUNT(dims); d++) {
        matrix rows = matrix_random(r, 20, dims[d], PACKED, 5, 0, 1);
        for (size_t i = 0; i < COUNT(magnitudes); i++) {
            matrix_fill_row(&rows, i, magnitudes[i]);
            matrix_scale_row(&rows, COUNT(magnitudes) + i, magnitudes[i] / 4);
        }
        for (uint64_t k = 0; k < rows.columns; k++) {
            row_of(&rows, 16)[k] = (float)k;
            // The largest value comes last, or first.
            row_of(&rows, 17)[k] *= exp2f(200.0F * (float)k / (float)rows.columns - 100);
            row_of(&rows, 18)[k] *= exp2f(100 - 200.0F * (float)k / (float)rows.columns);
        }
        error = fmax(error, pairwise_error(&rows, (options){0}));
        error =
            fmax(error, pairwise_error(&rows, (options){.epsilon = 1e-8, .through_handle = true}));
        matrix_free(&rows);
    }
    ok(error <= TOLERANCE, "zero, tiny, huge and ramped vectors, with and without epsilon (%.1e)",
       error);

    matrix rows = matrix_random(r, 20, 100, PACKED, 6, 1, 1);
    row_of(&rows, 1)[99] = NAN;
    row_of(&rows, 4)[0] = INFINITY;
    row_of(&rows, 19)[70] = -INFINITY;
    ok(pairwise_error(&rows, (options){0}) <= TOLERANCE &&
           pairwise_error(&rows, (options){.given_norms = true}) <= TOLERANCE,
       "a NaN or infinity spoils only its own row's scores");
    matrix_free(&rows);
}

// So many short rows share a GPU's warps, and a CPU's vectors.
static void test_many_short_rows(const rig *r)
{
    static const uint64_t dims[] = {3, 14, 64, 100, 255, 256};
    static const float magnitudes[] = {0, 1e25F, 1e-30F, NAN};
    double error = 0;
    for (size_t i = 0; i < 2 * (is_quick() ? 3 : COUNT(dims)); i++) {
        matrix queries = matrix_random(r, 1 + i % 2 * 2, dims[i / 2], PACKED, i, 0, 1);
        matrix corpus = matrix_random(r, r->gpu ? 25013 : 1013, dims[i / 2], PACKED, 3, 0, 1);
        for (uint64_t j = 0; j < corpus.rows; j += 253)
            matrix_scale_row(&corpus, j, magnitudes[j % COUNT(magnitudes)]);
        matrix_push(&corpus);
        error = fmax(error, error_of(&queries, &corpus, (options){.through_handle = i % 3 == 2}));
        matrix_free(&queries);
        matrix_free(&corpus);
    }
    ok(error <= TOLERANCE, "a few queries on many short rows, some awkward (%.1e)", error);
}

static void test_outlier_dimensions(const rig *r)
{
    static const uint64_t dims[] = {64, 100, 1536};
    static const float outliers[] = {10, 50, 1e4F};
    double scattered = 0;
    double flat = 0;
    for (size_t i = 0; i < COUNT(dims) * (is_quick() ? 1 : COUNT(outliers)); i++) {
        matrix rows = matrix_random(r, 120, dims[i % COUNT(dims)], PACKED, i, 0, 1);
        float outlier = outliers[i / COUNT(dims)];
        for (uint64_t row = 0; row < rows.rows; row++)
            for (uint64_t k = 5 + row % 2; row % 3 && k < rows.columns; k += 64)
                row_of(&rows, row)[k] *= outlier;
        matrix_push(&rows);
        scattered = fmax(scattered, error_of(&rows, &rows, (options){0}));

        // Equal values would all round the same way, so that their errors add up.
        for (uint64_t row = 0; row < rows.rows; row++) {
            matrix_fill_row(&rows, row, (1 + (float)row / 121) / (row % 2 ? 2 * outlier : 2));
            for (uint64_t k = 5 + row % 2; k < rows.columns; k += 64)
                row_of(&rows, row)[k] = 1;
        }
        matrix_push(&rows);
        flat = fmax(flat, error_of(&rows, &rows, (options){0}));
        matrix_free(&rows);
    }
    ok(scattered <= TOLERANCE, "outlier dimensions among random values (%.1e)", scattered);
    // A sum in fp32 has the same weakness, and cuBLAS's is one long sum.
    ok(flat <= (path_of(r, 120) == CGRT_KERNEL_PATH_LIBRARY ? 3 : 1) * TOLERANCE,
       "outlier dimensions among equal values (%.1e)", flat);
}

// After a 1, each term or run of terms is just too small to change an fp32 sum.
static void test_faint_tails(const rig *r)
{
    static const uint64_t dims[] = {256, 4000, 20001, 300000};
    for (size_t d = 0; d < COUNT(dims) - (is_quick() || !r->primary); d++) {
        matrix rows = matrix_new(r, dims[d] > 100000 ? 20 : 40, dims[d], PACKED);
        for (uint64_t i = 0; i < rows.rows; i++) {
            matrix_fill_row(&rows, i,
                            exp2f(5.8F * (float)i / (float)rows.rows - 17) * (i % 2 ? -1.0F : 1));
            row_of(&rows, i)[0] = 1;
        }
        const double error = pairwise_error(&rows, (options){0});
        ok(error <= TOLERANCE, "a 1 and then %d faint values (%.1e)", (int)dims[d] - 1, error);
        matrix_free(&rows);
    }
}

// Changes one value at a time to whatever makes a vector's cosine with itself the lowest.
static void test_built_against_rounding(const rig *r)
{
    enum { DIM = 64, TRIALS = 128 };
    matrix rows = matrix_new(r, TRIALS, DIM, PACKED);
    matrix_fill_row(&rows, 0, 0.13F);
    rows.host[0] = 1;
    uint64_t worst = 0;
    double error = 0;
    for (uint64_t turn = 0; turn < (uint64_t)(r->gpu ? 3 : 1) * (DIM - 1); turn++) {
        for (uint64_t i = 0; i < TRIALS; i++)
            memmove(row_of(&rows, i), row_of(&rows, worst), DIM * sizeof(float));
        for (uint64_t i = 1; i < TRIALS; i++)
            row_of(&rows, i)[1 + turn % (DIM - 1)] =
                (float)(0.128 + 0.016 * fmod((double)(turn * TRIALS + i) * 0.6180339887, 1));
        matrix_push(&rows);
        matrix scores = score(&rows, &rows, (options){0});
        error = matrix_pull(&scores) ? error : INFINITY;
        for (uint64_t i = worst = 0; i < TRIALS; i++)
            worst = row_of(&scores, i)[i] < row_of(&scores, worst)[worst] ? i : worst;
        error = worse(error, row_of(&scores, worst)[worst], 1, 1);
        matrix_free(&scores);
    }
    ok(error <= TOLERANCE, "a vector built against the rounding (%.1e)", error);
    matrix_free(&rows);
}

// A long row is summed in parts, and each has a scale of its own.
static void test_long_ramps(const rig *r)
{
    matrix rows = matrix_random(r, 20, 9000, PACKED, 8, 1, 1);
    for (uint64_t i = 0; i < rows.rows; i++)
        for (uint64_t k = 0; k < rows.columns; k++)
            row_of(&rows, i)[k] *= exp2f(((float)i - 9) * (float)k / 900);
    matrix_fill_row(&rows, 3, 0);
    matrix_scale_row(&rows, 9, 1e-42F);
    row_of(&rows, 4)[8000] = NAN;
    const double error = fmax(pairwise_error(&rows, (options){.epsilon = 1e-8}),
                              pairwise_error(&rows, (options){.through_handle = true}));
    ok(error <= TOLERANCE, "long rows that rise or fall steeply (%.1e)", error);
    matrix_free(&rows);
}

static void test_given_norms_are_used(const rig *r)
{
    bool halved = true;
    for (size_t b = 0; b < COUNT(BATCHES); b++) {
        matrix rows = matrix_random(r, BATCHES[b], 32, PACKED, 8, 0, 1);
        matrix norms = norms_of(&rows);
        matrix scores = matrix_new(r, rows.rows, rows.rows, PACKED);
        norms.host[0] *= 2;
        matrix_push(&norms);
        cgrt_similarity_desc desc = describe(rows.rows, rows.rows, 32);
        MUST(cgrt_similarity_compute(r->stream, &desc, rows.device, norms.device, rows.device,
                                     norms.device, scores.device));
        halved &= matrix_pull(&scores) && fabs(scores.host[0] - 0.25) <= TOLERANCE;
        matrix_free(&rows);
        matrix_free(&norms);
        matrix_free(&scores);
    }
    ok(halved, "given norms replace the computed ones");
}

static void test_repeatable(const rig *r)
{
    matrix queries = matrix_random(r, 150, 300, PACKED, 1, 1, 1);
    matrix corpus = matrix_random(r, 400, 300, PACKED, 2, 1, 1);
    matrix first = score(&queries, &corpus, (options){0});
    matrix second = matrix_new(r, 150, 400, PACKED);
    cgrt_similarity_desc desc = describe(150, 400, 300);
    if (r->gpu)
        capture_begin(r->stream);
    MUST(cgrt_similarity_compute(r->stream, &desc, queries.device, NULL, corpus.device, NULL,
                                 second.device));
    void *graph = r->gpu ? capture_end(r->stream) : NULL;
    for (int i = 0; i < 2 && graph; i++)
        graph_run(graph, r->stream);
    ok(matrix_pull(&first) && matrix_pull(&second) &&
           memcmp((void *)first.host, (void *)second.host, sizeof(float) * 150 * 400) == 0,
       "the same call gives the same bits%s", graph ? ", from a graph too" : "");
    if (graph)
        CU(cuGraphExecDestroy(graph));
    matrix_free(&queries);
    matrix_free(&corpus);
    matrix_free(&first);
    matrix_free(&second);
}

static void test_past_31_bits(const rig *r)
{
    const uint64_t rows = 66000;
    const uint64_t columns = 33000;
    void *scores = NULL;
    cgrt_error *error =
        cgrt_pool_alloc(r->pool, r->stream, rows * columns * sizeof(float), &scores);
    if (error) {
        skip("over 2^31 scores", "they do not fit this device");
        cgrt_error_destroy(error);
        return;
    }
    matrix queries = matrix_random(r, rows, 4, PACKED, 1, 0, 1);
    matrix corpus = matrix_random(r, columns, 4, PACKED, 2, 0, 1);
    cgrt_similarity_desc desc = describe(rows, columns, 4);
    MUST(cgrt_similarity_compute(r->stream, &desc, queries.device, NULL, corpus.device, NULL,
                                 scores));
    float *row = test_alloc(columns, sizeof(float));
    double worst = 0;
    for (uint64_t i = (rows - 1) % 3001; i < rows; i += 3001) {
        MUST(cgrt_memory_copy(r->stream, row, (float *)scores + i * columns,
                              columns * sizeof(float)));
        for (uint64_t j = 0; j < columns; j++)
            worst = worse(worst, row[j],
                          dot64(row_of(&queries, i), row_of(&corpus, j), 4) / norm64(&queries, i) /
                              norm64(&corpus, j),
                          1);
    }
    ok(worst <= TOLERANCE, "66,000 queries and over 2^31 scores");
    free(row);
    matrix_free(&queries);
    matrix_free(&corpus);
    MUST(cgrt_pool_free(r->pool, r->stream, scores));
}

static void test_large(const rig *r)
{
    ok(random_error(r, 1000, 1000, 1536, 2, (options){0}) <= TOLERANCE,
       "1000 x 1000 with a common offset");
    ok(random_error(r, 10, 2200000, 3, 0, (options){0}) <= TOLERANCE &&
           random_error(r, 2, 2200000, 3, 0, (options){.through_handle = true}) <= TOLERANCE,
       "millions of short rows");
    ok(random_error(r, 12, 24000, 1535, 1, (options){.given_norms = true}) <= TOLERANCE,
       "an unaligned corpus larger than a scratch block");
    ok(random_error(r, 33, 3, CGRT_MAX_DIM, 2, (options){0}) <= TOLERANCE &&
           random_error(r, 1, 3, CGRT_MAX_DIM, 2, (options){0}) <= TOLERANCE,
       "the largest dimension");
    test_past_31_bits(r);
    ok(scratch_stats(r).peak_reserved_bytes < 512 * MIB, "scratch memory stayed under 512 MiB");
}

static void test_refusals(const rig *r)
{
    matrix m = matrix_random(r, 4, 8, PACKED, 1, 0, 1);
    matrix out = matrix_new(r, 4, 4, PACKED);
    cgrt_similarity_desc desc = describe(0, 4, 8);
    MUST(cgrt_similarity_compute(r->stream, &desc, NULL, NULL, m.device, NULL, out.device));
    desc = describe(4, 0, 8);
    MUST(cgrt_similarity_compute(r->stream, &desc, m.device, NULL, NULL, NULL, out.device));
#define REFUSES(change, code, text)                                                             \
    (desc = describe(4, 4, 8), (change),                                                        \
     fails_with(                                                                                \
         cgrt_similarity_compute(r->stream, &desc, m.device, NULL, m.device, NULL, out.device), \
         code, text))
    ok(REFUSES(desc.dim = 0, CGRT_ERROR_INVALID_ARGUMENT, "dim is 0") &&
           REFUSES(desc.dim = CGRT_MAX_DIM + 1, CGRT_ERROR_INVALID_ARGUMENT, "1 to 1048576"),
       "a dimension out of range is refused");
    ok(REFUSES(desc.query_ld = 7, CGRT_ERROR_INVALID_ARGUMENT, "leading dimension is 7"),
       "so is a short leading dimension");
    ok(REFUSES(desc.epsilon = -1, CGRT_ERROR_INVALID_ARGUMENT, "epsilon") &&
           REFUSES(desc.epsilon = NAN, CGRT_ERROR_INVALID_ARGUMENT, "epsilon"),
       "so is a bad epsilon");
    ok(REFUSES(desc.query_count = 400, CGRT_ERROR_INVALID_ARGUMENT, "its block has") &&
           REFUSES(desc.query_count = UINT64_MAX / 4, CGRT_ERROR_INVALID_ARGUMENT, "too large"),
       "so is an array larger than its block");
    ok(REFUSES(desc.dtype = CGRT_DTYPE_F8_E4M3, CGRT_ERROR_UNSUPPORTED, "F32") &&
           REFUSES(desc.flags = 1, CGRT_ERROR_INVALID_ARGUMENT, "flags"),
       "so are other dtypes and unknown flags");
    desc = describe(4, 4, 8);
    ok(is_invalid(
           cgrt_similarity_compute(r->stream, &desc, m.device, NULL, m.device, NULL, m.device + 4),
           "overlaps") &&
           is_invalid(
               cgrt_similarity_compute(r->stream, &desc, NULL, NULL, m.device, NULL, out.device),
               "queries is NULL"),
       "so are overlapping and missing arrays");
    if (r->gpu)
        ok(is_invalid(
               cgrt_similarity_compute(r->stream, &desc, m.host, NULL, m.device, NULL, out.device),
               "pageable"),
           "so is pageable memory");
    cgrt_similarity *handle = NULL;
    MUST(cgrt_similarity_create(r->stream, &desc, m.device, NULL, &handle));
    desc.corpus_count = 3;
    ok(is_invalid(cgrt_similarity_run(handle, r->stream, &desc, m.device, NULL, out.device),
                  "the handle's is 4 x 8"),
       "so is a shape that is not the handle's");
    cgrt_similarity_destroy(handle);
    ok(matrix_pull(&out) && isnan(out.host[0]) && isnan(out.host[15]),
       "refused and empty calls write nothing");
    matrix_free(&m);
    matrix_free(&out);
}

static void run(rig *r)
{
    ok(scratch_stats(r).reserved_bytes == 0, "the scratch pool starts empty");
    test_repeatable(r);
    test_shapes(r);
    test_real_embeddings(r);
    test_awkward_values(r);
    test_many_short_rows(r);
    test_outlier_dimensions(r);
    test_long_ramps(r);
    // cuBLAS makes one long fp32 sum.
    if (path_of(r, 20) != CGRT_KERNEL_PATH_LIBRARY)
        test_faint_tails(r);
    test_built_against_rounding(r);
    test_given_norms_are_used(r);
    test_refusals(r);
    if (r->primary && !is_quick())
        test_large(r);
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
