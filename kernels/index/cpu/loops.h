// The inner loops of the index's CPU kernels, one table for each instruction set.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_H
#define CG_KERNELS_INDEX_CPU_LOOPS_H

#include "cpu/simd.h"
#include "index/cpu/centring.h"
#include "index/cpu/planes.h"

// The most queries that share a pass over the rows.
#define CG_CHUNK_QUERIES 64
#define CG_MOST_TILE_ROWS 12
#define CG_SHORT_ROW 768
// A tile multiplies words of four bytes: a float, or four codes. It takes so many at a time.
#define CG_TILE_DEPTH 256

#define CG_BLOCK_WORDS (CG_CODE_BLOCK / 4)

typedef struct __attribute__((aligned(64))) cg_tile_rows {
    uint32_t words[CG_MOST_TILE_ROWS][CG_TILE_DEPTH];
    // With codes, the sums of the first CG_BLOCK_WORDS are multiplied by this.
    uint32_t lead_weight;
    // How many columns they are multiplied by, in all. The last tile may have only half of its own.
    uint32_t columns;
} cg_tile_rows;

// For each row and query. A sum of codes is an int32, and that of values a float.
typedef union cg_tile_sums {
    int32_t whole[CG_MOST_TILE_ROWS][CG_CHUNK_QUERIES];
    float real[CG_MOST_TILE_ROWS][CG_CHUNK_QUERIES];
} cg_tile_sums;

// One row's bound for each query of a chunk.
typedef float cg_lane_bounds[CG_CHUNK_QUERIES];

// Cache lines that tiles prefetch as they go. Asking for them all at once would stall until most
// had arrived.
#define CG_LINES_AT_ONCE 4
typedef struct cg_next_reads {
    const uint8_t *lines[CG_MOST_TILE_ROWS * CG_TILE_DEPTH / 16];
    // Both are multiples of CG_LINES_AT_ONCE.
    uint64_t count;
    uint64_t done;
} cg_next_reads;

// The cg_query_terms of a chunk of queries, a lane for each.
typedef struct cg_lane_terms {
    float scale[CG_CHUNK_QUERIES];
    float share[CG_CHUNK_QUERIES];
    float error[CG_CHUNK_QUERIES];
    float length[CG_CHUNK_QUERIES];
    // What the 128 in the rows' codes adds to a sum.
    uint32_t excess[CG_CHUNK_QUERIES];
} cg_lane_terms;

// A scan for one query takes so many rows at a time.
#define CG_ROWS_ABREAST 4

// What one query's bounds need at a rung.
typedef struct cg_query_rung {
    cg_query_terms terms;
    cg_rung rung;
    // By how much the sum of products with the stored nibbles exceeds that with the code.
    uint32_t excess;
} cg_query_rung;

typedef struct cg_query_code {
    const int8_t *codes;
    // NULL, or what each centre adds to a bound.
    const float *centres;
    uint32_t lead_weight;
    cg_query_rung at[CG_LEVELS];
} cg_query_code;

// One query's bounds on some rows, at one level. Both arrays have room up to a multiple of 16.
typedef struct cg_climb {
    const cg_query_code *query;
    // What has been read already. `carried` has its sum for each row, and gets the new one.
    cg_rung from;
    uint32_t level;
    uint32_t *carried;
    // Nothing has prefetched the first rows.
    bool is_cold;
    // uppers (+)= weight x each row's bound.
    float weight;
    bool add;
    float *uppers;
} cg_climb;

// What turns a tile's sums into bounds.
typedef struct cg_tile_terms {
    const cg_lane_terms *queries;
    // NULL, or what each centre adds.
    cg_lane_bounds *centres;
    uint64_t columns;
    bool of_codes;
    float weight;
    bool add;
} cg_tile_terms;

// A vector's products with the axes. A code stands for those of each block, times its gain and the
// unit. The gains bring them to about unit length.
typedef struct cg_turned {
    const float *products;
    uint32_t dim;
    double unit;
    double gains[CG_MOST_AXIS_BLOCKS];
} cg_turned;

typedef struct cg_block_sizes {
    double length;
    double fine_error;
    double coarse_error;
} cg_block_sizes;

// Some of a space's rows. The list may be read for CG_LOOK_AHEAD slots past its end, to prefetch.
#define CG_LOOK_AHEAD 32
typedef struct cg_row_list {
    const cg_space_view *space;
    const cg_space_shape *shape;
    const uint32_t *slots;
    uint32_t count;
} cg_row_list;

// So many queries can share the reading of a row in float64.
#define CG_TEAM_QUERIES 4
#define CG_KEYS_ABREAST 8

// The exact keys of some rows, for 1 query or CG_TEAM_QUERIES.
typedef struct cg_key_task {
    cg_row_list rows;
    uint32_t query_count;
    // In place of one query, there is one for each slot of the list, even past its end. The rows
    // are then fp32.
    bool paired;
    const double *const *queries;
    const double *query_squares;
    // totals[query][row] gains weight x the key. Each line ends on a multiple of CG_KEYS_ABREAST.
    double weight;
    double *totals;
    uint64_t total_ld;
} cg_key_task;

// A screen judges only vectors whose squares are within this factor of 1, so that nothing in it can
// overflow, and what underflows is negligible.
#define CG_MOST_SCREENED_SQUARES 0x1p40F

typedef struct cg_screen {
    uint32_t metric;
    float query_squares;
    float least_key;
    // A few times the error of an fp32 product, as a share of its vectors' lengths.
    float slack;
} cg_screen;

// A token's part in the bound on a pair's key, which is
// (their sum x stored gain + stored margin) x asked gain - both costs.
typedef struct cg_token_terms {
    double *gains;
    double *margins;
    double *costs;
} cg_token_terms;

// For each query token: its highest bound, the stored token that has it, and the next highest.
typedef struct cg_token_peaks {
    double highest[CG_BLOCK_COLUMNS];
    double likeliest[CG_BLOCK_COLUMNS];
    double second[CG_BLOCK_COLUMNS];
} cg_token_peaks;

typedef struct cg_index_loops {
    uint32_t tile_rows;
    uint32_t tile_columns;
    // Up to so many queries, it is faster to climb the rungs for each than to use tiles.
    uint32_t few_queries;
    // Codes leave about twice as many rows to read as a product does. They make up for it in a
    // batch when there are so many rows for each hit.
    uint32_t rows_per_hit;
    // The same for rows of up to CG_SHORT_ROW values, whose codes leave fewer.
    uint32_t short_rows_per_hit;
    // The largest code of a query in a tile, and what is flipped in a row's codes, once 128 is
    // added.
    uint32_t tile_code_limit;
    uint8_t tile_flip;

    // Fills in the length and `along_mean`.
    cg_measures (*measure)(const cg_rest *rest);
    // So many values from `first` on, times `multiplier`. Both numbers are multiples of 8.
    void (*centre)(const cg_rest *rest, uint64_t first, uint64_t count, double multiplier,
                   float *centred);
    // values x factor - mean, rounded once or twice. `mean` and `centred` end on whole vectors.
    void (*centre_in_fp32)(const float *values, float factor, const float *mean, uint64_t count,
                           float *centred);
    // total += values x factor
    void (*accumulate)(const cg_rest *rest, double *total);

    // No value of a code exceeds `limit`. From the reach, this fills in the scale and the errors.
    void (*encode)(const cg_rest *rest, uint32_t limit, uint32_t centre, cg_code_lines lines,
                   cg_measures *measures);
    // The same on axes. It returns the scale, and measures each block.
    float (*encode_turned)(const cg_turned *turned, uint32_t limit, cg_code_lines lines,
                           cg_block_sizes *blocks);
    // Joins the planes of so many blocks into values, and flips bits in each.
    void (*unpack)(cg_code_lines lines, uint64_t blocks, uint8_t flip, void *values);
    // Lays out `depth` words of each row's code, from word `first` on, and lists what a later tile
    // will read.
    void (*decode_tile)(const cg_row_list *rows, uint64_t first, uint64_t depth, cg_tile_rows *tile,
                        cg_next_reads *next);
    void (*climb)(const cg_row_list *rows, const cg_climb *climb);

    // Lists the places of the bounds that reach the threshold, and returns their number.
    uint32_t (*list_reaching)(const float *uppers, uint32_t count, float threshold,
                              uint32_t *places);
    // sums[row][column + j] (+)= rows[row] . queries[][j], for a tile. `queries` is
    // [depth][tile_columns].
    void (*tile)(const cg_tile_rows *rows, const uint32_t *queries, uint64_t depth, bool of_codes,
                 bool add, cg_tile_sums *sums, uint64_t column, cg_next_reads *next);
    // The same for codes that are laid out as runs.h says. NULL where that would be no faster.
    void (*tile_in_runs)(const cg_tile_rows *rows, const uint32_t *queries, uint64_t depth,
                         bool add, cg_tile_sums *sums, uint64_t column, cg_next_reads *next);
    // uppers (+)= weight x the bounds that follow from a tile's sums.
    void (*bound_tile)(const cg_row_list *rows, const cg_tile_sums *sums,
                       const cg_tile_terms *terms, cg_lane_bounds *uppers);
    // `uppers` is so many cg_lane_bounds. Bit j of passed[row] says whether the row's bound reaches
    // the threshold of query j.
    void (*sift_lanes)(const float *uppers, uint64_t rows, const float *thresholds,
                       uint64_t columns, uint64_t *passed);
    // For each query, a cutoff that `rank` rows reach, and few more: it deals the rows into hands,
    // and ranks the hands' peaks. `peaks` is scratch, [hands][columns].
    void (*rank_lanes)(const float *uppers, uint64_t rows, uint64_t columns, uint32_t rank,
                       uint64_t hands, float *peaks, float *cutoffs);

    // From a query's products with rows, and their squares: -1 for a row whose key is surely below
    // the least, and 0 for the others. `verdicts` has room up to a multiple of 16.
    void (*screen)(const cg_screen *screen, const float *dots, const float *squares, uint32_t count,
                   float *verdicts);
    // The order of its sums is fixed: scores depend on it.
    void (*add_keys)(const cg_key_task *task);

    // So many stored vectors as fp32: they themselves, or `buffer` filled from them.
    cg_operand (*as_floats)(const cg_space_shape *shape, const void *rows, uint64_t count,
                            float *buffer);
    // `sums` is [rows][CG_BLOCK_COLUMNS].
    void (*find_peaks)(const float *sums, uint64_t rows, const cg_token_terms *stored,
                       uint64_t columns, const cg_token_terms *asked, cg_token_peaks *peaks);
} cg_index_loops;

extern const cg_index_loops cg_index_loops_generic;
extern const cg_index_loops cg_index_loops_avx2;
extern const cg_index_loops cg_index_loops_avx_vnni;
extern const cg_index_loops cg_index_loops_avx512;
extern const cg_index_loops cg_index_loops_vnni;
extern const cg_index_loops cg_index_loops_neon;

// The best that the processor has, within the instruction set that the backend chose.
const cg_index_loops *cg_index_loops_for(const cg_simd *simd);

#endif
