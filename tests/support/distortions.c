#include "distortions.h"

#include <math.h>

static void far_from_origin(const model *m, float *values, uint64_t row)
{
    for (uint64_t i = 0; i < m->spaces[0].dim; i++)
        values[i] += row % 2 ? 3 : 300;
}

static void of_any_length(const model *m, float *values, uint64_t row)
{
    static const float floats[] = {1, 0, 1e16F, 1e-10F, 1e-16F, 1e-30F, 1e-42F};
    static const float halves[] = {1, 0, 1e4F, 1e-3F, 3e-6F, 1e-7F, 2};
    const float *sizes = m->spaces[0].storage == CGRT_DTYPE_F16 ? halves : floats;
    for (uint64_t i = 0; i < m->spaces[0].dim; i++)
        values[i] *= sizes[row % COUNT(floats)];
}

// A third of the rows are one vector, and a third are closer to another than fp16 can tell.
static void with_copies(const model *m, float *values, uint64_t row)
{
    const uint64_t dim = m->spaces[0].dim;
    const uint64_t source = row % 3 ? row % 90 : 0;
    for (uint64_t i = 0; row >= 90 && row % 3 < 2 && i < dim; i++)
        values[i] = m->stored[0].values[source * dim + i] + values[i] * 1e-4F * (float)(row % 3);
}

// Every value rounds to fp16 the same way, so the errors of a product add up.
static void of_one_magnitude(const model *m, float *values, uint64_t row)
{
    for (uint64_t i = 0; i < m->spaces[0].dim; i++)
        values[i] = i ? copysignf(1, values[i] + 1) : 1 + (float)row * 1e-3F;
}

const distortion distortions[DISTORTIONS] = {{"far from the origin", far_from_origin},
                                             {"of any length", of_any_length},
                                             {"with copies", with_copies},
                                             {"of one magnitude", of_one_magnitude}};

void distort(const model *m, const distortion *kind, float *vectors, uint64_t count)
{
    for (uint64_t i = 0; kind && i < count; i++)
        kind->change(m, vectors + i * m->spaces[0].dim, i);
}
