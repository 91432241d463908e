// Stands in for the CUDA backend in a build without it.
#include "backend/backend.h"
#include "core/error.h"

static cgrt_error *not_built(void)
{
    return cg_error(CGRT_ERROR_NO_DEVICE, "this build of cgrt has no CUDA support");
}

cgrt_error *cg_cuda_device_count(int32_t *count)
{
    *count = 0;
    return not_built();
}

cgrt_error *cg_cuda_device_info(int32_t ordinal, cgrt_device_info *info)
{
    (void)ordinal;
    (void)info;
    return not_built();
}

cgrt_error *cg_cuda_device_initialize(int32_t ordinal)
{
    (void)ordinal;
    return not_built();
}

cgrt_error *cg_cuda_open(int32_t ordinal, cg_backend **backend)
{
    (void)ordinal;
    (void)backend;
    return not_built();
}
