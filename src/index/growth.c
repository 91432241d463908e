// Adding spaces and attributes to an index that may have rows. No row moves.
#include "index/write.h"

// Gives the column, for every slot that is taken, `blank` and then zeros.
static cgrt_error *fill(cg_write *write, cg_column *column, uint64_t blank)
{
    if (!column->slot_bytes)
        return NULL;
    return cg_work_copy(
        write->work, write->table->slots.end,
        (cg_copy_items){column->slot_bytes, .to = cg_column_start(column), .blank = blank});
}

static cgrt_error *empty_space(cg_write *write, cg_space *space)
{
    uint64_t end = write->table->slots.end;
    if (space->kind->fit_slots)
        CG_TRY(space->kind->fit_slots(space, end, 0));
    for (uint64_t slot = 0; space->kind->take_slot && slot < end; slot++)
        space->kind->take_slot(space, (uint32_t)slot);
    for (unsigned i = 0; space->kind->has_offsets && i < CG_SPACE_COLUMNS; i++)
        CG_TRY(fill(write, &space->columns[i], 0));
    return NULL;
}

cgrt_error *cg_write_grow(cg_write *write, const cgrt_index_schema *additions)
{
    cg_table *table = write->table;
    cg_schema *older = write->schema;
    CG_TRY(cg_schema_create(older, additions, &write->schema));
    const cg_schema *schema = write->schema;
    // Schemas are kept, so one that says nothing new must not be.
    if (schema->space_count == older->space_count &&
        schema->attribute_count == older->attribute_count) {
        cg_schema_destroy(write->schema);
        write->schema = older;
        return NULL;
    }
    CG_TRY(cg_table_extend(table, schema));
    CG_TRY(cg_write_reserve_columns(write));
    for (uint32_t i = older->attribute_count; i < schema->attribute_count; i++)
        CG_TRY(
            fill(write, cg_attribute_column(table, i), cg_key_of_zero(schema->attribute_types[i])));
    for (uint32_t i = older->space_count; i < schema->space_count; i++)
        CG_TRY(empty_space(write, &table->spaces[i]));
    return NULL;
}
