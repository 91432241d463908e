// What all kernel calls share: checking their arrays, choosing a path, and scratch memory.
#ifndef CG_COMPUTE_KERNEL_CALL_H
#define CG_COMPUTE_KERNEL_CALL_H

#include "memory/memory.h"

enum { CG_MAX_SCRATCH_BLOCKS = 16, CG_MAX_ARRAYS = 8 };

// A caller's row-major array.
typedef struct cg_array {
    const char *name;
    const void *data;
    uint64_t rows;
    uint64_t columns;
    // CGRT_AUTO becomes `columns` once checked.
    uint64_t ld;
    // 0 for fp32.
    unsigned element_bytes;
    bool optional;
    bool written;
    // Pageable memory is accepted, and `pageable` then says that kernels cannot reach it.
    bool anywhere;
    bool pageable;
    // The caller says that it is whole and in host memory, so nobody is asked.
    bool vouched_for;
} cg_array;

typedef struct cg_kernel_call {
    cg_scratch scratch;
    cgrt_stream *stream;
    // The stream's own, or its hidden one while Throttled.
    cg_queue *queue;
    bool reported;
    const cg_backend_ops *ops;
    cgrt_kernel_path path;
    bool is_forced;
    struct {
        cgrt_pool *pool;
        void *block;
    } taken[CG_MAX_SCRATCH_BLOCKS];
    unsigned taken_count;
} cg_kernel_call;

// Enough for work that power states leave alone.
cg_kernel_call cg_kernel_call_on(cgrt_stream *stream, uint64_t batch);

// A kernel proper: reported to the power state, and throttled if that says so. Finish it whether or
// not starting succeeds; that frees all its scratch memory, and passes `error` on.
cgrt_error *cg_kernel_call_start(cg_kernel_call *call, cgrt_stream *stream, uint64_t batch);
cgrt_error *cg_kernel_call_finish(cg_kernel_call *call, cgrt_error *error);

// Orders `queue` after the stream, and the stream after `queue`: needed around anything that the
// call does on the stream itself.
cgrt_error *cg_kernel_call_fork(cg_kernel_call *call);
cgrt_error *cg_kernel_call_join(cg_kernel_call *call);

// Frees the scratch blocks taken since `taken_count` was `kept`, and passes `error` on.
cgrt_error *cg_scratch_release(cg_kernel_call *call, unsigned kept, cgrt_error *error);
cgrt_error *cg_scratch_floats(cg_kernel_call *call, uint64_t count, float **floats);

// Checks that each array is whole, aligned and reachable, and that no output overlaps another
// array. Its `data` becomes the address that kernels use.
cgrt_error *cg_check_arrays(cgrt_stream *stream, cg_array *arrays, unsigned count);

cgrt_error *cg_check_f32(cgrt_dtype dtype, uint32_t flags);
cgrt_error *cg_check_dim(const char *name, uint64_t dim);

static inline cg_operand cg_array_operand(const cg_array *array)
{
    return (cg_operand){.data = array->data, .rows = array->rows, .ld = array->ld};
}

static inline void *cg_array_output(const cg_array *array)
{
    return cg_pointer(cg_address(array->data));
}

// Lays parts out one after the other, each aligned: returns the next part's offset.
static inline uint64_t cg_place(uint64_t *total, uint64_t bytes)
{
    uint64_t offset = *total;
    *total += cg_round_up(bytes, CG_ALIGNMENT);
    return offset;
}

// So many rows of this length make one scratch block, in any path's format.
static inline uint64_t cg_rows_per_block(uint64_t length)
{
    uint64_t rows = CG_SCRATCH_BLOCK / (cg_round_up(length, 64) * sizeof(float));
    return cg_round_down(rows, rows >= 128 ? 128 : 8);
}

// A product of any size, cut into slabs that bound the scratch memory and each launch.
cgrt_error *cg_run_product(cg_kernel_call *call, const cg_product *job);

#endif
