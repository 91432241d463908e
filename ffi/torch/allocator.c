#include "cgrt_torch.h"

#include "out_of_memory.h"

#include <cgrt/cgrt.h>
#include <ctype.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_DEVICES = 64 };
// What both clients' own allocators give.
enum { ALIGNMENT = 512 };

typedef struct known_stream {
    struct known_stream *next;
    void *native;
    cgrt_stream *stream;
} known_stream;

// Never freed: tensors die at any time up to the end of the process.
typedef struct gpu {
    cgrt_context *context;
    cgrt_pool *pool;
    cgrt_event *barrier;
    _Atomic(known_stream *) streams;
    atomic_bool ready;
} gpu;

static gpu gpus[MAX_DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// The hooks have no way to return an error, so they print it.
static bool report(cgrt_error *error)
{
    if (error)
        fprintf(stderr, "cgrt allocator: %s\n", cgrt_error_get_message(error));
    cgrt_error_destroy(error);
    return error != NULL;
}

static bool read_limit(uint64_t *limit)
{
    const char *text = getenv("CGRT_TORCH_MAX_SIZE");
    if (!text || !*text)
        return true;
    char *end = NULL;
    *limit = strtoull(text, &end, 10);
    if (isdigit((unsigned char)*text) && !*end)
        return true;
    fprintf(stderr, "cgrt allocator: CGRT_TORCH_MAX_SIZE is \"%s\"; use a whole number of bytes\n",
            text);
    return false;
}

static bool start(gpu *state, int device)
{
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = CGRT_BACKEND_CUDA;
    config.device = device;
    cgrt_device_info info;
    cgrt_device_info_init(&info, sizeof info);
    if ((!state->context && report(cgrt_context_create(&config, &state->context))) ||
        report(cgrt_context_get_device_info(state->context, &info)) ||
        (!state->barrier && report(cgrt_event_create(state->context, 0, &state->barrier))))
        return false;
    cgrt_pool_config pool;
    cgrt_pool_config_init(&pool, sizeof pool);
    pool.initial_size = 0;
    pool.reserve = 0;
    // PyTorch enables peer access without telling an allocator, and then copies between GPUs.
    pool.flags = CGRT_POOL_PEER_ACCESS;
    pool.max_size = info.total_memory;
    return read_limit(&pool.max_size) &&
           !report(cgrt_pool_create(state->context, &pool, &state->pool));
}

static gpu *gpu_for(int device)
{
    if (device < 0 || device >= MAX_DEVICES) {
        fprintf(stderr, "cgrt allocator: device is %d; it must be 0 to %d\n", device,
                MAX_DEVICES - 1);
        return NULL;
    }
    gpu *state = &gpus[device];
    if (!state->ready) {
        pthread_mutex_lock(&lock);
        state->ready = state->ready || start(state, device);
        pthread_mutex_unlock(&lock);
    }
    return state->ready ? state : NULL;
}

// Two threads may both add an entry for one stream; the library gives them the same wrapper.
static cgrt_stream *stream_for(gpu *state, void *native)
{
    if (!state)
        return NULL;
    for (known_stream *known = state->streams; known; known = known->next)
        if (known->native == native)
            return known->stream;
    known_stream *known = malloc(sizeof *known);
    if (!known || report(cgrt_stream_borrow(state->context, native, &known->stream))) {
        free(known);
        return NULL;
    }
    known->native = native;
    pthread_mutex_lock(&lock);
    known->next = state->streams;
    state->streams = known;
    pthread_mutex_unlock(&lock);
    return known->stream;
}

static cgrt_error *take(gpu *state, cgrt_stream *stream, size_t bytes, void **block)
{
    if (bytes <= SIZE_MAX - ALIGNMENT)
        bytes = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    return cgrt_pool_alloc(state->pool, stream, bytes, block);
}

void *cgrt_torch_alloc(size_t bytes, int device, void *stream)
{
    gpu *state = gpu_for(device);
    cgrt_stream *wrapper = stream_for(state, stream);
    void *block = NULL;
    cgrt_error *error = wrapper ? take(state, wrapper, bytes, &block) : NULL;
    if (wrapper && !error)
        return block;
    // Libraries that retry with a smaller batch look for these first words.
    char message[512];
    snprintf(message, sizeof message, "CUDA out of memory. %s",
             error ? cgrt_error_get_message(error) : "cgrt has no pool; see standard error");
    cgrt_error_destroy(error);
    cg_throw_out_of_memory(message);
    fprintf(stderr, "cgrt allocator: %s\n", message);
    return NULL;
}

// A forked data loader drops its parent's arrays, which are not its to free.
static void report_unless_forked(cgrt_error *error)
{
    if (cgrt_error_get_code(error) == CGRT_ERROR_FORKED)
        cgrt_error_destroy(error);
    else
        report(error);
}

void cgrt_torch_free(void *block, size_t bytes, int device, void *stream)
{
    (void)bytes;
    gpu *state = block ? gpu_for(device) : NULL;
    cgrt_stream *wrapper = stream_for(state, stream);
    if (state && wrapper)
        report_unless_forked(cgrt_pool_free(state->pool, wrapper, block));
}

// PyTorch names no device, and also passes memory that is not ours.
void cgrt_torch_record_stream(void *block, void *stream)
{
    for (gpu *state = gpus; state < gpus + MAX_DEVICES; state++) {
        cgrt_memory_info info;
        cgrt_memory_info_init(&info, sizeof info);
        if (!state->ready || report(cgrt_memory_query(state->context, block, &info)) || !info.base)
            continue;
        cgrt_stream *wrapper = stream_for(state, stream);
        if (wrapper)
            report(cgrt_pool_record_stream(state->pool, wrapper, info.base));
        return;
    }
}

void cgrt_torch_empty_cache(void)
{
    for (gpu *state = gpus; state < gpus + MAX_DEVICES; state++) {
        if (!state->ready)
            continue;
        // A stream that is being captured refuses, and what it has freed stays in the pool.
        for (known_stream *known = state->streams; known; known = known->next)
            cgrt_error_destroy(cgrt_stream_synchronize(known->stream));
        report(cgrt_pool_trim(state->pool, 0));
    }
}

// CuPy destroys its streams, so only the default one keeps a wrapper between calls.
static cgrt_error *borrow(gpu *state, void *native, cgrt_stream **stream)
{
    if (!native)
        stream_for(state, NULL);
    return cgrt_stream_borrow(state->context, native, stream);
}

void *cgrt_cupy_malloc(void *streams, size_t bytes, int device)
{
    const cgrt_cupy_streams *given = streams;
    gpu *state = gpu_for(device);
    cgrt_stream *stream = NULL;
    void *block = NULL;
    if (state && !report(borrow(state, given ? given->current : NULL, &stream)))
        report(take(state, stream, bytes, &block));
    cgrt_stream_destroy(stream);
    return block;
}

// Makes the block's next user wait for the work that is now on a stream.
static cgrt_error *hold_for(gpu *state, void *block, void *native, cgrt_stream **stream)
{
    CGRT_CHECK(borrow(state, native, stream));
    // Anything on the default stream comes after all blocking streams' work, and before their next.
    if (!native)
        CGRT_CHECK(cgrt_event_record(state->barrier, *stream));
    return cgrt_pool_record_stream(state->pool, *stream, block);
}

void cgrt_cupy_free(void *streams, void *block, int device)
{
    gpu *state = block ? gpu_for(device) : NULL;
    if (!state)
        return;
    cgrt_cupy_streams given = streams ? *(cgrt_cupy_streams *)streams : (cgrt_cupy_streams){0};
    cgrt_stream *current = NULL, *taken_on = NULL;
    cgrt_error *error = hold_for(state, block, given.current, &current);
    if (!error && given.taken_on != given.current)
        error = hold_for(state, block, given.taken_on, &taken_on);
    report_unless_forked(error ? error : cgrt_pool_free(state->pool, current, block));
    cgrt_stream_destroy(taken_on);
    cgrt_stream_destroy(current);
}

cgrt_pool *cgrt_torch_get_pool(int device)
{
    gpu *state = gpu_for(device);
    return state ? state->pool : NULL;
}
