// When a space gets a basis, which one, and what may happen meanwhile. Searches through a basis are
// tested in tests/search.
#include "index/table.h"
#include "support/corpus.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DIM = 256, ROWS = 48 * DIM, K = 10 };

// Of every `period` rows, the first `clustered` lie around centres, and the others are diffuse.
typedef struct cloud {
    uint64_t centres;
    float noise;
    uint64_t clustered;
    uint64_t period;
    // Of a diffuse row, each value is smaller than the one before, or with a minus, larger.
    float taper;
    uint64_t seed;
} cloud;

static const cloud round_cloud = {.period = 1};
static const cloud tapering = {.period = 1, .taper = 3};
static const cloud topics = {20, 0.33F, 1, 1, .seed = 1};

static void draw(corpus *c, uint64_t first, uint64_t count, cloud shape)
{
    float *centres = test_alloc(shape.centres * c->dim + 1, sizeof *centres);
    random_rows(centres, shape.centres, c->dim, 0, shape.seed);
    random_rows(c->values + first * c->dim, count, c->dim, 0, 1000 + first + shape.seed);
    for (uint64_t k = 0; k < c->dim; k++) {
        const float spread = expf(-shape.taper * (float)k / (float)c->dim);
        for (uint64_t row = first; row < first + count; row++) {
            float *value = &c->values[row * c->dim + k];
            *value = row % shape.period < shape.clustered
                         ? centres[row / shape.period % shape.centres * c->dim + k] +
                               shape.noise * *value
                         : *value * spread;
        }
    }
    free(centres);
}

static corpus drawn(const rig *r, cgrt_metric metric, uint64_t rows, uint64_t dim, cloud shape)
{
    corpus c = corpus_new(r, metric, CGRT_DTYPE_F32, rows, dim, 0);
    draw(&c, 0, rows, shape);
    return c;
}

// The last row is the query.
static bool is_exact(const corpus *c)
{
    return search_is_exact(c, c->values + (c->rows - 1) * c->dim, search_desc(1, K));
}

static cg_codes codes_of(cgrt_index *index)
{
    cg_snapshot *snapshot = cg_snapshot_take(index);
    const cg_codes codes = snapshot->view.spaces[0].codes;
    cg_snapshot_release(snapshot);
    return codes;
}

// Only waits: no call helps it along.
static bool settles(cgrt_index *index)
{
    for (int i = 0; i < 30000 && usage_of(index).spaces_in_training; i++)
        usleep(10000);
    return !usage_of(index).spaces_in_training;
}

static void remove_rows(corpus *c, uint64_t first, uint64_t count)
{
    uint64_t *ids = test_alloc(count, sizeof *ids);
    for (uint64_t i = 0; i < count; i++) {
        ids[i] = corpus_id(first + i);
        c->present[first + i] = false;
    }
    MUST(cgrt_index_remove(c->index, c->r->stream, count, ids));
    free(ids);
}

static void test_choices(const rig *r)
{
    const struct {
        const char *name;
        cloud shape;
        uint64_t rows, dim, least, most;
    } cases[] = {
        {"Gaussian rows get no basis", round_cloud, ROWS, DIM, 0, 0},
        {"20 clusters get 20 centres", topics, ROWS, DIM, 20, 20},
        {"rows with a taper get axes", tapering, ROWS, DIM, DIM, DIM},
        {"Gaussian rows of 3 values get none", round_cloud, ROWS, 3, 0, 0},
        {"nor do those of 16", round_cloud, ROWS, 16, 0, 0},
        {"5 tight clusters of 37 values get 5", {5, 0.05F, 1, 1, .seed = 2}, ROWS, 37, 5, 5},
        {"200 loose ones get nearly 200", {200, 0.5F, 1, 1, .seed = 3}, 16384, DIM, 190, 200},
        {"400 get as many as may be", {400, 0.1F, 1, 1, .seed = 3}, 16384, 64, 255, 255},
        {"clusters among diffuse rows get theirs", {8, 0.2F, 1, 4, .seed = 4}, ROWS, DIM, 8, 8},
        {"a few clustered rows do not cost the axes", {8, 0.2F, 1, 8, 3, 4}, ROWS, DIM, DIM, DIM},
        {"one cluster needs only the mean", {1, 0.01F, 1, 1, .seed = 5}, ROWS, DIM, 0, 0},
        {"too few rows get no centres", topics, 8191, DIM, 0, 0},
        {"too few get no axes", tapering, ROWS - 1, DIM, 0, 0},
        {"short rows get no axes", tapering, ROWS, DIM - 1, 0, 0},
        {"any longer ones do", tapering, 48 * (uint64_t)259, 259, 259, 259},
    };
    for (size_t i = 0; i < (is_quick() ? 3 : COUNT(cases)); i++) {
        corpus c = drawn(r, i % 3, cases[i].rows, cases[i].dim, cases[i].shape);
        corpus_add(&c, 0, c.rows);
        MUST(cgrt_index_optimize(c.index, r->stream));
        const cgrt_index_usage usage = usage_of(c.index);
        const uint64_t rows = codes_of(c.index).basis_rows;
        if (!ok(rows >= cases[i].least && rows <= cases[i].most && !usage.spaces_in_training &&
                    usage.spaces_with_axes == (rows >= DIM) &&
                    usage.spaces_with_centres == (rows && rows < DIM) && is_exact(&c),
                "%s", cases[i].name))
            note("the basis has %lu vectors", (unsigned long)rows);
        corpus_free(&c);
    }
}

static void test_absurd_rows(const rig *r)
{
    for (int has_axes = 0; has_axes < 2; has_axes++) {
        corpus c = drawn(r, CGRT_METRIC_DOT, ROWS, DIM, has_axes ? tapering : topics);
        for (uint64_t row = 7; row < ROWS - 1; row += 101)
            for (uint64_t k = 0; k < DIM; k++)
                c.values[row * DIM + k] = k % 2 ? 3e16F : -3e16F;
        corpus_add(&c, 0, ROWS);
        MUST(cgrt_index_optimize(c.index, r->stream));
        ok(codes_of(c.index).basis_rows == (has_axes ? DIM : 20) && is_exact(&c),
           "huge rows change nothing about the %s", has_axes ? "axes" : "centres");
        corpus_free(&c);
    }
}

static void test_one_write_and_load(const rig *r)
{
    corpus c = drawn(r, CGRT_METRIC_COSINE, ROWS, DIM, topics);
    corpus_add(&c, 0, ROWS);
    ok(usage_of(c.index).spaces_with_centres == 1, "a large write ends with its centres");
    remove_rows(&c, 0, ROWS);
    ok(!codes_of(c.index).basis_rows, "an index that is emptied keeps no basis");
    draw(&c, 0, ROWS, tapering);
    corpus_add(&c, 0, ROWS);
    const cgrt_index_usage after = usage_of(c.index);
    ok(after.spaces_with_axes == r->gpu && after.spaces_in_training == !r->gpu,
       "a large write waits for axes on a GPU, and not on the CPU");
    ok(settles(c.index) && usage_of(c.index).spaces_with_axes == 1 && is_exact(&c),
       "they come with no further call");

    uint64_t bytes = 0;
    void *file = save_to_memory(c.index, r->stream, &bytes);
    const cgrt_load_desc load = load_desc_of(file, bytes);
    cgrt_index_destroy(c.index);
    MUST(cgrt_index_load_from(r->stream, &load, NULL, &c.index));
    const cgrt_index_usage loaded = usage_of(c.index);
    ok(!loaded.spaces_with_axes && loaded.spaces_in_training == 1 && is_exact(&c),
       "a load does not wait for training");
    ok(settles(c.index) && usage_of(c.index).spaces_with_axes == 1 && is_exact(&c),
       "which then comes by itself");
    free(file);
    corpus_free(&c);
}

// The writes keep the caretaker away.
static void test_small_writes(const rig *r)
{
    enum { BATCH = 32, MOST = 3 * ROWS };
    corpus c = drawn(r, CGRT_METRIC_L2, MOST, DIM, tapering);
    uint64_t row = 0;
    uint64_t training_writes = 0;
    for (; row < MOST && !usage_of(c.index).spaces_with_axes; row += BATCH) {
        corpus_add(&c, row, BATCH);
        training_writes += row >= ROWS && usage_of(c.index).spaces_in_training;
    }
    ok(row > ROWS && row < MOST && training_writes > 20 && is_exact(&c),
       "small writes bring axes by themselves, each doing a little");
    corpus_free(&c);
}

// Replaces the rows a quarter at a time, so that no write leaves the space without old ones.
static void drift_to(corpus *c, cloud shape)
{
    for (int round = 0; round < 2; round++)
        for (uint64_t first = 0; first < c->rows; first += c->rows / 4) {
            remove_rows(c, first, c->rows / 4);
            draw(c, first, c->rows / 4, shape);
            corpus_add(c, first, c->rows / 4);
        }
    ok(settles(c->index) && is_exact(c), "searches stay exact after drift");
}

static uint64_t basis_birth(const corpus *c)
{
    const cg_area *area = c->index->table->spaces[0].columns[CG_BASIS_COLUMN].area;
    return area ? area->born : 0;
}

static void test_drift(const rig *r)
{
    corpus c = drawn(r, CGRT_METRIC_COSINE, 16384, DIM, round_cloud);
    corpus_add(&c, 0, c.rows);
    const uint64_t plain_bytes = bytes_of(c.index);
    drift_to(&c, tapering);
    uint64_t birth = basis_birth(&c);
    ok(codes_of(c.index).basis_rows == DIM, "a space gains axes as its rows change");
    drift_to(&c, (cloud){.period = 1, .taper = 3, .seed = 9});
    ok(basis_birth(&c) == birth, "it keeps them for new rows of the same kind");
    drift_to(&c, (cloud){.period = 1, .taper = -3});
    ok(codes_of(c.index).basis_rows == DIM && basis_birth(&c) > birth, "and not for another kind");
    drift_to(&c, topics);
    birth = basis_birth(&c);
    ok(codes_of(c.index).basis_rows == 20, "axes give way to centres");
    drift_to(&c, topics);
    ok(basis_birth(&c) == birth, "which are kept while the clusters stay");
    drift_to(&c, (cloud){30, 0.33F, 1, 1, .seed = 7});
    ok(usage_of(c.index).spaces_with_centres && basis_birth(&c) > birth,
       "and follow when they move");
    drift_to(&c, round_cloud);
    ok(!codes_of(c.index).basis_rows, "a basis that no longer helps is dropped");
    MUST(cgrt_index_optimize(c.index, r->stream));
    ok(bytes_of(c.index) <= plain_bytes + plain_bytes / 4, "and training leaves no memory behind");
    corpus_free(&c);
}

// Writes of no rows do the least upkeep that any does.
static void test_removal_between_steps(const rig *r)
{
    bool right = true;
    uint64_t interrupted = 0;
    for (uint64_t steps = 0; steps < 40; steps += is_quick() ? 13 : 1 + steps / 4) {
        corpus c = drawn(r, CGRT_METRIC_DOT, ROWS + ROWS / 2, DIM, steps % 2 ? topics : tapering);
        corpus_add(&c, 0, 100);
        c.index->table->spaces[0].fixed_basis = CG_BASIS_NONE;
        corpus_add(&c, 100, c.rows - 100);
        c.index->table->spaces[0].fixed_basis = CG_BASIS_BY_SAMPLE;
        for (uint64_t i = 0; i <= steps; i++)
            corpus_add(&c, 0, 0);
        interrupted += usage_of(c.index).spaces_in_training;
        remove_rows(&c, 3, c.rows - (steps % 3 ? 4 : 6000));
        for (int i = 0; i < 2000 && usage_of(c.index).spaces_in_training; i++)
            corpus_add(&c, 0, 0);
        right &= !usage_of(c.index).spaces_in_training && is_exact(&c);
        corpus_free(&c);
    }
    ok(right && interrupted >= 3, "most rows may be removed between any two steps of training");
}

static bool counts_down(uint64_t done, uint64_t total, void *turns)
{
    (void)done;
    (void)total;
    return (*(long *)turns)-- > 0;
}

static void test_cancelling(const rig *r)
{
    corpus c = drawn(r, CGRT_METRIC_COSINE, ROWS, DIM, r->gpu ? tapering : topics);
    uint64_t *ids = test_alloc(ROWS, sizeof *ids);
    for (uint64_t row = 0; row < ROWS; row++)
        ids[row] = corpus_id(row);
    corpus_add(&c, 0, 10);
    const uint64_t bytes = usage_of(c.index).device_bytes;
    const cgrt_space_rows rows = {sizeof rows, .values = c.values + DIM, .ld = CGRT_AUTO};
    long turns = 0;
    const cgrt_write_desc upsert = {
        sizeof upsert,           ROWS - 1,           ids + 1, &rows, 1, .mode = CGRT_WRITE_UPSERT,
        .progress = counts_down, .user_data = &turns};
    bool right = true;
    long cancelled = 0;
    for (cgrt_error *error = NULL;
         (turns = cancelled, error = cgrt_index_write(c.index, r->stream, &upsert, NULL));
         cancelled++)
        right &= fails_with(error, CGRT_ERROR_CANCELLED, "") && is_exact(&c) &&
                 !codes_of(c.index).basis_rows && usage_of(c.index).device_bytes <= bytes;
    memset(c.present, true, ROWS);
    ok(right && cancelled > 3 && codes_of(c.index).basis_rows && is_exact(&c),
       "a write that trains can be stopped at each of %ld points, and leaves nothing", cancelled);
    free(ids);
    corpus_free(&c);
}

static void test_training(rig *r)
{
    if (!r->primary)
        return;
    test_choices(r);
    test_absurd_rows(r);
    test_one_write_and_load(r);
    test_cancelling(r);
    test_removal_between_steps(r);
    if (is_quick())
        return;
    test_small_writes(r);
    test_drift(r);
}

int main(void)
{
    for_each_backend(test_training);
    return tap_done();
}
