// The state of a search on the CPU.
//
// Queries go in batches, as many as the scratch holds. A batch is cut into chunks, whose queries
// share a pass over the rows, and each pass into slices, one for each thread that works on it. A
// batch has three steps: prepare each query (queries.c); scan each slice of each chunk (scan.c),
// keeping for each query the rows whose bound reaches its threshold; and finish each query
// (candidates.c).
#ifndef CG_KERNELS_INDEX_CPU_BATCH_H
#define CG_KERNELS_INDEX_CPU_BATCH_H

#include "index/cpu/best.h"
#include "index/cpu/exact.h"
#include "index/cpu/runs.h"

// A scan takes a stretch of at most so many slots at a time, and looks at its candidates after each
// block.
#define CG_BLOCK_ROWS 96
#define CG_STRETCH_ROWS 768
// Fewer queries are scored directly where more would share a product.
#define CG_LEAST_PRODUCT_QUERIES 3
// With so many hands, ranking their peaks takes about a tenth more rows than it needs.
#define CG_HANDS_PER_HIT 6
// Rows climb the ladder together once there are so many, which hides the wait for memory. After
// tiles they go sooner, while the cache still holds them.
#define CG_ENOUGH_CLIMBERS (2 * CG_BLOCK_ROWS)
#define CG_ENOUGH_TILE_CLIMBERS 32
#define CG_CLIMBER_ROOM (CG_ENOUGH_CLIMBERS + CG_BLOCK_ROWS + CG_LOOK_AHEAD)
#define CG_REMEMBERED_KEYS 8
#define CG_TWIN_CELLS 2048

typedef struct __attribute__((aligned(64))) cg_pruned_query {
    cg_exact_query exact;
    // Otherwise every row is scored directly.
    bool prunable;
    // As its chunk does.
    bool refines;
    cg_constant constant;
    // Rows whose bounds are lower are no hits. Any slice may raise it. NaN lets nothing pass.
    _Atomic float threshold;
    // For each part, unless the chunk starts with a product.
    cg_query_code *codes;
    // The best that any slice has found, which gives a higher threshold than each one's own. A
    // slice that finds it in use goes on without.
    _Alignas(64) atomic_flag sharing;
    cg_best shared;
} cg_pruned_query;

// A chunk's queries as tiles take them, for one part: [tile][word][lane].
typedef struct __attribute__((aligned(64))) cg_lanes {
    // Tiles of values have only the top level.
    cg_lane_terms terms[CG_LEVELS];
    cg_lane_bounds *centres;
    uint32_t *words;
} cg_lanes;

typedef struct __attribute__((aligned(64))) cg_chunk {
    // Its place in the batch.
    uint32_t first;
    uint32_t count;
    // The count in halves of a tile or, in runs, whole ones.
    uint32_t columns;
    // How each slice starts: the coarse plan climbs rungs, and the fine one multiplies tiles.
    cg_plan plan;
    // Whether its tiles of codes sum in runs, which is faster but needs coarser queries.
    bool in_runs;
    // Whether its queries have finer codes than those in its tiles.
    bool refines;
    // For each part; NULL if the chunk cannot use them.
    cg_lanes *code_lanes;
    cg_lanes *value_lanes;
    // Its queries have few rows in common, so each reads only its own.
    bool apart;
} cg_chunk;

// A row that may be a hit: its bound, as bits that sort like it, above its slot.
typedef uint64_t cg_candidate;

// The level at which a scan reads every row, and what it has seen there of late.
typedef struct cg_pace {
    uint32_t level;
    uint64_t rows;
    uint64_t passed;
    // How many verdicts must pass before it tries a lower level: now, and after the next failure.
    uint32_t pause;
    uint32_t patience;
} cg_pace;

// The ladders of all the parts, added up.
typedef struct cg_ladder {
    // What each level reads of a row: cache lines for one query, and whole blocks in a tile.
    uint32_t lines[CG_LEVELS];
    uint32_t blocks[CG_LEVELS];
    // What a query has to be multiplied by.
    uint64_t basis_values;
    bool has_axes;
} cg_ladder;

// One slice's findings for one query.
typedef struct __attribute__((aligned(64))) cg_findings {
    cg_pace pace;
    // Lists of CG_CLIMBER_ROOM: the slots that passed the scan's level, and then each part's sums.
    uint32_t *climbers;
    uint32_t climber_count;
    // These passed the top level.
    cg_candidate *waiting;
    uint32_t waiting_count;
    // With so many waiting, the best are scored to raise the threshold.
    uint32_t limit;
    // Too many stayed above the threshold, so each is now scored while the cache holds its row.
    bool eager;
    cg_best best;
    // Whether it offers its hits to the query's shared ones too.
    bool shares;
    // The keys of rows that others are copies of.
    struct {
        uint32_t slot;
        float key;
    } remembered[CG_REMEMBERED_KEYS];
    // How many rows went through each plan, had to climb, joined the waiting, and were read.
    uint64_t rows_by_plan[CG_PLAN_DIRECT + 1];
    uint64_t refined;
    uint64_t kept;
    uint64_t read;
} cg_findings;

// The rows last seen with each print of their terms, and what each slot was found to copy.
typedef struct cg_twins {
    bool ready;
    struct {
        uint32_t print;
        uint32_t slot;
    } by_print[CG_TWIN_CELLS];
    struct {
        uint32_t slot;
        uint32_t original;
    } by_slot[CG_TWIN_CELLS];
} cg_twins;

// What a thread needs to scan a slice.
typedef struct __attribute__((aligned(64))) cg_scan_memory {
    // Of the stretches that this slice takes first, and others when they have none left.
    _Atomic uint32_t stretches_taken;
    char gap[CG_CACHE_LINE - sizeof(uint32_t)];
    cg_tile_rows rows;
    cg_tile_sums sums;
    cg_lane_bounds uppers[CG_BLOCK_ROWS];
    uint32_t slots[CG_STRETCH_ROWS + CG_LOOK_AHEAD];
    cg_twins twins;
    // For queries that are apart: the rows of each that are still to be scanned.
    uint32_t own_counts[CG_CHUNK_QUERIES];
    uint32_t own_slots[CG_CHUNK_QUERIES][CG_BLOCK_ROWS + CG_LOOK_AHEAD];
    // For the batch's `opening_rows`, with room behind them to read ahead and for the hands' peaks.
    uint32_t *opening_slots;
    cg_lane_bounds *opening_uppers;
} cg_scan_memory;

typedef struct cg_batch {
    const cg_cpu *cpu;
    const cg_search *job;
    // The most that it plans for.
    uint64_t threads;
    cg_scorer scorer;
    cg_ladder ladder;
    // NULL, or the rows are a caller's: they have no codes, ids or bitmap of the live ones, and
    // have not been checked. It becomes 1 if one may not be finite.
    uint32_t *doubt;
    // Bounds are of the key over `total_weight`, which keeps them within fp32.
    double total_weight;
    float weight_shares[CG_MAX_SPACES];
    // The slots, or the entries of the selection, that a pass goes through; and the live ones.
    uint32_t places;
    uint32_t rows;
    uint32_t stretch_rows;
    // The most that may wait in one cg_findings, besides those that have just come.
    uint32_t most_waiting;
    // How many rows a batch bounds before it scores any: whole stretches, or none.
    uint32_t opening_rows;
    uint32_t first_query;
    uint32_t query_count;
    // Where the results of the job's first query go.
    uint64_t first_line;
    uint32_t chunk_queries;
    uint32_t slices;

    cg_chunk *chunks;
    cg_pruned_query *queries;
    // [query][slice], as are the lists that they point to.
    cg_findings *findings;
    // [chunk][slice]
    cg_scan_memory *scan_memory;
    // Each query has so many bytes for its own use.
    char *query_memory;
    uint64_t query_bytes;
} cg_batch;

// A tile takes four values of a code in a word.
static inline uint64_t cg_code_words(const cg_space_shape *shape)
{
    return cg_code_length(shape->dim) / 4;
}

// A tile reads both planes of each block that it reads. On axes, each level has an eighth more.
static inline cg_rung cg_tile_rung(const cg_codes *codes, uint32_t dim, uint32_t level)
{
    const uint16_t blocks =
        cg_has_axes(codes)
            ? (uint16_t)cg_div_ceil((uint64_t)cg_code_blocks(dim) * (level + 1), CG_LEVELS)
            : cg_rung_at(codes, dim, level).high;
    return (cg_rung){blocks, blocks};
}

// The words that a query takes in a chunk's tiles, for so many words of a row.
static inline uint64_t cg_lane_words(const cg_chunk *chunk, bool of_codes, uint64_t words)
{
    return of_codes && chunk->in_runs ? cg_words_in_runs(words) : words;
}

static inline cg_candidate cg_candidate_of(float bound, uint32_t slot)
{
    return (uint64_t)cg_ordered_bits(bound) << 32 | slot;
}

// A bit for each of the chunk's queries that wants this slot. The job has masks.
static inline uint64_t cg_lanes_wanting(const cg_batch *batch, const cg_chunk *chunk, uint32_t slot)
{
    const uint32_t first = batch->first_query + chunk->first;
    uint64_t lanes = 0;
    for (uint32_t query = first; query < first + chunk->count; query += 32 - query % 32)
        lanes |= (uint64_t)(*cg_mask_word(batch->job->masks, query, slot) >> query % 32)
                 << (query - first);
    return lanes & UINT64_MAX >> (CG_CHUNK_QUERIES - chunk->count);
}

static inline float cg_threshold_of(const cg_pruned_query *query)
{
    return atomic_load_explicit(&query->threshold, memory_order_relaxed);
}

#endif
