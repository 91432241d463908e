// The memory of a kernel handle. Its pool knows which streams and graphs use it, so a handle can be
// destroyed at any time.
#ifndef CG_COMPUTE_PREPARED_H
#define CG_COMPUTE_PREPARED_H

#include "compute/kernel_call.h"

// The first member of a handle.
typedef struct cg_prepared {
    cgrt_context *context;
    char *memory;
} cg_prepared;

// Rows that are stored start on 16 bytes, so that every path reads them at full speed.
static inline uint64_t cg_stored_ld(uint64_t columns)
{
    return cg_round_up(columns, 4);
}

// Allocates a zeroed handle of `handle_size` bytes with `bytes` of device memory.
cgrt_error *cg_prepared_create(cgrt_stream *stream, size_t handle_size, uint64_t bytes,
                               void **handle);

// Waits for the work that fills the handle in, and destroys it if that or `error` failed.
cgrt_error *cg_prepared_finish(cg_prepared *prepared, cgrt_stream *stream, cgrt_error *error);

// Checks that the stream may use the handle, and notes that it does.
cgrt_error *cg_prepared_use(cg_prepared *prepared, cgrt_stream *stream);

void cg_prepared_destroy(cg_prepared *prepared);

// Copies an array to `destination`, with rows cg_stored_ld apart, and describes the copy.
cgrt_error *cg_store_rows(cgrt_stream *stream, const cg_array *source, void *destination,
                          cg_operand *stored);

#endif
