// A lock that threads take in turn. A plain mutex lets a thread that comes straight back overtake
// one that is still waking up, again and again.
#ifndef CG_INDEX_TURNSTILE_H
#define CG_INDEX_TURNSTILE_H

#include <pthread.h>
#include <stdbool.h>
#include <time.h>

typedef struct cg_turnstile {
    // Held by the thread that is next, while it waits.
    pthread_mutex_t queue;
    pthread_mutex_t lock;
} cg_turnstile;

#define CG_TURNSTILE_INITIALIZER \
    ((cg_turnstile){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER})

static inline void cg_turnstile_enter(cg_turnstile *turnstile)
{
    pthread_mutex_lock(&turnstile->queue);
    pthread_mutex_lock(&turnstile->lock);
    pthread_mutex_unlock(&turnstile->queue);
}

// Gives up, and its place in the queue, after so long. ThreadSanitizer knows only this clock's
// lock, and a jump of the clock does no more than change the wait.
static inline bool cg_turnstile_enter_within(cg_turnstile *turnstile, long nanoseconds)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const struct timespec deadline = {now.tv_sec + (now.tv_nsec + nanoseconds) / 1000000000,
                                      (now.tv_nsec + nanoseconds) % 1000000000};
    if (pthread_mutex_timedlock(&turnstile->queue, &deadline) != 0)
        return false;
    bool entered = pthread_mutex_timedlock(&turnstile->lock, &deadline) == 0;
    pthread_mutex_unlock(&turnstile->queue);
    return entered;
}

static inline bool cg_turnstile_try(cg_turnstile *turnstile)
{
    return pthread_mutex_trylock(&turnstile->lock) == 0;
}

static inline void cg_turnstile_leave(cg_turnstile *turnstile)
{
    pthread_mutex_unlock(&turnstile->lock);
}

// Gives whoever waits a turn, and goes on after that.
static inline void cg_turnstile_yield(cg_turnstile *turnstile)
{
    cg_turnstile_leave(turnstile);
    cg_turnstile_enter(turnstile);
}

#endif
