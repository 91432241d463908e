// One call's pass over a snapshot: its rows, and its queries a batch at a time.
#ifndef CG_SEARCH_PASS_H
#define CG_SEARCH_PASS_H

#include "search/filters.h"

typedef struct cg_pass {
    const cg_checked_query *query;
    cg_kernel_call call;
    cg_snapshot *snapshot;
    const cg_index_view *view;
    cg_view_cell cell;
    cg_selection selection;
    uint64_t query_count;
    // For stored queries, their slots, then those of the ids that the pass was opened with.
    uint32_t *slots;
    // NULL, or the queries' slots on the device, if a row is no hit of its own query.
    uint32_t *own_slots;
} cg_pass;

// Takes a snapshot, and finds the slots of the query's ids and of `count` more. Close the pass
// whether or not this succeeds; that passes `error` on.
cgrt_error *cg_pass_open(cg_pass *pass, const cg_checked_query *query, uint64_t count,
                         const uint64_t *ids);
cgrt_error *cg_pass_close(cg_pass *pass, cgrt_error *error);

// Starts the kernel call, and runs the filter.
cgrt_error *cg_pass_start(cg_pass *pass);

// Scratch memory, or NULL for no bytes.
cgrt_error *cg_pass_take(cg_pass *pass, uint64_t bytes, void **block);

// For one query's ids, scores and count.
static inline uint64_t cg_results_bytes(uint64_t k)
{
    return k * (sizeof(uint64_t) + sizeof(float)) + sizeof(uint64_t);
}

// Scratch memory for `lists` lists of `k` hits.
cgrt_error *cg_pass_take_results(cg_pass *pass, uint64_t lists, uint64_t k, cg_results *results);

// Copies these rows of each pageable output from the scratch memory that stood in for them.
cgrt_error *cg_pass_deliver(cg_pass *pass, const cg_array *outputs, void *const *stand_ins,
                            unsigned output_count, uint64_t first, uint64_t count);

// How many queries a batch has, if the caller needs `extra_bytes` of scratch for each.
uint64_t cg_pass_batch(const cg_pass *pass, uint64_t extra_bytes);

// Brings a batch of queries to the device, and scores the token spaces. What `scoring` points to
// lasts until the call's scratch is released.
cgrt_error *cg_pass_load(cg_pass *pass, uint64_t first, uint64_t count, cg_scoring *scoring);

// The same, and fills in all of a search job but its k and its outputs.
cgrt_error *cg_pass_load_search(cg_pass *pass, uint64_t first, uint64_t count, cg_search *job);
cgrt_error *cg_pass_search(cg_pass *pass, const cg_search *job);

// cg_pass_batch, with room for the lists of rank fusion.
uint64_t cg_top_k_batch(const cg_pass *pass, uint64_t extra_bytes);

// Enqueues the search for a batch's best `k`, by the query's way of combining its spaces.
cgrt_error *cg_top_k(cg_pass *pass, uint64_t first, uint64_t count, uint64_t k, cg_results results);

#endif
