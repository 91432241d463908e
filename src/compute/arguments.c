// Checks that keep a bad argument from becoming a fault on the device.
#include "compute/kernel_call.h"

// Also keeps a row's length in bytes within what the tensor copy engine takes.
#define LARGEST_LD ((uint64_t)1 << 37)

cgrt_error *cg_check_f32(cgrt_dtype dtype, uint32_t flags)
{
    if (dtype > CGRT_DTYPE_F8_E4M3)
        return cg_invalid("dtype is %u, which is no CGRT_DTYPE", dtype);
    if (dtype != CGRT_DTYPE_F32)
        return cg_error(CGRT_ERROR_UNSUPPORTED,
                        "this kernel takes CGRT_DTYPE_F32 only; convert the data first");
    return flags ? cg_invalid("flags is %#x, but this kernel has none", flags) : NULL;
}

cgrt_error *cg_check_dim(const char *name, uint64_t dim)
{
    return dim < 1 || dim > CGRT_MAX_DIM
               ? cg_invalid("%s is %" PRIu64 "; it must be 1 to %d", name, dim, CGRT_MAX_DIM)
               : NULL;
}

static uint64_t element_bytes(const cg_array *array)
{
    return array->element_bytes ? array->element_bytes : sizeof(float);
}

// From the first element to the end of the last; 0 for an array that is empty or left out.
static cgrt_error *measure(cg_array *array, uint64_t *bytes)
{
    *bytes = 0;
    if (array->ld == CGRT_AUTO)
        array->ld = array->columns;
    if (!array->rows || !array->columns || (array->optional && !array->data))
        return NULL;
    if (array->ld < array->columns)
        return cg_invalid("the rows of %s have %" PRIu64
                          " values, but its leading dimension is %" PRIu64,
                          array->name, array->columns, array->ld);
    uint64_t elements = 0;
    if (array->ld > LARGEST_LD || __builtin_mul_overflow(array->rows - 1, array->ld, &elements) ||
        elements > UINT64_MAX / 8)
        return cg_invalid("%s is too large: %" PRIu64 " rows, %" PRIu64 " values apart",
                          array->name, array->rows, array->ld);
    *bytes = (elements + array->columns) * element_bytes(array);
    return NULL;
}

static cgrt_error *check_reachable(cgrt_context *context, cg_array *array, uint64_t bytes)
{
    cgrt_memory_info info = {.kind = CGRT_MEMORY_HOST};
    if (!array->vouched_for || !array->data)
        CG_TRY(cg_memory_check(context, array->name, array->data, bytes, &info));
    else if (context->backend->shares_host_memory)
        info.device_pointer = cg_array_output(array);
    if (cg_address(array->data) % element_bytes(array))
        return cg_invalid("%s (%p) is not aligned to its element size", array->name, array->data);
    if (info.kind == CGRT_MEMORY_DEVICE && info.device != context->backend->device.ordinal)
        return cg_invalid("%s is on GPU %d, but the stream is on GPU %d", array->name, info.device,
                          context->backend->device.ordinal);
    array->pageable = !info.device_pointer;
    if (array->pageable && !array->anywhere)
        return cg_invalid("%s (%p) is pageable host memory, which the GPU cannot reach; copy it to "
                          "a pool block or register it",
                          array->name, array->data);
    if (!array->pageable)
        array->data = info.device_pointer;
    return NULL;
}

// Different columns of one wider matrix interleave without sharing a byte.
static bool are_side_by_side(const cg_array *a, const cg_array *b)
{
    uint64_t pitch = a->ld * element_bytes(a);
    if (pitch != b->ld * element_bytes(b))
        return false;
    uint64_t gap = (cg_address(b->data) % pitch + pitch - cg_address(a->data) % pitch) % pitch;
    return gap >= a->columns * element_bytes(a) && pitch - gap >= b->columns * element_bytes(b);
}

cgrt_error *cg_check_arrays(cgrt_stream *stream, cg_array *arrays, unsigned count)
{
    uint64_t bytes[CG_MAX_ARRAYS];
    CG_TRY(cg_stream_check_context(stream, stream->context));
    for (unsigned i = 0; i < count; i++) {
        cg_array *array = &arrays[i];
        CG_TRY(measure(array, &bytes[i]));
        if (bytes[i])
            CG_TRY(check_reachable(stream->context, array, bytes[i]));
        for (unsigned j = 0; j < i; j++)
            if ((array->written || arrays[j].written) &&
                cg_overlaps(array->data, bytes[i], arrays[j].data, bytes[j]) &&
                !are_side_by_side(array, &arrays[j]))
                return cg_invalid("%s overlaps %s", array->name, arrays[j].name);
    }
    return NULL;
}
