// Pinned memory that one call and its kernels both use in place. For a few queries and their hits,
// a copy to or from the device would take as long as the search.
#ifndef CG_SEARCH_MAILBOX_H
#define CG_SEARCH_MAILBOX_H

#include "core/context.h"

// All zeros is one that never has room.
typedef struct cg_mailbox {
    cgrt_context *context;
    struct cg_mail_block *block;
    uint64_t used;
} cg_mailbox;

// Only a call that will wait for its kernels may open one.
cg_mailbox cg_mailbox_open(cgrt_context *context);

// NULL if there is none. The address is the same for the host and the device.
void *cg_mailbox_room(cg_mailbox *mailbox, uint64_t bytes);

// Once no kernel can be using it.
void cg_mailbox_close(cg_mailbox *mailbox);

// Frees the context's blocks.
void cg_mail_close(cgrt_context *context);

#endif
