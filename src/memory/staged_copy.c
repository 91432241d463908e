// Large copies of pageable memory. One thread cannot fill the bus, so each worker feeds a channel.
#include "memory/memory.h"

#include <string.h>

typedef struct copy {
    cg_feed feed;
    cgrt_context *context;
    char *device;
    char *host;
    uint64_t bytes;
    uint64_t piece_bytes;
    bool to_device;
    _Atomic uint64_t next_offset;
    cgrt_error *_Atomic error;
} copy;

static bool next(cg_feed *feed, cg_piece *piece)
{
    copy *job = (copy *)feed;
    uint64_t offset = atomic_fetch_add(&job->next_offset, job->piece_bytes);
    if (offset >= job->bytes || job->error)
        return false;
    *piece = (cg_piece){.device = job->device + offset,
                        .bytes = cg_min(job->bytes - offset, job->piece_bytes),
                        .to_device = job->to_device,
                        .offset = offset};
    return true;
}

static uint64_t exchange(cg_feed *feed, const cg_piece *piece, char *block)
{
    char *host = ((copy *)feed)->host + piece->offset;
    memcpy(piece->to_device ? block : host, piece->to_device ? host : block, piece->bytes);
    return piece->bytes;
}

static void finish(cg_feed *feed, const cg_piece *piece, cgrt_error *error)
{
    (void)piece;
    cgrt_error *none = NULL;
    if (error && !atomic_compare_exchange_strong(&((copy *)feed)->error, &none, error))
        cgrt_error_destroy(error);
}

static copy plan(void *device, void *host, uint64_t bytes, bool to_device, uint64_t threads)
{
    return (copy){.feed = {next, exchange, finish},
                  .device = device,
                  .host = host,
                  .bytes = bytes,
                  .piece_bytes = cg_piece_bytes(bytes, threads),
                  .to_device = to_device};
}

cgrt_error *cg_channel_copy(cg_channel *channel, void *device, void *host, uint64_t bytes,
                            bool to_device)
{
    copy job = plan(device, host, bytes, to_device, 1);
    cg_channel_run(channel, &job.feed);
    return job.error;
}

// A worker that gets no channel leaves its share to the others.
static void run_worker(void *argument, uint64_t index, unsigned slot)
{
    (void)index;
    (void)slot;
    copy *job = argument;
    cg_thread_state saved;
    cg_channel *channel = NULL;
    if (job->next_offset >= job->bytes || cg_log_and_drop(cg_enter(job->context, NULL, &saved)))
        return;
    if (!cg_log_and_drop(cg_staging_take(job->context, &channel))) {
        cg_channel_run(channel, &job->feed);
        cg_staging_give(job->context, channel);
    }
    cg_leave(job->context, &saved);
}

cgrt_error *cg_staging_copy(cgrt_context *context, void *device, void *host, uint64_t bytes,
                            bool to_device, bool *staged)
{
    uint64_t threads = cg_min(cg_workers_width(context->workers), CG_STAGING_CHANNELS);
    copy job = plan(device, host, bytes, to_device, threads);
    job.context = context;
    cg_workers_run(context->workers, cg_min(threads, cg_div_ceil(bytes, job.piece_bytes)),
                   run_worker, &job);
    *staged = job.next_offset > 0;
    return job.error;
}
