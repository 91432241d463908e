// What every scan does with its bounds: it keeps the rows that reach their query's threshold.
#ifndef CG_KERNELS_INDEX_CUDA_SIEVE_CUH
#define CG_KERNELS_INDEX_CUDA_SIEVE_CUH

#include "index/cuda/streaming.cuh"
#include "index/cuda/task.cuh"

namespace cgrt
{

// The two rows of a thread in a unit: lane 4 g + t has rows g and g + 8.
struct RowPair {
    uint32_t slots[2];

    RowPair() = default;

    DEVICE_INLINE RowPair(const Rows &rows, uint32_t first_place, bool exists = true)
    {
        const uint32_t place = first_place + opaque(threadIdx.x) % WARP_SIZE / 4;
        slots[0] = exists ? rows.slot(place) : CG_NO_SLOT;
        slots[1] = exists ? rows.slot(place + 8) : CG_NO_SLOT;
    }

    DEVICE_INLINE RowPair(const Phase &phase, uint32_t unit)
        : RowPair(phase.rows, phase.first_place(unit), unit < phase.units)
    {
    }
};

// A row that is not searched has terms of NaN, so that no bound of it reaches a threshold.
struct PairTerms {
    cg_row_terms terms[2];
    uint32_t live_words[2];

    PairTerms() = default;

    // The loads are not waited for here.
    DEVICE_INLINE PairTerms(const RowPair &rows, const cg_row_terms *column, const uint32_t *live)
    {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const uint32_t slot = rows.slots[r] == CG_NO_SLOT ? 0 : rows.slots[r];
            terms[r] = column[slot];
            live_words[r] = live[slot / 32];
        }
    }

    DEVICE_INLINE cg_row_terms of(const RowPair &rows, int r) const
    {
        cg_row_terms own = terms[r];
        if (rows.slots[r] == CG_NO_SLOT || !(live_words[r] >> rows.slots[r] % 32 & 1))
            own.offset = NAN;
        return own;
    }
};

// A thread's sum 4 j + 2 r + e is for its row r and this query of the block.
DEVICE_INLINE uint32_t query_of_sum(uint32_t sum)
{
    return sum / 4 * 8 + lane_id() % 4 * 2 + sum % 2;
}

// values[i], without moving them from registers to memory.
template <uint32_t COUNT, typename T> DEVICE_INLINE T element(const T *values, uint32_t i)
{
    if constexpr (COUNT == 1) {
        return values[0];
    } else {
        const T lower = element<COUNT / 2>(values, i);
        const T upper = element<COUNT / 2>(values + COUNT / 2, i);
        return i & COUNT / 2 ? upper : lower;
    }
}

// A query's threshold and terms, in steps of its code. A pair whose bound reaches the threshold
// comes out below zero after four multiply-adds, so its sign is all that a scan looks at.
struct __align__(16) Hurdle
{
    float height;
    float share;
    float length;
    float error;

    Hurdle() = default;

    // Where a quotient might overflow, every row clears it.
    DEVICE_INLINE Hurdle(cg_query_terms query, float threshold)
        : height(threshold / query.scale), share(-query.share / query.scale),
          length(-query.length / query.scale), error(-query.error / query.scale)
    {
        height -= fmaf(fabsf(height), 0x1p-20F, FLT_MIN);
        if (!(fabsf(height) < 1e30F && fabsf(share) < 1e30F && length + error > -1e15F)) {
            height = isnan(threshold) ? NAN : -INFINITY;
            share = length = error = 0;
        }
    }

    // NaN has no sign bit.
    DEVICE_INLINE float left(float dot, cg_row_terms row, float reach, float row_error) const
    {
        return fmaf(-dot, row.scale,
                    fmaf(error, reach, fmaf(length, row_error, fmaf(share, row.offset, height))));
    }
};

// An atomic on global memory would stall a warp for each candidate. So a block reserves a stretch
// of each list, a little longer than it expects to need, and hands that out in shared memory.
// Without MASKED the batch has no masks or centres, which spares a scan some registers.
template <int QUERIES, int WARPS, bool MASKED = true> struct Sieve {
    static constexpr uint32_t NO_QUERY = UINT32_MAX;
    static constexpr uint32_t AT_ONCE = smaller(QUERIES / 2, 32);
    cg_query_terms terms[QUERIES];
    Hurdle hurdles[QUERIES];
    float centre_weights[MASKED ? QUERIES : 1];
    float thresholds[QUERIES];
    uint32_t queries[QUERIES];
    uint32_t next_places[QUERIES];
    uint32_t ends[QUERIES];
    uint32_t rooms[QUERIES];
    uint32_t warps_done;
    // The job's number for the first query, if the queries are those of whole words of the masks.
    uint32_t first_masked;

    // The whole block calls this, for the round's queries from `first` on; it is one of `slices`
    // that share the rows. Gives whether any of those queries is still being pruned.
    DEVICE_INLINE bool open(const cg_batch &batch, uint32_t first, uint32_t slices, uint32_t level)
    {
        const bool product = batch.round == CG_OVER_ROWS;
        const uint32_t count =
            product ? batch.group_states[blockIdx.z].product_queries : batch.queries;
        bool any = false;
        for (uint32_t i = threadIdx.x; i < QUERIES; i += blockDim.x) {
            const uint32_t place = smaller(first + i, count - 1);
            const Task task = {batch, blockIdx.z,
                               product ? batch.product_queries[blockIdx.z * batch.queries + place]
                                       : place};
            cg_task &state = task.state();
            const bool pruned = first + i < count && !task.has_given_up();
            const float expected = state.expected[level] / static_cast<float>(slices);
            const uint32_t reserved =
                pruned && batch.phase
                    ? static_cast<uint32_t>(1.1F * expected + 2 * sqrtf(expected) + 0.5F)
                    : 0;
            const float threshold = task.scan_threshold();
            terms[i] = product ? task.coded(0).product_terms : task.coded(0).terms[level];
            thresholds[i] = pruned ? threshold : NAN;
            hurdles[i] = Hurdle(terms[i], thresholds[i]);
            if (MASKED)
                centre_weights[i] = hurdles[i].height > -INFINITY ? -1 / terms[i].scale : 0;
            queries[i] = pruned ? task.query : NO_QUERY;
            rooms[i] = task.list_room();
            next_places[i] = reserved ? atomicAdd(&state.candidates[batch.round], reserved) : 0;
            ends[i] = next_places[i] + reserved;
            any |= pruned;
        }
        if (threadIdx.x == 0) {
            const uint32_t number = batch.first_query + first;
            warps_done = 0;
            first_masked = batch.masks.words && !product && number % 32 == 0 ? number : NO_QUERY;
        }
        return __syncthreads_or(any);
    }

    // Each warp calls this at its end. The last one blanks what was reserved and not used.
    DEVICE_INLINE void close(const cg_batch &batch)
    {
        __syncwarp();
        __threadfence_block();
        const bool last = lane_id() == 0 && atomicAdd(&warps_done, 1) == WARPS - 1;
        if (!__any_sync(FULL_MASK, last))
            return;
        __threadfence_block();
        for (uint32_t i = lane_id() / 4; i < QUERIES; i += WARP_SIZE / 4) {
            const uint32_t end = smaller(ends[i], rooms[i]);
            for (uint32_t place = next_places[i] + lane_id() % 4; place < end; place += 4)
                Task{batch, blockIdx.z, queries[i]}.candidates()[place] = {NAN, CG_NO_SLOT};
        }
    }

    DEVICE_INLINE void keep(const cg_batch &batch, uint32_t i, cg_candidate candidate)
    {
        const Task task = {batch, blockIdx.z, queries[i]};
        if (MASKED && first_masked == NO_QUERY && !task.wants(candidate.slot))
            return;
        uint32_t place = atomicAdd(&next_places[i], 1);
        if (place >= ends[i])
            place = atomicAdd(&task.state().candidates[batch.round], 1);
        if (place < rooms[i])
            task.candidates()[place] = candidate;
        else if (rooms[i] < batch.capacity)
            Task::mark(task.candidates() + rooms[i], candidate.slot);
    }

    // Sends for what `wanted` will read first.
    DEVICE_INLINE void expect(const cg_batch &batch, const RowPair &rows) const
    {
        if (!MASKED || first_masked == NO_QUERY)
            return;
        const uint32_t lane = opaque(threadIdx.x);
        const uint32_t slot = lane % 2 ? rows.slots[1] : rows.slots[0];
        const uint32_t query = first_masked + lane / 2 % 2 * 32;
        if (slot != CG_NO_SLOT && query < batch.masks.queries)
            prefetch_near(cg_mask_word(batch.masks, query, slot));
    }

    // A bit for each of so many sums from `first` on: its query wants its row.
    template <uint32_t SUMS>
    DEVICE_INLINE uint32_t wanted(const cg_batch &batch, const RowPair &rows, uint32_t first) const
    {
        uint32_t sums = 0;
#pragma unroll
        for (uint32_t i = 0; i < 2 * DIV_CEIL(SUMS, 16); i++) {
            const uint32_t query = first_masked + 2 * first + i / 2 * 32;
            const uint32_t slot = rows.slots[i % 2];
            const bool exists = query < batch.masks.queries && slot != CG_NO_SLOT;
            // The lane has two neighbouring queries of every eight.
            uint32_t bits = exists ? *cg_mask_word(batch.masks, query, slot) : 0;
            bits = bits >> opaque(threadIdx.x) % 4 * 2 & 0x03030303U;
            bits = (bits | bits >> 4) & 0x00330033U;
            sums |= ((bits | bits >> 8) & 0x3333U) << (i / 2 * 16 + i % 2 * 2);
        }
        return sums;
    }

    // Few pairs pass, so they are first only marked, and each lane then fetches its own.
    template <typename Bound>
    DEVICE_INLINE void keep_passed(const cg_batch &batch, const RowPair &rows, uint32_t first,
                                   uint32_t passed, Bound bound_at)
    {
        if (MASKED && passed && first_masked != NO_QUERY)
            passed &= wanted<AT_ONCE>(batch, rows, first);
        for (; passed; passed &= passed - 1) {
            const uint32_t i = __ffs(static_cast<int>(passed)) - 1;
            const uint32_t query = query_of_sum(first + i);
            const float bound = bound_at(i);
            if (bound >= thresholds[query])
                keep(batch, query, {bound, i & 2 ? rows.slots[1] : rows.slots[0]});
        }
    }

    // For a sample. `bound_of(sum)` gives the bound for each of the thread's sums.
    template <typename Bound>
    DEVICE_INLINE void keep_all(const cg_batch &batch, const Phase &phase, uint32_t unit,
                                const RowPair &rows, Bound bound_of)
    {
        forget_loads();
        const uint32_t place = unit * CG_UNIT_ROWS + opaque(threadIdx.x) % WARP_SIZE / 4;
        if (unit >= phase.units || (unit + 1) * CG_UNIT_ROWS > batch.capacity)
            return;
#pragma unroll
        for (uint32_t sum = 0; sum < QUERIES / 2; sum++) {
            const Task task = {batch, blockIdx.z, queries[query_of_sum(sum)]};
            const uint32_t slot = rows.slots[sum / 2 % 2];
            if (task.query != NO_QUERY)
                task.candidates()[place + sum / 2 % 2 * 8] = {
                    !MASKED || slot == CG_NO_SLOT || task.wants(slot) ? bound_of(sum) : NAN, slot};
        }
    }

    // For any phase.
    template <typename Bound>
    DEVICE_INLINE void sift(const cg_batch &batch, const Phase &phase, uint32_t unit,
                            const RowPair &rows, Bound bound_of)
    {
        if (phase.keeps_all)
            return keep_all(batch, phase, unit, rows, bound_of);
        forget_loads();
#pragma unroll
        for (uint32_t first = 0; first < QUERIES / 2; first += AT_ONCE) {
            float bounds[AT_ONCE];
            uint32_t passed = 0;
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++) {
                bounds[i] = bound_of(first + i);
                if (bounds[i] >= thresholds[query_of_sum(first + i)])
                    passed |= 1U << i;
            }
            keep_passed(batch, rows, first, passed,
                        [&](uint32_t i) { return element<AT_ONCE>(bounds, i); });
        }
    }

    // The same for the sums of codes, outside a sample. Only a pair that clears its hurdle gets a
    // bound. With CENTRES, `centre_term(sum)` is the address of what that adds.
    template <bool CENTRES, typename Address>
    DEVICE_INLINE void sift_sums(const cg_batch &batch, const RowPair &rows,
                                 const uint32_t (&sums)[QUERIES / 2], const cg_row_terms (&own)[2],
                                 cg_plane plane, Address centre_term)
    {
        forget_loads();
        const float reaches[] = {cg_row_reach(own[0]), cg_row_reach(own[1])};
        const float errors[] = {cg_row_error(own[0], plane), cg_row_error(own[1], plane)};
        const auto dot_of = [](uint32_t sum) {
            return static_cast<float>(static_cast<int32_t>(sum));
        };
#pragma unroll
        for (uint32_t first = 0; first < QUERIES / 2; first += AT_ONCE) {
            uint32_t passed = 0;
#pragma unroll
            for (int i = AT_ONCE - 1; i >= 0; i--) {
                const int r = i / 2 % 2;
                const uint32_t query = query_of_sum(first + i);
                float left =
                    hurdles[query].left(dot_of(sums[first + i]), own[r], reaches[r], errors[r]);
                if (CENTRES) {
                    const float2 pair =
                        *reinterpret_cast<const float2 *>(centre_term(first + i / 2 * 2));
                    left = fmaf(i % 2 ? pair.y : pair.x, centre_weights[query], left);
                }
                passed = __funnelshift_l(cg_float_bits(left), passed, 1);
            }
            keep_passed(batch, rows, first, passed, [&](uint32_t i) {
                return cg_upper_bound(dot_of(element<AT_ONCE>(sums + first, i)),
                                      i & 2 ? own[1] : own[0], i & 2 ? errors[1] : errors[0],
                                      terms[query_of_sum(first + i)]) +
                       (CENTRES ? *centre_term(first + i) : 0);
            });
        }
    }
};

} // namespace cgrt

#endif
