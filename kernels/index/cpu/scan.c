// A slice starts with its chunk's plan, and counts the rows that it has to read. When that shows
// that codes do not prune, it goes on with a product of the stored rows or, for a query or two,
// scores them directly. If the product does no better, it goes back to the codes.
#include "index/cpu/scan.h"

#include "index/cpu/candidates.h"
#include "index/cpu/ladder.h"
#include "index/cpu/screen.h"
#include "index/cpu/teams.h"
#include "index/cpu/tiles.h"

// A product costs about as much for this many of its lanes as reading a row does for one query.
enum { LANES_PER_READ = 8 };
// Where one query's scan starts on the ladder.
enum { FIRST_LEVEL = 2 };
// Slices with fewer rows for each hit would lose more by sharing their hits than they gained.
enum { ROWS_PER_SHARED_HIT = 64 };

static bool uses_tiles(cg_plan plan)
{
    return plan == CG_PLAN_FINE || plan == CG_PLAN_PRODUCT;
}

// `uppers` is NULL unless tiles have bounded the rows already. Returns how many rows teams read.
static uint64_t scan_in_tiles(cg_slice *s, cg_plan plan, const uint32_t *slots, uint32_t count,
                              cg_lane_bounds *uppers)
{
    const bool is_paced = plan == CG_PLAN_FINE && !uppers;
    if (!uppers) {
        uppers = s->memory->uppers;
        cg_bound_in_tiles(s, plan, slots, count, uppers);
    }
    if (is_paced && s->pace.level < CG_TOP_LEVEL) {
        cg_pace_tiles(s, count, cg_collect_climbers(s, slots, count, uppers));
        return 0;
    }
    const uint64_t read = cg_score_in_teams(s, slots, count, uppers);
    const uint64_t passed = cg_collect(s, slots, count, uppers);
    if (is_paced)
        cg_pace_tiles(s, count, passed + read * CG_TEAM_QUERIES);
    return read;
}

static void settle_if_due(const cg_slice *s, uint32_t lane)
{
    cg_findings *findings = cg_findings_of(s, lane);
    if (findings->waiting_count >= findings->limit)
        cg_settle(s->batch, &s->queries[lane], findings, s->twins);
}

// Returns how many rows the eager queries had to read.
static uint64_t scan_block(cg_slice *s, cg_plan plan, const uint32_t *slots, uint32_t count,
                           cg_lane_bounds *uppers)
{
    uint64_t read = uses_tiles(plan) ? scan_in_tiles(s, plan, slots, count, uppers) : 0;
    uint64_t direct_lanes = 0;
    for (uint32_t lane = 0; lane < s->chunk->count; lane++) {
        cg_pruned_query *query = &s->queries[lane];
        cg_findings *findings = cg_findings_of(s, lane);
        cg_plan own = query->prunable ? plan : CG_PLAN_DIRECT;
        const uint64_t read_before = findings->read;
        const bool counts = findings->eager && query->prunable;
        if (!query->exact.has_hits)
            continue;
        if (own == CG_PLAN_DIRECT)
            direct_lanes |= (uint64_t)1 << lane;
        else if (own == CG_PLAN_COARSE)
            own = cg_start_climb(s, lane, slots, count);
        else if (findings->climber_count >= CG_ENOUGH_TILE_CLIMBERS)
            cg_finish_climb(s, lane);
        findings->rows_by_plan[own] += count;
        settle_if_due(s, lane);
        read += counts ? findings->read - read_before : 0;
    }
    if (s->batch->doubt)
        direct_lanes = cg_screen_rows(s, slots, count, direct_lanes);
    cg_score_for_all(s, slots, count, direct_lanes);
    return read;
}

// Scans the rows that one query has gathered.
static void scan_own_rows(const cg_slice *s, uint32_t lane)
{
    cg_pruned_query *query = &s->queries[lane];
    cg_findings *findings = cg_findings_of(s, lane);
    uint32_t *slots = s->memory->own_slots[lane];
    const uint32_t count = s->memory->own_counts[lane];
    s->memory->own_counts[lane] = 0;
    if (!count || !query->exact.has_hits)
        return;
    if (!query->prunable) {
        findings->rows_by_plan[CG_PLAN_DIRECT] += count;
        cg_score_for_all(s, slots, count, (uint64_t)1 << lane);
        return;
    }
    cg_pad_slots(slots, count);
    findings->rows_by_plan[cg_start_climb(s, lane, slots, count)] += count;
    settle_if_due(s, lane);
}

static void deal_to_queries(const cg_slice *s, const uint32_t *slots, uint32_t count)
{
    cg_scan_memory *memory = s->memory;
    for (uint32_t i = 0; i < count; i++) {
        for (uint64_t lanes = cg_lanes_wanting(s->batch, s->chunk, slots[i]); lanes;
             lanes &= lanes - 1) {
            const uint32_t lane = (uint32_t)__builtin_ctzll(lanes);
            memory->own_slots[lane][memory->own_counts[lane]++] = slots[i];
            if (memory->own_counts[lane] == CG_BLOCK_ROWS)
                scan_own_rows(s, lane);
        }
    }
}

static void screen_stretch(const cg_slice *s, const uint32_t *slots, uint32_t count)
{
    const bool in_a_row =
        !s->batch->job->selection.slots && slots[count - 1] - slots[0] == count - 1;
    for (uint32_t lane = 0; lane < s->chunk->count; lane++)
        for (uint32_t first = 0; s->queries[lane].exact.has_hits && first < count;
             first += CG_BLOCK_ROWS)
            cg_screen_given_keys(s->batch, &s->queries[lane], cg_findings_of(s, lane),
                                 slots + first, (uint32_t)cg_min(count - first, CG_BLOCK_ROWS),
                                 in_a_row);
}

static uint32_t list_stretch(const cg_batch *batch, uint64_t stretch, uint32_t *slots)
{
    const uint32_t first = (uint32_t)stretch * batch->stretch_rows;
    const uint32_t end = (uint32_t)cg_min((uint64_t)first + batch->stretch_rows, batch->places);
    uint32_t count = 0;
    if (batch->job->selection.slots) {
        memcpy(slots, batch->job->selection.slots + first, (end - first) * sizeof *slots);
        return end - first;
    }
    for (uint64_t word = first; word < end; word += 32) {
        uint32_t bits = batch->doubt ? UINT32_MAX : batch->scorer.view->live[word / 32];
        if (end - word < 32)
            bits &= (1U << (end - word)) - 1;
        if (bits == UINT32_MAX) {
            uint32_t *run = slots + count;
            for (uint32_t i = 0; i < 32; i++)
                run[i] = (uint32_t)word + i;
            count += 32;
            continue;
        }
        for (; bits; bits &= bits - 1)
            slots[count++] = (uint32_t)word + (uint32_t)__builtin_ctz(bits);
    }
    return count;
}

// A step that visits every stretch, and spreads the first visits evenly. In their own order, rows
// sorted from worst to best would all pass the threshold.
static uint64_t scattering_step(uint64_t stretches)
{
    for (uint64_t step = stretches * 618 / 1000 + 1;; step++) {
        uint64_t divisor = step;
        for (uint64_t rest = stretches; rest;) {
            const uint64_t next = divisor % rest;
            divisor = rest;
            rest = next;
        }
        if (divisor == 1)
            return step;
    }
}

// Gives each of the rows that one query's scan reads side by side a run of its own. A processor
// fetches ahead along such runs, but not while reads hop between neighbouring rows.
static void deal_into_runs(uint32_t *slots, uint32_t count)
{
    uint32_t listed[CG_STRETCH_ROWS];
    const uint64_t length = count / CG_ROWS_ABREAST;
    memcpy(listed, slots, count * sizeof *slots);
    for (uint64_t i = 0; i < length; i++)
        for (uint64_t run = 0; run < CG_ROWS_ABREAST; run++)
            slots[i * CG_ROWS_ABREAST + run] = listed[run * length + i];
}

// Where a stretch is soon read, it matters that its end prefetches the start of the next. Those
// slots may not be live, so they follow only whole blocks, past which nothing is loaded.
static void look_into(const cg_slice *s, uint64_t next, uint32_t *slots, uint32_t count)
{
    const uint32_t first = (uint32_t)next * s->batch->stretch_rows;
    if (s->batch->job->selection.slots || count % CG_BLOCK_ROWS ||
        s->batch->places - first < CG_LOOK_AHEAD)
        return;
    for (uint32_t i = 0; i < CG_LOOK_AHEAD; i++)
        slots[(uint64_t)count + i] = first + i;
}

// Lists the live slots of the next stretch that has any, ready to be read ahead. Returns 0 at the
// end.
static uint32_t take_stretch(cg_slice *s, uint32_t *slots)
{
    const uint32_t slices = s->batch->slices;
    const uint64_t stretches = cg_div_ceil(s->batch->places, s->batch->stretch_rows);
    while (s->emptied < slices) {
        // A slice's own come first, since its cache may hold them from the last search.
        const uint32_t owner = (s->number + s->emptied) % slices;
        _Atomic uint32_t *taken = &(s->memory - s->number)[owner].stretches_taken;
        uint64_t turn = (uint64_t)*taken * slices + owner;
        if (turn >= stretches ||
            (turn = (uint64_t)atomic_fetch_add(taken, 1) * slices + owner) >= stretches) {
            s->emptied++;
            continue;
        }
        const uint32_t count = list_stretch(s->batch, turn * s->step % stretches, slots);
        if (count) {
            if (s->chunk->plan == CG_PLAN_COARSE && !s->chunk->apart &&
                !s->batch->ladder.has_axes && s->batch->ladder.lines[s->findings->pace.level])
                deal_into_runs(slots, count);
            cg_pad_slots(slots, count);
            if (s->batch->ladder.has_axes && turn + slices < stretches)
                look_into(s, (turn + slices) * s->step % stretches, slots, count);
            return count;
        }
    }
    return 0;
}

// A batch bounds its first rows all together, and scores the best of them, so that it starts with
// high thresholds. A small index ends here, having scored little more than its hits.
static void open_pass(cg_slice *s)
{
    const cg_plan plan = s->chunk->plan;
    uint32_t *slots = s->memory->opening_slots;
    cg_lane_bounds *uppers = s->memory->opening_uppers;
    uint32_t rows = 0;
    for (uint32_t count = 1; count && rows + s->batch->stretch_rows <= s->batch->opening_rows;
         rows += count) {
        count = take_stretch(s, slots + rows);
        cg_bound_in_tiles(s, plan, slots + rows, count, uppers + rows);
    }
    cg_score_promising(s, slots, rows, uppers);
    for (uint32_t first = 0; first < rows; first += CG_BLOCK_ROWS)
        scan_block(s, plan, slots + first, (uint32_t)cg_min(rows - first, CG_BLOCK_ROWS),
                   uppers + first);
}

// The rows that have gone through the current plan, and how many reads they cost.
typedef struct trial {
    cg_plan plan;
    uint64_t rows;
    uint64_t read;
    // What a row cost under the plan before, in reads; 0 if there was none.
    double read_before;
} trial;

static trial next_trial(const cg_chunk *chunk, trial now)
{
    if (now.rows < CG_STRETCH_ROWS || now.plan == CG_PLAN_DIRECT)
        return now;
    const double read = (double)now.read / (double)now.rows;
    const double product = (double)cg_max(chunk->columns / 2, chunk->count) / LANES_PER_READ;
    // Rows that are equal to within fp32's rounding have to be read after a product too.
    if (now.plan == CG_PLAN_PRODUCT)
        return now.read_before > 0 && read > now.read_before / 2
                   ? (trial){chunk->plan, .read_before = read}
                   : now;
    if (chunk->value_lanes)
        return read > product && now.read_before == 0
                   ? (trial){CG_PLAN_PRODUCT, .read_before = read}
                   : now;
    // Codes cost a quarter of the rows that they stand for, and scattered rows more than a stream.
    return read > 0.45 * chunk->count ? (trial){.plan = CG_PLAN_DIRECT} : now;
}

static void scan_together(cg_slice *s)
{
    if (uses_tiles(s->chunk->plan) && s->batch->opening_rows)
        open_pass(s);
    s->pace.level = cg_level_like(s->batch->ladder.blocks, CG_HALF_LEVEL);
    uint32_t *slots = s->memory->slots;
    trial now = {.plan = s->chunk->plan};
    for (uint32_t count; (count = take_stretch(s, slots)) != 0; now = next_trial(s->chunk, now)) {
        for (uint32_t first = 0; first < count; first += CG_BLOCK_ROWS)
            now.read += scan_block(s, now.plan, slots + first,
                                   (uint32_t)cg_min(count - first, CG_BLOCK_ROWS), NULL);
        // Until a query turns eager its reads are put off, so those rows show nothing.
        now.rows += now.read ? count : 0;
    }
}

static void start_findings(const cg_batch *batch, const cg_pruned_query *query,
                           cg_findings *findings)
{
    const uint32_t k = batch->job->k;
    // Where the first level reads little, a threshold that lags costs more than scoring does.
    const uint64_t limit =
        batch->ladder.has_axes ? 2 * (uint64_t)k + 4 : cg_max(3 * (uint64_t)k, CG_BLOCK_ROWS);
    *findings =
        (cg_findings){.pace = {.level = cg_level_like(batch->ladder.lines, FIRST_LEVEL)},
                      .climbers = findings->climbers,
                      .waiting = findings->waiting,
                      .limit = k ? (uint32_t)limit : 1,
                      .eager = !k,
                      .shares = k && query->prunable && batch->slices > 1 &&
                                batch->rows / batch->slices >= ROWS_PER_SHARED_HIT * (uint64_t)k,
                      .best = {findings->best.hits, 0, k, cg_best_room(k)}};
    memset(findings->remembered, 0xFF, sizeof findings->remembered);
}

void cg_scan_slice(const cg_batch *batch, uint32_t chunk_number, uint32_t slice)
{
    cg_chunk *chunk = &batch->chunks[chunk_number];
    cg_slice s = {.batch = batch,
                  .chunk = chunk,
                  .number = slice,
                  .pace = {.level = CG_TOP_LEVEL},
                  .queries = batch->queries + chunk->first,
                  .memory = &batch->scan_memory[(uint64_t)chunk_number * batch->slices + slice]};
    s.memory->twins.ready = false;
    // Comparing a row costs as much as scoring it for one query.
    s.twins = chunk->count > 1 && !batch->doubt ? &s.memory->twins : NULL;
    for (uint32_t p = 0; p < batch->scorer.part_count; p++)
        s.twins = batch->scorer.parts[p].given_keys ? NULL : s.twins;
    s.findings = &batch->findings[(uint64_t)chunk->first * batch->slices + slice];
    bool any_hits = false;
    for (uint32_t lane = 0; lane < chunk->count; lane++) {
        start_findings(batch, &s.queries[lane], cg_findings_of(&s, lane));
        s.memory->own_counts[lane] = 0;
        any_hits |= s.queries[lane].exact.has_hits;
    }
    if (!any_hits)
        return;
    s.step = scattering_step(cg_div_ceil(batch->places, batch->stretch_rows));
    const cg_scorer *scorer = &batch->scorer;
    const bool screens =
        scorer->part_count == 1 && scorer->parts[0].given_keys && cg_weight_of(scorer, 0) == 1;
    if (!chunk->apart && !screens)
        scan_together(&s);
    else
        for (uint32_t count; (count = take_stretch(&s, s.memory->slots)) != 0;)
            (chunk->apart ? deal_to_queries : screen_stretch)(&s, s.memory->slots, count);
    for (uint32_t lane = 0; lane < chunk->count; lane++) {
        scan_own_rows(&s, lane);
        cg_finish_climb(&s, lane);
    }
}
