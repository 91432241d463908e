// A whole search in one launch, for a few queries. Bound by latency on a small index, and by memory
// on a large one. A block owns one query and a slice of the rows, and each warp a list of them.
//
// Every block loads and encodes its query for itself. A warp lists its rows that pass the filter,
// bounds them at the coarse rung, and scores the likeliest. Those keys go into hands that the
// query's blocks share, and the k-th best hand is the threshold. The rows that reach it climb to
// the whole code, and those that still do are rated. A block with few rows just scores them all.
// The last block to end merges the others' hits.
//
// No block needs another to be running. It waits a short while for the others' hands, and then goes
// on with what is there.
#include "index/cuda/query_code.cuh"
#include "index/cuda/rater.cuh"
#include "index/cuda/warp_rows.cuh"

#include <cstring>

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = QUERY_THREADS;
constexpr uint32_t WARPS = THREADS / WARP_SIZE;
constexpr uint32_t MOST_K = 128;
constexpr uint32_t MOST_DIM = 4096;
// An H100's warps then take a million rows at once.
constexpr uint32_t MOST_WARP_ROWS = 640;
constexpr size_t STATIC_SHARED_BYTES = size_t{22} * 1024;
// A block waits so many cycles for the others, and half as long again as it has worked.
constexpr long long PATIENCE = 4000;
constexpr uint32_t LETTER_BYTES = 6656;
// A launch with the whole letter takes over a microsecond longer.
constexpr uint32_t SHORT_LETTER_BYTES = 1792;

enum Count { SEARCHED, CLIMBED, KEPT, READ, IN_FLOAT64, SCANNING_BLOCKS, COUNTS };

// Where a query's blocks meet. It is all zeros before and after.
struct alignas(16) Meeting {
    // Each is the ordered key of a row that no other hand holds.
    uint32_t hands[THREADS];
    uint32_t counts[COUNTS];
    uint32_t arrived;
    uint32_t hits;
    uint32_t tickets;
};

struct alignas(16) Job {
    cg_part part;
    cg_view_cell view;
    cg_selection selection;
    const cg_own_filter *filters;
    const uint32_t *own_slots;
    cg_results results;
    cg_search_counters *counters;
    Meeting *meetings;
    cg_hit *lists;
    float least_key;
    uint32_t k;
    bool as_distances;
    // For each warp: the room in its list, the most rows that it scores unscanned, and its probes.
    uint32_t warp_rows;
    uint32_t direct_rows;
    uint32_t probes;
    // A multiple of four.
    uint32_t hands;
    uint32_t run_shift;
    // A parameter reaches every block sooner than pinned memory does. So with no `part.queries`,
    // the letter begins with them. Unless `filter_at` is 0, the only query's filter follows there.
    uint32_t filter_at;

    DEVICE_INLINE const char *letter() const
    {
        return reinterpret_cast<const char *>(this + 1);
    }
};

template <uint32_t BYTES> struct Parcel {
    Job job;
    char letter[BYTES];
};

// The block's arrays, as offsets into its dynamic shared memory.
struct Layout {
    uint32_t digits;
    uint32_t hits;
    uint32_t filter;
    uint32_t rows;

    __host__ __device__ explicit Layout(const Job &job)
        : digits(cg_code_length(job.part.shape.dim) * sizeof(float)), hits(digits + digits / 2),
          filter(hits + cg_hit_room(job.k, THREADS) * sizeof(cg_hit)),
          rows(filter + (job.filters ? CG_MAILED_FILTER_BYTES : 0))
    {
    }
};

// Parameters are read a word at a time for each warp, unless the words are wide.
DEVICE_INLINE const float *find_query(const Job &job, float *room)
{
    const uint64_t first = blockIdx.y * job.part.query_ld;
    if (job.part.queries)
        return job.part.queries + first;
    for (uint32_t i = lane_id() * WARPS + warp_id(); i < job.part.query_ld / 4; i += THREADS)
        reinterpret_cast<uint4 *>(room)[i] =
            reinterpret_cast<const uint4 *>(job.letter())[first / 4 + i];
    __syncthreads();
    return room;
}

// Brings a small filter to shared memory, since each row is tested against it.
DEVICE_INLINE void load_filter(const Job &job, char *room, cg_own_filter &filter)
{
    const auto *mailed = reinterpret_cast<const cg_own_filter *>(job.letter() + job.filter_at);
    cg_own_filter own = {};
    if (job.filters)
        own = job.filter_at ? *mailed : job.filters[blockIdx.y];
    if (job.filters && own.bytes <= CG_MAILED_FILTER_BYTES) {
        const auto first = reinterpret_cast<uint64_t>(own.tests);
        const auto *words = job.filter_at ? reinterpret_cast<const uint64_t *>(mailed + 1)
                                          : reinterpret_cast<const uint64_t *>(own.tests);
        for (uint32_t i = threadIdx.x; i < own.bytes / sizeof *words; i += THREADS)
            reinterpret_cast<uint64_t *>(room)[i] = words[i];
        __syncthreads();
        const auto move = [&](auto *&pointer) {
            const uint64_t offset = reinterpret_cast<uint64_t>(pointer) - first;
            if (offset <= own.bytes)
                pointer =
                    reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(room + offset);
        };
        cg_test *test = reinterpret_cast<cg_test *>(room) + threadIdx.x;
        if (threadIdx.x < own.test_count && test->of_set && test->set.sorted)
            move(test->set.cells);
        move(own.tests);
        move(own.among);
        move(own.excluded);
    }
    if (threadIdx.x == 0)
        filter = own;
}

struct Slice : Rater {
    const Job &job;
    Meeting &meeting;
    uint32_t *counts;
    WarpRows rows;
    long long started;
    bool encoded = false;
    bool arrived = false;

    DEVICE_INLINE void count(Count what, uint32_t in_warp) const
    {
        if (lane_id() == 0 && in_warp)
            atomicAdd(&counts[what], in_warp);
    }

    // The lanes that have the same number among a warp's probes share a hand.
    DEVICE_INLINE void add_to_hand(float key) const
    {
        const uint32_t hand =
            (warp_id() * gridDim.x + blockIdx.x) * job.probes + lane_id() % job.probes;
        if (!isnan(key))
            atomicMax(&meeting.hands[hand % job.hands], ordered(key));
    }

    DEVICE_INLINE void add_best_to_hands(float key) const
    {
        for (uint32_t offset = job.probes; offset < WARP_SIZE; offset *= 2)
            key = fmaxf(key, __shfl_xor_sync(FULL_MASK, key, offset));
        add_to_hand(static_cast<uint32_t>(lane_id()) < job.probes ? key : NAN);
    }

    DEVICE_INLINE void arrive(bool waits)
    {
        if (waits)
            __syncthreads();
        if (!arrived && gridDim.x > 1 && threadIdx.x == 0) {
            if (waits)
                __threadfence();
            atomicAdd(&meeting.arrived, 1);
            const long long now = clock64();
            const long long deadline = now + PATIENCE + (now - started) / 2;
            while (waits && *static_cast<volatile uint32_t *>(&meeting.arrived) < gridDim.x &&
                   clock64() < deadline)
                continue;
        }
        arrived = true;
    }

    DEVICE_INLINE uint32_t own_hand() const
    {
        return threadIdx.x < job.hands
                   ? static_cast<volatile uint32_t *>(meeting.hands)[threadIdx.x]
                   : 0;
    }

    // Each thread ranks its own hand, which takes far fewer barriers than a search bit by bit.
    DEVICE_INLINE void raise_floor_to_hands(uint32_t own)
    {
        __shared__ __align__(16) uint32_t hands[THREADS];
        __shared__ uint32_t kth;
        hands[threadIdx.x] = own;
        __syncthreads();
        // Where there are threads to spare, four share a hand.
        const uint32_t lanes = job.hands * 4 <= THREADS ? 4 : 1;
        const bool ranks = threadIdx.x / lanes < job.hands;
        own = hands[threadIdx.x / lanes];
        uint32_t above = 0;
        uint32_t reaching = 0;
#pragma unroll 4
        for (uint32_t i = threadIdx.x % lanes; ranks && i < job.hands / 4; i += lanes) {
            const uint4 four = reinterpret_cast<const uint4 *>(hands)[i];
            above += (four.x > own) + (four.y > own) + (four.z > own) + (four.w > own);
            reaching += (four.x >= own) + (four.y >= own) + (four.z >= own) + (four.w >= own);
        }
        for (uint32_t offset = 1; offset < lanes; offset *= 2) {
            above += __shfl_xor_sync(FULL_MASK, above, offset);
            reaching += __shfl_xor_sync(FULL_MASK, reaching, offset);
        }
        if (above < job.k && reaching >= job.k)
            atomicExch(&kth, own);
        __syncthreads();
        if (unordered(kth) > best.floor.key)
            best.floor = {CG_NO_ID, unordered(kth)};
    }

    // Scores the likeliest rows, and prunes the rest by the hands. A probe's key is a hit, unless
    // rows are far: then it is only what the row's code shows that it reaches.
    DEVICE_INLINE void prune()
    {
        const cg_part_state &part = task.part(0);
        const auto *digits = reinterpret_cast<const uint4 *>(task.batch.digits);
        uint64_t likeliest = rows.climb<CG_HIGH_PLANE>(part, task.coded(0).terms, digits);
        for (uint32_t offset = job.probes; offset < WARP_SIZE; offset *= 2)
            likeliest = larger<uint64_t>(likeliest, __shfl_xor_sync(FULL_MASK, likeliest, offset));
        const bool probes = static_cast<uint32_t>(lane_id()) < job.probes && likeliest;
        const auto place = static_cast<uint32_t>(likeliest);
        const uint32_t slot = probes ? rows.slots[place] : CG_NO_SLOT;
        cg_hit hit = {0, NAN};
        if (task.batch.rows_are_near) {
            hit = rate_hit(slot, false, false);
            if (probes)
                rows.bounds[place] = NAN;
            count(KEPT, __popc(__ballot_sync(FULL_MASK, probes)));
        }
        add_to_hand(task.batch.rows_are_near ? hit.key : refine(task, probes, slot).lower);
        arrive(true);
        __syncthreads();
        raise_floor_to_hands(own_hand());
        best.offer(hit);
        const float threshold = task.threshold_for(best.floor.key);
        rows.keep_reaching(threshold);
        count(CLIMBED, rows.count);
        rows.climb<CG_LOW_PLANE>(part, task.coded(0).terms, digits);
        rows.keep_reaching(threshold);
    }

    DEVICE_INLINE cg_hit rate_hit(uint32_t slot, bool refines, bool estimates)
    {
        // The id is on its way while the row is.
        const uint64_t id = slot == CG_NO_SLOT ? 0 : task.batch.table->ids[slot];
        return {id, rate(slot, refines, estimates)};
    }

    DEVICE_INLINE void encode(cg_coded_query coded)
    {
        const cg_part_state &part = task.part(0);
        for (uint32_t place = lane_id(); place < smaller<uint32_t>(rows.count, 2 * WARP_SIZE);
             place += WARP_SIZE)
            prefetch_coarse(source_of(part), rows.slots[place]);
        encode_query(task, part, task.batch.values, coded);
        if (threadIdx.x == 0) {
            task.coded(0) = coded;
            counts[SCANNING_BLOCKS] = 1;
        }
        __syncthreads();
        encoded = true;
    }

    DEVICE_INLINE void search_listed()
    {
        const cg_coded_query &coded = task.coded(0);
        count(SEARCHED, rows.count);
        const bool scans = __syncthreads_or(rows.count > job.direct_rows) &&
                           can_be_bounded(coded) && !is_zero(job.part.shape, coded);
        if (scans && !encoded)
            encode(coded);
        if (scans)
            prune();
        count(KEPT, rows.count);
        // Each look waits for memory, which a pair of rows is not worth.
        const bool near = task.batch.rows_are_near;
        const bool looks = rows.count > 2 || !near;
        for (uint32_t first = 0; __syncthreads_or(first < rows.count); first += WARP_SIZE) {
            const uint32_t slot = rows.slot_at(first + lane_id());
            const cg_hit hit = rate_hit(slot, scans && looks, near && looks && needs_rows(task));
            if (!scans && first == 0)
                add_best_to_hands(hit.key);
            best.offer(hit);
        }
        arrive(false);
    }

    // Gives whether this block now holds the best of all the query's.
    DEVICE_INLINE bool merge()
    {
        __shared__ uint32_t first_hit;
        count(READ, needs_rows(task) ? __reduce_add_sync(FULL_MASK, read) : 0);
        count(IN_FLOAT64, needs_rows(task) ? __reduce_add_sync(FULL_MASK, in_float64) : 0);
        if (gridDim.x == 1)
            return true;
        cg_hit *lists = job.lists + uint64_t{blockIdx.y} * gridDim.x * job.k;
        if (best.count > job.k)
            best.sort();
        if (threadIdx.x == 0 && best.count)
            first_hit = atomicAdd(&meeting.hits, best.count);
        __syncthreads();
        if (threadIdx.x < best.count)
            lists[first_hit + threadIdx.x] = best.hits[threadIdx.x];
        if (threadIdx.x < COUNTS)
            atomicAdd(&meeting.counts[threadIdx.x], counts[threadIdx.x]);
        if (!is_last_block(&meeting.tickets, gridDim.x))
            return false;
        // All that the block needs is sent for at once, though the list's length is not yet known.
        const uint32_t hand = own_hand();
        const uint32_t total = threadIdx.x < COUNTS ? __ldcg(&meeting.counts[threadIdx.x]) : 0;
        const uint32_t hits = __ldcg(&meeting.hits);
        for (uint32_t i = threadIdx.x; i < smaller(gridDim.x * job.k, 4 * THREADS); i += THREADS)
            prefetch_near(lists + i);
        best = Best(best.hits, job.k, best.floor.key);
        if (hits > 2 * job.k + WARP_SIZE)
            raise_floor_to_hands(hand);
        best.offer_each(hits, [&](uint32_t i) { return lists[i]; });
        if (threadIdx.x < COUNTS)
            counts[threadIdx.x] = total;
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < sizeof meeting / sizeof(uint32_t); i += THREADS)
            reinterpret_cast<uint32_t *>(&meeting)[i] = 0;
        return true;
    }

    DEVICE_INLINE void add_to_profile() const
    {
        const uint32_t half = counts[SEARCHED] / 2;
        const cg_plan plan = !counts[SCANNING_BLOCKS] || counts[READ] > half
                                 ? CG_PLAN_DIRECT
                                 : (counts[CLIMBED] > half ? CG_PLAN_FINE : CG_PLAN_COARSE);
        atomicAdd(&job.counters->queries[plan], 1);
        atomicAdd(&job.counters->rows[CG_STAGE_SEARCHED], counts[SEARCHED]);
        atomicAdd(&job.counters->rows[CG_STAGE_KEPT], counts[KEPT]);
        atomicAdd(&job.counters->rows[CG_STAGE_READ], counts[READ]);
        atomicAdd(&job.counters->rows[CG_STAGE_IN_FLOAT64], counts[IN_FLOAT64]);
    }
};

// Queries go by blockIdx.y.
template <uint32_t BYTES>
__global__ void __launch_bounds__(THREADS, 1) search(const __grid_constant__ Parcel<BYTES> parcel)
{
    const Job &job = parcel.job;
    extern __shared__ __align__(16) char memory[];
    __shared__ cg_part_state part;
    __shared__ cg_coded_query coded;
    __shared__ cg_table_state table;
    __shared__ cg_own_filter filter;
    __shared__ Meeting own_meeting;
    const Layout layout(job);
    own_meeting.hands[threadIdx.x] = 0;
    if (threadIdx.x < COUNTS)
        own_meeting.counts[threadIdx.x] = 0;
    wait_for_previous_kernel();
    const long long started = clock64();
    const cg_index_view &view = **job.view;
    if (threadIdx.x == THREADS - 1) {
        // nvcc 13.0 turns one assignment of the whole struct into a copy from `job` alone.
        part.part = job.part;
        part.view = view.spaces[job.part.space];
        part.first_block = 0;
        part.weight_share = 1;
        table = {view.live, view.ids, view.slots, cg_places_in(job.selection, view.slots)};
    }
    cg_batch batch = {};
    batch.queries = batch.groups = batch.group_parts = 1;
    batch.total_weight = job.part.weight;
    batch.rows_are_near = job.part.home == CG_ROWS_ON_DEVICE;
    batch.table = &table;
    batch.parts = &part;
    batch.coded = &coded;
    batch.values = reinterpret_cast<float *>(memory);
    batch.digits = reinterpret_cast<uint8_t *>(memory + layout.digits);
    const cg_coded_query loaded =
        load_query(job.part.shape, find_query(job, batch.values), batch.values);
    if (threadIdx.x == 0)
        coded = loaded;
    load_filter(job, memory + layout.filter, filter);
    __syncthreads();

    const bool is_finite = loaded.squares <= DBL_MAX;
    const Deal deal = {view,
                       filter,
                       filter.among ? filter.among : job.selection.slots,
                       is_finite ? (filter.among ? filter.among_count : table.rows) : 0,
                       job.own_slots ? job.own_slots[blockIdx.y] : CG_NO_SLOT,
                       warp_id() * gridDim.x + blockIdx.x,
                       WARPS * gridDim.x,
                       job.run_shift};
    auto *list = reinterpret_cast<uint32_t *>(memory + layout.rows +
                                              warp_id() * job.warp_rows * WarpRows::ROW_BYTES);
    Slice slice = {{{batch, 0, 0},
                    Best(reinterpret_cast<cg_hit *>(memory + layout.hits), job.k, job.least_key)},
                   job,
                   gridDim.x > 1 ? job.meetings[blockIdx.y] : own_meeting,
                   own_meeting.counts,
                   WarpRows(list, job.warp_rows),
                   started};
    const uint32_t hand_size = deal.hand_size();
#pragma unroll 1
    for (uint32_t first = 0; first < hand_size; first += job.warp_rows) {
        slice.rows.select(deal, first, smaller(first + job.warp_rows, hand_size));
        slice.search_listed();
    }
    if (!slice.merge())
        return;
    __syncthreads();
    if (threadIdx.x == THREADS - 1)
        slice.add_to_profile();
    // These must be the last writes, and be made once: the host may be watching for them.
    slice.best.write(job.results, blockIdx.y, is_finite, job.as_distances);
}

uint64_t rows_of(const cg_search &job)
{
    const uint64_t rows = job.selection.slots || job.own_filters ? job.selection.most : job.slots;
    // A captured search may meet an index that has grown.
    return job.captured ? larger<uint64_t>(rows, 4096) : rows;
}

// A warp is worth starting for a pair of rows.
uint32_t blocks_for(const cg_gpu &gpu, uint64_t queries, uint64_t rows)
{
    return static_cast<uint32_t>(
        larger<uint64_t>(smaller<uint64_t>(gpu.sm_count / queries, DIV_CEIL(rows, 2 * WARPS)), 1));
}

// Scoring so many rows takes a warp as long as encoding and pruning do. Only Hopper is taken to be
// fast in float64. Rows on the host cost far more, once there are many.
uint32_t direct_rows_for(const cg_gpu &gpu, const cg_part &part, uint64_t rows)
{
    if (part.home != CG_ROWS_ON_DEVICE && rows * part.shape.row_bytes > 512 * 1024)
        return 0;
    return smaller(larger((gpu.has_wgmma ? 4096 : 1024) / part.shape.ld, 2U), 24U);
}

uint64_t letter_ld(const cg_part &part)
{
    return DIV_CEIL(part.shape.dim, 4) * 4;
}

uint64_t query_bytes(const cg_search &search)
{
    return search.scoring.query_count * letter_ld(search.scoring.parts[0]) * sizeof(float);
}

bool queries_fit_letter(const cg_search &search)
{
    return search.scoring.parts[0].mailed && query_bytes(search) <= LETTER_BYTES;
}

// Puts in the letter what the host can read, if it fits, and gives the bytes used.
uint64_t write_letter(const cg_search &search, Parcel<LETTER_BYTES> &parcel)
{
    Job &job = parcel.job;
    uint64_t used = sizeof(uint4);
    if (queries_fit_letter(search)) {
        for (uint64_t i = 0; i < search.scoring.query_count; i++)
            memcpy(parcel.letter + i * letter_ld(job.part) * sizeof(float),
                   job.part.queries + i * job.part.query_ld, job.part.shape.dim * sizeof(float));
        job.part.queries = nullptr;
        job.part.query_ld = letter_ld(job.part);
        used = query_bytes(search);
    }
    // Its tests and lists follow the filter.
    if (search.filters_mailed && used + sizeof *job.filters + job.filters->bytes <= LETTER_BYTES) {
        memcpy(parcel.letter + used, job.filters, sizeof *job.filters + job.filters->bytes);
        job.filter_at = static_cast<uint32_t>(used);
        used += sizeof *job.filters + job.filters->bytes;
    }
    return used;
}

size_t most_shared_bytes(const cg_gpu &gpu)
{
    return gpu.shared_per_block - STATIC_SHARED_BYTES;
}

template <uint32_t BYTES>
cudaError_t send(cg_launch on, dim3 grid, const Parcel<LETTER_BYTES> &whole, uint64_t used)
{
    Parcel<BYTES> parcel;
    memcpy(&parcel, &whole, sizeof(Job) + used);
    const cudaError_t status =
        allow_shared_bytes<search<BYTES>>(*on.gpu, most_shared_bytes(*on.gpu));
    if (status != cudaSuccess)
        return status;
    const size_t bytes =
        Layout(parcel.job).rows + WARPS * parcel.job.warp_rows * WarpRows::ROW_BYTES;
    return launch_sized<search<BYTES>, 0>(on, grid, THREADS, bytes, parcel);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

// Both times are in microseconds, as measured on an H100. The blocks of different queries share
// rows only through the L2 cache, so each SM's own bandwidth soon binds.
bool cg_fits_one_launch(const cg_gpu *gpu, const cg_search_size *size)
{
    const cg_part &part = size->part;
    const uint64_t far_bytes = part.home == CG_ROWS_ON_DEVICE ? 0 : part.shape.row_bytes;
    const auto queries = static_cast<double>(smaller<uint64_t>(size->queries, CG_MAX_QUERIES));
    if (size->k > MOST_K || part.shape.dim > MOST_DIM || part.home == CG_ROWS_PAGEABLE ||
        !(part.weight > 0x1p-60 && part.weight < 0x1p60) ||
        queries * size->rows > cg_pairs_per_launch(gpu, part.shape.ld, far_bytes))
        return false;
    const double length = cg_code_length(part.shape.dim);
    const double in_one =
        ceil(queries / gpu->sm_count) *
        (12 + size->rows * length / blocks_for(*gpu, size->queries, size->rows) / 45e3);
    const double in_steps = smaller(55 + size->all_rows / 800.0, 85.0) + queries / 10 +
                            size->all_rows * length * (1 / 19e3 + queries / 3e6) / gpu->sm_count;
    return size->queries == 1 || in_one < in_steps;
}

cg_one_launch_plan cg_plan_one_launch(const cg_gpu *gpu, const cg_search *job)
{
    const uint64_t queries = job->scoring.query_count;
    const uint32_t blocks = blocks_for(*gpu, queries, rows_of(*job));
    return {blocks,
            queries * blocks * job->k * sizeof(cg_hit) +
                (job->scoring.parts[0].mailed ? query_bytes(*job) : 0),
            queries * sizeof(Meeting), nullptr, nullptr};
}

cudaError_t cg_launch_whole_search(cg_launch on, const cg_search *asked,
                                   const cg_one_launch_plan *plan)
{
    const uint64_t rows = rows_of(*asked);
    const uint32_t warps = plan->blocks * WARPS;
    Parcel<LETTER_BYTES> parcel;
    Job &job = parcel.job = {};
    job.part = asked->scoring.parts[0];
    job.view = asked->scoring.view;
    job.selection = asked->selection;
    job.filters = asked->own_filters;
    job.own_slots = asked->own_slots;
    job.results = asked->results;
    job.counters = asked->counters;
    job.meetings = static_cast<Meeting *>(plan->zeroed);
    job.lists = static_cast<cg_hit *>(plan->scratch);
    job.least_key = asked->least_key;
    job.k = asked->k;
    job.as_distances = asked->scoring.as_distances;
    job.direct_rows = direct_rows_for(*on.gpu, job.part, rows);
    // Codes lie in groups of eight slots.
    job.run_shift = DIV_CEIL(rows, warps) <= larger(job.direct_rows, 2 * GROUP_SLOTS) ? 0 : 3;
    for (job.probes = 1; job.probes < WARP_SIZE && job.probes * warps < 2 * job.k + 4;)
        job.probes *= 2;
    job.hands = job.k <= 16 ? 64 : (job.k <= 40 ? 128 : THREADS);
    const uint64_t used = write_letter(*asked, parcel);
    // No cache holds pinned memory, so each block fetches its query across the bus. For many
    // blocks, a copy is quicker.
    if (job.part.mailed && job.part.queries && plan->blocks > 4) {
        const uint64_t queries = asked->scoring.query_count;
        auto *copy = reinterpret_cast<float *>(job.lists + queries * plan->blocks * job.k);
        const cudaError_t status =
            cudaMemcpyAsync(copy, job.part.queries, queries * job.part.query_ld * sizeof(float),
                            cudaMemcpyHostToDevice, on.stream);
        if (status != cudaSuccess)
            return status;
        job.part.queries = copy;
    }

    const uint64_t fitting =
        (most_shared_bytes(*on.gpu) - Layout(job).rows) / (THREADS * WarpRows::ROW_BYTES);
    const uint64_t needed = DIV_CEIL(rows + warps * GROUP_SLOTS, uint64_t{warps} * WARP_SIZE);
    job.warp_rows =
        smaller(static_cast<uint32_t>(smaller(needed, fitting)) * WARP_SIZE, MOST_WARP_ROWS);
    const dim3 grid(plan->blocks, asked->scoring.query_count);
    return used <= SHORT_LETTER_BYTES ? send<SHORT_LETTER_BYTES>(on, grid, parcel, used)
                                      : send<LETTER_BYTES>(on, grid, parcel, used);
}
