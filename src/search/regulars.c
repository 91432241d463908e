#include "search/regulars.h"

#include "core/system.h"
#include "core/util.h"

#include <math.h>

// The leader spins meanwhile.
enum { LONGEST_WAIT_NS = 500000 };
// A longer wait costs more than the second scan that it saves, since two rounds partly overlap.
#define LONGEST_MEAN_WAIT 0.8
// In rounds too. A caller that is left behind would split the others again.
#define LONGEST_WAIT 0.9
#define NEWEST_SHARE 0.125

static double length_of(const cg_ended_round *round)
{
    return (double)cg_max(round->ended_ns - round->began_ns, 1);
}

static void note_return(cg_regulars *regulars, double rounds)
{
    regulars->promptness += NEWEST_SHARE * (1 - fmin(rounds, 1) - regulars->promptness);
}

void cg_regulars_answered(cg_regulars *regulars, cg_ended_round round)
{
    if (regulars->absent_calls && round.ended_ns > regulars->due_ns) {
        note_return(regulars, 1);
        regulars->absent_calls = 0;
    }
    regulars->last = round;
    if (round.calls < 2) {
        regulars->are_awaited = false;
        regulars->absent_calls = 0;
        return;
    }
    regulars->absent_calls += round.calls;
    regulars->due_ns =
        round.ended_ns + (uint64_t)fmin(LONGEST_WAIT * length_of(&round), LONGEST_WAIT_NS);
    regulars->are_awaited = regulars->promptness > 1 - LONGEST_MEAN_WAIT;
}

void cg_regulars_arrived(cg_regulars *regulars, uint64_t now_ns)
{
    if (!regulars->absent_calls || now_ns > regulars->due_ns || --regulars->absent_calls)
        return;
    const cg_ended_round *last = &regulars->last;
    const double all = (double)(last->queries + last->other_queries) / (double)last->queries;
    note_return(regulars, all * (double)(now_ns - last->ended_ns) / length_of(last));
}

void cg_regulars_await(const cg_regulars *regulars)
{
    while (regulars->are_awaited && regulars->absent_calls && cg_monotonic_ns() < regulars->due_ns)
        cg_spin_pause();
}
