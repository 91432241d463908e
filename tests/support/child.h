// Another process for a test: this program again, with a socket between the two.
#ifndef CG_TESTS_SUPPORT_CHILD_H
#define CG_TESTS_SUPPORT_CHILD_H

#include "rig.h"

#include <sys/types.h>

typedef struct child {
    pid_t pid;
    int socket;
} child;

// It runs `role` on the rig's backend.
child child_start(const rig *r, const char *role);

// Closes the socket, and tells whether the child then exits with 0.
bool child_finish(child *other);
void child_kill(child *other);

// Returns once it has stopped.
void child_pause(const child *other);

// Call this first in main(). In a child, it runs `play` and exits, with 0 if that returns true.
void play_if_child(int count, char **words, bool (*play)(rig *r, const char *role, int socket));

// One message each. Hearing returns its size, which is 0 once the other side has gone.
void tell(int socket, const void *message, size_t size);
size_t hear(int socket, void *message, size_t size);

#endif
