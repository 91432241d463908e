#include "index/change_log.h"

#include <stdlib.h>

enum { BYTES_PER_ROW = 16, LEAST_BYTES = 64 * 1024 };

static uint64_t bytes_for(uint64_t count)
{
    return sizeof(cg_change) + count * sizeof(uint64_t);
}

void cg_change_log_init(cg_change_log *log, cg_ledger *ledger)
{
    log->ledger = ledger;
    pthread_mutex_init(&log->lock, NULL);
}

static void drop_oldest(cg_change_log *log)
{
    cg_change *change = log->oldest;
    log->oldest = change->newer;
    *(change->newer ? &change->newer->older : &log->newest) = NULL;
    log->whole_since = cg_max(log->whole_since, change->version);
    log->bytes -= bytes_for(change->count);
    log->ledger->host_bytes -= bytes_for(change->count);
    free(change);
}

void cg_change_log_close(cg_change_log *log)
{
    while (log->oldest)
        drop_oldest(log);
    pthread_mutex_destroy(&log->lock);
}

cg_change *cg_change_log_begin(cg_change_log *log, uint64_t count)
{
    cg_change *change = log->is_kept ? malloc(bytes_for(count)) : NULL;
    if (change)
        *change = (cg_change){0};
    return change;
}

void cg_change_log_end(cg_change_log *log, cg_change *change, uint64_t version, uint64_t rows)
{
    pthread_mutex_lock(&log->lock);
    if (change) {
        change->version = version;
        change->older = log->newest;
        *(log->newest ? &log->newest->newer : &log->oldest) = change;
        log->newest = change;
        log->bytes += bytes_for(change->count);
        log->ledger->host_bytes += bytes_for(change->count);
    } else {
        log->whole_since = version;
    }
    while (!log->readers && log->oldest && log->bytes > LEAST_BYTES + rows * BYTES_PER_ROW)
        drop_oldest(log);
    pthread_mutex_unlock(&log->lock);
}

bool cg_change_log_hold(cg_change_log *log, uint64_t since, const cg_change **newest)
{
    pthread_mutex_lock(&log->lock);
    bool is_whole = since >= log->whole_since;
    log->readers += is_whole;
    *newest = log->newest;
    pthread_mutex_unlock(&log->lock);
    return is_whole;
}

void cg_change_log_release(cg_change_log *log)
{
    pthread_mutex_lock(&log->lock);
    log->readers--;
    pthread_mutex_unlock(&log->lock);
}
