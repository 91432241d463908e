// Measures rows, and rewrites them scaled or split. Bound by memory, or by latency for a small
// batch. A block owns a row and keeps its start in registers between finding the largest magnitude
// and scaling by it, so a row of up to 16 values a thread is read once.
#include "cuda/split.cuh"

namespace cgrt
{
namespace
{

constexpr uint32_t KEPT = 4;
constexpr uint32_t MAX_THREADS = 1024;

template <bool VECTOR, cg_split_format FORMAT>
__global__ void __launch_bounds__(MAX_THREADS) prepare_rows(const cg_prepare job)
{
    wait_for_previous_kernel();
    const uint32_t row = blockIdx.x;
    const auto depth = static_cast<uint32_t>(job.depth);
    const uint32_t padded_depth = DIV_CEIL(depth, CHUNK) * CHUNK;
    const uint32_t step = blockDim.x * 4;
    const uint32_t first = threadIdx.x * 4;
    const float *source = job.source.data + row * job.source.ld;

    float4 kept[KEPT];
    float largest = 0;
#pragma unroll
    for (uint32_t i = 0; i < KEPT; i++)
        kept[i] = load4<VECTOR>(source, first + i * step, depth);
#pragma unroll
    for (uint32_t i = 0; i < KEPT; i++)
        largest = largest_of(kept[i], largest);
    for (uint32_t at = first + KEPT * step; at < depth; at += step)
        largest = largest_of(load4<VECTOR>(source, at, depth), largest);
    const float scale = cg_scale_for(block_reduce(largest, Max(), 0.0F));

    CompensatedSum squares;
    const auto emit = [&](uint32_t at, float4 value) {
        const float4 scaled = value * scale;
        squares.add_product(dot_add(scaled, scaled, 0), 1);
        if (job.split && at < padded_depth)
            store_split(job.split, FORMAT, job.source.rows, row, at, scaled);
        if (job.scaled)
            store4(job.scaled + row * job.scaled_ld, at, depth,
                   is_vectorisable(job.scaled, job.scaled_ld, depth), scaled);
    };
#pragma unroll
    for (uint32_t i = 0; i < KEPT; i++)
        emit(first + i * step, kept[i]);
    for (uint32_t at = first + KEPT * step; at < padded_depth; at += step)
        emit(at, load4<VECTOR>(source, at, depth));

    const float all_squares = block_reduce(squares.total, Sum(), 0.0F);
    cg_row_scale *scales = job.split ? static_cast<cg_row_scale *>(job.split) : job.scales;
    if (threadIdx.x == 0)
        scales[row] = cg_row_scale_of(scale, all_squares, job.source.norms, row);
}

template <cg_split_format FORMAT> cudaError_t launch_format(cg_launch on, const cg_prepare *job)
{
    const auto threads = static_cast<unsigned>(smaller<uint64_t>(
        DIV_CEIL(job->depth, uint64_t{4} * KEPT * WARP_SIZE) * WARP_SIZE, MAX_THREADS));
    const dim3 grid(static_cast<unsigned>(job->source.rows));
    if (is_vectorisable(job->source.data, job->source.ld, job->depth))
        return launch<prepare_rows<true, FORMAT>>(on, grid, threads, *job);
    return launch<prepare_rows<false, FORMAT>>(on, grid, threads, *job);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

uint64_t cg_split_bytes(cg_split_format format, uint64_t rows, uint64_t depth)
{
    if (format == CG_SPLIT_NONE)
        return 0;
    return split_offset(rows, DIV_CEIL(depth, CHUNK), 0) + SPLIT_SLACK_BYTES;
}

cudaError_t cg_launch_prepare(cg_launch on, const cg_prepare *job)
{
    if (job->split_format == CG_SPLIT_SMALL_HALVES)
        return launch_format<CG_SPLIT_SMALL_HALVES>(on, job);
    return launch_format<CG_SPLIT_HALVES>(on, job);
}
