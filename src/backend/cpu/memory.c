// On the CPU every kind of memory is ordinary RAM, so pinning and prefetching have nothing to do.
#include "backend/cpu/cpu.h"
#include "core/system.h"

#include <string.h>

#define PIECE_BYTES (4 * CG_MIB)

// A copy, or a fill if there is no source.
typedef struct transfer {
    char *destination;
    const char *source;
    uint64_t bytes;
    uint32_t pattern;
} transfer;

static cgrt_error *free_bytes(cg_backend *backend, uint64_t *bytes)
{
    (void)backend;
    *bytes = cg_host_free_bytes();
    return NULL;
}

static cgrt_error *zero(cg_backend *backend, void *memory, uint64_t bytes)
{
    (void)backend;
    memset(memory, 0, bytes);
    return NULL;
}

static void pointer_query(cg_backend *backend, const void *pointer, cgrt_memory_info *info)
{
    (void)backend;
    *info = (cgrt_memory_info){
        .kind = CGRT_MEMORY_HOST, .device = -1, .device_pointer = cg_pointer(cg_address(pointer))};
}

static cgrt_error *host_register(void *memory, uint64_t bytes)
{
    (void)memory;
    (void)bytes;
    return NULL;
}

static cgrt_error *host_unregister(void *memory)
{
    (void)memory;
    return NULL;
}

static cgrt_error *prefetch(cg_queue *queue, const void *memory, uint64_t bytes, bool to_device)
{
    (void)queue;
    (void)memory;
    (void)bytes;
    (void)to_device;
    return NULL;
}

static void transfer_piece(const cg_cpu *cpu, const void *argument, uint64_t piece)
{
    (void)cpu;
    const transfer *job = argument;
    uint64_t offset = piece * PIECE_BYTES;
    uint64_t bytes = cg_min(job->bytes - offset, PIECE_BYTES);
    if (job->source)
        memcpy(job->destination + offset, job->source + offset, bytes);
    else
        cg_fill_pattern(job->destination + offset, job->pattern, bytes);
}

static void run_transfer(const cg_cpu *cpu, const void *argument)
{
    const transfer *job = argument;
    cg_cpu_for_rows(cpu, cg_div_ceil(job->bytes, PIECE_BYTES), PIECE_BYTES, transfer_piece, job);
}

static uint64_t cost_of(uint64_t bytes)
{
    return bytes <= PIECE_BYTES ? bytes / 2 : CG_NEVER_BRIEF;
}

static cgrt_error *copy(cg_queue *queue, void *destination, const void *source, uint64_t bytes)
{
    return cg_cpu_enqueue(queue, run_transfer, &(transfer){destination, source, bytes, 0},
                          sizeof(transfer), NULL, cost_of(bytes));
}

static cgrt_error *fill(cg_queue *queue, void *destination, uint32_t pattern, uint64_t bytes)
{
    return cg_cpu_enqueue(queue, run_transfer, &(transfer){destination, NULL, bytes, pattern},
                          sizeof(transfer), NULL, cost_of(bytes));
}

void cg_cpu_add_memory_ops(cg_backend_ops *ops)
{
    ops->memory.traits.integrated = true;
    ops->memory.free_bytes = free_bytes;
    ops->memory.region_alloc = cg_host_region_alloc;
    ops->memory.region_free = cg_host_region_free;
    ops->memory.zero = zero;
    ops->memory.pointer_query = pointer_query;
    ops->memory.host_register = host_register;
    ops->memory.host_unregister = host_unregister;
    ops->memory.prefetch = prefetch;
    ops->memory.copy = copy;
    ops->memory.fill = fill;
}
