// Prints the GB/s of 4 MiB puts to a forked peer over shared memory, each waited for until it has
// arrived. The argument says whose: "cgrt", "ucx" on the caller's memory as cgrt's is, or
// "ucx-allocated" on memory from UCX's own shared segments.
#include <cgrt/cgrt.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { BYTES = 4 << 20, WARM_PUTS = 50, PUTS = 300, LONGEST_MESSAGE = 8192, FILLING = 0x5A };

static int other;
static bool is_target;

static void require(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "%s\n", what);
    exit(EXIT_FAILURE);
}

static void check(cgrt_error *error)
{
    require(!error, cgrt_error_get_message(error));
}

// Both sides send theirs. Returns the size of what came.
static size_t exchange(const void *ours, size_t size, void *theirs)
{
    ssize_t got = send(other, ours, size, 0) < 0 ? -1 : recv(other, theirs, LONGEST_MESSAGE, 0);
    require(got > 0, "the other process has gone");
    return (size_t)got;
}

static void time_puts(void (*put)(void))
{
    struct timespec start;
    struct timespec end;
    for (int i = 0; i < WARM_PUTS; i++)
        put();
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < PUTS; i++)
        put();
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%f\n",
           (double)BYTES * PUTS /
               ((double)(end.tv_sec - start.tv_sec) * 1e9 + (double)(end.tv_nsec - start.tv_nsec)));
}

static void finish(const char *memory)
{
    char ignored[LONGEST_MESSAGE];
    exchange("", 1, ignored);
    require(memory[0] == FILLING && memcmp(memory, memory + 1, BYTES - 1) == 0,
            "wrong bytes arrived");
}

static cgrt_ring *ring;
static cgrt_buffer *buffer;
static cgrt_remote *remote;

static void put_by_cgrt(void)
{
    cgrt_completion done;
    uint64_t count = 0;
    check(cgrt_ring_put(ring, buffer, 0, remote, 0, BYTES, 0));
    check(cgrt_ring_submit(ring));
    check(cgrt_ring_wait(ring, 1, 1, CGRT_NO_TIMEOUT, sizeof done, &done, &count));
    require(done.bytes == BYTES, strerror(done.error_number));
}

static void run_cgrt(char *memory)
{
    cgrt_context *context = NULL;
    cgrt_rdma *node = NULL;
    cgrt_peer *peer = NULL;
    cgrt_region *region = NULL;
    cgrt_buffer_config config;
    cgrt_buffer_config_init(&config, sizeof config);
    config.size = BYTES;
    setenv("CGRT_BACKEND", "cpu", 1);
    check(cgrt_context_create(NULL, &context));
    check(cgrt_buffer_wrap(context, &config, memory, &buffer));
    check(cgrt_ring_create(context, NULL, &ring));
    check(cgrt_rdma_create(context, NULL, &node));
    check(cgrt_region_create(node, buffer, CGRT_ACCESS_WRITE, &region));
    const uint8_t *address = NULL;
    uint64_t size = 0;
    uint8_t message[LONGEST_MESSAGE];
    check(cgrt_rdma_get_address(node, &address, &size));
    check(cgrt_peer_connect(node, message, exchange(address, size, message), &peer));
    check(cgrt_region_get_descriptor(region, message));
    exchange(message, CGRT_REGION_DESCRIPTOR_BYTES, message);
    check(cgrt_remote_open(peer, message, &remote));
    if (!is_target)
        time_puts(put_by_cgrt);
    finish(memory);
}

static ucp_worker_h worker;
static ucp_ep_h endpoint;
static ucp_rkey_h key;
static char *source;
static uint64_t destination;

static void put_by_ucx(void)
{
    const ucp_request_param_t plain = {0};
    void *requests[2] = {ucp_put_nbx(endpoint, source, BYTES, destination, key, &plain)};
    requests[1] = ucp_ep_flush_nbx(endpoint, &plain);
    for (int i = 0; i < 2; i++) {
        require(!UCS_PTR_IS_ERR(requests[i]), "a put failed");
        while (requests[i] && ucp_request_check_status(requests[i]) == UCS_INPROGRESS)
            ucp_worker_progress(worker);
        if (requests[i])
            ucp_request_free(requests[i]);
    }
}

static void run_ucx(char *memory, bool allocated)
{
    ucp_context_h context = NULL;
    setenv("UCX_TLS", "sm,self", 1);
    const ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                   .features = UCP_FEATURE_RMA};
    const ucp_mem_map_params_t range = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                      UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                        .address = allocated ? NULL : memory,
                                        .length = BYTES,
                                        .flags = allocated ? UCP_MEM_MAP_ALLOCATE : 0};
    ucp_mem_h registration = NULL;
    ucp_mem_attr_t where = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_address_t *address = NULL;
    void *packed = NULL;
    size_t sizes[2];
    require(!ucp_init(&features, NULL, &context) &&
                !ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) &&
                !ucp_worker_get_address(worker, &address, &sizes[0]) &&
                !ucp_mem_map(context, &range, &registration) &&
                !ucp_mem_query(registration, &where) &&
                !ucp_rkey_pack(context, registration, &packed, &sizes[1]),
            "UCX does not start");
    uint64_t message[LONGEST_MESSAGE / sizeof(uint64_t)];
    exchange(address, sizes[0], message);
    const ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                .address = (ucp_address_t *)message};
    require(!ucp_ep_create(worker, &to, &endpoint), "UCX does not connect");
    exchange(packed, sizes[1], message);
    require(!ucp_ep_rkey_unpack(endpoint, message, &key), "the key does not unpack");
    exchange(&where.address, sizeof where.address, message);
    destination = message[0];
    source = memory;
    if (!is_target)
        time_puts(put_by_ucx);
    while (is_target && !poll(&(struct pollfd){.fd = other, .events = POLLIN}, 1, 0))
        for (int i = 0; i < 10000; i++)
            ucp_worker_progress(worker);
    finish(is_target ? where.address : memory);
}

int main(int count, char **words)
{
    int ends[2];
    require(count == 2 && socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0,
            "Usage: rdma_put cgrt|ucx|ucx-allocated");
    pid_t target = fork();
    is_target = target == 0;
    other = ends[is_target];
    close(ends[!is_target]);
    static _Alignas(4096) char memory[BYTES];
    memset(memory, is_target ? 0 : FILLING, BYTES);
    if (strcmp(words[1], "cgrt") == 0)
        run_cgrt(memory);
    else
        run_ucx(memory, strcmp(words[1], "ucx-allocated") == 0);
    int status = 0;
    return !is_target && (waitpid(target, &status, 0) != target || status != 0);
}
