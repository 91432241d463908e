// The codes of a block's queries, which a scan on wgmma keeps in shared memory.
#ifndef CG_KERNELS_INDEX_CUDA_RESIDENT_QUERIES_CUH
#define CG_KERNELS_INDEX_CUDA_RESIDENT_QUERIES_CUH

#include "index/cuda/course.cuh"
#include "index/cuda/wgmma.cuh"

namespace cgrt
{

template <int WIDTH> struct ResidentQueries {
    static constexpr uint32_t TILE_BYTES = WIDTH * LINE_BYTES;
    static constexpr uint32_t MOST_BLOCKS = CG_RESIDENT_QUERY_BYTES / TILE_BYTES;

    // A tile for each block of the code, and then their barrier.
    uint32_t shared;

    // No more shared memory is asked for than is used, since the rest holds the loads in flight.
    template <auto KERNEL>
    static cudaError_t launch_scan(cg_launch on, cg_batch batch, unsigned warps)
    {
        constexpr size_t SPARE = SWIZZLE_BYTES + Ring<1, 1>::BARRIER_BYTES;
        const dim3 grid = plan_scan(*on.gpu, batch, WIDTH);
        return launch_sized<KERNEL, CG_RESIDENT_QUERY_BYTES + SPARE>(
            on, grid, warps * WARP_SIZE, batch.widest_blocks * TILE_BYTES + SPARE, batch);
    }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    DEVICE_INLINE void send_for_queries(const cg_batch &batch, uint32_t blocks) const
    {
        if (threadIdx.x != 0)
            return;
        const Ring<1, 1> ring{shared + blocks * TILE_BYTES};
        const uint8_t *lines = batch.codes +
                               first_column(batch, batch.parts[blockIdx.z].first_block) +
                               blockIdx.x * TILE_BYTES;
        ring.init();
        ring.begin_fill(blocks * TILE_BYTES);
        for (uint32_t block = 0; block < blocks; block++)
            copy_bytes(shared + block * TILE_BYTES,
                       lines + block * batch.padded_queries * LINE_BYTES, TILE_BYTES,
                       ring.filled());
    }

    // The block must have met a barrier since it sent for them.
    DEVICE_INLINE void await_queries(uint32_t blocks) const
    {
        Ring<1, 1>{shared + blocks * TILE_BYTES}.wait_filled();
    }

    DEVICE_INLINE void start_multiplying(uint32_t (&sums)[WIDTH / 2], uint32_t (&codes)[16],
                                         uint32_t block) const
    {
        const uint64_t first = tile_descriptor(shared, LINE_GROUP_BYTES);
        // A descriptor counts in units of 16 bytes, and no carry reaches its upper half.
        const uint32_t tile = static_cast<uint32_t>(first) + block * (TILE_BYTES / 16);
        pin(codes);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; step++)
            wgmma_codes(sums, codes + step * 4, first >> 32 << 32 | (tile + step * 2));
        wgmma_commit();
    }
#endif
};

} // namespace cgrt

#endif
