// A sparse space's share of the queries. The host sorts their terms, and jobs give the rows' keys.
#ifndef CG_SEARCH_SPARSE_PART_H
#define CG_SEARCH_SPARSE_PART_H

#include "search/pass.h"

// The last step in checking a part of any kind, whose offsets are known to be sound. A sparse one
// gets terms in place of its vectors, and no other may have any.
cgrt_error *cg_take_query_terms(const cg_checked_query *query, const cgrt_space_queries *theirs,
                                cg_query_part *part);

// Gives `part` its keys for `rows`. `keys` has room for the batch's, and then for its faults.
cgrt_error *cg_score_sparse_part(cg_pass *pass, const cg_query_part *asked, uint64_t first,
                                 uint64_t count, cg_selection rows, float *keys, cg_part *part);

#endif
