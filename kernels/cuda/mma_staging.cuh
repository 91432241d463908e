// The shared memory of the mma product, and the copies that fill it.
//
// Each warp has one chunk of its own 32 raw rows. It needs no second buffer: the warp moves the
// chunk into registers, and the next one arrives while it multiplies. The split rows, which all
// warps read, come through two slots in pieces of 32 rows.
#ifndef CG_KERNELS_CUDA_MMA_STAGING_CUH
#define CG_KERNELS_CUDA_MMA_STAGING_CUH

#include "cuda/mma.cuh"
#include "cuda/mma_split.cuh"

namespace cgrt::mma
{

// Two small blocks on an SM fall out of step, so that one splits while the other multiplies.
constexpr uint32_t BLOCKS_PER_SM = 2;
constexpr uint32_t WARPS = 4;
constexpr uint32_t THREADS = WARPS * WARP_SIZE;
constexpr uint32_t WARP_ROWS = 32;
constexpr uint32_t RAW_ROWS = WARPS * WARP_ROWS;
static_assert(RAW_ROWS == CG_MMA_ROWS);

// Puts the lanes of one load into different banks.
constexpr uint32_t BANK_PADDING = 32;
constexpr uint32_t RAW_ROW_BYTES = CHUNK * sizeof(float);
// Transposed, a line is one column of all 32 rows. Lines lie in runs of 16, one for each lane % 4.
constexpr uint32_t LINE_BYTES = WARP_ROWS * sizeof(float);
constexpr uint32_t LINE_RUN_BYTES = 2 * OWN_PAIRS * LINE_BYTES + BANK_PADDING;

// Rows lie in runs of 4, one for each lane / 4. Each half of a warp loads on its own, so no padding
// is needed between the halves.
__host__ __device__ constexpr uint32_t row_run_offset(uint32_t run)
{
    return run * OWN_ROWS * RAW_ROW_BYTES + (run - run / 4) * BANK_PADDING;
}

constexpr uint32_t WARP_BYTES = row_run_offset(WARP_ROWS / OWN_ROWS);

constexpr uint32_t PIECE_ROWS = WIDTH_STEP;
constexpr uint32_t PIECE_GROUPS = PIECE_ROWS / GROUP_ROWS;
constexpr uint32_t SLOT_BYTES = PIECE_GROUPS * GROUP_BYTES;
constexpr size_t SHARED_BYTES = WARPS * WARP_BYTES + 2 * SLOT_BYTES;
// The driver keeps 1 KB for each block, and a GeForce's SM has 100 in all.
static_assert(BLOCKS_PER_SM * (SHARED_BYTES + 1024) <= PORTABLE_SHARED_BYTES + 1024);

struct Job {
    const float *raw;
    const float *raw_norms;
    const cg_row_scale *split_scales;
    const uint8_t *split_words;
    float *out;
    uint64_t raw_ld;
    uint64_t out_ld;
    uint64_t part_stride;
    // Every part of the depth has so many chunks, and the first `longer_parts` have one more.
    uint32_t part_chunks;
    uint32_t longer_parts;
    uint32_t raw_rows;
    uint32_t split_rows;
    uint32_t padded_split_rows;
    uint32_t depth;
    float sqrt_epsilon;
    bool raw_is_left;
    cg_tiling tiling;
};

DEVICE_INLINE uint32_t piece_slot(uint32_t index)
{
    return shared_memory_address() + WARPS * WARP_BYTES + index * SLOT_BYTES;
}

DEVICE_INLINE uint32_t raw_buffer()
{
    return shared_memory_address() + warp_id() * WARP_BYTES;
}

// Starts to copy a chunk of the warp's rows. What lies outside the operand becomes zeros.
template <bool TRANSPOSED> DEVICE_INLINE void copy_raw(const Job &job, uint32_t chunk)
{
    constexpr uint32_t COPIES = WARP_ROWS * RAW_ROW_BYTES / ASYNC_COPY_BYTES / WARP_SIZE;
    const uint32_t thread = opaque(threadIdx.x);
    const uint32_t lane = thread % WARP_SIZE;
    const uint32_t first_row = blockIdx.y * RAW_ROWS + thread / WARP_SIZE * WARP_ROWS;
    // A line is a row of the array as it is stored.
    const uint32_t lines = TRANSPOSED ? job.depth : job.raw_rows;
    const uint32_t length = TRANSPOSED ? job.raw_rows : job.depth;
    const uint32_t line = TRANSPOSED ? chunk * CHUNK + lane / 8 * 2 : first_row + lane / 16;
    const uint32_t at = TRANSPOSED ? first_row + lane % 8 * 4 : chunk * CHUNK + lane % 16 * 4;
    const float *source = job.raw + line * job.raw_ld + at;
    const uint32_t destination =
        raw_buffer() + (TRANSPOSED ? lane / 8 * LINE_RUN_BYTES + lane % 8 * 16 : lane * 16);
    const auto line_of = [](uint32_t i) { return TRANSPOSED ? i / 2 * 8 + i % 2 : 2 * i; };
    const auto place_of = [](uint32_t i) {
        return TRANSPOSED ? i * LINE_BYTES : row_run_offset(i / 2) + i % 2 * 2 * RAW_ROW_BYTES;
    };
    if (first_row + WARP_ROWS <= job.raw_rows && (chunk + 1) * CHUNK <= job.depth) {
#pragma unroll
        for (uint32_t i = 0; i < COPIES; i++) {
            copy_async(destination + place_of(i), source);
            source += (line_of(i + 1) - line_of(i)) * job.raw_ld;
        }
        return;
    }
    const uint32_t bytes = at < length ? smaller(length - at, 4U) * sizeof(float) : 0;
#pragma unroll 1
    for (uint32_t i = 0; i < COPIES; i++) {
        const bool inside = bytes && line + line_of(i) < lines;
        copy_async(destination + place_of(i), inside ? source + line_of(i) * job.raw_ld : job.raw,
                   inside ? bytes : 0);
    }
}

// values[r][i] gets columns 8 i + 2 (lane % 4) and the next, of row 4 (lane / 4) + r.
template <bool TRANSPOSED> DEVICE_INLINE void load_raw(float2 (&values)[OWN_ROWS][OWN_PAIRS])
{
    const uint32_t run = lane_id() / 4;
    const uint32_t pair = lane_id() % 4;
    if (TRANSPOSED) {
        const uint32_t first = raw_buffer() + pair * LINE_RUN_BYTES + run * sizeof(float4);
#pragma unroll
        for (uint32_t i = 0; i < 2 * OWN_PAIRS; i++) {
            const auto value = [&](uint32_t r) -> float & {
                return i % 2 ? values[r][i / 2].y : values[r][i / 2].x;
            };
            asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                         : "=f"(value(0)), "=f"(value(1)), "=f"(value(2)), "=f"(value(3))
                         : "r"(first + i * LINE_BYTES)
                         : "memory");
        }
    } else {
        const uint32_t first = raw_buffer() + row_run_offset(run) + pair * sizeof(float2);
#pragma unroll
        for (uint32_t r = 0; r < OWN_ROWS; r++)
#pragma unroll
            for (uint32_t i = 0; i < OWN_PAIRS; i++)
                values[r][i] = load_shared_pair(first + r * RAW_ROW_BYTES + i * 8 * sizeof(float));
    }
}

// Starts to copy a piece of split rows. Past the last row it copies whatever follows, which
// SPLIT_SLACK_BYTES allows for; those results are not stored.
DEVICE_INLINE void copy_piece(const Job &job, uint32_t slot, uint32_t first_row, uint32_t chunk)
{
    const uint32_t own = opaque(threadIdx.x) * ASYNC_COPY_BYTES;
    const uint64_t row = uint64_t{chunk} * job.padded_split_rows + first_row;
    const uint8_t *source = job.split_words + row * (GROUP_BYTES / GROUP_ROWS) + own;
#pragma unroll
    for (uint32_t done = 0; done < SLOT_BYTES; done += THREADS * ASYNC_COPY_BYTES)
        copy_async(slot + own + done, source + done);
}

} // namespace cgrt::mma

#endif
