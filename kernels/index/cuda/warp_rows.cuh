// The rows that one warp of a one-launch search still has in view, in shared memory. No other warp
// touches them, so the list is filled, scanned and thinned without a barrier.
#ifndef CG_KERNELS_INDEX_CUDA_WARP_ROWS_CUH
#define CG_KERNELS_INDEX_CUDA_WARP_ROWS_CUH

#include "index/cuda/block.cuh"
#include "index/cuda/code.cuh"
#include "index/cuda/tests.cuh"

namespace cgrt
{

// The places that a query searches, dealt out to its warps in runs of 2^shift. Similar rows are
// often neighbours, and so get into different hands.
struct Deal {
    const cg_index_view &view;
    const cg_own_filter &filter;
    // NULL if a place is a slot.
    const uint32_t *listed;
    uint32_t places;
    uint32_t own_slot;
    uint32_t warp;
    uint32_t warps;
    uint32_t shift;

    // The most that any warp gets.
    DEVICE_INLINE uint32_t hand_size() const
    {
        return DIV_CEIL(DIV_CEIL(places, 1U << shift), warps) << shift;
    }

    // CG_NO_SLOT past the end.
    DEVICE_INLINE uint32_t slot(uint32_t i) const
    {
        const uint32_t place = (((i >> shift) * warps + warp) << shift) + (i & ((1U << shift) - 1));
        return place >= places ? CG_NO_SLOT : (listed ? listed[place] : place);
    }
};

struct WarpRows {
    static constexpr uint32_t ROW_BYTES = 12;

    uint32_t *slots;
    // The product of the codes, over the rungs so far; and the bound from that.
    int *dots;
    float *bounds;
    uint32_t count = 0;

    DEVICE_INLINE WarpRows(uint32_t *memory, uint32_t room)
        : slots(memory), dots(reinterpret_cast<int *>(memory + room)),
          bounds(reinterpret_cast<float *>(memory + 2 * room))
    {
    }

    // Gives the lane its place at the end of the list, if it wants one.
    DEVICE_INLINE uint32_t append(bool wanted)
    {
        const uint32_t lanes = __ballot_sync(FULL_MASK, wanted);
        const uint32_t place = count + __popc(lanes & ((1U << lane_id()) - 1));
        count += __popc(lanes);
        return place;
    }

    // Lists what passes the query's filter, of this part of the warp's hand.
    DEVICE_INLINE void select(const Deal &deal, uint32_t first, uint32_t end)
    {
        constexpr uint32_t AT_ONCE = 10;
        const cg_own_filter &filter = deal.filter;
        const uint32_t *live = deal.listed ? nullptr : deal.view.live;
        count = 0;
        __syncwarp();
#pragma unroll 1
        for (; first < end; first += AT_ONCE * WARP_SIZE) {
            uint32_t own[AT_ONCE];
            uint32_t live_words[AT_ONCE];
            uint32_t passes[AT_ONCE];
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++) {
                const uint32_t at = first + i * WARP_SIZE + lane_id();
                own[i] = at < end ? deal.slot(at) : CG_NO_SLOT;
                passes[i] = own[i] != CG_NO_SLOT && own[i] != deal.own_slot;
                live_words[i] = passes[i] && live ? live[own[i] / 32] : ~0U;
            }
            ColumnValues<AT_ONCE>().apply(filter.tests, filter.test_count, deal.view, own, passes);
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++) {
                if (first + i * WARP_SIZE >= end)
                    break;
                const bool kept =
                    passes[i] & live_words[i] >> own[i] % 32 &&
                    !cg_is_among_slots(filter.excluded, filter.excluded_count, own[i]);
                const uint32_t place = append(kept);
                if (kept)
                    slots[place] = own[i];
            }
        }
        __syncwarp();
    }

    DEVICE_INLINE uint32_t slot_at(uint32_t place) const
    {
        return place < count ? slots[place] : CG_NO_SLOT;
    }

    // Bounds every row at this level, from the rung that it has reached. Gives the place of the
    // lane's row that is likely to be best, below the order of its likely key; or 0 if the lane had
    // none.
    DEVICE_INLINE uint64_t climb(const Task &task, cg_rung from, uint32_t level)
    {
        const cg_part_state &part = task.part(0);
        const CodeSource source = source_of(part);
        const cg_rung to = part.rungs[level];
        const cg_query_terms query = task.coded(0).terms[level];
        const cg_query_terms hopeful = {query.scale, query.share};
        const auto *digits = reinterpret_cast<const uint4 *>(task.batch.digits);
        const cg_row_terms *terms = terms_of(part);
        const uint64_t policy = cache_policy(task.batch.kept_share);
        uint64_t best = 0;
#pragma unroll 1
        for (uint32_t place = lane_id(); place - lane_id() < count; place += WARP_SIZE) {
            const uint32_t slot = slot_at(place);
            const cg_row_terms row = slot == CG_NO_SLOT ? cg_row_terms{} : terms[slot];
            const int added = dot_added_by(source, from, to, slot, digits, policy);
            if (slot == CG_NO_SLOT)
                continue;
            const int dot = dots[place] = added + (from.high ? dots[place] : 0);
            const float centre = centre_term(task, part, row);
            bounds[place] = cg_upper_bound(static_cast<float>(dot), row,
                                           cg_row_error(row, cg_plane_of_all(to)), query) +
                            centre;
            const float likely = cg_upper_bound(static_cast<float>(dot), row, 0, hopeful) + centre;
            best = larger(best, uint64_t{ordered(likely)} << 32 | place);
        }
        __syncwarp();
        return best;
    }

    // The same choice, by the bounds alone.
    DEVICE_INLINE uint64_t highest() const
    {
        uint64_t best = 0;
        for (uint32_t place = lane_id(); place < count; place += WARP_SIZE)
            best = larger(best, uint64_t{ordered(bounds[place])} << 32 | place);
        __syncwarp();
        return best;
    }

    DEVICE_INLINE void keep_reaching(float threshold)
    {
        const uint32_t before = count;
        count = 0;
#pragma unroll 1
        for (uint32_t from = lane_id(); from - lane_id() < before; from += WARP_SIZE) {
            const float bound = from < before ? bounds[from] : NAN;
            const bool kept = bound >= threshold;
            const uint32_t slot = kept ? slots[from] : 0;
            const int dot = kept ? dots[from] : 0;
            const uint32_t place = append(kept);
            __syncwarp();
            if (kept) {
                slots[place] = slot;
                dots[place] = dot;
                bounds[place] = bound;
            }
        }
        __syncwarp();
    }
};

} // namespace cgrt

#endif
