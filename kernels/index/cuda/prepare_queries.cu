// The first step of a search: it reads the view, encodes the queries and starts their tasks. Bound
// by latency. A block owns one query in one part.
#include "index/cuda/query_code.cuh"

namespace cgrt
{
namespace
{

DEVICE_INLINE cg_part_state state_of_part(const cg_batch &batch, const cg_search &job,
                                          const cg_index_view &view, uint32_t number)
{
    cg_part_state state = {job.scoring.parts[number], view.spaces[job.scoring.parts[number].space]};
    for (const cg_part *part = job.scoring.parts; part < job.scoring.parts + number; part++)
        state.first_block += part->given_keys ? 0 : cg_code_blocks(part->shape.dim);
    if (state.part.home == CG_ROWS_PAGEABLE)
        state.view.rows = batch.staged_rows + uint64_t{state.first_block} * CG_CODE_BLOCK *
                                                  sizeof(float) * batch.staged_room;
    state.part.weight = job.separately ? 1 : state.part.weight;
    state.weight_share = state.part.weight / batch.total_weight;
    return state;
}

// Gives whether the query has a bound.
DEVICE_INLINE bool prepare_vector(const Task &task, const cg_part_state &part,
                                  cg_coded_query &coded)
{
    const cg_batch &batch = task.batch;
    const float *source = part.part.queries + (batch.first_query + task.query) * part.part.query_ld;
    float *values = batch.values + query_column(batch, part, task.query);
    coded = load_query(part.part.shape, source, values);
    if (!can_be_bounded(coded) || !(batch.runs[CG_OVER_CODES] || batch.runs[CG_OVER_ROWS]))
        return false;
    encode_query(task, part, values, coded);
    return !is_zero(part.part.shape, coded);
}

DEVICE_INLINE void start_group(const cg_batch &batch, cg_group &group)
{
    group = {};
    for (uint32_t phase = 0; phase < CG_MAX_PHASES; phase++)
        if (phase == 0 || batch.queries > CG_MOST_COARSE_QUERIES)
            group.coarse_costs[phase] = COARSE_BUDGET;
    if (!batch.runs[CG_OVER_CODES] && batch.runs[CG_OVER_ROWS]) {
        group.product_queries = batch.queries;
        group.product_saving = UINT64_MAX;
    }
}

__global__ void __launch_bounds__(QUERY_THREADS, 2)
    prepare(const __grid_constant__ cg_batch batch, const __grid_constant__ cg_search job)
{
    wait_for_previous_kernel();
    const cg_index_view &view = **job.scoring.view;
    const cg_part_state part = state_of_part(batch, job, view, blockIdx.y);
    const Task task = {batch, job.separately ? blockIdx.y : 0, blockIdx.x};
    cg_coded_query coded = {};
    bool bounded = false;
    bool blank = false;
    if (part.part.given_keys) {
        const uint32_t status = cg_given_status(&part.part, batch.first_query + task.query);
        coded.squares = status == CG_QUERY_FAULTY ? NAN : 0;
        blank = status == CG_QUERY_BLANK;
    } else {
        bounded = prepare_vector(task, part, coded);
        blank = is_zero(part.part.shape, coded);
    }
    const bool starts_with_product = !batch.runs[CG_OVER_CODES] && batch.runs[CG_OVER_ROWS];
    if (starts_with_product && bounded)
        write_product_query(task, part, coded, task.query);
    if (threadIdx.x != 0)
        return;

    batch.coded[blockIdx.y * batch.queries + task.query] = coded;
    if (blockIdx.x == 0)
        batch.parts[blockIdx.y] = part;
    if (blockIdx.y != task.group)
        return;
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
        const uint32_t rows = batch.selected ? *job.selection.count : view.slots;
        *batch.table = {view.live, view.ids, view.slots, rows,
                        batch.selected ? rows : view.live_count};
    }
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_prepare_queries(cg_launch on, const cg_batch *batch, const cg_search *job)
{
    return launch<prepare>(on, dim3(batch->queries, job->scoring.part_count), QUERY_THREADS, *batch,
                           *job);
}
