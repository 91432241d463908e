#include "tap.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char group[128];
static unsigned tests;
static unsigned failures;

static bool is_set(const char *variable)
{
    const char *value = getenv(variable);
    return value && strcmp(value, "1") == 0;
}

bool is_quick(void)
{
    return is_set("CGRT_TEST_QUICK");
}

void tap_group(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vsnprintf(group, sizeof group, format, values);
    va_end(values);
}

static __attribute__((format(printf, 1, 0))) void finish_line(const char *format, va_list values)
{
    vprintf(format, values);
    putchar('\n');
    fflush(stdout);
}

bool ok(bool passed, const char *format, ...)
{
    failures += !passed;
    printf("%sok %u - %s%s", passed ? "" : "not ", ++tests, group, *group ? ": " : "");
    va_list values;
    va_start(values, format);
    finish_line(format, values);
    va_end(values);
    return passed;
}

void note(const char *format, ...)
{
    fputs("# ", stdout);
    va_list values;
    va_start(values, format);
    finish_line(format, values);
    va_end(values);
}

void skip(const char *what, const char *reason)
{
    ok(true, "%s # SKIP %s", what, reason);
}

void skip_gpu(const char *what, const char *reason)
{
    if (is_set("CGRT_REQUIRE_GPU"))
        ok(false, "%s cannot run, and CGRT_REQUIRE_GPU is set: %s", what, reason);
    else
        skip(what, reason);
}

int tap_done(void)
{
    if (!tests)
        skip_gpu("the suite", "it has no test for the backend and the path that were chosen");
    printf("1..%u\n", tests);
    fflush(stdout);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

static _Noreturn void bail_out(const char *file, int line, const char *message)
{
    printf("Bail out! %s:%d: %s: %s\n", file, line, group, message);
    fflush(stdout);
    _exit(EXIT_FAILURE);
}

void must(cgrt_error *error, const char *file, int line)
{
    if (error)
        bail_out(file, line, cgrt_error_get_message(error));
}

void must_system(bool succeeded, const char *file, int line)
{
    if (!succeeded)
        bail_out(file, line, strerror(errno));
}

bool fails_with(cgrt_error *error, cgrt_error_code code, const char *text)
{
    bool expected =
        cgrt_error_get_code(error) == code && strstr(cgrt_error_get_message(error), text);
    if (!expected)
        note("wanted code %u with \"%s\", got code %u: %s", code, text, cgrt_error_get_code(error),
             cgrt_error_get_message(error));
    cgrt_error_destroy(error);
    return expected;
}

bool is_invalid(cgrt_error *error, const char *text)
{
    return fails_with(error, CGRT_ERROR_INVALID_ARGUMENT, text);
}

void *test_alloc(uint64_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        bail_out(__FILE__, __LINE__, "out of memory");
    return memory;
}

uint64_t random_next(uint64_t *seed)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    uint64_t mixed = (*seed ^ *seed >> 32) * 0xD6E8FEB86659FD93U;
    return mixed ^ mixed >> 32;
}

// The sum of four uniform numbers: close enough to normal, and cheap.
float random_normal(uint64_t *seed)
{
    uint64_t bits = random_next(seed);
    uint64_t sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    return (float)(((double)sum - 131070) / 37837.2);
}
