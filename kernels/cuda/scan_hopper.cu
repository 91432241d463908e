// The int8 scan on wgmma. Bound by memory up to about 200 queries, and by the tensor cores beyond.
// A block is persistent and keeps to its own WIDTH queries. One thread feeds a ring with a chunk of
// a tile's codes and of the queries', and each of two warpgroups owns half the tile's rows.
#include "cuda/hopper.cuh"
#include "cuda/index_codes.cuh"

namespace cgrt
{
namespace
{

constexpr int THREADS = 3 * WARPGROUP;
constexpr int CONSUMER_WARPS = 8;

template <int WIDTH> struct Layout {
    static constexpr uint32_t STAGE_BYTES = CODE_TILE_BYTES + WIDTH * CG_CODE_CHUNK;
    static constexpr uint32_t STAGES = 192 * 1024 / STAGE_BYTES;
    using CodeRing = Ring<STAGES, CONSUMER_WARPS>;
    static constexpr size_t BYTES = STAGES * STAGE_BYTES + CodeRing::BARRIER_BYTES + SWIZZLE_BYTES;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <int WIDTH>
DEVICE_INLINE void feed(const cg_search &job, uint64_t rows, uint32_t shared,
                        typename Layout<WIDTH>::CodeRing ring)
{
    const uint32_t all_groups = DIV_CEIL(job.query_count, 8);
    const uint32_t first_group = blockIdx.y * (WIDTH / 8);
    const uint32_t query_bytes =
        smaller<uint32_t>(all_groups - first_group, WIDTH / 8) * CODE_GROUP_BYTES;
    const uint32_t tiles = cg_phase_tiles(&job, rows);
    for (uint32_t number = blockIdx.x; number < tiles; number += gridDim.x) {
        const int8_t *codes = tile_codes(job.index, cg_phase_tile(&job, number));
        for (uint32_t chunk = 0; chunk < job.index.code_ld / CG_CODE_CHUNK;
             chunk++, ring.advance()) {
            const uint32_t stage = shared + ring.stage * Layout<WIDTH>::STAGE_BYTES;
            ring.begin_fill(CODE_TILE_BYTES + query_bytes);
            copy_bytes(stage, codes + chunk * CODE_TILE_BYTES, CODE_TILE_BYTES, ring.filled());
            copy_bytes(stage + CODE_TILE_BYTES,
                       job.codes + (chunk * all_groups + first_group) * CODE_GROUP_BYTES,
                       query_bytes, ring.filled());
        }
    }
}

template <int WIDTH>
DEVICE_INLINE void consume(const cg_search &job, uint64_t rows, uint32_t shared,
                           typename Layout<WIDTH>::CodeRing ring,
                           Sieve<WIDTH, CONSUMER_WARPS> &sieve)
{
    // A stage is released one chunk late, so that the tensor cores always have work queued.
    auto trailing = ring;
    const uint32_t own_half = uniform_warp_id() / 4 * (CODE_TILE_BYTES / 2);
    const uint32_t tiles = cg_phase_tiles(&job, rows);
    uint32_t sums[WIDTH / 2] = {};
    for (uint32_t number = blockIdx.x; number < tiles; number += gridDim.x) {
        const typename Sieve<WIDTH, CONSUMER_WARPS>::Rows own(job, rows, number, warp_id() * 16);
        pin(sums);
        for (uint32_t chunk = 0; chunk < job.index.code_ld / CG_CODE_CHUNK;
             chunk++, ring.advance()) {
            const uint32_t stage = shared + ring.stage * Layout<WIDTH>::STAGE_BYTES;
            const uint64_t codes = tile_descriptor(stage + own_half, CODE_GROUP_BYTES);
            const uint64_t queries = tile_descriptor(stage + CODE_TILE_BYTES, CODE_GROUP_BYTES);
            ring.wait_filled();
            wgmma_begin();
#pragma unroll
            for (int step = 0; step < 4; step++)
                wgmma_s8(sums, codes + step * 2, queries + step * 2, chunk > 0 || step > 0);
            wgmma_commit();
            wgmma_wait<1>();
            if (chunk > 0)
                trailing.release();
        }
        wgmma_wait();
        pin(sums);
        trailing.release();
        sieve.sift(job, own, sums);
    }
    sieve.flush(job, 1);
}

#endif

template <int WIDTH>
__global__ void __launch_bounds__(THREADS, 1)
    scan([[maybe_unused]] const __grid_constant__ cg_search job)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using L = Layout<WIDTH>;
    __shared__ Sieve<WIDTH, CONSUMER_WARPS> sieve;

    const uint32_t shared = aligned_shared_memory();
    const typename L::CodeRing ring{shared + L::STAGES * L::STAGE_BYTES};
    if (threadIdx.x == 0)
        ring.init();
    wait_for_previous_kernel();
    sieve.load(job);
    const uint64_t rows = job.queries[0].rows;
    __syncthreads();
    if (uniform_warp_id() < CONSUMER_WARPS) {
        claim_registers<232>();
        consume<WIDTH>(job, rows, shared, ring, sieve);
    } else {
        give_up_registers<40>();
        if (threadIdx.x == 2 * WARPGROUP)
            feed<WIDTH>(job, rows, shared, ring);
    }
#endif
}

template <int WIDTH> cudaError_t launch_width(cg_launch on, const cg_search &job)
{
    return launch<scan<WIDTH>, Layout<WIDTH>::BYTES>(on, scan_grid(job, WIDTH, on.gpu->sm_count),
                                                     THREADS, job);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_scan_hopper(cg_launch on, const cg_search *job)
{
    if (job->query_count <= 64)
        return launch_width<64>(on, *job);
    return job->query_count <= 128 ? launch_width<128>(on, *job) : launch_width<256>(on, *job);
}
