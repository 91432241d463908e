// Sparse spaces: building postings, and scoring by them or by the rows.
//
// Scoring is bound by memory: it reads each posting of the query's terms once. A block owns a tile
// and a query, and keeps the tile's sums in shared memory. A term has a row once, so its postings
// need no atomics, and a barrier between terms fixes the order of each sum. A second launch gives a
// warp to each row that is newer than its tile, or that a narrow filter lists.
#include "index/cuda/block.cuh"
#include "index/cuda/sparse_launch.h"

#include <cub/block/block_scan.cuh>

namespace cgrt::sparse
{
namespace
{

constexpr uint32_t THREADS = 512;
constexpr uint32_t ROW_WARPS = 8;
constexpr uint32_t ROW_THREADS = ROW_WARPS * WARP_SIZE;
// So many steps' postings are on their way while as many are added.
constexpr uint32_t AHEAD = 8;

using Scan = cub::BlockScan<uint32_t, THREADS, cub::BLOCK_SCAN_WARP_SCANS>;

// For a whole warp.
DEVICE_INLINE double row_factor(const cg_term *terms, uint32_t count)
{
    double squares = 0;
    for (uint32_t i = lane_id(); i < count; i += WARP_SIZE)
        squares += static_cast<double>(terms[i].weight) * terms[i].weight;
    return cg_inverse_length(warp_reduce(squares, Sum{}));
}

// Building is a counting sort. Each bucket is counted two starts on, and filled from one start on.
__global__ void __launch_bounds__(THREADS) clear(const __grid_constant__ cg_build_postings job)
{
    wait_for_previous_kernel();
    const cg_posting_tile &tile = job.tiles[blockIdx.y];
    for (uint32_t i = blockIdx.x * THREADS + threadIdx.x; i < tile.buckets + 2;
         i += gridDim.x * THREADS)
        tile.starts[i] = 0;
}

template <bool FILLS>
__global__ void __launch_bounds__(ROW_THREADS) visit(const __grid_constant__ cg_build_postings job)
{
    wait_for_previous_kernel();
    const cg_posting_tile &tile = job.tiles[blockIdx.y];
    const uint32_t row = blockIdx.x * ROW_WARPS + warp_id();
    const uint32_t slot = job.numbers[blockIdx.y] * CG_TILE_SLOTS + row;
    const bool live = slot < job.rows.slots && cg_is_live(job.rows.live, slot);
    const cg_token_span span = live ? job.rows.spans[slot] : cg_token_span{0, 0};
    const cg_term *terms = job.rows.terms + span.first;
    const auto count = static_cast<uint32_t>(span.count);
    for (uint32_t i = lane_id(); i < count; i += WARP_SIZE) {
        const cg_term term = terms[i];
        if (term.weight == 0)
            continue;
        uint32_t *start = tile.starts + (term.term & (tile.buckets - 1));
        const uint32_t place = atomicAdd(start + (FILLS ? 1 : 2), 1);
        if (FILLS)
            cg_store_posting(&job.rows, &tile, place, slot, term);
    }
    if (FILLS || !tile.factors)
        return;
    const double factor = row_factor(terms, count);
    if (lane_id() == 0)
        tile.factors[row] = factor;
}

__global__ void __launch_bounds__(THREADS) add_up(const __grid_constant__ cg_build_postings job)
{
    constexpr uint32_t EACH = CG_TILE_SLOTS / THREADS;
    __shared__ Scan::TempStorage storage;
    wait_for_previous_kernel();
    const cg_posting_tile &tile = job.tiles[blockIdx.x];
    uint32_t before = 0;
    for (uint32_t first = 0; first < tile.buckets; first += CG_TILE_SLOTS) {
        uint32_t *own = tile.starts + 2 + first + threadIdx.x * EACH;
        uint32_t counts[EACH];
        for (uint32_t i = 0; i < EACH; i++)
            counts[i] = own[i];
        uint32_t total = 0;
        Scan(storage).InclusiveSum(counts, counts, total);
        for (uint32_t i = 0; i < EACH; i++)
            own[i] = before + counts[i];
        before += total;
        __syncthreads();
    }
}

// Sixteen threads update their sums at once only if no two rows share a bank of shared memory. So
// one step's postings are put in an order that goes round the banks. For a whole warp.
template <typename Label>
DEVICE_INLINE void deal_by_bank(Label *labels, float *weights, uint32_t count)
{
    constexpr uint32_t BANKS = 16;
    constexpr uint32_t EACH = THREADS / WARP_SIZE;
    __shared__ uint32_t all_totals[ROW_WARPS][BANKS];
    uint32_t *totals = all_totals[warp_id()];
    if (lane_id() < BANKS)
        totals[lane_id()] = 0;
    __syncwarp();
    uint32_t own_labels[EACH] = {};
    float own_weights[EACH] = {};
    uint32_t turns[EACH] = {};
#pragma unroll
    for (uint32_t i = 0; i < EACH; i++)
        if (const uint32_t at = i * WARP_SIZE + lane_id(); at < count) {
            own_labels[i] = labels[at];
            own_weights[i] = weights[at];
        }
#pragma unroll
    for (uint32_t i = 0; i < EACH; i++)
        if (i * WARP_SIZE + lane_id() < count)
            turns[i] = atomicAdd(&totals[own_labels[i] % BANKS], 1);
    __syncwarp();
#pragma unroll
    for (uint32_t i = 0; i < EACH; i++)
        if (i * WARP_SIZE + lane_id() < count) {
            uint32_t place = 0;
            for (uint32_t bank = 0; bank < BANKS; bank++)
                place += smaller(totals[bank], turns[i] + (bank < own_labels[i] % BANKS));
            labels[place] = static_cast<Label>(own_labels[i]);
            weights[place] = own_weights[i];
        }
    __syncwarp();
}

template <typename Label>
__global__ void __launch_bounds__(ROW_THREADS, 2)
    deal(const __grid_constant__ cg_build_postings job)
{
    wait_for_previous_kernel();
    const cg_posting_tile &tile = job.tiles[blockIdx.y];
    // A warp's buckets lie far apart, since common terms may be neighbours.
    const uint32_t stride = tile.buckets / WARP_SIZE;
    for (uint32_t i = blockIdx.x * ROW_WARPS + warp_id(); i < stride; i += gridDim.x * ROW_WARPS) {
        const uint32_t *start = tile.starts + i + lane_id() * stride;
        const uint2 own = {start[0], start[1]};
        for (uint32_t lanes = __ballot_sync(FULL_MASK, own.y - own.x > 2 * WARP_SIZE); lanes;) {
            const int lane = take_lowest(lanes);
            const uint32_t end = __shfl_sync(FULL_MASK, own.y, lane);
            for (uint32_t at = __shfl_sync(FULL_MASK, own.x, lane); at < end; at += THREADS)
                deal_by_bank(static_cast<Label *>(tile.labels) + at, tile.weights + at,
                             smaller(end - at, THREADS));
        }
    }
}

// Up to one posting for each thread, all of one term.
struct __align__(16) Step
{
    double weight;
    uint32_t first;
    // The term's high bits; below them ENDS_TERM, and the number of postings.
    uint32_t word;
};
constexpr uint32_t ENDS_TERM = 2 * THREADS;

struct TileMemory {
    double sums[CG_TILE_SLOTS];
    Step steps[THREADS + AHEAD];
    // For each term, how many steps there are up to its last.
    uint32_t step_ends[THREADS];
    Scan::TempStorage scan;
};

struct Posting {
    uint32_t label;
    float weight;
};

DEVICE_INLINE uint2 bucket_of(const cg_posting_tile &tile, uint32_t term)
{
    const uint32_t *start = tile.starts + (term & (tile.buckets - 1));
    return {__ldg(start), __ldg(start + 1)};
}

DEVICE_INLINE Step find_step(const TileMemory &memory, const cg_posting_tile &tile,
                             const cg_term *asked, uint32_t number)
{
    uint32_t at = 0;
    for (uint32_t half = THREADS / 2; half; half /= 2)
        at += memory.step_ends[at + half - 1] <= number ? half : 0;
    const cg_term term = asked[at];
    const uint2 bucket = bucket_of(tile, term.term);
    const uint32_t first = bucket.x + (number - (at ? memory.step_ends[at - 1] : 0)) * THREADS;
    const uint32_t left = bucket.y - first;
    return {term.weight, first,
            (term.term & ~(CG_TILE_SLOTS - 1)) | (left <= THREADS ? ENDS_TERM | left : THREADS)};
}

// A thread with no posting gets a weight of zero, which no posting has.
template <typename Label>
DEVICE_INLINE void load(Posting (&postings)[AHEAD], const cg_posting_tile &tile, const Step *steps)
{
#pragma unroll
    for (uint32_t i = 0; i < AHEAD; i++) {
        const uint32_t place = steps[i].first + threadIdx.x;
        postings[i] = {0, 0};
        if (threadIdx.x < steps[i].word % ENDS_TERM)
            postings[i] = {__ldg(static_cast<const Label *>(tile.labels) + place),
                           __ldg(tile.weights + place)};
    }
}

template <typename Label>
DEVICE_INLINE void take_steps(TileMemory &memory, const cg_posting_tile &tile, uint32_t count)
{
    Posting next[AHEAD];
    load<Label>(next, tile, memory.steps);
    for (uint32_t first = 0; first < count; first += AHEAD) {
        Posting now[AHEAD];
#pragma unroll
        for (uint32_t i = 0; i < AHEAD; i++)
            now[i] = next[i];
        load<Label>(next, tile, memory.steps + first + AHEAD);
#pragma unroll
        for (uint32_t i = 0; i < AHEAD; i++) {
            const Step step = memory.steps[first + i];
            // Another term of the bucket leaves some high bits set.
            const uint32_t row = now[i].label ^ (step.word & ~(CG_TILE_SLOTS - 1));
            if (now[i].weight != 0 && row < CG_TILE_SLOTS)
                memory.sums[row] += step.weight * now[i].weight;
            if (step.word & ENDS_TERM)
                __syncthreads();
        }
    }
}

// For up to a term a thread.
template <typename Label>
DEVICE_INLINE void add_terms(TileMemory &memory, const cg_posting_tile &tile, const cg_term *asked,
                             uint32_t count)
{
    const uint2 bucket = threadIdx.x < count ? bucket_of(tile, asked[threadIdx.x].term) : uint2{};
    uint32_t end = DIV_CEIL(bucket.y - bucket.x, THREADS);
    uint32_t steps = 0;
    Scan(memory.scan).InclusiveSum(end, end, steps);
    memory.step_ends[threadIdx.x] = end;
    __syncthreads();
    for (uint32_t first = 0; first < steps; first += THREADS) {
        const uint32_t number = first + threadIdx.x;
        memory.steps[threadIdx.x] =
            number < steps ? find_step(memory, tile, asked, number) : Step{};
        __syncthreads();
        take_steps<Label>(memory, tile, smaller(steps - first, THREADS));
        __syncthreads();
    }
}

DEVICE_INLINE bool reads_postings(const cg_score_terms &job, const cg_newer_rows &newer)
{
    return newer.slots && cg_postings_pay(&job, cg_places_in(job.selection, job.rows.slots));
}

// A tile's queries are neighbours in the grid, so they find the postings that they share in L2.
template <typename Label>
__global__ void __launch_bounds__(THREADS, 2)
    score_tiles(const __grid_constant__ cg_score_terms job, const cg_newer_rows newer)
{
    __shared__ TileMemory memory;
    for (uint32_t row = threadIdx.x; row < CG_TILE_SLOTS; row += THREADS)
        memory.sums[row] = CG_EMPTY_SUM;
    if (threadIdx.x < AHEAD)
        memory.steps[THREADS + threadIdx.x] = Step{};
    wait_for_previous_kernel();
    if (!reads_postings(job, newer))
        return;
    const uint32_t number = blockIdx.x % job.query_count;
    const uint32_t first_slot = blockIdx.x / job.query_count * CG_TILE_SLOTS;
    const cg_posting_tile tile = cg_tile_at(job.rows.postings, first_slot / CG_TILE_SLOTS);
    const cg_sparse_query query = cg_sparse_queries(&job)[number];
    for (uint32_t first = 0; tile.buckets && first < query.count; first += THREADS)
        add_terms<Label>(memory, tile, cg_terms_of_query(&job, query) + first, query.count - first);

    // Without a branch between them, these loads are all on their way at once.
    uint32_t newer_rows = 0;
#pragma unroll
    for (uint32_t i = 0; i < CG_TILE_SLOTS / THREADS; i++) {
        const uint32_t slot = smaller(first_slot + i * THREADS + threadIdx.x, job.rows.slots - 1);
        newer_rows |= number == 0 && job.rows.stamps[slot] > tile.version ? 1U << i : 0;
    }
    float *keys = job.keys + uint64_t{number} * job.rows.slots + first_slot;
#pragma unroll
    for (uint32_t i = 0; i < CG_TILE_SLOTS / THREADS; i++) {
        const uint32_t row = i * THREADS + threadIdx.x;
        const double factor = query.factor * (tile.factors ? __ldg(tile.factors + row) : 1);
        if (first_slot + row < job.rows.slots)
            keys[row] = cg_sparse_key(memory.sums[row], factor, job.unmatched_key);
    }
    while (newer_rows) {
        const uint32_t slot = first_slot + take_lowest(newer_rows) * THREADS + threadIdx.x;
        if (slot < job.rows.slots && cg_is_live(job.rows.live, slot))
            newer.slots[atomicAdd(newer.counters, 1)] = slot;
    }
}

// For a whole warp.
DEVICE_INLINE float row_key(const cg_score_terms &job, cg_sparse_query query, uint32_t slot)
{
    constexpr uint32_t EACH = 4;
    const cg_token_span span = job.rows.spans[slot];
    const cg_term *terms = job.rows.terms + span.first;
    const cg_term *asked = cg_terms_of_query(&job, query);
    const auto count = static_cast<uint32_t>(span.count);
    double sum = CG_EMPTY_SUM;
    for (uint32_t first = 0; first < count; first += EACH * WARP_SIZE) {
        cg_term own[EACH];
#pragma unroll
        for (uint32_t i = 0; i < EACH; i++) {
            const uint32_t at = first + i * WARP_SIZE + lane_id();
            own[i] = at < count ? terms[at] : cg_term{};
        }
#pragma unroll
        for (const cg_term &term : own) {
            const float weight = cg_weight_of_term(asked, query.count, term.term);
            uint32_t lanes = __ballot_sync(FULL_MASK, weight != 0 && term.weight != 0);
            const double product = lanes ? static_cast<double>(weight) * term.weight : 0;
            while (lanes)
                sum += __shfl_sync(FULL_MASK, product, take_lowest(lanes));
        }
    }
    const bool scales = job.rows.shape.metric == CG_COSINE && !cg_is_empty_sum(sum);
    return cg_sparse_key(sum, query.factor * (scales ? row_factor(terms, count) : 1),
                         job.unmatched_key);
}

__global__ void __launch_bounds__(ROW_THREADS)
    score_rows(const __grid_constant__ cg_score_terms job, const cg_newer_rows newer)
{
    wait_for_previous_kernel();
    const cg_sparse_query *queries = cg_sparse_queries(&job);
    for (uint32_t i = threadIdx.x; blockIdx.x == 0 && i < job.query_count; i += ROW_THREADS)
        job.faults[i] = cg_status_of_query(queries[i]);
    const bool only_newer = reads_postings(job, newer);
    const uint32_t places =
        only_newer ? *newer.counters : cg_places_in(job.selection, job.rows.slots);
    for (uint64_t pair = blockIdx.x * ROW_WARPS + warp_id();
         pair < uint64_t{places} * job.query_count; pair += gridDim.x * ROW_WARPS) {
        const auto place = static_cast<uint32_t>(pair / job.query_count);
        const uint64_t number = pair % job.query_count;
        const uint32_t slot = only_newer ? newer.slots[place] : cg_scored_slot(&job, place);
        if (slot == CG_NO_SLOT)
            continue;
        const float key = row_key(job, queries[number], slot);
        if (lane_id() == 0)
            job.keys[number * job.rows.slots + slot] = key;
    }
    if (only_newer && places && is_last_block(newer.counters + 1, gridDim.x) && threadIdx.x == 0)
        *newer.counters = 0;
}

} // namespace
} // namespace cgrt::sparse

using namespace cgrt;
using namespace cgrt::sparse;

cudaError_t cg_launch_build_postings(cg_launch on, const cg_build_postings *job)
{
    const dim3 rows(CG_TILE_SLOTS / ROW_WARPS, job->count);
    cudaError_t status =
        launch<clear>(on, dim3(CG_TILE_SLOTS / THREADS, job->count), THREADS, *job);
    status = status ? status : launch<visit<false>>(on, rows, ROW_THREADS, *job);
    status = status ? status : launch<add_up>(on, dim3(job->count), THREADS, *job);
    status = status ? status : launch<visit<true>>(on, rows, ROW_THREADS, *job);
    if (status)
        return status;
    const dim3 buckets(128, job->count);
    return cg_has_short_labels(&job->rows.shape)
               ? launch<deal<uint16_t>>(on, buckets, ROW_THREADS, *job)
               : launch<deal<uint32_t>>(on, buckets, ROW_THREADS, *job);
}

cudaError_t cg_launch_score_terms(cg_launch on, const cg_score_terms *job, cg_newer_rows newer)
{
    cudaError_t status = cudaSuccess;
    if (newer.slots) {
        const dim3 tiles(cg_tiles_for(job->rows.slots) * job->query_count);
        status = cg_has_short_labels(&job->rows.shape)
                     ? launch<score_tiles<uint16_t>>(on, tiles, THREADS, *job, newer)
                     : launch<score_tiles<uint32_t>>(on, tiles, THREADS, *job, newer);
    }
    const uint64_t places = job->selection.slots ? job->selection.most : job->rows.slots;
    const uint64_t filling = uint64_t{4} * on.gpu->sm_count;
    const uint64_t blocks = smaller(places * job->query_count / ROW_WARPS + 1, filling);
    return status ? status : launch<score_rows>(on, dim3(blocks), ROW_THREADS, *job, newer);
}
