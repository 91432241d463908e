// Query codes for a tile that sums in 16 bits. A *run* is eight words of four codes. It has two
// such sums: one of each word's first two products, and one of its last two.
//
// A row's codes are stored with 128 added, so each sum starts from minus what that will add. It may
// wrap on the way, but it ends as 16 products with codes from -127 to 127. That fits 16 bits for
// every row, if the query's 16 codes are no heavier than CG_RUN_WEIGHT.
#ifndef CG_KERNELS_INDEX_CPU_RUNS_H
#define CG_KERNELS_INDEX_CPU_RUNS_H

#include <stdint.h>

#define CG_RUN_WORDS 8
// The most that the magnitudes of those codes may add up to.
#define CG_RUN_WEIGHT (INT16_MAX / 127)

// The words that so many words of codes take, with a word of starting sums before each run.
static inline uint64_t cg_words_in_runs(uint64_t word_count)
{
    return word_count + word_count / CG_RUN_WORDS;
}

// The largest sum of magnitudes among so many words of codes.
uint32_t cg_heaviest_run(const int8_t *codes, uint64_t word_count);
// Writes cg_words_in_runs(word_count) words.
void cg_lay_out_runs(const int8_t *codes, uint64_t word_count, void *runs);

#endif
