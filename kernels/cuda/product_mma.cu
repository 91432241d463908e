// The tensor-core product for every GPU from sm_80 on, as accurate as the contract asks, within
// 99 KB of shared memory. Bound by the tensor cores for large batches and by memory for small ones.
//
// One operand arrives split (split.cuh). The other is read once as raw fp32 and split in
// registers. A block owns 128 raw rows by WIDTH split rows, a warp 32 raw rows by all of those, and
// a thread 4 neighbouring raw rows. Tensor cores round toward zero, so each chunk of 64 columns is
// summed alone and then added into fp32 totals.
//
// hi hi has fp32 sums. The two corrections are 2^-11 of it, so fp16 sums are enough for them.
#include "cuda/mma_staging.cuh"

namespace cgrt::mma
{
namespace
{

// A warp's 32 raw rows are two fragments of 16; a thread's row r is in fragment r / 2.
constexpr uint32_t FRAGMENTS = 2;
constexpr uint32_t ROWS_IN_FLIGHT = 4;

// totals[j][r].x and .y are for raw row r and split rows 8 j + 2 (lane % 4) and the next.
template <int WIDTH> using Totals = float2[WIDTH / GROUP_ROWS][OWN_ROWS];

// One chunk of 8 split rows.
struct SplitGroup {
    uint32_t hi[2 * STEPS];
    uint32_t lo[2 * STEPS];

    DEVICE_INLINE explicit SplitGroup(uint32_t address)
    {
        const uint32_t line = lane_id() % GROUP_ROWS;
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            const uint32_t own = line * 128 + ((half * 4 + lane_id() / GROUP_ROWS) ^ line) * 16;
            load_matrices(hi + half * 4, address + own);
            load_matrices(lo + half * 4, address + own + HALF_GROUP_BYTES);
        }
    }
};

// The totals are short of both operands' HI_DIVISOR.
DEVICE_INLINE void add_terms(const RawChunk &raw, const SplitGroup &split,
                             float2 (&totals)[OWN_ROWS])
{
#pragma unroll
    for (uint32_t f = 0; f < FRAGMENTS; f++) {
        float sums[4] = {};
        uint32_t corrections[2] = {};
#pragma unroll
        for (uint32_t step = 0; step < STEPS; step++) {
            mma_f16(corrections, raw.lo[f] + step * 4, split.hi + step * 2);
            mma_f16(sums, raw.hi[f] + step * 4, split.hi + step * 2);
            mma_f16(corrections, raw.hi[f] + step * 4, split.lo + step * 2);
        }
#pragma unroll
        for (uint32_t i = 0; i < 2; i++) {
            const uint32_t r = f * 2 + i;
            __half2 pair;
            memcpy(static_cast<void *>(&pair), &corrections[i], sizeof pair);
            totals[r] = {fmaf(totals[r].x, raw.factor[r],
                              fmaf(__low2float(pair), 1 / HI_DIVISOR, sums[2 * i])),
                         fmaf(totals[r].y, raw.factor[r],
                              fmaf(__high2float(pair), 1 / HI_DIVISOR, sums[2 * i + 1]))};
        }
    }
}

template <int WIDTH, Mode MODE>
DEVICE_INLINE void multiply_piece(const RawChunk &raw, uint32_t slot, int32_t rows,
                                  float2 (*totals)[OWN_ROWS])
{
    constexpr uint32_t GROUPS_IN_FLIGHT = MODE == Mode::COSINE && WIDTH == MAX_WIDTH ? 1 : 2;
#pragma unroll
    for (uint32_t j = 0; j < PIECE_GROUPS; j++) {
        // The branch also keeps the compiler from loading so far ahead that it must spill.
        if (j % GROUPS_IN_FLIGHT == 0 && static_cast<int32_t>(j * GROUP_ROWS) >= rows)
            break;
        const SplitGroup split(slot + j * GROUP_BYTES);
        add_terms(raw, split, totals[j]);
    }
}

// Stores two neighbouring columns, or only the first, in up to `rows` rows.
DEVICE_INLINE void store_down(float *place, uint64_t ld, uint32_t rows, float4 first, float4 second,
                              bool both)
{
    const float2 pairs[] = {
        {first.x, second.x}, {first.y, second.y}, {first.z, second.z}, {first.w, second.w}};
    const bool aligned = reinterpret_cast<uintptr_t>(place) % sizeof(float2) == 0 && ld % 2 == 0;
#pragma unroll
    for (uint32_t r = 0; r < OWN_ROWS; r++)
        if (r < rows)
            store_pair(place + r * ld, aligned, pairs[r].x, pairs[r].y, both);
}

// Registers cannot be indexed by a loop, so the totals pass through the warp's raw buffer.
template <int WIDTH, Mode MODE>
DEVICE_INLINE void store_tile(const Job &job, const RawRows &rows, const Totals<WIDTH> &totals)
{
    constexpr uint32_t PIECES = WIDTH / PIECE_ROWS;
    const uint32_t thread = opaque(threadIdx.x);
    const uint32_t raw_row = blockIdx.y * RAW_ROWS + thread / 4 * OWN_ROWS;
    cg_row_scale raw[OWN_ROWS];
#pragma unroll
    for (uint32_t r = 0; r < OWN_ROWS; r++)
        raw[r] =
            MODE == Mode::COSINE
                ? cg_row_scale_of(rows.scale(r), __shfl_sync(FULL_MASK, rows.squares, r, OWN_ROWS),
                                  job.raw_norms, smaller(raw_row + r, job.raw_rows - 1))
                : cg_row_scale{rows.scale(r), 0};
    if (blockIdx.x == 0 && raw_row + thread % OWN_ROWS < job.raw_rows)
        report_raw_row(job.tiling, blockIdx.z, raw_row + thread % OWN_ROWS,
                       rows.exponent(thread % OWN_ROWS), rows.squares);
    if (raw_row >= job.raw_rows)
        return;
    float *out = job.out + blockIdx.z * job.part_stride;
    const bool vector = raw_row + OWN_ROWS <= job.raw_rows && is_vectorisable(out, job.out_ld, 0);
    float4 *parked = static_cast<float4 *>(__cvta_shared_to_generic(raw_buffer())) + lane_id();
    const auto finish = [&](float total, uint32_t r, cg_row_scale split) {
        const float dot = total * (HI_DIVISOR * HI_DIVISOR);
        if (MODE != Mode::COSINE)
            return unscale(dot, raw[r].scale, split.scale);
        return job.tiling.partials ? dot : cg_cosine(dot, raw[r], split, job.sqrt_epsilon);
    };
#pragma unroll
    for (uint32_t piece = 0; piece < PIECES; piece++) {
        const uint32_t first = blockIdx.x * WIDTH + piece * PIECE_ROWS + thread % 4 * 2;
        const auto row_of = [&](uint32_t i) { return first + i / 2 * GROUP_ROWS + i % 2; };
#pragma unroll
        for (uint32_t j = 0; j < PIECE_GROUPS; j++) {
            const auto &group = totals[piece * PIECE_GROUPS + j];
            parked[2 * j * WARP_SIZE] = {group[0].x, group[1].x, group[2].x, group[3].x};
            parked[(2 * j + 1) * WARP_SIZE] = {group[0].y, group[1].y, group[2].y, group[3].y};
        }
#pragma unroll 1
        for (uint32_t done = 0; done < 2 * PIECE_GROUPS; done += ROWS_IN_FLIGHT) {
            cg_row_scale split[ROWS_IN_FLIGHT];
#pragma unroll
            for (uint32_t i = 0; i < ROWS_IN_FLIGHT; i++)
                split[i] = job.split_scales[smaller(row_of(done + i), job.split_rows - 1)];
            const auto results = [&](uint32_t i) -> float4 {
                const float4 four = parked[(done + i) * WARP_SIZE];
                return {finish(four.x, 0, split[i]), finish(four.y, 1, split[i]),
                        finish(four.z, 2, split[i]), finish(four.w, 3, split[i])};
            };
#pragma unroll
            for (uint32_t i = 0; i < ROWS_IN_FLIGHT; i++) {
                const uint32_t row = row_of(done + i);
                if (row >= job.split_rows)
                    return;
                if (MODE != Mode::DOT || !job.raw_is_left)
                    store4(out + row * job.out_ld, raw_row, job.raw_rows, vector, results(i));
                else if (i % 2 == 0)
                    store_down(out + raw_row * job.out_ld + row, job.out_ld, job.raw_rows - raw_row,
                               results(i), results(i + 1), row + 1 < job.split_rows);
            }
        }
    }
}

// blockIdx.z, read anew each time, because the widest tile has no register to keep it in.
DEVICE_INLINE uint32_t own_part()
{
    uint32_t part = 0;
    asm volatile("mov.u32 %0, %%ctaid.z;" : "=r"(part));
    return part;
}

template <int WIDTH, Mode MODE>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    mma_product(const __grid_constant__ Job job)
{
    constexpr uint32_t PIECES = WIDTH / PIECE_ROWS;
    constexpr bool TRANSPOSED = MODE == Mode::DOT_TRANSPOSED;
    // Neighbouring blocks share raw rows, so that those come from memory once.
    const uint32_t first_split = blockIdx.x * WIDTH;
    const auto first_chunk_of = [&](uint32_t part) {
        return part * job.part_chunks + smaller(part, job.longer_parts);
    };
    const uint32_t begin = first_chunk_of(blockIdx.z);
    // Consecutive pieces alternate between the two slots.
    const auto slot_of = [](uint32_t chunk, uint32_t piece) {
        return piece_slot((chunk * PIECES + piece) % 2);
    };
    const auto fetch_piece = [&](uint32_t chunk, uint32_t piece) {
        copy_piece(job, slot_of(chunk, piece), first_split + piece * PIECE_ROWS, chunk);
        commit_copies();
    };
    wait_for_previous_kernel();
    copy_raw<TRANSPOSED>(job, begin);
    fetch_piece(begin, 0);

    Totals<WIDTH> totals = {};
    RawRows rows;
    bool more = true;
#pragma unroll 1
    for (uint32_t chunk = begin; more; chunk++) {
        more = chunk + 1 < first_chunk_of(own_part() + 1);
        float2 values[OWN_ROWS][OWN_PAIRS];
        RawChunk raw;
        const auto begin_piece = [&](uint32_t piece) {
            wait_for_copies();
            // This piece has arrived from every thread, and none still reads the one before it.
            __syncthreads();
            if (piece + 1 < PIECES)
                fetch_piece(chunk, piece + 1);
            else if (more)
                fetch_piece(chunk + 1, 0);
        };
        commit_copies();
        begin_piece(0);
        load_raw<TRANSPOSED>(values);
        __syncwarp();
        // These join the next group of copies, so the piece just asked for does not wait for them.
        if (more)
            copy_raw<TRANSPOSED>(job, chunk + 1);
        split_chunk<MODE == Mode::COSINE>(values, rows, raw);
#pragma unroll
        for (uint32_t piece = 0; piece < PIECES; piece++) {
            if (piece > 0)
                begin_piece(piece);
            multiply_piece<WIDTH, MODE>(
                raw, slot_of(chunk, piece),
                static_cast<int32_t>(job.split_rows - first_split - piece * PIECE_ROWS),
                totals + piece * PIECE_GROUPS);
        }
    }
    store_tile<WIDTH, MODE>(job, rows, totals);
}

} // namespace
} // namespace cgrt::mma

using namespace cgrt;
using namespace cgrt::mma;

cg_tiling cg_plan_mma(const cg_gpu *gpu, const cg_product *job)
{
    // Ampere and Ada lose more within a chunk than Hopper does, which leaves less for the totals.
    const auto most_chunks = [](uint32_t) { return 48U; };
    const auto sm_cycles = [&](uint64_t units, uint64_t width, uint64_t chunks) {
        const uint64_t each = chunks * (400 + 28 * width) + 1500 + 60 * width;
        // A block alone on its SM leaves it idle for part of the time.
        return units * each + units % BLOCKS_PER_SM * each * 2 / 5;
    };
    cg_tiling tiling = cheapest_tiling(*gpu, *job, DIV_CEIL(raw_operand(*job).rows, RAW_ROWS),
                                       split_operand(*job).rows, most_chunks, sm_cycles);
    // A tiny value may be all lo, and then its terms are rounded as corrections are.
    tiling.term_error = 0x1p-8F;
    tiling.fails_tiny_rows = true;
    return tiling;
}

cudaError_t cg_launch_mma(cg_launch on, const cg_product *job, cg_tiling tiling)
{
    const bool partial = tiling.partials != nullptr;
    Job tiles = {};
    tiles.raw = raw_operand(*job).data;
    tiles.raw_norms = raw_operand(*job).norms;
    tiles.out = partial ? tiling.partials : job->out;
    tiles.raw_ld = raw_operand(*job).ld;
    tiles.out_ld = partial ? job->right.rows : job->out_ld;
    tiles.part_stride = job->left.rows * job->right.rows;
    tiles.raw_rows = static_cast<uint32_t>(raw_operand(*job).rows);
    tiles.split_rows = static_cast<uint32_t>(split_operand(*job).rows);
    tiles.depth = static_cast<uint32_t>(job->depth);
    const uint32_t chunks = DIV_CEIL(tiles.depth, CHUNK);
    tiles.part_chunks = chunks / tiling.parts;
    tiles.longer_parts = chunks % tiling.parts;
    const auto *split = static_cast<const uint8_t *>(split_operand(*job).split);
    tiles.split_scales = static_cast<const cg_row_scale *>(split_operand(*job).split);
    tiles.split_words = split + split_offset(tiles.split_rows, 0, 0);
    tiles.padded_split_rows = DIV_CEIL(tiles.split_rows, GROUP_ROWS) * GROUP_ROWS;
    tiles.sqrt_epsilon = job->sqrt_epsilon;
    tiles.raw_is_left = job->right.split != nullptr;
    tiles.tiling = tiling;
    const dim3 grid(DIV_CEIL(tiles.split_rows, tiling.width), DIV_CEIL(tiles.raw_rows, RAW_ROWS),
                    tiling.parts);
    return with_width_and_mode(*job, tiling.width, [&](auto width, auto mode) {
        constexpr int WIDTH = decltype(width)::value;
        return launch<mma_product<WIDTH, decltype(mode)::value>, SHARED_BYTES>(on, grid, THREADS,
                                                                               tiles);
    });
}
