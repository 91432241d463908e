// The thread that finishes an index's upkeep when its writes have stopped. It exists only while
// there is some, and leaves the work to the writers for as long as they keep coming.
#ifndef CG_INDEX_CARETAKER_H
#define CG_INDEX_CARETAKER_H

#include "core/system.h"

#include <cgrt/index.h>

typedef struct cg_caretaker {
    pthread_mutex_t lock;
    pthread_cond_t told_to_stop;
    bool stopping;
    // The time before which it does nothing.
    uint64_t rests_until;
    // These are changed only in a writer's turn.
    bool on_duty;
    bool joinable;
    pthread_t thread;
} cg_caretaker;

void cg_caretaker_init(cg_caretaker *caretaker);

// At the end of a write, in its turn.
void cg_caretaker_note_write(cgrt_index *index, bool left_work);

// In a turn: puts it on duty, unless it is.
void cg_caretaker_call(cgrt_index *index);

// No write may be running.
void cg_caretaker_stop(cg_caretaker *caretaker);

#endif
