#include "backend/cpu/cpu.h"

#include <stdlib.h>
#include <string.h>

// The null stream, cudaStreamLegacy and cudaStreamPerThread.
enum { LAST_SPECIAL_HANDLE = 2 };

typedef struct cpu_queue {
    cg_queue base;
    bool owns_runner;
} cpu_queue;

typedef struct step_task {
    cg_task base;
    cg_cpu_backend *cpu;
    cg_cpu_step step;
    void *scratch;
    uint64_t job[];
} step_task;

static void count_finished(cg_cpu_backend *cpu)
{
    pthread_mutex_lock(&cpu->lock);
    if (--cpu->tasks_in_flight == 0)
        pthread_cond_broadcast(&cpu->drained);
    pthread_mutex_unlock(&cpu->lock);
}

static void run_step(cg_task *base)
{
    step_task *task = (step_task *)base;
    cg_cpu_backend *cpu = task->cpu;
    cg_cpu kernels = cpu->kernels;
    kernels.scratch = task->scratch;
    task->step(&kernels, task->job);
    free(task);
    count_finished(cpu);
}

cgrt_error *cg_cpu_enqueue(cg_queue *queue, cg_cpu_step step, const void *job, size_t job_size,
                           void *scratch)
{
    cg_cpu_backend *cpu = cg_cpu_of(queue);
    step_task *task = malloc(sizeof *task + job_size);
    if (!task)
        return cg_error_no_host_memory();
    *task = (step_task){{NULL, run_step}, cpu, step, scratch};
    memcpy(task->job, job, job_size);
    pthread_mutex_lock(&cpu->lock);
    cpu->tasks_in_flight++;
    pthread_mutex_unlock(&cpu->lock);
    cgrt_error *error = cg_runner_push(queue->native, &task->base);
    if (error) {
        free(task);
        count_finished(cpu);
    }
    return error;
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
    cpu_queue *made = malloc(sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    *made = (cpu_queue){{backend, runner, false}, owned};
    *queue = &made->base;
    return NULL;
}

static cgrt_error *queue_create(cg_backend *backend, int32_t level, cg_queue **queue)
{
    cg_runner *runner = NULL;
    CG_TRY(cg_runner_create(level, &runner));
    cgrt_error *error = wrap(backend, runner, true, queue);
    if (error)
        cg_runner_destroy(runner);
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
    if (((cpu_queue *)queue)->owns_runner)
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

static cgrt_error *queue_synchronize(cg_queue *queue)
{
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
                          sizeof(callback_job), NULL);
}

static uint64_t capture_id(cg_queue *queue)
{
    (void)queue;
    return 0;
}

void cg_cpu_add_queue_ops(cg_backend_ops *ops)
{
    ops->queue_create = queue_create;
    ops->queue_borrow = queue_borrow;
    ops->queue_destroy = queue_destroy;
    ops->queue_id = queue_id;
    ops->queue_priority = queue_priority;
    ops->queue_synchronize = queue_synchronize;
    ops->queue_query = queue_query;
    ops->queue_callback = queue_callback;
    ops->capture_id = capture_id;
}
