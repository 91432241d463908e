// Buffers between processes.
#include "support/buffers.h"
#include "support/child.h"
#include "support/driver.h"
#include "support/matrix.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define SIZE (3 * MIB + 7)
enum { ROWS = 101, DIM = 1536, NOBODY = 65534 };

typedef struct names {
    uint8_t id[CGRT_BUFFER_ID_BYTES];
    uint8_t token[CGRT_BUFFER_TOKEN_BYTES];
} names;

static void forbid_pidfd_getfd(void)
{
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_pidfd_getfd, 0, 1),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    MUST_SYSTEM(
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(rules), rules}) == 0);
}

static void tell_names(int socket, cgrt_buffer *buffer)
{
    names own;
    MUST(cgrt_buffer_get_id(buffer, own.id));
    MUST(cgrt_buffer_export(buffer, own.token));
    tell(socket, &own, sizeof own);
}

// Checks for the bytes of seed 1, and writes those of seed 2.
static bool open_and_answer(rig *r, int socket, bool by_token)
{
    forbid_pidfd_getfd();
    names theirs;
    while (hear(socket, &theirs, sizeof theirs)) {
        cgrt_buffer *buffer = NULL;
        MUST(by_token ? cgrt_buffer_import(r->context, theirs.token, &buffer)
                      : cgrt_buffer_open(r->context, theirs.id, &buffer));
        cgrt_buffer_info info = buffer_info(buffer);
        bool right = info.size == SIZE && holds_random(r, info.address, SIZE, 1);
        put_random(r, info.address, SIZE, 2);
        cgrt_buffer_destroy(buffer);
        info.kind = right ? info.kind : CGRT_MEMORY_UNKNOWN;
        tell(socket, &info.kind, sizeof info.kind);
    }
    return true;
}

// Reads the file that it is sent the descriptor number of, and serves it until it is killed.
static bool load_and_serve(rig *r, int socket)
{
    int descriptor = -1;
    const uint64_t bytes = sizeof(float) * ROWS * DIM;
    hear(socket, &descriptor, sizeof descriptor);
    cgrt_buffer *buffer = buffer_of(r, CGRT_MEMORY_DEVICE, bytes);
    cgrt_ring *ring = ring_of(r, 1);
    cgrt_file *file = file_of(descriptor, 0);
    MUST(cgrt_ring_read(ring, buffer, 0, file, 0, bytes, 0));
    MUST_SYSTEM(complete(ring).bytes == bytes);
    MUST(cgrt_buffer_sync(buffer, NULL, CGRT_SYNC_AFTER_IO));
    // A child that outlives it must not keep its id listed.
    if (fork() == 0) {
        hear(socket, &descriptor, 1);
        _exit(EXIT_SUCCESS);
    }
    tell_names(socket, buffer);
    return hear(socket, &descriptor, 1) == 0;
}

static bool play(rig *r, const char *role, int socket)
{
    if (strcmp(role, "loader") == 0)
        return load_and_serve(r, socket);
    return open_and_answer(r, socket, strcmp(role, "token") == 0);
}

static bool is_shared_with(const rig *r, const child *other, cgrt_buffer *buffer)
{
    cgrt_memory_kind kind = CGRT_MEMORY_UNKNOWN;
    put_random(r, address_of(buffer), SIZE, 1);
    tell_names(other->socket, buffer);
    hear(other->socket, &kind, sizeof kind);
    bool shared = kind == buffer_info(buffer).kind && holds_random(r, address_of(buffer), SIZE, 2);
    cgrt_buffer_destroy(buffer);
    return shared;
}

static void test_cuda_memory(rig *r, const child *other)
{
    void *addresses[2];
    bool shared = true;
    for (int i = 0; i < 2; i++) {
        CU(cuMemAlloc_v2(&addresses[i], 2 * SIZE));
        shared &= is_shared_with(r, other, wrap(r, (char *)addresses[i] + 4099, SIZE));
        CU(cuMemFree_v2(addresses[i]));
    }
    ok(shared, "so is the middle of cudaMalloc memory");
    if (addresses[0] == addresses[1])
        ok(shared, "also once its address is allocated again");
    else
        skip("an address that is allocated again", "the driver gave another");

    cgrt_pool_config config = pool_config(CGRT_MEMORY_DEVICE, 64 * MIB);
    config.flags = CGRT_POOL_PLAIN_REGIONS;
    cgrt_pool *pool = pool_from(r, config);
    void *blocks[] = {take(pool, NULL, 1000), take(pool, NULL, SIZE)};
    uint8_t id[CGRT_BUFFER_ID_BYTES];
    cgrt_buffer *buffer = wrap(r, blocks[1], SIZE);
    cgrt_buffer *again = NULL;
    MUST(cgrt_buffer_get_id(buffer, id));
    MUST(cgrt_buffer_open(r->context, id, &again));
    ok(address_of(again) == blocks[1] && is_shared_with(r, other, buffer),
       "and a block of a pool with plain regions, in its own process too");
    cgrt_buffer_destroy(again);
    MUST(cgrt_pool_free(pool, NULL, blocks[0]));
    MUST(cgrt_pool_free(pool, NULL, blocks[1]));
    cgrt_pool_destroy(pool);
}

static void test_opening(rig *r, const char *way)
{
    child other = child_start(r, way);
    for (cgrt_memory_kind kind = CGRT_MEMORY_HOST; kind <= CGRT_MEMORY_DEVICE; kind++) {
        ok(is_shared_with(r, &other, buffer_of(r, kind, SIZE)),
           "a %s buffer is shared both ways by its %s, with pidfd_getfd forbidden", kind_name(kind),
           way);
        cgrt_buffer *whole = buffer_of(r, kind, 3 * SIZE);
        char *start = address_of(whole);
        ok(is_shared_with(r, &other, wrap(r, start + SIZE, SIZE)) &&
               holds_byte(r->stream, start, 0, SIZE) &&
               holds_byte(r->stream, start + 2 * SIZE, 0, SIZE),
           "so is a slice from its middle, and nothing around that");
        cgrt_buffer_destroy(whole);
    }
    if (r->gpu)
        test_cuda_memory(r, &other);
    ok(child_finish(&other), "the other process ends cleanly");
}

static int connect_raw(const uint8_t *id, uid_t owner)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = 1 + sprintf(address.sun_path + 1, "cgrt/%u/", owner);
    for (int i = 0; i < CGRT_BUFFER_ID_BYTES; i++)
        length += sprintf(address.sun_path + length, "%02x", id[i]);
    int client = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    MUST_SYSTEM(connect(client, (struct sockaddr *)&address,
                        offsetof(struct sockaddr_un, sun_path) + length) == 0);
    return client;
}

static void test_bad_clients(rig *r)
{
    uint8_t id[CGRT_BUFFER_ID_BYTES];
    cgrt_buffer *buffer = buffer_of(r, CGRT_MEMORY_HOST, SIZE);
    MUST(cgrt_buffer_get_id(buffer, id));
    int clients[60];
    for (size_t i = 0; i < COUNT(clients); i++) {
        clients[i] = connect_raw(id, geteuid());
        if (i % 3 == 1)
            send(clients[i], "garbled", 7, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (i % 3 == 2)
            shutdown(clients[i], SHUT_RDWR);
    }
    cgrt_buffer_info info;
    cgrt_buffer_info_init(&info, sizeof info);
    ok(!cgrt_buffer_inspect(id, &info) && info.size == SIZE && info.kind == CGRT_MEMORY_HOST &&
           !info.address,
       "clients that stall, garble or hang up block nobody");
    for (size_t i = 0; i < COUNT(clients); i++)
        close(clients[i]);

    if (geteuid() == 0) {
        pid_t stranger = fork();
        char byte = 0;
        if (stranger == 0)
            _exit(setuid(NOBODY) != 0 || recv(connect_raw(id, 0), &byte, 1, 0) != 0);
        int status = -1;
        ok(waitpid(stranger, &status, 0) == stranger && status == 0,
           "another user is sent nothing");
    } else {
        skip("another user is sent nothing", "only root can become one");
    }
    cgrt_buffer_destroy(buffer);
    ok(has_errno(cgrt_buffer_inspect(id, &info), ENOENT), "a destroyed buffer is no longer listed");
}

static bool similarity_is_right(const matrix *rows, const void *shared)
{
    matrix scores = matrix_new(rows->r, ROWS, ROWS, PACKED);
    cgrt_similarity_desc desc;
    cgrt_similarity_desc_init(&desc, sizeof desc);
    desc.query_count = desc.corpus_count = ROWS;
    desc.dim = DIM;
    MUST(
        cgrt_similarity_compute(rows->r->stream, &desc, shared, NULL, shared, NULL, scores.device));
    bool untouched = matrix_pull(&scores);
    double error = 0;
    for (uint64_t i = 0; i < ROWS; i++) {
        for (uint64_t j = 0; j < ROWS; j++) {
            const float *a = row_of(rows, i);
            const float *b = row_of(rows, j);
            error = worse(error, row_of(&scores, i)[j],
                          dot64(a, b, DIM) / sqrt(dot64(a, a, DIM) * dot64(b, b, DIM)), 1);
        }
    }
    matrix_free(&scores);
    return untouched && error <= 1e-5;
}

static void test_wrong_backend(const uint8_t *id)
{
    cgrt_context *on_cpu = NULL;
    cgrt_buffer *buffer = NULL;
    setenv("CGRT_BACKEND", "cpu", 1);
    MUST(cgrt_context_create(NULL, &on_cpu));
    unsetenv("CGRT_BACKEND");
    ok(fails_with(cgrt_buffer_open(on_cpu, id, &buffer), CGRT_ERROR_NO_DEVICE, "is on GPU 0"),
       "a context elsewhere is told which GPU the buffer is on");
    cgrt_context_destroy(on_cpu);
}

static void test_end_to_end(rig *r, const matrix *rows, const char *what, bool also_stop)
{
    int descriptor = scratch_file(rows->host, sizeof(float) * ROWS * DIM);
    child loader = child_start(r, "loader");
    names theirs;
    tell(loader.socket, &descriptor, sizeof descriptor);
    MUST_SYSTEM(hear(loader.socket, &theirs, sizeof theirs) == sizeof theirs);
    close(descriptor);
    cgrt_buffer *buffer = NULL;
    cgrt_buffer *late = NULL;
    MUST(cgrt_buffer_open(r->context, theirs.id, &buffer));
    ok(similarity_is_right(rows, address_of(buffer)),
       "similarity runs on %s that another process read into a device buffer", what);
    if (r->gpu)
        test_wrong_backend(theirs.id);
    if (also_stop) {
        child_pause(&loader);
        ok(fails_with(cgrt_buffer_open(r->context, theirs.id, &late), CGRT_ERROR_TIMEOUT, "answer"),
           "a maker that is stopped gives a timeout");
    }
    int keeps_grandchild = dup(loader.socket);
    child_kill(&loader);
    ok(similarity_is_right(rows, address_of(buffer)), "and still runs once that process is killed");
    ok(has_errno(cgrt_buffer_open(r->context, theirs.id, &late), ENOENT) &&
           has_errno(cgrt_buffer_import(r->context, theirs.token, &late), ENOENT),
       "nothing is left listed, though it had forked");
    close(keeps_grandchild);
    cgrt_buffer_destroy(buffer);
}

static void run(rig *r)
{
    test_opening(r, "id");
    test_opening(r, "token");
    test_bad_clients(r);
    matrix rows = matrix_random(r, ROWS, DIM, PACKED, 1, 2, 1);
    test_end_to_end(r, &rows, "offset rows", !r->gpu && !is_quick());
    matrix_free(&rows);
    if (matrix_ada002(r, "sharing real embeddings", &rows)) {
        test_end_to_end(r, &rows, "ada-002 embeddings", false);
        matrix_free(&rows);
    }
}

int main(int count, char **words)
{
    play_if_child(count, words, play);
    for_each_backend(run);
    return tap_done();
}
