// The best row of each query's best k groups.
#ifndef CG_SEARCH_GROUPS_H
#define CG_SEARCH_GROUPS_H

#include "search/outputs.h"

// For a query with `group_by`, and the outputs of a search. It returns when it is done.
cgrt_error *cg_search_groups(const cg_checked_query *query, const cg_outputs *outputs);

#endif
