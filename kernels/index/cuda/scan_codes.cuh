// The scan of the codes, around either kind of tensor-core instruction.
//
// A warp owns one or two units of rows at a time, and loads their codes straight into registers,
// several blocks ahead. The order of columns does not matter as long as the queries share it. No
// warp waits for another.
//
// An Engine has QUERIES, MASKED, WARPS, UNITS for each warp, and TEAM warps that run in step.
// start(part) points it at a part's queries, and multiply(sums, codes, block) adds one block's
// products.
#ifndef CG_KERNELS_INDEX_CUDA_SCAN_CODES_CUH
#define CG_KERNELS_INDEX_CUDA_SCAN_CODES_CUH

#include "index/cuda/code.cuh"
#include "index/cuda/sieve.cuh"

namespace cgrt
{

// What stays the same while a block scans. The columns are those of its first part.
struct Course {
    Phase phase;
    // The blocks that share the rows.
    uint32_t slices;
    CodeSource source;
    const cg_row_terms *terms;
    const uint32_t *live;
};

// Spaces that are searched separately share the SMs by their widths, where there are enough. A
// block costs some microseconds to start, so a wave of them for each space would be slow.
__host__ __device__ inline uint32_t slices_for(const cg_batch &batch, uint32_t blocks)
{
    if (batch.scan_slices < 2 * batch.groups)
        return batch.scan_slices;
    return 1 +
           (batch.scan_slices - batch.groups) * (blocks + 1) / (batch.all_blocks + batch.groups);
}

template <typename Engine, cg_plane RUNG> struct CodeScan {
    static constexpr int UNITS = Engine::UNITS;
    static constexpr uint32_t SUMS = Engine::QUERIES / 2;
    static constexpr uint32_t AHEAD = LoadedCodes<UNITS, RUNG>::BLOCKS;
    using BlockSieve = Sieve<Engine::QUERIES, Engine::WARPS, Engine::MASKED>;

    const cg_batch &batch;
    const Course &course;
    Engine &engine;
    BlockSieve &sieve;
    LoadedCodes<UNITS, RUNG> loaded = {};
    CodeCursor<UNITS> cursor = {};
    RowPair rows[UNITS] = {};
    RowPair next_rows[UNITS] = {};

    // The last loads are for the source and rows that follow.
    DEVICE_INLINE void multiply(uint32_t (&sums)[UNITS][SUMS], uint32_t blocks,
                                const CodeSource &next_source, const RowPair (&following)[UNITS])
    {
#pragma unroll 1
        for (uint32_t first = 0; first == 0 || first < blocks; first += AHEAD) {
            if (first + AHEAD >= blocks)
                cursor = CodeCursor<UNITS>(next_source, following);
            uint32_t codes[UNITS][16];
            loaded.decode(0, codes);
            const auto later = loaded.aside();
            loaded.load(cursor);
#pragma unroll
            for (uint32_t b = 0; b < AHEAD; b++) {
                if (first + b >= blocks)
                    break;
                if (b)
                    later.decode(b, codes);
                engine.multiply(sums, codes, first + b);
            }
        }
    }

    static DEVICE_INLINE float bound(uint32_t sum, cg_row_terms row, cg_query_terms query)
    {
        return cg_upper_bound(static_cast<float>(static_cast<int32_t>(sum)), row,
                              cg_row_error(row, RUNG), query);
    }

    DEVICE_INLINE void scan_one_part(uint32_t unit)
    {
#pragma unroll
        for (const RowPair &pair : rows)
            sieve.expect(batch, pair);
        // Where registers allow, the terms are on their way while the codes are multiplied.
        PairTerms terms;
        if (UNITS == 1)
            terms = PairTerms(rows[0], course.terms, course.live);
        uint32_t sums[UNITS][SUMS] = {};
        multiply(sums, course.source.blocks, course.source, next_rows);
#pragma unroll
        for (int u = 0; u < UNITS; u++) {
            if (UNITS > 1)
                terms = PairTerms(rows[u], course.terms, course.live);
            const cg_row_terms own[] = {terms.of(rows[u], 0), terms.of(rows[u], 1)};
            sieve.sift(batch, course.phase, unit + u, rows[u], [&](uint32_t sum) {
                return bound(sums[u][sum], own[sum / 2 % 2], sieve.terms[query_of_sum(sum)]);
            });
        }
    }

    // The parts' bounds add up.
    DEVICE_INLINE void scan_all_parts(uint32_t unit, const uint32_t *live)
    {
        static_assert(UNITS == 1);
        float totals[SUMS] = {};
        for (uint32_t i = 0; i < batch.group_parts; i++) {
            const cg_part_state &part = batch.parts[i];
            const bool last = i + 1 == batch.group_parts;
            const bool given = part.part.given_keys;
            const RowPair following[] = {last ? next_rows[0] : rows[0]};
            const PairTerms terms = given ? PairTerms{} : PairTerms(rows[0], terms_of(part), live);
            uint32_t sums[1][SUMS] = {};
            engine.start(part);
            multiply(sums, source_of(part).blocks, source_of(batch.parts[last ? 0 : i + 1]),
                     following);
#pragma unroll
            for (uint32_t sum = 0; sum < SUMS; sum++) {
                const Task task = {
                    batch, 0,
                    smaller(blockIdx.x * Engine::QUERIES + query_of_sum(sum), batch.queries - 1)};
                const uint32_t slot = rows[0].slots[sum / 2 % 2];
                const float own = given ? task.given_bound(part.part, slot)
                                        : bound(sums[0][sum], terms.of(rows[0], sum / 2 % 2),
                                                task.coded(i).terms);
                totals[sum] = fmaf(static_cast<float>(part.weight_share), own, totals[sum]);
            }
        }
        sieve.sift(batch, course.phase, unit, rows[0], [&](uint32_t sum) { return totals[sum]; });
    }

    // Teams go round the blocks first, so that a small phase still uses every multiprocessor.
    template <bool SUMMED> DEVICE_INLINE void run(uint32_t warp)
    {
        constexpr uint32_t TEAM_UNITS = Engine::TEAM * UNITS;
        const uint32_t step = course.slices * Engine::WARPS * UNITS;
        const uint32_t in_team = warp % Engine::TEAM * UNITS;
        const cg_part_state &part = batch.parts[blockIdx.z];
        const CodeSource &source = course.source;
        engine.start(part);
        uint32_t first = (warp / Engine::TEAM * course.slices + blockIdx.y) * TEAM_UNITS;
#pragma unroll
        for (int u = 0; u < UNITS; u++)
            next_rows[u] = RowPair(course.phase, first + in_team + u);
        cursor = CodeCursor<UNITS>(source, next_rows);
        loaded.load(cursor);
        for (; first < course.phase.units; first += step) {
#pragma unroll
            for (int u = 0; u < UNITS; u++) {
                rows[u] = next_rows[u];
                next_rows[u] = RowPair(course.phase, first + step + in_team + u);
            }
            if constexpr (SUMMED)
                scan_all_parts(first + in_team, course.live);
            else
                scan_one_part(first + in_team);
        }
        sieve.close(batch);
    }
};

// The block's queries go by blockIdx.x, its rows by y, and its group by z. `prepare` is called
// once the block is known to have work.
template <typename Engine, bool SUMMED, typename Prepare>
DEVICE_INLINE void scan_codes(const cg_batch &batch, Engine &engine, uint32_t warp, Prepare prepare)
{
    __shared__ Sieve<Engine::QUERIES, Engine::WARPS, Engine::MASKED> sieve;
    __shared__ Course shared_course;
    wait_for_previous_kernel();
    if (threadIdx.x == 0) {
        const cg_part_state &part = batch.parts[blockIdx.z];
        const CodeSource source = source_of(part);
        shared_course = {Phase(batch, batch.phase),
                         batch.groups > 1 ? slices_for(batch, source.blocks) : gridDim.y, source,
                         terms_of(part), batch.table->live};
    }
    const bool coarse = is_coarse(batch, blockIdx.z, batch.phase);
    __syncthreads();
    // Two units' sums leave no registers for it.
    const std::conditional_t<Engine::UNITS == 1, Course, const Course &> course = shared_course;
    const uint32_t slices =
        smaller(course.slices, DIV_CEIL(course.phase.units, Engine::TEAM * Engine::UNITS));
    if (blockIdx.y >= slices || !sieve.open(batch, blockIdx.x * Engine::QUERIES, slices, coarse))
        return;
    prepare();
    if constexpr (Engine::QUERIES <= CG_MOST_COARSE_QUERIES) {
        if (coarse) {
            CodeScan<Engine, CG_HIGH_PLANE>{batch, course, engine, sieve}.template run<SUMMED>(
                warp);
            return;
        }
    }
    CodeScan<Engine, CG_LOW_PLANE>{batch, course, engine, sieve}.template run<SUMMED>(warp);
}

// Blocks with different queries pass over the same rows at about the same time, so most reads hit
// the L2 cache. The long last phase takes as many waves as it needs to leave few SMs idle.
inline dim3 plan_scan(const cg_gpu &gpu, cg_batch &batch, uint32_t block_queries)
{
    const uint32_t query_blocks = DIV_CEIL(batch.queries, block_queries);
    uint32_t slices = larger(gpu.sm_count / query_blocks, 1U);
    for (uint32_t waves = 1; cg_is_last_phase(&batch) && waves < 4 &&
                             slices * query_blocks * 100 < waves * gpu.sm_count * 95;)
        slices = larger(++waves * gpu.sm_count / query_blocks, 1U);
    batch.scan_slices = slices;
    return {query_blocks, batch.groups > 1 ? slices_for(batch, batch.widest_blocks) : slices,
            batch.groups};
}

} // namespace cgrt

#endif
