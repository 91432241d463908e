// What the files of the CPU backend share.
#ifndef CG_BACKEND_CPU_CPU_H
#define CG_BACKEND_CPU_CPU_H

#include "backend/backend.h"
#include "backend/cpu/runner.h"
#include "core/error.h"
#include "cpu/kernels.h"

#include <pthread.h>

typedef struct cg_cpu_graph cg_cpu_graph;

typedef struct cg_cpu_backend {
    cg_backend base;
    cg_backend_ops ops;
    cg_cpu kernels;
    // Stands in for CUDA's default streams.
    cg_runner *default_runner;
    // Tasks on a borrowed runner use our workers, so closing waits for them too.
    pthread_mutex_t lock;
    pthread_cond_t drained;
    uint64_t tasks_in_flight;
    cg_cpu_graph *capturing;
    uint64_t captures_begun;
} cg_cpu_backend;

typedef struct cg_cpu_queue {
    cg_queue base;
    bool owns_runner;
    // With its partition's workers.
    cg_cpu kernels;
    _Atomic uint64_t capture_id;
    // Under the backend's lock: the capture that it is part of, and its place there.
    cg_cpu_graph *capture;
    unsigned member;
} cg_cpu_queue;

#define CG_CAPTURE_STREAMS 16

// How far a stream in a capture has got: how many calls of each member come before.
typedef struct cg_capture_point {
    // 0 outside any capture.
    uint64_t capture_id;
    uint64_t calls[CG_CAPTURE_STREAMS];
} cg_capture_point;

// Takes the step; the backend's lock is held.
void cg_cpu_capture_step(cg_cpu_queue *queue, cg_task *step);
cg_capture_point cg_cpu_capture_point(cg_cpu_queue *queue);
cgrt_error *cg_cpu_capture_wait(cg_cpu_queue *queue, const cg_capture_point *point);
void cg_cpu_abandon_capture(cg_cpu_queue *queue);

// Runs a captured step, and keeps it.
void cg_cpu_perform(const cg_task *step);

static inline cg_cpu_backend *cg_cpu_of(const cg_queue *queue)
{
    return (cg_cpu_backend *)queue->backend;
}

typedef void (*cg_cpu_step)(const cg_cpu *cpu, const void *job);

// The cost of a step that must run on the stream's own thread.
#define CG_NEVER_BRIEF UINT64_MAX

// Runs `step` in stream order on a copy of `job`. `cost` is about how many values it reads from
// memory. A step so brief that waking the stream's thread would show runs at once, on the caller's,
// if the stream is idle.
cgrt_error *cg_cpu_enqueue(cg_queue *queue, cg_cpu_step step, const void *job, size_t job_size,
                           void *scratch, uint64_t cost);

// The same, with so many bytes of scratch memory.
cgrt_error *cg_cpu_enqueue_with_scratch(cg_queue *queue, cg_cpu_step step, const void *job,
                                        size_t job_size, cg_scratch *scratch, uint64_t bytes,
                                        uint64_t cost);

static inline const cg_cpu *cg_cpu_kernels_of(const cg_queue *queue)
{
    return &((const cg_cpu_queue *)queue)->kernels;
}

#define CG_DEFINE_STEP(name)                                   \
    static void run_##name(const cg_cpu *cpu, const void *job) \
    {                                                          \
        cg_cpu_##name(cpu, job);                               \
    }

// For an operation that takes nothing but its `job`.
#define CG_DEFINE_OPERATION(name, cost)                                         \
    CG_DEFINE_STEP(name)                                                        \
    static cgrt_error *name(cg_queue *queue, const cg_##name *job)              \
    {                                                                           \
        return cg_cpu_enqueue(queue, run_##name, job, sizeof *job, NULL, cost); \
    }

// Waits until no task of this backend is queued anywhere.
void cg_cpu_drain(cg_cpu_backend *cpu);

// Queues a task that cg_cpu_drain() waits for. On failure it stays the caller's.
cgrt_error *cg_cpu_push(cg_queue *queue, cg_task *task);

// Each file fills in its part of the table.
void cg_cpu_add_queue_ops(cg_backend_ops *ops);
void cg_cpu_add_event_ops(cg_backend_ops *ops);
void cg_cpu_add_graph_ops(cg_backend_ops *ops);
void cg_cpu_add_memory_ops(cg_backend_ops *ops);
void cg_cpu_add_kernel_ops(cg_backend_ops *ops);

#endif
