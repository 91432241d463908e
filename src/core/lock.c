#include "core/lock.h"

#include <sched.h>
#include <time.h>

enum { SPINS = 2000, YIELDS = 50, SLEEP_NS = 20000 };

void cg_lock_contended(cg_lock *lock)
{
    for (unsigned long tries = 0;
         atomic_load_explicit(&lock->taken, memory_order_relaxed) || !cg_lock_try(lock); tries++) {
        if (tries > SPINS + YIELDS)
            nanosleep(&(struct timespec){0, SLEEP_NS}, NULL);
        else if (tries > SPINS)
            sched_yield();
    }
}
