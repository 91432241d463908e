#include "index/cpu/twins.h"

static bool are_equal(const cg_scorer *scorer, uint32_t a, uint32_t b)
{
    for (const cg_part *part = scorer->parts; part < scorer->parts + scorer->part_count; part++) {
        const void *rows = scorer->view->spaces[part->space].rows;
        if (memcmp(cg_stored_row(rows, &part->shape, a), cg_stored_row(rows, &part->shape, b),
                   part->shape.row_bytes) != 0)
            return false;
    }
    return true;
}

// Equal rows have equal terms, so most others are told apart without being read.
uint32_t cg_original_of(const cg_scorer *scorer, cg_twins *twins, uint32_t slot)
{
    if (!twins->ready) {
        memset(twins->by_print, 0xFF, sizeof twins->by_print);
        memset(twins->by_slot, 0xFF, sizeof twins->by_slot);
        twins->ready = true;
    }
    if (twins->by_slot[slot % CG_TWIN_CELLS].slot == slot)
        return twins->by_slot[slot % CG_TWIN_CELLS].original;
    uint32_t print = 0;
    for (uint32_t p = 0; p < scorer->part_count; p++) {
        const cg_codes *codes = &scorer->view->spaces[scorer->parts[p].space].codes;
        const cg_row_terms *terms = (const cg_row_terms *)codes->columns[CG_TERMS_COLUMN] + slot;
        print = (print ^ cg_float_bits(terms->scale)) * 0x9E3779B9U;
        print = (print ^ cg_float_bits(terms->offset) ^ terms->errors) * 0x9E3779B9U;
    }
    const uint32_t cell = (print >> 16) % CG_TWIN_CELLS;
    uint32_t original = twins->by_print[cell].slot;
    if (original == CG_NO_SLOT || twins->by_print[cell].print != print ||
        !are_equal(scorer, original, slot))
        original = slot;
    twins->by_print[cell].print = print;
    twins->by_print[cell].slot = original;
    twins->by_slot[slot % CG_TWIN_CELLS].slot = slot;
    twins->by_slot[slot % CG_TWIN_CELLS].original = original;
    return original;
}
