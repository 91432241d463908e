/*
 * GPU kernels of your own, launched like the library's: a launch keeps to its stream's partition,
 * counts for the power states, obeys Throttled, and can be captured in a graph.
 */
#ifndef CGRT_KERNEL_H
#define CGRT_KERNEL_H

#include <cgrt/base.h>

CGRT_BEGIN_DECLS

#define CGRT_KERNEL_MAX_ARGUMENTS 256

/** One `__global__` function. Any threads may launch it at once. */
typedef struct cgrt_kernel cgrt_kernel;

/**
 * Loads the function `name` from the `bytes` at `image`, which are copied. They are PTX, with or
 * without a final NUL, or a cubin or a fatbin. Each handle has its own `__device__` variables.
 *
 * Refuses an image that is cut short, does not compile or is for another GPU, and a name that it
 * lacks. Fails with CGRT_ERROR_UNSUPPORTED on the CPU backend.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_kernel_create(cgrt_context *context, const void *image,
                                                      uint64_t bytes, const char *name,
                                                      cgrt_kernel **kernel);

/** Does not wait. The code stays loaded for the launches that are queued, and for graphs. */
CGRT_API void cgrt_kernel_destroy(cgrt_kernel *kernel);

/** In place of an argument's size: the argument is an array. */
#define CGRT_ARGUMENT_ARRAY 0

typedef struct cgrt_launch_desc {
    uint64_t struct_size;
    /** Blocks along x, y and z; 1 each by default. */
    uint64_t blocks[3];
    /** Threads of a block along x, y and z; 1 each by default. */
    uint64_t threads[3];
    /** Dynamic shared memory for each block, up to all that the device has. */
    uint64_t shared_bytes;
    uint64_t argument_count;
    /** For each parameter, the address of a value to copy, or of an array, which may be NULL. */
    const void *const *arguments;
    /** For each parameter, the size of its value in bytes, or CGRT_ARGUMENT_ARRAY. */
    const uint64_t *argument_sizes;
} cgrt_launch_desc;

/** Fills in the defaults. `size` is `sizeof *desc`. */
CGRT_API void cgrt_launch_desc_init(cgrt_launch_desc *desc, uint64_t size);

/**
 * Queues the kernel. The descriptor and the values are read before the call returns.
 *
 * Refuses a number or a size of arguments that is not the kernel's, an array that the device
 * cannot reach, and blocks, threads or shared memory that do not fit. It cannot tell whether the
 * kernel stays within its arrays.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_kernel_launch(cgrt_kernel *kernel, cgrt_stream *stream,
                                                      const cgrt_launch_desc *desc);

CGRT_END_DECLS

#endif
