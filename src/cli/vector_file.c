#include "cli/vector_file.h"

#include <cgrt/base.h>
#include <errno.h>
#include <fcntl.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

enum { BUFFER_BYTES = 1 << 20 };

bool vector_file_refuse(vector_file *file, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(file->problem, sizeof file->problem, format, arguments);
    va_end(arguments);
    return false;
}

bool vector_file_read_bytes(vector_file *file, uint64_t offset, size_t count, void *bytes)
{
    for (size_t done = 0; done < count;) {
        ssize_t got =
            pread(file->descriptor, (char *)bytes + done, count - done, (off_t)(offset + done));
        if (got < 0 && errno != EINTR)
            return vector_file_refuse(file, "%s", strerror(errno));
        if (got == 0)
            return vector_file_refuse(file, "truncated: it ends after %" PRIu64 " bytes",
                                      offset + done);
        done += got > 0 ? (size_t)got : 0;
    }
    return true;
}

static uint64_t row_bytes(const vector_file *file)
{
    return file->row_prefix + file->columns * file->type.bytes;
}

static bool check_columns(vector_file *file)
{
    if (file->columns >= 1 && file->columns <= CGRT_MAX_DIM)
        return true;
    return vector_file_refuse(file, "its rows have %" PRIu64 " values, but a vector has 1 to %d",
                              file->columns, CGRT_MAX_DIM);
}

static bool check_size(vector_file *file)
{
    uint64_t held = file->size - file->data_offset;
    if (held / row_bytes(file) < file->rows)
        return vector_file_refuse(file,
                                  "truncated: its header gives %" PRIu64 " x %" PRIu64
                                  " values, but only %" PRIu64 " follow",
                                  file->rows, file->columns, held / file->type.bytes);
    if (held > file->rows * row_bytes(file))
        return vector_file_refuse(file,
                                  "%" PRIu64 " more bytes follow the %" PRIu64 " x %" PRIu64
                                  " values that its header gives",
                                  held - file->rows * row_bytes(file), file->rows, file->columns);
    return true;
}

static bool read_vecs_header(vector_file *file, element_type type)
{
    uint8_t length[4];
    if (!vector_file_read_bytes(file, 0, sizeof length, length))
        return false;
    file->type = type;
    file->row_prefix = sizeof length;
    file->columns = read_unsigned(length, sizeof length, false);
    if (!check_columns(file))
        return false;
    file->rows = file->size / row_bytes(file);
    if (file->size % row_bytes(file))
        return vector_file_refuse(file,
                                  "truncated, or its rows differ in length: %" PRIu64
                                  " bytes are no whole number of rows of %" PRIu64 " values",
                                  file->size, file->columns);
    return true;
}

static bool read_fbin_header(vector_file *file)
{
    uint8_t header[8];
    if (!vector_file_read_bytes(file, 0, sizeof header, header))
        return false;
    file->type = (element_type){'f', 4, false};
    file->data_offset = sizeof header;
    file->rows = read_unsigned(header, 4, false);
    file->columns = read_unsigned(header + 4, 4, false);
    return true;
}

static bool read_header(vector_file *file, const char *extension)
{
    static const char pointer[] = "version https://git-lfs";
    char first[sizeof pointer] = "";
    if (vector_file_read_bytes(file, 0, sizeof first - 1, first) && strcmp(first, pointer) == 0)
        return vector_file_refuse(file,
                                  "it is a Git LFS pointer; fetch the file with git lfs pull");
    if (strcasecmp(extension, ".fvecs") == 0)
        return read_vecs_header(file, (element_type){'f', 4, false});
    if (strcasecmp(extension, ".ivecs") == 0)
        return read_vecs_header(file, (element_type){'i', 4, false});
    if (strcasecmp(extension, ".bvecs") == 0)
        return read_vecs_header(file, (element_type){'u', 1, false});
    if (strcasecmp(extension, ".fbin") == 0)
        return read_fbin_header(file);
    if (strcasecmp(extension, ".npy") == 0)
        return npy_read_header(file);
    uint8_t start[6];
    if (vector_file_read_bytes(file, 0, sizeof start, start) &&
        memcmp(start, NPY_MAGIC, sizeof start) == 0)
        return npy_read_header(file);
    file->is_foreign = true;
    return vector_file_refuse(file, "it is not a .npy, .fvecs, .bvecs, .ivecs or .fbin file");
}

static bool open_regular(vector_file *file, const char *path)
{
    // Without O_NONBLOCK, a pipe or a device could hang here instead of being refused.
    *file = (vector_file){.descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    struct stat status;
    if (file->descriptor < 0 || fstat(file->descriptor, &status) != 0)
        return vector_file_refuse(file, "%s", strerror(errno));
    file->is_folder = S_ISDIR(status.st_mode);
    if (!S_ISREG(status.st_mode))
        return vector_file_refuse(file, "not a regular file");
    file->size = (uint64_t)status.st_size;
    return true;
}

const char *extension_of(const char *path)
{
    const char *dot = strrchr(path, '.');
    return dot ? dot : "";
}

bool vector_file_open(vector_file *file, const char *path)
{
    if (!open_regular(file, path))
        return false;
    if (file->size == 0)
        return vector_file_refuse(file, "the file is empty");
    return read_header(file, extension_of(path)) && check_columns(file) && check_size(file);
}

bool vector_file_open_list(vector_file *file, const char *path)
{
    if (!open_regular(file, path) || !read_header(file, extension_of(path)))
        return false;
    // A list may be longer than any vector, and an empty one has no row to measure.
    if (file->rows == 1 && !file->row_prefix) {
        file->rows = file->columns;
        file->columns = 1;
    }
    return check_columns(file) && check_size(file);
}

void vector_file_close(vector_file *file)
{
    if (file->descriptor >= 0)
        close(file->descriptor);
    file->descriptor = -1;
}

static double half_value(uint64_t bits)
{
    int exponent = (int)(bits >> 10 & 31);
    double fraction = (double)(bits & 1023);
    double magnitude = exponent ? ldexp(fraction + 1024, exponent - 25) : ldexp(fraction, -24);
    if (exponent == 31)
        magnitude = fraction ? NAN : INFINITY;
    return bits >> 15 ? -magnitude : magnitude;
}

static double element_value(const uint8_t *bytes, element_type type)
{
    uint64_t bits = read_unsigned(bytes, type.bytes, type.big_endian);
    if (type.kind != 'f') {
        uint64_t sign = type.kind == 'i' && type.bytes ? (uint64_t)1 << (8 * type.bytes - 1) : 0;
        return bits & sign ? -(double)((~bits & (sign - 1)) + 1) : (double)bits;
    }
    if (type.bytes == 2)
        return half_value(bits);
    uint32_t narrow_bits = (uint32_t)bits;
    float narrow = 0;
    double wide = 0;
    memcpy(&narrow, &narrow_bits, sizeof narrow);
    memcpy(&wide, &bits, sizeof wide);
    return type.bytes == 4 ? narrow : wide;
}

// Whether an integer, which is not 0, has more significant bits than a float.
static bool is_rounded(const uint8_t *bytes, element_type type)
{
    uint64_t bits = read_unsigned(bytes, type.bytes, type.big_endian);
    if (element_value(bytes, type) < 0)
        bits = type.bytes == sizeof bits ? -bits : (uint32_t)-bits;
    return bits >> __builtin_ctzll(bits) >> FLT_MANT_DIG != 0;
}

static bool convert(vector_file *file, const uint8_t *bytes, uint64_t count, float *values,
                    uint64_t step)
{
    element_type type = file->type;
    if (type.kind == 'f' && type.bytes == 4 && step == 1 &&
        type.big_endian == (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__)) {
        memcpy(values, bytes, count * sizeof(float));
        return true;
    }
    for (uint64_t i = 0; i < count; i++) {
        double value = element_value(bytes + i * type.bytes, type);
        if (isfinite(value) && fabs(value) >= 0x1.ffffffp127)
            return vector_file_refuse(
                file, "it holds %g, which is too large for float32; scale the data down", value);
        values[i * step] = (float)value;
        if (type.kind != 'f' && fabs(value) > 0x1p24 && is_rounded(bytes + i * type.bytes, type))
            return vector_file_refuse(file, "it holds the integer %.0f, which float32 would round",
                                      value);
    }
    return true;
}

static bool read_rows(vector_file *file, uint64_t first, uint64_t rows, uint8_t *buffer,
                      float *values)
{
    if (!vector_file_read_bytes(file, file->data_offset + first * row_bytes(file),
                                rows * row_bytes(file), buffer))
        return false;
    for (uint64_t i = 0; i < rows; i++, buffer += row_bytes(file)) {
        uint64_t length =
            file->row_prefix ? read_unsigned(buffer, file->row_prefix, false) : file->columns;
        if (length != file->columns)
            return vector_file_refuse(
                file, "row %" PRIu64 " has %" PRIu64 " values, but row 0 has %" PRIu64, first + i,
                length, file->columns);
        if (!convert(file, buffer + file->row_prefix, length, values + i * length, 1))
            return false;
    }
    return true;
}

static bool read_columns(vector_file *file, uint64_t first, uint64_t rows, uint8_t *buffer,
                         float *values)
{
    for (uint64_t column = 0; column < file->columns; column++)
        if (!vector_file_read_bytes(
                file, file->data_offset + (column * file->rows + first) * file->type.bytes,
                rows * file->type.bytes, buffer) ||
            !convert(file, buffer, rows, values + column, file->columns))
            return false;
    return true;
}

bool vector_file_read(vector_file *file, uint64_t first_row, uint64_t rows, float *values)
{
    // Short pieces of columns keep the rows being filled in cache.
    uint64_t batch = file->column_major ? 2048 : BUFFER_BYTES / row_bytes(file) + 1;
    uint8_t *buffer = calloc(batch, file->column_major ? file->type.bytes : row_bytes(file));
    if (!buffer)
        return vector_file_refuse(file, "out of memory");
    bool good = true;
    for (uint64_t done = 0; good && done < rows; done += batch)
        good = (file->column_major ? read_columns : read_rows)(
            file, first_row + done, rows - done < batch ? rows - done : batch, buffer,
            values + done * file->columns);
    free(buffer);
    return good;
}

static bool convert_number(vector_file *file, const uint8_t *bytes, char kind, uint64_t number,
                           uint64_t *value)
{
    const double real = element_value(bytes, file->type);
    *value = read_unsigned(bytes, file->type.bytes, file->type.big_endian);
    if (kind == 'f')
        memcpy(value, &real, sizeof real);
    else if (real < 0)
        *value = file->type.bytes < sizeof *value ? (uint64_t)(int64_t)real : *value;
    const char *fault = NULL;
    if (isnan(real))
        fault = "is a NaN";
    else if (kind == 'u' && real < 0)
        fault = "is negative";
    else if (kind == 'i' && real >= 0 && *value > INT64_MAX)
        fault = "is past 2^63 - 1";
    return !fault || vector_file_refuse(file, "number %" PRIu64 " %s", number, fault);
}

bool vector_file_read_numbers(vector_file *file, char kind, uint64_t *values)
{
    if (file->type.kind == 'f' && kind != 'f')
        return vector_file_refuse(file, "it holds floats, which lose digits; save it as %sint64",
                                  kind == 'u' ? "u" : "");
    uint64_t size = file->size - file->data_offset;
    uint8_t *bytes = malloc(size + 1);
    bool good = bytes ? vector_file_read_bytes(file, file->data_offset, size, bytes)
                      : vector_file_refuse(file, "out of memory");
    for (uint64_t i = 0; bytes && good && i < file->rows * file->columns; i++) {
        const uint8_t *value =
            bytes + (i / file->columns + 1) * file->row_prefix + i * file->type.bytes;
        good = convert_number(file, value, kind, i, &values[i]);
    }
    free(bytes);
    return good;
}
