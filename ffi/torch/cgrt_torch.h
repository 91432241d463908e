/*
 * Allocator hooks for PyTorch and CuPy, on one best-fit pool for each GPU.
 *
 * A pool starts empty. Its limit is CGRT_TORCH_MAX_SIZE bytes, else the whole card. Neither client
 * checks for NULL, so a failed allocation prints its reason to standard error and returns NULL:
 * the client then fails at the tensor's first use. Every function is thread-safe.
 */
#ifndef CGRT_TORCH_H
#define CGRT_TORCH_H

#include <cgrt/pool.h>
#include <stddef.h>

CGRT_BEGIN_DECLS

/* For `torch.cuda.memory.CUDAPluggableAllocator`. A stream must live until the process exits. */
CGRT_API void *cgrt_torch_alloc(size_t bytes, int device, void *stream);
CGRT_API void cgrt_torch_free(void *block, size_t bytes, int device, void *stream);

/** PyTorch calls it only once it is registered by `set_record_stream_fn`. */
CGRT_API void cgrt_torch_record_stream(void *block, void *stream);

/*
 * For `cupy.cuda.CFunctionAllocator`, which passes no stream. Reuse is ordered against the default
 * stream and all blocking ones; synchronise a non-blocking stream before dropping its arrays.
 */
CGRT_API void *cgrt_cupy_malloc(void *unused, size_t bytes, int device);
CGRT_API void cgrt_cupy_free(void *unused, void *block, int device);

/** The GPU's pool, for statistics and trimming; NULL if it cannot be made. Do not destroy it. */
CGRT_API cgrt_pool *cgrt_torch_get_pool(int device);

CGRT_END_DECLS

#endif
