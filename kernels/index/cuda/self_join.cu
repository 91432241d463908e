// The steps of a self-join around its products: rounding the rows, raising their thresholds, and
// scoring what is left. All are bound by memory, and a warp owns a row.
#include "index/arena.h"
#include "index/cuda/block.cuh"
#include "index/cuda/self_join.cuh"
#include "index/cuda/storage.cuh"

#include <initializer_list>

namespace cgrt::graph
{
namespace
{

constexpr unsigned WARPS = 4;
constexpr unsigned THREADS = WARPS * WARP_SIZE;
constexpr unsigned RESIDENT_BLOCKS = 6;
// A row of a dot product or of L2 counts as this long at least, so that no bound is denormal.
constexpr double LEAST_LENGTH = 1e-15;

// Between two rises of its threshold, a row gains about three candidates for each hit. A list also
// holds the whole of its own block.
constexpr uint32_t capacity_for(uint32_t k)
{
    return larger(BLOCK_ROWS, 8 * k + 96);
}
constexpr size_t MOST_ORDER_BYTES = WARPS * capacity_for(CG_JOIN_MAX_K) * sizeof(uint32_t);

DEVICE_INLINE const void *stored_row(const cg_self_join &job, uint32_t row)
{
    return cg_stored_row(job.rows, &job.shape, job.slots[row]);
}

// Writes a row's halves, and gives how far they are from its values x `factor`.
DEVICE_INLINE float write_halves(const Join &join, uint32_t row, double factor)
{
    const bool exists = row < join.job.count;
    float squares = 0;
    for (uint32_t at = 4 * lane_id(); at < join.chunks * CHUNK_VALUES; at += 4 * WARP_SIZE) {
        const float4 x =
            exists ? stored_values(join.job.shape, stored_row(join.job, row), at) : float4{};
        const float values[] = {x.x, x.y, x.z, x.w};
        __half rounded[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const auto scaled = static_cast<float>(values[i] * factor);
            rounded[i] = __float2half_rn(scaled);
            const float error = scaled - __half2float(rounded[i]);
            squares = fmaf(error, error, squares);
        }
        uint2 words;
        memcpy(&words, rounded, sizeof words);
        const uint32_t in_line = at % CHUNK_VALUES * sizeof(__half) ^ row % 8 * 16;
        *reinterpret_cast<uint2 *>(join.chunk_of(row / BLOCK_ROWS, at / CHUNK_VALUES) +
                                   row % BLOCK_ROWS * CHUNK_LINE_BYTES + in_line) = words;
    }
    return sqrtf(warp_reduce(squares, Sum()));
}

__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    round_rows(const __grid_constant__ Join join)
{
    wait_for_previous_kernel();
    const cg_self_join &job = join.job;
    const uint32_t metric = job.shape.metric;
    float farthest = 0;
    for (uint32_t row = blockIdx.x * WARPS + warp_id(); row < join.blocks * BLOCK_ROWS;
         row += gridDim.x * WARPS) {
        double squares = 0;
        for (uint32_t at = 4 * lane_id(); row < job.count && at < job.shape.ld;
             at += 4 * WARP_SIZE) {
            const float4 x = stored_values(job.shape, stored_row(job, row), at);
            for (const double value : {x.x, x.y, x.z, x.w})
                squares += value * value;
        }
        squares = warp_reduce(squares, Sum());
        const double length = fmax(sqrt(squares), metric == CG_COSINE ? 0 : LEAST_LENGTH);
        farthest = fmaxf(farthest, write_halves(join, row, length ? HALVES_LENGTH / length : 0));
        if (lane_id() != 0)
            continue;
        const double scale = metric == CG_COSINE ? 1 : length * (metric == CG_L2 ? M_SQRT2 : 1);
        const double offset = metric == CG_L2 ? squares * (OFFSET_SLACK - 1.0) : 0;
        join.terms[row] = {row < job.count ? static_cast<float>(scale / HALVES_LENGTH) : NAN,
                           static_cast<float>(offset), job.least_key};
        join.squares[row] = squares;
        join.listed[row] = 0;
    }
    // Floats that are not negative order as their bits do.
    if (lane_id() == 0)
        atomicMax(reinterpret_cast<uint32_t *>(join.rounding),
                  __float_as_uint(farthest / HALVES_LENGTH));
}

// The k-th largest of a warp's `orders`, of which there are k at least.
DEVICE_INLINE float kth_in_warp(const uint32_t *orders, uint32_t count, uint32_t k)
{
    uint32_t found = 0;
    for (uint32_t bit = 1U << 31; bit; bit >>= 1) {
        uint32_t reaching = 0;
        for (uint32_t i = lane_id(); i < count; i += WARP_SIZE)
            reaching += orders[i] >= (found | bit);
        found |= __reduce_add_sync(FULL_MASK, reaching) >= k ? bit : 0;
    }
    return unordered(found);
}

// Drops the candidates that k others surely beat. A row whose list overflowed takes no more.
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    raise_thresholds(const __grid_constant__ Join join)
{
    extern __shared__ uint32_t all_orders[];
    wait_for_previous_kernel();
    const uint32_t row = blockIdx.x * WARPS + warp_id();
    const uint32_t count = row < join.job.count ? join.listed[row] : 0;
    if (count > join.capacity && lane_id() == 0)
        join.terms[row].least_key = INFINITY;
    if (count > join.capacity || count < join.job.k)
        return;
    Candidate *list = join.list_of(row);
    uint32_t *orders = all_orders + warp_id() * join.capacity;
    const Terms own = join.terms[row];
    const float error = join.product_error();
#pragma unroll 4
    for (uint32_t i = lane_id(); i < count; i += WARP_SIZE) {
        const Candidate each = list[i];
        const Terms other = {join.terms[each.row].scale, join.terms[each.row].offset};
        orders[i] = ordered(lower_bound(each.bound, error, own, other));
    }
    const float least_key = fmaxf(own.least_key, kth_in_warp(orders, count, join.job.k));
    uint32_t kept = 0;
    for (uint32_t first = 0; first < count; first += WARP_SIZE) {
        const Candidate each = first + lane_id() < count ? list[first + lane_id()] : Candidate{NAN};
        const uint32_t staying = __ballot_sync(FULL_MASK, each.bound >= least_key);
        __syncwarp();
        if (each.bound >= least_key)
            list[kept + __popc(staying & ((1U << lane_id()) - 1))] = each;
        kept += __popc(staying);
    }
    if (lane_id() == 0) {
        join.terms[row].least_key = least_key;
        join.listed[row] = kept;
    }
}

template <typename Stored>
DEVICE_INLINE float exact_key(const Join &join, uint32_t row, uint32_t other)
{
    constexpr uint32_t UNROLL = 4;
    constexpr uint32_t STEP = 4 * WARP_SIZE;
    const cg_space_shape &shape = join.job.shape;
    const void *asked = stored_row(join.job, row);
    const void *stored = stored_row(join.job, other);
    double sum = 0;
    const auto add = [&](double x, double y) {
        sum = shape.metric == CG_L2 ? fma(y - x, y - x, sum) : fma(x, y, sum);
    };
    for (uint32_t first = 4 * lane_id(); first < shape.ld; first += UNROLL * STEP) {
        typename Stored::Four loaded[UNROLL];
#pragma unroll
        for (uint32_t u = 0; u < UNROLL; u++)
            loaded[u] = load_stored<Stored>(stored, first + u * STEP, shape.ld);
#pragma unroll
        for (uint32_t u = 0; u < UNROLL; u++) {
            const float4 x = Stored::widen(load_stored<Stored>(asked, first + u * STEP, shape.ld));
            const float4 y = Stored::widen(loaded[u]);
            add(x.x, y.x);
            add(x.y, y.y);
            add(x.z, y.z);
            add(x.w, y.w);
        }
    }
    return static_cast<float>(
        cg_key(shape.metric, warp_reduce(sum, Sum()), join.squares[row], join.squares[other]));
}

// A hit's rank is the number of those that beat it. Gives the number of hits.
DEVICE_INLINE uint32_t write_hits(const cg_self_join &job, uint32_t row, const Candidate *scored,
                                  uint32_t count)
{
    uint32_t hits = 0;
    for (uint32_t i = lane_id(); i < count; i += WARP_SIZE) {
        const Candidate own = scored[i];
        uint32_t rank = 0;
        for (const Candidate *other = scored; other < scored + count; other++)
            rank += cg_is_better({other->row, other->bound}, {own.row, own.bound});
        if (rank >= job.k || own.bound < job.least_key)
            continue;
        const uint64_t at = uint64_t{row} * job.k + rank;
        job.results.ids[at] = job.ids[job.slots[own.row]];
        job.results.scores[at] = cg_score_of(own.bound, job.as_distances);
        hits++;
    }
    return __reduce_add_sync(FULL_MASK, hits);
}

__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    score_candidates(const __grid_constant__ Join join, const uint32_t first, const uint32_t end)
{
    wait_for_previous_kernel();
    const cg_self_join &job = join.job;
    unsigned long long joined = 0;
    unsigned long long read = 0;
    for (uint32_t row = first + blockIdx.x * WARPS + warp_id(); row < end;
         row += gridDim.x * WARPS) {
        const uint32_t count = join.listed[row];
        uint64_t hits = CG_NOT_JOINED;
        if (count <= join.capacity) {
            Candidate *list = join.list_of(row);
            for (uint32_t i = lane_id(); i < count + lane_id(); i += WARP_SIZE) {
                const float key =
                    for_each_asking(i < count, i < count ? list[i].row : 0, [&](uint32_t other) {
                        return with_storage(job.shape.storage, [&](auto stored) {
                            return exact_key<decltype(stored)>(join, row, other);
                        });
                    });
                if (i < count)
                    list[i].bound = key;
            }
            __syncwarp();
            hits = write_hits(job, row, list, count);
            joined++;
            read += count;
        }
        if (lane_id() == 0)
            job.results.counts[row] = hits;
    }
    if (lane_id() != 0)
        return;
    atomicAdd(&job.counters->queries[CG_PLAN_PRODUCT], joined);
    atomicAdd(&job.counters->rows[CG_STAGE_SEARCHED], joined * job.count);
    for (int stage = CG_STAGE_KEPT; stage <= CG_STAGE_IN_FLOAT64; stage++)
        atomicAdd(&job.counters->rows[stage], read);
}

// Returns the bytes of scratch, and points the join into the job's.
uint64_t lay_out(Join &join, const cg_self_join &job)
{
    join.job = job;
    join.blocks = DIV_CEIL(job.count, BLOCK_ROWS) | 1;
    join.chunks = DIV_CEIL(job.shape.ld, CHUNK_VALUES);
    join.capacity = capacity_for(job.k);
    const uint64_t rows = uint64_t{join.blocks} * BLOCK_ROWS;
    cg_arena arena = cg_arena_at(job.scratch, sizeof(uint4));
    CG_TAKE(&arena, join.halves, rows * join.chunks * CHUNK_LINE_BYTES);
    CG_TAKE(&arena, join.terms, rows);
    CG_TAKE(&arena, join.candidates, rows * join.capacity);
    CG_TAKE(&arena, join.squares, rows);
    CG_TAKE(&arena, join.listed, rows);
    CG_TAKE(&arena, join.rounding, 1);
    return arena.used;
}

dim3 resident_grid(cg_launch on)
{
    return dim3(on.gpu->sm_count * RESIDENT_BLOCKS);
}

cudaError_t start(cg_launch on, const Join &join)
{
    const cudaError_t status = cudaMemsetAsync(join.rounding, 0, sizeof(float), on.stream);
    return status == cudaSuccess ? launch<round_rows>(on, resident_grid(on), THREADS, join)
                                 : status;
}

// In as many launches as full lists would need.
cudaError_t launch_scoring(cg_launch on, const Join &join)
{
    const cg_self_join &job = join.job;
    const uint64_t far_bytes = job.home == CG_ROWS_ON_DEVICE ? 0 : job.shape.row_bytes;
    const uint64_t step =
        cg_pairs_per_launch(on.gpu, cg_code_length(job.shape.dim), far_bytes) / join.capacity + 1;
    cudaError_t status = cudaSuccess;
    for (uint64_t first = 0; first < job.count && status == cudaSuccess; first += step)
        status = launch<score_candidates>(
            on, resident_grid(on), THREADS, join, static_cast<uint32_t>(first),
            static_cast<uint32_t>(smaller<uint64_t>(first + step, job.count)));
    return status;
}

// A step is short, so that other streams get their turn, yet wide enough to reuse the L2 cache.
uint32_t step_reach(const Join &join)
{
    constexpr uint64_t STEP_PRODUCTS = uint64_t{1} << 39;
    constexpr uint64_t LEAST_REACH = 16;
    const uint64_t products =
        uint64_t{join.blocks} * BLOCK_ROWS * BLOCK_ROWS * join.chunks * CHUNK_VALUES;
    return static_cast<uint32_t>(larger(STEP_PRODUCTS / products, LEAST_REACH));
}

} // namespace
} // namespace cgrt::graph

using namespace cgrt;
using namespace cgrt::graph;

uint64_t cg_self_join_scratch(const cg_self_join *job)
{
    Join join;
    return lay_out(join, *job);
}

cudaError_t cg_launch_self_join_step(cg_launch on, cg_self_join *job)
{
    Join join;
    lay_out(join, *job);
    const uint32_t reach = job->reach;
    const uint32_t whole_reach = join.blocks / 2 + 1;
    const uint32_t settling_reach = smaller(reach ? 4 * job->settled_reach - 1 : 1, whole_reach);
    job->reach = smaller(reach + step_reach(join), settling_reach);
    job->share_done = static_cast<double>(job->reach) / whole_reach;
    cudaError_t status = reach ? cudaSuccess : start(on, join);
    if (status == cudaSuccess)
        status = launch_pairs(on, join, reach, job->reach);
    if (status != cudaSuccess || job->reach < settling_reach)
        return status;
    job->settled_reach = job->reach;
    status = launch_sized<raise_thresholds, MOST_ORDER_BYTES>(
        on, dim3(DIV_CEIL(job->count, WARPS)), THREADS, WARPS * join.capacity * sizeof(uint32_t),
        join);
    if (status != cudaSuccess || job->reach < whole_reach)
        return status;
    return launch_scoring(on, join);
}
