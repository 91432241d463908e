#include "support/driver.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MALLOCED, PAGEABLE, PINNED, DEVICE, MANAGED, PLACES };
static const char *const NAMES[PLACES] = {"malloc", "pageable", "pinned", "device", "managed"};
static const uint64_t SPACE = 40 * MIB;

static cgrt_memory_info info_of(const rig *r, const void *pointer)
{
    cgrt_memory_info info;
    cgrt_memory_info_init(&info, sizeof info);
    MUST(cgrt_memory_query(r->context, pointer, &info));
    return info;
}

static bool copies(const rig *r, char *to, char *from, const char *pattern, char *check,
                   uint64_t bytes, bool wait)
{
    MUST(cgrt_memory_fill(r->stream, to, 0xEE, bytes + 8));
    MUST(cgrt_memory_fill(r->stream, from, 0, bytes + 8));
    delay(r->stream, 1000);
    MUST(cgrt_memory_copy_async(r->stream, from + 1, pattern, bytes));
    MUST((wait ? cgrt_memory_copy : cgrt_memory_copy_async)(r->stream, to + 3, from + 1, bytes));
    bool done = !wait;
    if (wait)
        MUST(cgrt_stream_query(r->stream, &done));
    MUST(cgrt_memory_copy(r->stream, check, to, bytes + 8));
    return done && memcmp(check + 3, pattern, bytes) == 0 && check[2] == (char)0xEE &&
           check[bytes + 3] == (char)0xEE;
}

static void test_place(const rig *r, char *const *places, int place, const char *pattern,
                       char *check)
{
    const uint64_t sizes[] = {1, 70001, MIB + 1, is_quick() ? 3 * MIB : SPACE / 2 - 9};
    char *memory = places[place];
    bool right = true;
    for (int from = 0; from < PLACES; from++)
        for (size_t i = 0; i < COUNT(sizes); i++)
            right &= copies(r, memory, places[from] + SPACE / 2, pattern + from, check, sizes[i],
                            (i + (size_t)from) % 2);
    ok(right, "copies of any size and alignment reach %s memory from every kind", NAMES[place]);

    uint32_t words[1002];
    MUST(cgrt_memory_fill_async(r->stream, memory, 0, sizeof words));
    MUST(cgrt_memory_fill32(r->stream, memory + 4, 0x3F800001, 1000));
    MUST(cgrt_memory_copy(r->stream, words, memory, sizeof words));
    ok(words[0] == 0 && words[1] == 0x3F800001 && words[1000] == 0x3F800001 && words[1001] == 0,
       "it can be filled by 32-bit value");
    if (place == MALLOCED)
        return;

    cgrt_memory_info info = info_of(r, memory + 12345);
    bool on_gpu = r->gpu && place != PAGEABLE;
    ok(info.kind == (cgrt_memory_kind)place && info.base == memory && info.size == SPACE &&
           info.vendor == (on_gpu ? CGRT_VENDOR_NVIDIA : CGRT_VENDOR_NONE) &&
           info.device == (on_gpu ? 0 : -1) &&
           info.device_pointer == (r->gpu && !on_gpu ? NULL : memory + 12345),
       "a query tells its kind, device and block");
    char *tail = memory + SPACE - 100;
    MUST(cgrt_memory_fill(r->stream, tail, 4, 100));
    ok(is_invalid(cgrt_memory_copy(r->stream, tail, pattern, 101), "its block has") &&
           is_invalid(cgrt_memory_copy(r->stream, check, tail, 101), "source needs 101") &&
           is_invalid(cgrt_memory_fill(r->stream, tail, 0, 101), "its block has") &&
           is_invalid(cgrt_memory_fill32(r->stream, tail, 0, (UINT64_MAX >> 2) + 2),
                      "address space") &&
           holds_byte(r->stream, tail, 4, 100),
       "a copy or fill past its block writes nothing");
}

static void test_kinds(const rig *r)
{
    cgrt_pool *pools[PLACES] = {0};
    char *places[PLACES] = {test_alloc(SPACE, 1)};
    for (int place = PAGEABLE; place < PLACES; place++) {
        pools[place] = pool_from(r, pool_config((cgrt_memory_kind)place, SPACE));
        places[place] = take(pools[place], NULL, SPACE);
    }
    uint64_t *pattern = test_alloc(SPACE, 1);
    char *check = test_alloc(SPACE, 1);
    for (uint64_t i = 0, seed = 1; i < SPACE / sizeof *pattern; i++)
        pattern[i] = random_next(&seed);
    for (int place = 0; place < PLACES; place++)
        test_place(r, places, place, (char *)pattern, check);

    places[MANAGED][5] = 42;
    MUST(cgrt_memory_prefetch(r->stream, places[MANAGED], SPACE, CGRT_MEMORY_DEVICE));
    MUST(cgrt_memory_prefetch(r->stream, places[MANAGED], SPACE, CGRT_MEMORY_HOST));
    ok(holds_byte(r->stream, places[MANAGED] + 5, 42, 1) &&
           is_invalid(cgrt_memory_prefetch(r->stream, places[DEVICE], 8, CGRT_MEMORY_HOST),
                      "not managed"),
       "only managed memory can be prefetched");
    ok(is_invalid(cgrt_memory_copy(r->stream, places[DEVICE], places[DEVICE] + 9, 10), "overlap") &&
           is_invalid(cgrt_memory_fill32(r->stream, places[DEVICE] + 2, 1, 1), "aligned") &&
           !cgrt_memory_copy(r->stream, NULL, NULL, 0),
       "overlap and misalignment are refused, and no bytes are fine");
    ok(is_invalid(cgrt_memory_unregister(r->context, places[PINNED]), "allocated pinned") &&
           is_invalid(cgrt_memory_register(r->context, places[PINNED], 4096), "already"),
       "memory that was allocated pinned cannot be registered or unregistered");
    for (int place = PAGEABLE; place < PLACES; place++)
        MUST(cgrt_pool_free(pools[place], NULL, places[place]));
    ok(is_invalid(cgrt_memory_fill(r->stream, places[DEVICE], 0, 1), "no live block"),
       "a freed block cannot be written");
    for (int place = PAGEABLE; place < PLACES; place++)
        cgrt_pool_destroy(pools[place]);
    free(places[MALLOCED]);
    free(pattern);
    free(check);
}

static void test_registration(const rig *r)
{
    char *memory = mmap(NULL, 4 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(memory + 2 * MIB, 4096);
    mprotect(memory + 3 * MIB, 4096, PROT_NONE);
    ok(is_invalid(cgrt_memory_register(r->context, memory + 2 * MIB - 8192, 64 * KIB),
                  "not all mapped"),
       "a range with a hole cannot be registered");
    ok(info_of(r, memory).kind == CGRT_MEMORY_HOST &&
           info_of(r, memory + 3 * MIB).kind == CGRT_MEMORY_UNKNOWN &&
           info_of(r, NULL).kind == CGRT_MEMORY_UNKNOWN &&
           is_invalid(cgrt_memory_fill(r->stream, memory + 3 * MIB, 0, 1), "not allocated"),
       "unreadable addresses are unknown, not host memory");

    char *range = memory + 64 * KIB;
    MUST(cgrt_memory_register(r->context, range, MIB));
    cgrt_memory_info info = info_of(r, range + 16);
    ok(info.kind == CGRT_MEMORY_PINNED && info.base == range && info.size == MIB &&
           info.device_pointer,
       "a registered range is pinned and mapped");
    ok(is_invalid(cgrt_memory_register(r->context, range + 4096, MIB), "already") &&
           is_invalid(cgrt_memory_register(r->context, memory, MIB + 128 * KIB), "overlaps") &&
           is_invalid(cgrt_memory_unregister(r->context, range + 16), "not the start"),
       "overlapping and interior ranges are refused");
    float *values = (float *)range;
    memcpy(values, (float[]){3, 4, 4, 3}, 4 * sizeof(float));
    cgrt_similarity_desc desc;
    cgrt_similarity_desc_init(&desc, sizeof desc);
    desc.query_count = desc.corpus_count = 1;
    desc.dim = 2;
    MUST(cgrt_similarity_compute(r->stream, &desc, values, NULL, values + 2, NULL, values + 4));
    MUST(cgrt_stream_synchronize(r->stream));
    ok(values[4] > 0.95999F && values[4] < 0.96001F, "a kernel reads and writes it in place");
    MUST(cgrt_memory_unregister(r->context, range));
    ok(info_of(r, range).kind == CGRT_MEMORY_HOST &&
           is_invalid(cgrt_memory_unregister(r->context, range), "not the start"),
       "unregistering undoes that, once");
    munmap(memory, 2 * MIB);
    munmap(memory + 2 * MIB + 4096, 2 * MIB - 4096);
}

static void test_foreign_pointers(const rig *r)
{
    void *memory[3] = {0};
    CU(cuMemAllocHost_v2(&memory[0], MIB));
    CU(cuMemAlloc_v2(&memory[1], MIB));
    CU(cuMemAllocManaged(&memory[2], MIB, 1));
    bool right = true;
    for (cgrt_memory_kind i = 0; i < COUNT(memory); i++) {
        cgrt_memory_info info = info_of(r, (char *)memory[i] + 100);
        right &= info.kind == CGRT_MEMORY_PINNED + i && info.vendor == CGRT_VENDOR_NVIDIA &&
                 info.device == 0 && !info.base;
    }
    ok(right, "foreign pinned, device and managed memory are told apart");
    ok(is_invalid(cgrt_memory_unregister(r->context, memory[0]), "allocated pinned") &&
           is_invalid(cgrt_memory_fill(r->stream, memory[1], 0, 4096 * GIB), "ends before"),
       "and their misuse is refused");
    CU(cuMemFreeHost(memory[0]));
    CU(cuMemFree_v2(memory[1]));
    CU(cuMemFree_v2(memory[2]));
}

typedef struct waiting_copy {
    cgrt_stream *stream;
    void *to;
    const void *from;
    uint64_t bytes;
} waiting_copy;

static void *run_copy(void *argument)
{
    const waiting_copy *copy = argument;
    MUST(cgrt_memory_copy(copy->stream, copy->to, copy->from, copy->bytes));
    return NULL;
}

// Whether this thread can make a stream and an event while another's copy waits for its stream.
static bool waits_alone(const rig *r, waiting_copy copy)
{
    gate held;
    gate_close(&held, copy.stream);
    pthread_t thread;
    MUST_SYSTEM(pthread_create(&thread, NULL, run_copy, &copy) == 0);
    usleep(50000); // for the copy to begin its wait
    cgrt_stream *stream = NULL;
    cgrt_event *event = NULL;
    MUST(cgrt_stream_create(r->context, CGRT_ROLE_GENERAL, &stream));
    MUST(cgrt_event_create(r->context, 0, &event));
    const bool was_still_held = gate_open(&held);
    pthread_join(thread, NULL);
    cgrt_event_destroy(event);
    cgrt_stream_destroy(stream);
    return was_still_held;
}

static void test_waiting_copy(const rig *r, uint64_t bytes)
{
    cgrt_pool *pool = pool_from(r, pool_config(CGRT_MEMORY_DEVICE, SPACE));
    void *device = take(pool, NULL, bytes);
    uint8_t *sent = memset(test_alloc(bytes, 1), 7, bytes);
    uint8_t *received = memset(test_alloc(bytes, 1), 0, bytes);
    ok(waits_alone(r, (waiting_copy){r->stream, device, sent, bytes}),
       "a copy of %" PRIu64 " pageable bytes that waits for its stream holds up no other thread",
       bytes);
    ok(waits_alone(r, (waiting_copy){r->stream, received, device, bytes}) &&
           memcmp(sent, received, bytes) == 0,
       "nor does the copy back");
    free(received);
    free(sent);
    MUST(cgrt_pool_free(pool, NULL, device));
    cgrt_pool_destroy(pool);
}

static void run(rig *r)
{
    test_kinds(r);
    test_waiting_copy(r, 1);
    test_waiting_copy(r, MIB - 1);
    test_registration(r);
    if (r->gpu)
        test_foreign_pointers(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
