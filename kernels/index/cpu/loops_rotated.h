// Encoding and decoding codes, for loops_body.h. A centred vector is brought to unit
// length, so the fp32 work that follows can neither overflow nor lose a tiny vector.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_ROTATED_H
#define CG_KERNELS_INDEX_CPU_LOOPS_ROTATED_H

#include "index/cpu/loops_centring.h"
#include "index/rotation.h"

enum { SEGMENT = CG_SEGMENT_BLOCKS * CG_CODE_BLOCK, BLOCK_VECTORS = CG_CODE_BLOCK / LANES };

// The steps of a Hadamard transform that stay within a vector.
INLINE vector mix_lanes(vector values)
{
    UNROLL
    for (uint32_t step = 1; step < LANES; step *= 2) {
        const vector signs = choose((lane_numbers() & step) != 0, splat(-1), splat(1));
        values = MULTIPLY_ADD(values, signs, swap_lanes(values, step));
    }
    return values;
}

// Flips signs, and applies a Hadamard transform. `number` is the block's place in the whole vector.
INLINE void transform_block(float *block, uint32_t round, uint64_t number)
{
    const words bits = ((words){0} + 1) << lane_numbers();
    vector values[BLOCK_VECTORS];
    UNROLL
    for (uint64_t v = 0; v < BLOCK_VECTORS; v++) {
        const uint64_t column = number * CG_CODE_BLOCK + v * LANES;
        const uint32_t flips = cg_sign_flips(round, (uint32_t)(column / 32)) >> v * LANES % 32;
        const words signs = (words)((bits & flips) != 0) << 31;
        values[v] = mix_lanes((vector)(load_words(block + v * LANES) ^ signs));
    }
    UNROLL
    for (uint64_t step = 1; step < BLOCK_VECTORS; step *= 2) {
        UNROLL
        for (uint64_t pair = 0; pair < BLOCK_VECTORS / 2; pair++) {
            const uint64_t v = pair / step * 2 * step + pair % step;
            const vector difference = values[v] - values[v + step];
            values[v] += values[v + step];
            values[v + step] = difference;
        }
    }
    UNROLL
    for (uint64_t v = 0; v < BLOCK_VECTORS; v++)
        store(block + v * LANES, values[v]);
}

// Rotates the segment that starts at `first`, and returns its number of values.
static CG_TARGET uint64_t rotate(const cg_rest *rest, uint64_t first, double multiplier,
                                 float *rotated)
{
    _Alignas(64) float mixed[SEGMENT];
    const uint32_t count = (uint32_t)cg_min(rest->ld - first, SEGMENT);
    const uint32_t blocks = cg_code_blocks(count);
    centre(rest, first, count, multiplier, mixed);
    memset(mixed + count, 0, (blocks * CG_CODE_BLOCK - count) * sizeof(float));
    for (uint64_t block = 0; block < blocks; block++)
        transform_block(mixed + block * CG_CODE_BLOCK, 0, first / CG_CODE_BLOCK + block);
    for (uint32_t block = 0; block < blocks; block++) {
        float *dealt = rotated + (uint64_t)block * CG_CODE_BLOCK;
        const float *source = mixed + cg_dealt_from(block, 0, blocks);
        UNROLL
        for (uint64_t place = 0; place < CG_CODE_BLOCK; place++, source += blocks)
            dealt[place] = *source;
    }
    for (uint64_t block = 0; block < blocks; block++)
        transform_block(rotated + block * CG_CODE_BLOCK, 1, first / CG_CODE_BLOCK + block);
    return (uint64_t)blocks * CG_CODE_BLOCK;
}

typedef struct rounding {
    float step;
    float inverse_step;
    vector fine_squares;
    vector coarse_squares;
} rounding;

// The codes of four vectors that lie 16 values apart, a byte of each word for each. That reorders
// a block's values, for rows and queries alike.
INLINE words round_four(const float *values, rounding *r)
{
    // Adding this leaves a whole number, with 128 added, in the low bits.
    const float rounder = 0x1.8p23F + 128;
    words packed = {0};
    vector fine_squares = {0};
    vector coarse_squares = {0};
    UNROLL
    for (uint64_t byte = 0; byte < 4; byte++) {
        const vector value = load(values + byte * 16);
        const vector code = MULTIPLY_ADD(value, splat(r->inverse_step), splat(rounder));
        const vector coarse_code = (vector)(((words)code & ~15U) | 8U);
        const vector fine = MULTIPLY_ADD(code - rounder, splat(-r->step), value);
        const vector coarse = MULTIPLY_ADD(coarse_code - rounder, splat(-r->step), value);
        fine_squares = MULTIPLY_ADD(fine, fine, fine_squares);
        coarse_squares = MULTIPLY_ADD(coarse, coarse, coarse_squares);
        packed |= ((words)code & 0xFFU) << (uint32_t)byte * 8;
    }
    r->fine_squares += fine_squares;
    r->coarse_squares += coarse_squares;
    return packed;
}

INLINE void round_block(const float *block, rounding *r, uint8_t *high, uint8_t *low)
{
    for (uint64_t word = 0; word < CG_PLANE_BLOCK / 4; word += LANES) {
        const words a = round_four(block + word, r);
        const words b = round_four(block + CG_PLANE_BLOCK + word, r);
        store_words(high + word * 4, (a >> 4 & CG_LOW_NIBBLES) | (b & ~CG_LOW_NIBBLES));
        store_words(low + word * 4, (a & CG_LOW_NIBBLES) | (b << 4 & ~CG_LOW_NIBBLES));
    }
}

INLINE float largest_of(const float *values, uint64_t count)
{
    vector largest = {0};
    for (uint64_t k = 0; k < count; k += LANES)
        largest = at_least(largest, (vector)(load_words(values + k) & INT32_MAX));
    return lane_max(largest);
}

// `unit` is what 1 stands for among the values. A scale that is not normal makes every code 0.
INLINE rounding rounding_for(float scale, double unit)
{
    rounding r = {0};
    if (scale >= FLT_MIN) {
        r.step = (float)((double)scale / unit);
        r.inverse_step = 1 / r.step;
    }
    return r;
}

INLINE float scale_for(float largest, double unit, uint32_t limit)
{
    const float scale = (float)((double)largest * unit / limit);
    return scale >= FLT_MIN ? scale : 0;
}

// No less than the length whose squares were summed, over so many values.
INLINE double length_from(vector squares, uint32_t count, double unit)
{
    return sqrt((double)lane_sum(squares)) * unit *
           (1 + cg_sum_error(count / LANES + CG_CODE_BLOCK));
}

static CG_TARGET void encode(const cg_rest *rest, uint32_t limit, uint32_t centre_number,
                             cg_code_lines lines, cg_measures *measures)
{
    _Alignas(64) float rotated[SEGMENT];
    const double multiplier = measures->reach > 0 ? 1 / measures->reach : 0;
    const double unit = measures->reach / CG_CODE_BLOCK;
    float largest = 0;
    uint64_t count = 0;
    for (uint64_t first = 0; first < rest->ld; first += SEGMENT) {
        count = rotate(rest, first, multiplier, rotated);
        largest = fmaxf(largest, largest_of(rotated, count));
    }
    measures->scale = cg_scale_with_centre(scale_for(largest, unit, limit), centre_number);
    rounding r = rounding_for(measures->scale, unit);
    for (uint64_t first = 0, at = 0; first < rest->ld; first += SEGMENT) {
        // There is room for one segment, so a longer vector is rotated again.
        if (rest->ld > SEGMENT)
            count = rotate(rest, first, multiplier, rotated);
        for (uint64_t k = 0; k < count; k += CG_CODE_BLOCK, at += lines.step)
            round_block(rotated + k, &r, lines.high + at, lines.low + at);
    }
    measures->fine_error = length_from(r.fine_squares, rest->ld, unit);
    measures->coarse_error = length_from(r.coarse_squares, rest->ld, unit);
}

static CG_TARGET float encode_turned(const cg_turned *turned, uint32_t limit, cg_code_lines lines,
                                     cg_block_sizes *sizes)
{
    _Alignas(64) float mixed[CG_MOST_AXES];
    const uint64_t blocks = cg_code_blocks(turned->dim);
    const double unit = turned->unit / CG_CODE_BLOCK;
    memset(mixed + (blocks - 1) * CG_CODE_BLOCK, 0, CG_CODE_BLOCK * sizeof *mixed);
    memcpy(mixed, turned->products, turned->dim * sizeof *mixed);
    for (uint64_t b = 0; b < blocks; b++) {
        float *block = mixed + b * CG_CODE_BLOCK;
        for (uint64_t k = 0; k < CG_CODE_BLOCK; k += WIDE_LANES) {
            const narrow values =
                __builtin_convertvector(widen(block + k) * turned->gains[b], narrow);
            memcpy(block + k, &values, sizeof values);
        }
        for (uint32_t round = 0; round < 2; round++)
            transform_block(block, round, b);
    }
    const float scale = scale_for(largest_of(mixed, blocks * CG_CODE_BLOCK), unit, limit);
    const rounding fresh = rounding_for(scale, unit);
    for (uint64_t b = 0; b < blocks; b++) {
        const float *block = mixed + b * CG_CODE_BLOCK;
        rounding r = fresh;
        round_block(block, &r, lines.high + b * lines.step, lines.low + b * lines.step);
        vector squares = {0};
        for (uint64_t k = 0; k < CG_CODE_BLOCK; k += LANES)
            squares = MULTIPLY_ADD(load(block + k), load(block + k), squares);
        sizes[b] = (cg_block_sizes){length_from(squares, CG_CODE_BLOCK, unit),
                                    length_from(r.fine_squares, CG_CODE_BLOCK, unit),
                                    length_from(r.coarse_squares, CG_CODE_BLOCK, unit)};
    }
    return scale;
}

INLINE void join_planes(cg_code_lines lines, uint64_t blocks, uint8_t flip, void *codes)
{
    const uint32_t flips = flip * 0x01010101U;
    for (uint64_t b = 0; b < blocks; b++) {
        UNROLL
        for (uint64_t i = 0; i < CG_PLANE_BLOCK; i += VECTOR_BYTES) {
            const words h = load_words(lines.high + b * lines.step + i);
            const words l = load_words(lines.low + b * lines.step + i);
            uint8_t *place = (uint8_t *)codes + b * CG_CODE_BLOCK + i;
            store_words(place, ((h << 4 & ~CG_LOW_NIBBLES) | (l & CG_LOW_NIBBLES)) ^ flips);
            store_words(place + CG_PLANE_BLOCK,
                        ((h & ~CG_LOW_NIBBLES) | (l >> 4 & CG_LOW_NIBBLES)) ^ flips);
        }
    }
}

static CG_TARGET void unpack(cg_code_lines lines, uint64_t blocks, uint8_t flip, void *codes)
{
    join_planes(lines, blocks, flip, codes);
}

static CG_TARGET void decode_tile(const cg_row_list *rows, uint64_t first, uint64_t depth,
                                  cg_tile_rows *tile, cg_next_reads *next)
{
    const cg_codes *codes = &rows->space->codes;
    const cg_planes planes = cg_planes_of(codes, rows->shape->dim);
    const uint64_t blocks = depth / CG_BLOCK_WORDS;
    const uint8_t **line = next->lines;
    tile->lead_weight = first ? 1 : (uint32_t)cg_lead_weight(codes);
    for (uint64_t r = 0, count = rows->count; r < count; r++) {
        join_planes(cg_lines_of(&planes, rows->slots[r], first / CG_BLOCK_WORDS), blocks, TILE_FLIP,
                    tile->words[r]);
        const cg_code_lines later =
            cg_lines_of(&planes, rows->slots[r + (uint64_t)2 * TILE_ROWS], first / CG_BLOCK_WORDS);
        for (uint64_t at = 0; at < blocks * later.step; at += later.step) {
            *line++ = later.high + at;
            *line++ = later.low + at;
        }
    }
    next->count = (uint64_t)(line - next->lines);
}

#endif
