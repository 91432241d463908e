// What a backend does for a program: a kernel of the caller's own.
#ifndef CG_BACKEND_PROGRAM_OPS_H
#define CG_BACKEND_PROGRAM_OPS_H

#include "backend/stream_ops.h"

#include <cgrt/kernel.h>

// What a launch must keep to. Each backend extends it.
typedef struct cg_program {
    uint64_t most_blocks[3];
    uint64_t most_threads[3];
    uint64_t most_threads_in_all;
    uint64_t most_shared_bytes;
    unsigned parameter_count;
    uint32_t parameter_sizes[CGRT_KERNEL_MAX_ARGUMENTS];
} cg_program;

// All NULL in a backend that runs none.
typedef struct cg_program_ops {
    cgrt_error *(*load)(cg_backend *backend, const void *image, uint64_t bytes, const char *name,
                        cg_program **program);
    // No stream or graph may still run it.
    void (*unload)(cg_program *program);
    // `values` points to each parameter's value, in place of the descriptor's arguments.
    cgrt_error *(*launch)(cg_queue *queue, const cg_program *program, const cgrt_launch_desc *desc,
                          void **values);
} cg_program_ops;

#endif
