// A lock for very short sections: one atomic operation to take, and a plain store to release, which
// is half the cost of a mutex. A waiter spins briefly and then sleeps in short steps.
#ifndef CG_CORE_LOCK_H
#define CG_CORE_LOCK_H

#include <stdatomic.h>
#include <stdbool.h>

// All zeros is unlocked.
typedef struct cg_lock {
    atomic_bool taken;
} cg_lock;

void cg_lock_contended(cg_lock *lock);

static inline bool cg_lock_try(cg_lock *lock)
{
    return !atomic_exchange_explicit(&lock->taken, true, memory_order_acquire);
}

static inline void cg_lock_take(cg_lock *lock)
{
    if (!cg_lock_try(lock))
        cg_lock_contended(lock);
}

static inline void cg_lock_release(cg_lock *lock)
{
    atomic_store_explicit(&lock->taken, false, memory_order_release);
}

#endif
