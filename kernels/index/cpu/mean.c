#include "index/cpu/mean.h"

#include <stdlib.h>

// A row this many times as long as the median one takes no part in the mean.
#define ABSURD 8.0
// How much the rows' squared distance from the mean must shrink for new codes to be worth it.
#define WORTH_RECODING 1.2

double cg_squares_of(const cg_index_loops *loops, cg_rest rest)
{
    rest.share = 0;
    const double length = loops->measure(&rest).length;
    return length * length;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// Leaves in the codebook the sum of the rows that count. Returns their number.
static uint32_t sum_sample(const cg_index_loops *loops, const cg_train *job, double *sum_of_squares)
{
    const cg_row_batch *sample = &job->sample;
    cg_codebook *codebook = job->codebook;
    double *squares = job->scratch;
    double *sorted = squares + sample->count;
    for (uint32_t i = 0; i < sample->count; i++)
        sorted[i] = squares[i] = cg_squares_of(
            loops, cg_rest_of_row(&sample->shape, cg_batch_row(sample, i), 1, codebook));
    qsort(sorted, sample->count, sizeof *sorted, compare_doubles);
    const double longest = ABSURD * ABSURD * sorted[(sample->count - 1) / 2];
    uint32_t counted = 0;
    for (uint32_t i = 0; i < sample->count; i++) {
        if (sample->shape.metric != CG_COSINE && squares[i] > longest)
            continue;
        const cg_rest row =
            cg_rest_of_row(&sample->shape, cg_batch_row(sample, i),
                           cg_unit_factor(sample->shape.metric, squares[i]), codebook);
        loops->accumulate(&row, codebook->mean);
        *sum_of_squares += squares[i] * row.factor * row.factor;
        counted++;
    }
    return counted;
}

void cg_train_mean(const cg_index_loops *loops, const cg_train *job)
{
    const cg_codebook *old = job->old_codebook;
    cg_codebook *codebook = job->codebook;
    const uint64_t bytes = cg_mean_bytes(&job->sample.shape);
    memset(codebook, 0, bytes);
    double squares = 0;
    const uint32_t counted = sum_sample(loops, job, &squares);
    double moved = 0;
    double exact_squares = 0;
    for (uint32_t k = 0; k < job->sample.shape.ld; k++) {
        const double mean = codebook->mean[k] / counted;
        const float rounded = cg_narrow_mean(codebook, &job->sample.shape)[k] = (float)mean;
        codebook->mean[k] = (double)rounded;
        exact_squares += mean * mean;
        codebook->mean_squares += codebook->mean[k] * codebook->mean[k];
        moved += (mean - old->mean[k]) * (mean - old->mean[k]);
    }
    // The rows' mean squared distance from the new mean, kept above rounding noise.
    const double spread = squares / counted * (1 + CG_WIDE_ERROR) - exact_squares;
    double left = spread;
    // A mean that chance explains helps no row, and would swamp the shortest.
    if (codebook->mean_squares * counted < 2 * spread) {
        left += codebook->mean_squares;
        memset(codebook, 0, bytes);
    }
    *job->worth_recoding = spread + moved > WORTH_RECODING * left;
}
