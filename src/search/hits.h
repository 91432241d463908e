// Lists of hits in host memory, which grow as batches of queries end.
#ifndef CG_SEARCH_HITS_H
#define CG_SEARCH_HITS_H

#include "core/error.h"

#include <cgrt/search.h>

struct cgrt_hits {
    uint64_t query_count;
    uint64_t *limits;
    uint64_t *ids;
    float *scores;
    uint64_t *query_ids;
    // The room in `ids` and `scores`.
    uint64_t capacity;
};

// All limits are 0 at first.
cgrt_error *cg_hits_create(uint64_t query_count, cgrt_hits **hits);

// A result may fill half of the host's memory. With more, the system would sooner kill the process
// than refuse it memory.
uint64_t cg_most_hits(void);
bool cg_hits_fit(double count);
cgrt_error *cg_hits_check_room(uint64_t count);

// Makes room for `count` hits in all.
cgrt_error *cg_hits_reserve(cgrt_hits *hits, uint64_t count);

// Hands the hits to the caller, or destroys them if there is an error, which it passes on.
cgrt_error *cg_hits_finish(cgrt_hits *hits, cgrt_error *error, cgrt_hits **out);

CG_NONNULL_RESULT cgrt_error *cg_error_too_many_hits(uint64_t count);

#endif
