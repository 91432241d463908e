// A search for more than k rows mostly meets k groups, and the first row of each is its best. A
// query that meets too few goes another round, on the same snapshot, without the groups that it
// has. So each round finds one at least, however large they are. In rank fusion a filter would
// change the ranks, so there a round starts afresh with a longer list.
#include "search/groups.h"

#include "index/arena.h"
#include "index/work.h"
#include "search/conditions.h"
#include "search/top_k.h"

#include <stdlib.h>
#include <string.h>

enum {
    // The rows that are asked for, for each group: at first, and at most.
    FIRST_ROWS_PER_GROUP = 16,
    MOST_ROWS_PER_GROUP = 64,
    // Up to so many hits cost little more than a few do. Fusing has its own such number.
    CHEAP_HITS = 128,
    CHEAP_FUSED_HITS = 1024,
    // Of the queries that are searched together.
    MOST_HITS = 1 << 21,
    // It costs less to search so many finished queries again than to split a batch.
    LONGEST_GAP = 8,
    // With so many queries, a few go first to show how many hits the others will need.
    LEAST_SCOUTED_QUERIES = 192,
    SCOUTS = 32,
};

// Each array is for a batch of queries.
typedef struct grouping {
    cg_pass pass;
    uint64_t k;
    bool fuses;
    // No list is longer.
    uint64_t longest;
    uint64_t seed;
    uint64_t batch_start;
    // The most hits that a query has needed so far; UINT32_MAX if that took it several rounds.
    uint64_t most_needed;
    // [query][k]: the groups' best rows, and the groups' keys.
    cg_results best;
    uint64_t *keys;
    // How many hits a query asks for next; 0 once it is finished.
    uint64_t *wanted;
    // For leaving out the groups that have been found.
    uint64_t *left_out;
    uint64_t *offsets;
    // A hash table of the places in one query's `keys`.
    uint32_t *cells;
    uint32_t cell_bits;
} grouping;

// One round's lists, and the slot and the group of each hit, end to end.
typedef struct round_hits {
    uint64_t length;
    cg_results lists;
    uint64_t *keys;
    uint32_t *slots;
} round_hits;

static uint64_t first_length(const grouping *g)
{
    const uint64_t cheap = g->fuses ? CHEAP_FUSED_HITS : CHEAP_HITS;
    const uint64_t likely = g->most_needed ? 2 * g->most_needed : FIRST_ROWS_PER_GROUP * g->k;
    const uint64_t ample =
        g->fuses ? cheap : cg_min(cg_min(likely, FIRST_ROWS_PER_GROUP * g->k), cheap);
    return g->k == 1 ? 1 : cg_min(cg_max(ample, 2 * g->k), g->longest);
}

// After `hits` rows held `groups` new groups, and `missing` are still to be found.
static uint64_t next_length(const grouping *g, uint64_t hits, uint64_t groups, uint64_t missing)
{
    if (g->fuses)
        return hits == g->longest ? 0 : cg_min(8 * hits, g->longest);
    const uint64_t likely = missing == 1 ? 1 : missing * cg_div_ceil(hits, groups) * 5 / 4;
    return cg_min(cg_min(likely, cg_max(MOST_ROWS_PER_GROUP * g->k, CHEAP_HITS)), g->longest);
}

static bool tell_batch(uint64_t done, uint64_t total, void *user_data)
{
    (void)done;
    (void)total;
    const grouping *g = user_data;
    const cg_slices *slices = &g->pass.slices;
    return slices->hook(g->batch_start, slices->total, slices->user_data);
}

static void leave_out_found(grouping *g, uint64_t first, uint64_t count, cg_checked_query *round)
{
    g->offsets[0] = 0;
    for (uint64_t i = 0; i < count; i++) {
        const uint64_t found = g->wanted[first + i] ? g->best.counts[first + i] : 0;
        memcpy(g->left_out + g->offsets[i], g->keys + (first + i) * g->k, found * sizeof *g->keys);
        g->offsets[i + 1] = g->offsets[i] + found;
    }
    if (g->offsets[count])
        cg_query_add_test(round,
                          (cg_query_test){round->group_column, CGRT_IN, .negated = true,
                                          .list = g->left_out, .list_count = g->offsets[count],
                                          .offsets = g->offsets});
}

static cgrt_error *search_rows(grouping *g, uint64_t first, uint64_t count, const round_hits *hits)
{
    cg_checked_query round = *g->pass.query;
    cg_query_slice(&round, g->batch_start + first, count);
    round.snapshot = g->pass.snapshot;
    round.desc.group_by = NULL;
    round.desc.k = hits->length;
    round.desc.flags |= CGRT_QUERY_WAIT;
    round.desc.progress = round.desc.progress ? tell_batch : NULL;
    round.desc.user_data = g;
    if (!g->fuses)
        leave_out_found(g, first, count, &round);
    cg_outputs outputs;
    cg_top_k_outputs(&outputs, &round, hits->lists);
    for (unsigned i = 0; i < outputs.count; i++)
        outputs.arrays[i].pageable = !round.index->context->backend->shares_host_memory;
    return cg_top_k_run(&round, &outputs);
}

// Through the mailbox it is one launch, where copies would take as long as a small search.
static cgrt_error *read_keys(grouping *g, uint64_t count, const round_hits *hits)
{
    const cg_checked_query *query = g->pass.query;
    const uint64_t *column = g->pass.view->attributes[query->group_column];
    cg_mailbox mailbox = cg_mailbox_open(query->index->context);
    uint64_t *room = cg_mailbox_room(&mailbox, count * (sizeof *room + sizeof *hits->slots));
    cg_index_work work = cg_work_begin(query->stream);
    cgrt_error *error = NULL;
    if (room) {
        const cg_places places = {
            .slots = memcpy(room + count, hits->slots, count * sizeof *hits->slots)};
        error =
            cg_work_edit(&work, (cg_edit_rows){CG_COPY_ITEMS, count,
                                               .copy = {sizeof *room, column, places, .to = room}});
    } else {
        error = cg_work_gather(&work, count, column, (cg_places){.slots = hits->slots},
                               sizeof *column, hits->keys);
    }
    error = cg_work_end(&work, error);
    if (room && !error)
        memcpy(hits->keys, room, count * sizeof *room);
    cg_mailbox_close(&mailbox);
    return error;
}

// Gives a query the first row of each group in list `number`, whose hits have these keys.
static void keep_firsts(grouping *g, uint64_t query, const round_hits *hits, uint64_t number,
                        const uint64_t *keys)
{
    const uint64_t *ids = hits->lists.ids + number * hits->length;
    const float *scores = hits->lists.scores + number * hits->length;
    const uint64_t count = hits->lists.counts[number];
    const uint64_t start = query * g->k;
    const uint64_t before = g->fuses ? 0 : g->best.counts[query];
    const uint64_t mask = ((uint64_t)1 << g->cell_bits) - 1;
    uint64_t found = before;
    memset(g->cells, 0xFF, (mask + 1) * sizeof *g->cells);
    uint64_t i = 0;
    for (; i < count && found < g->k; i++) {
        uint64_t cell = cg_set_home(g->seed, g->cell_bits, keys[i]);
        while (g->cells[cell] != UINT32_MAX && g->keys[start + g->cells[cell]] != keys[i])
            cell = (cell + 1) & mask;
        if (g->cells[cell] != UINT32_MAX)
            continue;
        g->cells[cell] = (uint32_t)found;
        g->keys[start + found] = keys[i];
        g->best.ids[start + found] = ids[i];
        g->best.scores[start + found++] = scores[i];
    }
    g->best.counts[query] = found;
    const bool goes_on = found < g->k && found > before && count == hits->length;
    g->most_needed = cg_max(g->most_needed, goes_on ? UINT32_MAX : i);
    g->wanted[query] = goes_on ? next_length(g, count, found - before, g->k - found) : 0;
    const float padding =
        isnan(scores[0]) ? NAN : cg_score_of(-INFINITY, g->pass.query->as_distances);
    for (; !g->wanted[query] && found < g->k; found++) {
        g->best.ids[start + found] = CG_NO_ID;
        g->best.scores[start + found] = padding;
    }
}

static cgrt_error *run_round_in(grouping *g, uint64_t first, uint64_t count, const round_hits *hits)
{
    CG_TRY(search_rows(g, first, count, hits));
    uint64_t all = 0;
    for (uint64_t i = 0; i < count; all += hits->lists.counts[i++])
        cg_snapshot_find(g->pass.snapshot, hits->lists.counts[i],
                         hits->lists.ids + i * hits->length, hits->slots + all);
    CG_TRY(read_keys(g, all, hits));
    all = 0;
    for (uint64_t i = 0; i < count; all += hits->lists.counts[i++])
        if (g->wanted[first + i])
            keep_firsts(g, first + i, hits, i, hits->keys + all);
    return NULL;
}

static uint64_t lay_out_round(round_hits *hits, uint64_t count, void *memory)
{
    cg_arena arena = cg_arena_at(memory, sizeof(uint64_t));
    CG_TAKE(&arena, hits->lists.ids, count * hits->length);
    CG_TAKE(&arena, hits->lists.scores, count * hits->length);
    CG_TAKE(&arena, hits->lists.counts, count);
    CG_TAKE(&arena, hits->keys, count * hits->length);
    CG_TAKE(&arena, hits->slots, count * hits->length);
    return arena.used;
}

// For the unfinished query `first` and some of those after it, up to `end`.
static cgrt_error *run_round(grouping *g, uint64_t first, uint64_t end)
{
    round_hits hits = {.length = g->wanted[first]};
    uint64_t count = 1;
    for (uint64_t i = 1; first + i < end && i <= count + LONGEST_GAP; i++) {
        const uint64_t length = cg_max(hits.length, g->wanted[first + i]);
        if ((i + 1) * length > MOST_HITS)
            break;
        hits.length = length;
        count = g->wanted[first + i] ? i + 1 : count;
    }
    void *memory = malloc(lay_out_round(&hits, count, NULL));
    if (!memory)
        return cg_error_no_host_memory();
    lay_out_round(&hits, count, memory);
    cgrt_error *error = run_round_in(g, first, count, &hits);
    free(memory);
    return error;
}

static cgrt_error *deliver(const grouping *g, const cg_array *array, const void *rows,
                           uint64_t count)
{
    cgrt_stream *stream = g->pass.query->stream;
    void *target = cg_output_row(array, g->batch_start);
    const uint64_t bytes = count * array->columns * array->element_bytes;
    if (target && !array->pageable)
        return cg_copy(stream, target, rows, bytes, true);
    if (target)
        memcpy(target, rows, bytes);
    return NULL;
}

static cgrt_error *run_batch(grouping *g, uint64_t count, const cg_outputs *outputs)
{
    for (uint64_t i = 0; i < count; i++) {
        g->best.counts[i] = 0;
        g->wanted[i] = first_length(g);
    }
    for (uint64_t first = 0, rounds = g->batch_start; first < count; first += !g->wanted[first]) {
        if (!g->wanted[first])
            continue;
        if (rounds++)
            CG_TRY(cg_slices_tell(&g->pass.slices, g->batch_start));
        CG_TRY(run_round(g, first, count));
    }
    CG_TRY(deliver(g, &outputs->arrays[CG_HIT_IDS], g->best.ids, count));
    CG_TRY(deliver(g, &outputs->arrays[CG_HIT_SCORES], g->best.scores, count));
    return deliver(g, &outputs->arrays[CG_HIT_COUNTS], g->best.counts, count);
}

static uint64_t lay_out(grouping *g, uint64_t batch, void *memory)
{
    cg_arena arena = cg_arena_at(memory, sizeof(uint64_t));
    CG_TAKE(&arena, g->best.ids, batch * g->k);
    CG_TAKE(&arena, g->best.scores, batch * g->k);
    CG_TAKE(&arena, g->best.counts, batch);
    CG_TAKE(&arena, g->keys, batch * g->k);
    CG_TAKE(&arena, g->wanted, batch);
    CG_TAKE(&arena, g->left_out, batch * g->k);
    CG_TAKE(&arena, g->offsets, batch + 1);
    CG_TAKE(&arena, g->cells, (uint64_t)1 << g->cell_bits);
    return arena.used;
}

static cgrt_error *run_batches(grouping *g, const cg_outputs *outputs)
{
    const uint64_t queries = g->pass.query_count;
    const uint64_t batch = cg_min(cg_min(MOST_HITS / (2 * g->k), CG_MAX_QUERIES), queries);
    void *memory = malloc(lay_out(g, batch, NULL));
    cgrt_error *error = memory ? NULL : cg_error_no_host_memory();
    lay_out(g, batch, memory);
    const bool scouts = queries >= LEAST_SCOUTED_QUERIES && !g->fuses && first_length(g) > 2 * g->k;
    uint64_t count = scouts ? cg_min(SCOUTS, batch) : batch;
    for (; !error && g->batch_start < queries; count = cg_min(queries - g->batch_start, batch)) {
        error = run_batch(g, count, outputs);
        g->batch_start += count;
    }
    free(memory);
    return error;
}

cgrt_error *cg_search_groups(const cg_checked_query *query, const cg_outputs *outputs)
{
    const cgrt_query_desc *desc = &query->desc;
    CG_TRY(cg_stream_refuse_capture(query->stream, "a search with groups"));
    const bool fuses = desc->combination == CGRT_COMBINE_RANKS;
    grouping g = {.k = desc->k,
                  .fuses = fuses,
                  .longest = fuses ? query->part_count * desc->depth : CGRT_SEARCH_MAX_K,
                  .seed = cg_random_seed(),
                  .cell_bits = cg_set_bits(desc->k)};
    cgrt_error *error = cg_pass_open(&g.pass, query, NULL);
    return cg_pass_close(&g.pass, error ? error : run_batches(&g, outputs));
}
