/*
 * Conventions that hold for the whole API.
 *
 * - A call that can fail returns an error handle: NULL on success, else the caller owns it.
 *   Outputs come last and are written only on success.
 * - Beside the failures that its comment names, any such call refuses a NULL or misplaced handle
 * and a bad argument with CGRT_ERROR_INVALID_ARGUMENT, may run out of memory, and passes on a fault
 *   of the device.
 * - Each handle is destroyed once, in any order: a child keeps its context alive.
 *   Destroying NULL does nothing.
 * - A config, descriptor or info struct is prepared by its `_init(ptr, sizeof *ptr)` function.
 * - Arguments come in one order: the object, the stream, the descriptor, inputs, outputs.
 * - Later releases add codes, flags and fields: expect values that these headers do not name.
 * - Any call works from any thread and leaves that thread's current CUDA context as it was.
 *   Handles do not survive fork(): using one in the child is an error.
 */
#ifndef CGRT_BASE_H
#define CGRT_BASE_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__GNUC__)
#define CGRT_API __attribute__((visibility("default")))
#define CGRT_MUST_USE __attribute__((warn_unused_result))
#else
#define CGRT_API
#define CGRT_MUST_USE
#endif

#ifdef __cplusplus
#define CGRT_BEGIN_DECLS extern "C" {
#define CGRT_END_DECLS }
#else
#define CGRT_BEGIN_DECLS
#define CGRT_END_DECLS
#endif

CGRT_BEGIN_DECLS

#define CGRT_VERSION_MAJOR 0
#define CGRT_VERSION_MINOR 3
#define CGRT_VERSION_PATCH 0

/** In a 64-bit size or stride: let the library choose, as the field describes. */
#define CGRT_AUTO 0x7FFFFFFFFFFFFFFF

/** The longest vector that any kernel takes. */
#define CGRT_MAX_DIM 1048576

/** An element type. A call that does not handle one fails with CGRT_ERROR_UNSUPPORTED. */
typedef uint32_t cgrt_dtype;
#define CGRT_DTYPE_F32 0
#define CGRT_DTYPE_F16 1
#define CGRT_DTYPE_BF16 2
#define CGRT_DTYPE_F8_E4M3 3

typedef struct cgrt_error cgrt_error;
typedef struct cgrt_context cgrt_context;
typedef struct cgrt_stream cgrt_stream;

/** The version of the loaded library, such as "0.3.0". The string is static. */
CGRT_API const char *cgrt_version(void);

CGRT_END_DECLS

#endif
