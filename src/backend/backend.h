// Everything that the layers above ask of a device. Arguments are checked before they get here.
// Unless noted, an operation runs between `enter` and `leave`.
#ifndef CG_BACKEND_BACKEND_H
#define CG_BACKEND_BACKEND_H

#include "core/workers.h"
#include "index_jobs.h"
#include "jobs.h"

#include <cgrt/context.h>
#include <cgrt/error.h>
#include <cgrt/memory.h>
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

// What `leave` puts back.
typedef struct cg_thread_state {
    void *context;
    int capture_mode;
    bool named;
} cg_thread_state;

// Memory for one kernel call, which the caller frees in stream order.
typedef struct cg_scratch {
    cgrt_error *(*take)(struct cg_scratch *scratch, uint64_t bytes, void **block);
    // The kernel must leave it zero again.
    cgrt_error *(*take_zeroed)(struct cg_scratch *scratch, uint64_t bytes, void **block);
} cg_scratch;

// No backend asks for more in one block, given at most CG_MAX_RIGHT_ROWS right rows and left rows
// of at most this size.
#define CG_SCRATCH_BLOCK ((uint64_t)120 << 20)
#define CG_MAX_RIGHT_ROWS ((uint64_t)1 << 21)

// Address ranges that are backed page by page. A failed map leaves nothing mapped.
typedef struct cg_page_ops {
    cgrt_error *(*reserve)(cg_backend *backend, uint64_t bytes, uint64_t *address);
    void (*release)(cg_backend *backend, uint64_t address, uint64_t bytes);
    cgrt_error *(*map)(cg_backend *backend, uint64_t address, uint64_t bytes);
    void (*unmap)(cg_backend *backend, uint64_t address, uint64_t bytes);
} cg_page_ops;

#define CG_PAGE_BYTES ((uint64_t)2 << 20)

extern const cg_page_ops cg_host_pages;
cgrt_error *cg_host_region_alloc(cg_backend *backend, cgrt_memory_kind kind, uint64_t bytes,
                                 void **region);
void cg_host_region_free(cg_backend *backend, cgrt_memory_kind kind, void *region, uint64_t bytes);

// The driver's stream-ordered pool. With a NULL queue, a block is usable, or unused, at once.
typedef struct cg_driver_pool_ops {
    cgrt_error *(*create)(cg_backend *backend, uint64_t max_size, uint64_t keep_bytes, void **pool);
    void (*destroy)(cg_backend *backend, void *pool);
    cgrt_error *(*alloc)(cg_backend *backend, void *pool, cg_queue *queue, uint64_t bytes,
                         void **block);
    cgrt_error *(*free)(cg_backend *backend, cg_queue *queue, void *block);
    cgrt_error *(*trim)(cg_backend *backend, void *pool, uint64_t keep_bytes);
    void (*reserved)(void *pool, uint64_t *now, uint64_t *peak);
} cg_driver_pool_ops;

#define CG_IPC_HANDLE_BYTES 64

// Device memory for other processes and other devices.
typedef struct cg_sharing_ops {
    // Both back reserved addresses with one allocation, which the page operations then unmap.
    cgrt_error *(*create)(cg_backend *backend, uint64_t address, uint64_t bytes, int *descriptor);
    cgrt_error *(*map)(cg_backend *backend, uint64_t address, uint64_t bytes, int descriptor);
    // The handle of the allocation around `pointer`; false if it has none.
    bool (*get_handle)(const void *pointer, uint8_t *handle, uint64_t *offset);
    cgrt_error *(*open_handle)(const uint8_t *handle, void **base);
    void (*close_handle)(void *base);
    cgrt_error *(*export_dmabuf)(cg_backend *backend, uint64_t address, uint64_t bytes,
                                 int *descriptor);
    // Never the same for two allocations, unlike their addresses. 0 for unknown memory.
    uint64_t (*allocation_id)(const void *pointer);
    cgrt_error *(*flush_remote_writes)(cg_backend *backend);
    // Whether a network card could reach this device's memory.
    cgrt_error *(*check_gpudirect)(cg_backend *backend);
} cg_sharing_ops;

typedef struct cg_backend_ops {
    // Outside `enter`.
    void (*close)(cg_backend *backend);
    // Makes the device current and relaxes the capture mode. `name` labels a profiler range.
    cgrt_error *(*enter)(cg_backend *backend, const char *name, cg_thread_state *saved);
    void (*leave)(cg_backend *backend, const cg_thread_state *saved);
    cgrt_error *(*check)(cg_backend *backend, bool wait);

    // NULL where the device cannot tell.
    cgrt_error *(*read_energy)(cg_backend *backend, double *watts, double *joules);

    // Disjoint ones. Each `sm_count` is what is wanted, or 0 for the rest, and becomes what was
    // granted. After a failure, the caller destroys those that were made.
    cgrt_error *(*partitions_create)(cg_backend *backend, cg_partition *partitions, unsigned count,
                                     bool from_end);
    void (*partition_destroy)(void *partition);

    // `level` is -1, 0 or 1; `partition` is NULL for the whole device.
    cgrt_error *(*queue_create)(cg_backend *backend, int32_t level, void *partition,
                                cg_queue **queue);
    cgrt_error *(*queue_borrow)(cg_backend *backend, void *native, cg_queue **queue);
    // Never touches a borrowed stream, which may be gone.
    void (*queue_destroy)(cg_queue *queue);
    // Unique for the life of the process, unlike a native handle. 0 if it cannot be known now.
    uint64_t (*queue_id)(cg_queue *queue);
    cgrt_error *(*queue_priority)(cg_queue *queue, int32_t *priority);
    cgrt_error *(*queue_synchronize)(cg_queue *queue, bool may_spin);
    cgrt_error *(*queue_query)(cg_queue *queue, bool *done);
    cgrt_error *(*queue_wait)(cg_queue *queue, void *event);
    cgrt_error *(*queue_callback)(cg_queue *queue, cgrt_stream_callback callback, void *data);
    // 0 unless a graph is being captured. Works outside `enter`.
    uint64_t (*capture_id)(cg_queue *queue);
    // Calls `released`, on any thread, once the graph being captured can no longer run, or on
    // failure.
    cgrt_error *(*capture_watch)(cg_queue *queue, void (*released)(void *data), void *data);

    cgrt_error *(*capture_begin)(cg_queue *queue);
    cgrt_error *(*capture_end)(cg_queue *queue, void **graph);
    cgrt_error *(*graph_launch)(void *graph, cg_queue *queue);
    void (*graph_destroy)(void *graph);

    cgrt_error *(*event_create)(cg_backend *backend, bool timing, void **event);
    void (*event_destroy)(void *event);
    cgrt_error *(*event_record)(void *event, cg_queue *queue);
    cgrt_error *(*event_query)(void *event, bool *done);
    cgrt_error *(*event_synchronize)(void *event);
    cgrt_error *(*event_elapsed)(void *start, void *end, double *milliseconds);

    cgrt_error *(*region_alloc)(cg_backend *backend, cgrt_memory_kind kind, uint64_t bytes,
                                void **region);
    void (*region_free)(cg_backend *backend, cgrt_memory_kind kind, void *region, uint64_t bytes);
    // Done on return, and on no stream of the caller's.
    cgrt_error *(*zero)(cg_backend *backend, void *memory, uint64_t bytes);
    // Kind HOST stands for any address that the device does not know. `base` and `size` are those
    // of the driver's allocation, if it tells.
    void (*pointer_query)(cg_backend *backend, const void *pointer, cgrt_memory_info *info);
    cgrt_error *(*host_register)(void *memory, uint64_t bytes);
    cgrt_error *(*host_unregister)(void *memory);
    cgrt_error *(*prefetch)(cg_queue *queue, const void *memory, uint64_t bytes, bool to_device);
    cgrt_error *(*copy)(cg_queue *queue, void *destination, const void *source, uint64_t bytes);
    // `bytes` is a multiple of 4 unless the pattern's four bytes are alike.
    cgrt_error *(*fill)(cg_queue *queue, void *destination, uint32_t pattern, uint64_t bytes);

    // The path for a batch when none is forced, and whether a forced one can run.
    cgrt_kernel_path (*choose_path)(cg_backend *backend, uint64_t batch);
    cgrt_error *(*check_path)(cg_backend *backend, cgrt_kernel_path path);
    // 0 if the path has no format of its own.
    uint64_t (*split_bytes)(cgrt_kernel_path path, uint64_t rows, uint64_t depth);
    cgrt_error *(*product)(cg_queue *queue, cgrt_kernel_path path, const cg_product *job,
                           cg_scratch *scratch);
    // Sets `taken` only if the path has a one-pass kernel for this shape.
    cgrt_error *(*recall)(cg_queue *queue, cgrt_kernel_path path, const cg_recall *job,
                          cg_scratch *scratch, bool *taken);
    cgrt_error *(*weigh)(cg_queue *queue, cgrt_kernel_path path, const cg_weigh *job);
    cgrt_error *(*summary)(cg_queue *queue, const cg_summary *job);
    cgrt_error *(*prepare)(cg_queue *queue, const cg_prepare *job);
    cgrt_error *(*copy_rows)(cg_queue *queue, const cg_copy_rows *job);
    cgrt_error *(*gather)(cg_queue *queue, const cg_gather *job);
    cgrt_error *(*gate)(cg_queue *queue, const cg_gate *job);
    cgrt_error *(*fold)(cg_queue *queue, const cg_fold *job);
    cgrt_error *(*index_rows)(cg_queue *queue, const cg_index_rows *job);
    cgrt_error *(*search)(cg_queue *queue, cgrt_kernel_path path, const cg_search *job);
    cgrt_error *(*gemm)(cg_queue *queue, const cg_gemm *job, cg_scratch *scratch);
    cgrt_error *(*softmax)(cg_queue *queue, const cg_softmax *job);
    cgrt_error *(*library_handle)(cg_queue *queue, cgrt_domain library, void **handle);
} cg_backend_ops;

struct cg_backend {
    const cg_backend_ops *ops;
    // Each is NULL where the device has none.
    const cg_page_ops *device_pages;
    const cg_driver_pool_ops *driver_pools;
    const cg_sharing_ops *sharing;
    // Whether `sharing` can create and map.
    bool exports_pages;
    cgrt_device_info device;
    // Kernels and copies take any host memory.
    bool shares_host_memory;
};

cgrt_error *cg_cpu_open(cg_workers *workers, cg_backend **backend);

// A build without CUDA has these too, and they say so.
cgrt_error *cg_cuda_device_count(int32_t *count);
cgrt_error *cg_cuda_device_info(int32_t ordinal, cgrt_device_info *info);
cgrt_error *cg_cuda_device_initialize(int32_t ordinal);
cgrt_error *cg_cuda_open(int32_t ordinal, cg_backend **backend);

#endif
