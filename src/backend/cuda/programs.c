// The callers' own kernels. Each is loaded apart from any context, so that a launch takes the
// green context of its stream.
#include "backend/cuda/cuda_backend.h"

#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_NAMES_SHOWN = 8 };
#define FATBIN_MAGIC 0xBA55ED50U
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"
#define HOW_TO_COMPILE "make an image with nvcc -ptx, -cubin or -fatbin"

typedef struct fatbin_header {
    uint32_t magic;
    uint16_t version;
    uint16_t header_bytes;
    uint64_t body_bytes;
} fatbin_header;

typedef struct cuda_program {
    cg_program base;
    CUlibrary library;
    CUkernel kernel;
    // The driver compiles lazily, so it may write this after the call that it was given to.
    char compiler_log[512];
} cuda_program;

// A cubin ends with its tables.
static bool is_whole_cubin(const Elf64_Ehdr *header, uint64_t bytes)
{
    return bytes >= sizeof *header &&
           cg_fits(header->e_shoff, (uint64_t)header->e_shnum * header->e_shentsize, bytes) &&
           cg_fits(header->e_phoff, (uint64_t)header->e_phnum * header->e_phentsize, bytes);
}

// The driver is given no length, and would read past the end of an image that is cut short.
static cgrt_error *check_whole(const char *image, uint64_t bytes)
{
    fatbin_header fatbin = {0};
    memcpy(&fatbin, image, cg_min(bytes, sizeof fatbin));
    Elf64_Ehdr elf = {.e_machine = EM_CUDA};
    memcpy(&elf, image, cg_min(bytes, sizeof elf));
    const bool is_cubin = !memcmp(elf.e_ident, ELFMAG, SELFMAG);
    if (is_cubin && elf.e_machine != EM_CUDA)
        return cg_invalid("the image is a program or an object file of the host; " HOW_TO_COMPILE);
    const bool is_fatbin = fatbin.magic == FATBIN_MAGIC;
    if ((is_cubin && !is_whole_cubin(&elf, bytes)) ||
        (is_fatbin &&
         (bytes < sizeof fatbin || !cg_fits(fatbin.header_bytes, fatbin.body_bytes, bytes))))
        return cg_invalid("the %s is cut short at %" PRIu64 " bytes", is_cubin ? "cubin" : "fatbin",
                          bytes);
    if (!is_cubin && !is_fatbin && !memmem(image, bytes, ".version", strlen(".version")))
        return cg_invalid("the image is not PTX, a cubin or a fatbin; " HOW_TO_COMPILE);
    return NULL;
}

static cgrt_error *refuse_image(const cg_backend *backend, cuda_program *program, CUresult status)
{
    const cg_cuda_code *code = cg_cuda_code_find((int32_t)status);
    if (code->poisons || code->code == CGRT_ERROR_OUT_OF_MEMORY)
        return CG_CUDA(status, "loading the kernel");
    char *log = program->compiler_log;
    log[strcspn(log, "\n")] = '\0';
    return cg_error_native(CGRT_ERROR_INVALID_ARGUMENT, CGRT_DOMAIN_CUDA, (int32_t)status,
                           "the image does not load on %s (sm_%u%u): %s%s%s", backend->device.name,
                           backend->device.capability_major, backend->device.capability_minor,
                           status == CUDA_ERROR_NO_BINARY_FOR_GPU ? "it has no code for this GPU"
                                                                  : code->meaning,
                           *log ? ": " : "", log);
}

static cgrt_error *refuse_name(CUlibrary library, const char *name)
{
    CUkernel kernels[MOST_NAMES_SHOWN] = {0};
    unsigned count = 0;
    char names[512] = "";
    cg_cu.cuLibraryGetKernelCount(&count, library);
    cg_cu.cuLibraryEnumerateKernels(kernels, (unsigned)cg_min(count, MOST_NAMES_SHOWN), library);
    for (unsigned i = 0; i < MOST_NAMES_SHOWN && kernels[i]; i++) {
        const char *other = "?";
        const size_t length = strlen(names);
        cg_cu.cuKernelGetName(&other, kernels[i]);
        (void)snprintf(names + length, sizeof names - length, "%s%s", i ? ", " : ": ", other);
    }
    return cg_invalid("the image has no kernel \"%s\" among its %u%s%s; C++ changes a name unless "
                      "it is extern \"C\"",
                      name, count, names, count > MOST_NAMES_SHOWN ? ", ..." : "");
}

static cgrt_error *find_kernel(const cg_backend *backend, cuda_program *program, const char *image,
                               const char *name)
{
    CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {program->compiler_log, cg_pointer(sizeof program->compiler_log - 1)};
    CUfunction loaded = NULL;
    CUresult status = cg_cu.cuLibraryLoadData(&program->library, image, options, values,
                                              CG_COUNT(options), NULL, NULL, 0);
    if (status == CUDA_SUCCESS)
        status = cg_cu.cuLibraryGetKernel(&program->kernel, program->library, name);
    if (status == CUDA_ERROR_NOT_FOUND)
        return refuse_name(program->library, name);
    // Puts the code on the device now, so that a fault in it does not wait for the first launch.
    if (status == CUDA_SUCCESS)
        status = cg_cu.cuKernelGetFunction(&loaded, program->kernel);
    return status == CUDA_SUCCESS ? NULL : refuse_image(backend, program, status);
}

static cgrt_error *read_parameters(cuda_program *program)
{
    for (unsigned *count = &program->base.parameter_count;; ++*count) {
        size_t offset = 0;
        size_t size = 0;
        const CUresult status = cg_cu.cuKernelGetParamInfo(program->kernel, *count, &offset, &size);
        // The driver has no other way to tell their number.
        if (status == CUDA_ERROR_INVALID_VALUE)
            return NULL;
        CG_TRY(CG_CUDA(status, "reading the kernel's parameters"));
        if (*count == CGRT_KERNEL_MAX_ARGUMENTS)
            return cg_invalid("the kernel has more than %d parameters; gather some in a struct",
                              CGRT_KERNEL_MAX_ARGUMENTS);
        program->base.parameter_sizes[*count] = (uint32_t)size;
    }
}

static cgrt_error *read_attribute(const cg_cuda_backend *cuda, const cuda_program *program,
                                  CUfunction_attribute attribute, uint64_t *value)
{
    int read = 0;
    CG_TRY(CG_CUDA(cg_cu.cuKernelGetAttribute(&read, attribute, program->kernel, cuda->device),
                   "reading the kernel's limits"));
    *value = (uint64_t)read;
    return NULL;
}

static cgrt_error *set_limits(const cg_cuda_backend *cuda, cuda_program *program)
{
    cg_program *limits = &program->base;
    for (unsigned axis = 0; axis < 3; axis++) {
        limits->most_blocks[axis] =
            (uint64_t)cg_cuda_attribute(&cuda->base, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X + axis);
        limits->most_threads[axis] =
            (uint64_t)cg_cuda_attribute(&cuda->base, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X + axis);
    }
    uint64_t static_bytes = 0;
    CG_TRY(read_attribute(cuda, program, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                          &limits->most_threads_in_all));
    CG_TRY(read_attribute(cuda, program, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, &static_bytes));
    limits->most_shared_bytes = cuda->gpu.shared_per_block - static_bytes;
    // Without this a launch gets 48 KiB at most. It takes only what it asks for.
    return CG_CUDA(cg_cu.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                              (int)limits->most_shared_bytes, program->kernel,
                                              cuda->device),
                   "allowing the kernel its shared memory");
}

static void unload(cg_program *program)
{
    CUlibrary library = ((cuda_program *)program)->library;
    if (library)
        cg_log_and_drop(CG_CUDA(cg_cu.cuLibraryUnload(library), "unloading a kernel"));
    free(program);
}

static cgrt_error *load(cg_backend *backend, const void *image, uint64_t bytes, const char *name,
                        cg_program **program)
{
    CG_TRY(check_whole(image, bytes));
    cuda_program *made = calloc(1, sizeof *made);
    // The driver needs PTX to end with a NUL, and the other images to be aligned.
    char *copy = calloc(1, bytes + 1);
    if (!made || !copy) {
        free(made);
        free(copy);
        return cg_error_no_host_memory();
    }
    memcpy(copy, image, bytes);
    const size_t mark = strlen(BYTE_ORDER_MARK);
    const char *start = strncmp(copy, BYTE_ORDER_MARK, mark) ? copy : copy + mark;
    cgrt_error *error = find_kernel(backend, made, start, name);
    free(copy);
    if (!error)
        error = read_parameters(made);
    if (!error)
        error = set_limits((cg_cuda_backend *)backend, made);
    if (error)
        unload(&made->base);
    else
        *program = &made->base;
    return error;
}

static cgrt_error *launch(cg_queue *queue, const cg_program *program, const cgrt_launch_desc *desc,
                          void **values)
{
    const uint64_t *blocks = desc->blocks;
    const uint64_t *threads = desc->threads;
    return CG_CUDA(cg_cu.cuLaunchKernel((CUfunction)((const cuda_program *)program)->kernel,
                                        (unsigned)blocks[0], (unsigned)blocks[1],
                                        (unsigned)blocks[2], (unsigned)threads[0],
                                        (unsigned)threads[1], (unsigned)threads[2],
                                        (unsigned)desc->shared_bytes, queue->native, values, NULL),
                   "launching the kernel with these blocks and threads");
}

void cg_cuda_add_program_ops(cg_backend_ops *ops)
{
    ops->program = (cg_program_ops){load, unload, launch};
}
