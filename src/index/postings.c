#include "index/postings.h"

#include "index/arena.h"
#include "index/tokens.h"

#include <stdlib.h>

enum {
    // A new row costs a search about 16 times what its postings will, and a removed one only those.
    // So a tile is due when a sixteenth of its rows are new, or a quarter are gone.
    CHANGES_FOR_TAKING = 4,
    ROWS_PER_CHANGE = 4,
    LEAST_DUE_CHANGES = 32 * CHANGES_FOR_TAKING,
    // Where there are more terms than that makes buckets, they share them.
    POSTINGS_PER_BUCKET = 8,
};

void cg_postings_destroy(cg_kept_postings *postings)
{
    for (uint32_t i = 0; i < postings->room; i++)
        cg_area_destroy(postings->tiles[i].area);
    free(postings->tiles);
}

cgrt_error *cg_postings_fit(cg_kept_postings *postings, uint64_t slots)
{
    if (cg_tiles_for(slots) <= postings->room)
        return NULL;
    const uint32_t room = (uint32_t)cg_max(cg_tiles_for(slots), 2 * (uint64_t)postings->room);
    cg_kept_tile *tiles = realloc(postings->tiles, room * sizeof *tiles);
    if (!tiles)
        return cg_error_no_host_memory();
    memset(tiles + postings->room, 0, (room - postings->room) * sizeof *tiles);
    postings->tiles = tiles;
    postings->room = room;
    return NULL;
}

static uint64_t due_changes(const cg_kept_tile *tile)
{
    return cg_max(tile->rows / ROWS_PER_CHANGE, LEAST_DUE_CHANGES);
}

// A tile that could not be built is tried again after as many changes more.
static void note(cg_kept_postings *postings, uint32_t slot, uint64_t changes)
{
    cg_kept_tile *tile = &postings->tiles[slot / CG_TILE_SLOTS];
    tile->changes += changes;
    postings->is_due |= tile->changes % due_changes(tile) < changes;
}

void cg_postings_note_taken(cg_kept_postings *postings, uint32_t slot)
{
    note(postings, slot, CHANGES_FOR_TAKING);
}

void cg_postings_note_freed(cg_kept_postings *postings, uint32_t slot)
{
    note(postings, slot, 1);
}

cgrt_error *cg_postings_stamp(cg_write *write, const cg_space *space)
{
    uint64_t *stamps = malloc(write->count * sizeof *stamps);
    if (!stamps)
        return cg_error_no_host_memory();
    for (uint64_t row = 0; row < write->count; row++)
        stamps[row] = write->version;
    const cg_column *column = &space->columns[CG_FIRST_CODE_COLUMN + CG_STAMPS_COLUMN];
    cgrt_error *error = cg_work_scatter(write->work, write->count, stamps, sizeof *stamps,
                                        cg_column_start(column), cg_new_places(write));
    free(stamps);
    return error;
}

// The tiles that one transaction replaces.
typedef struct renewal {
    cg_space *space;
    const cg_snapshot *source;
    uint32_t tile_count;
    uint32_t count;
    uint32_t numbers[CG_MOST_BUILT_TILES];
    cg_kept_tile made[CG_MOST_BUILT_TILES];
} renewal;

// Returns the tile's bytes, and points it into `memory`.
static uint64_t lay_out(cg_posting_tile *tile, const cg_space_shape *shape, uint64_t terms,
                        void *memory)
{
    const uint64_t wanted = cg_min(shape->dim, terms / POSTINGS_PER_BUCKET);
    for (tile->buckets = CG_TILE_SLOTS; tile->buckets < wanted;)
        tile->buckets *= 2;
    cg_arena arena = cg_arena_at(memory, CG_ALIGNMENT);
    CG_TAKE(&arena, tile->starts, tile->buckets + 2);
    CG_TAKE(&arena, tile->weights, terms);
    tile->labels = cg_arena_take(
        &arena, terms * (cg_has_short_labels(shape) ? sizeof(uint16_t) : sizeof(uint32_t)));
    if (shape->metric == CG_COSINE)
        CG_TAKE(&arena, tile->factors, CG_TILE_SLOTS);
    return arena.used;
}

static cgrt_error *make_tile(const renewal *r, uint64_t number, cg_kept_tile *made)
{
    const cg_space *space = r->space;
    const cg_slots *slots = &r->source->index->table->slots;
    uint64_t terms = 0;
    for (uint64_t slot = number * CG_TILE_SLOTS; slot < (number + 1) * CG_TILE_SLOTS; slot++)
        if (cg_slot_is_live(slots, slot)) {
            terms += cg_tokens_span(space->tokens, (uint32_t)slot).count;
            made->rows++;
        }
    made->shown.version = r->source->version;
    if (!terms)
        return NULL;
    CG_TRY(cg_area_create(space->columns->ledger, CG_SITE_DEVICE,
                          lay_out(&made->shown, &space->shape, terms, NULL), false, &made->area));
    lay_out(&made->shown, &space->shape, terms, made->area->start);
    return NULL;
}

static cgrt_error *build_tiles(renewal *r, cg_write *write)
{
    const uint32_t space = r->space->number;
    cg_build_postings job = {.rows = cg_sparse_rows_of(&r->source->view, space, r->space->shape)};
    for (uint32_t i = 0; i < r->count; i++) {
        CG_TRY(make_tile(r, r->numbers[i], &r->made[i]));
        if (!r->made[i].area)
            continue;
        r->made[i].area->born = write->version;
        job.numbers[job.count] = r->numbers[i];
        job.tiles[job.count++] = r->made[i].shown;
    }
    const cg_kernel_call *call = &write->work->call;
    return job.count ? call->ops->index.build_postings(call->queue, &job) : NULL;
}

static cgrt_error *list_tiles(const renewal *r)
{
    cg_column *column = &r->space->columns[CG_CODEBOOK_COLUMN];
    const uint64_t bytes = sizeof(cg_postings) + r->tile_count * sizeof(cg_posting_tile);
    cg_area *area = NULL;
    if (!r->tile_count) {
        cg_column_adopt(column, NULL, 0);
        return NULL;
    }
    CG_TRY(cg_area_create(column->ledger, CG_SITE_DEVICE, bytes, false, &area));
    cg_column_adopt(column, area, bytes);
    cg_postings *list = malloc(bytes);
    if (!list)
        return cg_error_no_host_memory();
    list->tile_count = r->tile_count;
    const cg_kept_postings *kept = r->space->postings;
    for (uint32_t i = 0; i < r->tile_count; i++)
        list->tiles[i] = kept->tiles[i].shown;
    for (uint32_t i = 0; i < r->count; i++)
        list->tiles[r->numbers[i]] = r->made[i].shown;
    cgrt_error *error = cg_area_fill(area, list, bytes);
    free(list);
    return error;
}

// Older snapshots still show the tile's area.
static void replace_tile(cg_history *history, cg_kept_tile *tile, cg_kept_tile made)
{
    if (tile->area)
        cg_history_leave_area(history, tile->area);
    *tile = made;
}

cgrt_error *cg_postings_renew(cg_writer *writer, cg_space *space, bool thorough, bool *renewed)
{
    cg_kept_postings *kept = space->postings;
    cg_history *history = writer->index->history;
    const uint32_t tile_count = cg_tiles_for(history->latest->view.slots);
    *renewed = false;
    if (!kept->is_due && !thorough && kept->shown <= tile_count)
        return NULL;
    renewal r = {space, history->latest, tile_count, .count = 0};
    for (uint32_t i = 0; i < tile_count && r.count < CG_MOST_BUILT_TILES; i++)
        if (kept->tiles[i].changes >= (thorough ? 1 : due_changes(&kept->tiles[i])))
            r.numbers[r.count++] = i;
    kept->is_due = false;
    if (!r.count && kept->shown <= tile_count)
        return NULL;
    cg_write write = cg_write_begin(writer);
    cgrt_error *error = build_tiles(&r, &write);
    error = cg_write_end(&write, error ? error : list_tiles(&r));
    if (error) {
        for (uint32_t i = 0; i < r.count; i++)
            cg_area_destroy(r.made[i].area);
        return error;
    }
    for (uint32_t i = 0; i < r.count; i++)
        replace_tile(history, &kept->tiles[r.numbers[i]], r.made[i]);
    for (uint32_t i = tile_count; i < kept->shown; i++)
        replace_tile(history, &kept->tiles[i], (cg_kept_tile){.area = NULL});
    kept->shown = tile_count;
    kept->is_due = r.count == CG_MOST_BUILT_TILES;
    *renewed = true;
    return NULL;
}
