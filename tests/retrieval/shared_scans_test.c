// Concurrent searches share scans, and each still gets its own answer. The backend's search is
// wrapped, to see how many queries each scan had, and to hold one back or fail it.
#include "backend/call.h"
#include "support/trial.h"

#include <math.h>
#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

enum { THREADS = 12, MOST_K = 200, MOST_QUERIES = 3, SESSION = 0 };

static const cg_backend_ops *real_ops;
static atomic_uint scans;
static atomic_uint largest_scan;
static atomic_bool holds_next;
static atomic_bool refuses_batches;
static sem_t held;
static sem_t let_go;

static cgrt_error *watched_search(cg_queue *queue, cgrt_kernel_path path, const cg_search *job,
                                  cg_scratch *scratch)
{
    if (atomic_exchange(&holds_next, false)) {
        sem_post(&held);
        sem_wait(&let_go);
    }
    if (refuses_batches && (job->scoring.query_count > 1 || job->k == 2))
        return cg_error(CGRT_ERROR_OUT_OF_MEMORY, "the test refuses this scan");
    scans++;
    if (job->scoring.query_count > largest_scan)
        largest_scan = job->scoring.query_count;
    return real_ops->index.search(queue, path, job, scratch);
}

typedef struct call {
    trial t;
    uint64_t ids[MOST_QUERIES * MOST_K];
    float scores[MOST_QUERIES * MOST_K];
    uint64_t counts[MOST_QUERIES];
    cgrt_error *error;
    bool unwanted;
    sem_t done;
} call;

static void end_call(cgrt_error *error, void *user_data)
{
    call *c = user_data;
    c->error = error;
    sem_post(&c->done);
}

static bool is_wanted(uint64_t done, uint64_t total, void *user_data)
{
    return done < total && !((call *)user_data)->unwanted;
}

static void draw_call(model *m, call *c, uint64_t queries, uint64_t k, uint64_t spaces)
{
    *c = (call){0};
    question_init(&c->t.q, queries, k);
    for (uint64_t space = 0; space < spaces; space++)
        question_add_space(&c->t.q, m, space, 1, 2);
    sem_init(&c->done, 0, 0);
}

static void queue_call(const model *m, call *c)
{
    c->t.q.desc.on_done = end_call;
    c->t.q.desc.progress = is_wanted;
    c->t.q.desc.user_data = c;
    MUST(cgrt_index_query(m->index, m->r->stream, &c->t.q.desc, c->ids, c->scores, c->counts));
}

// Frees the call.
static bool is_answered(const model *m, call *c)
{
    const uint64_t k = c->t.q.desc.k;
    bool right = !c->error;
    MUST(c->error);
    for (uint64_t i = 0; right && i < c->t.q.desc.query_count; i++)
        right = hits_are_right(m, &c->t.q, i, c->ids + i * k, c->scores + i * k, c->counts[i]);
    trial_free(&c->t);
    return right;
}

// Keeps the calls' lane busy. On a GPU that takes two scans.
typedef struct blockade {
    call calls[2];
    unsigned count;
} blockade;

static blockade *hold_scans(model *m, uint64_t spaces, cgrt_combination combination)
{
    blockade *b = test_alloc(1, sizeof *b);
    b->count = m->r->gpu ? 2 : 1;
    // After a larger round, the second scan would not start until as many calls had come.
    draw_call(m, b->calls, 1, 1, spaces);
    b->calls->t.q.desc.combination = combination;
    queue_call(m, b->calls);
    sem_wait(&b->calls->done);
    MUST(b->calls->error);
    trial_free(&b->calls->t);
    for (call *c = b->calls; c < b->calls + b->count; c++) {
        draw_call(m, c, 1, 1, spaces);
        c->t.q.desc.combination = combination;
        holds_next = true;
        queue_call(m, c);
        sem_wait(&held);
    }
    scans = largest_scan = 0;
    return b;
}

static void let_scans_go(blockade *b)
{
    for (unsigned i = 0; i < b->count; i++)
        sem_post(&let_go);
    for (call *c = b->calls; c < b->calls + b->count; c++) {
        sem_wait(&c->done);
        MUST(c->error);
        trial_free(&c->t);
    }
    scans -= b->count;
    free(b);
}

// Queues the calls while their lane is busy, and returns when all are done.
static void run_behind_a_scan(model *m, call *calls, uint64_t count)
{
    blockade *b = hold_scans(m, calls->t.q.desc.space_count, calls->t.q.desc.combination);
    for (uint64_t i = 0; i < count; i++)
        queue_call(m, &calls[i]);
    let_scans_go(b);
    for (uint64_t i = 0; i < count; i++)
        sem_wait(&calls[i].done);
}

static void test_one_round(model *m, uint64_t spaces, cgrt_combination combination)
{
    enum { CALLS = 40 };
    call *calls = test_alloc(CALLS, sizeof *calls);
    uint64_t sessions[CALLS];
    for (uint64_t i = 0; i < CALLS; i++) {
        draw_call(m, &calls[i], 1, 1 + i % 30, spaces);
        question *q = &calls[i].t.q;
        q->desc.combination = combination;
        sessions[i] = i % 10;
        if (i % 4)
            question_add_condition(q, SESSION, i % 4 == 1 ? CGRT_NOT_EQUAL : CGRT_EQUAL,
                                   sessions[i]);
        q->desc.flags = i % 5 ? 0 : CGRT_QUERY_THRESHOLD;
        q->desc.threshold = combination == CGRT_COMBINE_RANKS
                                ? 0.02F
                                : (float)retrieval_score(m, q, 0, below(m, m->rows));
    }
    calls[7].t.q.asked[0].values[0] = NAN;
    run_behind_a_scan(m, calls, CALLS);
    ok(scans == 1 && largest_scan == CALLS, "combination %u of %u spaces: %d calls are one scan",
       combination, (unsigned)spaces, CALLS);
    bool right = !calls[7].error && !calls[7].counts[0] && isnan(calls[7].scores[7]);
    trial_free(&calls[7].t);
    for (uint64_t i = 0; i < CALLS; i++)
        right &= i == 7 || is_answered(m, &calls[i]);
    ok(right, "each has its own k, threshold and filter, and a NaN spoils only its own answer");
    free(calls);
}

static void test_failures(model *m)
{
    call *calls = test_alloc(4, sizeof *calls);
    for (uint64_t i = 0; i < 4; i++)
        draw_call(m, &calls[i], 1, 1 + i, 1);
    calls[2].unwanted = true;
    refuses_batches = true;
    run_behind_a_scan(m, calls, 4);
    refuses_batches = false;
    ok(fails_with(calls[2].error, CGRT_ERROR_CANCELLED, "progress hook") && scans == 2,
       "a queued search that is no longer wanted never runs");
    const bool right =
        fails_with(calls[1].error, CGRT_ERROR_OUT_OF_MEMORY, "cgrt_index_query: the test");
    ok(right && is_answered(m, &calls[0]) && is_answered(m, &calls[3]),
       "when a shared scan fails, only a call that fails alone gets an error");
    trial_free(&calls[1].t);
    trial_free(&calls[2].t);
    free(calls);
}

static void test_costly_call(model *m)
{
    call *calls = test_alloc(2, sizeof *calls);
    draw_call(m, &calls[0], 1, MOST_K, 1);
    draw_call(m, &calls[1], 1, 5, 1);
    holds_next = true;
    queue_call(m, &calls[0]);
    sem_wait(&held);
    queue_call(m, &calls[1]);
    sem_wait(&calls[1].done);
    sem_post(&let_go);
    sem_wait(&calls[0].done);
    ok(is_answered(m, &calls[0]) && is_answered(m, &calls[1]),
       "a cheap search does not wait for one with a large k");
    free(calls);
}

static void read_first_id(void *user_data)
{
    call *c = user_data;
    c->counts[1] = c->ids[0];
}

static void test_stream_order(model *m)
{
    enum { UNTOUCHED = 7 };
    call *c = test_alloc(1, sizeof *c);
    draw_call(m, c, 1, 5, 1);
    c->ids[0] = UNTOUCHED;
    c->t.q.desc.flags |= CGRT_QUERY_WAIT;
    delay(m->r->stream, 50000);
    MUST(cgrt_stream_add_callback(m->r->stream, read_first_id, c));
    c->error = cgrt_index_query(m->index, m->r->stream, &c->t.q.desc, c->ids, c->scores, c->counts);
    ok(c->counts[1] == UNTOUCHED && is_answered(m, c),
       "a search writes its results only after its stream's earlier work");
    free(c);
}

typedef struct caller {
    const model *m;
    call *calls;
    uint64_t count;
    uint64_t own_id;
    bool sees_own_writes;
    pthread_t thread;
} caller;

static void ask_and_wait(const model *m, cgrt_stream *stream, call *c)
{
    c->error = cgrt_index_query(m->index, stream, &c->t.q.desc, c->ids, c->scores, c->counts);
    MUST(cgrt_stream_synchronize(stream));
}

// The callers' own rows are in a session that no other search asks for.
static bool finds_own_row(const caller *own, cgrt_stream *stream, uint64_t turn)
{
    const model *m = own->m;
    const uint64_t session = 100 + own->own_id * 1000 + turn;
    cgrt_space_rows rows[2];
    for (uint64_t i = 0; i < COUNT(rows); i++) {
        cgrt_space_rows_init(&rows[i], sizeof *rows);
        rows[i].space = m->spaces[i].name;
        rows[i].values = m->stored[i].values;
    }
    const cgrt_attribute_values sessions = {sizeof sessions, attribute_names[SESSION], &session};
    cgrt_write_desc write;
    cgrt_write_desc_init(&write, sizeof write);
    write.mode = CGRT_WRITE_UPSERT;
    write.count = write.attribute_count = 1;
    write.ids = &own->own_id;
    write.spaces = rows;
    write.space_count = COUNT(rows);
    write.attributes = &sessions;
    MUST(cgrt_index_write(m->index, stream, &write, NULL));
    call *c = test_alloc(1, sizeof *c);
    question_init_probe(&c->t.q, m, 2);
    question_add_condition(&c->t.q, SESSION, CGRT_EQUAL, session);
    ask_and_wait(m, stream, c);
    MUST(c->error);
    const bool found = c->counts[0] == 1 && c->ids[0] == own->own_id;
    trial_free(&c->t);
    free(c);
    return found;
}

static void *make_calls(void *argument)
{
    caller *own = argument;
    cgrt_stream *stream = own->m->r->stream;
    if (own->own_id % 2)
        MUST(cgrt_stream_create(own->m->r->context, CGRT_ROLE_SIMILARITY, &stream));
    for (uint64_t i = 0; i < own->count; i++) {
        ask_and_wait(own->m, stream, &own->calls[i]);
        own->sees_own_writes &= (i + own->own_id) % 4 || finds_own_row(own, stream, i);
    }
    if (own->own_id % 2)
        cgrt_stream_destroy(stream);
    return NULL;
}

static void test_threads(model *m, uint64_t calls_each)
{
    caller callers[THREADS];
    for (uint64_t i = 0; i < THREADS; i++) {
        callers[i] = (caller){m, test_alloc(calls_each, sizeof(call)), calls_each, i, true, 0};
        for (call *c = callers[i].calls; c < callers[i].calls + calls_each; c++) {
            draw_call(m, c, PICK(m, 1, 1, 1, MOST_QUERIES), PICK(m, 1, 10, 10, 30, 100, MOST_K), 1);
            trial_add_filters(m, &c->t, below(m, 2));
            question_add_condition(&c->t.q, SESSION, CGRT_LESS, 100);
            c->t.q.desc.flags |= i % 3 ? CGRT_QUERY_TAKE_TURNS : 0;
            c->t.q.desc.flags |= i % 2 ? CGRT_QUERY_HOST_ARRAYS : 0;
        }
    }
    // So that calls surely pile up.
    blockade *b = hold_scans(m, 1, CGRT_COMBINE_AUTO);
    for (caller *each = callers; each < callers + THREADS; each++)
        MUST_SYSTEM(pthread_create(&each->thread, NULL, make_calls, each) == 0);
    usleep(is_quick() ? 1500000 : 500000);
    let_scans_go(b);
    bool right = true;
    bool seen = true;
    for (caller *each = callers; each < callers + THREADS; each++)
        pthread_join(each->thread, NULL);
    for (caller *each = callers; each < callers + THREADS; each++) {
        seen &= each->sees_own_writes;
        for (uint64_t i = 0; i < calls_each; i++)
            right &= is_answered(m, &each->calls[i]);
        free(each->calls);
    }
    ok(largest_scan > MOST_QUERIES, "threads that wait for their answers share scans too");
    ok(right, "with any k and any filters, beside writers, each answer is right");
    ok(seen, "and each thread finds the row that it has just written");
}

static model two_spaces(const rig *r, uint64_t rows, uint64_t dim)
{
    const cgrt_space_config spaces[] = {space_of("place", dim, CGRT_METRIC_L2, CGRT_DTYPE_F16, 0),
                                        space_of("text", 9, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0)};
    model m = model_new(r, spaces, COUNT(spaces), rows, 0, false);
    model_write(&m, 0, rows);
    return m;
}

// Few calls list many numbers, and so most share the scan. Those with groups never do.
static void test_rich_round(const rig *r, cgrt_combination combination)
{
    enum { CALLS = 60 };
    const cgrt_space_config spaces[] = {
        space_of("image", 20, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_OPTIONAL),
        space_of("text", 9, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0)};
    model m = model_new(r, spaces, COUNT(spaces), 900, 0, false);
    model_add_attribute(&m);
    model_add_attribute(&m);
    model_redraw(&m, 0, m.rows);
    model_write(&m, 0, m.rows);
    call *calls = test_alloc(CALLS, sizeof *calls);
    for (uint64_t i = 0; i < CALLS; i++) {
        draw_call(&m, &calls[i], 1 + i % 2, 1 + i % 12, combination == CGRT_COMBINE_AUTO ? 1 : 2);
        trial_add_filters(&m, &calls[i].t, i % 3);
        calls[i].t.q.desc.combination = combination;
        calls[i].t.q.desc.group_by = i % 10 ? NULL : "balance";
    }
    run_behind_a_scan(&m, calls, CALLS);
    bool right = largest_scan > CALLS / 2;
    for (uint64_t i = 0; i < CALLS; i++)
        right &= is_answered(&m, &calls[i]);
    ok(right, "combination %u: calls keep their expressions, groups and optional spaces in a round",
       combination);
    free(calls);
    model_free(&m);
}

static void run(rig *r)
{
    cg_backend_ops watched = *(real_ops = r->context->backend->ops);
    watched.index.search = watched_search;
    rig own = *r;
    own.context = context_like(r);
    own.context->backend->ops = &watched;
    own.stream = role_stream(&own, CGRT_ROLE_SIMILARITY);
    model m = two_spaces(&own, 3000, 40);
    test_one_round(&m, 1, CGRT_COMBINE_AUTO);
    test_one_round(&m, 2, CGRT_COMBINE_SUM);
    test_one_round(&m, 2, CGRT_COMBINE_RANKS);
    test_failures(&m);
    test_costly_call(&m);
    test_stream_order(&m);
    if (r->gpu)
        test_threads(&m, 40);
    model_free(&m);
    const cgrt_space_config with_terms[] = {
        space_of("text", 8, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, 0),
        space_of("terms", 900, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_SPARSE)};
    m = model_new(&own, with_terms, COUNT(with_terms), 3000, 3, false);
    model_write(&m, 0, m.rows);
    test_one_round(&m, 2, CGRT_COMBINE_SUM);
    test_one_round(&m, 2, CGRT_COMBINE_RANKS);
    model_free(&m);
    for (cgrt_combination each = CGRT_COMBINE_AUTO; each <= CGRT_COMBINE_RANKS; each++)
        test_rich_round(&own, each);
    // The CPU shares only scans that need all its threads.
    m = two_spaces(&own, r->gpu ? 70000 : 8300, r->gpu ? 200 : 4096);
    test_threads(&m, is_quick() ? 3 : 8);
    model_free(&m);
    cgrt_stream_destroy(own.stream);
    cgrt_context_destroy(own.context);
}

int main(void)
{
    sem_init(&held, 0, 0);
    sem_init(&let_go, 0, 0);
    for_each_backend(run);
    return tap_done();
}
