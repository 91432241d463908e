// What a search of a caller's rows shares with the planner.
#ifndef CG_KERNELS_INDEX_CPU_IN_PLACE_H
#define CG_KERNELS_INDEX_CPU_IN_PLACE_H

#include "index/cpu/kernels.h"

// Whether rows are measured, so that a product can bound them. Fewer queries would leave most of
// its lanes empty, and score every row instead.
static inline bool cg_in_place_multiplies(const cg_search *job)
{
    return job->scoring.query_count > 12;
}

// Returns the bytes of scratch that it needs, and searches only if there is any.
uint64_t cg_uncoded_search(const cg_cpu *cpu, const cg_search *job, uint32_t *doubt);

#endif
