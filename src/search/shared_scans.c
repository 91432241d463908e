// Calls that could share a scan use one lane, which runs them in rounds. A call that finds its lane
// idle is a round by itself, at once. Those that arrive meanwhile wait, and the first of them then
// leads them all through the next. So nobody waits for company.
//
// On a GPU, a round may start beside the running one, and fill the gaps that its host work and
// small kernels leave. It does once it is as large, and as many queries have come as the last round
// answered. Starting sooner would split callers that keep asking into more groups and more scans.
//
// A round runs on a track, whose hidden stream leaves the callers' streams idle. A call with
// `on_done` has no thread, so one is found for it only if it is to lead.
#include "search/shared_scans.h"

#include "core/background.h"
#include "core/workers.h"
#include "search/rounds.h"
#include "search/searches.h"
#include "search/stream_order.h"

#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

enum {
    // A call with more is a batch already.
    MOST_CALL_QUERIES = CG_MOST_HELD_QUERIES,
    MOST_ROUND_QUERIES = 256,
    // A round is as slow as its largest k, so the larger ones have a lane of their own, or none.
    MOST_SMALL_K = 32,
    MOST_SHARED_K = CG_MOST_HELD_K,
    MOST_LISTED = 4096,
    // A call that lists under this share of the rows should not wait for scans of them all.
    NARROW_SHARE = 32,
    TRACKS = 2,
    WAKING_GROUP = 5,
    // Waking a thread takes as long as a small search, and the GPU is idle until a leader wakes.
    LEADER_SPIN_NS = 2000000,
};

// A smaller scan leaves the CPU's other threads free, so that callers do better side by side.
#define LEAST_SHARED_CPU_BYTES (32 * CG_MIB)

// Calls with equal ones use one lane. It has no padding.
typedef struct lane_key {
    const cgrt_index *index;
    const void *partition;
    uint64_t depth;
    double rrf_k;
    int32_t level;
    cgrt_combination combination;
    // Otherwise each round is one call.
    bool shares;
    bool is_costly;
    bool is_narrow;
    uint8_t unused[5];
    uint8_t spaces[CG_MAX_SPACES];
    double weights[CG_MAX_SPACES];
} lane_key;

typedef struct request {
    cg_member member;
    struct cg_lane *lane;
    // Posted when it is to lead, or else when it is done.
    cg_sleeper sleeper;
    // Set when it is to lead.
    struct track *track;
    bool has_thread;
    // Once it is done: the first of a list that it must wake, and the next in such a list.
    struct request *first_to_wake;
    struct request *next_to_wake;
} request;

// One with `on_done`, which outlives its call.
typedef struct queued_request {
    request request;
    cg_checked_query query;
    cg_outputs outputs;
} queued_request;

typedef struct track {
    cgrt_stream *stream;
    // Of its round: 0 if it is idle, and UINT64_MAX until the leader has taken its members.
    uint64_t queries;
} track;

typedef struct cg_lane {
    struct cg_lane *next;
    track tracks[TRACKS];
    lane_key key;
    cg_member *waiting;
    cg_member **tail;
    uint64_t waiting_queries;
    // Those that the last round answered, less those that have come since.
    uint64_t absent_queries;
} cg_lane;

static bool is_on_host(const cg_checked_query *query, const cg_outputs *outputs)
{
    if (query->index->context->backend->shares_host_memory)
        return true;
    bool all = true;
    for (uint32_t i = 0; i < query->part_count; i++)
        all &= query->parts[i].vectors.pageable || !query->parts[i].vectors.rows;
    for (const cg_array *array = outputs->arrays; array < outputs->arrays + outputs->count; array++)
        all &= array->pageable || !array->data || !array->rows;
    return all;
}

static void describe(const cg_checked_query *query, lane_key *key)
{
    const cgrt_query_desc *desc = &query->desc;
    cg_snapshot *snapshot = cg_snapshot_take(query->index);
    const uint64_t slots = cg_snapshot_view(snapshot)->slots;
    cg_snapshot_release(snapshot);
    const uint64_t rows = cg_min(cg_min(query->most_own_rows, query->most_rows), slots);
    uint64_t values = 0;
    for (uint32_t i = 0; i < query->part_count; i++)
        values += query->parts[i].token_offsets ? 0 : query->parts[i].vectors.columns;
    *key = (lane_key){.index = query->index,
                      .partition = query->stream->partition,
                      .level = query->stream->level,
                      .is_costly = desc->k > MOST_SMALL_K || desc->query_count > MOST_CALL_QUERIES,
                      .is_narrow = rows < slots / NARROW_SHARE};
    key->shares = desc->query_count && desc->query_count <= MOST_CALL_QUERIES &&
                  desc->k <= MOST_SHARED_K && !query->stored && !desc->group_by &&
                  cg_parts_can_join(query) && !(key->is_narrow && cg_has_keyed_part(query)) &&
                  desc->query_count * query->shared_listed + query->own_listed <= MOST_LISTED &&
                  (!query->index->context->backend->shares_host_memory || desc->on_done ||
                   rows * values >= LEAST_SHARED_CPU_BYTES);
    if (!key->shares)
        return;
    key->combination = desc->combination;
    if (desc->combination == CGRT_COMBINE_RANKS) {
        key->depth = desc->depth;
        key->rrf_k = desc->rrf_k;
    }
    for (uint32_t i = 0; i < query->part_count; i++) {
        key->spaces[i] = (uint8_t)query->parts[i].space;
        key->weights[i] = query->parts[i].weight;
    }
}

static bool is_same(const lane_key *a, const lane_key *b)
{
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-*): unequal bits only cost a lane
    return memcmp(a, b, sizeof *a) == 0;
}

static bool is_busy(const cg_lane *lane)
{
    return lane->tracks[0].queries || lane->tracks[1].queries;
}

// With the lock held. Gives the key's busy lane, or else an idle one whose stream suits it, or
// NULL.
static cg_lane *find_lane(const cg_searches *searches, const lane_key *key)
{
    cg_lane *idle = NULL;
    for (cg_lane *lane = searches->lanes; lane; lane = lane->next) {
        const cgrt_stream *stream = lane->tracks[0].stream;
        if (is_busy(lane) && is_same(&lane->key, key))
            return lane;
        if (!is_busy(lane) && stream->level == key->level && stream->partition == key->partition)
            idle = lane;
    }
    return idle;
}

static cgrt_error *add_lane(const cgrt_stream *model)
{
    cg_searches *searches = model->context->searches;
    cg_lane *lane = calloc(1, sizeof *lane);
    cgrt_error *error = lane ? NULL : cg_error_no_host_memory();
    const unsigned tracks = model->context->backend->shares_host_memory ? 1 : TRACKS;
    for (unsigned i = 0; lane && !error && i < tracks; i++)
        error = cg_stream_create_hidden(model, &lane->tracks[i].stream);
    if (error) {
        free(lane);
        return error;
    }
    lane->tail = &lane->waiting;
    pthread_mutex_lock(&searches->lock);
    lane->next = searches->lanes;
    searches->lanes = lane;
    pthread_mutex_unlock(&searches->lock);
    return NULL;
}

void cg_lanes_close(cgrt_context *context)
{
    for (cg_lane *lane = context->searches->lanes, *next = NULL; lane; lane = next) {
        next = lane->next;
        free(lane);
    }
}

static cgrt_context *context_of(const cg_lane *lane)
{
    return lane->tracks[0].stream->context;
}

// Only the first of a lane spins, and only while such threads leave half of the processors to
// others.
static void wait_for_alarm(request *own, bool is_first)
{
    cgrt_context *context = context_of(own->lane);
    atomic_uint *spinning = &context->searches->spinning_callers;
    const unsigned spare = cg_workers_width(context->workers) / 2 + 1;
    bool is_woken = sem_trywait(&own->sleeper.alarm) == 0;
    if (!is_woken && is_first && !context->backend->shares_host_memory) {
        const uint64_t deadline = cg_monotonic_ns() + (++*spinning <= spare ? LEADER_SPIN_NS : 0);
        for (; !is_woken && cg_monotonic_ns() < deadline; cg_spin_pause())
            is_woken = sem_trywait(&own->sleeper.alarm) == 0;
        --*spinning;
    }
    while (!is_woken)
        is_woken = sem_wait(&own->sleeper.alarm) == 0;
}

static cg_member *take_round(cg_lane *lane, track *own)
{
    cg_searches *searches = context_of(lane)->searches;
    pthread_mutex_lock(&searches->lock);
    cg_member *members = lane->waiting;
    cg_member *last = members;
    uint64_t queries = last->query->desc.query_count;
    for (; lane->key.shares && last->next && queries < MOST_ROUND_QUERIES; last = last->next)
        queries += last->next->query->desc.query_count;
    lane->waiting = last->next;
    last->next = NULL;
    if (!lane->waiting)
        lane->tail = &lane->waiting;
    lane->waiting_queries -= queries;
    own->queries = cg_max(queries, 1);
    pthread_mutex_unlock(&searches->lock);
    return members;
}

// Moves the queued searches that their hooks no longer want to `stopped`.
static void drop_stopped(cg_member **members, cg_member **stopped)
{
    while (*members) {
        cg_member *member = *members;
        cgrt_query_desc *desc = &member->query->desc;
        if (desc->on_done)
            member->error = cg_report(desc->progress, desc->user_data, 0, desc->query_count);
        // A hook that searched the index would wait for this very round.
        if (((request *)member)->lane->key.shares)
            desc->progress = NULL;
        if (!member->error) {
            members = &member->next;
            continue;
        }
        *members = member->next;
        member->next = *stopped;
        *stopped = member;
    }
}

static bool takes_turns(const cg_checked_query *query)
{
    return query->desc.flags & CGRT_QUERY_TAKE_TURNS &&
           !query->index->context->backend->shares_host_memory;
}

static void wake_all(request *sleepers)
{
    for (request *next = NULL; sleepers; sleepers = next) {
        next = sleepers->next_to_wake;
        sem_post(&sleepers->sleeper.alarm);
    }
}

// After this, a member's index and context may be gone. Waking a thread takes some microseconds, so
// each one that the leader wakes has a few more to wake.
static void release(cg_member *members, const request *leader)
{
    request *group = NULL;
    unsigned in_group = 0;
    for (cg_member *member = members, *next = NULL; member; member = next) {
        request *done = (request *)member;
        const cgrt_done_callback on_done = member->query->desc.on_done;
        next = member->next;
        if (on_done) {
            on_done(cg_result_in(member->error, "cgrt_index_query"), member->query->desc.user_data);
            sem_destroy(&done->sleeper.alarm);
            free(done);
        } else if (done != leader && takes_turns(member->query)) {
            cg_turns_join(context_of(done->lane), &done->sleeper);
        } else if (done != leader && ++in_group < WAKING_GROUP) {
            done->next_to_wake = group;
            group = done;
        } else if (done != leader) {
            done->first_to_wake = group;
            group = NULL;
            in_group = 0;
            sem_post(&done->sleeper.alarm);
        }
    }
    wake_all(group);
}

static void lead_in_background(void *argument);

// With the lock held, for a request that is first in its lane.
static cgrt_error *find_thread(request *first)
{
    if (!first->has_thread)
        CG_TRY(cg_run_in_background(lead_in_background, first));
    first->has_thread = true;
    return NULL;
}

// With the lock held. Gives the track on which the waiting calls may start now, or NULL.
static track *open_track(cg_lane *lane)
{
    if (!lane->waiting)
        return NULL;
    if (!is_busy(lane))
        return &lane->tracks[0];
    const unsigned idle = lane->tracks[0].queries ? 1 : 0;
    const bool may_overlap = lane->key.shares && lane->tracks[1].stream &&
                             !lane->tracks[idle].queries && !lane->absent_queries &&
                             lane->waiting_queries >= lane->tracks[!idle].queries;
    return may_overlap ? &lane->tracks[idle] : NULL;
}

// With the lock held. Gives the leader of a round that may start now, or NULL.
static request *appoint_leader(cg_lane *lane)
{
    track *open = open_track(lane);
    if (!open)
        return NULL;
    request *first = (request *)lane->waiting;
    open->queries = UINT64_MAX;
    first->track = open;
    return first;
}

// Starts the next round. Gives its leader if no thread could be found for that.
static request *hand_over(cg_lane *lane, track *ended)
{
    cg_searches *searches = context_of(lane)->searches;
    pthread_mutex_lock(&searches->lock);
    lane->absent_queries = ended->queries;
    ended->queries = 0;
    request *next = appoint_leader(lane);
    const bool stranded = next && cg_log_and_drop(find_thread(next));
    pthread_mutex_unlock(&searches->lock);
    if (!next || stranded)
        return next;
    sem_post(&next->sleeper.alarm);
    return NULL;
}

static void lead(request *leader)
{
    while (leader) {
        cg_member *members = take_round(leader->lane, leader->track);
        cg_member *stopped = NULL;
        drop_stopped(&members, &stopped);
        if (members)
            cg_run_round(members, leader->track->stream);
        request *next = hand_over(leader->lane, leader->track);
        release(members, leader);
        release(stopped, leader);
        leader = next;
    }
}

static void lead_in_background(void *argument)
{
    wait_for_alarm(argument, true);
    lead(argument);
}

typedef enum standing { BEHIND, FIRST, LEADING } standing;

// Puts the request in its lane. Its alarm is posted even if it leads at once.
static cgrt_error *enter_lane(request *own, const lane_key *key, standing *place)
{
    const cgrt_stream *stream = own->member.query->stream;
    cg_searches *searches = stream->context->searches;
    pthread_mutex_lock(&searches->lock);
    while (!(own->lane = find_lane(searches, key))) {
        pthread_mutex_unlock(&searches->lock);
        CG_TRY(add_lane(stream));
        pthread_mutex_lock(&searches->lock);
    }
    cg_lane *lane = own->lane;
    const bool is_first = !lane->waiting;
    cgrt_error *error = is_first ? find_thread(own) : NULL;
    request *leader = NULL;
    if (!error) {
        *lane->tail = &own->member;
        lane->tail = &own->member.next;
        const uint64_t queries = own->member.query->desc.query_count;
        lane->waiting_queries += queries;
        lane->absent_queries -= cg_min(lane->absent_queries, queries);
        if (!is_busy(lane))
            lane->key = *key;
        // One that came to be first by a full round has no thread yet, and waits for hand_over.
        if (is_first || ((request *)lane->waiting)->has_thread)
            leader = appoint_leader(lane);
    }
    pthread_mutex_unlock(&searches->lock);
    *place = leader == own ? LEADING : is_first ? FIRST : BEHIND;
    if (leader)
        sem_post(&leader->sleeper.alarm);
    return error;
}

static cgrt_error *queue_search(const cg_checked_query *query, const cg_outputs *outputs,
                                const lane_key *key)
{
    queued_request *queued = malloc(sizeof *queued);
    if (!queued)
        return cg_error_no_host_memory();
    *queued = (queued_request){
        {.member = {.query = &queued->query, .outputs = &queued->outputs}}, *query, *outputs};
    sem_init(&queued->request.sleeper.alarm, 0, 0);
    standing place = BEHIND;
    cgrt_error *error = enter_lane(&queued->request, key, &place);
    if (error) {
        sem_destroy(&queued->request.sleeper.alarm);
        free(queued);
    }
    return error; // NOLINT(clang-analyzer-unix.Malloc): its lane has it
}

// `order` is NULL if the caller's stream is known to be idle.
static cgrt_error *share_search(cg_checked_query *query, cg_outputs *outputs, const lane_key *key,
                                cg_stream_order *order)
{
    request own = {.member = {.query = query, .outputs = outputs}, .has_thread = true};
    sem_init(&own.sleeper.alarm, 0, 0);
    standing place = BEHIND;
    cgrt_error *error = enter_lane(&own, key, &place);
    if (!error) {
        if (order && place != LEADING)
            cg_stream_order_ask(order);
        wait_for_alarm(&own, place != BEHIND);
        wake_all(own.first_to_wake);
        if (own.track) {
            query->order = order;
            lead(&own);
        }
        if (own.track && takes_turns(query))
            cg_turns_join(query->index->context, NULL);
        if (takes_turns(query))
            cg_turn_begin(query->index->context);
        error = own.member.error;
    }
    sem_destroy(&own.sleeper.alarm);
    return error;
}

// A CPU reads the queries in its stream's order too, so there the stream must be idle first.
static cgrt_error *leave_stream(cg_checked_query *query, cg_outputs *outputs, const lane_key *key)
{
    cgrt_stream *stream = query->stream;
    if (stream->context->backend->shares_host_memory)
        return cg_stream_is_idle(stream) ? share_search(query, outputs, key, NULL)
                                         : cg_top_k_run(query, outputs);
    cg_stream_order order;
    cg_stream_order_hold(&order, stream, outputs);
    CG_TRY(share_search(query, &order.held, key, &order));
    return cg_stream_order_release(&order, outputs);
}

// Of a borrowed stream, neither the priority nor the partition is known.
static bool may_leave(cgrt_stream *stream)
{
    return (!stream->is_extra || stream->created) && !cg_stream_capture(stream);
}

cgrt_error *cg_search_in_turn(cg_checked_query *query, cg_outputs *outputs)
{
    const bool is_queued = query->desc.on_done != NULL;
    if (!is_on_host(query, outputs))
        return is_queued ? cg_invalid("on_done needs the queries and the results in ordinary host "
                                      "memory; for other memory, wait for the stream")
                         : cg_top_k_run(query, outputs);
    lane_key key;
    describe(query, &key);
    if (is_queued)
        return queue_search(query, outputs, &key);
    return key.shares && may_leave(query->stream) ? leave_stream(query, outputs, &key)
                                                  : cg_top_k_run(query, outputs);
}
