#include "backend/cpu/runner.h"

#include "core/error.h"
#include "core/system.h"

#include <stdlib.h>

enum { IDLE_NS = 1000000000 };

struct cg_runner {
    cg_runner *next_alive;
    uint64_t id;
    int32_t priority;
    pthread_mutex_t lock;
    pthread_cond_t pushed;
    pthread_cond_t finished;
    cg_task *first;
    cg_task **tail;
    uint64_t push_count;
    uint64_t finish_count;
    // Another thread is running a task in its place.
    bool claimed;
    bool started;
    bool stopping;
    pthread_t thread;
};

static pthread_mutex_t alive_lock = PTHREAD_MUTEX_INITIALIZER;
static cg_runner *alive;
static uint64_t last_id;

// Gives false if the thread should end. Pools and indexes keep a destroyed stream until their next
// call, which may never come.
static bool wait_for_tasks(cg_runner *runner)
{
    return cg_timed_wait(&runner->pushed, &runner->lock, cg_deadline_after(1, IDLE_NS)) ||
           runner->first || runner->stopping;
}

static void *run_tasks(void *argument)
{
    cg_runner *runner = argument;
    pthread_mutex_lock(&runner->lock);
    while (runner->first || !runner->stopping) {
        cg_task *task = runner->first;
        if (!task || runner->claimed) {
            if (wait_for_tasks(runner))
                continue;
            runner->started = false;
            pthread_detach(pthread_self());
            break;
        }
        runner->first = task->next;
        if (!runner->first)
            runner->tail = &runner->first;
        pthread_mutex_unlock(&runner->lock);
        const cg_task kept = *task;
        task->run(task);
        pthread_mutex_lock(&runner->lock);
        runner->finish_count++;
        pthread_cond_broadcast(&runner->finished);
        pthread_mutex_unlock(&runner->lock);
        kept.finished(kept.owner);
        pthread_mutex_lock(&runner->lock);
    }
    pthread_mutex_unlock(&runner->lock);
    return NULL;
}

cgrt_error *cg_runner_create(int32_t priority, cg_runner **runner)
{
    cg_runner *made = calloc(1, sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    made->priority = priority;
    made->tail = &made->first;
    pthread_mutex_init(&made->lock, NULL);
    cg_timed_cond_init(&made->pushed);
    pthread_cond_init(&made->finished, NULL);
    pthread_mutex_lock(&alive_lock);
    made->id = ++last_id;
    made->next_alive = alive;
    alive = made;
    pthread_mutex_unlock(&alive_lock);
    *runner = made;
    return NULL;
}

void cg_runner_destroy(cg_runner *runner)
{
    pthread_mutex_lock(&alive_lock);
    cg_runner **link = &alive;
    while (*link != runner)
        link = &(*link)->next_alive;
    *link = runner->next_alive;
    pthread_mutex_unlock(&alive_lock);

    pthread_mutex_lock(&runner->lock);
    // A stream that borrows the runner may be in the middle of a task.
    while (runner->claimed)
        pthread_cond_wait(&runner->finished, &runner->lock);
    runner->stopping = true;
    pthread_cond_signal(&runner->pushed);
    pthread_mutex_unlock(&runner->lock);
    if (runner->started)
        pthread_join(runner->thread, NULL);
    pthread_cond_destroy(&runner->finished);
    pthread_cond_destroy(&runner->pushed);
    pthread_mutex_destroy(&runner->lock);
    free(runner);
}

cg_runner *cg_runner_find(const void *native)
{
    pthread_mutex_lock(&alive_lock);
    cg_runner *runner = alive;
    while (runner && runner != native)
        runner = runner->next_alive;
    pthread_mutex_unlock(&alive_lock);
    return runner;
}

uint64_t cg_runner_id(const cg_runner *runner)
{
    return runner->id;
}

int32_t cg_runner_priority(const cg_runner *runner)
{
    return runner->priority;
}

cgrt_error *cg_runner_push(cg_runner *runner, cg_task *task)
{
    pthread_mutex_lock(&runner->lock);
    cgrt_error *error =
        runner->started ? NULL : cg_thread_start("cgrt-stream", run_tasks, runner, &runner->thread);
    if (!error) {
        runner->started = true;
        task->next = NULL;
        *runner->tail = task;
        runner->tail = &task->next;
        runner->push_count++;
        pthread_cond_signal(&runner->pushed);
    }
    pthread_mutex_unlock(&runner->lock);
    return error;
}

bool cg_runner_claim(cg_runner *runner)
{
    pthread_mutex_lock(&runner->lock);
    bool idle = runner->finish_count == runner->push_count;
    runner->claimed |= idle;
    runner->push_count += idle;
    pthread_mutex_unlock(&runner->lock);
    return idle;
}

void cg_runner_release(cg_runner *runner)
{
    pthread_mutex_lock(&runner->lock);
    runner->claimed = false;
    runner->finish_count++;
    pthread_cond_broadcast(&runner->finished);
    if (runner->first)
        pthread_cond_signal(&runner->pushed);
    pthread_mutex_unlock(&runner->lock);
}

void cg_runner_wait(cg_runner *runner)
{
    pthread_mutex_lock(&runner->lock);
    for (uint64_t wanted = runner->push_count; runner->finish_count < wanted;)
        pthread_cond_wait(&runner->finished, &runner->lock);
    pthread_mutex_unlock(&runner->lock);
}

bool cg_runner_is_idle(cg_runner *runner)
{
    pthread_mutex_lock(&runner->lock);
    bool idle = runner->finish_count == runner->push_count;
    pthread_mutex_unlock(&runner->lock);
    return idle;
}
