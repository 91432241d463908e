// Writers, searchers and savers at once. Each writer has rows of its own and a seeded list of
// changes, so whatever a reader sees must be one of that writer's states, from during the read.
#include "support/changes.h"
#include "support/question.h"

#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { DIM = 70, WRITERS = 3, SEARCHERS = 2, SHARE = MODEL_ROWS / WRITERS };

#define LARGEST_FILE (2 * MIB)

typedef struct writer {
    change *changes;
    // The probe's scores before each change, and after the last.
    float (*scores)[MODEL_ROWS];
    // The saver's: this writer's rows after `saved_steps` changes. A later save sees no fewer.
    model saved;
    unsigned saved_steps;
    atomic_uint done;
} writer;

typedef struct service {
    const rig *r;
    cgrt_index *index;
    // For every row.
    question probe;
    unsigned steps;
    writer writers[WRITERS];
    atomic_uint writing;
    atomic_uint next_role;
    atomic_uint searches;
    // Those during which a write ended.
    atomic_uint overlapped_searches;
    atomic_uint overlapped_saves;
    atomic_bool saver_has_begun;
    atomic_uint faults;
} service;

// Makes the changes in `last` too.
static void plan_changes(service *s, unsigned number, model *last)
{
    writer *w = &s->writers[number];
    uint64_t seed = 11 + number;
    w->changes = test_alloc(s->steps, sizeof *w->changes);
    w->scores = test_alloc(s->steps + 1, sizeof *w->scores);
    w->saved = three_space_model(s->r, DIM, CGRT_PLACEMENT_DEVICE);
    const uint64_t first = (uint64_t)number * SHARE;
    for (unsigned step = 0; step <= s->steps; step++) {
        for (uint64_t row = first; row < first + SHARE; row++)
            w->scores[step][row] =
                last->present[row] ? (float)retrieval_score(last, &s->probe, 0, row) : -INFINITY;
        if (step == s->steps)
            break;
        w->changes[step] =
            random_change(last, first, first + SHARE, step % 4 ? 8 : SHARE, step + 1, &seed);
        w->changes[step].flags &= ~(uint32_t)CGRT_WRITE_SET_MARK;
        change_model(last, &w->changes[step]);
    }
}

static void write_all(service *s, cgrt_stream *stream, writer *w)
{
    for (; w->done < s->steps; w->done++) {
        // On a busy machine, the writers could otherwise be done before any reader has run.
        while (s->searches < w->done / 2 || (w->done == s->steps / 2 && !s->saver_has_begun))
            sched_yield();
        described_change *d = describe_change(&w->changes[w->done], DIM);
        MUST(cgrt_index_write(s->index, stream, &d->desc, NULL));
        described_change_free(d);
        if (w->done % 50 == 49)
            MUST(cgrt_index_optimize(s->index, stream));
    }
    s->writing--;
}

typedef struct moment {
    unsigned done[WRITERS];
} moment;

static moment now(const service *s)
{
    moment m;
    for (unsigned i = 0; i < WRITERS; i++)
        m.done[i] = s->writers[i].done;
    return m;
}

static bool differ(moment a, moment b)
{
    return memcmp(&a, &b, sizeof a) != 0;
}

// A write is visible a little before it counts as done.
static unsigned last_possible(const service *s, moment after, unsigned number)
{
    return after.done[number] < s->steps ? after.done[number] + 1 : s->steps;
}

// One search for all rows: each one's score, or minus infinity if it is no hit.
static void search_all_rows(const service *s, cgrt_index *index, cgrt_stream *stream, float *scores)
{
    uint64_t ids[MODEL_ROWS];
    float found[MODEL_ROWS];
    uint64_t count = 0;
    MUST(cgrt_index_query(index, stream, &s->probe.desc, ids, found, &count));
    MUST(cgrt_stream_synchronize(stream));
    for (uint64_t row = 0; row < MODEL_ROWS; row++)
        scores[row] = -INFINITY;
    for (uint64_t i = 0; i < count; i++) {
        float *score = &scores[row_of_id(ids[i]) % MODEL_ROWS];
        *score = isinf(*score) ? found[i] : NAN;
    }
}

static bool has_scores(const float *wanted, unsigned number, const float *scores)
{
    for (uint64_t row = (uint64_t)number * SHARE; row < (uint64_t)(number + 1) * SHARE; row++)
        if (scores[row] != wanted[row])
            return false;
    return true;
}

static void search_once(service *s, cgrt_stream *stream)
{
    float scores[MODEL_ROWS];
    moment before = now(s);
    search_all_rows(s, s->index, stream, scores);
    moment after = now(s);
    for (unsigned i = 0; i < WRITERS; i++) {
        bool found = false;
        for (unsigned step = before.done[i]; step <= last_possible(s, after, i) && !found; step++)
            found = has_scores(s->writers[i].scores[step], i, scores);
        s->faults += !found;
    }
    s->overlapped_searches += differ(before, after);
    s->searches++;
}

// Whether the rows' vectors in the other spaces, and their attributes, are also this state's.
static bool has_state(cgrt_index *index, cgrt_stream *stream, const model *state, unsigned number)
{
    uint64_t bytes = 0;
    void *file = save_to_memory(index, stream, &bytes);
    const cgrt_load_desc desc = load_desc_of(file, bytes);
    cgrt_index *own = NULL;
    MUST(cgrt_index_load_from(stream, &desc, NULL, &own));
    for (unsigned other = 0; other < WRITERS; other++) {
        change c = change_of(CGRT_WRITE_REMOVE, (uint64_t)other * SHARE,
                             other == number ? 0 : SHARE, 1, 1);
        c.flags = CGRT_WRITE_IGNORE_MISSING;
        described_change *d = describe_change(&c, DIM);
        MUST(cgrt_index_write(own, stream, &d->desc, NULL));
        described_change_free(d);
    }
    bool same = index_is(state, own, stream);
    cgrt_index_destroy(own);
    free(file);
    return same;
}

static bool await_a_write(uint64_t done, uint64_t total, void *argument)
{
    (void)done;
    (void)total;
    service *s = argument;
    const moment before = now(s);
    s->saver_has_begun = true;
    while (s->writing && !differ(before, now(s)))
        sched_yield();
    return true;
}

static void save_once(service *s, cgrt_stream *stream)
{
    uint64_t bytes = 0;
    void *file = test_alloc(LARGEST_FILE, 1);
    const cgrt_save_desc save = {sizeof save, .memory = file, .capacity = LARGEST_FILE,
                                 .progress = await_a_write, .user_data = s};
    moment before = now(s);
    MUST(cgrt_index_save_to(s->index, stream, &save, &bytes));
    moment after = now(s);
    const cgrt_load_desc desc = load_desc_of(file, bytes);
    cgrt_index *saved = NULL;
    MUST(cgrt_index_load_from(stream, &desc, NULL, &saved));
    float scores[MODEL_ROWS];
    search_all_rows(s, saved, stream, scores);
    for (unsigned i = 0; i < WRITERS; i++) {
        bool found = false;
        writer *w = &s->writers[i];
        for (;; change_model(&w->saved, &w->changes[w->saved_steps++])) {
            found = w->saved_steps >= before.done[i] &&
                    has_scores(w->scores[w->saved_steps], i, scores) &&
                    has_state(saved, stream, &w->saved, i);
            if (found || w->saved_steps >= last_possible(s, after, i))
                break;
        }
        s->faults += !found;
    }
    cgrt_index_destroy(saved);
    free(file);
    s->overlapped_saves += differ(before, after);
}

static void *serve(void *argument)
{
    service *s = argument;
    unsigned number = s->next_role++;
    cgrt_stream *stream = role_stream(s->r, number % CGRT_ROLE_COUNT);
    if (number < WRITERS)
        write_all(s, stream, &s->writers[number]);
    while (number >= WRITERS && s->writing)
        (number < WRITERS + SEARCHERS ? search_once : save_once)(s, stream);
    cgrt_stream_destroy(stream);
    return NULL;
}

static void run(rig *r)
{
    model last = three_space_model(r, DIM, CGRT_PLACEMENT_DEVICE);
    service s = {r, last.index, .steps = is_quick() ? 100 : 500, .writing = WRITERS};
    question_init_probe(&s.probe, &last, MODEL_ROWS);
    for (unsigned i = 0; i < WRITERS; i++)
        plan_changes(&s, i, &last);
    pthread_t threads[WRITERS + SEARCHERS + 1];
    for (size_t i = 0; i < COUNT(threads); i++)
        MUST_SYSTEM(pthread_create(&threads[i], NULL, serve, &s) == 0);
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    ok(!s.faults && s.overlapped_searches && s.overlapped_saves,
       "%u searches and %u saves that overlap the writes of three threads each see one moment",
       s.overlapped_searches, s.overlapped_saves);
    for (size_t i = 0; i < WRITERS; i++) {
        free(s.writers[i].changes);
        free(s.writers[i].scores);
        model_free(&s.writers[i].saved);
    }
    ok(index_matches(&last, s.index, r->stream), "and every write is there at the end");
    question_free(&s.probe);
    model_free(&last);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
