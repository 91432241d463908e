#include "driver.h"

#include <dlfcn.h>
#include <string.h>

enum { CAPTURE_MODE_GLOBAL = 0, STREAM_NON_BLOCKING = 1, CUDA_SYMBOL_NOT_FOUND = 500 };

static cuda_driver functions;
static void *primary_context;

static void find(void *library, const char *name, void *function_pointer)
{
    void *address = library ? dlsym(library, name) : NULL;
    MUST(cgrt_error_from_cuda(address ? 0 : CUDA_SYMBOL_NOT_FOUND, name));
    memcpy(function_pointer, &address, sizeof address);
}

static void load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name) find(library, #name, &functions.name)
    FIND(cuCtxGetCurrent);
    FIND(cuCtxSetCurrent);
    FIND(cuDevicePrimaryCtxRetain);
    FIND(cuStreamCreate);
    FIND(cuStreamDestroy_v2);
    FIND(cuStreamBeginCapture_v2);
    FIND(cuStreamEndCapture);
    FIND(cuGraphInstantiateWithFlags);
    FIND(cuGraphLaunch);
    FIND(cuGraphExecDestroy);
    FIND(cuGraphDestroy);
    FIND(cuMemAlloc_v2);
    FIND(cuMemFree_v2);
    FIND(cuMemAllocHost_v2);
    FIND(cuMemFreeHost);
    FIND(cuMemAllocManaged);
    FIND(cuModuleLoadData);
    FIND(cuModuleGetFunction);
    FIND(cuLinkCreate_v2);
    FIND(cuLinkAddData_v2);
    FIND(cuLinkComplete);
    FIND(cuLinkDestroy);
    FIND(cuLaunchKernel);
    MUST(cgrt_error_from_cuda(functions.cuDevicePrimaryCtxRetain(&primary_context, 0), "retain"));
}

const cuda_driver *driver(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    functions.cuCtxSetCurrent(primary_context);
    return &functions;
}

void capture_begin(cgrt_stream *stream)
{
    CU(cuStreamBeginCapture_v2(cgrt_stream_get_native(stream), CAPTURE_MODE_GLOBAL));
}

void *capture_end(cgrt_stream *stream)
{
    void *graph = NULL;
    void *executable = NULL;
    CU(cuStreamEndCapture(cgrt_stream_get_native(stream), &graph));
    CU(cuGraphInstantiateWithFlags(&executable, graph, 0));
    CU(cuGraphDestroy(graph));
    return executable;
}

void graph_run(void *executable, cgrt_stream *stream)
{
    CU(cuGraphLaunch(executable, cgrt_stream_get_native(stream)));
}

foreign_stream foreign_stream_create(const rig *r)
{
    foreign_stream foreign = {0};
    if (r->gpu) {
        CU(cuStreamCreate(&foreign.native, STREAM_NON_BLOCKING));
        return foreign;
    }
    cgrt_context *other = context_like(r);
    MUST(cgrt_stream_get(other, CGRT_ROLE_GENERAL, &foreign.owner));
    cgrt_context_destroy(other);
    foreign.native = cgrt_stream_get_native(foreign.owner);
    return foreign;
}

void foreign_stream_destroy(foreign_stream *foreign)
{
    if (foreign->owner)
        cgrt_stream_destroy(foreign->owner);
    else
        CU(cuStreamDestroy_v2(foreign->native));
}

cgrt_stream *borrow(const rig *r, void *native)
{
    cgrt_stream *stream = NULL;
    MUST(cgrt_stream_borrow(r->context, native, &stream));
    return stream;
}
