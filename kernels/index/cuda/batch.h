// The state of a search on the GPU.
//
// A search prunes in a round of phases. Each phase scans many more rows than the one before, keeps
// those whose bound reaches the k-th best key so far, and then raises that threshold. The first
// round scans codes. Queries for which that fails share a second, over the stored rows, which turns
// to float64 for crowds of rows that fp32 cannot tell apart. What is left is scored exactly. Every
// choice is made on the device, so the launches never change.
//
// For a large k the first round has two phases: a sample, from which the threshold is guessed, and
// all rows, after which the guess is checked. With scouts it also has two, and needs no check.
#ifndef CG_KERNELS_INDEX_CUDA_BATCH_H
#define CG_KERNELS_INDEX_CUDA_BATCH_H

#include "index/bound.h"
#include "index/search.h"

// Phases take rows in units of this many.
#define CG_UNIT_ROWS 16
#define CG_MAX_PHASES 12
// In one batch.
#define CG_MOST_TASKS 4096
// The largest sample that a threshold is guessed from.
#define CG_MOST_GUESSING_UNITS 1024
// The largest k for which probes are picked.
#define CG_MOST_PICKED_K 2048
// A task counts the bounds of its sample in so many bins.
#define CG_SURVEY_BINS 64
// What the scan on wgmma can keep in shared memory.
#define CG_RESIDENT_QUERY_BYTES (192 * 1024)
// No scan takes more queries at once.
#define CG_WIDEST_TILE 256
// After a batch has needed its second round, so many searches are ready for that.
#define CG_WARY_SEARCHES 1024
// So many queries share a pass in float64.
#define CG_CROWD_CHUNK 64
// So many queries share a pass of the product.
#define CG_PRODUCT_CHUNK 128

typedef enum cg_round { CG_OVER_CODES, CG_OVER_ROWS, CG_ROUNDS } cg_round;

typedef struct __attribute__((aligned(8))) cg_candidate {
    float bound;
    uint32_t slot;
} cg_candidate;

// A part, with what its view says.
typedef struct cg_part_state {
    cg_part part;
    cg_space_view view;
    // The code blocks of the parts before it, which places its queries in the scratch arrays.
    uint32_t first_block;
    // Likewise, each query's products with their bases.
    uint32_t first_product;
    int32_t lead_weight;
    cg_rung rungs[CG_LEVELS];
    // Its weight over the sum of the weights, so that summed bounds stay finite.
    double weight_share;
} cg_part_state;

// One query in one part.
typedef struct cg_coded_query {
    // For its code at each level, for the whole of that with a second digit, and for the product
    // with stored rows.
    cg_query_terms terms[CG_LEVELS];
    cg_query_terms refined_terms;
    cg_query_terms product_terms;
    cg_constant constant;
    // Not finite if the query is not.
    double squares;
    // Takes it to the length that its metric compares it at.
    double factor;
    double mean_length;
    float share;
    float centre_slack;
    // If it has a home: what that took off the `error` of its code's terms. They give no lower
    // bound.
    float home_slope;
} cg_coded_query;

// The parts whose keys are summed: all of them, or in a search of each separately, one.
typedef struct __attribute__((aligned(16))) cg_group {
    // In bytes a row, at each level: the cost of scanning, and for each phase that of the rows
    // which the queries expect to pass.
    float scan_costs[CG_LEVELS];
    float passing_costs[CG_MAX_PHASES][CG_LEVELS];
    // The queries that would gain from the second round, and the row reads that it would save.
    uint32_t product_queries;
    unsigned long long product_saving;
    // For each phase: the tasks that expect to be left with many rows to read, and those rows.
    uint32_t heavy_tasks[CG_MAX_PHASES];
    unsigned long long heavy_rows[CG_MAX_PHASES];
} cg_group;

// One query in one group.
typedef struct cg_task {
    // So many rows are known to reach this key, or the caller wants none below it.
    float least_key;
    // The first round drops rows below this too, and fails unless `least_key` then reaches it.
    float guessed_key;
    // For each round: the candidates, which may be more than were stored; and whether pruning was
    // given up.
    uint32_t candidates[CG_ROUNDS];
    bool gave_up[CG_ROUNDS];
    // No scan could help it.
    bool unprunable;
    // Its part is searched alone, and every row would tie.
    bool blank;
    bool heavy;
    bool wants_product;
    // The candidates that the next phase should add, at each level.
    float expected[CG_LEVELS];
    // In a range search: the share of the candidates that are likely to be hits.
    float hit_share;
    // Candidates that do not fit the list are marked in a bitmap at its end.
    bool spills[CG_ROUNDS];
    uint32_t marked[CG_ROUNDS];
    // Counts the blocks that have done their share of a step.
    uint32_t tickets;

    // Its list comes from the scan of crowds. No hit then has `least_key` and a higher id than
    // this.
    bool crowded;
    uint32_t crowd_candidates;
    uint64_t last_tying_id;
    // What the blocks of the last step have left for merging.
    uint32_t hits;
} cg_task;

// What a task's sample showed, from which the level of each later phase is chosen.
typedef struct cg_survey {
    // For a typical row: its error's share of a bound's slack at the top level, and how much higher
    // its bound is at each.
    float error;
    float rises[CG_LEVELS];
    // So many of the sample's rows have a bound of `lowest` + bin / `density` or more.
    float rows;
    float lowest;
    float density;
    float reaching[CG_SURVEY_BINS];
} cg_survey;

// A task, and the run of blocks that finishes it. All but the first are its helpers.
typedef struct __attribute__((aligned(16))) cg_role {
    uint32_t task;
    uint32_t first_block;
    uint32_t blocks;
} cg_role;

// What the first kernel finds in the view.
typedef struct cg_table_state {
    const uint32_t *live;
    const uint64_t *ids;
    uint32_t slots;
    // The length of the selection's list or, with none, `slots`; and how many of those are live.
    uint32_t rows;
    uint32_t live_rows;
    // If the second round has left out needless copies of rows, the length of its own list.
    bool thinned;
    uint32_t thinned_rows;
    uint32_t thinning_tickets;
    // The launches that the last step needs, for the rows that it has left to score.
    uint32_t legs;
} cg_table_state;

// Scratch for finding copies of rows.
typedef struct cg_twins {
    // 0 if none are looked for.
    uint32_t most_rows;
    uint32_t classes;
    // For each class of rows that may be equal: one of them, and [k + 1] low ids of its copies.
    uint32_t *models;
    unsigned long long *low_ids;
    // One bit for each row searched: it is a copy of its class's model.
    uint32_t *copies;
    uint32_t *kept;
} cg_twins;

// One batch of a cg_search.
typedef struct cg_batch {
    uint32_t first_query;
    uint32_t queries;
    uint32_t all_queries;
    uint32_t groups;
    uint32_t group_parts;
    uint32_t k;
    double total_weight;
    const uint32_t *selected;
    const uint32_t *own_slots;
    cg_masks masks;
    cg_results results;
    cg_hit_pool pool;
    cg_search_counters *counters;
    // NULL, or the word of cg_expect_easy_data.
    uint32_t *wary_searches;
    bool as_distances;

    bool runs[CG_ROUNDS];
    // Whether each round's scan is on wgmma, which lays the queries out in its own way.
    bool on_wgmma[CG_ROUNDS];
    // Every part's rows are on the device, where reading one more costs little.
    bool rows_are_near;
    bool guesses;
    bool scans_crowds;
    // That scan is the second round's only launch, and takes all its queries.
    bool only_scans_crowds;
    // The first round's probes are the candidates with the highest bounds, not the best of hands.
    bool picks_probes;
    // For each task, the rows that are scouted beside the sample; or 0.
    uint32_t scouts;
    uint32_t phases[CG_ROUNDS];
    uint32_t sample_units[CG_ROUNDS];
    // Each phase should multiply the rows so far by 2 to the power of this.
    uint32_t growth_shift;
    // Of a task's list of candidates, and of its probes.
    uint32_t capacity;
    uint32_t probes;
    uint32_t padded_queries;
    // The code blocks of the widest part, and of all.
    uint32_t widest_blocks;
    uint32_t all_blocks;
    // No part's basis has more vectors.
    uint32_t basis_rows;
    bool may_have_centres;
    bool finds_homes;
    // What scoring one row for one task reads at most, and how much of that is on the host.
    uint32_t row_values;
    uint32_t far_row_bytes;
    // The rows that are searched, as far as the host knows.
    uint32_t planned_rows;
    uint32_t helpers;
    uint32_t threads;

    // The step that is being launched.
    cg_round round;
    uint32_t phase;
    // For a scan of codes: the blocks that have the same queries, and the share that may stay
    // cached.
    uint32_t scan_slices;
    float kept_share;
    // For the last step: which of its launches this is.
    uint32_t leg;

    cg_table_state *table;
    cg_part_state *parts;
    cg_group *group_states;
    cg_task *tasks;
    cg_survey *surveys;
    // [part][query], and for each part [padded query][its columns] in one layout or another.
    cg_coded_query *coded;
    float *values;
    float *rests;
    float *products;
    uint8_t *codes;
    uint8_t *digits;
    uint8_t *halves;
    // [group][query]: the queries of the second round.
    uint32_t *product_queries;
    cg_candidate *candidates;
    cg_candidate *probed;
    cg_candidate *scouted;
    // [task][k]: for the scan of crowds, the best row of each hand.
    cg_candidate *crowd_hands;
    // For each block of the last step.
    cg_role *roles;
    // [2 helpers][k], and where k is too large for shared memory, a block's room for hits.
    cg_hit *lists;
    cg_hit *rooms;
    // For each task, the hits that are left in its own room.
    uint32_t *room_counts;
    cg_twins twins;
    // For each part, room for so many of its rows if they are pageable, as wide as fp32 codes.
    uint8_t *staged_rows;
    uint32_t staged_room;
    // Once such rows are scored: [query][slot] keys, which are all that the last step then reads.
    const float *fetched_keys;
} cg_batch;

// The most vectors that a part's basis may have when the job runs.
CG_INLINE uint32_t cg_most_basis_rows(const cg_search *job, const cg_part *part)
{
    const uint32_t dim = part->shape.dim;
    if (!job->captured || part->given_keys)
        return part->basis_rows;
    return dim >= CG_LEAST_AXES && dim <= CG_MOST_AXES ? dim : CG_MOST_CENTRES;
}

// For a query's products with a basis of at most so many vectors.
CG_INLINE uint32_t cg_product_room(uint32_t basis_rows)
{
    return basis_rows ? cg_code_length(basis_rows > CG_LEAST_AXES ? basis_rows : CG_LEAST_AXES) : 0;
}

// A scan for so many queries is bound by multiplying, which takes as long with one plane of a block
// as with both.
CG_INLINE bool cg_reads_whole_blocks(uint32_t queries)
{
    return queries > CG_WIDEST_TILE;
}

// In a sample, every row becomes a candidate, in its own place.
CG_INLINE bool cg_keeps_all(const cg_batch *batch, uint32_t phase)
{
    return phase == 0 && (batch->k > 0 || batch->phases[batch->round] > 1);
}

CG_INLINE bool cg_is_last_phase(const cg_batch *batch)
{
    return batch->phase + 1 == batch->phases[batch->round];
}

CG_INLINE bool cg_round_guesses(const cg_batch *batch)
{
    return batch->guesses && batch->round == CG_OVER_CODES;
}

CG_INLINE bool cg_scouts_now(const cg_batch *batch)
{
    return batch->scouts && batch->round == CG_OVER_CODES && batch->phase == 0;
}

// A block of so many threads keeps the best k in shared memory if this is at most its second
// number, and otherwise in global memory.
CG_INLINE uint32_t cg_hit_room(uint32_t k, uint32_t threads)
{
    return 2 * k + threads + 128;
}

// A room in global memory is sorted in runs of so many hits.
#define CG_SORTED_RUN 2048

CG_INLINE uint32_t cg_long_list_room(uint32_t k, uint32_t threads)
{
    return (cg_hit_room(k, threads) + CG_SORTED_RUN - 1) / CG_SORTED_RUN * CG_SORTED_RUN;
}

// So many threads of the steps that read rows fit an SM without spilling registers.
#define CG_RESIDENT_THREADS 512
// The last step's helpers can fill the device so many times.
#define CG_MOST_HELPER_WAVES 2
#define CG_SMALL_BLOCK 64
#define CG_SMALL_BLOCK_HITS 1024
#define CG_LARGE_BLOCK 256
#define CG_LARGE_BLOCK_HITS 2816

#endif
