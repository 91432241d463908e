// A call's work is queued in slices of about one cost, so that no launch is long, and so that a
// progress hook can stop the call soon.
#ifndef CG_SEARCH_SLICES_H
#define CG_SEARCH_SLICES_H

#include "compute/kernel_call.h"

#include <cgrt/index.h>
#include <math.h>

typedef struct cg_slices {
    cgrt_progress_hook hook;
    void *user_data;
    uint64_t total;
    // How many of those are done once all that is queued has run.
    uint64_t done_when_idle;

    uint64_t told;
    uint64_t ended;
    double work_in_slice;
    // Slices take turns with them. The count is that at the end of the one before the last.
    void *events[2];
    uint64_t done_at_event;
} cg_slices;

// In multiply-adds: at most some tenths of a second on a slow card or processor.
double cg_slice_work(const cgrt_context *context);

// Call it before queueing so much work. If a slice is full, this waits for the one before, so that
// the device still has work, and tells the hook.
cgrt_error *cg_slices_admit(cg_slices *slices, cg_kernel_call *call, double work);

// Makes what is queued a full slice, whatever its work.
static inline void cg_slices_cut(cg_slices *slices)
{
    slices->work_in_slice = INFINITY;
}

// Tells the hook that at least so many are done.
cgrt_error *cg_slices_tell(cg_slices *slices, uint64_t done);

void cg_slices_close(cg_slices *slices, const cgrt_context *context);

#endif
