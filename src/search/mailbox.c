#include "search/mailbox.h"

#include "memory/supply.h"
#include "search/searches.h"

// WSL2 limits pinned memory. A call that gets no block copies instead.
enum { MOST_BLOCKS = 32, LINE_BYTES = 128 };
#define BLOCK_BYTES CG_MIB

typedef struct cg_mail_block {
    struct cg_mail_block *next;
} cg_mail_block;

cg_mailbox cg_mailbox_open(cgrt_context *context)
{
    return (cg_mailbox){context->backend->shares_host_memory ? NULL : context, NULL, LINE_BYTES};
}

static cg_mail_block *take_block(cgrt_context *context)
{
    cg_searches *searches = context->searches;
    cg_lock_take(&searches->mail_lock);
    void *block = searches->idle_blocks;
    const bool makes_one = !block && searches->block_count < MOST_BLOCKS;
    if (block)
        searches->idle_blocks = searches->idle_blocks->next;
    // One that cannot be pinned counts too, so that calls soon stop trying.
    searches->block_count += makes_one;
    cg_lock_release(&searches->mail_lock);
    if (makes_one)
        cg_log_and_drop(
            cg_supply_region(context->backend, CGRT_MEMORY_PINNED, BLOCK_BYTES, &block));
    return block;
}

void *cg_mailbox_room(cg_mailbox *mailbox, uint64_t bytes)
{
    if (!mailbox->context || !cg_fits(mailbox->used, bytes, BLOCK_BYTES))
        return NULL;
    if (!mailbox->block && !(mailbox->block = take_block(mailbox->context))) {
        mailbox->context = NULL;
        return NULL;
    }
    void *room = (char *)mailbox->block + mailbox->used;
    mailbox->used += cg_round_up(bytes, LINE_BYTES);
    return room;
}

void cg_mailbox_close(cg_mailbox *mailbox)
{
    if (!mailbox->block)
        return;
    cg_searches *searches = mailbox->context->searches;
    cg_lock_take(&searches->mail_lock);
    mailbox->block->next = searches->idle_blocks;
    searches->idle_blocks = mailbox->block;
    cg_lock_release(&searches->mail_lock);
}

void cg_mail_close(cgrt_context *context)
{
    for (cg_mail_block *block = context->searches->idle_blocks, *next = NULL; block; block = next) {
        next = block->next;
        cg_supply_free_region(context->backend, CGRT_MEMORY_PINNED, block, BLOCK_BYTES);
    }
}
