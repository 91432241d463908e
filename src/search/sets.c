// Numbers that lie close together, as ids mostly do, become a bitmap on the host: it is up to 64
// times smaller to send than the list. Any others are sent as they are, and hashed on the device.
#include "search/sets.h"

#include "index/index.h"
#include "search/filters.h"

#include <stdlib.h>

// Far more than an index holds, and small enough that no size overflows.
#define MOST_LISTED ((uint64_t)1 << 40)

enum {
    // So many numbers are worth waking a thread for.
    PIECE_NUMBERS = 1 << 16,
    MOST_PIECES = 16,
    // Enough to show that scattered numbers are so.
    GLANCED_NUMBERS = 16,
};

typedef struct extent {
    uint64_t least;
    uint64_t most;
} extent;

// A list that threads share out in even pieces.
typedef struct shared_list {
    const uint64_t *numbers;
    uint64_t count;
    uint64_t pieces;
    extent extents[MOST_PIECES];
    cg_set set;
    // Each piece has a bitmap of its own, since atomics on one would fight over its cache lines.
    uint64_t *bitmaps;
} shared_list;

cgrt_error *cg_upload(cgrt_stream *stream, void *device, const void *host, uint64_t bytes)
{
    const cgrt_context *context = stream->context;
    cgrt_memory_info info;
    cg_ops(context)->memory.pointer_query(context->backend, host, &info);
    // Memory that the device cannot reach is staged before a copy returns.
    const bool staged = info.kind == CGRT_MEMORY_HOST && !context->backend->shares_host_memory;
    return cg_copy(stream, device, host, bytes, !staged);
}

cgrt_error *cg_check_list_length(const char *name, uint64_t count)
{
    return count > MOST_LISTED
               ? cg_invalid("%s lists %" PRIu64 " numbers; the most is 2^40", name, count)
               : NULL;
}

static shared_list share_out(const cgrt_context *context, const uint64_t *numbers, uint64_t count)
{
    const uint64_t threads = cg_min(cg_workers_width(context->workers), MOST_PIECES);
    return (shared_list){.numbers = numbers,
                         .count = count,
                         .pieces = cg_max(cg_min(count / PIECE_NUMBERS, threads), 1)};
}

static const uint64_t *piece_start(const shared_list *list, uint64_t piece)
{
    return list->numbers + list->count * piece / list->pieces;
}

static extent extent_of(const uint64_t *number, const uint64_t *end)
{
    extent found = {UINT64_MAX, 0};
    for (; number < end; number++)
        found = (extent){cg_min(found.least, *number), cg_max(found.most, *number)};
    return found;
}

static void measure_piece(void *argument, uint64_t piece, unsigned thread)
{
    (void)thread;
    shared_list *list = argument;
    list->extents[piece] = extent_of(piece_start(list, piece), piece_start(list, piece + 1));
}

// Whether a bitmap would be no larger than the list.
static bool is_dense(extent numbers, uint64_t count)
{
    return (numbers.most - numbers.least) / 64 < count;
}

static cg_set table_for(uint64_t count)
{
    return (cg_set){.seed = cg_random_seed(), .bits = cg_set_bits(count)};
}

cg_set cg_set_for(const cgrt_context *context, const uint64_t *list, uint64_t count)
{
    const cg_set hashed = table_for(count);
    if (!count || !is_dense(extent_of(list, list + cg_min(count, GLANCED_NUMBERS)), count))
        return hashed;
    shared_list shared = share_out(context, list, count);
    cg_workers_run(context->workers, shared.pieces, measure_piece, &shared);
    extent all = shared.extents[0];
    for (const extent *each = shared.extents; each < shared.extents + shared.pieces; each++)
        all = (extent){cg_min(all.least, each->least), cg_max(all.most, each->most)};
    return is_dense(all, count) ? (cg_set){.first = all.least, .span = all.most - all.least + 1}
                                : hashed;
}

// One thread marks a bitmap more slowly than it sends the list to a GPU. That pays only where it
// saves a short list two launches, or where several threads share a long one.
cg_set cg_brief_set_for(const cgrt_context *context, const uint64_t *list, uint64_t count)
{
    const bool is_sent = !context->backend->shares_host_memory && count > PIECE_NUMBERS / 16 &&
                         count / PIECE_NUMBERS < 4;
    return is_sent ? table_for(count) : cg_set_for(context, list, count);
}

static uint64_t *bitmap_of(const shared_list *list, uint64_t piece)
{
    return list->bitmaps + piece * cg_set_cells(list->set);
}

static void mark_piece(void *argument, uint64_t piece, unsigned thread)
{
    (void)thread;
    const shared_list *list = argument;
    const cg_set set = list->set;
    uint64_t *words = memset(bitmap_of(list, piece), 0, cg_set_bytes(set));
    // The bits of a run of neighbours gather in a register.
    uint64_t word = 0;
    uint64_t bits = 0;
    const uint64_t *end = piece_start(list, piece + 1);
    for (const uint64_t *number = piece_start(list, piece); number < end; number++) {
        const uint64_t offset = cg_min(*number - set.first, set.span - 1);
        if (offset / 64 != word) {
            words[word] |= bits;
            word = offset / 64;
            bits = 0;
        }
        bits |= (uint64_t)1 << offset % 64;
    }
    words[word] |= bits;
}

// Gathers a share of every bitmap into the first.
static void unite_share(void *argument, uint64_t share, unsigned thread)
{
    (void)thread;
    const shared_list *list = argument;
    const uint64_t first = cg_set_cells(list->set) * share / list->pieces;
    const uint64_t end = cg_set_cells(list->set) * (share + 1) / list->pieces;
    for (uint64_t piece = 1; piece < list->pieces; piece++) {
        const uint64_t *words = bitmap_of(list, piece);
        for (uint64_t i = first; i < end; i++)
            list->bitmaps[i] |= words[i];
    }
}

static cgrt_error *fill_bitmap(cg_kernel_call *call, cg_set set, const uint64_t *numbers,
                               uint64_t count)
{
    const cgrt_context *context = call->stream->context;
    shared_list list = share_out(context, numbers, count);
    list.set = set;
    // Together the bitmaps are no larger than the list either.
    list.pieces = cg_max(cg_min(list.pieces, count / cg_set_cells(set)), 1);
    list.bitmaps = malloc(list.pieces * cg_set_bytes(set));
    if (!list.bitmaps)
        return cg_error_no_host_memory();
    cg_workers_run(context->workers, list.pieces, mark_piece, &list);
    cg_workers_run(context->workers, list.pieces, unite_share, &list);
    cgrt_error *error = cg_upload(call->stream, set.cells, list.bitmaps, cg_set_bytes(set));
    free(list.bitmaps);
    return error ? error : cg_kernel_call_fork(call);
}

static cgrt_error *fill_table(cg_kernel_call *call, cg_set set, const uint64_t *list,
                              uint64_t count)
{
    void *sent = NULL;
    if (count) {
        CG_TRY(call->scratch.take(&call->scratch, count * sizeof *list, &sent));
        CG_TRY(cg_upload(call->stream, sent, list, count * sizeof *list));
    }
    CG_TRY(cg_kernel_call_fork(call));
    return call->ops->index.fill_set(call->queue, &(cg_fill_set){set, sent, count});
}

cgrt_error *cg_set_fill(cg_kernel_call *call, cg_set set, const uint64_t *list, uint64_t count)
{
    const unsigned kept = call->taken_count;
    return cg_scratch_release(call, kept,
                              set.span ? fill_bitmap(call, set, list, count)
                                       : fill_table(call, set, list, count));
}

static cgrt_error *create_set(cgrt_stream *stream, uint64_t count, const uint64_t *ids,
                              cgrt_id_set **set)
{
    CG_TRY(cg_check_list_length("ids", count));
    CG_TRY(cg_check_host_ids(stream->context, "ids", ids, count));
    const cg_set form = cg_set_for(stream->context, ids, count);
    void *handle = NULL;
    const uint64_t kept = count <= CG_LONGEST_PACKED_LIST ? count : 0;
    CG_TRY(
        cg_prepared_create(stream, sizeof **set + kept * sizeof *ids, cg_set_bytes(form), &handle));
    cgrt_id_set *made = handle;
    made->is_short = kept > 0;
    if (kept)
        memcpy(made->ids, ids, kept * sizeof *ids);
    cg_sort_numbers(made->ids, kept);
    made->set = form;
    made->set.cells = (void *)made->prepared.memory;
    made->count = count;
    cg_kernel_call call = cg_kernel_call_on(stream, 1);
    cgrt_error *error = cg_set_fill(&call, made->set, ids, count);
    CG_TRY(cg_prepared_finish(&made->prepared, stream, cg_kernel_call_finish(&call, error)));
    *set = made;
    return NULL;
}

cgrt_error *cgrt_id_set_create(cgrt_stream *stream, uint64_t count, const uint64_t *ids,
                               cgrt_id_set **set)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(set);
    CG_RETURN_CALL(stream->context, create_set(stream, count, ids, set));
}

void cgrt_id_set_destroy(cgrt_id_set *set)
{
    cg_prepared_destroy((cg_prepared *)set);
}
