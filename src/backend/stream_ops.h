// What a backend does for streams: queues, events, graphs and partitions.
#ifndef CG_BACKEND_STREAM_OPS_H
#define CG_BACKEND_STREAM_OPS_H

#include <cgrt/error.h>
#include <cgrt/stream.h>

typedef struct cg_backend cg_backend;

// A native stream. Each backend extends it.
typedef struct cg_queue {
    cg_backend *backend;
    void *native;
    // Only its own thread can name it.
    bool per_thread;
} cg_queue;

typedef struct cg_partition {
    void *native;
    uint64_t sm_count;
} cg_partition;

// Not part of a capture, but one in progress forbids touching the stream.
#define CG_CAPTURE_ELSEWHERE UINT64_MAX

typedef struct cg_partition_ops {
    // Disjoint ones. Each `sm_count` is what is wanted, or 0 for the rest, and becomes what was
    // granted. After a failure, the caller destroys those that were made.
    cgrt_error *(*create)(cg_backend *backend, cg_partition *partitions, unsigned count,
                          bool from_end);
    void (*destroy)(void *partition);
    // The SMs that keep about half the throughput of a load that is bound by memory. NULL where
    // the device cannot tell.
    uint64_t (*half_throughput_sms)(cg_backend *backend);
} cg_partition_ops;

typedef struct cg_queue_ops {
    // `level` is -1, 0 or 1; `partition` is NULL for the whole device.
    cgrt_error *(*create)(cg_backend *backend, int32_t level, void *partition, cg_queue **queue);
    cgrt_error *(*borrow)(cg_backend *backend, void *native, cg_queue **queue);
    // Never touches a borrowed stream, which may be gone.
    void (*destroy)(cg_queue *queue);
    // Unique for the life of the process, unlike a native handle. 0 if it cannot be known now.
    uint64_t (*id)(cg_queue *queue);
    cgrt_error *(*priority)(cg_queue *queue, int32_t *priority);
    cgrt_error *(*synchronize)(cg_queue *queue, bool may_spin);
    cgrt_error *(*query)(cg_queue *queue, bool *done);
    cgrt_error *(*wait)(cg_queue *queue, void *event);
    cgrt_error *(*callback)(cg_queue *queue, cgrt_stream_callback callback, void *data);
} cg_queue_ops;

typedef struct cg_graph_ops {
    // 0 unless a graph is being captured. Works outside `enter`.
    uint64_t (*capture_id)(cg_queue *queue);
    // Calls `released`, on any thread, once the graph being captured can no longer run, or on
    // failure.
    cgrt_error *(*capture_watch)(cg_queue *queue, void (*released)(void *data), void *data);

    cgrt_error *(*capture_begin)(cg_queue *queue);
    cgrt_error *(*capture_end)(cg_queue *queue, void **graph);
    cgrt_error *(*launch)(void *graph, cg_queue *queue);
    void (*destroy)(void *graph);
} cg_graph_ops;

typedef struct cg_event_ops {
    cgrt_error *(*create)(cg_backend *backend, bool timing, void **event);
    void (*destroy)(void *event);
    cgrt_error *(*record)(void *event, cg_queue *queue);
    cgrt_error *(*query)(void *event, bool *done);
    cgrt_error *(*synchronize)(void *event);
    cgrt_error *(*elapsed)(void *start, void *end, double *milliseconds);
} cg_event_ops;

#endif
