// Searching rows that the device cannot read, because the system would not pin them. The device
// prunes, the host brings it the survivors' rows, and the device scores those and chooses the best.
#include "backend/cuda/search_pageable.h"

#include "index/arena.h"
#include "index/cuda/plan.h"

#include <stdlib.h>

#define STAGED_BYTES (16 * CG_MIB)
#define KEY_BYTES (64 * CG_MIB)

// Brings rows to the device, so many at a time.
typedef struct stage {
    cg_queue *queue;
    const cg_scoring *scoring;
    cg_index_view view;
    uint32_t room;
    // Of one slot, in all parts.
    uint64_t row_bytes;
    // On the host: a batch of rows, and their slots.
    char *rows;
    uint32_t *slots;
    // On the device.
    uint8_t *staged_rows;
    uint32_t *staged_slots;
} stage;

static cgrt_error *copy_now(cg_queue *queue, void *destination, const void *source, uint64_t bytes)
{
    // A copy that waits for the queue holds up other threads; see cg_copy.
    CG_TRY(queue->backend->ops->queue.synchronize(queue, true));
    CG_TRY(queue->backend->ops->memory.copy(queue, destination, source, bytes));
    return queue->backend->ops->queue.synchronize(queue, true);
}

static uint64_t staged_width(const cg_part *part)
{
    return part->given_keys ? 0 : cg_code_length(part->shape.dim) * sizeof(float);
}

// Free `rows` whether or not this succeeds.
static cgrt_error *open_stage(stage *s, cg_queue *queue, const cg_scoring *scoring)
{
    *s = (stage){.queue = queue, .scoring = scoring};
    for (uint32_t i = 0; i < scoring->part_count; i++)
        s->row_bytes += staged_width(&scoring->parts[i]);
    s->room = (uint32_t)cg_round_up(STAGED_BYTES / (s->row_bytes + sizeof *s->slots) + 1, 4);
    s->rows = malloc(s->room * (s->row_bytes + sizeof *s->slots));
    if (!s->rows)
        return cg_error_no_host_memory();
    s->slots = (uint32_t *)(s->rows + s->room * s->row_bytes);
    const void *view = NULL;
    CG_TRY(copy_now(queue, &view, scoring->view, sizeof view));
    uint32_t spaces = 0;
    for (uint32_t i = 0; i < scoring->part_count; i++)
        spaces = (uint32_t)cg_max(spaces, scoring->parts[i].space + 1);
    return copy_now(queue, &s->view, view,
                    offsetof(cg_index_view, spaces) + spaces * sizeof(cg_space_view));
}

static void place_stage(stage *s, cg_arena *arena)
{
    CG_TAKE(arena, s->staged_slots, s->room);
    CG_TAKE(arena, s->staged_rows, s->room * s->row_bytes);
}

static void use_stage(const stage *s, cg_search_plan *plan, void *memory)
{
    cg_place_search(plan, memory);
    plan->batch.staged_rows = s->staged_rows;
    plan->batch.staged_room = s->room;
}

// Scores the first `list.count` of the stage's slots, in these parts.
static cgrt_error *score_staged(const stage *s, const cg_scoring *scoring, const cg_batch *batch,
                                cg_listed_scores list)
{
    uint8_t *destination = s->staged_rows;
    for (const cg_part *part = scoring->parts; part < scoring->parts + scoring->part_count;
         part++) {
        if (!part->given_keys && part->home == CG_ROWS_PAGEABLE) {
            uint64_t row_bytes = part->shape.row_bytes;
            for (uint64_t i = 0; i < list.count; i++)
                if (s->slots[i] != CG_NO_SLOT)
                    memcpy(
                        s->rows + i * row_bytes,
                        cg_stored_row(s->view.spaces[part->space].rows, &part->shape, s->slots[i]),
                        row_bytes);
            CG_TRY(copy_now(s->queue, destination, s->rows, list.count * row_bytes));
        }
        destination += s->room * staged_width(part);
    }
    CG_TRY(copy_now(s->queue, s->staged_slots, s->slots, list.count * sizeof *s->slots));
    list.slots = s->staged_slots;
    return CG_CUDA(cg_launch_score(cg_launch_on(s->queue), batch, &list), "scoring rows");
}

static cgrt_error *score_in_stages(stage *s, const cg_score *job, cg_scratch *scratch)
{
    const cg_search queries = cg_search_for_scores(job);
    cg_search_plan plan = cg_plan_search(&cg_cuda_of(s->queue)->gpu, CGRT_KERNEL_PATH_PORTABLE,
                                         &queries, false, CG_MAX_QUERIES, CG_SEARCH_SCRATCH / 2);
    cg_arena arena = cg_arena_at(NULL, CG_SEARCH_ALIGNMENT);
    void *memory = NULL;
    place_stage(s, &arena);
    CG_TRY(scratch->take(scratch, arena.used + plan.scratch_bytes, &memory));
    arena = cg_arena_at(memory, CG_SEARCH_ALIGNMENT);
    place_stage(s, &arena);
    use_stage(s, &plan, cg_arena_take(&arena, plan.scratch_bytes));
    for (uint32_t query = 0; query < plan.batch.all_queries; query += plan.batch.queries) {
        cg_batch batch;
        CG_TRY(CG_CUDA(cg_prune_batch(cg_launch_in_partition(s->queue), &plan, query, &batch),
                       "preparing the queries"));
        for (uint64_t first = 0; first < job->count; first += s->room) {
            const cg_listed_scores list = {
                .count = cg_min(job->count - first, s->room),
                .scores = job->scores + query * job->count * cg_score_groups(job) + first,
                .ld = job->count,
                .separately = job->separately};
            CG_TRY(copy_now(s->queue, s->slots, job->slots + first, list.count * sizeof *s->slots));
            CG_TRY(score_staged(s, &job->scoring, &batch, list));
        }
    }
    return NULL;
}

cgrt_error *cg_score_pageable(cg_queue *queue, const cg_score *job, cg_scratch *scratch)
{
    stage s;
    cgrt_error *error = open_stage(&s, queue, &job->scoring);
    if (!error)
        error = score_in_stages(&s, job, scratch);
    free(s.rows);
    return error;
}

typedef struct pageable_search {
    stage stage;
    cgrt_kernel_path path;
    uint32_t most_queries;
    // On the device: a plan's scratch, [query][slot] keys, and a bit for each slot that is wanted.
    void *scratch;
    float *keys;
    uint32_t *wanted;
    uint32_t *wanted_on_host;
} pageable_search;

static cgrt_error *score_wanted(pageable_search *p, const cg_search *job, const cg_batch *batch)
{
    stage *s = &p->stage;
    uint64_t words = cg_div_ceil(job->slots, 32);
    cg_listed_scores list = {.scores = p->keys, .ld = job->slots, .at_marks = true};
    CG_TRY(copy_now(s->queue, p->wanted_on_host, p->wanted, words * sizeof *p->wanted));
    for (uint32_t word = 0; word < words; word++) {
        for (uint32_t bits = p->wanted_on_host[word]; bits; bits &= bits - 1) {
            s->slots[list.count++] = word * 32 + (uint32_t)__builtin_ctz(bits);
            if (list.count < s->room)
                continue;
            CG_TRY(score_staged(s, &job->scoring, batch, list));
            list.count = 0;
        }
    }
    return list.count ? score_staged(s, &job->scoring, batch, list) : NULL;
}

// A job whose parts are summed.
static cgrt_error *search_group(pageable_search *p, const cg_search *job)
{
    cg_queue *queue = p->stage.queue;
    cg_launch on = cg_launch_on(queue);
    cg_search_plan plan =
        cg_plan_search(on.gpu, p->path, job, true, p->most_queries, CG_SEARCH_SCRATCH / 2);
    use_stage(&p->stage, &plan, p->scratch);
    for (uint32_t first = 0; first < plan.batch.all_queries; first += plan.batch.queries) {
        cg_batch batch;
        CG_TRY(CG_CUDA(cg_prune_batch(cg_launch_in_partition(queue), &plan, first, &batch),
                       "scanning the index"));
        CG_TRY(CG_CUDA(cg_launch_mark_survivors(on, &batch, job->slots, p->keys, p->wanted),
                       "finding the rows to fetch"));
        CG_TRY(score_wanted(p, job, &batch));
        batch.fetched_keys = p->keys;
        CG_TRY(CG_CUDA(cg_launch_finish(on, &batch), "choosing the best rows"));
    }
    return NULL;
}

static cg_search group_of(const cg_search *job, uint32_t number)
{
    cg_search group = *job;
    if (!job->separately)
        return group;
    uint64_t lists = (uint64_t)number * job->scoring.query_count;
    group.scoring.part_count = 1;
    group.scoring.parts[0] = job->scoring.parts[number];
    group.results.ids += lists * job->k;
    group.results.scores += lists * job->k;
    group.results.counts = job->results.counts ? job->results.counts + lists : NULL;
    return group;
}

static uint64_t lay_out(pageable_search *p, const cg_search *job, uint64_t plan_bytes, void *memory)
{
    cg_arena arena = cg_arena_at(memory, CG_SEARCH_ALIGNMENT);
    p->scratch = cg_arena_take(&arena, plan_bytes);
    place_stage(&p->stage, &arena);
    CG_TAKE(&arena, p->keys, p->most_queries * ((uint64_t)job->slots + 1));
    CG_TAKE(&arena, p->wanted, job->slots / 32 + 1);
    return arena.used;
}

static cgrt_error *search_groups(pageable_search *p, const cg_search *job, cg_scratch *scratch)
{
    uint32_t groups = job->separately ? job->scoring.part_count : 1;
    uint64_t query_bytes = ((uint64_t)job->slots + 1) * sizeof(float);
    p->most_queries =
        (uint32_t)cg_min(cg_max(KEY_BYTES / query_bytes, 1), job->scoring.query_count);
    uint64_t plan_bytes = 0;
    for (uint32_t i = 0; i < groups; i++) {
        const cg_search group = group_of(job, i);
        plan_bytes =
            cg_max(plan_bytes, cg_plan_search(&cg_cuda_of(p->stage.queue)->gpu, p->path, &group,
                                              true, p->most_queries, CG_SEARCH_SCRATCH / 2)
                                   .scratch_bytes);
    }
    p->wanted_on_host = malloc((job->slots / 32 + 1) * sizeof *p->wanted);
    if (!p->wanted_on_host)
        return cg_error_no_host_memory();
    void *memory = NULL;
    CG_TRY(scratch->take(scratch, lay_out(p, job, plan_bytes, NULL), &memory));
    lay_out(p, job, plan_bytes, memory);
    for (uint32_t i = 0; i < groups; i++) {
        const cg_search group = group_of(job, i);
        CG_TRY(search_group(p, &group));
    }
    return NULL;
}

cgrt_error *cg_search_pageable(cg_queue *queue, cgrt_kernel_path path, const cg_search *job,
                               cg_scratch *scratch)
{
    pageable_search p = {.path = path};
    cgrt_error *error = open_stage(&p.stage, queue, &job->scoring);
    if (!error)
        error = search_groups(&p, job, scratch);
    free(p.stage.rows);
    free(p.wanted_on_host);
    return error;
}
