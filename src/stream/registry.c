// Which streams a context has: its eight roles, and a list of those that callers create or borrow.
#include "stream/power.h"

#include <stdlib.h>

static const struct {
    const char *name;
    int32_t priority;
} roles[CGRT_ROLE_COUNT] = {{"Embedding", -1},  {"Hopfield", -1},   {"Similarity", -1},
                            {"TransferH2D", 0}, {"TransferD2H", 0}, {"Graph", 0},
                            {"CuDnn", 0},       {"General", 1}};

const char *cgrt_role_get_name(cgrt_role role)
{
    return role < CGRT_ROLE_COUNT ? roles[role].name : "Unknown";
}

int32_t cgrt_role_get_priority(cgrt_role role)
{
    return role < CGRT_ROLE_COUNT ? roles[role].priority : 0;
}

// Takes the queue, also on failure.
static cgrt_error *make_stream(cgrt_context *context, cg_queue *queue, uint64_t id, bool is_extra,
                               cgrt_stream **stream)
{
    cgrt_stream *made = malloc(sizeof *made);
    if (!made) {
        cg_ops(context)->queue.destroy(queue);
        return cg_error_no_host_memory();
    }
    *made = (cgrt_stream){.context = context,
                          .queue = queue,
                          .id = id,
                          .is_extra = is_extra,
                          .sm_count = context->backend->device.sm_count,
                          .thread = pthread_self(),
                          .may_capture = is_extra,
                          .attached = true};
    pthread_mutex_init(&made->lock, NULL);
    *stream = made;
    return NULL;
}

static void free_stream(cgrt_stream *stream)
{
    const cg_backend_ops *ops = cg_ops(stream->context);
    ops->queue.destroy(stream->queue);
    if (stream->throttled_queue)
        ops->queue.destroy(stream->throttled_queue);
    if (stream->fence)
        ops->event.destroy(stream->fence);
    pthread_mutex_destroy(&stream->lock);
    free(stream);
}

cgrt_error *cg_streams_open(cgrt_context *context, const cgrt_context_config *config)
{
    context->streams = calloc(1, sizeof *context->streams);
    if (!context->streams)
        return cg_error_no_host_memory();
    pthread_mutex_init(&context->streams->lock, NULL);
    CG_TRY(cg_partitions_open(context, config));
    for (cgrt_role role = 0; role < CGRT_ROLE_COUNT; role++) {
        cg_queue *queue = NULL;
        uint32_t number = config->role_partitions[role];
        cg_partition partition = number == CGRT_WHOLE_DEVICE
                                     ? (cg_partition){NULL, context->backend->device.sm_count}
                                     : context->streams->partitions[number];
        CG_TRY(cg_ops(context)->queue.create(context->backend, roles[role].priority,
                                             partition.native, &queue));
        CG_TRY(make_stream(context, queue, cg_ops(context)->queue.id(queue), false,
                           &context->streams->roles[role]));
        context->streams->roles[role]->level = roles[role].priority;
        context->streams->roles[role]->partition = partition.native;
        context->streams->roles[role]->sm_count = partition.sm_count;
    }
    return NULL;
}

void cg_streams_close(cgrt_context *context)
{
    if (!context->streams)
        return;
    for (cgrt_role role = 0; role < CGRT_ROLE_COUNT; role++)
        if (context->streams->roles[role])
            free_stream(context->streams->roles[role]);
    // Only those whose last kernel was never seen to end are left.
    for (cgrt_stream *stream = context->streams->extra, *next = NULL; stream; stream = next) {
        next = stream->next;
        cg_timeline_wait(stream);
        free_stream(stream);
    }
    for (unsigned i = 0; i < CGRT_MAX_PARTITIONS; i++)
        cg_partition_close(context, &context->streams->partitions[i]);
    cg_partition_close(context, &context->streams->throttled);
    pthread_mutex_destroy(&context->streams->lock);
    free(context->streams);
}

static cgrt_error *check_role(cgrt_role role)
{
    return role < CGRT_ROLE_COUNT
               ? NULL
               : cg_invalid("role is %u; the roles are 0 to %d", role, CGRT_ROLE_COUNT - 1);
}

static cgrt_error *create_like(const cgrt_stream *model, bool hidden, cgrt_stream **stream)
{
    cgrt_context *context = model->context;
    cg_streams *streams = context->streams;
    cg_queue *queue = NULL;
    cgrt_stream *made = NULL;
    CG_TRY(cg_ops(context)->queue.create(context->backend, model->level, model->partition, &queue));
    CG_TRY(make_stream(context, queue, cg_ops(context)->queue.id(queue), true, &made));
    made->created = true;
    made->may_capture = false;
    made->hidden = hidden;
    made->level = model->level;
    made->partition = model->partition;
    made->sm_count = model->sm_count;
    made->handles = 1;
    pthread_mutex_lock(&streams->lock);
    made->next = streams->extra;
    streams->extra = made;
    pthread_mutex_unlock(&streams->lock);
    *stream = made;
    return NULL;
}

cgrt_error *cg_stream_create_hidden(const cgrt_stream *model, cgrt_stream **stream)
{
    return create_like(model, true, stream);
}

static cgrt_error *create(cgrt_context *context, cgrt_role role, cgrt_stream **stream)
{
    CG_TRY(check_role(role));
    CG_TRY(create_like(context->streams->roles[role], false, stream));
    cg_context_retain(context);
    return NULL;
}

cgrt_error *cgrt_stream_create(cgrt_context *context, cgrt_role role, cgrt_stream **stream)
{
    CG_REQUIRE(context);
    CG_REQUIRE(stream);
    CG_RETURN_CALL(context, create(context, role, stream));
}

cgrt_error *cgrt_stream_get(cgrt_context *context, cgrt_role role, cgrt_stream **stream)
{
    CG_REQUIRE(context);
    CG_REQUIRE(stream);
    CG_TRY(cg_result_in(cg_context_check_process(context), __func__));
    CG_TRY(cg_result_in(check_role(role), __func__));
    *stream = cg_context_retain(context)->streams->roles[role];
    return NULL;
}

// A native handle's value can come back as another stream, so it counts only while a wrapper
// keeps it alive.
static bool is_same(const cgrt_stream *stream, const cg_queue *queue, uint64_t id)
{
    if (id && stream->id)
        return stream->id == id && stream->queue->native == queue->native;
    return stream->attached && stream->queue->native == queue->native &&
           (!queue->per_thread || pthread_equal(stream->thread, pthread_self()));
}

static cgrt_stream *find_stream(cg_streams *streams, const cg_queue *queue, uint64_t id)
{
    for (cgrt_role role = 0; role < CGRT_ROLE_COUNT; role++)
        if (is_same(streams->roles[role], queue, id))
            return streams->roles[role];
    cgrt_stream *stream = streams->extra;
    while (stream && !is_same(stream, queue, id))
        stream = stream->next;
    return stream;
}

static cgrt_error *borrow(cgrt_context *context, void *native, cgrt_stream **borrowed)
{
    cg_streams *streams = context->streams;
    cg_queue *queue = NULL;
    CG_TRY(cg_ops(context)->queue.borrow(context->backend, native, &queue));
    uint64_t id = cg_ops(context)->queue.id(queue);
    cgrt_error *error = NULL;
    pthread_mutex_lock(&streams->lock);
    cgrt_stream *stream = find_stream(streams, queue, id);
    if (stream) {
        cg_ops(context)->queue.destroy(queue);
    } else if (!(error = make_stream(context, queue, id, true, &stream))) {
        stream->next = streams->extra;
        streams->extra = stream;
    }
    if (stream) {
        stream->handles++;
        stream->attached = true;
        cg_context_retain(context);
        *borrowed = stream;
    }
    pthread_mutex_unlock(&streams->lock);
    return error;
}

cgrt_error *cgrt_stream_borrow(cgrt_context *context, void *native, cgrt_stream **stream)
{
    CG_REQUIRE(context);
    CG_REQUIRE(stream);
    CG_RETURN_CALL(context, borrow(context, native, stream));
}

static bool is_unused(const cgrt_stream *stream)
{
    return !stream->handles && !stream->watchers && !stream->kernel_mark;
}

static void poll_kernel(cgrt_stream *stream)
{
    if (!stream->kernel_mark)
        return;
    cg_timeline_peek(stream);
    cg_power_note_progress(stream);
}

void cg_streams_poll_kernels(cgrt_context *context)
{
    cg_streams *streams = context->streams;
    for (cgrt_role role = 0; role < CGRT_ROLE_COUNT; role++)
        poll_kernel(streams->roles[role]);
    pthread_mutex_lock(&streams->lock);
    for (cgrt_stream **link = &streams->extra; *link;) {
        cgrt_stream *stream = *link;
        poll_kernel(stream);
        if (is_unused(stream)) {
            *link = stream->next;
            free_stream(stream);
        } else {
            link = &stream->next;
        }
    }
    pthread_mutex_unlock(&streams->lock);
}

// Lowers one of the two counts of a borrowed stream.
static void drop(cgrt_stream *stream, unsigned *count)
{
    cg_streams *streams = stream->context->streams;
    pthread_mutex_lock(&streams->lock);
    --*count;
    bool unused = is_unused(stream);
    if (unused) {
        cgrt_stream **link = &streams->extra;
        while (*link != stream)
            link = &(*link)->next;
        *link = stream->next;
    } else if (!stream->handles && stream->attached) {
        cg_timeline_detach(stream);
    }
    pthread_mutex_unlock(&streams->lock);
    if (unused)
        free_stream(stream);
}

// Nobody else could wait for its work afterwards, not even a buffer that is about to be unmapped.
static void drop_created(cgrt_stream *stream)
{
    cg_streams *streams = stream->context->streams;
    pthread_mutex_lock(&streams->lock);
    stream->watchers++;
    bool last = --stream->handles == 0;
    if (last)
        cg_timeline_detach(stream);
    pthread_mutex_unlock(&streams->lock);
    if (last)
        cg_timeline_wait(stream);
    cg_power_note_progress(stream);
    cg_stream_unwatch(stream);
}

void cgrt_stream_destroy(cgrt_stream *stream)
{
    if (!stream || cg_context_forked(stream->context))
        return;
    cgrt_context *context = stream->context;
    if (stream->created)
        CG_CLEAN_UP(context, drop_created(stream));
    else if (stream->is_extra)
        CG_CLEAN_UP(context, drop(stream, &stream->handles));
    cg_context_release(context);
}

void cg_stream_watch(cgrt_stream *stream)
{
    pthread_mutex_lock(&stream->context->streams->lock);
    stream->watchers++;
    pthread_mutex_unlock(&stream->context->streams->lock);
}

void cg_stream_unwatch(cgrt_stream *stream)
{
    if (stream->is_extra)
        drop(stream, &stream->watchers);
}

static void wait_unless_idle(cgrt_stream *stream)
{
    cg_timeline_mark(stream);
    cg_timeline_peek(stream);
    cg_timeline_wait(stream);
}

void cg_streams_wait_all(cgrt_context *context)
{
    cg_streams *streams = context->streams;
    for (cgrt_role role = 0; role < CGRT_ROLE_COUNT; role++)
        wait_unless_idle(streams->roles[role]);
    // Each is watched, so that it stays in the list while the lock is not held.
    for (cgrt_stream *previous = NULL;;) {
        pthread_mutex_lock(&streams->lock);
        cgrt_stream *stream = previous ? previous->next : streams->extra;
        if (stream)
            stream->watchers++;
        pthread_mutex_unlock(&streams->lock);
        if (previous)
            cg_stream_unwatch(previous);
        if (!stream)
            return;
        wait_unless_idle(stream);
        previous = stream;
    }
}
