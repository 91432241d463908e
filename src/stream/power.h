// A context's power state. power.c tracks it, monitor.c notices what happens with no caller there,
// and partitions.c sends work where it says.
#ifndef CG_STREAM_POWER_H
#define CG_STREAM_POWER_H

#include "stream/stream.h"

#include <cgrt/power.h>

typedef struct cg_power {
    // Changes only while the monitor is stopped and no other thread uses the context.
    cgrt_power_config config;
    uint64_t epoch_ns;

    // Each holds a small number and, above it, the microsecond when that last mattered: the state
    // and when it began; the kernels in flight and the latest end, or start from none in flight.
    _Atomic uint64_t state_word;
    _Atomic uint64_t busy_word;
    _Atomic uint64_t state_us[CGRT_POWER_STATE_COUNT];
    _Atomic uint64_t busy_us;
    // The part of `busy_us` from Throttled; while in that state, less `busy_us` at its start.
    _Atomic uint64_t throttled_busy_us;
    _Atomic uint64_t transitions;
    atomic_uint callers_kernels;
    // Threads that are between seeing a kernel's end and counting it.
    atomic_uint ending_kernels;

    bool monitored;
    pthread_t monitor;
    _Atomic uint32_t is_woken;
    atomic_bool monitor_waiting;
    atomic_bool stopping;
} cg_power;

cgrt_error *cg_power_open(cgrt_context *context);
void cg_power_close(cgrt_context *context);

// Around the launch of a kernel that is not being captured. It counts as running until the stream
// has passed it.
void cg_power_launching(cgrt_context *context);
void cg_power_launched(cgrt_stream *stream);

// Ends the kernel that a stream has in flight, if the stream is known to have passed it.
void cg_power_note_progress(cgrt_stream *stream);

// For work that is not a kernel.
void cg_power_wake(cgrt_context *context);

bool cg_power_is_busy(const cgrt_context *context);
void cg_power_consider(cgrt_context *context);

cgrt_error *cg_monitor_start(cgrt_context *context);
void cg_monitor_stop(cgrt_context *context);
void cg_monitor_wake(cg_power *power);

// Makes the partition for Throttled, if there is none; the other drops it and its hidden streams.
cgrt_error *cg_throttle_prepare(cgrt_context *context);
void cg_throttle_discard(cgrt_context *context);

// The hidden queue for the stream's kernels while Throttled, or NULL if it is small enough already.
cgrt_error *cg_throttle_queue(cgrt_stream *stream, cg_queue **queue);

#endif
