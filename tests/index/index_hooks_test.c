// A write's hooks: cancelling at any point before the commit, and keeping a log with several
// writers.
#include "support/changes.h"
#include "support/corpus.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { DIM = 21, QUERIES = 4 };

typedef struct asking {
    // The call that says no, counted from 0.
    uint64_t stops_at;
    uint64_t calls;
    uint64_t done;
    uint64_t finishes;
    bool went_back;
} asking;

static bool ask(uint64_t done, uint64_t total, void *argument)
{
    asking *a = argument;
    a->went_back |= done < a->done || done > total || a->finishes;
    a->done = done;
    a->finishes += done == total;
    return a->calls++ != a->stops_at;
}

static uint64_t count_of(cgrt_index *index)
{
    cgrt_index_info info;
    cgrt_index_info_init(&info, sizeof info);
    MUST(cgrt_index_get_info(index, &info));
    return info.count;
}

// Stops the write at each question in turn, and then lets it through. Returns how many there are,
// or 0 if a stopped write changed something.
static uint64_t stop_at_each(const corpus *c, cgrt_write_desc desc)
{
    uint64_t count = count_of(c->index);
    for (uint64_t stops_at = 0;; stops_at++) {
        asking a = {.stops_at = stops_at};
        desc.progress = ask;
        desc.user_data = &a;
        cgrt_error *error = cgrt_index_write(c->index, c->r->stream, &desc, NULL);
        if (!error)
            return a.finishes == 1 && !a.went_back && a.calls <= stops_at ? a.calls : 0;
        if (!fails_with(error, CGRT_ERROR_CANCELLED, "stopped") || count_of(c->index) != count ||
            !search_is_exact(c, c->values, search_desc(1, 3)))
            return 0;
    }
}

// For searches by the rows from `first` on, or UINT64_MAX if they are not exact.
static uint64_t rows_read_from(const corpus *c, uint64_t first)
{
    const cgrt_search_profile before = search_profile(c, NULL);
    bool exact = search_is_exact(c, c->values + first * c->dim, search_desc(QUERIES, 3));
    return exact ? search_profile(c, &before).rows_read : UINT64_MAX;
}

static void test_cancelling(const rig *r)
{
    enum { WIDE = 1024, ROWS = 4500, FIRST = 100 };
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, ROWS, WIDE, 0);
    // The first rows suit the others badly, so the add also recodes.
    random_rows(c.values, FIRST, WIDE, 50, 1);
    corpus_add(&c, 0, FIRST);
    uint64_t ids[ROWS];
    for (uint64_t row = 0; row < ROWS; row++)
        ids[row] = corpus_id(row);
    const cgrt_space_rows rows = {sizeof rows, .values = c.values + (size_t)FIRST * WIDE,
                                  .ld = WIDE};
    cgrt_write_desc desc = {sizeof desc, ROWS - FIRST, ids + FIRST, &rows, .space_count = 1};
    ok(stop_at_each(&c, desc) >= 3,
       "an add can be stopped after storing, after encoding and before its commit");
    for (uint64_t row = 0; row < ROWS; row++)
        c.present[row] = true;
    const uint64_t read_after_adding = rows_read_from(&c, FIRST - 2);

    desc = (cgrt_write_desc){sizeof desc, .mode = CGRT_WRITE_OPTIMIZE};
    ok(stop_at_each(&c, desc) >= 3, "optimizing can be stopped between its slices");
    const uint64_t read_with_new_codes = rows_read_from(&c, FIRST - 2);
    ok(read_after_adding <= 2 * read_with_new_codes && read_after_adding < ROWS * QUERIES / 2,
       "the add's codes prune like those of optimizing: searches read %" PRIu64 " and %" PRIu64
       " rows",
       read_after_adding, read_with_new_codes);

    cgrt_index *all = NULL;
    MUST(cgrt_index_snapshot(c.index, &all));
    desc = (cgrt_write_desc){sizeof desc, ROWS - FIRST, ids + FIRST, .mode = CGRT_WRITE_REMOVE};
    ok(stop_at_each(&c, desc) >= 1 && count_of(c.index) == FIRST, "so can a removal");
    for (uint64_t row = FIRST; row < ROWS; row++)
        c.present[row] = false;

    desc = (cgrt_write_desc){sizeof desc, .mode = CGRT_WRITE_UPSERT, .source = all};
    ok(stop_at_each(&c, desc) >= 3 && count_of(c.index) == ROWS, "and a merge");
    cgrt_index_destroy(all);

    uint64_t changed = 0;
    const uint64_t repeats[] = {ids[5], UINT64_MAX, ids[5]};
    desc = (cgrt_write_desc){sizeof desc, 3, repeats, .mode = CGRT_WRITE_REMOVE,
                             .flags = CGRT_WRITE_IGNORE_MISSING};
    MUST(cgrt_index_write(c.index, r->stream, &desc, &changed));
    ok(changed == 1 && count_of(c.index) == ROWS - 1,
       "a removal that ignores missing ids takes repeats and padding");
    corpus_free(&c);
}

typedef struct queued {
    const model *m;
    cgrt_error *result;
    uint32_t flags;
} queued;

static void *write_and_give_up(void *argument)
{
    queued *q = argument;
    asking a = {.stops_at = 0};
    const cgrt_write_desc desc = {sizeof desc, .flags = q->flags, .progress = ask, .user_data = &a};
    q->result = cgrt_index_write(q->m->index, q->m->r->stream, &desc, NULL);
    return NULL;
}

// NOLINTNEXTLINE(readability-non-const-parameter)
static bool hold_the_turn(uint64_t *mark, void *argument)
{
    pthread_t thread;
    MUST_SYSTEM(pthread_create(&thread, NULL, write_and_give_up, argument) == 0);
    pthread_join(thread, NULL);
    return *mark != 1;
}

static void test_waiting(const rig *r)
{
    model m = three_space_model(r, DIM, CGRT_PLACEMENT_DEVICE);
    queued q = {.m = &m};
    const change c = change_of(CGRT_WRITE_ADD, 0, 10, 1, 1);
    described_change *d = describe_change(&c, DIM);
    d->desc.before_commit = hold_the_turn;
    d->desc.user_data = &q;
    ok(fails_with(cgrt_index_write(m.index, r->stream, &d->desc, NULL), CGRT_ERROR_CANCELLED,
                  "commit hook") &&
           index_matches(&m, m.index, r->stream),
       "a commit hook sees the mark, and can stop the write");
    ok(fails_with(q.result, CGRT_ERROR_CANCELLED, "stopped"),
       "a write can be stopped while it waits for its turn");
    q.flags = CGRT_WRITE_ASK_ONLY_WHILE_WAITING;
    cgrt_error_destroy(cgrt_index_write(m.index, r->stream, &d->desc, NULL));
    const bool was_stopped = fails_with(q.result, CGRT_ERROR_CANCELLED, "stopped");
    write_and_give_up(&q);
    ok(was_stopped && !q.result, "and with a flag, its hook is asked only then");
    described_change_free(d);
    model_free(&m);
}

enum { WRITERS = 4, WRITES_EACH = 40, MOST_SAVES = 12 };

// Only commit hooks write it, so it needs no lock. Entry i has the mark i + 1.
typedef struct write_log {
    model *m;
    change entries[WRITERS * WRITES_EACH];
    _Atomic uint64_t length;
    atomic_uint started;
    atomic_uint finished;
} write_log;

typedef struct logged_write {
    write_log *log;
    change c;
} logged_write;

static bool append(uint64_t *mark, void *argument)
{
    logged_write *w = argument;
    w->log->entries[w->log->length] = w->c;
    *mark = ++w->log->length;
    return true;
}

// The writers share their ids, so the order matters, and many writes are refused.
static void *write_and_log(void *argument)
{
    logged_write w = {.log = argument};
    uint64_t seed = ++w.log->started;
    cgrt_stream *stream = NULL;
    MUST(cgrt_stream_create(w.log->m->r->context, CGRT_ROLE_GENERAL, &stream));
    for (int i = 0; i < WRITES_EACH; i++) {
        w.c = change_of(random_next(&seed) % 4, random_next(&seed) % 30, 3, 1,
                        1 + random_next(&seed) % 1000);
        if (w.c.mode == CGRT_WRITE_REMOVE)
            w.c.spaces = w.c.attributes = 0;
        w.c.flags = 0;
        described_change *d = describe_change(&w.c, DIM);
        d->desc.before_commit = append;
        d->desc.user_data = &w;
        cgrt_error_destroy(cgrt_index_write(w.log->m->index, stream, &d->desc, NULL));
        described_change_free(d);
    }
    cgrt_stream_destroy(stream);
    w.log->finished++;
    return NULL;
}

// Whether a file holds exactly the entries up to its mark, and a replay of the rest gives them all.
static bool recovers(const rig *r, const write_log *log, const void *file, uint64_t bytes)
{
    model m = three_space_model(r, DIM, CGRT_PLACEMENT_DEVICE);
    const cgrt_load_desc load = load_desc_of(file, bytes);
    cgrt_index_destroy(m.index);
    MUST(cgrt_index_load_from(r->stream, &load, NULL, &m.index));
    uint64_t mark = 0;
    MUST(cgrt_index_get_mark(m.index, &mark));
    for (uint64_t i = 0; i < mark; i++)
        change_model(&m, &log->entries[i]);
    m.mark = mark;
    bool right = index_matches(&m, m.index, r->stream);
    for (uint64_t i = mark; right && i < log->length; i++)
        change_both(&m, &log->entries[i]);
    right = right && index_matches(&m, m.index, r->stream);
    m.mark = log->length;
    right = right && index_matches(&m, log->m->index, r->stream);
    model_free(&m);
    return right;
}

static void test_recovery(const rig *r)
{
    model m = three_space_model(r, DIM, CGRT_PLACEMENT_DEVICE);
    write_log *log = test_alloc(1, sizeof *log);
    log->m = &m;
    pthread_t threads[WRITERS];
    for (size_t i = 0; i < WRITERS; i++)
        MUST_SYSTEM(pthread_create(&threads[i], NULL, write_and_log, log) == 0);
    void *files[MOST_SAVES];
    uint64_t sizes[MOST_SAVES];
    for (size_t i = 0; i < MOST_SAVES; i++) {
        while (log->length < 5 * i && log->finished < WRITERS)
            sched_yield();
        cgrt_index *moment = NULL;
        MUST(cgrt_index_snapshot(m.index, &moment));
        files[i] = save_to_memory(moment, r->stream, &sizes[i]);
        cgrt_index_destroy(moment);
    }
    for (size_t i = 0; i < WRITERS; i++)
        pthread_join(threads[i], NULL);
    bool right = log->length > WRITES_EACH && log->length < COUNT(log->entries);
    for (size_t i = 0; i < MOST_SAVES; i++) {
        right &= recovers(r, log, files[i], sizes[i]);
        free(files[i]);
    }
    ok(right, "each save beside %d logging writers recovers exactly", WRITERS);
    free(log);
    model_free(&m);
}

static void run(rig *r)
{
    with_stepped_searches(r, test_cancelling);
    test_waiting(r);
    test_recovery(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
