// Runs one suite on each backend, or on each kernel path. CGRT_TEST_BACKEND and CGRT_TEST_PATH pick
// one.
#ifndef CG_TESTS_SUPPORT_RIG_H
#define CG_TESTS_SUPPORT_RIG_H

#include "tap.h"

#include <pthread.h>

typedef struct rig {
    cgrt_context *context;
    cgrt_stream *stream;
    cgrt_pool *pool;
    bool gpu;
    // Its context has a kernel path forced.
    bool forced;
    // False where the rig only repeats another with narrower SIMD, so large cases add nothing.
    bool primary;
} rig;

typedef void (*suite)(rig *r);

void for_each_backend(suite run);
void for_each_path(suite run);
void on_gpu(suite run);

cgrt_context *context_like(const rig *r);

// Runs a suite on a context like the rig's, where a GPU searches in steps however small the search
// is. Only then do the rows that it reads show how well the codes prune.
void with_stepped_searches(const rig *r, void (*run)(const rig *r));
cgrt_kernel_path path_of(const rig *r, uint64_t batch);
cgrt_stream *role_stream(const rig *r, cgrt_role role);

// Starts empty, with a limit and nothing else changed.
cgrt_pool_config pool_config(cgrt_memory_kind kind, uint64_t max_size);
cgrt_pool *pool_from(const rig *r, cgrt_pool_config config);
cgrt_pool_stats pool_stats(cgrt_pool *pool);
cgrt_pool_stats scratch_stats(const rig *r);
void *take(cgrt_pool *pool, cgrt_stream *stream, uint64_t bytes);

// Waits for the stream, and tells whether every byte has the value.
bool holds_byte(cgrt_stream *stream, const void *memory, uint8_t value, uint64_t bytes);

// Holds a stream's later work back until it is opened, or for 20 seconds at most.
typedef struct gate {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool open;
    bool passed;
} gate;

void gate_close(gate *g, cgrt_stream *stream);

// Returns once the stream has passed; false if it had given up waiting.
bool gate_open(gate *g);

// Holds a stream's later work back for a while.
void delay(cgrt_stream *stream, unsigned microseconds);

#endif
