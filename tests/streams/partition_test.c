#include "support/corpus.h"
#include "support/matrix.h"

#include <stdlib.h>
#include <string.h>

static cgrt_context_config config_like(const rig *r, uint64_t partitions)
{
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = cgrt_context_get_backend(r->context);
    config.worker_threads = 8;
    config.partition_count = partitions;
    config.role_partitions[CGRT_ROLE_SIMILARITY] = 0;
    config.role_partitions[CGRT_ROLE_EMBEDDING] = 1;
    return config;
}

static uint64_t granted(cgrt_context *context, cgrt_role role)
{
    cgrt_stream *stream = NULL;
    uint64_t count = 0;
    MUST(cgrt_stream_get(context, role, &stream));
    MUST(cgrt_stream_get_sm_count(stream, &count));
    cgrt_stream_destroy(stream);
    return count;
}

static void test_sizes(rig *r)
{
    cgrt_context *context = NULL;
    cgrt_context_config config = config_like(r, 2);
    config.partition_fractions = (const double[]){0.25, 0.75};
    MUST(cgrt_context_create(&config, &context));
    uint64_t whole = granted(context, CGRT_ROLE_GENERAL);
    uint64_t small = granted(context, CGRT_ROLE_SIMILARITY);
    uint64_t large = granted(context, CGRT_ROLE_EMBEDDING);
    ok(small * 6 > whole && small * 3 < whole && large * 3 > whole * 2 && small + large <= whole,
       "a quarter and three quarters of %d are %d and %d", (int)whole, (int)small, (int)large);
    MUST(cgrt_power_transition(context, CGRT_POWER_THROTTLED));
    ok(granted(context, CGRT_ROLE_GENERAL) > 0 && granted(context, CGRT_ROLE_GENERAL) * 2 < whole &&
           granted(context, CGRT_ROLE_SIMILARITY) <= small,
       "Throttled leaves %d", (int)granted(context, CGRT_ROLE_GENERAL));
    cgrt_context_destroy(context);

    config.partition_fractions = (const double[]){0.5, 0.75};
    ok(is_invalid(cgrt_context_create(&config, &context), "add up to more"),
       "more than the device is refused");
    config.partition_sm_counts = (const uint64_t[]){1, CGRT_AUTO};
    ok(is_invalid(cgrt_context_create(&config, &context), "either"),
       "so are counts and fractions together");
    config.partition_fractions = NULL;
    config.role_partitions[CGRT_ROLE_GRAPH] = 2;
    ok(is_invalid(cgrt_context_create(&config, &context), "Graph is bound to partition 2"),
       "so is a role in no partition");
    config.role_partitions[CGRT_ROLE_GRAPH] = CGRT_WHOLE_DEVICE;
    MUST(cgrt_context_create(&config, &context));
    ok(granted(context, CGRT_ROLE_SIMILARITY) + granted(context, CGRT_ROLE_EMBEDDING) == whole,
       "the smallest partition, of %d, and the rest make the whole",
       (int)granted(context, CGRT_ROLE_SIMILARITY));
    cgrt_context_destroy(context);
}

enum { DIM = 700, STORED = 2500, MOST_ROWS = 150, K = 8 };

// Every kernel's results for one batch, one after the other.
static matrix all_results(const rig *r, cgrt_stream *stream, const matrix *stored, uint64_t rows)
{
    matrix results = matrix_random(r, 1, rows * (STORED + 2 * DIM + 3 * K) + 1, PACKED, 0, 0, 0);
    float *at = results.device;
    corpus c = corpus_new(r, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, STORED, DIM, 1);
    corpus_add(&c, 0, STORED);
    cgrt_search_desc search = search_desc(rows, K);
    MUST(cgrt_index_search(c.index, stream, &search, stored->device, (uint64_t *)at,
                           at + rows * K * 2, NULL));
    cgrt_similarity_desc similarity;
    cgrt_similarity_desc_init(&similarity, sizeof similarity);
    cgrt_hopfield_desc hopfield;
    cgrt_hopfield_desc_init(&hopfield, sizeof hopfield);
    cgrt_fusion_desc fusion;
    cgrt_fusion_desc_init(&fusion, sizeof fusion);
    similarity.query_count = hopfield.query_count = fusion.batch = rows;
    similarity.corpus_count = hopfield.pattern_count = STORED;
    similarity.dim = hopfield.dim = fusion.output_dim = DIM;
    fusion.expert_count = 2;
    fusion.expert_dims = (const uint64_t[]){2000, 500};
    MUST(cgrt_similarity_compute(stream, &similarity, stored->device, NULL, stored->device, NULL,
                                 at += rows * K * 3));
    MUST(cgrt_hopfield_compute(stream, &hopfield, stored->device, stored->device,
                               at += rows * STORED, NULL, NULL));
    MUST(cgrt_fusion_compute(stream, &fusion, stored->device, stored->device, stored->device,
                             at + rows * DIM));
    MUST(cgrt_stream_synchronize(stream));
    matrix_pull(&results);
    corpus_free(&c);
    return results;
}

static void test_same_bits(rig *plain)
{
    cgrt_context_config config = config_like(plain, 2);
    cgrt_kernel_path for_batches = 0;
    MUST(cgrt_context_get_kernel_path(plain->context, 1, &config.kernel_path));
    MUST(cgrt_context_get_kernel_path(plain->context, MOST_ROWS, &for_batches));
    config.kernel_path = for_batches == config.kernel_path ? for_batches : CGRT_KERNEL_PATH_AUTO;
    config.partition_sm_counts = (const uint64_t[]){1, CGRT_AUTO};
    rig r = *plain;
    MUST(cgrt_context_create(&config, &r.context));
    r.stream = role_stream(&r, CGRT_ROLE_GENERAL);
    r.pool = pool_from(&r, pool_config(CGRT_MEMORY_DEVICE, 64 * MIB));
    cgrt_stream *smallest = role_stream(&r, CGRT_ROLE_SIMILARITY);
    matrix stored = matrix_random(&r, STORED, DIM, PACKED, 1, 1, 0.05F);
    for (uint64_t rows = 1; rows <= MOST_ROWS; rows += MOST_ROWS - 1) {
        matrix results[3] = {all_results(&r, r.stream, &stored, rows),
                             all_results(&r, smallest, &stored, rows)};
        MUST(cgrt_power_transition(r.context, CGRT_POWER_THROTTLED));
        results[2] = all_results(&r, r.stream, &stored, rows);
        MUST(cgrt_power_transition(r.context, CGRT_POWER_ACTIVE));
        bool same = results[0].host && results[0].host[results[0].columns - 2] != 0;
        for (int i = 2; i >= 0; i--) {
            same = same && memcmp((void *)results[i].host, (void *)results[0].host,
                                  results[0].columns * sizeof(float)) == 0;
            matrix_free(&results[i]);
        }
        ok(same,
           "%d rows: every kernel gives the same bits in the smallest partition, and throttled",
           (int)rows);
    }
    matrix_free(&stored);
    cgrt_stream_destroy(smallest);
    cgrt_stream_destroy(r.stream);
    cgrt_pool_destroy(r.pool);
    cgrt_context_destroy(r.context);
}

static void on_primary_paths(rig *r)
{
    if (r->primary)
        test_same_bits(r);
}

int main(void)
{
    for_each_backend(test_sizes);
    for_each_path(on_primary_paths);
    return tap_done();
}
