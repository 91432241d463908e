// One contiguous piece of an index's memory. A small area is a block of a shared pool. A large one
// is a range of addresses, which is backed as far as it is needed.
#ifndef CG_INDEX_AREA_H
#define CG_INDEX_AREA_H

#include "backend/call.h"
#include "index/turnstile.h"

// The most that an area takes from a GPU's driver at once.
#define CG_LARGEST_PIECE (128 * CG_MIB)

// What an index holds. Any thread may read it.
typedef struct cg_ledger {
    cgrt_context *context;
    // Whether moving rows to the host would make room on the device.
    bool has_rows_on_device;
    // As last read by the writer.
    uint64_t host_limit;
    _Atomic uint64_t device_bytes;
    _Atomic uint64_t host_bytes;
    _Atomic uint64_t address_bytes;
} cg_ledger;

static inline uint64_t cg_ledger_bytes(const cg_ledger *ledger)
{
    return ledger->device_bytes + ledger->host_bytes;
}

typedef enum cg_site {
    CG_SITE_DEVICE,
    // For rows that a GPU reads from the host. It is pinned as far as the driver allows.
    CG_SITE_BESIDE_DEVICE,
    CG_SITE_HOST,
} cg_site;

typedef struct cg_area {
    cg_ledger *ledger;
    cg_site site;
    char *start;
    // What to free, for a block of the host's.
    void *allocation;
    uint64_t backed;
    // The reserved addresses; 0 for a block.
    uint64_t span;
    // A range on the host that takes the addresses behind it as it grows, instead of reserving
    // them.
    bool is_lonely;
    uint64_t pinned;
    // Where pinning gives memory another address on the device, as under WSL2, pieces would not be
    // neighbours there. The area is then pinned as one piece, at this address, and moves to grow.
    char *alias;
    bool needs_alias;
    // Where each piece of a range ends. A piece is given back whole.
    uint64_t *piece_ends;
    uint64_t piece_count;
    uint64_t piece_room;

    // For its owner: a list, and the first version of the index that showed it.
    struct cg_area *next;
    uint64_t born;
} cg_area;

// The contents are undefined. An area that `grows` gets the addresses to do so, if it is large.
cgrt_error *cg_area_create(cg_ledger *ledger, cg_site site, uint64_t bytes, bool grows,
                           cg_area **area);

// Nothing may be using it. Takes NULL.
void cg_area_destroy(cg_area *area);

// Backs at least `bytes` where it is, or else clears `in_place`. A failure changes nothing.
cgrt_error *cg_area_grow(cg_area *area, uint64_t bytes, bool *in_place);

// Gives back the pieces past `bytes`, and takes their size from `allowance`, until that is spent.
void cg_area_trim(cg_area *area, uint64_t bytes, uint64_t *allowance);

// The same, but only if much is spare, and leaving room to grow.
void cg_area_trim_slack(cg_area *area, uint64_t bytes, uint64_t *allowance);

// Whether these bytes would be better off in a new area, however this one is trimmed.
bool cg_area_is_oversized(const cg_area *area, uint64_t bytes);

// What to ask for when `bytes` have outgrown an area, which may be NULL, so that moves stay rare.
uint64_t cg_area_roomy_size(const cg_area *area, uint64_t bytes);

static inline char *cg_area_device_start(const cg_area *area)
{
    return area->alias ? area->alias : area->start;
}

cg_row_home cg_area_home(const cg_area *area);

// Fills device memory that no stream is using, and returns when it is done.
cgrt_error *cg_area_fill(cg_area *area, const void *host, uint64_t bytes);

// For an array that only the host uses, which may be NULL: makes room for `bytes`, or gives back
// what is spare, and keeps the first `used`. Others may read the array while they hold `lock`.
cgrt_error *cg_host_array_fit(cg_ledger *ledger, cg_area **array, uint64_t bytes, uint64_t used,
                              cg_turnstile *lock);

static inline bool cg_is_gpu(const cgrt_context *context)
{
    return context->backend_kind == CGRT_BACKEND_CUDA;
}

static inline bool cg_device_has_own_memory(const cgrt_context *context)
{
    return !context->backend->shares_host_memory;
}

#endif
