// Storing, fetching and encoding the index's rows, and encoding queries. A block owns a vector.
#include "cuda/index_codes.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = 128;
constexpr unsigned QUERY_THREADS = 384;
constexpr unsigned CENTRE_THREADS = 1024;

__global__ void __launch_bounds__(THREADS) each_row(const __grid_constant__ cg_index_rows job)
{
    wait_for_previous_kernel();
    const uint64_t number = blockIdx.x;
    if (job.step == CG_ROWS_CHECK) {
        const cg_row_fault fault = cg_check_row(&job, number);
        if (fault != CG_ROW_FINE && threadIdx.x == 0)
            atomicMin(&job.index.header->first_fault, (job.first + number) * 4 + fault);
    } else if (job.step == CG_ROWS_STORE) {
        cg_store_row(&job, number);
    } else if (job.step == CG_ROWS_FETCH) {
        cg_fetch_row(&job, number);
    } else if (job.step == CG_ROWS_ENCODE) {
        const uint64_t slot = cg_slot_of(&job, number);
        cg_encode_row(&job.index, slot,
                      swizzled_place(tile_codes(job.index, slot / CG_TILE_ROWS),
                                     slot % CG_TILE_ROWS, CG_TILE_ROWS / 8));
    } else {
        const double factor =
            cg_unit_factor(&job.index, cg_sample_row(&job, number), job.index.half);
        if (threadIdx.x == 0)
            job.factors[number] = factor;
    }
}

// A block owns a warp's width of columns, and its warps share out the sample.
__global__ void __launch_bounds__(CENTRE_THREADS) centre(const __grid_constant__ cg_index_rows job)
{
    __shared__ double sums[MAX_WARPS][WARP_SIZE];
    wait_for_previous_kernel();
    const uint32_t column = blockIdx.x * WARP_SIZE + lane_id();
    const uint64_t sample = cg_sample_size(job.count);
    double sum = 0;
    for (uint64_t number = warp_id(); number < sample && column < job.index.dim;
         number += MAX_WARPS)
        sum +=
            job.factors[number] * cg_value_at(cg_sample_row(&job, number), job.index.half, column);
    sums[warp_id()][lane_id()] = sum;
    __syncthreads();
    if (warp_id() != 0 || column >= job.index.dim)
        return;
    for (int warp = 1; warp < MAX_WARPS; warp++)
        sum += sums[warp][lane_id()];
    job.index.mean[column] = static_cast<float>(sum / static_cast<double>(sample));
}

__global__ void __launch_bounds__(QUERY_THREADS)
    encode_queries(const __grid_constant__ cg_search job, const bool swizzled)
{
    wait_for_previous_kernel();
    const uint32_t groups = DIV_CEIL(job.query_count, 8);
    cg_encode_query(&job, blockIdx.x,
                    swizzled ? swizzled_place(job.codes, blockIdx.x, groups)
                             : lane_order_place(job.codes, blockIdx.x, groups));
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_index_rows(cg_launch on, const cg_index_rows *job)
{
    const bool centres = job->step == CG_ROWS_CENTRE;
    const cudaError_t status = launch<each_row>(
        on, dim3(static_cast<unsigned>(centres ? cg_sample_size(job->count) : job->count)), THREADS,
        *job);
    return status == cudaSuccess && centres
               ? launch<centre>(on, dim3(DIV_CEIL(job->index.dim, WARP_SIZE)), CENTRE_THREADS, *job)
               : status;
}

cudaError_t cg_launch_encode_queries(cg_launch on, const cg_search *job, bool for_hopper)
{
    return launch<encode_queries>(on, dim3(job->query_count), QUERY_THREADS, *job, for_hopper);
}
