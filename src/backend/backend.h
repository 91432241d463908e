// Everything that the layers above ask of a device. Arguments are checked before they get here.
// Unless noted, an operation runs between `enter` and `leave`.
#ifndef CG_BACKEND_BACKEND_H
#define CG_BACKEND_BACKEND_H

#include "backend/index_ops.h"
#include "backend/kernel_ops.h"
#include "backend/memory_ops.h"
#include "backend/program_ops.h"
#include "backend/stream_ops.h"
#include "core/workers.h"

// What `leave` puts back.
typedef struct cg_thread_state {
    void *context;
    int capture_mode;
    bool named;
} cg_thread_state;

typedef struct cg_backend_ops {
    // Outside `enter`.
    void (*close)(cg_backend *backend);
    // Makes the device current and relaxes the capture mode. `name` labels a profiler range.
    cgrt_error *(*enter)(cg_backend *backend, const char *name, cg_thread_state *saved);
    void (*leave)(cg_backend *backend, const cg_thread_state *saved);
    cgrt_error *(*check)(cg_backend *backend, bool wait);

    // NULL where the device cannot tell.
    cgrt_error *(*read_energy)(cg_backend *backend, double *watts, double *joules);

    cg_partition_ops partition;
    cg_queue_ops queue;
    cg_graph_ops graph;
    cg_event_ops event;
    cg_memory_ops memory;
    cg_kernel_ops kernel;
    cg_index_ops index;
    cg_program_ops program;
} cg_backend_ops;

struct cg_backend {
    const cg_backend_ops *ops;
    // Each is NULL where the device has none.
    const cg_page_ops *device_pages;
    const cg_driver_pool_ops *driver_pools;
    const cg_sharing_ops *sharing;
    // Whether `sharing` can create and map.
    bool exports_pages;
    cgrt_device_info device;
    // Kernels and copies take any host memory.
    bool shares_host_memory;
};

cgrt_error *cg_cpu_open(cg_workers *workers, cg_backend **backend);

// A build without CUDA has these too, and they say so.
cgrt_error *cg_cuda_device_count(int32_t *count);
cgrt_error *cg_cuda_device_info(int32_t ordinal, cgrt_device_info *info);
cgrt_error *cg_cuda_device_initialize(int32_t ordinal);
cgrt_error *cg_cuda_open(int32_t ordinal, cg_backend **backend);

#endif
