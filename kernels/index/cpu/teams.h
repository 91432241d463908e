// Where no bound can tell a crowd of rows apart, every query near it must score them all in
// float64. Queries that want the same rows form teams, which read and widen each row once.
#ifndef CG_KERNELS_INDEX_CPU_TEAMS_H
#define CG_KERNELS_INDEX_CPU_TEAMS_H

#include "index/cpu/slice.h"

// Scores at most a block of rows for each of these queries, which are finite.
void cg_score_for_all(const cg_slice *s, const uint32_t *slots, uint32_t count, uint64_t lanes);

// Scores those of at most a block of rows that several eager queries want, and leaves them out of
// `uppers`. Returns how many times a team read a row.
uint64_t cg_score_in_teams(const cg_slice *s, const uint32_t *slots, uint32_t count,
                           cg_lane_bounds *uppers);

#endif
