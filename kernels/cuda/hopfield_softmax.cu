// The softmax between Hopfield's two products, and its optional outputs. Bound by memory. A block
// owns a piece of a query's scores, and holds it in registers. A slab of one piece is read once. In
// a longer one, a first launch finds the state of each piece.
#include "cuda/split.cuh"

namespace cgrt
{
namespace
{

constexpr uint32_t MAX_THREADS = 1024;
constexpr uint32_t VECTORS = CG_WEIGHED_AT_ONCE / MAX_THREADS / 4;
constexpr uint32_t MOST_PIECES = CG_MAX_SLAB / CG_WEIGHED_AT_ONCE;
constexpr uint32_t SUMMARY_THREADS = 256;
constexpr uint32_t SUMMARY_COLUMNS = SUMMARY_THREADS * 16;

template <typename Change>
DEVICE_INLINE void for_each_value(float4 &four, uint32_t column, Change change)
{
    change(four.x, column);
    change(four.y, column + 1);
    change(four.z, column + 2);
    change(four.w, column + 3);
}

enum class Pass { ONLY, SURVEY, AFTER_SURVEY };

DEVICE_INLINE cg_softmax_state join_pieces(const cg_weigh &job, uint32_t row)
{
    const uint32_t piece = lane_id() % MOST_PIECES;
    const cg_softmax_state own = piece < gridDim.y ? job.piece_states[row * gridDim.y + piece]
                                                   : cg_softmax_state{CG_NO_PEAK, 0};
    const float peak = warp_reduce<MOST_PIECES>(own.peak, Max());
    return {peak, warp_reduce<MOST_PIECES>(
                      own.sum * cg_softmax_weight(own.peak, peak, job.recall.beta), Sum())};
}

template <Pass PASS>
__global__ void __launch_bounds__(MAX_THREADS) weigh(const __grid_constant__ cg_weigh job)
{
    wait_for_previous_kernel();
    const cg_recall &recall = job.recall;
    const uint32_t row = blockIdx.x;
    const auto columns = static_cast<uint32_t>(recall.patterns.rows);
    float *scores = job.scores + row * job.score_ld;
    const auto column_of = [](uint32_t i) {
        return ((blockIdx.y * VECTORS + i) * blockDim.x + threadIdx.x) * 4;
    };

    float4 values[VECTORS];
#pragma unroll
    for (uint32_t i = 0; i < VECTORS; i++)
        values[i] = load4<true, true>(scores, column_of(i), columns);
    cg_softmax_state state = {CG_NO_PEAK, 0};
#pragma unroll
    for (uint32_t i = 0; i < VECTORS; i++) {
        if (PASS != Pass::SURVEY && recall.raw_scores)
            store4(recall.raw_scores + row * recall.raw_ld, column_of(i), columns,
                   is_vectorisable(recall.raw_scores, recall.raw_ld, columns), values[i]);
        for_each_value(values[i], column_of(i), [&](float &value, uint32_t column) {
            value = column < columns ? cg_softmax_key(value, recall.beta) : CG_NO_PEAK;
            state.peak = fmaxf(state.peak, value);
        });
    }
    if (PASS == Pass::AFTER_SURVEY)
        state = join_pieces(job, row);
    else
        state.peak = block_reduce(state.peak, Max(), CG_NO_PEAK);

    float sum = 0;
#pragma unroll
    for (uint32_t i = 0; i < VECTORS; i++)
        for_each_value(values[i], column_of(i), [&](float &value, uint32_t column) {
            value = column < columns ? cg_softmax_weight(value, state.peak, recall.beta) : 0;
            sum += value;
        });
    if (PASS != Pass::AFTER_SURVEY)
        state.sum = block_reduce(sum, Sum(), 0.0F);
    if (PASS == Pass::SURVEY) {
        if (threadIdx.x == 0)
            job.piece_states[row * gridDim.y + blockIdx.y] = state;
        return;
    }

    // No weight is above 1 / sum, which is all that the split needs to know.
    const float scale = job.split ? cg_scale_for(1 / state.sum) : 1;
    const float factor = scale / state.sum;
#pragma unroll
    for (uint32_t i = 0; i < VECTORS; i++) {
        if (!job.split)
            store4(scores, column_of(i), columns, true, values[i] * factor);
        else if (column_of(i) < DIV_CEIL(columns, CHUNK) * CHUNK)
            store_split(job.split, job.split_format, recall.queries.rows, row, column_of(i),
                        values[i] * factor);
    }
    if (threadIdx.x == 0 && blockIdx.y == 0) {
        recall.states[row] = state;
        if (job.split)
            static_cast<cg_row_scale *>(job.split)[row] = {scale, 0};
    }
}

// A block owns a query. Each float64 sum stands for thousands in fp32, so any GPU is quick enough.
__global__ void __launch_bounds__(MAX_THREADS) merge(const __grid_constant__ cg_merge job)
{
    wait_for_previous_kernel();
    const cg_wide_state state = cg_merge_columns(&job, blockIdx.x, threadIdx.x, blockDim.x);
    __syncthreads(); // every warp has read the states that are about to be replaced
    if (threadIdx.x == 0)
        cg_end_merge(&job, blockIdx.x, state);
}

__global__ void __launch_bounds__(SUMMARY_THREADS) summarise(const cg_summary job)
{
    wait_for_previous_kernel();
    const cg_recall &recall = job.recall;
    const uint64_t first = uint64_t{blockIdx.x} * SUMMARY_COLUMNS;
    const uint64_t end =
        recall.raw_scores ? smaller(first + SUMMARY_COLUMNS, recall.patterns.rows) : 0;
    for (uint64_t row = blockIdx.y; row < recall.queries.rows; row += gridDim.y) {
        const cg_softmax_state state = recall.states[row];
        for (uint64_t column = first + threadIdx.x; column < end; column += SUMMARY_THREADS) {
            float &score = recall.raw_scores[row * recall.raw_ld + column];
            score = cg_softmax_weight(cg_softmax_key(score, recall.beta), state.peak, recall.beta) /
                    state.sum;
        }
        if (!job.energies || blockIdx.x != 0)
            continue;
        double squares = 0;
        for (uint64_t k = threadIdx.x; k < recall.dim; k += SUMMARY_THREADS) {
            const double value = recall.queries.data[row * recall.queries.ld + k];
            squares += value * value;
        }
        squares = block_reduce(squares, Sum(), 0.0);
        if (threadIdx.x == 0)
            job.energies[row * job.energy_stride] = cg_energy(state, recall.beta, squares);
    }
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_weigh(cg_launch on, const cg_weigh *job)
{
    const auto columns = static_cast<unsigned>(job->recall.patterns.rows);
    const dim3 grid(static_cast<unsigned>(job->recall.queries.rows),
                    DIV_CEIL(columns, CG_WEIGHED_AT_ONCE));
    const unsigned threads = DIV_CEIL(columns, grid.y * 4 * VECTORS * WARP_SIZE) * WARP_SIZE;
    if (grid.y == 1)
        return launch<weigh<Pass::ONLY>>(on, grid, threads, *job);
    const cudaError_t status = launch<weigh<Pass::SURVEY>>(on, grid, threads, *job);
    return status == cudaSuccess ? launch<weigh<Pass::AFTER_SURVEY>>(on, grid, threads, *job)
                                 : status;
}

cudaError_t cg_launch_merge(cg_launch on, const cg_merge *job)
{
    const auto threads = static_cast<unsigned>(smaller<uint64_t>(
        DIV_CEIL(job->recall.dim, uint64_t{2} * WARP_SIZE) * WARP_SIZE, MAX_THREADS));
    return launch<merge>(on, dim3(static_cast<unsigned>(job->recall.queries.rows)), threads, *job);
}

cudaError_t cg_launch_summary(cg_launch on, const cg_summary *job)
{
    const uint64_t columns = job->recall.raw_scores ? job->recall.patterns.rows : 1;
    return launch<summarise>(on, grid_over(job->recall.queries.rows, columns, SUMMARY_COLUMNS),
                             SUMMARY_THREADS, *job);
}
