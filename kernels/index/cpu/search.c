// Plans a search on the CPU: its batches, chunks and slices, their memory, and how each chunk
// starts.
#include "index/cpu/candidates.h"
#include "index/cpu/in_place.h"
#include "index/cpu/ladder.h"
#include "index/cpu/queries.h"
#include "index/cpu/scan.h"

enum {
    // Multiplies of codes that are worth waking a thread for.
    WORK_PER_THREAD = 1 << 19,
    // A row that is scored costs as much as so many that are bounded.
    CODES_PER_ROW = 4,
    // A cache line of lanes, so that no two threads prepare the same line.
    LANES_PER_TASK = 16,
    // A row costs about so many times less for each lane of a tile than for one query alone.
    TILE_GAIN = 6,
    CACHED_VALUES = 1 << 17,
    // Coding a query costs as much as codes save on so many rows.
    ROWS_PER_CODING = 320,
    // With more, a screen scores so few rows that its queries should share one pass over them.
    ROWS_PER_SCREENED_HIT = 256,
    SAMPLED_MASKS = 256,
    STRETCHES_PER_SLICE = 4,
    SPARE_CANDIDATES = 1536,
    OPENING_ROWS_PER_HIT = 48,
    MOST_OPENING_ROWS = 16 * CG_STRETCH_ROWS,
};

// What the scratch has room for. The host decides it from the job alone, and any index fits it.
typedef struct capacity {
    uint64_t chunk_queries;
    uint64_t chunks;
    uint64_t slices;
    bool has_lanes;
    uint64_t opening_rows;
} capacity;

static uint64_t most_waiting(const cg_search *job)
{
    return job->k ? 4 * (uint64_t)job->k + SPARE_CANDIDATES : 0;
}

static uint64_t list_length(const cg_search *job)
{
    // In the end, it is the room to sort the hits in.
    const uint64_t for_sorting = cg_best_room(job->k) * (sizeof(cg_hit) / sizeof(cg_candidate));
    return cg_max(most_waiting(job) + CG_CLIMBER_ROOM, for_sorting);
}

static uint64_t columns_for(const cg_scorer *scorer, uint64_t queries)
{
    return cg_round_up(queries, scorer->loops->tile_columns);
}

static cg_lanes *take_lanes(cg_arena *memory, const cg_scorer *scorer, uint64_t columns,
                            bool of_codes)
{
    cg_lanes *lanes = cg_arena_take(memory, scorer->part_count * sizeof *lanes);
    for (uint32_t p = 0; p < scorer->part_count; p++) {
        const cg_part *part = &scorer->parts[p];
        const uint64_t depth = of_codes && !part->given_keys
                                   ? cg_words_in_runs(cg_code_words(&part->shape))
                                   : cg_part_ld(part);
        uint32_t *words = cg_arena_take(memory, columns * depth * sizeof *words);
        cg_lane_bounds *centres =
            cg_arena_take(memory, of_codes && depth ? (CG_MOST_CENTRES + 1) * sizeof *centres : 0);
        if (lanes) {
            lanes[p].words = words;
            lanes[p].centres = centres;
        }
    }
    return lanes;
}

// Shares out the memory for a batch, and returns its size.
static uint64_t lay_out(cg_batch *batch, const capacity *room, void *scratch)
{
    cg_arena memory = cg_arena_at(scratch, CG_CACHE_LINE);
    const uint64_t queries = room->chunks * room->chunk_queries;
    const uint64_t findings = queries * room->slices;
    const uint64_t columns = columns_for(&batch->scorer, room->chunk_queries);
    CG_TAKE(&memory, batch->chunks, room->chunks);
    CG_TAKE(&memory, batch->queries, queries);
    CG_TAKE(&memory, batch->query_memory, queries * batch->query_bytes);
    CG_TAKE(&memory, batch->scan_memory, room->chunks * room->slices);
    CG_TAKE(&memory, batch->findings, findings);
    cg_candidate *lists =
        cg_arena_take(&memory, findings * list_length(batch->job) * sizeof *lists);
    cg_hit *hits = cg_arena_take(&memory, findings * cg_best_room(batch->job->k) * sizeof *hits);
    const uint64_t climbing = (batch->scorer.part_count + 1) * (uint64_t)CG_CLIMBER_ROOM;
    uint32_t *climbers = cg_arena_take(&memory, findings * climbing * sizeof *climbers);
    for (uint64_t i = 0; scratch && i < findings; i++) {
        batch->findings[i].climbers = climbers + i * climbing;
        batch->findings[i].waiting = lists + i * list_length(batch->job);
        batch->findings[i].best.hits = hits + i * cg_best_room(batch->job->k);
    }
    const uint32_t k = batch->job->k;
    cg_hit *shared = cg_arena_take(&memory, queries * cg_best_room(k) * sizeof *shared);
    for (uint64_t i = 0; scratch && i < queries; i++) {
        atomic_flag_clear_explicit(&batch->queries[i].sharing, memory_order_relaxed);
        batch->queries[i].shared = (cg_best){shared + i * cg_best_room(k), 0, k, cg_best_room(k)};
    }
    for (uint64_t i = 0; i < room->chunks; i++) {
        cg_lanes *code_lanes =
            room->has_lanes ? take_lanes(&memory, &batch->scorer, columns, true) : NULL;
        cg_lanes *value_lanes =
            room->has_lanes ? take_lanes(&memory, &batch->scorer, columns, false) : NULL;
        if (scratch) {
            batch->chunks[i].code_lanes = code_lanes;
            batch->chunks[i].value_lanes = value_lanes;
        }
    }
    const uint64_t opening = room->opening_rows;
    const uint64_t hands = cg_min(CG_HANDS_PER_HIT * (uint64_t)batch->job->k, opening / 2);
    for (uint64_t i = 0; opening && i < room->chunks * room->slices; i++) {
        uint32_t *slots = cg_arena_take(&memory, (opening + CG_LOOK_AHEAD) * sizeof *slots);
        cg_lane_bounds *uppers = cg_arena_take(&memory, (opening + hands) * sizeof *uppers);
        if (scratch) {
            batch->scan_memory[i].opening_slots = slots;
            batch->scan_memory[i].opening_uppers = uppers;
        }
    }
    return memory.used;
}

static uint64_t work_for(const cg_batch *batch, uint64_t rows, uint64_t queries)
{
    // Preparing a query costs as much as some hundreds of rows, and each hit as much as tens.
    return (rows * (batch->doubt ? CODES_PER_ROW : 1) + 200 + 30 * cg_min(batch->job->k, rows)) *
           (cg_scorer_ld(&batch->scorer) + CG_CODE_BLOCK) * cg_div_ceil(queries, 3);
}

// How many threads so many queries are worth.
static uint64_t threads_for(const cg_batch *batch, uint64_t rows, uint64_t queries)
{
    const uint64_t work = work_for(batch, rows, queries);
    return cg_max(cg_min(work / WORK_PER_THREAD, batch->threads), 1);
}

// Each part of a row has a fixed cost at each rung, and a code is never shorter than a block. So
// for a few queries, short rows that stay in the cache are quicker to score. The costs are in
// cycles.
static bool codes_pay(const cg_batch *batch, uint64_t rows, uint64_t queries)
{
    const uint64_t ld = cg_scorer_ld(&batch->scorer);
    const uint64_t parts = batch->scorer.part_count;
    const uint64_t alone = ld / 6 + 12 * parts;
    const uint64_t scored = queries < CG_TEAM_QUERIES - 1 ? alone : ld / 10 + 7 * parts;
    const uint64_t bounded = ld / 64 + 11 * parts;
    const uint64_t k = batch->job->k;
    return rows * ld > CACHED_VALUES ||
           rows * scored >
               (rows + cg_min(rows, CG_BLOCK_ROWS + 8 * k)) * bounded + k * alone + 4 * ld;
}

// Pruning saves little when so many of the rows are hits, or when they cost less than a query's
// code. The queries of a batch score rows together, but their own hits alone. Threads share
// out scoring better than they do the steps of pruning.
static bool is_direct(const cg_batch *batch, uint64_t rows, uint64_t queries)
{
    const uint64_t rows_per_hit = queries < CG_LEAST_PRODUCT_QUERIES ? 3 + batch->threads / 6 : 4;
    return cg_scorer_ld(&batch->scorer) == 0 || rows <= rows_per_hit * batch->job->k + 48 ||
           (batch->doubt
                ? !cg_in_place_multiplies(batch->job)
                : queries <= batch->scorer.loops->few_queries && !codes_pay(batch, rows, queries));
}

// The fewest rows that a slice takes at a time: a block or, if they are slow to score, a word of
// the live ones.
static uint64_t least_stretch(const cg_batch *batch, uint64_t rows)
{
    const bool is_slow = 32 * cg_scorer_ld(&batch->scorer) >= CG_PIECE_VALUES / 2 &&
                         is_direct(batch, rows, batch->job->scoring.query_count);
    return is_slow ? 32 : CG_BLOCK_ROWS;
}

// Each slice of a batch scores its own best k, so it needs many more rows than that.
static uint64_t most_slices(const cg_batch *batch, uint64_t rows)
{
    const uint64_t queries = batch->job->scoring.query_count;
    const uint64_t k = batch->job->k;
    const uint64_t stretches = cg_max(rows / least_stretch(batch, rows), 1);
    if (queries <= batch->scorer.loops->few_queries)
        return stretches;
    if (is_direct(batch, rows, queries))
        return queries < 2 * batch->threads || rows > ROWS_PER_SCREENED_HIT * k ? stretches : 1;
    return cg_max(
        rows / ((queries <= CG_CHUNK_QUERIES ? CG_STRETCH_ROWS / 4 : CG_STRETCH_ROWS) + 2 * k), 1);
}

static uint64_t opening_rows_for(const cg_batch *batch, uint64_t rows, uint64_t chunk_queries)
{
    const uint64_t k = batch->job->k;
    const uint64_t wanted = cg_min(cg_min(OPENING_ROWS_PER_HIT * k, MOST_OPENING_ROWS), rows);
    if (chunk_queries <= batch->scorer.loops->few_queries || wanted < 2 * k)
        return 0;
    return cg_round_up(wanted, CG_STRETCH_ROWS);
}

static uint64_t most_rows(const cg_search *job)
{
    const uint64_t listed = job->selection.slots ? job->selection.most : UINT32_MAX;
    return cg_min(job->captured ? UINT32_MAX : job->slots, listed);
}

static capacity capacity_for(cg_batch *batch)
{
    const cg_search *job = batch->job;
    const uint64_t queries = job->scoring.query_count;
    const uint64_t rows = most_rows(job);
    const uint64_t threads = threads_for(batch, rows, queries);
    const uint64_t slices = cg_min(most_slices(batch, rows), threads);
    // Chunks shrink where there are too few rows to share out, or too little memory.
    uint64_t size = cg_min(cg_div_ceil(queries, threads / slices), CG_CHUNK_QUERIES);
    capacity room = {.chunk_queries = size, .has_lanes = true};
    for (;;) {
        room.has_lanes &= room.chunk_queries >= CG_LEAST_PRODUCT_QUERIES;
        room.opening_rows = opening_rows_for(batch, rows, room.chunk_queries);
        room.chunks = cg_min(cg_div_ceil(queries, room.chunk_queries), threads);
        room.slices = cg_min(threads / room.chunks, slices);
        if (room.chunk_queries == 1 || lay_out(batch, &room, NULL) <= CG_CPU_INDEX_SCRATCH)
            break;
        room.chunk_queries = cg_div_ceil(room.chunk_queries, 2);
    }
    while (room.chunks * room.slices > 1 && lay_out(batch, &room, NULL) > CG_CPU_INDEX_SCRATCH) {
        if (room.slices > 1)
            room.slices--;
        else
            room.chunks--;
    }
    return room;
}

// A query's product with a basis costs what that with so many rows would.
static uint64_t rows_per_turning(const cg_batch *batch)
{
    return batch->ladder.basis_values / cg_max(cg_scorer_ld(&batch->scorer), 1);
}

static cg_plan plan_for_one(const cg_batch *batch, uint64_t rows, uint64_t queries)
{
    return is_direct(batch, rows, queries) || rows < rows_per_turning(batch) ? CG_PLAN_DIRECT
                                                                             : CG_PLAN_COARSE;
}

static cg_plan first_plan(const cg_batch *batch, const cg_chunk *chunk)
{
    const uint64_t k = batch->job->k;
    if (is_direct(batch, batch->rows, chunk->count))
        return CG_PLAN_DIRECT;
    if (batch->doubt)
        return chunk->value_lanes ? CG_PLAN_PRODUCT : CG_PLAN_DIRECT;
    // Axes save a query more alone than in a tile.
    const uint32_t few = batch->scorer.loops->few_queries + (batch->ladder.has_axes ? 2 : 0);
    if (!chunk->code_lanes || chunk->count <= few)
        return plan_for_one(batch, batch->rows, chunk->count);
    const cg_index_loops *loops = batch->scorer.loops;
    // A tile takes four values of a code in the time of one float, but a code is never short.
    if (cg_scorer_ld(&batch->scorer) <=
        (uint64_t)batch->ladder.blocks[CG_TOP_LEVEL] * CG_BLOCK_WORDS * 3 / 4)
        return CG_PLAN_PRODUCT;
    const uint64_t rows_per_hit = cg_scorer_ld(&batch->scorer) <= CG_SHORT_ROW
                                      ? loops->short_rows_per_hit
                                      : loops->rows_per_hit;
    return batch->rows <= rows_per_hit * k + ROWS_PER_CODING + 2 * rows_per_turning(batch)
               ? CG_PLAN_PRODUCT
               : CG_PLAN_FINE;
}

// Their coarser queries keep more rows for each hit, and the more so in more dimensions.
static bool runs_pay(const cg_batch *batch)
{
    const uint64_t k = batch->job->k;
    return batch->scorer.loops->tile_in_runs && k &&
           batch->rows >= k * cg_scorer_ld(&batch->scorer);
}

// About how many rows the chunk's queries want, added up.
static uint64_t count_wanted(const cg_batch *batch, const cg_chunk *chunk)
{
    const cg_selection selection = batch->job->selection;
    const uint64_t samples = cg_min(batch->places, SAMPLED_MASKS);
    uint64_t wanted = 0;
    for (uint64_t i = 0; i < samples; i++) {
        const uint32_t slot = cg_slot_in(selection, (uint32_t)(i * batch->places / samples));
        if (selection.slots || cg_is_live(batch->scorer.view->live, slot))
            wanted += (uint64_t)__builtin_popcountll(cg_lanes_wanting(batch, chunk, slot));
    }
    return wanted * batch->places / cg_max(samples, 1);
}

static void choose_whether_apart(const cg_batch *batch, cg_chunk *chunk)
{
    const uint64_t wanted = count_wanted(batch, chunk);
    const uint64_t together =
        chunk->plan == CG_PLAN_FINE ? chunk->columns / TILE_GAIN : chunk->count / 2;
    chunk->apart = wanted < together * batch->rows;
    if (chunk->apart)
        chunk->plan = plan_for_one(batch, wanted / chunk->count, 1);
}

static void start_chunk(const cg_batch *batch, uint32_t number)
{
    cg_chunk *chunk = &batch->chunks[number];
    chunk->first = number * batch->chunk_queries;
    chunk->count = (uint32_t)cg_min(batch->query_count - chunk->first, batch->chunk_queries);
    chunk->columns = (uint32_t)cg_round_up(chunk->count, batch->scorer.loops->tile_columns / 2);
    chunk->plan = first_plan(batch, chunk);
    chunk->apart = false;
    if (batch->job->masks.words)
        choose_whether_apart(batch, chunk);
    chunk->in_runs = chunk->plan == CG_PLAN_FINE && runs_pay(batch);
    if (chunk->in_runs)
        chunk->columns = (uint32_t)columns_for(&batch->scorer, chunk->count);
    chunk->refines = chunk->in_runs || (chunk->plan == CG_PLAN_FINE && batch->ladder.basis_values &&
                                        batch->scorer.loops->tile_code_limit < CG_CODE_LIMIT);
    if (chunk->plan != CG_PLAN_FINE)
        chunk->code_lanes = NULL;
    if (chunk->plan == CG_PLAN_DIRECT || chunk->apart ||
        (chunk->plan == CG_PLAN_COARSE && chunk->count < CG_LEAST_PRODUCT_QUERIES))
        chunk->value_lanes = NULL;
    for (uint64_t slice = 0; slice < batch->slices; slice++)
        atomic_init(&batch->scan_memory[(uint64_t)number * batch->slices + slice].stretches_taken,
                    0);
}

static uint64_t tasks_per_chunk(const cg_batch *batch)
{
    return cg_div_ceil(batch->chunk_queries, LANES_PER_TASK);
}

static uint64_t chunk_count(const cg_batch *batch)
{
    return cg_div_ceil(batch->query_count, batch->chunk_queries);
}

static cg_lane_range lanes_of_task(const cg_batch *batch, uint64_t task)
{
    const cg_chunk *chunk = &batch->chunks[task / tasks_per_chunk(batch)];
    const uint64_t piece = task % tasks_per_chunk(batch);
    const uint64_t end =
        piece + 1 == tasks_per_chunk(batch) ? CG_CHUNK_QUERIES : (piece + 1) * LANES_PER_TASK;
    return (cg_lane_range){chunk, (uint32_t)(piece * LANES_PER_TASK),
                           (uint32_t)cg_min(end, chunk->columns)};
}

// Into how many pieces each basis is cut, so that a few queries keep every thread busy.
static uint64_t basis_pieces(const cg_batch *batch)
{
    const uint64_t work = batch->ladder.basis_values * cg_div_ceil(batch->query_count, 4);
    const uint64_t threads = cg_min(work / CG_PIECE_VALUES, batch->threads);
    return cg_max(cg_div_ceil(threads, chunk_count(batch)), 1);
}

static void load_lanes(void *argument, uint64_t task, unsigned thread)
{
    (void)thread;
    cg_load_lanes(argument, lanes_of_task(argument, task));
}

static void turn_chunk(void *argument, uint64_t task, unsigned thread)
{
    (void)thread;
    const cg_batch *batch = argument;
    const uint64_t pieces = basis_pieces(batch);
    cg_turn_chunk(batch, &batch->chunks[task / pieces], task % pieces, pieces);
}

static void code_lanes(void *argument, uint64_t task, unsigned thread)
{
    (void)thread;
    cg_code_lanes(argument, lanes_of_task(argument, task));
}

static void prepare_lanes(void *argument, uint64_t task, unsigned thread)
{
    load_lanes(argument, task, thread);
    code_lanes(argument, task, thread);
}

static void scan_slice(void *argument, uint64_t task, unsigned thread)
{
    (void)thread;
    const cg_batch *batch = argument;
    cg_scan_slice(batch, (uint32_t)(task / batch->slices), (uint32_t)(task % batch->slices));
}

static uint64_t finishing_tasks(const cg_batch *batch)
{
    return cg_min(batch->query_count, 4 * batch->threads);
}

static void finish_queries(void *argument, uint64_t task, unsigned thread)
{
    (void)thread;
    const cg_batch *batch = argument;
    cg_search_counters own = {0};
    cg_search_counters *all = batch->job->counters;
    const uint64_t end = (task + 1) * batch->query_count / finishing_tasks(batch);
    for (uint64_t number = task * batch->query_count / finishing_tasks(batch); number < end;
         number++)
        cg_finish_query(batch, (uint32_t)number, &own);
    if (!all)
        return;
    for (int plan = 0; plan <= CG_PLAN_DIRECT; plan++)
        if (own.queries[plan])
            __atomic_fetch_add(&all->queries[plan], own.queries[plan], __ATOMIC_RELAXED);
    for (int stage = 0; stage <= CG_STAGE_IN_FLOAT64; stage++)
        __atomic_fetch_add(&all->rows[stage], own.rows[stage], __ATOMIC_RELAXED);
}

static void run_step(cg_batch *batch, bool in_parallel, uint64_t tasks, cg_work work)
{
    if (in_parallel)
        cg_workers_run(batch->cpu->workers, tasks, work, batch);
    for (uint64_t task = 0; !in_parallel && task < tasks; task++)
        work(batch, task, 0);
}

static void prepare_batch(cg_batch *batch, bool in_parallel)
{
    const uint64_t tasks = chunk_count(batch) * tasks_per_chunk(batch);
    if (!batch->ladder.basis_values) {
        run_step(batch, in_parallel, tasks, prepare_lanes);
        return;
    }
    run_step(batch, in_parallel, tasks, load_lanes);
    run_step(batch, in_parallel, chunk_count(batch) * basis_pieces(batch), turn_chunk);
    run_step(batch, in_parallel, tasks, code_lanes);
}

static void run_batches(cg_batch *batch)
{
    const cg_search *job = batch->job;
    const cg_index_view *view = batch->scorer.view = *job->scoring.view;
    batch->ladder = cg_ladder_of(&batch->scorer);
    capacity room = capacity_for(batch);
    batch->places = job->selection.slots ? *job->selection.count : view->slots;
    batch->rows = job->selection.slots ? batch->places : view->live_count;
    const uint64_t threads = threads_for(batch, batch->rows, job->scoring.query_count);
    room.slices = cg_min(room.slices, cg_min(most_slices(batch, batch->rows), threads));
    batch->slices = (uint32_t)room.slices;
    const uint64_t even = batch->places / (room.slices * STRETCHES_PER_SLICE) + 1;
    batch->stretch_rows = (uint32_t)cg_min(
        room.slices > 1 ? cg_round_up(even, least_stretch(batch, batch->rows)) : UINT32_MAX,
        CG_STRETCH_ROWS);
    batch->opening_rows = (uint32_t)room.opening_rows;
    batch->chunk_queries = (uint32_t)room.chunk_queries;
    for (; batch->first_query < job->scoring.query_count;
         batch->first_query += batch->query_count) {
        batch->query_count = (uint32_t)cg_min(job->scoring.query_count - batch->first_query,
                                              room.chunks * room.chunk_queries);
        const uint64_t chunks = chunk_count(batch);
        lay_out(batch, &room, batch->cpu->scratch);
        for (uint32_t chunk = 0; chunk < chunks; chunk++)
            start_chunk(batch, chunk);
        prepare_batch(batch, threads > 1);
        run_step(batch, threads > 1, chunks * batch->slices, scan_slice);
        run_step(batch, threads > 1, finishing_tasks(batch), finish_queries);
    }
}

// A job is one group of parts, or one for each part.
static uint32_t group_count(const cg_search *job)
{
    return job->separately ? job->scoring.part_count : 1;
}

static cg_batch start_group(const cg_cpu *cpu, const cg_search *job, uint32_t number)
{
    cg_batch batch = {.cpu = cpu,
                      .job = job,
                      .threads = cg_workers_width(cpu->workers),
                      .scorer = {.loops = cg_index_loops_for(cpu->simd),
                                 .parts = job->scoring.parts + number,
                                 .part_count = job->separately ? 1 : job->scoring.part_count,
                                 .unweighted = job->separately},
                      .most_waiting = (uint32_t)most_waiting(job),
                      .first_line = (uint64_t)number * job->scoring.query_count};
    batch.query_bytes = cg_query_bytes(&batch.scorer);
    for (uint32_t p = 0; p < batch.scorer.part_count; p++)
        batch.total_weight += cg_weight_of(&batch.scorer, p);
    for (uint32_t p = 0; batch.total_weight > 0 && p < batch.scorer.part_count; p++)
        batch.weight_shares[p] = (float)(cg_weight_of(&batch.scorer, p) / batch.total_weight);
    return batch;
}

uint64_t cg_cpu_search_cost(const cg_cpu *cpu, const cg_search *job)
{
    uint64_t work = 0;
    for (uint32_t number = 0; number < group_count(job); number++) {
        const cg_batch batch = start_group(cpu, job, number);
        work += work_for(&batch, most_rows(job), job->scoring.query_count);
    }
    return work / 8;
}

static uint64_t scratch_for(cg_batch *batch)
{
    const capacity room = capacity_for(batch);
    return lay_out(batch, &room, NULL);
}

// How a job's groups run: in turn, or side by side.
typedef struct group_plan {
    const cg_cpu *cpu;
    const cg_search *job;
    bool side_by_side;
    uint64_t threads_each;
    uint64_t bytes_each;
} group_plan;

static void size_groups(group_plan *plan)
{
    plan->bytes_each = 0;
    for (uint32_t number = 0; number < group_count(plan->job); number++) {
        cg_batch batch = start_group(plan->cpu, plan->job, number);
        batch.threads = plan->threads_each;
        plan->bytes_each =
            cg_max(plan->bytes_each, cg_round_up(scratch_for(&batch), CG_CACHE_LINE));
    }
}

// One thread finishes a query, so a few queries keep more threads busy in several groups at once.
static group_plan plan_groups(const cg_cpu *cpu, const cg_search *job)
{
    const uint64_t threads = cg_workers_width(cpu->workers);
    const uint64_t groups = group_count(job);
    group_plan plan = {cpu, job, true, cg_min(cg_div_ceil(2 * threads, groups), threads), 0};
    const uint64_t cost =
        groups > 1 && job->scoring.query_count < threads ? cg_cpu_search_cost(cpu, job) : 0;
    // A long group keeps them all busy by itself.
    if (cost > 4 * (uint64_t)CG_PIECE_VALUES && cost < groups * threads * WORK_PER_THREAD) {
        size_groups(&plan);
        if (groups * plan.bytes_each <= CG_CPU_INDEX_SCRATCH)
            return plan;
    }
    return (group_plan){cpu, job, false, threads, 0};
}

uint64_t cg_cpu_search_scratch(const cg_cpu *cpu, const cg_search *job)
{
    group_plan plan = plan_groups(cpu, job);
    if (plan.side_by_side)
        return plan.bytes_each * group_count(job);
    size_groups(&plan);
    return plan.bytes_each;
}

static void search_group(void *argument, uint64_t number, unsigned thread)
{
    (void)thread;
    const group_plan *plan = argument;
    cg_cpu own = *plan->cpu;
    own.scratch = (char *)own.scratch + (plan->side_by_side ? number * plan->bytes_each : 0);
    cg_batch batch = start_group(&own, plan->job, (uint32_t)number);
    batch.threads = plan->threads_each;
    run_batches(&batch);
}

void cg_cpu_search(const cg_cpu *cpu, const cg_search *job)
{
    group_plan plan = plan_groups(cpu, job);
    if (plan.side_by_side)
        cg_workers_run(cpu->workers, group_count(job), search_group, &plan);
    for (uint32_t number = 0; !plan.side_by_side && number < group_count(job); number++)
        search_group(&plan, number, 0);
}

uint64_t cg_uncoded_search(const cg_cpu *cpu, const cg_search *job, uint32_t *doubt)
{
    cg_batch batch = start_group(cpu, job, 0);
    batch.doubt = doubt;
    const uint64_t bytes = scratch_for(&batch);
    if (cpu->scratch)
        run_batches(&batch);
    return bytes;
}
