#include "core/background.h"

#include "core/error.h"
#include "core/system.h"

#include <stdlib.h>

#define IDLE_NS 1000000000

typedef struct helper {
    struct helper *next;
    pthread_cond_t given;
    void (*work)(void *argument);
    void *argument;
} helper;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static helper *idle;

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

static void in_child(void)
{
    idle = NULL;
    pthread_mutex_unlock(&lock);
}

static void watch_forks(void)
{
    pthread_atfork(before_fork, in_parent, in_child);
}

// Gives whether more work came.
static bool wait_for_work(helper *own)
{
    const uint64_t deadline = cg_deadline_after(1, IDLE_NS);
    pthread_mutex_lock(&lock);
    own->work = NULL;
    own->next = idle;
    idle = own;
    while (!own->work && cg_timed_wait(&own->given, &lock, deadline))
        continue;
    helper **link = &idle;
    while (!own->work && *link != own)
        link = &(*link)->next;
    if (!own->work)
        *link = own->next;
    pthread_mutex_unlock(&lock);
    return own->work != NULL;
}

static void dismiss(helper *own)
{
    pthread_cond_destroy(&own->given);
    free(own);
}

static void *help(void *argument)
{
    helper *own = argument;
    do
        own->work(own->argument);
    while (wait_for_work(own));
    dismiss(own);
    return NULL;
}

cgrt_error *cg_run_in_background(void (*work)(void *argument), void *argument)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&lock);
    helper *found = idle;
    if (found) {
        idle = found->next;
        found->work = work;
        found->argument = argument;
        pthread_cond_signal(&found->given);
    }
    pthread_mutex_unlock(&lock);
    if (found)
        return NULL;
    helper *made = malloc(sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    *made = (helper){.work = work, .argument = argument};
    cg_timed_cond_init(&made->given);
    pthread_t thread;
    cgrt_error *error = cg_thread_start("cgrt-background", help, made, &thread);
    if (error)
        dismiss(made);
    else
        pthread_detach(thread);
    return error;
}
