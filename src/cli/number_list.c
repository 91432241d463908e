// Lists of ids or attribute values: text with one number a line, or a file of numbers.
#include "cli/corpus.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

// A spreadsheet shows longer numbers as 1.23457E+11, and saves what it shows.
static const uint64_t ROUNDED_BY_SPREADSHEETS = 100000000000;

static number_list read_binary(vector_file *file, const char *name, cgrt_attribute_type type,
                               const char *advice)
{
    if (file->rows > 1 && file->columns > 1)
        fail("%s has %" PRIu64 " x %" PRIu64 " values; use one row or one column", name, file->rows,
             file->columns);
    number_list list = {name, file->rows * file->columns, NULL};
    list.values = allocate(list.count, sizeof *list.values);
    if (!vector_file_read_numbers(file, known_types[type].kind, list.values))
        fail("%s: %s%s", name, file->problem, advice);
    return list;
}

static uint64_t parse_line(const char *name, uint64_t line, const char *text,
                           cgrt_attribute_type type, const char *advice)
{
    uint64_t value = 0;
    // Here a comma is more likely to part two columns than to mark decimals.
    if (strchr(text, ',') || !parse_value(text, type, &value))
        fail("%s, line %" PRIu64 ": \"%.40s\" is not %s%s", name, line, text,
             known_types[type].range, advice);
    if (type != CGRT_ATTRIBUTE_FLOAT64 &&
        (*text == '-' ? -value : value) >= ROUNDED_BY_SPREADSHEETS && strpbrk(text, "eE") &&
        !strchr(text, 'x'))
        fail("%s, line %" PRIu64 ": %s may have lost digits; write it in full", name, line, text);
    return value;
}

// With a digit in it, as in doc-17, it is more likely an id that is not a number.
static bool is_header(const char *text)
{
    return isalpha((unsigned char)*text) && !strpbrk(text, "0123456789") &&
           strcasecmp(text, "inf") != 0 && strcasecmp(text, "nan") != 0;
}

static number_list read_text(vector_file *file, const char *name, cgrt_attribute_type type,
                             const char *advice)
{
    char *text = allocate(file->size + 1, 1);
    if (!vector_file_read_bytes(file, 0, file->size, text))
        fail("%s: %s", name, file->problem);
    if (strlen(text) != file->size)
        fail("%s is neither UTF-8 text nor a .npy file", name);
    number_list list = {name, 0, allocate(file->size / 2 + 1, sizeof *list.values)};
    bool has_header = false;
    char *rest = text + (strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0);
    for (uint64_t line = 1; rest; line++) {
        const bool is_crlf = strncmp(rest + strcspn(rest, "\r\n"), "\r\n", 2) == 0;
        const char *field = trim(strsep(&rest, "\r\n"), " \t\",;");
        if (is_crlf)
            rest++;
        if (!*field || *field == '#' || strncasecmp(field, "sep=", 4) == 0)
            continue;
        if (!list.count && !has_header && is_header(field))
            has_header = true;
        else
            list.values[list.count++] = parse_line(name, line, field, type, advice);
    }
    free(text);
    return list;
}

// `advice` ends the message about a value that does not fit the type.
static number_list read_list(const char *path, const char *name, cgrt_attribute_type type,
                             const char *advice)
{
    vector_file file;
    bool is_binary = vector_file_open_list(&file, input_list_path(path));
    if (!is_binary && !file.is_foreign)
        fail("%s: %s", name, file.problem);
    number_list list =
        is_binary ? read_binary(&file, name, type, advice) : read_text(&file, name, type, advice);
    vector_file_close(&file);
    return list;
}

number_list named_id_list_read(const char *path, const char *name)
{
    return read_list(path, input_name(name), CGRT_ATTRIBUTE_UINT64, "");
}

number_list id_list_read(const char *path)
{
    return named_id_list_read(path, path);
}

number_list value_list_read(const char *path, cgrt_attribute_type type)
{
    return read_list(
        path, input_name(path), type,
        type == CGRT_ATTRIBUTE_FLOAT64
            ? ""
            : "; a new attribute takes other numbers as NAME:int64=FILE or NAME:float64=FILE");
}
