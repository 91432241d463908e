// Fusion of a few inputs from weights that have not been folded. Bound by memory up to 16 inputs:
// each weight is read once, where it lies, and meets its share in a register.
//
// A block owns 128 outputs of LEFTS inputs, over one part of the depth, whose inputs it keeps in
// shared memory. Each warp takes a run of that part's rows, and a lane four neighbouring outputs.
#include "cuda/common.cuh"

namespace cgrt
{
namespace
{

constexpr uint32_t WARPS = 4;
constexpr uint32_t THREADS = WARPS * WARP_SIZE;
constexpr uint32_t COLUMNS = WARP_SIZE * 4;
constexpr uint32_t MOST_LEFTS = 16;
constexpr uint32_t IN_FLIGHT = 8;
// The most also bounds the length of a sequential fp32 sum.
constexpr uint32_t LEAST_RUN_ROWS = 16;
constexpr uint32_t MOST_RUN_ROWS = 96;

template <int LEFTS> union Shared {
    // A run's last group of rows may reach past its end.
    float inputs[WARPS * MOST_RUN_ROWS + IN_FLIGHT][LEFTS];
    float4 sums[WARPS][LEFTS][WARP_SIZE];
};

template <int LEFTS, bool VECTOR>
__global__ void __launch_bounds__(THREADS, LEFTS == MOST_LEFTS ? 3 : 4)
    fuse_few(const __grid_constant__ cg_fold fold, const __grid_constant__ cg_product job,
             const cg_tiling tiling, const float kept_share)
{
    __shared__ Shared<LEFTS> shared;
    const uint64_t policy = cache_policy(kept_share);
    wait_for_previous_kernel();
    const auto depth = static_cast<uint32_t>(job.depth);
    const auto outputs = static_cast<uint32_t>(fold.outputs);
    // Neighbouring blocks share weights, so that those come from memory once.
    const uint32_t first_left = blockIdx.x * LEFTS;
    const uint32_t column = blockIdx.y * COLUMNS + lane_id() * 4;
    const uint32_t run_rows = DIV_CEIL(depth, gridDim.z * WARPS);
    const uint32_t part_begin = blockIdx.z * WARPS * run_rows;
    for (uint32_t k = threadIdx.x; k < WARPS * run_rows && part_begin + k < depth; k += THREADS) {
#pragma unroll
        for (uint32_t l = 0; l < LEFTS; l++)
            shared.inputs[k][l] =
                job.left.data[smaller<uint64_t>(first_left + l, job.left.rows - 1) * job.left.ld +
                              part_begin + k];
    }
    __syncthreads();

    float4 sums[LEFTS] = {};
    const uint32_t begin = part_begin + warp_id() * run_rows;
    const uint32_t end = smaller(begin + run_rows, depth);
    for (uint32_t k = begin, expert = cg_expert_at(&fold.run, begin); k < end;) {
        while (fold.run.starts[expert + 1] <= k)
            expert++;
        const uint32_t rows = smaller(smaller(end, fold.run.starts[expert + 1]) - k, IN_FLIGHT);
        const float *first =
            fold.weights +
            cg_padded_position(&fold.run, expert, k, fold.expert_stride) * fold.weight_ld;
        float4 weights[IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < IN_FLIGHT; i++)
            weights[i] =
                stream4<VECTOR>(first + i * fold.weight_ld, column, i < rows ? outputs : 0, policy);
        const float4 share = load4<VECTOR>(fold.shares + expert * fold.outputs, column, outputs);
#pragma unroll
        for (uint32_t i = 0; i < IN_FLIGHT; i++) {
            if (i >= rows)
                break;
            const float4 folded = {weights[i].x * share.x, weights[i].y * share.y,
                                   weights[i].z * share.z, weights[i].w * share.w};
#pragma unroll
            for (uint32_t l = 0; l < LEFTS; l++)
                sums[l] = multiply_add(folded, shared.inputs[k - part_begin + i][l], sums[l]);
        }
        k += rows;
    }

    __syncthreads();
#pragma unroll
    for (uint32_t l = 0; l < LEFTS; l++)
        shared.sums[warp_id()][l][lane_id()] = sums[l];
    __syncthreads();
    const uint64_t ld = tiling.partials ? outputs : job.out_ld;
    float *out = tiling.partials ? tiling.partials + blockIdx.z * job.left.rows * ld : job.out;
    for (uint32_t l = warp_id(); l < LEFTS && first_left + l < job.left.rows; l += WARPS) {
        float4 total = shared.sums[0][l][lane_id()];
#pragma unroll
        for (uint32_t warp = 1; warp < WARPS; warp++)
            total = total + shared.sums[warp][l][lane_id()];
        store4(out + (first_left + l) * ld, column, outputs, is_vectorisable(out, ld, outputs),
               total);
    }
}

template <int LEFTS>
cudaError_t launch_width(cg_launch on, const cg_fold &fold, const cg_product &job, cg_tiling tiling)
{
    const dim3 grid(static_cast<unsigned>(DIV_CEIL(job.left.rows, LEFTS)),
                    static_cast<unsigned>(DIV_CEIL(fold.outputs, COLUMNS)), tiling.parts);
    // What several blocks read must stay until the last of them has.
    const float kept = grid.x > 1 ? 1 : kept_share(*on.gpu, fold.outputs, job.depth);
    if (is_vectorisable(fold.weights, fold.weight_ld, fold.outputs))
        return launch<fuse_few<LEFTS, true>>(on, grid, THREADS, fold, job, tiling, kept);
    return launch<fuse_few<LEFTS, false>>(on, grid, THREADS, fold, job, tiling, kept);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cg_tiling cg_plan_fuse(const cg_gpu *gpu, const cg_product *job)
{
    // More parts than this take longer to add up than they save.
    constexpr uint64_t GOOD_PARTS = 48;
    cg_tiling tiling = {};
    tiling.width = job->left.rows <= 4 ? 4 : job->left.rows <= 8 ? 8 : MOST_LEFTS;
    const uint64_t tiles =
        DIV_CEIL(job->left.rows, tiling.width) * DIV_CEIL(job->right.rows, COLUMNS);
    const uint64_t wave = uint64_t{tiling.width == MOST_LEFTS ? 3U : 4U} * gpu->sm_count;
    const uint64_t wanted =
        smaller(smaller(wave / tiles, GOOD_PARTS), job->depth / (uint64_t{WARPS} * LEAST_RUN_ROWS));
    tiling.parts = static_cast<uint32_t>(
        larger(wanted, DIV_CEIL(job->depth, uint64_t{WARPS} * MOST_RUN_ROWS)));
    return tiling;
}

cudaError_t cg_launch_fuse(cg_launch on, const cg_fold *fold, const cg_product *job,
                           cg_tiling tiling)
{
    if (tiling.width == MOST_LEFTS)
        return launch_width<MOST_LEFTS>(on, *fold, *job, tiling);
    return tiling.width == 8 ? launch_width<8>(on, *fold, *job, tiling)
                             : launch_width<4>(on, *fold, *job, tiling);
}
