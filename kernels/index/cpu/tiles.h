// Bounds for a batch, from tiles of codes at the slice's level, or of the centred rows themselves.
#ifndef CG_KERNELS_INDEX_CPU_TILES_H
#define CG_KERNELS_INDEX_CPU_TILES_H

#include "index/cpu/slice.h"

// Bounds the rows for every query of the chunk. The list may be read ahead.
void cg_bound_in_tiles(const cg_slice *s, cg_plan plan, const uint32_t *slots, uint32_t count,
                       cg_lane_bounds *uppers);

// Adds to the waiting lists those of at most a block of rows that reach the queries' thresholds.
// Returns how many it added.
uint64_t cg_collect(const cg_slice *s, const uint32_t *slots, uint32_t count,
                    cg_lane_bounds *uppers);
// The same below the top level, where they join the climbers.
uint64_t cg_collect_climbers(const cg_slice *s, const uint32_t *slots, uint32_t count,
                             cg_lane_bounds *uppers);

// Scores each query's most promising rows, which are then left out of `uppers`.
void cg_score_promising(const cg_slice *s, const uint32_t *slots, uint32_t count,
                        cg_lane_bounds *uppers);

#endif
