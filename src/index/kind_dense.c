// A dense space: each row has one vector, which lies at its slot, and a code.
#include "index/presence.h"

static cgrt_error *open_dense(cg_space *space)
{
    space->columns[CG_ROWS_COLUMN].slot_bytes = space->shape.row_bytes;
    return cg_space_open_codes(space);
}

static cg_vector_extent extent(const cg_space *space, uint64_t slots)
{
    (void)space;
    return (cg_vector_extent){slots, slots};
}

static cgrt_error *carry(cg_write *write, cg_space *space)
{
    const cg_vectors vectors = cg_space_vectors(space);
    return cg_vectors_copy(write->work, &vectors, write->count, cg_old_places(write),
                           (cg_places){.slots = cg_vector_slots(write, space)});
}

const cg_kind_traits cg_dense_kind = {
    "one vector a row",
    "cgrt_index_get_vectors",
    /* has_offsets */ false,
    /* most_items */ 1,
    /* has_codes */ true,
    /* is_optional */ false,
    open_dense,
    extent,
    carry,
    /* close */ NULL,
    /* fit_slots */ NULL,
    /* take_slot */ NULL,
    /* revive_slot */ NULL,
    /* free_slot */ NULL,
    /* place */ NULL,
    /* list_stragglers */ NULL,
    /* list_obstacles */ NULL,
    /* renew */ NULL,
};
