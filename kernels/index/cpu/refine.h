// Bounds rows again with a query's finest code, after tiles that took a coarser one. A row's code
// is a quarter of its bytes, and most rows need nothing more.
#ifndef CG_KERNELS_INDEX_CPU_REFINE_H
#define CG_KERNELS_INDEX_CPU_REFINE_H

#include "index/cpu/batch.h"

// Tightens the candidates' bounds with the query's own codes. Returns how many still reach the
// threshold, which are moved to the front.
uint64_t cg_refine(const cg_batch *batch, const cg_pruned_query *query, cg_candidate *list,
                   uint64_t count);

#endif
