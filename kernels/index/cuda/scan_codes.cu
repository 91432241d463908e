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
    static constexpr bool GENERAL = true;

    const cg_batch &batch;
    const uint8_t *lines = nullptr;

    static DEVICE_INLINE void send_for_queries(const cg_batch &, uint32_t)
    {
    }

    static DEVICE_INLINE void await_queries(uint32_t)
    {
    }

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

template <typename Engine, Errand ERRAND>
__global__ void __launch_bounds__(Engine::WARPS *WARP_SIZE, 1)
    scan(const __grid_constant__ cg_batch batch)
{
    Engine engine = {batch};
    scan_codes<Engine, ERRAND>(batch, engine, warp_id());
}

template <typename Engine, Errand ERRAND> cudaError_t launch_scan(cg_launch on, cg_batch batch)
{
    const dim3 grid = plan_scan(*on.gpu, batch, Engine::QUERIES);
    return launch<scan<Engine, ERRAND>>(on, grid, Engine::WARPS * WARP_SIZE, batch);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_scan_codes(cg_launch on, const cg_batch *batch)
{
    if (cg_scouts_now(batch))
        return launch_scan<MmaEngine<64, 1, 8>, Errand::SCOUTING>(on, *batch);
    const bool few = batch->queries <= 8;
    if (batch->group_parts > 1)
        return few ? launch_scan<MmaEngine<8, 1, 12>, Errand::SUMMED>(on, *batch)
                   : launch_scan<MmaEngine<32, 1, 8>, Errand::SUMMED>(on, *batch);
    return few ? launch_scan<MmaEngine<8, 1, 16>, Errand::ONE_PART>(on, *batch)
               : launch_scan<MmaEngine<64, 2, 8>, Errand::ONE_PART>(on, *batch);
}
