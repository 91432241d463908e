// What the library asks of the operating system.
#ifndef CG_CORE_SYSTEM_H
#define CG_CORE_SYSTEM_H

#include <cgrt/base.h>
#include <pthread.h>
#include <stdatomic.h>

// The thread blocks all signals, which are the application's to handle.
cgrt_error *cg_thread_start(const char *name, void *(*body)(void *), void *argument,
                            pthread_t *thread);

// Where /proc and /sys are. Tests point it at a mock container.
extern const char *cg_system_root;

// These three follow the process's cgroup, and read a few files each time.
unsigned cg_usable_processors(void);
uint64_t cg_host_memory_bytes(void);
// Counts the page cache as free.
uint64_t cg_host_free_bytes(void);

// The whole machine's.
uint64_t cg_installed_memory_bytes(void);

// What `ulimit -v` allows, or UINT64_MAX.
uint64_t cg_address_limit(void);
uint64_t cg_host_page_bytes(void);

// Unguessable, and at most 256.
cgrt_error *cg_random_bytes(void *bytes, unsigned count);

// A new number each time, which nobody outside the process can foresee. With cg_mix(key ^ seed) as
// its hash, a table cannot be given keys that were chosen to collide.
uint64_t cg_random_seed(void);

// Does nothing with -1.
void cg_close(int descriptor);

// Opens a descriptor's file again with other status flags, which a duplicate would share with the
// original. Gives -1 if that is refused.
int cg_reopen(int descriptor, int status_flags);

// A time of cg_monotonic_ns, or the end of that clock if `count` units go past it.
uint64_t cg_deadline_after(uint64_t count, uint64_t unit_ns);

// The wait returns false once the deadline has passed, and needs a condition made by the first.
void cg_timed_cond_init(pthread_cond_t *condition);
bool cg_timed_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline);

// Asks the kernel, so a bad address is an answer rather than a fault.
bool cg_host_readable(const void *pointer);

// Whether every page of the range is mapped, and both ends are readable.
bool cg_host_range_mapped(const void *pointer, uint64_t bytes);

// At exit the CUDA runtime is torn down under any thread that is still using it. So the library's
// threads use it only between a hold, which fails once `cg_exiting` is set, and a release. Exit
// handlers run last first, so watching must begin after the runtime has started.
extern atomic_bool cg_exiting;
void cg_watch_exit(void);
bool cg_exit_hold(void);
void cg_exit_release(void);

// Rises in each forked child once cg_watch_forks has been called.
extern atomic_uint cg_fork_depth;
void cg_watch_forks(void);

#endif
