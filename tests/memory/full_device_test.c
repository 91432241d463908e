// A card that runs out, and drivers unlike the usual one. The backend's operations are wrapped, so
// that any device acts as a card of 64 MiB with the quirks that a case asks for.
#include "buffer/buffer.h"
#include "memory/supply.h"
#include "support/buffers.h"

#include <stdlib.h>
#include <string.h>

#define CARD (64 * MIB)

enum { OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NOT_READY = 600, NOT_SUPPORTED = 801 };

static struct mock {
    cg_backend_ops real;
    cg_page_ops real_pages;
    cg_sharing_ops real_sharing;
    _Atomic uint64_t used;
    // What running out looks like; 0 for a driver that just goes on.
    int32_t refusal;
    bool no_pinned;
    bool no_addresses;
    bool no_rdma;
    bool no_descriptors;
    cgrt_memory_kind last_kind;
    uint64_t opened_to_peers;
} card;

static cgrt_error *charge(uint64_t bytes)
{
    if (card.refusal && card.used + bytes > CARD)
        return cg_error_cuda(card.refusal, NULL);
    card.used += bytes;
    return NULL;
}

static cgrt_error *free_bytes(cg_backend *backend, uint64_t *bytes)
{
    (void)backend;
    *bytes = CARD - cg_min(card.used, CARD);
    return NULL;
}

static cgrt_error *reserve(cg_backend *backend, uint64_t bytes, uint64_t *address)
{
    return card.no_addresses ? cg_error_cuda(OUT_OF_MEMORY, NULL)
                             : card.real_pages.reserve(backend, bytes, address);
}

static cgrt_error *map(cg_backend *backend, uint64_t address, uint64_t bytes)
{
    CG_TRY(charge(bytes));
    return card.real_pages.map(backend, address, bytes);
}

static void unmap(cg_backend *backend, uint64_t address, uint64_t bytes)
{
    card.used -= bytes;
    card.real_pages.unmap(backend, address, bytes);
}

static cgrt_error *region_alloc(cg_backend *backend, cgrt_memory_kind kind, uint64_t bytes,
                                void **region)
{
    card.last_kind = kind;
    if (kind == CGRT_MEMORY_PINNED && card.no_pinned)
        return cg_error_cuda(OUT_OF_MEMORY, NULL);
    CG_TRY(charge(cg_is_on_host(kind) ? 0 : bytes));
    return card.real.memory.region_alloc(backend, kind, bytes, region);
}

static void region_free(cg_backend *backend, cgrt_memory_kind kind, void *region, uint64_t bytes)
{
    card.used -= cg_is_on_host(kind) ? 0 : bytes;
    card.real.memory.region_free(backend, kind, region, bytes);
}

static cgrt_error *refuse_prefetch(cg_queue *queue, const void *memory, uint64_t bytes, bool inward)
{
    (void)queue;
    (void)memory;
    (void)bytes;
    (void)inward;
    return cg_error_cuda(INVALID_DEVICE, NULL);
}

static cgrt_error *create_shared(cg_backend *backend, uint64_t address, uint64_t bytes,
                                 bool for_rdma, int *descriptor)
{
    if (card.no_descriptors || (for_rdma && card.no_rdma))
        return cg_error_cuda(for_rdma ? INVALID_DEVICE : NOT_SUPPORTED, NULL);
    CG_TRY(charge(bytes));
    return card.real_sharing.create(backend, address, bytes, for_rdma, descriptor);
}

static cgrt_error *refuse_dmabuf(cg_backend *backend, uint64_t address, uint64_t bytes, int *made)
{
    (void)backend;
    (void)address;
    (void)bytes;
    *made = -1;
    return cg_error_cuda(NOT_SUPPORTED, "exporting a dma-buf");
}

static cg_memory_ops *memory_ops(const rig *r)
{
    return cg_pointer(cg_address(&r->context->backend->ops->memory));
}

static void with_small_card(const rig *real, void (*test)(const rig *r))
{
    static cg_page_ops pages;
    static cg_sharing_ops sharing;
    rig r = {.context = context_like(real), .gpu = real->gpu};
    cg_backend *backend = r.context->backend;
    card = (struct mock){*backend->ops, *backend->device_pages, .refusal = OUT_OF_MEMORY};
    pages = (cg_page_ops){reserve, card.real_pages.release, map, unmap};
    backend->device_pages = r.context->memory->scratch->heap.pages = &pages;
    memory_ops(&r)->traits = (cg_memory_traits){0};
    memory_ops(&r)->free_bytes = free_bytes;
    memory_ops(&r)->region_alloc = region_alloc;
    memory_ops(&r)->region_free = region_free;
    if (backend->sharing) {
        sharing = card.real_sharing = *backend->sharing;
        sharing.create = create_shared;
        sharing.export_dmabuf = refuse_dmabuf;
        backend->sharing = &sharing;
    }
    r.stream = role_stream(&r, CGRT_ROLE_GENERAL);
    cgrt_pool_config config = pool_config(CGRT_MEMORY_DEVICE, 2 * CARD);
    config.release_threshold = 1;
    r.pool = pool_from(&r, config);
    test(&r);
    cgrt_pool_destroy(r.pool);
    cgrt_stream_destroy(r.stream);
    cgrt_context_destroy(r.context);
}

static cgrt_memory_usage usage_of(const rig *r)
{
    cgrt_memory_usage usage;
    cgrt_memory_usage_init(&usage, sizeof usage);
    MUST(cgrt_memory_get_usage(r->context, &usage));
    return usage;
}

static cgrt_memory_info info_of(const rig *r, const void *pointer)
{
    cgrt_memory_info info;
    cgrt_memory_info_init(&info, sizeof info);
    MUST(cgrt_memory_query(r->context, pointer, &info));
    return info;
}

static bool runs_out(const rig *r, uint64_t bytes, const char *text)
{
    void *block = NULL;
    return fails_with(cgrt_pool_alloc(r->pool, r->stream, bytes, &block), CGRT_ERROR_OUT_OF_MEMORY,
                      text);
}

static void test_trimming(const rig *r)
{
    cgrt_pool *scratch = r->context->memory->scratch;
    cgrt_pool *other = pool_from(r, pool_config(CGRT_MEMORY_DEVICE, CARD));
    cgrt_pool_config config = pool_config(CGRT_MEMORY_DEVICE, 8 * MIB);
    config.mode = CGRT_POOL_GREEDY;
    cgrt_pool *greedy = pool_from(r, config);
    delay(r->stream, 20000);
    MUST(cgrt_pool_free(other, r->stream, take(other, r->stream, 24 * MIB)));
    MUST(cgrt_pool_free(scratch, r->stream, take(scratch, r->stream, 16 * MIB)));
    cgrt_memory_usage usage = usage_of(r);
    ok(usage.free_bytes == 16 * MIB && usage.pool_bytes == 32 * MIB &&
           usage.scratch_bytes == 16 * MIB && usage.total_bytes > CARD,
       "the usage shows what is free, and who holds the rest");
    void *block = take(r->pool, r->stream, 56 * MIB);
    ok(!pool_stats(other).reserved_bytes && !usage_of(r).scratch_bytes &&
           pool_stats(greedy).reserved_bytes == 8 * MIB && !pool_stats(r->pool).failed_allocations,
       "other pools and the scratch give way, even with frees pending, but not a greedy pool");
    MUST(cgrt_pool_free(r->pool, r->stream, block));

    cg_thread_state saved;
    void *rows = NULL;
    MUST(cg_enter(r->context, NULL, &saved));
    MUST(cg_region_alloc(r->context, CG_HOLDER_INDEXES, CGRT_MEMORY_DEVICE, 40 * MIB, &rows));
    ok(usage_of(r).index_bytes == 40 * MIB && !pool_stats(r->pool).reserved_bytes,
       "they give way to an index too");
    const char *holders =
        "16.0 MiB is free; this context holds 8.0 MiB in pools, 40.0 MiB in indexes";
    ok(runs_out(r, 20 * MIB, holders) && pool_stats(r->pool).failed_allocations == 1 &&
           fails_with(
               cg_region_alloc(r->context, CG_HOLDER_INDEXES, CGRT_MEMORY_DEVICE, 20 * MIB, &block),
               CGRT_ERROR_OUT_OF_MEMORY, holders),
       "when that is not enough, the error lists who holds what");
    cg_region_free(r->context, CG_HOLDER_INDEXES, CGRT_MEMORY_DEVICE, rows, 40 * MIB);
    cg_leave(r->context, &saved);
    cgrt_pool_destroy(other);
    cgrt_pool_destroy(greedy);
}

typedef struct cache {
    const rig *r;
    cgrt_pool *pool;
    void *blocks[8];
    unsigned count;
    unsigned calls;
    bool lies;
    bool as_documented;
} cache;

static bool evict_one(cgrt_memory_kind kind, uint64_t bytes, void *user_data)
{
    cache *held = user_data;
    held->calls++;
    held->as_documented &= kind == CGRT_MEMORY_DEVICE && bytes >= 20 * MIB;
    if (held->calls == 1)
        held->as_documented &= runs_out(held->r, CARD, "no more") &&
                               fails_with(cgrt_memory_set_hook(held->r->context, NULL, NULL),
                                          CGRT_ERROR_WOULD_BLOCK, "inside a hook");
    if (!held->count)
        return held->lies;
    MUST(cgrt_pool_free(held->pool, held->r->stream, held->blocks[--held->count]));
    return true;
}

static void test_hook(const rig *r)
{
    cache held = {r, pool_from(r, pool_config(CGRT_MEMORY_DEVICE, CARD)), .as_documented = true};
    while (held.count < COUNT(held.blocks))
        held.blocks[held.count++] = take(held.pool, r->stream, 8 * MIB);
    MUST(cgrt_memory_set_hook(r->context, evict_one, &held));
    void *block = take(r->pool, r->stream, 20 * MIB);
    ok(held.calls == 3 && held.as_documented,
       "the hook is asked until there is room, never from itself");
    MUST(cgrt_pool_free(r->pool, r->stream, block));
    MUST(cgrt_pool_free(held.pool, r->stream, take(held.pool, r->stream, 32 * MIB)));
    ok(held.calls == 4, "it is asked at a pool's own limit too");
    held.calls = 1;
    ok(runs_out(r, CARD + MIB, "no more") && held.calls == 6, "it is left alone once it says no");
    held.lies = true;
    ok(runs_out(r, CARD + MIB, "no more") && held.calls == 6 + CGRT_MEMORY_HOOK_CALLS,
       "one that always says yes cannot hang the call");

    held = (cache){r, held.pool, {take(held.pool, r->stream, 48 * MIB)}, 1, 1, false, true};
    cg_thread_state saved;
    void *rows = NULL;
    MUST(cg_enter(r->context, NULL, &saved));
    MUST(cg_region_alloc(r->context, CG_HOLDER_INDEXES, CGRT_MEMORY_DEVICE, 40 * MIB, &rows));
    ok(held.calls == 2 &&
           fails_with(
               cg_region_alloc(r->context, CG_HOLDER_INDEXES, CGRT_MEMORY_DEVICE, CARD, &block),
               CGRT_ERROR_OUT_OF_MEMORY, "no more") &&
           held.calls == 3,
       "an index's allocation asks it too, until it says no");
    cg_region_free(r->context, CG_HOLDER_INDEXES, CGRT_MEMORY_DEVICE, rows, 40 * MIB);
    cg_leave(r->context, &saved);
    MUST(cgrt_memory_set_hook(r->context, NULL, NULL));
    cgrt_pool_destroy(held.pool);
}

static void test_spilling(const rig *r)
{
    cgrt_pool_config config = pool_config(CGRT_MEMORY_DEVICE, 2 * CARD);
    config.spill_size = 16 * MIB;
    cgrt_pool *pool = pool_from(r, config);
    void *resident = take(pool, r->stream, 60 * MIB);
    float *spilled = take(pool, r->stream, 10 * MIB);
    cgrt_pool_stats stats = pool_stats(pool);
    ok(info_of(r, resident).kind == CGRT_MEMORY_DEVICE &&
           info_of(r, spilled).kind == CGRT_MEMORY_PINNED && stats.spilled_bytes == 10 * MIB &&
           stats.requested_bytes == 60 * MIB && usage_of(r).host_bytes >= 10 * MIB &&
           usage_of(r).pool_bytes == stats.reserved_bytes && usage_of(r).host_bytes < 60 * MIB,
       "a pool that may spill hands out pinned memory, and says how much");
    cgrt_similarity_desc desc;
    cgrt_similarity_desc_init(&desc, sizeof desc);
    desc.query_count = desc.corpus_count = 1;
    desc.dim = 2;
    memcpy(spilled, (const float[]){3, 4, 4, 3}, 4 * sizeof(float));
    MUST(cgrt_similarity_compute(r->stream, &desc, spilled, NULL, spilled + 2, NULL, spilled + 4));
    MUST(cgrt_stream_synchronize(r->stream));
    ok(spilled[4] > 0.95999F && spilled[4] < 0.96001F, "a kernel reads and writes it");
    void *refused = NULL;
    ok(fails_with(cgrt_pool_alloc(pool, r->stream, 10 * MIB, &refused), CGRT_ERROR_OUT_OF_MEMORY,
                  "cannot spill"),
       "spilling has its own limit");
    MUST(cgrt_pool_record_stream(pool, r->stream, spilled));
    MUST(cgrt_pool_free(pool, r->stream, spilled));
    MUST(cgrt_pool_free(pool, r->stream, resident));
    stats = pool_stats(pool);
    ok(!stats.spilled_bytes && stats.peak_spilled_bytes == 10 * MIB &&
           stats.spilled_allocations == 1 &&
           is_invalid(cgrt_pool_free(pool, r->stream, spilled), "freed already"),
       "a spilled block is freed like any other");
    cgrt_pool_destroy(pool);
    config.kind = CGRT_MEMORY_PINNED;
    ok(is_invalid(cgrt_pool_create(r->context, &config, &pool), "device memory only"),
       "only a device pool can spill");
}

static void test_write_combined(const rig *r)
{
    cgrt_pool_config config = pool_config(CGRT_MEMORY_PINNED, CARD);
    config.flags = CGRT_POOL_WRITE_COMBINED;
    cgrt_pool *pool = pool_from(r, config);
    char *source = take(pool, NULL, MIB);
    bool asked = card.last_kind == CG_MEMORY_WRITE_COMBINED;
    void *target = take(r->pool, r->stream, MIB);
    memset(source, 7, MIB);
    MUST(cgrt_memory_copy(r->stream, target, source, MIB));
    MUST(cgrt_memory_fill(r->stream, source, 8, MIB));
    ok(asked && info_of(r, source).kind == CGRT_MEMORY_PINNED && source[MIB - 1] == 8 &&
           holds_byte(r->stream, target, 7, MIB),
       "write-combined memory is pinned memory that the device reads and writes");
    MUST(cgrt_pool_free(pool, NULL, source));
    MUST(cgrt_pool_free(r->pool, r->stream, target));
    cgrt_pool_destroy(pool);
    config.kind = CGRT_MEMORY_DEVICE;
    ok(is_invalid(cgrt_pool_create(r->context, &config, &pool), "pinned memory only"),
       "no other kind can be write-combined");
}

static cgrt_error *open_to_peers(cg_backend *backend, uint64_t address, uint64_t bytes)
{
    card.opened_to_peers += bytes;
    return card.real.memory.open_to_peers ? card.real.memory.open_to_peers(backend, address, bytes)
                                          : NULL;
}

static void test_peer_access(const rig *r)
{
    memory_ops(r)->open_to_peers = open_to_peers;
    cgrt_pool_config config = pool_config(CGRT_MEMORY_DEVICE, CARD);
    config.flags = CGRT_POOL_PEER_ACCESS;
    cgrt_pool *pool = pool_from(r, config);
    MUST(cgrt_pool_free(r->pool, NULL, take(r->pool, NULL, 2 * MIB)));
    MUST(cgrt_pool_free(pool, NULL, take(pool, NULL, 4 * MIB)));
    MUST(cgrt_pool_free(pool, NULL, take(pool, NULL, 10 * MIB)));
    cgrt_pool_destroy(pool);
    config.strategy = CGRT_POOL_DRIVER;
    ok(card.opened_to_peers == 10 * MIB &&
           is_invalid(cgrt_pool_create(r->context, &config, &pool), "best fit only"),
       "each page of a pool for peers is opened to them, and no other pool's");
}

static void test_greedy_share(const rig *r)
{
    r->context->backend_kind = CGRT_BACKEND_CUDA; // so that the pool asks the card, not the host
    void *model = take(r->pool, r->stream, 32 * MIB);
    cgrt_pool_config config = pool_config(CGRT_MEMORY_DEVICE, CGRT_AUTO);
    config.mode = CGRT_POOL_GREEDY;
    cgrt_pool *greedy = pool_from(r, config);
    ok(pool_stats(greedy).reserved_bytes == 24 * MIB, "a greedy pool takes 3/4 of what is free");
    cgrt_pool *plain = NULL;
    MUST(cgrt_pool_create(r->context, NULL, &plain));
    ok(pool_stats(plain).reserved_bytes == 6 * MIB, "a default pool starts smaller on a full card");
    cgrt_pool_destroy(plain);
    config.reserve = 16 * MIB;
    ok(fails_with(cgrt_pool_create(r->context, &config, &plain), CGRT_ERROR_OUT_OF_MEMORY,
                  "8.0 MiB that is free"),
       "a reserve that leaves a greedy pool nothing is an error");
    cgrt_pool_destroy(greedy);
    MUST(cgrt_pool_free(r->pool, r->stream, model));
}

static void test_ways_of_running_out(const rig *r)
{
    card.refusal = NOT_READY;
    ok(runs_out(r, CARD + MIB, "no more to give"), "error 600 from an allocation is out of memory");
    card.refusal = 0;
    memory_ops(r)->traits.overcommits = true;
    ok(runs_out(r, CARD + MIB, "64.0 MiB is free") && !card.used,
       "a driver that would page to the host is not asked for more than is free");
    memory_ops(r)->traits.integrated = true;
    MUST(cgrt_pool_free(r->pool, r->stream, take(r->pool, r->stream, CARD + MIB)));
    ok(usage_of(r).free_bytes > CARD, "an integrated card may use what the host can reclaim");
}

static void test_no_addresses(const rig *r)
{
    card.no_addresses = true;
    void *block = take(r->pool, r->stream, 5 * MIB);
    MUST(cgrt_memory_fill(r->stream, block, 3, 5 * MIB));
    ok(card.last_kind == CGRT_MEMORY_DEVICE && info_of(r, block).size == 5 * MIB &&
           holds_byte(r->stream, block, 3, 5 * MIB),
       "with no addresses to reserve, a pool grows by regions");
    MUST(cgrt_pool_free(r->pool, r->stream, block));
}

static void test_managed_without_concurrency(const rig *r)
{
    memory_ops(r)->traits.managed_needs_idle_device = true;
    memory_ops(r)->prefetch = refuse_prefetch;
    cgrt_pool *pool = pool_from(r, pool_config(CGRT_MEMORY_MANAGED, CARD));
    char *block = take(pool, NULL, MIB);
    MUST(cgrt_memory_prefetch(r->stream, block, MIB, CGRT_MEMORY_DEVICE));
    MUST(cgrt_memory_fill(r->stream, block, 5, MIB));
    ok(card.last_kind == CGRT_MEMORY_PINNED && block[MIB - 1] == 5 &&
           info_of(r, block).kind == CGRT_MEMORY_MANAGED,
       "where the host could fault on managed memory, pinned memory stands in");
    MUST(cgrt_pool_free(pool, NULL, block));
    cgrt_pool_destroy(pool);
}

static void test_no_pinned_memory(const rig *r)
{
    card.no_pinned = true;
    char *bytes = random_bytes(5 * MIB, 1);
    cgrt_file *file = file_of(scratch_file(bytes, 5 * MIB), 0);
    void *block = take(r->pool, NULL, 5 * MIB);
    cgrt_buffer *buffer = wrap(r, block, 5 * MIB);
    buffer->kind = CGRT_MEMORY_DEVICE; // also on the CPU, so that the ring stages
    cgrt_ring *ring = ring_of(r, 1);
    MUST(cgrt_ring_read(ring, buffer, 0, file, 0, 5 * MIB, 0));
    const cgrt_completion done = complete(ring);
    ok(!done.error_number && done.route & CGRT_ROUTE_STAGED &&
           holds_bytes(r, block, bytes, 5 * MIB),
       "with no pinned memory left, files and copies still reach the device");
    cgrt_ring_destroy(ring);
    cgrt_buffer_destroy(buffer);
    cgrt_file_destroy(file);
    MUST(cgrt_pool_free(r->pool, NULL, block));
    free(bytes);
}

static bool shares_by(const rig *r, unsigned method)
{
    cgrt_buffer *buffer = buffer_of(r, CGRT_MEMORY_DEVICE, 4 * MIB);
    bool right = buffer->offer.method == method && usage_of(r).buffer_bytes == 4 * MIB &&
                 holds_byte(r->stream, address_of(buffer), 0, 4 * MIB);
    cgrt_buffer_destroy(buffer);
    return right && !usage_of(r).buffer_bytes;
}

static void test_refused_sharing(const rig *r)
{
    MUST(cgrt_pool_free(r->pool, r->stream, take(r->pool, r->stream, CARD)));
    ok(shares_by(r, CG_SHARE_DEVICE_PAGES), "pools give way to a buffer");
    card.no_rdma = true;
    ok(shares_by(r, CG_SHARE_DEVICE_PAGES), "a buffer does without GPUDirect if that is refused");
    card.no_descriptors = true;
    ok(shares_by(r, CG_SHARE_IPC_HANDLE), "and has an IPC handle if a descriptor is refused");
    ok(fails_with(cgrt_direct_path_check(r->context, CGRT_DIRECT_SHARING), CGRT_ERROR_UNSUPPORTED,
                  "no descriptor") &&
           fails_with(cgrt_direct_path_check(r->context, CGRT_DIRECT_DMABUF),
                      CGRT_ERROR_UNSUPPORTED, "dma-buf"),
       "paths that the driver claims and then refuses are reported as missing");
}

static void run(rig *r)
{
    void (*const tests[])(const rig *) = {test_trimming,
                                          test_hook,
                                          test_spilling,
                                          test_write_combined,
                                          test_peer_access,
                                          test_greedy_share,
                                          test_ways_of_running_out,
                                          test_no_addresses,
                                          test_managed_without_concurrency,
                                          test_no_pinned_memory};
    for (size_t i = 0; i < COUNT(tests); i++)
        with_small_card(r, tests[i]);
    if (r->gpu)
        with_small_card(r, test_refused_sharing);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
