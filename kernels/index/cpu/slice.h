// What a thread works with while it scans its slice of a pass over the rows.
#ifndef CG_KERNELS_INDEX_CPU_SLICE_H
#define CG_KERNELS_INDEX_CPU_SLICE_H

#include "index/cpu/batch.h"

typedef struct cg_slice {
    const cg_batch *batch;
    cg_chunk *chunk;
    // From one stretch that is taken to the next.
    uint64_t step;
    // Its place in the chunk, and how many slices it has found to have no stretches left.
    uint32_t number;
    uint32_t emptied;
    // Of its tiles of codes. A screen uses only the pause.
    cg_pace pace;
    cg_pruned_query *queries;
    cg_scan_memory *memory;
    // NULL where equal rows may have different keys, or finding them would not pay.
    cg_twins *twins;
    // The first query's. Those of the other slices lie between one query's and the next.
    cg_findings *findings;
} cg_slice;

static inline cg_findings *cg_findings_of(const cg_slice *s, uint64_t lane)
{
    return s->findings + lane * s->batch->slices;
}

static inline cg_row_list cg_part_rows(const cg_batch *batch, uint32_t p, const uint32_t *slots,
                                       uint32_t count)
{
    const cg_part *part = &batch->scorer.parts[p];
    return (cg_row_list){&batch->scorer.view->spaces[part->space], &part->shape, slots, count};
}

// NaN, which passes no threshold, for a row that is no hit.
static inline float cg_given_bound(const cg_batch *batch, uint32_t p, const cg_pruned_query *query,
                                   uint32_t slot)
{
    const cg_scorer *scorer = &batch->scorer;
    const uint64_t line = query->exact.number;
    const float key = scorer->parts[p].given_keys[line * scorer->view->slots + slot];
    const float weighted = batch->weight_shares[p] * fminf(key, FLT_MAX);
    return key > FLT_MAX ? key : weighted + fabsf(weighted) * (float)CG_ALLOWANCE;
}

#endif
