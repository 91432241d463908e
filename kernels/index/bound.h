// The bound that pruning rests on, for both backends. docs/bound.md proves it.
//
// Write a row as mean + r, and a query as share x mean + p; for cosine, both at unit length. Then
//     query . row = query . mean + share (mean . r) + p . r,
// and for L2, where the share is 1, minus the squared distance is -|p|^2 - |r|^2 + 2 p . r.
// A rotation changes none of these. With p' and r' for what the codes of p and r stand for,
//     | p . r - p' . r' | <= |p'| |r - r'| + |p - p'| |r|.
// With axes that is taken block by block. With centres, p . centre is taken out of p . r first.
#ifndef CG_KERNELS_INDEX_BOUND_H
#define CG_KERNELS_INDEX_BOUND_H

#include "index/view.h"

// 64 roundings of fp32, relative to each term. A bound summed over every space has fewer.
#define CG_ALLOWANCE 0x1p-18
// 32 roundings, relative to a vector's length. Centring and rotating it in fp32 have fewer.
#define CG_ROTATION_ERROR 0x1p-19
// Keeps every term of a dot or L2 bound finite in fp32. A longer query is not pruned.
#define CG_LONGEST_SQUARED 1.000001e36
// A smaller share of the total weight could underflow in fp32, so such a sum is not pruned.
#define CG_LEAST_WEIGHT_SHARE 0x1p-60
// Covers every term of a bound that underflowed.
#define CG_UNDERFLOW 1e-35
// The same for what underflowed in turning a vector onto axes.
#define CG_TURNING_UNDERFLOW 0x1p-96

// The relative error of an fp32 sum in which no term is rounded more often than this.
CG_INLINE double cg_sum_error(uint32_t roundings)
{
    return (roundings + 4) * 0x1.1p-24;
}

// The error of a vector's product with one of a basis, as a share of both their lengths.
CG_INLINE double cg_basis_product_error(uint32_t dim)
{
    return cg_sum_error(320 + dim / 64);
}

// What encoding measured of r or p, before any allowance.
typedef struct cg_measures {
    // A code times this is its value: a normal float, or 0 with codes that are all alike. A row's
    // comes from cg_scale_with_centre.
    float scale;
    // From the mean.
    double length;
    // The length of what the code stands for, and of its two errors. With axes, a row gives the
    // largest of any one block.
    double reach;
    double fine_error;
    double coarse_error;
    // mean . r
    double along_mean;
    // Of the sums that gave those, and of the length that a cosine's row was divided by.
    double sum_error;
} cg_measures;

// The same for one block of a query on axes, once it is multiplied by its spread.
typedef struct cg_block_measures {
    float length;
    float error;
} cg_block_measures;

typedef struct __attribute__((aligned(16))) cg_row_terms {
    // Its lowest byte is also the number of the row's centre.
    float scale;
    // mean . r, or for L2 -|r|^2.
    float offset;
    // Each of these has the upper halves of two floats. The reach, and above it the length.
    uint32_t lengths;
    // The error with both planes, and above it that with the high one.
    uint32_t errors;
} cg_row_terms;

typedef struct __attribute__((aligned(16))) cg_query_terms {
    float scale;
    float share;
    // What the row's reach is multiplied by, and what its error is.
    float error;
    float length;
} cg_query_terms;

// The part of every key that a bound leaves out, to within `slack`.
typedef struct cg_constant {
    double value;
    double slack;
} cg_constant;

CG_INLINE float cg_rounded_up(double value)
{
    return (float)(value * (1 + CG_ALLOWANCE) + (double)FLT_MIN);
}

// The least scale from this one up that names the centre.
CG_INLINE float cg_scale_with_centre(float scale, uint32_t centre)
{
    return cg_float_from_bits(((cg_float_bits(scale) + 0xFFU) & ~0xFFU) | centre);
}

CG_INLINE uint32_t cg_row_centre(cg_row_terms row)
{
    return cg_float_bits(row.scale) & 0xFFU;
}

CG_INLINE double cg_code_error(const cg_measures *measures, double error)
{
    return error * (1 + measures->sum_error) +
           fmax(measures->length, measures->reach) * CG_ROTATION_ERROR;
}

// Of two floats that are not negative.
CG_INLINE uint32_t cg_upper_halves_rounded_up(float upper, float lower)
{
    return (cg_float_bits(lower) + 0xFFFFU) >> 16 |
           ((cg_float_bits(upper) + 0xFFFFU) & 0xFFFF0000U);
}

CG_INLINE uint32_t cg_two_rounded_up(double upper, double lower)
{
    return cg_upper_halves_rounded_up(cg_rounded_up(upper), cg_rounded_up(lower));
}

CG_INLINE cg_row_terms cg_row_terms_of(uint32_t metric, const cg_measures *row,
                                       const cg_codes *codes)
{
    const double error = row->sum_error + CG_ALLOWANCE;
    const double length = row->length * (1 + row->sum_error);
    double reach = cg_code_error(row, row->reach);
    double fine = cg_code_error(row, row->fine_error);
    double coarse = cg_code_error(row, row->coarse_error);
    if (cg_has_axes(codes)) {
        reach = fmax(reach, length / (double)codes->basis->extent) + CG_TURNING_UNDERFLOW;
        // So that one error serves a rung that has both planes of only some blocks.
        coarse = fmax(coarse, 16 * fine);
    }
    const cg_row_terms terms = {
        row->scale,
        (float)(metric == CG_L2 ? -row->length * row->length * (1 - error) : row->along_mean),
        cg_two_rounded_up(length, reach), cg_two_rounded_up(coarse, fine)};
    return terms;
}

CG_INLINE float cg_row_length(cg_row_terms row)
{
    return cg_float_from_bits(row.lengths & 0xFFFF0000U);
}

CG_INLINE float cg_row_reach(cg_row_terms row)
{
    return cg_float_from_bits(row.lengths << 16);
}

// With the planes up to this one.
CG_INLINE float cg_row_error(cg_row_terms row, cg_plane plane)
{
    return cg_float_from_bits(plane == CG_HIGH_PLANE ? row.errors & 0xFFFF0000U : row.errors << 16);
}

// For a product with the stored row itself, which no basis enters.
CG_INLINE cg_row_terms cg_uncoded_terms(cg_row_terms row)
{
    row.lengths = (row.lengths & 0xFFFF0000U) | row.lengths >> 16;
    return row;
}

// Any share gives a true bound; the projection of the query on the mean gives the tightest.
CG_INLINE float cg_share_of(uint32_t metric, double along_mean, double mean_squares)
{
    if (metric == CG_L2)
        return 1;
    return fabs(along_mean) < 0x1p28 * mean_squares ? (float)(along_mean / mean_squares) : 0;
}

// A query, as its terms need it. Its `sum_error` is at least that of the rows.
typedef struct cg_query_measures {
    cg_measures code;
    float share;
    double mean_length;
} cg_query_measures;

// The rounding of a bound, for each unit of a row's length.
CG_INLINE double cg_bound_rounding(uint32_t metric, const cg_query_measures *query, double length)
{
    const double along = metric == CG_L2 ? 0 : fabs((double)query->share) * query->mean_length;
    return CG_ALLOWANCE * (length + along) + query->code.sum_error * along;
}

CG_INLINE cg_query_terms cg_terms_from(uint32_t metric, const cg_query_measures *query,
                                       double missed, double read)
{
    const double twice = metric == CG_L2 ? 2 : 1;
    const cg_query_terms terms = {(float)twice * query->code.scale, query->share,
                                  cg_rounded_up(twice * missed), cg_rounded_up(twice * read)};
    return terms;
}

// For all the blocks of a code with no axes, or for a product with stored rows.
CG_INLINE cg_query_terms cg_query_terms_of(uint32_t metric, const cg_query_measures *query)
{
    const double error = cg_code_error(&query->code, query->code.fine_error);
    const double length = query->code.length * (1 + query->code.sum_error) + error;
    return cg_terms_from(metric, query, error + cg_bound_rounding(metric, query, length), length);
}

// For any code at any rung of its ladder. Only axes need `blocks`.
CG_INLINE cg_query_terms cg_query_terms_at(const cg_space_shape *shape, const cg_codes *codes,
                                           const cg_query_measures *query,
                                           const cg_block_measures *blocks, cg_rung rung)
{
    if (!cg_has_axes(codes)) {
        cg_query_terms terms = cg_query_terms_of(shape->metric, query);
        terms.error += rung.high ? 0 : terms.length;
        terms.length = rung.high ? terms.length : 0;
        return terms;
    }
    const float fine_share = cg_plane_of_all(rung) == CG_LOW_PLANE ? 1 : 1.0F / 16;
    float all = 0;
    float read = 0;
    float missed = 0;
    for (uint32_t b = 0; b < cg_code_blocks(shape->dim); b++) {
        const float coded = blocks[b].length + blocks[b].error;
        all += coded;
        read += b < rung.high ? coded * (b < rung.low ? fine_share : 1) : 0;
        missed += b < rung.high ? blocks[b].error : blocks[b].length;
    }
    const double margin = 1 + query->code.sum_error + CG_ALLOWANCE;
    const double length = query->code.length * margin;
    // Both vectors were turned with rounding, onto axes that are not quite at right angles.
    const double distortion =
        1.1 * ((double)codes->basis->defect + 2 * CG_ROTATION_ERROR +
               2 * (double)sqrtf((float)shape->dim) * cg_basis_product_error(shape->dim));
    const double by_length = distortion * length + cg_bound_rounding(shape->metric, query, length);
    const double mixing = (double)all * CG_ROTATION_ERROR + CG_TURNING_UNDERFLOW;
    return cg_terms_from(shape->metric, query,
                         (double)missed * margin + (double)all * 2 * CG_ALLOWANCE + mixing +
                             by_length * (double)codes->basis->extent,
                         (double)read * margin + mixing);
}

// No row's p . centre is further than this from what was computed, twice for L2. A row's length is
// at most its reach and the extent, so this also covers the rounding that the reach does not.
CG_INLINE double cg_centre_slack(const cg_space_shape *shape, const cg_codes *codes,
                                 const cg_query_measures *query)
{
    if (!cg_has_centres(codes))
        return 0;
    const double length = query->code.length * (1 + query->code.sum_error);
    return (shape->metric == CG_L2 ? 2.01 : 1.01) * (double)codes->basis->extent *
               (cg_bound_rounding(shape->metric, query, length) +
                length * (cg_basis_product_error(shape->dim) + 2 * CG_ROTATION_ERROR)) +
           CG_TURNING_UNDERFLOW * (1 + length + (double)codes->basis->extent);
}

// From float64 sums: `along_mean` is query . mean, `rest_squares` |p|^2, and `lengths` the query's
// times the mean's. The 1e-10 covers float64's own rounding, here and in the final scores.
CG_INLINE cg_constant cg_constant_of(uint32_t metric, double along_mean, double rest_squares,
                                     double lengths, double sum_error)
{
    const cg_constant constant = {metric == CG_L2 ? -rest_squares : along_mean,
                                  1e-10 * (metric == CG_L2 ? rest_squares : lengths) +
                                      (metric == CG_COSINE ? sum_error : 0) + CG_UNDERFLOW};
    return constant;
}

// No key, less the query's constant, is above this. `dot` is of the two codes. With centres, the
// caller adds p . centre, twice for L2, and cg_centre_slack.
CG_INLINE float cg_upper_bound(float dot, cg_row_terms row, float row_error, cg_query_terms query)
{
    return fmaf(dot * row.scale, query.scale,
                fmaf(query.share, row.offset,
                     fmaf(query.length, row_error, query.error * cg_row_reach(row))));
}

// Nor is any further below that bound than this.
CG_INLINE double cg_bound_width(uint32_t metric, cg_row_terms row, float row_error,
                                cg_query_terms query, double sum_error)
{
    const double length = (double)cg_row_length(row);
    return 2.01 * ((double)query.length * (double)row_error +
                   (double)query.error * (double)cg_row_reach(row)) +
           (metric == CG_L2 ? 3 * (sum_error + CG_ALLOWANCE) * length * length : 0);
}

// A row whose bound is below this has a key below `key`, even once rounded to fp32.
CG_INLINE float cg_threshold_for(double key, cg_constant constant)
{
    const double gap = key - fabs(key) * 0x1p-22 - constant.value - constant.slack;
    return (float)(gap - fabs(gap) * 0x1p-22);
}

#endif
