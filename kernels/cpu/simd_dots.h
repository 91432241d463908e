// Products of rows that are read where they lie, for simd_loops.h. Four right rows go side by side,
// so that their sums cross lanes together.
#ifndef CG_KERNELS_CPU_SIMD_DOTS_H
#define CG_KERNELS_CPU_SIMD_DOTS_H

#include "core/util.h"
#include "cpu/simd_vectors.h"

// Longer sums move into float64 this often, so their error does not grow with the length.
enum { SUM_BLOCK = 64 * LANES };
enum { SHORT_ROW = 8 * LANES, RIGHT_ABREAST = 4, LEFT_ABREAST = TILE_ROWS / 3 };

typedef float four_floats __attribute__((vector_size(RIGHT_ABREAST * sizeof(float))));
typedef double four_doubles __attribute__((vector_size(RIGHT_ABREAST * sizeof(double))));

// The place may lie past the end of the array.
INLINE void prefetch_past(const float *values, uint64_t distance)
{
    __builtin_prefetch(cg_pointer(cg_address(values) + distance * sizeof(float)), 0, 2);
}

// Lanes without this bit get sums of two of `a`, and the others of two of `b`.
INLINE vector pair_up(vector a, vector b, uint32_t bit)
{
    trade_lanes(&a, &b, bit);
    return a + b;
}

INLINE four_floats four_lane_sums(const vector *sums)
{
    vector all = pair_up(pair_up(sums[0], sums[1], 1), pair_up(sums[2], sums[3], 1), 2);
    UNROLL
    for (uint32_t bit = 4; bit < LANES; bit *= 2)
        all += swap_lanes(all, bit);
    return (four_floats){all[0], all[1], all[2], all[3]};
}

// `count` and `with_squares` are constants wherever it is inlined.
typedef struct dot_block {
    const float *left;
    uint64_t left_ld;
    uint64_t count;
    bool with_squares;
    const float *right[RIGHT_ABREAST];
    // From those rows to the next four.
    uint64_t ahead;
} dot_block;

INLINE void add_products(const dot_block *b, uint64_t k, uint64_t length,
                         vector (*sums)[RIGHT_ABREAST])
{
    UNROLL
    for (uint64_t j = 0; j < RIGHT_ABREAST; j++) {
        prefetch_past(b->right[j] + k, b->ahead);
        const vector right = load_some(b->right[j] + k, length, 0);
        UNROLL
        for (uint64_t i = 0; i < b->count; i++)
            sums[i][j] =
                MULTIPLY_ADD(load_some(b->left + i * b->left_ld + k, length, 0), right, sums[i][j]);
        if (b->with_squares)
            sums[b->count][j] = MULTIPLY_ADD(right, right, sums[b->count][j]);
    }
}

// The squares follow the products in `results`.
INLINE void multiply_block(dot_block b, uint64_t count, bool with_squares, uint64_t depth,
                           four_floats *results)
{
    b.count = count;
    b.with_squares = with_squares;
    four_doubles totals[LEFT_ABREAST];
    for (uint64_t first = 0; first < depth; first += SUM_BLOCK) {
        const uint64_t end = cg_min(first + SUM_BLOCK, depth);
        vector sums[LEFT_ABREAST][RIGHT_ABREAST];
        UNROLL
        for (uint64_t i = 0; i < (count + with_squares) * RIGHT_ABREAST; i++)
            sums[i / RIGHT_ABREAST][i % RIGHT_ABREAST] = splat(0);
        uint64_t k = first;
        for (; k + LANES <= end; k += LANES)
            add_products(&b, k, LANES, sums);
        if (k < end)
            add_products(&b, k, (end - k) % LANES, sums);
        UNROLL
        for (uint64_t i = 0; i < count + with_squares; i++) {
            results[i] = four_lane_sums(sums[i]);
            if (depth <= SUM_BLOCK)
                continue;
            const four_doubles part = __builtin_convertvector(results[i], four_doubles);
            totals[i] = first ? totals[i] + part : part;
            results[i] = __builtin_convertvector(totals[i], four_floats);
        }
    }
}

INLINE void store_four(float *out, uint64_t left, four_floats values)
{
    if (left >= RIGHT_ABREAST)
        memcpy(out, &values, sizeof values);
    else
        for (uint64_t j = 0; j < left; j++)
            out[j] = values[j];
}

// Takes as many of `left` rows as it can, and returns their number.
INLINE uint64_t multiply_some(dot_block b, uint64_t left, uint64_t depth, four_floats *results)
{
    UNROLL
    for (uint64_t count = LEFT_ABREAST; count > 1; count--) {
        if (left >= count) {
            multiply_block(b, count, false, depth, results);
            return count;
        }
    }
    multiply_block(b, 1, false, depth, results);
    return 1;
}

// A whole vector of sums, with the bits that multiply_block() gives. Squares need no `left`.
INLINE vector short_dots(bool squares, const float *left, const float *right, uint64_t ld,
                         uint64_t depth)
{
    vector sums[LANES];
    UNROLL
    for (uint32_t j = 0; j < LANES; j++)
        sums[j] = splat(0);
    for (uint64_t k = 0; k < depth; k += LANES) {
        const mask wanted = lane_places() < (int32_t)(depth - k);
        const vector factor = squares ? splat(0) : load_where(left + k, wanted);
        const float *values = right + k;
        UNROLL
        for (uint32_t j = 0; j < LANES; j++, values += ld) {
            prefetch_past(values, cg_max(LANES * ld, 512));
            const vector loaded = load_where(values, wanted);
            sums[j] = MULTIPLY_ADD(squares ? loaded : factor, loaded, sums[j]);
        }
    }
    UNROLL
    for (uint32_t bit = 1; bit < LANES; bit *= 2) {
        UNROLL
        for (uint32_t j = 0; j < LANES; j += 2 * bit)
            sums[j] = pair_up(sums[j], sums[j + bit], bit);
    }
    return sums[0];
}

// Four short rows are too little work for one turn of a loop, unless several left rows share them.
// Returns how many rows it has done.
INLINE uint64_t multiply_short_rows(const cg_operand *left, cg_operand right, uint64_t depth,
                                    float *out, uint64_t out_ld, float *squares)
{
    if (LANES == RIGHT_ABREAST || depth > (left->rows > 2 ? SHORT_ROW / 4 : SHORT_ROW))
        return 0;
    uint64_t first = 0;
    for (; first + LANES <= right.rows; first += LANES) {
        const float *rows = right.data + first * right.ld;
        if (squares)
            store(squares + first, short_dots(true, NULL, rows, right.ld, depth));
        for (uint64_t i = 0; i < left->rows; i++)
            store(out + i * out_ld + first,
                  short_dots(false, left->data + i * left->ld, rows, right.ld, depth));
    }
    return first;
}

static CG_TARGET void dots(const cg_operand *left, const cg_operand *right, uint64_t depth,
                           float *out, uint64_t out_ld, float *squares)
{
    const uint64_t count = left->rows;
    const cg_operand rows = *right;
    dot_block b = {.left_ld = left->ld, .ahead = cg_max(RIGHT_ABREAST * rows.ld, 512)};
    for (uint64_t first = multiply_short_rows(left, rows, depth, out, out_ld, squares);
         first < rows.rows; first += RIGHT_ABREAST) {
        const uint64_t columns = rows.rows - first;
        four_floats results[LEFT_ABREAST] = {0};
        uint64_t done = 0;
        UNROLL
        for (uint64_t j = 0; j < RIGHT_ABREAST; j++)
            b.right[j] = rows.data + cg_min(first + j, rows.rows - 1) * rows.ld;
        b.left = left->data;
        if (squares && count) {
            multiply_block(b, 1, true, depth, results);
            store_four(out + first, columns, results[done++]);
            store_four(squares + first, columns, results[1]);
        } else if (squares) {
            multiply_block(b, 0, true, depth, results);
            store_four(squares + first, columns, results[0]);
        }
        while (done < count) {
            b.left = left->data + done * b.left_ld;
            const uint64_t taken = multiply_some(b, count - done, depth, results);
            for (uint64_t i = 0; i < taken; i++)
                store_four(out + done++ * out_ld + first, columns, results[i]);
        }
    }
}

static CG_TARGET cg_row_scale measure_out_of_range(const cg_operand *rows, uint64_t row,
                                                   uint64_t depth)
{
    const float *values = rows->data + row * rows->ld;
    vector largest = splat(0);
    for (uint64_t i = 0; i < depth; i += LANES)
        largest =
            at_least(largest, (vector)((mask)load_some(values + i, depth - i, 0) & INT32_MAX));
    const float factor = cg_scale_for(lane_max(largest));
    double squares = 0;
    for (uint64_t i = 0; i < depth;) {
        vector sums = splat(0);
        for (const uint64_t end = cg_min(i + SUM_BLOCK, depth); i < end; i += LANES) {
            const vector scaled = load_some(values + i, depth - i, 0) * factor;
            sums = MULTIPLY_ADD(scaled, scaled, sums);
        }
        squares += (double)lane_sum(sums);
    }
    return cg_row_scale_of(factor, (float)squares, rows->norms, row);
}

static CG_TARGET bool inverse_norms(const cg_row_scale *scales, uint64_t count, float *inverses)
{
    mask is_scaled = {0};
    for (uint64_t i = 0; i < count; i += LANES) {
        const uint64_t left = 2 * (count - i);
        const vector halves[] = {
            load_some(&scales[i].scale, left, 1),
            left > LANES ? load_some(&scales[i + LANES / 2].scale, left - LANES, 1) : splat(1)};
        is_scaled |= every_second(halves, 0) != splat(1);
        store_some(inverses + i, count - i, every_second(halves, 1));
    }
    return lane_max(choose(is_scaled, splat(1), splat(0))) == 0;
}

static CG_TARGET void measure(const cg_operand *rows, uint64_t depth, const float *squares,
                              cg_row_scale *scales)
{
    for (uint64_t row = 0; row < rows->rows; row++)
        scales[row] = cg_squares_in_range(squares[row])
                          ? cg_row_scale_of(1, squares[row], rows->norms, row)
                          : measure_out_of_range(rows, row, depth);
}

#endif
