// Before the second round, leaves out needless copies of rows. No bound can tell equal rows apart,
// but ties go to the lower id, so only the first k + 1 of them can be anybody's hits (one may be
// the query itself). Bound by memory: each row that may be a copy is read once, for the whole
// batch.
//
// Equal rows have equal terms, which sort them into classes. One row of a class becomes its model,
// most likely one with many copies. The rows whose bytes are the model's are dealt into k + 1
// hands, and those with an id above the lowest of every hand are left out.
#include "index/cuda/block.cuh"
#include "index/cuda/code.cuh"
#include "index/cuda/task.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = 512;

enum Step { CHOOSE_MODELS, FIND_COPIES, LIST_KEPT };

DEVICE_INLINE uint64_t fingerprint(const cg_batch &batch, uint32_t slot)
{
    uint64_t print = 0;
    for (uint32_t i = 0; i < batch.group_parts; i++) {
        const cg_row_terms terms = row_terms(batch.parts[i], slot);
        print = 3 * print + (uint64_t{cg_float_bits(terms.scale) ^ terms.errors} << 32 |
                             (cg_float_bits(terms.offset) + 3 * terms.lengths));
    }
    return print;
}

DEVICE_INLINE uint32_t class_of(const cg_batch &batch, uint32_t slot)
{
    return static_cast<uint32_t>(cg_set_home(0, 32, fingerprint(batch, slot))) %
           batch.twins.classes;
}

DEVICE_INLINE unsigned long long *low_ids(const cg_batch &batch, uint32_t number)
{
    return batch.twins.low_ids + uint64_t{number} * (batch.k + 1);
}

// For a warp.
DEVICE_INLINE bool are_equal(const cg_part_state &part, uint32_t slot, uint32_t other_slot)
{
    const cg_space_shape &shape = part.part.shape;
    const auto *row = static_cast<const uint4 *>(cg_stored_row(part.view.rows, &shape, slot));
    const auto *other =
        static_cast<const uint4 *>(cg_stored_row(part.view.rows, &shape, other_slot));
    uint32_t differing = 0;
#pragma unroll 4
    for (uint32_t i = lane_id(); i < shape.row_bytes / sizeof(uint4); i += WARP_SIZE) {
        const uint4 a = row[i];
        const uint4 b = other[i];
        differing |= (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
    }
    return !__any_sync(FULL_MASK, differing);
}

DEVICE_INLINE void find_copies(const cg_batch &batch, uint32_t place, uint32_t slot)
{
    const uint32_t number = slot == CG_NO_SLOT ? 0 : class_of(batch, slot);
    const uint32_t model = slot == CG_NO_SLOT ? slot : batch.twins.models[number];
    uint32_t copies = __ballot_sync(FULL_MASK, model != slot && fingerprint(batch, model) ==
                                                                    fingerprint(batch, slot));
    for (uint32_t lanes = copies; lanes;) {
        const int lane = take_lowest(lanes);
        const uint32_t pair[] = {__shfl_sync(FULL_MASK, slot, lane),
                                 __shfl_sync(FULL_MASK, model, lane)};
        for (uint32_t i = 0; i < batch.group_parts; i++)
            if (!are_equal(batch.parts[i], pair[0], pair[1]))
                copies &= ~(1U << lane);
    }
    if (lane_id() == 0)
        batch.twins.copies[place / WARP_SIZE] = copies;
    if (!(copies >> lane_id() & 1))
        return;
    unsigned long long *lowest =
        low_ids(batch, number) + static_cast<uint32_t>(cg_set_home(0, 32, slot)) % (batch.k + 1);
    const unsigned long long id = batch.table->ids[slot];
    if (id < load_fresh(lowest))
        atomicMin(lowest, id);
}

// A class's cutoff takes the place of its first hand's id.
DEVICE_INLINE void find_cutoff(const cg_batch &batch, uint32_t number)
{
    unsigned long long *ids = low_ids(batch, number);
    unsigned long long highest = 0;
    for (uint32_t hand = 0; hand <= batch.k && highest != CG_NO_ID; hand++)
        highest = larger(highest, load_fresh(ids + hand));
    ids[0] = highest;
}

DEVICE_INLINE void list_kept(const cg_batch &batch, uint32_t place, uint32_t slot)
{
    const bool kept =
        slot != CG_NO_SLOT && !(cg_is_live(batch.twins.copies, place) &&
                                batch.table->ids[slot] > *low_ids(batch, class_of(batch, slot)));
    const uint32_t new_place = take_place(&batch.table->thinned_rows, kept);
    if (kept)
        batch.twins.kept[new_place] = slot;
    if (place == 0)
        batch.table->thinned = true;
}

__global__ void __launch_bounds__(THREADS, 2)
    thin(const __grid_constant__ cg_batch batch, const Step step)
{
    wait_for_previous_kernel();
    const Rows rows(batch, CG_OVER_CODES);
    if (!runs_product(batch, 0) || rows.count > batch.twins.most_rows)
        return;
    const uint32_t own = blockIdx.x * THREADS + threadIdx.x;
    const uint32_t threads = gridDim.x * THREADS;
    for (uint32_t i = own; step == CHOOSE_MODELS && i < batch.twins.classes * (batch.k + 1);
         i += threads)
        batch.twins.low_ids[i] = CG_NO_ID;
    for (uint32_t place = own; place - lane_id() < rows.count; place += threads) {
        const uint32_t slot = rows.live_slot(batch, place);
        if (step == FIND_COPIES)
            find_copies(batch, place, slot);
        else if (step == LIST_KEPT)
            list_kept(batch, place, slot);
        else if (slot != CG_NO_SLOT)
            batch.twins.models[class_of(batch, slot)] = slot;
    }
    if (step == FIND_COPIES && is_last_block(&batch.table->thinning_tickets, gridDim.x))
        for (uint32_t number = threadIdx.x; number < batch.twins.classes; number += THREADS)
            find_cutoff(batch, number);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_thin_twins(cg_launch on, const cg_batch *batch)
{
    cudaError_t status = cudaSuccess;
    for (int step = CHOOSE_MODELS; step <= LIST_KEPT && status == cudaSuccess; step++)
        status = launch<thin>(on, dim3(on.gpu->sm_count * (step == FIND_COPIES ? 2 : 1)), THREADS,
                              *batch, static_cast<Step>(step));
    return status;
}
