#include "index/file/record_batch.h"

#include "index/terms.h"
#include "index/upkeep.h"

#include <stdlib.h>
#include <string.h>

typedef enum event_kind { REMOVED, WRITTEN, RELABELLED } event_kind;

// What a record says of one id.
typedef struct event {
    uint64_t id;
    // Lower is later.
    uint64_t age;
    const cg_record_arrays *record;
    uint32_t row;
    event_kind kind;
} event;

typedef struct applying {
    cg_record_batch *batch;
    event *events;
    uint64_t event_count;
    // The events that count, by kind.
    event *chosen[RELABELLED + 1];
    uint64_t chosen_count[RELABELLED + 1];
    // For one write: its ids, and its offsets or values.
    uint64_t *ids;
    uint64_t *numbers;
    char *items;
} applying;

static uint64_t number_at(const char *array, uint64_t position)
{
    uint64_t number = 0;
    memcpy(&number, array + position * sizeof number, sizeof number);
    return number;
}

static void list_events(applying *a, const cg_record_arrays *record, event_kind kind,
                        const char *ids, uint64_t count)
{
    for (uint32_t row = 0; row < count; row++, a->event_count++)
        a->events[a->event_count] = (event){number_at(ids, row), a->event_count, record, row, kind};
}

static int by_id_and_age(const void *one, const void *other)
{
    const event *first = one;
    const event *second = other;
    if (first->id != second->id)
        return first->id < second->id ? -1 : 1;
    return (first->age > second->age) - (first->age < second->age);
}

static void choose(applying *a, event_kind kind, const event *each)
{
    a->chosen[kind][a->chosen_count[kind]++] = *each;
}

// An id's latest removal or row counts, and its latest attributes if they came after that.
static void choose_events(applying *a)
{
    const cgrt_load_desc *desc = a->batch->desc;
    bool is_settled = false;
    for (const event *each = a->events; each < a->events + a->event_count; each++) {
        bool is_latest = each == a->events || each[-1].id != each->id;
        is_settled &= !is_latest;
        if (each->kind == RELABELLED ? !is_latest : is_settled)
            continue;
        is_settled = each->kind != RELABELLED;
        bool is_elsewhere =
            each->kind == WRITTEN && a->batch->rows_dealt++ % desc->parts != desc->part;
        choose(a, is_elsewhere ? REMOVED : each->kind, each);
    }
}

static cgrt_error *sort_out(applying *a)
{
    uint64_t room = 1;
    for (const cg_record_arrays *each = a->batch->newest; each; each = each->older)
        room += each->summary.removed + each->summary.written + each->summary.relabelled;
    a->events = calloc(room, sizeof *a->events);
    a->chosen[0] = calloc(CG_COUNT(a->chosen) * room, sizeof(event));
    a->ids = calloc(2 * room, sizeof *a->ids);
    if (!a->events || !a->chosen[0] || !a->ids)
        return cg_error_no_host_memory();
    a->numbers = a->ids + room;
    for (size_t kind = 1; kind < CG_COUNT(a->chosen); kind++)
        a->chosen[kind] = a->chosen[kind - 1] + room;
    for (const cg_record_arrays *each = a->batch->newest; each; each = each->older) {
        list_events(a, each, RELABELLED, each->relabelled, each->summary.relabelled);
        list_events(a, each, WRITTEN, each->written, each->summary.written);
        list_events(a, each, REMOVED, each->removed, each->summary.removed);
    }
    qsort(a->events, a->event_count, sizeof *a->events, by_id_and_age);
    choose_events(a);
    return NULL;
}

static uint64_t first_item(const event *each, uint32_t space, uint64_t rows_on)
{
    const char *offsets = each->record->spaces[space].offsets;
    return offsets ? number_at(offsets, each->row + rows_on) : each->row + rows_on;
}

// Leaves the written rows' offsets in `numbers`, and their items in `items`.
static cgrt_error *gather_items(applying *a, uint32_t space, uint64_t item_bytes)
{
    const event *rows = a->chosen[WRITTEN];
    const uint64_t count = a->chosen_count[WRITTEN];
    uint64_t *offsets = a->numbers;
    offsets[0] = 0;
    for (uint64_t i = 0; i < count; i++)
        offsets[i + 1] =
            offsets[i] + first_item(&rows[i], space, 1) - first_item(&rows[i], space, 0);
    free(a->items);
    if (!(a->items = malloc(offsets[count] * item_bytes + 1)))
        return cg_error_no_host_memory();
    for (uint64_t i = 0; i < count; i++)
        memcpy(a->items + offsets[i] * item_bytes,
               rows[i].record->spaces[space].items + first_item(&rows[i], space, 0) * item_bytes,
               (offsets[i + 1] - offsets[i]) * item_bytes);
    return NULL;
}

static cgrt_error *copy_terms(void *items, uint64_t first, uint64_t count, cg_term *terms)
{
    memcpy(terms, (const cg_term *)items + first, count * sizeof *terms);
    return NULL;
}

static cgrt_error *give_vectors(const applying *a, cg_write *write, uint64_t item_bytes)
{
    if (cg_kind_of(write->schema, write->space) == CG_SPACE_SPARSE)
        return cg_write_terms(write, copy_terms, a->items);
    const cg_space_shape *shape = &write->schema->shapes[write->space];
    const uint64_t total = a->numbers[write->count];
    for (uint64_t first = 0, batch = cg_vector_batch(shape); first < total; first += batch) {
        uint64_t count = cg_min(total - first, batch);
        void *buffer = NULL;
        CG_TRY(cg_work_upload(write->work, CG_FOR_VALUES, a->items + first * item_bytes,
                              count * item_bytes, &buffer));
        CG_TRY(
            cg_write_vectors(write, first, count, (cg_source){buffer, shape->dim, shape->storage}));
    }
    return NULL;
}

static cgrt_error *give_space(applying *a, cg_write *write, uint32_t space)
{
    const uint64_t item_bytes = cg_item_layout_of(write->schema, space).bytes;
    CG_TRY(gather_items(a, space, item_bytes));
    CG_TRY(cg_open_saved_space(write, space, a->numbers));
    CG_TRY(give_vectors(a, write, item_bytes));
    return cg_write_close_space(write);
}

static uint64_t value_of(const event *each, uint32_t attribute)
{
    const cg_record_arrays *record = each->record;
    return each->kind == WRITTEN
               ? number_at(record->written_values, attribute * record->summary.written + each->row)
               : number_at(record->relabelled_values,
                           attribute * record->summary.relabelled + each->row);
}

static cgrt_error *prepare(applying *a, cg_write *write, event_kind kind)
{
    static const cgrt_write_mode modes[] = {CGRT_WRITE_REMOVE, CGRT_WRITE_UPSERT,
                                            CGRT_WRITE_REPLACE};
    write->mode = modes[kind];
    write->ignores_missing = true;
    write->count = a->chosen_count[kind];
    write->ids = a->ids;
    write->given_spaces = kind == WRITTEN ? UINT32_MAX : 0;
    write->given_attributes =
        kind == REMOVED ? 0 : (uint32_t)((1ULL << write->schema->attribute_count) - 1);
    for (uint64_t i = 0; i < write->count; i++)
        a->ids[i] = a->chosen[kind][i].id;
    CG_TRY(cg_write_place(write));
    if (!write->changed || kind == REMOVED)
        return NULL;
    for (uint32_t i = 0; kind == WRITTEN && i < write->schema->space_count; i++)
        CG_TRY(give_space(a, write, i));
    for (uint32_t i = 0; i < write->schema->attribute_count; i++) {
        for (uint64_t row = 0; row < write->count; row++)
            a->numbers[row] = value_of(&a->chosen[kind][row], i);
        CG_TRY(cg_write_attribute(write, i, a->numbers));
    }
    return NULL;
}

// The removal is made even with no rows, for the mark's sake.
static cgrt_error *make_writes(applying *a)
{
    cg_writer *writer = a->batch->writer;
    const cg_record_summary *summary = &a->batch->newest->summary;
    for (event_kind kind = REMOVED; kind <= RELABELLED; kind++) {
        if (kind != REMOVED && !a->chosen_count[kind])
            continue;
        cg_reclaim_before_writing(writer, a->chosen_count[kind]);
        cg_write write = cg_write_begin(writer);
        write.mark = summary->mark;
        write.next_id = cg_max(write.next_id, summary->next_id);
        CG_TRY(cg_write_end(&write, prepare(a, &write, kind)));
        cg_maintain(writer, write.changed);
    }
    return NULL;
}

cgrt_error *cg_record_batch_apply(cg_record_batch *batch)
{
    applying a = {.batch = batch};
    cgrt_error *error = NULL;
    if (batch->newest && batch->writer && !(error = sort_out(&a)))
        error = make_writes(&a);
    free(a.events);
    free(a.chosen[0]);
    free(a.ids);
    free(a.items);
    cg_record_batch_clear(batch);
    return error;
}

void cg_record_batch_clear(cg_record_batch *batch)
{
    for (cg_record_arrays *each = NULL; (each = batch->newest);) {
        batch->newest = each->older;
        free(each->body);
        free(each);
    }
    batch->bytes = 0;
}
