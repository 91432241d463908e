// The rotated code on the CPU. Its loops are in loops_rotated.h and loops_planes.h.
#include "index/cpu/rotated.h"

#include "index/cpu/code.h"
#include "index/cpu/mean.h"

static cg_code_layout layout(const cg_space_shape *shape)
{
    const uint32_t plane = (uint32_t)cg_plane_bytes(shape->dim);
    return (cg_code_layout){
        .slot_bytes = {[CG_HIGH_PLANE] = plane,
                       [CG_LOW_PLANE] = plane,
                       [CG_TERMS_COLUMN] = sizeof(cg_row_terms),
                       [CG_FACTORS_COLUMN] = shape->metric == CG_COSINE ? sizeof(double) : 0},
        .group_slots = 1,
        .codebook_bytes = cg_mean_bytes(shape)};
}

static void encode_row(const cg_index_loops *loops, const cg_rest *rest, const cg_codes *codes,
                       uint64_t slot, cg_measures *measures)
{
    const uint64_t bytes = cg_plane_bytes(rest->ld);
    loops->rotated->encode(rest, CG_CODE_LIMIT, measures,
                           cg_plane_of(codes, CG_HIGH_PLANE, bytes, slot),
                           cg_plane_of(codes, CG_LOW_PLANE, bytes, slot));
}

static void encode_query(const cg_index_loops *loops, const cg_rest *rest, uint32_t limit,
                         cg_measures *measures, int8_t *values, void *scratch)
{
    const uint64_t bytes = cg_plane_bytes(rest->ld);
    uint8_t *high = scratch;
    loops->rotated->encode(rest, limit, measures, high, high + bytes);
    loops->rotated->unpack(high, high + bytes, bytes, 0x80, values);
}

static void climb(const cg_index_loops *loops, const cg_row_list *rows, cg_plane rung,
                  const cg_climb *job)
{
    loops->rotated->climb(rows, rung, job);
}

static void decode_tile(const cg_index_loops *loops, const cg_row_list *rows, uint64_t first,
                        uint64_t depth, cg_tile_rows *tile, cg_next_reads *next)
{
    const cg_codes *codes = &rows->space->codes;
    const uint64_t bytes = cg_plane_bytes(rows->shape->dim);
    next->bytes = 2 * depth;
    for (uint32_t r = 0; r < rows->count; r++) {
        const uint32_t slot = rows->slots[r];
        const uint32_t later = rows->slots[r + loops->tile_rows];
        loops->rotated->unpack(cg_plane_of(codes, CG_HIGH_PLANE, bytes, slot) + 2 * first,
                               cg_plane_of(codes, CG_LOW_PLANE, bytes, slot) + 2 * first, 2 * depth,
                               loops->tile_flip, tile->words[r]);
        for (int plane = CG_HIGH_PLANE; plane <= CG_LOW_PLANE; plane++)
            next->starts[next->count++] = cg_plane_of(codes, plane, bytes, later) + 2 * first;
    }
}

const cg_cpu_code cg_cpu_rotated_code = {layout,       cg_train_mean, encode_row,
                                         encode_query, climb,         decode_tile};
