/*
 * Errors. A handle is immutable and owned by whoever received it; any thread may read it. The
 * getters take NULL as success, and give zero, false or "". Strings live as long as the error.
 */
#ifndef CGRT_ERROR_H
#define CGRT_ERROR_H

#include <cgrt/base.h>

CGRT_BEGIN_DECLS

typedef uint32_t cgrt_error_code;
#define CGRT_OK 0
#define CGRT_ERROR_INVALID_ARGUMENT 1
#define CGRT_ERROR_OUT_OF_MEMORY 2
#define CGRT_ERROR_NO_DEVICE 3
#define CGRT_ERROR_DEVICE 4
#define CGRT_ERROR_LAUNCH 5
#define CGRT_ERROR_SYNCHRONIZATION 6
#define CGRT_ERROR_UNSUPPORTED 7
/** An optional library is not installed, or this build was configured without it. */
#define CGRT_ERROR_LIBRARY_ABSENT 8
/** An optional library is installed but does not load or lacks a function. */
#define CGRT_ERROR_LIBRARY_BROKEN 9
/** A call into an optional library failed; the native code says how. */
#define CGRT_ERROR_LIBRARY_CALL 10
#define CGRT_ERROR_TIMEOUT 11
#define CGRT_ERROR_WOULD_BLOCK 12
#define CGRT_ERROR_IO 13
/** The handle was made before fork() and used in the child. */
#define CGRT_ERROR_FORKED 14
#define CGRT_ERROR_UNKNOWN 15
/** A progress hook asked to stop. */
#define CGRT_ERROR_CANCELLED 16
/** Another writer has changed the file since this index was loaded from it or saved to it. */
#define CGRT_ERROR_CONFLICT 17

typedef uint32_t cgrt_category;
#define CGRT_CATEGORY_NONE 0
#define CGRT_CATEGORY_MEMORY 1
#define CGRT_CATEGORY_LAUNCH 2
#define CGRT_CATEGORY_SYNCHRONIZATION 3
#define CGRT_CATEGORY_DEVICE 4
#define CGRT_CATEGORY_INVALID_ARGUMENT 5
#define CGRT_CATEGORY_CUDNN 6
#define CGRT_CATEGORY_IO 7
#define CGRT_CATEGORY_UNKNOWN 8

/** Whose numbering a native code follows. */
typedef uint32_t cgrt_domain;
#define CGRT_DOMAIN_NONE 0
#define CGRT_DOMAIN_CUDA 1
#define CGRT_DOMAIN_CUBLAS 2
#define CGRT_DOMAIN_CUDNN 3
#define CGRT_DOMAIN_ERRNO 4
#define CGRT_DOMAIN_UCX 5
#define CGRT_DOMAIN_MPI 6

/** Returns the error of `call`, if any, from a function that itself returns `cgrt_error *`. */
#define CGRT_CHECK(call)                    \
    do {                                    \
        cgrt_error *cgrt_checked_ = (call); \
        if (cgrt_checked_)                  \
            return cgrt_checked_;           \
    } while (0)

/** What went wrong, such as CGRT_ERROR_OUT_OF_MEMORY. */
CGRT_API cgrt_error_code cgrt_error_get_code(const cgrt_error *error);

/** The broader class that the code belongs to. */
CGRT_API cgrt_category cgrt_error_get_category(const cgrt_error *error);

/** The number that CUDA, the system or another library gave, or 0. */
CGRT_API int32_t cgrt_error_get_native_code(const cgrt_error *error);

/** Whose numbering the native code follows. */
CGRT_API cgrt_domain cgrt_error_get_native_domain(const cgrt_error *error);

/** One line for a person: the context, the cause and, where there is one, the way out. */
CGRT_API const char *cgrt_error_get_message(const cgrt_error *error);

/** The function that failed, or the context that the error was made with. */
CGRT_API const char *cgrt_error_get_context(const cgrt_error *error);

/** Whether trying again can work: true for MEMORY and SYNCHRONIZATION, unless fatal. */
CGRT_API bool cgrt_error_is_recoverable(const cgrt_error *error);

/** Whether the CUDA context is poisoned, so that only a new process can use the GPU. */
CGRT_API bool cgrt_error_is_fatal(const cgrt_error *error);

/** Frees the error and its strings. NULL does nothing. */
CGRT_API void cgrt_error_destroy(cgrt_error *error);

/**
 * For libraries on top of this one. CGRT_OK gives NULL. The texts are copied and may be NULL; the
 * message becomes "context: cause".
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_error_create(cgrt_error_code code, cgrt_domain domain,
                                                     int32_t native_code, const char *context,
                                                     const char *cause);

/** Wraps a `cudaError_t` or `CUresult`; 0 gives NULL. `context` is copied and may be NULL. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_error_from_cuda(int32_t cuda_code, const char *context);

/** The category of a `cudaError_t` or `CUresult`. Works in every build, with no driver. */
CGRT_API cgrt_category cgrt_category_from_cuda(int32_t cuda_code);

/** A static name such as "InvalidArgument". */
CGRT_API const char *cgrt_category_get_name(cgrt_category category);

CGRT_END_DECLS

#endif
