// The scan of the codes on mma.sync, for every GPU. Bound by memory up to about 64 queries, which
// are read through the L1 cache and so may have any length.
#include "cuda/mma.cuh"
#include "index/cuda/scan_codes.cuh"

namespace cgrt
{
namespace
{

template <int WIDTH, int WARP_UNITS, int BLOCK_WARPS> struct MmaEngine {
    static constexpr int QUERIES = WIDTH;
    static constexpr int UNITS = WARP_UNITS;
    static constexpr int WARPS = BLOCK_WARPS;
    static constexpr int TEAM = 1;
    static constexpr bool HEAD_STARTS = false;
    static constexpr bool GENERAL = true;

    const cg_batch &batch;
    const uint8_t *lines = nullptr;

    DEVICE_INLINE void start(const cg_part_state &part)
    {
        lines = batch.codes + first_column(batch, part.first_block) +
                blockIdx.x * QUERIES * LINE_BYTES + lane_id() * sizeof(uint4);
    }

    DEVICE_INLINE void multiply(uint32_t (&sums)[UNITS][QUERIES / 2],
                                const uint32_t (&codes)[UNITS][16], uint32_t block) const
    {
        const auto *line =
            reinterpret_cast<const uint4 *>(lines + block * batch.padded_queries * LINE_BYTES);
#pragma unroll
        for (uint32_t i = 0; i < QUERIES / 4; i++) {
            const uint32_t group = i % (QUERIES / 8);
            const uint32_t half = i / (QUERIES / 8);
            const uint4 four = line[(group * 2 + half) * WARP_SIZE];
            const uint32_t query[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int j = 0; j < 2 * UNITS; j++)
                mma_s8(reinterpret_cast<int32_t(&)[4]>(sums[j % UNITS][group * 4]),
                       codes[j % UNITS] + (half * 2 + j / UNITS) * 4, query + j / UNITS * 2);
        }
    }
};

template <typename Engine, bool SUMMED>
__global__ void __launch_bounds__(Engine::WARPS *WARP_SIZE, 1)
    scan(const __grid_constant__ cg_batch batch)
{
    Engine engine = {batch};
    scan_codes<Engine, SUMMED>(batch, engine, warp_id(), [](const Course &, const Hurdle *) {});
}

template <typename Engine, bool SUMMED> cudaError_t launch_scan(cg_launch on, cg_batch batch)
{
    const dim3 grid = plan_scan(*on.gpu, batch, Engine::QUERIES);
    return launch<scan<Engine, SUMMED>>(on, grid, Engine::WARPS * WARP_SIZE, batch);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_scan_codes(cg_launch on, const cg_batch *batch)
{
    const bool few = batch->queries <= 8;
    if (batch->group_parts > 1)
        return few ? launch_scan<MmaEngine<8, 1, 12>, true>(on, *batch)
                   : launch_scan<MmaEngine<32, 1, 8>, true>(on, *batch);
    return few ? launch_scan<MmaEngine<8, 1, 16>, false>(on, *batch)
               : launch_scan<MmaEngine<64, 2, 8>, false>(on, *batch);
}
