// A transaction's slots, and its commit.
#include "index/write.h"

#include "index/presence.h"
#include "index/upkeep.h"
#include "memory/reclaim.h"

#include <stdlib.h>
#include <string.h>

enum { BYTES_A_LOOKUP_IS_WORTH = 256 };

static cgrt_error *await_turn(cg_writer *writer, const cg_pace *pace)
{
    enum { WAIT_BEFORE_ASKING_MS = 50 };
    cg_line *line = &writer->index->table->writers;
    if (!cg_line_join(line, &writer->ticket))
        return cg_invalid("a hook that a write calls must not write to the same index");
    cgrt_error *error = NULL;
    while (!error && !cg_line_wait(line, &writer->ticket, WAIT_BEFORE_ASKING_MS))
        error = cg_pace_ask(pace);
    if (error)
        cg_line_leave(line, &writer->ticket);
    return error;
}

cgrt_error *cg_writer_enter_paced(cg_writer *writer, cgrt_index *index, cgrt_stream *stream,
                                  cg_pace pace)
{
    if (index->frozen)
        return cg_invalid("a snapshot is read-only; write to the index that it was taken from");
    CG_TRY(cg_index_begin(index, stream));
    writer->index = index;
    CG_TRY(await_turn(writer, &pace));
    writer->work = cg_work_begin(stream);
    writer->work.pace = pace;
    return NULL;
}

cgrt_error *cg_writer_enter(cg_writer *writer, cgrt_index *index, cgrt_stream *stream)
{
    return cg_writer_enter_paced(writer, index, stream, (cg_pace){0});
}

bool cg_writer_try(cg_writer *writer, cgrt_index *index, cgrt_stream *stream)
{
    if (!cg_line_join_if_empty(&index->table->writers, &writer->ticket))
        return false;
    writer->index = index;
    writer->work = cg_work_begin(stream);
    return true;
}

static void end_turn(cg_writer *writer)
{
    cgrt_index *index = writer->index;
    index->spaces_in_training = cg_spaces_in_training(index);
    if (index->spaces_in_training)
        cg_caretaker_call(index);
    cg_line_leave(&index->table->writers, &writer->ticket);
}

cgrt_error *cg_writer_yield(cg_writer *writer, const cg_pace *pace)
{
    end_turn(writer);
    cgrt_error *error = cg_pace_ask(pace);
    return cg_first_error(error, await_turn(writer, &(cg_pace){0}));
}

cgrt_error *cg_writer_leave(cg_writer *writer, cgrt_error *error)
{
    // The write is committed or undone by now, so its result stands.
    cg_log_and_drop(cg_work_end(&writer->work, NULL));
    end_turn(writer);
    return error;
}

cg_write cg_write_begin(cg_writer *writer)
{
    const cg_snapshot *latest = writer->index->history->latest;
    return (cg_write){
        writer->index, writer->index->table, &writer->work,  latest->version + 1,
        latest->mark,  latest->next_id,      latest->schema, .refused_row = UINT64_MAX};
}

static cgrt_error *refuse_id(const cg_write *write, uint64_t row, const char *reason)
{
    return cg_invalid("id %" PRIu64 " (row %" PRIu64 ") is %s", write->ids[row],
                      write->first_number + row, reason);
}

static cgrt_error *refuse_incomplete(const cg_write *write, uint64_t row, const char *space)
{
    if (!*space)
        return refuse_id(write, row, "new, so it needs a vector");
    return cg_invalid("id %" PRIu64 " (row %" PRIu64
                      ") is new, so it needs a vector in space \"%s\"",
                      write->ids[row], write->first_number + row, space);
}

static cgrt_error *check_new_id(const cg_write *write, uint64_t row)
{
    const cg_schema *schema = write->schema;
    if (write->ids[row] == CG_NO_ID)
        return cg_invalid("row %" PRIu64 " has id UINT64_MAX, which stands for no hit",
                          write->first_number + row);
    if (cg_slots_find(&write->table->slots, write->ids[row], write->version) != CG_NO_SLOT)
        return refuse_id(write, row, "listed twice");
    for (uint32_t i = 0; i < schema->space_count; i++)
        if (!(write->given_spaces >> i & 1) && cg_is_required(schema, i))
            return refuse_incomplete(write, row, schema->space_names[i]);
    return NULL;
}

// With the slots' lock held.
static cgrt_error *place_row(cg_write *write, uint64_t row)
{
    cg_slots *slots = &write->table->slots;
    uint32_t old = cg_slots_find(slots, write->ids[row], write->version - 1);
    if (old != CG_NO_SLOT) {
        if (write->mode == CGRT_WRITE_ADD)
            return refuse_id(write, row, "in the index already; replace it instead");
        // A repeat of an id that this write has removed is missing, like any other.
        bool skips_repeats = write->mode == CGRT_WRITE_REMOVE && write->ignores_missing;
        if (!cg_slot_is_live(slots, old))
            return skips_repeats ? NULL : refuse_id(write, row, "listed twice");
        cg_slot_at(slots, old)->died = write->version;
        write->old_slots[row] = old;
        write->old_count++;
    } else if (write->mode == CGRT_WRITE_ADD || write->mode == CGRT_WRITE_UPSERT) {
        CG_TRY(check_new_id(write, row));
        write->next_id = cg_max(write->next_id, write->ids[row] + 1);
    } else {
        return write->ignores_missing ? NULL : cg_error_missing_id(write->ids[row], row);
    }
    write->changed++;
    if (write->mode != CGRT_WRITE_REMOVE && (old == CG_NO_SLOT || !write->keeps_slots)) {
        write->new_slots[row] = cg_table_take_slot(write->table, write->ids[row], write->version);
        write->new_count++;
        cg_presence_place_row(write, row);
    }
    return NULL;
}

static void revive_old_slots(const cg_write *write)
{
    cg_slots *slots = &write->table->slots;
    cg_turnstile_enter(&slots->lock);
    for (uint64_t row = 0; write->old_count && row < write->count; row++) {
        cg_slots_take_turns(slots, row);
        if (write->old_slots[row] != CG_NO_SLOT)
            cg_table_revive_slot(write->table, write->old_slots[row]);
    }
    cg_turnstile_leave(&slots->lock);
}

// For rows that follow a new one, which has shown that the write gives all that new rows need.
// Places those that are new too, and returns their number.
static uint64_t append_rows(cg_write *write, uint64_t first, uint64_t end)
{
    const uint64_t first_slot = write->table->slots.end;
    const uint64_t count = cg_table_append_slots(write->table, write->ids + first, end - first,
                                                 write->version, &write->next_id);
    for (uint64_t i = 0; i < count; i++)
        write->new_slots[first + i] = (uint32_t)(first_slot + i);
    for (uint64_t i = 0; write->table->slots.presence && i < count; i++)
        cg_presence_place_row(write, first + i);
    write->changed += count;
    write->new_count += count;
    return count;
}

static cgrt_error *place_rows(cg_write *write, uint64_t first, uint64_t end)
{
    cg_slots *slots = &write->table->slots;
    cgrt_error *error = NULL;
    cg_turnstile_enter(&slots->lock);
    for (uint64_t row = first; row < end && !error; row++) {
        cg_slots_take_turns(slots, row);
        cg_slots_fetch_ahead(slots, write->ids, write->count, row);
        if ((error = place_row(write, row)))
            write->refused_row = row;
        else if (row % CG_SLOTS_PER_TURN == 0 && write->new_slots[row] != CG_NO_SLOT &&
                 write->old_slots[row] == CG_NO_SLOT)
            row += append_rows(write, row + 1, cg_min(end, row + CG_SLOTS_PER_TURN - 1));
    }
    cg_turnstile_leave(&slots->lock);
    return error;
}

// Searches may be reading a row's attributes, so new ones go either into a copy of their whole
// columns, or with the row into another slot.
static bool copying_attributes_is_cheaper(const cg_write *write)
{
    enum { COST_OF_MOVING_A_BYTE = 16 };
    uint64_t negligible = cg_is_gpu(write->index->context) ? 16 * CG_MIB : 256 * CG_KIB;
    uint64_t copied =
        (uint64_t)__builtin_popcount(write->given_attributes) * cg_ids_column(write->table)->bytes;
    return copied <= negligible ||
           copied / COST_OF_MOVING_A_BYTE / cg_table_slot_bytes(write->table) <= write->count;
}

// Rows matter more than memory that is waiting to go back, or than better codes.
cgrt_error *cg_write_reserve_columns(cg_write *write)
{
    cgrt_error *error = cg_table_reserve_columns(write->table, write->work);
    if (!error || !cg_is_exhaustion(error) || !cg_give_up_upkeep_memory(write->index))
        return error;
    cgrt_error_destroy(error);
    return cg_table_reserve_columns(write->table, write->work);
}

cgrt_error *cg_write_place(cg_write *write)
{
    if (!write->count)
        return NULL;
    bool removes = write->mode == CGRT_WRITE_REMOVE;
    write->keeps_slots = !removes && !write->relocates && !write->given_spaces &&
                         copying_attributes_is_cheaper(write);
    if (!removes && !(write->keeps_slots && write->mode == CGRT_WRITE_REPLACE))
        CG_TRY(cg_table_reserve_slots(write->table, write->count));
    write->new_slots = calloc(write->count, 3 * sizeof *write->new_slots);
    if (!write->new_slots)
        return cg_error_no_host_memory();
    memset(write->new_slots, UINT8_MAX, write->count * 2 * sizeof *write->new_slots);
    write->old_slots = write->new_slots + write->count;
    write->spare_slots = write->old_slots + write->count;
    for (uint64_t first = 0; first < write->count; first += CG_LIST_BATCH) {
        uint64_t count = cg_min(write->count - first, CG_LIST_BATCH);
        CG_TRY(place_rows(write, first, first + count));
        CG_TRY(cg_work_step(write->work, count * BYTES_A_LOOKUP_IS_WORTH, 0));
    }
    // They were marked only to find the ids that are listed twice.
    if (write->keeps_slots)
        revive_old_slots(write);
    if (!write->new_count)
        return NULL;
    CG_TRY(cg_write_reserve_columns(write));
    return cg_work_scatter(write->work, write->count, write->ids, sizeof *write->ids,
                           cg_column_start(cg_ids_column(write->table)),
                           (cg_places){.slots = write->new_slots});
}

static uint64_t next_live_end(const cg_write *write)
{
    uint64_t end = write->index->history->latest->view.slots;
    for (uint64_t row = 0; write->new_count && row < write->count; row++)
        if (write->new_slots[row] != CG_NO_SLOT)
            end = cg_max(end, write->new_slots[row] + 1);
    return cg_slots_live_end(&write->table->slots, end);
}

static cgrt_error *list_dead(const cg_write *write, cg_dead_slots **list)
{
    if (!cg_dying_count(write))
        return NULL;
    cg_dead_slots *dead = *list = malloc(sizeof *dead + write->old_count * sizeof *dead->slots);
    if (!dead)
        return cg_error_no_host_memory();
    *dead = (cg_dead_slots){0};
    for (uint64_t row = 0; row < write->count; row++)
        if (write->old_slots[row] != CG_NO_SLOT)
            dead->slots[dead->count++] = write->old_slots[row];
    return NULL;
}

// It grows by an amount in proportion to the write, so that no pause grows with the index.
static cg_id_run next_id_run(const cg_write *write)
{
    const cg_slots *slots = &write->table->slots;
    cg_id_run run = write->index->history->latest->id_run;
    for (uint64_t row = 0; cg_dying_count(write) && row < write->count; row++)
        run.length = cg_min(run.length, write->old_slots[row]);
    if (!run.length && cg_slot_is_live(slots, 0))
        run.first = cg_slot_at(slots, 0)->id;
    // These need no look at the table.
    for (uint64_t row = 0;
         write->new_count && row < write->count && write->new_slots[row] == run.length &&
         write->ids[row] == run.first + run.length;
         row++)
        run.length++;
    for (uint64_t end = run.length + 4 * write->count; run.length < end; run.length++)
        if (!cg_slot_is_live(slots, run.length) ||
            cg_slot_at(slots, run.length)->id != run.first + run.length)
            break;
    return run;
}

static cgrt_error *ask_before_commit(cg_write *write)
{
    const cg_pace *pace = &write->work->pace;
    if (!pace->hook && !write->before_commit)
        return NULL;
    CG_TRY(cg_work_wait(write->work));
    CG_TRY(cg_pace_finish(pace));
    if (!write->before_commit || write->before_commit(&write->mark, pace->user_data))
        return NULL;
    return cg_error(CGRT_ERROR_CANCELLED, "the commit hook stopped the write");
}

static cgrt_error *publish(cg_write *write, cg_snapshot **next, cg_dead_slots **dead)
{
    cg_history *history = write->index->history;
    CG_TRY(cg_write_complete(write));
    CG_TRY(list_dead(write, dead));
    CG_TRY(
        cg_snapshot_make(write->index, write->schema, write->version, next_live_end(write), next));
    CG_TRY(cg_history_check_replays(history, *next));
    CG_TRY(cg_fill_bitmaps(write, *next));
    (*next)->id_run = next_id_run(write);
    CG_TRY(ask_before_commit(write));
    (*next)->mark = write->mark;
    (*next)->next_id = write->next_id;
    // Replays see the write from here on. Only a lost device can fail after that.
    CG_TRY(cg_work_edit(
        write->work,
        (cg_edit_rows){CG_PUBLISH_VIEW, 1, .publish = {&(*next)->view, &history->fixed->latest}}));
    return cg_work_wait(write->work);
}

static void undo(cg_write *write)
{
    cg_slots *slots = &write->table->slots;
    revive_old_slots(write);
    cg_turnstile_enter(&slots->lock);
    for (uint64_t row = write->new_count ? write->count : 0; row-- > 0;) {
        cg_slots_take_turns(slots, row);
        if (write->new_slots[row] != CG_NO_SLOT)
            cg_table_free_slot(write->table, write->new_slots[row]);
    }
    cg_turnstile_leave(&slots->lock);
    // What training found goes with the write, so a space that awaited it does so again.
    for (cg_space *space = write->table->spaces; space < cg_spaces_end(write->table); space++)
        space->awaits_training |=
            write->index->spaces_in_training >> space->number & 1 && !space->shadow.codebook;
    cg_table_undo(write->table);
    cg_table_trim(write->table, write->count, &(uint64_t){0});
    if (write->schema != write->index->schema)
        cg_schema_destroy(write->schema);
}

static void count_changes(const cg_write *write)
{
    for (cg_space *space = write->table->spaces; space < cg_spaces_end(write->table); space++) {
        if (write->mode != CGRT_WRITE_REMOVE && !(write->given_spaces >> space->number & 1))
            continue;
        const cg_vector_turnover turnover = cg_turnover_in(write, space);
        bool replaced_all = turnover.dying == turnover.before;
        space->changes = replaced_all ? 0 : space->changes + cg_max(turnover.born, turnover.dying);
    }
}

static void log_changes(const cg_write *write, const cg_snapshot *next)
{
    if (write->relocates || !write->changed)
        return;
    bool only_attributes = !write->given_spaces && write->old_count == write->changed;
    cg_change *change = cg_change_log_begin(&write->index->changes, write->changed);
    for (uint64_t row = 0; change && row < write->count; row++)
        if (!cg_is_skipped(write, row))
            change->ids[change->count++] = write->ids[row];
    if (change)
        change->has_vectors = !only_attributes;
    cg_change_log_end(&write->index->changes, change, write->version, next->view.live_count);
}

cgrt_error *cg_write_end(cg_write *write, cgrt_error *error)
{
    cg_snapshot *next = NULL;
    cg_dead_slots *dead = NULL;
    if (!error)
        error = publish(write, &next, &dead);
    write->work->pace = (cg_pace){0};
    if (error) {
        cg_log_and_drop(cg_work_wait(write->work));
        cg_snapshot_discard(next);
        free(dead);
        undo(write);
    } else {
        count_changes(write);
        log_changes(write, next);
        cg_history_append(write->index->history, next, dead,
                          cg_table_show(write->table, write->version));
    }
    cg_token_list_close(&write->tokens);
    free(write->new_slots);
    return error;
}
