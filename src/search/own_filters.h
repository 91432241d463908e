// Filters that differ from query to query.
#ifndef CG_SEARCH_OWN_FILTERS_H
#define CG_SEARCH_OWN_FILTERS_H

#include "search/pass.h"

// The scratch memory that they need for each query of a batch.
uint64_t cg_own_filter_bytes(const cg_pass *pass);

// Whether the queries have so few rows in common that each is best searched alone.
bool cg_own_filters_divide(const cg_pass *pass);

// Enqueues what applies the filters of a batch's queries, and tells its job. What that then points
// to lasts until the call's scratch is released.
cgrt_error *cg_apply_own_filters(cg_pass *pass, uint64_t first, uint64_t count, cg_search *job);

#endif
