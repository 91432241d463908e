// The products of a batch's centred queries with a basis. Bound by latency for a few queries, and
// by the tensor cores for many. A warp owns 32 queries by 32 vectors, for a share of the columns.
//
// Each value is split into two tf32 halves, and three of their four products are summed. The sums
// are added up in fp32 every 32 columns, which keeps them within cg_basis_product_error.
#include "cuda/mma.cuh"
#include "index/cuda/code.cuh"

namespace cgrt
{
namespace
{

constexpr uint32_t WARPS = 8;
constexpr uint32_t TILE = 32;
constexpr uint32_t STEP_COLUMNS = 16;
constexpr uint32_t FOLD_COLUMNS = 2 * STEP_COLUMNS;
// Below this, a block has one tile and not four, so that there are enough blocks.
constexpr uint32_t MANY_QUERIES = 256;

// Lane 4 g + t has columns 4 t to 4 t + 3 of rows g, g + 8 and so on. Their order does not matter.
struct Operand {
    const float *rows[TILE / 8];

    // Rows past the last repeat it.
    DEVICE_INLINE Operand(const float *matrix, uint32_t length, uint32_t first, uint32_t count)
    {
#pragma unroll
        for (uint32_t i = 0; i < TILE / 8; i++)
            rows[i] = matrix +
                      uint64_t{smaller(first + 8 * i + lane_id() / 4, count - 1)} * length +
                      lane_id() % 4 * 4;
    }
};

struct Halves {
    // [half][column]
    uint32_t words[2][4];

    Halves() = default;

    DEVICE_INLINE explicit Halves(const float *four)
    {
        const float4 loaded = *reinterpret_cast<const float4 *>(four);
        const float values[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            words[0][i] = as_tf32(values[i]);
            words[1][i] = cg_float_bits(values[i] - cg_float_from_bits(words[0][i]));
        }
    }
};

// [16 queries][8 vectors]
using TileSums = float[TILE / 16][TILE / 8][4];

DEVICE_INLINE void add_step(TileSums &sums, const Operand &queries, const Operand &vectors,
                            uint32_t column)
{
    Halves asked[TILE / 8];
#pragma unroll
    for (uint32_t i = 0; i < TILE / 8; i++)
        asked[i] = Halves(queries.rows[i] + column);
#pragma unroll
    for (uint32_t v = 0; v < TILE / 8; v++) {
        const Halves vector(vectors.rows[v] + column);
#pragma unroll
        for (uint32_t i = 0; i < 3 * 2 * TILE / 16; i++) {
            const uint32_t q = i % 2;
            const uint32_t at = i / 2 % 2 * 2;
            const uint32_t product = i / 4;
            const uint32_t *upper = asked[2 * q].words[product == 0] + at;
            const uint32_t *lower = asked[2 * q + 1].words[product == 0] + at;
            const uint32_t a[] = {upper[0], lower[0], upper[1], lower[1]};
            mma_tf32(sums[q][v], a, vector.words[product == 1] + at);
        }
    }
}

// Vectors go by blockIdx.x, queries by y, and parts by z. A block has `side` by `side` tiles.
__global__ void __launch_bounds__(WARPS *WARP_SIZE, COMPILED_ARCH < 1000 ? 2 : 1)
    turn(const __grid_constant__ cg_batch batch, const uint32_t side)
{
    __shared__ float4 totals[WARPS][TILE / 4][WARP_SIZE];
    wait_for_previous_kernel();
    const cg_part_state &part = batch.parts[blockIdx.z];
    const cg_codes codes = part.view.codes;
    if (blockIdx.x * side * TILE >= codes.basis_rows)
        return;
    const uint32_t dim = part.part.shape.dim;
    const uint32_t length = cg_code_length(dim);
    const uint32_t tiles = side * side;
    const uint32_t tile = warp_id() % tiles;
    const uint32_t first_query = (blockIdx.y * side + tile % side) * TILE;
    const uint32_t first_vector = (blockIdx.x * side + tile / side) * TILE;
    const Operand queries(batch.rests + query_column(batch, part, 0), length, first_query,
                          batch.queries);
    const Operand vectors(cg_basis_vector(codes.basis, dim, 0), length, first_vector,
                          codes.basis_rows);
    const uint32_t sharing = WARPS / tiles;
    for (auto &fours : totals[warp_id()])
        fours[lane_id()] = {};
#pragma unroll 1
    for (uint32_t column = warp_id() / tiles * FOLD_COLUMNS; column < length;
         column += sharing * FOLD_COLUMNS) {
        TileSums sums = {};
#pragma unroll
        for (uint32_t step = 0; step < FOLD_COLUMNS; step += STEP_COLUMNS)
            add_step(sums, queries, vectors, column + step);
#pragma unroll
        for (uint32_t i = 0; i < TILE / 4; i++) {
            const float *four = sums[i / 4][i % 4];
            float4 &total = totals[warp_id()][i][lane_id()];
            total = multiply_add({four[0], four[1], four[2], four[3]}, 1, total);
        }
    }
    __syncthreads();
    for (uint32_t i = warp_id() / tiles; i < TILE / 4; i += sharing) {
        float4 total = {};
        for (uint32_t warp = tile; warp < WARPS; warp += tiles)
            total = multiply_add(totals[warp][i][lane_id()], 1, total);
        const float products[] = {total.x, total.y, total.z, total.w};
#pragma unroll
        for (uint32_t j = 0; j < 4; j++) {
            const uint32_t query = first_query + i / 4 * 16 + j / 2 * 8 + lane_id() / 4;
            const uint32_t vector = first_vector + i % 4 * 8 + lane_id() % 4 * 2 + j % 2;
            if (query < batch.queries && vector < codes.basis_rows)
                product_with(batch, part, query, vector) = products[j];
        }
    }
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_turn_queries(cg_launch on, const cg_batch *batch, uint32_t parts)
{
    const uint32_t side = batch->queries < MANY_QUERIES ? 1 : 2;
    const dim3 grid(DIV_CEIL(batch->basis_rows, side * TILE), DIV_CEIL(batch->queries, side * TILE),
                    parts);
    return launch<turn>(on, grid, WARPS * WARP_SIZE, *batch, side);
}
