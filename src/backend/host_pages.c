// Pageable host memory, backed on demand, for both backends.
#include "backend/backend.h"
#include "core/error.h"

#include <errno.h>
#include <sys/mman.h>

enum { UNBACKED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };

static cgrt_error *reserve(cg_backend *backend, uint64_t bytes, uint64_t *address)
{
    (void)backend;
    // Aligned to a page of ours, so that the system can back each with one huge page.
    char *start = mmap(NULL, bytes + CG_PAGE_BYTES, PROT_NONE, UNBACKED, -1, 0);
    if (start == MAP_FAILED) // NOLINT(performance-no-int-to-ptr)
        return cg_error_errno(errno, "reserving %s of addresses", CG_SIZE(bytes));
    uint64_t lead = cg_round_up(cg_address(start), CG_PAGE_BYTES) - cg_address(start);
    if (lead)
        munmap(start, lead);
    munmap(start + lead + bytes, CG_PAGE_BYTES - lead);
    *address = cg_address(start + lead);
    return NULL;
}

static void release(cg_backend *backend, uint64_t address, uint64_t bytes)
{
    (void)backend;
    munmap(cg_pointer(address), bytes);
}

static cgrt_error *map(cg_backend *backend, uint64_t address, uint64_t bytes)
{
    (void)backend;
    if (mprotect(cg_pointer(address), bytes, PROT_READ | PROT_WRITE) != 0)
        return cg_error_errno(errno, "mapping %s of host memory", CG_SIZE(bytes));
    madvise(cg_pointer(address), bytes, MADV_HUGEPAGE);
    return NULL;
}

static void unmap(cg_backend *backend, uint64_t address, uint64_t bytes)
{
    (void)backend;
    madvise(cg_pointer(address), bytes, MADV_DONTNEED);
    mprotect(cg_pointer(address), bytes, PROT_NONE);
}

const cg_page_ops cg_host_pages = {reserve, release, map, unmap};

cgrt_error *cg_host_region_alloc(cg_backend *backend, cgrt_memory_kind kind, uint64_t bytes,
                                 void **region)
{
    (void)kind;
    uint64_t address = 0;
    CG_TRY(reserve(backend, bytes, &address));
    cgrt_error *error = map(backend, address, bytes);
    if (error)
        release(backend, address, bytes);
    else
        *region = cg_pointer(address);
    return error;
}

void cg_host_region_free(cg_backend *backend, cgrt_memory_kind kind, void *region, uint64_t bytes)
{
    (void)kind;
    release(backend, cg_address(region), bytes);
}
