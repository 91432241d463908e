#include "stream/stream.h"
#include "support/driver.h"
#include "support/matrix.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

static _Atomic uint64_t clock_ms;

static uint64_t read_clock(void *unused)
{
    (void)unused;
    return clock_ms * 1000000;
}

static cgrt_power_config with_test_clock(void)
{
    cgrt_power_config config;
    cgrt_power_config_init(&config, sizeof config);
    config.clock = read_clock;
    return config;
}

static cgrt_power_state state_after(const rig *r, uint64_t milliseconds)
{
    cgrt_power_state state = 0;
    clock_ms += milliseconds;
    MUST(cgrt_power_consider_transition(r->context, &state));
    return state;
}

// With no call to consider it.
static bool becomes(const rig *r, cgrt_power_state state)
{
    for (int i = 0; i < 10000 && cgrt_power_get_state(r->context) != state; i++)
        usleep(1000);
    return cgrt_power_get_state(r->context) == state;
}

static cgrt_power_metrics metrics_of(const rig *r)
{
    cgrt_power_metrics metrics;
    cgrt_power_metrics_init(&metrics, sizeof metrics);
    MUST(cgrt_power_get_metrics(r->context, &metrics));
    return metrics;
}

static void be_busy(const rig *r, uint64_t milliseconds)
{
    MUST(cgrt_power_kernel_start(r->context));
    clock_ms += milliseconds;
    MUST(cgrt_power_kernel_end(r->context));
}

static void test_config(const rig *r)
{
    cgrt_power_config config = with_test_clock();
    ok(config.idle_threshold_ms == 50 && config.min_active_ms == 10 &&
           config.efficiency_target == 0.85 && !config.sleep_threshold_ms,
       "the defaults");
#define REFUSES(change, text)              \
    (config = with_test_clock(), (change), \
     is_invalid(cgrt_power_configure(r->context, &config), text))
    ok(REFUSES(config.efficiency_target = 1.01, "0 to 1") &&
           REFUSES(config.efficiency_target = NAN, "0 to 1") &&
           REFUSES(config.idle_threshold_ms = 0, "at least 1") &&
           REFUSES(config.sleep_threshold_ms = 50, "above") &&
           REFUSES(config.throttled_fraction = 1, "below 1"),
       "bad settings are refused");
    ok(is_invalid(cgrt_power_kernel_end(r->context), "no kernel") &&
           is_invalid(cgrt_power_transition(r->context, 4), "state is 4"),
       "so are an end with no start, and an unknown state");
}

static void test_timing(const rig *r)
{
    cgrt_power_config config = with_test_clock();
    MUST(cgrt_power_configure(r->context, &config));
    ok(state_after(r, 100) == CGRT_POWER_IDLE, "a context starts Idle");
    MUST(cgrt_power_kernel_start(r->context));
    be_busy(r, 50);
    ok(state_after(r, 400) == CGRT_POWER_ACTIVE &&
           fails_with(cgrt_power_transition(r->context, CGRT_POWER_SLEEP), CGRT_ERROR_WOULD_BLOCK,
                      "running"),
       "it is Active while any kernel runs");
    MUST(cgrt_power_kernel_end(r->context));
    ok(state_after(r, 49) == CGRT_POWER_ACTIVE, "and until the threshold");
    clock_ms += 1;
    ok(becomes(r, CGRT_POWER_IDLE) && state_after(r, 9900) == CGRT_POWER_IDLE,
       "then Idle by itself, and never Sleep by default");

    MUST(cgrt_power_transition(r->context, CGRT_POWER_THROTTLED));
    be_busy(r, 1000);
    ok(state_after(r, 1000) == CGRT_POWER_THROTTLED, "Throttled is kept, busy or not");
    MUST(cgrt_power_transition(r->context, CGRT_POWER_IDLE));
    cgrt_power_metrics got = metrics_of(r);
    ok(got.seconds[CGRT_POWER_ACTIVE] == 0.5 && got.seconds[CGRT_POWER_THROTTLED] == 2 &&
           got.seconds[CGRT_POWER_IDLE] == 10 && got.busy_seconds == 0.45 &&
           fabs(got.efficiency - 0.9) < 1e-12 && got.meets_target && got.transitions == 4,
       "the metrics add up");
    ok(got.has_energy ? r->gpu && got.watts > 1 && got.joules > 0
                      : isnan(got.watts) && isnan(got.joules),
       "watts and joules are %s", got.has_energy ? "read" : "marked unavailable");

    config.min_active_ms = 80;
    config.sleep_threshold_ms = 200;
    MUST(cgrt_power_configure(r->context, &config));
    be_busy(r, 1);
    ok(state_after(r, 78) == CGRT_POWER_ACTIVE && !metrics_of(r).meets_target &&
           state_after(r, 1) == CGRT_POWER_IDLE,
       "Active lasts for its least time");
    MUST(cgrt_pool_free(r->pool, NULL, take(r->pool, NULL, 8 * MIB)));
    ok(state_after(r, 100) == CGRT_POWER_IDLE && pool_stats(r->pool).reserved_bytes > 0,
       "Idle keeps the pools");
    clock_ms += 100;
    bool slept = becomes(r, CGRT_POWER_SLEEP);
    for (int i = 0; i < 10000 && pool_stats(r->pool).reserved_bytes; i++)
        usleep(1000);
    ok(slept && pool_stats(r->pool).reserved_bytes == 0,
       "Sleep comes after its own threshold, and trims them");
    be_busy(r, 1);
    ok(cgrt_power_get_state(r->context) == CGRT_POWER_ACTIVE, "new work wakes it");
}

static void score(cgrt_stream *stream, const matrix *rows, const matrix *scores)
{
    cgrt_similarity_desc desc;
    cgrt_similarity_desc_init(&desc, sizeof desc);
    desc.query_count = desc.corpus_count = rows->rows;
    desc.dim = rows->columns;
    MUST(cgrt_similarity_compute(stream, &desc, rows->device, NULL, rows->device, NULL,
                                 scores->device));
}

static void test_library_kernels(const rig *r, cgrt_power_state state, bool borrowed)
{
    matrix rows = matrix_random(r, 20, 64, PACKED, 1, 0, 1);
    matrix scores = matrix_new(r, 20, 20, PACKED);
    cgrt_stream *stream = borrowed ? borrow(r, NULL) : role_stream(r, CGRT_ROLE_EMBEDDING);
    void *native = borrowed ? cgrt_stream_get_native(stream) : NULL;
    cgrt_power_config config = with_test_clock();
    MUST(cgrt_power_configure(r->context, &config));
    MUST(cgrt_power_transition(r->context, state));
    // Loading a kernel or growing a pool later might wait for the closed gate.
    score(stream, &rows, &scores);
    MUST(cgrt_stream_synchronize(stream));

    gate g;
    gate_close(&g, stream);
    MUST(cgrt_memory_fill32_async(stream, rows.device, 0x3F800000, (uint64_t)2 * 64));
    score(stream, &rows, &scores);
    MUST(cgrt_memory_copy_async(stream, scores.device + 2, scores.device + 1, sizeof(float)));
    MUST(cgrt_stream_wait_stream(r->stream, stream));
    bool same_handle = !borrowed || native == cgrt_stream_get_native(stream);
    cgrt_stream_destroy(stream);
    usleep(5000);
    bool running = state_after(r, 1000) == state &&
                   fails_with(cgrt_power_transition(r->context, CGRT_POWER_IDLE),
                              CGRT_ERROR_WOULD_BLOCK, "running");
    ok(gate_open(&g) && running,
       "%s, on a %s stream: a kernel runs until the device has finished it",
       cgrt_power_state_get_name(state), borrowed ? "borrowed" : "role");
    ok(matrix_pull(&scores) && scores.host[2] > 0.9999F && same_handle,
       "it keeps its place in the stream");
    MUST(cgrt_context_check_last_error_sync(r->context));
    MUST(cgrt_power_configure(r->context, NULL));
    score(r->stream, &rows, &scores);
    ok(becomes(r, CGRT_POWER_IDLE) && metrics_of(r).transitions >= 2,
       "its end is noticed with nobody waiting");
    delay(r->stream, 5000);
    MUST(cgrt_stream_synchronize(r->stream));
    matrix_free(&rows);
    matrix_free(&scores);
}

// Only a stream that is throttled has a second queue, so this shows where the kernel went.
static void test_throttled_queue(const rig *plain)
{
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = cgrt_context_get_backend(plain->context);
    config.worker_threads = 8;
    rig r = *plain;
    MUST(cgrt_context_create(&config, &r.context));
    r.stream = role_stream(&r, CGRT_ROLE_GENERAL);
    r.pool = pool_from(&r, pool_config(CGRT_MEMORY_DEVICE, 64 * MIB));
    matrix rows = matrix_random(&r, 20, 64, PACKED, 1, 0, 1);
    matrix scores = matrix_new(&r, 20, 20, PACKED);
    score(r.stream, &rows, &scores);
    const bool was_whole = !r.stream->throttled_queue;
    MUST(cgrt_power_transition(r.context, CGRT_POWER_THROTTLED));
    score(r.stream, &rows, &scores);
    const uint64_t sms = r.context->streams->throttled.sm_count;
    ok(was_whole && r.stream->throttled_queue && sms > 0 && sms < r.stream->sm_count,
       "a throttled kernel runs in a partition, of %d", (int)sms);
    cgrt_power_config power;
    cgrt_power_config_init(&power, sizeof power);
    power.throttled_fraction = 0.75;
    MUST(cgrt_stream_synchronize(r.stream));
    MUST(cgrt_power_configure(r.context, &power));
    MUST(cgrt_power_transition(r.context, CGRT_POWER_THROTTLED));
    ok(!r.stream->throttled_queue && r.context->streams->throttled.sm_count > sms,
       "configuring another share replaces that partition");
    matrix_free(&rows);
    matrix_free(&scores);
    cgrt_pool_destroy(r.pool);
    cgrt_stream_destroy(r.stream);
    cgrt_context_destroy(r.context);
}

// Acts out a thread that is descheduled as it reads the clock, while another runs a kernel.
// A clock may not call the library, but these two calls take no lock.
static _Thread_local enum { NO_PAUSE, PAUSE_BEFORE_READING, PAUSE_AFTER_READING } next_pause;

static uint64_t read_clock_and_pause(void *r)
{
    const uint64_t early = read_clock(NULL);
    const bool is_stale = next_pause == PAUSE_AFTER_READING;
    if (next_pause != NO_PAUSE) {
        next_pause = NO_PAUSE;
        be_busy(r, 100);
    }
    return is_stale ? early : read_clock(NULL);
}

static void test_paused_thread(rig *r)
{
    cgrt_power_config config = with_test_clock();
    config.clock = read_clock_and_pause;
    config.clock_data = r;
    MUST(cgrt_power_configure(r->context, &config));
    MUST(cgrt_power_kernel_start(r->context));
    next_pause = PAUSE_AFTER_READING;
    MUST(cgrt_power_kernel_end(r->context));
    ok(metrics_of(r).busy_seconds == 0.1 && state_after(r, 0) == CGRT_POWER_ACTIVE,
       "a thread that pauses as it ends a kernel loses none of another's busy time");
    be_busy(r, 1);
    next_pause = PAUSE_BEFORE_READING;
    ok(state_after(r, 0) == CGRT_POWER_ACTIVE && next_pause == NO_PAUSE,
       "one that pauses as it considers the state does not take that time for quiet");
}

static void *report_kernels(void *argument)
{
    for (int i = 0; i < 20000; i++)
        be_busy(argument, i % 100 == 0);
    return NULL;
}

static void test_threads(rig *r)
{
    cgrt_power_config config = with_test_clock();
    MUST(cgrt_power_configure(r->context, &config));
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT(threads); i++)
        if (pthread_create(&threads[i], NULL, report_kernels, r) != 0)
            abort();
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    ok(metrics_of(r).busy_seconds == 0.8 && state_after(r, 50) == CGRT_POWER_IDLE,
       "starts and ends from many threads balance");
}

static void run(rig *r)
{
    test_config(r);
    test_timing(r);
    for (unsigned i = 0; i < 4; i++)
        test_library_kernels(r, i / 2 ? CGRT_POWER_THROTTLED : CGRT_POWER_ACTIVE, i % 2);
    test_throttled_queue(r);
    test_paused_thread(r);
    test_threads(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
