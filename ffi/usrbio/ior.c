// Rings. `iorh` adds indices and batches to a cgrt_ring.
#include "layer.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { NONE = -1, AT_ONCE = 64 };

typedef struct entry {
    const void *userdata;
    int next_free;
    bool met_hole;
} entry;

typedef struct ring_state {
    cgrt_ring *ring;
    int capacity;
    pthread_mutex_t lock;
    // Queued, but not started.
    int held;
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

static int create(struct hf3fs_ior *ior, struct hf3fs_ior made, const char *mount_point,
                  int entries, int numa)
{
    if (!ior || entries < 1 || made.io_depth > entries ||
        made.flags > (HF3FS_IOR_ALLOW_READ_UNCOMMITTED | HF3FS_IOR_FORBID_READ_HOLES))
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
    *state = (ring_state){.ring = ring, .capacity = entries, .first_free = NONE};
    pthread_mutex_init(&state->lock, NULL);
    for (int index = 0; index < entries; index++)
        free_index(state, index);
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
    cgrt_ring_destroy(state->ring);
    pthread_mutex_destroy(&state->lock);
    free(state);
    *ior = (struct hf3fs_ior){0};
}

int hf3fs_io_entries(const struct hf3fs_ior *ior)
{
    return state_in(ior) ? state_in(ior)->capacity : -EINVAL;
}

// With the lock held. After a failure the requests stay held, for the next submission.
static int start_held(ring_state *state)
{
    TRY(result_of(cgrt_ring_submit(state->ring)));
    state->held = 0;
    return 0;
}

static int queue(const struct hf3fs_ior *ior, file_request *request, int fd, const void *userdata)
{
    ring_state *state = ior->iorh;
    int index = state->first_free;
    if (index == NONE)
        return -EAGAIN;
    entry *own = &state->entries[index];
    request->user_data = (uint64_t)index;
    TRY(queue_on_file(fd, request, &own->met_hole));
    own->userdata = userdata;
    state->first_free = own->next_free;
    if (++state->held >= llabs(ior->io_depth))
        start_held(state);
    return index;
}

int hf3fs_prep_io(const struct hf3fs_ior *ior, const struct hf3fs_iov *iov, bool read, void *ptr,
                  int fd, size_t off, uint64_t len, const void *userdata)
{
    ring_state *state = state_in(ior);
    if (!state || !iov || read != ior->for_read)
        return -EINVAL;
    // The iov may be less than the whole of an opened buffer.
    uint64_t offset = (uintptr_t)ptr - (uintptr_t)iov->base;
    if (offset > iov->size || len > iov->size - offset)
        return -EINVAL;
    file_request request = {state->ring,
                            iov->iovh,
                            offset,
                            off,
                            len,
                            .read = read,
                            .forbid_holes = ior->flags & HF3FS_IOR_FORBID_READ_HOLES};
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
    int result = state->held >= ior->io_depth ? start_held(state) : 0;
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
    int error_number = own.met_hole ? ENODATA : done->error_number;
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
    int wanted = min_results < 0 ? 0 : least(min_results, state->capacity);
    int total = 0;
    for (uint64_t count = AT_ONCE; count == AT_ONCE && total < cqec;) {
        cgrt_completion done[AT_ONCE];
        int most = least(cqec - total, AT_ONCE);
        int fewest = total < wanted ? least(wanted - total, most) : 0;
        TRY(result_of(cgrt_ring_wait(state->ring, (uint64_t)fewest, (uint64_t)most,
                                     microseconds_until(abs_timeout), sizeof *done, done, &count)));
        for (uint64_t i = 0; i < count; i++)
            cqes[total++] = collect(state, &done[i]);
    }
    return total;
}
