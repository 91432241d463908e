#include "index/reading.h"

#include "core/workers.h"
#include "index/table.h"

#include <stdlib.h>

// So many lookups are worth waking a thread for.
enum { IDS_PER_RUN_PIECE = 1 << 15, LEAST_SHARED_LOOKUPS = 1 << 12 };

const cg_schema *cg_snapshot_schema(const cg_snapshot *snapshot)
{
    return snapshot->schema;
}

const cg_index_view *cg_snapshot_view(const cg_snapshot *snapshot)
{
    return &snapshot->view;
}

cg_row_home cg_snapshot_row_home(const cg_snapshot *snapshot, uint32_t space)
{
    return snapshot->homes[space];
}

static cg_vectors vectors_of(const cg_snapshot *snapshot, uint32_t space)
{
    return (cg_vectors){snapshot->schema->shapes[space], snapshot->homes[space],
                        (char *)snapshot->view.spaces[space].rows, snapshot->host_rows[space]};
}

uint64_t cg_snapshot_vector_count(const cg_snapshot *snapshot, uint32_t space)
{
    return snapshot->vector_counts[space];
}

void cg_snapshot_presence(const cg_snapshot *snapshot, uint32_t space, uint64_t count,
                          const uint32_t *slots, bool *present)
{
    if (!cg_is_optional(snapshot->schema, space)) {
        for (uint64_t i = 0; i < count; i++)
            present[i] = slots[i] != CG_NO_SLOT;
        return;
    }
    cg_slots *table = &snapshot->index->table->slots;
    cg_turnstile_enter(&table->lock);
    for (uint64_t i = 0; i < count; i++) {
        cg_slots_take_turns(table, i);
        present[i] = cg_slot_has_vector(table, slots[i], space);
    }
    cg_turnstile_leave(&table->lock);
}

// Ids that threads look up in pieces.
typedef struct id_search {
    const cg_snapshot *snapshot;
    const uint64_t *ids;
    uint32_t *slots;
    uint64_t count;
    _Atomic uint64_t absent;
} id_search;

static void find_in_run(void *argument, uint64_t piece, unsigned thread)
{
    (void)thread;
    id_search *search = argument;
    const cg_id_run run = search->snapshot->id_run;
    const uint64_t *ids = search->ids;
    uint32_t *slots = search->slots;
    const uint64_t end = cg_min((piece + 1) * IDS_PER_RUN_PIECE, search->count);
    uint64_t absent = 0;
    for (uint64_t i = piece * IDS_PER_RUN_PIECE; i < end; i++) {
        const uint64_t offset = ids[i] - run.first;
        slots[i] = offset < run.length ? (uint32_t)offset : CG_NO_SLOT;
        absent += offset >= run.length;
    }
    search->absent += absent;
}

// The thread that shares the pieces out holds the table's lock.
static void find_in_table(void *argument, uint64_t piece, unsigned thread)
{
    (void)thread;
    id_search *search = argument;
    const cg_slots *table = &search->snapshot->index->table->slots;
    const uint64_t end = cg_min((piece + 1) * CG_SLOTS_PER_TURN, search->count);
    uint64_t found = 0;
    for (uint64_t i = piece * CG_SLOTS_PER_TURN; i < end; i++) {
        cg_slots_fetch_ahead(table, search->ids, end, i);
        if (search->slots[i] != CG_NO_SLOT)
            continue;
        search->slots[i] = cg_slots_find(table, search->ids[i], search->snapshot->version);
        found += search->slots[i] != CG_NO_SLOT;
    }
    search->absent -= found;
}

uint64_t cg_snapshot_find(const cg_snapshot *snapshot, uint64_t count, const uint64_t *ids,
                          uint32_t *slots)
{
    cg_workers *workers = snapshot->index->context->workers;
    id_search search = {snapshot, ids, slots, count, 0};
    cg_workers_run(workers, cg_div_ceil(count, IDS_PER_RUN_PIECE), find_in_run, &search);
    if (snapshot->id_run.length == snapshot->view.live_count)
        return search.absent;
    cg_turnstile *lock = &snapshot->index->table->slots.lock;
    const uint64_t threads = count < LEAST_SHARED_LOOKUPS ? 1 : cg_workers_width(workers);
    for (uint64_t first = 0; first < count && search.absent; first += search.count) {
        search.ids = ids + first;
        search.slots = slots + first;
        search.count = cg_min(count - first, threads * CG_SLOTS_PER_TURN);
        cg_turnstile_enter(lock);
        cg_workers_run(workers, cg_div_ceil(search.count, CG_SLOTS_PER_TURN), find_in_table,
                       &search);
        cg_turnstile_leave(lock);
    }
    return search.absent;
}

cgrt_error *cg_snapshot_take_with_slots(cgrt_index *index, uint64_t count, const uint64_t *ids,
                                        uint32_t *slots, cg_snapshot **snapshot)
{
    cg_snapshot *taken = cg_snapshot_take(index);
    cg_snapshot_find(taken, count, ids, slots);
    uint64_t found = 0;
    while (found < count && slots[found] != CG_NO_SLOT)
        found++;
    if (found < count) {
        cg_snapshot_release(taken);
        return cg_error_missing_id(ids[found], found);
    }
    *snapshot = taken;
    return NULL;
}

// The table's entries for a snapshot's slots stay as they are while it is held.
static void list_slots(const cg_snapshot *snapshot, uint64_t *ids, uint32_t *slots)
{
    cg_slots *table = &snapshot->index->table->slots;
    uint64_t count = 0;
    cg_turnstile_enter(&table->lock);
    for (uint32_t slot = 0; slot < snapshot->view.slots; slot++) {
        cg_slots_take_turns(table, slot);
        const cg_slot *entry = cg_slot_at(table, slot);
        if (entry->born <= snapshot->version && snapshot->version < entry->died) {
            ids[count] = entry->id;
            slots[count++] = slot;
        }
    }
    cg_turnstile_leave(&table->lock);
}

cgrt_error *cg_row_list_open(cg_row_list *list, const cg_snapshot *snapshot)
{
    uint64_t count = snapshot->view.live_count;
    *list = (cg_row_list){count, calloc(count + 1, sizeof *list->slots),
                          calloc(count + 1, sizeof *list->ids)};
    if (!list->slots || !list->ids)
        return cg_error_no_host_memory();
    list_slots(snapshot, list->ids, list->slots);
    return NULL;
}

void cg_row_list_close(cg_row_list *list)
{
    free(list->slots);
    free(list->ids);
}

static int by_id(const void *a, const void *b, void *ids)
{
    uint64_t first = ((const uint64_t *)ids)[*(const uint32_t *)a];
    uint64_t second = ((const uint64_t *)ids)[*(const uint32_t *)b];
    return (first > second) - (first < second);
}

static bool ids_rise(const cg_row_list *rows)
{
    for (uint64_t i = 1; i < rows->count; i++)
        if (rows->ids[i - 1] > rows->ids[i])
            return false;
    return true;
}

cgrt_error *cg_snapshot_list(const cg_snapshot *snapshot, cgrt_stream *stream, uint64_t *ids,
                             uint32_t *slots)
{
    (void)stream;
    cg_row_list rows;
    cgrt_error *error = cg_row_list_open(&rows, snapshot);
    if (!error) {
        // `slots` holds the order at first.
        for (uint32_t i = 0; i < rows.count; i++)
            slots[i] = i;
        if (!ids_rise(&rows))
            qsort_r(slots, rows.count, sizeof *slots, by_id, rows.ids);
        for (uint64_t i = 0; i < rows.count; i++) {
            ids[i] = rows.ids[slots[i]];
            slots[i] = rows.slots[slots[i]];
        }
    }
    cg_row_list_close(&rows);
    return error;
}

cgrt_error *cg_snapshot_fetch(const cg_snapshot *snapshot, cg_kernel_call *call, uint32_t space,
                              uint64_t count, const uint64_t *numbers, float *vectors)
{
    const cg_vectors stored = vectors_of(snapshot, space);
    uint64_t batch = cg_vector_batch(&stored.shape);
    cg_index_work work = {.call = *call};
    cgrt_error *error = NULL;
    for (uint64_t first = 0; first < count && !error; first += batch)
        error = cg_vectors_fetch(&work, &stored, cg_min(count - first, batch),
                                 (cg_places){.numbers = numbers + first},
                                 vectors + first * stored.shape.dim);
    return cg_work_release(&work, error);
}

static cgrt_error *read_spans(const cg_snapshot *snapshot, cg_index_work *work, uint32_t space,
                              uint64_t count, const uint32_t *slots, cg_token_span *spans)
{
    return cg_work_gather(work, count, snapshot->view.spaces[space].spans,
                          (cg_places){.slots = slots}, sizeof *spans, spans);
}

cgrt_error *cg_snapshot_spans(const cg_snapshot *snapshot, cgrt_stream *stream, uint32_t space,
                              uint64_t count, const uint32_t *slots, cg_token_span *spans)
{
    cg_index_work work = cg_work_begin(stream);
    return cg_work_end(&work, read_spans(snapshot, &work, space, count, slots, spans));
}

cgrt_error *cg_read_attribute(const cg_snapshot *snapshot, cg_index_work *work, uint32_t attribute,
                              uint64_t count, const uint32_t *slots, uint64_t *values)
{
    cgrt_attribute_type type = snapshot->schema->attribute_types[attribute];
    CG_TRY(cg_work_gather(work, count, snapshot->view.attributes[attribute],
                          (cg_places){.slots = slots}, sizeof *values, values));
    for (uint64_t i = 0; type != CGRT_ATTRIBUTE_UINT64 && i < count; i++)
        values[i] = cg_attribute_value(type, values[i]);
    return NULL;
}

static cgrt_error *leave_out_absent(cg_vector_list *list, const cg_snapshot *snapshot,
                                    uint32_t space)
{
    uint64_t rows = list->count;
    list->present = calloc(rows + 1, sizeof *list->present);
    list->own_slots = calloc(rows + 1, sizeof *list->own_slots);
    if (!list->present || !list->own_slots)
        return cg_error_no_host_memory();
    cg_snapshot_presence(snapshot, space, rows, list->slots, list->present);
    list->count = 0;
    for (uint64_t row = 0; row < rows; row++)
        if (list->present[row])
            list->own_slots[list->count++] = list->slots[row];
    list->slots = list->own_slots;
    return NULL;
}

void cg_vector_list_include_absent(cg_vector_list *list, uint64_t rows)
{
    if (!list->present)
        return;
    for (uint64_t row = rows; row-- > 0;)
        list->own_slots[row] = list->present[row] ? list->own_slots[--list->count] : CG_NO_SLOT;
    list->count = rows;
}

cgrt_error *cg_vector_list_open(cg_vector_list *list, const cg_snapshot *snapshot,
                                cg_index_work *work, uint32_t space, uint64_t rows,
                                const uint32_t *slots)
{
    *list = (cg_vector_list){vectors_of(snapshot, space), rows, .slots = slots};
    list->batch = cg_vector_batch(&list->vectors.shape);
    if (cg_is_optional(snapshot->schema, space))
        return leave_out_absent(list, snapshot, space);
    if (!cg_kind_traits_of(snapshot->schema, space)->has_offsets)
        return NULL;
    CG_TRY(cg_token_list_open(&list->tokens, rows));
    CG_TRY(read_spans(snapshot, work, space, rows, slots, list->tokens.spans));
    CG_TRY(cg_token_list_number(&list->tokens));
    list->count = list->tokens.offsets[rows];
    return NULL;
}

void cg_vector_list_close(cg_vector_list *list)
{
    cg_token_list_close(&list->tokens);
    free(list->present);
    free(list->own_slots);
    list->present = NULL;
    list->own_slots = NULL;
}

uint64_t cg_vector_list_batch(const cg_vector_list *list, uint64_t first)
{
    return cg_min(list->count - first, list->batch);
}

cg_places cg_vector_list_places(const cg_vector_list *list, uint64_t first)
{
    return list->tokens.spans
               ? cg_token_list_places(&list->tokens, first, cg_vector_list_batch(list, first))
               : (cg_places){.slots = list->slots + first};
}

cgrt_error *cg_vector_list_fetch(const cg_vector_list *list, cg_index_work *work, uint64_t first,
                                 float **values)
{
    uint64_t count = cg_vector_list_batch(list, first);
    void *buffer = NULL;
    CG_TRY(cg_work_buffer(work, CG_FOR_VALUES, count * list->vectors.shape.dim * sizeof(float),
                          &buffer));
    *values = buffer;
    return cg_vectors_fetch(work, &list->vectors, count, cg_vector_list_places(list, first),
                            buffer);
}
