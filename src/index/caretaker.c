#include "index/caretaker.h"

#include "index/upkeep.h"
#include "memory/reclaim.h"

#include <cgrt/stream.h>

#define QUIET_NS ((uint64_t)1000000000)
// A graph that is not launched holds its snapshot for long, and each look at it wakes the device.
#define LONGEST_REST_NS (64 * QUIET_NS)
// An index smaller than this has less to give back than a thread takes.
#define LEAST_INDEX_BYTES (4 * CG_MIB)

void cg_caretaker_init(cg_caretaker *caretaker)
{
    pthread_mutex_init(&caretaker->lock, NULL);
    cg_timed_cond_init(&caretaker->told_to_stop);
}

static void rest_for(cg_caretaker *caretaker, uint64_t nanoseconds)
{
    pthread_mutex_lock(&caretaker->lock);
    caretaker->rests_until = cg_monotonic_ns() + nanoseconds;
    pthread_mutex_unlock(&caretaker->lock);
}

// Returns false if it is to stop. A write can bring the end of a long rest forward.
static bool rest(cg_caretaker *caretaker)
{
    pthread_mutex_lock(&caretaker->lock);
    while (!caretaker->stopping && cg_monotonic_ns() < caretaker->rests_until)
        cg_timed_wait(&caretaker->told_to_stop, &caretaker->lock,
                      cg_min(caretaker->rests_until, cg_monotonic_ns() + QUIET_NS));
    bool goes_on = !caretaker->stopping;
    pthread_mutex_unlock(&caretaker->lock);
    return goes_on;
}

static bool is_still_quiet(uint64_t done, uint64_t total, void *argument)
{
    (void)done;
    (void)total;
    cg_caretaker *caretaker = argument;
    pthread_mutex_lock(&caretaker->lock);
    bool is_quiet = !caretaker->stopping && caretaker->rests_until <= cg_monotonic_ns();
    pthread_mutex_unlock(&caretaker->lock);
    return is_quiet && !cg_exiting;
}

typedef struct duty {
    cgrt_index *index;
    bool is_over;
    // Only what readers hold is left.
    bool awaits_readers;
    uint64_t rest_ns;
} duty;

static cgrt_error *take_a_turn(duty *d, cgrt_stream *stream)
{
    cg_caretaker *caretaker = &d->index->caretaker;
    cg_writer writer;
    CG_TRY(cg_writer_enter(&writer, d->index, stream));
    cgrt_error *error =
        cg_finish_upkeep(&writer, &(cg_pace){is_still_quiet, .user_data = caretaker});
    bool was_interrupted = cgrt_error_get_code(error) == CGRT_ERROR_CANCELLED;
    d->awaits_readers = !was_interrupted && cg_upkeep_awaits_readers(d->index);
    bool trains = !error && cg_spaces_in_training(d->index);
    d->awaits_readers &= !trains;
    d->is_over = !was_interrupted && !d->awaits_readers && !trains;
    caretaker->on_duty = !d->is_over;
    if (was_interrupted)
        cgrt_error_destroy(error);
    return cg_writer_leave(&writer, was_interrupted ? NULL : error);
}

// Its own stream waits for none of the caller's work.
static void look_after(duty *d)
{
    cgrt_stream *stream = NULL;
    if (!cg_log_and_drop(cgrt_stream_create(d->index->context, CGRT_ROLE_GENERAL, &stream)))
        cg_log_and_drop(take_a_turn(d, stream));
    cgrt_stream_destroy(stream);
}

static void *keep_watch(void *index)
{
    duty d = {.index = index, .rest_ns = QUIET_NS};
    cg_caretaker *caretaker = &d.index->caretaker;
    cg_reclaim_never_by_hook();
    for (uint64_t seen = 0; !d.is_over && rest(caretaker) && cg_exit_hold();) {
        cg_snapshot *latest = cg_snapshot_take(d.index);
        bool is_unchanged = latest->version == seen;
        seen = latest->version;
        cg_snapshot_release(latest);
        bool is_futile = is_unchanged && d.awaits_readers && cg_history_is_frozen(d.index->history);
        if (!is_futile)
            CG_CLEAN_UP(d.index->context, look_after(&d));
        cg_exit_release();
        d.rest_ns = is_unchanged && !is_futile ? cg_min(2 * d.rest_ns, LONGEST_REST_NS) : QUIET_NS;
        if (!d.is_over)
            rest_for(caretaker, d.rest_ns);
    }
    return NULL;
}

void cg_caretaker_note_write(cgrt_index *index, bool left_work)
{
    if (index->caretaker.on_duty)
        rest_for(&index->caretaker, QUIET_NS);
    else if (left_work && cg_ledger_bytes(&index->ledger) >= LEAST_INDEX_BYTES)
        cg_caretaker_call(index);
}

void cg_caretaker_call(cgrt_index *index)
{
    cg_caretaker *caretaker = &index->caretaker;
    // Its own thread may be the one whose turn this is.
    if (caretaker->on_duty ||
        (caretaker->joinable && pthread_equal(caretaker->thread, pthread_self())))
        return;
    rest_for(caretaker, QUIET_NS);
    if (caretaker->joinable)
        pthread_join(caretaker->thread, NULL);
    caretaker->on_duty = caretaker->joinable =
        !cg_log_and_drop(cg_thread_start("cgrt-upkeep", keep_watch, index, &caretaker->thread));
}

void cg_caretaker_stop(cg_caretaker *caretaker)
{
    pthread_mutex_lock(&caretaker->lock);
    caretaker->stopping = true;
    pthread_cond_signal(&caretaker->told_to_stop);
    pthread_mutex_unlock(&caretaker->lock);
    if (caretaker->joinable)
        pthread_join(caretaker->thread, NULL);
    pthread_cond_destroy(&caretaker->told_to_stop);
}
