#include "index/area.h"

#include "backend/column_ops.h"
#include "memory/memory.h"
#include "memory/supply.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define LARGEST_GROWING_BLOCK (4 * CG_MIB)
#define LARGEST_BLOCK (32 * CG_MIB)
// Pinning less is not worth a page, so rows for the host stay on the device until they outgrow it.
#define LEAST_BESIDE_DEVICE (256 * CG_KIB)
// An area that ends within a piece moves to give the rest back, and the host copies slowly.
#define LARGEST_PINNED_PIECE (16 * CG_MIB)
// A driver takes as long to unmap a small piece as one of this size.
#define LEAST_UNMAPPING_COST (8 * CG_MIB)
// A GPU copies this much in about a millisecond. A larger area must never have to move.
#define LARGEST_MOVE (512 * CG_MIB)
enum { GPU_SPAN_FACTOR = 32, HOST_SPAN_FACTOR = 2 };

static bool is_on_gpu(const cg_area *area)
{
    return area->site == CG_SITE_DEVICE && cg_is_gpu(area->ledger->context);
}

// An area that may grow is a range once it is larger than this. The host's tables are small beside
// the rows, so for them quick moves matter more than a spare page.
static uint64_t largest_growing_block(const cg_area *area)
{
    if (area->site == CG_SITE_BESIDE_DEVICE)
        return LEAST_BESIDE_DEVICE;
    return area->site == CG_SITE_DEVICE ? LARGEST_GROWING_BLOCK : CG_PAGE_BYTES / 2;
}

static cgrt_memory_kind kind_of(const cg_area *area)
{
    return area->site == CG_SITE_DEVICE ? CGRT_MEMORY_DEVICE : CGRT_MEMORY_HOST;
}

static const cg_page_ops *pages_of(const cg_area *area)
{
    return is_on_gpu(area) ? area->ledger->context->backend->device_pages : &cg_host_pages;
}

static _Atomic uint64_t *tally_of(const cg_area *area)
{
    return area->site == CG_SITE_DEVICE ? &area->ledger->device_bytes : &area->ledger->host_bytes;
}

// Consumes `cause`.
static cgrt_error *suggest_host(const cg_area *area, cgrt_error *cause)
{
    if (area->site != CG_SITE_DEVICE || !area->ledger->has_rows_on_device || !cause ||
        !cg_is_exhaustion(cause))
        return cause;
    cgrt_error *error = cg_error_native(
        CGRT_ERROR_OUT_OF_MEMORY, cgrt_error_get_native_domain(cause),
        cgrt_error_get_native_code(cause),
        "%s; create or load the index with its rows on the host (CGRT_PLACEMENT_HOST), which "
        "leaves only their codes on the device, a byte for each value",
        cgrt_error_get_message(cause));
    cgrt_error_destroy(cause);
    return error;
}

// Returns where the addresses are, which is `wanted` only if those were free, or NULL.
static char *take_addresses(uint64_t wanted, uint64_t bytes)
{
    void *start = mmap(cg_pointer(wanted), bytes, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? NULL : start; // NOLINT(performance-no-int-to-ptr)
}

// The host copies too slowly to move a large area, and reserving room for it would count against
// `ulimit -v`. So each starts far from all others, between 32 and 64 TiB, where the system puts
// nothing, and takes the addresses behind it when it needs them. Multiples of the golden ratio
// spread any number of them evenly.
static uint64_t lonely_address(void)
{
    static _Atomic uint64_t made;
    uint64_t turn = (made++ + cg_address(&made)) * 0x9E3779B97F4A7C15U;
    return cg_round_down(((uint64_t)1 << 45) + (turn >> 19), CG_PAGE_BYTES);
}

static cgrt_error *reserve_on_gpu(cg_area *area, uint64_t bytes)
{
    cg_backend *backend = area->ledger->context->backend;
    uint64_t address = 0;
    uint64_t span = 2 * bytes > LARGEST_MOVE
                        ? cg_max(cg_round_up(backend->device.total_memory, CG_PAGE_BYTES), bytes)
                        : cg_min(GPU_SPAN_FACTOR * bytes, LARGEST_MOVE);
    while (span > bytes && cg_log_and_drop(backend->device_pages->reserve(backend, span, &address)))
        span = cg_max(cg_round_down(span / 2, CG_PAGE_BYTES), bytes);
    if (span == bytes)
        CG_TRY(backend->device_pages->reserve(backend, span, &address));
    area->start = cg_pointer(address);
    area->span = span;
    return NULL;
}

static cgrt_error *reserve_on_host(cg_area *area, uint64_t bytes)
{
    uint64_t wanted = lonely_address();
    area->start = take_addresses(wanted, bytes);
    if (!area->start)
        return cg_error_errno(errno, "reserving %s of addresses", CG_SIZE(bytes));
    area->span = bytes;
    area->is_lonely = cg_address(area->start) == wanted;
    // Where the system has fewer addresses, the area has neighbours, and needs room of its own.
    char *roomy = area->is_lonely ? NULL : take_addresses(0, HOST_SPAN_FACTOR * bytes);
    if (roomy) {
        munmap(area->start, bytes);
        area->start = roomy;
        area->span = HOST_SPAN_FACTOR * bytes;
    }
    return NULL;
}

static bool extend_span(cg_area *area, uint64_t bytes)
{
    uint64_t more = bytes - area->span;
    char *end = area->start + area->span;
    char *got = area->is_lonely ? take_addresses(cg_address(end), more) : NULL;
    if (got && got != end)
        munmap(got, more);
    if (got != end)
        return false;
    area->span = bytes;
    area->ledger->address_bytes += more;
    return true;
}

// Returns the device's address for the memory, or NULL if it is not pinned.
static char *pin(cg_backend *backend, char *memory, uint64_t bytes)
{
    // The driver would fault the pages in while it holds up every other thread's calls.
    for (uint64_t at = 0, step = cg_host_page_bytes(); at < bytes; at += step)
        memory[at] = 0;
    if (cg_log_and_drop(backend->ops->memory.host_register(memory, bytes)))
        return NULL;
    cgrt_memory_info info;
    backend->ops->memory.pointer_query(backend, memory, &info);
    if (!info.device_pointer)
        cg_log_and_drop(backend->ops->memory.host_unregister(memory));
    return info.device_pointer;
}

static void pin_next_piece(cg_area *area, uint64_t bytes)
{
    cg_backend *backend = area->ledger->context->backend;
    char *piece = area->start + area->backed;
    char *on_device = area->pinned == area->backed ? pin(backend, piece, bytes) : NULL;
    if (on_device == piece) {
        area->pinned += bytes;
    } else if (on_device) {
        cg_log_and_drop(backend->ops->memory.host_unregister(piece));
        area->needs_alias = true;
    }
}

// For a new area, which has no contents yet.
static void pin_as_one_piece(cg_area *area)
{
    if (area->pinned)
        return;
    area->alias = pin(area->ledger->context->backend, area->start, area->backed);
    if (!area->alias)
        return;
    area->pinned = area->piece_ends[0] = area->backed;
    area->piece_count = 1;
}

typedef struct piece_request {
    const cg_area *area;
    uint64_t bytes;
} piece_request;

static cgrt_error *check_room(void *argument)
{
    const piece_request *request = argument;
    return cg_supply_check_room(request->area->ledger->context->backend, request->bytes);
}

static cgrt_error *map_piece(void *argument)
{
    const piece_request *request = argument;
    const cg_area *area = request->area;
    cg_backend *backend = area->ledger->context->backend;
    uint64_t address = cg_address(area->start) + area->backed;
    if (!is_on_gpu(area))
        return cg_host_pages.map(backend, address, request->bytes);
    CG_TRY(check_room(argument));
    return cg_cuda_column_ops.map_piece(backend, address, request->bytes);
}

static cgrt_error *add_piece(cg_area *area, uint64_t bytes)
{
    cgrt_context *context = area->ledger->context;
    CG_TRY(cg_alloc_or_reclaim(context, kind_of(area), bytes, map_piece,
                               &(piece_request){area, bytes}));
    cg_count_held(context, CG_HOLDER_INDEXES, kind_of(area), (int64_t)bytes);
    if (area->site == CG_SITE_BESIDE_DEVICE)
        pin_next_piece(area, bytes);
    area->backed += bytes;
    area->piece_ends[area->piece_count++] = area->backed;
    *tally_of(area) += bytes;
    return NULL;
}

static uint64_t last_piece_start(const cg_area *area)
{
    return area->piece_count > 1 ? area->piece_ends[area->piece_count - 2] : 0;
}

static void drop_piece(cg_area *area)
{
    cg_backend *backend = area->ledger->context->backend;
    uint64_t offset = last_piece_start(area);
    uint64_t bytes = area->backed - offset;
    if (area->pinned > offset) {
        cg_log_and_drop(backend->ops->memory.host_unregister(area->start + offset));
        area->pinned = offset;
    }
    pages_of(area)->unmap(backend, cg_address(area->start) + offset, bytes);
    area->backed = offset;
    area->piece_count--;
    cg_count_held(area->ledger->context, CG_HOLDER_INDEXES, kind_of(area), -(int64_t)bytes);
    *tally_of(area) -= bytes;
}

void cg_area_trim(cg_area *area, uint64_t bytes, uint64_t *allowance)
{
    while (area->piece_count && last_piece_start(area) >= bytes && *allowance) {
        uint64_t cost = area->backed - last_piece_start(area);
        *allowance -=
            cg_min(is_on_gpu(area) ? cg_max(cost, LEAST_UNMAPPING_COST) : cost, *allowance);
        drop_piece(area);
    }
    if (!area->is_lonely || area->span <= area->backed)
        return;
    munmap(area->start + area->backed, area->span - area->backed);
    area->ledger->address_bytes -= area->span - area->backed;
    area->span = area->backed;
    if (!area->span)
        area->start = NULL;
}

// Asking a driver for memory is slow, so a large area takes a little more than it needs.
static uint64_t growth_step(const cg_area *area)
{
    uint64_t most = is_on_gpu(area) ? CG_LARGEST_PIECE : 4 * CG_MIB;
    return cg_max(cg_round_down(cg_min(area->backed / 64, most), CG_PAGE_BYTES), CG_PAGE_BYTES);
}

void cg_area_trim_slack(cg_area *area, uint64_t bytes, uint64_t *allowance)
{
    if (area->span && area->backed > bytes + 3 * growth_step(area))
        cg_area_trim(area, bytes + 1, allowance);
}

static cgrt_error *make_room_for_pieces(cg_area *area, uint64_t more)
{
    if (area->piece_count + more <= area->piece_room)
        return NULL;
    uint64_t *ends = calloc(2 * area->piece_count + more, sizeof *ends);
    if (!ends)
        return cg_error_no_host_memory();
    if (area->piece_count)
        memcpy(ends, area->piece_ends, area->piece_count * sizeof *ends);
    free(area->piece_ends);
    area->piece_ends = ends;
    area->piece_room = 2 * area->piece_count + more;
    return NULL;
}

static cgrt_error *back(cg_area *area, uint64_t bytes)
{
    uint64_t piece = is_on_gpu(area)                       ? CG_LARGEST_PIECE
                     : area->site == CG_SITE_BESIDE_DEVICE ? LARGEST_PINNED_PIECE
                                                           : CG_PAGE_BYTES;
    uint64_t before = area->backed;
    cgrt_error *error = make_room_for_pieces(area, cg_div_ceil(bytes - before, piece));
    // Filling the card piece by piece, only to fail, would make searches fail meanwhile.
    if (!error && is_on_gpu(area) && bytes - before > piece)
        error = cg_alloc_or_reclaim(area->ledger->context, CGRT_MEMORY_DEVICE, bytes - before,
                                    check_room, &(piece_request){area, bytes - before});
    while (!error && area->backed < bytes)
        error = add_piece(area, cg_min(bytes - area->backed, piece));
    if (error)
        cg_area_trim(area, before, &(uint64_t){UINT64_MAX});
    return suggest_host(area, error);
}

// The host grants any amount, and then kills the process that uses it.
static cgrt_error *check_size(const cg_area *area, uint64_t bytes)
{
    cg_ledger *ledger = area->ledger;
    uint64_t wanted = *tally_of(area) + bytes - area->backed;
    // Reading a container's limit is slow, but the limit can be raised.
    if (area->site != CG_SITE_DEVICE && wanted > ledger->host_limit)
        ledger->host_limit = cg_host_memory_bytes();
    uint64_t total = area->site == CG_SITE_DEVICE ? ledger->context->backend->device.total_memory
                                                  : ledger->host_limit;
    if (wanted <= total)
        return NULL;
    bool is_device = area->site == CG_SITE_DEVICE && cg_device_has_own_memory(ledger->context);
    return suggest_host(area,
                        cg_error(CGRT_ERROR_OUT_OF_MEMORY, "the index needs %s, but the %s has %s",
                                 CG_SIZE(wanted), is_device ? "device" : "host", CG_SIZE(total)));
}

cgrt_error *cg_area_grow(cg_area *area, uint64_t bytes, bool *in_place)
{
    *in_place = bytes <= area->backed;
    if (*in_place || !area->span || area->alias)
        return NULL;
    CG_TRY(check_size(area, bytes));
    uint64_t least = cg_round_up(bytes, CG_PAGE_BYTES);
    uint64_t roomy = cg_max(least, area->backed + growth_step(area));
    *in_place = least <= area->span || extend_span(area, roomy);
    return *in_place ? back(area, cg_min(roomy, area->span)) : NULL;
}

static cgrt_error *take_block(cg_area *area, uint64_t bytes)
{
    void *block = NULL;
    if (is_on_gpu(area))
        CG_TRY(suggest_host(
            area, cg_pool_alloc(area->ledger->context->memory->operands, NULL, bytes, &block)));
    else if (!(block = area->allocation = malloc(bytes + CG_ALIGNMENT)))
        return cg_error_no_host_memory();
    area->start = (char *)block + -cg_address(block) % CG_ALIGNMENT;
    area->backed = bytes;
    *tally_of(area) += bytes;
    area->ledger->address_bytes += bytes;
    return NULL;
}

static cgrt_error *take_range(cg_area *area, uint64_t bytes)
{
    CG_TRY(check_size(area, bytes));
    CG_TRY((is_on_gpu(area) ? reserve_on_gpu : reserve_on_host)(area, bytes));
    area->ledger->address_bytes += area->span;
    CG_TRY(back(area, bytes));
    if (area->needs_alias)
        pin_as_one_piece(area);
    return NULL;
}

cgrt_error *cg_area_create(cg_ledger *ledger, cg_site site, uint64_t bytes, bool grows,
                           cg_area **area)
{
    cg_area *made = calloc(1, sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    made->ledger = ledger;
    made->site =
        site == CG_SITE_BESIDE_DEVICE && bytes <= LEAST_BESIDE_DEVICE ? CG_SITE_DEVICE : site;
    bool is_block = made->site != CG_SITE_BESIDE_DEVICE &&
                    bytes <= (grows ? largest_growing_block(made) : LARGEST_BLOCK);
    cgrt_error *error = is_block ? take_block(made, cg_round_up(cg_max(bytes, 1), CG_ALIGNMENT))
                                 : take_range(made, cg_round_up(bytes, CG_PAGE_BYTES));
    if (error)
        cg_area_destroy(made);
    else
        *area = made;
    return error;
}

void cg_area_destroy(cg_area *area)
{
    if (!area)
        return;
    cgrt_context *context = area->ledger->context;
    cg_area_trim(area, 0, &(uint64_t){UINT64_MAX});
    if (area->span)
        pages_of(area)->release(context->backend, cg_address(area->start), area->span);
    else if (is_on_gpu(area))
        cg_log_and_drop(cg_pool_free(context->memory->operands, NULL, area->start));
    free(area->allocation);
    *tally_of(area) -= area->backed;
    area->ledger->address_bytes -= area->span + area->backed;
    free(area->piece_ends);
    free(area);
}

uint64_t cg_area_roomy_size(const cg_area *area, uint64_t bytes)
{
    if (bytes < LARGEST_GROWING_BLOCK)
        return bytes + bytes / 4;
    return area && area->alias ? bytes + bytes / 8 : bytes;
}

bool cg_area_is_oversized(const cg_area *area, uint64_t bytes)
{
    if (!area->span)
        return area->backed > 2 * bytes + 4 * CG_KIB;
    if (bytes < largest_growing_block(area) / 2)
        return true;
    // Trimming cannot free the rest of the piece in which the bytes end.
    return last_piece_start(area) <= bytes && area->backed > bytes + bytes / 4 + 2 * CG_PAGE_BYTES;
}

cg_row_home cg_area_home(const cg_area *area)
{
    if (!area || area->site == CG_SITE_DEVICE)
        return CG_ROWS_ON_DEVICE;
    return area->pinned == area->backed ? CG_ROWS_PINNED : CG_ROWS_PAGEABLE;
}

cgrt_error *cg_area_fill(cg_area *area, const void *host, uint64_t bytes)
{
    if (is_on_gpu(area))
        return cg_cuda_column_ops.upload(area->ledger->context->backend, area->start, host, bytes);
    memcpy(area->start, host, bytes);
    return NULL;
}

cgrt_error *cg_host_array_fit(cg_ledger *ledger, cg_area **array, uint64_t bytes, uint64_t used,
                              cg_turnstile *lock)
{
    cg_area *old = *array;
    bool stays = false;
    if (old) {
        CG_TRY(cg_area_grow(old, bytes, &stays));
        cg_area_trim_slack(old, bytes, &(uint64_t){UINT64_MAX});
    }
    if (stays && !cg_area_is_oversized(old, bytes))
        return NULL;
    cg_area *made = NULL;
    CG_TRY(cg_area_create(ledger, CG_SITE_HOST, cg_area_roomy_size(old, bytes), true, &made));
    if (old)
        memcpy(made->start, old->start, used);
    if (lock)
        cg_turnstile_enter(lock);
    *array = made;
    if (lock)
        cg_turnstile_leave(lock);
    cg_area_destroy(old);
    return NULL;
}
