/*
 * Allocator hooks for PyTorch and CuPy, on one best-fit pool for each GPU, which its peers
 * can use too.
 *
 * A pool starts empty. Its limit is CGRT_TORCH_MAX_SIZE bytes, else the whole card. Every function
 * is thread-safe.
 */
#ifndef CGRT_TORCH_H
#define CGRT_TORCH_H

#include <cgrt/pool.h>
#include <stddef.h>

CGRT_BEGIN_DECLS

/**
 * The allocating function for `torch.cuda.memory.CUDAPluggableAllocator`: `bytes` on GPU `device`,
 * for work on the `cudaStream_t`, which must live until the process exits.
 *
 * PyTorch does not check for NULL, so a failure throws its out-of-memory error, as a C++ exception.
 * In a process without PyTorch, it prints the reason to standard error and returns NULL.
 */
CGRT_API void *cgrt_torch_alloc(size_t bytes, int device, void *stream);

/** The freeing function. The block is reused after the work now on `stream`; `bytes` is ignored. */
CGRT_API void cgrt_torch_free(void *block, size_t bytes, int device, void *stream);

/** Notes that `stream` uses the block too. Register it by `set_record_stream_fn`. */
CGRT_API void cgrt_torch_record_stream(void *block, void *stream);

/**
 * Waits for the streams that have allocated, and gives every pool's free memory back. Register it
 * by `set_reset_fn`, and `torch.cuda.empty_cache()` calls it.
 */
CGRT_API void cgrt_torch_empty_cache(void);

/** The `cudaStream_t`s that use a CuPy array. They need only live during the call. */
typedef struct cgrt_cupy_streams {
    /** CuPy's current stream. */
    void *current;
    /** For a free, the stream that was current when the block was taken. */
    void *taken_on;
} cgrt_cupy_streams;

/**
 * Takes `bytes` for CuPy. `streams` is a cgrt_cupy_streams, or NULL for the default stream. A
 * failure prints its reason to standard error and returns NULL.
 */
CGRT_API void *cgrt_cupy_malloc(void *streams, size_t bytes, int device);

/** Frees a block, which is reused after the work now on both `streams`. */
CGRT_API void cgrt_cupy_free(void *streams, void *block, int device);

/** The GPU's pool, for statistics and trimming; NULL if it cannot be made. Do not destroy it. */
CGRT_API cgrt_pool *cgrt_torch_get_pool(int device);

CGRT_END_DECLS

#endif
