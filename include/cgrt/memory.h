/* Kinds of memory, and transfers between them. All calls are thread-safe. */
#ifndef CGRT_MEMORY_H
#define CGRT_MEMORY_H

#include <cgrt/device.h>

CGRT_BEGIN_DECLS

/** On the CPU backend every kind is ordinary RAM, reported under the kind that was asked for. */
typedef uint32_t cgrt_memory_kind;
/** Not memory that this process or its GPUs can read. */
#define CGRT_MEMORY_UNKNOWN 0
/** Pageable host memory, which GPU kernels cannot reach. */
#define CGRT_MEMORY_HOST 1
/** Page-locked host memory, mapped into the device. */
#define CGRT_MEMORY_PINNED 2
#define CGRT_MEMORY_DEVICE 3
#define CGRT_MEMORY_MANAGED 4

typedef struct cgrt_memory_info {
    uint64_t struct_size;
    /** What a kernel uses for this address; NULL if kernels cannot reach it. */
    void *device_pointer;
    /** The pool block, buffer or registered range around it; NULL and 0 for foreign memory. */
    void *base;
    uint64_t size;
    cgrt_memory_kind kind;
    cgrt_vendor vendor;
    /** A GPU's ordinal, or -1. */
    int32_t device;
    uint32_t reserved;
} cgrt_memory_info;

CGRT_API void cgrt_memory_info_init(cgrt_memory_info *info, uint64_t size);

/** Describes any address, whoever allocated it. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_memory_query(cgrt_context *context, const void *pointer,
                                                     cgrt_memory_info *info);

/**
 * Pins the caller's writable host memory and maps it into the device, until it is unregistered
 * or the context goes. It must stay allocated that long, and overlap nothing pinned or pooled.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_memory_register(cgrt_context *context, void *pointer,
                                                        uint64_t bytes);

/** Takes the start of a registered range. Work that uses the range must have finished. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_memory_unregister(cgrt_context *context, void *pointer);

/** Moves managed memory, in stream order, towards CGRT_MEMORY_DEVICE or CGRT_MEMORY_HOST. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_memory_prefetch(cgrt_stream *stream, const void *pointer,
                                                        uint64_t bytes,
                                                        cgrt_memory_kind destination);

/**
 * Copies between any two kinds of memory, in stream order, and returns when the copy is done.
 *
 * The ranges must not overlap. One that runs past the end of a pool block, buffer or registered
 * range is refused, and nothing is written.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_memory_copy(cgrt_stream *stream, void *destination,
                                                    const void *source, uint64_t bytes);

/**
 * The same without waiting: both ranges must stay alive, and the source unchanged, until the
 * stream has passed the copy.
 *
 * On a GPU, a copy from or to pageable memory needs the caller's help: it may block until the
 * stream reaches it, and is refused during graph capture.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_memory_copy_async(cgrt_stream *stream, void *destination,
                                                          const void *source, uint64_t bytes);

/* Fills follow the rules of copies. A 32-bit fill needs a destination aligned to 4 bytes. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_memory_fill(cgrt_stream *stream, void *destination,
                                                    uint8_t value, uint64_t bytes);
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_memory_fill_async(cgrt_stream *stream, void *destination,
                                                          uint8_t value, uint64_t bytes);
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_memory_fill32(cgrt_stream *stream, void *destination,
                                                      uint32_t value, uint64_t count);
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_memory_fill32_async(cgrt_stream *stream, void *destination,
                                                            uint32_t value, uint64_t count);

CGRT_END_DECLS

#endif
