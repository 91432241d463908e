// An index at one moment, as kernels see it. Nothing that a view shows changes while it is in use.
#ifndef CG_KERNELS_INDEX_VIEW_H
#define CG_KERNELS_INDEX_VIEW_H

#include "index/codes.h"
#include "index/storage.h"

#define CG_MAX_SPACES 32
#define CG_MAX_ATTRIBUTES 32
// A stored vector is padded with zeros to a multiple of this many values.
#define CG_ROW_ALIGNMENT 8
#define CG_NO_ID UINT64_MAX
#define CG_NO_SLOT UINT32_MAX

// The numbers are those of cgrt_metric.
enum { CG_COSINE, CG_DOT, CG_L2 };

// What never changes about a space.
typedef struct cg_space_shape {
    uint32_t dim;
    uint32_t ld;
    uint32_t metric;
    cg_storage storage;
    // From one stored vector to the next.
    uint32_t row_bytes;
} cg_space_shape;

// Where a space's rows are, for the device.
typedef enum cg_row_home { CG_ROWS_ON_DEVICE, CG_ROWS_PINNED, CG_ROWS_PAGEABLE } cg_row_home;

// Where a row's tokens are among the space's vectors.
typedef struct __attribute__((aligned(16))) cg_token_span {
    uint64_t first;
    uint64_t count;
} cg_token_span;

typedef struct cg_space_view {
    // By slot or, in a token space, as its spans say. Aligned to 16 bytes.
    const void *rows;
    const cg_token_span *spans;
    cg_codes codes;
    // Laid out as the view's `live`: the live slots that have a vector in an optional space. The
    // others' rows and codes may hold anything. For any other space, this is `live` itself.
    const uint32_t *present;
} cg_space_view;

// A row's place in every column is its slot. A slot that is not live may hold anything, even NaNs,
// and may be written at any moment.
typedef struct cg_index_view {
    // This view's own address in device memory.
    const struct cg_index_view *self;
    // Every live slot is below this, and every column has memory up to it.
    uint32_t slots;
    uint32_t live_count;
    // Bit slot % 32 of word slot / 32.
    const uint32_t *live;
    const uint64_t *ids;
    // Keys, which compare as unsigned numbers whatever the type.
    const uint64_t *attributes[CG_MAX_ATTRIBUTES];
    cg_space_view spaces[CG_MAX_SPACES];
} cg_index_view;

// A job finds its view through a cell in device memory, so that a captured search can be pointed at
// the latest one. The cell does not change while the job runs.
typedef const cg_index_view *const *cg_view_cell;

CG_INLINE bool cg_is_live(const uint32_t *live, uint32_t slot)
{
    return live[slot / 32] >> slot % 32 & 1;
}

CG_INLINE const void *cg_stored_row(const void *rows, const cg_space_shape *shape, uint64_t number)
{
    return (const char *)rows + number * shape->row_bytes;
}

#endif
