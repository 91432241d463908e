// The operations of a token space that a sparse one, whose rows are runs too, takes as they are.
#ifndef CG_INDEX_KIND_TOKENS_H
#define CG_INDEX_KIND_TOKENS_H

#include "index/space.h"

cg_vector_extent cg_runs_extent(const cg_space *space, uint64_t slots);
void cg_runs_revive_slot(cg_space *space, uint32_t slot);
uint64_t cg_runs_list_stragglers(cg_space *space, uint64_t most, uint32_t *slots);
uint64_t cg_runs_list_obstacles(cg_space *space, uint64_t most, uint32_t *slots);

#endif
