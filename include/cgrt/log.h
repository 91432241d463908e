/* Logging. The library is silent unless CGRT_LOG or a callback asks for messages. */
#ifndef CGRT_LOG_H
#define CGRT_LOG_H

#include <cgrt/base.h>

CGRT_BEGIN_DECLS

typedef uint32_t cgrt_log_level;
#define CGRT_LOG_OFF 0
#define CGRT_LOG_ERROR 1
#define CGRT_LOG_WARN 2
#define CGRT_LOG_INFO 3
#define CGRT_LOG_DEBUG 4

/** Called on any thread, one call at a time. It must not call into the library. */
typedef void (*cgrt_log_callback)(cgrt_log_level level, const char *message, void *user_data);

/**
 * Sends the whole process's messages up to `level` to `callback`, whatever CGRT_LOG says.
 *
 * NULL goes back to CGRT_LOG and standard error. The previous callback is not running, and is
 * never called again, once this returns.
 */
CGRT_API void cgrt_log_set_callback(cgrt_log_level level, cgrt_log_callback callback,
                                    void *user_data);

CGRT_END_DECLS

#endif
