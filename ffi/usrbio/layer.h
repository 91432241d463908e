// What the files of libcgrt-usrbio share.
#ifndef CG_USRBIO_LAYER_H
#define CG_USRBIO_LAYER_H

#include "hf3fs_usrbio.h"

#include <cgrt/cgrt.h>
#include <errno.h>

enum { HOST = -1, MOUNT_POINT_BYTES = 256 };

// Consumes the error, and gives 0 or -errno.
int result_of(cgrt_error *error);

// These give 0 or -errno too.
#define TRY(call)             \
    do {                      \
        int result_ = (call); \
        if (result_)          \
            return result_;   \
    } while (0)

int check_mount_point(const char *mount_point);

// Whether HF3FS_GDR_ENABLED is 1.
int read_device_required(bool *required);

// hf3fs_iovcreate for `device`, which falls back as the settings say.
int create_on_device(struct hf3fs_iov *iov, const char *mount_point, size_t size, size_t block_size,
                     int device);

// The process's context on a device, or on the HOST, which is never destroyed. Fails with -ENODEV
// if the settings forbid devices.
int context_on(int device, cgrt_context **context);

// The same for a new buffer, which goes to the host if the settings let it fall back.
int context_for_request(int device, cgrt_context **context);

typedef struct file_request {
    // NULL if the ring is full, which is the last thing to be reported.
    cgrt_ring *ring;
    cgrt_buffer *buffer;
    uint64_t buffer_offset;
    uint64_t file_offset;
    uint64_t bytes;
    uint64_t user_data;
    bool read;
    bool forbid_holes;
    // An errno that it is to complete with, having moved nothing. Queueing may set it.
    int failure;
} file_request;

// Queues a request on a registered file, named by either of its descriptors, of either sign.
int queue_on_file(int descriptor, file_request *request);

#endif
