// The neighbour graph of one dense space, in which each pair of rows is multiplied only once.
//
// Rows are scaled to unit length and rounded to fp16, and their products bound the keys from both
// sides. A pair whose bound reaches either row's threshold joins that row's list of candidates.
// Blocks of rows meet their nearest blocks first, round the table, so all rows have always seen
// equally many others. Each time that has grown fourfold, the thresholds rise. What is left at the
// end is scored in float64.
#ifndef CG_KERNELS_INDEX_SELF_JOIN_H
#define CG_KERNELS_INDEX_SELF_JOIN_H

#include "index/search.h"

#define CG_JOIN_MAX_K 512
// In place of the count of a row whose candidates were too many. It needs a search of its own.
#define CG_NOT_JOINED UINT64_MAX

typedef struct cg_self_join {
    // From the view. The rows are not pageable.
    cg_space_shape shape;
    cg_row_home home;
    const void *rows;
    const uint64_t *ids;
    // By rising id. A row's number is its place here.
    const uint32_t *slots;
    uint32_t count;
    bool has_steep_axes;

    uint32_t k;
    float least_key;
    bool as_distances;
    // By row number, and not padded.
    cg_results results;
    cg_search_counters *counters;
    void *scratch;

    // Zero at first, and moved on by each step: blocks have met those less than `reach` away, and
    // the thresholds last rose at `settled_reach`. The join is over once `share_done` is 1.
    uint32_t reach;
    uint32_t settled_reach;
    double share_done;
} cg_self_join;

#endif
