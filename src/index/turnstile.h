// A lock that threads take in turn. A plain mutex lets a thread that comes straight back overtake
// one that is still waking up, again and again.
#ifndef CG_INDEX_TURNSTILE_H
#define CG_INDEX_TURNSTILE_H

#include <pthread.h>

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
