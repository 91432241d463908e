// The scan of whole blocks of the codes for hundreds of queries, on wgmma. Bound by the tensor
// cores at 256 queries a block, and by the L2 cache at 128. A warp owns a unit of rows at a time.
//
// The sums leave registers for only two or three warpgroups, so a warp often runs alone, at several
// cycles an instruction. Its loop is therefore unrolled, its sums have a head start, and it gets
// ready for its next rows while its last products run.
#include "index/cuda/head_start.cuh"
#include "index/cuda/resident_queries.cuh"
#include "index/cuda/tray.cuh"

namespace cgrt
{
namespace
{

template <int WIDTH> constexpr int WARPS_FOR = WIDTH == CG_WIDEST_TILE ? 8 : 12;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr uint32_t TEAM = WARPGROUP / WARP_SIZE;

template <int WIDTH> struct Shared {
    alignas(128) uint4 factors[WIDTH * START_FACTORS / 4];
    LargestHurdle largest;
    Tray trays[WARPS_FOR<WIDTH>];
    Sieve<WIDTH, WARPS_FOR<WIDTH>, false> sieve;
};

template <int WIDTH> struct WideScan {
    static constexpr uint32_t WARPS = WARPS_FOR<WIDTH>;
    static constexpr uint32_t SUMS = WIDTH / 2;
    // Two warpgroups have registers for what three read from shared memory each time.
    static constexpr bool IS_PAIR = WARPS == 2 * TEAM;
    template <typename T> using Held = std::conditional_t<IS_PAIR, const T, const T &>;

    template <typename T> static DEVICE_INLINE Held<T> held(const T &value)
    {
        if constexpr (IS_PAIR)
            return uniform(value);
        else
            return value;
    }

    const cg_batch &batch;
    const Course &course;
    Shared<WIDTH> &shared;
    Tray &tray;
    const ResidentQueries<WIDTH> queries;
    const uint32_t blocks = uniform(uint32_t{course.rung.high});
    const int32_t lead_weight = uniform(course.source.lead_weight);
    Held<CodeSource> source = held(course.source);
    Held<Rows> all_rows = held(course.phase.rows);
    Held<const cg_row_terms *> terms = held(course.terms);
    Held<const uint32_t *> live = held(course.live);
    const uint32_t step = uniform(course.slices * WARPS);
    // Each lane has worked out where one of the warp's next units starts.
    uint32_t first_places = 0;
    uint32_t units_found = 0;
    uint32_t in_tray = 0;
    // [plane][row]
    const uint8_t *starts[2][2] = {};
    // Two blocks are on their way, and two are decoded.
    LoadedCodes<1> loaded = {};
    uint32_t codes[2][1][16] = {};
    RowPair next_rows = {};
    PairTerms next_terms = {};

    DEVICE_INLINE void load(uint32_t block)
    {
        if (block && block >= smaller(blocks, queries.MOST_BLOCKS))
            return;
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            stream(loaded.halves[block % 2 * 2 + i / 2][i % 2],
                   starts[i / 2][i % 2] + block * PLANE_BLOCK_STEP);
    }

    DEVICE_INLINE void find_next_rows(uint32_t unit)
    {
        if (units_found % WARP_SIZE == 0) {
            const uint32_t own = unit + lane_id() * step;
            first_places =
                own < course.phase.units ? course.phase.first_place(own) : all_rows.count;
        }
        next_rows = RowPair(all_rows, __shfl_sync(FULL_MASK, first_places, units_found++));
        next_terms = PairTerms(next_rows, terms, live);
    }

    DEVICE_INLINE void load_next_rows()
    {
        const CodeCursor<1> cursor(source, course.rung, {next_rows});
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            starts[i / 2][i % 2] = cursor.high[0][i % 2] + (i / 2 ? cursor.to_low : 0);
        load(0);
        load(1);
    }

    DEVICE_INLINE void decode(uint32_t block)
    {
        loaded.decode<true>(block % 2 * 2, codes[block % 2]);
        pin(codes[block % 2][0]);
    }

    // Left alone, two warpgroups fall into step, and then both leave the tensor cores idle at once.
    DEVICE_INLINE void await_turn() const
    {
        if (IS_PAIR)
            asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / WARPGROUP), "n"(2 * WARPGROUP));
    }

    DEVICE_INLINE void pass_turn() const
    {
        if (IS_PAIR)
            asm volatile("bar.arrive %0, %1;" ::"r"(2 - threadIdx.x / WARPGROUP),
                         "n"(2 * WARPGROUP));
    }

    // Gives the sums their head starts.
    DEVICE_INLINE void begin(uint32_t (&sums)[SUMS], const HeadStart &start)
    {
        // Four factors of eight queries lie together, then their other four.
        constexpr uint64_t STEPS = uint64_t{128 / 16} << 16 | uint64_t{256 / 16} << 32;
        float firsts[SUMS];
        wgmma_begin();
        wgmma_starts(firsts, start.factors,
                     STEPS | (__cvta_generic_to_shared(shared.factors) & 0x3FFFF) >> 4);
        wgmma_commit();
        decode(0);
        wgmma_wait();
        pin(firsts);
#pragma unroll
        for (uint32_t i = 0; i < SUMS; i++)
            sums[i] = cg_float_bits(firsts[i]);
    }

    // Leaves the last products running. Each block is decoded while the one before is multiplied.
    DEVICE_INLINE void start_multiplying(uint32_t (&sums)[SUMS], uint32_t next_unit)
    {
        queries.start_multiplying(sums, codes[0][0], 0);
        decode(1);
        find_next_rows(next_unit);
        load(2);
        load(3);
        if (lead_weight > 1) {
            const uint32_t offset = opaque(0 - START_ORIGIN_BITS * lead_weight);
            wgmma_wait();
            pin(sums);
#pragma unroll
            for (uint32_t &sum : sums)
                sum = sum * lead_weight + offset;
        }
        await_turn();
#pragma unroll
        for (uint32_t block = 1; block < queries.MOST_BLOCKS; block++) {
            if (block == blocks)
                break;
            if (block > 1) {
                wgmma_wait<1>();
                decode(block);
                load(block + 2);
            }
            queries.start_multiplying(sums, codes[block % 2][0], block);
        }
    }

    // What a sum must reach.
    DEVICE_INLINE uint32_t origin() const
    {
        return lead_weight > 1 ? 0 : START_ORIGIN_BITS;
    }

    DEVICE_INLINE void sift(const RowPair &rows, uint32_t (&sums)[SUMS], const HeadStart &start)
    {
        uint32_t runs = Tray::passing_runs(sums, origin()) & (start.is_given ? UINT32_MAX : 0);
        // The first is outside the loop, before which the compiler would wait for the next codes.
        runs = tray.take(runs, sums, rows, start.scales, in_tray);
        while (__any_sync(FULL_MASK, runs)) {
            tray.empty_into(shared.sieve, batch, origin(), in_tray);
            runs = tray.take(runs, sums, rows, start.scales, in_tray);
        }
        if (start.is_given)
            return;
        const PairTerms own(rows, terms, live);
#pragma unroll
        for (uint32_t &sum : sums)
            sum -= origin();
        shared.sieve.template sift_sums<false>(batch, rows, sums,
                                               {own.of(rows, 0), own.of(rows, 1)}, CG_LOW_PLANE,
                                               [](uint32_t) -> const float * { return nullptr; });
    }

    DEVICE_INLINE HeadStart next_start() const
    {
        return {{next_terms.of(next_rows, 0), next_terms.of(next_rows, 1)}, shared.largest};
    }

    // The whole block calls this. Gives whether any of its queries is still being pruned.
    DEVICE_INLINE bool open()
    {
        const bool has_work =
            shared.sieve.open(batch, blockIdx.x * WIDTH, course.busy_slices, course.level);
        if (threadIdx.x < WIDTH)
            write_start_factors(shared.sieve.hurdles[threadIdx.x], lead_weight, threadIdx.x,
                                shared.factors, shared.largest);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncthreads();
        queries.await_queries(blocks);
        return has_work;
    }

    // Warpgroups go round the blocks first, so that a small phase still uses every multiprocessor.
    DEVICE_INLINE void run(uint32_t warp)
    {
        const uint32_t end = uniform(course.phase.units) + warp % TEAM;
        uint32_t unit = (warp / TEAM * (step / WARPS) + blockIdx.y) * TEAM + warp % TEAM;
        queries.send_for_queries(batch, blocks);
        find_next_rows(unit);
        load_next_rows();
        if (!open())
            return;
        if (warp >= TEAM)
            pass_turn();
        for (HeadStart start = next_start(); unit < end; unit += step) {
            const RowPair rows = next_rows;
            uint32_t sums[SUMS];
            begin(sums, start);
            start_multiplying(sums, unit + step);
            pass_turn();
            HeadStart later = {};
            // The branch also keeps the compiler from waiting for the products first.
            if (!IS_PAIR || unit + step < end) {
                later = next_start();
                load_next_rows();
            }
            wgmma_wait();
            pin(sums);
            sift(rows, sums, start);
            start = later;
        }
        tray.empty_into(shared.sieve, batch, origin(), in_tray);
        shared.sieve.close(batch);
    }
};
#endif

template <int WIDTH>
__global__ void __launch_bounds__(WARPS_FOR<WIDTH> *WARP_SIZE, 1)
    scan([[maybe_unused]] const __grid_constant__ cg_batch batch)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ Shared<WIDTH> shared;
    if (threadIdx.x == 0)
        shared.largest = {};
    const uint32_t warp = uniform_warp_id();
    wait_for_previous_kernel();
    const Course &course = read_course(batch, WIDTH, TEAM);
    if (blockIdx.y < course.busy_slices)
        WideScan<WIDTH>{batch, course, shared, shared.trays[warp], {aligned_shared_memory()}}.run(
            warp);
#endif
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_scan_codes_wide(cg_launch on, const cg_batch *batch)
{
    using Widest = ResidentQueries<CG_WIDEST_TILE>;
    // A wider tile reads the rows less often, unless it is half empty.
    return batch->widest_blocks <= Widest::MOST_BLOCKS &&
                   (batch->padded_queries - batch->queries < 128 || batch->queries > 1024)
               ? Widest::launch_scan<scan<CG_WIDEST_TILE>>(on, *batch, WARPS_FOR<CG_WIDEST_TILE>)
               : ResidentQueries<128>::launch_scan<scan<128>>(on, *batch, WARPS_FOR<128>);
}
