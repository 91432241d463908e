// What a transaction's rows hold: given by the caller, or carried over from their old slots.
#include "index/upkeep.h"

#include <stdio.h>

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
    cg_space *target = &write->table->spaces[space];
    write->space = space;
    if (!write->count)
        return NULL;
    if (target->kind->has_offsets)
        CG_TRY(check_offsets(write, token_offsets));
    return target->kind->place ? target->kind->place(write, target, token_offsets) : NULL;
}

cgrt_error *cg_write_vectors(cg_write *write, uint64_t first, uint64_t count, cg_source source)
{
    const cg_space *space = &write->table->spaces[write->space];
    const cg_vectors vectors = cg_space_vectors(space);
    bool has_offsets = space->kind->has_offsets;
    const cg_kernel_call *call = &write->work->call;
    unsigned long long *first_fault = &write->index->history->fixed->first_fault;
    if (!write->has_unchecked_vectors && !write->table->has_no_fault)
        CG_TRY(call->ops->memory.fill(call->queue, first_fault, UINT32_MAX, sizeof *first_fault));
    write->has_unchecked_vectors = true;
    write->table->has_no_fault = false;
    CG_TRY(cg_vectors_store(
        write->work, &vectors, count,
        (cg_store_rows){.source = source.values,
                        .source_ld = source.ld,
                        .source_storage = source.storage,
                        .places = has_offsets ? cg_token_list_places(&write->tokens, first, count)
                                              : cg_places_from(cg_new_places(write), first),
                        .first_fault = first_fault,
                        .first_number = first,
                        .space = write->space}));
    uint64_t in_all = has_offsets ? write->tokens.offsets[write->count] : write->count;
    return cg_work_step(write->work, count * space->shape.ld * sizeof(float),
                        (double)count / (double)in_all);
}

typedef struct fault_text {
    char text[80];
} fault_text;

static fault_text describe_fault(unsigned fault, cg_storage storage)
{
    if (fault == CG_ROW_NOT_FINITE)
        return (fault_text){"holds a NaN or an infinity"};
    if (fault == CG_ROW_TOO_LONG)
        return (fault_text){"is longer than 1e18, the limit for dot and L2"};
    const cg_storage_traits traits = cg_traits_of(storage);
    // Rounding overflows from half a step above the largest value, which is its lowest set bit.
    uint32_t bits = cg_float_bits(traits.overflow);
    fault_text made;
    snprintf(made.text, sizeof made.text, "has a value beyond %g, the largest that %s stores",
             (double)cg_float_from_bits(bits & (bits - 1)), traits.name);
    return made;
}

static cgrt_error *check_vectors(cg_write *write)
{
    if (!write->has_unchecked_vectors)
        return NULL;
    unsigned long long word = UINT64_MAX;
    CG_TRY(cg_work_download(write->work, &word, &write->index->history->fixed->first_fault,
                            sizeof word));
    write->has_unchecked_vectors = false;
    write->table->has_no_fault = word == UINT64_MAX;
    if (write->table->has_no_fault)
        return NULL;
    uint32_t space = word / CG_ROW_FAULTS % CG_MAX_SPACES;
    uint64_t number = word / CG_ROW_FAULTS / CG_MAX_SPACES;
    uint64_t row = number;
    char token[32] = "";
    if (write->table->spaces[space].kind->has_offsets) {
        row = cg_token_list_row_of(&write->tokens, number);
        snprintf(token, sizeof token, "token %" PRIu64 " of ", number - write->tokens.offsets[row]);
    }
    const char *name = write->index->schema.space_names[space];
    write->refused_row = row;
    return cg_invalid(
        "%srow %" PRIu64 " (id %" PRIu64 ") %s%s%s%s", token, write->first_number + row,
        write->ids[row],
        describe_fault(word % CG_ROW_FAULTS, write->table->spaces[space].shape.storage).text,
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
                               cg_column_start(column), cg_old_places(write)));
    }
    return cg_work_scatter(write->work, write->new_count ? write->count : 0, values, sizeof *values,
                           cg_column_start(column), cg_new_places(write));
}

static cgrt_error *carry_attribute(cg_write *write, uint32_t attribute)
{
    void *column = cg_column_start(cg_attribute_column(write->table, attribute));
    return cg_work_copy(write->work, write->count,
                        (cg_copy_items){sizeof(uint64_t), write->old_count ? column : NULL,
                                        write->old_count ? cg_old_places(write) : (cg_places){0},
                                        column, cg_new_places(write)});
}

static cgrt_error *encode_space(cg_write *write, cg_space *space, bool given)
{
    if (given && write->old_count == write->index->history->latest->view.live_count) {
        CG_TRY(cg_space_train(space, write->work, write->count, write->new_slots));
    } else if (given && !write->has_recoded) {
        CG_TRY(cg_recode_within_write(write, space, &write->has_recoded));
        if (write->has_recoded)
            return NULL;
    }
    return cg_space_encode(space, write->work, write->count, write->new_slots);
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
    for (uint32_t i = 0; i < schema->space_count; i++) {
        cg_space *space = &write->table->spaces[i];
        bool given = write->given_spaces >> i & 1;
        if (!given)
            CG_TRY(space->kind->carry(write, space));
        if (space->kind->has_codes)
            CG_TRY(encode_space(write, space, given));
    }
    return NULL;
}
