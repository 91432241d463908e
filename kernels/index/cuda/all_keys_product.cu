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

DEVICE_INLINE void write_key(const Batch &batch, uint32_t group, uint32_t query, uint32_t place,
                             uint32_t slot, bool has_vectors, Estimate sum)
{
    const cg_search &job = batch.job;
    const uint32_t in_job = batch.first_query + query;
    const bool is_hit = has_vectors && cg_is_wanted(job.masks, in_job, slot) &&
                        !(job.own_slots && job.own_slots[in_job] == slot);
    if (place < batch.pitch)
        batch.line(group, query)[place] = is_hit ? key_or_doubt(sum) : no_hit();
}

// The row that a lane has the warp read. A place with none borrows another's, or gives CG_NO_SLOT
// if all are such.
DEVICE_INLINE uint32_t slot_to_read(uint32_t slot)
{
    const uint32_t filled = __ballot_sync(FULL_MASK, slot != CG_NO_SLOT);
    const uint32_t borrowed = __shfl_sync(FULL_MASK, slot, __ffs(static_cast<int>(filled)) - 1);
    return slot == CG_NO_SLOT ? borrowed : slot;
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
    const uint32_t read = slot_to_read(slot);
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
                        batch, own, first_query, read,
                        read == CG_NO_SLOT ? shape.ld + 4
                                           : (shares_parts ? in_team * STEP_COLUMNS : 0),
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
            write_key(batch, blockIdx.y, query, first_place + lane_id(), slot, has_vectors, sum);
        }
    }
}

// A block owns a tile, a part by blockIdx.y, and a piece of its columns by z.
template <uint32_t QUERY_GROUPS>
__global__ void __launch_bounds__(THREADS, 2) multiply_pieces(const __grid_constant__ Batch batch)
{
    constexpr uint32_t LOADS = loads_for(QUERY_GROUPS);
    constexpr uint32_t STEP_COLUMNS = LOADS * LOADED_COLUMNS;
    __shared__ __align__(16) char tile_bytes[WARPS * sizeof(TileSums)];
    auto *tiles = reinterpret_cast<TileSums *>(tile_bytes);
    wait_for_previous_kernel();
    const uint32_t query_blocks = DIV_CEIL(batch.queries, TILE);
    const uint32_t first_query = blockIdx.x % query_blocks * TILE;
    const uint32_t place = blockIdx.x / query_blocks * TILE + lane_id();
    const uint32_t read = slot_to_read(Places(batch.job).slot(place));
    if (read == CG_NO_SLOT)
        return;
    with_rows(batch.job, batch.job.scoring.parts[blockIdx.y].shape, [&](auto stored) {
        multiply<decltype(stored), QUERY_GROUPS, LOADS>(
            batch, blockIdx.y, first_query, read, (blockIdx.z * WARPS + warp_id()) * STEP_COLUMNS,
            gridDim.z * WARPS * STEP_COLUMNS, tiles[warp_id()]);
    });
    __syncthreads();
    // The first tile of queries also writes the squares.
    const uint32_t queries = smaller(batch.queries - first_query, TILE);
    for (uint32_t j = warp_id(); j < queries + (first_query == 0) && place < batch.pitch;
         j += WARPS) {
        double sum = 0;
#pragma unroll
        for (uint32_t warp = 0; warp < WARPS; warp++)
            sum += (j < queries ? tiles[warp].queries[j].dots : tiles[warp].squares)[lane_id()];
        const uint32_t query = j < queries ? first_query + j : batch.queries;
        batch.piece_sums[batch.piece_line(blockIdx.y, blockIdx.z, query) + place] = sum;
    }
}

constexpr uint32_t MOST_ADDING_WARPS = 16;

// A block owns a query, a tile of rows by blockIdx.y, and a group by z. Its warps take the parts.
__global__ void __launch_bounds__(MOST_ADDING_WARPS *WARP_SIZE, 1)
    add_pieces(const __grid_constant__ Batch batch)
{
    __shared__ Estimate shares[MOST_ADDING_WARPS][WARP_SIZE];
    __shared__ bool are_present[MOST_ADDING_WARPS][WARP_SIZE];
    wait_for_previous_kernel();
    const Places places(batch.job);
    const uint32_t query = blockIdx.x;
    const uint32_t place = blockIdx.y * TILE + lane_id();
    const uint32_t slot = places.slot(place);
    const uint32_t warps = blockDim.x / WARP_SIZE;
    Estimate sum = {0, 0};
    bool has_vectors = slot != CG_NO_SLOT;
    for (uint32_t number = blockIdx.z + warp_id();
         number < blockIdx.z + batch.group_parts && has_vectors; number += warps) {
        const cg_part &part = batch.job.scoring.parts[number];
        const Length asked = batch.length(query, number);
        has_vectors = places.has_vector(part, slot);
        double dot = 0;
        double squares = 0;
#pragma unroll 4
        for (uint32_t piece = 0; piece < batch.pieces; piece++) {
            dot += batch.piece_sums[batch.piece_line(number, piece, query) + place];
            squares += batch.piece_sums[batch.piece_line(number, piece, batch.queries) + place];
        }
        if (has_vectors)
            check_callers_row(batch.job, slot, squares);
        const Estimate own = estimate(part.shape, dot, asked, Length(squares));
        sum = {sum.value + batch.weight(number) * own.value,
               sum.error + batch.weight(number) * own.error};
    }
    shares[warp_id()][lane_id()] = sum;
    are_present[warp_id()][lane_id()] = has_vectors;
    __syncthreads();
    if (warp_id() > 0)
        return;
    for (uint32_t warp = 1; warp < warps; warp++) {
        sum = {sum.value + shares[warp][lane_id()].value,
               sum.error + shares[warp][lane_id()].error};
        has_vectors &= are_present[warp][lane_id()];
    }
    write_key(batch, blockIdx.z, query, place, slot, has_vectors, sum);
}

// Times are in steps of a warp, which take about a microsecond. Starting a part costs a few.
constexpr uint32_t STARTING_STEPS = 3;

uint32_t steps_in(const Batch &batch, uint32_t part)
{
    const uint32_t columns = loads_for(batch.queries <= 8 ? 1 : GROUPS) * LOADED_COLUMNS;
    return DIV_CEIL(batch.job.scoring.parts[part].shape.dim, columns);
}

// For a team to take a tile through its group's parts.
struct TileTimes {
    uint32_t shared = 0;
    uint32_t abreast = 0;

    explicit TileTimes(const Batch &batch)
    {
        for (uint32_t i = 0, longest = 0; i < batch.group_parts; i++) {
            shared += STARTING_STEPS + DIV_CEIL(steps_in(batch, i), WARPS);
            longest = larger(i % WARPS ? longest : 0, steps_in(batch, i));
            if (i % WARPS == WARPS - 1 || i + 1 == batch.group_parts)
                abreast += STARTING_STEPS + longest;
        }
    }
};

uint64_t tiles_in(const Batch &batch)
{
    return uint64_t{DIV_CEIL(batch.queries, TILE)} * DIV_CEIL(uint64_t{batch.pitch}, TILE);
}

template <uint32_t TEAM, uint32_t QUERY_GROUPS>
cudaError_t launch_tiles(cg_launch on, const Batch &batch)
{
    constexpr uint32_t SIDE = TEAM == 1 ? 2 * TILE : TILE;
    const uint32_t query_blocks = DIV_CEIL(batch.queries, SIDE);
    const auto row_blocks = static_cast<uint32_t>(DIV_CEIL(uint64_t{batch.pitch}, SIDE));
    const TileTimes times(batch);
    return launch<multiply_tiles<TEAM, QUERY_GROUPS>>(
        on, dim3(query_blocks * row_blocks, batch.groups), THREADS, batch, query_blocks, row_blocks,
        times.abreast < times.shared);
}

template <uint32_t QUERY_GROUPS> cudaError_t launch_pieces(cg_launch on, const Batch &batch)
{
    const dim3 pieces(tiles_in(batch), batch.job.scoring.part_count, batch.pieces);
    const dim3 keys(batch.queries, DIV_CEIL(batch.pitch, TILE), batch.groups);
    const unsigned adding = smaller(batch.group_parts, MOST_ADDING_WARPS) * WARP_SIZE;
    const cudaError_t status = launch<multiply_pieces<QUERY_GROUPS>>(on, pieces, THREADS, batch);
    return status ? status : launch<add_pieces>(on, keys, adding, batch);
}

} // namespace

uint32_t choose_pieces(const cg_gpu &gpu, const Batch &batch)
{
    // Each block has 8 KiB of sums at most.
    constexpr uint64_t MOST_BLOCKS = 4096;
    constexpr uint32_t MOST_PIECES = 16;
    constexpr uint64_t ADDING_STEPS = 5;
    // A filter may leave far fewer rows than it could.
    const auto time_for = [&](uint64_t blocks, uint64_t steps) {
        const uint64_t likely = batch.job.selection.count ? blocks / 8 + 1 : blocks;
        const uint64_t at_once = uint64_t{2} * gpu.sm_count;
        return (DIV_CEIL(blocks, at_once) + DIV_CEIL(likely, at_once)) * steps / 2;
    };
    const uint32_t parts = batch.job.scoring.part_count;
    uint32_t longest = 0;
    for (uint32_t i = 0; i < parts; i++)
        longest = larger(longest, steps_in(batch, i));
    const TileTimes whole(batch);
    // Each part's sums then take a step to become keys.
    uint64_t least = time_for(tiles_in(batch) * batch.groups,
                              smaller(whole.shared, whole.abreast) + batch.group_parts - 1);
    uint32_t best = 0;
    for (uint32_t pieces = 1;
         pieces <= MOST_PIECES && tiles_in(batch) * parts * pieces <= MOST_BLOCKS; pieces++) {
        const uint64_t blocks = tiles_in(batch) * parts * pieces;
        const uint64_t time = time_for(blocks, STARTING_STEPS + DIV_CEIL(longest, WARPS * pieces)) +
                              ADDING_STEPS + blocks * smaller(batch.queries, TILE) / 8192;
        if (time < least) {
            least = time;
            best = pieces;
        }
    }
    return best;
}

// Warps that are alone share their loads, but a small product then leaves SMs idle.
cudaError_t launch_product(cg_launch on, const Batch &batch)
{
    if (batch.queries <= 8)
        return batch.pieces ? launch_pieces<1>(on, batch) : launch_tiles<WARPS, 1>(on, batch);
    if (batch.pieces)
        return launch_pieces<GROUPS>(on, batch);
    if (batch.group_parts > 1 || batch.queries <= TILE ||
        tiles_in(batch) * batch.groups < uint64_t{12} * on.gpu->sm_count)
        return launch_tiles<WARPS, GROUPS>(on, batch);
    return launch_tiles<1, GROUPS>(on, batch);
}

} // namespace cgrt::all_keys
