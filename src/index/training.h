// Finding the basis that a space's rows deserve, if any. That takes many short steps, and other
// writes may come between them. The result goes into the space's shadow, which has its mean.
#ifndef CG_INDEX_TRAINING_H
#define CG_INDEX_TRAINING_H

#include "index/sample.h"

// Whether so many vectors are worth a look.
bool cg_may_have_basis(const cg_space *space, uint64_t vectors);

// Sets the shadow's `training`. Unless its `is_better`, a basis that still serves will be kept.
cgrt_error *cg_training_begin(cg_space *space, const cg_slot_source *source);

// Takes steps until their work, which it takes from `bytes`, has used that up. The last step clears
// the shadow's `training`, and sets `is_better` if the space should change its basis.
cgrt_error *cg_training_advance(cg_space *space, cg_index_work *work, const cg_slots *slots,
                                uint64_t *bytes);

// All the steps, for a write. On the CPU new axes would slow it several times over, so the space is
// left to await them.
cgrt_error *cg_training_finish_in_write(cg_space *space, cg_index_work *work,
                                        const cg_slots *slots);

// No work may be using it. Takes NULL.
void cg_training_destroy(struct cg_training *training);

#endif
