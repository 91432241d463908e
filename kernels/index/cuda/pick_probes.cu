// For a large k, picks the candidates that are scored first: the 1.2 k or so with the highest
// bounds. Their k-th key is nearly the final one, so the fewest other rows need be read. A block
// owns a task.
#include "index/cuda/block.cuh"
#include "index/cuda/task.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = 512;
constexpr uint32_t HANDS = 6 * THREADS;
static_assert(CG_MOST_PICKED_K <= HANDS);

// Tasks go by blockIdx.x and y. A probe's slot is left as its place in the list.
__global__ void __launch_bounds__(THREADS, 1) pick(const __grid_constant__ cg_batch batch)
{
    __shared__ uint32_t best_of_hand[HANDS];
    __shared__ uint32_t picked;
    for (uint32_t hand = threadIdx.x; hand < HANDS; hand += THREADS)
        best_of_hand[hand] = 0;
    if (threadIdx.x == 0)
        picked = 0;
    wait_for_previous_kernel();
    const Task task = {batch, blockIdx.y, blockIdx.x};
    const uint32_t count = smaller(task.state().candidates[CG_OVER_CODES], task.list_room());
    const uint32_t own_slot = task.own_slot();
    __syncthreads();
    task.for_candidates(threadIdx.x, count, THREADS, [&](cg_candidate row, uint32_t place) {
        uint32_t &best = best_of_hand[place % HANDS];
        best = larger(best, row.slot == own_slot ? 0 : ordered(row.bound));
    });

    // So many hands are likely to hold that many of the best, in a long list. In a short one each
    // may hold only one, and fewer than k probes could not confirm the guess.
    const auto k = static_cast<float>(batch.k);
    const float hands = fmaxf(HANDS * -expm1f(-1.2F * k / HANDS), k);
    const float cutoff =
        fmaxf(kth_largest(HANDS, static_cast<uint32_t>(hands),
                          [&](uint32_t hand) { return unordered(best_of_hand[hand]); }),
              -INFINITY);
    task.for_candidates(threadIdx.x, count, THREADS, [&](cg_candidate row, uint32_t place) {
        if (!(row.bound >= cutoff) || row.slot == own_slot)
            return;
        const uint32_t probe = atomicAdd(&picked, 1);
        if (probe < batch.probes)
            task.probed()[probe] = {NAN, place};
    });
    __syncthreads();
    for (uint32_t probe = picked + threadIdx.x; probe < batch.probes; probe += THREADS)
        task.probed()[probe] = {NAN, UINT32_MAX};
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_pick_probes(cg_launch on, const cg_batch *batch)
{
    return launch<pick>(on, dim3(batch->queries, batch->groups), THREADS, *batch);
}
