// A pass's batches of queries: how large they are, and bringing one to the device.
#ifndef CG_SEARCH_BATCH_H
#define CG_SEARCH_BATCH_H

#include "search/pass.h"

// How many queries a batch has, if each gets about so many hits, and the caller needs `extra_bytes`
// of scratch for each.
uint64_t cg_batch_size(const cg_pass *pass, uint64_t hits, uint64_t extra_bytes);

// Brings a batch of queries to the device, and scores the token spaces on these rows. What
// `scoring` points to lasts until the call's scratch is released.
cgrt_error *cg_batch_load(cg_pass *pass, uint64_t first, uint64_t count, cg_selection rows,
                          cg_scoring *scoring);

// The same under the queries' filters. It fills in all of a search job but its k and its outputs.
cgrt_error *cg_batch_load_search(cg_pass *pass, uint64_t first, uint64_t count, cg_search *job);
cgrt_error *cg_batch_search(cg_pass *pass, const cg_search *job);

#endif
