// A whole search in one launch, for a few queries. Bound by latency on a small index, and by memory
// on a large one. A block owns one query and a slice of the rows, and each warp a list of them.
//
// Every block loads and encodes its query for itself. A warp lists its rows that pass the filter,
// bounds them at the lowest rung, and scores the likeliest. Those keys go into hands that the
// query's blocks share, and the k-th best hand is the threshold. The rows that reach it climb from
// rung to rung for as long as they do, and what is left is rated. A block with few rows just scores
// them all. The last block to end merges the others' hits.
//
// No block needs another to be running. It waits a short while for the others' hands, and then goes
// on with what is there.
#include "index/cuda/one_launch_slice.cuh"

#include <cstring>

namespace cgrt::one_launch
{
namespace
{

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
    own_meeting.clear();
    wait_for_previous_kernel();
    const long long started = clock64();
    const cg_index_view &view = **job.view;
    if (threadIdx.x == THREADS - 1) {
        // nvcc 13.0 turns one assignment of the whole struct into a copy from `job` alone.
        part.part = job.part;
        part.view = view.spaces[job.part.space];
        part.first_block = part.first_product = 0;
        part.weight_share = 1;
        table = {view.live, view.ids, view.slots, cg_places_in(job.selection, view.slots)};
    }
    cg_batch batch = {};
    batch.queries = batch.padded_queries = batch.groups = batch.group_parts = 1;
    batch.total_weight = job.part.weight;
    batch.rows_are_near = job.part.home == CG_ROWS_ON_DEVICE;
    batch.kept_share = job.kept_share;
    batch.table = &table;
    batch.parts = &part;
    batch.coded = &coded;
    batch.values = reinterpret_cast<float *>(memory);
    batch.products = reinterpret_cast<float *>(memory + layout.products);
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

uint32_t product_room(const cg_search &job)
{
    return cg_product_room(cg_most_basis_rows(&job, job.scoring.parts));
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
} // namespace cgrt::one_launch

using namespace cgrt;
using namespace cgrt::one_launch;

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
    // A basis spares most of the codes, but each query has to read it.
    const double bytes =
        size->rows * length *
            (part.basis_rows >= CG_LEAST_AXES ? 0.8 : (part.basis_rows ? 0.4 : 1)) +
        2 * sizeof(float) * length * part.basis_rows;
    const double in_one = ceil(queries / gpu->sm_count) *
                          (12 + bytes / blocks_for(*gpu, size->queries, size->rows) / 45e3);
    const double in_steps = smaller(55 + size->all_rows / 800.0, 85.0) + queries / 10 +
                            size->all_rows * length * (1 / 19e3 + queries / 3e6) / gpu->sm_count;
    return size->queries == 1 || in_one < in_steps;
}

cg_one_launch_plan cg_plan_one_launch(const cg_gpu *gpu, const cg_search *job)
{
    const uint64_t queries = job->scoring.query_count;
    const uint32_t blocks = blocks_for(*gpu, queries, rows_of(*job));
    return {blocks,
            queries * (blocks * job->k * sizeof(cg_hit) + product_room(*job) * sizeof(float)) +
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
    const uint64_t queries = asked->scoring.query_count;
    job.products = reinterpret_cast<float *>(job.lists + queries * plan->blocks * asked->k);
    job.product_room = product_room(*asked);
    job.least_key = asked->least_key;
    job.kept_share =
        queries > 1 ? 1 : kept_code_share(*on.gpu, rows, cg_code_blocks(job.part.shape.dim));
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
        float *copy = job.products + queries * job.product_room;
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
