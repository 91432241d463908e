// A token space: each row has a run of vectors, and its slot holds their span. It has no codes.
#include "index/kind_tokens.h"

#include "index/tokens.h"
#include "index/write.h"

#include <stdlib.h>

static cgrt_error *open_tokens(cg_space *space)
{
    space->columns[CG_SPANS_COLUMN].slot_bytes = sizeof(cg_token_span);
    space->tokens = calloc(1, sizeof *space->tokens);
    return space->tokens ? NULL : cg_error_no_host_memory();
}

static void close_tokens(cg_space *space)
{
    if (space->tokens)
        cg_tokens_destroy(space->tokens);
    free(space->tokens);
}

cg_vector_extent cg_runs_extent(const cg_space *space, uint64_t slots)
{
    (void)slots;
    return (cg_vector_extent){space->tokens->taken, cg_tokens_end(space->tokens)};
}

static cgrt_error *fit_slots(cg_space *space, uint64_t slots, uint64_t used)
{
    if (!slots && !space->tokens->runs)
        return NULL;
    return cg_tokens_fit(space->tokens, space->columns->ledger, slots, used);
}

static void take_slot(cg_space *space, uint32_t slot)
{
    cg_tokens_clear(space->tokens, slot);
}

void cg_runs_revive_slot(cg_space *space, uint32_t slot)
{
    cg_tokens_revive(space->tokens, slot);
}

static void free_slot(cg_space *space, uint32_t slot)
{
    cg_tokens_free(space->tokens, slot);
}

static cgrt_error *store_spans(cg_write *write, const cg_space *space)
{
    return cg_work_scatter(write->work, write->count, write->tokens.spans, sizeof(cg_token_span),
                           cg_column_start(&space->columns[CG_SPANS_COLUMN]), cg_new_places(write));
}

// With no offsets, each row gets as many tokens as it has now.
static cgrt_error *place_tokens(cg_write *write, cg_space *space, const uint64_t *offsets)
{
    cg_token_list *list = &write->tokens;
    CG_TRY(cg_token_list_open(list, write->count));
    for (uint64_t row = 0; row < write->count; row++) {
        uint32_t slot = write->new_slots[row];
        const cg_token_span old = cg_tokens_span(space->tokens, write->old_slots[row]);
        uint64_t count = offsets ? offsets[row + 1] - offsets[row] : old.count;
        list->spans[row] = (cg_token_span){CG_NO_PLACE, count};
        if (slot == CG_NO_SLOT)
            continue;
        CG_TRY(cg_tokens_take(space->tokens, slot, count, old.first));
        list->spans[row] = cg_tokens_span(space->tokens, slot);
    }
    CG_TRY(cg_token_list_number(list));
    CG_TRY(cg_column_reserve(&space->columns[CG_ROWS_COLUMN], write->work,
                             cg_tokens_end(space->tokens) * space->shape.row_bytes));
    if (cg_space_vectors(space).home == CG_ROWS_PAGEABLE)
        return cg_error(CGRT_ERROR_OUT_OF_MEMORY,
                        "%s on the host must be pinned, and the driver pins no more; keep their "
                        "space on the device",
                        space->kind->holds);
    return store_spans(write, space);
}

static cgrt_error *copy_tokens(cg_write *write, const cg_space *space, cg_token_list *old)
{
    const cg_vectors vectors = cg_space_vectors(space);
    CG_TRY(cg_token_list_open(old, write->count));
    for (uint64_t row = 0; row < write->count; row++)
        old->spans[row] = cg_tokens_span(space->tokens, write->old_slots[row]);
    CG_TRY(cg_token_list_number(old));
    for (uint64_t first = 0, total = old->offsets[old->rows]; first < total;
         first += CG_LIST_BATCH) {
        uint64_t count = cg_min(total - first, CG_LIST_BATCH);
        CG_TRY(cg_vectors_copy(write->work, &vectors, count,
                               cg_token_list_places(old, first, count),
                               cg_token_list_places(&write->tokens, first, count)));
    }
    return NULL;
}

static cgrt_error *move_tokens(cg_write *write, cg_space *space)
{
    CG_TRY(place_tokens(write, space, NULL));
    cg_token_list old;
    cgrt_error *error = copy_tokens(write, space, &old);
    cg_token_list_close(&old);
    return error;
}

static cgrt_error *share_tokens(cg_write *write, cg_space *space)
{
    CG_TRY(cg_token_list_open(&write->tokens, write->count));
    for (uint64_t row = 0; row < write->count; row++) {
        if (write->new_slots[row] != CG_NO_SLOT)
            cg_tokens_share(space->tokens, write->new_slots[row], write->old_slots[row]);
        write->tokens.spans[row] = cg_tokens_span(space->tokens, write->new_slots[row]);
    }
    return store_spans(write, space);
}

// Moving them whenever a row moves would make new holes, and compacting would never end.
static cgrt_error *carry(cg_write *write, cg_space *space)
{
    cgrt_error *error =
        (write->compacted_space == space ? move_tokens : share_tokens)(write, space);
    cg_token_list_close(&write->tokens);
    return error;
}

uint64_t cg_runs_list_stragglers(cg_space *space, uint64_t most, uint32_t *slots)
{
    return cg_tokens_list_stragglers(space->tokens, most, slots);
}

uint64_t cg_runs_list_obstacles(cg_space *space, uint64_t most, uint32_t *slots)
{
    return cg_tokens_sweep(space->tokens, most, slots);
}

const cg_kind_traits cg_token_kind = {
    "tokens",
    "cgrt_index_get_tokens",
    /* has_offsets */ true,
    /* most_items */ CGRT_INDEX_MAX_TOKENS,
    /* has_codes */ false,
    /* is_optional */ true,
    open_tokens,
    cg_runs_extent,
    carry,
    close_tokens,
    fit_slots,
    take_slot,
    cg_runs_revive_slot,
    free_slot,
    place_tokens,
    cg_runs_list_stragglers,
    cg_runs_list_obstacles,
    /* renew */ NULL,
};
