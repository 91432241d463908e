// Exact scores of listed rows, and finding which pageable rows a search needs. Bound by the latency
// of scattered rows; a warp owns one row and one query at a time.
#include "index/cuda/block.cuh"
#include "index/cuda/refine.cuh"
#include "index/cuda/row_keys.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned WARPS = 4;
constexpr unsigned THREADS = WARPS * WARP_SIZE;

DEVICE_INLINE bool has_vectors(const Task &task, uint32_t slot)
{
    bool all = slot != CG_NO_SLOT;
#pragma unroll 1
    for (uint32_t i = 0; all && i < task.batch.group_parts; i++)
        all = !task.part(i).part.optional || cg_is_live(task.part(i).view.present, slot);
    return all;
}

__global__ void __launch_bounds__(THREADS, 4)
    score(const __grid_constant__ cg_batch batch, const cg_listed_scores list, const uint64_t first,
          const uint64_t end)
{
    wait_for_previous_kernel();
    const Task task = {batch, blockIdx.z, blockIdx.y};
    const bool is_finite = task.is_finite();
    for (uint64_t place = first + blockIdx.x * WARPS + warp_id(); place < end;
         place += gridDim.x * WARPS) {
        const uint32_t slot = list.slots[task.query * list.slots_ld + place];
        const uint32_t line = task.query * batch.groups + task.group;
        float &result = list.scores[line * list.ld + (list.at_marks ? slot : place)];
        if (__any_sync(FULL_MASK, list.at_marks && isnan(result)))
            continue;
        const float key = summed_key(task, lane_id() == 0 && has_vectors(task, slot), slot,
                                     static_cast<uint32_t>(place));
        const cg_part *alone = list.separately ? &task.part(0).part : nullptr;
        const float written = is_finite ? cg_listed_score(key, alone, batch.as_distances) : NAN;
        if (lane_id() == 0)
            result = list.at_marks ? key : written;
    }
}

__global__ void __launch_bounds__(THREADS)
    clear_marks(const uint32_t slots, float *const keys, uint32_t *const wanted)
{
    wait_for_previous_kernel();
    for (uint32_t slot = blockIdx.x * THREADS + threadIdx.x; slot < slots;
         slot += gridDim.x * THREADS) {
        keys[uint64_t{blockIdx.y} * slots + slot] = NAN;
        if (blockIdx.y == 0 && slot % 32 == 0)
            wanted[slot / 32] = 0;
    }
}

// Each block of a task goes through its share of the list and then of the bitmap, or of every row.
__global__ void __launch_bounds__(THREADS, 4)
    mark_survivors(const __grid_constant__ cg_batch batch, float *const keys,
                   uint32_t *const wanted)
{
    wait_for_previous_kernel();
    const Task task = {batch, 0, blockIdx.y};
    const cg_task &state = task.state();
    const Rows rows(batch, CG_OVER_CODES);
    const bool direct = state.gave_up[CG_OVER_CODES];
    const uint32_t listed = direct ? rows.count : state.candidates[CG_OVER_CODES];
    const uint64_t count =
        uint64_t{listed} + (!direct && state.marked[CG_OVER_CODES] ? batch.table->slots : 0);
    const bool fetches = task.is_finite() && needs_rows(task);
    const uint32_t in_turn = (lane_id() * WARPS + warp_id()) * gridDim.x + blockIdx.x;
    for (uint64_t first = 0; first < count && fetches; first += gridDim.x * THREADS) {
        const auto place = static_cast<uint32_t>(first + in_turn);
        uint32_t slot = CG_NO_SLOT;
        if (place < listed)
            slot = direct ? rows.live_slot(batch, place) : task.candidates()[place].slot;
        else if (first + in_turn < count && cg_is_live(task.marks(), place - listed))
            slot = place - listed;
        bool survives = slot != CG_NO_SLOT && task.wants(slot);
        if (!state.unprunable && batch.runs[CG_OVER_CODES])
            survives = refine(task, survives, slot).upper >= state.least_key;
        if (!survives)
            continue;
        keys[uint64_t{task.query} * batch.table->slots + slot] = 0;
        atomicOr(&wanted[slot / 32], 1U << slot % 32);
    }
}

dim3 grid_for(cg_launch on, const cg_batch &batch, uint64_t most_blocks)
{
    const uint64_t filling = DIV_CEIL(16 * on.gpu->sm_count, batch.queries * batch.groups);
    return {static_cast<unsigned>(larger<uint64_t>(smaller(most_blocks, filling), 1)),
            batch.queries, batch.groups};
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_score(cg_launch on, const cg_batch *batch, const cg_listed_scores *list)
{
    const uint64_t step = cg_pairs_per_launch(on.gpu, batch->row_values, batch->far_row_bytes) /
                              (batch->queries * batch->groups) +
                          1;
    cudaError_t status = cudaSuccess;
    for (uint64_t first = 0; first < list->count && status == cudaSuccess; first += step) {
        const uint64_t count = smaller(list->count - first, step);
        status = launch<score>(on, grid_for(on, *batch, DIV_CEIL(count, WARPS)), THREADS, *batch,
                               *list, first, first + count);
    }
    return status;
}

cudaError_t cg_launch_mark_survivors(cg_launch on, const cg_batch *batch, uint32_t slots,
                                     float *keys, uint32_t *wanted)
{
    const dim3 grid = grid_for(on, *batch, DIV_CEIL(slots, THREADS));
    const cudaError_t status = launch<clear_marks>(on, grid, THREADS, slots, keys, wanted);
    return status == cudaSuccess ? launch<mark_survivors>(on, grid, THREADS, *batch, keys, wanted)
                                 : status;
}
