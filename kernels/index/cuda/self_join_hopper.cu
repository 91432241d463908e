// The products of a self-join, on wgmma. Bound by the tensor cores. A block multiplies tiles of 128
// by 256 rows: one thread copies their chunks in, and two warpgroups each own half. Few pairs pass,
// so each thread queues its own in shared memory, and a warp sends them all off together.
#include "cuda/hopper.cuh"
#include "index/cuda/self_join.cuh"

namespace cgrt::graph
{
namespace
{

constexpr uint32_t TILE_ROWS = BLOCK_ROWS / 2;
constexpr uint32_t CONSUMERS = 2 * WARPGROUP;
constexpr uint32_t THREADS = CONSUMERS + WARPGROUP;

constexpr uint32_t STAGES = 4;
constexpr uint32_t STAGE_BYTES = CHUNK_BYTES + TILE_ROWS * CHUNK_LINE_BYTES;
constexpr uint32_t TERMS_BYTES = BLOCK_ROWS * sizeof(Terms);
constexpr uint32_t QUEUE_LENGTH = 12;
using ChunkRing = Ring<STAGES, CONSUMERS / WARP_SIZE>;
using TermsRing = Ring<2, CONSUMERS / WARP_SIZE>;

// Offsets in shared memory.
constexpr uint32_t TERMS_AT = STAGES * STAGE_BYTES;
constexpr uint32_t QUEUES_AT = TERMS_AT + 2 * TERMS_BYTES;
constexpr uint32_t BARRIERS_AT = QUEUES_AT + QUEUE_LENGTH * CONSUMERS * sizeof(uint2);
constexpr size_t SHARED_BYTES =
    BARRIERS_AT + ChunkRing::BARRIER_BYTES + TermsRing::BARRIER_BYTES + SWIZZLE_BYTES;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// So many blocks go through their meetings together, which keeps their halves in the L2 cache.
constexpr uint32_t BAND_BLOCKS = 8;

struct Tile {
    // Its rows are one half of this block, and its columns are the rows of the other.
    uint32_t block;
    uint32_t half;
    uint32_t other;
};

template <typename Use>
DEVICE_INLINE void for_each_tile(const Join &join, uint32_t reach, uint32_t end_reach, Use use)
{
    const uint32_t band_tiles = 2 * BAND_BLOCKS * (end_reach - reach);
    const uint32_t tiles = DIV_CEIL(join.blocks, BAND_BLOCKS) * band_tiles;
    for (uint32_t number = blockIdx.x; number < tiles; number += gridDim.x) {
        const uint32_t block = number / band_tiles * BAND_BLOCKS + number / 2 % BAND_BLOCKS;
        const uint32_t other = block + reach + number % band_tiles / (2 * BAND_BLOCKS);
        if (block < join.blocks)
            use(Tile{block, number % 2, other < join.blocks ? other : other - join.blocks});
    }
}

DEVICE_INLINE void copy_tile(const Join &join, Tile tile, uint32_t shared, ChunkRing &chunks,
                             TermsRing &terms)
{
    constexpr uint32_t ROWS_BYTES = STAGE_BYTES - CHUNK_BYTES;
    terms.begin_fill(TERMS_BYTES);
    copy_bytes(shared + TERMS_AT + terms.stage * TERMS_BYTES, join.terms + tile.other * BLOCK_ROWS,
               TERMS_BYTES, terms.filled());
    terms.advance();
    for (uint32_t chunk = 0; chunk < join.chunks; chunk++) {
        const uint32_t stage = shared + chunks.stage * STAGE_BYTES;
        chunks.begin_fill(STAGE_BYTES);
        copy_bytes(stage, join.chunk_of(tile.other, chunk), CHUNK_BYTES, chunks.filled());
        copy_bytes(stage + CHUNK_BYTES, join.chunk_of(tile.block, chunk) + tile.half * ROWS_BYTES,
                   ROWS_BYTES, chunks.filled());
        chunks.advance();
    }
}

constexpr int SUMS = BLOCK_ROWS / 2;

// d = a b, or d += a b: 64 rows by 16 of fp16, times 256 others, both in shared memory.
DEVICE_INLINE void wgmma_tiles(float (&d)[SUMS], uint64_t a, uint64_t b, bool add)
{
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %130, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 "
                 "{" SLOTS_128 "}, %128, %129, add, 1, 1, 0, 0;\n}"
                 : BIND_128("+f", d)
                 : "l"(a), "l"(b), "r"(static_cast<uint32_t>(add)));
}

// A chunk is released once the next is under way, so the tensor cores never wait.
DEVICE_INLINE void multiply(float (&sums)[SUMS], uint32_t chunk_count, uint32_t shared,
                            uint32_t warpgroup, ChunkRing &chunks)
{
    ChunkRing oldest = chunks;
    pin(sums);
    for (uint32_t chunk = 0; chunk < chunk_count; chunk++) {
        const uint32_t stage = shared + chunks.stage * STAGE_BYTES;
        const uint64_t columns = tile_descriptor(stage, SWIZZLE_BYTES);
        const uint64_t rows = tile_descriptor(
            stage + CHUNK_BYTES + warpgroup * (TILE_ROWS / 2 * CHUNK_LINE_BYTES), SWIZZLE_BYTES);
        chunks.wait_filled();
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; step++)
            wgmma_tiles(sums, rows + 2 * step, columns + 2 * step, chunk || step);
        wgmma_commit();
        chunks.advance();
        wgmma_wait<1>();
        if (chunk)
            oldest.release();
    }
    wgmma_wait();
    oldest.release();
    pin(sums);
}

// The pairs of a tile that one thread has passed. It has two rows, 8 apart, and 64 columns.
struct Queue {
    // Beside the column, in an entry's second word.
    static constexpr uint32_t LATER_ROW = 1 << 8;
    static constexpr uint32_t FOR_ROW = 1 << 9;
    static constexpr uint32_t FOR_COLUMN = 1 << 10;

    const Join &join;
    uint32_t address;
    uint32_t first_row;
    uint32_t first_column;
    uint32_t count = 0;

    DEVICE_INLINE uint32_t entry(uint32_t number) const
    {
        return address + number * CONSUMERS * sizeof(uint2);
    }

    DEVICE_INLINE void push(float bound, uint32_t where)
    {
        asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(entry(count++)),
                     "r"(__float_as_uint(bound)), "r"(where)
                     : "memory");
    }

    // Two pairs at a time, whose four atomics wait together.
    DEVICE_INLINE void send()
    {
#pragma unroll 1
        for (uint32_t first = 0; first < count; first += 2) {
            float bounds[2];
            uint32_t owners[4];
            uint32_t places[4];
#pragma unroll
            for (uint32_t i = 0; i < 2; i++) {
                const float2 queued = load_shared_pair(entry(first + i));
                const uint32_t where = first + i < count ? __float_as_uint(queued.y) : 0;
                const uint32_t row = first_row + (where & LATER_ROW ? 8 : 0);
                const uint32_t column = first_column + where % BLOCK_ROWS;
                // A block that meets itself has each pair twice.
                const bool is_new = row < column || row >= first_column + BLOCK_ROWS;
                bounds[i] = queued.x;
                owners[2 * i] = row;
                owners[2 * i + 1] = column;
                places[2 * i] = take_place(row, is_new && where & FOR_ROW);
                places[2 * i + 1] = take_place(column, is_new && where & FOR_COLUMN);
            }
#pragma unroll
            for (uint32_t i = 0; i < 4; i++)
                if (places[i] < join.capacity)
                    join.list_of(owners[i])[places[i]] = {bounds[i / 2], owners[i ^ 1]};
        }
        count = 0;
        __syncwarp();
    }

    DEVICE_INLINE uint32_t take_place(uint32_t row, bool wanted) const
    {
        return wanted ? atomicAdd(join.listed + row, 1) : UINT32_MAX;
    }
};

DEVICE_INLINE Terms load_terms(uint32_t address)
{
    Terms terms;
    [[maybe_unused]] float unused;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(terms.scale), "=f"(terms.offset), "=f"(terms.least_key), "=f"(unused)
                 : "r"(address)
                 : "memory");
    return terms;
}

// Eight sums at a time: sum i is of row i / 2 % 2, and of column i / 4 x 8 + i % 2 of the lane's.
DEVICE_INLINE void sift(const float (&sums)[SUMS], float error, const Terms (&rows)[2],
                        uint32_t column_terms, Queue queue)
{
    const uint32_t own_column = opaque(lane_id() % 4 * 2);
#pragma unroll
    for (int first = 0; first < SUMS; first += 8) {
        Terms columns[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            columns[i] = load_terms(column_terms +
                                    (own_column + 2 * first + i / 2 * 8 + i % 2) * sizeof(Terms));
        float bounds[8];
        bool any = false;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const Terms row = rows[i / 2 % 2];
            const Terms column = columns[i / 4 * 2 + i % 2];
            bounds[i] = upper_bound(sums[first + i], error, row, column);
            any |= bounds[i] >= fminf(row.least_key, column.least_key);
        }
        if (!__any_sync(FULL_MASK, any))
            continue;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32_t takers =
                (bounds[i] >= rows[i / 2 % 2].least_key ? Queue::FOR_ROW : 0) |
                (bounds[i] >= columns[i / 4 * 2 + i % 2].least_key ? Queue::FOR_COLUMN : 0);
            if (takers)
                queue.push(bounds[i], takers + i / 2 % 2 * Queue::LATER_ROW + own_column +
                                          2 * first + i / 4 * 8 + i % 2);
        }
        if (__any_sync(FULL_MASK, queue.count + 8 > QUEUE_LENGTH))
            queue.send();
    }
    queue.send();
}

#endif

__global__ void __launch_bounds__(THREADS, 1)
    pairs([[maybe_unused]] const __grid_constant__ Join join, [[maybe_unused]] const uint32_t reach,
          [[maybe_unused]] const uint32_t end_reach)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const uint32_t shared = aligned_shared_memory();
    ChunkRing chunks{shared + BARRIERS_AT};
    TermsRing terms{shared + BARRIERS_AT + ChunkRing::BARRIER_BYTES};
    if (threadIdx.x == 0) {
        chunks.init();
        terms.init();
    }
    __syncthreads();
    wait_for_previous_kernel();
    const uint32_t warp = uniform_warp_id();
    if (warp >= CONSUMERS / WARP_SIZE) {
        give_up_registers<40>();
        if (threadIdx.x == CONSUMERS)
            for_each_tile(join, reach, end_reach,
                          [&](Tile tile) { copy_tile(join, tile, shared, chunks, terms); });
        return;
    }
    claim_registers<232>();
    const float error = join.product_error();
    float sums[SUMS] = {};
    for_each_tile(join, reach, end_reach, [&](Tile tile) {
        const uint32_t row =
            tile.block * BLOCK_ROWS + tile.half * TILE_ROWS + warp * 16 + lane_id() / 4;
        const Terms rows[] = {join.terms[row], join.terms[row + 8]};
        multiply(sums, join.chunks, shared, warp / 4, chunks);
        terms.wait_filled();
        sift(sums, error, rows, shared + TERMS_AT + terms.stage * TERMS_BYTES,
             Queue{join, shared + QUEUES_AT + threadIdx.x * uint32_t{sizeof(uint2)}, row,
                   tile.other * BLOCK_ROWS});
        terms.release();
    });
#endif
}

} // namespace

cudaError_t launch_pairs(cg_launch on, const Join &join, uint32_t reach, uint32_t end_reach)
{
    return launch<pairs, SHARED_BYTES>(on, dim3(on.gpu->sm_count), THREADS, join, reach, end_reach);
}

} // namespace cgrt::graph
