// Large copies of pageable memory. One thread cannot fill the bus, so each worker feeds a channel.
#include "memory/memory.h"

#include <string.h>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

typedef struct copy {
    cg_feed feed;
    cgrt_context *context;
    const cg_array_pair *pairs;
    uint64_t piece_bytes;
    uint64_t pieces;
    bool to_device;
    _Atomic uint64_t next_piece;
    cgrt_error *_Atomic error;
} copy;

static bool next(cg_feed *feed, cg_piece *piece)
{
    copy *job = (copy *)feed;
    uint64_t number = atomic_fetch_add(&job->next_piece, 1);
    if (number >= job->pieces || job->error)
        return false;
    const cg_array_pair *pair = job->pairs;
    for (; number * job->piece_bytes >= pair->bytes; pair++)
        number -= cg_div_ceil(pair->bytes, job->piece_bytes);
    const uint64_t offset = number * job->piece_bytes;
    *piece = (cg_piece){.device = pair->device + offset,
                        .bytes = cg_min(pair->bytes - offset, job->piece_bytes),
                        .to_device = job->to_device,
                        .owner = pair->host,
                        .offset = offset};
    return true;
}

// A small piece would stay in this core's cache, from which the device reads it at a third of the
// bus's speed. So it is written past the cache.
static void fill_block(char *block, const char *host, uint64_t bytes)
{
    uint64_t done = 0;
#ifdef __x86_64__
    for (; bytes < CG_STAGING_BLOCK && done + sizeof(__m128i) <= bytes; done += sizeof(__m128i))
        _mm_stream_si128((void *)(block + done), _mm_loadu_si128((const void *)(host + done)));
    _mm_sfence();
#endif
    memcpy(block + done, host + done, bytes - done);
}

static uint64_t exchange(cg_feed *feed, const cg_piece *piece, char *block)
{
    (void)feed;
    char *host = (char *)piece->owner + piece->offset;
    if (piece->to_device)
        fill_block(block, host, piece->bytes);
    else
        memcpy(host, block, piece->bytes);
    return piece->bytes;
}

static void finish(cg_feed *feed, const cg_piece *piece, cgrt_error *error)
{
    (void)piece;
    cgrt_error *none = NULL;
    if (error && !atomic_compare_exchange_strong(&((copy *)feed)->error, &none, error))
        cgrt_error_destroy(error);
}

static copy plan(const cg_array_pair *pairs, unsigned count, bool to_device, uint64_t threads)
{
    const uint64_t piece_bytes = cg_piece_bytes(cg_total_bytes(pairs, count), threads);
    uint64_t pieces = 0;
    for (unsigned i = 0; i < count; i++)
        pieces += cg_div_ceil(pairs[i].bytes, piece_bytes);
    return (copy){.feed = {next, exchange, finish},
                  .pairs = pairs,
                  .piece_bytes = piece_bytes,
                  .pieces = pieces,
                  .to_device = to_device};
}

cgrt_error *cg_channel_copy(cg_channel *channel, void *device, void *host, uint64_t bytes,
                            bool to_device)
{
    const cg_array_pair pair = {device, host, bytes};
    copy job = plan(&pair, 1, to_device, 1);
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
    if (job->next_piece >= job->pieces || cg_log_and_drop(cg_enter(job->context, NULL, &saved)))
        return;
    if (!cg_log_and_drop(cg_staging_take(job->context, &channel))) {
        cg_channel_run(channel, &job->feed);
        cg_staging_give(job->context, channel);
    }
    cg_leave(job->context, &saved);
}

cgrt_error *cg_staging_copy(cgrt_context *context, const cg_array_pair *pairs, unsigned count,
                            bool to_device, bool *staged)
{
    uint64_t threads = cg_min(cg_workers_width(context->workers), CG_STAGING_CHANNELS);
    copy job = plan(pairs, count, to_device, threads);
    job.context = context;
    cg_workers_run(context->workers, cg_min(threads, job.pieces), run_worker, &job);
    *staged = job.next_piece > 0;
    return job.error;
}
