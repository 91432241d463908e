// The one pipeline between device memory and anything that only the host can reach. A channel is
// two pinned blocks: its thread fills or drains one while the other is in flight.
#ifndef CG_MEMORY_STAGING_H
#define CG_MEMORY_STAGING_H

#include "backend/call.h"

#define CG_STAGING_BLOCK (2 * CG_MIB)
enum { CG_STAGING_CHANNELS = 16 };

typedef struct cg_channel cg_channel;

// A context's channels, which are made on demand and handed out in turn.
typedef struct cg_staging {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    cg_channel *idle;
    unsigned count;
    atomic_uint next_ticket;
    atomic_uint served;
} cg_staging;

// At most a block.
typedef struct cg_piece {
    char *device;
    uint64_t bytes;
    bool to_device;
    // The feed's own.
    void *owner;
    uint64_t offset;
} cg_piece;

// Where a channel's work comes from, and the host's side of it.
typedef struct cg_feed {
    bool (*next)(struct cg_feed *feed, cg_piece *piece);
    // Fills the block for the device, or drains it. Returns how many bytes it managed.
    uint64_t (*exchange)(struct cg_feed *feed, const cg_piece *piece, char *block);
    // Once for each piece. It owns `error`.
    void (*finish)(struct cg_feed *feed, const cg_piece *piece, cgrt_error *error);
} cg_feed;

void cg_staging_open(cg_staging *staging);
void cg_staging_close(cg_staging *staging);

// Frees the channels that nobody holds.
void cg_staging_trim(cg_staging *staging);

// Waits while all are taken.
cgrt_error *cg_staging_take(cgrt_context *context, cg_channel **channel);
void cg_staging_give(cgrt_context *context, cg_channel *channel);

// Whether a thread waits for a channel, so that a feed with no end should pause.
bool cg_staging_is_wanted(const cgrt_context *context);

// Small enough to spread a transfer over so many threads.
uint64_t cg_piece_bytes(uint64_t bytes, uint64_t threads);

// One outside the context's count, for a thread that others wait for while they hold theirs.
cgrt_error *cg_channel_create(cgrt_context *context, cg_channel **channel);
void cg_channel_destroy(cg_channel *channel);

// Returns when the feed has no next piece and all are finished.
void cg_channel_run(cg_channel *channel, cg_feed *feed);

// Copies into pinned memory that is aligned to 16 bytes, for the device to read. It writes past the
// core's cache, from which the device would read at a third of the bus's speed.
void cg_fill_pinned(char *pinned, const char *host, uint64_t bytes);

// So many bytes of device memory and of pageable memory, of which one is copied to the other.
typedef struct cg_array_pair {
    char *device;
    char *host;
    uint64_t bytes;
} cg_array_pair;

static inline uint64_t cg_total_bytes(const cg_array_pair *pairs, unsigned count)
{
    uint64_t bytes = 0;
    for (unsigned i = 0; i < count; i++)
        bytes += pairs[i].bytes;
    return bytes;
}

// Both copy between pageable and device memory, and return when it is done. The second runs on the
// worker threads, and `staged` stays false if no channel can be had.
cgrt_error *cg_channel_copy(cg_channel *channel, void *device, void *host, uint64_t bytes,
                            bool to_device);
cgrt_error *cg_staging_copy(cgrt_context *context, const cg_array_pair *pairs, unsigned count,
                            bool to_device, bool *staged);

#endif
