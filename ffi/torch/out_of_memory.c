// PyTorch never checks an allocator's result, and hears of a failure only by a C++ exception. This
// library is built without PyTorch, so it has the loaded PyTorch and C++ runtime make and throw it.
#include "out_of_memory.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// Several times the sizes of c10::Error and std::string, whose layouts are not needed here.
enum { ERROR_BYTES = 4096, STRING_WORDS = 16 };

typedef struct source_location {
    const char *function;
    const char *file;
    uint32_t line;
} source_location;

typedef void (*destructor)(void *object);

#define STRING "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"

static bool find(void *library, const char *name, void *pointer)
{
    void *address = dlsym(library, name);
    memcpy(pointer, &address, sizeof address);
    return address != NULL;
}

// `throw c10::OutOfMemoryError(place, message)`. That class adds nothing to c10::Error.
static void throw_typed(void *torch, source_location place, const char *message)
{
    void (*make_string)(void *string, const char *text, const void *allocator);
    destructor free_string;
    void (*make_error)(void *error, source_location place, void *string);
    void *(*allocate_exception)(size_t bytes);
    void (*throw_exception)(void *error, void *type, destructor free_error);
    void *type;
    if (!find(torch, "_Z" STRING "C1EPKcRKS3_", &make_string) ||
        !find(torch, "_Z" STRING "D1Ev", &free_string) ||
        !find(torch, "_ZN3c105ErrorC1ENS_14SourceLocationE" STRING "E", &make_error) ||
        !find(torch, "_ZTIN3c1016OutOfMemoryErrorE", &type) ||
        !find(torch, "__cxa_allocate_exception", &allocate_exception) ||
        !find(torch, "__cxa_throw", &throw_exception))
        return;
    uint64_t string[STRING_WORDS];
    char allocator = 0;
    make_string(string, message, &allocator);
    void *error = allocate_exception(ERROR_BYTES);
    make_error(error, place, string);
    free_string(string);
    // An exception's first virtual function is its destructor.
    throw_exception(error, type, **(destructor **)error);
}

void cg_throw_out_of_memory(const char *message)
{
    void *torch = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    if (!torch)
        return;
    source_location place = {"cgrt_torch_alloc", __FILE__, __LINE__};
    throw_typed(torch, place, message);
    // A PyTorch with the strings of before C++11 gets RuntimeError, the other error's base class.
    void (*fail)(const char *function, const char *file, uint32_t line, const char *message);
    if (find(torch, "_ZN3c106detail14torchCheckFailEPKcS2_jS2_", &fail))
        fail(place.function, place.file, place.line, message);
}
