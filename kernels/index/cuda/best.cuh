// A block's best hits so far. It sorts them only when enough new ones have beaten the worst kept.
#ifndef CG_KERNELS_INDEX_CUDA_BEST_CUH
#define CG_KERNELS_INDEX_CUDA_BEST_CUH

#include "index/cuda/block.cuh"
#include "index/cuda/launch.h"

namespace cgrt
{

// The whole block makes every call.
struct Best {
    // cg_hit_room() of them, in shared or global memory.
    cg_hit *hits;
    uint32_t wanted;
    uint32_t count = 0;
    // A hit must beat this.
    cg_hit floor;

    DEVICE_INLINE Best(cg_hit *room, uint32_t how_many, float least_key)
        : hits(room), wanted(how_many), floor{CG_NO_ID, least_key, 0}
    {
    }

    // One hit from each thread; a key of NaN stands for none.
    DEVICE_INLINE void offer(cg_hit hit)
    {
        __shared__ uint32_t next_place;
        const bool better = cg_is_better(hit, floor);
        if (threadIdx.x == 0)
            next_place = count;
        const uint32_t added = __syncthreads_count(better);
        if (!added)
            return;
        const uint32_t place = take_place(&next_place, better);
        if (better)
            hits[place] = hit;
        count += added;
        __syncthreads();
        if (count + blockDim.x > cg_hit_room(wanted, blockDim.x))
            sort();
    }

    template <typename Hit> DEVICE_INLINE void offer_each(uint32_t how_many, Hit hit_at)
    {
        for (uint32_t first = 0; first < how_many; first += blockDim.x)
            offer(first + threadIdx.x < how_many ? hit_at(first + threadIdx.x) : cg_hit{0, NAN});
    }

    // Leaves the best, in order.
    DEVICE_INLINE void sort()
    {
        sort_hits(hits, count);
        if (count >= wanted) {
            count = wanted;
            floor = hits[wanted - 1];
        }
    }

    // For a few hits, the network's barriers cost more than comparing every pair. No id is there
    // twice.
    static DEVICE_INLINE void sort_by_ranks(cg_hit *hits, uint32_t count)
    {
        // Neighbouring lanes share the comparisons of a hit.
        const uint32_t shift = count * 8 <= blockDim.x ? 3 : (count * 2 <= blockDim.x ? 1 : 0);
        const uint32_t lanes = 1U << shift;
        const bool owns = threadIdx.x >> shift < count;
        const cg_hit own = owns ? hits[threadIdx.x >> shift] : cg_hit{};
        uint32_t rank = 0;
#pragma unroll 4
        for (uint32_t i = threadIdx.x & (lanes - 1); owns && i < count; i += lanes) {
            const cg_hit other = hits[i];
            rank += (other.key > own.key) | ((other.key == own.key) & (other.id < own.id));
        }
        for (uint32_t offset = 1; offset < lanes; offset *= 2)
            rank += __shfl_xor_sync(FULL_MASK, rank, offset);
        __syncthreads();
        if (owns && !(threadIdx.x & (lanes - 1)))
            hits[rank] = own;
        __syncthreads();
    }

    // A bitonic network whose comparisons all point one way, so missing places need no filler.
    static __device__ __noinline__ void sort_hits(cg_hit *hits, uint32_t count)
    {
        if (count <= smaller(blockDim.x, 160U))
            return sort_by_ranks(hits, count);
        for (uint32_t run = 2; run / 2 < count; run *= 2) {
            for (uint32_t gap = run / 2; gap > 0; gap /= 2) {
                for (uint32_t pair = threadIdx.x;; pair += blockDim.x) {
                    const uint32_t first = 2 * pair - (pair & (gap - 1));
                    const uint32_t second = first ^ (gap == run / 2 ? run - 1 : gap);
                    if (first >= count)
                        break;
                    if (second >= count)
                        continue;
                    const cg_hit early = hits[first];
                    const cg_hit late = hits[second];
                    if (cg_is_better(late, early)) {
                        hits[first] = late;
                        hits[second] = early;
                    }
                }
                __syncthreads();
            }
        }
    }

    // Offers the hits that write() left.
    DEVICE_INLINE void read(const cg_results &results, uint64_t number, bool as_distances)
    {
        offer_each(wanted, [&](uint32_t rank) {
            const uint64_t id = results.ids[number * wanted + rank];
            const float key = cg_score_of(results.scores[number * wanted + rank], as_distances);
            return cg_hit{id, id == CG_NO_ID ? NAN : key};
        });
    }

    // Writes list `number` of the results.
    DEVICE_INLINE void write(const cg_results &results, uint64_t number, bool is_finite,
                             bool as_distances)
    {
        sort();
        for (uint32_t rank = threadIdx.x; rank < wanted; rank += blockDim.x) {
            const cg_hit hit =
                rank < count ? hits[rank] : cg_hit{CG_NO_ID, is_finite ? -INFINITY : NAN};
            results.ids[number * wanted + rank] = hit.id;
            results.scores[number * wanted + rank] = cg_score_of(hit.key, as_distances);
        }
        if (results.counts && threadIdx.x == 0)
            results.counts[number] = count;
    }
};

} // namespace cgrt

#endif
