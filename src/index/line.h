// Threads that take long turns, in the order of their arrival. Unlike at a lock, one that waits can
// do something else now and then without losing its place.
#ifndef CG_INDEX_LINE_H
#define CG_INDEX_LINE_H

#include "core/system.h"

typedef struct cg_ticket {
    struct cg_ticket *next;
    pthread_t thread;
    pthread_cond_t called;
} cg_ticket;

typedef struct cg_line {
    pthread_mutex_t lock;
    // Whose turn it is.
    cg_ticket *first;
} cg_line;

// Both return whether the thread has joined. The first refuses one that is in the line already.
bool cg_line_join(cg_line *line, cg_ticket *ticket);
bool cg_line_join_if_empty(cg_line *line, cg_ticket *ticket);

// Returns whether the turn has come.
bool cg_line_wait(cg_line *line, cg_ticket *ticket, uint64_t milliseconds);

// Ends the turn, or the wait for it.
void cg_line_leave(cg_line *line, cg_ticket *ticket);

#endif
