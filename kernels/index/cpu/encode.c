// Centring, measuring and coding rows.
#include "index/cpu/kernels.h"
#include "index/cpu/mean.h"

cg_code_layout cg_cpu_code_layout(const cg_space_shape *shape)
{
    const uint32_t plane = cg_code_blocks(shape->dim) * CG_PLANE_BLOCK;
    return (cg_code_layout){
        .slot_bytes = {[CG_HIGH_PLANE] = plane,
                       [CG_LOW_PLANE] = plane,
                       [CG_TERMS_COLUMN] = sizeof(cg_row_terms),
                       [CG_FACTORS_COLUMN] = shape->metric == CG_COSINE ? sizeof(double) : 0},
        .group_slots = 1,
        .codebook_bytes = cg_mean_bytes(shape)};
}

void cg_cpu_train(const cg_cpu *cpu, const cg_train *job)
{
    cg_train_mean(cg_index_loops_for(cpu->simd), job);
}

static uint32_t nearest_centre(const cg_codes *codes, const float *products)
{
    uint32_t nearest = 0;
    float most = 0;
    for (uint32_t i = 0; i < codes->basis_rows; i++) {
        const float gain = 2 * products[i] - codes->basis->centre_squares[i];
        if (gain > most) {
            most = gain;
            nearest = i + 1;
        }
    }
    return nearest;
}

static void encode_on_axes(const cg_index_loops *loops, const cg_encode *job, const float *products,
                           cg_code_lines lines, cg_measures *measures)
{
    const uint32_t dim = job->batch.shape.dim;
    cg_turned turned = {products, dim, .unit = measures->length};
    for (uint32_t b = 0; b < cg_code_blocks(dim); b++)
        turned.gains[b] = 1 / ((double)job->codes.basis->spreads[b] * measures->length + DBL_MIN);
    cg_block_sizes blocks[CG_MOST_AXIS_BLOCKS];
    measures->scale = loops->encode_turned(&turned, CG_CODE_LIMIT, lines, blocks);
    for (uint32_t b = 0; b < cg_code_blocks(dim); b++) {
        measures->reach = fmax(measures->reach, blocks[b].length);
        measures->fine_error = fmax(measures->fine_error, blocks[b].fine_error);
        measures->coarse_error = fmax(measures->coarse_error, blocks[b].coarse_error);
    }
}

static void encode_row(const cg_cpu *cpu, const void *argument, uint64_t number)
{
    const cg_encode *job = argument;
    const cg_codes *codes = &job->codes;
    const cg_index_loops *loops = cg_index_loops_for(cpu->simd);
    const cg_space_shape *shape = &job->batch.shape;
    const uint64_t slot = cg_batch_slot(&job->batch, (uint32_t)number);
    cg_rest rest =
        cg_rest_of_row(shape, cg_batch_row(&job->batch, (uint32_t)number), 1, codes->codebook);
    if (shape->metric == CG_COSINE) {
        rest.factor = cg_unit_factor(CG_COSINE, cg_squares_of(loops, rest));
        ((double *)codes->columns[CG_FACTORS_COLUMN])[slot] = rest.factor;
    }
    cg_measures measures = loops->measure(&rest);
    const cg_planes planes = cg_planes_of(codes, shape->dim);
    const cg_code_lines lines = cg_lines_of(&planes, slot, 0);
    const uint64_t first = number * job->products_ld;
    if (cg_has_axes(codes)) {
        encode_on_axes(loops, job, job->products + first, lines, &measures);
    } else {
        const uint32_t centre =
            codes->basis_rows ? nearest_centre(codes, job->products + first) : 0;
        rest.centre = centre ? cg_basis_vector(codes->basis, shape->dim, centre - 1) : NULL;
        measures.reach = centre ? loops->measure(&rest).length : measures.length;
        loops->encode(&rest, CG_CODE_LIMIT, centre, lines, &measures);
    }
    ((cg_row_terms *)codes->columns[CG_TERMS_COLUMN])[slot] =
        cg_row_terms_of(shape->metric, &measures, codes);
}

void cg_cpu_encode(const cg_cpu *cpu, const cg_encode *job)
{
    cg_cpu_for_rows(cpu, job->batch.count, 2 * (uint64_t)cg_code_length(job->batch.shape.dim),
                    encode_row, job);
}
