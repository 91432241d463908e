// Filling sets, making masks, and listing the slots that pass a filter. All are bound by latency.
// A warp tests a run of neighbouring slots and lists them in order, so that a scan of the list
// stays contiguous.
#include "index/cuda/block.cuh"
#include "index/cuda/launch.h"
#include "index/cuda/tests.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = 256;
constexpr uint32_t SLOTS_PER_THREAD = 8;
constexpr unsigned MASK_BLOCKS_PER_SM = 2;
// Most filters have one test or two.
constexpr uint32_t KEPT_TESTS = 2;

__global__ void __launch_bounds__(THREADS) insert(const __grid_constant__ cg_fill_set job)
{
    wait_for_previous_kernel();
    const uint64_t number = uint64_t{blockIdx.x} * THREADS + threadIdx.x;
    if (number >= job.count)
        return;
    auto *cells = reinterpret_cast<unsigned long long *>(job.set.cells);
    const uint64_t mask = (uint64_t{1} << job.set.bits) - 1;
    const uint64_t value = job.values[number];
    if (value == UINT64_MAX) {
        cells[mask + 1] = 0;
        return;
    }
    for (uint64_t cell = cg_set_home(job.set.seed, job.set.bits, value);;
         cell = (cell + 1) & mask) {
        const uint64_t held = atomicCAS(&cells[cell], UINT64_MAX, value);
        if (held == UINT64_MAX || held == value)
            return;
    }
}

// Unlike a memset, it overlaps the launches around it.
__global__ void empty_list(uint32_t *count)
{
    wait_for_previous_kernel();
    *count = 0;
}

// A thread's slots, with CG_NO_SLOT for any that is past the end or not live.
struct OwnSlots {
    uint32_t slots[SLOTS_PER_THREAD];

    DEVICE_INLINE OwnSlots(const cg_index_view &view, cg_selection within, uint32_t all_slots,
                           uint32_t tile)
    {
        const uint32_t places = cg_places_in(within, all_slots);
        const uint32_t first =
            (tile * THREADS + warp_id() * WARP_SIZE) * SLOTS_PER_THREAD + lane_id();
#pragma unroll
        for (uint32_t i = 0; i < SLOTS_PER_THREAD; i++) {
            const uint32_t place = first + i * WARP_SIZE;
            const bool counts = place < places && (within.slots || cg_is_live(view.live, place));
            slots[i] = counts ? cg_slot_in(within, place) : CG_NO_SLOT;
        }
    }
};

// One test of each of a word's queries, where those are ranges of one column. The ends of the
// ranges cut the column into steps, in each of which the same queries pass. So a row costs one
// binary search, and not a comparison for each query.
struct Ladder {
    static constexpr uint32_t ENDS = 2 * WARP_SIZE;
    uint64_t ends[ENDS];
    // The queries that pass, with so many ends at or below the value.
    uint32_t passing[ENDS + 1];
    // Before they are sorted, each with the bit of its query.
    uint64_t given_ends[ENDS];
    uint32_t toggles[ENDS];
    uint32_t queries;

    // For a warp, with a lane for each query. `test` is NULL for one that has none to give.
    DEVICE_INLINE void gather(const cg_test *test)
    {
        bool fits = test && !test->of_set && test->band.mask == UINT64_MAX;
        const uint32_t column = fits ? test->column : 0;
        const uint32_t offering = __ballot_sync(FULL_MASK, fits);
        fits &= column == __shfl_sync(FULL_MASK, column, __ffs(offering) - 1);
        const uint64_t end = fits ? test->band.least + test->band.spread + 1 : 0;
        given_ends[lane_id()] = fits ? test->band.least : 0;
        given_ends[WARP_SIZE + lane_id()] = end;
        toggles[lane_id()] = uint32_t{fits} << lane_id();
        toggles[WARP_SIZE + lane_id()] = uint32_t{end != 0} << lane_id();
        const uint32_t fitting = __ballot_sync(FULL_MASK, fits);
        const uint32_t outside = __ballot_sync(FULL_MASK, !fits || test->negated);
        if (lane_id() == 0) {
            queries = fitting;
            passing[0] = outside;
        }
    }

    // For a thread for each end.
    DEVICE_INLINE void place(uint32_t own)
    {
        const uint64_t end = given_ends[own];
        uint32_t rank = 0;
        uint32_t word = passing[0];
#pragma unroll 8
        for (uint32_t i = 0; i < ENDS; i++) {
            const bool before = given_ends[i] < end || (given_ends[i] == end && i < own);
            rank += before;
            word ^= before ? toggles[i] : 0;
        }
        ends[rank] = end;
        passing[rank + 1] = word ^ toggles[own];
    }

    DEVICE_INLINE uint32_t passing_at(uint64_t value) const
    {
        uint32_t step = 0;
#pragma unroll
        for (uint32_t half = ENDS / 2; half; half /= 2)
            step += ends[step + half - 1] <= value ? half : 0;
        return passing[step + (ends[step] <= value)];
    }
};

// The queries of a word go by blockIdx.y. One with a list of the only slots gets its bits later.
__global__ void __launch_bounds__(THREADS, MASK_BLOCKS_PER_SM)
    mask_tested(const __grid_constant__ cg_make_masks job, const uint32_t tiles)
{
    // Every thread would otherwise wait for each test in turn.
    __shared__ cg_test kept[WARP_SIZE][KEPT_TESTS];
    __shared__ cg_own_filter filters[WARP_SIZE];
    __shared__ Ladder ladders[KEPT_TESTS];
    // The queries with no list; and those of them that the ladders do not settle.
    __shared__ uint32_t unlisted;
    __shared__ uint32_t unsettled;
    wait_for_previous_kernel();
    const cg_index_view &view = **job.view;
    const uint32_t first = blockIdx.y * WARP_SIZE;
    if (warp_id() == 0) {
        const bool is_query = first + lane_id() < job.masks.queries;
        const cg_own_filter filter = filters[lane_id()] =
            is_query ? job.filters[first + lane_id()] : cg_own_filter{};
        const uint32_t count = filter.among ? 0 : filter.test_count;
        bool jumps = false;
        uint32_t laddered = 0;
        for (uint32_t t = 0; t < smaller(count, KEPT_TESTS); t++)
            jumps |= (kept[lane_id()][t] = filter.tests[t]).jump != 0;
        for (uint32_t t = 0; t < KEPT_TESTS; t++) {
            ladders[t].gather(t < count && !jumps ? &kept[lane_id()][t] : nullptr);
            laddered += ladders[t].toggles[lane_id()] != 0;
        }
        const uint32_t without_list = __ballot_sync(FULL_MASK, is_query && !filter.among);
        const uint32_t with_more = __ballot_sync(FULL_MASK, laddered < count);
        if (lane_id() == 0) {
            unlisted = without_list;
            unsettled = with_more;
        }
    }
    __syncthreads();
    if (threadIdx.x < KEPT_TESTS * Ladder::ENDS && ladders[threadIdx.x / Ladder::ENDS].queries)
        ladders[threadIdx.x / Ladder::ENDS].place(threadIdx.x % Ladder::ENDS);
    __syncthreads();
#pragma unroll 1
    for (uint32_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const OwnSlots own(view, job.within, job.masks.slots, tile);
        ColumnValues<SLOTS_PER_THREAD> values;
        uint32_t words[SLOTS_PER_THREAD];
#pragma unroll
        for (uint32_t &word : words)
            word = unlisted;
#pragma unroll 1
        for (uint32_t t = 0; t < KEPT_TESTS; t++) {
            if (!ladders[t].queries)
                continue;
            values.load(kept[__ffs(ladders[t].queries) - 1][t], view, own.slots);
#pragma unroll
            for (uint32_t i = 0; i < SLOTS_PER_THREAD; i++)
                words[i] &= ladders[t].passing_at(values.values[i]);
        }
        for (uint32_t queries = unsettled; queries;) {
            const int bit = take_lowest(queries);
            const auto test_at = [&](uint32_t t) -> const cg_test & {
                return t < KEPT_TESTS ? kept[bit][t] : filters[bit].tests[t];
            };
            values.apply(filters[bit].test_count, test_at, view, own.slots, 1U << bit, words);
        }
#pragma unroll
        for (uint32_t i = 0; i < SLOTS_PER_THREAD; i++)
            if (own.slots[i] != CG_NO_SLOT)
                *cg_mask_word(job.masks, first, own.slots[i]) = words[i];
    }
}

// A block owns a query, so that what it excludes comes after what it lists.
__global__ void __launch_bounds__(THREADS, 4) mask_listed(const __grid_constant__ cg_make_masks job)
{
    wait_for_previous_kernel();
    const uint32_t query = blockIdx.x;
    const cg_own_filter filter = job.filters[query];
    const uint32_t bit = 1U << query % 32;
    for (uint32_t i = threadIdx.x; i < filter.among_count; i += THREADS)
        if (cg_passes_tests(&filter, *job.view, filter.among[i]))
            atomicOr(cg_mask_word(job.masks, query, filter.among[i]), bit);
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < filter.excluded_count; i += THREADS)
        atomicAnd(cg_mask_word(job.masks, query, filter.excluded[i]), ~bit);
}

__global__ void __launch_bounds__(THREADS, 4) list_passing(const __grid_constant__ cg_filter job)
{
    __shared__ uint32_t block_count;
    __shared__ uint32_t block_start;
    if (threadIdx.x == 0)
        block_count = 0;
    __syncthreads();
    wait_for_previous_kernel();
    const cg_index_view &view = **job.view;
    const OwnSlots own(view, job.within, job.slots, blockIdx.x);
    uint32_t passes[SLOTS_PER_THREAD];
#pragma unroll
    for (uint32_t i = 0; i < SLOTS_PER_THREAD; i++)
        passes[i] = own.slots[i] != CG_NO_SLOT && !job.masks.words;
    for (uint32_t query = 0; query < job.masks.queries; query += WARP_SIZE)
#pragma unroll
        for (uint32_t i = 0; i < SLOTS_PER_THREAD; i++)
            passes[i] |=
                own.slots[i] != CG_NO_SLOT && *cg_mask_word(job.masks, query, own.slots[i]);
    ColumnValues<SLOTS_PER_THREAD>().apply(job.tests, job.test_count, view, own.slots, passes);

    uint32_t lanes[SLOTS_PER_THREAD];
    uint32_t warp_count = 0;
#pragma unroll
    for (uint32_t i = 0; i < SLOTS_PER_THREAD; i++) {
        lanes[i] = __ballot_sync(FULL_MASK, passes[i]);
        warp_count += __popc(lanes[i]);
    }
    uint32_t place = lane_id() == 0 ? atomicAdd(&block_count, warp_count) : 0;
    __syncthreads();
    if (threadIdx.x == 0)
        block_start = atomicAdd(job.selection.count, block_count);
    __syncthreads();
    place = block_start + __shfl_sync(FULL_MASK, place, 0);
#pragma unroll
    for (uint32_t i = 0; i < SLOTS_PER_THREAD; i++) {
        if (passes[i])
            job.selection.slots[place + __popc(lanes[i] & ((1U << lane_id()) - 1))] = own.slots[i];
        place += __popc(lanes[i]);
    }
}

unsigned blocks_for(cg_selection within, uint32_t slots)
{
    return DIV_CEIL(within.slots ? within.most : slots, THREADS * SLOTS_PER_THREAD);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_fill_set(cg_launch on, const cg_fill_set *job)
{
    const cudaError_t status =
        cudaMemsetAsync(job->set.cells, 0xFF, cg_set_bytes(job->set), on.stream);
    if (status != cudaSuccess || !job->count)
        return status;
    return launch<insert>(on, dim3(static_cast<unsigned>(DIV_CEIL(job->count, THREADS))), THREADS,
                          *job);
}

cudaError_t cg_launch_filter(cg_launch on, const cg_filter *job)
{
    const cudaError_t status = launch<empty_list>(on, dim3(1), 1, job->selection.count);
    if (status != cudaSuccess || !job->slots)
        return status;
    return launch<list_passing>(on, dim3(blocks_for(job->within, job->slots)), THREADS, *job);
}

cudaError_t cg_launch_make_masks(cg_launch on, const cg_make_masks *job)
{
    const unsigned tiles = blocks_for(job->within, job->masks.slots);
    const unsigned words = DIV_CEIL(job->masks.queries, 32);
    const unsigned resident = larger<unsigned>(MASK_BLOCKS_PER_SM * on.gpu->sm_count / words, 1);
    const cudaError_t status =
        launch<mask_tested>(on, dim3(smaller(tiles, resident), words), THREADS, *job, tiles);
    if (status != cudaSuccess || !job->longest_list)
        return status;
    return launch<mask_listed>(on, dim3(job->masks.queries), THREADS, *job);
}
