// MaxSim. Bound by memory: a row's tokens are read once for each 32 tokens of a query.
// A team of warps owns a row. Each warp takes a tile of its tokens at a time and keeps, for each
// query token, the best key so far, so no token's score is ever written out. A maximum does not
// depend on the order, and each query's tokens are summed apart, so a row's key always repeats.
//
// A block owns a pack: one query, or neighbouring short ones that fit one group of 32 tokens.
#include "index/cuda/max_sim_launch.h"
#include "index/cuda/token_tile.cuh"

#include <initializer_list>

namespace cgrt::tokens
{
namespace
{

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP_SIZE;
// As many blocks as an SM holds without spilling registers. Each hides the others' waits.
template <typename Stored, bool LONG, bool L2>
__host__ __device__ constexpr uint32_t resident_blocks(bool on_hopper)
{
    return LONG ? 2 : 2 + Slice<Stored>::HALVES + (on_hopper && !L2);
}

// A job is LONG if its tokens have several slices, or a query has more groups than this. Its
// queries are then read through the L1 cache instead of shared memory. The keys are the same either
// way.
constexpr uint32_t STAGED_GROUPS = 2;

// A query token. One that pads its group is all zeros.
struct __align__(16) Column
{
    // From its best value to its key.
    double factor;
    // For L2: a squared distance is the row's squares + `squares` - `reach` x the value.
    float squares;
    float reach;
};

// One warp may have a whole row to itself. So that it cannot hold up a launch for long, it gets no
// more of the row than so many values, counted once for each group. Further launches go on.
constexpr uint32_t MOST_ROW_VALUES = CG_MAX_TOKENS * 8192;
// A job is sized by the average row, and its own may all be of the longest. A small card still ends
// a launch of so many terms within a second, even if it measures every pair.
constexpr uint64_t MOST_TERMS = uint64_t{1} << 42;
constexpr uint64_t MOST_L2_TERMS = uint64_t{1} << 37;
constexpr uint64_t MOST_PROGRESS_BYTES = uint64_t{64} << 20;

struct Range {
    uint32_t begin;
    uint32_t end;
};

// How far a lane has come with a row: the keys of its finished groups, and its best value so far.
struct Progress {
    double sum = 0;
    float best = -INFINITY;
};

struct Plan {
    cg_max_sim job;
    // Pack i has the queries and the groups from these up to those of the next.
    uint16_t first_queries[CG_MAX_SIM_QUERIES + 1];
    uint16_t first_groups[CG_MAX_SIM_QUERIES + 1];
    uint32_t packs;
    uint32_t most_groups;
    uint32_t slices;
    // The warps that share a row: one, or the whole block.
    uint32_t team;
    // [group][slice][SLICE_FRAGMENTS] and [group][GROUP_TOKENS].
    uint4 *fragments;
    Column *columns;
    // What one launch covers of the places, of each pack's groups and of each row's tokens.
    Range places;
    Range groups;
    Range tokens;
    // [place][pack][lane], if a row takes several launches. Then the job is LONG.
    Progress *progress;
};

// A block for each query, and a warp for each token of a group.
template <typename Stored>
__global__ void __launch_bounds__(GROUP_TOKENS *WARP_SIZE)
    prepare_queries(const __grid_constant__ Plan plan)
{
    wait_for_previous_kernel();
    const cg_max_sim &job = plan.job;
    const uint32_t query = blockIdx.x;
    const bool is_aligned = is_vectorisable(job.tokens, job.token_ld, job.shape.dim);
    bool faulty = false;
    bool blank = true;
    uint32_t pack = 0;
    for (uint32_t count = plan.packs; count > 1; count -= count / 2)
        pack += plan.first_queries[pack + count / 2] <= query ? count / 2 : 0;
    uint32_t token = job.starts[plan.first_queries[pack]] + warp_id();
    // The last query of a pack also pads it.
    const bool is_own = token >= job.starts[query] && (token < job.starts[query + 1] ||
                                                       query + 1 == plan.first_queries[pack + 1]);
    for (uint64_t group = plan.first_groups[pack]; is_own && group < plan.first_groups[pack + 1];
         group++, token += GROUP_TOKENS) {
        const float *given = job.tokens + token * job.token_ld;
        uint32_t dim = token < job.starts[query + 1] ? job.shape.dim : 0;
        double squares = 0;
        for (uint32_t at = 4 * lane_id(); at < dim; at += SLICE_VALUES) {
            const float4 x = load4(given, at, dim, is_aligned);
            for (const double value : {x.x, x.y, x.z, x.w})
                squares += value * value;
        }
        squares = warp_reduce(squares, Sum());
        if (!isfinite(squares)) {
            faulty = true;
            squares = dim = 0;
        }
        blank &= squares == 0 && job.shape.metric != CG_L2;
        const double length = sqrt(squares);
        const double scale = length == 0 ? 1 : ldexp(1.0, ilogb(QUERY_LENGTH / length));
        for (uint32_t step = lane_id() / 4; step < plan.slices * SLICE_STEPS; step += SLICE_STEPS) {
            const uint32_t t = lane_id() % 4;
            const float4 x = load4(given, Slice<Stored>::first_value(step, t), dim, is_aligned);
            uint4 both;
            split_pair(static_cast<float>(x.x * scale), static_cast<float>(x.y * scale), both.x,
                       both.z);
            split_pair(static_cast<float>(x.z * scale), static_cast<float>(x.w * scale), both.y,
                       both.w);
            plan.fragments[group * plan.slices * SLICE_FRAGMENTS + step * OCTETS * WARP_SIZE +
                           warp_id() * 4 + t] = both;
        }
        const double unscaling = length == 0 ? 0 : 1 / scale;
        const double factor = job.shape.metric == CG_L2    ? dim > 0
                              : job.shape.metric == CG_DOT ? unscaling / DOT_GAIN
                                                           : unscaling / fmax(length, DBL_MIN);
        if (lane_id() == 0)
            plan.columns[group * GROUP_TOKENS + warp_id()] = {factor, static_cast<float>(squares),
                                                              static_cast<float>(2 * unscaling)};
    }
    faulty = __syncthreads_or(faulty);
    blank = __syncthreads_and(blank);
    if (threadIdx.x == 0)
        job.faults[query] = faulty ? CG_QUERY_FAULTY : blank ? CG_QUERY_BLANK : CG_QUERY_SOUND;
}

// Every lane gets the best among the 8 lanes that have the same columns.
DEVICE_INLINE float best_over_rows(float value)
{
#pragma unroll
    for (int offset = 4; offset < WARP_SIZE; offset *= 2)
        value = fmaxf(value, __shfl_xor_sync(FULL_MASK, value, offset));
    return value;
}

// From the differences, so nothing cancels.
template <typename Stored>
DEVICE_INLINE float squared_distance(const typename Stored::Value *stored, const float *asked,
                                     uint32_t dim)
{
    double total = 0;
    for (uint32_t start = 0; start < dim; start += 32) {
        float sum = 0;
#pragma unroll 4
        for (uint32_t at = start; at < smaller(start + 32, dim); at += 4) {
            const float4 x = Stored::widen(load_stored<Stored>(stored, at, dim));
            const float4 difference = multiply_add(load4<false>(asked, at, dim), -1, x);
            sum = dot_add(difference, difference, sum);
        }
        total += sum;
    }
    return static_cast<float>(total);
}

// A row's tokens, against one group of a query's.
template <typename Stored> struct Pairs {
    const typename Stored::Value *stored;
    uint32_t count;
    const uint4 *fragments;
    const Column *columns;
    const float *asked;

    // A tile that runs past the row's end repeats its last token.
    DEVICE_INLINE const typename Stored::Value *token(uint32_t first, int row, uint32_t ld) const
    {
        return stored + smaller<uint32_t>(first + 8 * row + lane_id() / 4, count - 1) * ld;
    }
};

// A distance from a dot product is good to a share of the two tokens' squares, which is good enough
// only if it is not much smaller than they are. Closer pairs that could be the best are measured.
template <typename Stored>
DEVICE_INLINE void keep_nearest(const cg_max_sim &job, const Pairs<Stored> &pairs, uint32_t first,
                                const Products &products, float (&best)[OWN_COLUMNS])
{
    constexpr float CLOSE = 0.625F;
    constexpr float SLACK = 2e-5F;
    uint32_t doubtful = 0;
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) {
        const Column column = pairs.columns[column_of(own)];
        float ceilings[ROWS];
        float floor = -INFINITY;
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const float size = products.squares[row] + column.squares;
            const float key = fmaf(column.reach, products.values[row][own], -size);
            const bool close = -key < CLOSE * size;
            best[own] = close ? best[own] : fmaxf(best[own], key);
            floor = fmaxf(floor, fmaf(size, -SLACK, key));
            ceilings[row] = close ? fmaf(size, SLACK, key) : NAN;
        }
        floor = best_over_rows(fmaxf(floor, best[own]));
#pragma unroll
        for (int row = 0; row < ROWS; row++)
            doubtful |= uint32_t{ceilings[row] >= floor} << (row * OWN_COLUMNS + own);
    }
    for (; doubtful; doubtful &= doubtful - 1) {
        const int pair = __ffs(static_cast<int>(doubtful)) - 1;
        const float key = -squared_distance<Stored>(
            pairs.token(first, pair / OWN_COLUMNS, job.shape.ld),
            pairs.asked + column_of(pair % OWN_COLUMNS) * job.token_ld, job.shape.dim);
#pragma unroll
        for (int own = 0; own < OWN_COLUMNS; own++)
            best[own] = own == pair % OWN_COLUMNS ? fmaxf(best[own], key) : best[own];
    }
    __syncwarp();
}

// Over this warp's tiles. Lane i gets the best value of column i.
template <typename Stored, bool LONG, bool L2>
DEVICE_INLINE float best_value(const Plan &plan, const Pairs<Stored> &pairs, uint32_t in_team)
{
    float best[OWN_COLUMNS];
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++)
        best[own] = -INFINITY;
    for (uint32_t first = in_team * TILE_TOKENS; first < pairs.count;
         first += plan.team * TILE_TOKENS) {
        const typename Stored::Value *rows[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++)
            rows[row] = pairs.token(first, row, plan.job.shape.ld);
        const Products products =
            multiply_tile<Stored, LONG>(rows, plan.job.shape, pairs.fragments);
        if constexpr (L2) {
            keep_nearest(plan.job, pairs, first, products, best);
        } else {
#pragma unroll
            for (int row = 0; row < ROWS; row++)
#pragma unroll
                for (int own = 0; own < OWN_COLUMNS; own++)
                    best[own] = fmaxf(best[own], products.values[row][own]);
        }
    }
    // Lanes trade half of their columns at each step, until lane 4 g + t has its own column g.
#pragma unroll
    for (int half = OWN_COLUMNS / 2; half; half /= 2) {
        const bool is_upper = lane_id() & 4 * half;
#pragma unroll
        for (int own = 0; own < half; own++) {
            const float given = is_upper ? best[own] : best[own + half];
            best[own] = fmaxf(is_upper ? best[own + half] : best[own],
                              __shfl_xor_sync(FULL_MASK, given, 4 * half));
        }
    }
    const int column = lane_id();
    return __shfl_sync(FULL_MASK, best[0], column / 8 * 8 + column % 2 * 4 + column % 8 / 2);
}

// Calls take turns with two buffers, so that one barrier is enough.
DEVICE_INLINE float best_in_block(float value, uint32_t turn)
{
    __shared__ float values[2][WARPS][WARP_SIZE];
    values[turn % 2][warp_id()][lane_id()] = value;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
        value = fmaxf(value, values[turn % 2][warp][lane_id()]);
    return value;
}

// A row to score, with no slot where there is none.
struct Row {
    uint32_t slot = CG_NO_SLOT;
    uint32_t count = 0;
    uint64_t first = 0;

    DEVICE_INLINE Row in_lane(int lane) const
    {
        return {__shfl_sync(FULL_MASK, slot, lane), __shfl_sync(FULL_MASK, count, lane),
                __shfl_sync(FULL_MASK, first, lane)};
    }
};

// Whether any query of the block's pack does.
DEVICE_INLINE bool wants(const Plan &plan, uint32_t slot)
{
    const cg_max_sim &job = plan.job;
    if (!job.masks.words)
        return true;
    const uint32_t first = job.first_masked + plan.first_queries[blockIdx.x];
    const uint32_t last = job.first_masked + plan.first_queries[blockIdx.x + 1] - 1;
    const uint32_t bits = __funnelshift_r(*cg_mask_word(job.masks, first, slot),
                                          *cg_mask_word(job.masks, last, slot), first);
    return bits << (WARP_SIZE - 1 - (last - first));
}

DEVICE_INLINE Row row_at(const Plan &plan, uint64_t place, uint32_t places)
{
    const cg_max_sim &job = plan.job;
    const uint32_t slot =
        place < places ? cg_max_sim_slot(&job, static_cast<uint32_t>(place)) : CG_NO_SLOT;
    if (slot == CG_NO_SLOT || !wants(plan, slot))
        return {};
    const cg_token_span span = job.spans[slot];
    return {slot, static_cast<uint32_t>(span.count), span.first};
}

// Takes a lane through this launch's share of a row.
template <typename Stored, bool LONG, bool L2>
DEVICE_INLINE void advance(const Plan &plan, const Row &row, const uint4 *fragments,
                           uint32_t in_team, uint32_t &turn, Progress &progress)
{
    const cg_max_sim &job = plan.job;
    const uint32_t first_group = plan.first_groups[blockIdx.x];
    const uint32_t all_groups = plan.first_groups[blockIdx.x + 1] - first_group;
    const uint32_t first_token = job.starts[plan.first_queries[blockIdx.x]];
    const Range groups = LONG ? plan.groups : Range{0, STAGED_GROUPS};
    const Range tokens =
        LONG ? Range{smaller(plan.tokens.begin, row.count), smaller(plan.tokens.end, row.count)}
             : Range{0, row.count};
    const auto *stored = static_cast<const typename Stored::Value *>(job.rows) +
                         (row.first + tokens.begin) * job.shape.ld;
    for (uint32_t group = groups.begin; row.count && group < smaller(groups.end, all_groups);
         group++) {
        const Pairs<Stored> pairs = {
            stored, tokens.end - tokens.begin, fragments + group * plan.slices * SLICE_FRAGMENTS,
            plan.columns + (first_group + group) * GROUP_TOKENS,
            job.tokens + (first_token + group * GROUP_TOKENS) * job.token_ld};
        float value = best_value<Stored, LONG, L2>(plan, pairs, in_team);
        if (plan.team > 1)
            value = best_in_block(value, turn++);
        if constexpr (LONG) {
            progress.best = value = fmaxf(value, progress.best);
            if (plan.tokens.end < CG_MAX_TOKENS)
                return;
            progress.best = -INFINITY;
        }
        const double key = value * pairs.columns[lane_id()].factor;
        progress.sum += job.shape.metric == CG_COSINE ? fmin(fmax(key, -1.0), 1.0) : key;
    }
}

// A column's place in the block's pack.
struct Seat {
    uint16_t query;
    // The query's columns from this one on.
    uint8_t left;
    bool is_first;

    static DEVICE_INLINE Seat of(const Plan &plan, uint32_t column)
    {
        const uint32_t *starts = plan.job.starts;
        const uint32_t last = plan.first_queries[blockIdx.x + 1] - 1;
        uint32_t query = plan.first_queries[blockIdx.x];
        const uint32_t token = starts[query] + column;
        while (query < last && starts[query + 1] <= token)
            query++;
        const uint32_t left = query < last ? starts[query + 1] - token : GROUP_TOKENS - column;
        return {static_cast<uint16_t>(query), static_cast<uint8_t>(left), token == starts[query]};
    }

    // The first column gets its query's sum, in an order that does not depend on where that starts.
    DEVICE_INLINE double sum(double own) const
    {
#pragma unroll
        for (uint32_t distance = 1; distance < GROUP_TOKENS; distance *= 2) {
            const double later = __shfl_down_sync(FULL_MASK, own, distance);
            own += distance < left ? later : 0;
        }
        return own;
    }
};

// blockIdx.x is the pack, so the blocks that read the same rows run together and share the L2
// cache.
template <typename Stored, bool LONG, bool L2>
__global__ void __launch_bounds__(THREADS, resident_blocks<Stored, LONG, L2>(COMPILING_FOR_HOPPER))
    score_rows(const __grid_constant__ Plan plan)
{
    __shared__ __align__(4) Seat seats[GROUP_TOKENS];
    if (threadIdx.x < GROUP_TOKENS)
        seats[threadIdx.x] = Seat::of(plan, threadIdx.x);
    wait_for_previous_kernel();
    const cg_max_sim &job = plan.job;
    const uint32_t pack = blockIdx.x;
    const uint32_t first_group = plan.first_groups[pack];
    const uint32_t groups = plan.first_groups[pack + 1] - first_group;
    const uint32_t group_fragments = plan.slices * SLICE_FRAGMENTS;
    const uint4 *fragments = plan.fragments + first_group * group_fragments;
    if constexpr (!LONG) {
        extern __shared__ uint4 staged[];
#pragma unroll 4
        for (uint32_t i = threadIdx.x; i < groups * group_fragments; i += THREADS)
            staged[i] = fragments[i];
        fragments = staged;
    }
    __syncthreads();
    // What comes from a shuffle is known to be the same in every lane, so no loop can diverge.
    const uint32_t places =
        __shfl_sync(FULL_MASK, smaller(cg_max_sim_places(&job), plan.places.end), 0);
    const uint32_t warp = __shfl_sync(FULL_MASK, warp_id(), 0);
    const uint32_t in_team = plan.team > 1 ? warp : 0;
    const uint64_t teams = plan.team > 1 ? gridDim.y : WARPS * gridDim.y;
    uint32_t turn = 0;
    // Neighbouring places go to different blocks, so a last round that is short uses every SM.
    for (uint64_t place = plan.places.begin + (warp - in_team) * gridDim.y + blockIdx.y;
         place < places; place += WARP_SIZE * teams) {
        const Row found = row_at(plan, place + lane_id() * teams, places);
        for (uint32_t lanes = __ballot_sync(FULL_MASK, found.slot != CG_NO_SLOT); lanes;
             lanes &= lanes - 1) {
            const int owner = __ffs(static_cast<int>(lanes)) - 1;
            const Row row = found.in_lane(owner);
            const bool in_steps = LONG && plan.progress && in_team == 0;
            const uint64_t kept_at =
                ((place + owner * teams - plan.places.begin) * plan.packs + pack) * WARP_SIZE +
                lane_id();
            Progress progress;
            if (in_steps && (plan.groups.begin || plan.tokens.begin))
                progress = plan.progress[kept_at];
            advance<Stored, LONG, L2>(plan, row, fragments, in_team, turn, progress);
            if (in_steps)
                plan.progress[kept_at] = progress;
            const Seat seat = seats[lane_id()];
            const double sum = seat.sum(progress.sum);
            if (in_team == 0 && seat.is_first)
                job.keys[uint64_t{seat.query} * job.slots + row.slot] =
                    row.count ? cg_max_sim_key(sum) : -INFINITY;
        }
    }
}

template <typename Stored, bool LONG, bool L2> cudaError_t launch_rows(cg_launch on, Plan &plan)
{
    constexpr size_t GROUP_SHARED_BYTES = SLICE_FRAGMENTS * sizeof(uint4);
    constexpr size_t OTHER_SHARED_BYTES = 2048;
    const cg_max_sim &job = plan.job;
    const uint32_t places = plan.places.end - plan.places.begin;
    const size_t staged_bytes = LONG ? 0 : plan.most_groups * GROUP_SHARED_BYTES;
    const uint32_t resident =
        smaller<uint32_t>(resident_blocks<Stored, LONG, L2>(on.gpu->has_wgmma),
                          on.gpu->shared_per_sm / (staged_bytes + OTHER_SHARED_BYTES));
    // Many packs do not divide the device evenly, so they get several waves of shorter blocks.
    const uint32_t waves = plan.packs > 16 ? 4 : 1;
    const uint32_t blocks = larger(waves * on.gpu->sm_count * resident / plan.packs, 1U);
    // With few rows for each warp, the longest rows would decide the time.
    const bool fills_team = waves == 1 || job.row_tokens > (WARPS - 1) * TILE_TOKENS;
    plan.team = places < 3 * blocks * WARPS && fills_team ? WARPS : 1;
    const uint32_t busy = plan.team > 1 ? places : DIV_CEIL(places, 2 * WARPS);
    return launch_sized<score_rows<Stored, LONG, L2>, STAGED_GROUPS * GROUP_SHARED_BYTES>(
        on, dim3(plan.packs, smaller(blocks, busy)), THREADS, staged_bytes, plan);
}

// The most that cg_max_sim_places can give.
uint32_t most_places(const cg_max_sim &job)
{
    return smaller(job.selection.slots ? job.selection.most : job.slots, job.most_places);
}

// Moves a range on by its own length, or back to the start once it has reached `end`.
bool move_on(Range &range, uint32_t end)
{
    const bool more = range.end < end;
    range =
        more ? Range{range.end, 2 * range.end - range.begin} : Range{0, range.end - range.begin};
    return more;
}

template <typename Stored> cudaError_t launch_stored_as(cg_launch on, Plan &plan)
{
    cudaError_t status = launch<prepare_queries<Stored>>(on, dim3(plan.job.query_count),
                                                         GROUP_TOKENS * WARP_SIZE, plan);
    const bool is_long = plan.slices > 1 || plan.most_groups > STAGED_GROUPS;
    const auto launch_once =
        plan.job.shape.metric == CG_L2
            ? is_long ? launch_rows<Stored, true, true> : launch_rows<Stored, false, true>
        : is_long ? launch_rows<Stored, true, false>
                  : launch_rows<Stored, false, false>;
    for (bool more = plan.job.slots && plan.places.end; more && status == cudaSuccess;
         more = move_on(plan.tokens, CG_MAX_TOKENS) || move_on(plan.groups, plan.most_groups) ||
                move_on(plan.places, most_places(plan.job)))
        status = launch_once(on, plan);
    return status;
}

// A query with no tokens has no column, so it is a pack by itself.
void pack_queries(Plan &plan)
{
    const uint32_t *starts = plan.job.starts;
    for (uint32_t first = 0, end = 1; first < plan.job.query_count; first = end++) {
        while (end < plan.job.query_count && starts[first] < starts[end] &&
               starts[end] < starts[end + 1] && starts[end + 1] - starts[first] <= GROUP_TOKENS)
            end++;
        const uint32_t groups = DIV_CEIL(starts[end] - starts[first], GROUP_TOKENS);
        plan.first_queries[plan.packs + 1] = static_cast<uint16_t>(end);
        plan.first_groups[plan.packs + 1] =
            static_cast<uint16_t>(plan.first_groups[plan.packs] + groups);
        plan.most_groups = larger(plan.most_groups, groups);
        plan.packs++;
    }
}

// Returns the bytes of scratch, and points the plan into `scratch`.
uint64_t lay_out(Plan &plan, const cg_max_sim &job, uintptr_t scratch)
{
    plan = {};
    plan.job = job;
    plan.slices = DIV_CEIL(job.shape.ld, SLICE_VALUES);
    pack_queries(plan);
    const uint64_t groups = larger<uint64_t>(plan.first_groups[plan.packs], 1);
    const uint64_t fragment_bytes = groups * plan.slices * SLICE_FRAGMENTS * sizeof(uint4);
    plan.fragments = reinterpret_cast<uint4 *>(scratch);
    plan.columns = reinterpret_cast<Column *>(scratch + fragment_bytes);
    const uint64_t query_bytes = fragment_bytes + groups * GROUP_TOKENS * sizeof(Column);
    const uint32_t most_tokens = MOST_ROW_VALUES / job.shape.ld;
    plan.groups = {0, larger<uint32_t>(most_tokens / CG_MAX_TOKENS, 1)};
    plan.tokens = {0, smaller<uint32_t>(most_tokens, CG_MAX_TOKENS)};
    const uint64_t place_terms = smaller<uint64_t>(groups, uint64_t{plan.groups.end} * plan.packs) *
                                 GROUP_TOKENS * plan.tokens.end * job.shape.ld;
    const uint64_t places =
        (job.shape.metric == CG_L2 ? MOST_L2_TERMS : MOST_TERMS) / place_terms + 1;
    plan.places.end = static_cast<uint32_t>(smaller<uint64_t>(most_places(job), places));
    if (plan.groups.end >= plan.most_groups && plan.tokens.end == CG_MAX_TOKENS)
        return query_bytes;
    const uint64_t place_bytes = uint64_t{plan.packs} * WARP_SIZE * sizeof(Progress);
    plan.places.end =
        smaller(plan.places.end, static_cast<uint32_t>(MOST_PROGRESS_BYTES / place_bytes));
    plan.progress = reinterpret_cast<Progress *>(scratch + query_bytes);
    return query_bytes + plan.places.end * place_bytes;
}

} // namespace
} // namespace cgrt::tokens

using namespace cgrt;
using namespace cgrt::tokens;

uint64_t cg_max_sim_scratch(const cg_max_sim *job)
{
    Plan plan;
    return lay_out(plan, *job, 0);
}

cudaError_t cg_launch_max_sim(cg_launch on, const cg_max_sim *job, void *scratch)
{
    Plan plan;
    lay_out(plan, *job, reinterpret_cast<uintptr_t>(scratch));
    return with_storage(job->shape.storage,
                        [&](auto stored) { return launch_stored_as<decltype(stored)>(on, plan); });
}
