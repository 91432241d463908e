// Makes the GPU at hand plan and launch its kernels as other cards would.
#include "support/corpus.h"
#include "support/matrix.h"

#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { QUERIES = 150, PATTERNS = 700, INDEXED = 20000, DIM = 200, HITS = 10, PARTITION_SMS = 8 };
static const double TOLERANCE = 1e-5;
static const double BETA = 5;

typedef struct card {
    const char *name;
    const char *sm_count;
} card;

// Each has 99 KiB of shared memory for a block.
static const card CARDS[] = {{"an RTX 5090", "170"}, {"an L4", "58"}, {"a card of one SM", "1"}};

typedef struct outputs {
    matrix cosines;
    matrix retrieved;
} outputs;

// The Similarity role gets a small partition, and the others the whole device.
static cgrt_error *open_with_partition(cgrt_kernel_path path, cgrt_context **context)
{
    static const uint64_t sm_counts[] = {PARTITION_SMS};
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = CGRT_BACKEND_CUDA;
    config.kernel_path = path;
    config.partition_count = COUNT(sm_counts);
    config.partition_sm_counts = sm_counts;
    config.role_partitions[CGRT_ROLE_SIMILARITY] = 0;
    return cgrt_context_create(&config, context);
}

// Between them, the two calls use all three kinds of product.
static outputs compute(const rig *on, cgrt_role role, const matrix *queries, const matrix *patterns)
{
    const rig *r = queries->r;
    outputs got = {matrix_new(r, queries->rows, PATTERNS, PACKED),
                   matrix_new(r, queries->rows, DIM, PACKED)};
    cgrt_similarity_desc similarity;
    cgrt_similarity_desc_init(&similarity, sizeof similarity);
    cgrt_hopfield_desc hopfield;
    cgrt_hopfield_desc_init(&hopfield, sizeof hopfield);
    similarity.query_count = hopfield.query_count = queries->rows;
    similarity.corpus_count = hopfield.pattern_count = PATTERNS;
    similarity.dim = hopfield.dim = DIM;
    hopfield.beta = BETA;
    cgrt_stream *stream = role_stream(on, role);
    MUST(cgrt_stream_synchronize(r->stream));
    MUST(cgrt_similarity_compute(stream, &similarity, queries->device, NULL, patterns->device, NULL,
                                 got.cosines.device));
    MUST(cgrt_hopfield_compute(stream, &hopfield, queries->device, patterns->device,
                               got.retrieved.device, NULL, NULL));
    MUST(cgrt_stream_synchronize(stream));
    cgrt_stream_destroy(stream);
    if (!matrix_pull(&got.cosines) || !matrix_pull(&got.retrieved))
        got.cosines.host[0] = NAN;
    return got;
}

static double error_of(const outputs *got, const matrix *queries, const matrix *patterns)
{
    double error = 0;
    for (uint64_t i = 0; i < queries->rows; i++) {
        const float *query = row_of(queries, i);
        double want[DIM] = {0};
        double sum = 0;
        for (uint64_t j = 0; j < PATTERNS; j++) {
            const float *pattern = row_of(patterns, j);
            double dot = dot64(query, pattern, DIM);
            error = worse(error, row_of(&got->cosines, i)[j],
                          dot / sqrt(dot64(query, query, DIM) * dot64(pattern, pattern, DIM)), 1);
            double weight = exp(BETA * dot);
            sum += weight;
            for (uint64_t k = 0; k < DIM; k++)
                want[k] += weight * pattern[k];
        }
        for (uint64_t k = 0; k < DIM; k++)
            want[k] /= sum;
        error = fmax(error, row_error(row_of(&got->retrieved, i), want, DIM));
    }
    return error;
}

// Frees both.
static bool have_same_bits(matrix *a, matrix *b)
{
    bool same = memcmp((void *)a->host, (void *)b->host, a->rows * a->ld * sizeof(float)) == 0;
    matrix_free(a);
    matrix_free(b);
    return same;
}

static bool searches_exactly(cgrt_context *context, cgrt_role role)
{
    static const uint64_t batches[] = {1, 40, QUERIES};
    rig r = {.context = context, .gpu = true};
    r.stream = role_stream(&r, role);
    r.pool = pool_from(&r, pool_config(CGRT_MEMORY_DEVICE, CGRT_AUTO));
    corpus rows = corpus_new(&r, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, INDEXED, DIM, 1);
    corpus_add(&rows, 0, INDEXED);
    float *queries = test_alloc((uint64_t)QUERIES * DIM, sizeof(float));
    random_rows(queries, QUERIES, DIM, 1, 3);
    bool exact = true;
    for (size_t b = 0; b < COUNT(batches); b++)
        exact &= search_is_exact(&rows, queries, search_desc(batches[b], HITS));
    free(queries);
    corpus_free(&rows);
    cgrt_pool_destroy(r.pool);
    cgrt_stream_destroy(r.stream);
    return exact;
}

static void test_card(const rig *r, const card *like, cgrt_kernel_path path)
{
    static const uint64_t batches[] = {1, 8, 40, QUERIES};
    matrix all = matrix_random(r, QUERIES, DIM, PACKED, 1, 1, 0.05F);
    matrix patterns = matrix_random(r, PATTERNS, DIM, PACKED, 2, 1, 0.05F);
    rig other = {0};
    setenv("CGRT_GPU_SM_COUNT", like->sm_count, 1);
    MUST(open_with_partition(path, &other.context));
    unsetenv("CGRT_GPU_SM_COUNT");
    double error = 0;
    bool same = true;
    for (size_t b = 0; b < COUNT(batches); b++) {
        matrix queries = all;
        queries.rows = batches[b];
        outputs whole = compute(&other, CGRT_ROLE_HOPFIELD, &queries, &patterns);
        outputs part = compute(&other, CGRT_ROLE_SIMILARITY, &queries, &patterns);
        error = fmax(error, error_of(&whole, &queries, &patterns));
        same &= have_same_bits(&whole.cosines, &part.cosines);
        same &= have_same_bits(&whole.retrieved, &part.retrieved);
    }
    ok(error <= TOLERANCE, "the %s path, shaped for %s, matches float64 (%.1e)",
       cgrt_kernel_path_get_name(path), like->name, error);
    ok(same, "and gives the same bits on %d SMs", PARTITION_SMS);
    ok(searches_exactly(other.context, CGRT_ROLE_HOPFIELD) &&
           searches_exactly(other.context, CGRT_ROLE_SIMILARITY),
       "and searches exactly, on the whole device and on those SMs");
    cgrt_context_destroy(other.context);
    matrix_free(&all);
    matrix_free(&patterns);
}

static void run(rig *r)
{
    cgrt_context *refused = NULL;
    setenv("CGRT_GPU_SHARED_KIB", "48", 1);
    ok(is_invalid(open_with_partition(CGRT_KERNEL_PATH_AUTO, &refused), "the kernels need 99"),
       "too little shared memory is refused");
    setenv("CGRT_GPU_SHARED_KIB", "99", 1);
    ok(fails_with(open_with_partition(CGRT_KERNEL_PATH_HOPPER, &refused), CGRT_ERROR_UNSUPPORTED,
                  "the hopper path needs"),
       "with a GeForce's shared memory, so is the hopper path");
    rig geforce = {.context = context_like(r)};
    ok(path_of(&geforce, 1) == CGRT_KERNEL_PATH_PORTABLE &&
           path_of(&geforce, 9) == CGRT_KERNEL_PATH_MMA &&
           path_of(&geforce, 1024) == CGRT_KERNEL_PATH_MMA,
       "and batches take the mma path");
    cgrt_context_destroy(geforce.context);
    for (size_t i = 0; i < COUNT(CARDS); i++) {
        test_card(r, &CARDS[i], CGRT_KERNEL_PATH_MMA);
        test_card(r, &CARDS[i], CGRT_KERNEL_PATH_PORTABLE);
    }
    unsetenv("CGRT_GPU_SHARED_KIB");
    ok(!dlopen("libcublas.so.12", RTLD_LAZY | RTLD_NOLOAD) &&
           !dlopen("libcublas.so.13", RTLD_LAZY | RTLD_NOLOAD) &&
           !dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD),
       "none of that loads cuBLAS or cuDNN");
}

int main(void)
{
    on_gpu(run);
    return tap_done();
}
