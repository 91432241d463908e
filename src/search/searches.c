#include "search/searches.h"

#include "search/mailbox.h"
#include "search/shared_scans.h"

#include <stdlib.h>

cgrt_error *cg_searches_open(cgrt_context *context)
{
    context->searches = calloc(1, sizeof *context->searches);
    if (!context->searches)
        return cg_error_no_host_memory();
    pthread_mutex_init(&context->searches->lock, NULL);
    return NULL;
}

void cg_searches_close(cgrt_context *context)
{
    if (!context->searches)
        return;
    cg_lanes_close(context);
    cg_mail_close(context);
    pthread_mutex_destroy(&context->searches->lock);
    free(context->searches);
}
