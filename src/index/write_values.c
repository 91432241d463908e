// What a transaction's rows hold: given by the caller, or carried over from their old slots.
#include "index/write.h"

#include <stdio.h>

static cg_places new_places(const cg_write *write)
{
    return (cg_places){.slots = write->new_slots};
}

static cg_places old_places(const cg_write *write)
{
    return (cg_places){.slots = write->old_slots};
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
                        "tokens on the host must be pinned, and the driver pins no more; keep the "
                        "token space on the device");
    return cg_work_scatter(write->work, write->count, list->spans, sizeof *list->spans,
                           cg_column_start(&space->columns[CG_SPANS_COLUMN]), new_places(write));
}

static cgrt_error *check_offsets(cg_write *write, const uint64_t *offsets)
{
    for (uint64_t row = 0; row < write->count; row++) {
        if (offsets[row + 1] >= offsets[row] &&
            offsets[row + 1] - offsets[row] <= CGRT_INDEX_MAX_TOKENS)
            continue;
        write->refused_row = row;
        return cg_invalid("the token offsets of row %" PRIu64 " (id %" PRIu64 ") are %" PRIu64
                          " and %" PRIu64 "; a row has 0 to %d tokens",
                          write->first_number + row, write->ids[row], offsets[row],
                          offsets[row + 1], CGRT_INDEX_MAX_TOKENS);
    }
    return NULL;
}

cgrt_error *cg_write_open_space(cg_write *write, uint32_t space, const uint64_t *token_offsets)
{
    write->space = space;
    if (!write->table->spaces[space].tokens || !write->count)
        return NULL;
    CG_TRY(check_offsets(write, token_offsets));
    return place_tokens(write, &write->table->spaces[space], token_offsets);
}

cgrt_error *cg_write_vectors(cg_write *write, uint64_t first, uint64_t count, cg_source source)
{
    const cg_space *space = &write->table->spaces[write->space];
    const cg_vectors vectors = cg_space_vectors(space);
    const cg_kernel_call *call = &write->work->call;
    unsigned long long *first_fault = &write->index->history->fixed->first_fault;
    if (!write->has_unchecked_vectors)
        CG_TRY(call->ops->memory.fill(call->queue, first_fault, UINT32_MAX, sizeof *first_fault));
    write->has_unchecked_vectors = true;
    CG_TRY(cg_vectors_store(
        write->work, &vectors, count,
        (cg_store_rows){.source = source.values,
                        .source_ld = source.ld,
                        .source_storage = source.storage,
                        .places = space->tokens ? cg_token_list_places(&write->tokens, first, count)
                                                : cg_places_from(new_places(write), first),
                        .first_fault = first_fault,
                        .first_number = first,
                        .space = write->space}));
    uint64_t in_all = space->tokens ? write->tokens.offsets[write->count] : write->count;
    return cg_work_step(write->work, count * space->shape.ld * sizeof(float),
                        (double)count / (double)in_all);
}

static cgrt_error *check_vectors(cg_write *write)
{
    static const char *const faults[] = {
        [CG_ROW_NOT_FINITE] = "holds a NaN or an infinity",
        [CG_ROW_OVERFLOWS] = "has a value beyond 65504, the largest that fp16 stores",
        [CG_ROW_TOO_LONG] = "is longer than 1e18, the limit for dot and L2"};
    unsigned long long word = UINT64_MAX;
    if (write->has_unchecked_vectors)
        CG_TRY(cg_work_download(write->work, &word, &write->index->history->fixed->first_fault,
                                sizeof word));
    write->has_unchecked_vectors = false;
    if (word == UINT64_MAX)
        return NULL;
    uint32_t space = word / CG_ROW_FAULTS % CG_MAX_SPACES;
    uint64_t number = word / CG_ROW_FAULTS / CG_MAX_SPACES;
    uint64_t row = number;
    char token[32] = "";
    if (write->table->spaces[space].tokens) {
        row = cg_token_list_row_of(&write->tokens, number);
        snprintf(token, sizeof token, "token %" PRIu64 " of ", number - write->tokens.offsets[row]);
    }
    const char *name = write->index->schema.space_names[space];
    write->refused_row = row;
    return cg_invalid("%srow %" PRIu64 " (id %" PRIu64 ") %s%s%s%s", token,
                      write->first_number + row, write->ids[row], faults[word % CG_ROW_FAULTS],
                      *name ? ", in space \"" : "", name, *name ? "\"" : "");
}

cgrt_error *cg_write_close_space(cg_write *write)
{
    // Only the list can tell which row a bad token is in.
    if (write->tokens.spans)
        CG_TRY(check_vectors(write));
    cg_token_list_close(&write->tokens);
    return NULL;
}

cgrt_error *cg_write_attribute(cg_write *write, uint32_t attribute, const uint64_t *values)
{
    cg_column *column = cg_attribute_column(write->table, attribute);
    // A row that stays put can still be read, so its new value goes into a copy of the column.
    if (write->keeps_slots && write->old_count) {
        CG_TRY(cg_column_fork(column, write->work));
        CG_TRY(cg_work_scatter(write->work, write->count, values, sizeof *values,
                               cg_column_start(column), old_places(write)));
    }
    return cg_work_scatter(write->work, write->new_count ? write->count : 0, values, sizeof *values,
                           cg_column_start(column), new_places(write));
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

static cgrt_error *carry_space(cg_write *write, cg_space *space)
{
    if (!space->tokens) {
        const cg_vectors vectors = cg_space_vectors(space);
        return cg_vectors_copy(write->work, &vectors, write->count, old_places(write),
                               new_places(write));
    }
    CG_TRY(place_tokens(write, space, NULL));
    cg_token_list old;
    cgrt_error *error = copy_tokens(write, space, &old);
    cg_token_list_close(&old);
    cg_token_list_close(&write->tokens);
    return error;
}

static cgrt_error *carry_attribute(cg_write *write, uint32_t attribute)
{
    void *column = cg_column_start(cg_attribute_column(write->table, attribute));
    return cg_work_copy(write->work, write->count,
                        (cg_copy_items){sizeof(uint64_t), write->old_count ? column : NULL,
                                        write->old_count ? old_places(write) : (cg_places){0},
                                        column, new_places(write)});
}

cgrt_error *cg_write_complete(cg_write *write)
{
    const cg_schema *schema = &write->index->schema;
    if (!write->new_count)
        return NULL;
    CG_TRY(check_vectors(write));
    for (uint32_t i = 0; i < schema->attribute_count; i++)
        if (!(write->given_attributes >> i & 1))
            CG_TRY(carry_attribute(write, i));
    bool replaces_all = write->old_count == write->index->history->latest->view.live_count;
    for (uint32_t i = 0; i < schema->space_count; i++) {
        cg_space *space = &write->table->spaces[i];
        bool given = write->given_spaces >> i & 1;
        if (!given)
            CG_TRY(carry_space(write, space));
        if (space->tokens)
            continue;
        if (given && replaces_all)
            CG_TRY(cg_space_train(space, write->work, write->count, write->new_slots));
        CG_TRY(cg_space_encode(space, write->work, write->count, write->new_slots));
    }
    return NULL;
}
