// Spaces in which a row may have no vector.
#include "support/corpus.h"
#include "support/model.h"

#include <math.h>
#include <stdlib.h>

enum { DIM = 128 };

static cgrt_error *upsert(const rig *r, cgrt_index *index, uint64_t first, uint64_t count,
                          const float *values, const bool *present, uint64_t *refused_row)
{
    uint64_t *ids = test_alloc(count, sizeof *ids);
    for (uint64_t i = 0; i < count; i++)
        ids[i] = corpus_id(first + i);
    const cgrt_space_rows rows = {sizeof rows, .values = values, .ld = CGRT_AUTO,
                                  .present = present};
    cgrt_write_desc desc = {sizeof desc, count, ids, &rows, 1, .mode = CGRT_WRITE_UPSERT};
    desc.refused_row = refused_row;
    cgrt_error *error = cgrt_index_write(index, r->stream, &desc, NULL);
    free(ids);
    return error;
}

static model model_of(const rig *r, cgrt_dtype storage, uint32_t flags, uint64_t rows)
{
    const cgrt_space_config space = space_of("image", DIM, CGRT_METRIC_COSINE, storage, flags);
    return model_new(r, &space, 1, rows, 0, false);
}

static void test_taking_away(const rig *r)
{
    enum { ROWS = 300 };
    static const bool none[ROWS];
    model m = model_of(r, CGRT_DTYPE_BF16, CGRT_SPACE_OPTIONAL, ROWS);
    model_write(&m, 0, ROWS);
    bool right = index_matches(&m, m.index, r->stream);
    for (uint64_t count = ROWS / 3; count <= ROWS; count += ROWS / 3) {
        MUST(upsert(r, m.index, 0, count, NULL, none, NULL));
        for (uint64_t row = 0; row < count; row++)
            m.has_vector[0][row] = false;
        right &= index_matches(&m, m.index, r->stream);
    }
    MUST(cgrt_index_optimize(m.index, r->stream));
    model_save_and_load(&m);
    right &= index_matches(&m, m.index, r->stream);
    model_redraw(&m, 0, ROWS);
    model_write(&m, 0, ROWS);
    ok(right && index_matches(&m, m.index, r->stream),
       "vectors are taken away, down to the last, and given again");
    model_free(&m);
}

static void test_refusals(const rig *r)
{
    static const bool present[] = {true, false, false, true, true};
    static float values[COUNT(present)][DIM] = {[1] = {NAN}, [3] = {1e6F}};
    model source = model_of(r, CGRT_DTYPE_F32, CGRT_SPACE_OPTIONAL, 5);
    model half = model_of(r, CGRT_DTYPE_F16, CGRT_SPACE_OPTIONAL, 5);
    model required = model_of(r, CGRT_DTYPE_F32, 0, 5);
    MUST(upsert(r, source.index, 0, 5, *values, present, NULL));
    uint64_t row = 0;
    ok(is_invalid(upsert(r, half.index, 0, 5, *values, present, &row), "beyond 65504") &&
           row == 3 &&
           is_invalid(cgrt_index_merge(half.index, r->stream, source.index, CGRT_WRITE_ADD),
                      "row 3 (id") &&
           index_matches(&half, half.index, r->stream),
       "a bad vector among absent ones is refused by its own row");
    ok(is_invalid(upsert(r, required.index, 0, 5, *values, present, &row),
                  "which is not optional") &&
           row == 1 &&
           is_invalid(cgrt_index_merge(required.index, r->stream, source.index, CGRT_WRITE_ADD),
                      "has no vector in space \"image\"") &&
           index_matches(&required, required.index, r->stream),
       "a space that is not optional refuses a row without a vector");
    model_free(&source);
    model_free(&half);
    model_free(&required);
}

static double rows_read_per_query(const corpus *c, float offset, bool *exact)
{
    enum { QUERIES = 8 };
    float queries[QUERIES * DIM];
    random_rows(queries, QUERIES, DIM, offset, 99);
    const cgrt_search_profile before = search_profile(c, NULL);
    *exact &= search_is_exact(c, queries, search_desc(QUERIES, 10));
    return (double)search_profile(c, &before).rows_read / QUERIES;
}

// The rows lie far from the origin, so only codes that were trained on them prune.
static void test_training(const rig *r)
{
    // Well above the size of a GPU's first sample, which may be read in full.
    enum { KEPT = 12000, ROWS = 10 * KEPT, STEP = 200 };
    // Each of the CPU's threads reads some rows before it learns of the others' threshold.
    const double most_read = r->gpu ? KEPT / 2.0 : KEPT / 40.0;
    corpus c = corpus_new(r, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, ROWS, DIM, 20);
    model m = model_of(r, CGRT_DTYPE_F32, CGRT_SPACE_OPTIONAL, 1);
    cgrt_index *const own = c.index;
    c.index = m.index;
    for (uint64_t row = 0; row < ROWS; row++) {
        c.present[row] = row % (ROWS / KEPT) == 3;
        for (uint64_t k = 0; k < DIM && !c.present[row]; k++)
            c.values[row * DIM + k] = row % 2 ? NAN : 1e9F;
    }
    MUST(upsert(r, c.index, 0, ROWS, c.values, c.present, NULL));
    bool exact = true;
    double read = rows_read_per_query(&c, 20, &exact);
    ok(exact && read < most_read, "with nine rows in ten absent, a query reads %.0f", read);

    random_rows(c.values, ROWS, DIM, -20, 4);
    for (uint64_t first = 0; first < ROWS; first += STEP) {
        for (uint64_t row = first; row < first + STEP; row++)
            c.present[row] = row >= ROWS - KEPT;
        MUST(upsert(r, c.index, first, STEP, c.values + first * DIM, c.present + first, NULL));
    }
    read = rows_read_per_query(&c, -20, &exact);
    ok(exact && read < most_read,
       "and %.0f once only the last rows have vectors, which lie elsewhere", read);
    c.index = own;
    corpus_free(&c);
    model_free(&m);
}

static void run(rig *r)
{
    test_taking_away(r);
    test_refusals(r);
    if (!is_quick())
        with_stepped_searches(r, test_training);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
