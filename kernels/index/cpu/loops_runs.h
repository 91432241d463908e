// A tile of codes for AVX2, where widening a product to 32 bits costs as much as making it. So the
// products of a run of words are summed in 16 bits, and widened once. runs.h says why they fit.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_RUNS_H
#define CG_KERNELS_INDEX_CPU_LOOPS_RUNS_H

#include "index/cpu/loops_tiles.h"
#include "index/cpu/loops_x86.h"
#include "index/cpu/runs.h"

enum { TILE_COLUMNS = 2 * LANES };

// Written out for the same reason as add_pairs().
INLINE words add_to_run(words sums, words rows, words query)
{
    __asm__("vpaddw %1, %0, %0" : "+v"(sums) : "v"(pair_dots(rows, query)));
    return sums;
}

// Adds one run to the tile's sums, of which each row has two vectors from `column` on.
INLINE void multiply_run(const cg_tile_rows *rows, uint64_t first, const uint32_t *queries,
                         cg_tile_sums *sums, uint64_t column)
{
    words run[TILE_SUMS];
    UNROLL
    for (uint64_t i = 0; i < TILE_SUMS; i++)
        run[i] = load_words(queries + i % 2 * LANES);
    UNROLL
    for (uint64_t k = 0; k < CG_RUN_WORDS; k++) {
        queries += TILE_COLUMNS;
        UNROLL
        for (uint64_t i = 0; i < TILE_SUMS; i++)
            run[i] = add_to_run(run[i], (words){0} + rows->words[i / 2][first + k],
                                load_words(queries + i % 2 * LANES));
    }
    UNROLL
    for (uint64_t i = 0; i < TILE_SUMS; i++) {
        int32_t *place = &sums->whole[i / 2][column + i % 2 * LANES];
        store_words(place, add_pairs(load_words(place), (integers)run[i]));
    }
}

static CG_TARGET void tile_in_runs(const cg_tile_rows *rows, const uint32_t *queries,
                                   uint64_t depth, bool add, cg_tile_sums *sums, uint64_t column,
                                   cg_next_reads *next)
{
    for (uint64_t r = 0; !add && r < TILE_ROWS; r++)
        memset(&sums->whole[r][column], 0, TILE_COLUMNS * sizeof(int32_t));
    for (uint64_t first = 0; first < depth; first += CG_RUN_WORDS) {
        prefetch_some(next);
        multiply_run(rows, first, queries, sums, column);
        queries += cg_words_in_runs(CG_RUN_WORDS) * TILE_COLUMNS;
        if (first + CG_RUN_WORDS != CG_BLOCK_WORDS || rows->lead_weight == 1)
            continue;
        for (uint64_t i = 0; i < TILE_SUMS; i++) {
            int32_t *place = &sums->whole[i / 2][column + i % 2 * LANES];
            store_words(place, load_words(place) * rows->lead_weight);
        }
    }
}

#endif
