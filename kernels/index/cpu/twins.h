// Finds rows that are copies of earlier ones, so that a batch compares each only once.
#ifndef CG_KERNELS_INDEX_CPU_TWINS_H
#define CG_KERNELS_INDEX_CPU_TWINS_H

#include "index/cpu/batch.h"

// An earlier row with the same values, or the row itself.
uint32_t cg_original_of(const cg_scorer *scorer, cg_twins *twins, uint32_t slot);

#endif
