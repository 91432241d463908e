// A product with up to 8 left rows. Bound by memory: each right row is read once, past the L1
// cache, which keeps the left rows. A team owns ROWS right rows. It is a warp; or the whole block,
// when rows are few and long; or only LANES of a warp, when they are short. Norms come from the
// same pass, unscaled; the rare pair whose sums left fp32's range is done again with scaled rows.
#include "cuda/scaled_cosine.cuh"

namespace cgrt
{
namespace
{

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP_SIZE;
// A lane adds so many steps in a row, which bounds its rounding error at any depth.
constexpr uint32_t SPAN_STEPS = 12;
constexpr uint64_t SHORT_ROW = 384;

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

template <int LEFTS, int ROWS, int UNROLL, int LANES, bool COSINE, bool VECTOR>
__global__ void __launch_bounds__(THREADS, blocks_per_sm(LEFTS))
    few_product(const __grid_constant__ cg_product job, const int team_warps,
                const float kept_share)
{
    static_assert(SPAN_STEPS % UNROLL == 0 && LEFTS * ROWS <= LANES);
    constexpr uint32_t STEP = LANES * 4;
    const uint64_t policy = cache_policy(kept_share);
    wait_for_previous_kernel();
    const uint64_t warp_row =
        (team_warps > 1 ? blockIdx.x : uint64_t{blockIdx.x} * WARPS + warp_id()) *
        (WARP_SIZE / LANES * ROWS);
    if (warp_row >= job.right.rows)
        return;
    const auto first_row_of = [&](int lane) { return warp_row + lane / LANES * ROWS; };
    const uint64_t first_row = LANES == WARP_SIZE ? warp_row : first_row_of(lane_id());
    const int lane = lane_id() % LANES;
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
    for (uint32_t begin = 0; begin < depth; begin += team_warps * SPAN_STEPS * STEP) {
        const uint32_t end = smaller(begin + team_warps * SPAN_STEPS * STEP, depth);
        float dots[LEFTS * ROWS] = {};
        float left_squares[LEFTS] = {};
        float right_squares[ROWS] = {};
        for (uint32_t at = begin + member * UNROLL * STEP + lane * 4; at < end;
             at += team_warps * UNROLL * STEP) {
            float4 right[UNROLL][ROWS];
#pragma unroll
            for (int u = 0; u < UNROLL; u++)
#pragma unroll
                for (int r = 0; r < ROWS; r++)
                    right[u][r] = stream4<VECTOR>(right_rows[r] + at, u * STEP, depth - at, policy);
#pragma unroll
            for (int u = 0; u < UNROLL; u++) {
#pragma unroll
                for (int l = 0; l < LEFTS; l++) {
                    const float4 left = load4<VECTOR>(
                        job.left.data + smaller<uint64_t>(l, job.left.rows - 1) * job.left.ld + at,
                        u * STEP, depth - at);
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
        dot.add(warp_sum_each<LEFTS * ROWS, LANES>(dots));
        if (COSINE) {
            left_total.add(warp_sum_each<LEFTS, LANES>(left_squares));
            right_total.add(warp_sum_each<ROWS, LANES>(right_squares));
        }
    }

    const uint64_t left_row = lane / ROWS;
    const uint64_t right_row = first_row + lane % ROWS;
    const bool stores = member == 0 && left_row < job.left.rows && right_row < job.right.rows;
    float result = team_sum(dot.total, team_warps);
    if (COSINE) {
        const float left =
            __shfl_sync(FULL_MASK, team_sum(left_total.total, team_warps), lane / ROWS, LANES);
        const float right = team_sum(right_total.total, team_warps);
        if (stores)
            result =
                cg_cosine(result, cg_row_scale_of(1, left, job.left.norms, left_row),
                          cg_row_scale_of(1, right, job.right.norms, right_row), job.sqrt_epsilon);
        unsigned unsafe = __ballot_sync(
            FULL_MASK, stores && !(cg_squares_in_range(left) && cg_squares_in_range(right)));
        for (; unsafe; unsafe &= unsafe - 1) {
            const int owner = __ffs(static_cast<int>(unsafe)) - 1;
            const float cosine =
                scaled_cosine(job, owner % LANES / ROWS, first_row_of(owner) + owner % ROWS);
            if (lane_id() == owner)
                result = cosine;
        }
    }
    if (stores)
        job.out[left_row * job.out_ld + right_row] = result;
}

template <int LEFTS, int ROWS, int UNROLL, bool VECTOR, int LANES = WARP_SIZE>
cudaError_t launch_shape(cg_launch on, const cg_product &job)
{
    const uint64_t warps = DIV_CEIL(job.right.rows, WARP_SIZE / LANES * ROWS);
    const bool long_rows = job.depth > 4096;
    const bool idle_warps = warps < uint64_t{16} * on.gpu->sm_count && job.depth >= 1024;
    const int team_warps = long_rows || idle_warps ? WARPS : 1;
    const dim3 grid(static_cast<unsigned>(DIV_CEIL(warps * team_warps, WARPS)));
    const float kept = kept_share(*on.gpu, job.right.rows, job.depth);
    if (job.kind == CG_COSINES)
        return launch<few_product<LEFTS, ROWS, UNROLL, LANES, true, VECTOR>>(on, grid, THREADS, job,
                                                                             team_warps, kept);
    return launch<few_product<LEFTS, ROWS, UNROLL, LANES, false, VECTOR>>(on, grid, THREADS, job,
                                                                          team_warps, kept);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_few_product(cg_launch on, const cg_product *job)
{
    const uint64_t lefts = job->left.rows;
    const bool vector = is_vectorisable(job->left.data, job->left.ld, job->depth) &&
                        is_vectorisable(job->right.data, job->right.ld, job->depth);
    // Whole warps would have too few bytes in flight.
    const bool many_short =
        job->right.rows >= uint64_t{128} * on.gpu->sm_count && job->depth <= SHORT_ROW;
    if (many_short && lefts == 1)
        return vector ? launch_shape<1, 8, 1, true, 8>(on, *job)
                      : launch_shape<1, 4, 1, false, 4>(on, *job);
    if (many_short && lefts <= 4)
        return vector ? launch_shape<4, 2, 4, true, 8>(on, *job)
                      : launch_shape<4, 2, 1, false, 8>(on, *job);
    if (!vector)
        return lefts == 1 ? launch_shape<1, 2, 2, false>(on, *job)
                          : launch_shape<CG_FEW_ROWS, 4, 1, false>(on, *job);
    if (lefts == 1)
        return launch_shape<1, 2, 6, true>(on, *job);
    return lefts <= 4 ? launch_shape<4, 4, 2, true>(on, *job)
                      : launch_shape<CG_FEW_ROWS, 4, 2, true>(on, *job);
}
