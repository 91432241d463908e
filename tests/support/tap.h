// Test Anything Protocol output, and checks on the library's errors.
#ifndef CG_TESTS_SUPPORT_TAP_H
#define CG_TESTS_SUPPORT_TAP_H

#include <cgrt/cgrt.h>
#include <stddef.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define FORMAT(index) __attribute__((format(printf, index, (index) + 1)))

// Leads the name of each test from now on.
FORMAT(1) void tap_group(const char *format, ...);
FORMAT(2) bool ok(bool passed, const char *format, ...);
FORMAT(1) void note(const char *format, ...);
void skip(const char *what, const char *reason);

// A failure instead if CGRT_REQUIRE_GPU is 1.
void skip_gpu(const char *what, const char *reason);

// Prints the plan, and returns the exit status.
int tap_done(void);

// For steps that a test relies on: an error ends the program.
#define MUST(call) must((call), __FILE__, __LINE__)
void must(cgrt_error *error, const char *file, int line);

// The same for a condition on system calls.
#define MUST_SYSTEM(succeeded) must_system((succeeded), __FILE__, __LINE__)
void must_system(bool succeeded, const char *file, int line);

// Both consume the error, and show it if it is not the one expected.
bool fails_with(cgrt_error *error, cgrt_error_code code, const char *text);
bool is_invalid(cgrt_error *error, const char *text);

// Zeroed; ends the program if there is no memory.
void *test_alloc(uint64_t count, size_t size);

// CGRT_TEST_QUICK=1 leaves out the largest cases, for runs under a sanitizer.
bool is_quick(void);

// Seeded, so that every run sees the same numbers.
uint64_t random_next(uint64_t *seed);
float random_normal(uint64_t *seed);

#endif
