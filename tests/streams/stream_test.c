#include "support/driver.h"

#include <string.h>

static bool is_done(cgrt_stream *stream)
{
    bool done = false;
    MUST(cgrt_stream_query(stream, &done));
    return done;
}

static void test_roles(const rig *r)
{
    static const int32_t levels[CGRT_ROLE_COUNT] = {-1, -1, -1, 0, 0, 0, 0, 1};
    void *natives[CGRT_ROLE_COUNT];
    int32_t priorities[CGRT_ROLE_COUNT];
    bool right = true;
    for (cgrt_role role = 0; role < CGRT_ROLE_COUNT; role++) {
        cgrt_stream *stream = role_stream(r, role);
        natives[role] = cgrt_stream_get_native(stream);
        MUST(cgrt_stream_get_priority(stream, &priorities[role]));
        cgrt_stream_destroy(stream);
        right &= cgrt_role_get_priority(role) == levels[role];
        for (cgrt_role other = 0; other < role; other++)
            right &= natives[other] != natives[role] &&
                     (levels[other] == levels[role] ? priorities[other] == priorities[role]
                                                    : priorities[other] < priorities[role]);
    }
    ok(right, "eight distinct streams have three distinct priorities");
    ok(cgrt_stream_get_native(r->stream) == natives[CGRT_ROLE_SIMILARITY] &&
           strcmp(cgrt_role_get_name(CGRT_ROLE_TRANSFER_H2D), "TransferH2D") == 0,
       "a role keeps its name and native handle");
    cgrt_stream *ninth = NULL;
    ok(is_invalid(cgrt_stream_get(r->context, CGRT_ROLE_COUNT, &ninth), "0 to 7") && !ninth,
       "there is no ninth role");
}

static void test_created(const rig *r)
{
    cgrt_stream *made = NULL;
    int32_t priorities[2];
    ok(is_invalid(cgrt_stream_create(r->context, CGRT_ROLE_COUNT, &made), "0 to 7"),
       "a new stream needs a role");
    MUST(cgrt_stream_create(r->context, CGRT_ROLE_SIMILARITY, &made));
    MUST(cgrt_stream_get_priority(made, &priorities[0]));
    MUST(cgrt_stream_get_priority(r->stream, &priorities[1]));
    cgrt_pool *pinned = pool_from(r, pool_config(CGRT_MEMORY_PINNED, MIB));
    char *block = take(pinned, NULL, 4096);
    gate g;
    gate_close(&g, r->stream);
    MUST(cgrt_memory_fill(made, block, 1, 4096));
    ok(gate_open(&g) && block[4095] == 1 && priorities[0] == priorities[1],
       "it runs beside its role's stream, at the same priority");
    delay(made, 20000);
    MUST(cgrt_memory_fill_async(made, block, 2, 4096));
    cgrt_stream_destroy(made);
    ok(block[4095] == 2, "destroying it waits for its work");
    MUST(cgrt_pool_free(pinned, NULL, block));
    cgrt_pool_destroy(pinned);
}

static void test_waiting(const rig *r, bool through_event)
{
    cgrt_stream *other = role_stream(r, CGRT_ROLE_GENERAL);
    void *block = take(r->pool, NULL, 4096);
    MUST(cgrt_memory_fill(other, block, 0, 4096));
    cgrt_event *event = NULL;
    MUST(cgrt_event_create(r->context, 0, &event));
    gate g;
    gate_close(&g, other);
    MUST(cgrt_memory_fill_async(other, block, 1, 4096));
    MUST(cgrt_event_record(event, other));
    MUST(through_event ? cgrt_stream_wait_event(r->stream, event)
                       : cgrt_stream_wait_stream(r->stream, other));
    MUST(cgrt_memory_fill_async(r->stream, block, 2, 4096));
    bool event_done = true;
    MUST(cgrt_event_query(event, &event_done));
    cgrt_event_destroy(event);
    bool pending = !event_done && !is_done(r->stream) && !is_done(other);
    ok(gate_open(&g) && pending, "calls return while the work is pending");
    MUST(cgrt_context_synchronize(r->context));
    ok(is_done(r->stream) && is_done(other) && holds_byte(other, block, 2, 4096),
       "waiting for %s orders the work", through_event ? "an event" : "a stream");
    MUST(cgrt_pool_free(r->pool, NULL, block));
    cgrt_stream_destroy(other);
}

static void test_elapsed(const rig *r)
{
    cgrt_event *events[3];
    double milliseconds = -1;
    for (int i = 0; i < 3; i++)
        MUST(cgrt_event_create(r->context, i < 2 ? CGRT_EVENT_TIMING : 0, &events[i]));
    MUST(cgrt_event_synchronize(events[0]));
    ok(is_invalid(cgrt_event_get_elapsed(events[0], events[1], &milliseconds), "never recorded"),
       "an event that was never recorded has no time");
    gate g;
    gate_close(&g, r->stream);
    MUST(cgrt_event_record(events[0], r->stream));
    delay(r->stream, 5000);
    MUST(cgrt_event_record(events[1], r->stream));
    ok(fails_with(cgrt_event_get_elapsed(events[0], events[1], &milliseconds),
                  CGRT_ERROR_WOULD_BLOCK, "yet") &&
           milliseconds == -1,
       "nor has a pending one");
    gate_open(&g);
    MUST(cgrt_event_synchronize(events[1]));
    MUST(cgrt_event_get_elapsed(events[0], events[1], &milliseconds));
    ok(milliseconds >= 4.9 && cgrt_event_get_native(events[0]),
       "the elapsed time covers the work between");
    ok(is_invalid(cgrt_event_get_elapsed(events[0], events[2], &milliseconds), "CGRT_EVENT_TIMING"),
       "timing must be asked for");
    for (int i = 0; i < 3; i++)
        cgrt_event_destroy(events[i]);
}

static void test_borrowing(const rig *r)
{
    static const char *const names[] = {"the null stream", "the per-thread stream",
                                        "a caller's stream", "a role's own stream"};
    foreign_stream foreign = foreign_stream_create(r);
    void *natives[] = {NULL, (void *)2, foreign.native, cgrt_stream_get_native(r->stream)};
    for (size_t i = 0; i < COUNT(natives); i++) {
        cgrt_stream *stream = borrow(r, natives[i]);
        void *block = take(r->pool, stream, 1000);
        MUST(cgrt_memory_fill_async(stream, block, (uint8_t)(i + 1), 1000));
        MUST(cgrt_stream_wait_stream(r->stream, stream));
        ok(holds_byte(r->stream, block, (uint8_t)(i + 1), 1000) &&
               (i < 2 || cgrt_stream_get_native(stream) == natives[i]),
           "%s can be borrowed", names[i]);
        MUST(cgrt_pool_free(r->pool, stream, block));
        cgrt_stream_destroy(stream);
    }
    foreign_stream_destroy(&foreign);
}

static void *use_from_thread(void *argument)
{
    const rig *r = argument;
    void *block = take(r->pool, r->stream, 3 * MIB);
    MUST(cgrt_memory_fill_async(r->stream, block, 9, 3 * MIB));
    return block;
}

static void test_borrowing_a_role(const rig *r)
{
    cgrt_stream *borrowed = borrow(r, cgrt_stream_get_native(r->stream));
    ok(borrowed == r->stream, "borrowing a role's native stream gives the role's own");
    cgrt_stream_destroy(borrowed);
}

static void run(rig *r)
{
    test_roles(r);
    test_created(r);
    test_waiting(r, false);
    test_waiting(r, true);
    test_elapsed(r);
    test_borrowing(r);
    pthread_t thread;
    void *block = NULL;
    ok(pthread_create(&thread, NULL, use_from_thread, r) == 0 &&
           pthread_join(thread, &block) == 0 && holds_byte(r->stream, block, 9, 3 * MIB),
       "a new thread needs no set-up");
    MUST(cgrt_pool_free(r->pool, r->stream, block));
    test_borrowing_a_role(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
