// What the library asks of the operating system.
#ifndef CG_CORE_SYSTEM_H
#define CG_CORE_SYSTEM_H

#include <cgrt/base.h>
#include <pthread.h>
#include <stdatomic.h>

// The thread blocks all signals, which are the application's to handle.
cgrt_error *cg_thread_start(const char *name, void *(*body)(void *), void *argument,
                            pthread_t *thread);

unsigned cg_usable_processors(void);
uint64_t cg_host_memory_bytes(void);

// Asks the kernel, so a bad address is an answer rather than a fault.
bool cg_host_readable(const void *pointer);

// Whether every page of the range is mapped, and both ends are readable.
bool cg_host_range_mapped(const void *pointer, uint64_t bytes);

// Rises in each forked child once cg_watch_forks has been called.
extern atomic_uint cg_fork_depth;
void cg_watch_forks(void);

#endif
