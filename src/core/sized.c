#include "core/sized.h"

#include "core/error.h"

#include <string.h>

// A larger size is an uninitialised struct, not a later release's.
enum { LARGEST_STRUCT = 4096 };

void cg_sized_init(const cg_layout *layout, void *theirs, uint64_t size)
{
    if (!theirs)
        return;
    memset(theirs, 0, size);
    if (layout->defaults)
        memcpy(theirs, layout->defaults, cg_min(size, layout->size));
    if (size >= sizeof size)
        memcpy(theirs, &size, sizeof size);
}

static cgrt_error *read_size(const cg_layout *layout, const void *theirs, uint64_t *size)
{
    memcpy(size, theirs, sizeof *size);
    // Any `sizeof` is a multiple of the first field's size, so no field is ever cut in two.
    if (!*size || *size % sizeof *size || *size > LARGEST_STRUCT)
        return cg_invalid("struct_size is %" PRIu64 ", but a %s has %" PRIu64
                          " bytes; prepare it with %s_init",
                          *size, layout->name, layout->size, layout->name);
    return NULL;
}

cgrt_error *cg_sized_read(const cg_layout *layout, const void *theirs, void *ours)
{
    cg_sized_init(layout, ours, layout->size);
    if (!theirs)
        return NULL;
    uint64_t size = 0;
    CG_TRY(read_size(layout, theirs, &size));
    for (uint64_t i = layout->size; i < size; i++)
        if (((const uint8_t *)theirs)[i])
            return cg_invalid("this %s sets fields that cgrt %s does not know; upgrade the library",
                              layout->name, cgrt_version());
    memcpy(ours, theirs, cg_min(size, layout->size));
    return NULL;
}

cgrt_error *cg_sized_write(const cg_layout *layout, const void *ours, void *theirs)
{
    uint64_t size = 0;
    CG_TRY(read_size(layout, theirs, &size));
    memcpy(theirs, ours, cg_min(size, layout->size));
    memcpy(theirs, &size, sizeof size);
    return NULL;
}
