#include "index/cpu/ladder.h"

// Costs, in tenths of the time that a scan takes over a line.
enum {
    STREAMED_LINE = 10,
    SCATTERED_LINE = 13,
    // With no axes a row's plane lies together, and memory serves one plane at a time best.
    LINE_OF_A_PLANE = 6,
    // Listing a row that is left, and bounding it again.
    CLIMBER = 40,
    TILE_CLIMBER = 200,
    // One block of a row, in a tile.
    TILE_BLOCK = 100,
};

// So many lines can be read in the time that the first takes to come.
enum { LINES_PER_WAIT = 48 };

// A level is judged by so many rows. One that fails is tried again, but ever more seldom.
enum { JUDGED_ROWS = CG_STRETCH_ROWS, MOST_PATIENCE = 32 };

#define NO_LEVEL UINT32_MAX

cg_ladder cg_ladder_of(const cg_scorer *scorer)
{
    cg_ladder ladder = {0};
    for (const cg_part *part = scorer->parts; part < scorer->parts + scorer->part_count; part++) {
        if (part->given_keys)
            continue;
        const cg_codes *codes = &scorer->view->spaces[part->space].codes;
        ladder.has_axes |= cg_has_axes(codes);
        ladder.basis_values += (uint64_t)codes->basis_rows * part->shape.ld;
        for (uint32_t level = 0; level < CG_LEVELS; level++) {
            const cg_rung rung = cg_rung_at(codes, part->shape.dim, level);
            ladder.lines[level] += (uint32_t)rung.high + rung.low;
            ladder.blocks[level] += cg_tile_rung(codes, part->shape.dim, level).high;
        }
    }
    return ladder;
}

uint32_t cg_level_like(const uint32_t *costs, uint32_t level)
{
    while (level < CG_TOP_LEVEL && costs[level + 1] == costs[level])
        level++;
    return level;
}

static uint32_t level_above(const uint32_t *costs, uint32_t level)
{
    return level < CG_TOP_LEVEL ? cg_level_like(costs, level + 1) : level;
}

static uint32_t level_below(const uint32_t *costs, uint32_t level)
{
    for (uint32_t lower = level; lower-- > 0;)
        if (costs[lower] < costs[level])
            return lower;
    return level;
}

// Goes up as soon as the climbers cost more than the next level would for every row. Tries the
// level below when they cost much less than that would save. Returns the level to use.
static uint32_t judge(cg_pace *pace, const uint32_t *costs, uint64_t unit, uint64_t climber_cost)
{
    const uint32_t level = pace->level;
    const uint32_t above = level_above(costs, level);
    const uint64_t spent = pace->passed * climber_cost;
    uint32_t next = level;
    if (above > level &&
        spent > cg_max(pace->rows, JUDGED_ROWS / 2) * (costs[above] - costs[level]) * unit) {
        next = above;
        pace->pause = pace->patience;
        pace->patience = (uint32_t)cg_min(2 * pace->patience + 1, MOST_PATIENCE);
    } else if (pace->rows < JUDGED_ROWS) {
        return level;
    } else if (pace->pause) {
        pace->pause--;
    } else {
        const uint32_t below = level_below(costs, level);
        if (2 * spent < pace->rows * (costs[level] - costs[below]) * unit)
            next = below;
    }
    pace->rows = pace->passed = 0;
    return next;
}

// The first level that reads more than tiles do at this one.
static uint32_t level_after_tiles(const cg_ladder *ladder, uint32_t tile_level)
{
    uint32_t level = 0;
    while (level < CG_TOP_LEVEL && ladder->lines[level] <= 2 * ladder->blocks[tile_level])
        level++;
    return cg_level_like(ladder->lines, level);
}

void cg_pace_tiles(cg_slice *s, uint32_t rows, uint64_t passed)
{
    const cg_ladder *ladder = &s->batch->ladder;
    const uint64_t lines = ladder->lines[level_after_tiles(ladder, s->pace.level)];
    s->pace.rows += rows;
    s->pace.passed += passed;
    s->pace.level = judge(&s->pace, ladder->blocks,
                          TILE_BLOCK * s->chunk->columns / s->batch->scorer.loops->tile_columns,
                          TILE_CLIMBER + SCATTERED_LINE * lines);
}

// Rows that have been bounded at level `from`, or at none. Each part's `carried` follows the one
// before at CG_CLIMBER_ROOM.
typedef struct climbing {
    const uint32_t *slots;
    uint32_t *carried;
    uint32_t count;
    uint32_t from;
    bool is_cold;
} climbing;

static void bound_at(const cg_batch *batch, const cg_pruned_query *query, climbing rows,
                     uint32_t level, float *uppers)
{
    const cg_scorer *scorer = &batch->scorer;
    for (uint32_t p = 0; p < scorer->part_count; p++) {
        if (scorer->parts[p].given_keys) {
            for (uint32_t i = 0; i < rows.count; i++)
                uppers[i] = (p ? uppers[i] : 0) + cg_given_bound(batch, p, query, rows.slots[i]);
            continue;
        }
        const cg_query_code *code = &query->codes[p];
        const cg_row_list list = cg_part_rows(batch, p, rows.slots, rows.count);
        const cg_climb climb = {.query = code,
                                .from =
                                    rows.from == NO_LEVEL ? (cg_rung){0} : code->at[rows.from].rung,
                                .level = level,
                                .is_cold = rows.is_cold,
                                .weight = batch->weight_shares[p],
                                .add = p > 0,
                                .carried = rows.carried + (uint64_t)p * CG_CLIMBER_ROOM,
                                .uppers = uppers};
        scorer->loops->climb(&list, &climb);
    }
}

// Keeps the rows at these places, and lists their slots in `left`.
static void close_ranks(const cg_batch *batch, climbing rows, const uint32_t *places,
                        uint32_t count, uint32_t *left)
{
    for (uint32_t i = 0; i < count; i++)
        left[i] = rows.slots[places[i]];
    for (uint32_t p = 0; p < batch->scorer.part_count; p++, rows.carried += CG_CLIMBER_ROOM)
        for (uint32_t i = 0; i < count; i++)
            rows.carried[i] = rows.carried[places[i]];
}

static void join_waiting(cg_findings *findings, const uint32_t *slots, const float *uppers,
                         const uint32_t *places, uint32_t count)
{
    cg_candidate *waiting = findings->waiting + findings->waiting_count;
    for (uint32_t i = 0; i < count; i++)
        waiting[i] = cg_candidate_of(uppers[places[i]], slots[places[i]]);
    findings->waiting_count += count;
    findings->kept += count;
}

// Each step waits for memory, so a few rows go on past `level`.
static uint32_t stretch_step(const uint32_t *lines, uint32_t level, uint64_t rows)
{
    const uint32_t least = lines[level];
    while (level < CG_TOP_LEVEL && rows * (lines[level + 1] - least) <= LINES_PER_WAIT)
        level++;
    return level;
}

void cg_finish_climb(const cg_slice *s, uint32_t lane)
{
    const cg_batch *batch = s->batch;
    const cg_pruned_query *query = &s->queries[lane];
    cg_findings *findings = cg_findings_of(s, lane);
    uint32_t *slots = findings->climbers;
    const uint32_t *lines = batch->ladder.lines;
    // Tiles keep no sums.
    const bool after_tiles = s->chunk->plan == CG_PLAN_FINE;
    uint32_t level = after_tiles ? level_after_tiles(&batch->ladder, s->pace.level)
                                 : level_above(lines, findings->pace.level);
    climbing rows = {slots, slots + CG_CLIMBER_ROOM, findings->climber_count,
                     after_tiles ? NO_LEVEL : findings->pace.level, true};
    findings->climber_count = 0;
    for (; rows.count; rows.from = level, level = level_above(lines, level)) {
        float uppers[CG_CLIMBER_ROOM];
        uint32_t places[CG_CLIMBER_ROOM];
        level = stretch_step(lines, level, rows.count);
        cg_pad_slots(slots, rows.count);
        bound_at(batch, query, rows, level, uppers);
        rows.count =
            batch->scorer.loops->list_reaching(uppers, rows.count, cg_threshold_of(query), places);
        if (level == CG_TOP_LEVEL) {
            join_waiting(findings, slots, uppers, places, rows.count);
            return;
        }
        close_ranks(batch, rows, places, rows.count, slots);
    }
}

static uint32_t keep_wanted(cg_masks masks, uint32_t query, const uint32_t *slots, uint32_t *places,
                            uint32_t count)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count; i++) {
        places[kept] = places[i];
        kept += cg_is_wanted(masks, query, slots[places[i]]);
    }
    return kept;
}

cg_plan cg_start_climb(const cg_slice *s, uint32_t lane, const uint32_t *slots, uint32_t count)
{
    const cg_batch *batch = s->batch;
    const cg_pruned_query *query = &s->queries[lane];
    const float threshold = cg_threshold_of(query);
    cg_findings *findings = cg_findings_of(s, lane);
    cg_pace *pace = &findings->pace;
    // With no threshold yet, every row would climb to the top.
    const bool is_blind = threshold == -INFINITY;
    const uint32_t level = is_blind ? CG_TOP_LEVEL : pace->level;
    uint32_t *tail = findings->climbers + findings->climber_count;
    const climbing rows = {slots, tail + CG_CLIMBER_ROOM, count, NO_LEVEL, false};
    float uppers[CG_BLOCK_ROWS];
    uint32_t places[CG_BLOCK_ROWS];
    bound_at(batch, query, rows, level, uppers);
    uint32_t left = batch->scorer.loops->list_reaching(uppers, count, threshold, places);
    if (batch->job->masks.words)
        left = keep_wanted(batch->job->masks, query->exact.number, slots, places, left);
    if (level == CG_TOP_LEVEL) {
        join_waiting(findings, slots, uppers, places, left);
    } else {
        close_ranks(batch, rows, places, left, tail);
        findings->climber_count += left;
        findings->refined += left;
    }
    if (is_blind)
        return CG_PLAN_COARSE;
    const uint32_t *lines = batch->ladder.lines;
    const uint64_t line = batch->ladder.has_axes ? SCATTERED_LINE : LINE_OF_A_PLANE;
    pace->rows += count;
    pace->passed += left;
    const uint32_t next = judge(pace, lines, STREAMED_LINE,
                                CLIMBER + line * (lines[level_above(lines, level)] - lines[level]));
    if (next != level || findings->climber_count >= CG_ENOUGH_CLIMBERS)
        cg_finish_climb(s, lane);
    pace->level = next;
    return level > CG_HALF_LEVEL ? CG_PLAN_FINE : CG_PLAN_COARSE;
}

uint64_t cg_refine(const cg_batch *batch, const cg_pruned_query *query, cg_candidate *list,
                   uint64_t count)
{
    const float threshold = cg_threshold_of(query);
    uint32_t carried[CG_MAX_SPACES * CG_CLIMBER_ROOM];
    uint64_t left = 0;
    for (uint64_t first = 0; first < count; first += CG_BLOCK_ROWS) {
        const uint32_t rows = (uint32_t)cg_min(count - first, CG_BLOCK_ROWS);
        uint32_t slots[CG_BLOCK_ROWS + CG_LOOK_AHEAD];
        float uppers[CG_BLOCK_ROWS];
        for (uint64_t i = 0; i < rows + CG_LOOK_AHEAD; i++)
            slots[i] = (uint32_t)list[cg_min(first + i, count - 1)];
        bound_at(batch, query, (climbing){slots, carried, rows, NO_LEVEL, !first}, CG_TOP_LEVEL,
                 uppers);
        for (uint32_t i = 0; i < rows; i++) {
            list[left] = cg_candidate_of(uppers[i], slots[i]);
            left += uppers[i] >= threshold;
        }
    }
    return left;
}
