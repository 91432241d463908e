// The scan of the codes, around either kind of tensor-core instruction.
//
// A warp owns one or two units of rows at a time, and loads their codes straight into registers,
// several blocks ahead. The order of columns does not matter as long as the queries share it. No
// warp waits for another.
//
// An Engine has QUERIES, WARPS, UNITS for each warp, and TEAM warps that run in step. Unless it is
// GENERAL, it saves the registers that masks and centres take. start(part) points it at a part's
// queries, and multiply(sums, codes, block) adds one block's products. With HEAD_STARTS,
// begin(sums, factors) comes before those, and a multiplying can be started and awaited apart.
#ifndef CG_KERNELS_INDEX_CUDA_SCAN_CODES_CUH
#define CG_KERNELS_INDEX_CUDA_SCAN_CODES_CUH

#include "index/cuda/code.cuh"
#include "index/cuda/head_start.cuh"

namespace cgrt
{

// What stays the same while a block scans. The columns are those of its first part.
struct Course {
    Phase phase;
    // The blocks that share the rows.
    uint32_t slices;
    uint32_t level;
    CodeSource source;
    cg_rung rung;
    const cg_row_terms *terms;
    // From the block's first query on; NULL with no centres.
    const float *centre_terms;
    const uint32_t *live;
    uint64_t policy;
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

template <typename Engine> struct CodeScan {
    static constexpr int UNITS = Engine::UNITS;
    static constexpr uint32_t SUMS = Engine::QUERIES / 2;
    static constexpr uint32_t PAIRS = LoadedCodes<UNITS>::PAIRS;
    static constexpr uint32_t ORIGIN = Engine::HEAD_STARTS ? START_ORIGIN_BITS : 0;
    using BlockSieve = Sieve<Engine::QUERIES, Engine::WARPS, Engine::GENERAL>;

    const cg_batch &batch;
    const Course &course;
    Engine &engine;
    BlockSieve &sieve;
    LoadedCodes<UNITS> loaded = {};
    CodeCursor<UNITS> cursor = {};
    RowPair rows[UNITS] = {};
    RowPair next_rows[UNITS] = {};
    // With head starts.
    PairTerms next_terms = {};

    static DEVICE_INLINE void weigh_lead(uint32_t (&sums)[UNITS][SUMS], int32_t weight)
    {
        const uint32_t offset = opaque(0 - ORIGIN * weight);
#pragma unroll
        for (uint32_t i = 0; i < UNITS * SUMS; i++)
            sums[i / SUMS][i % SUMS] = sums[i / SUMS][i % SUMS] * weight + offset;
    }

    // The last loads are for the source, rung and rows that follow.
    DEVICE_INLINE void multiply(uint32_t (&sums)[UNITS][SUMS], cg_rung rung,
                                const int32_t &lead_weight, const CodeSource &next_source,
                                const cg_rung &next_rung, const RowPair (&following)[UNITS])
    {
        RungLeft left(rung);
        uint32_t block = 0;
#pragma unroll 1
        do {
            if (!cursor.left.both)
                cursor = CodeCursor<UNITS>(next_source, next_rung, following);
            uint32_t codes[UNITS][16];
            loaded.decode_first(0, left.is_whole(), codes);
            const auto later = loaded.aside();
            loaded.load(cursor, course.policy);
#pragma unroll
            for (uint32_t pair = 0; pair < PAIRS && left.both; pair++) {
                if (pair)
                    later.decode_first(pair, left.is_whole(), codes);
                engine.multiply(sums, codes, block++);
                if (pair == 0 && block == 1 && lead_weight > 1)
                    weigh_lead(sums, lead_weight);
                if (!left.is_whole() && left.high() > 1) {
                    later.template decode<false>(2 * pair + 1, codes);
                    engine.multiply(sums, codes, block++);
                }
                left.pass_pair();
            }
        } while (left.both);
    }

    static DEVICE_INLINE float bound(uint32_t sum, cg_row_terms row, cg_rung rung,
                                     cg_query_terms query)
    {
        return cg_upper_bound(static_cast<float>(static_cast<int32_t>(sum)), row,
                              cg_row_error(row, cg_plane_of_all(rung)), query);
    }

    DEVICE_INLINE void sift(uint32_t unit, const RowPair &pair, const uint32_t (&sums)[SUMS],
                            const PairTerms &terms)
    {
        const cg_row_terms own[] = {terms.of(pair, 0), terms.of(pair, 1)};
        const cg_plane plane = cg_plane_of_all(course.rung);
        const bool has_centres = Engine::GENERAL && course.centre_terms;
        const uint32_t own_query = opaque(threadIdx.x) % 4 * 2;
        const auto centre_term_of = [&](uint32_t sum) {
            const uint32_t centre = cg_row_centre(sum & 2 ? own[1] : own[0]);
            return course.centre_terms + (centre * batch.padded_queries + own_query) +
                   (sum / 4 * 8 + sum % 2);
        };
        if (course.phase.keeps_all)
            sieve.keep_all(batch, course.phase, unit, pair, [&](uint32_t sum) {
                return bound(sums[sum], own[sum / 2 % 2], course.rung,
                             sieve.terms[query_of_sum(sum)]) +
                       (has_centres ? *centre_term_of(sum) : 0);
            });
        else if (has_centres)
            sieve.template sift_sums<true>(batch, pair, sums, own, plane, centre_term_of);
        else
            sieve.template sift_sums<false>(batch, pair, sums, own, plane, centre_term_of);
    }

    // For a rung of whole blocks, each of which is decoded while the last is multiplied.
    DEVICE_INLINE void multiply_whole(uint32_t (&sums)[1][SUMS])
    {
        const uint32_t blocks = course.rung.high;
        uint32_t codes[2][1][16];
#pragma unroll 1
        for (uint32_t block = 0;; block += 2) {
            if (!cursor.left.both)
                cursor = CodeCursor<1>(course.source, course.rung, next_rows);
            loaded.template decode<true>(0, codes[0]);
            engine.start_multiplying(sums, codes[0], block);
            loaded.load_pair(0, cursor, course.policy);
            if (block == 0 && course.source.lead_weight > 1) {
                engine.template await<0>(sums);
                weigh_lead(sums, course.source.lead_weight);
            }
            if (block + 1 == blocks) {
                loaded.load_pair(1, cursor, course.policy);
                break;
            }
            engine.template await<1>(sums);
            loaded.template decode<true>(2, codes[1]);
            engine.start_multiplying(sums, codes[1], block + 1);
            loaded.load_pair(1, cursor, course.policy);
            if (block + 2 == blocks)
                break;
            engine.template await<1>(sums);
        }
        engine.template await<0>(sums);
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
        multiply(sums, course.rung, course.source.lead_weight, course.source, course.rung,
                 next_rows);
#pragma unroll
        for (int u = 0; u < UNITS; u++)
            sift(unit + u, rows[u], sums[u],
                 UNITS == 1 ? terms : PairTerms(rows[u], course.terms, course.live));
    }

    DEVICE_INLINE void scan_with_head_start(uint32_t unit)
    {
        const HeadStart start({next_terms.of(rows[0], 0), next_terms.of(rows[0], 1)},
                              cg_plane_of_all(course.rung), engine.largest,
                              !course.phase.keeps_all);
        // Where registers allow, the next terms are on their way while the codes are multiplied.
        constexpr bool HAS_ROOM = Engine::WARPS <= 8;
        if (HAS_ROOM)
            next_terms = PairTerms(next_rows[0], course.terms, course.live);
        else if (const uint32_t slot =
                     lane_id() % 2 ? next_rows[0].slots[1] : next_rows[0].slots[0];
                 slot != CG_NO_SLOT)
            prefetch(course.terms + slot);
        uint32_t sums[1][SUMS];
        engine.begin(sums, start.factors);
        multiply_whole(sums);
        const uint32_t origin = course.source.lead_weight > 1 ? 0 : ORIGIN;
        if (start.is_given) {
            if (!HAS_ROOM)
                next_terms = PairTerms(next_rows[0], course.terms, course.live);
            sieve.sift_margins(batch, rows[0], sums[0], origin, start.scales);
            return;
        }
#pragma unroll
        for (uint32_t &sum : sums[0])
            sum -= origin;
        sift(unit, rows[0], sums[0], PairTerms(rows[0], course.terms, course.live));
        // Loading these again frees their registers for the sifting.
        next_terms = PairTerms(next_rows[0], course.terms, course.live);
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
            const cg_part_state &next = batch.parts[last ? 0 : i + 1];
            const cg_rung rung = part.rungs[course.level];
            multiply(sums, rung, part.lead_weight, source_of(next), next.rungs[course.level],
                     following);
#pragma unroll
            for (uint32_t sum = 0; sum < SUMS; sum++) {
                const Task task = {
                    batch, 0,
                    smaller(blockIdx.x * Engine::QUERIES + query_of_sum(sum), batch.queries - 1)};
                const uint32_t slot = rows[0].slots[sum / 2 % 2];
                const cg_row_terms row = terms.of(rows[0], sum / 2 % 2);
                const float own =
                    given ? task.given_bound(part.part, slot)
                          : bound(sums[0][sum], row, rung, task.coded(i).terms[course.level]) +
                                centre_term(task, part, row);
                // A bound may overflow, and a weight be 0.
                totals[sum] = fmaf(static_cast<float>(part.weight_share),
                                   own > FLT_MAX ? FLT_MAX : own, totals[sum]);
            }
        }
        sieve.sift(batch, course.phase, unit, rows[0], [&](uint32_t sum) { return totals[sum]; });
    }

    // Teams go round the blocks first, so that a small phase still uses every multiprocessor.
    template <bool SUMMED> DEVICE_INLINE void run(uint32_t warp)
    {
        constexpr uint32_t TEAM_UNITS = Engine::TEAM * UNITS;
        const uint32_t in_team = warp % Engine::TEAM * UNITS;
        // This is read again each time, to save a register.
        const auto step = [&] { return course.slices * Engine::WARPS * UNITS; };
        const cg_part_state &part = batch.parts[blockIdx.z];
        const CodeSource &source = course.source;
        engine.start(part);
        uint32_t first = (warp / Engine::TEAM * course.slices + blockIdx.y) * TEAM_UNITS;
#pragma unroll
        for (int u = 0; u < UNITS; u++)
            next_rows[u] = RowPair(course.phase, first + in_team + u);
        cursor = CodeCursor<UNITS>(source, course.rung, next_rows);
        loaded.load(cursor, course.policy);
        if (Engine::HEAD_STARTS)
            next_terms = PairTerms(next_rows[0], course.terms, course.live);
        for (; first < course.phase.units; first += step()) {
#pragma unroll
            for (int u = 0; u < UNITS; u++) {
                rows[u] = next_rows[u];
                next_rows[u] = RowPair(course.phase, first + step() + in_team + u);
            }
            if constexpr (SUMMED)
                scan_all_parts(first + in_team, course.live);
            else if constexpr (Engine::HEAD_STARTS)
                scan_with_head_start(first + in_team);
            else
                scan_one_part(first + in_team);
        }
        sieve.close(batch);
    }
};

// The block's queries go by blockIdx.x, its rows by y, and its group by z. `prepare(course,
// hurdles)` is called once the block is known to have work.
template <typename Engine, bool SUMMED, typename Prepare>
DEVICE_INLINE void scan_codes(const cg_batch &batch, Engine &engine, uint32_t warp, Prepare prepare)
{
    __shared__ Sieve<Engine::QUERIES, Engine::WARPS, Engine::GENERAL> sieve;
    __shared__ Course shared_course;
    wait_for_previous_kernel();
    if (threadIdx.x == 0) {
        const cg_part_state &part = batch.parts[blockIdx.z];
        const CodeSource source = source_of(part);
        const uint32_t level = level_of(batch, blockIdx.z, batch.phase);
        shared_course = {Phase(batch, batch.phase),
                         batch.groups > 1 ? slices_for(batch, source.blocks) : gridDim.y,
                         level,
                         source,
                         part.rungs[level],
                         terms_of(part),
                         cg_has_centres(&part.view.codes)
                             ? products_of(batch, part) + blockIdx.x * Engine::QUERIES
                             : nullptr,
                         batch.table->live,
                         cache_policy(batch.kept_share)};
    }
    __syncthreads();
    const Course &course = shared_course;
    const uint32_t slices =
        smaller(course.slices, DIV_CEIL(course.phase.units, Engine::TEAM * Engine::UNITS));
    if (blockIdx.y >= slices ||
        !sieve.open(batch, blockIdx.x * Engine::QUERIES, slices, course.level))
        return;
    prepare(course, sieve.hurdles);
    CodeScan<Engine>{batch, course, engine, sieve}.template run<SUMMED>(warp);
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
    batch.kept_share =
        query_blocks > 1 ? 1 : kept_code_share(gpu, batch.planned_rows, batch.all_blocks);
    return {query_blocks, batch.groups > 1 ? slices_for(batch, batch.widest_blocks) : slices,
            batch.groups};
}

} // namespace cgrt

#endif
