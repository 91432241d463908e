// How the CPU keeps the rotated code: each row's by itself, so that a scan reads only the rows that
// it was asked about, and any list of rows costs the same for each.
//
// A value is stored with 128 added. Each block is cut into a plane of high nibbles and one of low
// nibbles, where byte i holds a nibble of value i and, above it, one of value 64 + i. The coarse
// rung is the high plane, with 8 for each low nibble.
#ifndef CG_KERNELS_INDEX_CPU_ROTATED_H
#define CG_KERNELS_INDEX_CPU_ROTATED_H

#include "index/cpu/loops.h"
#include "index/rotation.h"

#define CG_PLANE_BLOCK (CG_CODE_BLOCK / 2)
#define CG_LOW_NIBBLES 0x0F0F0F0FU

static inline uint64_t cg_plane_bytes(uint32_t dim)
{
    return cg_code_length(dim) / 2;
}

static inline uint8_t *cg_plane_of(const cg_codes *codes, int plane, uint64_t bytes, uint64_t slot)
{
    return (uint8_t *)codes->columns[plane] + slot * bytes;
}

// The code's share of a cg_index_loops table.
typedef struct cg_rotated_loops {
    // Fills in the scale and the errors, and writes both planes. No value exceeds `limit`.
    void (*encode)(const cg_rest *rest, uint32_t limit, cg_measures *measures, uint8_t *high,
                   uint8_t *low);
    // Joins so many bytes of each plane into twice as many values, and flips bits in each.
    void (*unpack)(const uint8_t *high, const uint8_t *low, uint64_t bytes, uint8_t flip,
                   void *values);
    // Each rung reads one more plane.
    void (*climb)(const cg_row_list *rows, cg_plane rung, const cg_climb *climb);
} cg_rotated_loops;

#endif
