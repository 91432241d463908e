// What an index holds, what it gives back, and the limits that it works under.
#include "support/changes.h"
#include "support/child.h"
#include "support/corpus.h"

#include <math.h>
#include <stdlib.h>
#include <sys/resource.h>

static void remove_rows(corpus *c, uint64_t first, uint64_t end, uint64_t kept_every)
{
    uint64_t *ids = test_alloc(end - first, sizeof *ids);
    uint64_t count = 0;
    for (uint64_t row = first; row < end; row++) {
        c->present[row] = row % kept_every == kept_every - 1;
        if (!c->present[row])
            ids[count++] = corpus_id(row);
    }
    MUST(cgrt_index_remove(c->index, c->r->stream, count, ids));
    free(ids);
}

static void test_small_index(const rig *r)
{
    corpus c = corpus_new(r, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 10, 768, 0);
    corpus_add(&c, 0, 10);
    ok(bytes_of(c.index) < 80 * KIB && usage_of(c.index).address_bytes < 80 * KIB,
       "ten rows of 768 take less than 80 KiB of memory and of addresses");
    corpus_free(&c);
}

static void test_memory_goes_back(const rig *r, uint64_t step, const char *how)
{
    enum { DIM = 1024 };
    uint64_t rows = is_quick() ? 3000 : 20000;
    corpus c = corpus_new(r, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, rows, DIM, 0);
    for (uint64_t first = 0; first < rows; first += 1000)
        corpus_add(&c, first, 1000);
    uint64_t full = bytes_of(c.index);
    for (uint64_t first = 0; first < rows; first += step ? step : rows)
        remove_rows(&c, first, step ? first + step : rows, 10);
    uint64_t left = bytes_of(c.index);
    ok(full < rows * DIM * 4 * 13 / 10 + 8 * MIB && left < full / 5 &&
           search_is_exact(&c, c.values, search_desc(12, 5)),
       "removing 90%% of the rows %s leaves %.0f%% of the memory", how,
       100 * (double)left / (double)full);
    corpus_free(&c);
}

static void test_tokens_go_back(const rig *r)
{
    model m = three_space_model(r, 3, CGRT_PLACEMENT_DEVICE);
    change c = change_of(CGRT_WRITE_ADD, 0, MODEL_ROWS, 1, 1);
    change_both(&m, &c);
    uint64_t full = bytes_of(m.index);
    c = change_of(CGRT_WRITE_REMOVE, 0, MODEL_ROWS * 9 / 10, 1, 2);
    change_both(&m, &c);
    ok(bytes_of(m.index) < full / 5 && index_matches(&m, m.index, r->stream),
       "so does removing 90%% of the tokens");
    model_free(&m);
}

// The manual's formula.
static void test_bytes_per_row(const rig *r, cgrt_metric metric, cgrt_dtype storage)
{
    enum { DIM = 203, ROWS = 3000 };
    corpus c = corpus_new(r, metric, storage, ROWS, DIM, 0);
    corpus_add(&c, 0, ROWS);
    double device = 8 + (storage == CGRT_DTYPE_F16 ? 2 : 4) * 208 + 256 + 16 +
                    (metric == CGRT_METRIC_COSINE ? 8 : 0);
    const cgrt_index_usage usage = usage_of(c.index);
    double measured = (double)usage.device_bytes / ROWS;
    ok(fabs(measured / device - 1) < 0.03 && usage.host_bytes < ROWS * 36 * 3 / 2,
       "a row takes %.0f bytes of the device, where the formula says %.0f", measured, device);
    corpus_free(&c);
}

static void test_endless_writes(const rig *r)
{
    model m = three_space_model(r, 50, CGRT_PLACEMENT_DEVICE);
    change c = change_of(CGRT_WRITE_ADD, 0, MODEL_ROWS, 1, 1);
    change_both(&m, &c);
    const uint64_t full = bytes_of(m.index);
    uint64_t most = 0;
    uint64_t seed = 3;
    for (uint32_t stamp = 2; stamp < (is_quick() ? 500 : 4000); stamp++) {
        c = random_change(&m, 0, MODEL_ROWS, 3, stamp, &seed);
        change_both(&m, &c);
        most = bytes_of(m.index) > most ? bytes_of(m.index) : most;
    }
    ok(most < full * 3 / 2 && index_matches(&m, m.index, r->stream),
       "an index that is rewritten again and again stays within %.2f times its size",
       (double)most / (double)full);
    model_free(&m);
}

static void *work_on_small_stack(void *argument)
{
    corpus c = corpus_new(argument, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 10000, 256, 0);
    corpus_add(&c, 0, 5000);
    corpus_add(&c, 5000, 5000);
    uint64_t bytes = 0;
    void *file = save_to_memory(c.index, c.r->stream, &bytes);
    const cgrt_load_desc desc = load_desc_of(file, bytes);
    cgrt_index_destroy(c.index);
    MUST(cgrt_index_load_from(c.r->stream, &desc, NULL, &c.index));
    bool exact = search_is_exact(&c, c.values, search_desc(3, 10));
    free(file);
    corpus_free(&c);
    return exact ? argument : NULL;
}

static bool play(rig *r, const char *role, int socket)
{
    (void)role;
    (void)socket;
    pthread_attr_t small;
    pthread_t thread;
    void *result = NULL;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 128 * KIB);
    return pthread_create(&thread, &small, work_on_small_stack, r) == 0 &&
           pthread_join(thread, &result) == 0 && result;
}

static void test_limits(const rig *r)
{
    if (r->gpu || is_quick())
        return; // the driver and the sanitizers need more addresses than this themselves
    struct rlimit addresses;
    struct rlimit stack;
    getrlimit(RLIMIT_AS, &addresses);
    getrlimit(RLIMIT_STACK, &stack);
    setrlimit(RLIMIT_AS, &(struct rlimit){8000000 * KIB, addresses.rlim_max});
    setrlimit(RLIMIT_STACK, &(struct rlimit){128 * KIB, stack.rlim_max});
    child limited = child_start(r, "limited");
    setrlimit(RLIMIT_AS, &addresses);
    setrlimit(RLIMIT_STACK, &stack);
    ok(child_finish(&limited), "an index works under `ulimit -v 8000000 -s 128`");
}

static void run(rig *r)
{
    test_limits(r);
    test_small_index(r);
    test_bytes_per_row(r, CGRT_METRIC_COSINE, CGRT_DTYPE_F32);
    test_bytes_per_row(r, CGRT_METRIC_L2, CGRT_DTYPE_F16);
    test_memory_goes_back(r, 0, "at once");
    test_memory_goes_back(r, 50, "in small writes");
    test_tokens_go_back(r);
    test_endless_writes(r);
}

int main(int count, char **words)
{
    play_if_child(count, words, play);
    for_each_backend(run);
    return tap_done();
}
