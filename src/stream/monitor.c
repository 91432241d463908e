// The thread that notices when kernels finish and when a context has been quiet for long enough.
// A callback in the stream would be exact, but would stall the device after every kernel.
#include "stream/power.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { POLL_NS = 200000, DOZE_NS = 10000000, UNTIL_WOKEN = -1, POLLS_BEFORE_DOZING = 250 };

// A futex, since the semaphores of glibc 2.28 time their waits by a clock that can be set back.
static void wake(cg_power *power)
{
    power->is_woken = true;
    syscall(SYS_futex, &power->is_woken, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

void cg_monitor_wake(cg_power *power)
{
    if (power->monitor_waiting && atomic_exchange(&power->monitor_waiting, false))
        wake(power);
}

static void pause_for(cg_power *power, long nanoseconds)
{
    const struct timespec pause = {0, nanoseconds};
    syscall(SYS_futex, &power->is_woken, FUTEX_WAIT_PRIVATE, false,
            nanoseconds == UNTIL_WOKEN ? NULL : &pause, NULL, 0);
    atomic_exchange(&power->is_woken, false);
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
        pause_for(power, UNTIL_WOKEN);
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
    wake(power);
    pthread_join(power->monitor, NULL);
    power->monitored = false;
}
