// Lets callers that share a lock, such as Python's, return from a round one at a time.
#ifndef CG_SEARCH_TURNS_H
#define CG_SEARCH_TURNS_H

#include "core/context.h"

#include <semaphore.h>

typedef struct cg_sleeper {
    struct cg_sleeper *next;
    sem_t alarm;
} cg_sleeper;

typedef struct cg_turns {
    // When the current turn began, or 0.
    _Atomic uint64_t began_ns;
    // Those that have been woken and have not had their turn.
    atomic_uint awake;
    _Atomic(cg_sleeper *) first;
    cg_sleeper *last;
} cg_turns;

// Posts the sleeper's alarm when its turn is near. NULL is the calling thread.
void cg_turns_join(cgrt_context *context, cg_sleeper *sleeper);
// For a thread that has joined, and is awake.
void cg_turn_begin(cgrt_context *context);
// Does nothing unless it is this thread's turn.
void cg_turn_end(cgrt_context *context);

#endif
