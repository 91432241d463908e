// Turns the pool of a range search into a list for each query, best first.
#ifndef CG_KERNELS_INDEX_ORDER_HITS_H
#define CG_KERNELS_INDEX_ORDER_HITS_H

#include "index/search.h"

typedef struct cg_order_hits {
    // They are overwritten. There is one at least.
    cg_hit *hits;
    uint32_t count;
    uint32_t query_count;
    // No query has more.
    uint32_t longest;
    bool as_distances;
    // The lists, one after another; and for each query, where its list ends.
    uint64_t *ids;
    float *scores;
    uint64_t *ends;
} cg_order_hits;

#endif
