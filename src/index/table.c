#include "index/table.h"

#include <stdlib.h>

cgrt_error *cg_table_open(cgrt_index *index)
{
    const cg_schema *schema = &index->schema;
    cg_table *table = index->table = calloc(1, sizeof *table);
    if (!table)
        return cg_error_no_host_memory();
    pthread_mutex_init(&table->writers.lock, NULL);
    cg_slots_init(&table->slots, &index->ledger);

    uint32_t numbers = 1 + schema->attribute_count;
    uint32_t count = numbers + schema->space_count * CG_SPACE_COLUMNS;
    table->columns = calloc(count, sizeof *table->columns);
    table->spaces = calloc(schema->space_count, sizeof *table->spaces);
    if (!table->columns || !table->spaces)
        return cg_error_no_host_memory();
    table->column_count = count;
    table->space_count = schema->space_count;
    for (uint32_t i = 0; i < count; i++)
        table->columns[i] = (cg_column){&index->ledger, CG_SITE_DEVICE, .group_slots = 1,
                                        .slot_bytes = i < numbers ? sizeof(uint64_t) : 0};
    for (uint32_t i = 0; i < schema->space_count; i++)
        CG_TRY(cg_space_open(&table->spaces[i], &table->columns[numbers + i * CG_SPACE_COLUMNS],
                             schema, i));
    cg_table_show(table, 0);
    return NULL;
}

void cg_table_close(cg_table *table)
{
    if (!table)
        return;
    for (uint32_t i = 0; i < table->space_count; i++)
        cg_space_close(&table->spaces[i]);
    for (uint32_t i = 0; i < table->column_count; i++)
        cg_column_destroy(&table->columns[i]);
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

uint32_t cg_table_take_slot(cg_table *table, uint64_t id, uint64_t version)
{
    uint32_t slot = cg_slots_take(&table->slots, id, version);
    for (cg_space *space = table->spaces; space < cg_spaces_end(table); space++)
        if (space->kind->take_slot)
            space->kind->take_slot(space, slot);
    return slot;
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

void cg_table_describe(const cg_table *table, const cg_schema *schema, cg_snapshot *snapshot)
{
    cg_index_view *view = &snapshot->view;
    view->ids = cg_column_start(cg_ids_column(table));
    for (uint32_t i = 0; i < schema->attribute_count; i++)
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
    for (uint32_t i = 0; i < table->column_count; i++)
        cg_column_undo(&table->columns[i]);
}
