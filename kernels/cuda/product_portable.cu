// The fp32 tile core that runs on every GPU. Bound by FMA issue. A block owns WIDTH left rows by
// 128 right rows, and a thread up to 8 by 8 of those, fed from double-buffered shared memory.
// Every 128 columns the registers are added into totals in shared memory, and go on from what
// that addition lost, so rounding error does not grow with the depth.
#include "cuda/common.cuh"

namespace cgrt
{
namespace
{

constexpr int THREADS = 256;
constexpr int RIGHT_ROWS = 128;
constexpr int STEP = 16;
constexpr int STEPS_PER_FOLD = 8;
constexpr int PITCH = RIGHT_ROWS + 4;

template <int WIDTH> struct Shared {
    float left[2][STEP][PITCH];
    float right[2][STEP][PITCH];
    float4 totals[WIDTH / 8][THREADS];
};
static_assert(sizeof(Shared<128>) <= PORTABLE_SHARED_BYTES);

// A thread's share of one step of one operand, on its way from global to shared memory.
template <bool TRANSPOSED, bool VECTOR> struct Fetch {
    const float *source;
    uint32_t length;
    float scale;
    float4 values[2];

    DEVICE_INLINE Fetch(const cg_operand &operand, uint64_t first_row, int tile_rows,
                        uint32_t depth, bool scaled)
    {
        const uint64_t row = first_row + threadIdx.x / 2;
        const bool inside = row < operand.rows && static_cast<int>(threadIdx.x / 2) < tile_rows;
        source = operand.data + (TRANSPOSED ? first_row : inside ? row * operand.ld : 0);
        length = TRANSPOSED ? static_cast<uint32_t>(operand.rows - first_row) : inside ? depth : 0;
        scale = scaled && inside ? operand.scales[row].scale : 1;
    }

    DEVICE_INLINE void load(uint32_t column, uint64_t ld, uint32_t depth)
    {
#pragma unroll
        for (uint32_t i = 0; i < 2; i++) {
            const uint32_t k = column + warp_id() + i * 8;
            if (TRANSPOSED)
                values[i] = load4<VECTOR>(source + k * ld, lane_id() * 4, k < depth ? length : 0);
            else
                values[i] = load4<VECTOR>(source, column + threadIdx.x % 2 * 4 + i * 8, length);
        }
    }

    DEVICE_INLINE void store(float (&tile)[STEP][PITCH]) const
    {
#pragma unroll
        for (uint32_t i = 0; i < 2; i++) {
            if (TRANSPOSED) {
                reinterpret_cast<float4 *>(tile[warp_id() + i * 8])[lane_id()] = values[i];
                continue;
            }
            const float4 scaled = values[i] * scale;
            const uint32_t k = threadIdx.x % 2 * 4 + i * 8;
            tile[k][threadIdx.x / 2] = scaled.x;
            tile[k + 1][threadIdx.x / 2] = scaled.y;
            tile[k + 2][threadIdx.x / 2] = scaled.z;
            tile[k + 3][threadIdx.x / 2] = scaled.w;
        }
    }
};

// A warp covers 4 by 8 threads, so that each shared load serves it in one wavefront.
DEVICE_INLINE int thread_down()
{
    return warp_id() / 2 * 4 + lane_id() / 8;
}

DEVICE_INLINE int thread_across()
{
    return warp_id() % 2 * 8 + lane_id() % 8;
}

// The tile row of a thread's i-th left row: runs of up to 4, so they load as one vector.
template <int WIDTH> DEVICE_INLINE int left_row_of(int i)
{
    constexpr int RUN = smaller(WIDTH / 16, 4);
    return i / RUN * 16 * RUN + thread_down() * RUN + i % RUN;
}

DEVICE_INLINE void store_results(const cg_product &job, const cg_tiling &tiling, uint64_t row,
                                 uint32_t column, float4 value)
{
    const auto columns = static_cast<uint32_t>(job.right.rows);
    if (row >= job.left.rows || column >= columns)
        return;
    const bool partial = tiling.partials != nullptr;
    const uint64_t ld = partial ? columns : job.out_ld;
    float *base = partial ? tiling.partials + blockIdx.y * job.left.rows * ld : job.out;
    const bool vector = is_vectorisable(base, ld, columns);
    if (job.kind == CG_COSINES) {
        const auto cosine = [&](float dot, uint32_t i) {
            return cg_cosine(dot, job.left.scales[row],
                             job.right.scales[smaller(column + i, columns - 1)], job.sqrt_epsilon);
        };
        value = {cosine(value.x, 0), cosine(value.y, 1), cosine(value.z, 2), cosine(value.w, 3)};
    }
    store4(base + row * ld, column, columns, vector, value);
}

template <int WIDTH, bool TRANSPOSED, bool VECTOR>
__global__ void __launch_bounds__(THREADS, WIDTH < 128 || (COMPILING_FOR_HOPPER && VECTOR) ? 2 : 1)
    portable_product(const __grid_constant__ cg_product job, const cg_tiling tiling)
{
    constexpr int LEFTS = WIDTH / 16;
    extern __shared__ float4 shared_memory[];
    auto &shared = *reinterpret_cast<Shared<WIDTH> *>(shared_memory);
    wait_for_previous_kernel();

    // Neighbouring blocks share right rows, so that those come from memory once.
    const auto left_tiles = static_cast<uint32_t>(DIV_CEIL(job.left.rows, WIDTH));
    const uint64_t first_left = uint64_t{blockIdx.x % left_tiles} * WIDTH;
    const uint32_t first_right = blockIdx.x / left_tiles * RIGHT_ROWS;
    const auto depth = static_cast<uint32_t>(job.depth);
    const uint32_t steps = DIV_CEIL(depth, STEP);
    const uint32_t begin = steps * blockIdx.y / tiling.parts;
    const uint32_t end = steps * (blockIdx.y + 1) / tiling.parts;

    Fetch<false, VECTOR> left(job.left, first_left, WIDTH, depth, job.kind == CG_COSINES);
    Fetch<TRANSPOSED, VECTOR> right(job.right, first_right, RIGHT_ROWS, depth,
                                    job.kind == CG_COSINES);
    left.load(begin * STEP, job.left.ld, depth);
    right.load(begin * STEP, job.right.ld, depth);
#pragma unroll
    for (int i = 0; i < LEFTS * 2; i++)
        shared.totals[i][threadIdx.x] = {0, 0, 0, 0};

    float4 sums[LEFTS][2] = {};
    for (uint32_t step = begin; step < end;) {
        for (const uint32_t fold = smaller(step + STEPS_PER_FOLD, end); step < fold; step++) {
            left.store(shared.left[step % 2]);
            right.store(shared.right[step % 2]);
            __syncthreads();
            left.load((step + 1) * STEP, job.left.ld, depth);
            right.load((step + 1) * STEP, job.right.ld, depth);
#pragma unroll
            for (int k = 0; k < STEP; k++) {
                const auto *rights = reinterpret_cast<const float4 *>(shared.right[step % 2][k]);
                const float4 near = rights[thread_across()];
                const float4 far = rights[thread_across() + 16];
#pragma unroll
                for (int i = 0; i < LEFTS; i++) {
                    const float factor = shared.left[step % 2][k][left_row_of<WIDTH>(i)];
                    sums[i][0] = multiply_add(near, factor, sums[i][0]);
                    sums[i][1] = multiply_add(far, factor, sums[i][1]);
                }
            }
        }
        // Else the compiler would try to keep the totals in registers too.
        const uint32_t thread = opaque(threadIdx.x);
#pragma unroll
        for (int i = 0; i < LEFTS * 2; i++) {
            float4 total = shared.totals[i][thread];
            add_exactly(total, sums[i / 2][i % 2]);
            shared.totals[i][thread] = total;
        }
    }

#pragma unroll 2
    for (int i = 0; i < LEFTS * 2; i++)
        store_results(job, tiling, first_left + left_row_of<WIDTH>(i / 2),
                      first_right + i % 2 * 64 + thread_across() * 4,
                      shared.totals[i][threadIdx.x]);
}

uint64_t tile_count(const cg_product &job, uint32_t width)
{
    return DIV_CEIL(job.left.rows, width) * DIV_CEIL(job.right.rows, RIGHT_ROWS);
}

template <int WIDTH, bool TRANSPOSED>
cudaError_t launch_shape(cg_launch on, const cg_product &job, cg_tiling tiling)
{
    const dim3 grid(static_cast<unsigned>(tile_count(job, WIDTH)), tiling.parts);
    if (is_vectorisable(job.left.data, job.left.ld, job.depth) &&
        is_vectorisable(job.right.data, job.right.ld, TRANSPOSED ? job.right.rows : job.depth))
        return launch<portable_product<WIDTH, TRANSPOSED, true>, sizeof(Shared<WIDTH>),
                      Blocks::SPREAD>(on, grid, THREADS, job, tiling);
    return launch<portable_product<WIDTH, TRANSPOSED, false>, sizeof(Shared<WIDTH>),
                  Blocks::SPREAD>(on, grid, THREADS, job, tiling);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cg_tiling cg_plan_portable(const cg_gpu *gpu, const cg_product *job)
{
    const uint64_t slots =
        smaller<uint64_t>(gpu->shared_per_sm / sizeof(Shared<128>), 2) * gpu->sm_count;
    const bool narrow =
        job->left.rows <= 64 || (job->kind == CG_COSINES && tile_count(*job, 128) * 4 < slots);
    const uint32_t width = narrow ? 32 : 128;
    const uint64_t folds = DIV_CEIL(job->depth, uint64_t{STEP} * STEPS_PER_FOLD);
    const uint64_t parts =
        job->kind == CG_COSINES
            ? 1
            : larger<uint64_t>(smaller(slots / tile_count(*job, width), folds), 1);
    cg_tiling tiling = {};
    tiling.width = width;
    tiling.parts = static_cast<uint32_t>(parts);
    return tiling;
}

cudaError_t cg_launch_portable(cg_launch on, const cg_product *job, cg_tiling tiling)
{
    if (job->kind == CG_WEIGHTED_SUMS)
        return tiling.width == 32 ? launch_shape<32, true>(on, *job, tiling)
                                  : launch_shape<128, true>(on, *job, tiling);
    return tiling.width == 32 ? launch_shape<32, false>(on, *job, tiling)
                              : launch_shape<128, false>(on, *job, tiling);
}
