// Changing an index, alone and beside searches, and saving it.
#include "support/corpus.h"
#include "support/matrix.h"

#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static cgrt_index_info info_of(cgrt_index *index)
{
    cgrt_index_info info;
    cgrt_index_info_init(&info, sizeof info);
    MUST(cgrt_index_get_info(index, &info));
    return info;
}

static bool holds_its_rows(const corpus *c)
{
    float *got = test_alloc(c->dim, sizeof *got);
    uint64_t count = 0;
    bool right = true;
    for (uint64_t row = 0; row < c->rows; row++) {
        uint64_t id = corpus_id(row);
        bool found = false;
        MUST(cgrt_index_contains(c->index, id, &found));
        right &= found == c->present[row];
        count += found;
        if (found && row % 7 == 0) {
            MUST(cgrt_index_get(c->index, c->r->stream, 1, &id, got, CGRT_AUTO));
            right &=
                memcmp((void *)got, (void *)(c->values + row * c->dim), c->dim * sizeof *got) == 0;
        }
    }
    free(got);
    return right && info_of(c->index).count == count;
}

static void test_random_edits(const rig *r)
{
    enum { DIM = 21, MOST = 150 };
    corpus c = corpus_new(r, CGRT_METRIC_L2, CGRT_DTYPE_F32, 1500, DIM, 1);
    uint64_t seed = 3;
    bool right = true;
    for (int round = 0; round < (is_quick() ? 30 : 200); round++) {
        uint64_t action = random_next(&seed) % 3;
        uint64_t wanted = 1 + random_next(&seed) % MOST;
        uint64_t ids[MOST];
        float vectors[MOST][DIM + 2];
        uint64_t count = 0;
        for (uint64_t tries = 0, row = random_next(&seed) % c.rows;
             tries < c.rows / 2 && count < wanted; tries++, row = (row + 7) % c.rows) {
            if (c.present[row] == (action == 0))
                continue;
            random_rows(c.values + row * DIM, 1, DIM, 1, random_next(&seed));
            memcpy(vectors[count], c.values + row * DIM, DIM * sizeof(float));
            c.present[row] = action != 2;
            ids[count++] = corpus_id(row);
        }
        MUST(action == 2 ? cgrt_index_remove(c.index, r->stream, count, ids)
                         : (action ? cgrt_index_replace : cgrt_index_add)(c.index, r->stream, count,
                                                                          ids, vectors, DIM + 2));
        right &=
            search_is_exact(&c, c.values, search_desc(3, 20)) && (round % 10 || holds_its_rows(&c));
    }
    ok(right, "seeded adds, replacements and removals keep rows and searches right");
    corpus_free(&c);
}

static void test_device_rows(const rig *r)
{
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F16, 0, 9, 0);
    matrix in = matrix_random(r, 3, 9, (layout){1, 2}, 1, 0, 1);
    matrix out = matrix_new(r, 3, 9, (layout){3, 1});
    in.host[0] = 1 + 0x1.8p-10F;
    in.host[1] = 0x1.4p-23F;
    matrix_push(&in);
    MUST(cgrt_index_add(c.index, r->stream, 3, (uint64_t[]){7, 8, 9}, in.device, in.ld));
    MUST(cgrt_index_get(c.index, r->stream, 3, (uint64_t[]){9, 7, 7}, out.device, out.ld));
    ok(matrix_pull(&out) && fabsf(out.host[8] - row_of(&in, 2)[8]) < 2e-3F &&
           row_of(&out, 1)[0] == 1 + 0x1p-9F && row_of(&out, 2)[1] == 0x1p-23F,
       "padded device rows go in and out, rounded to the nearest even fp16");
    matrix_free(&in);
    matrix_free(&out);
    corpus_free(&c);
}

static void test_refusals(const rig *r)
{
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 50, 2, 0);
    corpus half = corpus_new(r, CGRT_METRIC_COSINE, CGRT_DTYPE_F16, 0, 2, 0);
    corpus_add(&c, 0, 50);
    uint64_t bytes = info_of(c.index).bytes;
    const uint64_t fresh[] = {1, 2, 3};
    const uint64_t known[] = {corpus_id(0), corpus_id(7), corpus_id(0)};
    const float good[6] = {0};
    float got[6];
#define ADD(index, ids, vectors) cgrt_index_add(index, r->stream, 3, ids, vectors, CGRT_AUTO)
    ok(is_invalid(ADD(c.index, fresh, ((float[]){1, 1, 1, NAN, INFINITY, 1})),
                  "row 1 (id 2) holds a NaN") &&
           is_invalid(ADD(c.index, fresh, ((float[]){1, 1, 1, 1, 2e18F, 1})),
                      "row 2 (id 3) is longer") &&
           is_invalid(ADD(half.index, fresh, ((float[]){65520, 1, 1, 1, 1, 1})),
                      "row 0 (id 1) has a value beyond 65504"),
       "a bad row is refused by number");
    ok(is_invalid(ADD(c.index, ((uint64_t[]){1, 2, corpus_id(3)}), good), "already") &&
           is_invalid(ADD(c.index, ((uint64_t[]){1, 2, 1}), good), "twice") &&
           is_invalid(ADD(c.index, ((uint64_t[]){1, 2, UINT64_MAX}), good), "UINT64_MAX"),
       "so is an id that is taken, repeated or reserved");
    ok(is_invalid(
           cgrt_index_replace(c.index, r->stream, 2, known, (float[]){9, 9, NAN, 1}, CGRT_AUTO),
           "row 1") &&
           is_invalid(cgrt_index_replace(c.index, r->stream, 3, known, good, CGRT_AUTO), "twice") &&
           is_invalid(cgrt_index_remove(c.index, r->stream, 2, (uint64_t[]){corpus_id(0), 1}),
                      "id 1 (row 1) is not in") &&
           is_invalid(cgrt_index_get(c.index, r->stream, 3, fresh, got, CGRT_AUTO), "not in"),
       "so are bad replacements, removals and gets");
    ok(holds_its_rows(&c) && search_is_exact(&c, c.values, search_desc(2, 60)) &&
           info_of(c.index).bytes == bytes && !ADD(c.index, fresh, good),
       "and nothing has changed");
    corpus_free(&c);
    corpus_free(&half);
}

static double survivors_per_query(const corpus *c, float offset, bool *exact)
{
    float *queries = test_alloc(8 * c->dim, sizeof(float));
    random_rows(queries, 8, c->dim, offset, 99);
    uint64_t before = search_profile(c, NULL).rows_read;
    *exact &= search_is_exact(c, queries, search_desc(8, 10));
    free(queries);
    return (double)(search_profile(c, NULL).rows_read - before) / 8;
}

static void test_filter_stays_effective(const rig *r)
{
    enum { WINDOW = 3000, DIM = 128, STEP = 100 };
    corpus c = corpus_new(r, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, (uint64_t)3 * WINDOW, DIM, 20);
    bool exact = true;
    for (uint64_t row = 0; row < WINDOW; row++)
        corpus_add(&c, row, 1);
    double survivors = survivors_per_query(&c, 20, &exact);
    ok(exact && survivors < 60, "with rows added one at a time, %.0f survive the filter",
       survivors);
    random_rows(c.values + (size_t)WINDOW * DIM, (uint64_t)2 * WINDOW, DIM, -20, 4);
    for (uint64_t first = WINDOW; first < c.rows; first += STEP) {
        uint64_t oldest[STEP];
        for (uint64_t i = 0; i < STEP; i++) {
            oldest[i] = corpus_id(first - WINDOW + i);
            c.present[first - WINDOW + i] = false;
        }
        corpus_add(&c, first, STEP);
        MUST(cgrt_index_remove(c.index, r->stream, STEP, oldest));
    }
    survivors = survivors_per_query(&c, -20, &exact);
    ok(exact && survivors < 60, "after the data has drifted, %.0f do", survivors);
    corpus_free(&c);
}

enum { PAIR_DIM = 64, READERS = 3, SEARCHES = 100 };

typedef struct reader {
    const corpus *c;
    cgrt_role role;
    atomic_int *running;
    bool consistent;
    pthread_t thread;
} reader;

// The writer changes ids 1 and 2 together, so a search must find both, alike, or neither.
static void *keep_searching(void *argument)
{
    reader *own = argument;
    cgrt_stream *stream = role_stream(own->c->r, own->role);
    cgrt_search_desc desc = search_desc(1, 2);
    float query[PAIR_DIM] = {1};
    for (int i = 0; i < SEARCHES; i++) {
        uint64_t ids[2];
        float scores[2];
        MUST(cgrt_index_search(own->c->index, stream, &desc, query, ids, scores, NULL));
        MUST(cgrt_stream_synchronize(stream));
        own->consistent &= ids[0] > 2 ? ids[1] > 2 && scores[0] < 50
                                      : ids[0] == 1 && ids[1] == 2 && scores[0] == scores[1];
    }
    cgrt_stream_destroy(stream);
    --*own->running;
    return NULL;
}

static void test_threads(const rig *r)
{
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 3000, PAIR_DIM, 0);
    corpus_add(&c, 0, 1000);
    atomic_int running = READERS;
    reader readers[READERS];
    for (cgrt_role i = 0; i < READERS; i++) {
        readers[i] =
            (reader){.c = &c, .role = CGRT_ROLE_GRAPH + i, .running = &running, .consistent = true};
        if (pthread_create(&readers[i].thread, NULL, keep_searching, &readers[i]) != 0)
            abort();
    }
    const uint64_t pair[] = {1, 2};
    for (uint64_t row = 1000; running && row < c.rows; row += 10) {
        float vectors[2][PAIR_DIM] = {{(float)row}, {(float)row}};
        MUST(cgrt_index_add(c.index, r->stream, 2, pair, vectors, CGRT_AUTO));
        corpus_add(&c, row, 10);
        vectors[0][0] = vectors[1][0] = 77;
        MUST(cgrt_index_replace(c.index, r->stream, 2, pair, vectors, CGRT_AUTO));
        MUST(cgrt_index_remove(c.index, r->stream, 2, pair));
    }
    bool consistent = true;
    for (int i = 0; i < READERS; i++)
        consistent &= pthread_join(readers[i].thread, NULL) == 0 && readers[i].consistent;
    ok(consistent && holds_its_rows(&c), "searches beside a writer see each write whole");
    corpus_free(&c);
}

static void note_progress(uint64_t done, uint64_t total, void *finished)
{
    *(bool *)finished = done == total;
}

static void test_saving(const rig *r, cgrt_dtype storage)
{
    char folder[] = "/tmp/cgrt-test-XXXXXX";
    char path[64];
    snprintf(path, sizeof path, "%s/index", mkdtemp(folder));
    corpus c = corpus_new(r, CGRT_METRIC_L2, storage, 700, 13, 1);
    corpus_add(&c, 0, 600);
    bool finished = false;
    MUST(cgrt_index_save(c.index, r->stream, path, note_progress, &finished));

    // A limit on file size stands in for a full disk.
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    corpus_add(&c, 600, 100);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){10000, limit.rlim_max});
    cgrt_error *error = cgrt_index_save(c.index, r->stream, path, NULL, NULL);
    setrlimit(RLIMIT_FSIZE, &limit);
    bool refused = cgrt_error_get_native_domain(error) == CGRT_DOMAIN_ERRNO &&
                   fails_with(error, CGRT_ERROR_IO, path);
    memset(c.present + 600, 0, 100);

    cgrt_index_destroy(c.index);
    MUST(cgrt_index_load(r->stream, path, NULL, NULL, &c.index));
    ok(finished && holds_its_rows(&c) && search_is_exact(&c, c.values, search_desc(4, 9)) &&
           info_of(c.index).storage == storage,
       "an index of %s rows loads as it was saved", storage ? "fp16" : "fp32");
    cgrt_index_info saved;
    cgrt_index_info_init(&saved, sizeof saved);
    MUST(cgrt_index_inspect(path, NULL, NULL, &saved));
    ok(saved.count == 600 && saved.dim == 13 && saved.metric == CGRT_METRIC_L2 &&
           saved.storage == storage,
       "its file can be described without loading it");
    ok(refused && unlink(path) == 0 && rmdir(folder) == 0,
       "a save that failed left the old file, and nothing else");
    corpus_free(&c);
}

static void test_loading_parts(const rig *r)
{
    enum { PARTS = 3 };
    char path[] = "/tmp/cgrt-test-XXXXXX";
    close(mkstemp(path));
    // Several batches in each part.
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, is_quick() ? 100 : 7000, 4099, 1);
    corpus_add(&c, 0, c.rows);
    MUST(cgrt_index_save(c.index, r->stream, path, NULL, NULL));
    uint32_t residues[PARTS];
    bool right = true;
    for (uint64_t part = 0; part < PARTS; part++) {
        cgrt_index_destroy(c.index);
        MUST(cgrt_index_load_part(r->stream, path, part, PARTS, NULL, NULL, &residues[part],
                                  &c.index));
        for (uint64_t row = 0; row < c.rows; row++)
            c.present[row] = row >= c.rows * part / PARTS && row < c.rows * (part + 1) / PARTS;
        right &= holds_its_rows(&c);
    }
    ok(right && residues[0] && (residues[0] ^ residues[1] ^ residues[2]) == 0 &&
           is_invalid(cgrt_index_load_part(r->stream, path, 3, 3, NULL, NULL, residues, &c.index),
                      "no part 3 of 3"),
       "a file loads in parts, whose residues cancel");
    unlink(path);
    corpus_free(&c);
}

static void run(rig *r)
{
    test_random_edits(r);
    test_device_rows(r);
    test_refusals(r);
    with_stepped_searches(r, test_filter_stays_effective);
    test_threads(r);
    test_saving(r, CGRT_DTYPE_F32);
    test_saving(r, CGRT_DTYPE_F16);
    test_loading_parts(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
