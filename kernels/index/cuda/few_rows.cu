// Many queries on few rows, as when points are assigned to centres. One kernel multiplies queries
// by rows in fp16, and marks the pairs that may be hits. Another scores those. Both are bound by
// reading the queries, or for short ones by the tensor cores.
//
// A row is mean + r. A query is p, or for L2 mean + p. Apart from a constant and a factor of the
// query's, a key is then p . r, or for L2 p . r - |r|^2 / 2; for cosine, rows are at unit length.
#include "cuda/mma.cuh"
#include "index/arena.h"
#include "index/cuda/pairs.cuh"

namespace cgrt
{
namespace
{

constexpr uint32_t TILE_ROWS = CG_FEW_ROWS_TILE;
constexpr uint32_t WARP_QUERIES = 16;
constexpr uint32_t WARPS = CG_FEW_ROWS_QUERIES / WARP_QUERIES;
constexpr unsigned THREADS = WARPS * WARP_SIZE;
// The rows' halves are [tile][chunk][row][CHUNK], swizzled for ldmatrix.
constexpr uint32_t CHUNK_BYTES = TILE_ROWS * LINE_BYTES;
constexpr size_t SHARED_BYTES = 2 * CHUNK_BYTES + TILE_ROWS * sizeof(float4);
// Rows are scaled to this length, so that few of their halves are denormal.
constexpr float HALVES_LENGTH = 0x1p14F;
// So that no bound is denormal, a row counts as this long at least. One with more squares could
// make a bound overflow, so it is always scored.
constexpr double LEAST_LENGTH = 1e-15;
constexpr double MOST_SQUARES = 0x1p80;
constexpr uint64_t MOST_SCRATCH = uint64_t{64} << 20;

// The bounds of a key are (product +- error) x scale + an offset x the query's scale.
struct __align__(16) RowTerms
{
    float scale;
    float upper_offset;
    float lower_offset;
};

// What a lane found in one tile for one query. It has two neighbouring rows of every eight.
struct __align__(16) Marks
{
    uint64_t rows;
    // The highest of their bounds, and the floor after this tile.
    float top;
    float floor;
};

struct Batch {
    cg_search job;
    uint32_t first_query;
    uint32_t queries;
    uint32_t tiles;
    // A block marks so many, by blockIdx.y.
    uint32_t block_tiles;
    uint32_t chunks;
    uint8_t *halves;
    RowTerms *terms;
    float *mean_length;
    // [query][tile][4]
    Marks *marks;

    DEVICE_INLINE const cg_part &part() const
    {
        return job.scoring.parts[0];
    }

    // NULL for the caller's own rows.
    DEVICE_INLINE const void *mean() const
    {
        const cg_index_view *view = Places(job).view;
        return view ? view->spaces[part().space].codes.codebook : nullptr;
    }
};

// A warp owns a row. The halves are in the order in which lanes load a query's values.
__global__ void __launch_bounds__(THREADS) round_rows(const __grid_constant__ Batch batch)
{
    wait_for_previous_kernel();
    const Places places(batch.job);
    const cg_space_shape &shape = batch.part().shape;
    const uint32_t place = blockIdx.x * WARPS + warp_id();
    const uint32_t slot = places.slot(place);
    const bool exists = places.has_vector(batch.part(), slot);
    const void *row = places.row(batch.part(), exists ? slot : 0);
    const void *mean = batch.mean();
    // Calls use(column, four) for row x factor - mean x share.
    const auto for_columns = [&](double factor, double share, auto use) {
        for (uint32_t at = 4 * lane_id(); at < batch.chunks * CHUNK; at += 4 * WARP_SIZE) {
            const float4 x = with_rows(batch.job, shape, [&](auto stored) {
                return stored.widen(load_row<decltype(stored)>(row, at, exists ? shape.ld : 0));
            });
            const float4 m = mean ? mean_at(mean, at) : float4{};
            use(at, {x.x * factor - m.x * share, x.y * factor - m.y * share,
                     x.z * factor - m.z * share, x.w * factor - m.w * share});
        }
    };
    using Four = const double(&)[4];
    const auto squares_of = [&](double factor, double share) {
        double sum = 0;
        for_columns(factor, share, [&](uint32_t, Four four) {
            for (const double value : four)
                sum = fma(value, value, sum);
        });
        return warp_reduce(sum, Sum());
    };
    const double own_squares = squares_of(1, 0);
    const double unit = shape.metric != CG_COSINE ? 1 : (own_squares ? rsqrt(own_squares) : 0);
    const double squares = squares_of(unit, 1);
    const double scale = fmax(sqrt(squares), LEAST_LENGTH) / HALVES_LENGTH;
    uint8_t *line = batch.halves + uint64_t{place / TILE_ROWS} * batch.chunks * CHUNK_BYTES +
                    place % TILE_ROWS * LINE_BYTES;
    for_columns(unit / scale, 1 / scale, [&](uint32_t at, Four four) {
        for (uint32_t pair = 0; pair < 2; pair++) {
            const uint32_t piece = (at % CHUNK / 16 * 2 + pair) ^ place % 8;
            *reinterpret_cast<__half2 *>(line + at / CHUNK * CHUNK_BYTES + piece * 16 + at % 16) =
                __floats2half2_rn(static_cast<float>(four[2 * pair]),
                                  static_cast<float>(four[2 * pair + 1]));
        }
    });
    const auto mean_length = static_cast<float>(place ? 0 : sqrt(squares_of(0, 1)));
    if (lane_id() != 0)
        return;
    if (place == 0)
        *batch.mean_length = mean_length;
    if (exists)
        check_callers_row(batch.job, slot, own_squares);
    const float offset = shape.metric == CG_L2 ? static_cast<float>(squares / -2) : 0;
    const RowTerms terms = {static_cast<float>(scale), offset * (1 - 1e-6F), offset * (1 + 1e-6F)};
    batch.terms[place] = exists && squares <= MOST_SQUARES
                             ? terms
                             : RowTerms{0, exists ? INFINITY : -INFINITY, -INFINITY};
}

// A lane's two queries, on their way to the tensor cores a chunk ahead.
template <bool ALIGNED> struct Queries {
    const float *values[2];
    uint32_t dim;
    // NULL unless it is taken off.
    const void *mean;
    float4 loaded[2][4];
    // Powers of two, which bring the values into fp16's range; and the squares before that.
    float scales[2] = {1, 1};
    float squares[2] = {0, 0};

    static DEVICE_INLINE uint32_t column(uint32_t chunk, uint32_t step)
    {
        return chunk * CHUNK + step * 16 + opaque(lane_id()) % 4 * 4;
    }

    DEVICE_INLINE void load(uint32_t chunk)
    {
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            loaded[i % 2][i / 2] = load4<ALIGNED>(values[i % 2], column(chunk, i / 2), dim);
    }

    DEVICE_INLINE void round(uint32_t chunk, uint32_t (&halves)[16])
    {
#pragma unroll
        for (uint32_t step = 0; step < 4; step++) {
            const float4 centre = mean ? mean_at(mean, column(chunk, step)) : float4{};
#pragma unroll
            for (uint32_t q = 0; q < 2; q++) {
                const float4 rest = multiply_add(centre, -1, loaded[q][step]);
                squares[q] = dot_add(rest, rest, squares[q]);
                const float4 scaled = rest * scales[q];
                halves[4 * step + q] = word_of(__floats2half2_rn(scaled.x, scaled.y));
                halves[4 * step + q + 2] = word_of(__floats2half2_rn(scaled.z, scaled.w));
            }
        }
    }
};

// The block brings the rows' chunks through two stages of shared memory.
struct Stages {
    const Batch &batch;
    uint32_t turn = 0;

    DEVICE_INLINE void start_copy(uint32_t tile, uint32_t chunk) const
    {
        const uint8_t *from = batch.halves + (uint64_t{tile} * batch.chunks + chunk) * CHUNK_BYTES;
        const uint32_t own = opaque(threadIdx.x) * ASYNC_COPY_BYTES;
#pragma unroll
        for (uint32_t at = 0; at < CHUNK_BYTES; at += THREADS * ASYNC_COPY_BYTES)
            copy_async(address() + own + at, from + own + at);
        commit_copies();
    }

    DEVICE_INLINE uint32_t address() const
    {
        return shared_memory_address() + turn % 2 * CHUNK_BYTES;
    }

    // The tile's first chunk is on its way, and afterwards so is the next tile's.
    template <typename Queries>
    DEVICE_INLINE void multiply(uint32_t tile, Queries &queries, RowTerms *terms,
                                float (&sums)[TILE_ROWS / 8][4])
    {
#pragma unroll 1
        for (uint32_t chunk = 0; chunk < batch.chunks; chunk++) {
            const bool last = chunk + 1 == batch.chunks;
            uint32_t halves[16];
            queries.round(chunk, halves);
            queries.load(last ? 0 : chunk + 1);
            wait_for_copies();
            __syncthreads();
            // Otherwise each step's address is kept in a register, and they spill.
            const uint32_t lane = opaque(lane_id());
            const uint32_t line = address() + (lane / 16 * 8 + lane % 8) * LINE_BYTES;
            turn++;
            if (last) {
                copy_async(static_cast<uint32_t>(__cvta_generic_to_shared(terms + threadIdx.x)),
                           batch.terms + tile * TILE_ROWS + threadIdx.x);
                commit_copies();
            }
            start_copy(last ? smaller(tile + 1, batch.tiles - 1) : tile, last ? 0 : chunk + 1);
#pragma unroll
            for (uint32_t step = 0; step < 4; step++) {
                const uint32_t piece = (2 * step + lane / 8 % 2) ^ lane % 8;
#pragma unroll
                for (uint32_t group = 0; group < TILE_ROWS / 8; group += 2) {
                    uint32_t rows[4];
                    load_matrices(rows, line + piece * 16 + group * LINE_GROUP_BYTES);
                    mma_f16(sums[group], halves + 4 * step, rows);
                    mma_f16(sums[group + 1], halves + 4 * step, rows + 2);
                }
            }
        }
        wait_for_copies<1>();
        __syncthreads();
    }
};

// A lane's rows are dealt into hands, which keep their best lower bound.
constexpr uint32_t HANDS = 8;

// What a lane knows of one query. It is in shared memory, with an odd size to avoid bank conflicts.
struct Contest {
    float hands[HANDS];
    // Of a product. NaN for a query that fp16 cannot hold, all of whose rows are then marked.
    float error;
    // The size of what bounds leave out of a key.
    float constant;
    float padding;

    // Gives whether the scale must change first.
    DEVICE_INLINE bool start(const Batch &batch, float own_squares, float &scale)
    {
        const float squares = warp_reduce<4>(own_squares, Sum());
        const bool in_range = squares >= 0x1p-60F && squares <= 0x1p60F;
        const float length = in_range ? squares * rsqrtf(squares) * scale : NAN;
#pragma unroll
        for (float &hand : hands)
            hand = -INFINITY;
        // Each side's halves are off by 2^-11, and tensor cores cut their sums off.
        error = (1.03e-3F + static_cast<float>(batch.chunks * CHUNK) * 0x1p-22F) * HALVES_LENGTH *
                length;
        constant =
            batch.part().shape.metric == CG_L2 ? squares * scale : length * *batch.mean_length;
        if (!(length < 0x1p-3F || length > 0x1p15F))
            return false;
        scale *= cg_scale_for(length) * 0x1p-10F;
        return true;
    }

    // A row whose bound is below this is beaten by so many, even once the keys are floats.
    DEVICE_INLINE float floor(uint32_t wanted) const
    {
        float kth = INFINITY;
#pragma unroll 1
        for (; wanted; wanted--) {
            float next = -INFINITY;
#pragma unroll
            for (const float hand : hands)
                next = hand < kth ? fmaxf(next, hand) : next;
            kth = warp_reduce<4>(next, Max());
        }
        return kth - (fabsf(kth) + constant) * 0x1p-20F;
    }
};

// For query `q` of the lane's two, whose products become their upper bounds.
DEVICE_INLINE Marks mark(float (&sums)[TILE_ROWS / 8][4], uint32_t q, const RowTerms *terms,
                         float scale, Contest &kept, uint32_t wanted)
{
    Contest contest = kept;
    terms += opaque(lane_id()) % 4 * 2;
#pragma unroll
    for (uint32_t i = 0; i < TILE_ROWS / 4; i++) {
        const RowTerms row = terms[i / 2 * 8 + i % 2];
        float &sum = sums[i / 2][2 * q + i % 2];
        float &hand = contest.hands[i % HANDS];
        hand = fmaxf(hand, fmaf(sum - contest.error, row.scale, row.lower_offset * scale));
        sum = fmaf(sum + contest.error, row.scale, row.upper_offset * scale);
    }
    kept = contest;
    Marks marks = {0, NAN, contest.floor(wanted)};
#pragma unroll
    for (uint32_t i = 0; i < TILE_ROWS / 4; i++) {
        const float bound = sums[i / 2][2 * q + i % 2];
        marks.top = fmaxf(marks.top, bound);
        if (!(bound < marks.floor))
            marks.rows |= uint64_t{1} << i;
    }
    return marks;
}

template <bool ALIGNED>
__global__ void __launch_bounds__(THREADS, 1) mark_rows(const __grid_constant__ Batch batch)
{
    static_assert(THREADS == TILE_ROWS);
    extern __shared__ RowTerms shared[];
    __shared__ Contest kept[2][THREADS];
    RowTerms *terms = shared + 2 * CHUNK_BYTES / sizeof(RowTerms);
    wait_for_previous_kernel();
    const cg_part &part = batch.part();
    const uint32_t first = (blockIdx.x * WARPS + warp_id()) * WARP_QUERIES + lane_id() / 4;
    const auto values_of = [&](uint32_t query) {
        return query_of(part, batch.first_query + smaller(query, batch.queries - 1)).values;
    };
    Queries<ALIGNED> queries = {{values_of(first), values_of(first + 8)},
                                part.shape.dim,
                                part.shape.metric == CG_L2 ? batch.mean() : nullptr};
    Stages stages = {batch};
    const auto first_tile = [&] { return blockIdx.y * batch.block_tiles; };
    stages.start_copy(first_tile(), 0);
    queries.load(0);
#pragma unroll 1
    for (uint32_t tile = first_tile();
         tile < smaller(first_tile() + batch.block_tiles, batch.tiles);) {
        float sums[TILE_ROWS / 8][4] = {};
        queries.squares[0] = queries.squares[1] = 0;
        stages.multiply(tile, queries, terms, sums);
        // Most queries need no scale, so they are not read beforehand to find one.
        if (tile == first_tile() &&
            __syncthreads_or(
                kept[0][threadIdx.x].start(batch, queries.squares[0], queries.scales[0]) |
                kept[1][threadIdx.x].start(batch, queries.squares[1], queries.scales[1]))) {
            wait_for_copies();
            stages.start_copy(tile, 0);
            continue;
        }
#pragma unroll
        for (uint32_t q = 0; q < 2; q++) {
            const Marks marks = mark(sums, q, terms, queries.scales[q], kept[q][threadIdx.x],
                                     batch.job.k + (batch.job.own_slots ? 1 : 0));
            if (const uint64_t query = opaque(first) + 8 * q; query < batch.queries)
                batch.marks[(query * batch.tiles + tile) * 4 + lane_id() % 4] = marks;
        }
        tile++;
    }
    wait_for_copies();
}

// Lane i holds the hit of rank i.
DEVICE_INLINE void insert(cg_hit &own, cg_hit hit)
{
    const cg_hit before = {__shfl_up_sync(FULL_MASK, own.id, 1),
                           __shfl_up_sync(FULL_MASK, own.key, 1)};
    if (cg_is_better(hit, own))
        own = lane_id() && cg_is_better(hit, before) ? before : hit;
}

// Only a cosine depends on the order in which a query's squares are summed, and its rounding to a
// float hardly ever does. So `squares` may be UNKNOWN, and the key is NaN if they are needed.
constexpr double UNKNOWN = -1;

DEVICE_INLINE float key_with(const cg_search &job, const Vector &query, double squares,
                             const void *row)
{
    const cg_space_shape &shape = job.scoring.parts[0].shape;
    const PairSums sums = sum_pair(job, shape, query, row);
    if (!(sums.query_squares <= DBL_MAX))
        return NAN;
    if (shape.metric != CG_COSINE || squares != UNKNOWN)
        return static_cast<float>(key_of(shape, sums, squares));
    const double key = sums.dot * rsqrt(sums.query_squares * sums.squares);
    const double error = key * (shape.ld / 16 + 64) * 0x1p-52;
    const auto lowest = static_cast<float>(key - error);
    return lowest == static_cast<float>(key + error) ? lowest : NAN;
}

// Gives the lane its hit, or a key of NaN if any was; and adds to the rows scored.
DEVICE_INLINE cg_hit score_marked(const Batch &batch, uint32_t number, const Vector &query,
                                  double squares, uint32_t &scored)
{
    const cg_search &job = batch.job;
    const Places places(job);
    const uint32_t count = 4 * batch.tiles;
    const Marks *all_marks = batch.marks + uint64_t{number} * count;
    float floor = all_marks[count - 1].floor;
    if (batch.block_tiles < batch.tiles) {
        for (uint32_t tile = lane_id(); tile < batch.tiles; tile += WARP_SIZE)
            floor = fmaxf(floor, all_marks[4 * tile].floor);
        floor = warp_reduce(floor, Max());
    }
    const uint32_t own_slot =
        job.own_slots ? job.own_slots[batch.first_query + number] : CG_NO_SLOT;
    cg_hit own = {CG_NO_ID, -INFINITY};
    for (uint32_t at = lane_id(); at - lane_id() < count; at += WARP_SIZE) {
        const Marks marks = at < count ? all_marks[at] : Marks{};
        for (uint64_t rows = marks.top < floor ? 0 : marks.rows; __any_sync(FULL_MASK, rows != 0);
             rows &= rows - 1) {
            const uint32_t i = __ffsll(static_cast<long long>(rows)) - 1;
            const uint32_t slot =
                rows ? places.slot(at / 4 * TILE_ROWS + i / 2 * 8 + at % 4 * 2 + i % 2)
                     : CG_NO_SLOT;
            const uint64_t id = slot == CG_NO_SLOT ? 0 : places.id(slot);
            const bool asks = slot != own_slot && places.has_vector(batch.part(), slot);
            for (uint32_t lanes = __ballot_sync(FULL_MASK, asks); lanes; scored++) {
                const int lane = take_lowest(lanes);
                const float key =
                    key_with(job, query, squares,
                             places.row(batch.part(), __shfl_sync(FULL_MASK, slot, lane)));
                if (isnan(key))
                    return {CG_NO_ID, NAN};
                if (key >= job.least_key)
                    insert(own, {__shfl_sync(FULL_MASK, id, lane), key});
            }
        }
    }
    return own;
}

constexpr uint32_t SCORING_WARPS = 4;
constexpr uint32_t SCORING_BLOCKS = COMPILING_FOR_HOPPER ? 6 : 5;

// A warp owns a query.
__global__ void __launch_bounds__(SCORING_WARPS *WARP_SIZE, SCORING_BLOCKS)
    score_rows(const __grid_constant__ Batch batch)
{
    wait_for_previous_kernel();
    const cg_search &job = batch.job;
    const uint32_t step = gridDim.x * SCORING_WARPS;
    uint32_t queries = 0;
    uint32_t scored = 0;
    for (uint32_t number = blockIdx.x * SCORING_WARPS + warp_id(); number < batch.queries;
         number += step, queries++) {
        const uint32_t in_job = batch.first_query + number;
        const Vector query = query_of(batch.part(), in_job);
        prefetch_near(batch.marks + uint64_t{number} * 4 * batch.tiles +
                      lane_id() % (4 * batch.tiles));
        for (uint32_t at = lane_id() * 32; number + step < batch.queries && at < query.dim;
             at += WARP_SIZE * 32)
            prefetch(query_of(batch.part(), in_job + step).values + at);
        for (uint32_t at = lane_id() * 32; at < query.dim; at += WARP_SIZE * 32)
            prefetch_near(query.values + at);
        cg_hit own = {CG_NO_ID, NAN};
#pragma unroll 1
        for (double squares = UNKNOWN; squares <= DBL_MAX;) {
            own = score_marked(batch, number, query, squares, scored);
            // With no hit, nothing has shown that the query is finite.
            if (squares != UNKNOWN || __any_sync(FULL_MASK, own.id != CG_NO_ID))
                break;
            own.key = NAN;
            squares = query.squares([](uint32_t, float) {});
        }
        const bool is_wanted = static_cast<uint32_t>(lane_id()) < job.k;
        const uint32_t hits = __popc(__ballot_sync(FULL_MASK, is_wanted && own.id != CG_NO_ID));
        if (is_wanted) {
            const uint64_t at = uint64_t{in_job} * job.k + lane_id();
            job.results.ids[at] = own.id;
            job.results.scores[at] = cg_score_of(own.key, job.scoring.as_distances);
        }
        if (job.results.counts && lane_id() == 0)
            job.results.counts[in_job] = hits;
    }
    if (lane_id() == 0 && queries)
        add_to_profile(job, CG_PLAN_PRODUCT, queries, scored);
}

// A batch fits the scratch, and all its rows could be scored in one launch. It is whole waves.
Batch lay_out(const cg_gpu &gpu, const cg_search &job, cg_route_memory &memory)
{
    const uint64_t ld = job.scoring.parts[0].shape.ld;
    Batch batch = {};
    batch.job = job;
    batch.tiles = DIV_CEIL(cg_most_places(&job), TILE_ROWS);
    batch.block_tiles = cg_few_rows_block_tiles(&gpu, &job);
    batch.chunks = static_cast<uint32_t>(DIV_CEIL(ld, CHUNK));
    const uint64_t rows = uint64_t{batch.tiles} * TILE_ROWS;
    const uint64_t most =
        smaller(MOST_SCRATCH / (4 * batch.tiles * sizeof(Marks)),
                cg_pairs_per_launch(&gpu, larger<uint64_t>(ld, 256), 0) / rows + 1);
    const uint64_t wave = uint64_t{CG_FEW_ROWS_QUERIES} * gpu.sm_count;
    batch.queries =
        smaller<uint64_t>(most > wave ? most / wave * wave : most, job.scoring.query_count);
    cg_arena arena = cg_arena_at(memory.scratch, LINE_BYTES);
    CG_TAKE(&arena, batch.halves, rows * batch.chunks * LINE_BYTES);
    CG_TAKE(&arena, batch.terms, rows);
    CG_TAKE(&arena, batch.mean_length, 1);
    CG_TAKE(&arena, batch.marks, uint64_t{batch.queries} * 4 * batch.tiles);
    memory.scratch_bytes = arena.used;
    return batch;
}

cg_route_memory needs(const cg_gpu *gpu, const cg_search *job)
{
    cg_route_memory memory = {};
    lay_out(*gpu, *job, memory);
    return memory;
}

cudaError_t run(cg_launch on, const cg_search *job, cg_route_memory memory)
{
    Batch batch = lay_out(*on.gpu, *job, memory);
    const cg_part &part = job->scoring.parts[0];
    const auto launch_marking = is_vectorisable(part.queries, part.query_ld, part.shape.dim)
                                    ? launch<mark_rows<true>, SHARED_BYTES, Blocks::PACKED, Batch>
                                    : launch<mark_rows<false>, SHARED_BYTES, Blocks::PACKED, Batch>;
    const uint32_t all = job->scoring.query_count;
    cudaError_t status =
        launch<round_rows>(on, dim3(batch.tiles * TILE_ROWS / WARPS), THREADS, batch);
    for (; batch.first_query < all && !status; batch.first_query += batch.queries) {
        batch.queries = smaller(batch.queries, all - batch.first_query);
        const dim3 scoring(smaller(DIV_CEIL(batch.queries, SCORING_WARPS), on.gpu->sm_count * 30U));
        const dim3 marking(DIV_CEIL(batch.queries, CG_FEW_ROWS_QUERIES),
                           DIV_CEIL(batch.tiles, batch.block_tiles));
        status = launch_marking(on, marking, THREADS, batch);
        status =
            status ? status : launch<score_rows>(on, scoring, SCORING_WARPS * WARP_SIZE, batch);
    }
    return status;
}

} // namespace
} // namespace cgrt

const cg_route cg_few_rows_route = {cgrt::needs, cgrt::run};
