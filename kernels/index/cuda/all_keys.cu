// The steps around the product of all_keys.cuh: measuring the queries before it, and after it
// making hits or scores of the keys.
#include "index/cuda/all_keys.cuh"
#include "index/cuda/pick.cuh"

namespace cgrt::all_keys
{
namespace
{

constexpr uint64_t MOST_SCRATCH = uint64_t{128} << 20;

// Where the caller has each part's queries.
struct Sources {
    const float *queries[CG_MAX_SPACES];
    uint64_t ld[CG_MAX_SPACES];
};

// A warp owns a query in one part, and copies it unless the batch reads it in place.
__global__ void __launch_bounds__(THREADS)
    measure_queries(const __grid_constant__ Batch batch, const __grid_constant__ Sources sources)
{
    wait_for_previous_kernel();
    const uint32_t query = blockIdx.x * WARPS + warp_id();
    const uint32_t part = blockIdx.y;
    if (query >= batch.queries)
        return;
    if (query == 0 && part == 0 && lane_id() == 0) {
        const uint64_t lists = uint64_t{batch.queries} * batch.groups;
        add_to_profile(batch.job, CG_PLAN_DIRECT, lists, lists * Places(batch.job).live_count());
    }
    const Vector padded = batch.vector(query, part);
    const Vector source = {sources.queries[part] + query * sources.ld[part],
                           batch.job.scoring.parts[part].shape.dim, false};
    float *copy = source.values == padded.values ? nullptr : const_cast<float *>(padded.values);
    if (source.dim + lane_id() < padded.dim)
        copy[source.dim + lane_id()] = 0;
    const Length length(source.squares([&](uint32_t column, float value) {
        if (copy)
            copy[column] = value;
    }));
    if (lane_id() == 0)
        batch.length(query, part) = length;
}

// The warp sums in the defining order.
DEVICE_INLINE float defined_key(const Batch &batch, uint32_t group, uint32_t query, uint32_t slot)
{
    const Places places(batch.job);
    double sum = 0;
#pragma unroll 1
    for (uint32_t number = group; number < group + batch.group_parts; number++) {
        const cg_part &part = batch.job.scoring.parts[number];
        const RowSums<double> sums =
            sum_pair(batch.job, part.shape, batch.vector(query, number), places.row(part, slot));
        sum += __dmul_rn(batch.weight(number),
                         key_of(part.shape, sums, batch.length(query, number).squares));
    }
    return static_cast<float>(sum);
}

__device__ __noinline__ float rarely_defined_key(const Batch &batch, uint32_t group, uint32_t query,
                                                 uint32_t slot)
{
    return defined_key(batch, group, query, slot);
}

// One query's keys in one group.
struct Line {
    const Batch &batch;
    uint32_t group;
    uint32_t query;
    float *keys;
    uint32_t count;
    bool is_finite = true;

    DEVICE_INLINE Line(const Batch &own_batch, uint32_t own_group, uint32_t own_query)
        : batch(own_batch), group(own_group), query(own_query), keys(batch.line(group, query))
    {
#pragma unroll 1
        for (uint32_t number = group; number < group + batch.group_parts; number++)
            is_finite &= batch.length(query, number).squares <= DBL_MAX;
        const bool blank = batch.job.separately && batch.length(query, group).squares == 0 &&
                           batch.job.scoring.parts[group].shape.metric != CG_L2;
        count = is_finite && !blank ? Places(batch.job).count() : 0;
    }

    DEVICE_INLINE float score_of(float key) const
    {
        const cg_scoring &scoring = batch.job.scoring;
        const cg_part *alone = batch.job.separately ? scoring.parts + group : nullptr;
        return is_finite ? cg_listed_score(key, alone, scoring.as_distances) : NAN;
    }

    DEVICE_INLINE float key(uint32_t place) const
    {
        return keys[place];
    }

    DEVICE_INLINE uint64_t id(uint32_t place) const
    {
        return Places(batch.job).id(cg_slot_in(batch.job.selection, place));
    }

    static DEVICE_INLINE bool may_reach(float key, float floor)
    {
        // Minus zero ties with zero, and is ordered just below it.
        return key >= floor || doubt_of(key) >= (ordered(floor) - 1) >> DROPPED_BITS;
    }

    DEVICE_INLINE float settled(uint32_t place, float key) const
    {
        const bool doubts = doubt_of(key);
        if (!__any_sync(FULL_MASK, doubts))
            return key;
        const float defined = for_each_asking(
            doubts, doubts ? cg_slot_in(batch.job.selection, place) : 0,
            [&](uint32_t slot) { return rarely_defined_key(batch, group, query, slot); });
        return doubts ? keys[place] = defined : key;
    }
};

constexpr uint32_t STRETCH = VALUES_AT_ONCE * THREADS;

// Queries go by blockIdx.x, and stretches of places by y.
__global__ void __launch_bounds__(THREADS, 4) pool_hits(const __grid_constant__ Batch batch)
{
    wait_for_previous_kernel();
    const Line line(batch, 0, blockIdx.x);
    const cg_hit_pool &pool = batch.job.pool;
    for (uint64_t start = blockIdx.y * STRETCH; start < line.count; start += gridDim.y * STRETCH)
        for_reaching(line, start, smaller<uint32_t>(line.count - start, STRETCH),
                     batch.job.least_key, [&](bool reaches, uint32_t place, float key) {
                         const unsigned long long at = take_place(pool.count, reaches);
                         if (reaches && at < pool.capacity)
                             pool.hits[at] = {line.id(place), key, batch.first_query + line.query};
                     });
}

// Turns the keys into scores where they are. A block owns a stretch of them, in any number of
// lines.
__global__ void __launch_bounds__(THREADS, 4) write_scores(const __grid_constant__ Batch batch)
{
    wait_for_previous_kernel();
    const uint64_t start = uint64_t{blockIdx.x} * STRETCH;
    const auto count = static_cast<uint32_t>(
        smaller<uint64_t>(uint64_t{batch.queries} * batch.groups * batch.pitch - start, STRETCH));
    const auto first_line = static_cast<uint32_t>(start / batch.pitch);
    const auto first_place = static_cast<uint32_t>(start % batch.pitch);
    float *keys = batch.keys + start;
    const auto line_of = [&](uint32_t i) {
        const uint32_t number = first_line + (first_place + i) / batch.pitch;
        return Line(batch, number % batch.groups, number / batch.groups);
    };
    float loaded[VALUES_AT_ONCE];
#pragma unroll
    for (uint32_t turn = 0, i = threadIdx.x; turn < VALUES_AT_ONCE; turn++, i += THREADS)
        loaded[turn] = i < count ? keys[i] : 0;
    uint32_t doubts = 0;
#pragma unroll
    for (uint32_t turn = 0, i = threadIdx.x; turn < VALUES_AT_ONCE; turn++, i += THREADS) {
        if (i >= count)
            break;
        const Line line = line_of(i);
        doubts |= uint32_t{line.is_finite && doubt_of(loaded[turn])} << turn;
        keys[i] = line.score_of(loaded[turn]);
    }
    while (__any_sync(FULL_MASK, doubts)) {
        const bool asks = doubts;
        const uint32_t own = take_lowest(doubts) * THREADS + threadIdx.x;
        const float score = for_each_asking(asks, own, [&](uint32_t i) {
            const Line line = line_of(i);
            const uint32_t slot = cg_slot_in(batch.job.selection, (first_place + i) % batch.pitch);
            return line.score_of(rarely_defined_key(batch, line.group, line.query, slot));
        });
        if (asks)
            keys[own] = score;
    }
}

// With no product, for queries that share no rows. A warp owns `run` places of one line.
__global__ void __launch_bounds__(THREADS, 8)
    score_pairs(const __grid_constant__ Batch batch, const uint32_t run)
{
    wait_for_previous_kernel();
    const uint32_t runs = DIV_CEIL(batch.pitch, run);
    const uint32_t number = blockIdx.x * WARPS + warp_id();
    if (number / runs >= batch.queries)
        return;
    const Line line(batch, blockIdx.y, number / runs);
    const cg_search &job = batch.job;
    const uint32_t place = number % runs * run + lane_id();
    const bool exists = static_cast<uint32_t>(lane_id()) < run && place < batch.pitch;
    const uint32_t slot =
        exists ? job.selection.slots[(batch.first_query + line.query) * batch.slots_ld + place]
               : CG_NO_SLOT;
    bool asks = true;
    for (const cg_part *part = job.scoring.parts + line.group;
         part < job.scoring.parts + line.group + batch.group_parts; part++) {
        asks &= Places(job).has_vector(*part, slot);
        if (asks)
            prefetch(Places(job).row(*part, slot));
    }
    const float key = for_each_asking(asks, slot, [&](uint32_t each) {
        return defined_key(batch, line.group, line.query, each);
    });
    if (exists)
        line.keys[place] = line.score_of(key);
}

bool is_scoring(const cg_search &job)
{
    return !job.k && job.results.scores;
}

// Of a query's copy; 0 if the part's queries are read in place. No cache holds mailed ones.
uint64_t copied_ld(const cg_part &part)
{
    return !part.mailed && is_vectorisable(part.queries, part.query_ld, part.shape.dim)
               ? 0
               : DIV_CEIL(part.shape.dim, 4) * 4;
}

// Few enough for the scratch, and for every key to be in doubt in one launch.
uint32_t batch_queries(const cg_gpu &gpu, const cg_search &job, uint32_t groups)
{
    const uint64_t places = cg_most_places(&job);
    uint64_t bytes =
        is_scoring(job) ? 0 : groups * (places * sizeof(float) + pick_bytes_for(job.k));
    uint64_t values = 0;
    for (uint32_t i = 0; i < job.scoring.part_count; i++) {
        bytes += sizeof(Length) + copied_ld(job.scoring.parts[i]) * sizeof(float);
        values += job.scoring.parts[i].shape.ld;
    }
    // A pass over very many rows is worth sharing, at a quarter of their size.
    const uint64_t fitting = larger(MOST_SCRATCH, job.scoring.view ? 0 : places * values) / bytes;
    const uint64_t most = smaller(fitting, cg_pairs_per_launch(&gpu, values, 0) / places);
    if (most >= job.scoring.query_count)
        return job.scoring.query_count;
    const uint64_t unit = most >= 2 * TILE ? 2 * TILE : (most >= 8 ? 8 : 1);
    return static_cast<uint32_t>(larger(most / unit * unit, unit));
}

struct Plan {
    Batch batch = {};
    Pick pick;

    Plan(const cg_gpu &gpu, const cg_search &job, cg_route_memory &memory)
    {
        const uint32_t parts = job.scoring.part_count;
        batch.job = job;
        batch.groups = job.separately ? parts : 1;
        batch.group_parts = parts / batch.groups;
        batch.queries = batch_queries(gpu, job, batch.groups);
        batch.pitch = cg_most_places(&job);
        pick = pick_for(gpu, job, batch.queries);
        cg_arena arena = cg_arena_at(memory.scratch, 128);
        CG_TAKE(&arena, batch.lengths, uint64_t{batch.queries} * parts);
        CG_TAKE(&arena, batch.keys,
                is_scoring(job) ? 0 : uint64_t{batch.queries} * batch.groups * batch.pitch);
        batch.pieces = choose_pieces(gpu, batch);
        CG_TAKE(&arena, batch.piece_sums, batch.piece_line(parts, 0, 0));
        for (cg_part *part = batch.job.scoring.parts; part < batch.job.scoring.parts + parts;
             part++)
            if (const uint64_t ld = copied_ld(*part))
                CG_TAKE(&arena, part->queries, batch.queries * (part->query_ld = ld));
        memory.zeroed_bytes = pick.lay_out(arena, memory.zeroed);
        memory.scratch_bytes = arena.used;
    }
};

cudaError_t launch_pairs(cg_launch on, const Batch &batch)
{
    const uint64_t pairs = uint64_t{batch.queries} * batch.groups * batch.pitch;
    const auto run =
        static_cast<uint32_t>(smaller<uint64_t>(pairs / (64 * on.gpu->sm_count) + 1, 16));
    const uint64_t warps = uint64_t{batch.queries} * DIV_CEIL(batch.pitch, run);
    return launch<score_pairs>(on, dim3(DIV_CEIL(warps, WARPS), batch.groups), THREADS, batch, run);
}

cudaError_t launch_batch(cg_launch on, const cg_search &job, const Plan &plan, uint32_t first)
{
    Batch batch = plan.batch;
    batch.first_query = first;
    batch.queries = smaller(batch.queries, job.scoring.query_count - first);
    if (is_scoring(job))
        batch.keys = job.results.scores + uint64_t{first} * batch.groups * batch.pitch;
    Sources sources = {};
    for (uint32_t i = 0; i < job.scoring.part_count; i++) {
        const cg_part &part = job.scoring.parts[i];
        sources.queries[i] = part.queries + first * part.query_ld;
        sources.ld[i] = part.query_ld;
        if (!copied_ld(part))
            batch.job.scoring.parts[i].queries = sources.queries[i];
    }
    cudaError_t status = launch<measure_queries>(
        on, dim3(DIV_CEIL(batch.queries, WARPS), job.scoring.part_count), THREADS, batch, sources);
    if (is_scoring(job) && (batch.slots_ld || batch.queries < 4))
        return status ? status : launch_pairs(on, batch);
    status = status ? status : launch_product(on, batch);
    if (status || job.k)
        return status ? status : launch_pick<Line>(on, plan.pick, first, batch.queries, batch);
    const uint64_t keys = uint64_t{batch.queries} * batch.groups * batch.pitch;
    if (is_scoring(job))
        return launch<write_scores>(on, dim3(DIV_CEIL(keys, STRETCH)), THREADS, batch);
    const dim3 grid(batch.queries, smaller<uint64_t>(batch.pitch / STRETCH + 1, MAX_GRID_Y));
    return launch<pool_hits>(on, grid, THREADS, batch);
}

cg_route_memory needs(const cg_gpu *gpu, const cg_search *job)
{
    cg_route_memory memory = {};
    [[maybe_unused]] const Plan plan(*gpu, *job, memory);
    return memory;
}

cudaError_t launch_batches(cg_launch on, const cg_search &job, cg_route_memory memory,
                           uint64_t slots_ld)
{
    Plan plan(*on.gpu, job, memory);
    plan.batch.slots_ld = slots_ld;
    cudaError_t status = cudaSuccess;
    for (uint32_t first = 0; first < job.scoring.query_count && !status;
         first += plan.batch.queries)
        status = launch_batch(on, job, plan, first);
    return status;
}

cudaError_t run(cg_launch on, const cg_search *job, cg_route_memory memory)
{
    return launch_batches(on, *job, memory, 0);
}

cg_search search_for(const cg_score &job)
{
    cg_search search = {};
    search.scoring = job.scoring;
    search.separately = job.separately;
    search.selection = {const_cast<uint32_t *>(job.slots), nullptr,
                        static_cast<uint32_t>(job.count)};
    search.results.scores = job.scores;
    return search;
}

} // namespace
} // namespace cgrt::all_keys

using namespace cgrt::all_keys;

const cg_route cg_all_keys_route = {needs, run};

uint64_t cg_all_scores_scratch(const cg_gpu *gpu, const cg_score *job)
{
    const cg_search search = search_for(*job);
    return needs(gpu, &search).scratch_bytes;
}

cudaError_t cg_launch_all_scores(cg_launch on, const cg_score *job, void *scratch)
{
    return launch_batches(on, search_for(*job), {0, 0, scratch, nullptr}, job->slots_ld);
}
