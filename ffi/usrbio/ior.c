// Rings. `iorh` adds indices and batches to a cgrt_ring.
#include "layer.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NONE = -1, AT_ONCE = 64 };

typedef struct entry {
    const void *userdata;
    int next_free;
    // The errno that it completes with whatever the ring says, or 0.
    int failure;
} entry;

typedef struct ring_state {
    cgrt_ring *ring;
    int capacity;
    bool writes;
    pthread_mutex_t lock;
    // Queued, but not started.
    int held;
    // With a timeout, a thread starts a short batch when it is due.
    int timeout_ms;
    struct timespec due;
    pthread_cond_t batch_begun;
    pthread_t timer;
    pid_t timer_process;
    bool stopping;
    // Indices are reused in the order that they were freed.
    int first_free;
    int last_free;
    entry entries[];
} ring_state;

size_t hf3fs_ior_size(int entries)
{
    return entries > 0 ? sizeof(ring_state) + (size_t)entries * sizeof(entry) : 0;
}

static ring_state *state_in(const struct hf3fs_ior *ior)
{
    return ior ? ior->iorh : NULL;
}

static void free_index(ring_state *state, int index)
{
    state->entries[index].next_free = NONE;
    *(state->first_free == NONE ? &state->first_free
                                : &state->entries[state->last_free].next_free) = index;
    state->last_free = index;
}

// With the lock held. After a failure the requests stay held, for the next submission.
static int start_held(ring_state *state)
{
    TRY(result_of(cgrt_ring_submit(state->ring)));
    state->held = 0;
    return 0;
}

static void set_due(ring_state *state)
{
    clock_gettime(CLOCK_MONOTONIC, &state->due);
    long long nanoseconds = state->due.tv_nsec + state->timeout_ms * 1000000LL;
    state->due.tv_sec += nanoseconds / 1000000000;
    state->due.tv_nsec = nanoseconds % 1000000000;
}

static void *start_late_batches(void *argument)
{
    ring_state *state = argument;
    pthread_mutex_lock(&state->lock);
    while (!state->stopping) {
        const struct timespec due = state->due;
        if (!state->held)
            pthread_cond_wait(&state->batch_begun, &state->lock);
        else if (pthread_cond_timedwait(&state->batch_begun, &state->lock, &due) == ETIMEDOUT &&
                 memcmp(&due, &state->due, sizeof due) == 0 && start_held(state))
            set_due(state);
    }
    pthread_mutex_unlock(&state->lock);
    return NULL;
}

static int start_timer(ring_state *state, int timeout_ms)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&state->batch_begun, &monotonic);
    pthread_condattr_destroy(&monotonic);
    state->timeout_ms = timeout_ms;
    // Signals are the application's to handle.
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int status = pthread_create(&state->timer, NULL, start_late_batches, state);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    state->timer_process = status ? 0 : getpid();
    return status ? -ENOMEM : 0;
}

static void free_state(ring_state *state)
{
    // A forked child has no such thread.
    if (state->timer_process == getpid()) {
        pthread_mutex_lock(&state->lock);
        state->stopping = true;
        pthread_cond_signal(&state->batch_begun);
        pthread_mutex_unlock(&state->lock);
        pthread_join(state->timer, NULL);
        pthread_cond_destroy(&state->batch_begun);
    }
    // This also starts the writes that were awaiting their batch.
    cgrt_ring_destroy(state->ring);
    pthread_mutex_destroy(&state->lock);
    free(state);
}

static int create(struct hf3fs_ior *ior, struct hf3fs_ior made, const char *mount_point,
                  int entries, int numa)
{
    if (!ior || !mount_point || !*mount_point || entries < 1 || made.io_depth > entries ||
        made.timeout < 0)
        return -EINVAL;
    cgrt_context *context = NULL;
    cgrt_ring *ring = NULL;
    cgrt_ring_config config;
    cgrt_ring_config_init(&config, sizeof config);
    config.entries = (uint64_t)entries;
    TRY(check_mount_point(mount_point));
    TRY(context_on(HOST, &context));
    TRY(result_of(cgrt_ring_create(context, &config, &ring)));
    ring_state *state = malloc(hf3fs_ior_size(entries));
    if (!state) {
        cgrt_ring_destroy(ring);
        return -ENOMEM;
    }
    *state = (ring_state){
        .ring = ring, .capacity = entries, .writes = !made.for_read, .first_free = NONE};
    pthread_mutex_init(&state->lock, NULL);
    for (int index = 0; index < entries; index++)
        free_index(state, index);
    if (made.io_depth < 0 && made.timeout > 0 && start_timer(state, made.timeout)) {
        free_state(state);
        return -ENOMEM;
    }
    made.iorh = state;
    made.iov.numa = numa;
    memcpy(made.mount_point, mount_point, strlen(mount_point));
    *ior = made;
    return 0;
}

int hf3fs_iorcreate(struct hf3fs_ior *ior, const char *mount_point, int entries, bool for_read,
                    int io_depth, int numa)
{
    return hf3fs_iorcreate3(ior, mount_point, entries, for_read, io_depth, 0, 0, numa);
}

int hf3fs_iorcreate2(struct hf3fs_ior *ior, const char *mount_point, int entries, bool for_read,
                     int io_depth, int priority, int numa)
{
    return hf3fs_iorcreate3(ior, mount_point, entries, for_read, io_depth, priority, 0, numa);
}

int hf3fs_iorcreate3(struct hf3fs_ior *ior, const char *mount_point, int entries, bool for_read,
                     int io_depth, int priority, int timeout, int numa)
{
    const struct hf3fs_ior made = {
        .for_read = for_read, .io_depth = io_depth, .priority = priority, .timeout = timeout};
    return create(ior, made, mount_point, entries, numa);
}

int hf3fs_iorcreate4(struct hf3fs_ior *ior, const char *mount_point, int entries, bool for_read,
                     int io_depth, int timeout, int numa, uint64_t flags)
{
    const struct hf3fs_ior made = {
        .for_read = for_read, .io_depth = io_depth, .timeout = timeout, .flags = flags};
    return create(ior, made, mount_point, entries, numa);
}

void hf3fs_iordestroy(struct hf3fs_ior *ior)
{
    ring_state *state = state_in(ior);
    if (!state)
        return;
    free_state(state);
    *ior = (struct hf3fs_ior){0};
}

int hf3fs_io_entries(const struct hf3fs_ior *ior)
{
    return state_in(ior) ? state_in(ior)->capacity : -EINVAL;
}

static int queue(const struct hf3fs_ior *ior, file_request *request, int fd, const void *userdata)
{
    ring_state *state = ior->iorh;
    int index = state->first_free;
    request->ring = index == NONE ? NULL : state->ring;
    request->user_data = (uint64_t)index;
    TRY(queue_on_file(fd, request));
    entry *own = &state->entries[index];
    own->userdata = userdata;
    own->failure = request->failure;
    state->first_free = own->next_free;
    if (++state->held >= llabs(ior->io_depth))
        start_held(state);
    if (state->held == 1 && state->timeout_ms) {
        set_due(state);
        pthread_cond_signal(&state->batch_begun);
    }
    return index;
}

int hf3fs_prep_io(const struct hf3fs_ior *ior, const struct hf3fs_iov *iov, bool read, void *ptr,
                  int fd, size_t off, uint64_t len, const void *userdata)
{
    ring_state *state = state_in(ior);
    if (!state || !iov || !iov->iovh || read != ior->for_read || !len)
        return -EINVAL;
    // The iov may be less than the whole of an opened buffer.
    uint64_t offset = (uintptr_t)ptr - (uintptr_t)iov->base;
    if (offset > iov->size || len > iov->size - offset)
        return -EINVAL;
    bool crosses_blocks = iov->block_size && offset % iov->block_size + len > iov->block_size;
    file_request request = {.buffer = iov->iovh,
                            .buffer_offset = offset,
                            .file_offset = off,
                            .bytes = len,
                            .read = read,
                            .forbid_holes = ior->flags & HF3FS_IOR_FORBID_READ_HOLES,
                            .failure = crosses_blocks ? EINVAL : 0};
    pthread_mutex_lock(&state->lock);
    int result = queue(ior, &request, fd, userdata);
    pthread_mutex_unlock(&state->lock);
    return result;
}

int hf3fs_submit_ios(const struct hf3fs_ior *ior)
{
    ring_state *state = state_in(ior);
    if (!state)
        return -EINVAL;
    pthread_mutex_lock(&state->lock);
    bool awaits_more = state->held < ior->io_depth || state->timeout_ms;
    int result = awaits_more ? 0 : start_held(state);
    pthread_mutex_unlock(&state->lock);
    return result;
}

static uint64_t microseconds_until(const struct timespec *when)
{
    struct timespec now;
    if (!when)
        return CGRT_NO_TIMEOUT;
    clock_gettime(CLOCK_REALTIME, &now);
    double left = ((double)when->tv_sec - (double)now.tv_sec) * 1e6 +
                  ((double)when->tv_nsec - (double)now.tv_nsec) / 1e3;
    if (left <= 0)
        return 0;
    return left < 1e18 ? (uint64_t)left + 1 : CGRT_NO_TIMEOUT;
}

static struct hf3fs_cqe collect(ring_state *state, const cgrt_completion *done)
{
    int index = (int)done->user_data;
    pthread_mutex_lock(&state->lock);
    const entry own = state->entries[index];
    free_index(state, index);
    pthread_mutex_unlock(&state->lock);
    int error_number = own.failure ? own.failure : done->error_number;
    return (struct hf3fs_cqe){index, 0, error_number ? -error_number : (int64_t)done->bytes,
                              own.userdata};
}

static int least(int a, int b)
{
    return a < b ? a : b;
}

int hf3fs_wait_for_ios(const struct hf3fs_ior *ior, struct hf3fs_cqe *cqes, int cqec,
                       int min_results, const struct timespec *abs_timeout)
{
    ring_state *state = state_in(ior);
    if (!state || !cqes || cqec < 1)
        return -EINVAL;
    int wanted = least(min_results, cqec);
    // More than the ring holds can come only if entries are freed for other threads meanwhile.
    int step = wanted > state->capacity ? 1 : AT_ONCE;
    int total = 0;
    for (bool more = true; more && total < cqec;) {
        cgrt_completion done[AT_ONCE];
        uint64_t count = 0;
        int most = least(cqec - total, AT_ONCE);
        int fewest = total < wanted ? least(wanted - total, step) : 0;
        TRY(result_of(cgrt_ring_wait(state->ring, (uint64_t)fewest, (uint64_t)most,
                                     microseconds_until(abs_timeout), sizeof *done, done, &count)));
        for (uint64_t i = 0; i < count; i++)
            cqes[total++] = collect(state, &done[i]);
        more = (int)count == most || ((int)count >= fewest && total < wanted);
    }
    return total;
}
