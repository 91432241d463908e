#include "index/cpu/refine.h"

// `slots` can be read ahead, and `uppers` starts as zeros.
static void bound_by_codes(const cg_batch *batch, const cg_pruned_query *query,
                           const uint32_t *slots, uint32_t count, float *uppers)
{
    const cg_scorer *scorer = &batch->scorer;
    uint32_t carried[CG_BLOCK_ROWS];
    float unused_uppers[CG_BLOCK_ROWS] = {0};
    for (uint32_t p = 0; p < scorer->part_count; p++) {
        const cg_part *part = &scorer->parts[p];
        const cg_row_list rows = {&scorer->view->spaces[part->space], &part->shape, slots, count};
        for (cg_plane rung = CG_HIGH_PLANE; rung <= CG_LOW_PLANE; rung++) {
            const cg_climb climb = {&query->codes[p], batch->weight_shares[p], NAN, carried,
                                    rung == CG_LOW_PLANE ? uppers : unused_uppers};
            cg_code_of(rows.space)->climb(scorer->loops, &rows, rung, &climb);
        }
    }
}

uint64_t cg_refine(const cg_batch *batch, const cg_pruned_query *query, cg_candidate *list,
                   uint64_t count)
{
    const float threshold = cg_threshold_of(query);
    uint64_t left = 0;
    for (uint64_t first = 0; first < count; first += CG_BLOCK_ROWS) {
        const uint32_t rows = (uint32_t)cg_min(count - first, CG_BLOCK_ROWS);
        uint32_t slots[CG_BLOCK_ROWS + CG_LOOK_AHEAD];
        float uppers[CG_BLOCK_ROWS] = {0};
        for (uint64_t i = 0; i < rows + CG_LOOK_AHEAD; i++)
            slots[i] = (uint32_t)list[cg_min(first + i, count - 1)];
        bound_by_codes(batch, query, slots, rows, uppers);
        for (uint32_t i = 0; i < rows; i++) {
            list[left] = cg_candidate_of(uppers[i], slots[i]);
            left += uppers[i] >= threshold;
        }
    }
    return left;
}
