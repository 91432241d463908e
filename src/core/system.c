#include "core/system.h"

#include "core/cgroup.h"
#include "core/error.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

atomic_uint cg_fork_depth;

cgrt_error *cg_thread_start(const char *name, void *(*body)(void *), void *argument,
                            pthread_t *thread)
{
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    // Blocking these would turn a crash into a silent kill.
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int status = pthread_create(thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (status)
        return cg_error_native(CGRT_ERROR_OUT_OF_MEMORY, CGRT_DOMAIN_ERRNO, status,
                               "the system has no room for another thread");
    pthread_setname_np(*thread, name);
    return NULL;
}

atomic_bool cg_exiting;
static pthread_rwlock_t exit_lock = PTHREAD_RWLOCK_INITIALIZER;
static unsigned exit_lock_depth;

static void wait_for_holders(void)
{
    cg_exiting = true;
    if (exit_lock_depth != cg_fork_depth)
        return; // a forked child has the lock as some thread of its parent left it
    pthread_rwlock_wrlock(&exit_lock);
    pthread_rwlock_unlock(&exit_lock);
}

static void add_exit_handler(void)
{
    exit_lock_depth = cg_fork_depth;
    atexit(wait_for_holders);
}

void cg_watch_exit(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_exit_handler);
}

bool cg_exit_hold(void)
{
    pthread_rwlock_rdlock(&exit_lock);
    if (!cg_exiting)
        return true;
    cg_exit_release();
    return false;
}

void cg_exit_release(void)
{
    pthread_rwlock_unlock(&exit_lock);
}

const char *cg_system_root = "";

unsigned cg_usable_processors(void)
{
    cpu_set_t set;
    long count = sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set)
                                                             : sysconf(_SC_NPROCESSORS_ONLN);
    return (unsigned)cg_min(count > 0 ? (uint64_t)count : 1,
                            cg_cgroup_read(cg_system_root).processors);
}

uint64_t cg_installed_memory_bytes(void)
{
    return (uint64_t)sysconf(_SC_PHYS_PAGES) * cg_host_page_bytes();
}

uint64_t cg_host_memory_bytes(void)
{
    return cg_min(cg_installed_memory_bytes(), cg_cgroup_read(cg_system_root).memory_bytes);
}

uint64_t cg_host_free_bytes(void)
{
    uint64_t kib = cg_read_kernel_number(cg_system_root, "proc/meminfo", "MemAvailable:");
    return cg_min(cg_min(kib, cg_installed_memory_bytes() / CG_KIB) * CG_KIB,
                  cg_cgroup_read(cg_system_root).free_bytes);
}

uint64_t cg_address_limit(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) == 0 ? limit.rlim_cur : UINT64_MAX;
}

uint64_t cg_host_page_bytes(void)
{
    return (uint64_t)sysconf(_SC_PAGESIZE);
}

cgrt_error *cg_random_bytes(void *bytes, unsigned count)
{
    return getentropy(bytes, count) == 0 ? NULL : cg_error_errno(errno, "drawing a random id");
}

uint64_t cg_random_seed(void)
{
    static _Atomic uint64_t drawn;
    // The kernel gives every process 16 random bytes, so this needs no system call.
    uint64_t secret[2];
    memcpy(secret, cg_pointer(getauxval(AT_RANDOM)), sizeof secret);
    return cg_mix(cg_mix(secret[0] + drawn++) ^ secret[1]);
}

void cg_close(int descriptor)
{
    if (descriptor >= 0)
        close(descriptor);
}

int cg_reopen(int descriptor, int status_flags)
{
    char path[48];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return open(path, (status_flags & (O_ACCMODE | O_DIRECT | O_SYNC)) | O_CLOEXEC);
}

uint64_t cg_deadline_after(uint64_t count, uint64_t unit_ns)
{
    uint64_t now = cg_monotonic_ns();
    return now + cg_min(count, (INT64_MAX - now) / unit_ns) * unit_ns;
}

void cg_timed_cond_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool cg_timed_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline)
{
    const struct timespec until = {(time_t)(deadline / 1000000000), (long)(deadline % 1000000000)};
    return cg_monotonic_ns() < deadline && pthread_cond_timedwait(condition, lock, &until) == 0;
}

bool cg_host_readable(const void *pointer)
{
    // Requeueing no waiters only compares the word. Unlike mincore it sees through PROT_NONE,
    // and unlike process_vm_readv no sandbox forbids it.
    uint64_t word = cg_round_down(cg_address(pointer), sizeof(uint32_t));
    return pointer && (syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0L, word, 0) >= 0 ||
                       errno != EFAULT);
}

bool cg_host_range_mapped(const void *pointer, uint64_t bytes)
{
    uint64_t end = cg_address(pointer) + bytes;
    uint64_t start = cg_round_down(cg_address(pointer), cg_host_page_bytes());
    // The raw call, because sanitizers would take msync for a read of the whole range.
    return end > cg_address(pointer) && cg_host_readable(pointer) &&
           cg_host_readable(cg_pointer(end - 1)) &&
           syscall(SYS_msync, start, end - start, MS_ASYNC) == 0;
}

static void count_fork(void)
{
    atomic_fetch_add(&cg_fork_depth, 1);
}

static void install_fork_handler(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

void cg_watch_forks(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_fork_handler);
}
