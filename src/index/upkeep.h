// Compacting, recoding and giving memory back. Each write does a share in proportion to its own
// size, in transactions of its own, so no pause grows with the index.
#ifndef CG_INDEX_UPKEEP_H
#define CG_INDEX_UPKEEP_H

#include "index/write.h"

// Frees the slots that searches have let go of since the last write, for this one to use.
void cg_reclaim_before_writing(cg_writer *writer, uint64_t rows);

// For a write that is about to encode a space's new rows, and whose upkeep would then recode all of
// it. Does that instead, while the write can still be stopped, and sets `recoded`.
cgrt_error *cg_recode_within_write(cg_write *write, cg_space *space, bool *recoded);

// Upkeep in proportion to a write of so many rows. The rest is left to later writes, or to the
// caretaker.
void cg_maintain(cg_writer *writer, uint64_t rows);

// In a turn: a bit for each space that upkeep has yet to try for a basis, or to give it.
uint32_t cg_spaces_in_training(const cgrt_index *index);

// In a turn: whether much memory is held only for the readers of older snapshots.
bool cg_upkeep_awaits_readers(const cgrt_index *index);

// All upkeep that is due. Other writers go between its slices, and the hook of `pace` is asked
// there.
cgrt_error *cg_finish_upkeep(cg_writer *writer, const cg_pace *pace);

// All upkeep, and new codes for every space. Other writers go between its slices.
cgrt_error *cg_optimize(cg_writer *writer);

// For a reader that has held a snapshot for long: frees what that kept, unless somebody is writing.
void cg_maintain_after_reading(cgrt_index *index, cgrt_stream *stream);

// For the writer, when memory is out: abandons recoding, and frees at once what would go back in
// slices. Returns whether there was any.
bool cg_give_up_upkeep_memory(cgrt_index *index);

#endif
