// The first step of a search: it reads the view, encodes the queries and starts their tasks. Bound
// by latency. A block owns one query in one part.
#include "index/cuda/code.cuh"
#include "index/cuda/product_query.cuh"

namespace cgrt
{
namespace
{

// The order of the sum of a query's squares, and so the last bit of a cosine, depends on this.
constexpr unsigned THREADS = 384;

DEVICE_INLINE double total(double value)
{
    return block_reduce(value, Sum(), 0.0);
}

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

// Stores the codes for the scan, and with a second digit in the order of a row's.
DEVICE_INLINE void store_codes(const Task &task, const cg_part_state &part, uint32_t column,
                               const int (&codes)[4], float (&refined)[4])
{
    const cg_batch &batch = task.batch;
    int digits[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const auto first = static_cast<float>(codes[i]);
        digits[i] = __float2int_rn((refined[i] - first) * DIGIT_BASE);
        refined[i] = first + static_cast<float>(digits[i]) / DIGIT_BASE;
    }
    *line_word(batch.codes + first_column(batch, part.first_block), batch,
               batch.on_wgmma[CG_OVER_CODES], column / CG_CODE_BLOCK, task.query, lane_id() / 8,
               lane_id() % 8) = packed_bytes(codes);
    reinterpret_cast<uint2 *>(
        batch.digits)[(query_column(batch, part, task.query) + column) / 4] = {
        packed_bytes(codes), packed_bytes(digits)};
}

// Fills in what bounds need. `coded` has its squares and its factor.
DEVICE_INLINE void encode_query(const Task &task, const cg_part_state &part, const float *values,
                                cg_coded_query &coded)
{
    const cg_space_shape &shape = part.part.shape;
    const auto *mean = static_cast<const float *>(part.view.codes.codebook);
    const bool l2 = shape.metric == CG_L2;
    // For L2, the first is the squared distance from the mean.
    double sums[2] = {0, 0};
    for (uint32_t k = threadIdx.x; k < shape.dim; k += THREADS) {
        const double value = values[k];
        sums[0] += l2 ? (value - mean[k]) * (value - mean[k]) : value * mean[k];
        sums[1] += static_cast<double>(mean[k]) * mean[k];
    }
    const double along_mean = total(sums[0]) * coded.factor;
    const double mean_squares = total(sums[1]);
    const double mean_length = sqrt(mean_squares);
    const float share = cg_share_of(shape.metric, along_mean, mean_squares);
    const auto rest_at = [&](uint32_t column) {
        return centred_query(values, mean, column, coded.factor, share);
    };
    const auto emit = [&](uint32_t column, const int(&codes)[4], float(&refined)[4]) {
        store_codes(task, part, column, codes, refined);
    };
    cg_measures measures = with_code(part.view.codes.code, [&](auto code) {
        return code.encode_query(shape.dim, mean, rest_at, emit);
    });
    coded.terms = cg_query_terms_of(shape.metric, &measures, share, mean_length);
    measures.fine_error = measures.coarse_error;
    coded.refined_terms = cg_query_terms_of(shape.metric, &measures, share, mean_length);
    coded.product_terms = product_terms_of(shape, measures, share, mean_length);
    coded.constant =
        cg_constant_of(shape.metric, along_mean, along_mean,
                       sqrt(coded.squares) * coded.factor * mean_length, measures.sum_error);
}

// Gives whether the query has a bound. One that has none gets terms that let every row pass.
DEVICE_INLINE bool prepare_vector(const Task &task, const cg_part_state &part,
                                  cg_coded_query &coded)
{
    const cg_batch &batch = task.batch;
    const cg_space_shape &shape = part.part.shape;
    const float *source = part.part.queries + (batch.first_query + task.query) * part.part.query_ld;
    float *values = batch.values + query_column(batch, part, task.query);
    double squares = 0;
    for (uint32_t k = threadIdx.x; k < cg_code_length(shape.dim); k += THREADS) {
        const double value = values[k] = k < shape.dim ? source[k] : 0;
        squares += value * value;
    }
    coded.squares = squares = total(squares);
    coded.factor = shape.metric != CG_COSINE ? 1 : (squares == 0 ? 0 : 1 / sqrt(squares));
    coded.constant.slack = INFINITY;
    if (!(squares * coded.factor * coded.factor <= CG_LONGEST_SQUARED) ||
        !(batch.runs[CG_OVER_CODES] || batch.runs[CG_OVER_ROWS]))
        return false;
    encode_query(task, part, values, coded);
    return true;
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

__global__ void __launch_bounds__(THREADS, 2)
    prepare(const __grid_constant__ cg_batch batch, const __grid_constant__ cg_search job)
{
    wait_for_previous_kernel();
    const cg_index_view &view = **job.scoring.view;
    const cg_part_state part = state_of_part(batch, job, view, blockIdx.y);
    const Task task = {batch, job.separately ? blockIdx.y : 0, blockIdx.x};
    cg_coded_query coded = {};
    bool bounded = false;
    if (!part.part.given_keys)
        bounded = prepare_vector(task, part, coded);
    else if (part.part.given_faults && part.part.given_faults[batch.first_query + task.query])
        coded.squares = NAN;
    // Against a zero query, every row has a dot product and a cosine of 0.
    bounded &= coded.squares > 0 || part.part.shape.metric == CG_L2;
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
    return launch<prepare>(on, dim3(batch->queries, job->scoring.part_count), THREADS, *batch,
                           *job);
}
