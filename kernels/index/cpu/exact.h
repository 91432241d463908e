// Exact keys: what a search returns, and what its bounds are bounds on.
#ifndef CG_KERNELS_INDEX_CPU_EXACT_H
#define CG_KERNELS_INDEX_CPU_EXACT_H

#include "index/cpu/kernels.h"
#include "index/cpu/loops.h"

// The parts that are summed.
typedef struct cg_scorer {
    const cg_index_loops *loops;
    const cg_index_view *view;
    const cg_part *parts;
    uint32_t part_count;
    // The one part has a weight of 1, whatever it says.
    bool unweighted;
} cg_scorer;

typedef struct cg_exact_query {
    uint32_t number;
    bool finite;
    // It is finite and, if its part is searched alone, not blank.
    bool has_hits;
    // Whether its key depends on a row's values. That of a zero query may not.
    bool reads_rows;
    double squares[CG_MAX_SPACES];
    // Each part's, padded like a row, end to end.
    double *values;
} cg_exact_query;

static inline double cg_weight_of(const cg_scorer *scorer, uint32_t part)
{
    return scorer->unweighted ? 1 : scorer->parts[part].weight;
}

// How many values a part has in a query.
static inline uint64_t cg_part_ld(const cg_part *part)
{
    return part->given_keys ? 0 : part->shape.ld;
}

// How many they all have.
uint64_t cg_scorer_ld(const cg_scorer *scorer);

// Fills in 1 to CG_TEAM_QUERIES, which have their `number`, and room in `values` for
// cg_scorer_ld().
void cg_load_queries(const cg_scorer *scorer, cg_exact_query *const *queries, uint32_t count);

// The keys of a query that is not finite mean nothing. A row that a given key makes no hit gets
// NaN.
void cg_exact_keys(const cg_scorer *scorer, const cg_exact_query *query, const uint32_t *slots,
                   uint64_t count, float *keys);

// Queries that want the same rows. Each gets the bits that it would get alone.
typedef struct cg_team {
    const cg_exact_query *queries[CG_TEAM_QUERIES];
    uint32_t count;
} cg_team;

// `keys` is [query][key_ld].
void cg_team_keys(const cg_scorer *scorer, const cg_team *team, const uint32_t *slots,
                  uint64_t count, float *keys, uint64_t key_ld);

// Repeats the last slot, of at least one, so that the list can be a cg_row_list.
static inline void cg_pad_slots(uint32_t *slots, uint64_t count)
{
    const uint32_t last = slots[count - 1];
    for (uint64_t i = 0; i < CG_LOOK_AHEAD; i++)
        slots[count + i] = last;
}

#endif
