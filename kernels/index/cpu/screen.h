// A few queries on a caller's rows, which have no codes. Products in fp32 rule out most rows, in
// one pass that also measures them, and only the others are scored.
#ifndef CG_KERNELS_INDEX_CPU_SCREEN_H
#define CG_KERNELS_INDEX_CPU_SCREEN_H

#include "index/cpu/slice.h"

// Takes a block of neighbouring rows for those of the lanes that gain by it. Returns the others.
uint64_t cg_screen_rows(cg_slice *s, const uint32_t *slots, uint32_t count, uint64_t lanes);

#endif
