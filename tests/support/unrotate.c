#include "unrotate.h"

#include "index/rotation.h"

#include <string.h>

// Undoes one round for a vector of a single segment.
static void untransform(float *values, uint32_t dim, uint32_t round)
{
    for (uint32_t step = 1; step < CG_CODE_BLOCK; step *= 2) {
        for (uint32_t k = 0; k < dim; k++) {
            if (k & step)
                continue;
            const float difference = values[k] - values[k + step];
            values[k] += values[k + step];
            values[k + step] = difference;
        }
    }
    for (uint32_t k = 0; k < dim; k++)
        values[k] *= cg_sign_flips(round, k / 32) >> k % 32 & 1 ? -1.0F : 1.0F;
}

void unrotate(float *values, uint32_t dim)
{
    float dealt[CG_SEGMENT_BLOCKS * CG_CODE_BLOCK];
    memcpy(dealt, values, dim * sizeof *values);
    untransform(dealt, dim, 1);
    for (uint32_t k = 0; k < dim; k++)
        values[cg_dealt_from(k / CG_CODE_BLOCK, k % CG_CODE_BLOCK, dim / CG_CODE_BLOCK)] =
            dealt[k] / CG_CODE_BLOCK;
    untransform(values, dim, 0);
}
