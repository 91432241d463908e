#include "search/stream_order.h"

#include <string.h>

bool cg_stream_is_idle(cgrt_stream *stream)
{
    bool idle = false;
    return !cg_log_and_drop(cg_ops(stream->context)->queue.query(stream->queue, &idle)) && idle;
}

void cg_stream_order_hold(cg_stream_order *order, cgrt_stream *stream, const cg_outputs *outputs)
{
    order->stream = stream;
    order->was_asked = false;
    order->held = *outputs;
    for (unsigned i = 0; i < outputs->count; i++)
        order->held.arrays[i].data = outputs->arrays[i].data ? order->arrays[i] : NULL;
}

void cg_stream_order_ask(cg_stream_order *order)
{
    if (!order->was_asked)
        order->was_idle = cg_stream_is_idle(order->stream);
    order->was_asked = true;
}

cgrt_error *cg_stream_order_release(cg_stream_order *order, const cg_outputs *outputs)
{
    cg_stream_order_ask(order);
    if (!order->was_idle)
        CG_TRY(cg_stream_synchronize(order->stream));
    for (const cg_array *array = outputs->arrays; array < outputs->arrays + outputs->count; array++)
        if (array->data)
            memcpy(cg_array_output(array), order->arrays[array - outputs->arrays],
                   array->rows * array->columns * array->element_bytes);
    return NULL;
}
