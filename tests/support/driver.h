// The few CUDA driver calls that tests make themselves, as a program with its own CUDA code would.
// They are looked up at run time, so the tests build and link without CUDA.
#ifndef CG_TESTS_SUPPORT_DRIVER_H
#define CG_TESTS_SUPPORT_DRIVER_H

#include "rig.h"

// Each returns a CUresult.
typedef struct cuda_driver {
    int (*cuCtxGetCurrent)(void **context);
    int (*cuCtxSetCurrent)(void *context);
    int (*cuDevicePrimaryCtxRetain)(void **context, int device);
    int (*cuStreamCreate)(void **stream, unsigned flags);
    int (*cuStreamDestroy_v2)(void *stream);
    int (*cuStreamBeginCapture_v2)(void *stream, int mode);
    int (*cuStreamEndCapture)(void *stream, void **graph);
    int (*cuGraphInstantiateWithFlags)(void **executable, void *graph, unsigned long long flags);
    int (*cuGraphLaunch)(void *executable, void *stream);
    int (*cuGraphExecDestroy)(void *executable);
    int (*cuGraphDestroy)(void *graph);
    int (*cuMemAlloc_v2)(void **memory, size_t bytes);
    int (*cuMemFree_v2)(void *memory);
    int (*cuMemAllocHost_v2)(void **memory, size_t bytes);
    int (*cuMemFreeHost)(void *memory);
    int (*cuMemAllocManaged)(void **memory, size_t bytes, unsigned flags);
    int (*cuModuleLoadData)(void **module, const void *image);
    int (*cuModuleGetFunction)(void **function, void *module, const char *name);
    int (*cuLinkCreate_v2)(unsigned option_count, void *options, void *values, void **linker);
    int (*cuLinkAddData_v2)(void *linker, int kind, const void *data, size_t bytes,
                            const char *name, unsigned option_count, void *options, void *values);
    int (*cuLinkComplete)(void *linker, void **cubin, size_t *bytes);
    int (*cuLinkDestroy)(void *linker);
    int (*cuLaunchKernel)(void *function, unsigned, unsigned, unsigned, unsigned, unsigned,
                          unsigned, unsigned shared_bytes, void *stream, void **arguments,
                          void **extra);
} cuda_driver;

// Also makes the first GPU's primary context current on this thread.
const cuda_driver *driver(void);

#define CU(call) MUST(cgrt_error_from_cuda(driver()->call, #call))

// In the strictest mode, where a forbidden call on any thread spoils the capture.
void capture_begin(cgrt_stream *stream);

// Returns an executable graph.
void *capture_end(cgrt_stream *stream);
void graph_run(void *executable, cgrt_stream *stream);

// A native stream that the rig's context does not own, on either backend.
typedef struct foreign_stream {
    void *native;
    cgrt_stream *owner;
} foreign_stream;

foreign_stream foreign_stream_create(const rig *r);
void foreign_stream_destroy(foreign_stream *foreign);
cgrt_stream *borrow(const rig *r, void *native);

#endif
