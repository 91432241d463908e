// One call's pass over a snapshot: its rows, and its queries a batch at a time.
#ifndef CG_SEARCH_PASS_H
#define CG_SEARCH_PASS_H

#include "search/outputs.h"
#include "search/slices.h"

// A list that all queries share is packed for each of them, if it is no longer.
#define CG_LONGEST_PACKED_LIST 1024

typedef struct cg_pass {
    const cg_checked_query *query;
    cg_kernel_call call;
    cg_snapshot *snapshot;
    const cg_index_view *view;
    cg_view_cell cell;
    // The rows that pass the filters that all queries share, unless those are packed.
    cg_selection selection;
    // A bit for each space that a hit must have a vector in, and that some row has none in.
    uint32_t needed_spaces;
    // Those of the batch that is being loaded, if its queries have filters of their own.
    cg_masks masks;
    uint64_t query_count;
    // For stored queries, their slots; and on the device, if a row is no hit of its own query.
    uint32_t *slots;
    uint32_t *own_slots;
    cg_slices slices;

    // NULL for a call whose results are not the caller's arrays.
    cg_outputs *outputs;
    cg_mailbox mailbox;
    // Each batch is one launch; and that launch tests the rows itself.
    bool one_launch;
    bool packs_filters;
    // The end of such launches is seen in the outputs, which were blank.
    bool watches_outputs;
} cg_pass;

// Takes a snapshot, and finds the slots of the query's ids. Close the pass whether or not this
// succeeds. That passes `error` on, and waits for the results if the call must.
cgrt_error *cg_pass_open(cg_pass *pass, const cg_checked_query *query, cg_outputs *outputs);
cgrt_error *cg_pass_close(cg_pass *pass, cgrt_error *error);

static inline bool cg_pass_is_filtered(const cg_pass *pass)
{
    return cg_query_is_filtered(pass->query) || pass->needed_spaces;
}

// A kernel path that is forced is to be what runs, and only a search in steps uses one.
static inline bool cg_pass_must_step(const cg_pass *pass)
{
    return pass->query->index->context->forced_path != CGRT_KERNEL_PATH_AUTO;
}

// How many rows may have a vector in a space.
uint32_t cg_pass_rows_in(const cg_pass *pass, uint32_t space);

// The slots of ids that must be in the snapshot. With `padded`, UINT64_MAX gives CG_NO_SLOT.
cgrt_error *cg_pass_find(const cg_pass *pass, uint64_t count, const uint64_t *ids, bool padded,
                         uint32_t *slots);

// Starts the kernel call, and runs the filter. `k` is 0 unless the call is for each query's best k.
cgrt_error *cg_pass_start(cg_pass *pass, uint64_t k);

// Waits for the filter, so that batches are planned for the rows that passed and not for the most
// that could have. That pays from so many queries on.
#define CG_WORTH_COUNTING 512
cgrt_error *cg_pass_count_rows(cg_pass *pass);

// Scratch memory, or NULL for no bytes.
cgrt_error *cg_pass_take(cg_pass *pass, uint64_t bytes, void **block);

// Copies host memory to scratch memory for the pass's kernels, and has read it all when it returns.
cgrt_error *cg_pass_send(cg_pass *pass, void *device, const void *host, uint64_t bytes);

// For one query's ids, scores and count.
static inline uint64_t cg_results_bytes(uint64_t k)
{
    return k * (sizeof(uint64_t) + sizeof(float)) + sizeof(uint64_t);
}

// Scratch memory for `lists` lists of `k` hits.
cgrt_error *cg_pass_take_results(cg_pass *pass, uint64_t lists, uint64_t k, cg_results *results);

// All of a part but its queries.
cg_part cg_pass_part(const cg_pass *pass, const cg_query_part *asked);

#endif
