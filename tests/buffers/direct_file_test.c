// Rings and index loads through cuFile: against a stand-in that can refuse, and cuFile itself.
#include "buffer/buffer.h"
#include "core/checksum.h"
#include "memory/direct_file.h"
#include "support/buffers.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BYTES (6 * MIB + 13)

static struct stand_in {
    const rig *r;
    bool has_direct_path;
    bool refuses_file;
    // Transfers fail from this one on.
    atomic_int moves_left;
    atomic_int open_files;
} mock;

static cgrt_error *check_direct(cg_backend *backend)
{
    (void)backend;
    return mock.has_direct_path ? NULL : cg_error(CGRT_ERROR_UNSUPPORTED, "no module");
}

static cgrt_error *open_file(int descriptor, void **file)
{
    if (mock.refuses_file)
        return cg_error(CGRT_ERROR_LIBRARY_CALL, "refused");
    *file = cg_pointer((uint64_t)cg_reopen(descriptor, O_RDWR));
    mock.open_files++;
    return NULL;
}

static void close_file(void *file)
{
    close((int)cg_address(file));
    mock.open_files--;
}

// Moves less than it is asked to, as the real one may.
static cgrt_error *move(void *file, void *device, uint64_t bytes, uint64_t offset, bool to_device,
                        uint64_t *moved)
{
    if (mock.moves_left-- <= 0)
        return cg_error_errno(EIO, "injected");
    bytes = cg_min(bytes, 200000);
    char *block = test_alloc(bytes, 1);
    int descriptor = (int)cg_address(file);
    if (!to_device)
        MUST(cgrt_memory_copy(mock.r->stream, block, device, bytes));
    *moved = (uint64_t)(to_device ? pread(descriptor, block, bytes, (off_t)offset)
                                  : pwrite(descriptor, block, bytes, (off_t)offset));
    if (to_device)
        MUST(cgrt_memory_copy(mock.r->stream, device, block, *moved));
    free(block);
    return NULL;
}

static cgrt_error *sum_on_host(cg_queue *queue, const void *device, uint64_t bytes,
                               uint64_t run_bytes, uint32_t *checksums)
{
    (void)queue;
    for (uint64_t at = 0; at < bytes; at += run_bytes)
        *checksums++ = cg_crc32(0, (const char *)device + at, cg_min(bytes - at, run_bytes));
    return NULL;
}

// Reads a file past its end at odd offsets, and writes it out again. Gives the routes of both, or
// 0 if a byte is wrong.
static cgrt_route read_and_write(const rig *r, const char *setting, cgrt_file_flags flags,
                                 bool unlinked)
{
    setenv("CGRT_CUFILE", setting, 1);
    char *bytes = random_bytes(BYTES, 5);
    char *written = test_alloc(BYTES, 1);
    char paths[2][SCRATCH_PATH_BYTES];
    int descriptors[] = {named_scratch_file(bytes, BYTES, paths[0]),
                         named_scratch_file(bytes, 7, paths[1])};
    for (size_t i = 0; unlinked && i < COUNT(paths); i++)
        MUST_SYSTEM(unlink(paths[i]) == 0);
    cgrt_file *files[] = {file_of(descriptors[0], flags), file_of(descriptors[1], flags)};
    cgrt_buffer *buffer = buffer_of(r, CGRT_MEMORY_DEVICE, 8 * MIB);
    cgrt_memory_kind kind = buffer->kind;
    buffer->kind = CGRT_MEMORY_DEVICE; // also on the CPU
    cgrt_ring *ring = ring_of(r, 1);
    MUST(cgrt_ring_read(ring, buffer, 3, files[0], 7, 7 * MIB, 0));
    const cgrt_completion in = complete(ring);
    MUST(cgrt_ring_write(ring, buffer, 3, files[1], 7, BYTES - 7, 0));
    const cgrt_completion out = complete(ring);
    bool right = !in.error_number && in.bytes == BYTES - 7 && out.bytes == BYTES - 7 &&
                 holds_bytes(r, address_of(buffer) + 3, bytes + 7, BYTES - 7) &&
                 pread(descriptors[1], written, BYTES, 0) == BYTES &&
                 memcmp(written, bytes, BYTES) == 0;
    cgrt_ring_destroy(ring);
    buffer->kind = kind;
    cgrt_buffer_destroy(buffer);
    for (size_t i = 0; i < COUNT(files); i++) {
        cgrt_file_destroy(files[i]);
        close(descriptors[i]);
        MUST_SYSTEM(unlinked || unlink(paths[i]) == 0);
    }
    free(written);
    free(bytes);
    return right ? (in.route | out.route) & (CGRT_ROUTE_CUFILE | CGRT_ROUTE_STAGED) : 0;
}

static cgrt_route round_trip(const rig *r, const char *setting, cgrt_file_flags flags)
{
    return read_and_write(r, setting, flags, false);
}

enum { ROWS = 3001, DIM = 257 };
typedef enum condition { AS_SAVED, CACHED, UNCACHED, DAMAGED, TRUNCATED } condition;

static void save_rows(const rig *r, const float *rows, const uint64_t *ids, const char *path)
{
    cgrt_index_config config;
    cgrt_index_config_init(&config, sizeof config);
    config.dim = DIM;
    cgrt_index *index = NULL;
    MUST(cgrt_index_create(r->context, &config, &index));
    MUST(cgrt_index_add(index, r->stream, ROWS, ids, rows, CGRT_AUTO));
    MUST(cgrt_index_save(index, r->stream, path, NULL, NULL));
    cgrt_index_destroy(index);
}

// Gives false where the file system keeps the file in memory anyway.
static bool put_in_condition(const char *path, condition wanted)
{
    int descriptor = open(path, O_RDWR);
    const off_t size = lseek(descriptor, 0, SEEK_END);
    bool reached = true;
    if (wanted == DAMAGED)
        MUST_SYSTEM(pwrite(descriptor, "\1", 1, size / 2 & ~3) == 1);
    if (wanted == TRUNCATED)
        MUST_SYSTEM(ftruncate(descriptor, size - 1000) == 0);
    if (wanted == CACHED)
        reached = cg_file_seems_cached(descriptor, (uint64_t)size);
    if (wanted == UNCACHED) {
        // Another byte than the library's, which asking would bring back.
        reached = posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED) == 0 &&
                  !cg_file_seems_cached(descriptor, 2 * (uint64_t)size - 2);
    }
    close(descriptor);
    return reached;
}

// Saves an index and loads it. `route` is 0 if a row comes back changed, and UINT32_MAX if the file
// cannot be put in that condition.
static cgrt_error *reload(const rig *r, const char *setting, condition wanted, cgrt_route *route)
{
    setenv("CGRT_CUFILE", setting, 1);
    static float rows[ROWS * DIM];
    static float loaded[ROWS * DIM];
    uint64_t ids[ROWS];
    uint64_t seed = 11;
    for (size_t i = 0; i < COUNT(rows); i++)
        rows[i] = random_normal(&seed);
    for (uint64_t i = 0; i < ROWS; i++)
        ids[i] = i;
    char path[4096];
    const char *folder = getenv("TMPDIR");
    snprintf(path, sizeof path, "%s/cgrt-test-XXXXXX", folder && *folder ? folder : "/tmp");
    close(mkstemp(path));
    save_rows(r, rows, ids, path);
    const bool reached = put_in_condition(path, wanted);
    cgrt_load_desc desc;
    cgrt_load_desc_init(&desc, sizeof desc);
    desc.path = path;
    desc.route = route;
    cgrt_index *index = NULL;
    cgrt_error *error = cgrt_index_load_from(r->stream, &desc, NULL, &index);
    unlink(path);
    CGRT_CHECK(error);
    MUST(cgrt_index_get(index, r->stream, ROWS, ids, loaded, CGRT_AUTO));
    cgrt_index_destroy(index);
    for (size_t i = 0; i < COUNT(rows); i++)
        *route = loaded[i] == rows[i] ? *route : 0;
    *route = reached ? *route : UINT32_MAX;
    return NULL;
}

static void expect_load(const rig *r, const char *setting, condition wanted, bool by_cufile,
                        const char *what)
{
    const cgrt_route staged = CGRT_ROUTE_PAGE_CACHE | (r->gpu ? CGRT_ROUTE_STAGED : 0);
    cgrt_route route = 0;
    MUST(reload(r, setting, wanted, &route));
    if (route == UINT32_MAX)
        skip(what, "the temporary folder does not tell what is cached");
    else
        ok(route == (by_cufile ? CGRT_ROUTE_CUFILE : staged), "%s", what);
}

static void test_loads(const rig *r)
{
    mock = (struct stand_in){r, .has_direct_path = true, .moves_left = 1000000};
    expect_load(r, "on", AS_SAVED, true, "an index loads through cuFile, and says so");
    expect_load(r, "auto", UNCACHED, true, "by default, an index that is not cached does");
    expect_load(r, "auto", CACHED, false, "one that is cached does not");
    expect_load(r, "off", AS_SAVED, false, "nor does any with CGRT_CUFILE=off");
    cgrt_route route = 0;
    ok(fails_with(reload(r, "on", DAMAGED, &route), CGRT_ERROR_IO, "checksum") &&
           fails_with(reload(r, "on", TRUNCATED, &route), CGRT_ERROR_IO, "damaged"),
       "damage is found in bytes that the host never saw");
    mock.moves_left = 3;
    expect_load(r, "on", AS_SAVED, false, "a load that cuFile gives up halfway is staged");
    mock.refuses_file = true;
    expect_load(r, "on", AS_SAVED, false, "so is one that it refuses");
    ok(mock.moves_left < 0 && !mock.open_files, "no loaded file stays registered");
}

static bool has_direct_files(void)
{
    int descriptor = scratch_file("x", 1);
    bool has = fcntl(descriptor, F_SETFL, O_DIRECT) == 0;
    close(descriptor);
    return has;
}

static void test_stand_in(const rig *r)
{
    cg_memory_ops *memory = cg_pointer(cg_address(&cg_ops(r->context)->memory));
    const cg_direct_file_ops *real = memory->direct_files;
    const cg_direct_file_ops ops = {check_direct, open_file, close_file, move,
                                    real ? real->checksums : sum_on_host};
    memory->direct_files = &ops;
    mock = (struct stand_in){r, .moves_left = 1000000};
    ok(round_trip(r, "auto", CGRT_FILE_DIRECT) == CGRT_ROUTE_STAGED &&
           fails_with(cgrt_direct_path_check(r->context, CGRT_DIRECT_STORAGE),
                      CGRT_ERROR_UNSUPPORTED, "no module"),
       "with no direct path, files are staged, and the reason can be had");
    ok(round_trip(r, "on", 0) == CGRT_ROUTE_CUFILE, "CGRT_CUFILE=on takes cuFile anyway");
    mock.has_direct_path = true;
    MUST(cgrt_direct_path_check(r->context, CGRT_DIRECT_STORAGE));
    if (!has_direct_files())
        skip("a direct file", "the temporary folder has no O_DIRECT");
    else
        ok(round_trip(r, "auto", CGRT_FILE_DIRECT) == CGRT_ROUTE_CUFILE,
           "with a direct path, a direct file takes it");
    ok(round_trip(r, "auto", 0) == CGRT_ROUTE_STAGED &&
           round_trip(r, "off", CGRT_FILE_DIRECT) == CGRT_ROUTE_STAGED,
       "a cached file does not, and nor does any with CGRT_CUFILE=off");
    mock.moves_left = 9;
    ok(round_trip(r, "on", 0) & CGRT_ROUTE_STAGED && mock.moves_left < 0,
       "a refusal halfway through a request loses nothing");
    mock.moves_left = 1000000;
    mock.refuses_file = true;
    ok(round_trip(r, "on", 0) == CGRT_ROUTE_STAGED && !mock.open_files,
       "a file that is refused is staged, and none stays registered");
    test_loads(r);
    memory->direct_files = real;
}

static void test_cufile(const rig *r)
{
    void *file = NULL;
    // cuFile opens a file again by its name.
    char path[SCRATCH_PATH_BYTES];
    int descriptor = named_scratch_file("x", 1, path);
    cg_thread_state saved;
    MUST(cg_enter(r->context, NULL, &saved));
    cgrt_error *error = cg_ops(r->context)->memory.direct_files->open(descriptor, &file);
    cg_leave(r->context, &saved);
    if (error) {
        ok(round_trip(r, "on", 0) & CGRT_ROUTE_STAGED, "what cuFile itself refuses is staged");
        skip("transfers by cuFile", cgrt_error_get_message(error));
    } else {
        cg_ops(r->context)->memory.direct_files->close(file);
        ok(round_trip(r, "on", 0) == CGRT_ROUTE_CUFILE, "cuFile itself reads and writes");
        expect_load(r, "on", AS_SAVED, true, "cuFile itself loads an index");
        ok(read_and_write(r, "on", 0, true) & CGRT_ROUTE_STAGED, "an unlinked file is staged");
    }
    cgrt_error_destroy(error);
    close(descriptor);
    unlink(path);
}

static void run(rig *r)
{
    test_stand_in(r);
    if (r->gpu)
        test_cufile(r);
    setenv("CGRT_CUFILE", "yes", 1);
    ok(is_invalid(cgrt_direct_path_check(r->context, CGRT_DIRECT_STORAGE), "auto, on or off") &&
           is_invalid(cgrt_direct_path_check(r->context, CGRT_DIRECT_PATH_COUNT), "path is 4"),
       "a bad setting or path is refused");
}

int main(void)
{
    setenv("CUFILE_LOGFILE_PATH", "/dev/null", 0);
    for_each_backend(run);
    return tap_done();
}
