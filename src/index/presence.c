#include "index/presence.h"

void cg_presence_place_row(const cg_write *write, uint64_t row)
{
    const cg_slots *slots = &write->table->slots;
    if (!slots->presence)
        return;
    uint32_t old = write->old_slots[row];
    *cg_presence_at(slots, write->new_slots[row]) =
        (old == CG_NO_SLOT ? 0 : *cg_presence_at(slots, old)) |
        (write->given_spaces & write->schema->optional_spaces);
}

cgrt_error *cg_write_presence(cg_write *write, const bool *present, bool is_packed)
{
    const cg_space *space = &write->table->spaces[write->space];
    // C takes any byte but 0 for true only when it is read as a byte.
    const unsigned char *has_vector = (const unsigned char *)present;
    for (uint64_t row = 0; row < write->count; row++) {
        if (has_vector[row] || write->new_slots[row] == CG_NO_SLOT)
            continue;
        if (!space->is_optional) {
            write->refused_row = row;
            return cg_invalid("row %" PRIu64 " (id %" PRIu64
                              ") has no vector in space \"%s\", which is not optional",
                              write->first_number + row, write->ids[row],
                              write->schema->space_names[write->space]);
        }
        *cg_presence_at(&write->table->slots, write->new_slots[row]) &= ~(1U << write->space);
    }
    write->vector_count = 0;
    for (uint64_t row = 0; row < write->count; row++)
        if (has_vector[row] || !is_packed)
            write->spare_slots[write->vector_count++] =
                has_vector[row] ? write->new_slots[row] : CG_NO_SLOT;
    write->vector_slots = write->spare_slots;
    return NULL;
}

const uint32_t *cg_vector_slots(const cg_write *write, const cg_space *space)
{
    if (!space->is_optional)
        return write->new_slots;
    for (uint64_t row = 0; row < write->count; row++) {
        uint32_t slot = write->new_slots[row];
        write->spare_slots[row] =
            cg_slot_has_vector(&write->table->slots, slot, space->number) ? slot : CG_NO_SLOT;
    }
    return write->spare_slots;
}

// Of the write's new or old slots, into its spare ones.
static uint64_t list_with_vectors(const cg_write *write, const uint32_t *slots, uint32_t space)
{
    uint64_t count = 0;
    for (uint64_t row = 0; row < write->count; row++)
        if (cg_slot_has_vector(&write->table->slots, slots[row], space))
            write->spare_slots[count++] = slots[row];
    return count;
}

const uint32_t *cg_packed_vector_slots(const cg_write *write, const cg_space *space,
                                       uint64_t *count)
{
    *count = space->is_optional ? list_with_vectors(write, write->new_slots, space->number)
                                : write->count;
    return space->is_optional ? write->spare_slots : write->new_slots;
}

cg_vector_turnover cg_turnover_in(const cg_write *write, const cg_space *space)
{
    const cg_snapshot *latest = write->index->history->latest;
    if (!space->is_optional)
        return (cg_vector_turnover){latest->view.live_count, cg_dying_count(write),
                                    write->new_count};
    const cg_slots *slots = &write->table->slots;
    cg_vector_turnover turnover = {.before = latest->vector_counts[space->number]};
    for (uint64_t row = 0; row < write->count; row++) {
        turnover.dying +=
            !write->keeps_slots && cg_slot_has_vector(slots, write->old_slots[row], space->number);
        turnover.born += cg_slot_has_vector(slots, write->new_slots[row], space->number);
    }
    return turnover;
}

// `from` is NULL for a space that is new.
static cgrt_error *carry_bits(const cg_write *write, const cg_snapshot *next, const uint32_t *from,
                              uint32_t *to)
{
    const cg_snapshot *latest = write->index->history->latest;
    const cg_carry_bits job = {from ? from : to, from ? latest->live_words : 0, to};
    return cg_work_edit(write->work, (cg_edit_rows){CG_CARRY_BITS, next->live_words, .carry = job});
}

static cgrt_error *flip_bits(const cg_write *write, const cg_snapshot *next, uint32_t *bits,
                             uint64_t count, const uint32_t *slots)
{
    for (uint64_t first = 0; first < count; first += CG_LIST_BATCH) {
        uint64_t items = cg_min(count - first, CG_LIST_BATCH);
        void *list = NULL;
        CG_TRY(cg_work_upload(write->work, CG_FOR_SOURCES, slots + first, items * sizeof *slots,
                              &list));
        CG_TRY(cg_work_edit(write->work, (cg_edit_rows){CG_FLIP_BITS, items,
                                                        .flip = {bits, next->live_words, list}}));
    }
    return NULL;
}

static cgrt_error *fill_presence(const cg_write *write, cg_snapshot *next, uint32_t space)
{
    const cg_snapshot *latest = write->index->history->latest;
    uint32_t *bits = (uint32_t *)next->view.spaces[space].present;
    CG_TRY(carry_bits(write, next, latest->view.spaces[space].present, bits));
    uint64_t born = list_with_vectors(write, write->new_slots, space);
    CG_TRY(flip_bits(write, next, bits, born, write->spare_slots));
    uint64_t dying = write->keeps_slots ? 0 : list_with_vectors(write, write->old_slots, space);
    next->vector_counts[space] = latest->vector_counts[space] + born - dying;
    return flip_bits(write, next, bits, dying, write->spare_slots);
}

cgrt_error *cg_fill_bitmaps(const cg_write *write, cg_snapshot *next)
{
    const cg_index_view *before = &write->index->history->latest->view;
    uint32_t *live = (uint32_t *)next->view.live;
    next->view.live_count =
        (uint32_t)(before->live_count + write->new_count - cg_dying_count(write));
    CG_TRY(carry_bits(write, next, before->live, live));
    // The old slots follow the new ones in one array.
    uint64_t first = write->new_count ? 0 : write->count;
    uint64_t end = cg_dying_count(write) ? 2 * write->count : write->count;
    if (first < end)
        CG_TRY(flip_bits(write, next, live, end - first, write->new_slots + first));
    for (uint32_t i = 0; i < write->schema->space_count; i++)
        if (cg_is_optional(write->schema, i))
            CG_TRY(fill_presence(write, next, i));
    return NULL;
}
