// Streams as the layers above see them, and their timelines.
//
// A timeline tells when the work queued before some moment has ended. Taking a mark costs no driver
// call: an event is recorded only when somebody asks, or when the stream is about to be out of
// reach.
#ifndef CG_STREAM_STREAM_H
#define CG_STREAM_STREAM_H

#include "backend/call.h"

#include <cgrt/stream.h>

struct cgrt_stream {
    cgrt_context *context;
    cg_queue *queue;
    uint64_t id;
    // Borrowed or created, and so in the context's list rather than one of its roles.
    bool is_extra;
    // An extra stream whose queue is its own.
    bool created;
    // A created stream that no caller has, so that only one thread uses it at a time.
    bool hidden;
    int32_t level;
    void *partition;
    uint64_t sm_count;
    pthread_t thread;
    // Only a stream that others can name, or that waits for such a stream, can be capturing.
    atomic_bool may_capture;

    // For an extra stream, under the lock of the context's list.
    cgrt_stream *next;
    unsigned handles;
    unsigned watchers;

    pthread_mutex_t lock;
    // False once the caller is free to destroy the native stream.
    atomic_bool attached;
    _Atomic uint64_t marks;
    _Atomic uint64_t reached;
    uint64_t fenced;
    void *fence;
    // The mark behind its latest kernel, until it is known to have passed that; then 0.
    _Atomic uint64_t kernel_mark;
    cg_queue *throttled_queue;
};

typedef struct cg_streams {
    cgrt_stream *roles[CGRT_ROLE_COUNT];
    pthread_mutex_t lock;
    // The borrowed and the created ones.
    cgrt_stream *extra;
    cg_partition partitions[CGRT_MAX_PARTITIONS];
    cg_partition throttled;
} cg_streams;

cgrt_error *cg_streams_open(cgrt_context *context, const cgrt_context_config *config);
void cg_streams_close(cgrt_context *context);
cgrt_error *cg_partitions_open(cgrt_context *context, const cgrt_context_config *config);
void cg_partition_close(cgrt_context *context, cg_partition *partition);

// With the model's priority and partition. The context owns it.
cgrt_error *cg_stream_create_hidden(const cgrt_stream *model, cgrt_stream **stream);

// Waits for every stream that the context knows, except those being captured. Unlike a wait for the
// whole device, it spoils no capture.
void cg_streams_wait_all(cgrt_context *context);

// Ends the kernels of every stream that has passed them.
void cg_streams_poll_kernels(cgrt_context *context);

// Makes later work on `waiter` wait for what `other` holds now.
cgrt_error *cg_queue_wait_for(cg_queue *waiter, cg_queue *other);

// Keeps the timeline alive, but not the context or a borrowed native stream.
void cg_stream_watch(cgrt_stream *stream);
void cg_stream_unwatch(cgrt_stream *stream);

// Like the backend's `capture_id`.
static inline uint64_t cg_stream_capture(cgrt_stream *stream)
{
    return stream->may_capture ? cg_ops(stream->context)->graph.capture_id(stream->queue) : 0;
}

cgrt_error *cg_stream_check_context(const cgrt_stream *stream, const cgrt_context *context);
cgrt_error *cg_stream_refuse_capture(cgrt_stream *stream, const char *action);
cgrt_error *cg_stream_synchronize(cgrt_stream *stream);

uint64_t cg_timeline_mark_extra(cgrt_stream *stream);

// A number that `reached` passes once the work queued so far has ended. Works outside `enter`.
static inline uint64_t cg_timeline_mark(cgrt_stream *stream)
{
    return stream->is_extra ? cg_timeline_mark_extra(stream) : ++stream->marks;
}

// Brings `reached` up to date without waiting. The second puts nothing into the stream.
void cg_timeline_poll(cgrt_stream *stream);
void cg_timeline_peek(cgrt_stream *stream);

// With the stream's lock held. Returns whether an event now covers every mark.
bool cg_timeline_fence(cgrt_stream *stream);

// Sets `may_capture`, after covering the work so far, since from then on only events can be asked.
void cg_timeline_expose(cgrt_stream *stream);

// Both cover every mark so far, and return false if a capture or a fault prevents that.
bool cg_timeline_wait(cgrt_stream *stream);
bool cg_timeline_join(cgrt_stream *waiter, cgrt_stream *stream);

// The native stream is out of reach, and its work has ended.
static inline bool cg_timeline_is_over(const cgrt_stream *stream)
{
    return !stream->attached && stream->reached >= stream->marks;
}

void cg_timeline_advance(cgrt_stream *stream, uint64_t mark);

// Covers all the stream's work with a last event, and never touches the native stream again.
void cg_timeline_detach(cgrt_stream *stream);

#endif
