// The scan of the codes, around either kind of tensor-core instruction.
//
// A warp owns one or two units of rows at a time, and loads their codes straight into registers,
// several blocks ahead. The order of columns does not matter as long as the queries share it. No
// warp waits for another.
//
// An Engine has QUERIES, WARPS, UNITS for each warp, and TEAM warps that run in step. Unless it is
// GENERAL, it saves the registers that masks and centres take. start(part) points it at a part's
// queries, and multiply(sums, codes, block) adds one block's products. It may fetch the queries
// between send_for_queries(batch, blocks) and await_queries(blocks).
#ifndef CG_KERNELS_INDEX_CUDA_SCAN_CODES_CUH
#define CG_KERNELS_INDEX_CUDA_SCAN_CODES_CUH

#include "index/cuda/scout.cuh"

namespace cgrt
{

template <typename Engine> struct CodeScan {
    static constexpr int UNITS = Engine::UNITS;
    static constexpr uint32_t SUMS = Engine::QUERIES / 2;
    static constexpr uint32_t PAIRS = LoadedCodes<UNITS>::PAIRS;
    static constexpr uint32_t TEAM_UNITS = Engine::TEAM * UNITS;
    using BlockSieve = Sieve<Engine::QUERIES, Engine::WARPS, Engine::GENERAL>;

    const cg_batch &batch;
    const Course &course;
    Engine &engine;
    BlockSieve &sieve;
    LoadedCodes<UNITS> loaded = {};
    CodeCursor<UNITS> cursor = {};
    RowPair rows[UNITS] = {};
    RowPair next_rows[UNITS] = {};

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
    DEVICE_INLINE uint32_t first_unit_of_team(uint32_t warp) const
    {
        return (warp / Engine::TEAM * course.slices + blockIdx.y) * TEAM_UNITS;
    }

    template <bool SUMMED> DEVICE_INLINE void run(uint32_t warp)
    {
        const uint32_t in_team = warp % Engine::TEAM * UNITS;
        // This is read again each time, to save a register.
        const auto step = [&] { return course.slices * Engine::WARPS * UNITS; };
        uint32_t first = first_unit_of_team(warp);
        engine.start(batch.parts[blockIdx.z]);
#pragma unroll
        for (int u = 0; u < UNITS; u++)
            next_rows[u] = RowPair(course.phase, first + in_team + u);
        cursor = CodeCursor<UNITS>(course.source, course.rung, next_rows);
        loaded.load(cursor, course.policy);
        for (; first < course.phase.units; first += step()) {
#pragma unroll
            for (int u = 0; u < UNITS; u++) {
                rows[u] = next_rows[u];
                next_rows[u] = RowPair(course.phase, first + step() + in_team + u);
            }
            if constexpr (SUMMED)
                scan_all_parts(first + in_team, course.live);
            else
                scan_one_part(first + in_team);
        }
        sieve.close(batch);
    }
};

enum class Errand { ONE_PART, SUMMED, SCOUTING };

template <typename Engine, Errand ERRAND>
DEVICE_INLINE void scan_codes(const cg_batch &batch, Engine &engine, uint32_t warp)
{
    using Scan = CodeScan<Engine>;
    __shared__ typename Scan::BlockSieve sieve;
    wait_for_previous_kernel();
    const Course &course = read_course(batch, Engine::QUERIES, Scan::TEAM_UNITS);
    if (ERRAND != Errand::SCOUTING && blockIdx.y >= course.busy_slices)
        return;
    // The queries are on their way while the sieve is opened.
    engine.send_for_queries(batch, course.rung.high);
    const bool has_work =
        sieve.open(batch, blockIdx.x * Engine::QUERIES, course.busy_slices, course.level);
    engine.await_queries(course.rung.high);
    if (!has_work)
        return;
    Scan scan = {batch, course, engine, sieve};
    scan.template run<ERRAND == Errand::SUMMED>(warp);
    if constexpr (ERRAND == Errand::SCOUTING)
        Scout<Engine>(batch, course)
            .run(engine, sieve.terms, scan.first_unit_of_team(warp) < course.phase.units);
}

} // namespace cgrt

#endif
