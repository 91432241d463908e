// The ids that an index's latest writes touched, so that a file can be brought up to date. It holds
// no rows, and forgets its oldest writes once it is large beside the index.
#ifndef CG_INDEX_CHANGE_LOG_H
#define CG_INDEX_CHANGE_LOG_H

#include "index/area.h"

typedef struct cg_change {
    struct cg_change *older;
    struct cg_change *newer;
    uint64_t version;
    uint32_t count;
    // False if the write only set attributes, or removed its rows.
    bool has_vectors;
    uint64_t ids[];
} cg_change;

typedef struct cg_change_log {
    cg_ledger *ledger;
    atomic_bool is_kept;
    // Held only briefly. While there are readers, changes are added but none is dropped.
    pthread_mutex_t lock;
    uint64_t readers;
    cg_change *oldest;
    cg_change *newest;
    uint64_t bytes;
    // It has every write after this version.
    uint64_t whole_since;
} cg_change_log;

void cg_change_log_init(cg_change_log *log, cg_ledger *ledger);
void cg_change_log_close(cg_change_log *log);

// For the writer, right before its commit, so neither can fail. The first gives an empty change
// with room for so many ids, or NULL. The second takes that, or else notes the gap.
cg_change *cg_change_log_begin(cg_change_log *log, uint64_t count);
void cg_change_log_end(cg_change_log *log, cg_change *change, uint64_t version, uint64_t rows);

// Whether it has every write after that version. If so, it gives the newest change, and keeps them
// all until it is released.
bool cg_change_log_hold(cg_change_log *log, uint64_t since, const cg_change **newest);
void cg_change_log_release(cg_change_log *log);

#endif
