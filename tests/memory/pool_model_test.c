// A million seeded operations against a sorted list of the live blocks.
#include "support/rig.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_LIVE = 400 };
static const uint64_t LIMIT = 192 * MIB;

typedef struct span {
    char *start;
    uint64_t bytes;
} span;

typedef struct model {
    span live[MOST_LIVE];
    size_t count;
    uint64_t rounded_bytes;
    cgrt_pool_stats stats;
    unsigned overlaps;
    unsigned wrong_refusals;
} model;

typedef struct walk {
    const model *expected;
    size_t next_live;
    char *end;
    bool after_free;
    uint64_t free_blocks;
    bool right;
} walk;

static uint64_t rounded(uint64_t bytes)
{
    return (bytes + 255) / 256 * 256;
}

static void model_add(model *m, span added)
{
    size_t place = 0;
    while (place < m->count && m->live[place].start < added.start)
        place++;
    m->overlaps += place > 0 && m->live[place - 1].start + m->live[place - 1].bytes > added.start;
    m->overlaps += place < m->count && added.start + added.bytes > m->live[place].start;
    memmove(&m->live[place + 1], &m->live[place], (m->count++ - place) * sizeof(span));
    m->live[place] = added;
    m->rounded_bytes += rounded(added.bytes);
    m->stats.allocations++;
    m->stats.requested_bytes += added.bytes;
    if (m->stats.requested_bytes > m->stats.peak_requested_bytes)
        m->stats.peak_requested_bytes = m->stats.requested_bytes;
}

static void free_one(const rig *r, cgrt_pool *pool, model *m, size_t place)
{
    MUST(cgrt_pool_free(pool, r->stream, m->live[place].start));
    m->rounded_bytes -= rounded(m->live[place].bytes);
    m->stats.frees++;
    m->stats.requested_bytes -= m->live[place].bytes;
    memmove(&m->live[place], &m->live[place + 1], (--m->count - place) * sizeof(span));
}

static void allocate_one(const rig *r, cgrt_pool *pool, model *m, uint64_t random)
{
    // Sizes are spread evenly over their logarithm, and now and then one cannot fit.
    uint64_t bytes =
        random % 5003 == 0 ? LIMIT : 1 + (random >> 32) % ((uint64_t)2 << (random >> 8) % 21);
    void *block = NULL;
    cgrt_error *error = cgrt_pool_alloc(pool, r->stream, bytes, &block);
    m->wrong_refusals += (error != NULL) != (m->rounded_bytes + rounded(bytes) > LIMIT);
    m->stats.failed_allocations += error != NULL;
    if (!error)
        model_add(m, (span){block, bytes});
    cgrt_error_destroy(error);
}

static bool visit(void *block, uint64_t bytes, cgrt_block_state state, void *argument)
{
    walk *w = argument;
    w->right &= !w->end || block == w->end;
    w->end = (char *)block + bytes;
    if (state == CGRT_BLOCK_LIVE) {
        const span *expected = &w->expected->live[w->next_live++ % MOST_LIVE];
        w->right &= block == expected->start && bytes == rounded(expected->bytes);
    } else {
        w->right &= state == CGRT_BLOCK_FREE && !w->after_free;
        w->free_blocks++;
    }
    w->after_free = state != CGRT_BLOCK_LIVE;
    return true;
}

static bool agrees(const rig *r, cgrt_pool *pool, const model *m, uint64_t random)
{
    MUST(cgrt_stream_synchronize(r->stream));
    walk w = {.expected = m, .right = true};
    MUST(cgrt_pool_walk(pool, visit, &w));
    cgrt_pool_stats got = pool_stats(pool);
    for (size_t i = 0; i < m->count; i += 16) {
        cgrt_memory_info info;
        cgrt_memory_info_init(&info, sizeof info);
        MUST(cgrt_memory_query(r->context, m->live[i].start + random % m->live[i].bytes, &info));
        w.right &= info.base == m->live[i].start && info.size == m->live[i].bytes;
    }
    return w.right && w.next_live == m->count && got.live_blocks == m->count &&
           got.free_blocks == w.free_blocks && got.requested_bytes == m->stats.requested_bytes &&
           got.peak_requested_bytes == m->stats.peak_requested_bytes &&
           got.allocations == m->stats.allocations && got.frees == m->stats.frees &&
           got.failed_allocations == m->stats.failed_allocations &&
           got.free_bytes == got.reserved_bytes - m->rounded_bytes &&
           got.peak_reserved_bytes <= LIMIT;
}

static void run(rig *r)
{
    cgrt_pool *pool = pool_from(r, pool_config(CGRT_MEMORY_DEVICE, LIMIT));
    model *m = test_alloc(1, sizeof *m);
    uint64_t seed = 2026;
    bool agreed = true;
    for (int i = 0; i < 1000000; i++) {
        uint64_t random = random_next(&seed);
        // The pool fills up and drains in turn.
        bool allocates = random % 16 < (i / 20000 % 2 ? 7U : 9U);
        if (m->count == 0 || (allocates && m->count < MOST_LIVE))
            allocate_one(r, pool, m, random_next(&seed));
        else
            free_one(r, pool, m, (random >> 16) % m->count);
        if (i % 1999 == 0)
            agreed &= agrees(r, pool, m, random);
        if (i % 50021 == 0)
            MUST(cgrt_pool_trim(pool, 0));
    }
    ok(m->overlaps == 0, "no two live blocks overlap");
    ok(m->wrong_refusals == 0 && m->stats.failed_allocations > 0,
       "exactly the requests past the limit are refused");
    ok(agreed, "walks, pointer queries and statistics are exact, and free neighbours are merged");
    while (m->count)
        free_one(r, pool, m, m->count / 2);
    ok(agrees(r, pool, m, 0) && pool_stats(pool).free_blocks == 1,
       "the emptied pool is one free block");
    cgrt_pool_destroy(pool);
    free(m);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
