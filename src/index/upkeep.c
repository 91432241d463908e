#include "index/upkeep.h"

#include "index/caretaker.h"
#include "index/encoding.h"
#include "index/presence.h"
#include "index/training.h"
#include "memory/reclaim.h"
#include "memory/supply.h"

#include <stdlib.h>
#include <time.h>

enum {
    // Upkeep handles so many rows for each that is written, so that it always catches up.
    EFFORT_PER_ROW = 4,
    LEAST_EFFORT = 64,
    // So many slots or buckets are freed in the time that a row takes to move.
    CHEAP_STEPS_PER_ROW = 16,
    // A codebook is tried once this share of the rows has changed.
    RETRAIN_DIVISOR = 3,
    // Rows move once this share of the slots, or of a space's own places, is holes.
    SLOT_HOLES_DIVISOR = 32,
    VECTOR_HOLES_DIVISOR = 8,
    LEAST_HOLES = 16,
    // Recoding passes over so many slots with no vector in the time that it takes for a vector.
    SLOTS_A_VECTOR_IS_WORTH = 64,
    // Only a write of so many rows waits for queued searches to let go of what it freed.
    LEAST_PATIENT_ROWS = 1024,
    PATIENCE_NS_PER_ROW = 2000,
    MOST_PATIENCE_NS = 100000000,
};
#define LEAST_ALLOWANCE (16 * CG_MIB)
// Upkeep that is no write's share lets other writers in after so many bytes of rows.
#define SLICE_BYTES (16 * CG_MIB)
// On the CPU, no write does more towards axes than would code so many bytes without them.
#define MOST_BYTES_FOR_AXES (64 * CG_MIB)

typedef struct upkeep {
    cg_writer *writer;
    cg_table *table;
    cg_history *history;
    // In rows for each task, and in bytes to give back.
    uint64_t effort;
    uint64_t allowance;
    // What is left of the time that it may wait for searches.
    uint64_t patience_ns;
    // It tolerates no holes.
    bool thorough;
    // It did something, so more may be left.
    bool progressed;
    // Of that effort, only so small a share went into passing over rows.
    uint64_t slowness;
} upkeep;

static const cg_index_view *latest_view(const upkeep *u)
{
    return &u->history->latest->view;
}

static void free_unused_slots(upkeep *u)
{
    cg_slots *slots = &u->table->slots;
    cg_turnstile_enter(&slots->lock);
    for (uint64_t done = 0; u->history->unused_slots && done / CHEAP_STEPS_PER_ROW < u->effort;
         done++) {
        cg_dead_slots *dead = u->history->unused_slots;
        cg_slots_take_turns(slots, done);
        cg_table_free_slot(u->table, dead->slots[--dead->count]);
        if (!dead->count) {
            u->history->unused_slots = dead->next;
            free(dead);
        }
    }
    cg_turnstile_leave(&slots->lock);
    u->progressed |= u->history->unused_slots != NULL;
}

static void free_unused_areas(upkeep *u)
{
    for (cg_area **link = &u->history->unused_areas; *link;) {
        cg_area *area = *link;
        cg_area_trim(area, 0, &u->allowance);
        if (area->piece_count) {
            u->progressed = true;
            link = &area->next;
            continue;
        }
        *link = area->next;
        cg_area_destroy(area);
    }
}

static bool older_snapshots_hold_much(const upkeep *u)
{
    uint64_t live = latest_view(u)->live_count;
    return u->history->latest->older && u->table->slots.taken_count - live > live / 8;
}

static void collect(upkeep *u)
{
    const struct timespec pause = {.tv_nsec = 200000};
    uint64_t deadline = cg_monotonic_ns() + u->patience_ns;
    for (;;) {
        cg_history_collect(u->writer->index, &u->writer->work);
        free_unused_slots(u);
        u->patience_ns = deadline - cg_min(cg_monotonic_ns(), deadline);
        if (!u->patience_ns || !older_snapshots_hold_much(u) || cg_history_is_frozen(u->history))
            break;
        nanosleep(&pause, NULL);
    }
    free_unused_areas(u);
}

// Rewrites these live rows as they are, into the lowest free slots.
static cgrt_error *relocate(upkeep *u, const cg_space *space, uint64_t count, const uint32_t *slots)
{
    if (!count)
        return NULL;
    uint64_t *ids = malloc(count * sizeof *ids);
    if (!ids)
        return cg_error_no_host_memory();
    // They are listed from the end, and keep their order.
    for (uint64_t i = 0; i < count; i++)
        ids[count - 1 - i] = cg_slot_at(&u->table->slots, slots[i])->id;
    cg_write write = cg_write_begin(u->writer);
    write.count = count;
    write.ids = ids;
    write.mode = CGRT_WRITE_REPLACE;
    write.relocates = true;
    write.compacted_space = space;
    cgrt_error *error = cg_write_end(&write, cg_write_place(&write));
    free(ids);
    u->progressed = true;
    collect(u);
    return error;
}

static bool has_too_many_holes(cg_vector_extent extent, uint64_t divisor)
{
    return extent.end - extent.used > extent.used / divisor + LEAST_HOLES;
}

static uint64_t list_vector_stragglers(upkeep *u, cg_space *space, uint64_t most, uint32_t *slots)
{
    const cg_kind_traits *kind = space->kind;
    uint64_t listed = kind->list_stragglers(space, most, slots);
    // Obstacles may move up for a while, which pays only if their old places are then free.
    if (!listed && has_too_many_holes(kind->extent(space, 0), VECTOR_HOLES_DIVISOR) &&
        !older_snapshots_hold_much(u)) {
        listed = kind->list_obstacles(space, most, slots);
        u->progressed = true;
    }
    uint64_t count = 0;
    for (uint64_t i = 0; i < listed; i++)
        if (cg_slot_is_live(&u->table->slots, slots[i]))
            slots[count++] = slots[i];
    return count;
}

// Pairs the highest live slots with the lowest free ones, until the two meet.
static uint64_t list_slot_stragglers(const upkeep *u, uint64_t most, uint32_t *slots)
{
    const cg_slots *table = &u->table->slots;
    uint64_t count = 0;
    uint64_t hole = cg_slots_next_free(table, 0);
    for (uint64_t end = latest_view(u)->slots; count < most && hole < end;
         end = cg_slots_live_end(table, end - 1)) {
        slots[count++] = (uint32_t)(end - 1);
        hole = cg_slots_next_free(table, hole + 1);
    }
    return count;
}

// With no space, it is the slots that are compacted.
static cgrt_error *compact(upkeep *u, cg_space *space)
{
    const cg_index_view *view = latest_view(u);
    const cg_vector_extent extent = space ? space->kind->extent(space, view->slots)
                                          : (cg_vector_extent){view->live_count, view->slots};
    if (u->thorough
            ? extent.end == extent.used
            : !has_too_many_holes(extent, space ? VECTOR_HOLES_DIVISOR : SLOT_HOLES_DIVISOR))
        return NULL;
    uint64_t most = cg_min(u->effort, latest_view(u)->live_count);
    uint32_t *slots = malloc((most + 1) * sizeof *slots);
    if (!slots)
        return cg_error_no_host_memory();
    cgrt_error *error = relocate(u, space,
                                 space ? list_vector_stragglers(u, space, most, slots)
                                       : list_slot_stragglers(u, most, slots),
                                 slots);
    free(slots);
    return error;
}

// New codes lie beside the old until they are complete. They must not crowd out rows and searches.
static bool has_room_to_recode(const cg_space *space)
{
    cg_backend *backend = space->columns->ledger->context->backend;
    uint64_t wanted = 2 * cg_space_code_bytes(space);
    uint64_t free_bytes = 0;
    return wanted <= LEAST_ALLOWANCE ||
           (!cg_log_and_drop(cg_supply_free_bytes(backend, &free_bytes)) && wanted <= free_bytes);
}

static void drop_shadows(cg_table *table)
{
    for (cg_space *space = table->spaces; space < cg_spaces_end(table); space++)
        cg_space_drop_shadow(space);
}

static uint64_t vectors_in(const cg_snapshot *snapshot, const cg_space *space)
{
    return space->is_optional ? snapshot->vector_counts[space->number] : snapshot->view.live_count;
}

// Recoding passes over every slot, which a few vectors of an optional space are not worth.
static bool has_changed_much(const cg_snapshot *latest, const cg_space *space)
{
    uint64_t rows =
        cg_max(vectors_in(latest, space), latest->view.live_count / SLOTS_A_VECTOR_IS_WORTH);
    return space->kind->has_codes && !space->fixed_basis && space->changes &&
           space->changes * RETRAIN_DIVISOR >= rows;
}

uint32_t cg_spaces_in_training(const cgrt_index *index)
{
    const cg_snapshot *latest = index->history->latest;
    uint32_t spaces = 0;
    for (const cg_space *space = index->table->spaces; space < cg_spaces_end(index->table);
         space++) {
        bool is_busy = space->shadow.codebook || has_changed_much(latest, space);
        if (space->awaits_training ||
            (is_busy && cg_may_have_basis(space, vectors_in(latest, space))))
            spaces |= 1U << space->number;
    }
    return spaces;
}

// The one that has begun, so that no two have second codes. Otherwise the most changed of those
// that are due.
static cg_space *space_to_recode(const upkeep *u)
{
    cg_space *chosen = NULL;
    for (cg_space *space = u->table->spaces; space < cg_spaces_end(u->table); space++) {
        if (space->shadow.codebook)
            return space;
        bool is_due = has_changed_much(u->history->latest, space) ||
                      (space->awaits_training && !u->writer->work.defers_training);
        if (is_due && (!chosen || space->changes > chosen->changes))
            chosen = space;
    }
    // The last one's old codes go back first.
    return u->history->unused_areas ? NULL : chosen;
}

// How many times as long a row takes to code with the shadow's basis. A GPU hardly notices.
static uint64_t slowness_of(const upkeep *u, const cg_space *space)
{
    if (cg_is_gpu(u->writer->index->context))
        return 1;
    return 1 + (uint64_t)cg_shadow_codes(space).basis_rows * space->shape.dim /
                   cg_multiplications_per_byte(&u->writer->work) / space->shape.row_bytes;
}

// Where the shadow gets to with the work of `bytes`, from which that work is taken.
static uint64_t next_shadow_end(const upkeep *u, const cg_space *space, uint64_t *bytes)
{
    uint64_t row_bytes = space->shape.row_bytes * slowness_of(u, space);
    uint64_t slot = space->shadow.end;
    for (; slot < latest_view(u)->slots && *bytes; slot++) {
        bool is_absent = space->is_optional &&
                         !cg_slot_has_vector(&u->table->slots, (uint32_t)slot, space->number);
        *bytes -=
            cg_min(is_absent ? cg_div_ceil(row_bytes, SLOTS_A_VECTOR_IS_WORTH) : row_bytes, *bytes);
    }
    return slot;
}

// Takes the rows that it reads from `bytes`.
static cgrt_error *advance_recoding(upkeep *u, cg_space *space, bool forced, uint64_t *bytes)
{
    cg_index_work *work = &u->writer->work;
    const cg_slots *slots = &u->table->slots;
    cg_shadow *shadow = &space->shadow;
    uint64_t end = latest_view(u)->slots;
    if (!shadow->codebook) {
        CG_TRY(cg_space_begin_recoding(space, work, slots, end,
                                       vectors_in(u->history->latest, space), forced));
        if (!forced && (shadow->training || shadow->is_better) && !has_room_to_recode(space))
            cg_space_drop_shadow(space);
    }
    if (!cg_is_gpu(u->writer->index->context) && shadow->codebook &&
        (shadow->training || slowness_of(u, space) > 2))
        *bytes = cg_min(*bytes, MOST_BYTES_FOR_AXES);
    if (shadow->training) {
        u->progressed = true;
        u->slowness = u->effort;
        CG_TRY(cg_training_advance(space, work, slots, bytes));
    }
    if (!cg_space_settle_shadow(space))
        return NULL;
    u->progressed = true;
    u->slowness = slowness_of(u, space);
    CG_TRY(cg_space_recode(space, work, slots, next_shadow_end(u, space, bytes)));
    if (shadow->end < end)
        return NULL;
    cg_write write = cg_write_begin(u->writer);
    cg_space_adopt_shadow(space);
    CG_TRY(cg_write_end(&write, NULL));
    collect(u);
    return NULL;
}

// Goes on from space to space while the effort lasts. `forced` is NULL, or the first.
static cgrt_error *recode(upkeep *u, cg_space *forced)
{
    uint64_t bytes = 0;
    for (const cg_space *space = u->table->spaces; space < cg_spaces_end(u->table); space++)
        bytes += space->kind->has_codes ? u->effort * space->shape.row_bytes : 0;
    cgrt_error *error = forced ? advance_recoding(u, forced, true, &bytes) : NULL;
    for (cg_space *space = NULL; !error && bytes && (space = space_to_recode(u));)
        error = advance_recoding(u, space, false, &bytes);
    if (error) {
        cg_log_and_drop(cg_work_wait(&u->writer->work));
        drop_shadows(u->table);
    }
    return error;
}

static cgrt_error *recode_at_once(cg_write *write, cg_space *space, bool *recoded)
{
    const cg_slots *slots = &write->table->slots;
    const cg_vector_turnover turnover = cg_turnover_in(write, space);
    const uint64_t older = turnover.before - turnover.dying;
    const cg_codes own = cg_space_view_of(space).codes;
    // Axes that served a few rows are not worth slowing the CPU's write of many.
    const bool drops_axes =
        !cg_is_gpu(write->index->context) && cg_has_axes(&own) && turnover.born > 3 * older;
    CG_TRY(cg_space_begin_recoding(space, write->work, slots, slots->end, older + turnover.born,
                                   drops_axes));
    CG_TRY(cg_training_finish_in_write(space, write->work, slots));
    if (!cg_space_settle_shadow(space) || !has_room_to_recode(space))
        return NULL;
    CG_TRY(cg_space_recode(space, write->work, slots, slots->end));
    cg_space_adopt_shadow(space);
    *recoded = true;
    return NULL;
}

cgrt_error *cg_recode_within_write(cg_write *write, cg_space *space, bool *recoded)
{
    enum { LEAST_ROWS = 1024 };
    const cg_slots *slots = &write->table->slots;
    if (write->new_count < LEAST_ROWS || write->new_count * RETRAIN_DIVISOR < slots->end ||
        space->fixed_basis)
        return NULL;
    for (const cg_space *any = write->table->spaces; any < cg_spaces_end(write->table); any++)
        if (any->shadow.codebook && (any != space || !any->shadow.training))
            return NULL;
    cgrt_error *error = recode_at_once(write, space, recoded);
    if (error)
        cg_log_and_drop(cg_work_wait(write->work));
    cg_space_drop_shadow(space);
    if (!cg_is_exhaustion(error))
        return error;
    cgrt_error_destroy(error);
    return NULL;
}

static cgrt_error *shrink(upkeep *u)
{
    cg_table *table = u->table;
    uint64_t buckets = table->slots.bucket_count;
    cg_table_trim(table, CHEAP_STEPS_PER_ROW * u->effort, &u->allowance);
    u->progressed |= !u->allowance || table->slots.bucket_count < buckets;
    cg_write write = cg_write_begin(u->writer);
    cgrt_error *error = NULL;
    bool moved = false;
    for (cg_space *space = table->spaces; space < cg_spaces_end(table); space++) {
        if (!space->columns[CG_BASIS_COLUMN].area || vectors_in(u->history->latest, space))
            continue;
        cg_column_adopt(&space->columns[CG_BASIS_COLUMN], NULL, 0);
        moved = true;
    }
    for (uint32_t i = 0; i < table->column_count && !error; i++)
        error = cg_column_shrink(&table->columns[i], write.work, &moved);
    if (!moved)
        return error;
    CG_TRY(cg_write_end(&write, error));
    collect(u);
    return NULL;
}

// What makes it due is in proportion to the work, so it needs no limit of effort.
static cgrt_error *renew(upkeep *u, cg_space *space)
{
    for (bool renewed = space->kind->renew; renewed;) {
        CG_TRY(space->kind->renew(u->writer, space, u->thorough && !u->progressed, &renewed));
        if (renewed)
            collect(u);
    }
    return NULL;
}

// One task's failure does not stop the others, which may be the ones that free memory.
static cgrt_error *run(upkeep *u)
{
    cgrt_error *error = NULL;
    collect(u);
    for (cg_space *space = u->table->spaces; space < cg_spaces_end(u->table); space++)
        if (space->kind->list_stragglers)
            error = cg_first_error(error, compact(u, space));
    error = cg_first_error(error, compact(u, NULL));
    error = cg_first_error(error, shrink(u));
    for (cg_space *space = u->table->spaces; space < cg_spaces_end(u->table); space++)
        error = cg_first_error(error, renew(u, space));
    // Thorough upkeep is followed by new codes for every space.
    return u->thorough ? error : cg_first_error(error, recode(u, NULL));
}

static upkeep plan(cg_writer *writer, uint64_t rows)
{
    cgrt_index *index = writer->index;
    uint64_t effort = EFFORT_PER_ROW * rows + LEAST_EFFORT;
    uint64_t held = cg_ledger_bytes(&index->ledger);
    uint64_t slots = index->table->slots.end + 1;
    uint64_t patience_ns = cg_min(rows * PATIENCE_NS_PER_ROW, MOST_PATIENCE_NS);
    return (upkeep){writer,
                    index->table,
                    index->history,
                    effort,
                    LEAST_ALLOWANCE + (effort < slots ? held / slots * effort : UINT64_MAX / 2),
                    .patience_ns = rows < LEAST_PATIENT_ROWS ? 0 : patience_ns,
                    .slowness = 1};
}

static upkeep plan_slice(cg_writer *writer)
{
    const cgrt_index *index = writer->index;
    uint64_t held = cg_ledger_bytes(&index->ledger);
    uint64_t row_bytes = held / (index->table->slots.end + 1) + 1;
    return plan(writer, SLICE_BYTES / row_bytes / EFFORT_PER_ROW);
}

// Does all that is due, and lets other writers in between the slices. They could keep it busy for
// ever, so it stops after a few passes' worth.
static cgrt_error *settle(cg_writer *writer, bool thorough, const cg_pace *pace)
{
    enum { MOST_PASSES = 8 };
    uint64_t left = MOST_PASSES * (writer->index->table->slots.end + 1);
    for (uint64_t slices = 1;; slices++) {
        upkeep u = plan_slice(writer);
        u.thorough = thorough;
        CG_TRY(run(&u));
        left -= cg_min(cg_div_ceil(u.effort, u.slowness), left);
        if (!u.progressed || (!left && slices >= MOST_PASSES))
            return NULL;
        CG_TRY(cg_writer_yield(writer, pace));
    }
}

void cg_reclaim_before_writing(cg_writer *writer, uint64_t rows)
{
    upkeep u = plan(writer, cg_min(rows, CGRT_INDEX_MAX_ROWS));
    u.patience_ns = 0;
    collect(&u);
}

void cg_maintain(cg_writer *writer, uint64_t rows)
{
    upkeep u = plan(writer, rows);
    cgrt_error_destroy(run(&u));
    cg_caretaker_note_write(writer->index, u.progressed || cg_upkeep_awaits_readers(writer->index));
}

bool cg_upkeep_awaits_readers(const cgrt_index *index)
{
    bool hold_areas = false;
    for (const cg_snapshot *old = index->history->latest->older; old; old = old->older)
        hold_areas |= old->areas != NULL;
    return hold_areas ||
           older_snapshots_hold_much(&(upkeep){.table = index->table, .history = index->history});
}

cgrt_error *cg_finish_upkeep(cg_writer *writer, const cg_pace *pace)
{
    return settle(writer, false, pace);
}

void cg_maintain_after_reading(cgrt_index *index, cgrt_stream *stream)
{
    cg_writer writer;
    if (index->frozen || !cg_writer_try(&writer, index, stream))
        return;
    const upkeep u = plan(&writer, 0);
    if (older_snapshots_hold_much(&u))
        cgrt_error_destroy(settle(&writer, false, &(cg_pace){0}));
    cg_writer_leave(&writer, NULL);
}

bool cg_give_up_upkeep_memory(cgrt_index *index)
{
    cg_table *table = index->table;
    bool had_any = index->history->unused_areas;
    free_unused_areas(&(upkeep){.history = index->history, .allowance = UINT64_MAX});
    for (cg_space *space = table->spaces; space < table->spaces + table->space_count; space++) {
        had_any |= space->shadow.codebook != NULL;
        space->awaits_training |= space->shadow.training || space->shadow.basis.area;
        cg_space_drop_shadow(space);
    }
    return had_any;
}

// One space after another, so that only one has two sets of codes at a time.
static cgrt_error *compact_and_recode(cg_writer *writer, cg_pace *pace)
{
    cg_table *table = writer->index->table;
    CG_TRY(settle(writer, true, pace));
    const uint64_t compacted = writer->index->history->latest->version;
    for (uint32_t i = 0; i < table->space_count; i++) {
        pace->stages_done++;
        // One that was due may have got its new codes behind those of an earlier space.
        if (!table->spaces[i].kind->has_codes ||
            table->spaces[i].columns[CG_CODEBOOK_COLUMN].area->born > compacted)
            continue;
        CG_TRY(cg_writer_yield(writer, pace));
        upkeep u = plan_slice(writer);
        drop_shadows(table);
        CG_TRY(recode(&u, &table->spaces[i]));
        CG_TRY(settle(writer, false, pace));
    }
    return cg_pace_finish(pace);
}

cgrt_error *cg_optimize(cg_writer *writer)
{
    // The hook is asked between turns, and not by the transactions that upkeep makes.
    cg_pace pace = writer->work.pace;
    writer->work.pace = (cg_pace){0};
    pace.total = writer->index->history->latest->view.live_count;
    pace.stages = 1 + writer->index->table->space_count;
    cgrt_error *error = compact_and_recode(writer, &pace);
    if (error)
        cg_give_up_upkeep_memory(writer->index);
    cg_caretaker_note_write(writer->index, error || cg_upkeep_awaits_readers(writer->index));
    return error;
}
