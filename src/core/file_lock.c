// A lock is an flock on the file itself, opened for writing as NFS requires. While there is no
// file, an empty one beside it stands in. Either may be replaced or removed before the flock is
// granted, so a lock counts only if the name still leads to it afterwards.
#include "core/file_lock.h"

#include "core/checksum.h"
#include "core/error.h"
#include "core/system.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { FIRST_PAUSE_US = 200, LONGEST_PAUSE_US = 10000 };

struct cgrt_file_lock {
    cg_file_place place;
    char stand_in[24];
    // What is locked, or -1.
    int descriptor;
    bool holds_stand_in;
    // It lasts while the caller has it, or a writer has its turn.
    bool has_owner;
    bool has_writer;
    cgrt_file_lock *next;
};

// For the list and all that is in it. Nobody waits for a file while holding it.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t released;
static cgrt_file_lock *locks;

static void enter(void)
{
    pthread_mutex_lock(&mutex);
}

static void leave(void)
{
    pthread_mutex_unlock(&mutex);
}

// A child's copies of the descriptors would keep the locks after the parent's death.
static void forget_in_child(void)
{
    for (; locks; locks = locks->next) {
        cg_close(locks->descriptor);
        locks->descriptor = -1;
    }
    cg_timed_cond_init(&released);
    leave();
}

static void set_up(void)
{
    cg_timed_cond_init(&released);
    pthread_atfork(enter, leave, forget_in_child);
}

static bool is_named(const cgrt_file_lock *lock, const char *name)
{
    struct stat held;
    struct stat named;
    return fstat(lock->descriptor, &held) == 0 &&
           fstatat(lock->place.folder, name, &named, 0) == 0 && cg_is_same_inode(&held, &named);
}

static bool guards_place(const cgrt_file_lock *lock)
{
    struct stat status;
    if (lock->holds_stand_in)
        return is_named(lock, lock->stand_in) && !cg_file_place_status(&lock->place, &status);
    return is_named(lock, cg_file_place_name(&lock->place));
}

static void let_go(cgrt_file_lock *lock)
{
    if (lock->descriptor < 0)
        return;
    if (lock->holds_stand_in && is_named(lock, lock->stand_in))
        unlinkat(lock->place.folder, lock->stand_in, 0);
    flock(lock->descriptor, LOCK_UN);
    close(lock->descriptor);
    lock->descriptor = -1;
}

static int open_to_lock(cgrt_file_lock *lock)
{
    const int folder = lock->place.folder;
    const int flags = O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
    int descriptor = openat(folder, cg_file_place_name(&lock->place), O_WRONLY | flags);
    lock->holds_stand_in = descriptor < 0 && errno == ENOENT;
    if (!lock->holds_stand_in)
        return descriptor;
    descriptor = openat(folder, lock->stand_in, O_WRONLY | O_CREAT | O_NOFOLLOW | flags, 0666);
    if (descriptor >= 0 || errno != EACCES)
        return descriptor;
    // Another user may have made it.
    descriptor = openat(folder, lock->stand_in, O_RDONLY | O_NOFOLLOW | flags);
    errno = EACCES;
    return descriptor;
}

static cgrt_error *try_to_hold(cgrt_file_lock *lock, bool needs_lock, bool *has_turn)
{
    *has_turn = lock->descriptor >= 0 && guards_place(lock);
    if (*has_turn)
        return NULL;
    let_go(lock);
    CG_TRY(cg_file_place_check_writable(&lock->place));
    if ((lock->descriptor = open_to_lock(lock)) < 0)
        return cg_error_errno(errno, "%s", lock->place.path);
    int number = flock(lock->descriptor, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    // A stand-in that somebody else holds is theirs to remove.
    lock->holds_stand_in &= number != EWOULDBLOCK && number != EINTR;
    *has_turn = !number && guards_place(lock);
    if (!*has_turn)
        let_go(lock);
    if (!number || number == EWOULDBLOCK || number == EINTR)
        return NULL;
    *has_turn = !needs_lock;
    return needs_lock ? cg_error_errno(number,
                                       "%s cannot be locked, so another writer's changes could be "
                                       "lost; keep it on a file system that has flock",
                                       lock->place.path)
                      : NULL;
}

static cgrt_file_lock *find_idle(const cg_file_place *place)
{
    for (cgrt_file_lock *each = locks; each; each = each->next)
        if (!each->has_writer && cg_is_same_folder(&each->place.folder_id, &place->folder_id) &&
            strcmp(cg_file_place_name(&each->place), cg_file_place_name(place)) == 0)
            return each;
    return NULL;
}

// If somebody else has the turn, it leaves `taken` alone, and pauses. A release in this process
// ends the pause early.
static cgrt_error *try_to_take(cgrt_file_lock *own, bool needs_lock, uint64_t pause_us,
                               cgrt_file_lock **taken)
{
    enter();
    cgrt_file_lock *idle = own->has_writer ? find_idle(&own->place) : NULL;
    bool has_turn = false;
    cgrt_error *error = try_to_hold(idle ? idle : own, needs_lock, &has_turn);
    if (has_turn && idle) {
        idle->has_writer = true;
        *taken = idle;
    } else if (has_turn) {
        own->next = locks;
        *taken = locks = own;
    } else if (!error) {
        cg_timed_wait(&released, &mutex, cg_deadline_after(pause_us, 1000));
    }
    leave();
    return error;
}

static void discard(cgrt_file_lock *lock)
{
    cg_file_place_close(&lock->place);
    free(lock);
}

// It polls, so that the wait can be cancelled, and a writer sees a lock that this process gains.
static cgrt_error *take(const cg_file_place *place, const cg_turn_request *request, bool to_write,
                        cgrt_file_lock **lock)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    cgrt_file_lock *own = malloc(sizeof *own);
    if (!own)
        return cg_error_no_host_memory();
    *own =
        (cgrt_file_lock){*place, .descriptor = -1, .has_owner = !to_write, .has_writer = to_write};
    const char *name = cg_file_place_name(place);
    snprintf(own->stand_in, sizeof own->stand_in, ".cgrt-lock-%08x",
             cg_crc32(0, name, strlen(name)));
    cgrt_error *error = NULL;
    cgrt_file_lock *taken = place->folder < 0 ? own : NULL;
    if (!taken && (own->place.folder = fcntl(place->folder, F_DUPFD_CLOEXEC, 0)) < 0)
        error = cg_error_errno(errno, "%s", place->path);
    for (uint64_t pause = FIRST_PAUSE_US; !error && !taken; pause += pause / 2) {
        pause = cg_min(pause, LONGEST_PAUSE_US);
        error = try_to_take(own, request->needs_lock, pause, &taken);
        if (!error && !taken && request->waiting &&
            !request->waiting(request->total, request->total, request->user_data))
            error = cg_error(CGRT_ERROR_CANCELLED, "stopped while waiting for the lock on %s",
                             place->path);
    }
    if (taken != own)
        discard(own);
    if (!error)
        *lock = taken;
    return error;
}

static void release(cgrt_file_lock *lock, bool *claim)
{
    enter();
    *claim = false;
    bool is_over = !lock->has_owner && !lock->has_writer;
    if (is_over) {
        let_go(lock);
        for (cgrt_file_lock **link = &locks; *link; link = &(*link)->next)
            if (*link == lock) {
                *link = lock->next;
                break;
            }
    }
    pthread_cond_broadcast(&released);
    leave();
    if (is_over)
        discard(lock);
}

cgrt_error *cg_file_turn_begin(const cg_file_place *place, const cg_turn_request *request,
                               cgrt_file_lock **turn)
{
    return take(place, request, true, turn);
}

int cg_file_turn_rename(cgrt_file_lock *turn, const char *from, int descriptor)
{
    const int folder = turn->place.folder;
    enter();
    bool locks_file = turn->descriptor >= 0;
    int next = locks_file ? fcntl(descriptor, F_DUPFD_CLOEXEC, 0) : -1;
    int number = 0;
    if ((locks_file && (next < 0 || flock(next, LOCK_EX | LOCK_NB) != 0)) ||
        renameat(folder, from, folder, cg_file_place_name(&turn->place)) != 0) {
        number = errno;
        cg_close(next);
    } else {
        let_go(turn);
        turn->descriptor = next;
        turn->holds_stand_in = false;
    }
    leave();
    return number;
}

void cg_file_turn_end(cgrt_file_lock *turn)
{
    if (turn)
        release(turn, &turn->has_writer);
}

cgrt_error *cgrt_file_lock_create(const char *path, cgrt_progress_hook waiting, void *user_data,
                                  cgrt_file_lock **lock)
{
    CG_REQUIRE(path);
    CG_REQUIRE(lock);
    cg_file_place place;
    cgrt_error *error = cg_file_place_open(&place, path);
    if (!error)
        error =
            take(&place, &(cg_turn_request){waiting, user_data, .needs_lock = true}, false, lock);
    cg_file_place_close(&place);
    return cg_result_in(error, __func__);
}

void cgrt_file_lock_destroy(cgrt_file_lock *lock)
{
    if (lock)
        release(lock, &lock->has_owner);
}
