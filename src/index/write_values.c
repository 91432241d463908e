// What a transaction's rows hold: given by the caller, or carried over from their old slots.
#include "index/presence.h"
#include "index/upkeep.h"

#include <stdio.h>
#include <stdlib.h>

static cgrt_error *check_offsets(cg_write *write, const uint64_t *offsets)
{
    const cg_kind_traits *kind = write->table->spaces[write->space].kind;
    for (uint64_t row = 0; row < write->count; row++) {
        if (offsets[row + 1] >= offsets[row] && offsets[row + 1] - offsets[row] <= kind->most_items)
            continue;
        write->refused_row = row;
        return cg_invalid("the token offsets of row %" PRIu64 " (id %" PRIu64 ") are %" PRIu64
                          " and %" PRIu64 "; a row has 0 to %u %s",
                          write->first_number + row, write->ids[row], offsets[row],
                          offsets[row + 1], kind->most_items, kind->holds);
    }
    return NULL;
}

cgrt_error *cg_write_open_space(cg_write *write, uint32_t space, const uint64_t *token_offsets)
{
    cg_space *target = &write->table->spaces[space];
    write->space = space;
    write->vector_slots = write->new_slots;
    write->vector_count = write->count;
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
                                              : (cg_places){.slots = write->vector_slots + first},
                        .first_fault = first_fault,
                        .first_number = first,
                        .space = write->space}));
    uint64_t in_all = has_offsets ? write->tokens.offsets[write->count] : write->vector_count;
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

static bool is_packed(const cg_write *write)
{
    return write->vector_slots && write->vector_count < write->count;
}

static uint64_t row_of_packed(const cg_write *write, uint64_t number)
{
    uint64_t row = 0;
    while (write->new_slots[row] != write->vector_slots[number])
        row++;
    return row;
}

cgrt_error *cg_write_refuse_row(cg_write *write, uint32_t space, uint64_t row, const char *part,
                                const char *fault)
{
    const char *name = write->schema->space_names[space];
    write->refused_row = row;
    return cg_invalid("%srow %" PRIu64 " (id %" PRIu64 ") %s%s%s%s", part,
                      write->first_number + row, write->ids[row], fault,
                      *name ? ", in space \"" : "", name, *name ? "\"" : "");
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
    } else if (space == write->space && is_packed(write)) {
        row = row_of_packed(write, number);
    }
    return cg_write_refuse_row(
        write, space, row, token,
        describe_fault(word % CG_ROW_FAULTS, write->table->spaces[space].shape.storage).text);
}

cgrt_error *cg_write_close_space(cg_write *write)
{
    // Only the list can tell which row a bad token, or a packed vector, is in.
    if (write->tokens.spans || is_packed(write))
        CG_TRY(check_vectors(write));
    write->vector_slots = NULL;
    cg_token_list_close(&write->tokens);
    return NULL;
}

static cgrt_error *store_keys(cg_write *write, uint32_t attribute, const uint64_t *keys)
{
    cg_column *column = cg_attribute_column(write->table, attribute);
    // A row that stays put can still be read, so its new value goes into a copy of the column.
    if (write->keeps_slots && write->old_count) {
        CG_TRY(cg_column_fork(column, write->work));
        CG_TRY(cg_work_scatter(write->work, write->count, keys, sizeof *keys,
                               cg_column_start(column), cg_old_places(write)));
    }
    return cg_work_scatter(write->work, write->new_count ? write->count : 0, keys, sizeof *keys,
                           cg_column_start(column), cg_new_places(write));
}

static cgrt_error *make_keys(cg_write *write, uint32_t attribute, const uint64_t *values,
                             uint64_t *keys)
{
    for (uint64_t row = 0; row < write->count; row++) {
        if (cg_attribute_key(write->schema->attribute_types[attribute], values[row], &keys[row]) ||
            cg_is_skipped(write, row))
            continue;
        write->refused_row = row;
        return cg_invalid("row %" PRIu64 " (id %" PRIu64
                          ") has a NaN in attribute \"%s\", and a NaN has no place in an order",
                          write->first_number + row, write->ids[row],
                          write->schema->attributes[attribute]);
    }
    return NULL;
}

cgrt_error *cg_write_attribute(cg_write *write, uint32_t attribute, const uint64_t *values)
{
    if (write->schema->attribute_types[attribute] == CGRT_ATTRIBUTE_UINT64)
        return store_keys(write, attribute, values);
    uint64_t *keys = calloc(write->count + 1, sizeof *keys);
    if (!keys)
        return cg_error_no_host_memory();
    cgrt_error *error = make_keys(write, attribute, values, keys);
    if (!error)
        error = store_keys(write, attribute, keys);
    free(keys);
    return error;
}

static cgrt_error *carry_attribute(cg_write *write, uint32_t attribute)
{
    void *column = cg_column_start(cg_attribute_column(write->table, attribute));
    return cg_work_copy(write->work, write->count,
                        (cg_copy_items){sizeof(uint64_t), write->old_count ? column : NULL,
                                        write->old_count ? cg_old_places(write) : (cg_places){0},
                                        column, cg_new_places(write),
                                        cg_key_of_zero(write->schema->attribute_types[attribute])});
}

static cgrt_error *encode_space(cg_write *write, cg_space *space, bool given)
{
    const cg_vector_turnover turnover = cg_turnover_in(write, space);
    uint64_t count = 0;
    const uint32_t *slots = cg_packed_vector_slots(write, space, &count);
    if (!count)
        return NULL;
    if (given && turnover.dying == turnover.before) {
        CG_TRY(cg_space_train(space, write->work, &write->table->slots, count, slots));
    } else if (given && !write->has_recoded) {
        CG_TRY(cg_recode_within_write(write, space, &write->has_recoded));
        if (write->has_recoded)
            return NULL;
    }
    return cg_space_encode(space, write->work, count, slots);
}

cgrt_error *cg_write_complete(cg_write *write)
{
    const cg_schema *schema = write->schema;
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
