// Each query's best k rows.
#ifndef CG_SEARCH_TOP_K_H
#define CG_SEARCH_TOP_K_H

#include "search/batch.h"

// The order of a search's outputs.
enum { CG_HIT_IDS, CG_HIT_SCORES, CG_HIT_COUNTS };

void cg_top_k_outputs(cg_outputs *outputs, const cg_checked_query *query, cg_results arrays);

// The whole search, on the query's stream.
cgrt_error *cg_top_k_run(const cg_checked_query *query, cg_outputs *outputs);

// cg_batch_size, with room for the lists of rank fusion.
uint64_t cg_top_k_batch(const cg_pass *pass, uint64_t extra_bytes);

// Enqueues the search for a batch's best `k`, by the query's way of combining its spaces.
cgrt_error *cg_top_k(cg_pass *pass, uint64_t first, uint64_t count, uint64_t k, cg_results results);

#endif
