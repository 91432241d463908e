#include "stream/power.h"

#include "core/sized.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>

enum { LOW_BITS = 16, LOW_MASK = (1 << LOW_BITS) - 1, MOST_CALLERS_KERNELS = 32768 };
// Any state, where a move names the one that it must come from.
enum { FROM_ANY = CGRT_POWER_STATE_COUNT };

static const cgrt_power_config defaults = {.idle_threshold_ms = 50,
                                           .min_active_ms = 10,
                                           .efficiency_target = 0.85,
                                           .throttled_fraction = CGRT_THROTTLE_AUTO};
static const cg_layout config_layout = {"cgrt_power_config", sizeof defaults, &defaults};
static const cg_layout metrics_layout = {"cgrt_power_metrics", sizeof(cgrt_power_metrics), NULL};

void cgrt_power_config_init(cgrt_power_config *config, uint64_t size)
{
    cg_sized_init(&config_layout, config, size);
}

void cgrt_power_metrics_init(cgrt_power_metrics *metrics, uint64_t size)
{
    cg_sized_init(&metrics_layout, metrics, size);
}

const char *cgrt_power_state_get_name(cgrt_power_state state)
{
    static const char *const names[] = {"Active", "Throttled", "Idle", "Sleep", "Unknown"};
    return names[cg_min(state, CGRT_POWER_STATE_COUNT)];
}

static uint64_t now_us(const cg_power *power)
{
    return ((power->config.clock ? power->config.clock(power->config.clock_data)
                                 : cg_monotonic_ns()) -
            power->epoch_ns) /
           1000;
}

static uint32_t number_in(uint64_t word)
{
    return word & LOW_MASK;
}

// The time wraps after nine years, and a racing thread's may be a little ahead of ours.
static uint64_t time_since(uint64_t word, uint64_t now)
{
    int64_t shifted = (int64_t)((now << LOW_BITS) - (word & ~(uint64_t)LOW_MASK));
    return shifted > 0 ? (uint64_t)shifted >> LOW_BITS : 0;
}

cgrt_power_state cgrt_power_get_state(const cgrt_context *context)
{
    return context ? number_in(context->power->state_word) : CGRT_POWER_IDLE;
}

bool cg_power_is_busy(const cgrt_context *context)
{
    return number_in(context->power->busy_word) > 0;
}

static uint64_t busy_so_far(const cg_power *power, uint64_t now)
{
    uint64_t total = power->busy_us;
    uint64_t word = power->busy_word;
    return total + (number_in(word) ? time_since(word, now) : 0);
}

static bool is_resting(cgrt_power_state state)
{
    return state == CGRT_POWER_IDLE || state == CGRT_POWER_SLEEP;
}

static void move(cgrt_context *context, cgrt_power_state from, cgrt_power_state to)
{
    cg_power *power = context->power;
    uint64_t word = power->state_word;
    uint64_t now = 0;
    do {
        if (number_in(word) == to || (from != FROM_ANY && number_in(word) != from))
            return;
        now = now_us(power);
    } while (!atomic_compare_exchange_weak(&power->state_word, &word, now << LOW_BITS | to));
    power->state_us[number_in(word)] += time_since(word, now);
    power->transitions++;
    if (to == CGRT_POWER_THROTTLED)
        power->throttled_busy_us -= busy_so_far(power, now);
    if (number_in(word) == CGRT_POWER_THROTTLED)
        power->throttled_busy_us += busy_so_far(power, now);
    context->resting = is_resting(cgrt_power_get_state(context));
    cg_monitor_wake(power);
}

void cg_power_wake(cgrt_context *context)
{
    for (cgrt_power_state state = 0; is_resting(state = cgrt_power_get_state(context));)
        move(context, state, CGRT_POWER_ACTIVE);
}

static void rest(cgrt_context *context, cgrt_power_state from, cgrt_power_state to)
{
    move(context, from, to);
    // A kernel that started just now may have seen the state before this.
    if (cg_power_is_busy(context))
        cg_power_wake(context);
    else if (cgrt_power_get_state(context) == CGRT_POWER_SLEEP)
        context->trim_pools(context);
}

void cg_power_launching(cgrt_context *context)
{
    cg_power *power = context->power;
    uint64_t word = power->busy_word;
    while (!atomic_compare_exchange_weak(
        &power->busy_word, &word, number_in(word) ? word + 1 : now_us(power) << LOW_BITS | 1))
        continue;
    cg_power_wake(context);
    cg_monitor_wake(power);
}

// Every end renews the time. Otherwise a kernel that came and went while this thread was paused
// would leave the word as it was, and its time would be lost.
static void end_one(cg_power *power)
{
    uint64_t word = power->busy_word;
    uint64_t now = 0;
    do
        now = now_us(power);
    while (!atomic_compare_exchange_weak(&power->busy_word, &word,
                                         now << LOW_BITS | (number_in(word) - 1)));
    power->busy_us += time_since(word, now);
}

// A stream counts as one kernel in flight, until it has passed its latest.
void cg_power_launched(cgrt_stream *stream)
{
    uint64_t mark = cg_timeline_mark(stream);
    // The monitor must not touch a stream that the caller could begin to capture.
    if (stream->may_capture) {
        pthread_mutex_lock(&stream->lock);
        cg_timeline_fence(stream);
        pthread_mutex_unlock(&stream->lock);
    }
    uint64_t earlier = stream->kernel_mark;
    while (earlier < mark && !atomic_compare_exchange_weak(&stream->kernel_mark, &earlier, mark))
        continue;
    if (earlier)
        end_one(stream->context->power);
}

void cg_power_note_progress(cgrt_stream *stream)
{
    uint64_t mark = stream->kernel_mark;
    if (!mark || stream->reached < mark)
        return;
    cg_power *power = stream->context->power;
    power->ending_kernels++;
    if (atomic_compare_exchange_strong(&stream->kernel_mark, &mark, 0))
        end_one(power);
    power->ending_kernels--;
}

void cg_power_consider(cgrt_context *context)
{
    const cg_power *power = context->power;
    const cgrt_power_config *config = &power->config;
    cg_streams_poll_kernels(context);
    // The time first, so that a pause of this thread cannot count as quiet.
    uint64_t now = now_us(power);
    uint64_t busy = power->busy_word;
    uint64_t state = power->state_word;
    if (number_in(busy))
        return;
    uint64_t quiet_ms = time_since(busy, now) / 1000;
    uint64_t state_ms = time_since(state, now) / 1000;
    // Whatever began the state, such as a transfer, counts as work too.
    if (number_in(state) == CGRT_POWER_ACTIVE &&
        cg_min(quiet_ms, state_ms) >= config->idle_threshold_ms &&
        state_ms >= config->min_active_ms)
        rest(context, CGRT_POWER_ACTIVE, CGRT_POWER_IDLE);
    state = power->state_word;
    if (number_in(state) == CGRT_POWER_IDLE && config->sleep_threshold_ms &&
        quiet_ms >= config->sleep_threshold_ms &&
        time_since(state, now) / 1000 + config->idle_threshold_ms >= config->sleep_threshold_ms)
        rest(context, CGRT_POWER_IDLE, CGRT_POWER_SLEEP);
}

static cgrt_error *restart(cgrt_context *context, const cgrt_power_config *config)
{
    cg_power *power = context->power;
    power->config = *config;
    power->epoch_ns = config->clock ? config->clock(config->clock_data) : cg_monotonic_ns();
    power->state_word = CGRT_POWER_IDLE;
    power->busy_word = power->busy_us = power->throttled_busy_us = power->transitions = 0;
    for (cgrt_power_state state = 0; state < CGRT_POWER_STATE_COUNT; state++)
        power->state_us[state] = 0;
    context->resting = true;
    return cg_monitor_start(context);
}

cgrt_error *cg_power_open(cgrt_context *context)
{
    context->power = calloc(1, sizeof *context->power);
    if (!context->power)
        return cg_error_no_host_memory();
    return restart(context, &defaults);
}

void cg_power_close(cgrt_context *context)
{
    if (!context->power)
        return;
    cg_monitor_stop(context);
    free(context->power);
}

static cgrt_error *refuse_if_busy(cgrt_context *context)
{
    cg_streams_poll_kernels(context);
    while (context->power->ending_kernels)
        sched_yield();
    return cg_power_is_busy(context)
               ? cg_error(CGRT_ERROR_WOULD_BLOCK, "a kernel is still running; synchronise first")
               : NULL;
}

static cgrt_error *configure(cgrt_context *context, const cgrt_power_config *theirs)
{
    cgrt_power_config config;
    CG_TRY(cg_sized_read(&config_layout, theirs, &config));
    if (!(config.efficiency_target >= 0 && config.efficiency_target <= 1))
        return cg_invalid("efficiency_target is %g; it must be from 0 to 1",
                          config.efficiency_target);
    if (config.throttled_fraction != CGRT_THROTTLE_AUTO &&
        !(config.throttled_fraction > 0 && config.throttled_fraction < 1))
        return cg_invalid(
            "throttled_fraction is %g; it must be above 0 and below 1, or CGRT_THROTTLE_AUTO",
            config.throttled_fraction);
    if (!config.idle_threshold_ms ||
        (config.idle_threshold_ms | config.min_active_ms | config.sleep_threshold_ms) > UINT32_MAX)
        return cg_invalid("idle_threshold_ms must be at least 1, and each time below 2^32 ms");
    if (config.sleep_threshold_ms && config.sleep_threshold_ms <= config.idle_threshold_ms)
        return cg_invalid("sleep_threshold_ms is %" PRIu64
                          "; it must be above idle_threshold_ms, or 0 for never",
                          config.sleep_threshold_ms);
    CG_TRY(refuse_if_busy(context));
    cg_monitor_stop(context);
    cg_throttle_discard(context);
    return restart(context, &config);
}

cgrt_error *cgrt_power_configure(cgrt_context *context, const cgrt_power_config *config)
{
    CG_REQUIRE(context);
    CG_RETURN_CALL(context, configure(context, config));
}

cgrt_error *cgrt_power_kernel_start(cgrt_context *context)
{
    CG_REQUIRE(context);
    CG_TRY(cg_result_in(cg_context_check_process(context), __func__));
    if (context->power->callers_kernels++ >= MOST_CALLERS_KERNELS) {
        context->power->callers_kernels--;
        return cg_error_in(
            cg_invalid("%d kernels have started and not ended", MOST_CALLERS_KERNELS), __func__);
    }
    cg_power_launching(context);
    return NULL;
}

cgrt_error *cgrt_power_kernel_end(cgrt_context *context)
{
    CG_REQUIRE(context);
    CG_TRY(cg_result_in(cg_context_check_process(context), __func__));
    unsigned started = context->power->callers_kernels;
    do
        if (!started)
            return cg_error_in(cg_invalid("no kernel was started"), __func__);
    while (!atomic_compare_exchange_weak(&context->power->callers_kernels, &started, started - 1));
    end_one(context->power);
    return NULL;
}

static cgrt_error *transition(cgrt_context *context, cgrt_power_state state)
{
    if (state >= CGRT_POWER_STATE_COUNT)
        return cg_invalid("state is %u; use CGRT_POWER_ACTIVE, _THROTTLED, _IDLE or _SLEEP", state);
    if (state == CGRT_POWER_THROTTLED)
        CG_TRY(cg_throttle_prepare(context));
    if (is_resting(state))
        CG_TRY(refuse_if_busy(context));
    (is_resting(state) ? rest : move)(context, FROM_ANY, state);
    return NULL;
}

cgrt_error *cgrt_power_transition(cgrt_context *context, cgrt_power_state state)
{
    CG_REQUIRE(context);
    CG_RETURN_CALL(context, transition(context, state));
}

static cgrt_error *consider(cgrt_context *context, cgrt_power_state *state)
{
    cg_power_consider(context);
    *state = cgrt_power_get_state(context);
    return NULL;
}

cgrt_error *cgrt_power_consider_transition(cgrt_context *context, cgrt_power_state *state)
{
    CG_REQUIRE(context);
    CG_REQUIRE(state);
    CG_RETURN_CALL(context, consider(context, state));
}

static cgrt_error *get_metrics(cgrt_context *context, cgrt_power_metrics *theirs)
{
    const cg_power *power = context->power;
    cg_streams_poll_kernels(context);
    uint64_t now = now_us(power);
    uint64_t word = power->state_word;
    cgrt_power_metrics metrics = {.transitions = power->transitions, .watts = NAN, .joules = NAN};
    for (cgrt_power_state state = 0; state < CGRT_POWER_STATE_COUNT; state++)
        metrics.seconds[state] = (double)(power->state_us[state] +
                                          (state == number_in(word) ? time_since(word, now) : 0)) /
                                 1e6;
    uint64_t busy_us = (number_in(word) == CGRT_POWER_THROTTLED ? 0 : busy_so_far(power, now)) -
                       power->throttled_busy_us;
    double active = metrics.seconds[CGRT_POWER_ACTIVE];
    metrics.busy_seconds = fmin(fmax((double)(int64_t)busy_us / 1e6, 0), active);
    metrics.efficiency = active > 0 ? metrics.busy_seconds / active : 0;
    metrics.meets_target = metrics.efficiency >= power->config.efficiency_target;
    const cg_backend_ops *ops = cg_ops(context);
    metrics.has_energy =
        ops->read_energy &&
        !cg_log_and_drop(ops->read_energy(context->backend, &metrics.watts, &metrics.joules));
    return cg_sized_write(&metrics_layout, &metrics, theirs);
}

cgrt_error *cgrt_power_get_metrics(cgrt_context *context, cgrt_power_metrics *metrics)
{
    CG_REQUIRE(context);
    CG_REQUIRE(metrics);
    CG_RETURN_CALL(context, get_metrics(context, metrics));
}
