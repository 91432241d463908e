// Callers that ask again as soon as they have their answers. Left alone, they fall into two groups
// that take turns, with a scan each. If they come back soon enough, it is quicker for a round to
// wait for them, so that they all share one.
#ifndef CG_SEARCH_REGULARS_H
#define CG_SEARCH_REGULARS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct cg_ended_round {
    uint64_t calls;
    uint64_t queries;
    // Those that are waiting, or in another round.
    uint64_t other_queries;
    uint64_t began_ns;
    uint64_t ended_ns;
} cg_ended_round;

// It starts as all zeros. Only cg_regulars_await() needs no lock.
typedef struct cg_regulars {
    cg_ended_round last;
    // 1 less the time that all the callers would take to come back, in rounds; a running mean.
    double promptness;
    // Never after a round of one call, so a lone caller does not wait.
    atomic_bool are_awaited;
    // The calls that were answered, less those that have come since; and how long they have.
    _Atomic uint64_t absent_calls;
    _Atomic uint64_t due_ns;
} cg_regulars;

void cg_regulars_answered(cg_regulars *regulars, cg_ended_round round);
void cg_regulars_arrived(cg_regulars *regulars, uint64_t now_ns);

// Before a round takes its members.
void cg_regulars_await(const cg_regulars *regulars);

#endif
