// The second round's scan: a product of the stored rows with the queries that the codes could not
// prune, as accurate as fp32. Bound by memory up to about 64 queries, and by the L2 cache beyond.
//
// A warp owns a unit of rows. It loads them straight into registers, a line ahead, centres them,
// and splits each value into two halves of fp16 precision. Tensor cores round toward zero, so each
// line is summed alone, small terms first, and then added into fp32 totals. On Hopper one thread
// feeds the queries through a ring of shared memory; elsewhere they come through the L1 cache.
#include "cuda/hopper.cuh"
#include "cuda/mma.cuh"
#include "index/cuda/code.cuh"
#include "index/cuda/product_query.cuh"
#include "index/cuda/sieve.cuh"
#include "index/cuda/streaming.cuh"

namespace cgrt
{
namespace
{

constexpr int WARPS = 8;

struct Halves {
    uint32_t hi[16];
    uint32_t lo[16];
};

// Only the device knows how many queries there are, so the blocks share them out here.
struct Slice {
    uint32_t first_query;
    uint32_t first_unit;
    uint32_t unit_step;

    DEVICE_INLINE Slice(const cg_batch &batch, uint32_t width)
    {
        const uint32_t tiles = DIV_CEIL(batch.group_states[blockIdx.z].product_queries, width);
        const uint32_t slices = gridDim.x / tiles;
        first_query = blockIdx.x % tiles * width;
        first_unit = blockIdx.x / tiles < slices ? blockIdx.x / tiles * WARPS : UINT32_MAX;
        unit_step = slices * WARPS;
    }
};

// A thread's share of a unit's products with the block's queries, in one part.
template <int WIDTH> struct Products {
    float totals[WIDTH / 2];
    cg_row_terms rows[2];

    DEVICE_INLINE float bound(uint32_t sum, cg_query_terms query) const
    {
        return cg_upper_bound(totals[sum], rows[sum / 2 % 2], FLT_MIN, query);
    }
};

// One part's rows, on their way to the tensor cores.
template <typename Stored> struct RowLines {
    const cg_part_state &part;
    const cg_space_shape shape;
    const void *codebook;
    typename Stored::Four loaded[2][4];
    const char *starts[2];
    float4 means[4];

    DEVICE_INLINE RowLines(const cg_part_state &own_part, const RowPair &first_rows)
        : part(own_part), shape(part.part.shape), codebook(part.view.codes.codebook)
    {
        aim(first_rows);
        load(0);
    }

    static DEVICE_INLINE uint32_t own_column()
    {
        return lane_id() % 4 * 4;
    }

    DEVICE_INLINE void aim(const RowPair &rows)
    {
#pragma unroll
        for (int r = 0; r < 2; r++)
            starts[r] = static_cast<const char *>(cg_stored_row(
                part.view.rows, &shape, rows.slots[r] == CG_NO_SLOT ? 0 : rows.slots[r]));
    }

    // Past a row's end its last values are loaded again, and they are dropped below.
    DEVICE_INLINE void load(uint32_t first)
    {
#pragma unroll
        for (uint32_t i = 0; i < 8; i++) {
            const uint32_t column = smaller(first + i / 2 * 16 + own_column(), shape.ld - 4);
            stream(loaded[i % 2][i / 2], starts[i % 2] + column / 4 * sizeof loaded[0][0]);
        }
#pragma unroll
        for (uint32_t step = 0; step < 4; step++)
            means[step] = mean_at(codebook, first + step * 16 + own_column());
    }

    // Each lane of a row asks the L2 cache for a piece of what is loaded two lines later.
    DEVICE_INLINE void look_ahead(uint32_t first) const
    {
        const uint32_t column = first + 2 * PRODUCT_COLUMNS + lane_id() % 2 * (PRODUCT_COLUMNS / 2);
        if (column < shape.ld)
            prefetch((lane_id() & 2 ? starts[1] : starts[0]) + column / 4 * sizeof loaded[0][0]);
    }

    DEVICE_INLINE Halves split(uint32_t column, const UnitFactor (&units)[2],
                               const float (&lifts)[2]) const
    {
        Halves halves;
#pragma unroll
        for (uint32_t step = 0; step < 4; step++) {
            const uint32_t at = column + step * 16 + own_column();
#pragma unroll
            for (uint32_t r = 0; r < 2; r++) {
                const float4 rest = centred(Stored::widen(loaded[r][step]), units[r], means[step]) *
                                    (at < shape.ld ? lifts[r] : 0);
                const uint32_t word = step * 4 + r;
                split_pair(rest.x, rest.y, halves.hi[word], halves.lo[word]);
                split_pair(rest.z, rest.w, halves.hi[word + 2], halves.lo[word + 2]);
            }
        }
        return halves;
    }

    // The rows' first line is loaded, and afterwards so is that of the next rows.
    template <int WIDTH, typename Multiply>
    DEVICE_INLINE Products<WIDTH> multiply_unit(const cg_batch &batch, const RowPair &rows,
                                                const RowPair &next_rows, Multiply multiply)
    {
        UnitFactor units[2];
        float lifts[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const uint32_t slot = rows.slots[r] == CG_NO_SLOT ? 0 : rows.slots[r];
            units[r] = shape.metric == CG_COSINE
                           ? static_cast<const UnitFactor *>(
                                 part.view.codes.columns[CG_FACTORS_COLUMN])[slot]
                           : UnitFactor{1, 1};
            lifts[r] = cg_scale_for(cg_row_length(terms_of(part)[slot]));
        }
        Products<WIDTH> products = {};
        for (uint32_t column = 0; column < shape.ld; column += PRODUCT_COLUMNS) {
            Halves halves = split(column, units, lifts);
            const bool last = column + PRODUCT_COLUMNS >= shape.ld;
            if (last)
                aim(next_rows);
            const uint32_t next = last ? 0 : column + PRODUCT_COLUMNS;
            load(next);
            look_ahead(next);
            multiply(products.totals, halves, column / PRODUCT_COLUMNS);
        }
        const PairTerms terms(rows, terms_of(part), batch.table->live);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            products.rows[r] = cg_uncoded_terms(terms.of(rows, r));
            products.rows[r].scale = 1 / lifts[r];
        }
        return products;
    }
};

template <int WIDTH, typename Multiply>
DEVICE_INLINE void scan_one_part(const cg_batch &batch, const Phase &phase, const Slice &slice,
                                 Sieve<WIDTH, WARPS> &sieve, Multiply multiply)
{
    const cg_part_state &part = batch.parts[blockIdx.z];
    with_storage(part.part.shape.storage, [&](auto stored) {
        RowPair next_rows(phase, slice.first_unit + warp_id());
        RowLines<decltype(stored)> lines(part, next_rows);
        for (uint32_t first = slice.first_unit; first < phase.units; first += slice.unit_step) {
            const RowPair rows = next_rows;
            next_rows = RowPair(phase, first + slice.unit_step + warp_id());
            const auto products =
                lines.template multiply_unit<WIDTH>(batch, rows, next_rows, multiply);
            sieve.sift(batch, phase, first + warp_id(), rows, [&](uint32_t sum) {
                return products.bound(sum, sieve.terms[query_of_sum(sum)]);
            });
        }
    });
    sieve.close(batch);
}

// Calls `scan(phase, slice, sieve)` if the block has work.
template <int WIDTH, typename Scan> DEVICE_INLINE void start_scan(const cg_batch &batch, Scan scan)
{
    __shared__ Sieve<WIDTH, WARPS> sieve;
    wait_for_previous_kernel();
    if (!runs_product(batch, blockIdx.z))
        return;
    const Phase phase(batch, batch.phase);
    const Slice slice(batch, WIDTH);
    if (slice.first_unit < phase.units &&
        sieve.open(batch, slice.first_query,
                   smaller(slice.unit_step / WARPS, DIV_CEIL(phase.units, WARPS)), CG_TOP_LEVEL))
        scan(phase, slice, sieve);
}

constexpr int MMA_WIDTH = 64;

// Multiplies a line of rows by the block's queries in one part.
struct MmaLines {
    const uint4 *lines;
    uint32_t line_step;
    uint32_t count;

    DEVICE_INLINE MmaLines(const cg_batch &batch, const cg_part_state &part, const Slice &slice)
        : lines(reinterpret_cast<const uint4 *>(product_lines(batch, part) +
                                                slice.first_query * LINE_BYTES) +
                lane_id()),
          line_step(batch.padded_queries * (LINE_BYTES / sizeof(uint4))),
          count(batch.group_states[blockIdx.z].product_queries - slice.first_query)
    {
    }

    DEVICE_INLINE void operator()(float (&totals)[MMA_WIDTH / 2], Halves &rows, uint32_t line) const
    {
#pragma unroll
        for (uint32_t group = 0; group < MMA_WIDTH / 8; group++) {
            if (group % 2 == 0 && group * 8 >= count)
                break;
            const uint4 *at = lines + 2 * line * line_step + group * 2 * WARP_SIZE;
            const uint4 fours[] = {at[0], at[WARP_SIZE], at[line_step], at[line_step + WARP_SIZE]};
            uint32_t queries[2][8];
            memcpy(queries, fours, sizeof fours);
            float sums[4] = {};
#pragma unroll
            for (int step = 0; step < 4; step++) {
                mma_f16(sums, rows.lo + step * 4, queries[0] + step * 2);
                mma_f16(sums, rows.hi + step * 4, queries[1] + step * 2);
            }
#pragma unroll
            for (int step = 0; step < 4; step++)
                mma_f16(sums, rows.hi + step * 4, queries[0] + step * 2);
#pragma unroll
            for (int i = 0; i < 4; i++)
                totals[group * 4 + i] += sums[i];
        }
    }
};

__global__ void __launch_bounds__(WARPS *WARP_SIZE, 1)
    scan_on_mma(const __grid_constant__ cg_batch batch)
{
    start_scan<MMA_WIDTH>(batch, [&](const Phase &phase, const Slice &slice, auto &sieve) {
        scan_one_part(batch, phase, slice, sieve, MmaLines(batch, batch.parts[blockIdx.z], slice));
    });
}

// Each thread's own, in shared memory, since the product leaves too few registers.
using SummedBounds = float[MMA_WIDTH / 2][WARPS * WARP_SIZE];

// Adds one part's share to a unit's summed bounds.
DEVICE_INLINE void add_bounds(const cg_batch &batch, uint32_t i, const Slice &slice,
                              const Sieve<MMA_WIDTH, WARPS> &sieve, const RowPair &rows,
                              const RowPair &next_rows, SummedBounds &bounds)
{
    const cg_part_state &part = batch.parts[i];
    const auto add = [&](auto bound_of) {
#pragma unroll
        for (uint32_t sum = 0; sum < MMA_WIDTH / 2; sum++) {
            const Task task = {batch, 0,
                               smaller(sieve.queries[query_of_sum(sum)], batch.queries - 1)};
            float &own = bounds[sum][threadIdx.x];
            own = fmaf(static_cast<float>(part.weight_share), bound_of(task, sum), own);
        }
    };
    if (part.part.given_keys) {
        add([&](const Task &task, uint32_t sum) {
            return task.given_bound(part.part, rows.slots[sum / 2 % 2]);
        });
    } else if (is_multiplied(part)) {
        const auto products = with_storage(part.part.shape.storage, [&](auto stored) {
            return RowLines<decltype(stored)>(part, rows)
                .template multiply_unit<MMA_WIDTH>(batch, rows, next_rows,
                                                   MmaLines(batch, part, slice));
        });
        add([&](const Task &task, uint32_t sum) {
            return products.bound(sum, task.coded(i).product_terms);
        });
    }
}

// For a weighted sum, on every GPU.
__global__ void __launch_bounds__(WARPS *WARP_SIZE, 1)
    scan_all_parts(const __grid_constant__ cg_batch batch)
{
    __shared__ SummedBounds bounds;
    start_scan<MMA_WIDTH>(batch, [&](const Phase &phase, const Slice &slice, auto &sieve) {
        for (uint32_t first = slice.first_unit; first < phase.units; first += slice.unit_step) {
            const RowPair rows(phase, first + warp_id());
            const RowPair next_rows(phase, first + slice.unit_step + warp_id());
#pragma unroll
            for (auto &sum : bounds)
                sum[threadIdx.x] = 0;
#pragma unroll 1
            for (uint32_t i = 0; i < batch.group_parts; i++)
                add_bounds(batch, i, slice, sieve, rows, next_rows, bounds);
            sieve.sift(batch, phase, first + warp_id(), rows,
                       [&](uint32_t sum) { return bounds[sum][threadIdx.x]; });
        }
        sieve.close(batch);
    });
}

template <int WIDTH> struct Stages {
    static constexpr uint32_t COUNT = 4;
    static constexpr uint32_t HALF_BYTES = WIDTH * LINE_BYTES;
    using QueryRing = Ring<COUNT, WARPS>;
    static constexpr size_t BYTES =
        COUNT * 2 * HALF_BYTES + QueryRing::BARRIER_BYTES + SWIZZLE_BYTES;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <int WIDTH>
DEVICE_INLINE void feed_queries(const cg_batch &batch, const Phase &phase, const Slice &slice,
                                uint32_t shared, typename Stages<WIDTH>::QueryRing ring)
{
    constexpr uint32_t HALF_BYTES = Stages<WIDTH>::HALF_BYTES;
    const cg_part_state &part = batch.parts[blockIdx.z];
    const uint8_t *lines = product_lines(batch, part) + slice.first_query * LINE_BYTES;
    const uint32_t line_count = 2 * DIV_CEIL(part.part.shape.ld, PRODUCT_COLUMNS);
    for (uint32_t first = slice.first_unit; first < phase.units; first += slice.unit_step) {
        for (uint32_t line = 0; line < line_count; line += 2, ring.advance()) {
            ring.begin_fill(2 * HALF_BYTES);
            for (uint32_t half = 0; half < 2; half++)
                copy_bytes(shared + (ring.stage * 2 + half) * HALF_BYTES,
                           lines + (line + half) * batch.padded_queries * LINE_BYTES, HALF_BYTES,
                           ring.filled());
        }
    }
}

template <int COUNT>
DEVICE_INLINE void multiply_line(float (&sums)[COUNT], Halves &rows, uint32_t tile)
{
    const uint64_t hi = tile_descriptor(tile, LINE_GROUP_BYTES);
    const uint64_t lo = tile_descriptor(tile + Stages<2 * COUNT>::HALF_BYTES, LINE_GROUP_BYTES);
    pin(rows.hi);
    pin(rows.lo);
    pin(sums);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; step++) {
        wgmma_f16(sums, rows.lo + step * 4, hi + step * 2, step > 0);
        wgmma_f16(sums, rows.hi + step * 4, lo + step * 2, true);
    }
#pragma unroll
    for (int step = 0; step < 4; step++)
        wgmma_f16(sums, rows.hi + step * 4, hi + step * 2, true);
    wgmma_commit();
    wgmma_wait();
    pin(sums);
    pin(rows.hi);
    pin(rows.lo);
}

#endif

template <int WIDTH>
__global__ void __launch_bounds__(3 * WARPGROUP, 1)
    scan_on_wgmma([[maybe_unused]] const __grid_constant__ cg_batch batch)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    constexpr uint32_t STAGE_BYTES = 2 * Stages<WIDTH>::HALF_BYTES;
    const uint32_t shared = aligned_shared_memory();
    typename Stages<WIDTH>::QueryRing ring{shared + Stages<WIDTH>::COUNT * STAGE_BYTES};
    if (threadIdx.x == 0)
        ring.init();
    start_scan<WIDTH>(batch, [&](const Phase &phase, const Slice &slice, auto &sieve) {
        if (uniform_warp_id() < WARPS) {
            claim_registers<240>();
            float sums[WIDTH / 2] = {};
            const auto multiply = [&](float(&totals)[WIDTH / 2], Halves &rows, uint32_t) {
                ring.wait_filled();
                multiply_line(sums, rows, shared + ring.stage * STAGE_BYTES);
                ring.release();
#pragma unroll
                for (int i = 0; i < WIDTH / 2; i++)
                    totals[i] += sums[i];
            };
            scan_one_part(batch, phase, slice, sieve, multiply);
        } else {
            give_up_registers<24>();
            if (threadIdx.x == WARPS * WARP_SIZE)
                feed_queries<WIDTH>(batch, phase, slice, shared, ring);
        }
    });
#endif
}

dim3 grid_for(cg_launch on, const cg_batch &batch, uint32_t width)
{
    return {larger<uint32_t>(on.gpu->sm_count, DIV_CEIL(batch.queries, width)), 1, batch.groups};
}

template <int WIDTH> cudaError_t launch_on_wgmma(cg_launch on, const cg_batch &batch)
{
    return launch<scan_on_wgmma<WIDTH>, Stages<WIDTH>::BYTES>(on, grid_for(on, batch, WIDTH),
                                                              3 * WARPGROUP, batch);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_scan_rows(cg_launch on, const cg_batch *batch)
{
    const dim3 mma_grid = grid_for(on, *batch, MMA_WIDTH);
    if (batch->group_parts > 1)
        return launch<scan_all_parts>(on, mma_grid, WARPS * WARP_SIZE, *batch);
    if (!batch->on_wgmma[CG_OVER_ROWS])
        return launch<scan_on_mma>(on, mma_grid, WARPS * WARP_SIZE, *batch);
    return batch->queries <= 64 ? launch_on_wgmma<64>(on, *batch)
                                : launch_on_wgmma<CG_PRODUCT_CHUNK>(on, *batch);
}
