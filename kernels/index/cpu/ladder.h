// A scan reads each row's code at one level of the ladder. The rows that are left then climb, for
// one query at a time, and each level reads more of fewer rows.
#ifndef CG_KERNELS_INDEX_CPU_LADDER_H
#define CG_KERNELS_INDEX_CPU_LADDER_H

#include "index/cpu/slice.h"

cg_ladder cg_ladder_of(const cg_scorer *scorer);

// The highest level that costs what this one does.
uint32_t cg_level_like(const uint32_t *costs, uint32_t level);

// Notes that a block's tiles kept so many pairs of a row and a query, and may change their level.
void cg_pace_tiles(cg_slice *s, uint32_t rows, uint64_t passed);

// Bounds a block of rows for one query, and returns the plan that this counts as.
cg_plan cg_start_climb(const cg_slice *s, uint32_t lane, const uint32_t *slots, uint32_t count);

// Takes the query's climbers to the top, where those that are left join its waiting list.
void cg_finish_climb(const cg_slice *s, uint32_t lane);

// Bounds the candidates again with the query's finest code, and returns how many are left.
uint64_t cg_refine(const cg_batch *batch, const cg_pruned_query *query, cg_candidate *list,
                   uint64_t count);

#endif
