// How the CPU lays out a code's planes.
//
// A value is stored with 128 added. A block's share of a plane is one cache line, whose byte i
// holds a nibble of value i and, above it, one of value 64 + i. With no axes, each row's lines lie
// together, since a plane is read whole. With axes, a group of rows keeps all its first lines
// together, then all its second ones, and so on, so that a scan of the leading blocks is a stream.
#ifndef CG_KERNELS_INDEX_CPU_PLANES_H
#define CG_KERNELS_INDEX_CPU_PLANES_H

#include "index/view.h"

#define CG_PLANE_BLOCK (CG_CODE_BLOCK / 2)
#define CG_LOW_NIBBLES 0x0F0F0F0FU
#define CG_GROUP_SLOTS 128

typedef struct cg_planes {
    uint8_t *starts[CG_LOW_PLANE + 1];
    uint64_t blocks;
    // The bits of a slot that say which group it is in.
    uint64_t group_bits;
    // From one of a row's lines to the next.
    uint64_t step;
} cg_planes;

static inline cg_planes cg_planes_of(const cg_codes *codes, uint32_t dim)
{
    const uint64_t group = cg_has_axes(codes) ? CG_GROUP_SLOTS : 1;
    return (cg_planes){{codes->columns[CG_HIGH_PLANE], codes->columns[CG_LOW_PLANE]},
                       cg_code_blocks(dim),
                       0 - group,
                       group * CG_PLANE_BLOCK};
}

// Where a row's first line is, in either plane.
static inline uint64_t cg_plane_offset(const cg_planes *planes, uint64_t slot)
{
    return (slot + (slot & planes->group_bits) * (planes->blocks - 1)) * CG_PLANE_BLOCK;
}

// The lines of one code.
typedef struct cg_code_lines {
    uint8_t *high;
    uint8_t *low;
    uint64_t step;
} cg_code_lines;

static inline cg_code_lines cg_lines_of(const cg_planes *planes, uint64_t slot, uint64_t block)
{
    const uint64_t offset = cg_plane_offset(planes, slot) + block * planes->step;
    return (cg_code_lines){planes->starts[CG_HIGH_PLANE] + offset,
                           planes->starts[CG_LOW_PLANE] + offset, planes->step};
}

#endif
