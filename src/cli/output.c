// Everything that the command writes: its results, and its one line of failure.
#include "cli/cli.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_OUTPUTS = 2, LONGEST_LINE = 8192 };

void (*on_failure)(int status, const char *line);
static cgrt_file_writer *unfinished[MAX_OUTPUTS];
static cgrt_file_lock *turn;

void complain(const char *format, ...)
{
    char line[LONGEST_LINE];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    // In one write, so that the lines of several processes do not mix.
    static char escaped[ESCAPED_BYTES * LONGEST_LINE];
    fprintf(stderr, "%s: %s\n", program_name, escape_text(line, escaped, sizeof escaped));
}

static _Noreturn __attribute__((format(printf, 2, 0))) void stop(int status, const char *format,
                                                                 va_list values)
{
    char line[LONGEST_LINE];
    vsnprintf(line, sizeof line, format, values);
    hide_progress();
    for (int i = 0; i < MAX_OUTPUTS; i++)
        cgrt_file_writer_destroy(unfinished[i]);
    output_unlock();
    if (on_failure)
        on_failure(status, line);
    complain("%s", line);
    _exit(status);
}

void fail(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    stop(1, format, values);
}

void fail_usage(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    stop(2, format, values);
}

void check(cgrt_error *error)
{
    if (error)
        fail("%s", cgrt_error_get_message(error));
}

const char *error_cause(const cgrt_error *error)
{
    const char *context = cgrt_error_get_context(error);
    return cgrt_error_get_message(error) + (*context ? strlen(context) + strlen(": ") : 0);
}

static void check_written(cgrt_error *error)
{
    if (error)
        fail("%s", error_cause(error));
}

static ssize_t append(void *writer, const char *bytes, size_t count)
{
    check_written(cgrt_file_writer_append(writer, bytes, count));
    return (ssize_t)count;
}

const char *output_path(const char *path)
{
    return is_standard_stream(path) ? "/dev/stdout" : path;
}

void output_lock(const char *path)
{
    check_written(cgrt_file_lock_create(path, NULL, NULL, &turn));
}

void output_unlock(void)
{
    cgrt_file_lock_destroy(turn);
    turn = NULL;
}

bool output_is_named(const char *path, const char *extension)
{
    return path && strcasecmp(extension_of(path), extension) == 0;
}

static bool is_named_any(const char *path, const char *extensions)
{
    const char *extension = extension_of(path);
    for (const char *at = extensions; *extension && (at = strcasestr(at, extension)); at++)
        if (at[strlen(extension)] <= ' ')
            return true;
    return false;
}

void output_require_format(const char *path, const char *offered)
{
    static const char formats[] =
        ".npy .npz .fvecs .ivecs .bvecs .fbin .ibin .u8bin .i8bin .f16bin .f32 .raw .csv .tsv .txt "
        ".json .jsonl .ndjson .parquet .arrow .feather .h5 .hdf5 .safetensors .faiss .mat .pt .pkl "
        ".xlsx .gz .bz2 .xz .zst .zip";
    if (path && is_named_any(path, formats) && !is_named_any(path, offered))
        fail_usage("%s: this result cannot be written as %s; end the name in %s%s", path,
                   extension_of(path), strchr(offered, ' ') ? "one of " : "", offered);
}

output output_open(const char *path)
{
    output file = {.path = path, .stream = stdout};
    if (!path || is_standard_stream(path))
        return file;
    check_written(cgrt_file_writer_create(path, &file.writer));
    unfinished[unfinished[0] != NULL] = file.writer;
    file.stream = fopencookie(file.writer, "w", (cookie_io_functions_t){.write = append});
    if (!file.stream)
        fail("%s: %s", path, strerror(errno));
    return file;
}

// A file's failure has ended the command already.
void output_check(const output *file)
{
    if (ferror(file->stream))
        fail("standard output: %s", strerror(errno));
}

void output_commit(output *file)
{
    fflush(file->stream);
    output_check(file);
    if (!file->writer)
        return;
    fclose(file->stream);
    check_written(cgrt_file_writer_commit(file->writer));
    unfinished[unfinished[0] != file->writer] = NULL;
    cgrt_file_writer_destroy(file->writer);
}

output matrix_open(const char *path, uint64_t rows, uint64_t columns)
{
    enum { PREFIX = 10, HEADER = 128 };
    output_require_format(path, ".npy .fvecs .fbin .f32 .raw .csv .tsv .txt");
    output file = output_open(path);
    if (!path || is_named_any(path, ".csv .tsv .txt"))
        file.separator = output_is_named(path, ".csv") ? ',' : '\t';
    file.has_row_lengths = output_is_named(path, ".fvecs");
    if (output_is_named(path, ".fbin")) {
        if (rows > UINT32_MAX || columns > UINT32_MAX)
            fail("%s: .fbin holds fewer than 2^32 rows and columns; use .npy", path);
        fwrite((uint32_t[]){(uint32_t)rows, (uint32_t)columns}, sizeof(uint32_t), 2, file.stream);
    }
    if (file.separator || is_named_any(path, ".fvecs .fbin .f32 .raw"))
        return file;
    char dictionary[HEADER];
    snprintf(dictionary, sizeof dictionary,
             "{'descr': '%cf4', 'fortran_order': False, 'shape': (%" PRIu64 ", %" PRIu64 "), }",
             __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? '>' : '<', rows, columns);
    fprintf(file.stream, "\x93NUMPY%c%c%c%c%-*s\n", 1, 0, HEADER - PREFIX, 0, HEADER - PREFIX - 1,
            dictionary);
    return file;
}

void matrix_write(output *file, const float *values, uint64_t rows, uint64_t columns)
{
    for (const float *row = values; row < values + rows * columns && !ferror(file->stream);
         row += columns) {
        if (file->has_row_lengths)
            fwrite(&(uint32_t){(uint32_t)columns}, sizeof(uint32_t), 1, file->stream);
        if (!file->separator)
            fwrite(row, sizeof *row, columns, file->stream);
        // Nine digits give the same float back.
        for (uint64_t i = 0; file->separator && i < columns; i++)
            fprintf(file->stream, "%.9g%c", isnan(row[i]) ? NAN : row[i],
                    i + 1 < columns ? file->separator : '\n');
    }
    output_check(file);
}

void matrix_append(output *file, const session *work, const float *device_values, uint64_t rows,
                   uint64_t columns)
{
    float *values = allocate(rows * columns, sizeof(float));
    check(cgrt_memory_copy(work->stream, values, device_values, rows * columns * sizeof(float)));
    matrix_write(file, values, rows, columns);
    free(values);
}
