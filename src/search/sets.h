// From lists of numbers in host memory to sets on the device.
#ifndef CG_SEARCH_SETS_H
#define CG_SEARCH_SETS_H

#include "compute/prepared.h"
#include "index/filter.h"

#include <cgrt/search.h>

struct cgrt_id_set {
    cg_prepared prepared;
    cg_set set;
    // With repeats.
    uint64_t count;
    // A short set keeps its ids too, rising, so that a search among them can read just their rows.
    bool is_short;
    uint64_t ids[];
};

cgrt_error *cg_check_list_length(const char *name, uint64_t count);

// Chooses the form of the set for a list. It has no cells yet.
cg_set cg_set_for(const cgrt_context *context, const uint64_t *list, uint64_t count);

// The same for a set that one search uses, where the time to make it counts most.
cg_set cg_brief_set_for(const cgrt_context *context, const uint64_t *list, uint64_t count);

// Enqueues what fills the cells, and has read the whole list when it returns.
cgrt_error *cg_set_fill(cg_kernel_call *call, cg_set set, const uint64_t *list, uint64_t count);

// Copies host memory to the device in stream order, and has read it all when it returns.
cgrt_error *cg_upload(cgrt_stream *stream, void *device, const void *host, uint64_t bytes);

#endif
