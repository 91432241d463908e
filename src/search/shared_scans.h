// Concurrent calls of a few queries share their passes over the rows.
#ifndef CG_SEARCH_SHARED_SCANS_H
#define CG_SEARCH_SHARED_SCANS_H

#include "search/top_k.h"

// Runs a checked search: with others if it can, on its own stream if not, and later if it has
// `on_done`. It may change both arguments.
cgrt_error *cg_search_in_turn(cg_checked_query *query, cg_outputs *outputs);

void cg_lanes_close(cgrt_context *context);

#endif
