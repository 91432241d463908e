#include "search/searches.h"

#include "search/mailbox.h"
#include "search/shared_scans.h"

#include <stdlib.h>

cgrt_error *cg_searches_open(cgrt_context *context)
{
    context->searches = calloc(1, sizeof *context->searches);
    if (!context->searches)
        return cg_error_no_host_memory();
    // A round's callers all come back at once, and one that slept on the lock would be late.
    pthread_mutexattr_t spins_first;
    pthread_mutexattr_init(&spins_first);
#ifdef __GLIBC__
    pthread_mutexattr_settype(&spins_first, PTHREAD_MUTEX_ADAPTIVE_NP);
#endif
    pthread_mutex_init(&context->searches->lock, &spins_first);
    pthread_mutexattr_destroy(&spins_first);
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
