// The ring. Requests are cut into pieces, which its threads take in order. They are not the
// context's workers, because they sleep on disks and networks.
#include "buffer/ring.h"

#include "core/log.h"
#include "core/sized.h"
#include "memory/direct_file.h"
#include "stream/power.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

// A disk wants several reads at once, however few the processors.
enum { LEAST_THREADS = 4, MOST_THREADS = CG_STAGING_CHANNELS, FIRST_COMPLETION_BYTES = 24 };

typedef struct request {
    struct request *next;
    cg_io io;
    uint64_t next_offset;
    unsigned pieces_out;
    // Its `bytes` fall to the first place where a piece stopped short.
    cgrt_completion result;
} request;

typedef struct request_list {
    request *first;
    request *last;
    uint64_t count;
} request_list;

struct cgrt_ring {
    cgrt_context *context;
    uint64_t entries;
    unsigned thread_limit;

    pthread_mutex_t lock;
    pthread_cond_t submitted;
    pthread_cond_t completed;
    uint64_t held;
    // A request is in none of these while its last pieces are out.
    request_list queued, running, done;
    uint64_t queued_pieces;
    bool stopping;
    unsigned thread_count;
    unsigned idle_threads;
    pthread_t threads[MOST_THREADS];
};

// A thread's run of staged pieces, all of one context.
typedef struct staged_run {
    cg_feed feed;
    cgrt_ring *ring;
    cgrt_context *context;
    const cg_piece *first;
} staged_run;

static const cgrt_ring_config defaults = {.entries = 256};
static const cg_layout layout = {"cgrt_ring_config", sizeof defaults, &defaults};

void cgrt_ring_config_init(cgrt_ring_config *config, uint64_t size)
{
    cg_sized_init(&layout, config, size);
}

static void push(request_list *list, request *item)
{
    item->next = NULL;
    *(list->count++ ? &list->last->next : &list->first) = item;
    list->last = item;
}

static request *pop(request_list *list)
{
    request *item = list->first;
    list->first = item->next;
    list->count--;
    return item;
}

// With the lock held. After a short piece, one empty piece stands for all the rest.
static cg_piece take_piece(cgrt_ring *ring)
{
    request *from = ring->running.first;
    uint64_t offset = from->next_offset;
    uint64_t bytes =
        offset < from->result.bytes ? cg_min(from->io.bytes - offset, from->io.piece_bytes) : 0;
    from->next_offset = bytes ? offset + bytes : from->io.bytes;
    from->pieces_out++;
    if (from->next_offset == from->io.bytes)
        pop(&ring->running);
    return (cg_piece){from->io.buffer->address + from->io.buffer_offset + offset, bytes,
                      from->io.inward, from, offset};
}

// With the lock held.
static void stop_at(request *owner, uint64_t offset, int error_number)
{
    if (offset > owner->result.bytes || (offset == owner->result.bytes && !error_number))
        return;
    owner->result.bytes = offset;
    owner->result.error_number = error_number;
}

static void note_move(cgrt_ring *ring, const cg_piece *piece, const cg_io_move *move)
{
    request *owner = piece->owner;
    pthread_mutex_lock(&ring->lock);
    owner->result.route |= move->route;
    if (move->done < piece->bytes)
        stop_at(owner, piece->offset + move->done, move->error_number);
    pthread_mutex_unlock(&ring->lock);
}

static uint64_t move_piece(cgrt_ring *ring, const cg_piece *piece, char *block)
{
    request *owner = piece->owner;
    cg_io_move move = {.memory = block ? block : piece->device,
                       .buffer = block ? NULL : owner->io.buffer,
                       .target_offset = owner->io.target_offset + piece->offset,
                       .bytes = piece->bytes,
                       .inward = owner->io.inward};
    if (!move.bytes)
        return 0;
    owner->io.target->move(owner->io.target, &move);
    move.route |= block ? CGRT_ROUTE_STAGED : 0;
    note_move(ring, piece, &move);
    return move.done;
}

static bool move_without_staging(cgrt_ring *ring, const cg_piece *piece)
{
    const cg_io *io = &((request *)piece->owner)->io;
    cg_io_move move = {.route = piece->bytes ? CGRT_ROUTE_CUFILE : 0};
    if (!io->direct_file ||
        !cg_direct_file_move(io->direct_file, piece->device, piece->bytes,
                             io->target_offset + piece->offset, io->inward, &move.done))
        return false;
    note_move(ring, piece, &move);
    return true;
}

static void finish_piece(cgrt_ring *ring, const cg_piece *piece, cgrt_error *error)
{
    request *owner = piece->owner;
    if (error)
        cg_log(CGRT_LOG_ERROR, "staging a ring's request: %s", cgrt_error_get_message(error));
    pthread_mutex_lock(&ring->lock);
    if (error && piece->bytes)
        stop_at(owner, piece->offset,
                cgrt_error_get_code(error) == CGRT_ERROR_OUT_OF_MEMORY ? ENOMEM : EIO);
    bool last = --owner->pieces_out == 0 && owner->next_offset == owner->io.bytes;
    if (last)
        push(&ring->done, owner);
    pthread_mutex_unlock(&ring->lock);
    if (last)
        pthread_cond_broadcast(&ring->completed);
    cgrt_error_destroy(error);
}

static bool next_staged(cg_feed *feed, cg_piece *piece)
{
    staged_run *run = (staged_run *)feed;
    if (run->first) {
        *piece = *run->first;
        run->first = NULL;
        return true;
    }
    pthread_mutex_lock(&run->ring->lock);
    const request *head = run->ring->running.first;
    bool more = head && head->io.staged && !cg_direct_file_is_usable(head->io.direct_file) &&
                head->io.buffer->context == run->context && !cg_staging_is_wanted(run->context);
    if (more)
        *piece = take_piece(run->ring);
    pthread_mutex_unlock(&run->ring->lock);
    return more;
}

static uint64_t exchange_staged(cg_feed *feed, const cg_piece *piece, char *block)
{
    return move_piece(((staged_run *)feed)->ring, piece, block);
}

static void finish_staged(cg_feed *feed, const cg_piece *piece, cgrt_error *error)
{
    finish_piece(((staged_run *)feed)->ring, piece, error);
}

static cgrt_error *run_on_channel(staged_run *run)
{
    cg_channel *channel = NULL;
    CG_TRY(cg_staging_take(run->context, &channel));
    cg_channel_run(channel, &run->feed);
    cg_staging_give(run->context, channel);
    return NULL;
}

static void run_staged(cgrt_ring *ring, const cg_piece *first)
{
    // Once its piece is finished, the buffer may go, and with it the last other reference.
    cgrt_context *context = cg_context_retain(((request *)first->owner)->io.buffer->context);
    staged_run run = {{next_staged, exchange_staged, finish_staged}, ring, context, first};
    cg_thread_state saved;
    cgrt_error *error = cg_enter(context, NULL, &saved);
    if (!error) {
        if (move_without_staging(ring, first))
            finish_piece(ring, first, NULL);
        else
            error = run_on_channel(&run);
        cg_leave(context, &saved);
    }
    if (error)
        finish_piece(ring, first, error);
    cg_context_release(context);
}

// With the lock held, which it lets go of meanwhile.
static void run_next(cgrt_ring *ring)
{
    const cg_piece piece = take_piece(ring);
    pthread_mutex_unlock(&ring->lock);
    if (((request *)piece.owner)->io.staged) {
        run_staged(ring, &piece);
    } else {
        move_piece(ring, &piece, NULL);
        finish_piece(ring, &piece, NULL);
    }
    pthread_mutex_lock(&ring->lock);
}

static void *serve(void *argument)
{
    cgrt_ring *ring = argument;
    pthread_mutex_lock(&ring->lock);
    while (ring->running.count || !ring->stopping) {
        if (!ring->running.count) {
            pthread_cond_wait(&ring->submitted, &ring->lock);
            continue;
        }
        ring->idle_threads--;
        run_next(ring);
        ring->idle_threads++;
    }
    pthread_mutex_unlock(&ring->lock);
    return NULL;
}

static void discard(request *item)
{
    cg_io_target_release(item->io.target);
    cg_buffer_release(item->io.buffer);
    free(item);
}

static cgrt_error *create(cgrt_context *context, const cgrt_ring_config *theirs, cgrt_ring **ring)
{
    cgrt_ring_config config;
    CG_TRY(cg_context_check_process(context));
    CG_TRY(cg_sized_read(&layout, theirs, &config));
    if (config.entries < 1 || config.entries > CGRT_RING_MAX_ENTRIES)
        return cg_invalid("entries is %" PRIu64 "; it must be 1 to %d", config.entries,
                          CGRT_RING_MAX_ENTRIES);
    cgrt_ring *made = calloc(1, sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    made->context = cg_context_retain(context);
    made->entries = config.entries;
    made->thread_limit =
        (unsigned)cg_min(cg_max(cg_workers_width(context->workers), LEAST_THREADS), MOST_THREADS);
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->submitted, NULL);
    cg_timed_cond_init(&made->completed);
    *ring = made;
    return NULL;
}

cgrt_error *cgrt_ring_create(cgrt_context *context, const cgrt_ring_config *config,
                             cgrt_ring **ring)
{
    CG_REQUIRE(context);
    CG_REQUIRE(ring);
    return cg_result_in(create(context, config, ring), __func__);
}

// A write that was accepted is data that the caller has handed over. A read would only surprise.
static void start_queued_writes(cgrt_ring *ring)
{
    for (uint64_t left = ring->queued.count; left; left--) {
        request *item = pop(&ring->queued);
        if (item->io.inward)
            discard(item);
        else
            push(&ring->queued, item);
    }
    if (!ring->queued.count || !cg_log_and_drop(cgrt_ring_submit(ring)))
        return;
    // No thread could be started.
    pthread_mutex_lock(&ring->lock);
    while (ring->queued.count)
        push(&ring->running, pop(&ring->queued));
    while (ring->running.count)
        run_next(ring);
    pthread_mutex_unlock(&ring->lock);
}

void cgrt_ring_destroy(cgrt_ring *ring)
{
    if (!ring || cg_context_forked(ring->context))
        return;
    start_queued_writes(ring);
    pthread_mutex_lock(&ring->lock);
    ring->stopping = true;
    pthread_cond_broadcast(&ring->submitted);
    pthread_mutex_unlock(&ring->lock);
    for (unsigned i = 0; i < ring->thread_count; i++)
        pthread_join(ring->threads[i], NULL);
    while (ring->done.count) {
        request *item = pop(&ring->done);
        if (!item->io.inward && item->result.error_number)
            cg_log(CGRT_LOG_ERROR, "a ring's write failed with errno %d, and was never collected",
                   item->result.error_number);
        discard(item);
    }
    pthread_cond_destroy(&ring->completed);
    pthread_cond_destroy(&ring->submitted);
    pthread_mutex_destroy(&ring->lock);
    cg_context_release(ring->context);
    free(ring);
}

cgrt_error *cg_ring_queue(cgrt_ring *ring, const cg_io *io)
{
    uint64_t size = io->buffer->offer.size;
    CG_TRY(cg_context_check_process(ring->context));
    CG_TRY(cg_context_check_process(io->buffer->context));
    if (!cg_fits(io->buffer_offset, io->bytes, size))
        return cg_invalid("%" PRIu64 " bytes at offset %" PRIu64 " leave the buffer of %" PRIu64,
                          io->bytes, io->buffer_offset, size);
    request *made = malloc(sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    *made = (request){.io = *io, .result = {.user_data = io->user_data, .bytes = io->bytes}};
    if (!io->piece_bytes)
        made->io.piece_bytes = cg_piece_bytes(io->bytes, ring->thread_limit);
    cg_power_wake(io->buffer->context);
    pthread_mutex_lock(&ring->lock);
    bool has_room = ring->held < ring->entries;
    if (has_room) {
        cg_buffer_retain(io->buffer);
        io->target->references++;
        ring->held++;
        ring->queued_pieces += cg_max(cg_div_ceil(io->bytes, made->io.piece_bytes), 1);
        push(&ring->queued, made);
    }
    pthread_mutex_unlock(&ring->lock);
    if (has_room)
        return NULL;
    free(made);
    return cg_error(CGRT_ERROR_WOULD_BLOCK,
                    "the ring's %" PRIu64 " entries are taken; collect some with cgrt_ring_wait",
                    ring->entries);
}

// With the lock held. One thread is enough to go on with.
static cgrt_error *start_threads(cgrt_ring *ring, uint64_t wanted_idle)
{
    while (ring->idle_threads < wanted_idle && ring->thread_count < ring->thread_limit) {
        cgrt_error *error =
            cg_thread_start("cgrt-ring", serve, ring, &ring->threads[ring->thread_count]);
        if (error && !ring->thread_count)
            return error;
        if (cg_log_and_drop(error))
            break;
        ring->thread_count++;
        ring->idle_threads++;
    }
    return NULL;
}

cgrt_error *cgrt_ring_submit(cgrt_ring *ring)
{
    CG_REQUIRE(ring);
    CG_TRY(cg_result_in(cg_context_check_process(ring->context), __func__));
    pthread_mutex_lock(&ring->lock);
    uint64_t wanted = cg_min(ring->queued_pieces, ring->thread_limit);
    cgrt_error *error = start_threads(ring, wanted + ring->running.count);
    if (!error)
        ring->queued_pieces = 0;
    while (!error && ring->queued.count)
        push(&ring->running, pop(&ring->queued));
    pthread_mutex_unlock(&ring->lock);
    for (uint64_t i = 0; i < wanted; i++)
        pthread_cond_signal(&ring->submitted);
    return cg_result_in(error, __func__);
}

static cgrt_error *check_wait(const cgrt_ring *ring, uint64_t min_count, uint64_t max_count,
                              uint64_t stride)
{
    CG_TRY(cg_context_check_process(ring->context));
    if (min_count > cg_min(max_count, ring->entries))
        return cg_invalid("min_count is %" PRIu64 ", but max_count is %" PRIu64
                          " and the ring has %" PRIu64 " entries",
                          min_count, max_count, ring->entries);
    if (stride < FIRST_COMPLETION_BYTES)
        return cg_invalid("stride is %" PRIu64 "; pass sizeof(cgrt_completion)", stride);
    return NULL;
}

// A caller that would wait for all of them anyway does pieces itself, which spares two wake-ups.
static bool should_help(const cgrt_ring *ring, uint64_t min_count, uint64_t timeout_us)
{
    const request *head = ring->running.first;
    return head && !head->io.staged && !head->io.may_signal && timeout_us >= CGRT_NO_TIMEOUT &&
           min_count >= ring->held - ring->queued.count;
}

cgrt_error *cgrt_ring_wait(cgrt_ring *ring, uint64_t min_count, uint64_t max_count,
                           uint64_t timeout_us, uint64_t stride, cgrt_completion *completions,
                           uint64_t *count)
{
    CG_REQUIRE(ring);
    CG_REQUIRE(completions);
    CG_REQUIRE(count);
    CG_TRY(cg_result_in(check_wait(ring, min_count, max_count, stride), __func__));
    uint64_t deadline = cg_deadline_after(timeout_us, 1000);
    request_list collected = {0};
    pthread_mutex_lock(&ring->lock);
    while (should_help(ring, min_count, timeout_us))
        run_next(ring);
    while (ring->done.count < min_count && cg_timed_wait(&ring->completed, &ring->lock, deadline))
        continue;
    while (ring->done.count && collected.count < max_count)
        push(&collected, pop(&ring->done));
    ring->held -= collected.count;
    pthread_mutex_unlock(&ring->lock);
    *count = collected.count;
    // Buffers are let go here, since freeing one may wait for streams.
    for (char *next = (char *)completions; collected.count; next += stride) {
        request *item = pop(&collected);
        memset(next, 0, stride);
        memcpy(next, &item->result, cg_min(stride, sizeof item->result));
        discard(item);
    }
    return NULL;
}
