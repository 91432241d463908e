// Turns a query into what scans need: codes, centred values, the terms of its bounds, a threshold.
#ifndef CG_KERNELS_INDEX_CPU_QUERIES_H
#define CG_KERNELS_INDEX_CPU_QUERIES_H

#include "index/cpu/batch.h"

uint64_t cg_query_bytes(const cg_scorer *scorer);
// Prepares the lanes of a chunk from `lane` up to `end`, which may be past its last query.
void cg_prepare_queries(const cg_batch *batch, const cg_chunk *chunk, uint32_t lane, uint32_t end);
// Notes that no hit has a lower key.
void cg_raise_threshold(const cg_batch *batch, cg_pruned_query *query, float key);

// A row whose bound is lower can at best tie with `key`.
float cg_tie_threshold(const cg_batch *batch, const cg_pruned_query *query, float key);

#endif
