// The copy of several arrays in pieces. Only a GPU needs it, but any backend can run it.
#include "memory/memory.h"
#include "support/rig.h"

#include <stdlib.h>
#include <string.h>

// Whole pieces, an empty array, and ends that no vector store covers.
static const uint64_t SIZES[] = {MIB, 0, 7, 3 * MIB + 21, 1};
enum { ARRAYS = COUNT(SIZES), GAP = 3, SPACE = 5 * MIB };

static bool copy_arrays(const rig *r, char *device, char *host, bool to_device)
{
    cg_array_pair pairs[ARRAYS];
    for (uint64_t i = 0, at = GAP; i < ARRAYS; at += SIZES[i++] + GAP)
        pairs[i] = (cg_array_pair){device + at, host + at, SIZES[i]};
    bool staged = false;
    cg_thread_state saved;
    MUST(cg_enter(r->context, NULL, &saved));
    MUST(cg_staging_copy(r->context, pairs, ARRAYS, to_device, &staged));
    cg_leave(r->context, &saved);
    return staged;
}

static void run(rig *r)
{
    char *device = take(r->pool, r->stream, SPACE);
    char *pattern = test_alloc(SPACE, 1);
    char *expected = test_alloc(SPACE, 1);
    char *received = test_alloc(SPACE, 1);
    for (uint64_t i = 0, seed = 1; i < SPACE; i++)
        pattern[i] = (char)(random_next(&seed) | 1);
    for (uint64_t i = 0, at = GAP; i < ARRAYS; at += SIZES[i++] + GAP)
        memcpy(expected + at, pattern + at, SIZES[i]);

    MUST(cgrt_memory_fill(r->stream, device, 0, SPACE));
    const bool staged = copy_arrays(r, device, pattern, true);
    MUST(cgrt_memory_copy(r->stream, received, device, SPACE));
    ok(staged && memcmp(received, expected, SPACE) == 0,
       "each array reaches the device, and nothing between them does");

    memset(received, 0, SPACE);
    MUST(cgrt_memory_copy(r->stream, device, pattern, SPACE));
    ok(copy_arrays(r, device, received, false) && memcmp(received, expected, SPACE) == 0,
       "each array reaches the host, and nothing between them does");
    free(received);
    free(expected);
    free(pattern);
    MUST(cgrt_pool_free(r->pool, r->stream, device));
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
