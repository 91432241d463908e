// Structs that start with their size, so that callers built against any release fit.
#ifndef CG_CORE_SIZED_H
#define CG_CORE_SIZED_H

#include <cgrt/base.h>

typedef struct cg_layout {
    const char *name;
    uint64_t size;
    const void *defaults; // NULL for zeros
} cg_layout;

void cg_sized_init(const cg_layout *layout, void *theirs, uint64_t size);

// Fields that the caller's struct lacks get their defaults, as do all if it is NULL.
cgrt_error *cg_sized_read(const cg_layout *layout, const void *theirs, void *ours);

// Writes as much as the caller's struct holds, and keeps its size.
cgrt_error *cg_sized_write(const cg_layout *layout, const void *ours, void *theirs);

#endif
