// The bound that pruning rests on, for both backends. docs/bound.md proves it.
//
// Write a row as mean + r, and a query as share x mean + p; for cosine, both at unit length. Then
//     query . row = query . mean + share (mean . r) + p . r,
// and for L2, where the share is 1, minus the squared distance is -|p|^2 - |r|^2 + 2 p . r.
// A rotation changes none of these. With p' and r' for what the codes of p and r stand for,
//     | p . r - p' . r' | <= |p'| |r - r'| + |p - p'| |r|.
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

// The relative error of an fp32 sum in which no term is rounded more often than this.
CG_INLINE double cg_sum_error(uint32_t roundings)
{
    return (roundings + 4) * 0x1.1p-24;
}

// What encoding measured of r or p, before any allowance.
typedef struct cg_measures {
    // A code times this is its value: a normal float, or 0 with codes that are all alike.
    float scale;
    double length;
    double fine_error;
    double coarse_error;
    // mean . r
    double along_mean;
    // Of the sums that gave those, and of the length that a cosine's row was divided by.
    double sum_error;
} cg_measures;

typedef struct __attribute__((aligned(16))) cg_row_terms {
    float scale;
    // mean . r, or for L2 -|r|^2.
    float offset;
    float length;
    // |r - r'| at the whole rung and, above it, at the coarse one: each a float's upper half.
    uint32_t errors;
} cg_row_terms;

typedef struct __attribute__((aligned(16))) cg_query_terms {
    float scale;
    float share;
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

CG_INLINE double cg_code_error(const cg_measures *measures, double error)
{
    return error * (1 + measures->sum_error) + measures->length * CG_ROTATION_ERROR;
}

CG_INLINE cg_row_terms cg_row_terms_of(uint32_t metric, const cg_measures *row)
{
    const double error = row->sum_error + CG_ALLOWANCE;
    const uint32_t fine = cg_float_bits(cg_rounded_up(cg_code_error(row, row->fine_error)));
    const uint32_t coarse = cg_float_bits(cg_rounded_up(cg_code_error(row, row->coarse_error)));
    const cg_row_terms terms = {
        row->scale,
        (float)(metric == CG_L2 ? -row->length * row->length * (1 - error) : row->along_mean),
        cg_rounded_up(row->length * (1 + row->sum_error)),
        (fine + 0xFFFFU) >> 16 | ((coarse + 0xFFFFU) & 0xFFFF0000U)};
    return terms;
}

CG_INLINE float cg_row_error(cg_row_terms row, cg_rung rung)
{
    return cg_float_from_bits(rung == CG_RUNG_COARSE ? row.errors & 0xFFFF0000U : row.errors << 16);
}

// Any share gives a true bound; the projection of the query on the mean gives the tightest.
CG_INLINE float cg_share_of(uint32_t metric, double along_mean, double mean_squares)
{
    if (metric == CG_L2)
        return 1;
    return fabs(along_mean) < 0x1p28 * mean_squares ? (float)(along_mean / mean_squares) : 0;
}

// `query->sum_error` is at least that of the rows. `mean_length` is |mean|.
CG_INLINE cg_query_terms cg_query_terms_of(uint32_t metric, const cg_measures *query, float share,
                                           double mean_length)
{
    const double twice = metric == CG_L2 ? 2 : 1;
    const double error = cg_code_error(query, query->fine_error);
    const double length = query->length * (1 + query->sum_error) + error;
    const double along = metric == CG_L2 ? 0 : fabs((double)share) * mean_length;
    const double rounding = CG_ALLOWANCE * (length + along) + query->sum_error * along;
    const cg_query_terms terms = {(float)twice * query->scale, share,
                                  cg_rounded_up(twice * (error + rounding)),
                                  cg_rounded_up(twice * length)};
    return terms;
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

// No key, less the query's constant, is above this. `dot` is of the two codes.
CG_INLINE float cg_upper_bound(float dot, cg_row_terms row, float row_error, cg_query_terms query)
{
    return fmaf(
        dot * row.scale, query.scale,
        fmaf(query.share, row.offset, fmaf(query.length, row_error, query.error * row.length)));
}

// Nor is any further below that bound than this.
CG_INLINE double cg_bound_width(uint32_t metric, cg_row_terms row, float row_error,
                                cg_query_terms query, double sum_error)
{
    const double length = (double)row.length;
    return 2.01 * ((double)query.length * (double)row_error + (double)query.error * length) +
           (metric == CG_L2 ? 3 * (sum_error + CG_ALLOWANCE) * length * length : 0);
}

// A row whose bound is below this has a key below `key`, even once rounded to fp32.
CG_INLINE float cg_threshold_for(double key, cg_constant constant)
{
    const double gap = key - fabs(key) * 0x1p-22 - constant.value - constant.slack;
    return (float)(gap - fabs(gap) * 0x1p-22);
}

#endif
