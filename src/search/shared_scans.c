// Calls that could share a scan use one lane, which runs one round at a time. A call that finds its
// lane idle is a round by itself, at once. Those that arrive meanwhile wait, and the first of them
// then leads them all through the next. So nobody waits for company.
//
// A round runs on its lane's own stream, which leaves the callers' streams idle. A call with
// `on_done` has no thread, so one is found for it only if it is to lead.
#include "search/shared_scans.h"

#include "core/background.h"
#include "core/workers.h"
#include "search/rounds.h"
#include "search/searches.h"

#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

enum {
    // A call with more is a batch already.
    MOST_CALL_QUERIES = 8,
    MOST_ROUND_QUERIES = 256,
    // A round is as slow as its largest k, so the larger ones have a lane of their own, or none.
    MOST_SMALL_K = 32,
    MOST_SHARED_K = 128,
    MOST_LISTED = 4096,
    // A call that lists under this share of the rows should not wait for scans of them all.
    NARROW_SHARE = 32,
    // Waking a thread takes as long as a small search, and the GPU is idle until a leader wakes.
    LEADER_SPIN_NS = 2000000,
    FOLLOWER_SPIN_NS = 100000,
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
    sem_t turn;
    bool leads;
    bool has_thread;
} request;

// One with `on_done`, which outlives its call.
typedef struct queued_request {
    request request;
    cg_checked_query query;
    cg_outputs outputs;
} queued_request;

typedef struct cg_lane {
    struct cg_lane *next;
    cgrt_stream *stream;
    bool busy;
    lane_key key;
    cg_member *waiting;
    cg_member **tail;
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

// With the lock held. Gives the key's busy lane, or else an idle one whose stream suits it, or
// NULL.
static cg_lane *find_lane(const cg_searches *searches, const lane_key *key)
{
    cg_lane *idle = NULL;
    for (cg_lane *lane = searches->lanes; lane; lane = lane->next) {
        if (lane->busy && is_same(&lane->key, key))
            return lane;
        if (!lane->busy && lane->stream->level == key->level &&
            lane->stream->partition == key->partition)
            idle = lane;
    }
    return idle;
}

static cgrt_error *add_lane(const cgrt_stream *model)
{
    cg_searches *searches = model->context->searches;
    cg_lane *lane = calloc(1, sizeof *lane);
    cgrt_error *error =
        lane ? cg_stream_create_hidden(model, &lane->stream) : cg_error_no_host_memory();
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

// Threads spin only while they leave half of the processors to others.
static void wait_for_turn(request *own, uint64_t spin_ns)
{
    cgrt_context *context = own->lane->stream->context;
    atomic_uint *spinning = &context->searches->spinning_callers;
    const unsigned spare = cg_workers_width(context->workers) / 2 + (spin_ns == LEADER_SPIN_NS);
    bool has_turn = sem_trywait(&own->turn) == 0;
    if (!has_turn && !context->backend->shares_host_memory) {
        const uint64_t deadline = cg_monotonic_ns() + (++*spinning <= spare ? spin_ns : 0);
        while (!has_turn && cg_monotonic_ns() < deadline)
            has_turn = sem_trywait(&own->turn) == 0;
        --*spinning;
    }
    while (!has_turn)
        has_turn = sem_wait(&own->turn) == 0;
}

static cg_member *take_round(cg_lane *lane)
{
    cg_searches *searches = lane->stream->context->searches;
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

// After this, a member's index and context may be gone.
static void release(cg_member *members, const request *leader)
{
    for (cg_member *member = members, *next = NULL; member; member = next) {
        request *done = (request *)member;
        const cgrt_done_callback on_done = member->query->desc.on_done;
        next = member->next;
        if (on_done) {
            on_done(cg_result_in(member->error, "cgrt_index_query"), member->query->desc.user_data);
            sem_destroy(&done->turn);
            free(done);
        } else if (done != leader) {
            sem_post(&done->turn);
        }
    }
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

// Starts the next round. Gives its leader if no thread could be found for that.
static request *hand_over(cg_lane *lane)
{
    cg_searches *searches = lane->stream->context->searches;
    pthread_mutex_lock(&searches->lock);
    request *next = (request *)lane->waiting;
    lane->busy = next != NULL;
    const bool stranded = next && cg_log_and_drop(find_thread(next));
    pthread_mutex_unlock(&searches->lock);
    if (!next || stranded)
        return next;
    next->leads = true;
    sem_post(&next->turn);
    return NULL;
}

static void lead(request *leader)
{
    while (leader) {
        cg_lane *lane = leader->lane;
        cg_member *members = take_round(lane);
        cg_member *stopped = NULL;
        drop_stopped(&members, &stopped);
        if (members)
            cg_run_round(members, lane->stream);
        request *next = hand_over(lane);
        release(members, leader);
        release(stopped, leader);
        leader = next;
    }
}

static void lead_in_background(void *argument)
{
    wait_for_turn(argument, LEADER_SPIN_NS);
    lead(argument);
}

// Puts the request in its lane, and says whether it is the first there.
static cgrt_error *enter_lane(request *own, const lane_key *key, bool *is_first)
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
    *is_first = !lane->waiting;
    cgrt_error *error = *is_first ? find_thread(own) : NULL;
    if (!error) {
        *lane->tail = &own->member;
        lane->tail = &own->member.next;
    }
    if (!error && !lane->busy) {
        lane->busy = own->leads = true;
        lane->key = *key;
        sem_post(&own->turn);
    }
    pthread_mutex_unlock(&searches->lock);
    return error;
}

static cgrt_error *queue_search(const cg_checked_query *query, const cg_outputs *outputs,
                                const lane_key *key)
{
    queued_request *queued = malloc(sizeof *queued);
    if (!queued)
        return cg_error_no_host_memory();
    *queued =
        (queued_request){{.member = {NULL, &queued->query, &queued->outputs}}, *query, *outputs};
    sem_init(&queued->request.turn, 0, 0);
    bool is_first = false;
    cgrt_error *error = enter_lane(&queued->request, key, &is_first);
    if (error) {
        sem_destroy(&queued->request.turn);
        free(queued);
    }
    return error; // NOLINT(clang-analyzer-unix.Malloc): its lane has it
}

static cgrt_error *share_search(cg_checked_query *query, cg_outputs *outputs, const lane_key *key)
{
    request own = {.member = {NULL, query, outputs}, .has_thread = true};
    sem_init(&own.turn, 0, 0);
    bool is_first = false;
    cgrt_error *error = enter_lane(&own, key, &is_first);
    if (!error) {
        wait_for_turn(&own, is_first ? LEADER_SPIN_NS : FOLLOWER_SPIN_NS);
        if (own.leads)
            lead(&own);
        error = own.member.error;
    }
    sem_destroy(&own.turn);
    return error;
}

// Of a borrowed stream, neither the priority nor the partition is known.
static bool may_leave(cgrt_stream *stream)
{
    bool idle = false;
    return (!stream->is_extra || stream->created) && !cg_stream_capture(stream) &&
           !cg_log_and_drop(cg_ops(stream->context)->queue.query(stream->queue, &idle)) && idle;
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
    return key.shares && may_leave(query->stream) ? share_search(query, outputs, &key)
                                                  : cg_top_k_run(query, outputs);
}
