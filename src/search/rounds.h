// Several calls' searches as one.
#ifndef CG_SEARCH_ROUNDS_H
#define CG_SEARCH_ROUNDS_H

#include "search/top_k.h"

// A call whose arrays are all in host memory.
typedef struct cg_member {
    struct cg_member *next;
    cg_checked_query *query;
    cg_outputs *outputs;
    cgrt_error *error;
} cg_member;

// Whether a round can take the spaces of a call that has queries of its own.
bool cg_parts_can_join(const cg_checked_query *query);

// Searches for each member, on a stream that nothing else uses meanwhile, and
// returns when all have their results or their errors. Unless there is only one, the members differ
// in no more than their vectors, k, thresholds and filters.
void cg_run_round(cg_member *members, cgrt_stream *stream);

#endif
