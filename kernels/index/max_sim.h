// MaxSim: a row's key is the sum, over a query's tokens, of the best key among its own tokens.
#ifndef CG_KERNELS_INDEX_MAX_SIM_H
#define CG_KERNELS_INDEX_MAX_SIM_H

#include "index/search.h"

// The most tokens in a row, and in all the queries of a job.
#define CG_MAX_TOKENS 4096
#define CG_MAX_SIM_QUERIES 256

// A row's key depends on the row and the query alone.
typedef struct cg_max_sim {
    // A token space, from the view. Its rows are never pageable.
    cg_space_shape shape;
    const void *rows;
    const cg_token_span *spans;
    const uint32_t *live;
    uint32_t slots;
    // About how many tokens a row has.
    uint32_t row_tokens;
    // Here the list may repeat a slot, or hold CG_NO_SLOT.
    cg_selection selection;
    // The part of its places that the job scores.
    uint32_t first_place;
    uint32_t most_places;
    // A query need not score the rows that it does not want. The first has this number there.
    cg_masks masks;
    uint32_t first_masked;

    // Query i has the tokens from starts[i] up to starts[i + 1], which may be none. starts[0] is 0.
    const float *tokens;
    uint64_t token_ld;
    uint32_t query_count;
    uint32_t starts[CG_MAX_SIM_QUERIES + 1];

    // A part's `given_keys` and `given_faults`. Tokens that are not finite are scored as zeros.
    float *keys;
    uint32_t *faults;
} cg_max_sim;

// How many places cg_max_sim_slot takes.
CG_INLINE uint32_t cg_max_sim_places(const cg_max_sim *job)
{
    const uint32_t all = cg_places_in(job->selection, job->slots);
    const uint32_t left = all > job->first_place ? all - job->first_place : 0;
    return left < job->most_places ? left : job->most_places;
}

// CG_NO_SLOT where there is nothing to score.
CG_INLINE uint32_t cg_max_sim_slot(const cg_max_sim *job, uint32_t place)
{
    const uint32_t slot = cg_slot_in(job->selection, job->first_place + place);
    return job->selection.slots || cg_is_live(job->live, slot) ? slot : CG_NO_SLOT;
}

// Minus infinity is kept for rows with no tokens, so a sum that overflows stops short of it.
CG_INLINE float cg_max_sim_key(double sum)
{
    return fminf(fmaxf((float)sum, -FLT_MAX), FLT_MAX);
}

#endif
