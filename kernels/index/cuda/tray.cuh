// Listing the pairs whose sums had a head start, and passed. That takes a lane several waits for
// shared memory, while its warpgroup stands still. So a warp only copies the sums to its tray, and
// lists them once it has some for every lane.
#ifndef CG_KERNELS_INDEX_CUDA_TRAY_CUH
#define CG_KERNELS_INDEX_CUDA_TRAY_CUH

#include "index/cuda/block.cuh"
#include "index/cuda/sieve.cuh"

namespace cgrt
{

struct Tray {
    // A thread's sums are taken in runs of so many, which are for both its rows and four queries.
    static constexpr uint32_t RUN = 8;

    struct __align__(16) Label
    {
        uint32_t slots[2];
        // The upper halves of two floats, rounded up.
        uint32_t scales;
        uint32_t first_query;
    };

    uint4 runs[RUN / 4][WARP_SIZE];
    Label labels[WARP_SIZE];

    // A bit for each run in which some sum reaches `origin`.
    template <uint32_t SUMS>
    static DEVICE_INLINE uint32_t passing_runs(const uint32_t (&sums)[SUMS], uint32_t origin)
    {
        uint32_t failed = UINT32_MAX;
#pragma unroll
        for (int run = SUMS / RUN - 1; run >= 0; run--) {
            auto highest = static_cast<int32_t>(sums[run * RUN]);
#pragma unroll
            for (uint32_t i = 1; i < RUN; i++)
                highest = max(highest, static_cast<int32_t>(sums[run * RUN + i]));
            failed = __funnelshift_l(highest - origin, failed, 1);
        }
        return ~failed;
    }

    // The warp copies as many of its lanes' runs as fit after the first `count`, which goes on past
    // the end. Each lane gets those that it has left.
    template <uint32_t SUMS>
    DEVICE_INLINE uint32_t take(uint32_t offered, const uint32_t (&sums)[SUMS], const RowPair &rows,
                                const float (&scales)[2], uint32_t &count)
    {
        constexpr uint32_t RUNS_A_BRANCH = 4;
        const uint32_t any = __reduce_or_sync(FULL_MASK, offered);
        // Votes are quicker than shuffles, since they do not wait for each other.
        uint32_t place = count;
#pragma unroll
        for (uint32_t bit = 1; bit <= SUMS / RUN; bit *= 2) {
            const uint32_t lanes = __ballot_sync(FULL_MASK, __popc(offered) & bit);
            place += __popc(lanes & ((1U << lane_id()) - 1)) * bit;
        }
        count += __reduce_add_sync(FULL_MASK, __popc(offered));
        uint32_t taken = place < WARP_SIZE ? offered : 0;
        while (taken && place + __popc(taken) > WARP_SIZE)
            taken &= taken - 1;
        Label label = {{rows.slots[0], rows.slots[1]},
                       cg_upper_halves_rounded_up(scales[1], scales[0])};
#pragma unroll
        for (uint32_t first = 0; first < SUMS / RUN; first += RUNS_A_BRANCH) {
            if (!(any >> first & ((1U << RUNS_A_BRANCH) - 1)))
                continue;
#pragma unroll
            for (uint32_t run = first; run < first + RUNS_A_BRANCH; run++) {
                const uint32_t *own = sums + run * RUN;
                label.first_query = query_of_sum(run * RUN);
                if (taken >> run & 1) {
                    runs[0][place] = {own[0], own[1], own[2], own[3]};
                    runs[1][place] = {own[4], own[5], own[6], own[7]};
                    labels[place++] = label;
                }
            }
        }
        return offered ^ taken;
    }

    // A pair's bound is above its threshold by no more than its sum is above `origin`.
    template <typename BlockSieve>
    DEVICE_INLINE void empty_into(BlockSieve &sieve, const cg_batch &batch, uint32_t origin,
                                  uint32_t &count)
    {
        __syncwarp();
        const Label label = labels[lane_id()];
        const uint4 early = runs[0][lane_id()];
        const uint4 late = runs[1][lane_id()];
        const uint32_t sums[] = {early.x, early.y, early.z, early.w,
                                 late.x,  late.y,  late.z,  late.w};
        uint32_t failed = UINT32_MAX;
#pragma unroll
        for (int i = RUN - 1; i >= 0; i--)
            failed = __funnelshift_l(sums[i] - origin, failed, 1);
        uint32_t passed = static_cast<uint32_t>(lane_id()) < count ? ~failed : 0;
        count = 0;
        while (passed) {
            const uint32_t i = take_lowest(passed);
            const uint32_t query = label.first_query + i / 4 * 8 + i % 2;
            const float threshold = sieve.thresholds[query];
            const float scale =
                cg_float_from_bits(i & 2 ? label.scales & 0xFFFF0000U : label.scales << 16);
            const float above = static_cast<float>(element<RUN>(sums, i) - origin) * scale *
                                sieve.terms[query].scale;
            const float bound = threshold + fmaf(above + fabsf(threshold), 0x1p-20F, above);
            if (bound >= threshold)
                sieve.keep(batch, query, {bound, i & 2 ? label.slots[1] : label.slots[0]});
        }
        __syncwarp();
    }
};

} // namespace cgrt

#endif
