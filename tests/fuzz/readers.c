// A libFuzzer target for every file reader. The first byte picks the format.
#include "cli/vector_file.h"
#include "core/checksum.h"
#include "core/file.h"

#include <cgrt/cgrt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INDEX_HEADER_BYTES = 40 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void read_vectors(const char *path)
{
    vector_file file;
    if (vector_file_open(&file, path) && file.rows) {
        float *values = malloc(file.rows * file.columns * sizeof *values);
        vector_file_read(&file, 0, file.rows, values);
        free(values);
    }
    vector_file_close(&file);
}

static void read_index(const char *path)
{
    static cgrt_context *context;
    static cgrt_stream *stream;
    if (!stream && (cgrt_context_create(NULL, &context) ||
                    cgrt_stream_get(context, CGRT_ROLE_GENERAL, &stream)))
        abort();
    cgrt_index *index = NULL;
    cgrt_index_info info;
    cgrt_index_info_init(&info, sizeof info);
    cgrt_error *inspected = cgrt_index_inspect(path, NULL, NULL, &info);
    cgrt_error *loaded = cgrt_index_load(stream, path, NULL, NULL, &index);
    if (inspected && !loaded)
        abort();
    cgrt_error_destroy(inspected);
    cgrt_error_destroy(loaded);
    cgrt_index_destroy(index);
}

static void seal(uint8_t *bytes, size_t size)
{
    uint32_t checksum = cg_crc32(0, bytes, size - sizeof checksum);
    memcpy(bytes + size - sizeof checksum, &checksum, sizeof checksum);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const extensions[] = {"index", "sealed", "npy", "fvecs",
                                             "bvecs", "ivecs",  "fbin"};
    if (size-- < 2)
        return 0;
    size_t format = data[0] % (sizeof extensions / sizeof *extensions);
    uint8_t *bytes = memcpy(malloc(size), data + 1, size);
    // No fuzzer guesses a checksum, so one format has them put right.
    if (format == 1 && size > INDEX_HEADER_BYTES) {
        seal(bytes, INDEX_HEADER_BYTES);
        seal(bytes, size);
    }
    char path[64];
    snprintf(path, sizeof path, "input-%d.%s", (int)getpid(), extensions[format]);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(bytes, size, 1, file) != 1 || fclose(file) != 0)
        abort();
    (format < 2 ? read_index : read_vectors)(path);
    unlink(path);
    free(bytes);
    return 0;
}
