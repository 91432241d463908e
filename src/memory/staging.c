// Large copies of pageable memory. One thread cannot fill the bus, so each worker moves pieces
// through two pinned blocks of its own: it fills or drains one while the other is in flight.
#include "memory/memory.h"

#include <stdlib.h>
#include <string.h>

#define BLOCK_BYTES (2 * CG_MIB)
#define SMALLEST_PIECE (256 * CG_KIB)
enum { MAX_CHANNELS = 16 };

typedef struct channel {
    cg_queue *queue;
    void *events[2];
    cgrt_error *error;
} channel;

typedef struct cg_staging {
    char *blocks;
    unsigned count;
    channel channels[MAX_CHANNELS];
} cg_staging;

typedef struct transfer {
    cgrt_context *context;
    char *destination;
    const char *source;
    uint64_t bytes;
    uint64_t piece_bytes;
    bool to_device;
    _Atomic uint64_t next_offset;
} transfer;

static cgrt_error *move_pieces(transfer *job, channel *own, char *blocks)
{
    const cg_backend_ops *ops = cg_ops(job->context);
    uint64_t in_flight[2] = {job->bytes, job->bytes};
    bool more = true;
    for (unsigned turn = 0; more || in_flight[0] < job->bytes || in_flight[1] < job->bytes;
         turn ^= 1) {
        char *block = blocks + turn * BLOCK_BYTES;
        uint64_t offset = in_flight[turn];
        if (offset < job->bytes) {
            CG_TRY(ops->event_synchronize(own->events[turn]));
            if (!job->to_device)
                memcpy(job->destination + offset, block,
                       cg_min(job->bytes - offset, job->piece_bytes));
        }
        offset = in_flight[turn] = atomic_fetch_add(&job->next_offset, job->piece_bytes);
        more = offset < job->bytes;
        if (!more)
            continue;
        uint64_t bytes = cg_min(job->bytes - offset, job->piece_bytes);
        if (job->to_device)
            memcpy(block, job->source + offset, bytes);
        CG_TRY(job->to_device ? ops->copy(own->queue, job->destination + offset, block, bytes)
                              : ops->copy(own->queue, block, job->source + offset, bytes));
        CG_TRY(ops->event_record(own->events[turn], own->queue));
    }
    return NULL;
}

static void run_channel(void *argument, uint64_t index, unsigned slot)
{
    (void)slot;
    transfer *job = argument;
    cg_staging *staging = job->context->memory->staging;
    channel *own = &staging->channels[index];
    cg_thread_state saved;
    own->error = cg_enter(job->context, NULL, &saved);
    if (own->error)
        return;
    own->error = move_pieces(job, own, staging->blocks + index * 2 * BLOCK_BYTES);
    if (own->error)
        cg_failed(cg_ops(job->context)->queue_synchronize(own->queue, true));
    cg_leave(job->context, &saved);
}

static void free_staging(cgrt_context *context)
{
    const cg_backend_ops *ops = cg_ops(context);
    cg_staging *staging = context->memory->staging;
    if (!staging)
        return;
    for (channel *each = staging->channels; each < staging->channels + staging->count; each++) {
        if (each->queue)
            ops->queue_destroy(each->queue);
        for (unsigned i = 0; i < 2; i++)
            if (each->events[i])
                ops->event_destroy(each->events[i]);
    }
    if (staging->blocks)
        ops->region_free(context->backend, CGRT_MEMORY_PINNED, staging->blocks,
                         2 * BLOCK_BYTES * staging->count);
    free(staging);
    context->memory->staging = NULL;
}

static cgrt_error *make_staging(cgrt_context *context)
{
    const cg_backend_ops *ops = cg_ops(context);
    cg_staging *staging = context->memory->staging = calloc(1, sizeof *staging);
    if (!staging)
        return cg_error_no_host_memory();
    staging->count = (unsigned)cg_min(cg_workers_width(context->workers), MAX_CHANNELS);
    void *blocks = NULL;
    CG_TRY(ops->region_alloc(context->backend, CGRT_MEMORY_PINNED, 2 * BLOCK_BYTES * staging->count,
                             &blocks));
    staging->blocks = blocks;
    for (channel *each = staging->channels; each < staging->channels + staging->count; each++) {
        CG_TRY(ops->queue_create(context->backend, 0, NULL, &each->queue));
        CG_TRY(ops->event_create(context->backend, false, &each->events[0]));
        CG_TRY(ops->event_create(context->backend, false, &each->events[1]));
    }
    return NULL;
}

cgrt_error *cg_staging_copy(cgrt_context *context, void *destination, const void *source,
                            uint64_t bytes, bool to_device, bool *staged)
{
    cg_memory *memory = context->memory;
    cgrt_error *error = NULL;
    pthread_mutex_lock(&memory->staging_lock);
    if (!memory->staging && cg_failed(make_staging(context)))
        free_staging(context);
    cg_staging *staging = memory->staging;
    if (staging) {
        uint64_t piece =
            cg_min(cg_round_up(bytes / staging->count / 4 + 1, SMALLEST_PIECE), BLOCK_BYTES);
        uint64_t channels = cg_min(staging->count, cg_div_ceil(bytes, 2 * piece));
        transfer job = {context, destination, source, bytes, piece, to_device, 0};
        cg_workers_run(context->workers, channels, run_channel, &job);
        for (uint64_t i = 0; i < channels; i++)
            error = cg_first_error(error, staging->channels[i].error);
    }
    *staged = staging != NULL;
    pthread_mutex_unlock(&memory->staging_lock);
    return error;
}

void cg_staging_close(cgrt_context *context)
{
    pthread_mutex_lock(&context->memory->staging_lock);
    free_staging(context);
    pthread_mutex_unlock(&context->memory->staging_lock);
}
