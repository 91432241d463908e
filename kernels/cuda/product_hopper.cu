// The tensor-core tile core, as accurate as fp32. Bound by the tensor cores for large batches and
// by memory for small ones.
//
// One operand arrives split into fp16 hi + lo (split.cuh). The other, usually the large one, is
// read once as raw fp32 and split in registers, so it needs no pass of its own. A block is
// persistent and owns 128 raw rows by WIDTH split rows at a time. Two threads feed rings of shared
// memory; each of two warpgroups owns 64 raw rows, and a thread two neighbouring ones.
//
// Tensor cores round toward zero, so each chunk of 64 columns is summed alone, small terms first,
// and then added into fp32 totals. A raw row's scale follows its largest value so far; when that
// grows, the same multiply-add rescales the totals.
#include "cuda/hopper.cuh"
#include "cuda/tiles.cuh"

namespace cgrt
{
namespace
{

constexpr int THREADS = 3 * WARPGROUP;
constexpr uint32_t RAW_ROWS = CG_HOPPER_ROWS;
constexpr uint32_t RAW_STAGES = 4;
constexpr uint32_t RAW_STAGE_BYTES = RAW_ROWS * CHUNK * sizeof(float);

template <int WIDTH> struct Layout {
    static constexpr uint32_t SPLIT_STAGES = WIDTH > 96 ? 3 : 4;
    static constexpr uint32_t SPLIT_STAGE_BYTES = WIDTH / GROUP_ROWS * GROUP_BYTES;
    using RawRing = Ring<RAW_STAGES, 8>;
    using SplitRing = Ring<SPLIT_STAGES, 8>;
    static constexpr uint32_t SPLIT_TILES = RAW_STAGES * RAW_STAGE_BYTES;
    static constexpr uint32_t RAW_BARRIERS = SPLIT_TILES + SPLIT_STAGES * SPLIT_STAGE_BYTES;
    static constexpr uint32_t SPLIT_BARRIERS = RAW_BARRIERS + RawRing::BARRIER_BYTES;
    static constexpr size_t BYTES = SPLIT_BARRIERS + SplitRing::BARRIER_BYTES + SWIZZLE_BYTES;
};

// A total takes so many chunks. Plain dots at one width have the registers for a second level of
// totals, which spares a long product from being cut into parts.
constexpr uint32_t MOST_CHUNKS = 96;
constexpr uint32_t TWO_LEVEL_WIDTH = 96;
constexpr uint32_t RUN_CHUNKS = 64;

struct Units {
    uint32_t raw_tiles;
    uint32_t split_tiles;
    uint32_t chunks;
    uint32_t parts;

    __host__ __device__ uint32_t count() const
    {
        return raw_tiles * split_tiles * parts;
    }
};

struct Job {
    const uint8_t *split;
    const float *raw_norms;
    float *out;
    uint64_t out_ld;
    uint64_t part_stride;
    uint32_t raw_rows;
    uint32_t box_bytes;
    uint32_t split_rows;
    Units units;
    cg_tiling tiling;
    float sqrt_epsilon;
    float raw_kept;
    float split_kept;
    bool raw_is_left;
    bool pairs_aligned;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr uint32_t LINE_BYTES = CG_BOX_FLOATS * sizeof(float);

// So many split tiles stay in the L2 cache while the raw rows stream past them.
constexpr uint32_t BAND_TILES = 16;

// One tile of the output, over the chunks from `begin` up to `end`.
struct Unit {
    uint32_t first_raw;
    uint32_t first_split;
    uint32_t part;
    uint32_t begin;
    uint32_t end;
};

template <int WIDTH, typename Visit> DEVICE_INLINE void for_each_unit(const Job &job, Visit visit)
{
    const Units &units = job.units;
    const uint32_t tiles = units.raw_tiles * units.split_tiles;
    for (uint32_t index = blockIdx.x; index < units.count(); index += gridDim.x) {
        const uint32_t part = index / tiles;
        const uint32_t band = index % tiles / (BAND_TILES * units.raw_tiles);
        const uint32_t in_band = index % tiles % (BAND_TILES * units.raw_tiles);
        const uint32_t band_tiles = smaller(BAND_TILES, units.split_tiles - band * BAND_TILES);
        visit(Unit{in_band / band_tiles * RAW_ROWS,
                   (band * BAND_TILES + in_band % band_tiles) * WIDTH, part,
                   units.chunks * part / units.parts, units.chunks * (part + 1) / units.parts});
    }
}

// In both feeds, a short tile leaves stale rows in shared memory; their results are not stored.
template <int WIDTH, Mode MODE>
DEVICE_INLINE void feed_raw(const Job &job, const CUtensorMap &map, uint32_t shared)
{
    constexpr bool TRANSPOSED = MODE == Mode::DOT_TRANSPOSED;
    constexpr uint32_t BOXES = (TRANSPOSED ? RAW_ROWS : CHUNK) / CG_BOX_FLOATS;
    typename Layout<WIDTH>::RawRing ring{shared + Layout<WIDTH>::RAW_BARRIERS};
    for_each_unit<WIDTH>(job, [&](const Unit &unit) {
#pragma unroll 1
        for (uint32_t chunk = unit.begin; chunk < unit.end; chunk++, ring.advance()) {
            ring.begin_fill(BOXES * job.box_bytes);
#pragma unroll
            for (uint32_t box = 0; box < BOXES; box++)
                copy_box(shared + ring.stage * RAW_STAGE_BYTES + box * (RAW_STAGE_BYTES / BOXES),
                         map, (TRANSPOSED ? unit.first_raw : chunk * CHUNK) + box * CG_BOX_FLOATS,
                         TRANSPOSED ? chunk * CHUNK : unit.first_raw, ring.filled(), job.raw_kept);
        }
    });
}

template <int WIDTH> DEVICE_INLINE void feed_split(const Job &job, uint32_t shared)
{
    using L = Layout<WIDTH>;
    typename L::SplitRing ring{shared + L::SPLIT_BARRIERS};
    for_each_unit<WIDTH>(job, [&](const Unit &unit) {
        const uint32_t bytes =
            DIV_CEIL(smaller<uint32_t>(WIDTH, job.split_rows - unit.first_split), GROUP_ROWS) *
            GROUP_BYTES;
#pragma unroll 1
        for (uint32_t chunk = unit.begin; chunk < unit.end; chunk++, ring.advance()) {
            ring.begin_fill(bytes);
            copy_bytes(shared + L::SPLIT_TILES + ring.stage * L::SPLIT_STAGE_BYTES,
                       job.split +
                           split_offset(job.split_rows, chunk, unit.first_split / GROUP_ROWS),
                       bytes, ring.filled(), job.split_kept);
        }
    });
}

// The first of the two tile rows that this consumer thread owns. wgmma calls them g and g + 8;
// making them neighbours keeps shared loads free of conflicts and lets results be stored in pairs.
DEVICE_INLINE uint32_t own_row()
{
    return warp_id() * 16 + lane_id() / 4 * 2;
}

DEVICE_INLINE float2 load_swizzled(uint32_t box, uint32_t line, uint32_t column)
{
    return load_shared_pair(box + line * LINE_BYTES + (column * sizeof(float) ^ line % 8 * 16));
}

// values[i][r] is the thread's i-th pair of columns, in its row r.
template <Mode MODE> DEVICE_INLINE void load_chunk(uint32_t stage, float2 (&values)[8][2])
{
#pragma unroll
    for (uint32_t i = 0; i < 8; i++) {
        const uint32_t pair = lane_id() % 4 * 2;
        if (MODE == Mode::DOT_TRANSPOSED) {
            const uint32_t box =
                stage + own_row() / CG_BOX_FLOATS * CHUNK * LINE_BYTES + i * SWIZZLE_BYTES;
            const float2 even = load_swizzled(box, pair, own_row() % CG_BOX_FLOATS);
            const float2 odd = load_swizzled(box, pair + 1, own_row() % CG_BOX_FLOATS);
            values[i][0] = {even.x, odd.x};
            values[i][1] = {even.y, odd.y};
        } else {
            const uint32_t box = stage + i / 4 * RAW_ROWS * LINE_BYTES;
            values[i][0] = load_swizzled(box, own_row(), i % 4 * 8 + pair);
            values[i][1] = load_swizzled(box, own_row() + 1, i % 4 * 8 + pair);
        }
    }
}

struct RawRows {
    // The largest biased exponent so far of each row, in 16 bits each.
    uint32_t exponents = CG_LOWEST_EXPONENT * 0x10001U;
    float squares[2] = {0, 0};

    DEVICE_INLINE uint32_t exponent(int row) const
    {
        return exponents >> row * 16 & 0xFFFF;
    }
};

struct Fragments {
    uint32_t hi[16];
    uint32_t lo[16];
    // Takes sums from the previous chunk's scale to this one's.
    float rescale[2];
};

template <Mode MODE, typename RawRing>
DEVICE_INLINE void split_chunk(uint32_t shared, RawRing &ring, RawRows &rows, Fragments &fragments)
{
    float2 values[8][2];
    ring.wait_filled();
    load_chunk<MODE>(shared + ring.stage * RAW_STAGE_BYTES, values);
    float largest[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < 16; i++)
        largest[i % 2] = fmaxf(largest[i % 2],
                               fmaxf(fabsf(values[i / 2][i % 2].x), fabsf(values[i / 2][i % 2].y)));
    const RawRows before = rows;
    const uint32_t seen = cg_float_bits(largest[0]) >> 23 | cg_float_bits(largest[1]) >> 23 << 16;
    rows.exponents = warp_reduce<4>(__vmaxu2(seen, rows.exponents),
                                    [](uint32_t a, uint32_t b) { return __vmaxu2(a, b); });
    ring.release();

#pragma unroll
    for (int r = 0; r < 2; r++) {
        const float scale = cg_scale_for_exponent(rows.exponent(r));
        const float rescale = rescale_between(before.exponent(r), rows.exponent(r));
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float first = values[i][r].x * scale;
            const float second = values[i][r].y * scale;
            const SplitPair words = split_into_halves(first, second);
            fragments.hi[i * 2 + r] = words.hi;
            fragments.lo[i * 2 + r] = words.lo;
            if (MODE == Mode::COSINE)
                squares = fmaf(first, first, fmaf(second, second, squares));
        }
        rows.squares[r] = fmaf(rows.squares[r] * rescale, rescale, squares);
        fragments.rescale[r] = rescale;
    }
}

template <int COUNT>
DEVICE_INLINE void start_products(float (&sums)[COUNT], Fragments &fragments, uint32_t tile)
{
    const uint64_t hi = tile_descriptor(tile, GROUP_BYTES);
    const uint64_t lo = hi + HALF_GROUP_BYTES / 16;
    pin(fragments.hi);
    pin(fragments.lo);
    pin(sums);
    wgmma_begin();
    // A step is 16 columns: four registers, and 32 bytes or two units of a descriptor.
#pragma unroll
    for (int step = 0; step < 4; step++) {
        wgmma_f16(sums, fragments.lo + step * 4, hi + step * 2, step > 0);
        wgmma_f16(sums, fragments.hi + step * 4, lo + step * 2, true);
    }
#pragma unroll
    for (int step = 0; step < 4; step++)
        wgmma_f16(sums, fragments.hi + step * 4, hi + step * 2, true);
    wgmma_commit();
}

// totals[4 j + 2 r + e] is for the thread's raw row r and split row 8 j + 2 (lane % 4) + e.
template <Mode MODE, int COUNT>
DEVICE_INLINE void store_tile(const Job &job, const Unit &unit, const RawRows &rows,
                              float (&totals)[COUNT])
{
    const uint32_t raw_row = unit.first_raw + own_row();
    const uint32_t first_split = unit.first_split + lane_id() % 4 * 2;
    cg_row_scale raw[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        raw[r] = {cg_scale_for_exponent(rows.exponent(r)), 0};
        const float squares = MODE == Mode::COSINE ? warp_reduce<4>(rows.squares[r], Sum()) : 0;
        if (MODE == Mode::COSINE)
            raw[r] = cg_row_scale_of(raw[r].scale, squares, job.raw_norms,
                                     smaller(raw_row + r, job.raw_rows - 1));
        if (first_split == 0 && raw_row + r < job.raw_rows)
            report_raw_row(job.tiling, unit.part, raw_row + r, rows.exponent(r), squares);
    }
    float4 scales[COUNT / 4];
#pragma unroll
    for (uint32_t j = 0; j < COUNT / 4; j++)
        scales[j] = reinterpret_cast<const float4 *>(
            job.split)[smaller(first_split + j * 8, job.split_rows - 1) / 2];
    const auto finish = [&](float sqrt_epsilon) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const float4 two = scales[i / 4];
            const cg_row_scale other =
                i % 2 ? cg_row_scale{two.z, two.w} : cg_row_scale{two.x, two.y};
            const cg_row_scale own = raw[i / 2 % 2];
            totals[i] = MODE == Mode::COSINE ? cg_cosine(totals[i], own, other, sqrt_epsilon)
                                             : unscale(totals[i], own.scale, other.scale);
        }
    };
    if (MODE != Mode::COSINE || (job.sqrt_epsilon == 0 && !job.tiling.partials))
        finish(0);
    else if (!job.tiling.partials)
        finish(job.sqrt_epsilon);

    if (raw_row >= job.raw_rows)
        return;
    float *out = job.out + unit.part * job.part_stride;
    const bool two_raw = raw_row + 1 < job.raw_rows;
    if (MODE == Mode::DOT && job.raw_is_left) {
        out += raw_row * job.out_ld + first_split;
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i += 2)
            if (first_split + i / 4 * 8 < job.split_rows && (i % 4 == 0 || two_raw))
                store_pair(out + i / 2 % 2 * job.out_ld + i / 4 * 8, job.pairs_aligned, totals[i],
                           totals[i + 1], first_split + i / 4 * 8 + 1 < job.split_rows);
        return;
    }
    out += first_split * job.out_ld + raw_row;
    const bool plain =
        two_raw && job.pairs_aligned && unit.first_split + COUNT * 2 <= job.split_rows;
    const auto for_each_pair = [&](auto store) {
#pragma unroll
        for (uint32_t i = 0; i < COUNT / 2; i++)
            store(i / 2 * 8 + i % 2, totals[i / 2 * 4 + i % 2], totals[i / 2 * 4 + i % 2 + 2]);
    };
    if (plain)
        for_each_pair([&](uint32_t row, float first, float second) {
            *reinterpret_cast<float2 *>(out + row * job.out_ld) = {first, second};
        });
    else
        for_each_pair([&](uint32_t row, float first, float second) {
            if (first_split + row < job.split_rows)
                store_pair(out + row * job.out_ld, job.pairs_aligned, first, second, two_raw);
        });
}

template <int WIDTH, Mode MODE> DEVICE_INLINE void consume(const Job &job, uint32_t shared)
{
    using L = Layout<WIDTH>;
    typename L::RawRing raw_ring{shared + L::RAW_BARRIERS};
    typename L::SplitRing split_ring{shared + L::SPLIT_BARRIERS};
    // Warpgroups that start in step stay so, and then neither splits while the other multiplies. So
    // where the tensor cores are the bound, the second lets the first go ahead, once. Wider tiles
    // lose more to the branch than they gain.
    bool must_stagger = WIDTH <= 64 && job.units.raw_tiles > 1 && job.units.split_tiles > 1;
    for_each_unit<WIDTH>(job, [&](const Unit &unit) {
        float totals[WIDTH / 2] = {};
        float sums[WIDTH / 2] = {};
        RawRows rows;
        const auto add_chunks = [&](uint32_t begin, uint32_t end) {
            for (uint32_t chunk = begin; chunk < end; chunk++) {
                Fragments fragments;
                split_chunk<MODE>(shared, raw_ring, rows, fragments);
                split_ring.wait_filled();
                if (must_stagger && uniform_warp_id() >= 4)
                    asm volatile("bar.sync 1, %0;" ::"n"(2 * WARPGROUP) : "memory");
                start_products(sums, fragments,
                               shared + L::SPLIT_TILES + split_ring.stage * L::SPLIT_STAGE_BYTES);
                if (must_stagger && uniform_warp_id() < 4)
                    asm volatile("bar.arrive 1, %0;" ::"n"(2 * WARPGROUP) : "memory");
                must_stagger = false;
                wgmma_wait();
                pin(sums);
                pin(fragments.hi);
                pin(fragments.lo);
                split_ring.release();
#pragma unroll
                for (int i = 0; i < WIDTH / 2; i++)
                    totals[i] = fmaf(totals[i], fragments.rescale[i / 2 % 2], sums[i]);
            }
        };
        if constexpr (WIDTH == TWO_LEVEL_WIDTH && MODE == Mode::DOT) {
            float all[WIDTH / 2] = {};
#pragma unroll 1
            for (uint32_t begin = unit.begin; begin < unit.end; begin += RUN_CHUNKS) {
                const RawRows before = rows;
                add_chunks(begin, smaller(begin + RUN_CHUNKS, unit.end));
#pragma unroll
                for (int i = 0; i < WIDTH / 2; i++) {
                    const int r = i / 2 % 2;
                    all[i] = fmaf(all[i], rescale_between(before.exponent(r), rows.exponent(r)),
                                  totals[i]);
                    totals[i] = 0;
                }
            }
            store_tile<MODE>(job, unit, rows, all);
        } else {
            add_chunks(unit.begin, unit.end);
            store_tile<MODE>(job, unit, rows, totals);
        }
    });
}

// For the second warpgroup in a small batch, where it has no rows.
template <int WIDTH> DEVICE_INLINE void pass_stages_on(const Job &job, uint32_t shared)
{
    using L = Layout<WIDTH>;
    typename L::RawRing raw_ring{shared + L::RAW_BARRIERS};
    typename L::SplitRing split_ring{shared + L::SPLIT_BARRIERS};
    for_each_unit<WIDTH>(job, [&](const Unit &unit) {
        for (uint32_t chunk = unit.begin; chunk < unit.end; chunk++) {
            raw_ring.wait_filled();
            raw_ring.release();
            split_ring.wait_filled();
            split_ring.release();
        }
    });
}

#endif

template <int WIDTH, Mode MODE>
__global__ void __launch_bounds__(THREADS, 1)
    hopper_product([[maybe_unused]] const __grid_constant__ Job job,
                   [[maybe_unused]] const __grid_constant__ CUtensorMap raw_map)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using L = Layout<WIDTH>;
    const uint32_t shared = aligned_shared_memory();
    if (threadIdx.x == 0) {
        typename L::RawRing{shared + L::RAW_BARRIERS}.init();
        typename L::SplitRing{shared + L::SPLIT_BARRIERS}.init();
        asm volatile("prefetch.tensormap [%0];" ::"l"(&raw_map));
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (uniform_warp_id() < 8) {
        claim_registers<232>();
        if (MODE == Mode::DOT && uniform_warp_id() >= 4 && job.raw_rows <= RAW_ROWS / 2)
            pass_stages_on<WIDTH>(job, shared);
        else
            consume<WIDTH, MODE>(job, shared);
    } else {
        give_up_registers<40>();
        if (threadIdx.x == 2 * WARPGROUP)
            feed_raw<WIDTH, MODE>(job, raw_map, shared);
        else if (threadIdx.x == 2 * WARPGROUP + WARP_SIZE)
            feed_split<WIDTH>(job, shared);
    }
#endif
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cg_tiling cg_plan_hopper(const cg_gpu *gpu, const cg_product *job)
{
    const auto most_chunks = [&](uint32_t width) {
        const bool dots = job->kind == CG_DOTS || job->kind == CG_ATTENTION_SCORES;
        return dots && width == TWO_LEVEL_WIDTH ? RUN_CHUNKS * (MOST_CHUNKS - RUN_CHUNKS)
                                                : MOST_CHUNKS;
    };
    cg_tiling tiling = cheapest_tiling(
        *gpu, *job, DIV_CEIL(raw_operand(*job).rows, RAW_ROWS), split_operand(*job).rows,
        most_chunks, [](uint64_t units, uint64_t width, uint64_t chunks) {
            return units * (chunks * larger(12 * width, 600 + 6 * width) + 1000 + 12 * width);
        });
    // A tiny value is off by up to 2^-25, and the other factor is under 2^15.
    tiling.term_error = 0x1p-10F;
    return tiling;
}

cudaError_t cg_launch_hopper(cg_launch on, const cg_product *job, cg_tiling tiling,
                             const CUtensorMap *raw_map)
{
    const bool partial = tiling.partials != nullptr;
    Job tiles = {};
    tiles.split = static_cast<const uint8_t *>(split_operand(*job).split);
    tiles.raw_norms = raw_operand(*job).norms;
    tiles.out = partial ? tiling.partials : job->out;
    tiles.out_ld = partial ? job->right.rows : job->out_ld;
    tiles.part_stride = job->left.rows * job->right.rows;
    tiles.raw_rows = static_cast<uint32_t>(raw_operand(*job).rows);
    tiles.split_rows = static_cast<uint32_t>(split_operand(*job).rows);
    tiles.box_bytes = cg_hopper_box_lines(job, tiles.raw_rows) * CG_BOX_FLOATS * sizeof(float);
    tiles.units = {DIV_CEIL(tiles.raw_rows, RAW_ROWS), DIV_CEIL(tiles.split_rows, tiling.width),
                   static_cast<uint32_t>(DIV_CEIL(job->depth, CHUNK)), tiling.parts};
    tiles.sqrt_epsilon = job->sqrt_epsilon;
    tiles.raw_is_left = job->right.split != nullptr;
    // Under a tenth, the share saves less than the policy costs. What several blocks read must stay
    // until the last of them has.
    const float share = kept_share(*on.gpu, job->right.rows, job->depth);
    const float kept = share < 0.1F ? 1 : share;
    tiles.raw_kept = !tiles.raw_is_left && tiles.units.split_tiles == 1 ? kept : 1;
    tiles.split_kept = tiles.raw_is_left && tiles.units.raw_tiles == 1 ? kept : 1;
    tiles.tiling = tiling;
    tiles.pairs_aligned =
        reinterpret_cast<uintptr_t>(tiles.out) % sizeof(float2) == 0 && tiles.out_ld % 2 == 0;
    const dim3 grid(smaller<unsigned>(tiles.units.count(), on.gpu->sm_count));
    return with_width_and_mode(*job, tiling.width, [&](auto width, auto mode) {
        constexpr int WIDTH = decltype(width)::value;
        return launch<hopper_product<WIDTH, decltype(mode)::value>, Layout<WIDTH>::BYTES>(
            on, grid, THREADS, tiles, *raw_map);
    });
}
