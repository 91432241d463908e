// An event points at the marker of its latest record. A wait holds on to the marker it saw, so
// recording again or destroying the event does not disturb it.
#include "backend/cpu/cpu.h"

#include <stdatomic.h>
#include <stdlib.h>

typedef struct marker {
    cg_task task;
    atomic_uint references;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    // 0 until the stream gets there.
    _Atomic uint64_t reached_ns;
} marker;

typedef struct cpu_event {
    pthread_mutex_t lock;
    marker *latest;
    // Takes the place of `latest` if the record was made in a capture.
    cg_capture_point captured;
} cpu_event;

static void release(marker *mark)
{
    if (!mark || atomic_fetch_sub(&mark->references, 1) != 1)
        return;
    pthread_cond_destroy(&mark->changed);
    pthread_mutex_destroy(&mark->lock);
    free(mark);
}

static void reach(cg_task *task)
{
    marker *mark = (marker *)task;
    pthread_mutex_lock(&mark->lock);
    mark->reached_ns = cg_monotonic_ns();
    pthread_cond_broadcast(&mark->changed);
    pthread_mutex_unlock(&mark->lock);
    release(mark);
}

static void wait_and_release(marker *mark)
{
    if (!mark)
        return;
    pthread_mutex_lock(&mark->lock);
    while (!mark->reached_ns)
        pthread_cond_wait(&mark->changed, &mark->lock);
    pthread_mutex_unlock(&mark->lock);
    release(mark);
}

static marker *retain_latest(cpu_event *event)
{
    pthread_mutex_lock(&event->lock);
    marker *mark = event->latest;
    if (mark)
        atomic_fetch_add(&mark->references, 1);
    pthread_mutex_unlock(&event->lock);
    return mark;
}

// 0 while the latest record is pending; an event that was never recorded gives 1.
static uint64_t reached_ns(cpu_event *event)
{
    pthread_mutex_lock(&event->lock);
    uint64_t time = event->latest ? event->latest->reached_ns : 1;
    pthread_mutex_unlock(&event->lock);
    return time;
}

static cgrt_error *event_create(cg_backend *backend, bool timing, void **event)
{
    (void)backend;
    (void)timing;
    cpu_event *made = calloc(1, sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    pthread_mutex_init(&made->lock, NULL);
    *event = made;
    return NULL;
}

static void event_destroy(void *native)
{
    cpu_event *event = native;
    release(event->latest);
    pthread_mutex_destroy(&event->lock);
    free(event);
}

static cgrt_error *event_record(void *native, cg_queue *queue)
{
    cpu_event *event = native;
    cg_capture_point point = cg_cpu_capture_point((cg_cpu_queue *)queue);
    pthread_mutex_lock(&event->lock);
    event->captured = point;
    pthread_mutex_unlock(&event->lock);
    if (point.capture_id)
        return NULL;
    marker *mark = calloc(1, sizeof *mark);
    if (!mark)
        return cg_error_no_host_memory();
    mark->task.run = reach;
    mark->references = 2; // the event's and the task's
    pthread_mutex_init(&mark->lock, NULL);
    pthread_cond_init(&mark->changed, NULL);
    cgrt_error *error = NULL;
    if (cg_runner_is_idle(queue->native))
        reach(&mark->task);
    else
        error = cg_cpu_push(queue, &mark->task);
    if (error) {
        mark->references = 1;
        release(mark);
        return error;
    }
    pthread_mutex_lock(&event->lock);
    marker *replaced = event->latest;
    event->latest = mark; // NOLINT(clang-analyzer-unix.Malloc): our reference keeps it
    pthread_mutex_unlock(&event->lock);
    release(replaced);
    return NULL;
}

static cgrt_error *event_query(void *event, bool *done)
{
    *done = reached_ns(event) != 0;
    return NULL;
}

static cgrt_error *event_synchronize(void *event)
{
    wait_and_release(retain_latest(event));
    return NULL;
}

static cgrt_error *event_elapsed(void *start, void *end, double *milliseconds)
{
    *milliseconds = (double)(int64_t)(reached_ns(end) - reached_ns(start)) / 1e6;
    return NULL;
}

static void wait_in_stream(void *mark)
{
    wait_and_release(mark);
}

static cgrt_error *queue_wait(cg_queue *queue, void *native)
{
    cpu_event *event = native;
    pthread_mutex_lock(&event->lock);
    cg_capture_point point = event->captured;
    bool recorded = event->latest != NULL;
    pthread_mutex_unlock(&event->lock);
    if (point.capture_id || (recorded && ((cg_cpu_queue *)queue)->capture_id))
        return cg_cpu_capture_wait((cg_cpu_queue *)queue, &point);
    marker *mark = retain_latest(event);
    if (!mark || mark->reached_ns) {
        release(mark);
        return NULL;
    }
    cgrt_error *error = queue->backend->ops->queue.callback(queue, wait_in_stream, mark);
    if (error)
        release(mark);
    return error;
}

void cg_cpu_add_event_ops(cg_backend_ops *ops)
{
    ops->event.create = event_create;
    ops->event.destroy = event_destroy;
    ops->event.record = event_record;
    ops->event.query = event_query;
    ops->event.synchronize = event_synchronize;
    ops->event.elapsed = event_elapsed;
    ops->queue.wait = queue_wait;
}
