// Plans a search on the CPU: its waves, chunks and shares, their memory, and how each chunk starts.
#include "index/cpu/pruning.h"

enum {
    // Multiplies of codes that are worth waking a thread for.
    WORK_PER_THREAD = 1 << 20,
    // A cache line of lanes, so that no two threads prepare the same line.
    LANES_PER_TASK = 16,
    SPARE_CANDIDATES = 1536,
    OPENING_ROWS_PER_HIT = 48,
    MOST_OPENING_ROWS = 16 * CG_STRETCH_ROWS,
};

// What the scratch has room for. The host decides it from the job alone, and any index fits it.
typedef struct capacity {
    uint64_t chunk_queries;
    uint64_t chunks;
    uint64_t shares;
    bool has_lanes;
    uint64_t opening_rows;
} capacity;

typedef struct arena {
    char *start;
    uint64_t used;
} arena;

// With no start, it only counts.
static void *take(arena *memory, uint64_t count, uint64_t size)
{
    void *taken = memory->start ? memory->start + memory->used : NULL;
    memory->used += cg_round_up(count * size, 64);
    return taken;
}

static uint64_t most_waiting(const cg_search *job)
{
    return job->k ? 4 * (uint64_t)job->k + SPARE_CANDIDATES : 0;
}

static uint64_t list_length(const cg_search *job)
{
    return most_waiting(job) + CG_BLOCK_ROWS + 8;
}

static uint64_t columns_for(const cg_scorer *scorer, uint64_t queries)
{
    return cg_round_up(queries, scorer->loops->tile_columns);
}

static cg_lanes *take_lanes(arena *memory, const cg_scorer *scorer, uint64_t columns, bool of_codes)
{
    cg_lanes *lanes = take(memory, scorer->part_count, sizeof *lanes);
    for (uint32_t p = 0; p < scorer->part_count; p++) {
        const cg_part *part = &scorer->parts[p];
        const uint64_t depth = of_codes && !part->given_keys
                                   ? cg_words_in_runs(cg_plane_bytes(&part->shape) / 2)
                                   : cg_part_ld(part);
        uint32_t *words = take(memory, columns * depth, sizeof *words);
        if (lanes)
            lanes[p].words = words;
    }
    return lanes;
}

// Shares out the memory for a wave, and returns its size.
static uint64_t lay_out(cg_wave *wave, const capacity *room, void *scratch)
{
    arena memory = {scratch, 0};
    const uint64_t queries = room->chunks * room->chunk_queries;
    const uint64_t findings = queries * room->shares;
    const uint64_t columns = columns_for(&wave->scorer, room->chunk_queries);
    wave->chunks = take(&memory, room->chunks, sizeof(cg_chunk));
    wave->queries = take(&memory, queries, sizeof(cg_pruned_query));
    wave->query_memory = take(&memory, queries, cg_query_bytes(&wave->scorer));
    wave->scan_memory = take(&memory, room->chunks * room->shares, sizeof(cg_scan_memory));
    wave->findings = take(&memory, findings, sizeof(cg_findings));
    cg_candidate *lists = take(&memory, findings * list_length(wave->job), sizeof *lists);
    cg_hit *hits = take(&memory, findings * cg_best_room(wave->job->k), sizeof *hits);
    for (uint64_t i = 0; scratch && i < findings; i++) {
        wave->findings[i].waiting = lists + i * list_length(wave->job);
        wave->findings[i].best.hits = hits + i * cg_best_room(wave->job->k);
    }
    for (uint64_t i = 0; i < room->chunks; i++) {
        cg_lanes *code_lanes =
            room->has_lanes ? take_lanes(&memory, &wave->scorer, columns, true) : NULL;
        cg_lanes *value_lanes =
            room->has_lanes ? take_lanes(&memory, &wave->scorer, columns, false) : NULL;
        if (scratch) {
            wave->chunks[i].code_lanes = code_lanes;
            wave->chunks[i].value_lanes = value_lanes;
        }
    }
    const uint64_t opening = room->opening_rows;
    const uint64_t groups = cg_min(CG_GROUPS_PER_HIT * (uint64_t)wave->job->k, opening / 2);
    for (uint64_t i = 0; opening && i < room->chunks * room->shares; i++) {
        uint32_t *slots = take(&memory, opening + CG_LOOK_AHEAD, sizeof *slots);
        cg_lane_bounds *uppers = take(&memory, opening + groups, sizeof *uppers);
        if (scratch) {
            wave->scan_memory[i].opening_slots = slots;
            wave->scan_memory[i].opening_uppers = uppers;
        }
    }
    return memory.used;
}

static uint64_t work_for(const cg_wave *wave, uint64_t rows, uint64_t queries)
{
    // Preparing a query costs as much as some hundreds of rows, and each hit as much as tens.
    return (rows + 200 + 30 * cg_min(wave->job->k, rows)) *
           (cg_scorer_ld(&wave->scorer) + CG_CODE_BLOCK) * cg_div_ceil(queries, 3);
}

// How many threads so many queries are worth.
static uint64_t threads_for(const cg_wave *wave, uint64_t rows, uint64_t queries)
{
    const uint64_t work = work_for(wave, rows, queries);
    return cg_max(cg_min(work / WORK_PER_THREAD, cg_workers_width(wave->cpu->workers)), 1);
}

// Each share finds its own best k, so it needs many more rows than that.
static uint64_t most_shares(const cg_wave *wave, uint64_t rows)
{
    return cg_max(rows / (CG_STRETCH_ROWS + 2 * (uint64_t)wave->job->k), 1);
}

static uint64_t opening_rows_for(const cg_wave *wave, uint64_t rows, uint64_t chunk_queries)
{
    const uint64_t k = wave->job->k;
    const uint64_t wanted = cg_min(cg_min(OPENING_ROWS_PER_HIT * k, MOST_OPENING_ROWS), rows);
    if (chunk_queries <= wave->scorer.loops->few_queries || wanted < 2 * k)
        return 0;
    return cg_round_up(wanted, CG_STRETCH_ROWS);
}

static uint64_t most_rows(const cg_search *job)
{
    const uint64_t listed = job->selection.slots ? job->selection.most : UINT32_MAX;
    return cg_min(job->captured ? UINT32_MAX : job->slots, listed);
}

static capacity capacity_for(cg_wave *wave)
{
    const cg_search *job = wave->job;
    const uint64_t queries = job->scoring.query_count;
    const uint64_t rows = most_rows(job);
    const uint64_t threads = threads_for(wave, rows, queries);
    const uint64_t shares = cg_min(most_shares(wave, rows), threads);
    // Chunks shrink where there are too few rows to share out, or too little memory.
    uint64_t size = cg_min(cg_div_ceil(queries, threads / shares), CG_CHUNK_QUERIES);
    if (size > wave->scorer.loops->few_queries)
        size = cg_min(columns_for(&wave->scorer, size), queries);
    capacity room = {.chunk_queries = size, .has_lanes = true};
    for (;;) {
        room.has_lanes &= room.chunk_queries >= CG_PRODUCT_QUERIES;
        room.opening_rows = opening_rows_for(wave, rows, room.chunk_queries);
        room.chunks = cg_min(cg_div_ceil(queries, room.chunk_queries), threads);
        room.shares = cg_min(threads / room.chunks, shares);
        if (room.chunk_queries == 1 || lay_out(wave, &room, NULL) <= CG_CPU_INDEX_SCRATCH)
            break;
        room.chunk_queries = cg_div_ceil(room.chunk_queries, 2);
    }
    while (room.chunks * room.shares > 1 && lay_out(wave, &room, NULL) > CG_CPU_INDEX_SCRATCH) {
        if (room.shares > 1)
            room.shares--;
        else
            room.chunks--;
    }
    return room;
}

static cg_plan first_plan(const cg_wave *wave, const cg_chunk *chunk)
{
    const uint64_t k = wave->job->k;
    // Pruning saves little when most rows are hits, or when they cost less than a query's code.
    if (cg_scorer_ld(&wave->scorer) == 0 || wave->rows <= 2 * k + 48)
        return CG_PLAN_DIRECT;
    if (!chunk->code_lanes || chunk->count <= wave->scorer.loops->few_queries)
        return CG_PLAN_COARSE;
    const cg_index_loops *loops = wave->scorer.loops;
    const uint64_t rows_per_hit = cg_scorer_ld(&wave->scorer) <= CG_SHORT_ROW
                                      ? loops->short_rows_per_hit
                                      : loops->rows_per_hit;
    return wave->rows <= rows_per_hit * k + 128 ? CG_PLAN_PRODUCT : CG_PLAN_FINE;
}

// Their coarser queries keep more rows for each hit, and the more so in more dimensions.
static bool runs_pay(const cg_wave *wave)
{
    const uint64_t k = wave->job->k;
    return wave->scorer.loops->tile_in_runs && k && wave->rows >= k * cg_scorer_ld(&wave->scorer);
}

static void start_chunk(const cg_wave *wave, uint32_t number)
{
    cg_chunk *chunk = &wave->chunks[number];
    chunk->first = number * wave->chunk_queries;
    chunk->count = (uint32_t)cg_min(wave->query_count - chunk->first, wave->chunk_queries);
    chunk->columns = (uint32_t)columns_for(&wave->scorer, chunk->count);
    chunk->plan = first_plan(wave, chunk);
    chunk->in_runs = chunk->plan == CG_PLAN_FINE && runs_pay(wave);
    if (chunk->plan != CG_PLAN_FINE)
        chunk->code_lanes = NULL;
    if (chunk->plan == CG_PLAN_DIRECT ||
        (chunk->plan == CG_PLAN_COARSE && chunk->count < CG_PRODUCT_QUERIES))
        chunk->value_lanes = NULL;
    atomic_init(&chunk->stretches_taken, 0);
}

static uint64_t tasks_per_chunk(const cg_wave *wave)
{
    return cg_div_ceil(wave->chunk_queries, LANES_PER_TASK);
}

static void prepare_lanes(void *argument, uint64_t task, unsigned thread)
{
    (void)thread;
    const cg_wave *wave = argument;
    const cg_chunk *chunk = &wave->chunks[task / tasks_per_chunk(wave)];
    const uint64_t piece = task % tasks_per_chunk(wave);
    const uint64_t end =
        piece + 1 == tasks_per_chunk(wave) ? CG_CHUNK_QUERIES : (piece + 1) * LANES_PER_TASK;
    for (uint64_t lane = piece * LANES_PER_TASK; lane < cg_min(end, chunk->columns); lane++)
        cg_prepare_query(wave, chunk, (uint32_t)lane);
}

static void scan_share(void *argument, uint64_t task, unsigned thread)
{
    (void)thread;
    const cg_wave *wave = argument;
    cg_scan_share(wave, (uint32_t)(task / wave->shares), (uint32_t)(task % wave->shares));
}

static void finish_query(void *argument, uint64_t number, unsigned thread)
{
    (void)thread;
    const cg_wave *wave = argument;
    cg_search_counters own = {0};
    cg_search_counters *all = wave->job->counters;
    cg_finish_query(wave, (uint32_t)number, &own);
    if (!all)
        return;
    for (int plan = 0; plan <= CG_PLAN_DIRECT; plan++)
        if (own.queries[plan])
            __atomic_fetch_add(&all->queries[plan], own.queries[plan], __ATOMIC_RELAXED);
    for (int stage = 0; stage <= CG_STAGE_IN_FLOAT64; stage++)
        __atomic_fetch_add(&all->rows[stage], own.rows[stage], __ATOMIC_RELAXED);
}

static void run_step(cg_wave *wave, bool in_parallel, uint64_t tasks, cg_work work)
{
    if (in_parallel)
        cg_workers_run(wave->cpu->workers, tasks, work, wave);
    for (uint64_t task = 0; !in_parallel && task < tasks; task++)
        work(wave, task, 0);
}

static void run_waves(cg_wave *wave)
{
    const cg_search *job = wave->job;
    const cg_index_view *view = wave->scorer.view = *job->scoring.view;
    capacity room = capacity_for(wave);
    wave->places = job->selection.slots ? *job->selection.count : view->slots;
    wave->rows = job->selection.slots ? wave->places : view->live_count;
    const uint64_t threads = threads_for(wave, wave->rows, job->scoring.query_count);
    room.shares = cg_min(room.shares, cg_min(most_shares(wave, wave->rows), threads));
    wave->shares = (uint32_t)room.shares;
    wave->opening_rows = (uint32_t)room.opening_rows;
    wave->chunk_queries = (uint32_t)room.chunk_queries;
    for (; wave->first_query < job->scoring.query_count; wave->first_query += wave->query_count) {
        wave->query_count = (uint32_t)cg_min(job->scoring.query_count - wave->first_query,
                                             room.chunks * room.chunk_queries);
        const uint64_t chunks = cg_div_ceil(wave->query_count, wave->chunk_queries);
        lay_out(wave, &room, wave->cpu->scratch);
        for (uint32_t chunk = 0; chunk < chunks; chunk++)
            start_chunk(wave, chunk);
        run_step(wave, threads > 1, chunks * tasks_per_chunk(wave), prepare_lanes);
        run_step(wave, threads > 1, chunks * wave->shares, scan_share);
        run_step(wave, threads > 1, wave->query_count, finish_query);
    }
}

// A job is one ranking, or one for each part.
static uint32_t ranking_count(const cg_search *job)
{
    return job->separately ? job->scoring.part_count : 1;
}

static cg_wave start_ranking(const cg_cpu *cpu, const cg_search *job, uint32_t number)
{
    cg_wave wave = {.cpu = cpu,
                    .job = job,
                    .scorer = {.loops = cg_index_loops_for(cpu->simd),
                               .parts = job->scoring.parts + number,
                               .part_count = job->separately ? 1 : job->scoring.part_count,
                               .unweighted = job->separately},
                    .most_waiting = (uint32_t)most_waiting(job),
                    .first_line = (uint64_t)number * job->scoring.query_count};
    for (uint32_t p = 0; p < wave.scorer.part_count; p++)
        wave.total_weight += cg_weight_of(&wave.scorer, p);
    for (uint32_t p = 0; wave.total_weight > 0 && p < wave.scorer.part_count; p++)
        wave.weights[p] = (float)(cg_weight_of(&wave.scorer, p) / wave.total_weight);
    return wave;
}

uint64_t cg_cpu_search_scratch(const cg_cpu *cpu, const cg_search *job)
{
    uint64_t bytes = 0;
    for (uint32_t number = 0; number < ranking_count(job); number++) {
        cg_wave wave = start_ranking(cpu, job, number);
        const capacity room = capacity_for(&wave);
        bytes = cg_max(bytes, lay_out(&wave, &room, NULL));
    }
    return bytes;
}

bool cg_cpu_search_is_brief(const cg_cpu *cpu, const cg_search *job)
{
    uint64_t work = 0;
    for (uint32_t number = 0; number < ranking_count(job); number++) {
        const cg_wave wave = start_ranking(cpu, job, number);
        work += work_for(&wave, most_rows(job), job->scoring.query_count);
    }
    return work / WORK_PER_THREAD < 2;
}

void cg_cpu_search(const cg_cpu *cpu, const cg_search *job)
{
    for (uint32_t number = 0; number < ranking_count(job); number++) {
        cg_wave wave = start_ranking(cpu, job, number);
        run_waves(&wave);
    }
}
