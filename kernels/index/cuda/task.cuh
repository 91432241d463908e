// One query in one group, and the rows of a phase, as every step of a search sees them.
#ifndef CG_KERNELS_INDEX_CUDA_TASK_CUH
#define CG_KERNELS_INDEX_CUDA_TASK_CUH

#include "index/cuda/centring.cuh"
#include "index/cuda/query_lines.cuh"

namespace cgrt
{

// The level at which a phase scans codes: the highest of those that cost least.
DEVICE_INLINE uint32_t level_of(const cg_batch &batch, uint32_t group, uint32_t phase)
{
    const cg_group &state = batch.group_states[group];
    uint32_t chosen = CG_TOP_LEVEL;
    float least = INFINITY;
#pragma unroll
    for (int level = CG_TOP_LEVEL; level >= 0; level--) {
        const float cost = state.scan_costs[level] + state.passing_costs[phase][level];
        chosen = cost < least ? level : chosen;
        least = fminf(cost, least);
    }
    return phase ? chosen : CG_TOP_LEVEL;
}

// A pass over the rows costs a little more than reading each once, for each tile of queries.
DEVICE_INLINE bool runs_product(const cg_batch &batch, uint32_t group)
{
    const cg_group &state = batch.group_states[group];
    const uint64_t passes = DIV_CEIL(state.product_queries, CG_PRODUCT_CHUNK);
    return passes && state.product_saving >= passes * batch.table->rows * 9 / 8;
}

constexpr uint32_t LOADS_IN_FLIGHT = 12;

struct Task {
    const cg_batch &batch;
    uint32_t group;
    uint32_t query;

    DEVICE_INLINE uint32_t number() const
    {
        return group * batch.queries + query;
    }

    DEVICE_INLINE cg_task &state() const
    {
        return batch.tasks[number()];
    }

    DEVICE_INLINE const cg_part_state &part(uint32_t i) const
    {
        return batch.parts[group + i];
    }

    DEVICE_INLINE cg_coded_query &coded(uint32_t i) const
    {
        return batch.coded[(group + i) * batch.queries + query];
    }

    DEVICE_INLINE cg_candidate *candidates() const
    {
        return batch.candidates + uint64_t{number()} * batch.capacity;
    }

    // Calls use(candidate, place) for every `step`-th place, and for some blanks after the last. A
    // plain loop would wait for each load before it began the next.
    template <typename Use>
    DEVICE_INLINE void for_candidates(uint32_t first, uint32_t count, uint32_t step, Use use) const
    {
        const cg_candidate *list = candidates();
#pragma unroll 1
        for (; first < count; first += LOADS_IN_FLIGHT * step) {
            cg_candidate loaded[LOADS_IN_FLIGHT];
#pragma unroll
            for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
                loaded[i] = list[smaller(first + i * step, count - 1)];
#pragma unroll
            for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
                use({first + i * step < count ? loaded[i].bound : NAN, loaded[i].slot},
                    first + i * step);
        }
    }

    // A key that a row reaches, and the row's slot if that is its exact key.
    DEVICE_INLINE cg_candidate *probed() const
    {
        return batch.probed + uint64_t{number()} * batch.probes;
    }

    DEVICE_INLINE cg_candidate *scouted() const
    {
        return batch.scouted + uint64_t{number()} * batch.scouts;
    }

    DEVICE_INLINE uint32_t own_slot() const
    {
        return batch.own_slots ? batch.own_slots[batch.first_query + query] : CG_NO_SLOT;
    }

    DEVICE_INLINE bool wants(uint32_t slot) const
    {
        return cg_is_wanted(batch.masks, batch.first_query + query, slot);
    }

    DEVICE_INLINE float given_key(const cg_part &given, uint32_t slot) const
    {
        const float key =
            given.given_keys[uint64_t{batch.first_query + query} * batch.table->slots + slot];
        return key == -INFINITY ? NAN : key;
    }

    // A key that is given is its own bound, with room for the rounding of a sum.
    DEVICE_INLINE float given_bound(const cg_part &given, uint32_t slot) const
    {
        const float key = slot == CG_NO_SLOT ? NAN : given_key(given, slot);
        return key + fabsf(key) * static_cast<float>(CG_ALLOWANCE);
    }

    DEVICE_INLINE bool is_finite() const
    {
        bool finite = true;
#pragma unroll 1
        for (uint32_t i = 0; i < batch.group_parts; i++)
            finite &= coded(i).squares <= DBL_MAX;
        return finite;
    }

    DEVICE_INLINE bool has_hits() const
    {
        return is_finite() && !state().blank;
    }

    // What a summed bound leaves out.
    DEVICE_INLINE cg_constant constant() const
    {
        cg_constant sum = {0, 0};
#pragma unroll 1
        for (uint32_t i = 0; i < batch.group_parts; i++) {
            const double share = part(i).weight_share;
            sum.value += share == 0 ? 0 : share * coded(i).constant.value;
            sum.slack += share == 0 ? 0 : share * coded(i).constant.slack;
        }
        return sum;
    }

    // A row whose summed bound is below this has a key below `least_key`.
    DEVICE_INLINE float threshold_for(float least_key) const
    {
        // Keys that overflow tie, as do those that vanish.
        return cg_threshold_for((fminf(least_key, FLT_MAX) - 0x1p-149) / batch.total_weight,
                                constant());
    }

    DEVICE_INLINE float scan_threshold() const
    {
        const float guess = batch.round == CG_OVER_CODES ? state().guessed_key : -INFINITY;
        return threshold_for(fmaxf(state().least_key, guess));
    }

    // Heavy tasks leave the first round together, once that saves about a pass over the rows.
    DEVICE_INLINE bool has_given_up() const
    {
        const cg_group &all = batch.group_states[group];
        const uint64_t passes = DIV_CEIL(all.heavy_tasks[batch.phase], CG_PRODUCT_CHUNK);
        return state().gave_up[batch.round] ||
               (batch.round == CG_OVER_CODES && state().heavy &&
                all.heavy_rows[batch.phase] > passes * batch.table->rows * 7 / 8);
    }

    // The list's last entries are the bitmap of a task that spills.
    DEVICE_INLINE uint32_t mark_entries() const
    {
        return DIV_CEIL(batch.table->slots, 8 * sizeof(cg_candidate));
    }

    DEVICE_INLINE uint32_t list_room() const
    {
        return batch.capacity - (state().spills[batch.round] ? mark_entries() : 0);
    }

    DEVICE_INLINE uint32_t *marks() const
    {
        return reinterpret_cast<uint32_t *>(candidates() + batch.capacity - mark_entries());
    }

    static DEVICE_INLINE void mark(cg_candidate *list_end, uint32_t slot)
    {
        atomicOr(reinterpret_cast<uint32_t *>(list_end) + slot / 32, 1U << slot % 32);
    }
};

// The slots that a round searches: those listed or, with no list, the live ones below `count`.
struct Rows {
    const uint32_t *selected;
    uint32_t count;

    Rows() = default;

    DEVICE_INLINE Rows(const cg_batch &batch, cg_round round)
    {
        const bool thinned = round == CG_OVER_ROWS && batch.table->thinned;
        selected = thinned ? batch.twins.kept : batch.selected;
        count = thinned ? batch.table->thinned_rows : batch.table->rows;
    }

    // CG_NO_SLOT past the end. The slot need not be live.
    DEVICE_INLINE uint32_t slot(uint32_t place) const
    {
        return place >= count ? CG_NO_SLOT : (selected ? selected[place] : place);
    }

    DEVICE_INLINE uint32_t live_slot(const cg_batch &batch, uint32_t place) const
    {
        const uint32_t found = slot(place);
        return found == CG_NO_SLOT || selected || cg_is_live(batch.table->live, found) ? found
                                                                                       : CG_NO_SLOT;
    }
};

// A phase has every 2^shift-th unit, except those that an earlier phase had. The first is a sample
// of at most `sample_units`, and the shifts then fall evenly to 0. A sample for a guess is scanned
// again with the rest. It takes its units unevenly, so that rows in a cycle cannot mislead it.
struct Phase {
    static constexpr uint32_t GOLDEN_RATIO = 0x9E3779B9;
    Rows rows;
    uint32_t shift;
    // This phase and those before it have so many times the units of those; 0 if it has them too.
    uint32_t growth;
    // A unit is moved on by less than this.
    uint32_t unevenness;
    uint32_t units_so_far;
    uint32_t units;
    bool keeps_all;

    Phase() = default;

    DEVICE_INLINE Phase(const cg_batch &batch, uint32_t number) : rows(batch, batch.round)
    {
        const uint32_t all = DIV_CEIL(rows.count, CG_UNIT_ROWS);
        const uint32_t sample = batch.sample_units[batch.round];
        const uint32_t first_shift = all > sample ? 32 - __clz((all - 1) / sample) : 0;
        // A filter may leave too few rows for all the planned phases. The spare ones get no units.
        const uint32_t last = batch.phases[batch.round] - 1;
        const uint32_t needed = DIV_CEIL(larger(first_shift, 2U) - 1, batch.growth_shift);
        const uint32_t steps = smaller(needed, last);
        const auto shift_of = [&](uint32_t phase) {
            return last ? first_shift * smaller(last - phase, steps) / steps : 0;
        };
        shift = shift_of(number);
        const bool guesses = cg_round_guesses(&batch);
        growth = number && !guesses ? 1U << (shift_of(number - 1) - shift) : 0;
        unevenness = guesses ? 1U << shift : 0;
        units_so_far = DIV_CEIL(all, 1U << shift);
        units = units_so_far - (growth ? DIV_CEIL(units_so_far, growth) : 0);
        keeps_all = cg_keeps_all(&batch, number);
    }

    // Of one of the phase's units, among the rows.
    DEVICE_INLINE uint32_t first_place(uint32_t unit) const
    {
        const uint32_t number = growth ? unit + unit / (growth - 1) + 1 : unit;
        const uint32_t moved = __umulhi(number * GOLDEN_RATIO, unevenness);
        return ((number << shift) + moved) * CG_UNIT_ROWS;
    }
};

} // namespace cgrt

#endif
