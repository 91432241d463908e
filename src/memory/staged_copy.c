// Large copies of pageable memory. One thread cannot fill the bus, so each worker feeds a channel.
// A shorter copy would be over before they had all started, and would then wait for the last. So it
// has one channel, and the workers only help to fill or drain its blocks.
#include "memory/memory.h"

#include <string.h>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#define MOST_FOR_ONE_CHANNEL (16 * CG_MIB)
#define HELPERS_SHARE (64 * CG_KIB)

typedef struct copy {
    cg_feed feed;
    cgrt_context *context;
    const cg_array_pair *pairs;
    uint64_t piece_bytes;
    uint64_t pieces;
    bool to_device;
    // NULL if a channel's thread works alone.
    cg_workers *helpers;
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

void cg_fill_pinned(char *pinned, const char *host, uint64_t bytes)
{
    uint64_t done = 0;
#ifdef __x86_64__
    for (; bytes < CG_STAGING_BLOCK && done + sizeof(__m128i) <= bytes; done += sizeof(__m128i))
        _mm_stream_si128((void *)(pinned + done), _mm_loadu_si128((const void *)(host + done)));
    _mm_sfence();
#endif
    memcpy(pinned + done, host + done, bytes - done);
}

typedef struct shared_block {
    const cg_piece *piece;
    char *block;
    uint64_t share_bytes;
} shared_block;

static void exchange_share(void *argument, uint64_t share, unsigned slot)
{
    (void)slot;
    const shared_block *shared = argument;
    const cg_piece *piece = shared->piece;
    const uint64_t start = share * shared->share_bytes;
    const uint64_t bytes = cg_min(piece->bytes - start, shared->share_bytes);
    char *host = (char *)piece->owner + piece->offset + start;
    if (piece->to_device)
        cg_fill_pinned(shared->block + start, host, bytes);
    else
        memcpy(host, shared->block + start, bytes);
}

static uint64_t exchange(cg_feed *feed, const cg_piece *piece, char *block)
{
    cg_workers *helpers = ((copy *)feed)->helpers;
    shared_block shared = {piece, block, helpers ? HELPERS_SHARE : piece->bytes};
    if (helpers)
        cg_workers_run(helpers, cg_div_ceil(piece->bytes, shared.share_bytes), exchange_share,
                       &shared);
    else
        exchange_share(&shared, 0, 0);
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
    const bool is_short = cg_total_bytes(pairs, count) <= MOST_FOR_ONE_CHANNEL;
    const uint64_t threads =
        is_short ? 1 : cg_min(cg_workers_width(context->workers), CG_STAGING_CHANNELS);
    copy job = plan(pairs, count, to_device, threads);
    job.context = context;
    job.helpers = is_short ? context->workers : NULL;
    cg_workers_run(context->workers, cg_min(threads, job.pieces), run_worker, &job);
    *staged = job.next_piece > 0;
    return job.error;
}
