#include "memory/direct_file.h"

#include "core/log.h"
#include "core/settings.h"
#include "core/system.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/uio.h>

enum { USE_AUTO, USE_ON, USE_OFF };

struct cg_direct_file {
    const cg_direct_file_ops *ops;
    int descriptor;
    void *file;
    unsigned fork_depth;
    atomic_bool refused;
};

static cgrt_error *read_setting(uint32_t *use)
{
    static const char *const names[] = {"auto", "on", "off", NULL};
    *use = USE_AUTO;
    return cg_setting_choice("CGRT_CUFILE", names, use);
}

cgrt_error *cg_direct_file_check(cgrt_context *context)
{
    const cg_direct_file_ops *ops = cg_ops(context)->memory.direct_files;
    uint32_t use;
    CG_TRY(read_setting(&use));
    if (!ops)
        return cg_error(CGRT_ERROR_UNSUPPORTED, "the context has no GPU");
    if (use == USE_OFF)
        return cg_error(CGRT_ERROR_UNSUPPORTED, "CGRT_CUFILE is off");
    return ops->check_direct(context->backend);
}

static bool gives_up(cgrt_error *error)
{
    if (error)
        cg_log(CGRT_LOG_INFO, "staging a file instead: %s", cgrt_error_get_message(error));
    cgrt_error_destroy(error);
    return error != NULL;
}

cgrt_error *cg_direct_file_open(cgrt_context *context, int descriptor, bool bypass_cache,
                                cg_direct_file **direct_file)
{
    const cg_direct_file_ops *ops = cg_ops(context)->memory.direct_files;
    uint32_t use;
    CG_TRY(read_setting(&use));
    *direct_file = NULL;
    // With no direct path, cuFile would stage the bytes itself, and more slowly than we do.
    if (!ops || use == USE_OFF ||
        (use == USE_AUTO && (!bypass_cache || gives_up(ops->check_direct(context->backend)))))
        return NULL;
    cg_direct_file *made = malloc(sizeof *made);
    if (!made)
        return NULL;
    // A descriptor of its own: cuFile takes each only once, and the direct path needs O_DIRECT.
    *made = (cg_direct_file){.ops = ops,
                             .fork_depth = context->fork_depth,
                             .descriptor =
                                 cg_reopen(descriptor, fcntl(descriptor, F_GETFL) | O_DIRECT)};
    if (made->descriptor < 0)
        made->descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (made->descriptor < 0 || gives_up(ops->open(made->descriptor, &made->file))) {
        cg_close(made->descriptor);
        free(made);
        return NULL;
    }
    *direct_file = made;
    return NULL;
}

void cg_direct_file_close(cg_direct_file *direct_file)
{
    if (!direct_file)
        return;
    // A forked child has no GPU to tell.
    if (direct_file->fork_depth == cg_fork_depth)
        direct_file->ops->close(direct_file->file);
    cg_close(direct_file->descriptor);
    free(direct_file);
}

// Linux answers only a process that owns the file or may write it, and tells others "cached".
static bool is_known_uncached(int descriptor, uint64_t offset)
{
    const off_t start = (off_t)cg_round_down(offset, cg_host_page_bytes());
    void *page = mmap(NULL, 1, PROT_READ, MAP_SHARED, descriptor, start);
    if (page == MAP_FAILED)
        return false;
    unsigned char resident = 0;
    const bool answered = mincore(page, 1, &resident) == 0;
    munmap(page, 1);
    return answered && !(resident & 1);
}

// The read comes last, since a miss starts to fetch the page, and a fast disk makes that a hit.
bool cg_file_seems_cached(int descriptor, uint64_t file_bytes)
{
    const uint64_t middle = file_bytes / 2;
    char byte;
    return !is_known_uncached(descriptor, middle) &&
           preadv2(descriptor, &(struct iovec){&byte, 1}, 1, (off_t)middle, RWF_NOWAIT) >= 0;
}

bool cg_direct_file_is_usable(const cg_direct_file *direct_file)
{
    return direct_file && !direct_file->refused;
}

bool cg_direct_file_move(cg_direct_file *direct_file, void *device, uint64_t bytes, uint64_t offset,
                         bool to_device, uint64_t *moved)
{
    uint64_t done = 0;
    for (uint64_t step = 1; done < bytes && step; done += step) {
        if (!cg_direct_file_is_usable(direct_file))
            return false;
        if (gives_up(direct_file->ops->move(direct_file->file, (char *)device + done, bytes - done,
                                            offset + done, to_device, &step))) {
            direct_file->refused = true;
            return false;
        }
    }
    *moved = done;
    return to_device || done == bytes;
}
