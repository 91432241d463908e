// All that the writer keeps of an index: slots, columns and spaces.
#ifndef CG_INDEX_TABLE_H
#define CG_INDEX_TABLE_H

#include "index/history.h"
#include "index/line.h"
#include "index/space.h"

typedef struct cg_table {
    // A turn lasts a whole write. Only `slots` is read outside one.
    cg_line writers;
    cg_slots slots;
    // The device's `first_fault` is known to tell of none, so a write need not clear it.
    bool has_no_fault;
    // The ids, then each attribute's and each space's as they came. Both arrays move when the
    // schema grows.
    cg_column *columns;
    uint32_t column_count;
    cg_space *spaces;
    uint32_t space_count;
    uint32_t attribute_count;
    uint16_t attribute_columns[CG_MAX_ATTRIBUTES];
    // As of the latest snapshot.
    uint32_t shown_columns;
    uint32_t shown_spaces;
    uint32_t shown_attributes;
} cg_table;

static inline cg_column *cg_ids_column(const cg_table *table)
{
    return table->columns;
}

static inline cg_column *cg_attribute_column(const cg_table *table, uint32_t attribute)
{
    return &table->columns[table->attribute_columns[attribute]];
}

static inline cg_space *cg_spaces_end(const cg_table *table)
{
    return table->spaces + table->space_count;
}

// Sets the index's `table`, which is to be closed in any case.
cgrt_error *cg_table_open(cgrt_index *index);
void cg_table_close(cg_table *table);

// Adds, on trial, the spaces and attributes of the schema that it lacks. Their columns are empty.
cgrt_error *cg_table_extend(cg_table *table, const cg_schema *schema);

// Makes room on the host, so that `count` takes cannot fail. The next four need the slots' lock.
cgrt_error *cg_table_reserve_slots(cg_table *table, uint64_t count);
uint32_t cg_table_take_slot(cg_table *table, uint64_t id, uint64_t version);
uint64_t cg_table_append_slots(cg_table *table, const uint64_t *ids, uint64_t count,
                               uint64_t version, uint64_t *next_id);
void cg_table_revive_slot(cg_table *table, uint32_t slot);
void cg_table_free_slot(cg_table *table, uint32_t slot);

// What a slot takes in all columns, without its tokens.
uint64_t cg_table_slot_bytes(const cg_table *table);

// Makes every column reach every taken slot.
cgrt_error *cg_table_reserve_columns(cg_table *table, cg_index_work *work);

// Gives back what lies past the taken slots and tokens. No change to a column may be on trial.
void cg_table_trim(cg_table *table, uint64_t effort, uint64_t *allowance);

// Fills in the columns of a snapshot's view.
void cg_table_describe(const cg_table *table, cg_snapshot *snapshot);

// Both end the trial of changes to the columns. The first returns a list of the areas they left.
cg_area *cg_table_show(cg_table *table, uint64_t version);
void cg_table_undo(cg_table *table);

#endif
