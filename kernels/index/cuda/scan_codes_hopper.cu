// The scan of the codes on wgmma. Bound by memory up to about 128 queries, and by the L2 cache and
// the tensor cores beyond. A block's queries stay in shared memory, and while one warpgroup decodes
// or sifts, the others keep the tensor cores busy.
#include "index/cuda/resident_queries.cuh"
#include "index/cuda/scan_codes.cuh"

namespace cgrt
{
namespace
{

template <int WIDTH, bool IS_GENERAL, int BLOCK_WARPS = 12>
struct WgmmaEngine : ResidentQueries<WIDTH> {
    static constexpr int WARPS = BLOCK_WARPS;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    static constexpr bool GENERAL = IS_GENERAL;
    static constexpr int QUERIES = WIDTH;
    static constexpr int UNITS = 1;
    static constexpr int TEAM = 4;

    DEVICE_INLINE void start(const cg_part_state &)
    {
    }

    DEVICE_INLINE void multiply(uint32_t (&sums)[1][WIDTH / 2], uint32_t (&codes)[1][16],
                                uint32_t block) const
    {
        pin(sums[0]);
        this->start_multiplying(sums[0], codes[0], block);
        wgmma_wait();
        pin(sums[0]);
        pin(codes[0]);
    }
#endif
};

template <typename Engine, Errand ERRAND>
__global__ void __launch_bounds__(Engine::WARPS *WARP_SIZE, 1)
    scan([[maybe_unused]] const __grid_constant__ cg_batch batch)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    Engine engine = {{aligned_shared_memory()}};
    scan_codes<Engine, ERRAND>(batch, engine, uniform_warp_id());
#endif
}

template <typename Engine, Errand ERRAND = Errand::ONE_PART>
cudaError_t launch_scan(cg_launch on, const cg_batch &batch)
{
    return Engine::template launch_scan<scan<Engine, ERRAND>>(on, batch, Engine::WARPS);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_scan_codes_hopper(cg_launch on, const cg_batch *batch)
{
    if (cg_scouts_now(batch))
        return launch_scan<WgmmaEngine<64, false>, Errand::SCOUTING>(on, *batch);
    const bool is_plain = !batch->masks.words && !batch->may_have_centres;
    const bool keeps_all = cg_keeps_all(batch, batch->phase);
    // A sample of short rows is bound by its stores, which more warps wait for together.
    if (batch->queries <= 64 || batch->widest_blocks > ResidentQueries<128>::MOST_BLOCKS ||
        (keeps_all && is_plain && batch->widest_blocks <= 8))
        return is_plain ? launch_scan<WgmmaEngine<64, false, 16>>(on, *batch)
                        : launch_scan<WgmmaEngine<64, true>>(on, *batch);
    return is_plain && cg_reads_whole_blocks(batch->queries) && !keeps_all
               ? cg_launch_scan_codes_wide(on, batch)
               : launch_scan<WgmmaEngine<128, true>>(on, *batch);
}
