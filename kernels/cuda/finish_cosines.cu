// Finishes the cosines of the tensor cores: adds up the parts of long rows, and computes those of
// tiny rows again. A thread owns a right row. Most blocks find nothing to do.
#include "cuda/finish.cuh"
#include "cuda/scaled_cosine.cuh"

namespace cgrt
{
namespace
{

// Each part has its own scale for a right row, so all are brought to the coarsest.
struct RightRow {
    const cg_tiling &tiling;
    uint32_t column;
    uint32_t exponent = 0;

    DEVICE_INLINE uint64_t place(uint32_t part) const
    {
        return uint64_t{part} * tiling.raw_pitch + column;
    }

    DEVICE_INLINE float factor(uint32_t part) const
    {
        return rescale_between(tiling.raw_exponents[place(part)], exponent);
    }

    DEVICE_INLINE cg_row_scale measure(const float *norms)
    {
        for (uint32_t part = 0; part < tiling.parts; part++)
            exponent = larger<uint32_t>(exponent, tiling.raw_exponents[place(part)]);
        CompensatedSum squares;
        for (uint32_t part = 0; part < tiling.parts; part++)
            squares.add_product(tiling.raw_squares[place(part)] * factor(part), factor(part));
        return cg_row_scale_of(cg_scale_for_exponent(exponent), squares.total, norms, column);
    }
};

DEVICE_INLINE bool is_tiny(cg_row_scale row)
{
    return cg_exponent_for_scale(row.scale) == CG_LOWEST_EXPONENT && row.inverse_norm != 0;
}

__global__ void __launch_bounds__(FINISH_THREADS)
    finish_cosines(const __grid_constant__ Finish finish)
{
    wait_for_previous_kernel();
    const cg_product &job = finish.job;
    const cg_tiling &tiling = finish.tiling;
    const uint32_t column = blockIdx.y * blockDim.x + threadIdx.x;
    const bool inside = column < job.right.rows;
    const cg_row_scale lane_left = split_scale(job.left, finish.block_row() + lane_id());
    RightRow right = {tiling, inside ? column : 0};
    const cg_row_scale right_scale = right.measure(job.right.norms);
    const unsigned tiny_rows = __ballot_sync(FULL_MASK, is_tiny(lane_left));
    if (!tiling.partials && !tiny_rows && !__any_sync(FULL_MASK, is_tiny(right_scale)))
        return;
    for (uint32_t i = 0; i < finish.block_rows(); i++) {
        const uint32_t row = finish.block_row() + i;
        float *out = job.out + row * job.out_ld + column;
        if (inside && tiling.partials) {
            CompensatedSum dot;
#pragma unroll 2
            for (uint32_t part = 0; part < tiling.parts; part++)
                dot.add_product(
                    tiling.partials[(part * job.left.rows + row) * job.right.rows + column],
                    right.factor(part));
            *out = cg_cosine(dot.total, right_scale, split_scale(job.left, row), job.sqrt_epsilon);
        }
        const bool failed =
            tiling.fails_tiny_rows && inside && (tiny_rows >> i & 1 || is_tiny(right_scale));
        for (unsigned lanes = __ballot_sync(FULL_MASK, failed); lanes; lanes &= lanes - 1) {
            const int owner = __ffs(static_cast<int>(lanes)) - 1;
            const float cosine = scaled_cosine(job, row, column - lane_id() + owner);
            if (lane_id() == owner)
                *out = cosine;
        }
    }
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_finish_cosines(cg_launch on, const cg_product *job, cg_tiling tiling)
{
    return launch_finish<finish_cosines>(on, {*job, tiling, tiling.partials ? 4U : WARP_SIZE, 0, 0},
                                         1);
}
