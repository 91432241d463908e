// Dots of a small batch in one launch, in fp32. Bound by latency and by the L1 cache, through which
// a block's warps share their rows.
//
// A warp owns 8 left rows by 8 right rows, and a lane four columns of each step along them. A block
// has two such tiles down, and six warps for each: side by side, or taking turns along the depth.
#include "cuda/common.cuh"

#include <initializer_list>

namespace cgrt
{
namespace
{

constexpr uint32_t TILE = CG_FEW_ROWS;
constexpr uint32_t TILES_DOWN = 2;
constexpr uint32_t WARPS_ACROSS = 6;
constexpr uint32_t WARPS = TILES_DOWN * WARPS_ACROSS;
constexpr uint32_t STEP = WARP_SIZE * 4;
// A lane ends with so many of its tile's sums.
constexpr uint32_t HALVES = TILE * TILE / WARP_SIZE;

template <bool VECTOR>
__global__ void __launch_bounds__(WARPS *WARP_SIZE, 1)
    small_product(const __grid_constant__ cg_product job, const uint32_t tiles_across)
{
    __shared__ float of_warp[WARPS][HALVES][WARP_SIZE];
    const auto depth = static_cast<uint32_t>(job.depth);
    const uint32_t tiles = TILES_DOWN * tiles_across;
    const uint32_t tile = warp_id() % tiles;
    const uint32_t own_left = (blockIdx.y * TILES_DOWN + tile % TILES_DOWN) * TILE;
    const uint32_t own_right = (blockIdx.x * tiles_across + tile / TILES_DOWN) * TILE;
    // A tile that would pass the last row moves back, and stores only what is its own.
    const uint32_t first_left = smaller<uint32_t>(own_left, job.left.rows - TILE);
    const uint32_t first_right = smaller<uint32_t>(own_right, job.right.rows - TILE);
    const uint32_t end = own_left < job.left.rows && own_right < job.right.rows ? depth : 0;
    wait_for_previous_kernel();

    float sums[HALVES][WARP_SIZE] = {};
#pragma unroll 1
    for (uint32_t at = warp_id() / tiles * STEP + lane_id() * 4; at < end;
         at += WARPS / tiles * STEP) {
        const float *left = job.left.data + opaque(first_left) * job.left.ld + at;
        const float *right = job.right.data + opaque(first_right) * job.right.ld + at;
        float4 lefts[TILE];
        float4 rights[TILE];
#pragma unroll
        for (uint32_t i = 0; i < TILE; i++, left += job.left.ld, right += job.right.ld) {
            lefts[i] = load4<VECTOR>(left, 0, depth - at);
            rights[i] = load4<VECTOR>(right, 0, depth - at);
        }
#pragma unroll
        for (uint32_t i = 0; i < TILE * TILE; i++) {
            float &sum = sums[i / WARP_SIZE][i % WARP_SIZE];
            sum = dot_add(lefts[i / TILE], rights[i % TILE], sum);
        }
    }

#pragma unroll
    for (uint32_t half = 0; half < HALVES; half++)
        of_warp[warp_id()][half][lane_id()] = warp_sum_each(sums[half]);
    __syncthreads();
    for (uint32_t half = 0; half < HALVES && static_cast<uint32_t>(warp_id()) < tiles; half++) {
        float total = 0;
        for (uint32_t warp = tile; warp < WARPS; warp += tiles)
            total += of_warp[warp][half][lane_id()];
        const uint32_t row = first_left + (half * WARP_SIZE + lane_id()) / TILE;
        const uint32_t column = first_right + lane_id() % TILE;
        if (row >= own_left && column >= own_right)
            job.out[row * job.out_ld + column] = total;
    }
}

dim3 grid_for(const cg_product &job, uint32_t tiles_across)
{
    return {DIV_CEIL(static_cast<unsigned>(job.right.rows), tiles_across * TILE),
            DIV_CEIL(static_cast<unsigned>(job.left.rows), TILES_DOWN * TILE)};
}

} // namespace
} // namespace cgrt

using namespace cgrt;

uint32_t cg_plan_small_product(const cg_gpu *gpu, const cg_product *job)
{
    // In rounds of a warp's loop. After more, the tensor cores' two or three launches would be
    // done. That also keeps a lane's sums short.
    constexpr uint64_t MOST_ROUNDS = 7;
    if ((job->kind != CG_DOTS && job->kind != CG_ATTENTION_SCORES) || job->left.rows < TILE ||
        job->right.rows < TILE)
        return 0;
    uint32_t best = 0;
    uint64_t fewest = MOST_ROUNDS + 1;
    for (const uint32_t across : {6, 3, 2, 1}) {
        const dim3 grid = grid_for(*job, across);
        const uint64_t waves = DIV_CEIL(uint64_t{grid.x} * grid.y, gpu->sm_count);
        // Starting a block and adding up its lanes take two more.
        const uint64_t rounds =
            waves * (DIV_CEIL(job->depth, uint64_t{WARPS_ACROSS} / across * STEP) + 2);
        if (rounds < fewest) {
            fewest = rounds;
            best = across;
        }
    }
    return best;
}

cudaError_t cg_launch_small_product(cg_launch on, const cg_product *job, uint32_t tiles_across)
{
    const dim3 grid = grid_for(*job, tiles_across);
    if (is_vectorisable(job->left.data, job->left.ld, job->depth) &&
        is_vectorisable(job->right.data, job->right.ld, job->depth))
        return launch<small_product<true>>(on, grid, WARPS * WARP_SIZE, *job, tiles_across);
    return launch<small_product<false>>(on, grid, WARPS * WARP_SIZE, *job, tiles_across);
}
