// Fails each host and device allocation of a whole scenario in turn. It links the library's inner
// parts, with the C allocator wrapped, and swaps the backend's operations for counting ones.
#include "buffer/buffer.h"
#include "core/loader.h"
#include "support/buffers.h"
#include "support/corpus.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static _Atomic long countdown = -1;
static _Atomic long host_blocks;
static _Atomic long device_bytes;
static atomic_bool injected;

static bool should_fail(void)
{
    bool fails = atomic_fetch_sub(&countdown, 1) == 0;
    if (fails)
        injected = true;
    return fails;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *old, size_t size);
void __real_free(void *memory);
void *__wrap_malloc(size_t size);
void *__wrap_calloc(size_t count, size_t size);
void *__wrap_realloc(void *old, size_t size);
void __wrap_free(void *memory);

void *__wrap_calloc(size_t count, size_t size)
{
    void *memory = should_fail() ? NULL : __real_calloc(count, size);
    host_blocks += memory != NULL;
    return memory;
}

void *__wrap_malloc(size_t size)
{
    return __wrap_calloc(1, size);
}

void *__wrap_realloc(void *old, size_t size)
{
    void *memory = should_fail() ? NULL : __real_realloc(old, size);
    host_blocks += memory && !old;
    return memory;
}

void __wrap_free(void *memory)
{
    host_blocks -= memory != NULL;
    __real_free(memory);
}
// NOLINTEND(bugprone-reserved-identifier)

static cg_backend_ops real_ops;
static cg_page_ops real_pages;
static cg_sharing_ops real_sharing;

static cgrt_error *counted(cgrt_error *error, uint64_t bytes)
{
    device_bytes += error ? 0 : (long)bytes;
    return error;
}

static cgrt_error *region_alloc(cg_backend *backend, cgrt_memory_kind kind, uint64_t bytes,
                                void **region)
{
    return counted(should_fail() ? cg_error_cuda(2, NULL)
                                 : real_ops.memory.region_alloc(backend, kind, bytes, region),
                   bytes);
}

static void region_free(cg_backend *backend, cgrt_memory_kind kind, void *region, uint64_t bytes)
{
    device_bytes -= (long)bytes;
    real_ops.memory.region_free(backend, kind, region, bytes);
}

static cgrt_error *reserve(cg_backend *backend, uint64_t bytes, uint64_t *address)
{
    return should_fail() ? cg_error_cuda(2, NULL) : real_pages.reserve(backend, bytes, address);
}

static cgrt_error *map(cg_backend *backend, uint64_t address, uint64_t bytes)
{
    return counted(should_fail() ? cg_error_cuda(2, NULL) : real_pages.map(backend, address, bytes),
                   bytes);
}

static void unmap(cg_backend *backend, uint64_t address, uint64_t bytes)
{
    device_bytes -= (long)bytes;
    real_pages.unmap(backend, address, bytes);
}

static cgrt_error *create_shared(cg_backend *backend, uint64_t address, uint64_t bytes,
                                 bool for_rdma, int *descriptor)
{
    return counted(should_fail()
                       ? cg_error_cuda(2, NULL)
                       : real_sharing.create(backend, address, bytes, for_rdma, descriptor),
                   bytes);
}

static cgrt_error *map_shared(cg_backend *backend, uint64_t address, uint64_t bytes, int descriptor)
{
    return counted(should_fail() ? cg_error_cuda(2, NULL)
                                 : real_sharing.map(backend, address, bytes, descriptor),
                   bytes);
}

// As CUDA's does, it has read a pageable source when it returns.
static cgrt_error *copy_at_once(cg_queue *queue, void *destination, const void *source,
                                uint64_t bytes)
{
    CG_TRY(real_ops.memory.copy(queue, destination, source, bytes));
    return real_ops.queue.synchronize(queue, true);
}

// Also makes the CPU backend stage its pageable copies, so that code runs under the sanitizers.
static void intercept(cg_backend *backend)
{
    static cg_page_ops pages;
    cg_backend_ops *ops = cg_pointer(cg_address(backend->ops));
    real_ops = *ops;
    ops->memory.region_alloc = region_alloc;
    ops->memory.region_free = region_free;
    real_pages = *backend->device_pages;
    pages = (cg_page_ops){reserve, real_pages.release, map, unmap};
    backend->device_pages = &pages;
    if (backend->shares_host_memory)
        ops->memory.copy = copy_at_once;
    backend->shares_host_memory = false;
    if (backend->sharing) {
        static cg_sharing_ops sharing;
        sharing = real_sharing = *backend->sharing;
        sharing.create = create_shared;
        sharing.map = map_shared;
        backend->sharing = &sharing;
    }
}

enum { ROWS = 12, DIM = 64, FLOATS = 3 << 18 };

typedef struct handles {
    cgrt_context *context;
    cgrt_stream *stream;
    cgrt_stream *borrowed;
    cgrt_event *event;
    cgrt_pool *pools[2];
    cgrt_similarity *similarity;
    cgrt_hopfield *hopfield;
    cgrt_fusion *fusion;
    cgrt_index *index;
    cgrt_buffer *buffers[3];
    cgrt_file *file;
    cgrt_ring *ring;
} handles;

static float host[FLOATS];
static int own_program;

static cgrt_error *run_kernels(handles *h, float *data)
{
    float *scores = data + (size_t)ROWS * DIM;
    float *states = scores + (size_t)ROWS * DIM;
    cgrt_similarity_desc similarity;
    cgrt_similarity_desc_init(&similarity, sizeof similarity);
    similarity.query_count = similarity.corpus_count = ROWS;
    similarity.dim = DIM;
    CGRT_CHECK(cgrt_similarity_create(h->stream, &similarity, data, NULL, &h->similarity));
    CGRT_CHECK(cgrt_similarity_run(h->similarity, h->stream, &similarity, data, NULL, scores));
    cgrt_hopfield_desc hopfield;
    cgrt_hopfield_desc_init(&hopfield, sizeof hopfield);
    hopfield.pattern_count = ROWS;
    hopfield.dim = DIM;
    hopfield.steps = 2;
    CGRT_CHECK(cgrt_hopfield_create(h->stream, &hopfield, data, &h->hopfield));
    for (hopfield.query_count = 1; hopfield.query_count <= ROWS; hopfield.query_count += ROWS - 1)
        CGRT_CHECK(cgrt_hopfield_run(h->hopfield, h->stream, &hopfield, data, states, NULL, NULL));
    cgrt_fusion_desc fusion;
    cgrt_fusion_desc_init(&fusion, sizeof fusion);
    fusion.batch = fusion.output_dim = ROWS;
    fusion.expert_count = 2;
    fusion.expert_dims = (const uint64_t[]){20, 30};
    fusion.input_expert_stride = 32;
    CGRT_CHECK(cgrt_fusion_create(h->stream, &fusion, data, data, &h->fusion));
    return cgrt_fusion_run(h->fusion, h->stream, &fusion, data, states);
}

static cgrt_error *run_index(handles *h)
{
    static const uint64_t ids[] = {1, 2, 3};
    static uint64_t found[2];
    static float scores[2];
    CGRT_CHECK(cgrt_index_create(
        h->context, &(cgrt_index_config){.struct_size = sizeof(cgrt_index_config), .dim = DIM},
        &h->index));
    cgrt_error *error = cgrt_index_add(h->index, h->stream, 3, ids, host, DIM + 1);
    bool added = false;
    CGRT_CHECK(cgrt_index_contains(h->index, 3, &added));
    if (added == (error != NULL))
        abort();
    CGRT_CHECK(error);
    CGRT_CHECK(cgrt_index_remove(h->index, h->stream, 1, ids));
    cgrt_search_desc desc = search_desc(1, 2);
    desc.candidate_ids = ids;
    desc.candidate_count = 3;
    return cgrt_index_search(h->index, h->stream, &desc, host, found, scores, NULL);
}

static cgrt_error *run_retrieval(handles *h)
{
    static const uint64_t ids[] = {2, 3, UINT64_MAX - 1};
    static uint64_t found[2];
    static float scores[2];
    cgrt_query_desc desc;
    cgrt_query_desc_init(&desc, sizeof desc);
    desc.query_count = desc.k = 1;
    cgrt_hits *hits[2] = {0};
    cgrt_error *error = cgrt_index_neighbour_graph(h->index, h->stream, &desc, NULL, NULL, hits);
    desc.query_ids = ids;
    error = error ? error : cgrt_index_score(h->index, h->stream, &desc, 2, ids, scores);
    error = error ? error : cgrt_id_set_create(h->stream, 3, ids, &desc.among_set);
    error = error ? error : cgrt_index_range_query(h->index, h->stream, &desc, hits + 1);
    desc.combination = CGRT_COMBINE_RANKS;
    error = error ? error : cgrt_index_query(h->index, h->stream, &desc, found, scores, NULL);
    cgrt_id_set_destroy(desc.among_set);
    cgrt_hits_destroy(hits[1]);
    cgrt_hits_destroy(hits[0]);
    return error;
}

// The file is this program. The buffer claims to be on a device, so that the ring stages for it.
static cgrt_error *run_buffers(handles *h)
{
    cgrt_buffer_config config = buffer_config(CGRT_MEMORY_DEVICE, 8192);
    uint8_t token[CGRT_BUFFER_TOKEN_BYTES];
    CGRT_CHECK(cgrt_buffer_create(h->context, &config, &h->buffers[0]));
    CGRT_CHECK(cgrt_buffer_export(h->buffers[0], token));
    CGRT_CHECK(cgrt_buffer_import(h->context, token, &h->buffers[1]));
    CGRT_CHECK(cgrt_buffer_wrap(h->context, &config, h->buffers[1]->address, &h->buffers[2]));
    h->buffers[2]->kind = CGRT_MEMORY_DEVICE;
    CGRT_CHECK(cgrt_file_wrap(own_program, 0, &h->file));
    CGRT_CHECK(cgrt_ring_create(h->context, NULL, &h->ring));
    CGRT_CHECK(cgrt_context_trim(h->context));
    CGRT_CHECK(cgrt_ring_read(h->ring, h->buffers[2], 0, h->file, 0, config.size, 0));
    cgrt_completion done = complete(h->ring);
    if (done.error_number)
        return cg_error_errno(done.error_number, "reading");
    char magic[4];
    CGRT_CHECK(cgrt_memory_copy(h->stream, magic, h->buffers[0]->address, sizeof magic));
    return memcmp(magic, "\177ELF", sizeof magic) == 0 && done.route & CGRT_ROUTE_STAGED
               ? NULL
               : cg_invalid("wrong bytes");
}

static cgrt_error *scenario(handles *h, cgrt_backend backend, bool *right)
{
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = backend;
    config.worker_threads = 2;
    CGRT_CHECK(cgrt_context_create(&config, &h->context));
    intercept(h->context->backend);
    h->context->memory->scratch->heap.pages = h->context->memory->operands->heap.pages =
        h->context->backend->device_pages;
    CGRT_CHECK(cgrt_stream_get(h->context, CGRT_ROLE_HOPFIELD, &h->stream));
    CGRT_CHECK(cgrt_stream_borrow(h->context, NULL, &h->borrowed));
    CGRT_CHECK(cgrt_event_create(h->context, 0, &h->event));
    void *blocks[2] = {0};
    for (int i = 0; i < 2; i++) {
        cgrt_pool_config pool = pool_config(i ? CGRT_MEMORY_PINNED : CGRT_MEMORY_DEVICE, 8 * MIB);
        pool.initial_size = MIB;
        CGRT_CHECK(cgrt_pool_create(h->context, &pool, &h->pools[i]));
        CGRT_CHECK(cgrt_pool_alloc(h->pools[i], h->stream, sizeof host, &blocks[i]));
    }
    for (size_t i = 0; i < FLOATS; i++)
        host[i] = (float)(i % 1000) / 1000;
    CGRT_CHECK(cgrt_memory_copy(h->stream, blocks[0], host, sizeof host));
    CGRT_CHECK(run_kernels(h, blocks[0]));
    CGRT_CHECK(run_index(h));
    CGRT_CHECK(run_retrieval(h));
    CGRT_CHECK(run_buffers(h));
    CGRT_CHECK(cgrt_stream_synchronize(h->stream));
    memset(host, 0, sizeof host);
    CGRT_CHECK(cgrt_memory_copy(h->stream, host, blocks[0], sizeof host));
    *right = host[(size_t)ROWS * DIM] > 0.9999F &&
             host[FLOATS - 1] == (float)((FLOATS - 1) % 1000) / 1000;
    CGRT_CHECK(cgrt_event_record(h->event, h->stream));
    CGRT_CHECK(cgrt_stream_wait_event(h->borrowed, h->event));
    CGRT_CHECK(cgrt_pool_record_stream(h->pools[0], h->borrowed, blocks[0]));
    CGRT_CHECK(cgrt_pool_free(h->pools[0], h->stream, blocks[0]));
    CGRT_CHECK(cgrt_pool_alloc(h->pools[0], h->stream, 8 * MIB, &blocks[0]));
    return cgrt_memory_register(h->context, host, 4096);
}

static void destroy_all(handles *h)
{
    cgrt_context_destroy(h->context);
    for (size_t i = 0; i < COUNT(h->buffers); i++)
        cgrt_buffer_destroy(h->buffers[i]);
    cgrt_file_destroy(h->file);
    cgrt_ring_destroy(h->ring);
    cgrt_fusion_destroy(h->fusion);
    cgrt_index_destroy(h->index);
    cgrt_stream_destroy(h->borrowed);
    cgrt_pool_destroy(h->pools[0]);
    cgrt_event_destroy(h->event);
    cgrt_hopfield_destroy(h->hopfield);
    cgrt_stream_destroy(h->stream);
    cgrt_similarity_destroy(h->similarity);
    cgrt_pool_destroy(h->pools[1]);
}

static void run(rig *r)
{
    bool clear = true;
    bool tidy = true;
    long turn = -1;
    // The first turn fails nothing, and lets the CUDA runtime make its own lasting allocations.
    for (injected = true; injected || turn <= 0; turn++) {
        handles h = {0};
        bool right = false;
        long blocks_before = host_blocks;
        injected = false;
        countdown = turn;
        cgrt_error *error = scenario(&h, cgrt_context_get_backend(r->context), &right);
        countdown = -1;
        if (error ? !injected || cgrt_error_get_category(error) != CGRT_CATEGORY_MEMORY : !right) {
            note("turn %ld: %s", turn, cgrt_error_get_message(error));
            clear = false;
        }
        cgrt_error_destroy(error);
        destroy_all(&h);
        if (turn >= 0 && (host_blocks != blocks_before || device_bytes)) {
            note("turn %ld leaked %ld blocks and %ld bytes", turn, host_blocks - blocks_before,
                 (long)device_bytes);
            tidy = false;
        }
    }
    ok(clear && turn > 50,
       "each of %ld failed allocations gives a memory error or the right result", turn);
    ok(tidy, "and nothing leaks");
}

static void *hold_channel(void *argument)
{
    cgrt_context *context = argument;
    cg_thread_state saved;
    cg_channel *channel = NULL;
    MUST(cg_enter(context, NULL, &saved));
    MUST(cg_staging_take(context, &channel));
    usleep(20000);
    cg_staging_give(context, channel);
    cg_leave(context, &saved);
    return NULL;
}

static void test_staging_bound(rig *r)
{
    cgrt_context *context = context_like(r);
    pthread_t threads[48];
    intercept(context->backend);
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_create(&threads[i], NULL, hold_channel, context);
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    ok(device_bytes > 0 && device_bytes <= (long)(64 * MIB),
       "48 threads that stage share 64 MiB of pinned memory");
    cgrt_context_destroy(context);
}

static void test_loader(void)
{
    void *function = NULL;
    const cg_symbol symbols[] = {{"no_such_function", &function}, {NULL, NULL}};
    cg_library absent = {"cuDNN", "libcgrt-absent.so.1", "/", CGRT_DOMAIN_CUDNN, symbols, false};
    cg_library broken = {"libm", "libm.so.6", NULL, CGRT_DOMAIN_CUBLAS, symbols, false};
    cgrt_error *error = cg_library_load(&absent);
    ok(cgrt_error_get_category(error) == CGRT_CATEGORY_CUDNN &&
           fails_with(error, CGRT_ERROR_LIBRARY_ABSENT,
                      "cuDNN (libcgrt-absent.so.1) was not found"),
       "an absent library is named");
    ok(fails_with(cg_library_load(&broken), CGRT_ERROR_LIBRARY_BROKEN, "has no no_such_function"),
       "a broken one is a different error");
}

int main(void)
{
    own_program = open("/proc/self/exe", O_RDONLY);
    test_loader();
    for_each_backend(run);
    for_each_backend(test_staging_bound);
    return tap_done();
}
