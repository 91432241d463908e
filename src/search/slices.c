#include "search/slices.h"

#include "core/workers.h"
#include "index/transport.h"

double cg_slice_work(const cgrt_context *context)
{
    return context->backend->shares_host_memory ? 0x1p32 * cg_workers_width(context->workers)
                                                : 0x1p42;
}

cgrt_error *cg_slices_tell(cg_slices *slices, uint64_t done)
{
    slices->told = cg_max(slices->told, done);
    return cg_report(slices->hook, slices->user_data, slices->told, slices->total);
}

static cgrt_error *end_slice(cg_slices *slices, cg_kernel_call *call)
{
    void **event = &slices->events[slices->ended++ % 2];
    void *earlier = slices->events[slices->ended % 2];
    const uint64_t done = slices->done_at_event;
    if (!*event)
        CG_TRY(call->ops->event.create(call->queue->backend, false, event));
    CG_TRY(call->ops->event.record(*event, call->queue));
    slices->done_at_event = slices->done_when_idle;
    slices->work_in_slice = 0;
    if (earlier)
        CG_TRY(call->ops->event.synchronize(earlier));
    return cg_slices_tell(slices, done);
}

cgrt_error *cg_slices_admit(cg_slices *slices, cg_kernel_call *call, double work)
{
    // A capture runs nothing yet.
    if (slices->hook && call->reported &&
        slices->work_in_slice >= cg_slice_work(call->stream->context) / 2)
        CG_TRY(end_slice(slices, call));
    slices->work_in_slice += work;
    return NULL;
}

void cg_slices_close(cg_slices *slices, const cgrt_context *context)
{
    for (unsigned i = 0; i < CG_COUNT(slices->events) && slices->events[i]; i++)
        cg_ops(context)->event.destroy(slices->events[i]);
}
