// The int8 scan that runs on every GPU, on mma.sync. Bound by memory up to about 64 queries. A warp
// owns 32 rows and loads their codes straight into matrix registers, one chunk ahead; the order of
// columns does not matter as long as the queries, which stay in the L1 cache, share it.
#include "cuda/index_codes.cuh"

namespace cgrt
{
namespace
{

constexpr int WARPS = 12;
constexpr int THREADS = WARPS * WARP_SIZE;
constexpr uint32_t WARP_ROWS = 32;
constexpr uint32_t PIECES = CG_TILE_ROWS / WARP_ROWS;

DEVICE_INLINE void mma(uint32_t *sums, uint32_t upper_0, uint32_t lower_0, uint32_t upper_1,
                       uint32_t lower_1, uint32_t query_0, uint32_t query_1)
{
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, "
        "%9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(upper_0), "r"(lower_0), "r"(upper_1), "r"(lower_1), "r"(query_0), "r"(query_1));
}

// codes[group][half] is the lane's 16 bytes of one of its four rows.
struct Chunk {
    uint4 codes[4][2];

    DEVICE_INLINE void load(const int8_t *groups)
    {
        const uint32_t row = lane_id() / 4;
#pragma unroll
        for (uint32_t i = 0; i < 8; i++) {
            uint4 &four = codes[i / 2][i % 2];
            asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
                         : "l"(groups + i / 2 * CODE_GROUP_BYTES + row * CG_CODE_CHUNK +
                               ((i % 2 * 4 + lane_id() % 4) ^ row) * 16));
        }
    }

    template <int COUNT>
    DEVICE_INLINE void multiply(const uint4 *queries, uint32_t groups,
                                uint32_t (&sums)[2][COUNT]) const
    {
#pragma unroll
        for (uint32_t i = 0; i < COUNT / 2; i++) {
            const uint32_t group = i % (COUNT / 4);
            const uint32_t half = i / (COUNT / 4);
            const uint4 query = group < groups ? queries[(group * 2 + half) * WARP_SIZE] : uint4{};
#pragma unroll
            for (int m = 0; m < 2; m++) {
                const uint4 upper = codes[m * 2][half];
                const uint4 lower = codes[m * 2 + 1][half];
                mma(sums[m] + group * 4, upper.x, lower.x, upper.y, lower.y, query.x, query.y);
                mma(sums[m] + group * 4, upper.z, lower.z, upper.w, lower.w, query.z, query.w);
            }
        }
    }
};

template <int QUERIES>
__global__ void __launch_bounds__(THREADS, 1) scan(const __grid_constant__ cg_search job)
{
    using BlockSieve = Sieve<QUERIES, WARPS>;
    __shared__ BlockSieve sieve;
    wait_for_previous_kernel();
    sieve.load(job);
    const uint64_t rows = job.queries[0].rows;
    __syncthreads();
    const uint32_t chunks = job.index.code_ld / CG_CODE_CHUNK;
    const uint32_t all_groups = DIV_CEIL(job.query_count, 8);
    const uint32_t first_group = blockIdx.y * (QUERIES / 8);
    const uint32_t query_step = all_groups * (CODE_GROUP_BYTES / sizeof(uint4));
    const uint4 *queries =
        reinterpret_cast<const uint4 *>(job.codes + first_group * CODE_GROUP_BYTES) + lane_id();
    const auto codes_of = [&](uint32_t piece) {
        return tile_codes(job.index, cg_phase_tile(&job, piece / PIECES)) +
               piece % PIECES * WARP_ROWS * CG_CODE_CHUNK;
    };

    // Pieces go round the blocks first, so that a small phase still uses every multiprocessor.
    const uint32_t pieces = cg_phase_tiles(&job, rows) * PIECES;
    const uint32_t step = gridDim.x * WARPS;
    uint32_t piece = warp_id() * gridDim.x + blockIdx.x;
    Chunk next;
    if (piece < pieces)
        next.load(codes_of(piece));
    for (; piece < pieces; piece += step) {
        const int8_t *codes = codes_of(piece);
        const int8_t *following = codes_of(piece + step < pieces ? piece + step : piece);
        uint32_t sums[2][QUERIES / 2] = {};
#pragma unroll 2
        for (uint32_t chunk = 0; chunk < chunks; chunk++) {
            const Chunk now = next;
            next.load(chunk + 1 < chunks ? codes + (chunk + 1) * CODE_TILE_BYTES : following);
            now.multiply(queries + chunk * query_step, all_groups - first_group, sums);
        }
        const typename BlockSieve::Rows upper(job, rows, piece / PIECES,
                                              piece % PIECES * WARP_ROWS);
        const typename BlockSieve::Rows lower(job, rows, piece / PIECES,
                                              piece % PIECES * WARP_ROWS + 16);
        sieve.sift(job, upper, sums[0]);
        sieve.sift(job, lower, sums[1]);
    }
    sieve.flush(job, 1);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_scan_portable(cg_launch on, const cg_search *job)
{
    if (job->query_count <= 8)
        return launch<scan<8>>(on, scan_grid(*job, 8, on.gpu->sm_count), THREADS, *job);
    return launch<scan<64>>(on, scan_grid(*job, 64, on.gpu->sm_count), THREADS, *job);
}
