/* Power states. Each context has one; all calls are thread-safe, and the tracking takes no lock. */
#ifndef CGRT_POWER_H
#define CGRT_POWER_H

#include <cgrt/base.h>

CGRT_BEGIN_DECLS

/* No state touches the GPU's clocks or its power limit. A context starts Idle. */
typedef uint32_t cgrt_power_state;
#define CGRT_POWER_ACTIVE 0
/** New kernels run on a smaller partition, until another state is requested. Graphs are exempt. */
#define CGRT_POWER_THROTTLED 1
/** Worker threads are parked, and waits block rather than spin. A kernel or transfer ends it. */
#define CGRT_POWER_IDLE 2
/** Idle, with the free memory of all the context's pools given back. */
#define CGRT_POWER_SLEEP 3
#define CGRT_POWER_STATE_COUNT 4

/** Monotonic nanoseconds. Called on any thread; it must not call into the library. */
typedef uint64_t (*cgrt_clock_callback)(void *user_data);

/** The SMs that use about half the memory bandwidth; about a third of a CPU's threads. */
#define CGRT_THROTTLE_AUTO (-1)

typedef struct cgrt_power_config {
    uint64_t struct_size;
    /** Active becomes Idle after this long with no kernel running: 50. Times are below 2^32. */
    uint64_t idle_threshold_ms;
    /** But not sooner than this after it began: 10. */
    uint64_t min_active_ms;
    /** Idle becomes Sleep after this long with no kernel: 0, for never, or above the threshold. */
    uint64_t sleep_threshold_ms;
    /** What the metrics compare efficiency with, from 0 to 1: 0.85. */
    double efficiency_target;
    /** The share of the device for Throttled, above 0 and below 1: CGRT_THROTTLE_AUTO. */
    double throttled_fraction;
    /** NULL for the system's. */
    cgrt_clock_callback clock;
    void *clock_data;
} cgrt_power_config;

/** Fills `config`, a struct of `size` bytes, with the defaults. */
CGRT_API void cgrt_power_config_init(cgrt_power_config *config, uint64_t size);

/**
 * Applies `config`, or the defaults for NULL, and starts again: Idle, with the metrics at zero.
 *
 * No other thread may be using the context. Fails with CGRT_ERROR_WOULD_BLOCK while a kernel runs.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_power_configure(cgrt_context *context,
                                                        const cgrt_power_config *config);

/**
 * Reports that a kernel has started, so that the context counts as busy. Those that this library
 * launches, also for the caller, report themselves. Fails if 32,768 have started and not ended.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_power_kernel_start(cgrt_context *context);

/** Reports that one of those kernels has ended. Fails if none was started. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_power_kernel_end(cgrt_context *context);

/** The state at this moment. */
CGRT_API cgrt_power_state cgrt_power_get_state(const cgrt_context *context);

/** A static name such as "Throttled". */
CGRT_API const char *cgrt_power_state_get_name(cgrt_power_state state);

/**
 * Moves to `state`. Idle and Sleep fail with CGRT_ERROR_WOULD_BLOCK while a kernel runs, and
 * Throttled with CGRT_ERROR_UNSUPPORTED where the driver has no green contexts.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_power_transition(cgrt_context *context,
                                                         cgrt_power_state state);

/** Makes any move to Idle or Sleep that is due, as a thread also does, and gives the state. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_power_consider_transition(cgrt_context *context,
                                                                  cgrt_power_state *state);

typedef struct cgrt_power_metrics {
    uint64_t struct_size;
    /** By state. */
    double seconds[CGRT_POWER_STATE_COUNT];
    /** With a kernel queued or running while Active. A kernel's end is noticed within 0.3 ms. */
    double busy_seconds;
    /** Busy time over Active time; 0 with no Active time. */
    double efficiency;
    /** Of the whole GPU, from NVML; joules count from when its driver was loaded. */
    double watts;
    double joules;
    uint64_t transitions;
    uint32_t meets_target;
    /** 0 where there is no NVML, and watts and joules are then NaN. */
    uint32_t has_energy;
} cgrt_power_metrics;

/** Zeroes `metrics`, a struct of `size` bytes, and sets its `struct_size`. */
CGRT_API void cgrt_power_metrics_init(cgrt_power_metrics *metrics, uint64_t size);

/** Fills in `metrics`, counted from when the context was made or last configured. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_power_get_metrics(cgrt_context *context,
                                                          cgrt_power_metrics *metrics);

CGRT_END_DECLS

#endif
