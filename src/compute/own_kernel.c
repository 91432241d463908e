// A kernel of the caller's own: the checks of its launch, and how long its code stays loaded.
#include "compute/kernel_call.h"
#include "core/background.h"
#include "core/sized.h"

#include <cgrt/kernel.h>
#include <stdlib.h>
#include <string.h>

struct cgrt_kernel {
    cgrt_context *context;
    cg_program *program;
    // The caller's, and one for each launch that a graph holds.
    atomic_uint references;
    char name[];
};

static const cgrt_launch_desc defaults = {.blocks = {1, 1, 1}, .threads = {1, 1, 1}};
static const cg_layout layout = {"cgrt_launch_desc", sizeof defaults, &defaults};

void cgrt_launch_desc_init(cgrt_launch_desc *desc, uint64_t size)
{
    cg_sized_init(&layout, desc, size);
}

static cgrt_error *create(cgrt_context *context, const void *image, uint64_t bytes,
                          const char *name, cgrt_kernel **kernel)
{
    const cg_program_ops *ops = &cg_ops(context)->program;
    if (!ops->load)
        return cg_error(CGRT_ERROR_UNSUPPORTED,
                        "kernels of your own are unsupported on the CPU backend; they need a GPU");
    const size_t name_bytes = strlen(name) + 1;
    cgrt_kernel *made = malloc(sizeof *made + name_bytes);
    if (!made)
        return cg_error_no_host_memory();
    cgrt_error *error = ops->load(context->backend, image, bytes, name, &made->program);
    if (error) {
        free(made);
        return error;
    }
    made->context = cg_context_retain(context);
    atomic_init(&made->references, 1);
    memcpy(made->name, name, name_bytes);
    *kernel = made;
    return NULL;
}

cgrt_error *cgrt_kernel_create(cgrt_context *context, const void *image, uint64_t bytes,
                               const char *name, cgrt_kernel **kernel)
{
    CG_REQUIRE(context);
    CG_REQUIRE(image);
    CG_REQUIRE(name);
    CG_REQUIRE(kernel);
    CG_RETURN_CALL(context, create(context, image, bytes, name, kernel));
}

static void unload_once_idle(cgrt_kernel *kernel)
{
    cg_streams_wait_all(kernel->context);
    cg_ops(kernel->context)->program.unload(kernel->program);
}

static void free_kernel(void *argument)
{
    cgrt_kernel *kernel = argument;
    if (!cg_exit_hold())
        return;
    CG_CLEAN_UP(kernel->context, unload_once_idle(kernel));
    cg_context_release(kernel->context);
    free(kernel);
    cg_exit_release();
}

// A graph lets go on a thread that may not call the driver, and no caller should wait for streams.
static void release(void *argument)
{
    cgrt_kernel *kernel = argument;
    if (atomic_fetch_sub(&kernel->references, 1) == 1)
        cg_log_and_drop(cg_run_in_background(free_kernel, kernel));
}

void cgrt_kernel_destroy(cgrt_kernel *kernel)
{
    if (kernel && !cg_context_forked(kernel->context))
        release(kernel);
}

static cgrt_error *check_axes(const char *what, const uint64_t counts[3], const uint64_t most[3])
{
    for (unsigned axis = 0; axis < 3; axis++)
        if (counts[axis] < 1 || counts[axis] > most[axis])
            return cg_invalid("there are %" PRIu64 " %s along %c; there must be 1 to %" PRIu64,
                              counts[axis], what, "xyz"[axis], most[axis]);
    return NULL;
}

static cgrt_error *check_shape(const cgrt_kernel *kernel, const cgrt_launch_desc *desc)
{
    const cg_program *program = kernel->program;
    CG_TRY(check_axes("blocks", desc->blocks, program->most_blocks));
    CG_TRY(check_axes("threads", desc->threads, program->most_threads));
    const uint64_t threads = desc->threads[0] * desc->threads[1] * desc->threads[2];
    if (threads > program->most_threads_in_all)
        return cg_invalid("a block has %" PRIu64 " threads, but %s can have %" PRIu64 " at most",
                          threads, kernel->name, program->most_threads_in_all);
    if (desc->shared_bytes > program->most_shared_bytes)
        return cg_invalid("shared_bytes is %" PRIu64 ", but a block of %s can have %" PRIu64
                          " at most on this GPU",
                          desc->shared_bytes, kernel->name, program->most_shared_bytes);
    return NULL;
}

static cgrt_error *check_arguments(const cgrt_kernel *kernel, const cgrt_launch_desc *desc)
{
    const cg_program *program = kernel->program;
    if (desc->argument_count != program->parameter_count)
        return cg_invalid("%s takes %u arguments, but was given %" PRIu64, kernel->name,
                          program->parameter_count, desc->argument_count);
    if (desc->argument_count && (!desc->arguments || !desc->argument_sizes))
        return cg_invalid("arguments or argument_sizes is NULL");
    for (unsigned i = 0; i < program->parameter_count; i++) {
        const bool is_array = desc->argument_sizes[i] == CGRT_ARGUMENT_ARRAY;
        const uint64_t size = is_array ? sizeof(void *) : desc->argument_sizes[i];
        if (size != program->parameter_sizes[i])
            return cg_invalid("argument %u is %s of %" PRIu64 " bytes, but %s takes %u bytes there",
                              i, is_array ? "an address" : "a value", size, kernel->name,
                              program->parameter_sizes[i]);
        if (!is_array && !desc->arguments[i])
            return cg_invalid("the address of argument %u is NULL", i);
    }
    return NULL;
}

// Replaces an array's address by the one that the device uses.
static cgrt_error *find_on_device(cgrt_stream *stream, unsigned number, const void **address)
{
    cg_array array = {.name = "the array",
                      .data = *address,
                      .rows = 1,
                      .columns = 1,
                      .ld = 1,
                      .element_bytes = 1,
                      .optional = true};
    cgrt_error *error = cg_check_arrays(stream, &array, 1);
    *address = array.data;
    if (!error)
        return NULL;
    cgrt_error *numbered = cg_invalid("argument %u: %s", number, cgrt_error_get_message(error));
    cgrt_error_destroy(error);
    return numbered;
}

static cgrt_error *queue_program(cgrt_kernel *kernel, const cg_kernel_call *call,
                                 const cgrt_launch_desc *desc, void **values)
{
    const bool is_captured = !call->reported;
    if (is_captured) {
        kernel->references++;
        CG_TRY(call->ops->graph.capture_watch(call->queue, release, kernel));
    }
    return call->ops->program.launch(call->queue, kernel->program, desc, values);
}

static cgrt_error *launch(cgrt_kernel *kernel, cgrt_stream *stream, const cgrt_launch_desc *theirs)
{
    cgrt_launch_desc desc;
    CG_TRY(cg_stream_check_context(stream, kernel->context));
    CG_TRY(cg_sized_read(&layout, theirs, &desc));
    CG_TRY(check_shape(kernel, &desc));
    CG_TRY(check_arguments(kernel, &desc));
    const void *arrays[CGRT_KERNEL_MAX_ARGUMENTS];
    void *values[CGRT_KERNEL_MAX_ARGUMENTS];
    for (unsigned i = 0; i < desc.argument_count; i++) {
        const bool is_array = desc.argument_sizes[i] == CGRT_ARGUMENT_ARRAY;
        arrays[i] = desc.arguments[i];
        values[i] = is_array ? (void *)&arrays[i] : cg_pointer(cg_address(desc.arguments[i]));
        if (is_array)
            CG_TRY(find_on_device(stream, i, &arrays[i]));
    }
    cg_kernel_call call;
    cgrt_error *error = cg_kernel_call_start(&call, stream, 1);
    return cg_kernel_call_finish(&call,
                                 error ? error : queue_program(kernel, &call, &desc, values));
}

cgrt_error *cgrt_kernel_launch(cgrt_kernel *kernel, cgrt_stream *stream,
                               const cgrt_launch_desc *desc)
{
    CG_REQUIRE(kernel);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(kernel->context, launch(kernel, stream, desc));
}
