// Runs the selftest with its report kept out of the test's own output.
#ifndef CG_TESTS_SELFTEST_CAPTURE_H
#define CG_TESTS_SELFTEST_CAPTURE_H

#include <cgrt/cgrt.h>
#include <stddef.h>

// Returns the exit status, and destroys the context.
int capture_selftest(cgrt_context *context, char *report, size_t size);

#endif
