// Buffers within one process.
#include "support/buffers.h"
#include "support/driver.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static cgrt_error *try_create(const rig *r, cgrt_buffer_config config)
{
    cgrt_buffer *buffer = NULL;
    cgrt_error *error = cgrt_buffer_create(r->context, &config, &buffer);
    cgrt_buffer_destroy(buffer);
    return error;
}

static void test_placement(rig *r, cgrt_memory_kind kind)
{
    const uint64_t size = 3 * MIB + 1;
    cgrt_buffer *buffer = buffer_of(r, kind, size);
    cgrt_buffer_info info = buffer_info(buffer);
    bool on_gpu = r->gpu && kind != CGRT_MEMORY_HOST;
    ok(info.kind == (r->gpu ? kind : CGRT_MEMORY_HOST) && info.size == size &&
           info.vendor == (on_gpu ? CGRT_VENDOR_NVIDIA : CGRT_VENDOR_NONE) &&
           (info.device >= 0) == on_gpu && info.numa_node == CGRT_ANY_NODE &&
           (uintptr_t)info.address % 256 == 0 && holds_byte(r->stream, info.address, 0, size),
       "a %s buffer is zero, and tells where it really is", kind_name(kind));
    ok(is_invalid(cgrt_memory_fill(r->stream, info.address, 1, size + 1), "its block has") &&
           is_invalid(cgrt_memory_unregister(r->context, info.address), "not the start") &&
           holds_byte(r->stream, info.address, 0, size),
       "a fill past its end, and unregistering it, are refused");

    cgrt_stream *other = role_stream(r, CGRT_ROLE_GENERAL);
    gate held;
    gate_close(&held, other);
    MUST(cgrt_memory_fill_async(r->stream, info.address, 7, size));
    MUST(cgrt_buffer_sync(buffer, r->stream, CGRT_SYNC_BEFORE_IO));
    bool done = false;
    MUST(cgrt_stream_query(r->stream, &done));
    MUST(cgrt_buffer_sync(buffer, NULL, CGRT_SYNC_AFTER_IO));
    ok(gate_open(&held) && done, "a sync waits for its own stream, and for no other");
    delay(other, 20000);
    MUST(cgrt_memory_fill_async(other, info.address, 8, size));
    MUST(cgrt_buffer_sync(buffer, NULL, CGRT_SYNC_BEFORE_IO));
    ok(holds_byte(r->stream, info.address, 8, size), "with no stream, it waits for all");

    foreign_stream foreign = foreign_stream_create(r);
    cgrt_stream *borrowed = borrow(r, foreign.native);
    cgrt_stream *users[] = {other, borrowed};
    for (size_t i = 0; i < COUNT(users); i++) {
        delay(users[i], 20000);
        MUST(cgrt_memory_fill_async(users[i], (char *)info.address + i * (size / 2), 9, size / 2));
    }
    cgrt_buffer_destroy(buffer);
    ok(!cgrt_stream_synchronize(other) && !cgrt_stream_synchronize(borrowed),
       "destroying it under queued work is safe");
    cgrt_stream_destroy(borrowed);
    cgrt_stream_destroy(other);
    foreign_stream_destroy(&foreign);
}

static bool refuses_sharing(cgrt_buffer *buffer, cgrt_memory_kind kind, const char *reason)
{
    uint8_t token[CGRT_BUFFER_TOKEN_BYTES];
    bool refused = buffer_info(buffer).kind == kind &&
                   fails_with(cgrt_buffer_get_id(buffer, token), CGRT_ERROR_UNSUPPORTED, reason) &&
                   fails_with(cgrt_buffer_export(buffer, token), CGRT_ERROR_UNSUPPORTED, reason);
    cgrt_buffer_destroy(buffer);
    return refused;
}

static void test_wrapping(rig *r)
{
    char *memory = test_alloc(MIB, 1);
    ok(refuses_sharing(wrap(r, memory, MIB), CGRT_MEMORY_HOST, "private to its process"),
       "wrapped malloc memory is host memory, and says why it cannot be shared");
    uint8_t id[CGRT_BUFFER_ID_BYTES];
    MUST_SYSTEM(getentropy(id, sizeof id) == 0);
    cgrt_buffer_config config = buffer_config(CGRT_MEMORY_HOST, MIB);
    config.id = id;
    cgrt_buffer *named = NULL;
    cgrt_buffer *opened = NULL;
    MUST(cgrt_buffer_wrap(r->context, &config, memory, &named));
    ok(fails_with(cgrt_buffer_open(r->context, id, &opened), CGRT_ERROR_UNSUPPORTED, "private"),
       "whoever opens it by its id learns that reason");
    cgrt_buffer_destroy(named);
    free(memory);

    cgrt_pool *pool = pool_from(r, pool_config(CGRT_MEMORY_DEVICE, 8 * MIB));
    void *block = take(pool, NULL, 1000);
    ok(is_invalid(cgrt_buffer_wrap(r->context, &config, block, &named), "its block has 1000") &&
           is_invalid(cgrt_buffer_wrap(r->context, &config, (void *)16, &named), "not allocated"),
       "a range that is not all there is refused");
    if (r->gpu) {
        ok(refuses_sharing(wrap(r, block, 1000), CGRT_MEMORY_DEVICE, "PLAIN_REGIONS"),
           "a pool block is device memory, and says why it cannot be shared");
        ok(refuses_sharing(buffer_of(r, CGRT_MEMORY_MANAGED, 64), CGRT_MEMORY_MANAGED, "managed"),
           "so does managed memory");
    }
    MUST(cgrt_pool_free(pool, NULL, block));
    cgrt_pool_destroy(pool);

    cgrt_buffer *whole = buffer_of(r, CGRT_MEMORY_DEVICE, MIB);
    cgrt_buffer *part = wrap(r, address_of(whole) + 100, 200);
    put_random(r, address_of(part), 200, 5);
    cgrt_buffer_destroy(whole);
    ok(holds_random(r, address_of(part), 200, 5), "a wrapped part keeps its buffer's memory");
    cgrt_buffer_destroy(part);
}

// Whether any user could see a buffer's socket among this process's descriptors.
static bool lists_a_buffer(void)
{
    bool listed = false;
    for (int descriptor = 0; descriptor < 1024; descriptor++) {
        struct sockaddr_un name = {0};
        socklen_t size = sizeof name;
        listed |= getsockname(descriptor, (struct sockaddr *)&name, &size) == 0 &&
                  name.sun_family == AF_UNIX && strncmp(name.sun_path + 1, "cgrt/", 5) == 0;
    }
    return listed;
}

static void test_listing(rig *r)
{
    uint8_t id[CGRT_BUFFER_ID_BYTES];
    cgrt_buffer *buffer = buffer_of(r, CGRT_MEMORY_DEVICE, 64);
    const bool hidden = !lists_a_buffer();
    MUST(cgrt_buffer_get_id(buffer, id));
    MUST(cgrt_buffer_get_id(buffer, id));
    ok(hidden && lists_a_buffer(), "a buffer is listed only once its id is asked for");
    cgrt_buffer_destroy(buffer);
    buffer = buffer_of(r, CGRT_MEMORY_DEVICE, 64);
    cgrt_buffer_unlink(buffer);
    MUST(cgrt_buffer_get_id(buffer, id));
    ok(!lists_a_buffer(), "and not if it was unlinked before");
    cgrt_buffer_destroy(buffer);
}

static void test_ids(rig *r)
{
    uint8_t ids[2][CGRT_BUFFER_ID_BYTES];
    cgrt_buffer *buffers[2];
    for (int i = 0; i < 2; i++) {
        buffers[i] = buffer_of(r, CGRT_MEMORY_DEVICE, 64);
        MUST(cgrt_buffer_get_id(buffers[i], ids[i]));
    }
    cgrt_buffer_config config = buffer_config(CGRT_MEMORY_HOST, 64);
    config.id = ids[0];
    bool taken = has_errno(try_create(r, config), EEXIST);
    cgrt_buffer_unlink(buffers[0]);
    cgrt_buffer_unlink(buffers[0]);
    ok(memcmp(ids[0], ids[1], sizeof ids[0]) != 0 && taken && !try_create(r, config),
       "ids differ, and one that is in use is free again once it is unlinked");
    cgrt_buffer_destroy(buffers[0]);
    cgrt_buffer_destroy(buffers[1]);

    uint8_t token[CGRT_BUFFER_TOKEN_BYTES];
    config.flags = CGRT_BUFFER_UNLISTED;
    MUST(cgrt_buffer_create(r->context, &config, &buffers[0]));
    MUST(cgrt_buffer_export(buffers[0], token));
    MUST(cgrt_buffer_import(r->context, token, &buffers[1]));
    address_of(buffers[0])[63] = 5;
    ok(address_of(buffers[1])[63] == 5 &&
           has_errno(cgrt_buffer_open(r->context, ids[0], &buffers[1]), ENOENT),
       "an unlisted buffer opens by its token only");
    cgrt_buffer_unlink(buffers[0]);
    bool withdrawn = has_errno(cgrt_buffer_import(r->context, token, &buffers[1]), ENOENT);
    token[20] ^= 1;
    ok(withdrawn && is_invalid(cgrt_buffer_import(r->context, token, &buffers[1]), "damaged"),
       "an unlinked or damaged token is refused");
    cgrt_buffer_destroy(buffers[0]);
    cgrt_buffer_destroy(buffers[1]);
}

static void test_refusals(rig *r)
{
    cgrt_buffer_config config = buffer_config(CGRT_MEMORY_HOST, MIB);
    config.numa_node = 0;
    bool placed = !try_create(r, config);
    config.numa_node = 999;
    ok(placed && is_invalid(try_create(r, config), "no NUMA node 999"),
       "NUMA node 0 is granted, and one that does not exist is refused");
    config.kind = CGRT_MEMORY_DEVICE;
    ok(is_invalid(try_create(r, config), "host and pinned memory only") &&
           is_invalid(try_create(r, buffer_config(CGRT_MEMORY_HOST, 0)), "size is 0") &&
           is_invalid(try_create(r, buffer_config(9, 1)), "kind is 9"),
       "so are a node for device memory, no size and an unknown kind");
    bool refused = true;
    for (cgrt_memory_kind kind = CGRT_MEMORY_HOST; kind <= CGRT_MEMORY_MANAGED; kind++)
        refused &= fails_with(try_create(r, buffer_config(kind, UINT64_MAX - 5)),
                              CGRT_ERROR_OUT_OF_MEMORY, "in all");
    ok(refused, "a size near 2^64 is a memory error, for every kind");
}

static void test_dmabuf(rig *r)
{
    cgrt_buffer *whole = buffer_of(r, CGRT_MEMORY_DEVICE, 4 * MIB);
    cgrt_buffer *part = wrap(r, address_of(whole) + MIB + 24, MIB);
    int32_t descriptor = -1;
    uint64_t offset = 0;
    cgrt_error *error = cgrt_buffer_export_dmabuf(part, &descriptor, &offset);
    if (!r->gpu) {
        ok(fails_with(error, CGRT_ERROR_UNSUPPORTED, "device memory"),
           "host memory has no dma-buf");
    } else if (cgrt_error_get_code(error) == CGRT_ERROR_UNSUPPORTED) {
        skip("dma-buf", cgrt_error_get_message(error));
        cgrt_error_destroy(error);
    } else {
        MUST(error);
        ok(offset == 24 && lseek(descriptor, 0, SEEK_END) == (off_t)MIB + sysconf(_SC_PAGESIZE),
           "a dma-buf covers the pages around the buffer");
        close(descriptor);
    }
    cgrt_buffer_destroy(part);
    cgrt_buffer_destroy(whole);
}

static void count_warning(cgrt_log_level level, const char *message, void *count)
{
    *(int *)count += level == CGRT_LOG_WARN && strstr(message, "falls back to host memory");
}

// "host", "host+log" or "error", for a device buffer where there is no such device.
static const char *outcome(const char *backend, const char *variable, cgrt_fallback field)
{
    cgrt_context_config missing;
    cgrt_context_config_init(&missing, sizeof missing);
    missing.device = 999;
    cgrt_buffer_config config = buffer_config(CGRT_MEMORY_DEVICE, 64);
    config.fallback = field;
    int warnings = 0;
    rig r = {0};
    setenv("CGRT_BACKEND", backend, 1);
    setenv("CGRT_FALLBACK", variable, 1);
    cgrt_log_set_callback(CGRT_LOG_WARN, count_warning, &warnings);
    cgrt_error *error = cgrt_context_create(&missing, &r.context);
    if (!error)
        error = try_create(&r, config);
    cgrt_log_set_callback(CGRT_LOG_OFF, NULL, NULL);
    unsetenv("CGRT_BACKEND");
    unsetenv("CGRT_FALLBACK");
    const char *result = error ? "error" : (warnings ? "host+log" : "host");
    cgrt_error_destroy(error);
    cgrt_context_destroy(r.context);
    return result;
}

static void test_fallback(void)
{
    static const struct {
        const char *backend;
        const char *variable;
        cgrt_fallback field;
        const char *expected;
    } cases[] = {
        {"", "", CGRT_FALLBACK_AUTO, "host"},      {"", "host", CGRT_FALLBACK_AUTO, "host+log"},
        {"", "fail", CGRT_FALLBACK_AUTO, "error"}, {"", "host", CGRT_FALLBACK_SILENT, "host"},
        {"", "auto", CGRT_FALLBACK_FAIL, "error"}, {"cpu", "fail", CGRT_FALLBACK_AUTO, "host"},
        {"cpu", "", CGRT_FALLBACK_FAIL, "error"}};
    for (size_t i = 0; i < COUNT(cases); i++)
        ok(strcmp(outcome(cases[i].backend, cases[i].variable, cases[i].field),
                  cases[i].expected) == 0,
           "with no device, CGRT_BACKEND=%s CGRT_FALLBACK=%s and fallback %u give %s",
           cases[i].backend, cases[i].variable, cases[i].field, cases[i].expected);
}

static void run(rig *r)
{
    for (cgrt_memory_kind kind = CGRT_MEMORY_HOST; kind <= CGRT_MEMORY_MANAGED; kind++)
        test_placement(r, kind);
    test_listing(r);
    unsigned before = open_descriptors();
    test_ids(r);
    test_refusals(r);
    test_dmabuf(r);
    ok(open_descriptors() == before, "no descriptor is left open");
    test_wrapping(r);
}

int main(void)
{
    test_fallback();
    for_each_backend(run);
    return tap_done();
}
