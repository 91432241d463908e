#include "selftest_capture.h"

#include "cli/selftest.h"
#include "support/tap.h"

#include <stdio.h>
#include <unistd.h>

int capture_selftest(cgrt_context *context, char *report, size_t size)
{
    FILE *file = tmpfile();
    int original = dup(STDOUT_FILENO);
    MUST_SYSTEM(file && original >= 0 && dup2(fileno(file), STDOUT_FILENO) >= 0);
    int status = run_selftest(context, false);
    MUST_SYSTEM(fflush(stdout) == 0 && dup2(original, STDOUT_FILENO) >= 0 && close(original) == 0);
    MUST_SYSTEM(fseek(file, 0, SEEK_SET) == 0);
    report[fread(report, 1, size - 1, file)] = 0;
    fclose(file);
    return status;
}
