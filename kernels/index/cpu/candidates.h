// Scores the rows that a scan kept. They wait as long as they can, since the threshold only rises:
// most are dropped later without being read.
#ifndef CG_KERNELS_INDEX_CPU_CANDIDATES_H
#define CG_KERNELS_INDEX_CPU_CANDIDATES_H

#include "index/cpu/batch.h"

// Keeps the hits among a block of rows that have been scored, and raises the threshold.
void cg_keep_hits(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings,
                  const uint32_t *slots, const float *keys, uint32_t count);
// Raises it as far as the hits allow, which is worth it once many have come.
void cg_trim_hits(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings);
// Keeps the hits among a block of rows, if the given keys of the only part are their keys.
void cg_screen_given_keys(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings,
                          const uint32_t *slots, uint32_t count, bool in_a_row);
// `twins` may be NULL.
void cg_score_waiting(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings,
                      cg_twins *twins);
// Makes room for another block of candidates, once `limit` are waiting.
void cg_settle(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings,
               cg_twins *twins);
// Joins the slices' findings, and writes the results.
void cg_finish_query(const cg_batch *batch, uint32_t number, cg_search_counters *counters);

#endif
