// Finding the slots that hold a space's vectors: each in turn, or a sample of them.
#ifndef CG_INDEX_SAMPLE_H
#define CG_INDEX_SAMPLE_H

#include "index/space.h"

// The items of a write's list, or else the table's slots.
typedef struct cg_slot_source {
    const cg_slots *table;
    const uint32_t *list;
    uint64_t items;
    // How many of them are vectors.
    uint64_t vectors;
} cg_slot_source;

// CG_NO_SLOT for a slot of the table that is not live, or has no vector in the space.
static inline uint32_t cg_slot_from(const cg_space *space, const cg_slot_source *source,
                                    uint64_t item)
{
    if (source->list)
        return source->list[item];
    const bool has_vector =
        source->table && cg_slot_is_live(source->table, item) &&
        (!space->is_optional || cg_slot_has_vector(source->table, (uint32_t)item, space->number));
    return has_vector ? (uint32_t)item : CG_NO_SLOT;
}

// Up to `most` different slots, from all over the source and in its order. Returns their number.
uint64_t cg_draw_sample(const cg_space *space, const cg_slot_source *source, uint64_t most,
                        uint32_t *sample);

// Afterwards any stretch of a sample is a sample too. The order is the same every time.
void cg_shuffle_sample(uint64_t count, uint32_t *sample);

#endif
