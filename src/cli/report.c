// Named values, as aligned text or as one JSON object; and progress on a terminal.
#include "cli/cli.h"
#include "core/text.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { REPLACEMENT_CHARACTER = 0xFFFD };

const char *escape_text(const char *text, char *room, size_t size)
{
    char *end = room;
    *end = '\0';
    while (*text && (size_t)(end - room) + ESCAPED_BYTES < size) {
        unsigned plain = cg_plain_character_bytes(text);
        end += plain ? sprintf(end, "%.*s", (int)plain, text)
                     : sprintf(end, "\\x%02X", (unsigned char)*text);
        text += plain ? plain : 1;
    }
    return room;
}

static void print_text(const char *text)
{
    size_t size = ESCAPED_BYTES * strlen(text) + 1;
    char *room = allocate(size, 1);
    fputs(escape_text(text, room, size), stdout);
    free(room);
}

static void print_json_string(const char *text)
{
    if (!text) {
        fputs("null", stdout);
        return;
    }
    putchar('"');
    while (*text) {
        uint32_t character = 0;
        unsigned length = cg_decode_character(text, &character);
        if (cg_plain_character_bytes(text) && character != '"' && character != '\\')
            fwrite(text, 1, length, stdout);
        else
            printf("\\u%04x", length ? character : REPLACEMENT_CHARACTER);
        text += length ? length : 1;
    }
    putchar('"');
}

static void print_key(report *out, const char *key)
{
    if (out->json)
        printf("%s\"%s\": ", out->started ? ", " : "{", key);
    else
        printf("%-20s", key);
    out->started = true;
}

void report_text(report *out, const char *key, const char *value)
{
    if (out->json || value)
        print_key(out, key);
    if (out->json)
        print_json_string(value);
    if (!out->json && value) {
        print_text(value);
        putchar('\n');
    }
}

void report_count(report *out, const char *key, uint64_t value)
{
    print_key(out, key);
    printf("%" PRIu64 "%s", value, out->json ? "" : "\n");
}

void report_list(report *out, const char *key, uint64_t count, const char *const *values)
{
    print_key(out, key);
    fputs(out->json ? "[" : "", stdout);
    for (uint64_t i = 0; i < count; i++) {
        fputs(i ? ", " : "", stdout);
        if (out->json)
            print_json_string(values[i]);
        else
            print_text(values[i]);
    }
    fputs(out->json ? "]" : "\n", stdout);
}

void report_counts(report *out, const char *key, uint64_t count, const uint64_t *values)
{
    print_key(out, key);
    fputs(out->json ? "[" : "", stdout);
    for (uint64_t i = 0; i < count; i++)
        printf("%s%" PRIu64, i ? ", " : "", values[i]);
    fputs(out->json ? "]" : "\n", stdout);
}

void report_end(const report *out)
{
    if (out->json)
        puts("}");
}

double seconds_now(void)
{
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    return (double)clock.tv_sec + (double)clock.tv_nsec / 1e9;
}

static bool progress_is_shown;

void hide_progress(void)
{
    if (progress_is_shown)
        fputs("\r\033[K", stderr);
    progress_is_shown = false;
}

// Quick work shows nothing, and slow work is redrawn five times a second.
void show_progress(uint64_t done, uint64_t total, void *activity)
{
    static double next_draw;
    double now = seconds_now();
    if (done == total) {
        hide_progress();
    } else if (next_draw == 0) {
        next_draw = now + 0.2;
    } else if (now >= next_draw && isatty(STDERR_FILENO)) {
        fprintf(stderr, "\r%s: %" PRIu64 " of %" PRIu64 " rows (%.0f%%)\033[K",
                (const char *)activity, done, total, 100 * (double)done / (double)total);
        progress_is_shown = true;
        next_draw = now + 0.2;
    }
}

bool progress_hook(uint64_t done, uint64_t total, void *activity)
{
    show_progress(done, total, activity);
    return true;
}
