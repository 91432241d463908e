#include "compute/kernel_call.h"

#include "stream/power.h"

cgrt_error *cg_kernel_call_fork(cg_kernel_call *call)
{
    return call->queue == call->stream->queue ? NULL
                                              : cg_queue_wait_for(call->queue, call->stream->queue);
}

cgrt_error *cg_kernel_call_join(cg_kernel_call *call)
{
    if (call->queue == call->stream->queue ||
        !cg_log_and_drop(cg_queue_wait_for(call->stream->queue, call->queue)))
        return NULL;
    // The order must hold even when no event can be had.
    return call->ops->queue.synchronize(call->queue, true);
}

static cgrt_error *take_from(cg_kernel_call *call, cgrt_pool *pool, uint64_t bytes, void **block)
{
    if (call->taken_count == CG_MAX_SCRATCH_BLOCKS)
        return cg_error(CGRT_ERROR_UNKNOWN, "a kernel took more than %d scratch blocks",
                        CG_MAX_SCRATCH_BLOCKS);
    CG_TRY(cg_pool_alloc(pool, call->stream, bytes, block));
    call->taken[call->taken_count].pool = pool;
    call->taken[call->taken_count++].block = *block;
    // The pool may have made the stream wait for the block's last user.
    return cg_kernel_call_fork(call);
}

static cgrt_error *take(cg_scratch *scratch, uint64_t bytes, void **block)
{
    cg_kernel_call *call = (cg_kernel_call *)scratch;
    return take_from(call, call->stream->context->memory->scratch, bytes, block);
}

static cgrt_error *take_zeroed(cg_scratch *scratch, uint64_t bytes, void **block)
{
    cg_kernel_call *call = (cg_kernel_call *)scratch;
    return take_from(call, call->stream->context->memory->zeroed, bytes, block);
}

static cgrt_kernel_path path_for(cgrt_context *context, uint64_t batch)
{
    return context->forced_path != CGRT_KERNEL_PATH_AUTO
               ? context->forced_path
               : cg_ops(context)->kernel.choose_path(context->backend, batch);
}

cgrt_error *cgrt_context_get_kernel_path(cgrt_context *context, uint64_t batch,
                                         cgrt_kernel_path *path)
{
    CG_REQUIRE(context);
    CG_REQUIRE(path);
    *path = path_for(context, batch);
    return NULL;
}

cg_kernel_call cg_kernel_call_on(cgrt_stream *stream, uint64_t batch)
{
    return (cg_kernel_call){.scratch = {take, take_zeroed},
                            .stream = stream,
                            .queue = stream->queue,
                            .ops = cg_ops(stream->context),
                            .path = path_for(stream->context, batch),
                            .is_forced = stream->context->forced_path != CGRT_KERNEL_PATH_AUTO};
}

cgrt_error *cg_kernel_call_start(cg_kernel_call *call, cgrt_stream *stream, uint64_t batch)
{
    *call = cg_kernel_call_on(stream, batch);
    call->reported = !cg_stream_capture(stream);
    if (!call->reported)
        return NULL;
    cg_power_launching(stream->context);
    cg_queue *hidden = NULL;
    if (cgrt_power_get_state(stream->context) == CGRT_POWER_THROTTLED)
        CG_TRY(cg_throttle_queue(stream, &hidden));
    call->queue = hidden ? hidden : call->queue;
    return cg_kernel_call_fork(call);
}

cgrt_error *cg_kernel_call_finish(cg_kernel_call *call, cgrt_error *error)
{
    error = call->taken_count ? cg_scratch_release(call, 0, error)
                              : cg_first_error(error, cg_kernel_call_join(call));
    if (call->reported)
        cg_power_launched(call->stream);
    return error;
}

cgrt_error *cg_scratch_release(cg_kernel_call *call, unsigned kept, cgrt_error *error)
{
    if (call->taken_count > kept)
        error = cg_first_error(error, cg_kernel_call_join(call));
    for (; call->taken_count > kept; call->taken_count--)
        error = cg_first_error(error,
                               cg_pool_free(call->taken[call->taken_count - 1].pool, call->stream,
                                            call->taken[call->taken_count - 1].block));
    return error;
}

cgrt_error *cg_scratch_floats(cg_kernel_call *call, uint64_t count, float **floats)
{
    void *block = NULL;
    CG_TRY(take(&call->scratch, count * sizeof(float), &block));
    *floats = block;
    return NULL;
}

cgrt_error *cg_run_product(cg_kernel_call *call, const cg_product *job)
{
    // A split operand is within the limits already.
    uint64_t left_slab = job->left.split ? job->left.rows : cg_rows_per_block(job->depth);
    const uint64_t longest = cg_min(CG_LAUNCH_BYTES / sizeof(float),
                                    CG_LAUNCH_TERMS / cg_min(left_slab, job->left.rows));
    const uint64_t right_slab = cg_min(cg_round_down(longest / job->depth, 128), CG_MAX_RIGHT_ROWS);
    for (uint64_t i = 0; i < job->left.rows; i += left_slab) {
        cg_product rows = cg_product_rows(job, i, left_slab);
        rows.may_change_path = !call->is_forced;
        for (uint64_t j = 0; j < job->right.rows; j += right_slab) {
            const cg_product slab = cg_product_columns(&rows, j, right_slab);
            unsigned kept = call->taken_count;
            CG_TRY(cg_scratch_release(
                call, kept,
                call->ops->kernel.product(call->queue, call->path, &slab, &call->scratch)));
        }
    }
    return NULL;
}
