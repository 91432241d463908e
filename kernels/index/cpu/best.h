// The best hits so far. A few are kept in a heap. Many are piled up, and cut back now and then.
#ifndef CG_KERNELS_INDEX_CPU_BEST_H
#define CG_KERNELS_INDEX_CPU_BEST_H

#include "index/search.h"

typedef struct cg_best {
    // Once it is full, no hit that is worse than the first can be among the best.
    cg_hit *hits;
    uint32_t count;
    // At least 1.
    uint32_t wanted;
    // `wanted`, or cg_best_room(). `hits` has room for every hit that is offered, up to so many.
    uint32_t room;
} cg_best;

static inline uint32_t cg_best_room(uint32_t wanted)
{
    return wanted < 16 ? wanted : 3 * wanted;
}

static inline bool cg_best_is_full(const cg_best *best)
{
    return best->wanted && best->count >= best->wanted;
}

// Bits that sort as the floats do. Both zeros have the same.
static inline uint32_t cg_ordered_bits(float value)
{
    const uint32_t bits = cg_float_bits(value + 0);
    return bits ^ ((0U - (bits >> 31)) | 1U << 31);
}

void cg_best_offer(cg_best *best, cg_hit hit);

// The same for rows whose keys are no NaNs. With no `ids`, each id is its slot.
void cg_best_offer_rows(cg_best *best, const uint64_t *ids, const uint32_t *slots,
                        const float *keys, uint32_t count);

// Drops all but the best `wanted`, so that the first is the worst of those.
void cg_best_trim(cg_best *best);

// Puts the best `wanted` first, in order. `spare` has room for `count` more.
void cg_sort_hits(cg_hit *hits, cg_hit *spare, uint32_t count, uint32_t wanted);

// Sorts the hits into one line of the results. `spare` has room for as many more.
void cg_best_write(cg_best *best, cg_hit *spare, const cg_results *results, uint64_t line,
                   bool finite, bool as_distances);

#endif
