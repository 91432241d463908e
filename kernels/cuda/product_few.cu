// A product with up to 8 left rows. Bound by memory: each right row is read once, past the L1
// cache, which keeps the left rows. A team of one warp, or of the whole block when rows are few
// and long, owns ROWS right rows. Norms come from the same pass, unscaled; the rare pair whose
// sums left fp32's range is done again with scaled rows.
#include "cuda/scaled_cosine.cuh"

namespace cgrt
{
namespace
{

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP_SIZE;
constexpr uint32_t WARP_STEP = WARP_SIZE * 4;
// A lane adds so many steps in a row, which bounds its rounding error at any depth.
constexpr uint32_t SPAN_STEPS = 12;

// The team's first warp gets the sums, lane by lane.
DEVICE_INLINE float team_sum(float total, int team_warps)
{
    __shared__ float of_warp[WARPS][WARP_SIZE];
    if (team_warps > 1) {
        __syncthreads();
        of_warp[warp_id()][lane_id()] = total;
        __syncthreads();
        for (int warp = 1; warp < WARPS; warp++)
            total += of_warp[warp][lane_id()];
    }
    return total;
}

// As many as leave a thread the registers that it needs, which are a few more on some GPUs.
constexpr int blocks_per_sm(int lefts)
{
    if (lefts < CG_FEW_ROWS)
        return lefts == 1 && COMPILED_ARCH >= 900 ? 5 : 4;
    return COMPILED_ARCH < 900 || COMPILED_ARCH / 100 == 10 ? 2 : 3;
}

template <int LEFTS, int ROWS, int UNROLL, bool COSINE, bool VECTOR>
__global__ void __launch_bounds__(THREADS, blocks_per_sm(LEFTS))
    few_product(const __grid_constant__ cg_product job, const int team_warps,
                const float kept_share)
{
    static_assert(SPAN_STEPS % UNROLL == 0);
    const uint64_t policy = cache_policy(kept_share);
    wait_for_previous_kernel();
    const uint64_t first_row =
        (team_warps > 1 ? blockIdx.x : uint64_t{blockIdx.x} * WARPS + warp_id()) * ROWS;
    if (first_row >= job.right.rows)
        return;
    const auto depth = static_cast<uint32_t>(job.depth);
    const int member = team_warps > 1 ? warp_id() : 0;

    // Rows past the end repeat the last one, and are not stored.
    const float *right_rows[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; r++)
        right_rows[r] = job.right.data + smaller(first_row + r, job.right.rows - 1) * job.right.ld;
    CompensatedSum dot;
    CompensatedSum left_total;
    CompensatedSum right_total;
    for (uint32_t begin = 0; begin < depth; begin += team_warps * SPAN_STEPS * WARP_STEP) {
        const uint32_t end = smaller(begin + team_warps * SPAN_STEPS * WARP_STEP, depth);
        float dots[LEFTS * ROWS] = {};
        float left_squares[LEFTS] = {};
        float right_squares[ROWS] = {};
        for (uint32_t at = begin + member * UNROLL * WARP_STEP + lane_id() * 4; at < end;
             at += team_warps * UNROLL * WARP_STEP) {
            float4 right[UNROLL][ROWS];
#pragma unroll
            for (int u = 0; u < UNROLL; u++)
#pragma unroll
                for (int r = 0; r < ROWS; r++)
                    right[u][r] =
                        stream4<VECTOR>(right_rows[r] + at, u * WARP_STEP, depth - at, policy);
#pragma unroll
            for (int u = 0; u < UNROLL; u++) {
#pragma unroll
                for (int l = 0; l < LEFTS; l++) {
                    const float4 left = load4<VECTOR>(
                        job.left.data + smaller<uint64_t>(l, job.left.rows - 1) * job.left.ld + at,
                        u * WARP_STEP, depth - at);
                    if (COSINE)
                        left_squares[l] = dot_add(left, left, left_squares[l]);
#pragma unroll
                    for (int r = 0; r < ROWS; r++)
                        dots[l * ROWS + r] = dot_add(left, right[u][r], dots[l * ROWS + r]);
                }
#pragma unroll
                for (int r = 0; r < ROWS && COSINE; r++)
                    right_squares[r] = dot_add(right[u][r], right[u][r], right_squares[r]);
            }
        }
        dot.add(warp_sum_each(dots));
        if (COSINE) {
            left_total.add(warp_sum_each(left_squares));
            right_total.add(warp_sum_each(right_squares));
        }
    }

    const uint64_t left_row = lane_id() / ROWS;
    const uint64_t right_row = first_row + lane_id() % ROWS;
    const bool stores = member == 0 && left_row < job.left.rows && right_row < job.right.rows;
    float result = team_sum(dot.total, team_warps);
    if (COSINE) {
        const float left =
            __shfl_sync(FULL_MASK, team_sum(left_total.total, team_warps), lane_id() / ROWS);
        const float right = team_sum(right_total.total, team_warps);
        if (stores)
            result =
                cg_cosine(result, cg_row_scale_of(1, left, job.left.norms, left_row),
                          cg_row_scale_of(1, right, job.right.norms, right_row), job.sqrt_epsilon);
        unsigned unsafe = __ballot_sync(
            FULL_MASK, stores && !(cg_squares_in_range(left) && cg_squares_in_range(right)));
        for (; unsafe; unsafe &= unsafe - 1) {
            const int owner = __ffs(static_cast<int>(unsafe)) - 1;
            const float cosine = scaled_cosine(job, owner / ROWS, first_row + owner % ROWS);
            if (lane_id() == owner)
                result = cosine;
        }
    }
    if (stores)
        job.out[left_row * job.out_ld + right_row] = result;
}

template <int LEFTS, int ROWS, int UNROLL, bool VECTOR>
cudaError_t launch_shape(cg_launch on, const cg_product &job)
{
    const uint64_t teams = DIV_CEIL(job.right.rows, ROWS);
    const bool long_rows = job.depth > 4096;
    const bool idle_warps = teams < uint64_t{16} * on.gpu->sm_count && job.depth >= 1024;
    const int team_warps = long_rows || idle_warps ? WARPS : 1;
    const dim3 grid(static_cast<unsigned>(DIV_CEIL(teams * team_warps, WARPS)));
    const float kept = kept_share(*on.gpu, job.right.rows, job.depth);
    if (job.kind == CG_COSINES)
        return launch<few_product<LEFTS, ROWS, UNROLL, true, VECTOR>>(on, grid, THREADS, job,
                                                                      team_warps, kept);
    return launch<few_product<LEFTS, ROWS, UNROLL, false, VECTOR>>(on, grid, THREADS, job,
                                                                   team_warps, kept);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_few_product(cg_launch on, const cg_product *job)
{
    const uint64_t lefts = job->left.rows;
    if (!is_vectorisable(job->left.data, job->left.ld, job->depth) ||
        !is_vectorisable(job->right.data, job->right.ld, job->depth))
        return lefts == 1 ? launch_shape<1, 2, 2, false>(on, *job)
                          : launch_shape<CG_FEW_ROWS, 4, 1, false>(on, *job);
    if (lefts == 1)
        return launch_shape<1, 2, 6, true>(on, *job);
    return lefts <= 4 ? launch_shape<4, 4, 2, true>(on, *job)
                      : launch_shape<CG_FEW_ROWS, 4, 2, true>(on, *job);
}
