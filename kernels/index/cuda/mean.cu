// A space's mean: that of a sample, without the rows that lie far from the rest. It is taken
// twice, first leaving out rows far from zero and then rows far from that first mean.
#include "index/cuda/block.cuh"
#include "index/cuda/centring.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned MEASURE_WARPS = 4;
constexpr unsigned MEAN_THREADS = 1024;
// A row this many times as far away as the median one is left out.
constexpr float FAR = 8;
// Moving the mean must take this share off the rows' squared distance from it.
constexpr double WORTHWHILE_DRIFT = 0.05;
// Its products with smaller values could underflow.
constexpr float LEAST_MEAN = 1e-20F;

struct Scratch {
    double factors[CG_TRAINING_ROWS];
    float distances[CG_TRAINING_ROWS];
    double drift;
    double spread;
    uint32_t tickets;
};
static_assert(sizeof(Scratch) <= CG_TRAINING_SCRATCH);

// A warp owns a row.
__global__ void __launch_bounds__(MEASURE_WARPS *WARP_SIZE)
    measure(const __grid_constant__ cg_train job, const bool from_mean)
{
    wait_for_previous_kernel();
    Scratch &scratch = *static_cast<Scratch *>(job.scratch);
    const cg_space_shape &shape = job.sample.shape;
    const uint32_t number = blockIdx.x * MEASURE_WARPS + warp_id();
    if (number >= job.sample.count)
        return;
    const double factor = from_mean ? scratch.factors[number] : 1;
    double squares = 0;
    for (uint32_t column = lane_id() * 4; column < shape.ld; column += WARP_SIZE * 4) {
        const float4 row = stored_values(shape, cg_batch_row(&job.sample, number), column);
        const float4 mean = from_mean ? mean_at(job.codebook, column) : float4{};
        const double rests[] = {row.x * factor - mean.x, row.y * factor - mean.y,
                                row.z * factor - mean.z, row.w * factor - mean.w};
        for (double rest : rests)
            squares += rest * rest;
    }
    const double distance = sqrt(warp_reduce(squares, Sum()));
    if (lane_id() != 0)
        return;
    const bool normalises = !from_mean && shape.metric == CG_COSINE;
    scratch.distances[number] = normalises ? 1 : static_cast<float>(distance);
    if (!from_mean)
        scratch.factors[number] = normalises && distance > 0 ? 1 / distance : 1;
    if (number == 0)
        scratch.drift = scratch.spread = scratch.tickets = 0;
}

// A block owns a warp's width of columns, and its warps share out the sample.
__global__ void __launch_bounds__(MEAN_THREADS) average(const __grid_constant__ cg_train job)
{
    // The sums of the values, of their squares, and of the rows that count.
    __shared__ double sums[MAX_WARPS][3][WARP_SIZE];
    wait_for_previous_kernel();
    Scratch &scratch = *static_cast<Scratch *>(job.scratch);
    const uint32_t count = job.sample.count;
    const float limit =
        FAR * kth_largest(count, count / 2 + 1, [&](uint32_t i) { return scratch.distances[i]; });
    const uint32_t column = blockIdx.x * WARP_SIZE + lane_id();
    double own[3] = {0, 0, 0};
#pragma unroll 4
    for (uint32_t number = warp_id(); number < count; number += MAX_WARPS) {
        const float4 four =
            stored_values(job.sample.shape, cg_batch_row(&job.sample, number), column / 4 * 4);
        const float stored =
            column % 4 < 2 ? (column % 2 ? four.y : four.x) : (column % 2 ? four.w : four.z);
        const bool counts = scratch.distances[number] <= limit;
        const double value = counts ? stored * scratch.factors[number] : 0;
        own[0] += value;
        own[1] += value * value;
        own[2] += counts;
    }
    for (int i = 0; i < 3; i++)
        sums[warp_id()][i][lane_id()] = own[i];
    __syncthreads();
    if (warp_id() == 0) {
        for (int warp = 1; warp < MAX_WARPS; warp++)
            for (int i = 0; i < 3; i++)
                own[i] += sums[warp][i][lane_id()];
        const double mean = own[0] / own[2];
        const double moved = mean - static_cast<const float *>(job.old_codebook)[column];
        static_cast<float *>(job.codebook)[column] =
            fabs(mean) >= LEAST_MEAN ? static_cast<float>(mean) : 0;
        const double drift = warp_reduce(moved * moved, Sum());
        const double spread = warp_reduce(own[1] / own[2] - mean * mean, Sum());
        if (lane_id() == 0) {
            atomicAdd(&scratch.drift, drift);
            atomicAdd(&scratch.spread, spread);
        }
    }
    if (is_last_block(&scratch.tickets, gridDim.x) && threadIdx.x == 0)
        *job.worth_recoding =
            load_fresh(&scratch.drift) > WORTHWHILE_DRIFT * fabs(load_fresh(&scratch.spread));
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_train(cg_launch on, const cg_train *asked)
{
    const cg_train &job = *asked;
    const dim3 over_rows(DIV_CEIL(job.sample.count, MEASURE_WARPS));
    const dim3 over_columns(cg_code_length(job.sample.shape.dim) / WARP_SIZE);
    cudaError_t status = cudaSuccess;
    for (int pass = 0; pass < 2 && status == cudaSuccess; pass++) {
        status = launch<measure>(on, over_rows, MEASURE_WARPS * WARP_SIZE, job, pass > 0);
        if (status == cudaSuccess)
            status = launch<average>(on, over_columns, MEAN_THREADS, job);
    }
    return status;
}
