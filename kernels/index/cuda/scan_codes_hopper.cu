// The scan of the codes on wgmma. Bound by memory up to about 128 queries, and by the L2 cache and
// the tensor cores beyond. A block's queries stay in shared memory, and while one warpgroup decodes
// or sifts, the others keep the tensor cores busy.
#include "index/cuda/scan_codes.cuh"
#include "index/cuda/wgmma.cuh"

namespace cgrt
{
namespace
{

template <int WIDTH, bool IS_GENERAL> struct WgmmaEngine {
    static constexpr bool GENERAL = IS_GENERAL;
    static constexpr int QUERIES = WIDTH;
    static constexpr int WARPS = WIDTH == CG_WIDEST_TILE ? 8 : (WIDTH == 64 && !GENERAL ? 16 : 12);
    static constexpr uint32_t TILE_BYTES = WIDTH * LINE_BYTES;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    static constexpr int UNITS = 1;
    static constexpr int TEAM = 4;
    // These engines are for rungs of whole blocks.
    static constexpr bool HEAD_STARTS = WIDTH > 64 && !GENERAL;

    uint32_t shared;
    // For head starts.
    uint4 *factors;
    LargestHurdle &largest;

    DEVICE_INLINE void write_factors(const Hurdle *hurdles, int32_t lead_weight) const
    {
        for (uint32_t query = threadIdx.x; query < WIDTH; query += blockDim.x)
            write_start_factors(hurdles[query], lead_weight, query, factors, largest);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    DEVICE_INLINE void begin(uint32_t (&sums)[1][WIDTH / 2], const uint32_t (&rows)[4]) const
    {
        // Four factors of eight queries lie together, then their other four.
        constexpr uint64_t STEPS = uint64_t{128 / 16} << 16 | uint64_t{256 / 16} << 32;
        float starts[WIDTH / 2];
        wgmma_begin();
        wgmma_starts(starts, rows, STEPS | (__cvta_generic_to_shared(factors) & 0x3FFFF) >> 4);
        wgmma_commit();
        wgmma_wait();
        pin(starts);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++)
            sums[0][i] = cg_float_bits(starts[i]);
    }

    DEVICE_INLINE void load_queries(const cg_batch &batch, uint32_t blocks) const
    {
        const cg_part_state &part = batch.parts[blockIdx.z];
        const Ring<1, 1> ring{shared + blocks * TILE_BYTES};
        if (threadIdx.x == 0) {
            const uint8_t *lines =
                batch.codes + first_column(batch, part.first_block) + blockIdx.x * TILE_BYTES;
            ring.init();
            ring.begin_fill(blocks * TILE_BYTES);
            for (uint32_t block = 0; block < blocks; block++)
                copy_bytes(shared + block * TILE_BYTES,
                           lines + block * batch.padded_queries * LINE_BYTES, TILE_BYTES,
                           ring.filled());
        }
        __syncthreads();
        ring.wait_filled();
    }

    DEVICE_INLINE void start(const cg_part_state &)
    {
    }

    DEVICE_INLINE void start_multiplying(uint32_t (&sums)[1][WIDTH / 2], uint32_t (&codes)[1][16],
                                         uint32_t block) const
    {
        const uint64_t first = tile_descriptor(shared, LINE_GROUP_BYTES);
        // A descriptor counts in units of 16 bytes, and no carry reaches its upper half.
        const uint32_t tile = static_cast<uint32_t>(first) + block * (TILE_BYTES / 16);
        pin(codes[0]);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; step++)
            wgmma_codes(sums[0], codes[0] + step * 4, first >> 32 << 32 | (tile + step * 2));
        wgmma_commit();
    }

    template <int STILL_RUNNING> static DEVICE_INLINE void await(uint32_t (&sums)[1][WIDTH / 2])
    {
        wgmma_wait<STILL_RUNNING>();
        if (STILL_RUNNING == 0)
            pin(sums[0]);
    }

    DEVICE_INLINE void multiply(uint32_t (&sums)[1][WIDTH / 2], uint32_t (&codes)[1][16],
                                uint32_t block) const
    {
        pin(sums[0]);
        start_multiplying(sums, codes, block);
        await<0>(sums);
        pin(codes[0]);
    }
#endif
};

template <typename Engine>
__global__ void __launch_bounds__(Engine::WARPS *WARP_SIZE, 1)
    scan([[maybe_unused]] const __grid_constant__ cg_batch batch)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ __align__(128)
        uint4 factors[Engine::HEAD_STARTS ? Engine::QUERIES * START_FACTORS / 4 : 1];
    __shared__ LargestHurdle largest;
    if (threadIdx.x == 0)
        largest = {};
    Engine engine = {aligned_shared_memory(), factors, largest};
    const auto prepare = [&](const Course &course, const Hurdle *hurdles) {
        if (Engine::HEAD_STARTS)
            engine.write_factors(hurdles, course.source.lead_weight);
        engine.load_queries(batch, course.rung.high);
    };
    scan_codes<Engine, false>(batch, engine, uniform_warp_id(), prepare);
#endif
}

// No more shared memory is asked for than is used, since the rest holds the loads in flight.
template <typename Engine> cudaError_t launch_scan(cg_launch on, cg_batch batch)
{
    constexpr size_t SPARE = SWIZZLE_BYTES + Ring<1, 1>::BARRIER_BYTES;
    const dim3 grid = plan_scan(*on.gpu, batch, Engine::QUERIES);
    return launch_sized<scan<Engine>, CG_RESIDENT_QUERY_BYTES + SPARE>(
        on, grid, Engine::WARPS * WARP_SIZE, batch.widest_blocks * Engine::TILE_BYTES + SPARE,
        batch);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_scan_codes_hopper(cg_launch on, const cg_batch *batch)
{
    const auto suits = [&](uint32_t width) {
        return batch->queries > width / 2 &&
               batch->widest_blocks * width * LINE_BYTES <= CG_RESIDENT_QUERY_BYTES;
    };
    const bool is_plain = !batch->masks.words && !batch->may_have_centres;
    if (!suits(128))
        return is_plain ? launch_scan<WgmmaEngine<64, false>>(on, *batch)
                        : launch_scan<WgmmaEngine<64, true>>(on, *batch);
    if (!is_plain || !cg_reads_whole_blocks(batch->queries))
        return launch_scan<WgmmaEngine<128, true>>(on, *batch);
    // A wider tile reads the rows less often, unless it is half empty.
    const bool is_wide = suits(CG_WIDEST_TILE) &&
                         (batch->padded_queries - batch->queries < 128 || batch->queries > 1024);
    return is_wide ? launch_scan<WgmmaEngine<CG_WIDEST_TILE, false>>(on, *batch)
                   : launch_scan<WgmmaEngine<128, false>>(on, *batch);
}
