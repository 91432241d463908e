// Puts the index's CPU kernels on a stream. Each job is one task.
#include "backend/cpu/cpu.h"
#include "index/cpu/kernels.h"

#define DEFINE_OPERATION(name)                                            \
    static void run_##name(const cg_cpu *cpu, const void *job)            \
    {                                                                     \
        cg_cpu_##name(cpu, job);                                          \
    }                                                                     \
    static cgrt_error *name(cg_queue *queue, const cg_##name *job)        \
    {                                                                     \
        return cg_cpu_enqueue(queue, run_##name, job, sizeof *job, NULL); \
    }

#define DEFINE_OPERATION_WITH_SCRATCH(name)                                                     \
    static void run_##name(const cg_cpu *cpu, const void *job)                                  \
    {                                                                                           \
        cg_cpu_##name(cpu, job);                                                                \
    }                                                                                           \
    static cgrt_error *name(cg_queue *queue, const cg_##name *job, cg_scratch *scratch)         \
    {                                                                                           \
        void *memory = NULL;                                                                    \
        const uint64_t bytes = cg_cpu_##name##_scratch(&((cg_cpu_queue *)queue)->kernels, job); \
        CG_TRY(scratch->take(scratch, bytes, &memory));                                         \
        return cg_cpu_enqueue(queue, run_##name, job, sizeof *job, memory);                     \
    }

DEFINE_OPERATION(train)
DEFINE_OPERATION(fill_set)
DEFINE_OPERATION(make_masks)
DEFINE_OPERATION(filter)
DEFINE_OPERATION_WITH_SCRATCH(score)
DEFINE_OPERATION_WITH_SCRATCH(fuse_ranks)
DEFINE_OPERATION_WITH_SCRATCH(max_sim)

// A write is many small jobs, and waking the stream's thread for each would be most of its time.
static cgrt_error *enqueue_by_size(cg_queue *queue, cg_cpu_step step, const void *job,
                                   size_t job_size, uint64_t bytes)
{
    return (bytes <= 256 * CG_KIB ? cg_cpu_enqueue_brief : cg_cpu_enqueue)(queue, step, job,
                                                                           job_size, NULL);
}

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

static void run_edit_rows(const cg_cpu *cpu, const void *job)
{
    cg_cpu_edit_rows(cpu, job);
}

static cgrt_error *edit_rows(cg_queue *queue, const cg_edit_rows *job)
{
    return enqueue_by_size(queue, run_edit_rows, job, sizeof *job, job->count * item_bytes_of(job));
}

static void run_encode(const cg_cpu *cpu, const void *job)
{
    cg_cpu_encode(cpu, job);
}

static cgrt_error *encode(cg_queue *queue, const cg_encode *job)
{
    return enqueue_by_size(queue, run_encode, job, sizeof *job,
                           (uint64_t)job->batch.count * job->batch.shape.row_bytes);
}

static void run_search(const cg_cpu *cpu, const void *job)
{
    cg_cpu_search(cpu, job);
}

static cgrt_error *search(cg_queue *queue, cgrt_kernel_path path, const cg_search *job,
                          cg_scratch *scratch)
{
    (void)path;
    const cg_cpu *cpu = &((cg_cpu_queue *)queue)->kernels;
    void *memory = NULL;
    CG_TRY(scratch->take(scratch, cg_cpu_search_scratch(cpu, job), &memory));
    if (cg_cpu_search_is_brief(cpu, job))
        return cg_cpu_enqueue_brief(queue, run_search, job, sizeof *job, memory);
    return cg_cpu_enqueue(queue, run_search, job, sizeof *job, memory);
}

const cg_index_ops cg_cpu_index_ops = {.edit_rows = edit_rows,
                                       .code_layout = cg_cpu_code_layout,
                                       .train = train,
                                       .encode = encode,
                                       .fill_set = fill_set,
                                       .make_masks = make_masks,
                                       .filter = filter,
                                       .search = search,
                                       .score = score,
                                       .fuse_ranks = fuse_ranks,
                                       .max_sim = max_sim};
