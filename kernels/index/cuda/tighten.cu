// Raises each task's threshold after a scan, drops the candidates below it, and plans what follows.
// Bound by latency, so nothing is sorted: the k-th best of any rows is a true threshold. The
// candidates are dealt out into hands like cards, and the best of each hand is probed for a key
// that it surely reaches. The task's last block to end takes the k-th of those, and does the rest.
#include "index/cuda/digits.cuh"
#include "index/cuda/next_phase.cuh"
#include "index/cuda/product_query.cuh"
#include "index/cuda/refine.cuh"
#include "index/cuda/row_keys.cuh"

namespace cgrt
{
namespace
{

// The largest k for which the second round's probes read rows.
constexpr uint32_t MOST_EXACT_PROBES = 32;

// The candidate with the highest bound in this lane's hand. A warp has `hands` of them. Each round
// of the deal starts at another hand, or rows in a cycle would leave some with none of the best.
DEVICE_INLINE uint32_t best_of_hand(const Task &task, const cg_candidate *list, uint32_t count,
                                    uint32_t hand, uint32_t hands)
{
    const uint32_t all_hands = task.batch.probes;
    const uint32_t own_slot = task.own_slot();
    const uint32_t step = WARP_SIZE / hands;
    const auto place_in = [&](uint32_t round) {
        const uint32_t moved = hand + __umulhi(round * round * Phase::GOLDEN_RATIO, all_hands);
        return round * all_hands + moved - (moved < all_hands ? 0 : all_hands);
    };
    uint64_t best = 0;
#pragma unroll 1
    for (uint32_t first = lane_id() / hands; hand < all_hands && first * all_hands < count;
         first += LOADS_IN_FLIGHT * step) {
        cg_candidate loaded[LOADS_IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
            loaded[i] = list[smaller(place_in(first + i * step), count - 1)];
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++) {
            const uint32_t place = place_in(first + i * step);
            if (place < count && loaded[i].slot != own_slot)
                best = larger(best, uint64_t{ordered(loaded[i].bound)} << 32 | place);
        }
    }
    for (uint32_t offset = hands; offset < WARP_SIZE; offset *= 2)
        best = larger<uint64_t>(best, __shfl_xor_sync(FULL_MASK, best, offset));
    return best >> 32 ? static_cast<uint32_t>(best) : UINT32_MAX;
}

// The product's bounds are so tight that no second look is needed.
DEVICE_INLINE float key_below_product(const Task &task, cg_candidate candidate)
{
    const cg_part_state &part = task.part(0);
    const cg_coded_query &coded = task.coded(0);
    return static_cast<float>(part.part.weight *
                              key_below(part, coded.constant, candidate.bound,
                                        cg_uncoded_terms(row_terms(part, candidate.slot)), FLT_MIN,
                                        coded.product_terms));
}

// Rows are read where they are at hand and worth it: at the end of the first round, where the
// probes then become hits in place of their candidates; for scouted rows; in tight clusters; and
// after that round has shown the data to be hard. The product's bound on a sum gives no lower one,
// so that always reads them.
DEVICE_INLINE void probe(const Task &task, uint32_t count, uint32_t hands)
{
    const cg_batch &batch = task.batch;
    const bool over_codes = batch.round == CG_OVER_CODES;
    // Scouts see little of a query that lies mostly beyond the lowest rung.
    const cg_query_terms &lowest = task.coded(0).terms[0];
    const bool scouted = cg_scouts_now(&batch) && lowest.length >= 0.75F * lowest.error;
    const cg_candidate *list = scouted ? task.scouted() : task.candidates();
    const bool worth_reading =
        over_codes ? scouted || cg_is_last_phase(&batch) || cg_has_centres(&task.part(0).view.codes)
                   : batch.runs[CG_OVER_CODES] && batch.k <= MOST_EXACT_PROBES;
    const bool exact =
        (batch.rows_are_near && worth_reading) || (!over_codes && batch.group_parts > 1);
    const uint32_t warps = blockDim.x / WARP_SIZE;
    for (uint32_t first = (warp_id() * gridDim.x + blockIdx.x) * hands; first < batch.probes;
         first += gridDim.x * warps * hands) {
        const uint32_t hand = first + lane_id() % hands;
        const uint32_t place =
            over_codes && batch.picks_probes
                ? task.probed()[smaller(hand, batch.probes - 1)].slot
                : best_of_hand(task, list, scouted ? batch.scouts : count, hand, hands);
        const bool owns = static_cast<uint32_t>(lane_id()) < hands && hand < batch.probes;
        const bool found = owns && place != UINT32_MAX;
        const cg_candidate best = found ? list[place] : cg_candidate{};
        const bool becomes_hit = found && exact && over_codes && cg_is_last_phase(&batch);
        if (becomes_hit)
            task.candidates()[place].bound = NAN;
        float key = NAN;
        if (exact)
            key = summed_key(task, found, best.slot);
        else if (over_codes)
            key = refine(task, found, best.slot).lower;
        else if (found)
            key = key_below_product(task, best);
        if (owns)
            task.probed()[hand] = {key, becomes_hit ? best.slot : CG_NO_SLOT};
    }
}

// Moves the candidates that reach the true threshold to the front.
DEVICE_INLINE Kept keep_reaching(const Task &task, uint32_t count, NowAndLater<float> thresholds)
{
    __shared__ Kept kept;
    cg_candidate *candidates = task.candidates();
    if (threadIdx.x == 0)
        kept = {0, 0};
    __syncthreads();
    uint32_t later = 0;
    for (uint32_t first = 0; first < count; first += blockDim.x * LOADS_IN_FLIGHT) {
        cg_candidate loaded[LOADS_IN_FLIGHT];
        uint32_t staying = 0;
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++) {
            const uint32_t place = first + i * blockDim.x + threadIdx.x;
            loaded[i] = place < count ? load_fresh(candidates + place) : cg_candidate{NAN, 0};
        }
#pragma unroll
        for (cg_candidate candidate : loaded) {
            staying += candidate.bound >= thresholds.now;
            later += candidate.bound >= thresholds.later;
        }
        uint32_t place = staying ? atomicAdd(&kept.now, staying) : 0;
        __syncthreads();
#pragma unroll
        for (cg_candidate candidate : loaded)
            if (candidate.bound >= thresholds.now)
                candidates[place++] = candidate;
    }
    later = __reduce_add_sync(FULL_MASK, later);
    if (lane_id() == 0)
        atomicAdd(&kept.later, later);
    __syncthreads();
    return kept;
}

// The keys that so many of the probes reach, or NaN. A rank of 0 is not looked for.
DEVICE_INLINE float2 probed_at_ranks(const Task &task, uint2 ranks)
{
    __shared__ __align__(16) uint32_t orders[CG_LARGE_BLOCK];
    const uint32_t probes = task.batch.probes;
    const auto key_at = [&](uint32_t hand) { return load_fresh(task.probed() + hand).bound; };
    if (probes > blockDim.x)
        return {kth_of_many(probes, ranks.x, 0, key_at),
                ranks.y ? kth_of_many(probes, ranks.y, 0, key_at) : NAN};
    const uint2 found = ranked_orders(threadIdx.x < probes ? ordered(key_at(threadIdx.x)) : 0,
                                      probes, ranks, orders);
    return {unordered(found.x), unordered(found.y)};
}

// In the first round, `survey` is the task's, or for the first phase has its levels measured.
DEVICE_INLINE void settle(const Task &task, const Phase &phase, uint32_t count, cg_survey &survey)
{
    const cg_batch &batch = task.batch;
    cg_task &state = task.state();
    const bool over_codes = batch.round == CG_OVER_CODES;
    const bool plans = !cg_is_last_phase(&batch);
    const bool foresees = plans && over_codes && batch.k && batch.runs[CG_OVER_ROWS];
    const bool is_range = !batch.k && over_codes;
    const uint32_t level = over_codes ? level_of(batch, task.group, batch.phase) : CG_TOP_LEVEL;
    const bool was_spilling = state.spills[batch.round];
    const float later_rank =
        foresees ? ceilf(static_cast<float>(batch.k) / NextPhase(batch, phase).growth) : 0;
    float least_key = state.least_key;
    const float2 keys = batch.k
                            ? probed_at_ranks(task, {batch.k, static_cast<uint32_t>(later_rank)})
                            : float2{NAN, NAN};
    least_key = fmaxf(least_key, keys.x);
    const float threshold = task.threshold_for(least_key);
    NowAndLater<float> thresholds = {threshold, INFINITY};
    if (is_range)
        thresholds.later = threshold + survey.rises[level] + 2 * survey.error;
    if (foresees)
        thresholds.later = task.threshold_for(fmaxf(least_key, keys.y)) + survey.error;
    if (plans && over_codes && batch.phase == 0) {
        count_sample(task, count, threshold, survey);
        if (warp_id() == 0)
            copy_in_warp(survey_of(task), survey);
    }
    const Kept kept = keep_reaching(task, count, thresholds);
    if (threadIdx.x == 0) {
        state.least_key = least_key;
        if (is_range && kept.now)
            state.hit_share = static_cast<float>(kept.later) / static_cast<float>(kept.now);
        if (over_codes && !plans && least_key < state.guessed_key)
            state.gave_up[CG_OVER_CODES] = true;
        state.marked[batch.round] += phase.keeps_all ? 0 : state.candidates[batch.round] - count;
        state.candidates[batch.round] = kept.now;
    }
    if (!plans)
        return;
    __syncwarp();
    const bool overflows =
        warp_id() == 0 && plan_next_phase(task, phase, level, kept, threshold, survey);
    if (__syncthreads_or(overflows) && !was_spilling)
        start_spilling(task, kept.now);
}

// After the first round: a task joins the second if that would read fewer rows for it.
DEVICE_INLINE void consider_product(const Task &task)
{
    __shared__ uint32_t place;
    const cg_batch &batch = task.batch;
    cg_task &state = task.state();
    if (threadIdx.x == 0) {
        const uint64_t rows = batch.table->rows;
        const uint64_t left =
            uint64_t{state.candidates[CG_OVER_CODES]} + state.marked[CG_OVER_CODES];
        const uint64_t reads = state.gave_up[CG_OVER_CODES] ? rows : left * 5 / 4;
        const uint64_t unavoidable =
            4 * uint64_t{batch.k} +
            static_cast<uint64_t>(state.hit_share * static_cast<float>(left));
        cg_group &group = batch.group_states[task.group];
        place = UINT32_MAX;
        if (reads > rows / CG_PRODUCT_CHUNK + unavoidable && needs_rows(task) &&
            isfinite(task.constant().slack)) {
            state.wants_product = true;
            place = atomicAdd(&group.product_queries, 1);
            atomicAdd(&group.product_saving, reads - unavoidable);
        }
    }
    __syncthreads();
#pragma unroll 1
    for (uint32_t i = 0; place != UINT32_MAX && i < batch.group_parts; i++)
        if (is_multiplied(task.part(i)))
            write_product_query(task, task.part(i), task.coded(i), place);
}

// Tasks go by blockIdx.y and z. Each warp takes `hands` at a time, a power of two.
__global__ void __launch_bounds__(CG_LARGE_BLOCK, CG_RESIDENT_THREADS / CG_LARGE_BLOCK)
    tighten(const __grid_constant__ cg_batch batch, const uint32_t hands)
{
    __shared__ cg_survey survey;
    wait_for_previous_kernel();
    const Task task = {batch, blockIdx.z, blockIdx.y};
    cg_task &state = task.state();
    if (batch.round == CG_OVER_ROWS && !(state.wants_product && runs_product(batch, task.group)))
        return;
    const Phase phase(batch, batch.phase);
    const bool is_last = cg_is_last_phase(&batch);
    if (!phase.units && !is_last)
        return;
    const uint32_t found =
        phase.keeps_all ? phase.units * CG_UNIT_ROWS : state.candidates[batch.round];
    const uint32_t count = smaller(found, task.list_room());
    const bool lost = task.has_given_up() || (found > count && !state.spills[batch.round]);
    // Any block may be the last, so each has its last warp fetch the survey while the others probe.
    if (!lost && batch.round == CG_OVER_CODES && (!is_last || !batch.k) &&
        threadIdx.x >= blockDim.x - WARP_SIZE) {
        if (batch.phase == 0)
            measure_levels(task, count, survey);
        else
            copy_in_warp(survey, survey_of(task));
    }
    if (!lost)
        probe(task, count, hands);
    if (!is_last_block(&state.tickets, gridDim.x))
        return;
    if (!lost)
        settle(task, phase, count, survey);
    else if (threadIdx.x == 0)
        state.gave_up[batch.round] = true;
    if (is_last && batch.round == CG_OVER_CODES && batch.runs[CG_OVER_ROWS])
        consider_product(task);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_tighten(cg_launch on, const cg_batch *batch)
{
    const uint32_t warps = batch->threads / WARP_SIZE;
    const uint32_t resident = on.gpu->sm_count * (CG_RESIDENT_THREADS / batch->threads);
    const uint32_t blocks = larger(
        smaller(DIV_CEIL(batch->probes, warps - 1), resident / (batch->queries * batch->groups)),
        1U);
    // Only the first of the picked probes are taken, so they go round the warps a few at a time.
    const uint32_t most_hands =
        batch->round == CG_OVER_CODES && batch->picks_probes ? 4 : WARP_SIZE;
    uint32_t hands = 1;
    while (hands < most_hands && 2 * hands * blocks * warps <= batch->probes)
        hands *= 2;
    return launch<tighten>(on, dim3(blocks, batch->queries, batch->groups), batch->threads, *batch,
                           hands);
}
