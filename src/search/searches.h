// What a context keeps for its searches.
#ifndef CG_SEARCH_SEARCHES_H
#define CG_SEARCH_SEARCHES_H

#include "backend/call.h"
#include "search/turns.h"

typedef struct cg_searches {
    // Held only briefly.
    pthread_mutex_t lock;
    struct cg_lane *lanes;
    atomic_uint spinning_callers;
    cg_turns turns;

    cg_lock mail_lock;
    struct cg_mail_block *idle_blocks;
    unsigned block_count;
} cg_searches;

cgrt_error *cg_searches_open(cgrt_context *context);
void cg_searches_close(cgrt_context *context);

#endif
