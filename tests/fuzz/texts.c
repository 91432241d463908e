// A libFuzzer target for the texts that the command parses itself. The first byte picks the kind.
#include "cli/corpus.h"
#include "cli/trace.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// The kinds before these are lists of each type of attribute.
enum { CONDITIONS = CGRT_ATTRIBUTE_FLOAT64 + 1, TRACE, KINDS };

static jmp_buf refused;

static void go_on(int status, const char *line)
{
    if (!*line)
        abort();
    longjmp(refused, status);
}

// What parses must be a whole number of expressions, each junction followed by its operands.
static void read_conditions(const char *text)
{
    static const char *const names[] = {"a", "a b", "not", "x<"};
    static const cgrt_attribute_type types[] = {CGRT_ATTRIBUTE_UINT64, CGRT_ATTRIBUTE_INT64,
                                                CGRT_ATTRIBUTE_FLOAT64, CGRT_ATTRIBUTE_UINT64};
    const cgrt_index_schema schema = {
        .attributes = names, .attribute_types = types, .attribute_count = 4};
    condition_list list = {0};
    condition_list_add(&list, text, &schema);
    uint64_t expected = 1;
    for (uint64_t i = 0; i < list.count; i++)
        expected += list.entries[i].attribute ? 0 : list.entries[i].value;
    if (expected != list.count)
        abort();
    condition_list_free(&list);
}

static void read_file(unsigned kind, const char *path)
{
    if (kind == TRACE)
        free(trace_read(path).steps);
    else
        free(value_list_read(path, kind).values);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < 1)
        return 0;
    const unsigned kind = data[0] % KINDS;
    char *text = strndup((const char *)data + 1, size - 1);
    FILE *file = tmpfile();
    if (!text || !file || fwrite(data + 1, 1, size - 1, file) != size - 1 || fflush(file) != 0)
        abort();
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fileno(file));
    // A refusal ends the command, so it leaves memory behind, and this descriptor open.
    const int next_descriptor = dup(fileno(file));
    close(next_descriptor);
    on_failure = go_on;
    if (setjmp(refused))
        close(next_descriptor);
    else if (kind == CONDITIONS)
        read_conditions(text);
    else
        read_file(kind, path);
    fclose(file);
    free(text);
    return 0;
}
