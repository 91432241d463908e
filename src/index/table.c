#include "index/table.h"

#include <stdlib.h>

static cgrt_error *make_room(cg_table *table, const cg_schema *schema)
{
    cg_column *columns = calloc(
        1 + schema->attribute_count + schema->space_count * CG_SPACE_COLUMNS, sizeof *columns);
    cg_space *spaces =
        columns ? realloc(table->spaces, schema->space_count * sizeof *spaces) : NULL;
    if (!spaces) {
        free(columns);
        return cg_error_no_host_memory();
    }
    for (uint32_t i = 0; i < table->column_count; i++)
        columns[i] = table->columns[i];
    for (uint32_t i = 0; i < table->space_count; i++)
        spaces[i].columns = columns + (spaces[i].columns - table->columns);
    free(table->columns);
    table->columns = columns;
    table->spaces = spaces;
    return NULL;
}

static cg_column *add_columns(cg_table *table, uint32_t count, uint32_t slot_bytes)
{
    for (uint32_t i = 0; i < count; i++)
        table->columns[table->column_count++] = (cg_column){
            table->slots.ledger, CG_SITE_DEVICE, .slot_bytes = slot_bytes, .group_slots = 1};
    return &table->columns[table->column_count - count];
}

cgrt_error *cg_table_extend(cg_table *table, const cg_schema *schema)
{
    CG_TRY(make_room(table, schema));
    if (!table->column_count)
        add_columns(table, 1, sizeof(uint64_t));
    while (table->attribute_count < schema->attribute_count) {
        table->attribute_columns[table->attribute_count++] = (uint16_t)table->column_count;
        add_columns(table, 1, sizeof(uint64_t));
    }
    while (table->space_count < schema->space_count) {
        uint32_t number = table->space_count++;
        table->spaces[number] = (cg_space){0};
        CG_TRY(cg_space_open(&table->spaces[number], add_columns(table, CG_SPACE_COLUMNS, 0),
                             schema, number));
    }
    return schema->optional_spaces ? cg_slots_keep_presence(&table->slots) : NULL;
}

static void cut_back(cg_table *table, uint32_t spaces, uint32_t columns)
{
    while (table->space_count > spaces)
        cg_space_close(&table->spaces[--table->space_count]);
    while (table->column_count > columns)
        cg_column_destroy(&table->columns[--table->column_count]);
}

cgrt_error *cg_table_open(cgrt_index *index)
{
    cg_table *table = index->table = calloc(1, sizeof *table);
    if (!table)
        return cg_error_no_host_memory();
    pthread_mutex_init(&table->writers.lock, NULL);
    cg_slots_init(&table->slots, &index->ledger);
    CG_TRY(cg_table_extend(table, cg_index_schema(index)));
    cg_table_show(table, 0);
    return NULL;
}

void cg_table_close(cg_table *table)
{
    if (!table)
        return;
    cut_back(table, 0, 0);
    cg_slots_destroy(&table->slots);
    free(table->spaces);
    free(table->columns);
    free(table);
}

cgrt_error *cg_table_reserve_slots(cg_table *table, uint64_t count)
{
    cg_slots *slots = &table->slots;
    CG_TRY(cg_slots_reserve(slots, count));
    for (cg_space *space = table->spaces; space < cg_spaces_end(table); space++)
        if (space->kind->fit_slots)
            CG_TRY(space->kind->fit_slots(space, cg_max(slots->end, slots->taken_count + count),
                                          slots->end));
    return NULL;
}

static void tell_spaces_of_slots(cg_table *table, uint64_t first, uint64_t end)
{
    for (cg_space *space = table->spaces; space < cg_spaces_end(table); space++)
        for (uint64_t slot = first; space->kind->take_slot && slot < end; slot++)
            space->kind->take_slot(space, (uint32_t)slot);
}

uint32_t cg_table_take_slot(cg_table *table, uint64_t id, uint64_t version)
{
    uint32_t slot = cg_slots_take(&table->slots, id, version);
    tell_spaces_of_slots(table, slot, slot + 1);
    return slot;
}

uint64_t cg_table_append_slots(cg_table *table, const uint64_t *ids, uint64_t count,
                               uint64_t version, uint64_t *next_id)
{
    uint64_t taken = cg_slots_append(&table->slots, ids, count, version, next_id);
    tell_spaces_of_slots(table, table->slots.end - taken, table->slots.end);
    return taken;
}

void cg_table_revive_slot(cg_table *table, uint32_t slot)
{
    cg_slot_at(&table->slots, slot)->died = CG_NEVER;
    for (cg_space *space = table->spaces; space < cg_spaces_end(table); space++)
        if (space->kind->revive_slot)
            space->kind->revive_slot(space, slot);
}

void cg_table_free_slot(cg_table *table, uint32_t slot)
{
    for (cg_space *space = table->spaces; space < cg_spaces_end(table); space++)
        if (space->kind->free_slot)
            space->kind->free_slot(space, slot);
    cg_slots_free(&table->slots, slot);
}

uint64_t cg_table_slot_bytes(const cg_table *table)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < table->column_count; i++)
        bytes += table->columns[i].slot_bytes;
    return bytes;
}

cgrt_error *cg_table_reserve_columns(cg_table *table, cg_index_work *work)
{
    for (cg_column *column = table->columns; column < table->columns + table->column_count;
         column++)
        CG_TRY(cg_column_reserve(column, work, cg_column_bytes_for(column, table->slots.end)));
    return NULL;
}

void cg_table_trim(cg_table *table, uint64_t effort, uint64_t *allowance)
{
    uint64_t end = table->slots.end;
    cg_slots_trim(&table->slots, effort);
    for (cg_column *column = table->columns; column < table->columns + table->column_count;
         column++)
        if (column->slot_bytes)
            cg_column_trim(column, cg_column_bytes_for(column, end), allowance);
    for (cg_space *space = table->spaces; space < cg_spaces_end(table); space++) {
        if (!space->kind->fit_slots)
            continue;
        cg_log_and_drop(space->kind->fit_slots(space, end, end));
        cg_column_trim(&space->columns[CG_ROWS_COLUMN],
                       space->kind->extent(space, end).end * space->shape.row_bytes, allowance);
    }
}

void cg_table_describe(const cg_table *table, cg_snapshot *snapshot)
{
    cg_index_view *view = &snapshot->view;
    view->ids = cg_column_start(cg_ids_column(table));
    for (uint32_t i = 0; i < table->attribute_count; i++)
        view->attributes[i] = cg_column_start(cg_attribute_column(table, i));
    for (uint32_t i = 0; i < table->space_count; i++) {
        const cg_space *space = &table->spaces[i];
        const cg_vectors vectors = cg_space_vectors(space);
        view->spaces[i] = cg_space_view_of(space);
        snapshot->homes[i] = vectors.home;
        snapshot->host_rows[i] = vectors.host_rows;
        snapshot->vector_counts[i] = space->kind->extent(space, view->slots).used;
    }
}

cg_area *cg_table_show(cg_table *table, uint64_t version)
{
    cg_area *left = NULL;
    table->shown_columns = table->column_count;
    table->shown_spaces = table->space_count;
    table->shown_attributes = table->attribute_count;
    for (uint32_t i = 0; i < table->column_count; i++) {
        cg_area *old = cg_column_show(&table->columns[i], version);
        if (old) {
            old->next = left;
            left = old;
        }
    }
    return left;
}

void cg_table_undo(cg_table *table)
{
    cut_back(table, table->shown_spaces, table->shown_columns);
    table->attribute_count = table->shown_attributes;
    for (uint32_t i = 0; i < table->column_count; i++)
        cg_column_undo(&table->columns[i]);
}
