// Measuring and centring a vector in float64, for loops_body.h.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_CENTRING_H
#define CG_KERNELS_INDEX_CPU_LOOPS_CENTRING_H

#include "index/cpu/loops_storage.h"

INLINE wide load_rest(const cg_rest *rest, uint64_t k)
{
    const wide centred =
        add_wide_product(load_wide(rest->mean + k) * -rest->share,
                         load_stored(rest->values, rest->storage, k), rest->factor - (wide){0});
    return rest->centre ? centred - widen(rest->centre + k) : centred;
}

static CG_TARGET cg_measures measure(const cg_rest *rest)
{
    // Two of each sum, which swap at every step, halve the wait for the one before.
    wide squares = {0};
    wide along = {0};
    wide other_squares = {0};
    wide other_along = {0};
    const cg_rest own = *rest;
    for (uint64_t k = 0; k < own.ld; k += WIDE_LANES) {
        const wide values = load_rest(&own, k);
        const wide new_squares = add_wide_product(squares, values, values);
        const wide new_along = add_wide_product(along, values, load_wide(own.mean + k));
        squares = other_squares;
        along = other_along;
        other_squares = new_squares;
        other_along = new_along;
    }
    squares += other_squares;
    along += other_along;
    cg_measures measures = {.sum_error = CG_WIDE_ERROR};
    for (int lane = 0; lane < WIDE_LANES; lane++) {
        measures.length += squares[lane];
        measures.along_mean += along[lane];
    }
    measures.length = sqrt(measures.length);
    return measures;
}

static CG_TARGET void centre(const cg_rest *rest, uint64_t first, uint64_t count, double multiplier,
                             float *centred)
{
    // A copy, which the stores cannot change.
    const cg_rest own = *rest;
    for (uint64_t k = 0; k < count; k += WIDE_LANES) {
        const narrow values =
            __builtin_convertvector(load_rest(&own, first + k) * multiplier, narrow);
        memcpy(centred + k, &values, sizeof values);
    }
}

static CG_TARGET void centre_in_fp32(const float *values, float factor, const float *mean,
                                     uint64_t count, float *centred)
{
    for (uint64_t k = 0; k < count; k += LANES)
        store(centred + k,
              MULTIPLY_ADD(load_some(values + k, count - k, 0), splat(factor), -load(mean + k)));
}

static CG_TARGET void accumulate(const cg_rest *rest, double *total)
{
    for (uint64_t k = 0; k < rest->ld; k += WIDE_LANES)
        store_words(total + k, (words)(load_wide(total + k) +
                                       load_stored(rest->values, rest->storage, k) * rest->factor));
}

#endif
