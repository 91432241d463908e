// The body of a cg_index_loops table, included once for each instruction set after these:
//
//     CG_TARGET, LANES, TILE_ROWS, MULTIPLY_ADD   as for cpu/simd_loops.h
//     LOOPS_TABLE            the name of the table
//     FEW_QUERIES, ROWS_PER_HIT, TILE_CODE_LIMIT, TILE_FLIP   its constants
//     SHORT_ROWS_PER_HIT     another, which is ROWS_PER_HIT if left out
//     HAS_RUNS               defined where tiles are faster by loops_runs.h
//     widen, widen_halves, widen_bfloats   load LANES / 2 stored values as doubles
//     add_wide_product       sum + a x b in float64, fused or not
//     add_code_dots          adds to each lane the dot product of its four bytes of row and query
//     add_nibble_dots        the same for two vectors of rows' nibbles
//     load_every_fourth      the terms of every fourth slot of a list, end to end
//     look_up                each lane's entry of a table
//     lane_bits              a bit for each lane where a >= b
#include "index/cpu/loops_centring.h"
#include "index/cpu/loops_exact.h"
#include "index/cpu/loops_planes.h"
#include "index/cpu/loops_rotated.h"
#include "index/cpu/loops_tiles.h"
#include "index/cpu/loops_tokens.h"
#ifdef HAS_RUNS
#include "index/cpu/loops_runs.h"
#endif

#ifndef SHORT_ROWS_PER_HIT
#define SHORT_ROWS_PER_HIT ROWS_PER_HIT
#endif

const cg_index_loops LOOPS_TABLE = {.tile_rows = TILE_ROWS,
                                    .tile_columns = 2 * LANES,
                                    .few_queries = FEW_QUERIES,
                                    .rows_per_hit = ROWS_PER_HIT,
                                    .short_rows_per_hit = SHORT_ROWS_PER_HIT,
                                    .tile_code_limit = TILE_CODE_LIMIT,
                                    .tile_flip = TILE_FLIP,
                                    .measure = measure,
                                    .centre = centre,
                                    .centre_in_fp32 = centre_in_fp32,
                                    .accumulate = accumulate,
                                    .encode = encode,
                                    .encode_turned = encode_turned,
                                    .unpack = unpack,
                                    .decode_tile = decode_tile,
                                    .climb = climb,
                                    .list_reaching = list_reaching,
                                    .tile = tile,
#ifdef HAS_RUNS
                                    .tile_in_runs = tile_in_runs,
#endif
                                    .bound_tile = bound_tile,
                                    .sift_lanes = sift_lanes,
                                    .rank_lanes = rank_lanes,
                                    .screen = screen,
                                    .add_keys = add_keys,
                                    .as_floats = as_floats,
                                    .find_peaks = find_peaks};
