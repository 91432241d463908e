// The softmax between Hopfield's two products, and its optional outputs. Bound by memory. A block
// owns a query and holds its slab of scores in registers, so they are read once.
#include "cuda/split.cuh"

namespace cgrt
{
namespace
{

constexpr uint32_t MAX_THREADS = 1024;
constexpr uint32_t VECTORS = CG_MAX_SLAB / MAX_THREADS / 4;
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

__global__ void __launch_bounds__(MAX_THREADS) weigh(const __grid_constant__ cg_weigh job)
{
    wait_for_previous_kernel();
    const cg_recall &recall = job.recall;
    const uint32_t row = blockIdx.x;
    const auto columns = static_cast<uint32_t>(recall.patterns.rows);
    float *scores = job.scores + row * job.score_ld;
    const auto column_of = [](uint32_t i) { return (i * blockDim.x + threadIdx.x) * 4; };
    const cg_softmax_state before =
        job.first_slab ? cg_softmax_state{CG_NO_PEAK, 0} : recall.states[row];

    float4 values[VECTORS];
#pragma unroll
    for (uint32_t i = 0; i < VECTORS; i++)
        values[i] = load4<true, true>(scores, column_of(i), columns);
    float peak = before.peak;
#pragma unroll
    for (uint32_t i = 0; i < VECTORS; i++) {
        if (recall.raw_scores)
            store4(recall.raw_scores + row * recall.raw_ld, column_of(i), columns,
                   is_vectorisable(recall.raw_scores, recall.raw_ld, columns), values[i]);
        for_each_value(values[i], column_of(i), [&](float &value, uint32_t column) {
            value = column < columns ? cg_softmax_key(value, recall.beta) : CG_NO_PEAK;
            peak = fmaxf(peak, value);
        });
    }
    peak = block_reduce(peak, Max(), CG_NO_PEAK);

    float sum = 0;
#pragma unroll
    for (uint32_t i = 0; i < VECTORS; i++)
        for_each_value(values[i], column_of(i), [&](float &value, uint32_t column) {
            value = column < columns ? cg_softmax_weight(value, peak, recall.beta) : 0;
            sum += value;
        });
    const float kept_sum = before.sum * cg_softmax_weight(before.peak, peak, recall.beta);
    sum = kept_sum + block_reduce(sum, Sum(), 0.0F);

    // No weight is above 1 / sum, which is all that the split needs to know.
    const float scale = job.split ? cg_scale_for(1 / sum) : 1;
    const float factor = scale / sum;
#pragma unroll
    for (uint32_t i = 0; i < VECTORS; i++) {
        if (!job.split)
            store4(scores, column_of(i), columns, true, values[i] * factor);
        else if (column_of(i) < DIV_CEIL(columns, CHUNK) * CHUNK)
            store_split(job.split, job.split_format, recall.queries.rows, row, column_of(i),
                        values[i] * factor);
    }
    if (!job.first_slab)
        for (uint64_t k = threadIdx.x; k < recall.dim; k += blockDim.x)
            recall.out[row * recall.out_ld + k] *= kept_sum / sum;
    if (threadIdx.x == 0) {
        recall.states[row] = {peak, sum};
        if (job.split)
            static_cast<cg_row_scale *>(job.split)[row] = {scale, 0};
    }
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
    const auto threads = static_cast<unsigned>(
        DIV_CEIL(job->recall.patterns.rows, uint64_t{4} * VECTORS * WARP_SIZE) * WARP_SIZE);
    return launch<weigh>(on, dim3(static_cast<unsigned>(job->recall.queries.rows)), threads, *job);
}

cudaError_t cg_launch_summary(cg_launch on, const cg_summary *job)
{
    const uint64_t columns = job->recall.raw_scores ? job->recall.patterns.rows : 1;
    return launch<summarise>(on, grid_over(job->recall.queries.rows, columns, SUMMARY_COLUMNS),
                             SUMMARY_THREADS, *job);
}
