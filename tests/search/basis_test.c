// Random searches of spaces with axes and centres, fresh and stale, against a float64 model.
#include "bases.h"
#include "support/corpus.h"

#include <stdlib.h>

// Rows are added to a trained index in so many lots of so many.
enum { LOTS = 5, LOT = 200 };

static uint64_t some_batch(model *m)
{
    return m->r->gpu ? PICK(m, 1, 1, 1, 8, 8, 64, 200, 1030) : PICK(m, 1, 1, 1, 3, 8, 8, 64, 200);
}

// Like the rows, like rows of another space, or like nothing.
static void vary_queries(shaped *s)
{
    for (uint64_t space = 0; space < s->m.space_count; space++) {
        s->recipes[space].variant = PICK(&s->m, 0, 0, 0, 1, 2);
        if (!below(&s->m, 5))
            s->recipes[space].shape = ROUND;
    }
}

static bool trials_are_right(shaped *s, operation kind, uint64_t trials)
{
    bool right = true;
    for (uint64_t i = 0; right && i < trials; i++) {
        shaped asking = *s;
        vary_queries(&asking);
        const uint64_t batch = some_batch(&asking.m);
        const uint64_t k = PICK(&asking.m, 1, 10, 10, 10, 100, batch > 8 ? 300 : 3000);
        // A range may hold most rows.
        right = trial_is_right(&asking.m, kind, kind == RANGE && batch > 64 ? 65 : batch, k);
        s->m.seed = asking.m.seed;
    }
    return right;
}

// Every query is checked, by an index of the same rows that has not been trained yet.
static bool keeps_its_bits(shaped *s, uint64_t query_count)
{
    enum { K = 10 };
    model *m = &s->m;
    uint64_t bytes = 0;
    void *file = save_to_memory(m->index, m->r->stream, &bytes);
    const cgrt_load_desc load = load_desc_of(file, bytes);
    cgrt_index *loaded = NULL;
    model plain = *m;
    MUST(cgrt_index_load_from(m->r->stream, &load, NULL, &loaded));
    MUST(cgrt_index_snapshot(loaded, &plain.index));
    cgrt_index_destroy(loaded);
    free(file);
    bool same = kind_of_basis(&plain, 0) == NO_BASIS;
    if (!same)
        note("an index that was just loaded has a basis");
    uint64_t *ids = test_alloc(2 * query_count * K, sizeof *ids);
    float *scores = test_alloc(2 * query_count * K, sizeof *scores);
    for (uint64_t count = query_count; same && count > 0; count /= 8) {
        const uint64_t hits = count * K;
        question q;
        question_init(&q, count, K);
        question_add_space(&q, m, 0, 1, 0);
        MUST(cgrt_index_query(m->index, m->r->stream, &q.desc, ids, scores, NULL));
        MUST(cgrt_index_query(plain.index, m->r->stream, &q.desc, ids + hits, scores + hits, NULL));
        MUST(cgrt_stream_synchronize(m->r->stream));
        same = memcmp(ids, ids + hits, hits * sizeof *ids) == 0 &&
               memcmp(scores, scores + hits, hits * sizeof *scores) == 0;
        if (!same)
            note("%d queries have other hits or scores with no basis", (int)count);
        question_free(&q);
    }
    free(scores);
    free(ids);
    cgrt_index_destroy(plain.index);
    return same;
}

// The basis stays, while rows come of other shapes, and the longest and shortest that there may be.
static bool survives_strangers(shaped *s, uint64_t trials)
{
    model *m = &s->m;
    const bool is_half = m->spaces[0].storage == CGRT_DTYPE_F16;
    const float longest = m->spaces[0].metric == CGRT_METRIC_COSINE ? 1e37F : 5e17F;
    const recipe usual = s->recipes[0];
    const recipe strangers[LOTS] = {{ROUND, 0, usual.length},
                                    {CLUSTERS, 1, usual.length},
                                    {TAPERING, 2, usual.length},
                                    {ROUND, 1, is_half ? 1e-5F : 1e-37F},
                                    {LOW_RANK, 2, is_half ? 1e4F : longest}};
    const basis trained = basis_of(m, 0);
    bool right = true;
    for (uint64_t lot = 0; right && lot < LOTS; lot++) {
        s->recipes[0] = strangers[lot];
        write_drawn(s, m->rows - (lot + 1) * LOT, LOT);
        const basis now = basis_of(m, 0);
        if (!(right = is_same_basis(trained, now)))
            note("the space was trained again");
        basis_free(now);
        for (uint64_t i = 0; right && i < trials; i++) {
            s->recipes[0] = i % 2 ? usual : strangers[lot];
            const uint64_t batch = some_batch(m);
            right = trial_is_right(m, TOP_K, batch, PICK(m, 1, 10, 70));
        }
        if (!right)
            note("after lot %d", (int)lot);
    }
    basis_free(trained);
    return right;
}

typedef struct sample {
    cloud shape;
    uint64_t dim;
    cgrt_metric metric;
    cgrt_dtype storage;
    cgrt_placement placement;
    float length;
} sample;

static void test_space(const rig *r, sample of, uint64_t rows)
{
    cgrt_space_config space = space_of("text", of.dim, of.metric, of.storage, 0);
    space.placement = of.placement;
    shaped s =
        shaped_new(r, &space, &(recipe){of.shape, 0, of.length}, 1, rows + (uint64_t)LOTS * LOT);
    const char *name = basis_names[basis_earned(of.shape)];
    fix_bases(&s);
    write_drawn(&s, 0, rows);
    if (ok(train(&s), "cloud %d gets %s: dimension %d, metric %d, storage %d, length %g",
           (int)of.shape, name, (int)of.dim, (int)of.metric, (int)of.storage, (double)of.length)) {
        ok(trials_are_right(&s, TOP_K, is_thorough(r) ? (r->gpu ? 8 : 12) : 5),
           "with them, searches are exact");
        ok(keeps_its_bits(&s, r->gpu ? 1000 : 64), "results have the same bits without them");
        ok(survives_strangers(&s, is_thorough(r) && !r->gpu ? 4 : 2), "stale %s lose no hit", name);
    }
    model_free(&s.m);
}

static void test_mixture(const rig *r)
{
    const cgrt_space_config spaces[] = {
        space_of("text", 383, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0),
        space_of("notes", 131, CGRT_METRIC_L2, CGRT_DTYPE_F32, CGRT_SPACE_OPTIONAL),
        space_of("noise", 40, CGRT_METRIC_DOT, CGRT_DTYPE_F16, 0)};
    const recipe recipes[] = {{TAPERING, 0, 1}, {CLUSTERS, 0, 1}, {ROUND, 0, 0.5F}};
    shaped s = shaped_new(r, spaces, recipes, COUNT(spaces), enough_rows(r));
    fix_bases(&s);
    write_drawn(&s, 0, s.m.rows);
    if (ok(train(&s), "one index has axes, centres and neither")) {
        static const operation kinds[] = {SUM, RANKS, RANGE, GROUPS};
        const uint64_t trials = is_thorough(r) ? 4 : 1;
        for (size_t i = 0; i < COUNT(kinds); i++)
            ok(trials_are_right(&s, kinds[i], kinds[i] == SUM ? 3 * trials : trials),
               "there, these are exact: %s", operation_names[kinds[i]]);
        // The CPU's graph would take long on all the rows.
        for (uint64_t step = 2; !r->gpu && step <= 4; step *= 2)
            model_remove_every(&s.m, step / 2, step);
        ok(kind_of_basis(&s.m, 0) == AXES && trial_is_right(&s.m, GRAPH, 1, 5),
           "and so is a neighbour graph");
    }
    model_free(&s.m);
}

// With so many rows, a GPU's batch scouts for its first threshold.
static void test_many_rows(const rig *r)
{
    const cgrt_space_config space = space_of("text", 257, CGRT_METRIC_L2, CGRT_DTYPE_F32, 0);
    shaped s = shaped_new(r, &space, &(recipe){TAPERING, 0, 1}, 1, 140000);
    fix_bases(&s);
    write_drawn(&s, 0, s.m.rows);
    bool right = train(&s);
    model_remove_every(&s.m, 3, 50);
    for (int i = 0; right && i < (is_quick() ? 2 : 8); i++) {
        question q;
        question_init(&q, PICK(&s.m, 9, 64, 130, 256), PICK(&s.m, 1, 10, 25));
        question_add_space(&q, &s.m, 0, 1, 0);
        if (i % 2)
            question_add_condition(&q, 1, CGRT_LESS, UINT64_MAX - (UINT64_MAX >> i / 2 >> 2));
        const corpus profiled = {.r = r, .index = s.m.index};
        const cgrt_search_profile before = search_profile(&profiled, NULL);
        right = top_k_is_right_every(&s.m, &q, q.desc.query_count / 3);
        const cgrt_search_profile p = search_profile(&profiled, &before);
        if (!(right &= p.rows_kept < p.rows_searched / 50))
            note_profile(p);
        question_free(&q);
    }
    ok(right, "batches on many rows with axes are exact, and keep few");
    model_free(&s.m);
}

static void run(rig *r)
{
    enum { DEVICE = CGRT_PLACEMENT_DEVICE, HOST = CGRT_PLACEMENT_HOST };
    static const sample samples[] = {
        {TAPERING, 389, CGRT_METRIC_L2, CGRT_DTYPE_F32, DEVICE, 1},
        {CLUSTERS, 67, CGRT_METRIC_COSINE, CGRT_DTYPE_F16, HOST, 1},
        {LOW_RANK, 521, CGRT_METRIC_COSINE, CGRT_DTYPE_BF16, HOST, 1e30F},
        {CONSTANT_COLUMNS, 419, CGRT_METRIC_DOT, CGRT_DTYPE_F16, DEVICE, 100},
        {TAPERING, 256, CGRT_METRIC_DOT, CGRT_DTYPE_F32, DEVICE, 1e-15F},
        {CLUSTERS, 263, CGRT_METRIC_L2, CGRT_DTYPE_F32, DEVICE, 1e15F},
        {CROWDS, 200, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, DEVICE, 1},
        {CROWDS, 77, CGRT_METRIC_L2, CGRT_DTYPE_F32, DEVICE, 1},
        {TIGHT_CLUSTERS, 151, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, DEVICE, 1},
        {CLUSTERS, 129, CGRT_METRIC_DOT, CGRT_DTYPE_BF16, DEVICE, 1}};
    test_mixture(r);
    if (r->gpu)
        test_many_rows(r);
    const size_t first = r->forced ? 2 * (size_t)path_of(r, 1) : 0;
    for (size_t i = 0; i < (is_thorough(r) ? COUNT(samples) : 2); i++)
        test_space(r, samples[(first + i) % COUNT(samples)],
                   enough_rows(r) / (r->gpu && i >= 2 ? 3 : 1));
    if (r->gpu && is_thorough(r))
        test_space(r, (sample){TAPERING, 1153, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, DEVICE, 1},
                   10000);
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
