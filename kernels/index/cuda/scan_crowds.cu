// Takes over the second round where its rows crowd so tightly that a product as accurate as fp32
// cannot tell them apart. It multiplies them by the queries in float64, and is bound by that from
// about 32 queries on. A block owns a tile of queries, and in each turn gives every warp a unit of
// rows.
//
// Many such rows tie once their keys are rounded, so the threshold here is a whole hit, with its
// id. It rises within the one launch: rows are dealt into k hands, each of which remembers its
// best, and k rows are then as good as the worst of those.
#include "index/cuda/block.cuh"
#include "index/cuda/float64_product.cuh"
#include "index/cuda/sieve.cuh"

namespace cgrt
{
namespace
{

// Small blocks keep the tensor cores busy while one of them sifts or waits.
constexpr uint32_t WARPS = 4;
constexpr uint32_t BLOCKS_PER_SM = 3;
constexpr unsigned THREADS = WARPS * WARP_SIZE;
// Lane 4 g + t has rows g, g + 8 and so on, and columns 4 t to 4 t + 3 of every 16.
constexpr uint32_t OWN_ROWS = 2;
constexpr uint32_t UNIT_ROWS = 8 * OWN_ROWS;

// What a pass costs for a tile of queries, in rows that one query scores alone; and how many tiles
// times rows one launch may multiply.
struct Costs {
    float pass;
    uint64_t most_rows;
};

DEVICE_INLINE Task product_task(const cg_batch &batch, uint32_t place)
{
    return {batch, blockIdx.z, batch.product_queries[blockIdx.z * batch.queries + place]};
}

DEVICE_INLINE cg_candidate *hands_of(const Task &task)
{
    return task.batch.crowd_hands + task.number() * task.batch.k;
}

// Blocks that come late get the same answer, since this scan only ever adds to `left`.
DEVICE_INLINE bool is_worth_it(const cg_batch &batch, uint32_t queries, uint32_t tiles, Costs costs)
{
    const Phase phase(batch, batch.phase);
    const uint32_t rows = phase.rows.count;
    const uint32_t seen = larger(smaller(phase.units_so_far * CG_UNIT_ROWS, rows), 1U);
    const uint32_t product_share =
        cg_is_last_phase(&batch) ? 0 : seen / smaller<uint32_t>(queries, CG_PRODUCT_CHUNK);
    uint64_t left = 0;
    for (uint32_t place = threadIdx.x; place < queries; place += THREADS) {
        const cg_task &state = product_task(batch, place).state();
        const uint32_t kept = state.candidates[CG_OVER_ROWS] + state.marked[CG_OVER_ROWS];
        const uint32_t avoidable = smaller(kept - smaller(kept, 4 * batch.k) + product_share, seen);
        left += state.unprunable ? 0 : (state.gave_up[CG_OVER_ROWS] ? seen : avoidable);
    }
    const auto passes = static_cast<float>(block_reduce(left, Sum(), uint64_t{0})) / seen;
    return rows && passes > tiles * costs.pass && uint64_t{tiles} * rows <= costs.most_rows;
}

// Steps of this length visit every unit once, and each stretch of them is spread evenly. So rows
// that are sorted, by key or by id, do not each beat the last.
DEVICE_INLINE uint32_t scattering_step(uint32_t units)
{
    for (uint32_t step = __umulhi(units, Phase::GOLDEN_RATIO);; step++) {
        uint2 pair = {units, step};
        while (pair.y)
            pair = {pair.y, pair.x % pair.y};
        if (pair.x == 1)
            return step;
    }
}

// Each lane holds one row of its warp's unit.
struct Row {
    uint32_t slot;
    uint64_t id;

    DEVICE_INLINE Row of_thread(uint32_t r) const
    {
        const uint32_t lane = 8 * r + lane_id() / 4;
        return {__shfl_sync(FULL_MASK, slot, lane), __shfl_sync(FULL_MASK, id, lane)};
    }
};

// A thread's share of a unit's products. Its queries are 2 t and 2 t + 1 of each GROUP of 8.
template <uint32_t GROUPS> struct Sums {
    // Fewer queries are bound by memory, and leave registers for more loads.
    static constexpr uint32_t STEP_LOADS = CG_CROWD_CHUNK / 8 / GROUPS;
    static constexpr uint32_t STEP_COLUMNS = 16 * STEP_LOADS;
    static constexpr uint32_t STAGED = GROUPS / WARPS;
    using Stages = double2[2][2 * STEP_LOADS][GROUPS][WARP_SIZE];
    double dots[OWN_ROWS][GROUPS][2] = {};
    double squares[OWN_ROWS] = {};

    // Four threads convert each query for the whole block, into the lanes that will multiply it.
    template <typename Stored>
    DEVICE_INLINE void multiply(const void *const (&rows)[OWN_ROWS],
                                const float *const (&queries)[STAGED], uint32_t columns,
                                Stages &staged)
    {
        using Four = typename Stored::Four;
        struct Loaded {
            Four stored[STEP_LOADS][OWN_ROWS];
            float4 asked[STEP_LOADS][STAGED];
        } next;
        const auto load = [&](uint32_t first) {
            next = {};
#pragma unroll
            for (uint32_t i = 0, at = first + lane_id() % 4 * 4; i < STEP_LOADS; i++, at += 16) {
#pragma unroll
                for (uint32_t r = 0; r < OWN_ROWS && at < columns; r++)
                    stream(next.stored[i][r], static_cast<const Four *>(rows[r]) + at / 4);
#pragma unroll
                for (uint32_t j = 0; j < STAGED; j++)
                    next.asked[i][j] = load4<true>(queries[j], at, columns);
            }
        };
        load(0);
#pragma unroll 1
        for (uint32_t column = 0; column < columns; column += STEP_COLUMNS) {
            const auto [stored, asked] = next;
            auto &stage = staged[column / STEP_COLUMNS % 2];
#pragma unroll
            for (uint32_t i = 0; i < STEP_LOADS * STAGED; i++) {
                const float4 four = asked[i / STAGED][i % STAGED];
                const uint32_t group = i % STAGED * WARPS + warp_id();
                stage[i / STAGED * 2][group][lane_id()] = {four.x, four.y};
                stage[i / STAGED * 2 + 1][group][lane_id()] = {four.z, four.w};
            }
            load(column + STEP_COLUMNS);
            __syncthreads();
#pragma unroll
            for (uint32_t pair = 0; pair < 2 * STEP_LOADS; pair++) {
                double2 values[OWN_ROWS];
#pragma unroll
                for (uint32_t r = 0; r < OWN_ROWS; r++) {
                    const float4 four = Stored::widen(stored[pair / 2][r]);
                    values[r] = pair % 2 ? double2{four.z, four.w} : double2{four.x, four.y};
                    squares[r] = fma(values[r].x, values[r].x, squares[r]);
                    squares[r] = fma(values[r].y, values[r].y, squares[r]);
                }
#pragma unroll
                for (uint32_t j = 0; j < GROUPS; j++)
#pragma unroll
                    for (uint32_t r = 0; r < OWN_ROWS; r += 2)
                        mma_f64(dots[r][j], dots[r + 1][j], values[r], values[r + 1],
                                stage[pair][j][lane_id()]);
            }
        }
        __syncthreads();
    }
};

// In shared memory: a block's queries, and the hit that each has k rows as good as.
template <uint32_t GROUPS> struct Tile {
    static constexpr uint32_t QUERIES = 8 * GROUPS;
    // A thread's pair number 2 GROUPS r + 2 j + e is of its row r and its query e of group j.
    static constexpr uint32_t PAIRS = 2 * GROUPS * OWN_ROWS;
    uint32_t queries[QUERIES];
    bool searched[QUERIES];
    Length lengths[QUERIES];
    cg_hit floors[QUERIES];

    static DEVICE_INLINE uint32_t query_of_pair(uint32_t pair)
    {
        return pair / 2 % GROUPS * 8 + lane_id() % 4 * 2 + pair % 2;
    }

    DEVICE_INLINE Task task(const cg_batch &batch, uint32_t i) const
    {
        return {batch, blockIdx.z, queries[i]};
    }

    DEVICE_INLINE void open(const cg_batch &batch, uint32_t first, uint32_t count)
    {
        if (const uint32_t i = threadIdx.x; i < QUERIES) {
            const Task own = product_task(batch, smaller(first + i, count - 1));
            queries[i] = own.query;
            searched[i] = first + i < count && !own.state().unprunable;
            lengths[i] = Length(own.coded(0).squares);
            floors[i] = {CG_NO_ID, own.state().least_key};
        }
        __syncthreads();
    }

    DEVICE_INLINE void raise_floors(const cg_batch &batch)
    {
        constexpr uint32_t LANES = THREADS / QUERIES;
        const uint32_t i = threadIdx.x / LANES;
        const cg_candidate *hands = hands_of(task(batch, i));
        cg_hit worst = {0, INFINITY};
        __syncthreads();
#pragma unroll 4
        for (uint32_t hand = threadIdx.x % LANES; hand < batch.k; hand += LANES) {
            const cg_candidate best = load_fresh(hands + hand);
            const cg_hit hit = {best.slot == CG_NO_SLOT ? CG_NO_ID : batch.table->ids[best.slot],
                                best.bound};
            worst = cg_is_better(worst, hit) ? hit : worst;
        }
        for (uint32_t offset = 1; offset < LANES; offset *= 2) {
            const cg_hit hit = {__shfl_xor_sync(FULL_MASK, worst.id, offset),
                                __shfl_xor_sync(FULL_MASK, worst.key, offset)};
            worst = cg_is_better(worst, hit) ? hit : worst;
        }
        if (threadIdx.x % LANES == 0 && cg_is_better(worst, floors[i]))
            floors[i] = worst;
        __syncthreads();
    }

    // Calls use(task, {key, slot}) for each of the thread's pairs that its floor does not beat.
    template <typename Use>
    DEVICE_INLINE void for_unbeaten(const cg_batch &batch, Row lanes_row,
                                    const float (&keys)[PAIRS], Use use) const
    {
#pragma unroll
        for (uint32_t r = 0; r < OWN_ROWS; r++) {
            const auto [slot, id] = lanes_row.of_thread(r);
            const float *own_keys = keys + 2 * GROUPS * r;
            uint32_t pairs = 0;
#pragma unroll
            for (uint32_t pair = 0; pair < 2 * GROUPS; pair++) {
                const uint32_t i = query_of_pair(pair);
                pairs |= (searched[i] && !cg_is_better(floors[i], {id, own_keys[pair]})) << pair;
            }
            while (pairs && slot != CG_NO_SLOT) {
                const uint32_t pair = take_lowest(pairs);
                const Task own = task(batch, query_of_pair(pair));
                if (slot != own.own_slot() && own.wants(slot))
                    use(own, cg_candidate{element<2 * GROUPS>(own_keys, pair), slot});
            }
        }
    }

    // The round's last phase then leaves these tasks out. One whose list overflowed reads all rows.
    DEVICE_INLINE void close(const cg_batch &batch)
    {
        raise_floors(batch);
        if (const uint32_t i = threadIdx.x; i < QUERIES && searched[i]) {
            cg_task &state = task(batch, i).state();
            state.least_key = floors[i].key;
            state.last_tying_id = floors[i].id;
            state.crowded = __ldcg(&state.crowd_candidates) <= batch.capacity;
            state.gave_up[CG_OVER_ROWS] = true;
        }
    }
};

// `row.bound` is a key that the row surely reaches.
DEVICE_INLINE void offer_to_hand(const Task &task, cg_candidate row)
{
    const cg_batch &batch = task.batch;
    const uint64_t *ids = batch.table->ids;
    const auto word_of = [](cg_candidate candidate) {
        return uint64_t{candidate.slot} << 32 | cg_float_bits(candidate.bound);
    };
    cg_candidate *hand =
        hands_of(task) + static_cast<uint32_t>(cg_set_home(0, 32, row.slot)) % batch.k;
    cg_candidate best = load_fresh(hand);
    while (row.bound > best.bound ||
           (row.bound == best.bound && best.slot != CG_NO_SLOT && ids[row.slot] < ids[best.slot])) {
        const uint64_t found =
            atomicCAS(reinterpret_cast<unsigned long long *>(hand), word_of(best), word_of(row));
        if (found == word_of(best))
            return;
        memcpy(&best, &found, sizeof best);
    }
}

DEVICE_INLINE void keep(const Task &task, cg_candidate candidate)
{
    const uint32_t place = atomicAdd(&task.state().crowd_candidates, 1);
    if (place < task.batch.capacity)
        task.candidates()[place] = candidate;
}

template <uint32_t GROUPS>
__global__ void __launch_bounds__(THREADS, COMPILING_FOR_HOPPER ? BLOCKS_PER_SM : 1)
    scan_crowds(const __grid_constant__ cg_batch batch, const Costs costs)
{
    using OwnTile = Tile<GROUPS>;
    __shared__ OwnTile tile;
    __shared__ typename Sums<GROUPS>::Stages staged;
    wait_for_previous_kernel();
    if (!runs_product(batch, blockIdx.z))
        return;
    if (batch.wary_searches && blockIdx.x == 0 && threadIdx.x == 0)
        *batch.wary_searches = CG_WARY_SEARCHES;
    const uint32_t queries = batch.group_states[blockIdx.z].product_queries;
    const uint32_t tiles = DIV_CEIL(queries, OwnTile::QUERIES);
    const uint32_t slices = gridDim.x / tiles;
    if (blockIdx.x / tiles >= slices ||
        !(batch.only_scans_crowds || is_worth_it(batch, queries, tiles, costs)))
        return;
    tile.open(batch, blockIdx.x % tiles * OwnTile::QUERIES, queries);

    const cg_part_state &part = batch.parts[blockIdx.z];
    const uint32_t units = DIV_CEIL(Rows(batch, CG_OVER_ROWS).count, UNIT_ROWS);
    const uint32_t step = scattering_step(units);
    const auto slot_from = [&](uint32_t first) {
        const uint32_t unit = uint64_t{first + warp_id()} * step % larger(units, 1U);
        return first + warp_id() < units
                   ? Rows(batch, CG_OVER_ROWS)
                         .live_slot(batch, unit * UNIT_ROWS + lane_id() % UNIT_ROWS)
                   : CG_NO_SLOT;
    };
    // A place with no row reads the first slot's.
    const auto row_at = [&](uint32_t slot) {
        return cg_stored_row(part.view.rows, &part.part.shape, slot == CG_NO_SLOT ? 0 : slot);
    };
    uint32_t first = blockIdx.x / tiles * WARPS;
    for (uint32_t turn = 0, next_slot = slot_from(first); first < units; turn++) {
        Row row = {next_slot};
        const void *rows[OWN_ROWS];
#pragma unroll
        for (uint32_t r = 0; r < OWN_ROWS; r++)
            rows[r] = row_at(row.of_thread(r).slot);
        const float *asked[Sums<GROUPS>::STAGED];
#pragma unroll
        for (uint32_t j = 0; j < Sums<GROUPS>::STAGED; j++)
            asked[j] =
                batch.values +
                query_column(batch, part,
                             tile.queries[(j * THREADS + threadIdx.x) / 4 % OwnTile::QUERIES]);
        Sums<GROUPS> sums;
        with_storage(part.part.shape.storage, [&](auto stored) {
            sums.template multiply<decltype(stored)>(rows, asked, part.part.shape.ld, staged);
        });
        row.id = row.slot == CG_NO_SLOT ? CG_NO_ID : batch.table->ids[row.slot];
        first += slices * WARPS;
        next_slot = slot_from(first);
        prefetch(row_at(next_slot));

        const cg_space_shape shape = part.part.shape;
        float lowest[OwnTile::PAIRS];
        float highest[OwnTile::PAIRS];
#pragma unroll
        for (uint32_t r = 0; r < OWN_ROWS; r++) {
            const Length length(warp_reduce<4>(sums.squares[r], Sum()));
#pragma unroll
            for (uint32_t pair = 0; pair < 2 * GROUPS; pair++) {
                const Estimate key = estimate(shape, sums.dots[r][pair / 2][pair % 2],
                                              tile.lengths[OwnTile::query_of_pair(pair)], length)
                                         .times(part.part.weight);
                lowest[2 * GROUPS * r + pair] = key.lowest();
                highest[2 * GROUPS * r + pair] = key.highest();
            }
        }
        tile.for_unbeaten(batch, row, lowest, offer_to_hand);
        // Whenever the rows so far have doubled.
        if (!(turn & (turn + 1)))
            tile.raise_floors(batch);
        tile.for_unbeaten(batch, row, highest, keep);
    }
    if (is_last_block(&tile.task(batch, 0).state().tickets, slices))
        tile.close(batch);
}

template <uint32_t GROUPS> cudaError_t launch_tiles(cg_launch on, const cg_batch &batch)
{
    constexpr uint32_t QUERIES = Tile<GROUPS>::QUERIES;
    // A pair costs a third of the float64 operations that it does alone, and Hopper has plenty.
    const bool is_quick = on.gpu->has_wgmma;
    const Costs costs = {is_quick ? 0.5F + QUERIES / 32.0F : QUERIES / 3.0F,
                         cg_pairs_per_launch(on.gpu, batch.row_values, 0) * (is_quick ? 64 : 3) /
                             QUERIES};
    const dim3 grid(larger<uint32_t>(on.gpu->sm_count * (is_quick ? BLOCKS_PER_SM : 2),
                                     DIV_CEIL(batch.queries, QUERIES)),
                    1, batch.groups);
    return launch<scan_crowds<GROUPS>>(on, grid, THREADS, batch,
                                       Costs{costs.pass, costs.most_rows / batch.groups});
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_scan_crowds(cg_launch on, const cg_batch *batch)
{
    return batch->queries <= CG_CROWD_CHUNK / 2 ? launch_tiles<CG_CROWD_CHUNK / 16>(on, *batch)
                                                : launch_tiles<CG_CROWD_CHUNK / 8>(on, *batch);
}
