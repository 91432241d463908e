#include "backend/cpu/cpu.h"

#include <stdlib.h>
#include <string.h>

// The null stream, cudaStreamLegacy and cudaStreamPerThread.
enum { LAST_SPECIAL_HANDLE = 2 };
// For each thread: about a millisecond, which is some twenty times a trip to the stream's and back.
enum { BRIEF_COST = 1 << 21 };

typedef struct step_task {
    cg_task base;
    cg_cpu_step step;
    cg_cpu kernels;
    uint64_t job[];
} step_task;

static void count_finished(void *backend)
{
    cg_cpu_backend *cpu = backend;
    pthread_mutex_lock(&cpu->lock);
    if (--cpu->tasks_in_flight == 0)
        pthread_cond_broadcast(&cpu->drained);
    pthread_mutex_unlock(&cpu->lock);
}

void cg_cpu_perform(const cg_task *step)
{
    const step_task *task = (const step_task *)step;
    task->step(&task->kernels, task->job);
}

static void run_step(cg_task *task)
{
    cg_cpu_perform(task);
    free(task);
}

static void count_started(cg_cpu_backend *cpu)
{
    pthread_mutex_lock(&cpu->lock);
    cpu->tasks_in_flight++;
    pthread_mutex_unlock(&cpu->lock);
}

cgrt_error *cg_cpu_push(cg_queue *queue, cg_task *task)
{
    cg_cpu_backend *cpu = cg_cpu_of(queue);
    task->finished = count_finished;
    task->owner = cpu;
    count_started(cpu);
    cgrt_error *error = cg_runner_push(queue->native, task);
    if (error)
        count_finished(cpu);
    return error;
}

static cgrt_error *hand_over(cg_queue *queue, cg_cpu_step step, const void *job, size_t job_size,
                             void *scratch)
{
    cg_cpu_backend *cpu = cg_cpu_of(queue);
    cg_cpu_queue *ours = (cg_cpu_queue *)queue;
    step_task *task = malloc(sizeof *task + job_size);
    if (!task)
        return cg_error_no_host_memory();
    *task = (step_task){{.run = run_step}, step, ours->kernels};
    task->kernels.scratch = scratch;
    memcpy(task->job, job, job_size);
    pthread_mutex_lock(&cpu->lock);
    bool captured = ours->capture != NULL;
    if (captured)
        cg_cpu_capture_step(ours, &task->base);
    pthread_mutex_unlock(&cpu->lock);
    cgrt_error *error = captured ? NULL : cg_cpu_push(queue, &task->base);
    if (error)
        free(task);
    return error;
}

cgrt_error *cg_cpu_enqueue(cg_queue *queue, cg_cpu_step step, const void *job, size_t job_size,
                           void *scratch, uint64_t cost)
{
    const cg_cpu_queue *ours = (cg_cpu_queue *)queue;
    if (cost > (uint64_t)BRIEF_COST * cg_workers_width(ours->kernels.workers) || ours->capture_id ||
        !cg_runner_claim(queue->native))
        return hand_over(queue, step, job, job_size, scratch);
    cg_cpu kernels = ours->kernels;
    kernels.scratch = scratch;
    count_started(cg_cpu_of(queue));
    step(&kernels, job);
    cg_runner_release(queue->native);
    count_finished(cg_cpu_of(queue));
    return NULL;
}

cgrt_error *cg_cpu_enqueue_with_scratch(cg_queue *queue, cg_cpu_step step, const void *job,
                                        size_t job_size, cg_scratch *scratch, uint64_t bytes,
                                        uint64_t cost)
{
    void *memory = NULL;
    if (bytes)
        CG_TRY(scratch->take(scratch, bytes, &memory));
    return cg_cpu_enqueue(queue, step, job, job_size, memory, cost);
}

void cg_cpu_drain(cg_cpu_backend *cpu)
{
    pthread_mutex_lock(&cpu->lock);
    while (cpu->tasks_in_flight)
        pthread_cond_wait(&cpu->drained, &cpu->lock);
    pthread_mutex_unlock(&cpu->lock);
}

static cgrt_error *wrap(cg_backend *backend, cg_runner *runner, bool owned, cg_queue **queue)
{
    cg_cpu_queue *made = malloc(sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    *made = (cg_cpu_queue){.base = {backend, runner, false},
                           .owns_runner = owned,
                           .kernels = ((cg_cpu_backend *)backend)->kernels};
    *queue = &made->base;
    return NULL;
}

static cgrt_error *queue_create(cg_backend *backend, int32_t level, void *partition,
                                cg_queue **queue)
{
    cg_runner *runner = NULL;
    CG_TRY(cg_runner_create(level, &runner));
    cgrt_error *error = wrap(backend, runner, true, queue);
    if (error)
        cg_runner_destroy(runner);
    else if (partition)
        ((cg_cpu_queue *)*queue)->kernels.workers = partition;
    return error;
}

static cgrt_error *queue_borrow(cg_backend *backend, void *native, cg_queue **queue)
{
    cg_runner *runner = cg_address(native) <= LAST_SPECIAL_HANDLE
                            ? ((cg_cpu_backend *)backend)->default_runner
                            : cg_runner_find(native);
    if (!runner)
        return cg_invalid(
            "%p is not a stream of the CPU backend, which cannot borrow a CUDA stream", native);
    return wrap(backend, runner, false, queue);
}

static void queue_destroy(cg_queue *queue)
{
    cg_cpu_abandon_capture((cg_cpu_queue *)queue);
    if (((cg_cpu_queue *)queue)->owns_runner)
        cg_runner_destroy(queue->native);
    free(queue);
}

static uint64_t queue_id(cg_queue *queue)
{
    return cg_runner_id(queue->native);
}

static cgrt_error *queue_priority(cg_queue *queue, int32_t *priority)
{
    *priority = cg_runner_priority(queue->native);
    return NULL;
}

static cgrt_error *queue_synchronize(cg_queue *queue, bool may_spin)
{
    (void)may_spin;
    cg_runner_wait(queue->native);
    return NULL;
}

static cgrt_error *queue_query(cg_queue *queue, bool *done)
{
    *done = cg_runner_is_idle(queue->native);
    return NULL;
}

typedef struct callback_job {
    cgrt_stream_callback callback;
    void *data;
} callback_job;

static void run_callback(const cg_cpu *cpu, const void *argument)
{
    (void)cpu;
    const callback_job *job = argument;
    job->callback(job->data);
}

static cgrt_error *queue_callback(cg_queue *queue, cgrt_stream_callback callback, void *data)
{
    return cg_cpu_enqueue(queue, run_callback, &(callback_job){callback, data},
                          sizeof(callback_job), NULL, CG_NEVER_BRIEF);
}

void cg_cpu_add_queue_ops(cg_backend_ops *ops)
{
    ops->queue.create = queue_create;
    ops->queue.borrow = queue_borrow;
    ops->queue.destroy = queue_destroy;
    ops->queue.id = queue_id;
    ops->queue.priority = queue_priority;
    ops->queue.synchronize = queue_synchronize;
    ops->queue.query = queue_query;
    ops->queue.callback = queue_callback;
}
