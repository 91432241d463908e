// Keys from the stored rows: an upper bound in fp32, and the key itself in float64.
//
// Each lane may ask about a slot of its own. The warp sums their rows two at a time, and then every
// lane turns its own sums into a key.
#ifndef CG_KERNELS_INDEX_CUDA_ROW_KEYS_CUH
#define CG_KERNELS_INDEX_CUDA_ROW_KEYS_CUH

#include "index/cuda/block.cuh"
#include "index/cuda/streaming.cuh"
#include "index/cuda/task.cuh"

namespace cgrt
{

// The row's product with the query, and its squares or, for L2, those of their difference.
template <typename Number> struct RowSums {
    Number dot;
    Number squares;
};

DEVICE_INLINE void add_four(RowSums<float> &sums, bool l2, float4 asked, float4 stored)
{
    const float4 other = multiply_add(asked, l2 ? -1.0F : 0.0F, stored);
    sums.dot += dot_add(asked, stored, 0);
    sums.squares += dot_add(other, other, 0);
}

DEVICE_INLINE void add_four(RowSums<double> &sums, bool l2, float4 asked, float4 stored)
{
    const auto add = [&](double query, double row) {
        const double other = l2 ? row - query : row;
        sums.dot = fma(query, row, sums.dot);
        sums.squares = fma(other, other, sums.squares);
    };
    add(asked.x, stored.x);
    add(asked.y, stored.y);
    add(asked.z, stored.z);
    add(asked.w, stored.w);
}

// For each row, so many loads of four values a lane are in flight. Registers allow no more.
constexpr uint32_t ROW_LOADS = COMPILED_ARCH >= 1000 ? 2 : 3;
constexpr uint32_t LOAD_COLUMNS = 4 * WARP_SIZE;

// Sums this lane's columns of one row or two, always in one order. Two share the query's loads, and
// wait for memory together.
template <typename Number>
DEVICE_INLINE void sum_columns(const cg_space_shape &shape, const float *query,
                               const void *const (&rows)[2], bool both, RowSums<Number> (&sums)[2])
{
    const bool l2 = shape.metric == CG_L2;
    with_storage(shape.storage, [&](auto stored) {
        using Stored = decltype(stored);
        // Otherwise each type's offsets are kept in registers, which then spill.
        const uint32_t own_column = opaque(lane_id()) * 4;
#pragma unroll 1
        for (uint32_t first = 0; first < shape.ld; first += ROW_LOADS * LOAD_COLUMNS) {
            typename Stored::Four loaded[ROW_LOADS][2];
            float4 asked[ROW_LOADS];
#pragma unroll
            for (uint32_t u = 0; u < ROW_LOADS; u++) {
                const uint32_t column = first + u * LOAD_COLUMNS + own_column;
                loaded[u][0] = load_stored<Stored>(rows[0], column, shape.ld);
                loaded[u][1] = load_stored<Stored>(rows[1], column, both ? shape.ld : 0);
                asked[u] = load_stored<StoredF32>(query, column, shape.ld);
            }
#pragma unroll
            for (uint32_t u = 0; u < ROW_LOADS; u++) {
                if (first + u * LOAD_COLUMNS >= shape.ld)
                    break;
                add_four(sums[0], l2, asked[u], Stored::widen(loaded[u][0]));
                if (both)
                    add_four(sums[1], l2, asked[u], Stored::widen(loaded[u][1]));
            }
        }
    });
}

// At least the key, and infinite where fp32 has no room for the sums.
DEVICE_INLINE double key_of(const cg_space_shape &shape, RowSums<float> sums, double query_squares)
{
    const auto error = static_cast<float>(sum_error_for(shape.dim));
    if (!cg_squares_in_range(sums.squares))
        return INFINITY;
    if (shape.metric == CG_L2)
        return -sums.squares * (1 - error);
    if (!cg_squares_in_range(static_cast<float>(query_squares)))
        return INFINITY;
    const float lengths = sqrtf(sums.squares) * sqrtf(static_cast<float>(query_squares));
    return shape.metric == CG_COSINE ? sums.dot / lengths + 2 * error
                                     : fmaf(lengths, error, sums.dot);
}

// A key depends on nothing but its query and its row.
DEVICE_INLINE double key_of(const cg_space_shape &shape, RowSums<double> sums, double query_squares)
{
    return cg_key(shape.metric, shape.metric == CG_L2 ? sums.squares : sums.dot, query_squares,
                  sums.squares);
}

// Against a zero query, every row has a dot product and a cosine of 0.
DEVICE_INLINE bool needs_row(const Task &task, uint32_t i)
{
    const cg_part &part = task.part(i).part;
    return !part.given_keys && part.weight > 0 &&
           (part.shape.metric == CG_L2 || task.coded(i).squares > 0);
}

DEVICE_INLINE bool needs_rows(const Task &task)
{
    bool any = false;
#pragma unroll 1
    for (uint32_t i = 0; i < task.batch.group_parts; i++)
        any |= needs_row(task, i);
    return any;
}

// Sends for a row from this byte on, if it is on the device.
DEVICE_INLINE void prefetch_row(const cg_part_state &part, uint32_t slot, uint32_t first_byte)
{
    const cg_space_shape &shape = part.part.shape;
    const bool near = !part.part.given_keys && part.part.home == CG_ROWS_ON_DEVICE;
    const auto *row = static_cast<const char *>(cg_stored_row(part.view.rows, &shape, slot));
#pragma unroll 1
    for (uint32_t at = first_byte + lane_id() * 128; near && at < shape.row_bytes;
         at += WARP_SIZE * 128)
        prefetch(row + at);
}

// Sends for what a row's first loads in part `i` leave out. The warp has `row_count` rows to sum.
DEVICE_INLINE void prefetch_rest(const Task &task, uint32_t i, uint32_t slot, uint32_t row_count)
{
    const cg_space_shape &shape = task.part(i).part.shape;
    if (shape.ld > ROW_LOADS * LOAD_COLUMNS)
        prefetch_row(task.part(i), slot, ROW_LOADS * LOAD_COLUMNS * (shape.row_bytes / shape.ld));
    // The other parts of many rows would not stay in the cache until their turn.
    if (i > 0 || row_count > 2)
        return;
#pragma unroll 1
    for (uint32_t next = 1; next < task.batch.group_parts; next++)
        prefetch_row(task.part(next), slot, 0);
}

template <typename Number>
DEVICE_INLINE double key_in_part(const Task &task, uint32_t i, bool asks, uint32_t number)
{
    const cg_part_state &part = task.part(i);
    const cg_space_shape shape = part.part.shape;
    const void *rows = part.view.rows;
    const float *query = task.batch.values + query_column(task.batch, part, task.query);
    const uint32_t asking = __ballot_sync(FULL_MASK, asks);
    RowSums<Number> own = {0, 0};
    for (uint32_t lanes = asking; lanes;) {
        const int first = take_lowest(lanes);
        const int second = lanes ? take_lowest(lanes) : first;
        const uint32_t numbers[] = {__shfl_sync(FULL_MASK, number, first),
                                    __shfl_sync(FULL_MASK, number, second)};
        const bool both = second != first;
#pragma unroll 1
        for (int r = 0; r <= both; r++)
            prefetch_rest(task, i, r ? numbers[1] : numbers[0], __popc(asking));
            // Longer rows would not stay in the cache until their turn.
#pragma unroll 1
        for (uint32_t r = 0, next = lanes; r < 2 && next && shape.row_bytes <= 4096; r++)
            prefetch_row(part, __shfl_sync(FULL_MASK, number, take_lowest(next)), 0);
        RowSums<Number> sums[2] = {};
        sum_columns(
            shape, query,
            {cg_stored_row(rows, &shape, numbers[0]), cg_stored_row(rows, &shape, numbers[1])},
            both, sums);
        // A quarter of the warp gets each total.
        Number four[] = {sums[0].dot, sums[0].squares, sums[1].dot, sums[1].squares};
        const Number total = warp_sum_each<4, WARP_SIZE, 8>(four);
        const int from = lane_id() == first ? 0 : 16;
        const RowSums<Number> totals = {__shfl_sync(FULL_MASK, total, from),
                                        __shfl_sync(FULL_MASK, total, from + 8)};
        own = lane_id() == first || lane_id() == second ? totals : own;
    }
    return asks ? key_of(shape, own, task.coded(i).squares) : 0;
}

// The weighted sum over the parts; NaN for a row that is no hit, and in a lane that does not ask.
// Unless the task needs_rows(), a lane may call this alone. Pageable rows are at their staged
// place.
template <typename Number>
DEVICE_INLINE float summed(const Task &task, bool asks, uint32_t slot, uint32_t staged_place)
{
    double sum = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < task.batch.group_parts; i++) {
        const cg_part &part = task.part(i).part;
        double key = 0;
        if (needs_row(task, i))
            key = key_in_part<Number>(task, i, asks,
                                      part.home == CG_ROWS_PAGEABLE ? staged_place : slot);
        else if (part.given_keys && asks)
            key = task.given_key(part, slot);
        sum += __dmul_rn(part.weight, key);
    }
    return asks ? static_cast<float>(sum) : NAN;
}

DEVICE_INLINE float summed_key_at_most(const Task &task, bool asks, uint32_t slot)
{
    return summed<float>(task, asks, slot, 0);
}

DEVICE_INLINE float summed_key(const Task &task, bool asks, uint32_t slot,
                               uint32_t staged_place = 0)
{
    return summed<double>(task, asks, slot, staged_place);
}

} // namespace cgrt

#endif
