// Where a saved index's bytes come from: a file, memory, or a callback.
#ifndef CG_INDEX_FILE_INPUT_H
#define CG_INDEX_FILE_INPUT_H

#include "core/file_place.h"
#include "index/work.h"

#include <cgrt/index_file.h>

#define CG_UNKNOWN_SIZE UINT64_MAX

typedef struct cg_input {
    const cgrt_load_desc *desc;
    // For errors.
    const char *name;
    int descriptor;
    uint64_t size;
    bool has_other_links;
    // How much the callback has given. It cannot go back, so reads go front to back.
    uint64_t position;
    // GPUDirect Storage's hold on the file, or NULL. It is sought at the first upload.
    struct cg_direct_file *direct_file;
    bool tried_direct_file;
    // How the uploads so far travelled.
    cgrt_route route;
} cg_input;

// It is to be closed in any case. The second takes O_RDONLY or O_RDWR, and leaves `descriptor` at
// -1 if there is no file.
cgrt_error *cg_input_open(cg_input *input, const cgrt_load_desc *desc);
cgrt_error *cg_input_open_place(cg_input *input, const cg_file_place *place, int access);
void cg_input_close(cg_input *input);

CG_NONNULL_RESULT cgrt_error *cg_input_damaged(const cg_input *input, const char *how);

// `got` falls short only at the end of the input. For the second, that is an error.
cgrt_error *cg_input_read_some(cg_input *input, uint64_t offset, void *bytes, uint64_t count,
                               uint64_t *got);
cgrt_error *cg_input_read(cg_input *input, uint64_t offset, void *bytes, uint64_t count);

// Reads into device memory, after the work so far, and gives the bytes' checksum. On a GPU, each
// worker reads and sums one piece while its last one crosses the bus.
cgrt_error *cg_input_upload(cg_input *input, cg_index_work *work, uint64_t offset, void *device,
                            uint64_t count, uint32_t *checksum);

#endif
