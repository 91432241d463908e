// Reads and writes between files and buffers.
#include "support/buffers.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define SIZE (21 * MIB + 123)
enum { BLOCK = 4096 };

typedef struct bench {
    rig *r;
    cgrt_ring *ring;
    cgrt_buffer *buffer;
    char *memory;
    const char *contents;
    cgrt_route staged;
} bench;

static cgrt_completion read_at(const bench *b, uint64_t at, cgrt_file *file, uint64_t offset,
                               uint64_t bytes)
{
    MUST(cgrt_ring_read(b->ring, b->buffer, at, file, offset, bytes, UINT64_MAX));
    return complete(b->ring);
}

static cgrt_completion write_at(const bench *b, uint64_t at, cgrt_file *file, uint64_t offset,
                                uint64_t bytes)
{
    MUST(cgrt_ring_write(b->ring, b->buffer, at, file, offset, bytes, UINT64_MAX));
    return complete(b->ring);
}

static bool is(cgrt_completion done, uint64_t bytes, int error_number)
{
    if (done.bytes != bytes || done.error_number != error_number)
        note("got %llu bytes: %s", (unsigned long long)done.bytes, strerror(done.error_number));
    return done.bytes == bytes && done.error_number == error_number && done.user_data == UINT64_MAX;
}

static bool file_holds(int descriptor, uint64_t offset, const char *expected, uint64_t bytes)
{
    char *copy = test_alloc(bytes, 1);
    bool same = pread(descriptor, copy, bytes, (off_t)offset) == (ssize_t)bytes &&
                memcmp(copy, expected, bytes) == 0;
    free(copy);
    return same;
}

static void clear(const bench *b)
{
    MUST(cgrt_memory_fill(b->r->stream, b->memory, 0xEE, SIZE));
}

static void test_reads_and_writes(const bench *b, const char *kind)
{
    int descriptor = scratch_file(b->contents, SIZE);
    cgrt_file *file = file_of(descriptor, 0);
    cgrt_completion done = read_at(b, 0, file, 0, SIZE);
    ok(is(done, SIZE, 0) && done.route == (CGRT_ROUTE_PAGE_CACHE | b->staged) &&
           holds_bytes(b->r, b->memory, b->contents, SIZE),
       "a file is read into %s memory, and the route is told", kind);
    clear(b);
    const uint64_t left = 5 * MIB + 1;
    ok(is(read_at(b, 3, file, SIZE - left, SIZE - 3), left, 0) &&
           holds_bytes(b->r, b->memory + 3, b->contents + SIZE - left, left) &&
           holds_byte(b->r->stream, b->memory, 0xEE, 3) &&
           holds_byte(b->r->stream, b->memory + 3 + left, 0xEE, SIZE - 3 - left) &&
           is(read_at(b, 0, file, SIZE, 9), 0, 0) && is(read_at(b, SIZE, file, 0, 0), 0, 0),
       "a read across the end of the file gives its true count, and writes no further");
    ok(is(write_at(b, 3, file, 5 * GIB + 1, left), left, 0) &&
           file_holds(descriptor, 5 * GIB + 1, b->contents + SIZE - left, left),
       "a write lands at an offset past 4 GiB");

    // A limit on file size stands in for a disk that fills up halfway.
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){7 * MIB + 5, limit.rlim_max});
    MUST_SYSTEM(ftruncate(descriptor, 0) == 0);
    done = write_at(b, 0, file, 0, SIZE);
    setrlimit(RLIMIT_FSIZE, &limit);
    cgrt_file_destroy(file);
    close(descriptor);
    descriptor = open("/dev/full", O_WRONLY);
    file = file_of(descriptor, 0);
    close(descriptor);
    ok(is(done, 7 * MIB + 5, EFBIG) && is(write_at(b, 0, file, 0, SIZE), 0, ENOSPC) &&
           is(read_at(b, 0, file, 0, 1), 0, EBADF),
       "a full disk and a file that is not readable give their errno, with the bytes before it");
    cgrt_file_destroy(file);
}

static void test_direct(const bench *b, bool opened_direct)
{
    int descriptor = scratch_file(b->contents, SIZE);
    int status_flags = fcntl(descriptor, F_GETFL);
    bool possible = fcntl(descriptor, F_SETFL, status_flags | O_DIRECT) == 0;
    if (!opened_direct)
        fcntl(descriptor, F_SETFL, status_flags);
    cgrt_file *file = file_of(descriptor, opened_direct ? 0 : CGRT_FILE_DIRECT);
    clear(b);
    cgrt_completion whole = read_at(b, 0, file, 0, SIZE);
    bool right = is(whole, SIZE, 0) && holds_bytes(b->r, b->memory, b->contents, SIZE);
    cgrt_completion aligned = write_at(b, BLOCK, file, 0, 4 * MIB);
    cgrt_completion odd = read_at(b, 0, file, 1, 4 * MIB - 1);
    right &= is(aligned, 4 * MIB, 0) && is(odd, 4 * MIB - 1, 0) &&
             holds_bytes(b->r, b->memory, b->contents + BLOCK + 1, 4 * MIB - 1);
    cgrt_route direct = possible ? CGRT_ROUTE_DIRECT : CGRT_ROUTE_PAGE_CACHE;
    if (!ok(right && whole.route == (direct | CGRT_ROUTE_PAGE_CACHE | b->staged) &&
                aligned.route == (direct | b->staged) &&
                odd.route == (CGRT_ROUTE_PAGE_CACHE | b->staged),
            "O_DIRECT by %s serves what is aligned%s, and the page cache the rest",
            opened_direct ? "the descriptor" : "the flag", possible ? "" : " (refused here)"))
        note("routes %u, %u and %u", whole.route, aligned.route, odd.route);
    cgrt_file_destroy(file);
    close(descriptor);
}

static void test_direct_refused(const bench *b)
{
    int descriptor = open("/dev/zero", O_RDONLY);
    cgrt_file *file = file_of(descriptor, CGRT_FILE_DIRECT);
    cgrt_completion done = read_at(b, 0, file, 0, MIB);
    ok(is(done, MIB, 0) && done.route == (CGRT_ROUTE_PAGE_CACHE | b->staged) &&
           holds_byte(b->r->stream, b->memory, 0, MIB),
       "a file that refuses O_DIRECT is read without it, and says so");
    cgrt_file_destroy(file);
    close(descriptor);
}

typedef struct reader {
    const bench *b;
    cgrt_file *file;
    pthread_t thread;
    uint64_t start;
} reader;

enum { READERS = 3, READS = 300, READ_BYTES = 20011 };

static void *queue_reads(void *argument)
{
    const reader *own = argument;
    for (uint64_t i = own->start; i < own->start + READS;) {
        cgrt_error *error = cgrt_ring_read(own->b->ring, own->b->buffer, i * READ_BYTES, own->file,
                                           i * READ_BYTES, READ_BYTES, i);
        if (cgrt_error_get_code(error) != CGRT_ERROR_WOULD_BLOCK) {
            MUST(error);
            i++;
        }
        cgrt_error_destroy(error);
        MUST(cgrt_ring_submit(own->b->ring));
    }
    return NULL;
}

static void test_threads(const bench *b)
{
    int descriptor = scratch_file(b->contents, SIZE);
    reader readers[READERS];
    clear(b);
    for (uint64_t i = 0; i < READERS; i++) {
        readers[i] = (reader){b, file_of(descriptor, 0), .start = i * READS};
        pthread_create(&readers[i].thread, NULL, queue_reads, &readers[i]);
    }
    bool seen[READERS * READS] = {false};
    bool once_each = true;
    for (uint64_t total = 0, count = 0; total < COUNT(seen); total += count) {
        cgrt_completion done[7];
        MUST(cgrt_ring_wait(b->ring, 1, COUNT(done), CGRT_NO_TIMEOUT, sizeof *done, done, &count));
        for (uint64_t i = 0; i < count; i++) {
            once_each &= !seen[done[i].user_data] && done[i].bytes == READ_BYTES;
            seen[done[i].user_data] = true;
        }
    }
    for (int i = 0; i < READERS; i++) {
        pthread_join(readers[i].thread, NULL);
        cgrt_file_destroy(readers[i].file);
    }
    ok(once_each && holds_bytes(b->r, b->memory, b->contents, COUNT(seen) * READ_BYTES),
       "threads that share a ring get each completion once");
    close(descriptor);
}

static void test_kind(rig *r, cgrt_memory_kind kind, const char *contents)
{
    bench b = {r,    ring_of(r, 32), buffer_of(r, kind, SIZE),
               NULL, contents,       r->gpu && kind >= CGRT_MEMORY_DEVICE ? CGRT_ROUTE_STAGED : 0};
    b.memory = address_of(b.buffer);
    test_reads_and_writes(&b, kind_name(kind));
    test_direct(&b, false);
    test_direct(&b, true);
    test_direct_refused(&b);
    test_threads(&b);
    cgrt_ring_destroy(b.ring);
    cgrt_buffer_destroy(b.buffer);
}

static void test_queueing(rig *r)
{
    cgrt_ring *ring = ring_of(r, 2);
    cgrt_buffer *buffer = buffer_of(r, CGRT_MEMORY_DEVICE, 100);
    int descriptor = scratch_file("0123456789", 10);
    cgrt_file *file = file_of(descriptor, 0);
    ok(is_invalid(cgrt_ring_read(ring, buffer, 1, file, 0, 100, 0), "leave the buffer of 100") &&
           is_invalid(cgrt_ring_write(ring, buffer, UINT64_MAX, file, 0, 2, 0),
                      "leave the buffer") &&
           is_invalid(cgrt_ring_read(ring, buffer, 0, file, INT64_MAX, 1, 0), "largest file"),
       "a range that leaves the buffer or any file is refused");
    MUST(cgrt_ring_read(ring, buffer, 0, file, 0, 4, 1));
    MUST(cgrt_ring_read(ring, buffer, 4, file, 4, 4, 2));
    // As a later release would have it.
    struct {
        cgrt_completion known;
        uint64_t later;
    } done[2] = {{.later = 1}, {.later = 1}};
    uint64_t count = 9;
    MUST(cgrt_ring_wait(ring, 1, 2, 20000, sizeof *done, &done->known, &count));
    ok(count == 0 && fails_with(cgrt_ring_read(ring, buffer, 0, file, 0, 1, 3),
                                CGRT_ERROR_WOULD_BLOCK, "2 entries"),
       "nothing starts before it is submitted, a wait times out, and a full ring says so");
    MUST(cgrt_ring_submit(ring));
    MUST(cgrt_ring_wait(ring, 2, 2, CGRT_NO_TIMEOUT, sizeof *done, &done->known, &count));
    ok(count == 2 && done[0].known.user_data + done[1].known.user_data == 3 && !done[1].later &&
           holds_bytes(r, address_of(buffer), "01234567", 9),
       "a wait collects its minimum, at the caller's stride");
    ok(is_invalid(cgrt_ring_wait(ring, 3, 3, 0, sizeof *done, &done->known, &count), "2 entries") &&
           is_invalid(cgrt_ring_wait(ring, 0, 1, 0, 8, &done->known, &count), "stride"),
       "a minimum that can never come, and a short stride, are refused");
    cgrt_file_destroy(file);

    int ends[2];
    MUST_SYSTEM(pipe(ends) == 0 && fcntl(descriptor, F_SETFL, O_APPEND) == 0);
    file = file_of(descriptor, 0);
    ok(is_invalid(cgrt_ring_write(ring, buffer, 0, file, 0, 1, 0), "O_APPEND") &&
           has_errno(cgrt_file_wrap(ends[0], 0, &file), ESPIPE) &&
           has_errno(cgrt_file_wrap(-1, 0, &file), EBADF),
       "so are appending, a pipe and a closed descriptor");
    close(ends[0]);
    close(ends[1]);
    close(descriptor);
    cgrt_file_destroy(file);
    cgrt_buffer_destroy(buffer);
    cgrt_ring_destroy(ring);
}

static void test_destroying_in_flight(rig *r, const char *contents)
{
    rig own = {.context = context_like(r)};
    cgrt_ring *ring = ring_of(r, 16);
    cgrt_buffer *buffer = buffer_of(&own, CGRT_MEMORY_DEVICE, SIZE);
    own.stream = role_stream(&own, CGRT_ROLE_GENERAL);
    MUST(cgrt_memory_copy(own.stream, address_of(buffer), contents, SIZE));
    int descriptor = scratch_file(NULL, 0);
    cgrt_file *file = file_of(descriptor, 0);
    for (uint64_t i = 0; i < 4; i++) {
        if (i == 3)
            MUST(cgrt_ring_submit(ring));
        MUST(cgrt_ring_write(ring, buffer, 0, file, i * SIZE, SIZE, i));
    }
    cgrt_stream_destroy(own.stream);
    cgrt_context_destroy(own.context);
    cgrt_buffer_destroy(buffer);
    cgrt_file_destroy(file);
    cgrt_ring_destroy(ring);
    ok(lseek(descriptor, 0, SEEK_END) == 4 * SIZE &&
           file_holds(descriptor, 2 * SIZE, contents, SIZE) &&
           file_holds(descriptor, 3 * SIZE, contents, SIZE),
       "with everything destroyed in flight, every write is made, submitted or not");
    close(descriptor);
}

static void run(rig *r)
{
    char *contents = random_bytes(SIZE, 7);
    for (cgrt_memory_kind kind = CGRT_MEMORY_HOST;
         kind <= (r->gpu ? CGRT_MEMORY_MANAGED : CGRT_MEMORY_HOST); kind++)
        test_kind(r, kind, contents);
    test_queueing(r);
    test_destroying_in_flight(r, contents);
    free(contents);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
