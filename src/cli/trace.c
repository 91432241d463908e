#include "cli/trace.h"

#include "cli/cli.h"

#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { OP, ID, BYTES, COLUMNS };
enum { MAX_FIELDS = 32, LONGEST_LINE = 4096 };

typedef struct live_id {
    const char *id;
    uint64_t step;
} live_id;

typedef struct reader {
    const char *path;
    FILE *stream;
    uint64_t line;
    // The one that the file names, or else the first of comma, semicolon and tab that it uses.
    char separator;
    unsigned places[COLUMNS];
    unsigned columns;
    void *live_ids;
    trace result;
    uint64_t capacity;
} reader;

#define FAIL_AT(r, format, ...) \
    fail("%s, line %" PRIu64 ": " format, (r)->path, (r)->line, __VA_ARGS__)

// Takes Unix, Windows and old Mac line ends.
static bool next_line(reader *r, char *line)
{
    size_t length = 0;
    int c = 0;
    r->line++;
    while ((c = getc(r->stream)) != EOF && c != '\n' && c != '\r') {
        if (r->line == 1 && length == 1 && line[0] == 0x1F && c == 0x8B)
            fail("%s is compressed; use: zcat FILE | cgrt replay -", r->path);
        if (c == '\0' || length + 1 == LONGEST_LINE)
            FAIL_AT(r, "%s",
                    c ? "the line is too long for a trace"
                      : "this is not UTF-8 text; save the trace as plain CSV");
        line[length++] = (char)c;
    }
    if (c == '\r' && (c = getc(r->stream)) != '\n')
        ungetc(c, r->stream);
    if (ferror(r->stream))
        fail("%s: %s", r->path, strerror(errno));
    line[length] = '\0';
    return length || c != EOF;
}

// A separator inside quotes is part of its field.
static unsigned split(char *line, char separator, const char **fields)
{
    unsigned count = 0;
    bool quoted = false;
    for (char *start = line, *at = line; count < MAX_FIELDS; at++) {
        quoted ^= *at == '"';
        if (*at && (quoted || *at != separator))
            continue;
        bool last = !*at;
        *at = '\0';
        fields[count++] = trim(start, " \t\"");
        start = at + 1;
        if (last)
            break;
    }
    while (count && !*fields[count - 1])
        count--;
    return count;
}

static bool read_header(reader *r, const char *const *fields, unsigned count)
{
    static const char *const names[COLUMNS] = {"op", "id", "bytes"};
    unsigned places[COLUMNS];
    for (unsigned column = 0; column < COLUMNS; column++) {
        for (places[column] = 0;
             places[column] < count && strcasecmp(fields[places[column]], names[column]) != 0;)
            places[column]++;
        if (places[column] == count)
            return false;
    }
    memcpy(r->places, places, sizeof places);
    return true;
}

static int compare_ids(const void *a, const void *b)
{
    return strcmp(((const live_id *)a)->id, ((const live_id *)b)->id);
}

static trace_step read_alloc(reader *r, const char *id, const char *bytes)
{
    trace_step step = {.line = r->line};
    if (!parse_whole_number(bytes, &step.bytes))
        FAIL_AT(r, "bytes is \"%s\"; use a whole number below 2^64, with no separators", bytes);
    size_t id_size = strlen(id) + 1;
    live_id *entry = allocate(1, sizeof *entry + id_size);
    *entry = (live_id){memcpy(entry + 1, id, id_size), r->result.count};
    live_id **filed = tsearch(entry, &r->live_ids, compare_ids);
    if (!filed)
        FAIL_AT(r, "%s", "out of memory");
    if (*filed != entry)
        FAIL_AT(r, "id %s is still allocated, since line %" PRIu64, id,
                r->result.steps[(*filed)->step].line);
    return step;
}

static trace_step read_free(reader *r, const char *id)
{
    live_id **filed = tfind(&(live_id){id, 0}, &r->live_ids, compare_ids);
    if (!filed)
        FAIL_AT(r, "id %s is freed, but is not allocated", id);
    live_id *entry = *filed;
    trace_step step = {.line = r->line, .allocation = entry->step, .frees = true};
    tdelete(entry, &r->live_ids, compare_ids);
    free(entry);
    return step;
}

static void read_step(reader *r, const char *const *fields, unsigned count)
{
    const char *values[COLUMNS];
    for (unsigned column = 0; column < COLUMNS; column++)
        values[column] = r->places[column] < count ? fields[r->places[column]] : "";
    bool frees = strcasecmp(values[OP], "free") == 0;
    if (!frees && strcasecmp(values[OP], "alloc") != 0)
        FAIL_AT(r, "op is \"%s\"; a trace has the columns op,id,bytes, and op is alloc or free",
                values[OP]);
    if (!*values[ID])
        FAIL_AT(r, "%s", "the id is missing");
    if (count > r->columns)
        FAIL_AT(r, "it has %u fields, but the trace has %u columns", count, r->columns);
    if (r->result.count == r->capacity) {
        r->capacity = r->capacity * 2 + 1024;
        r->result.steps = realloc(
            r->result.steps,
            r->capacity *
                sizeof(trace_step)); // NOLINT(bugprone-suspicious-realloc-usage): failure exits
        if (!r->result.steps)
            FAIL_AT(r, "%s", "out of memory");
    }
    trace_step step = frees ? read_free(r, values[ID]) : read_alloc(r, values[ID], values[BYTES]);
    r->result.steps[r->result.count++] = step;
}

trace trace_read(const char *path)
{
    bool piped = is_standard_stream(path);
    reader r = {.path = input_name(path),
                .stream = piped ? stdin : fopen(path, "r"),
                .places = {OP, ID, BYTES},
                .columns = COLUMNS};
    if (!r.stream)
        fail("%s: %s", path, strerror(errno));
    bool has_rows = false;
    for (char buffer[LONGEST_LINE] = ""; next_line(&r, buffer);) {
        char *line = buffer + (strncmp(buffer, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0);
        // A spreadsheet's first line may name its separator.
        if (!has_rows && strncasecmp(line, "sep=", 4) == 0) {
            r.separator = line[4];
            continue;
        }
        if (!has_rows && (!r.separator || !strchr(line, r.separator)))
            r.separator = line[strcspn(line, ",;\t")];
        const char *fields[MAX_FIELDS];
        unsigned count = split(line, r.separator, fields);
        if (!count || *fields[0] == '#')
            continue;
        has_rows = true;
        if (read_header(&r, fields, count))
            r.columns = count;
        else
            read_step(&r, fields, count);
    }
    if (!has_rows)
        fail("%s is empty; a trace has the columns op,id,bytes", r.path);
    if (!piped)
        fclose(r.stream);
    tdestroy(r.live_ids, free);
    return r.result;
}
