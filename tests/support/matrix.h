// A matrix with a copy on the host and one on the device. Everything around and between its rows
// is a NaN of its own, so a stray read spoils a result and a stray write is seen.
#ifndef CG_TESTS_SUPPORT_MATRIX_H
#define CG_TESTS_SUPPORT_MATRIX_H

#include "rig.h"

// How far a matrix is from the easy case: floats before its first row, and after each.
typedef struct layout {
    uint64_t offset;
    uint64_t padding;
} layout;

#define PACKED ((layout){0, 0})

typedef struct matrix {
    const rig *r;
    uint64_t rows;
    uint64_t columns;
    uint64_t ld;
    float *host;
    float *device;
    uint64_t lead;
    uint64_t total;
} matrix;

// The values start as NaN on both sides, so one that is never written fails its test.
matrix matrix_new(const rig *r, uint64_t rows, uint64_t columns, layout shape);

// Normal values times `scale`, plus `offset` in every value, which makes rounding bias show.
matrix matrix_random(const rig *r, uint64_t rows, uint64_t columns, layout shape, uint64_t seed,
                     float offset, float scale);

// The real embeddings in CGRT_TEST_DATA; skips `what` and returns false if that is unset.
bool matrix_ada002(const rig *r, const char *what, matrix *embeddings);

void matrix_free(matrix *m);
void matrix_push(const matrix *m);

// Returns whether all that surrounds the values is untouched.
bool matrix_pull(const matrix *m);

static inline float *row_of(const matrix *m, uint64_t row)
{
    return m->host + row * m->ld;
}

void matrix_fill_row(const matrix *m, uint64_t row, float value);
void matrix_scale_row(const matrix *m, uint64_t row, float factor);
double dot64(const float *a, const float *b, uint64_t count);

// The larger of an error so far and |got - want| / scale. A NaN on one side only gives infinity.
double worse(double so_far, double got, double want, double scale);

// The largest error of a row, over its largest magnitude.
double row_error(const float *got, const double *want, uint64_t count);

// The step that visits at most `most` of `count` rows, for references that would take too long.
static inline uint64_t sampling_step(uint64_t count, uint64_t most)
{
    return count <= most ? 1 : (count - 1) / (most - 1);
}

#endif
