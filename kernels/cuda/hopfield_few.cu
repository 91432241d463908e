// A Hopfield update for up to 8 queries in one launch. Bound by memory: each pattern is read once.
// A block owns a slice of the patterns and a thread a few columns, so a pattern stays in registers
// from its score to its share of the output while the next ones load. Slices are merged up a
// fixed tree by whichever block reaches a node last, so results repeat and no block ever waits.
#include "cuda/common.cuh"

namespace cgrt
{
namespace
{

constexpr uint32_t MAX_THREADS = 512;
constexpr uint32_t FAN_IN = 12;
// These bound the length of a sequential fp32 sum: a slice is summed in runs of so many groups, and
// has so many rows as long as there are slices to spare.
constexpr uint32_t RUN_GROUPS = 64;
constexpr uint64_t SLICE_ROWS = 2048;
constexpr uint64_t MAX_SLICES = 2048;

// One running state and weighted mean for each slice and query.
struct Partials {
    float4 *rows;
    float2 *states;
    uint32_t row_vectors;
    uint32_t queries;

    __host__ __device__ Partials(const cg_recall &job, const cg_recall_plan &plan)
        : rows(static_cast<float4 *>(plan.partials)),
          row_vectors(static_cast<uint32_t>(DIV_CEIL(job.dim, 4))),
          queries(static_cast<uint32_t>(job.queries.rows))
    {
        states = reinterpret_cast<float2 *>(rows + uint64_t{plan.slices} * queries * row_vectors);
    }

    DEVICE_INLINE float2 *state(uint32_t slice, uint32_t query) const
    {
        return states + slice * queries + query;
    }

    DEVICE_INLINE float4 *row(uint32_t slice, uint32_t query) const
    {
        return rows + uint64_t{slice * queries + query} * row_vectors;
    }
};

DEVICE_INLINE bool arrives_last(unsigned *ticket, uint32_t members)
{
    __syncthreads();
    uint32_t earlier = 0;
    if (threadIdx.x == 0) // wraps to zero for the next launch
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(earlier)
                     : "l"(ticket), "r"(members - 1)
                     : "memory");
    return __syncthreads_or(threadIdx.x == 0 && earlier == members - 1);
}

// Merges `members` partials, `stride` apart, into the first one, or into the output at the root.
DEVICE_INLINE void merge_node(const cg_recall &job, const Partials &partials, uint32_t first,
                              uint32_t members, uint32_t stride, bool root)
{
    const auto dim = static_cast<uint32_t>(job.dim);
    for (uint32_t query = 0; query < partials.queries; query++) {
        const uint32_t lane = lane_id();
        const float2 state = lane < members ? __ldcg(partials.state(first + lane * stride, query))
                                            : float2{CG_NO_PEAK, 0};
        cg_softmax_state merged = {};
        for (uint32_t base = 0; base < partials.row_vectors; base += blockDim.x) {
            const uint32_t vector = base + threadIdx.x;
            float4 rows[FAN_IN] = {};
#pragma unroll
            for (uint32_t i = 0; i < FAN_IN; i++)
                if (i < members && vector < partials.row_vectors)
                    rows[i] = __ldcg(partials.row(first + i * stride, query) + vector);
            merged.peak = warp_reduce(state.x, Max());
            const float sum = state.y * cg_softmax_weight(state.x, merged.peak, job.beta);
            merged.sum = warp_reduce(sum, Sum());
            const float factor = merged.sum == 0 && !root ? 0 : sum * __frcp_rn(merged.sum);
            float4 total = {0, 0, 0, 0};
#pragma unroll
            for (int i = 0; i < static_cast<int>(FAN_IN); i++)
                total = multiply_add(rows[i], __shfl_sync(FULL_MASK, factor, i), total);
            if (root)
                store4(job.out + query * job.out_ld, vector * 4, dim,
                       is_vectorisable(job.out, job.out_ld, dim), total);
            else if (vector < partials.row_vectors)
                partials.row(first, query)[vector] = total;
        }
        if (!root)
            __syncthreads(); // every warp has read the state that is about to be replaced
        if (threadIdx.x == 0 && !root)
            *partials.state(first, query) = {merged.peak, merged.sum};
        else if (threadIdx.x == 0 && job.states)
            job.states[query] = merged;
    }
}

DEVICE_INLINE void merge_tree(const cg_recall &job, const cg_recall_plan &plan,
                              const Partials &partials)
{
    unsigned *tickets = plan.tickets;
    for (uint32_t count = plan.slices, index = plan.first_slice + blockIdx.x, stride = 1;;
         stride *= FAN_IN) {
        const uint32_t node = index / FAN_IN;
        const uint32_t members = smaller(FAN_IN, count - node * FAN_IN);
        if (!arrives_last(tickets + node, members))
            return;
        merge_node(job, partials, node * FAN_IN * stride, members, stride, count <= FAN_IN);
        if (count <= FAN_IN)
            return;
        index = node;
        count = DIV_CEIL(count, FAN_IN);
        tickets += count;
    }
}

// A weighted row is kept halved so often that its weights add up to less than 1. Then it cannot
// overflow, and halving rounds nothing.
DEVICE_INLINE uint32_t halvings_for(float sum)
{
    return (cg_float_bits(fmaxf(sum, 1)) >> 23) - 126;
}

DEVICE_INLINE float half_to_the(uint32_t power)
{
    return cg_float_from_bits((127 - power) << 23);
}

// Lane l of every warp follows query l / ROWS and the group's row l % ROWS, modulo QUERIES ROWS.
template <int QUERIES, int VECTORS, int ROWS, bool VECTOR>
__global__ void __launch_bounds__(MAX_THREADS)
    recall_few(const __grid_constant__ cg_recall job, const __grid_constant__ cg_recall_plan plan,
               const float kept_patterns)
{
    constexpr int PAIRS = QUERIES * ROWS;
    __shared__ float of_warp[2][MAX_THREADS / WARP_SIZE][PAIRS];
    wait_for_previous_kernel();
    const auto dim = static_cast<uint32_t>(job.dim);
    const uint32_t slice = plan.first_slice + blockIdx.x;
    const uint64_t begin = slice * plan.slice_rows;
    const uint64_t end = smaller(begin + plan.slice_rows, job.patterns.rows);
    const uint32_t own_query = lane_id() % PAIRS / ROWS;
    const auto vector_of = [](int v) { return v * blockDim.x + threadIdx.x; };

    const uint64_t policy = cache_policy(kept_patterns);
    float4 next[ROWS][VECTORS];
    const auto load_group = [&](uint64_t first) {
#pragma unroll
        for (int i = 0; i < ROWS * VECTORS; i++)
            next[i / VECTORS][i % VECTORS] = stream4<VECTOR>(
                job.patterns.data + (first + i / VECTORS) * job.patterns.ld,
                vector_of(i % VECTORS) * 4, first + i / VECTORS < end ? dim : 0, policy);
    };
    load_group(begin);
    float4 queries[QUERIES][VECTORS];
#pragma unroll
    for (uint32_t i = 0; i < QUERIES * VECTORS; i++)
        queries[i / VECTORS][i % VECTORS] =
            load4<VECTOR>(job.queries.data + i / VECTORS * job.queries.ld,
                          vector_of(i % VECTORS) * 4, i / VECTORS < job.queries.rows ? dim : 0);

    float4 weighted[QUERIES][VECTORS] = {};
    // Of this run, and of the runs before it.
    cg_softmax_state state = {CG_NO_PEAK, 0};
    cg_softmax_state earlier = state;
    const Partials partials(job, plan);
    const auto end_run = [&](bool first_run, bool last_run) {
        const float kept = cg_softmax_weight(earlier.peak, state.peak, job.beta);
        const float sum = fmaf(earlier.sum, kept, state.sum);
        const uint32_t halved = halvings_for(sum);
        // A slice whose scores are all minus infinity has no weight at all.
        const float to_mean = !last_run ? 1 : sum == 0 ? 0 : __frcp_rn(sum * half_to_the(halved));
        const float old_factor = kept * half_to_the(halved - halvings_for(earlier.sum)) * to_mean;
        const float new_factor = half_to_the(halved - halvings_for(state.sum)) * to_mean;
#pragma unroll
        for (uint32_t i = 0; i < QUERIES * VECTORS; i++) {
            const uint32_t query = i / VECTORS;
            const float old_share = __shfl_sync(FULL_MASK, old_factor, query * ROWS);
            float4 &run = weighted[query][i % VECTORS];
            run = run * __shfl_sync(FULL_MASK, new_factor, query * ROWS);
            if (query < partials.queries && vector_of(i % VECTORS) < partials.row_vectors) {
                float4 &total = partials.row(slice, query)[opaque(vector_of(i % VECTORS))];
                total = first_run ? run : multiply_add(total, old_share, run);
            }
            run = {0, 0, 0, 0};
        }
        earlier = {state.peak, sum};
        state.sum = 0;
    };
    uint32_t groups = 0;
    for (uint64_t first = begin; first < end; first += ROWS) {
        const uint32_t buffer = groups++ % 2;
        float4 rows[ROWS][VECTORS];
        memcpy(rows, next, sizeof rows);
        load_group(first + ROWS);

        float dots[PAIRS] = {};
#pragma unroll
        for (int i = 0; i < PAIRS * VECTORS; i++)
            dots[i % PAIRS] = dot_add(queries[i % PAIRS / ROWS][i / PAIRS],
                                      rows[i % ROWS][i / PAIRS], dots[i % PAIRS]);
        const float warp_dot = warp_sum_each(dots);
        if (lane_id() < PAIRS)
            of_warp[buffer][warp_id()][lane_id()] = warp_dot;
        __syncthreads();
        float score = 0;
#pragma unroll
        for (uint32_t warp = 0; warp < MAX_THREADS / WARP_SIZE; warp++)
            if (warp * WARP_SIZE < blockDim.x)
                score += of_warp[buffer][warp][lane_id() % PAIRS];

        const uint64_t own_row = first + lane_id() % ROWS;
        if (job.raw_scores && threadIdx.x < PAIRS && own_row < end && own_query < job.queries.rows)
            job.raw_scores[own_query * job.raw_ld + own_row] = score;
        const float key = own_row < end ? cg_softmax_key(score, job.beta) : CG_NO_PEAK;
        const float peak = fmaxf(state.peak, warp_reduce<ROWS>(key, Max()));
        float weight = own_row < end ? cg_softmax_weight(key, peak, job.beta) : 0;
        float kept = cg_softmax_weight(state.peak, peak, job.beta);
        const uint32_t halved = halvings_for(state.sum);
        state = {peak, fmaf(state.sum, kept, warp_reduce<ROWS>(weight, Sum()))};
        weight *= half_to_the(halvings_for(state.sum));
        kept *= half_to_the(halvings_for(state.sum) - halved);
#pragma unroll
        for (int i = 0; i < QUERIES * VECTORS; i++) {
            const int query = i / VECTORS;
            float4 group = {0, 0, 0, 0};
#pragma unroll
            for (int r = 0; r < ROWS; r++)
                group = multiply_add(rows[r][i % VECTORS],
                                     __shfl_sync(FULL_MASK, weight, query * ROWS + r), group);
            weighted[query][i % VECTORS] = multiply_add(
                weighted[query][i % VECTORS], __shfl_sync(FULL_MASK, kept, query * ROWS), group);
        }
        if (groups % RUN_GROUPS == 0 || first + ROWS >= end)
            end_run(groups <= RUN_GROUPS, first + ROWS >= end);
    }

    if (threadIdx.x < PAIRS && threadIdx.x % ROWS == 0 && own_query < partials.queries)
        *partials.state(slice, own_query) = {earlier.peak, earlier.sum};
    merge_tree(job, plan, partials);
}

template <int QUERIES, int VECTORS, int ROWS>
cudaError_t launch_shape(cg_launch on, const cg_recall &job, const cg_recall_plan &plan)
{
    const float kept = kept_share(*on.gpu, job.patterns.rows, job.dim);
    const dim3 grid(smaller(plan.slices - plan.first_slice, plan.most_slices));
    if (is_vectorisable(job.queries.data, job.queries.ld, job.dim) &&
        is_vectorisable(job.patterns.data, job.patterns.ld, job.dim))
        return launch<recall_few<QUERIES, VECTORS, ROWS, true>>(on, grid, plan.threads, job, plan,
                                                                kept);
    return launch<recall_few<QUERIES, VECTORS, ROWS, false>>(on, grid, plan.threads, job, plan,
                                                             kept);
}

struct Shape {
    uint64_t queries;
    uint64_t vectors;
    cudaError_t (*launch)(cg_launch, const cg_recall &, const cg_recall_plan &);
};

// What fits in 128 registers a thread.
const Shape *shape_for(const cg_recall &job)
{
    static const Shape shapes[] = {{1, 1, launch_shape<1, 1, 8>}, {4, 1, launch_shape<4, 1, 4>},
                                   {8, 1, launch_shape<8, 1, 2>}, {1, 2, launch_shape<1, 2, 4>},
                                   {4, 2, launch_shape<4, 2, 1>}, {1, 4, launch_shape<1, 4, 1>}};
    for (const Shape &shape : shapes)
        if (job.queries.rows <= shape.queries && job.dim <= shape.vectors * 4 * MAX_THREADS)
            return &shape;
    return nullptr;
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cg_recall_plan cg_plan_recall(const cg_gpu *gpu, const cg_recall *job)
{
    cg_recall_plan plan = {};
    const Shape *shape = shape_for(*job);
    if (!shape)
        return plan;
    plan.threads =
        static_cast<uint32_t>(DIV_CEIL(job->dim, shape->vectors * 4 * WARP_SIZE) * WARP_SIZE);
    // Whole waves of blocks, so that no multiprocessor idles at the end.
    const uint64_t wave = uint64_t{MAX_THREADS / plan.threads} * gpu->sm_count;
    const uint64_t waves =
        smaller(DIV_CEIL(job->patterns.rows, wave * SLICE_ROWS), DIV_CEIL(MAX_SLICES, wave));
    plan.slice_rows = larger<uint64_t>(DIV_CEIL(job->patterns.rows, waves * wave), 8);
    plan.slices = static_cast<uint32_t>(DIV_CEIL(job->patterns.rows, plan.slice_rows));
    const uint64_t wave_bytes = wave * plan.slice_rows * job->dim * sizeof(float);
    plan.most_slices = static_cast<uint32_t>(
        larger<uint64_t>(smaller(CG_LAUNCH_BYTES / wave_bytes, waves), 1) * wave);
    plan.partial_bytes =
        plan.slices * job->queries.rows * (DIV_CEIL(job->dim, 4) * sizeof(float4) + sizeof(float2));
    plan.ticket_bytes = plan.slices * sizeof(unsigned);
    return plan;
}

cudaError_t cg_launch_recall(cg_launch on, const cg_recall *job, const cg_recall_plan *plan)
{
    cudaError_t status = cudaSuccess;
    for (cg_recall_plan part = *plan; status == cudaSuccess && part.first_slice < part.slices;
         part.first_slice += part.most_slices)
        status = shape_for(*job)->launch(on, *job, part);
    return status;
}
