#include "core/error.h"

#include "core/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Room for a path of PATH_MAX and a sentence about it.
enum { MAX_MESSAGE = 5120 };

struct cgrt_error {
    cgrt_error_code code;
    cgrt_domain domain;
    int32_t native;
    const char *message;
    const char *context;
};

cgrt_error cg_no_host_memory = {CGRT_ERROR_OUT_OF_MEMORY, CGRT_DOMAIN_ERRNO, ENOMEM,
                                "out of host memory", ""};

// Copies `model` and its strings into one allocation, with the context leading the message.
static cgrt_error *allocate(const cgrt_error *model)
{
    size_t context_size = strlen(model->context) + 1;
    size_t message_size = context_size + 2 + strlen(model->message);
    cgrt_error *error = malloc(sizeof *error + context_size + message_size);
    if (!error)
        return NULL;
    char *context = (char *)(error + 1);
    char *message = context + context_size;
    memcpy(context, model->context, context_size);
    snprintf(message, message_size, "%s%s%s", model->context, *model->context ? ": " : "",
             model->message);
    *error = (cgrt_error){model->code, model->domain, model->native, message, context};
    return error;
}

cgrt_error *cg_error_native(cgrt_error_code code, cgrt_domain domain, int32_t native,
                            const char *format, ...)
{
    char message[MAX_MESSAGE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    cgrt_error *error = allocate(&(cgrt_error){code, domain, native, message, ""});
    return error ? error : &cg_no_host_memory;
}

cgrt_error *cg_error_errno(int number, const char *format, ...)
{
    char action[MAX_MESSAGE];
    char description[128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(action, sizeof action, format, arguments);
    va_end(arguments);
    return cg_error_native(number == ENOMEM ? CGRT_ERROR_OUT_OF_MEMORY : CGRT_ERROR_IO,
                           CGRT_DOMAIN_ERRNO, number, "%s: %s", action,
                           strerror_r(number, description, sizeof description));
}

cgrt_error *cg_error_cuda(int32_t cuda_code, const char *action)
{
    const cg_cuda_code *known = cg_cuda_code_find(cuda_code);
    return cg_error_native(
        known->code, CGRT_DOMAIN_CUDA, cuda_code, "%s%s%s (CUDA error %d)%s", action ? action : "",
        action ? ": " : "", known->meaning, cuda_code,
        known->poisons ? "; this is fatal, and only a new process can use the GPU" : "");
}

cgrt_error *cg_error_in(cgrt_error *error, const char *context)
{
    if (error == &cg_no_host_memory || *error->context)
        return error;
    cgrt_error model = *error;
    model.context = context;
    cgrt_error *named = allocate(&model);
    if (!named)
        return error;
    free(error);
    cg_log(cgrt_error_is_fatal(named) ? CGRT_LOG_ERROR : CGRT_LOG_DEBUG, "%s", named->message);
    return named;
}

cgrt_error *cg_result_unnamed(cgrt_error *error)
{
    if (error && *error->context) {
        error->message += strlen(error->context) + strlen(": ");
        error->context = "";
    }
    return error;
}

bool cg_log_and_drop(cgrt_error *error)
{
    if (!error)
        return false;
    cg_log(CGRT_LOG_DEBUG, "%s", error->message);
    cgrt_error_destroy(error);
    return true;
}

static cgrt_category category_of(cgrt_error_code code)
{
    switch (code) {
    case CGRT_OK:
        return CGRT_CATEGORY_NONE;
    case CGRT_ERROR_INVALID_ARGUMENT:
    case CGRT_ERROR_FORKED:
        return CGRT_CATEGORY_INVALID_ARGUMENT;
    case CGRT_ERROR_OUT_OF_MEMORY:
        return CGRT_CATEGORY_MEMORY;
    case CGRT_ERROR_NO_DEVICE:
    case CGRT_ERROR_DEVICE:
    case CGRT_ERROR_UNSUPPORTED:
    case CGRT_ERROR_LIBRARY_ABSENT:
    case CGRT_ERROR_LIBRARY_BROKEN:
        return CGRT_CATEGORY_DEVICE;
    case CGRT_ERROR_LAUNCH:
    case CGRT_ERROR_LIBRARY_CALL:
        return CGRT_CATEGORY_LAUNCH;
    case CGRT_ERROR_SYNCHRONIZATION:
    case CGRT_ERROR_TIMEOUT:
    case CGRT_ERROR_CANCELLED:
    case CGRT_ERROR_WOULD_BLOCK:
        return CGRT_CATEGORY_SYNCHRONIZATION;
    case CGRT_ERROR_IO:
    case CGRT_ERROR_CONFLICT:
        return CGRT_CATEGORY_IO;
    default:
        return CGRT_CATEGORY_UNKNOWN;
    }
}

cgrt_error_code cgrt_error_get_code(const cgrt_error *error)
{
    return error ? error->code : CGRT_OK;
}

cgrt_category cgrt_error_get_category(const cgrt_error *error)
{
    if (error && error->domain == CGRT_DOMAIN_CUDNN)
        return CGRT_CATEGORY_CUDNN;
    return category_of(cgrt_error_get_code(error));
}

int32_t cgrt_error_get_native_code(const cgrt_error *error)
{
    return error ? error->native : 0;
}

cgrt_domain cgrt_error_get_native_domain(const cgrt_error *error)
{
    return error ? error->domain : CGRT_DOMAIN_NONE;
}

const char *cgrt_error_get_message(const cgrt_error *error)
{
    return error ? error->message : "";
}

const char *cgrt_error_get_context(const cgrt_error *error)
{
    return error ? error->context : "";
}

bool cgrt_error_is_fatal(const cgrt_error *error)
{
    return error && error->domain == CGRT_DOMAIN_CUDA && cg_cuda_code_find(error->native)->poisons;
}

bool cgrt_error_is_recoverable(const cgrt_error *error)
{
    cgrt_category category = cgrt_error_get_category(error);
    return (category == CGRT_CATEGORY_MEMORY || category == CGRT_CATEGORY_SYNCHRONIZATION) &&
           !cgrt_error_is_fatal(error);
}

void cgrt_error_destroy(cgrt_error *error)
{
    if (error != &cg_no_host_memory)
        free(error);
}

cgrt_error *cgrt_error_create(cgrt_error_code code, cgrt_domain domain, int32_t native_code,
                              const char *context, const char *cause)
{
    if (code == CGRT_OK)
        return NULL;
    return cg_error_in(cg_error_native(code, domain, native_code, "%s", cause ? cause : ""),
                       context ? context : "");
}

cgrt_error *cgrt_error_from_cuda(int32_t cuda_code, const char *context)
{
    return cuda_code ? cg_error_in(cg_error_cuda(cuda_code, NULL), context ? context : "") : NULL;
}

cgrt_category cgrt_category_from_cuda(int32_t cuda_code)
{
    return category_of(cg_cuda_code_find(cuda_code)->code);
}

const char *cgrt_category_get_name(cgrt_category category)
{
    static const char *const names[] = {"None",   "Memory",          "Launch", "Synchronization",
                                        "Device", "InvalidArgument", "CuDnn",  "Io",
                                        "Unknown"};
    return names[cg_min(category, CGRT_CATEGORY_UNKNOWN)];
}
