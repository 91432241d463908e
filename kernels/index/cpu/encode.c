// Centring and measuring rows, and handing them to their space's code.
#include "index/cpu/code.h"
#include "index/cpu/kernels.h"
#include "index/cpu/mean.h"

cg_code_layout cg_cpu_code_layout(const cg_space_shape *shape)
{
    return cg_cpu_rotated_code.layout(shape);
}

void cg_cpu_train(const cg_cpu *cpu, const cg_train *job)
{
    cg_cpu_rotated_code.train(cg_index_loops_for(cpu->simd), job);
}

static void encode_row(const cg_cpu *cpu, const void *argument, uint64_t number)
{
    const cg_encode *job = argument;
    const cg_index_loops *loops = cg_index_loops_for(cpu->simd);
    const cg_space_shape *shape = &job->batch.shape;
    const uint64_t slot = cg_batch_slot(&job->batch, (uint32_t)number);
    cg_rest rest =
        cg_rest_of_row(shape, cg_batch_row(&job->batch, (uint32_t)number), 1, job->codes.codebook);
    if (shape->metric == CG_COSINE) {
        rest.factor = cg_unit_factor(CG_COSINE, cg_squares_of(loops, rest));
        ((double *)job->codes.columns[CG_FACTORS_COLUMN])[slot] = rest.factor;
    }
    cg_measures measures = loops->measure(&rest);
    measures.reach = measures.length;
    cg_cpu_rotated_code.encode_row(loops, &rest, &job->codes, slot, &measures);
    ((cg_row_terms *)job->codes.columns[CG_TERMS_COLUMN])[slot] =
        cg_row_terms_of(shape->metric, &measures, &job->codes);
}

void cg_cpu_encode(const cg_cpu *cpu, const cg_encode *job)
{
    cg_cpu_for_rows(cpu, job->batch.count, 2 * (uint64_t)cg_code_length(job->batch.shape.dim),
                    encode_row, job);
}
