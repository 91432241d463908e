// The first step of a search: it reads the view, encodes the queries and starts their tasks. Bound
// by latency. A block owns one query in one part. Where a part may have a basis, the queries are
// multiplied by that together, between centring and encoding them.
#include "index/cuda/basis.cuh"
#include "index/cuda/block.cuh"
#include "index/cuda/query_code.cuh"

namespace cgrt
{
namespace
{

DEVICE_INLINE uint32_t first_block_of(const cg_search &job, uint32_t number)
{
    uint32_t blocks = 0;
    for (const cg_part *part = job.scoring.parts; part < job.scoring.parts + number; part++)
        blocks += part->given_keys ? 0 : cg_code_blocks(part->shape.dim);
    return blocks;
}

DEVICE_INLINE void fill_state(cg_part_state &state, const cg_batch &batch, const cg_search &job,
                              const cg_index_view &view, uint32_t number)
{
    state.part = job.scoring.parts[number];
    state.view = view.spaces[state.part.space];
    state.first_block = first_block_of(job, number);
    state.first_product = 0;
    for (const cg_part *part = job.scoring.parts; part < job.scoring.parts + number; part++)
        state.first_product += cg_product_room(cg_most_basis_rows(&job, part));
    if (state.part.home == CG_ROWS_PAGEABLE)
        state.view.rows = batch.staged_rows + uint64_t{state.first_block} * CG_CODE_BLOCK *
                                                  sizeof(float) * batch.staged_room;
    // A search that scans no codes has planned for no basis.
    if (!batch.basis_rows)
        state.view.codes.basis_rows = 0;
    state.part.weight = job.separately ? 1 : state.part.weight;
    state.weight_share = state.part.weight / batch.total_weight;
    read_ladder(state, batch.queries);
}

DEVICE_INLINE bool is_encoded(const cg_batch &batch, const cg_part &part,
                              const cg_coded_query &coded)
{
    return !part.given_keys && can_be_bounded(coded) &&
           (batch.runs[CG_OVER_CODES] || batch.runs[CG_OVER_ROWS]);
}

DEVICE_INLINE void start_group(const cg_batch &batch, cg_group &group)
{
    group = {};
    if (!batch.runs[CG_OVER_CODES] && batch.runs[CG_OVER_ROWS]) {
        group.product_queries = batch.queries;
        group.product_saving = UINT64_MAX;
    }
}

// Leaves the part's state, and the query as far as a basis is not needed for it.
DEVICE_INLINE void load_and_centre(const Task &task, const cg_search &job, cg_part_state &part,
                                   cg_coded_query &coded)
{
    const cg_batch &batch = task.batch;
    const cg_part &asked = job.scoring.parts[blockIdx.y];
    // The view is on its way while the query is.
    if (threadIdx.x == QUERY_THREADS - 1)
        fill_state(part, batch, job, **job.scoring.view, blockIdx.y);
    const uint64_t column = first_column(batch, first_block_of(job, blockIdx.y)) +
                            uint64_t{task.query} * cg_code_length(asked.shape.dim);
    const uint32_t number = batch.first_query + task.query;
    cg_coded_query loaded = {};
    if (asked.given_keys)
        loaded.squares = cg_given_status(&asked, number) == CG_QUERY_FAULTY ? NAN : 0;
    else
        loaded =
            load_query(asked.shape, asked.queries + number * asked.query_ld, batch.values + column);
    if (threadIdx.x == 0)
        coded = loaded;
    __syncthreads();
    const cg_codes &codes = part.view.codes;
    if (codes.basis_rows) {
        const uint32_t share = DIV_CEIL(codes.basis_rows, gridDim.x);
        prefetch_basis(codes, asked.shape.dim, blockIdx.x * share, (blockIdx.x + 1) * share,
                       threadIdx.x, QUERY_THREADS);
    }
    if (!is_encoded(batch, asked, coded))
        return;
    centre_query(batch, part, batch.values + column, coded);
    if (codes.basis_rows)
        write_rest(part, batch.values + column, coded, batch.rests + column);
}

DEVICE_INLINE void start_task(const Task &task, const cg_search &job, bool bounded, bool blank)
{
    const cg_batch &batch = task.batch;
    const bool starts_with_product = !batch.runs[CG_OVER_CODES] && batch.runs[CG_OVER_ROWS];
    cg_task state = {job.least_key, -INFINITY};
    state.unprunable = batch.group_parts == 1 && !bounded;
    state.blank = blank && job.separately;
    state.gave_up[CG_OVER_CODES] = state.unprunable || !batch.runs[CG_OVER_CODES];
    state.gave_up[CG_OVER_ROWS] = state.unprunable;
    state.wants_product = starts_with_product;
    task.state() = state;
    if (starts_with_product)
        batch.product_queries[task.number()] = task.query;
    if (blockIdx.x == 0)
        start_group(batch, batch.group_states[task.group]);
    if (blockIdx.x == 0 && blockIdx.y == 0) {
        const cg_index_view &view = **job.scoring.view;
        const uint32_t rows = batch.selected ? *job.selection.count : view.slots;
        *batch.table = {view.live, view.ids, view.slots, rows,
                        batch.selected ? rows : view.live_count};
    }
}

// One launch does both halves, unless a basis comes between them.
template <bool CENTRES, bool ENCODES>
__global__ void __launch_bounds__(QUERY_THREADS, CENTRES &&ENCODES ? 2 : (ENCODES ? 3 : 4))
    prepare(const __grid_constant__ cg_batch batch, const __grid_constant__ cg_search job)
{
    __shared__ cg_part_state part;
    __shared__ cg_coded_query coded;
    wait_for_previous_kernel();
    const Task task = {batch, job.separately ? blockIdx.y : 0, blockIdx.x};
    cg_coded_query &stored = batch.coded[blockIdx.y * batch.queries + task.query];
    if (CENTRES) {
        load_and_centre(task, job, part, coded);
        if (warp_id() == 1 && blockIdx.x == 0)
            copy_in_warp(batch.parts[blockIdx.y], part);
    } else {
        if (warp_id() == 0)
            copy_in_warp(coded, stored);
        if (warp_id() == 1)
            copy_in_warp(part, batch.parts[blockIdx.y]);
        __syncthreads();
    }
    const bool encoded = is_encoded(batch, part.part, coded);
    const bool blank =
        part.part.given_keys
            ? cg_given_status(&part.part, batch.first_query + task.query) == CG_QUERY_BLANK
            : is_zero(part.part.shape, coded);
    if (CENTRES && threadIdx.x == QUERY_THREADS - 1 && blockIdx.y == task.group)
        start_task(task, job, encoded && !blank, blank);
    if (ENCODES && encoded)
        encode_query(task, part, batch.values + query_column(batch, part, task.query), coded);
    else if (ENCODES)
        finish_centre_terms(task, part, 0, 0);
    if (ENCODES && encoded && !blank && !batch.runs[CG_OVER_CODES])
        write_product_query(task, part, coded, task.query);
    if (warp_id() == 0)
        copy_in_warp(stored, coded);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_prepare_queries(cg_launch on, const cg_batch *batch, const cg_search *job)
{
    const dim3 grid(batch->queries, job->scoring.part_count);
    if (!batch->basis_rows)
        return launch<prepare<true, true>>(on, grid, QUERY_THREADS, *batch, *job);
    cudaError_t status = launch<prepare<true, false>>(on, grid, QUERY_THREADS, *batch, *job);
    status = status ? status : cg_launch_turn_queries(on, batch, grid.y);
    return status ? status : launch<prepare<false, true>>(on, grid, QUERY_THREADS, *batch, *job);
}
