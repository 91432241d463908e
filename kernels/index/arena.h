// Lays arrays out in one block of scratch memory. The same steps run twice: with no memory, to find
// its size, and then with it.
#ifndef CG_KERNELS_INDEX_ARENA_H
#define CG_KERNELS_INDEX_ARENA_H

#include "numerics.h"

typedef struct cg_arena {
    // With NULL it only counts, and every array is NULL.
    char *start;
    // A power of two. Each array takes a multiple of it.
    uint64_t alignment;
    uint64_t used;
} cg_arena;

CG_INLINE cg_arena cg_arena_at(void *start, uint64_t alignment)
{
    const cg_arena arena = {(char *)start, alignment, 0};
    return arena;
}

CG_INLINE void *cg_arena_take(cg_arena *arena, uint64_t bytes)
{
    void *taken = arena->start ? arena->start + arena->used : NULL;
    arena->used += (bytes + arena->alignment - 1) & ~(arena->alignment - 1);
    return taken;
}

// Points `array` at room for so many of its elements.
#define CG_TAKE(arena, array, count) \
    ((array) = (__typeof__(array))cg_arena_take(arena, (uint64_t)(count) * sizeof *(array)))

#endif
