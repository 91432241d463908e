// Puts the index's CPU kernels on a stream. Each job is one task.
#include "backend/cpu/cpu.h"
#include "index/cpu/basis.h"
#include "index/cpu/kernels.h"
#include "index/cpu/planes.h"

#define DEFINE_OPERATION_WITH_SCRATCH(name, cost)                                               \
    CG_DEFINE_STEP(name)                                                                        \
    static cgrt_error *name(cg_queue *queue, const cg_##name *job, cg_scratch *scratch)         \
    {                                                                                           \
        const uint64_t bytes = cg_cpu_##name##_scratch(cg_cpu_kernels_of(queue), job);          \
        return cg_cpu_enqueue_with_scratch(queue, run_##name, job, sizeof *job, scratch, bytes, \
                                           cost);                                               \
    }

// Each costs as much as reading so many values: a turn at a hash table, and coding a value.
enum { TABLE_COST = 32, CODING_COST = 4 };

static uint64_t item_bytes_of(const cg_edit_rows *job)
{
    switch (job->step) {
    case CG_STORE_ROWS:
        return job->store.shape.row_bytes;
    case CG_FETCH_ROWS:
        return job->fetch.shape.row_bytes;
    case CG_COPY_ITEMS:
        return job->copy.item_bytes;
    default:
        return sizeof(uint32_t);
    }
}

static uint64_t score_cost(const cg_score *job)
{
    uint64_t values = 0;
    for (uint32_t p = 0; p < job->scoring.part_count; p++)
        values += job->scoring.parts[p].shape.ld;
    return values * job->count * job->scoring.query_count;
}

CG_DEFINE_OPERATION(edit_rows, job->count *item_bytes_of(job))
CG_DEFINE_OPERATION(train, (uint64_t)job->sample.count * job->sample.shape.ld * CODING_COST)
CG_DEFINE_OPERATION(encode, (uint64_t)job->batch.count * job->batch.shape.ld * CODING_COST)
CG_DEFINE_OPERATION(centre_rows, (uint64_t)job->batch.count * job->batch.shape.ld * CODING_COST)
CG_DEFINE_OPERATION(edit_axes, cg_product_cost(job->count, job->dim, job->dim))
CG_DEFINE_OPERATION(fill_set, job->count *TABLE_COST)
CG_DEFINE_OPERATION(make_masks,
                    ((uint64_t)job->within.most + job->longest_list) * job->masks.queries)
CG_DEFINE_OPERATION(filter, (uint64_t)job->slots *(2 * job->test_count + 1))
DEFINE_OPERATION_WITH_SCRATCH(score, score_cost(job))
DEFINE_OPERATION_WITH_SCRATCH(fuse_ranks, (uint64_t)job->query_count * job->list_count *
                                              job->depth * TABLE_COST)
DEFINE_OPERATION_WITH_SCRATCH(max_sim, cg_cpu_max_sim_cost(job))
CG_DEFINE_OPERATION(build_postings, UINT32_MAX)
CG_DEFINE_STEP(score_terms)
CG_DEFINE_STEP(search)
CG_DEFINE_STEP(in_place)

static cgrt_error *score_terms(cg_queue *queue, const cg_score_terms *job, cg_scratch *scratch)
{
    return cg_cpu_enqueue_with_scratch(queue, run_score_terms, job, sizeof *job, scratch, 0,
                                       job->most_terms * CODING_COST);
}

static cgrt_error *search(cg_queue *queue, cgrt_kernel_path path, const cg_search *job,
                          cg_scratch *scratch)
{
    (void)path;
    const cg_cpu *cpu = cg_cpu_kernels_of(queue);
    return cg_cpu_enqueue_with_scratch(queue, run_search, job, sizeof *job, scratch,
                                       cg_cpu_search_scratch(cpu, job),
                                       cg_cpu_search_cost(cpu, job));
}

static cg_in_place in_place_job(const cg_search *search, const void *rows, uint32_t *doubt)
{
    cg_in_place job = {*search, rows, doubt};
    cg_space_shape *shape = &job.search.scoring.parts[0].shape;
    shape->ld = (uint32_t)cg_round_up(shape->dim, CG_ROW_ALIGNMENT);
    return job;
}

// Codes make a batch a few times faster, but cost as much as hundreds of queries, and save little
// on few rows.
static bool is_best_in_place(cg_queue *queue, const cg_search *job)
{
    uint32_t doubt = 0;
    const cg_in_place whole = in_place_job(job, NULL, &doubt);
    return (job->scoring.query_count < 1024 || job->slots < 1024 + 32 * (uint64_t)job->k) &&
           cg_cpu_in_place_scratch(cg_cpu_kernels_of(queue), &whole) <= CG_SCRATCH_BLOCK;
}

static cgrt_error *search_in_place(cg_queue *queue, const cg_search *job, const void *rows,
                                   uint32_t *doubt, cg_scratch *scratch)
{
    const cg_in_place whole = in_place_job(job, rows, doubt);
    return cg_cpu_enqueue_with_scratch(
        queue, run_in_place, &whole, sizeof whole, scratch,
        cg_cpu_in_place_scratch(cg_cpu_kernels_of(queue), &whole),
        cg_product_cost(job->scoring.query_count, job->slots, job->scoring.parts[0].shape.dim));
}

const cg_index_ops cg_cpu_index_ops = {.edit_rows = edit_rows,
                                       .code_layout = cg_cpu_code_layout,
                                       .axes_group_slots = CG_GROUP_SLOTS,
                                       .train = train,
                                       .encode = encode,
                                       .centre_rows = centre_rows,
                                       .edit_axes = edit_axes,
                                       .fill_set = fill_set,
                                       .make_masks = make_masks,
                                       .filter = filter,
                                       .search = search,
                                       .is_best_in_place = is_best_in_place,
                                       .search_in_place = search_in_place,
                                       .score = score,
                                       .fuse_ranks = fuse_ranks,
                                       .max_sim = max_sim,
                                       .build_postings = build_postings,
                                       .score_terms = score_terms};
