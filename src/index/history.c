#include "index/history.h"

#include "index/table.h"

#include <stdlib.h>
#include <string.h>

// A stream whose kernels may read a snapshot until it reaches the mark.
typedef struct cg_reader {
    struct cg_reader *next;
    cgrt_stream *stream;
    uint64_t mark;
} cg_reader;

// A captured search. Each replay first points its cell at the latest view, and that view is kept
// for as long as the cell points there. A search of a frozen handle keeps to its snapshot instead.
typedef struct cg_replay {
    struct cg_replay *next;
    cg_area *cell;
    cg_snapshot *frozen;
    cgrt_index *index;
    // One for the index and one for the graph, which also holds a handle of the index.
    atomic_uint references;
} cg_replay;

// Kernels may read the live bits of a whole tile of slots at once.
enum { LIVE_WORDS_ALIGNMENT = 64 };

cgrt_error *cg_snapshot_make(cgrt_index *index, cg_schema *schema, uint64_t version, uint64_t slots,
                             cg_snapshot **snapshot)
{
    cg_snapshot *made = calloc(1, sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    made->live_words = cg_round_up(slots / 32 + 1, LIVE_WORDS_ALIGNMENT);
    uint64_t live_at = cg_round_up(sizeof made->view, CG_ALIGNMENT);
    uint64_t bitmaps = 1 + (uint64_t)__builtin_popcount(schema->optional_spaces);
    cgrt_error *error = cg_area_create(&index->ledger, CG_SITE_DEVICE,
                                       live_at + bitmaps * made->live_words * sizeof(uint32_t),
                                       false, &made->memory);
    if (error) {
        free(made);
        return error;
    }
    made->index = index;
    made->schema = schema;
    made->version = version;
    made->view.self = (const cg_index_view *)made->memory->start;
    made->view.live = (const uint32_t *)(made->memory->start + live_at);
    made->view.slots = (uint32_t)slots;
    cg_table_describe(index->table, made);
    const uint32_t *last_bitmap = made->view.live;
    for (uint32_t i = 0; i < schema->space_count; i++)
        made->view.spaces[i].present =
            cg_is_optional(schema, i) ? last_bitmap += made->live_words : made->view.live;
    *snapshot = made;
    return NULL;
}

void cg_snapshot_discard(cg_snapshot *snapshot)
{
    if (snapshot)
        cg_area_destroy(snapshot->memory);
    free(snapshot);
}

cgrt_error *cg_history_open(cgrt_index *index)
{
    cg_history *history = index->history = calloc(1, sizeof *history);
    if (!history)
        return cg_error_no_host_memory();
    pthread_mutex_init(&history->lock, NULL);
    CG_TRY(cg_area_create(&index->ledger, CG_SITE_DEVICE, sizeof *history->fixed, false,
                          &history->fixed_memory));
    history->fixed = (cg_fixed_words *)history->fixed_memory->start;
    index->counters = &history->fixed->counters;
    CG_TRY(cg_snapshot_make(index, index->schema, 0, 0, &history->latest));
    const struct {
        cg_index_view view;
        char padding[(CG_ALIGNMENT - sizeof(cg_index_view) % CG_ALIGNMENT) % CG_ALIGNMENT];
        uint32_t bitmaps[1 + CG_MAX_SPACES][LIVE_WORDS_ALIGNMENT];
    } empty = {.view = history->latest->view};
    uint64_t unused = CG_MAX_SPACES - (uint64_t)__builtin_popcount(index->schema->optional_spaces);
    CG_TRY(cg_area_fill(history->latest->memory, &empty,
                        sizeof empty - unused * sizeof *empty.bitmaps));
    return cg_area_fill(history->fixed_memory, &(cg_fixed_words){.latest = empty.view.self},
                        sizeof *history->fixed);
}

static void forget_reader(cg_reader **link)
{
    cg_reader *reader = *link;
    *link = reader->next;
    cg_stream_unwatch(reader->stream);
    free(reader);
}

static void release_replay(cg_replay *replay)
{
    if (--replay->references == 0)
        free(replay);
}

static void graph_is_gone(void *replay)
{
    cgrt_index *index = ((cg_replay *)replay)->index;
    release_replay(replay);
    cg_index_release_from_graph(index);
}

// These two need the lock.
static cg_snapshot *freeze(cg_snapshot *snapshot)
{
    snapshot->references++;
    snapshot->freezes++;
    return snapshot;
}

static void unfreeze(cg_snapshot *snapshot)
{
    snapshot->references--;
    snapshot->freezes--;
}

static void forget_replay(cg_replay **link)
{
    cg_replay *replay = *link;
    *link = replay->next;
    if (replay->frozen)
        unfreeze(replay->frozen);
    cg_area_destroy(replay->cell);
    release_replay(replay);
}

static void free_remains(cg_dead_slots *dead, cg_area *areas)
{
    for (cg_dead_slots *next = NULL; dead; dead = next) {
        next = dead->next;
        free(dead);
    }
    for (cg_area *next = NULL; areas; areas = next) {
        next = areas->next;
        cg_area_destroy(areas);
    }
}

void cg_history_close(cgrt_index *index)
{
    cg_history *history = index->history;
    if (!history)
        return;
    for (cg_snapshot *snapshot = history->latest; snapshot; snapshot = snapshot->older)
        for (; snapshot->readers; forget_reader(&snapshot->readers))
            if (snapshot->readers->stream->reached < snapshot->readers->mark)
                cg_timeline_wait(snapshot->readers->stream);
    while (history->replays)
        forget_replay(&history->replays);
    while (history->latest) {
        cg_snapshot *snapshot = history->latest;
        history->latest = snapshot->older;
        free_remains(snapshot->dead, snapshot->areas);
        cg_snapshot_discard(snapshot);
    }
    free_remains(history->unused_slots, history->unused_areas);
    cg_area_destroy(history->fixed_memory);
    pthread_mutex_destroy(&history->lock);
    free(history);
}

void cg_snapshot_freeze(cgrt_index *index, cg_snapshot *copy)
{
    pthread_mutex_lock(&index->history->lock);
    cg_snapshot *original =
        freeze(index->frozen ? index->frozen->original : index->history->latest);
    pthread_mutex_unlock(&index->history->lock);
    memcpy(copy, original, offsetof(cg_snapshot, original));
    copy->original = original;
}

void cg_snapshot_thaw(cg_snapshot *copy)
{
    pthread_mutex_lock(&copy->index->history->lock);
    unfreeze(copy->original);
    pthread_mutex_unlock(&copy->index->history->lock);
}

cg_snapshot *cg_snapshot_take(cgrt_index *index)
{
    pthread_mutex_lock(&index->history->lock);
    cg_snapshot *snapshot = index->frozen ? index->frozen->original : index->history->latest;
    snapshot->references++;
    pthread_mutex_unlock(&index->history->lock);
    return index->frozen ? index->frozen : snapshot;
}

void cg_snapshot_release(cg_snapshot *snapshot)
{
    if (!snapshot)
        return;
    if (snapshot->original)
        snapshot = snapshot->original;
    cg_history *history = snapshot->index->history;
    pthread_mutex_lock(&history->lock);
    // Finishing a call took a mark behind its kernels.
    for (cg_reader *reader = snapshot->readers; reader; reader = reader->next)
        reader->mark = reader->stream->marks;
    snapshot->references--;
    pthread_mutex_unlock(&history->lock);
}

// With the lock held. Forgets the borrowed streams that are gone, on the way.
static bool note_reader(cg_snapshot *snapshot, cgrt_stream *stream)
{
    cg_reader **link = &snapshot->readers;
    while (*link && (*link)->stream != stream) {
        if (!(*link)->stream->attached)
            cg_timeline_poll((*link)->stream);
        if (cg_timeline_is_over((*link)->stream))
            forget_reader(link);
        else
            link = &(*link)->next;
    }
    if (!*link && (*link = malloc(sizeof **link))) {
        **link = (cg_reader){.stream = stream};
        cg_stream_watch(stream);
    }
    return *link != NULL;
}

static cgrt_error *make_cell(cgrt_index *index, cg_area **cell)
{
    const cg_index_view *none = NULL;
    CG_TRY(cg_area_create(&index->ledger, CG_SITE_DEVICE, sizeof(cg_view_cell), false, cell));
    return cg_area_fill(*cell, (const void *)&none, sizeof(cg_view_cell));
}

static cgrt_error *lend_to_graph(cg_snapshot *snapshot, cg_kernel_call *call, cg_view_cell *cell)
{
    cg_history *history = snapshot->index->history;
    cg_replay *replay = calloc(1, sizeof *replay);
    if (!replay)
        return cg_error_no_host_memory();
    cgrt_error *error = snapshot->original ? NULL : make_cell(snapshot->index, &replay->cell);
    if (error) {
        cg_area_destroy(replay->cell);
        free(replay);
        return error;
    }
    const cg_index_view **follower =
        replay->cell ? (const cg_index_view **)replay->cell->start : NULL;
    replay->references = 2;
    replay->index = snapshot->index;
    replay->index->handles++;
    pthread_mutex_lock(&history->lock);
    replay->frozen = snapshot->original ? freeze(snapshot->original) : NULL;
    replay->next = history->replays;
    history->replays = replay;
    pthread_mutex_unlock(&history->lock);
    CG_TRY(call->ops->graph.capture_watch(call->queue, graph_is_gone, replay));
    if (!follower)
        return NULL;
    *cell = follower;
    return call->ops->index.edit_rows(
        call->queue,
        &(cg_edit_rows){CG_FOLLOW_VIEW, 1, .follow = {&history->fixed->latest, follower}});
}

cgrt_error *cg_snapshot_lend(cg_snapshot *snapshot, cg_kernel_call *call, cg_view_cell *cell)
{
    cg_history *history = snapshot->index->history;
    *cell = (cg_view_cell)snapshot->memory->start;
    if (cg_stream_capture(call->stream))
        return lend_to_graph(snapshot, call, cell);
    pthread_mutex_lock(&history->lock);
    bool noted = note_reader(snapshot->original ? snapshot->original : snapshot, call->stream);
    pthread_mutex_unlock(&history->lock);
    return noted ? NULL : cg_error_no_host_memory();
}

// With the lock held. Watches each stream that is still searching, as far as there is room.
static uint64_t list_searching(const cg_history *history, cgrt_stream **streams, uint64_t room)
{
    uint64_t count = 0;
    for (const cg_snapshot *snapshot = history->latest; snapshot; snapshot = snapshot->older) {
        for (const cg_reader *reader = snapshot->readers; reader; reader = reader->next) {
            if (reader->stream->reached >= reader->mark)
                continue;
            if (count < room)
                cg_stream_watch(streams[count] = reader->stream);
            count++;
        }
    }
    return count;
}

cgrt_error *cg_index_wait_for_searches(cgrt_index *index)
{
    cg_history *history = index->history;
    pthread_mutex_lock(&history->lock);
    uint64_t room = list_searching(history, NULL, 0);
    cgrt_stream **streams = (cgrt_stream **)calloc(room + 1, sizeof(void *));
    uint64_t count = streams ? cg_min(list_searching(history, streams, room), room) : 0;
    pthread_mutex_unlock(&history->lock);
    if (!streams)
        return cg_error_no_host_memory();
    bool waited = true;
    for (uint64_t i = 0; i < count; i++) {
        waited &= cg_timeline_wait(streams[i]);
        cg_stream_unwatch(streams[i]);
    }
    free((void *)streams);
    if (waited)
        return NULL;
    CG_TRY(cg_ops(index->context)->check(index->context->backend, false));
    return cg_error(CGRT_ERROR_WOULD_BLOCK, "a stream with an unfinished search is being captured; "
                                            "try again when the capture has ended");
}

void cg_history_await_searches(cgrt_index *index)
{
    bool has_graph = false;
    pthread_mutex_lock(&index->history->lock);
    for (const cg_replay *replay = index->history->replays; replay; replay = replay->next)
        has_graph |= replay->references > 1;
    pthread_mutex_unlock(&index->history->lock);
    // Its replay may be queued on any stream.
    if (has_graph)
        cg_streams_wait_all(index->context);
    cg_log_and_drop(cg_index_wait_for_searches(index));
}

bool cg_history_is_frozen(cg_history *history)
{
    pthread_mutex_lock(&history->lock);
    bool is_frozen = history->latest->older != NULL;
    for (const cg_snapshot *snapshot = history->latest->older; snapshot; snapshot = snapshot->older)
        is_frozen &= snapshot->freezes > 0;
    // A graph that is gone holds its snapshot until the next collection.
    for (const cg_replay *replay = history->replays; replay; replay = replay->next)
        is_frozen &= replay->references > 1;
    pthread_mutex_unlock(&history->lock);
    return is_frozen;
}

cgrt_error *cg_history_check_replays(cg_history *history, const cg_snapshot *snapshot)
{
    bool loses_pinning = false;
    for (unsigned i = 0; i < CG_MAX_SPACES; i++)
        loses_pinning |=
            snapshot->homes[i] == CG_ROWS_PAGEABLE && history->latest->homes[i] != CG_ROWS_PAGEABLE;
    pthread_mutex_lock(&history->lock);
    bool captured = false;
    for (const cg_replay *replay = history->replays; replay; replay = replay->next)
        captured |= !replay->frozen;
    pthread_mutex_unlock(&history->lock);
    if (!loses_pinning || !captured)
        return NULL;
    return cg_error(CGRT_ERROR_OUT_OF_MEMORY,
                    "no more host memory can be pinned, and a graph has captured a search that "
                    "needs pinned rows; destroy the graph first");
}

void cg_history_append(cg_history *history, cg_snapshot *snapshot, cg_dead_slots *dead,
                       cg_area *areas)
{
    history->latest->dead = dead;
    history->latest->areas = areas;
    pthread_mutex_lock(&history->lock);
    snapshot->older = history->latest;
    history->latest = snapshot;
    snapshot->index->schema = snapshot->schema;
    pthread_mutex_unlock(&history->lock);
}

void cg_history_leave_area(cg_history *history, cg_area *area)
{
    area->next = history->latest->older->areas;
    history->latest->older->areas = area;
}

static cgrt_error *read_cell(cg_index_work *work, const cg_area *cell, const cg_index_view **view)
{
    if (cg_is_gpu(cell->ledger->context))
        return cg_work_download(work, (void *)view, cell->start, sizeof(cg_view_cell));
    *view = __atomic_load_n((cg_view_cell)cell->start, __ATOMIC_SEQ_CST);
    return NULL;
}

// A replay that is added meanwhile goes to the front, and can only find the latest view.
static cgrt_error *mark_replayed(cg_history *history, cg_index_work *work)
{
    pthread_mutex_lock(&history->lock);
    for (cg_replay **link = &history->replays; *link;) {
        if ((*link)->references == 1)
            forget_replay(link);
        else
            link = &(*link)->next;
    }
    const cg_replay *replay = history->replays;
    pthread_mutex_unlock(&history->lock);
    cg_snapshot *older = history->latest->older;
    for (cg_snapshot *snapshot = older; snapshot; snapshot = snapshot->older)
        snapshot->replayed = false;
    for (; replay && older; replay = replay->next) {
        const cg_index_view *view = NULL;
        if (replay->cell)
            CG_TRY(read_cell(work, replay->cell, &view));
        for (cg_snapshot *snapshot = older; snapshot; snapshot = snapshot->older)
            snapshot->replayed |= snapshot->view.self == view;
    }
    return NULL;
}

// With the lock held.
static bool is_idle(cg_snapshot *snapshot)
{
    if (snapshot->references || snapshot->replayed)
        return false;
    for (; snapshot->readers; forget_reader(&snapshot->readers)) {
        const cg_reader *reader = snapshot->readers;
        if (reader->stream->reached < reader->mark)
            cg_timeline_poll(reader->stream);
        if (reader->stream->reached < reader->mark)
            return false;
    }
    return true;
}

// Frees the slots that `heir` does not show, and leaves the others in the list.
static void sift(cg_table *table, cg_dead_slots *dead, const cg_snapshot *heir)
{
    uint64_t kept = 0;
    cg_turnstile_enter(&table->slots.lock);
    for (uint64_t i = 0; i < dead->count; i++) {
        cg_slots_take_turns(&table->slots, i);
        if (cg_slot_at(&table->slots, dead->slots[i])->born <= heir->version)
            dead->slots[kept++] = dead->slots[i];
        else
            cg_table_free_slot(table, dead->slots[i]);
    }
    cg_turnstile_leave(&table->slots.lock);
    dead->count = kept;
}

static void retire(cgrt_index *index, cg_snapshot *snapshot)
{
    cg_snapshot *heir = snapshot->older;
    while (snapshot->dead) {
        cg_dead_slots *dead = snapshot->dead;
        snapshot->dead = dead->next;
        if (heir)
            sift(index->table, dead, heir);
        if (!dead->count) {
            free(dead);
            continue;
        }
        cg_dead_slots **list = heir ? &heir->dead : &index->history->unused_slots;
        dead->next = *list;
        *list = dead;
    }
    while (snapshot->areas) {
        cg_area *area = snapshot->areas;
        snapshot->areas = area->next;
        cg_area **list =
            heir && area->born <= heir->version ? &heir->areas : &index->history->unused_areas;
        area->next = *list;
        *list = area;
    }
    cg_snapshot_discard(snapshot);
}

void cg_history_collect(cgrt_index *index, cg_index_work *work)
{
    cg_history *history = index->history;
    if (cg_log_and_drop(mark_replayed(history, work)))
        return;
    for (cg_snapshot **link = &history->latest->older; *link;) {
        cg_snapshot *snapshot = *link;
        pthread_mutex_lock(&history->lock);
        bool idle = is_idle(snapshot);
        if (idle)
            *link = snapshot->older;
        pthread_mutex_unlock(&history->lock);
        if (idle)
            retire(index, snapshot);
        else
            link = &snapshot->older;
    }
}
