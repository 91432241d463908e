// Reads rows of a .npy, .fvecs, .bvecs, .ivecs or .fbin file as fp32. Nothing in a header is
// trusted before it is checked against the file's size.
#ifndef CG_CLI_VECTOR_FILE_H
#define CG_CLI_VECTOR_FILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NPY_MAGIC "\x93NUMPY"

typedef struct element_type {
    // 'f', 'i' or 'u', as NumPy has it.
    char kind;
    unsigned bytes;
    bool big_endian;
} element_type;

typedef struct vector_file {
    uint64_t rows;
    uint64_t columns;
    // Why the last call failed, without the file's name.
    char problem[256];
    // Opening failed because the file is in none of these formats.
    bool is_foreign;
    bool is_folder;

    int descriptor;
    uint64_t size;
    uint64_t data_offset;
    // In the *vecs formats, each row starts with its length.
    unsigned row_prefix;
    element_type type;
    bool column_major;
} vector_file;

// Close the file whether or not this succeeds.
bool vector_file_open(vector_file *file, const char *path);
bool vector_file_read(vector_file *file, uint64_t first_row, uint64_t rows, float *values);
void vector_file_close(vector_file *file);

// The same for a list of numbers. Each is read as the 8 bytes of a `kind` as in element_type.
bool vector_file_open_list(vector_file *file, const char *path);
bool vector_file_read_numbers(vector_file *file, char kind, uint64_t *values);

// From the last dot on, or "".
const char *extension_of(const char *path);

// For the readers of each format's header.
__attribute__((format(printf, 2, 3))) bool vector_file_refuse(vector_file *file, const char *format,
                                                              ...);
bool vector_file_read_bytes(vector_file *file, uint64_t offset, size_t count, void *bytes);
bool npy_read_header(vector_file *file);

static inline uint64_t read_unsigned(const uint8_t *bytes, unsigned count, bool big_endian)
{
    uint64_t value = 0;
    for (unsigned i = 0; i < count; i++)
        value = value << 8 | bytes[big_endian ? i : count - 1 - i];
    return value;
}

#endif
