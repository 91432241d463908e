// Gives rows their keys, unless a cheaper look shows that they cannot beat a block's best so far.
#ifndef CG_KERNELS_INDEX_CUDA_RATER_CUH
#define CG_KERNELS_INDEX_CUDA_RATER_CUH

#include "index/cuda/best.cuh"
#include "index/cuda/refine.cuh"
#include "index/cuda/row_keys.cuh"

namespace cgrt
{

struct Rater {
    const Task task;
    Best best;
    // What each thread's own rows reached.
    uint32_t read = 0;
    uint32_t in_float64 = 0;
    uint32_t turns_to_skip = 0;

    // A cosine is at most 1, so among rows that all but equal the query, only a lower id can win.
    DEVICE_INLINE bool is_unbeatable(float key) const
    {
        const cg_part &part = task.part(0).part;
        return key >= 1 && task.batch.group_parts == 1 && part.shape.metric == CG_COSINE &&
               part.weight == 1;
    }

    // Each thread brings a slot, or CG_NO_SLOT, and each look leaves fewer for the next.
    DEVICE_INLINE float rate(uint32_t slot, bool refines, bool estimates)
    {
        const float least = best.floor.key;
        bool open = slot != CG_NO_SLOT;
        if (open && is_unbeatable(least))
            open = task.batch.table->ids[slot] < best.floor.id;
        if (refines)
            open = refine(task, open, slot).upper >= least;
        read += open;
        const int rows = __popc(__ballot_sync(FULL_MASK, open));
        if (!rows)
            return NAN;
        if (open)
            prefetch(task.batch.table->ids + slot);
        // Scattered rows wait for memory, and Hopper's float64 is then as quick as an estimate.
        estimates &= !COMPILING_FOR_HOPPER || (rows > 4 && !refines);
        if (turns_to_skip) {
            turns_to_skip--;
        } else if (estimates && least > -INFINITY) {
            const bool beaten = summed_key_at_most(task, open, slot) < least;
            open &= !beaten;
            // Among ties no estimate helps, so then only one turn in eight still tries.
            const bool ties = __popc(__ballot_sync(FULL_MASK, open)) >= 8;
            turns_to_skip = ties && !__any_sync(FULL_MASK, beaten) ? 7 : 0;
        }
        const float key = summed_key(task, open, slot);
        in_float64 += !isnan(key);
        return key;
    }
};

} // namespace cgrt

#endif
