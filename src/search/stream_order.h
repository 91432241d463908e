// A search that runs on a hidden stream must still seem to follow what its caller's stream holds.
// Asking a GPU whether that is idle takes a tenth of a small search, so it is asked while the
// kernels run. Until then the results are held back.
#ifndef CG_SEARCH_STREAM_ORDER_H
#define CG_SEARCH_STREAM_ORDER_H

#include "search/outputs.h"

enum { CG_MOST_HELD_QUERIES = 8, CG_MOST_HELD_K = 128 };

typedef struct cg_stream_order {
    cgrt_stream *stream;
    bool was_asked;
    bool was_idle;
    // The outputs that the search writes, and their arrays.
    cg_outputs held;
    uint64_t arrays[CG_MAX_OUTPUTS][CG_MOST_HELD_QUERIES * CG_MOST_HELD_K];
} cg_stream_order;

bool cg_stream_is_idle(cgrt_stream *stream);

void cg_stream_order_hold(cg_stream_order *order, cgrt_stream *stream, const cg_outputs *outputs);

// For a moment when the caller's thread has nothing else to do. It asks once.
void cg_stream_order_ask(cg_stream_order *order);

// Waits for the stream if it was busy, and then writes the caller's arrays.
cgrt_error *cg_stream_order_release(cg_stream_order *order, const cg_outputs *outputs);

#endif
