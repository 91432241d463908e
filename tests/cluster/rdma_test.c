// Puts and gets between two processes, over shared memory and over TCP on loopback.
// CGRT_TEST_UCX_CUDA, 0 or 1, says whether the UCX in use should reach device memory.
// CGRT_TEST_STALLS is how often a TCP peer stalls, for trying a new release of UCX.
#include "support/buffers.h"
#include "support/child.h"
#include "support/driver.h"

#include <errno.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define SIZE (9 * MIB + 5)
#define BOTH (CGRT_ACCESS_READ | CGRT_ACCESS_WRITE)
enum { SHORT_TIMEOUT_MS = 1500, CUDA_MALLOC = CGRT_MEMORY_UNKNOWN };

typedef struct setup {
    bool tcp;
    cgrt_rdma_flags flags;
    uint64_t timeout_ms;
} setup;

// For the other process. It answers each with a descriptor, or with a flag.
typedef struct order {
    enum { OFFER, CHECK, WITHDRAW, CONNECT_BACK } verb;
    cgrt_memory_kind kind;
    cgrt_access access;
    uint64_t seed;
} order;

typedef struct pair {
    rig *r;
    child other;
    cgrt_rdma *node;
    uint8_t address[4096];
    size_t address_size;
    cgrt_peer *peer;
    cgrt_ring *ring;
    uint8_t descriptor[CGRT_REGION_DESCRIPTOR_BYTES];
} pair;

static cgrt_rdma_config config_for(setup how)
{
    cgrt_rdma_config config;
    cgrt_rdma_config_init(&config, sizeof config);
    config.interfaces = how.tcp ? "lo" : NULL;
    config.transports = how.tcp ? "^sm" : NULL;
    config.flags = how.flags;
    config.timeout_ms = how.timeout_ms ? how.timeout_ms : 60000;
    return config;
}

static cgrt_rdma *node_from(const rig *r, cgrt_rdma_config config)
{
    cgrt_rdma *node = NULL;
    MUST(cgrt_rdma_create(r->context, &config, &node));
    return node;
}

static void tell_address(int socket, const cgrt_rdma *node)
{
    const uint8_t *address = NULL;
    uint64_t size = 0;
    MUST(cgrt_rdma_get_address(node, &address, &size));
    tell(socket, address, size);
}

// ThreadSanitizer cannot see an order that passes through the other process, but sees this lock.
static void meet_progress_thread(cgrt_rdma *node)
{
    cgrt_rdma_stats stats;
    cgrt_rdma_stats_init(&stats, sizeof stats);
    MUST(cgrt_rdma_get_stats(node, &stats));
}

static bool play(rig *r, const char *role, int socket)
{
    (void)role;
    setup how;
    order given;
    cgrt_buffer *buffer = NULL;
    cgrt_region *region = NULL;
    cgrt_peer *peer = NULL;
    void *from_cuda = NULL;
    hear(socket, &how, sizeof how);
    cgrt_rdma *node = node_from(r, config_for(how));
    tell_address(socket, node);
    while (hear(socket, &given, sizeof given)) {
        uint8_t answer[4096] = {1};
        meet_progress_thread(node);
        if (given.verb == CHECK) {
            answer[0] = holds_random(r, address_of(buffer), SIZE, given.seed);
        } else if (given.verb == CONNECT_BACK) {
            MUST(cgrt_peer_connect(node, answer, hear(socket, answer, sizeof answer), &peer));
        } else {
            cgrt_region_destroy(region);
            cgrt_buffer_destroy(buffer);
            region = NULL;
            buffer = NULL;
            if (from_cuda)
                CU(cuMemFree_v2(from_cuda));
            from_cuda = NULL;
        }
        if (given.verb == OFFER) {
            if (given.kind == CUDA_MALLOC)
                CU(cuMemAlloc_v2(&from_cuda, SIZE));
            buffer = from_cuda ? wrap(r, from_cuda, SIZE) : buffer_of(r, given.kind, SIZE);
            put_random(r, address_of(buffer), SIZE, given.seed);
            MUST(cgrt_region_create(node, buffer, given.access, &region));
            MUST(cgrt_region_get_descriptor(region, answer));
        }
        meet_progress_thread(node);
        tell(socket, answer, CGRT_REGION_DESCRIPTOR_BYTES);
    }
    cgrt_rdma_destroy(node);
    cgrt_buffer_destroy(buffer);
    cgrt_peer_destroy(peer);
    cgrt_region_destroy(region);
    return true;
}

static pair pair_start(rig *r, setup ours, setup theirs)
{
    pair p = {.r = r, .other = child_start(r, "target"), .ring = ring_of(r, 64)};
    tell(p.other.socket, &theirs, sizeof theirs);
    p.node = node_from(r, config_for(ours));
    p.address_size = hear(p.other.socket, p.address, sizeof p.address);
    return p;
}

static void pair_connect(pair *p)
{
    cgrt_peer_destroy(p->peer);
    MUST(cgrt_peer_connect(p->node, p->address, p->address_size, &p->peer));
}

static void pair_end(pair *p)
{
    cgrt_rdma_destroy(p->node);
    cgrt_peer_destroy(p->peer);
    cgrt_ring_destroy(p->ring);
}

static bool ask(pair *p, order given)
{
    uint8_t answer[CGRT_REGION_DESCRIPTOR_BYTES] = {0};
    tell(p->other.socket, &given, sizeof given);
    hear(p->other.socket, given.verb == OFFER ? p->descriptor : answer, sizeof answer);
    return answer[0];
}

static cgrt_remote *offered(pair *p, cgrt_memory_kind kind, cgrt_access access, uint64_t seed)
{
    cgrt_remote *remote = NULL;
    ask(p, (order){OFFER, kind, access, seed});
    MUST(cgrt_remote_open(p->peer, p->descriptor, &remote));
    return remote;
}

static cgrt_completion put(pair *p, cgrt_buffer *buffer, cgrt_remote *remote, uint64_t bytes)
{
    MUST(cgrt_ring_put(p->ring, buffer, 0, remote, 0, bytes, 0));
    return complete(p->ring);
}

static bool ucx_reaches_device(const pair *p)
{
    cgrt_error *error = cgrt_rdma_check_gpudirect(p->node);
    bool reaches = p->r->gpu && !strstr(cgrt_error_get_message(error), "no CUDA support");
    cgrt_error_destroy(error);
    return reaches;
}

// With no RDMA card, UCX itself gets only from one device buffer to another.
static cgrt_route route_of_get(const pair *p, cgrt_memory_kind ours, cgrt_memory_kind theirs,
                               cgrt_route of_put)
{
    if (!p->r->gpu || ours != CGRT_MEMORY_DEVICE)
        return CGRT_ROUTE_PEER_STAGED | (of_put & CGRT_ROUTE_STAGED);
    bool by_ipc = of_put == CGRT_ROUTE_RDMA && theirs != CGRT_MEMORY_HOST;
    return by_ipc ? CGRT_ROUTE_RDMA : CGRT_ROUTE_PEER_STAGED | CGRT_ROUTE_STAGED;
}

static void test_round_trip(pair *p, cgrt_memory_kind ours, cgrt_memory_kind theirs,
                            cgrt_route route)
{
    cgrt_remote *remote = offered(p, theirs, BOTH, 1);
    cgrt_buffer *buffer = buffer_of(p->r, ours, SIZE + 3);
    MUST(cgrt_ring_get(p->ring, buffer, 3, remote, 0, SIZE, 41));
    cgrt_completion got = complete(p->ring);
    bool right = got.bytes == SIZE && got.user_data == 41 && !got.error_number &&
                 holds_random(p->r, address_of(buffer) + 3, SIZE, 1);
    put_random(p->r, address_of(buffer), SIZE, 2);
    const uint64_t cuts[] = {0, 1, 4097, 4097, 3 * MIB, SIZE};
    for (size_t i = 1; i < COUNT(cuts); i++)
        MUST(cgrt_ring_put(p->ring, buffer, cuts[i - 1], remote, cuts[i - 1], cuts[i] - cuts[i - 1],
                           i));
    cgrt_buffer_destroy(buffer);
    cgrt_remote_destroy(remote);
    for (size_t i = 1; i < COUNT(cuts); i++) {
        cgrt_completion done = complete(p->ring);
        right &= !done.error_number && (!done.bytes || done.route == route) &&
                 done.bytes == cuts[done.user_data] - cuts[done.user_data - 1];
    }
    if (!ok(right && ask(p, (order){CHECK, .seed = 2}) &&
                got.route == route_of_get(p, ours, theirs, route),
            "%s memory gets from and puts to %s memory, putting by route %u", kind_name(ours),
            theirs == CUDA_MALLOC ? "cudaMalloc" : kind_name(theirs), route))
        note("route %u, %s", got.route, strerror(got.error_number));
}

static void test_kinds(pair *p, bool tcp)
{
    const cgrt_memory_kind host = CGRT_MEMORY_HOST;
    const cgrt_memory_kind device = CGRT_MEMORY_DEVICE;
    const cgrt_route both_staged = CGRT_ROUTE_STAGED | CGRT_ROUTE_PEER_STAGED;
    test_round_trip(p, host, host, tcp ? CGRT_ROUTE_PEER_STAGED : CGRT_ROUTE_RDMA);
    if (!p->r->gpu)
        return;
    if (tcp) {
        test_round_trip(p, device, host, both_staged);
        test_round_trip(p, host, device, CGRT_ROUTE_PEER_STAGED);
        test_round_trip(p, CGRT_MEMORY_MANAGED, CGRT_MEMORY_MANAGED, both_staged);
        return;
    }
    bool direct = ucx_reaches_device(p);
    test_round_trip(p, CGRT_MEMORY_PINNED, CGRT_MEMORY_PINNED, CGRT_ROUTE_RDMA);
    test_round_trip(p, device, host, CGRT_ROUTE_RDMA | (direct ? 0 : CGRT_ROUTE_STAGED));
    test_round_trip(p, host, device, direct ? CGRT_ROUTE_RDMA : CGRT_ROUTE_PEER_STAGED);
    test_round_trip(p, device, device, direct ? CGRT_ROUTE_RDMA : both_staged);
    // The second has the address of the first, which no cache may remember.
    for (int i = 0; i < 2; i++)
        test_round_trip(p, device, CUDA_MALLOC, direct ? CGRT_ROUTE_RDMA : both_staged);
    test_round_trip(p, CGRT_MEMORY_MANAGED, CGRT_MEMORY_MANAGED, both_staged);
}

static void test_refusals(pair *p)
{
    cgrt_buffer *buffer = buffer_of(p->r, CGRT_MEMORY_HOST, SIZE + 1);
    cgrt_remote *remote = offered(p, CGRT_MEMORY_HOST, CGRT_ACCESS_READ, 3);
    ok(cgrt_remote_get_size(remote) == SIZE && cgrt_remote_get_access(remote) == CGRT_ACCESS_READ &&
           is_invalid(cgrt_ring_put(p->ring, buffer, 0, remote, 0, 8, 0), "write access") &&
           is_invalid(cgrt_ring_get(p->ring, buffer, 0, remote, 1, SIZE, 0), "leave the region") &&
           is_invalid(cgrt_ring_get(p->ring, buffer, 0, remote, UINT64_MAX, 2, 0), "the region") &&
           is_invalid(cgrt_ring_get(p->ring, buffer, 2, remote, 0, SIZE, 0), "leave the buffer") &&
           ask(p, (order){CHECK, .seed = 3}),
       "a put to a read-only region, and ranges past either end, are refused");
    cgrt_remote_destroy(remote);
    remote = offered(p, CGRT_MEMORY_HOST, CGRT_ACCESS_WRITE, 3);
    ok(is_invalid(cgrt_ring_get(p->ring, buffer, 0, remote, 0, 8, 0), "read access"),
       "so is a get from a write-only one");

    for (int i = 0; i < 8; i++)
        MUST(cgrt_ring_put(p->ring, buffer, 0, remote, 0, SIZE, 0));
    MUST(cgrt_ring_submit(p->ring));
    bool clean = ask(p, (order){.verb = WITHDRAW});
    for (int i = 0; i < 8; i++) {
        cgrt_completion done = complete(p->ring);
        clean &= done.error_number ? done.error_number == ESTALE : done.bytes == SIZE;
    }
    cgrt_remote *again = NULL;
    ok(clean && put(p, buffer, remote, 8).error_number == ESTALE &&
           has_errno(cgrt_remote_open(p->peer, p->descriptor, &again), ESTALE),
       "a region destroyed under puts harms nobody, and is stale from then on");
    p->descriptor[17] ^= 1;
    p->address[p->address_size - 1] ^= 1;
    cgrt_peer *peer = NULL;
    ok(is_invalid(cgrt_remote_open(p->peer, p->descriptor, &again), "damaged") &&
           is_invalid(cgrt_peer_connect(p->node, p->address, p->address_size, &peer), "damaged") &&
           is_invalid(cgrt_peer_connect(p->node, p->address, 5, &peer), "cut short"),
       "a damaged descriptor or address is refused");
    cgrt_remote_destroy(remote);
    cgrt_buffer_destroy(buffer);
}

static void test_transport(rig *r, bool tcp)
{
    pair p = pair_start(r, (setup){.tcp = tcp}, (setup){.tcp = tcp});
    tell(p.other.socket, &(order){.verb = CONNECT_BACK}, sizeof(order));
    tell_address(p.other.socket, p.node);
    pair_connect(&p);
    const char *transports = cgrt_peer_get_transports(p.peer);
    bool shared = strstr(transports, "/memory");
    ok(hear(p.other.socket, p.descriptor, sizeof p.descriptor) && shared != tcp &&
           (strstr(transports, "tcp/lo") != NULL) == tcp,
       "two nodes connect to each other at once, over %s", transports);
    test_kinds(&p, tcp);
    test_refusals(&p);
    ok(child_finish(&p.other), "the peer ends cleanly");
    pair_end(&p);

    for (int theirs = 0; theirs < 2; theirs++) {
        p = pair_start(r, (setup){tcp, CGRT_RDMA_ALWAYS_STAGE, 0}, (setup){tcp, theirs, 0});
        pair_connect(&p);
        test_round_trip(&p, CGRT_MEMORY_DEVICE, CGRT_MEMORY_HOST,
                        CGRT_ROUTE_STAGED |
                            (theirs || tcp ? CGRT_ROUTE_PEER_STAGED : CGRT_ROUTE_RDMA));
        pair_end(&p);
        ok(child_finish(&p.other), "so does a peer that is left first");
    }
}

static bool is_lost(cgrt_completion done)
{
    if (done.error_number != ETIMEDOUT && done.error_number != ECONNRESET)
        note("got: %s", strerror(done.error_number));
    return (done.error_number == ETIMEDOUT || done.error_number == ECONNRESET) && !done.bytes;
}

static void test_dead_peer(rig *r, bool tcp, cgrt_rdma_flags theirs)
{
    pair p = pair_start(r, (setup){tcp, 0, SHORT_TIMEOUT_MS}, (setup){tcp, theirs, 0});
    pair_connect(&p);
    cgrt_buffer *buffer = buffer_of(r, CGRT_MEMORY_DEVICE, SIZE);
    cgrt_remote *remote = offered(&p, CGRT_MEMORY_HOST, BOTH, 1);
    const char *name = theirs ? "staging peer" : "peer";
    child_pause(&p.other);
    MUST(cgrt_ring_get(p.ring, buffer, 0, remote, 0, SIZE, 0));
    bool lost = is_lost(put(&p, buffer, remote, SIZE));
    ok(is_lost(complete(p.ring)) && lost, "a stopped %s times out", name);
    kill(p.other.pid, SIGCONT);
    cgrt_remote_destroy(remote);

    pair_connect(&p);
    remote = offered(&p, CGRT_MEMORY_HOST, BOTH, 1);
    put_random(r, address_of(buffer), SIZE, 4);
    ok(put(&p, buffer, remote, SIZE).bytes == SIZE && ask(&p, (order){CHECK, .seed = 4}),
       "and can be connected to again once it goes on");
    child_kill(&p.other);
    cgrt_peer *peer = NULL;
    lost = is_lost(put(&p, buffer, remote, SIZE)) && is_lost(put(&p, buffer, remote, 1));
    cgrt_error *error = cgrt_peer_connect(p.node, p.address, p.address_size, &peer);
    ok(lost && error, "a killed %s fails puts and connections", name);
    cgrt_error_destroy(error);
    cgrt_remote_destroy(remote);
    cgrt_buffer_destroy(buffer);
    pair_end(&p);
}

// The peer stops with puts in flight, and goes on after they have timed out.
static void test_stalls(rig *r)
{
    enum { PUTS = 8 };
    pair p = pair_start(r, (setup){true, 0, SHORT_TIMEOUT_MS}, (setup){.tcp = true});
    cgrt_buffer *buffer = buffer_of(r, CGRT_MEMORY_HOST, SIZE);
    const char *asked = getenv("CGRT_TEST_STALLS");
    long rounds = asked ? strtol(asked, NULL, 10) : 1;
    long stalled = 0;
    ask(&p, (order){OFFER, CGRT_MEMORY_HOST, BOTH, 1});
    // The puts may all be through before the peer stops. That round is tried again.
    for (long tries = 0; stalled < rounds && tries < 20 * rounds; tries++) {
        cgrt_peer *peer = NULL;
        cgrt_remote *remote = NULL;
        MUST(cgrt_peer_connect(p.node, p.address, p.address_size, &peer));
        MUST(cgrt_remote_open(peer, p.descriptor, &remote));
        for (int i = 0; i < PUTS; i++)
            MUST(cgrt_ring_put(p.ring, buffer, 0, remote, 0, SIZE, 0));
        MUST(cgrt_ring_submit(p.ring));
        usleep((useconds_t)(tries % 5 * 500));
        child_pause(&p.other);
        bool timed_out = false;
        for (int i = 0; i < PUTS; i++)
            timed_out |= complete(p.ring).error_number == ETIMEDOUT;
        stalled += timed_out;
        kill(p.other.pid, SIGCONT);
        cgrt_remote_destroy(remote);
        cgrt_peer_destroy(peer);
    }
    cgrt_buffer_destroy(buffer);
    pair_end(&p);
    ok(child_finish(&p.other) && stalled == rounds, "both sides outlive %ld stalls under puts",
       rounds);
}

static cgrt_rdma_stats register_once(cgrt_rdma *node, cgrt_buffer *buffer)
{
    cgrt_region *region = NULL;
    cgrt_rdma_stats stats;
    cgrt_rdma_stats_init(&stats, sizeof stats);
    MUST(cgrt_region_create(node, buffer, BOTH, &region));
    cgrt_region_destroy(region);
    MUST(cgrt_rdma_get_stats(node, &stats));
    return stats;
}

// CUDA gives the same address again, and the wrapper is kept, so only CUDA's id can tell.
static void test_reallocated(rig *r, cgrt_rdma *node, bool on_device)
{
    const cuda_driver *cu = driver();
    int (*allocate)(void **, size_t) = on_device ? cu->cuMemAlloc_v2 : cu->cuMemAllocHost_v2;
    int (*release)(void *) = on_device ? cu->cuMemFree_v2 : cu->cuMemFreeHost;
    void *first = NULL;
    void *second = NULL;
    MUST(cgrt_error_from_cuda(allocate(&first, 4 * MIB), "allocating"));
    cgrt_buffer *buffer = wrap(r, first, 4 * MIB);
    cgrt_rdma_stats before = register_once(node, buffer);
    release(first);
    MUST(cgrt_error_from_cuda(allocate(&second, 4 * MIB), "allocating"));
    cgrt_rdma_stats after = second == first ? register_once(node, buffer) : before;
    ok(after.misses == before.misses + 1 && after.invalidations == before.invalidations + 1,
       "%s memory that CUDA frees and allocates again misses", on_device ? "device" : "pinned");
    cgrt_buffer_destroy(buffer);
    release(second);
}

static void test_cache(rig *r)
{
    cgrt_rdma_config config = config_for((setup){0});
    config.cache_entries = 2;
    cgrt_rdma *node = node_from(r, config);
    char *memory = test_alloc(3, MIB);
    cgrt_buffer *buffers[3];
    for (int i = 0; i < 3; i++)
        buffers[i] = wrap(r, memory + i * MIB, MIB);
    register_once(node, buffers[0]);
    cgrt_rdma_stats stats = register_once(node, buffers[0]);
    ok(stats.hits == 1 && stats.misses == 1 && stats.entries == 1 && stats.bytes == MIB,
       "a second registration hits the cache");
    cgrt_buffer_destroy(buffers[0]);
    buffers[0] = wrap(r, memory, MIB);
    stats = register_once(node, buffers[0]);
    ok(stats.misses == 2 && stats.invalidations == 1 && stats.entries == 1,
       "a new buffer at the same address misses");
    register_once(node, buffers[1]);
    register_once(node, buffers[0]);
    register_once(node, buffers[2]);
    stats = register_once(node, buffers[0]);
    ok(stats.entries == 2 && stats.evictions == 1 && stats.hits == 3,
       "the cache stays in its bound, and drops the least recently used");
    for (int i = 0; i < 3; i++)
        cgrt_buffer_destroy(buffers[i]);
    free(memory);

    bool direct = ucx_reaches_device(&(pair){.r = r, .node = node});
    const char *expected = getenv("CGRT_TEST_UCX_CUDA");
    ok(fails_with(cgrt_rdma_check_gpudirect(node), CGRT_ERROR_UNSUPPORTED,
                  !r->gpu ? "CPU backend" : (direct ? "RDMA network card" : "no CUDA support")) &&
           (!r->gpu || !expected || direct == (*expected == '1')),
       "GPUDirect is reported missing, with the reason (UCX %s device memory)",
       direct ? "reaches" : "does not reach");
    if (r->gpu)
        test_reallocated(r, node, false);
    if (direct)
        test_reallocated(r, node, true);
    cgrt_rdma_destroy(node);
}

// Counts this process's listening TCP sockets, and those of them that are not on 127.0.0.1.
static void count_listeners(unsigned *all, unsigned *outside)
{
    *all = *outside = 0;
    for (int descriptor = 0; descriptor < 1024; descriptor++) {
        int listens = 0;
        struct sockaddr_in name = {0};
        if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens,
                       &(socklen_t){sizeof listens}) ||
            !listens ||
            getsockname(descriptor, (struct sockaddr *)&name, &(socklen_t){sizeof name}) ||
            name.sin_family == AF_UNIX)
            continue;
        ++*all;
        *outside += name.sin_family != AF_INET || name.sin_addr.s_addr != htonl(INADDR_LOOPBACK);
    }
}

static void test_settings(rig *r)
{
    unsigned all = 0;
    unsigned outside = 0;
    cgrt_rdma *node = NULL;
    setenv("UCX_NET_DEVICES", "lo", 1);
    MUST(cgrt_rdma_create(r->context, NULL, &node));
    unsetenv("UCX_NET_DEVICES");
    count_listeners(&all, &outside);
    ok(!all, "a node that names no interface listens on none, whatever UCX_NET_DEVICES says");
    cgrt_rdma_destroy(node);
    cgrt_rdma_config config = config_for((setup){.tcp = true});
    node = node_from(r, config);
    count_listeners(&all, &outside);
    ok(all && !outside, "one that names loopback listens only there");
    cgrt_rdma_destroy(node);

    struct sigaction hangup;
    sigaction(SIGHUP, NULL, &hangup);
    ok(!(hangup.sa_flags & SA_SIGINFO), "UCX has not taken over SIGHUP");
    config.interfaces = "lo,no-such-card";
    bool refused = is_invalid(cgrt_rdma_create(r->context, &config, &node), "\"no-such-card\"");
    config = config_for((setup){0});
    config.timeout_ms = 0;
    ok(refused && is_invalid(cgrt_rdma_create(r->context, &config, &node), "timeout_ms"),
       "an unknown interface and a zero timeout are refused");
}

static void run(rig *r)
{
    cgrt_rdma *node = NULL;
    cgrt_error *error = cgrt_rdma_create(r->context, NULL, &node);
    if (cgrt_error_get_code(error) == CGRT_ERROR_LIBRARY_ABSENT) {
        (r->gpu ? skip_gpu : skip)("the suite", cgrt_error_get_message(error));
        cgrt_error_destroy(error);
        return;
    }
    MUST(error);
    cgrt_rdma_destroy(node);
    test_settings(r);
    test_cache(r);
    for (int tcp = 0; tcp < 2; tcp++) {
        tap_group("%s, %s", r->gpu ? "cuda" : "cpu", tcp ? "TCP" : "shared memory");
        test_transport(r, tcp);
        test_dead_peer(r, tcp, 0);
        test_dead_peer(r, tcp, CGRT_RDMA_ALWAYS_STAGE);
    }
    test_stalls(r);
}

int main(int count, char **words)
{
    ready_for_ucx();
    play_if_child(count, words, play);
    for_each_backend(run);
    return tap_done();
}
