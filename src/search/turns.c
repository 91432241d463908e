// A thread that finds such a lock taken goes to sleep, and the lock then lies idle while it wakes.
// So threads are woken a few turns early, and spin here until the one before has called again.
#include "search/turns.h"

#include "core/workers.h"
#include "search/searches.h"

enum {
    // A thread may never call again.
    LONGEST_TURN_NS = 100000,
    MOST_AWAKE = 4,
};

static _Thread_local uint64_t own_turn_ns;

static unsigned most_awake(const cgrt_context *context)
{
    return (unsigned)cg_min(MOST_AWAKE, cg_div_ceil(cg_workers_width(context->workers), 2));
}

// Puts `last`, if there is one, at the end of the line, and wakes the first if too few are awake.
static void move_line(cgrt_context *context, cg_sleeper *last)
{
    cg_searches *searches = context->searches;
    cg_turns *turns = &searches->turns;
    pthread_mutex_lock(&searches->lock);
    if (last) {
        last->next = NULL;
        if (turns->first)
            turns->last->next = last;
        else
            turns->first = last;
        turns->last = last;
    }
    cg_sleeper *first = turns->awake < most_awake(context) ? turns->first : NULL;
    if (first) {
        turns->first = first->next;
        turns->awake++;
    }
    pthread_mutex_unlock(&searches->lock);
    if (first)
        sem_post(&first->alarm);
}

void cg_turns_join(cgrt_context *context, cg_sleeper *sleeper)
{
    if (sleeper)
        move_line(context, sleeper);
    else
        context->searches->turns.awake++;
}

void cg_turn_begin(cgrt_context *context)
{
    cg_turns *turns = &context->searches->turns;
    const unsigned most = most_awake(context);
    for (;; cg_spin_pause()) {
        uint64_t began = turns->began_ns;
        own_turn_ns = cg_monotonic_ns();
        if (own_turn_ns >= began + LONGEST_TURN_NS &&
            atomic_compare_exchange_weak(&turns->began_ns, &began, own_turn_ns))
            break;
        // Waking costs a system call, so it is left to those that have to wait anyway.
        if (turns->first && turns->awake < most)
            move_line(context, NULL);
    }
    if (--turns->awake == 0 && turns->first)
        move_line(context, NULL);
}

void cg_turn_end(cgrt_context *context)
{
    uint64_t began = own_turn_ns;
    own_turn_ns = 0;
    if (began)
        atomic_compare_exchange_strong(&context->searches->turns.began_ns, &began, 0);
}
