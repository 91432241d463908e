// The thread that notices when kernels finish and when a context has been quiet for long enough.
// A callback in the stream would be exact, but would stall the device after every kernel.
#include "stream/power.h"

#include <time.h>

enum { POLL_NS = 200000, DOZE_NS = 10000000, POLLS_BEFORE_DOZING = 250 };

void cg_monitor_wake(cg_power *power)
{
    if (power->monitor_waiting && atomic_exchange(&power->monitor_waiting, false))
        sem_post(&power->wake_up);
}

static void pause_for(cg_power *power, long nanoseconds)
{
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += (deadline.tv_nsec + nanoseconds) / 1000000000;
    deadline.tv_nsec = (deadline.tv_nsec + nanoseconds) % 1000000000;
    sem_clockwait(&power->wake_up, CLOCK_MONOTONIC, &deadline);
}

// Waking costs a launch a system call, so this is only for when no kernel has run for a while.
static void doze(cgrt_context *context)
{
    cg_power *power = context->power;
    power->monitor_waiting = true;
    cgrt_power_state state = cgrt_power_get_state(context);
    if (cg_power_is_busy(context))
        power->monitor_waiting = false;
    else if (state == CGRT_POWER_ACTIVE ||
             (state == CGRT_POWER_IDLE && power->config.sleep_threshold_ms))
        pause_for(power, DOZE_NS);
    else
        sem_wait(&power->wake_up);
}

static void *monitor(void *argument)
{
    cgrt_context *context = argument;
    cg_power *power = context->power;
    uint64_t last_seen = 0;
    for (unsigned quiet_polls = 0; !power->stopping;) {
        bool busy = cg_power_is_busy(context);
        quiet_polls = busy || power->busy_word != last_seen ? 0 : quiet_polls + 1;
        last_seen = power->busy_word;
        if (!busy && (context->resting || quiet_polls > POLLS_BEFORE_DOZING))
            doze(context);
        else
            pause_for(power, POLL_NS);
        if (!cg_exit_hold())
            break;
        if (!power->stopping)
            CG_CLEAN_UP(context, cg_power_consider(context));
        cg_exit_release();
    }
    return NULL;
}

cgrt_error *cg_monitor_start(cgrt_context *context)
{
    if (context->backend_kind == CGRT_BACKEND_CUDA)
        cg_watch_exit();
    context->power->stopping = false;
    CG_TRY(cg_thread_start("cgrt-power", monitor, context, &context->power->monitor));
    context->power->monitored = true;
    return NULL;
}

void cg_monitor_stop(cgrt_context *context)
{
    cg_power *power = context->power;
    if (!power || !power->monitored)
        return;
    power->stopping = true;
    sem_post(&power->wake_up);
    pthread_join(power->monitor, NULL);
    power->monitored = false;
}
