/*
 * Rings: queued reads and writes between buffers and files. rdma.h adds other machines. All calls
 * are thread-safe.
 */
#ifndef CGRT_RING_H
#define CGRT_RING_H

#include <cgrt/buffer.h>

CGRT_BEGIN_DECLS

/** An open file, for any threads and any rings. */
typedef struct cgrt_file cgrt_file;

typedef uint32_t cgrt_file_flags;
/**
 * Use O_DIRECT wherever the file system and the alignment (4096 bytes) allow it, and for device
 * buffers GPUDirect Storage where the machine has it.
 */
#define CGRT_FILE_DIRECT 1

/**
 * Takes a duplicate of the descriptor of a regular file or a seekable device; the caller keeps its
 * own. As with any close(), destroying the handle drops the process's fcntl() locks on the file.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_file_wrap(int32_t descriptor, cgrt_file_flags flags,
                                                  cgrt_file **file);

/** Drops the caller's reference. Requests that are queued or in flight keep the file open. */
CGRT_API void cgrt_file_destroy(cgrt_file *file);

/**
 * Any threads may share one, and it takes the buffers of any context. Its requests run side by
 * side, in no order, and on no stream: see cgrt_buffer_sync().
 */
typedef struct cgrt_ring cgrt_ring;

#define CGRT_RING_MAX_ENTRIES 1048576
#define CGRT_NO_TIMEOUT 0x7FFFFFFFFFFFFFFF

typedef struct cgrt_ring_config {
    uint64_t struct_size;
    /** How many requests it holds, from being queued until they are collected: 256 by default. */
    uint64_t entries;
} cgrt_ring_config;

/** Fills `config`, a struct of `size` bytes, with the defaults. */
CGRT_API void cgrt_ring_config_init(cgrt_ring_config *config, uint64_t size);

/** Makes a ring of 1 to CGRT_RING_MAX_ENTRIES entries; `config` may be NULL for the defaults. */
CGRT_API CGRT_MUST_USE cgrt_error *
cgrt_ring_create(cgrt_context *context, const cgrt_ring_config *config, cgrt_ring **ring);

/**
 * Waits for the requests that were submitted, and for writes that were only queued, which it
 * starts. Reads that were only queued do not run. Only a collected completion tells that a write
 * succeeded.
 */
CGRT_API void cgrt_ring_destroy(cgrt_ring *ring);

/**
 * Queues a read of `bytes` from the file into the buffer. Its completion carries `user_data`.
 *
 * A range that leaves the buffer is refused, and a full ring gives CGRT_ERROR_WOULD_BLOCK. Errors
 * of the read itself come in the completion.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_ring_read(cgrt_ring *ring, cgrt_buffer *buffer,
                                                  uint64_t buffer_offset, cgrt_file *file,
                                                  uint64_t file_offset, uint64_t bytes,
                                                  uint64_t user_data);

/** The same for a write to the file. A file that was opened with O_APPEND is refused. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_ring_write(cgrt_ring *ring, cgrt_buffer *buffer,
                                                   uint64_t buffer_offset, cgrt_file *file,
                                                   uint64_t file_offset, uint64_t bytes,
                                                   uint64_t user_data);

/**
 * Starts everything that is queued, and does not wait. If no thread can be started it fails, and
 * the requests stay queued.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_ring_submit(cgrt_ring *ring);

/** How a request's bytes travelled: all that applied to any of them. */
typedef uint32_t cgrt_route;
#define CGRT_ROUTE_PAGE_CACHE 1
/** O_DIRECT. */
#define CGRT_ROUTE_DIRECT 2
/** Through pinned blocks in this process. */
#define CGRT_ROUTE_STAGED 4
/** By UCX's own put or get, straight to or from the peer's region. */
#define CGRT_ROUTE_RDMA 8
/** By messages, which a thread of the peer copies to or from its region. */
#define CGRT_ROUTE_PEER_STAGED 16
/** By cuFile, which stages the bytes itself unless the machine has CGRT_DIRECT_STORAGE. */
#define CGRT_ROUTE_CUFILE 32

typedef struct cgrt_completion {
    uint64_t user_data;
    /** Moved from the range's start, with no gap. Fewer than asked: end of file, or an error. */
    uint64_t bytes;
    /** 0, or the `errno` that stopped it. The rest of its destination is then unspecified. */
    int32_t error_number;
    cgrt_route route;
} cgrt_completion;

/**
 * Collects up to `max_count` completions, `stride` bytes apart: `sizeof *completions`.
 *
 * Waits until there are `min_count`. When the time runs out first, that is no error: `count` gets
 * as many as there are. It submits nothing.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_ring_wait(cgrt_ring *ring, uint64_t min_count,
                                                  uint64_t max_count, uint64_t timeout_us,
                                                  uint64_t stride, cgrt_completion *completions,
                                                  uint64_t *count);

/** A way to reach device memory with no copy through the host's. */
typedef uint32_t cgrt_direct_path;
/** GPUDirect Storage, between a disk and the device. A file system may still refuse it. */
#define CGRT_DIRECT_STORAGE 0
/** GPUDirect RDMA, between a network card and the device. UCX must be built with CUDA too. */
#define CGRT_DIRECT_RDMA 1
/** cgrt_buffer_export_dmabuf(), for other drivers. */
#define CGRT_DIRECT_DMABUF 2
/** Sharing a device buffer by descriptor, so that it outlives the process that made it. */
#define CGRT_DIRECT_SHARING 3
#define CGRT_DIRECT_PATH_COUNT 4

/**
 * Returns NULL if the context's machine has `path`, or else an error that says what it lacks. The
 * last two are found by trying them on a buffer of 2 MiB. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_direct_path_check(cgrt_context *context,
                                                          cgrt_direct_path path);

CGRT_END_DECLS

#endif
