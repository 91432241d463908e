// A sparse space: a token space whose "vectors" are single terms, and which keeps postings too.
#include "index/kind_tokens.h"
#include "index/postings.h"

#include <stdlib.h>

static cgrt_error *open_sparse(cg_space *space)
{
    space->columns[CG_FIRST_CODE_COLUMN + CG_STAMPS_COLUMN].slot_bytes = sizeof(uint64_t);
    space->postings = calloc(1, sizeof *space->postings);
    return space->postings ? cg_token_kind.open(space) : cg_error_no_host_memory();
}

static void close_sparse(cg_space *space)
{
    if (space->postings)
        cg_postings_destroy(space->postings);
    free(space->postings);
    cg_token_kind.close(space);
}

static cgrt_error *fit_slots(cg_space *space, uint64_t slots, uint64_t used)
{
    CG_TRY(cg_postings_fit(space->postings, slots));
    return cg_token_kind.fit_slots(space, slots, used);
}

static void take_slot(cg_space *space, uint32_t slot)
{
    cg_postings_note_taken(space->postings, slot);
    cg_token_kind.take_slot(space, slot);
}

static void free_slot(cg_space *space, uint32_t slot)
{
    cg_postings_note_freed(space->postings, slot);
    cg_token_kind.free_slot(space, slot);
}

static cgrt_error *place(cg_write *write, cg_space *space, const uint64_t *offsets)
{
    CG_TRY(cg_postings_stamp(write, space));
    return cg_token_kind.place(write, space, offsets);
}

static cgrt_error *carry(cg_write *write, cg_space *space)
{
    CG_TRY(cg_postings_stamp(write, space));
    return cg_token_kind.carry(write, space);
}

const cg_kind_traits cg_sparse_kind = {
    "terms",
    "cgrt_index_get_terms",
    /* has_offsets */ true,
    /* most_items */ CGRT_INDEX_MAX_TERMS,
    /* has_codes */ false,
    /* is_optional */ true,
    open_sparse,
    cg_runs_extent,
    carry,
    close_sparse,
    fit_slots,
    take_slot,
    cg_runs_revive_slot,
    free_slot,
    place,
    cg_runs_list_stragglers,
    cg_runs_list_obstacles,
    cg_postings_renew,
};
