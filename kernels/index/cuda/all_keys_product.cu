// The product of all_keys.cuh. Warps load both sides straight into registers, and convert them
// there.
#include "cuda/mma.cuh"
#include "index/cuda/all_keys.cuh"

namespace cgrt::all_keys
{
namespace
{

constexpr uint32_t GROUPS = TILE / 8;
constexpr uint32_t LOADED_COLUMNS = 16;

// What one warp has summed, by query and row. The lengths also avoid bank conflicts.
struct TileSums {
    struct {
        double dots[TILE];
        Length length;
    } queries[TILE];
    double squares[TILE];
};

DEVICE_INLINE float component(float4 four, int i)
{
    return i < 2 ? (i ? four.y : four.x) : (i == 2 ? four.z : four.w);
}

// Sums every `column_step` columns' first few, from `column` on. `slot` is that of the lane's row.
// Any order of columns will do, so a lane takes four that are neighbours for four instructions.
template <typename Stored, uint32_t QUERY_GROUPS, uint32_t LOADS>
DEVICE_INLINE void multiply(const Batch &batch, uint32_t number, uint32_t first_query,
                            uint32_t slot, uint32_t column, uint32_t column_step, TileSums &tile)
{
    const cg_part &part = batch.job.scoring.parts[number];
    const uint32_t g = lane_id() / 4;
    const uint32_t t = lane_id() % 4;
    const Vector first = batch.vector(first_query, number);
    const void *rows[GROUPS];
    const float *queries[QUERY_GROUPS];
#pragma unroll
    for (uint32_t i = 0; i < GROUPS; i++)
        rows[i] = Places(batch.job).row(part, __shfl_sync(FULL_MASK, slot, 8 * i + g));
#pragma unroll
    for (uint32_t j = 0; j < QUERY_GROUPS; j++)
        queries[j] =
            first.values + smaller(8 * j + g, batch.queries - 1 - first_query) * part.query_ld;

    double dots[GROUPS][QUERY_GROUPS][2] = {};
    double squares[GROUPS] = {};
    struct Loaded {
        typename Stored::Four stored[LOADS][GROUPS];
        float4 asked[LOADS][QUERY_GROUPS];
    } next;
    const auto load = [&](uint32_t start) {
#pragma unroll
        for (uint32_t half = 0, at = start + 4 * t; half < LOADS; half++, at += LOADED_COLUMNS) {
#pragma unroll
            for (uint32_t i = 0; i < GROUPS; i++)
                next.stored[half][i] = load_row<Stored>(rows[i], at, part.shape.ld);
#pragma unroll
            for (uint32_t j = 0; j < QUERY_GROUPS; j++)
                next.asked[half][j] = load4<true>(queries[j], at, first.dim);
        }
    };
    load(column);
#pragma unroll 1
    for (; column < first.dim; column += column_step) {
        const auto [stored, asked] = next;
        load(column + column_step);
#pragma unroll
        for (uint32_t step = 0; step < 4 * LOADS; step++) {
            double values[GROUPS];
#pragma unroll
            for (uint32_t i = 0; i < GROUPS; i++) {
                values[i] = component(Stored::widen(stored[step / 4][i]), step % 4);
                squares[i] = fma(values[i], values[i], squares[i]);
            }
#pragma unroll
            for (uint32_t j = 0; j < QUERY_GROUPS; j++) {
                const double query = component(asked[step / 4][j], step % 4);
#pragma unroll
                for (uint32_t i = 0; i < GROUPS; i += 2)
                    mma_f64(dots[i][j], dots[i + 1][j], values[i], values[i + 1], query);
            }
        }
    }
#pragma unroll
    for (uint32_t i = 0; i < GROUPS; i++)
#pragma unroll
        for (uint32_t j = 0; j < 2 * QUERY_GROUPS; j++)
            tile.queries[j / 2 * 8 + 2 * t + j % 2].dots[8 * i + g] = dots[i][j / 2][j % 2];
    tile.squares[8 * t + g] = warp_sum_each<GROUPS, 4>(squares);
}

DEVICE_INLINE float key_or_doubt(Estimate key)
{
    return key.lowest() == key.highest() ? key.highest() : in_doubt(key.highest());
}

// Few queries are bound by memory, and leave registers for more loads.
__host__ __device__ constexpr uint32_t loads_for(uint32_t query_groups)
{
    return query_groups == 1 ? 3 : 1;
}

// A TEAM of warps shares a tile: each takes some of a part's columns or, if they work
// `abreast`, a whole part. Alone, warps have four tiles in a square, and there is
// one part in each group. Groups go by blockIdx.y.
template <uint32_t TEAM, uint32_t QUERY_GROUPS>
__global__ void __launch_bounds__(THREADS, 2)
    multiply_tiles(const __grid_constant__ Batch batch, const uint32_t query_blocks,
                   const uint32_t row_blocks, const bool abreast)
{
    constexpr uint32_t SIDE = TEAM == 1 ? 2 : 1;
    constexpr uint32_t LOADS = loads_for(QUERY_GROUPS);
    constexpr uint32_t STEP_COLUMNS = LOADS * LOADED_COLUMNS;
    __shared__ __align__(16) char tile_bytes[WARPS * sizeof(TileSums)];
    auto *tiles = reinterpret_cast<TileSums *>(tile_bytes);
    // Of the parts so far. The errors are rounded up.
    __shared__ double totals[TEAM == 1 ? 1 : TILE][TILE];
    __shared__ float errors[TEAM == 1 ? 1 : TILE][TILE];
    wait_for_previous_kernel();
    const cg_search &job = batch.job;
    // The smaller side comes round often enough to stay in the L2 cache.
    const uint2 block = query_blocks < row_blocks
                            ? uint2{blockIdx.x % query_blocks, blockIdx.x / query_blocks}
                            : uint2{blockIdx.x / row_blocks, blockIdx.x % row_blocks};
    const uint32_t in_team = warp_id() % TEAM;
    const uint32_t first_query = (block.x * SIDE + warp_id() / TEAM % SIDE) * TILE;
    const uint32_t first_place = (block.y * SIDE + warp_id() / TEAM / SIDE) * TILE;
    if (first_query >= batch.queries || first_place >= Places(job).count())
        return;
    const uint32_t slot = Places(job).slot(first_place + lane_id());
    // A place with no row borrows another's. If all are such, nothing is read.
    const uint32_t filled = __ballot_sync(FULL_MASK, slot != CG_NO_SLOT);
    const uint32_t borrowed = __shfl_sync(FULL_MASK, slot, __ffs(static_cast<int>(filled)) - 1);
    const TileSums *team_tiles = tiles + warp_id() - in_team;
    const auto meet = [] { TEAM == 1 ? __syncwarp() : __syncthreads(); };
    bool has_vectors = true;
    const bool shares_parts = TEAM == 1 || !abreast;
#pragma unroll 1
    for (uint32_t i = 0; i < batch.group_parts; i++) {
        if (shares_parts || i % TEAM == 0) {
            if (i > 0)
                meet();
            const uint32_t own = blockIdx.y + i + (shares_parts ? 0 : in_team);
            if (own < blockIdx.y + batch.group_parts) {
                const cg_space_shape &shape = job.scoring.parts[own].shape;
                TileSums &tile = tiles[warp_id()];
                if (first_query + lane_id() < batch.queries)
                    copy_async(static_cast<uint32_t>(
                                   __cvta_generic_to_shared(&tile.queries[lane_id()].length)),
                               &batch.length(first_query + lane_id(), own));
                commit_copies();
                with_rows(job, shape, [&](auto stored) {
                    multiply<decltype(stored), QUERY_GROUPS, LOADS>(
                        batch, own, first_query, slot == CG_NO_SLOT ? borrowed : slot,
                        !filled ? shape.ld + 4 : (shares_parts ? in_team * STEP_COLUMNS : 0),
                        (shares_parts ? TEAM : 1) * STEP_COLUMNS, tile);
                });
                wait_for_copies();
            }
            meet();
        }
        const uint32_t number = blockIdx.y + i;
        const cg_part &part = job.scoring.parts[number];
        if (i == 0 || part.optional)
            has_vectors &= Places(job).has_vector(part, slot);
        const TileSums *part_tiles = team_tiles + (shares_parts ? 0 : i % TEAM);
        const uint32_t sharing = shares_parts ? TEAM : 1;
        double squares = 0;
#pragma unroll
        for (uint32_t warp = 0; warp < TEAM && warp < sharing; warp++)
            squares += part_tiles[warp].squares[lane_id()];
        if (has_vectors)
            check_callers_row(job, slot, squares);
        const Length row(squares);
        const double weight = batch.weight(number);
#pragma unroll 4
        for (uint32_t j = in_team; j < smaller(batch.queries - first_query, TILE); j += TEAM) {
            const uint32_t query = first_query + j;
            double dot = 0;
#pragma unroll
            for (uint32_t warp = 0; warp < TEAM && warp < sharing; warp++)
                dot += part_tiles[warp].queries[j].dots[lane_id()];
            Estimate sum =
                estimate(part.shape, dot, part_tiles->queries[j].length, row).times(weight);
            if (TEAM > 1 && i > 0)
                sum = {sum.value + totals[j][lane_id()], sum.error + errors[j][lane_id()]};
            if (TEAM > 1 && i + 1 < batch.group_parts) {
                totals[j][lane_id()] = sum.value;
                errors[j][lane_id()] = __double2float_ru(sum.error);
                continue;
            }
            const uint32_t in_job = batch.first_query + query;
            const bool is_hit = has_vectors && cg_is_wanted(job.masks, in_job, slot) &&
                                !(job.own_slots && job.own_slots[in_job] == slot);
            if (first_place + lane_id() < batch.pitch)
                batch.line(blockIdx.y, query)[first_place + lane_id()] =
                    is_hit ? key_or_doubt(sum) : no_hit();
        }
    }
}

// In steps of a warp. Starting a part and meeting after it cost several.
bool pays_abreast(const Batch &batch, uint32_t step_columns)
{
    constexpr uint32_t STARTING_STEPS = 4;
    uint32_t shared = 0;
    uint32_t abreast = 0;
    for (uint32_t i = 0, longest = 0; i < batch.group_parts; i++) {
        const uint32_t steps = DIV_CEIL(batch.job.scoring.parts[i].shape.dim, step_columns);
        shared += STARTING_STEPS + DIV_CEIL(steps, WARPS);
        longest = larger(i % WARPS ? longest : 0, steps);
        if (i % WARPS == WARPS - 1 || i + 1 == batch.group_parts)
            abreast += STARTING_STEPS + longest;
    }
    return abreast < shared;
}

template <uint32_t TEAM, uint32_t QUERY_GROUPS>
cudaError_t launch_tiles(cg_launch on, const Batch &batch)
{
    constexpr uint32_t SIDE = TEAM == 1 ? 2 * TILE : TILE;
    const uint32_t query_blocks = DIV_CEIL(batch.queries, SIDE);
    const auto row_blocks = static_cast<uint32_t>(DIV_CEIL(uint64_t{batch.pitch}, SIDE));
    return launch<multiply_tiles<TEAM, QUERY_GROUPS>>(
        on, dim3(query_blocks * row_blocks, batch.groups), THREADS, batch, query_blocks, row_blocks,
        pays_abreast(batch, loads_for(QUERY_GROUPS) * LOADED_COLUMNS));
}

} // namespace

// Warps that are alone share their loads, but a small product then leaves SMs idle.
cudaError_t launch_product(cg_launch on, const Batch &batch)
{
    const uint64_t tiles =
        uint64_t{DIV_CEIL(batch.queries, TILE)} * (batch.pitch / TILE + 1) * batch.groups;
    if (batch.queries <= 8)
        return launch_tiles<WARPS, 1>(on, batch);
    if (batch.group_parts > 1 || batch.queries <= TILE || tiles < uint64_t{12} * on.gpu->sm_count)
        return launch_tiles<WARPS, GROUPS>(on, batch);
    return launch_tiles<1, GROUPS>(on, batch);
}

} // namespace cgrt::all_keys
