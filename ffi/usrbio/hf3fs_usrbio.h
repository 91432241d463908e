/*
 * The user-space I/O interface of the 3FS file system, with its GPU extension, on any POSIX file
 * system. Unless stated, a result is 0 or -errno. A `mount_point` is any existing directory; one
 * of over 255 bytes gives -EINVAL.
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

/** The `f_type` of a real 3FS mount. */
#define HF3FS_SUPER_MAGIC 0x8f3f5fff

typedef void *hf3fs_iov_handle;
typedef void *hf3fs_ior_handle;

/** A buffer. `base` is a device address if hf3fs_iov_mem_type() says so. */
struct hf3fs_iov {
    uint8_t *base;
    hf3fs_iov_handle iovh;
    char id[16];
    char mount_point[256];
    size_t size;
    /** At most `size`. I/O across two blocks completes with -EINVAL. */
    size_t block_size;
    int numa;
};

/** A ring. Its `iov` is unused, and `priority` is kept but changes nothing. */
struct hf3fs_ior {
    struct hf3fs_iov iov;
    hf3fs_ior_handle iorh;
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

enum hf3fs_mem_type { HF3FS_MEM_HOST, HF3FS_MEM_DEVICE, HF3FS_MEM_MANAGED };

/* The names are macros too. C++ converts no number to an enum, so there they stay enumerators. */
#ifdef __cplusplus
#define HF3FS_MEM_HOST HF3FS_MEM_HOST
#define HF3FS_MEM_DEVICE HF3FS_MEM_DEVICE
#define HF3FS_MEM_MANAGED HF3FS_MEM_MANAGED
#else
#define HF3FS_MEM_HOST 0
#define HF3FS_MEM_DEVICE 1
#define HF3FS_MEM_MANAGED 2
#endif

/** A POSIX file shows every write at once, so this changes nothing. */
#define HF3FS_IOR_ALLOW_READ_UNCOMMITTED 1
/** A read that meets a hole of a sparse file gives -ENODATA. */
#define HF3FS_IOR_FORBID_READ_HOLES 2

/**
 * A shareable host buffer with a fresh id, on node `numa` if there is one; a negative `numa` is any
 * node. Only with HF3FS_GDR_ENABLED=1 does it mean device -(numa + 1).
 */
HF3FS_API int hf3fs_iovcreate(struct hf3fs_iov *iov, const char *mount_point, size_t size,
                              size_t block_size, int numa);

/** Another process's buffer, wherever it is, whatever `numa` says. A `size` of 0 takes it all. */
HF3FS_API int hf3fs_iovopen(struct hf3fs_iov *iov, const uint8_t id[16], const char *mount_point,
                            size_t size, size_t block_size, int numa);

/**
 * The caller's memory, of any kind, even a live buffer under its own id. With a NULL `id`, memory
 * that can be shared gets a fresh one. The id of another buffer gives -EEXIST.
 */
HF3FS_API int hf3fs_iovwrap(struct hf3fs_iov *iov, void *base, const uint8_t id[16],
                            const char *mount_point, size_t size, size_t block_size, int numa);

/** On a device; a bad `device_id` gives -ENODEV. With no GPU it falls back to host node 0. */
HF3FS_API int hf3fs_iovcreate_device(struct hf3fs_iov *iov, const char *mount_point, size_t size,
                                     size_t block_size, int device_id);

/** As hf3fs_iovopen(); a bad `device_id` gives -ENODEV, and no GPU -ENOTSUP. */
HF3FS_API int hf3fs_iovopen_device(struct hf3fs_iov *iov, const uint8_t id[16],
                                   const char *mount_point, size_t size, size_t block_size,
                                   int device_id);

/** As hf3fs_iovwrap(); a bad `device_id` gives -ENODEV, and no GPU -ENOTSUP. */
HF3FS_API int hf3fs_iovwrap_device(struct hf3fs_iov *iov, void *base, const uint8_t id[16],
                                   const char *mount_point, size_t size, size_t block_size,
                                   int device_id);

/** Stops new opens and imports. */
HF3FS_API void hf3fs_iovunlink(struct hf3fs_iov *iov);

/** Releases the buffer once its I/O has ended, and clears `iov`. Wrapped memory is not freed. */
HF3FS_API void hf3fs_iovdestroy(struct hf3fs_iov *iov);

/** Whether there is a device that the settings allow. */
HF3FS_API bool hf3fs_gdr_available(void);

/** How many devices there are, or 0 if the settings forbid them. */
HF3FS_API int hf3fs_gdr_device_count(void);

/** An `enum hf3fs_mem_type`; HF3FS_MEM_HOST for NULL. */
#ifdef __cplusplus
HF3FS_API enum hf3fs_mem_type hf3fs_iov_mem_type(const struct hf3fs_iov *iov);
#else
HF3FS_API int hf3fs_iov_mem_type(const struct hf3fs_iov *iov);
#endif

/** The device's ordinal, or -1 for host memory. */
HF3FS_API int hf3fs_iov_device_id(const struct hf3fs_iov *iov);

/** Writes a handle for another process. -ENOTSUP for memory that cannot be shared. */
HF3FS_API int hf3fs_iov_export_handle(const struct hf3fs_iov *iov, hf3fs_gpu_ipc_handle_t *handle);

/** Opens the whole buffer behind a handle. -ENOENT once its maker has unlinked it. */
HF3FS_API int hf3fs_iov_import_handle(struct hf3fs_iov *iov, const hf3fs_gpu_ipc_handle_t *handle,
                                      const char *mount_point);

/**
 * Direction 0 makes the device's writes visible to I/O, by waiting for the device; 1 does the
 * reverse. Always 0 on host memory.
 */
HF3FS_API int hf3fs_iovsync(const struct hf3fs_iov *iov, int direction);

/**
 * A ring of `entries` reads, or writes. An empty `mount_point` gives -EINVAL.
 *
 * `io_depth` > 0: requests start only in batches of exactly that many. 0: each starts at once.
 * < 0: they start when -io_depth are queued, or on hf3fs_submit_ios().
 */
HF3FS_API int hf3fs_iorcreate(struct hf3fs_ior *ior, const char *mount_point, int entries,
                              bool for_read, int io_depth, int numa);

/** The same, with a `priority`. */
HF3FS_API int hf3fs_iorcreate2(struct hf3fs_ior *ior, const char *mount_point, int entries,
                               bool for_read, int io_depth, int priority, int numa);

/**
 * The same. With `io_depth` < 0, a short batch starts within a positive `timeout` in milliseconds,
 * submitted or not. Submitting does not start it sooner. A negative `timeout` is -EINVAL.
 */
HF3FS_API int hf3fs_iorcreate3(struct hf3fs_ior *ior, const char *mount_point, int entries,
                               bool for_read, int io_depth, int priority, int timeout, int numa);

/** The same, with HF3FS_IOR_ flags. Unknown ones are ignored. */
HF3FS_API int hf3fs_iorcreate4(struct hf3fs_ior *ior, const char *mount_point, int entries,
                               bool for_read, int io_depth, int timeout, int numa, uint64_t flags);

/** Starts any writes that are still queued, and waits for the requests that have started. */
HF3FS_API void hf3fs_iordestroy(struct hf3fs_ior *ior);

/** How many requests the ring holds. */
HF3FS_API int hf3fs_io_entries(const struct hf3fs_ior *ior);

/** The bytes that a ring takes for itself. */
HF3FS_API size_t hf3fs_ior_size(int entries);

/**
 * Needed before I/O. Success is 0 or less: a negated duplicate of `fd`, which hf3fs_prep_io() takes
 * as well as `fd`. Failure is a positive errno: EBADF for a pipe or a socket. `flags` is ignored.
 *
 * A number that is registered already gives EINVAL, even if it has been closed and reused.
 */
HF3FS_API int hf3fs_reg_fd(int fd, uint64_t flags);

/** Takes the `fd` that was registered, and closes its duplicate. I/O in flight goes on. */
HF3FS_API void hf3fs_dereg_fd(int fd);

/**
 * Queues one I/O of `len` bytes at `ptr`, on the file abs(fd) at `off`, even with O_APPEND. Returns
 * its index, or the first of these that applies:
 *
 * -EINVAL for the wrong direction, a `len` of 0, a range outside `iov`, or an `fd` past the hard
 * limit on descriptors; -EBADF for an unregistered file; -EACCES for one that is not open for this
 * direction; -EAGAIN if the ring is full.
 */
HF3FS_API int hf3fs_prep_io(const struct hf3fs_ior *ior, const struct hf3fs_iov *iov, bool read,
                            void *ptr, int fd, size_t off, uint64_t len, const void *userdata);

/** Starts what is queued and has not started, as far as the ring's `io_depth` allows. */
HF3FS_API int hf3fs_submit_ios(const struct hf3fs_ior *ior);

/**
 * Waits for `min_results` completions, and writes up to `cqec`. Returns how many it wrote, even on
 * a timeout, which is by CLOCK_REALTIME; NULL has no limit. `min_results` is capped at `cqec`.
 */
HF3FS_API int hf3fs_wait_for_ios(const struct hf3fs_ior *ior, struct hf3fs_cqe *cqes, int cqec,
                                 int min_results, const struct timespec *abs_timeout);

/** The length, plus one, of the mount point above `path`, or -1. It is written if it fits. */
HF3FS_API int hf3fs_extract_mount_point(char *mount_point, int size, const char *path);

/** Whether this is a directory, or a file that a ring can serve. */
HF3FS_API bool hf3fs_is_hf3fs(int fd);

/** Makes `link_name` another name of the file `target`. Returns 0 or a positive errno. */
HF3FS_API int hf3fs_hardlink(const char *target, const char *link_name);

/**
 * Frees `n` ranges [start[i], end[i]) of a file, up to 1000, and keeps its length. Returns 0 or a
 * positive errno: EINVAL, with nothing freed, unless every bound is a multiple of the file's
 * `st_blksize`. `flags` is ignored.
 */
HF3FS_API int hf3fs_punchhole(int fd, int n, const size_t *start, const size_t *end, size_t flags);

#ifdef __cplusplus
}
#endif

#endif
