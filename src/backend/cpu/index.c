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

DEFINE_OPERATION(edit_rows)
DEFINE_OPERATION(train)
DEFINE_OPERATION(encode)
DEFINE_OPERATION(fill_set)
DEFINE_OPERATION(filter)
DEFINE_OPERATION_WITH_SCRATCH(score)
DEFINE_OPERATION_WITH_SCRATCH(fuse_ranks)
DEFINE_OPERATION_WITH_SCRATCH(max_sim)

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
                                       .filter = filter,
                                       .search = search,
                                       .score = score,
                                       .fuse_ranks = fuse_ranks,
                                       .max_sim = max_sim};
