// What a sparse space takes and refuses, and its scores on rows small enough to work out by hand.
#include "support/model.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { DIM = 100, MOST_HITS = 8 };

// Rows or queries, written out.
typedef struct lists {
    uint64_t count;
    const uint64_t *offsets;
    const uint32_t *terms;
    const float *weights;
} lists;

#define OFFSETS(...)                                           \
    COUNT(((uint64_t[]){__VA_ARGS__})) - 1, (const uint64_t[]) \
    {                                                          \
        __VA_ARGS__                                            \
    }
#define TERMS(...)     \
    (const uint32_t[]) \
    {                  \
        __VA_ARGS__    \
    }
#define WEIGHTS(...) \
    (const float[])  \
    {                \
        __VA_ARGS__  \
    }

static cgrt_error *create(const rig *r, cgrt_space_config space, cgrt_index **index)
{
    const cgrt_space_config spaces[] = {
        space, space_of("dense", 1, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_OPTIONAL)};
    const cgrt_index_schema schema = {sizeof schema, spaces, .space_count = COUNT(spaces)};
    return cgrt_index_create_with_schema(r->context, &schema, index);
}

static cgrt_space_config sparse(uint64_t dim, cgrt_metric metric)
{
    return space_of("terms", dim, metric, CGRT_DTYPE_F32, CGRT_SPACE_SPARSE);
}

static cgrt_space_rows rows_of(lists rows)
{
    return (cgrt_space_rows){
        sizeof(cgrt_space_rows), "terms", rows.weights, CGRT_AUTO, rows.offsets,
        .terms = rows.terms};
}

// The ids count from 0, and each row's dense value is 10.
static cgrt_error *upsert(const rig *r, cgrt_index *index, uint64_t count, cgrt_space_rows rows,
                          uint64_t *refused_row)
{
    uint64_t *ids = test_alloc(count, sizeof *ids);
    float *tens = test_alloc(count, sizeof *tens);
    for (uint64_t i = 0; i < count; i++) {
        ids[i] = i;
        tens[i] = 10;
    }
    const cgrt_space_rows spaces[] = {rows, {sizeof rows, "dense", tens, .ld = CGRT_AUTO}};
    cgrt_write_desc desc = {sizeof desc, count, ids, spaces, 2, .mode = CGRT_WRITE_UPSERT};
    desc.refused_row = refused_row;
    cgrt_error *error = cgrt_index_write(index, r->stream, &desc, NULL);
    free(tens);
    free(ids);
    return error;
}

static cgrt_index *index_of(const rig *r, uint64_t dim, cgrt_metric metric, lists rows)
{
    cgrt_index *index = NULL;
    MUST(create(r, sparse(dim, metric), &index));
    MUST(upsert(r, index, rows.count, rows_of(rows), NULL));
    return index;
}

typedef struct asking {
    cgrt_query_desc desc;
    cgrt_space_queries spaces[2];
    uint64_t ids[2 * MOST_HITS];
    float scores[2 * MOST_HITS];
    uint64_t counts[2];
} asking;

// Raising `space_count` to 2 adds the dense space, with a query of 1.
static void prepare(asking *a, lists queries)
{
    static const float ones[] = {1, 1};
    *a = (asking){0};
    cgrt_query_desc_init(&a->desc, sizeof a->desc);
    for (int i = 0; i < 2; i++)
        cgrt_space_queries_init(&a->spaces[i], sizeof a->spaces[i]);
    a->spaces[0].space = "terms";
    a->spaces[0].values = queries.weights;
    a->spaces[0].terms = queries.terms;
    a->spaces[0].token_offsets = queries.offsets;
    a->spaces[1].space = "dense";
    a->spaces[1].values = ones;
    a->desc.spaces = a->spaces;
    a->desc.space_count = 1;
    a->desc.query_count = queries.count;
    a->desc.k = MOST_HITS;
    a->desc.flags = CGRT_QUERY_WAIT;
}

static cgrt_error *ask(const rig *r, cgrt_index *index, asking *a)
{
    return cgrt_index_query(index, r->stream, &a->desc, a->ids, a->scores, a->counts);
}

// `ids` has a digit for each hit of the first query.
static bool finds(const rig *r, cgrt_index *index, asking *a, const char *ids, const float *scores)
{
    MUST(ask(r, index, a));
    bool right = a->counts[0] == strlen(ids);
    for (uint64_t i = 0; right && i < a->counts[0]; i++)
        right = a->ids[i] == (uint64_t)(ids[i] - '0') && a->scores[i] == scores[i];
    return right;
}

static void test_hits(rig *r)
{
    // With the query: 7; nothing shared; empty; a sum that cancels; -1; only a zero; 0.5.
    cgrt_index *index =
        index_of(r, DIM, CGRT_METRIC_DOT,
                 (lists){OFFSETS(0, 3, 4, 4, 6, 7, 8, 10), TERMS(99, 5, 0, 6, 0, 99, 0, 99, 7, 0),
                         WEIGHTS(2, 8, 3, 1, 2, -1, -1, 0, 9, 0.5F)});
    asking a;
    const lists query = {OFFSETS(0, 3), TERMS(99, 6, 0), WEIGHTS(2, 0, 1)};
    prepare(&a, query);
    ok(finds(r, index, &a, "0634", WEIGHTS(7, 0.5F, 0, -1)),
       "hits share a term of some weight, whatever their score");
    float scores[7];
    MUST(cgrt_index_score(index, r->stream, &a.desc, 7, (uint64_t[]){0, 1, 2, 3, 4, 5, 6}, scores));
    ok(memcmp((void *)scores, (const void *)WEIGHTS(7, 0, 0, 0, -1, 0, 0.5F), sizeof scores) == 0,
       "the others score 0");
    a.desc.space_count = 2;
    ok(finds(r, index, &a, "0612354", WEIGHTS(17, 10.5F, 10, 10, 10, 10, 9)), "and add 0 to a sum");
    a.desc.combination = CGRT_COMBINE_RANKS;
    a.desc.rrf_k = 0;
    a.desc.depth = 2;
    ok(finds(r, index, &a, "016", WEIGHTS(2, 0.5F, 0.5F)), "and have no rank");

    MUST(cgrt_index_optimize(index, r->stream));
    prepare(&a, query);
    ok(finds(r, index, &a, "0634", WEIGHTS(7, 0.5F, 0, -1)), "postings give the same hits");
    prepare(&a, (lists){OFFSETS(0, 0), NULL, NULL});
    ok(finds(r, index, &a, "", NULL), "a query with no terms has no hits");
    prepare(&a, (lists){OFFSETS(0, 1, 2), TERMS(5, 5), WEIGHTS(1, NAN)});
    ok(finds(r, index, &a, "0", WEIGHTS(8)) && a.counts[1] == 0 && isnan(a.scores[MOST_HITS]),
       "nor has one with a NaN, which leaves the others alone");
    cgrt_index_destroy(index);
}

static void test_extreme_weights(rig *r)
{
    const lists rows = {OFFSETS(0, 2, 4), TERMS(1, 2, 1, 2),
                        WEIGHTS(FLT_MAX, FLT_MAX, FLT_TRUE_MIN, FLT_TRUE_MIN)};
    cgrt_index *index = index_of(r, DIM, CGRT_METRIC_COSINE, rows);
    asking a;
    prepare(&a, (lists){OFFSETS(0, 2), TERMS(1, 2), WEIGHTS(FLT_TRUE_MIN, FLT_TRUE_MIN)});
    ok(finds(r, index, &a, "01", WEIGHTS(1, 1)), "cosines hold at both ends of fp32");
    cgrt_index_destroy(index);
    index = index_of(r, DIM, CGRT_METRIC_DOT,
                     (lists){OFFSETS(0, 3), TERMS(1, 2, 3), WEIGHTS(0x1p40F, 1, -0x1p40F)});
    prepare(&a, (lists){OFFSETS(0, 3), TERMS(1, 2, 3), WEIGHTS(1, 3, 1)});
    ok(finds(r, index, &a, "0", WEIGHTS(3)), "a sum that fp32 would lose is exact");
    cgrt_index_destroy(index);
    index = index_of(
        r, DIM, CGRT_METRIC_DOT,
        (lists){OFFSETS(0, 1, 2, 3, 4), TERMS(1, 1, 2, 3), WEIGHTS(-4, 4, -FLT_TRUE_MIN, 1)});
    prepare(&a, (lists){OFFSETS(0, 2), TERMS(1, 2), WEIGHTS(FLT_MAX, FLT_TRUE_MIN)});
    bool right = finds(r, index, &a, "120", WEIGHTS(FLT_MAX, 0, -FLT_MAX));
    MUST(cgrt_index_optimize(index, r->stream));
    right &= finds(r, index, &a, "120", WEIGHTS(FLT_MAX, 0, -FLT_MAX));
    ok(right, "a dot product beyond fp32 is still a hit, with or without postings");
    cgrt_index_destroy(index);
}

static void test_bad_spaces(rig *r)
{
    cgrt_index *index = NULL;
    cgrt_space_config half = sparse(DIM, CGRT_METRIC_DOT);
    cgrt_space_config both = half;
    half.storage = CGRT_DTYPE_F16;
    both.flags |= CGRT_SPACE_TOKENS;
    ok(is_invalid(create(r, sparse(0, CGRT_METRIC_DOT), &index), "1 to 4294967295") &&
           is_invalid(create(r, sparse(4 * GIB, CGRT_METRIC_DOT), &index), "1 to 4294967295") &&
           is_invalid(create(r, sparse(DIM, CGRT_METRIC_L2), &index), "_COSINE or _DOT") &&
           fails_with(create(r, half, &index), CGRT_ERROR_UNSUPPORTED, "CGRT_DTYPE_F32") &&
           is_invalid(create(r, both, &index), "flags"),
       "a sparse space refuses a bad dimension, L2, fp16 and tokens");
}

static void test_bad_rows(rig *r)
{
    cgrt_index *index =
        index_of(r, DIM, CGRT_METRIC_DOT, (lists){OFFSETS(0, 1), TERMS(4), WEIGHTS(2)});
    const struct {
        lists rows;
        const char *message;
    } cases[] = {
        {{OFFSETS(0, 1, 3), TERMS(1, DIM, 2), WEIGHTS(1, 1, 1)},
         "row 1 (id 1) has term 100, but the dimension is 100, in space \"terms\""},
        {{OFFSETS(0, 1, 4), TERMS(7, 7, 2, 7), WEIGHTS(1, 1, 1, 0)},
         "row 1 (id 1) has term 7 twice"},
        {{OFFSETS(0, 1, 2), TERMS(1, 1), WEIGHTS(1, NAN)}, "row 1 (id 1) holds a NaN"},
        {{OFFSETS(0, 1, 2), TERMS(1, 1), WEIGHTS(1, -INFINITY)},
         "row 1 (id 1) holds a NaN or an inf"},
        {{OFFSETS(0, 1, 2), TERMS(1, 1), WEIGHTS(1, 2e18F)}, "row 1 (id 1) is longer than 1e18"},
        {{OFFSETS(0, 2, 1), TERMS(1, 2), WEIGHTS(1, 1)}, "row 1 (id 1) are 2 and 1"},
    };
    asking a;
    prepare(&a, (lists){OFFSETS(0, 3), TERMS(1, 4, 7), WEIGHTS(1, 1, 1)});
    for (size_t i = 0; i < COUNT(cases); i++) {
        uint64_t row = 0;
        ok(is_invalid(upsert(r, index, 2, rows_of(cases[i].rows), &row), cases[i].message) &&
               row == 1 && finds(r, index, &a, "0", WEIGHTS(2)),
           "refused, and nothing changes: %s", cases[i].message);
    }
    const lists one = {OFFSETS(0, 1), TERMS(1), WEIGHTS(1)};
    cgrt_space_rows given[] = {rows_of(one), rows_of(one), rows_of(one), rows_of(one)};
    given[0].terms = NULL;
    given[1].token_offsets = NULL;
    given[2].ld = 1;
    given[3].space = "dense";
    given[3].token_offsets = NULL;
    ok(is_invalid(upsert(r, index, 1, given[0], NULL), "needs terms") &&
           is_invalid(upsert(r, index, 1, given[1], NULL), "needs token_offsets") &&
           is_invalid(upsert(r, index, 1, given[2], NULL), "ld must be") &&
           is_invalid(upsert(r, index, 1, given[3], NULL), "takes no terms"),
       "so are arrays that do not suit the space");
    cgrt_index_destroy(index);
}

static void test_bad_queries(rig *r)
{
    cgrt_index *index =
        index_of(r, DIM, CGRT_METRIC_DOT, (lists){OFFSETS(0, 1), TERMS(4), WEIGHTS(2)});
    asking a;
    prepare(&a, (lists){OFFSETS(0, 1, 3), TERMS(4, 200, 4), WEIGHTS(1, 1, 1)});
    ok(is_invalid(ask(r, index, &a), "query 1 has term 200, but the dimension is 100") &&
           a.counts[0] == 0,
       "a query's term past the dimension is refused before any search");
    prepare(&a, (lists){OFFSETS(0, 3), TERMS(4, 2, 4), WEIGHTS(1, 1, 1)});
    ok(is_invalid(ask(r, index, &a), "query 0 has term 4 twice"), "so is a repeat");
    a.spaces[0].terms = NULL;
    const bool needs_terms = is_invalid(ask(r, index, &a), "needs terms");
    a.desc.spaces = &a.spaces[1];
    a.spaces[1].terms = TERMS(1);
    ok(needs_terms && is_invalid(ask(r, index, &a), "takes no terms"),
       "and arrays that do not suit the space");
    cgrt_index_destroy(index);
}

static void test_reading_back(rig *r)
{
    cgrt_index *index = index_of(r, DIM, CGRT_METRIC_DOT,
                                 (lists){OFFSETS(1, 3, 4), TERMS(0, 9, 3, 5), WEIGHTS(0, 1, 2, 3)});
    const uint64_t ids[] = {1, 0};
    uint64_t offsets[3];
    uint32_t terms[3] = {0};
    float weights[3];
    MUST(cgrt_index_get_terms(index, r->stream, "terms", 2, ids, 0, NULL, NULL, offsets));
    MUST(cgrt_index_get_terms(index, r->stream, "terms", 2, ids, offsets[2], terms, weights,
                              offsets));
    ok(offsets[1] == 1 && offsets[2] == 3 && terms[0] == 5 && terms[1] == 3 && terms[2] == 9 &&
           weights[0] == 3 && weights[1] == 2 && weights[2] == 1,
       "a first call gives the size, and a second the terms, rising");
    ok(is_invalid(cgrt_index_get_tokens(index, r->stream, "terms", 2, ids, 3, weights, offsets),
                  "use cgrt_index_get_terms") &&
           is_invalid(
               cgrt_index_get_terms(index, r->stream, "dense", 2, ids, 3, terms, weights, offsets),
               "use cgrt_index_get_vectors"),
       "the wrong call names the right one");
    cgrt_index_destroy(index);
}

// Each list has the last `length` terms of the largest space, falling, with weights of 1.
static lists longest_lists(uint64_t count, uint64_t length)
{
    uint64_t *offsets = test_alloc(count + 1, sizeof *offsets);
    uint32_t *terms = test_alloc(count * length, sizeof *terms);
    float *weights = test_alloc(count * length, sizeof *weights);
    for (uint64_t i = 0; i < count * length; i++) {
        offsets[i / length + 1] = i + 1;
        terms[i] = (uint32_t)(CGRT_INDEX_MAX_SPARSE_DIM - 1 - i % length);
        weights[i] = 1;
    }
    return (lists){count, offsets, terms, weights};
}

static void lists_free(lists made)
{
    free((void *)made.offsets);
    free((void *)made.terms);
    free((void *)made.weights);
}

static void test_limits(rig *r)
{
    enum { MOST = CGRT_INDEX_MAX_TERMS };
    lists longest = longest_lists(5, MOST);
    const lists too_long = longest_lists(1, MOST + 1);
    cgrt_index *index = index_of(r, CGRT_INDEX_MAX_SPARSE_DIM, CGRT_METRIC_DOT, longest);
    asking a;
    longest.count = 2;
    prepare(&a, longest);
    bool right = finds(r, index, &a, "01234", WEIGHTS(MOST, MOST, MOST, MOST, MOST));
    MUST(cgrt_index_optimize(index, r->stream));
    right &= finds(r, index, &a, "01234", WEIGHTS(MOST, MOST, MOST, MOST, MOST));
    ok(right, "rows and queries hold the most terms, at the end of the largest space");
    prepare(&a, too_long);
    ok(is_invalid(upsert(r, index, 1, rows_of(too_long), NULL), "0 to 65536 terms") &&
           is_invalid(ask(r, index, &a), "the most is 65536"),
       "one more is refused");
    lists_free(longest);
    lists_free(too_long);
    cgrt_index_destroy(index);
}

static void test_memory(rig *r)
{
    enum { ROWS = 8192, LENGTH = 235 };
    const lists rows = longest_lists(ROWS, LENGTH);
    for (uint64_t i = 0; i < rows.offsets[ROWS]; i++)
        ((uint32_t *)rows.terms)[i] = (uint32_t)(i * 7 % 30522);
    cgrt_index *index = index_of(r, 30522, CGRT_METRIC_COSINE, rows);
    const double each = (double)bytes_of(index) / ROWS / LENGTH;
    ok(each > 14 && each < 18, "rows of SPLADE's size take %.1f bytes a term, postings included",
       each);
    lists_free(rows);
    cgrt_index_destroy(index);
}

static void run(rig *r)
{
    test_hits(r);
    test_extreme_weights(r);
    test_bad_spaces(r);
    test_bad_rows(r);
    test_bad_queries(r);
    test_reading_back(r);
    test_limits(r);
    test_memory(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
