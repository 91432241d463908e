// Reads an allocation trace: a CSV file with the columns op, id and bytes.
#ifndef CG_CLI_TRACE_H
#define CG_CLI_TRACE_H

#include <stdbool.h>
#include <stdint.h>

typedef struct trace_step {
    uint64_t line;
    // For a free, the index of the step that allocated.
    uint64_t allocation;
    uint64_t bytes;
    bool frees;
} trace_step;

typedef struct trace {
    trace_step *steps;
    uint64_t count;
} trace;

// "-" is standard input. Stops the program at a line that is wrong.
trace trace_read(const char *path);

#endif
