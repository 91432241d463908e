// What a search of a caller's rows shares with the planner.
#ifndef CG_KERNELS_INDEX_CPU_IN_PLACE_H
#define CG_KERNELS_INDEX_CPU_IN_PLACE_H

#include "index/cpu/kernels.h"

// Whether rows are measured, so that tiles can bound them. Fewer queries would leave most of a
// tile's lanes empty, and screen the rows instead, which wants more rows for each hit.
static inline bool cg_in_place_multiplies(const cg_search *job)
{
    return job->scoring.query_count > (job->slots < 64 * (uint64_t)job->k ? 12 : 24);
}

// Returns the bytes of scratch that it needs, and searches only if there is any.
uint64_t cg_uncoded_search(const cg_cpu *cpu, const cg_search *job, uint32_t *doubt);

#endif
