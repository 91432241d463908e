// Scouting: a look at the high plane of the first two blocks, for an eighth of the rows. With steep
// axes that shows which are likely to be best, and scoring those gives a threshold that would take
// several phases. It follows the sample in one launch. Each block reports its likeliest row for
// each query, with an estimate in place of a bound.
#ifndef CG_KERNELS_INDEX_CUDA_SCOUT_CUH
#define CG_KERNELS_INDEX_CUDA_SCOUT_CUH

#include "index/cuda/course.cuh"
#include "index/cuda/sieve.cuh"

namespace cgrt
{

template <typename Engine> struct Scout {
    static constexpr uint32_t QUERIES = Engine::QUERIES;
    static constexpr uint32_t WARPS = Engine::WARPS;
    // The lower half of an estimate's bits name its row: the turn, the warp, and the place in the
    // unit.
    static constexpr uint32_t NAME_BITS = 0xFFFF;
    static constexpr uint32_t MOST_WARPS = 16;
    static constexpr uint32_t MOST_TURNS = (NAME_BITS + 1) / MOST_WARPS / CG_UNIT_ROWS;
    static_assert(WARPS <= MOST_WARPS && Engine::UNITS == 1);

    const cg_batch &batch;
    const Course &course;
    const Rows rows;
    uint32_t turns;
    // It takes one of each so many units.
    uint32_t stride;
    // For the thread's own queries.
    float best[QUERIES / 4];

    DEVICE_INLINE Scout(const cg_batch &searching, const Course &shared)
        : batch(searching), course(shared), rows(course.phase.rows)
    {
        const uint32_t units = DIV_CEIL(rows.count, CG_UNIT_ROWS);
        const uint32_t warps = gridDim.y * WARPS;
        turns = smaller(DIV_CEIL(units / 8, warps), MOST_TURNS);
        stride = DIV_CEIL(units, larger(turns * warps, 1U));
#pragma unroll
        for (float &estimate : best)
            estimate = -INFINITY;
    }

    DEVICE_INLINE uint32_t first_place(uint32_t turn, uint32_t warp) const
    {
        const uint32_t number = (turn * WARPS + warp) * gridDim.y + blockIdx.y;
        const uint32_t moved = __umulhi(number * Phase::GOLDEN_RATIO, stride);
        return (number * stride + moved) * CG_UNIT_ROWS;
    }

    // One turn's rows, and what has been sent for of them.
    struct Sighting {
        RowPair pair;
        PairTerms terms;
        LoadedCodes<1> codes;
    };

    DEVICE_INLINE Sighting send_for(uint32_t turn) const
    {
        const RowPair pair(rows, first_place(turn, warp_id()), turn < turns);
        Sighting sighting = {pair, PairTerms(pair, course.terms, course.live)};
        const CodeCursor<1> cursor(course.source, {}, {pair});
        // The cache keeps these for the scan that follows.
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            stream(sighting.codes.halves[i / 2][i % 2],
                   cursor.high[0][i % 2] + i / 2 * PLANE_BLOCK_STEP);
        return sighting;
    }

    // A row that is not searched has an estimate of NaN.
    DEVICE_INLINE void look_at(uint32_t turn, const uint32_t (&sums)[QUERIES / 2],
                               const cg_row_terms (&own)[2], const cg_query_terms *queries)
    {
        const uint32_t name = (turn * MOST_WARPS + warp_id()) * CG_UNIT_ROWS + lane_id() / 4;
#pragma unroll
        for (uint32_t sum = 0; sum < QUERIES / 2; sum++) {
            const cg_row_terms row = own[sum / 2 % 2];
            const cg_query_terms &query = queries[query_of_sum(sum)];
            const float estimate =
                fmaf(static_cast<float>(static_cast<int32_t>(sums[sum])) * row.scale, query.scale,
                     query.share * row.offset);
            float &kept = best[sum / 4 * 2 + sum % 2];
            kept = fmaxf(kept, cg_float_from_bits((cg_float_bits(estimate) & ~NAME_BITS) |
                                                  (name + sum / 2 % 2 * 8)));
        }
    }

    // The whole block calls this.
    DEVICE_INLINE void report() const
    {
        __shared__ uint32_t orders[QUERIES];
        if (threadIdx.x < QUERIES)
            orders[threadIdx.x] = 0;
        __syncthreads();
#pragma unroll
        for (uint32_t i = 0; i < QUERIES / 4; i++)
            if (best[i] > -INFINITY)
                atomicMax(&orders[query_of_sum(i / 2 * 4 + i % 2)], ordered(best[i]));
        __syncthreads();
        const Task task = {batch, blockIdx.z, blockIdx.x * QUERIES + threadIdx.x};
        if (threadIdx.x >= QUERIES || task.query >= batch.queries)
            return;
        const float estimate = unordered(orders[threadIdx.x]);
        const uint32_t name = cg_float_bits(estimate) & NAME_BITS;
        const uint32_t unit = name / CG_UNIT_ROWS;
        task.scouted()[blockIdx.y] = {
            estimate,
            rows.slot(first_place(unit / MOST_WARPS, unit % MOST_WARPS) + name % CG_UNIT_ROWS)};
    }

    // A warp that has had a share of the sample skips some turns, to end with the others.
    DEVICE_INLINE void run(Engine &engine, const cg_query_terms *queries, bool is_late)
    {
        uint32_t turn = is_late ? smaller(turns, 5U) : 0;
#pragma unroll 1
        for (Sighting next = send_for(turn); turn < turns; turn++) {
            const cg_row_terms own[] = {next.terms.of(next.pair, 0), next.terms.of(next.pair, 1)};
            uint32_t codes[2][1][16];
            next.codes.template decode<false>(0, codes[0]);
            next.codes.template decode<false>(1, codes[1]);
            next = send_for(turn + 1);
            uint32_t sums[1][QUERIES / 2] = {};
            engine.multiply(sums, codes[0], 0);
            weigh_lead(sums, course.source.lead_weight);
            engine.multiply(sums, codes[1], 1);
            look_at(turn, sums[0], own, queries);
        }
        report();
    }
};

} // namespace cgrt

#endif
