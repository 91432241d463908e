// Turns a query into what scans need: codes, centred values, the terms of its bounds, a threshold.
#ifndef CG_KERNELS_INDEX_CPU_QUERIES_H
#define CG_KERNELS_INDEX_CPU_QUERIES_H

#include "index/cpu/batch.h"

uint64_t cg_query_bytes(const cg_scorer *scorer);

// Lanes of a chunk, up to `end`, which may be past its last query.
typedef struct cg_lane_range {
    const cg_chunk *chunk;
    uint32_t first;
    uint32_t end;
} cg_lane_range;

// These prepare queries, in this order. The second is needed only with a basis: it multiplies a
// whole chunk by one of so many pieces of it.
void cg_load_lanes(const cg_batch *batch, cg_lane_range lanes);
void cg_turn_chunk(const cg_batch *batch, const cg_chunk *chunk, uint64_t piece, uint64_t pieces);
void cg_code_lanes(const cg_batch *batch, cg_lane_range lanes);

// Notes that no hit has a lower key.
void cg_raise_threshold(const cg_batch *batch, cg_pruned_query *query, float key);

// A row whose bound is lower can at best tie with `key`.
float cg_tie_threshold(const cg_batch *batch, const cg_pruned_query *query, float key);

#endif
