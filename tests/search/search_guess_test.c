// For a large k, a GPU guesses its threshold from a sample. Here the sample is made to mislead it.
#include "support/corpus.h"

#include <stdlib.h>
#include <string.h>

enum { ROWS = 20000, DIM = 64, MANY_QUERIES = 100 };
// Of so many rows, the sample has one unit in STRIDE.
enum { UNIT_ROWS = 16, STRIDE = 8 };

// As Phase::slot() in kernels/index/cuda/task.cuh. If that changes, the checks of the plan fail.
static uint64_t sampled_row(uint32_t number)
{
    const uint64_t moved = (uint64_t)(number * 0x9E3779B9U) * STRIDE >> 32;
    return ((uint64_t)number * STRIDE + moved) * UNIT_ROWS;
}

// Fewer than k rows stand out. A sample that has them all makes it seem that there are 6 k.
static bool search_planted(const rig *r, bool in_sample, uint64_t query_count, uint64_t k,
                           cgrt_search_profile *profile)
{
    corpus c = corpus_new(r, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, ROWS, DIM, 0);
    float *queries = test_alloc(query_count * DIM, sizeof *queries);
    random_rows(queries, 1, DIM, 0, 1);
    for (uint64_t i = 1; i < query_count; i++)
        memcpy(queries + i * DIM, queries, DIM * sizeof *queries);
    for (uint32_t i = 0; i < k * 25 / 32; i++) {
        // The unit beside a sampled one is never sampled.
        const uint64_t row = sampled_row(i) ^ (in_sample ? 0 : UNIT_ROWS);
        for (uint64_t column = 0; column < DIM; column++)
            c.values[row * DIM + column] += 10 * queries[column];
    }
    corpus_add(&c, 0, ROWS);
    const bool exact = all_hits_are_exact(&c, queries, search_desc(query_count, k));
    *profile = search_profile(&c, NULL);
    free(queries);
    corpus_free(&c);
    return exact;
}

static void test_guess(const rig *r, uint32_t query_count, uint32_t k)
{
    // Unless a path is forced, so small a search has no sample.
    const bool in_steps = r->gpu && r->forced;
    cgrt_search_profile seen;
    bool exact = search_planted(r, false, query_count, k, &seen);
    if (!ok(exact && (!in_steps || seen.fine_queries == query_count),
            "%u x best %u: a guess holds when the best are unseen", query_count, k))
        note_profile(seen);
    exact = search_planted(r, true, query_count, k, &seen);
    // A batch of wrong guesses shares one product.
    const uint64_t searched_again = query_count > 1 ? seen.product_queries : seen.direct_queries;
    if (!ok(exact && (!in_steps || searched_again == query_count),
            "%u x best %u: a wrong guess loses no hit", query_count, k))
        note_profile(seen);
}

static void run(rig *r)
{
    test_guess(r, 1, 64);
    test_guess(r, 1, 128);
    test_guess(r, MANY_QUERIES, 32);
    // With more queries, a search for so many hits would start with the product.
    test_guess(r, 64, 128);
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
