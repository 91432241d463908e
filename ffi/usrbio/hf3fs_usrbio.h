/*
 * The user-space I/O interface of the 3FS file system, with its GPU extension, on any POSIX file
 * system. Unless stated, a result is 0 or -errno. A `mount_point` is any existing directory.
 *
 * The caller allocates the structs. Any threads may share one, but not while it is destroyed.
 */
#ifndef HF3FS_USRBIO_H
#define HF3FS_USRBIO_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define HF3FS_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* Strict C99 has none in <time.h>. */
struct timespec;

/** A buffer. `base` is a device address if hf3fs_iov_mem_type() says so. */
struct hf3fs_iov {
    uint8_t *base;
    void *iovh;
    char id[16];
    char mount_point[256];
    size_t size;
    /** Kept, but I/O may cross blocks. */
    size_t block_size;
    int numa;
};

/** A ring. Its `iov` is unused, and `priority` and `timeout` are kept but change nothing. */
struct hf3fs_ior {
    struct hf3fs_iov iov;
    void *iorh;
    char mount_point[256];
    bool for_read;
    int io_depth;
    int priority;
    int timeout;
    uint64_t flags;
};

struct hf3fs_cqe {
    int32_t index;
    int32_t reserved;
    /** Bytes, or -errno. */
    int64_t result;
    const void *userdata;
};

/** It can be sent to another process as it is. */
typedef struct hf3fs_gpu_ipc_handle {
    uint8_t data[80];
} hf3fs_gpu_ipc_handle_t;

#define HF3FS_MEM_HOST 0
#define HF3FS_MEM_DEVICE 1
#define HF3FS_MEM_MANAGED 2

/** A POSIX file shows every write at once, so this changes nothing. */
#define HF3FS_IOR_ALLOW_READ_UNCOMMITTED 1
/** A read that meets a hole of a sparse file gives -ENODATA. */
#define HF3FS_IOR_FORBID_READ_HOLES 2

/**
 * A shareable buffer with a fresh id. `numa` >= 0: host memory, on that node if there is one.
 * `numa` < 0: device -(numa + 1), else as HF3FS_GDR_ENABLED and HF3FS_GDR_FALLBACK say.
 */
HF3FS_API int hf3fs_iovcreate(struct hf3fs_iov *iov, const char *mount_point, size_t size,
                              size_t block_size, int numa);

/** Another process's buffer, wherever it is, whatever `numa` says. A `size` of 0 takes it all. */
HF3FS_API int hf3fs_iovopen(struct hf3fs_iov *iov, const uint8_t id[16], const char *mount_point,
                            size_t size, size_t block_size, int numa);

/** The caller's memory, of any kind. With a NULL `id`, memory that can be shared gets a fresh one.
 */
HF3FS_API int hf3fs_iovwrap(struct hf3fs_iov *iov, void *base, const uint8_t id[16],
                            const char *mount_point, size_t size, size_t block_size, int numa);

/** Stops new opens and imports. */
HF3FS_API void hf3fs_iovunlink(struct hf3fs_iov *iov);
HF3FS_API void hf3fs_iovdestroy(struct hf3fs_iov *iov);

HF3FS_API bool hf3fs_gdr_available(void);
HF3FS_API int hf3fs_gdr_device_count(void);

/** HF3FS_MEM_HOST, _DEVICE or _MANAGED. */
HF3FS_API int hf3fs_iov_mem_type(const struct hf3fs_iov *iov);

/** -1 for host memory. */
HF3FS_API int hf3fs_iov_device_id(const struct hf3fs_iov *iov);

HF3FS_API int hf3fs_iov_export_handle(const struct hf3fs_iov *iov, hf3fs_gpu_ipc_handle_t *handle);
HF3FS_API int hf3fs_iov_import_handle(struct hf3fs_iov *iov, const hf3fs_gpu_ipc_handle_t *handle,
                                      const char *mount_point);

/** 0 makes the device's writes visible to I/O, by waiting for the device; 1 does the reverse. */
HF3FS_API int hf3fs_iovsync(const struct hf3fs_iov *iov, int direction);

/**
 * `io_depth` > 0: requests start only in batches of exactly that many. 0: each starts at once.
 * < 0: they start when -io_depth are queued, or on hf3fs_submit_ios().
 */
HF3FS_API int hf3fs_iorcreate(struct hf3fs_ior *ior, const char *mount_point, int entries,
                              bool for_read, int io_depth, int numa);
HF3FS_API int hf3fs_iorcreate2(struct hf3fs_ior *ior, const char *mount_point, int entries,
                               bool for_read, int io_depth, int priority, int numa);
HF3FS_API int hf3fs_iorcreate3(struct hf3fs_ior *ior, const char *mount_point, int entries,
                               bool for_read, int io_depth, int priority, int timeout, int numa);
HF3FS_API int hf3fs_iorcreate4(struct hf3fs_ior *ior, const char *mount_point, int entries,
                               bool for_read, int io_depth, int timeout, int numa, uint64_t flags);

/** Waits for the requests that have started. */
HF3FS_API void hf3fs_iordestroy(struct hf3fs_ior *ior);
HF3FS_API int hf3fs_io_entries(const struct hf3fs_ior *ior);

/** The bytes that a ring takes for itself. */
HF3FS_API size_t hf3fs_ior_size(int entries);

/** Needed before I/O. 0 or less is success, and a positive errno is failure. `flags` is ignored. */
HF3FS_API int hf3fs_reg_fd(int fd, uint64_t flags);
HF3FS_API void hf3fs_dereg_fd(int fd);

/** Queues one I/O at `ptr`, inside `iov`. Returns its index, or -EAGAIN if the ring is full. */
HF3FS_API int hf3fs_prep_io(const struct hf3fs_ior *ior, const struct hf3fs_iov *iov, bool read,
                            void *ptr, int fd, size_t off, uint64_t len, const void *userdata);
HF3FS_API int hf3fs_submit_ios(const struct hf3fs_ior *ior);

/** Returns how many completions it wrote. The timeout is by CLOCK_REALTIME; NULL has no limit. */
HF3FS_API int hf3fs_wait_for_ios(const struct hf3fs_ior *ior, struct hf3fs_cqe *cqes, int cqec,
                                 int min_results, const struct timespec *abs_timeout);

/** The length, plus one, of the mount point above `path`, or -1. It is written if it fits. */
HF3FS_API int hf3fs_extract_mount_point(char *mount_point, int size, const char *path);

/** Whether a ring can serve this file. */
HF3FS_API bool hf3fs_is_hf3fs(int fd);

#ifdef __cplusplus
}
#endif

#endif
