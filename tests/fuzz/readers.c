// A libFuzzer target for every file reader. The first byte picks the format.
#include "cli/vector_file.h"
#include "index/file/sections.h"

#include <cgrt/cgrt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

static void must(cgrt_error *error)
{
    if (!error)
        return;
    fprintf(stderr, "%s\n", cgrt_error_get_message(error));
    abort();
}

static bool succeeds(cgrt_error *error)
{
    bool succeeded = !error;
    cgrt_error_destroy(error);
    return succeeded;
}

static bool loads_in_parts(cgrt_stream *stream, const char *path)
{
    enum { PARTS = 2 };
    uint32_t combined = 0;
    for (uint64_t part = 0; part < PARTS; part++) {
        cgrt_index *index = NULL;
        uint32_t residue = 0;
        if (!succeeds(
                cgrt_index_load_part(stream, path, part, PARTS, NULL, NULL, &residue, &index)))
            return false;
        combined ^= residue;
        cgrt_index_destroy(index);
    }
    return combined == 0;
}

static void save_and_reload(cgrt_index *index, cgrt_stream *stream)
{
    static char file[4096];
    const cgrt_save_desc save = {sizeof save, .memory = file, .capacity = sizeof file};
    cgrt_load_desc load = {sizeof load, .memory = file, .parts = 1};
    cgrt_index *again = NULL;
    must(cgrt_index_save_to(index, stream, &save, &load.bytes));
    if (load.bytes <= sizeof file)
        must(cgrt_index_load_from(stream, &load, NULL, &again));
    cgrt_index_destroy(again);
}

// What loads must also pass the lighter checks, and come back from a save.
static void read_index(const char *path)
{
    static cgrt_context *context;
    static cgrt_stream *stream;
    if (!stream) {
        must(cgrt_context_create(NULL, &context));
        must(cgrt_stream_get(context, CGRT_ROLE_GENERAL, &stream));
    }
    cgrt_index *index = NULL;
    cgrt_index_info info;
    cgrt_index_info_init(&info, sizeof info);
    bool inspected = succeeds(cgrt_index_inspect(path, NULL, NULL, &info));
    bool parts_load = loads_in_parts(stream, path);
    if (!succeeds(cgrt_index_load(stream, path, NULL, NULL, &index)))
        return;
    if (!inspected || !parts_load)
        abort();
    save_and_reload(index, stream);
    cgrt_index_destroy(index);
}

static void seal(uint8_t *bytes, size_t size)
{
    uint32_t checksum = cg_crc32(0, bytes, size - sizeof checksum);
    memcpy(bytes + size - sizeof checksum, &checksum, sizeof checksum);
}

static bool is_record(const uint8_t *bytes)
{
    return memcmp(bytes, CG_TAG_RECORD, strlen(CG_TAG_RECORD)) == 0;
}

// Returns where the sections end.
static size_t seal_sections(uint8_t *bytes, size_t size)
{
    cg_section_head head;
    const size_t frame = sizeof head + CG_CHECKSUM_BYTES;
    for (size_t at = sizeof(cg_file_header); size - at >= frame; at += frame + head.length) {
        if (is_record(bytes + at))
            return at;
        memcpy(&head, bytes + at, sizeof head);
        if (head.length > size - at - frame)
            break;
        seal(bytes + at, frame + head.length);
    }
    return size;
}

static void seal_records(uint8_t *bytes, size_t at, size_t size)
{
    cg_input input = {&(cgrt_load_desc){.memory = bytes}, .size = size};
    uint64_t fingerprint = 0;
    must(cg_sections_fingerprint(&input, at, &fingerprint));
    cg_record_head head;
    const size_t frame = sizeof head + CG_CHECKSUM_BYTES;
    for (; size - at >= frame && is_record(bytes + at); at += frame + head.length) {
        memcpy(&head, bytes + at, sizeof head);
        head.previous = fingerprint;
        head.checksum = cg_record_head_checksum(&head);
        memcpy(bytes + at, &head, sizeof head);
        if (head.length > size - at - frame)
            return;
        uint8_t *body = bytes + at + sizeof head;
        seal(body, head.length + CG_CHECKSUM_BYTES);
        fingerprint = cg_fingerprint_after(&head, cg_crc32(0, body, head.length));
    }
}

static void seal_index(uint8_t *bytes, size_t size)
{
    cg_file_header header;
    memcpy(&header, bytes, sizeof header);
    if (header.version > 1)
        header.base_bytes = seal_sections(bytes, size);
    header.checksum = cg_header_checksum(header);
    memcpy(bytes, &header, sizeof header);
    if (header.version > 1)
        seal_records(bytes, header.base_bytes, size);
    else
        seal(bytes, size);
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
    if (format == 1 && size > sizeof(cg_file_header))
        seal_index(bytes, size);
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
