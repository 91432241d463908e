/* Fusion: output[b][o] = sum over experts m of softmax_m(gates[m][o]) x[b][m] . W[m][.][o]. */
#ifndef CGRT_FUSION_H
#define CGRT_FUSION_H

#include <cgrt/base.h>

CGRT_BEGIN_DECLS

/* The rules for every kernel are in similarity.h. Padding is never read. */

/**
 * Weights with the gates folded in. Any threads may run it, on any stream of its context.
 * The caller orders an update against runs and updates on other streams.
 */
typedef struct cgrt_fusion cgrt_fusion;

typedef struct cgrt_fusion_desc {
    uint64_t struct_size;
    uint64_t batch;
    /** At least 1. */
    uint64_t expert_count;
    /** Each expert's size: CGRT_MAX_DIM at most in all. Host memory, read during the call. */
    const uint64_t *expert_dims;
    /** 1 to CGRT_MAX_DIM. */
    uint64_t output_dim;
    /** `max_dim` of an input [batch][experts][max_dim]. CGRT_AUTO: [batch][sum of dims]. */
    uint64_t input_expert_stride;
    /** `rows` of weights [experts][rows][output_dim]. CGRT_AUTO: [sum of dims][output_dim]. */
    uint64_t weight_expert_stride;
    uint64_t input_ld;
    uint64_t gate_ld;
    uint64_t weight_ld;
    uint64_t output_ld;
    /** CGRT_DTYPE_F32. */
    cgrt_dtype dtype;
    /** None are defined: 0. */
    uint32_t flags;
} cgrt_fusion_desc;

/** Fills in the defaults. `size` is `sizeof *desc`. The counts start at 0, for you to set. */
CGRT_API void cgrt_fusion_desc_init(cgrt_fusion_desc *desc, uint64_t size);

/**
 * Fuses `input` into `output`, [batch][output_dim]. `gates` is [expert_count][output_dim]; the
 * descriptor's strides give the shapes of `input` and `weights`.
 *
 * It applies the gates on every call. If they and the weights stay the same, a handle is faster.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_fusion_compute(cgrt_stream *stream,
                                                       const cgrt_fusion_desc *desc,
                                                       const void *input, const void *gates,
                                                       const void *weights, void *output);

/**
 * Makes a handle with its own copy of `gates` and `weights`, folded together.
 *
 * It waits for that, so the arrays may go when it returns, and it is refused during graph capture.
 * Fails with CGRT_ERROR_OUT_OF_MEMORY if two copies of the weights, or three on a GPU, do not fit.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_fusion_create(cgrt_stream *stream,
                                                      const cgrt_fusion_desc *desc,
                                                      const void *gates, const void *weights,
                                                      cgrt_fusion **fusion);

/**
 * Replaces the gates, the weights or both, in stream order; NULL keeps the present ones. `desc`
 * must match the handle, as in cgrt_fusion_run().
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_fusion_update(cgrt_fusion *fusion, cgrt_stream *stream,
                                                      const cgrt_fusion_desc *desc,
                                                      const void *gates, const void *weights);

/**
 * cgrt_fusion_compute() with the handle's gates and weights. Fails with CGRT_ERROR_INVALID_ARGUMENT
 * unless `desc` gives the handle's experts and `output_dim`.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_fusion_run(cgrt_fusion *fusion, cgrt_stream *stream,
                                                   const cgrt_fusion_desc *desc, const void *input,
                                                   void *output);

/** Safe while runs are queued or captured: the memory stays until they are done. */
CGRT_API void cgrt_fusion_destroy(cgrt_fusion *fusion);

CGRT_END_DECLS

#endif
