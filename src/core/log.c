#include "core/log.h"

#include "core/settings.h"

#include <cgrt/error.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

static const char *const level_names[] = {"off", "error", "warn", "info", "debug", NULL};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cgrt_log_callback sink;
static cgrt_log_level sink_level;
static void *sink_data;

void cgrt_log_set_callback(cgrt_log_level level, cgrt_log_callback callback, void *user_data)
{
    pthread_mutex_lock(&lock);
    sink = callback;
    sink_level = level;
    sink_data = user_data;
    pthread_mutex_unlock(&lock);
}

cgrt_error *cg_log_check_setting(void)
{
    cgrt_log_level level = CGRT_LOG_OFF;
    return cg_setting_choice("CGRT_LOG", level_names, &level);
}

static __attribute__((format(printf, 3, 0))) void
emit(cgrt_log_level level, cgrt_log_level level_if_unset, const char *format, va_list arguments)
{
    cgrt_log_level wanted = level_if_unset;
    cgrt_error_destroy(cg_setting_choice("CGRT_LOG", level_names, &wanted));
    pthread_mutex_lock(&lock);
    if (level <= (sink ? sink_level : wanted)) {
        char message[1024];
        vsnprintf(message, sizeof message, format, arguments);
        if (sink)
            sink(level, message, sink_data);
        else
            fprintf(stderr, "cgrt %s: %s\n", level_names[level], message);
    }
    pthread_mutex_unlock(&lock);
}

void cg_log(cgrt_log_level level, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    emit(level, CGRT_LOG_OFF, format, arguments);
    va_end(arguments);
}

void cg_log_requested(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    emit(CGRT_LOG_WARN, CGRT_LOG_WARN, format, arguments);
    va_end(arguments);
}
