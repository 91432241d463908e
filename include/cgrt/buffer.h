/*
 * Buffers: host or device memory that other processes open by id, and that a ring can fill. All
 * calls are thread-safe.
 */
#ifndef CGRT_BUFFER_H
#define CGRT_BUFFER_H

#include <cgrt/context.h>
#include <cgrt/memory.h>

CGRT_BEGIN_DECLS

/**
 * Any threads may share one. Sharing reaches the processes of the same user in the same network
 * namespace, and the library orders nothing between them.
 */
typedef struct cgrt_buffer cgrt_buffer;

#define CGRT_BUFFER_ID_BYTES 16
#define CGRT_BUFFER_TOKEN_BYTES 64
#define CGRT_ANY_NODE (-1)

typedef uint32_t cgrt_buffer_flags;
/** Nobody can open it by id, even after cgrt_buffer_get_id(). A token still works. */
#define CGRT_BUFFER_UNLISTED 1

typedef struct cgrt_buffer_config {
    uint64_t struct_size;
    /** At least 1; it has no default. */
    uint64_t size;
    /**
     * CGRT_BUFFER_ID_BYTES that no live buffer of this user has, by which it can be opened at once.
     * NULL gives random ones: see cgrt_buffer_get_id().
     */
    const uint8_t *id;
    /** CGRT_MEMORY_DEVICE by default. */
    cgrt_memory_kind kind;
    /** For host and pinned memory: the NUMA node to prefer. CGRT_ANY_NODE by default. */
    int32_t numa_node;
    /**
     * For device and managed memory on the CPU backend, which gives host memory instead. AUTO does
     * as the context did when it fell back, and is silent if the CPU was asked for.
     */
    cgrt_fallback fallback;
    cgrt_buffer_flags flags;
} cgrt_buffer_config;

/** Fills `config`, a struct of `size` bytes, with the defaults. */
CGRT_API void cgrt_buffer_config_init(cgrt_buffer_config *config, uint64_t size);

/**
 * Allocates a buffer, zeroed and aligned to 256 bytes or more.
 *
 * Fails with CGRT_ERROR_OUT_OF_MEMORY once the context has reclaimed what it can, and with native
 * code EEXIST if another buffer has the id.
 */
CGRT_API CGRT_MUST_USE cgrt_error *
cgrt_buffer_create(cgrt_context *context, const cgrt_buffer_config *config, cgrt_buffer **buffer);

/**
 * Takes the caller's memory, of any kind, by the config's `size`, `id` and `flags`.
 *
 * The memory must outlive the buffer, its I/O and, if it is from `cudaMalloc`, its use by other
 * processes. Only that, and a part of another buffer of this context, can be shared. A live
 * buffer's memory may be wrapped under that buffer's own id.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_buffer_wrap(cgrt_context *context,
                                                    const cgrt_buffer_config *config, void *pointer,
                                                    cgrt_buffer **buffer);

/**
 * Maps the buffer that has this id, with no copy. Memory from cgrt_buffer_create() then outlives
 * its maker. Device memory needs a context on the same GPU, which cgrt_buffer_inspect() names.
 *
 * An id that nobody lists fails at once, with native code ENOENT. A maker that is stopped gives
 * CGRT_ERROR_TIMEOUT after 5 seconds.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_buffer_open(cgrt_context *context, const uint8_t *id,
                                                    cgrt_buffer **buffer);

/**
 * Unlinks the buffer and drops the caller's reference. Rings and regions keep the memory as long as
 * they use it, and before it is freed the context's streams are waited for.
 */
CGRT_API void cgrt_buffer_destroy(cgrt_buffer *buffer);

/** Withdraws the id and the token that this handle has given out. Those who opened it keep it. */
CGRT_API void cgrt_buffer_unlink(cgrt_buffer *buffer);

/**
 * Writes the CGRT_BUFFER_ID_BYTES that another process opens it by. Until the first call, no other
 * process can see or open it by a random id. Fails with CGRT_ERROR_UNSUPPORTED, and the reason, for
 * memory that cannot be shared.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_buffer_get_id(const cgrt_buffer *buffer, uint8_t *id);

typedef struct cgrt_buffer_info {
    uint64_t struct_size;
    void *address;
    uint64_t size;
    /** Where it really is: always CGRT_MEMORY_HOST on the CPU backend. */
    cgrt_memory_kind kind;
    cgrt_vendor vendor;
    /** The GPU's ordinal in this process, or -1. */
    int32_t device;
    /** CGRT_ANY_NODE unless one was asked for and the system allows placement. */
    int32_t numa_node;
} cgrt_buffer_info;

/** Zeroes `info`, a struct of `size` bytes, and sets its `struct_size`. */
CGRT_API void cgrt_buffer_info_init(cgrt_buffer_info *info, uint64_t size);

/** Fills in `info`, which cgrt_buffer_info_init() has prepared, with where the buffer is. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_buffer_get_info(const cgrt_buffer *buffer,
                                                        cgrt_buffer_info *info);

/** Describes the buffer that has this id, without mapping it: `address` is NULL. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_buffer_inspect(const uint8_t *id, cgrt_buffer_info *info);

typedef uint32_t cgrt_sync_direction;
/** Waits for the work that uses the buffer, so that I/O or another process can have it. */
#define CGRT_SYNC_BEFORE_IO 0
/** Makes what finished I/O has written visible to later kernels. It waits for no stream. */
#define CGRT_SYNC_AFTER_IO 1

/**
 * Hands the buffer from kernels to I/O, or back, as `direction` says.
 *
 * `stream` is the one whose work uses the buffer, and only it is waited for. NULL waits for the
 * whole device, if its kernels can reach the buffer.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_buffer_sync(cgrt_buffer *buffer, cgrt_stream *stream,
                                                    cgrt_sync_direction direction);

/**
 * Writes CGRT_BUFFER_TOKEN_BYTES that can be sent to another process as they are. The token works
 * until this handle is unlinked or destroyed; an export after an unlink gives a new one.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_buffer_export(cgrt_buffer *buffer, uint8_t *token);

/**
 * Maps the buffer behind a token of cgrt_buffer_export(). It fails as cgrt_buffer_open() does, and
 * refuses a damaged token.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_buffer_import(cgrt_context *context, const uint8_t *token,
                                                      cgrt_buffer **buffer);

/**
 * Gives a dma-buf of the whole pages around a device buffer, which starts `offset` bytes into it.
 * The caller closes `descriptor`. Fails with CGRT_ERROR_UNSUPPORTED for any other kind of memory.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_buffer_export_dmabuf(cgrt_buffer *buffer,
                                                             int32_t *descriptor, uint64_t *offset);

CGRT_END_DECLS

#endif
