#include "index/cpu/basis.h"

#include "index/cpu/loops.h"
#include "index/cpu/mean.h"

static void centre_row(const cg_cpu *cpu, const void *argument, uint64_t number)
{
    enum { PIECE = 256 };
    const cg_centre_rows *job = argument;
    const cg_index_loops *loops = cg_index_loops_for(cpu->simd);
    const cg_space_shape *shape = &job->batch.shape;
    cg_rest rest =
        cg_rest_of_row(shape, cg_batch_row(&job->batch, (uint32_t)number), 1, job->codebook);
    if (shape->metric == CG_COSINE)
        rest.factor = cg_unit_factor(CG_COSINE, cg_squares_of(loops, rest));
    double multiplier = 1;
    if (job->lengths) {
        const double length = loops->measure(&rest).length;
        job->lengths[number] = (float)length;
        multiplier = length > 0 ? 1 / length : 0;
    }
    float *out = job->rests + number * job->row_stride;
    if (job->column_stride == 1) {
        loops->centre(&rest, 0, shape->ld, multiplier, out);
        return;
    }
    for (uint64_t first = 0; first < shape->dim; first += PIECE) {
        float piece[PIECE];
        loops->centre(&rest, first, cg_min(shape->ld - first, PIECE), multiplier, piece);
        for (uint64_t k = 0; k < cg_min(shape->dim - first, PIECE); k++)
            out[(first + k) * job->column_stride] = piece[k];
    }
}

void cg_cpu_centre_rows(const cg_cpu *cpu, const cg_centre_rows *job)
{
    cg_cpu_for_rows(cpu, job->batch.count, job->batch.shape.ld, centre_row, job);
}

static float *axis_at(const cg_edit_axes *job, uint64_t axis)
{
    return job->axes + axis * cg_code_length(job->dim);
}

static cg_operand axes_from(const cg_edit_axes *job, uint64_t first, uint64_t count)
{
    return (cg_operand){.data = axis_at(job, first), .rows = count, .ld = cg_code_length(job->dim)};
}

static void start_axis(const cg_cpu *cpu, const void *argument, uint64_t number)
{
    (void)cpu;
    const cg_edit_axes *job = argument;
    const uint32_t axis = job->first + (uint32_t)number;
    const uint32_t length = cg_code_length(job->dim);
    for (uint32_t k = 0; k < length; k++)
        axis_at(job, axis)[k] = cg_starting_value(job->dim, axis, k);
    job->covariance[(uint64_t)axis * length + axis] += job->ridge;
}

// Takes up to a panel of orthonormal axes out of another.
static void take_out(const cg_simd *simd, const cg_edit_axes *job, cg_operand panel, uint64_t axis)
{
    const cg_operand own = axes_from(job, axis, 1);
    float weights[CG_AXES_PANEL];
    simd->dots(&own, &panel, job->dim, weights, CG_AXES_PANEL, NULL);
    for (uint64_t i = 0; i < panel.rows; i++)
        weights[i] = -weights[i];
    simd->add_weighted(axis_at(job, axis), 1, weights, &panel, NULL, job->dim);
}

static void take_panel_out(const cg_cpu *cpu, const void *argument, uint64_t number)
{
    const cg_edit_axes *panel = argument;
    take_out(cpu->simd, panel, axes_from(panel, panel->first, panel->count),
             panel->first + panel->count + number);
}

static void orthogonalise_panel(const cg_cpu *cpu, const cg_edit_axes *panel)
{
    const uint32_t end = panel->first + panel->count;
    for (uint32_t axis = panel->first; axis < end; axis++) {
        // The second time takes out what rounding left of axes that were nearly parallel.
        for (int pass = 0; pass < 2 && axis > panel->first; pass++)
            take_out(cpu->simd, panel, axes_from(panel, panel->first, axis - panel->first), axis);
        const cg_operand own = axes_from(panel, axis, 1);
        float squares = 0;
        cpu->simd->dots(&own, &own, panel->dim, &squares, 1, NULL);
        cpu->simd->scale(own.data, panel->dim, 1 / sqrtf(squares), axis_at(panel, axis));
    }
    cg_cpu_for_rows(cpu, panel->dim - end, (uint64_t)panel->count * panel->dim / 4, take_panel_out,
                    panel);
}

static void measure_defect(const cg_cpu *cpu, const void *argument, uint64_t number)
{
    const cg_edit_axes *job = argument;
    const cg_index_loops *loops = cg_index_loops_for(cpu->simd);
    const uint64_t axis = job->first + number;
    const uint32_t length = cg_code_length(job->dim);
    _Alignas(64) double own[CG_MOST_AXES];
    for (uint32_t k = 0; k < length; k++)
        own[k] = (double)axis_at(job, axis)[k];
    double squares = 0;
    for (uint64_t other = 0; other <= axis; other++) {
        // The axis stands in for a mean, of which nothing is taken off.
        const cg_rest rest = {axis_at(job, other), CG_STORAGE_F32, length, 1, .mean = own};
        const double off = loops->measure(&rest).along_mean - (other == axis);
        squares += (other == axis ? 1 : 2) * off * off;
    }
    job->defects[axis] = squares;
}

void cg_cpu_edit_axes(const cg_cpu *cpu, const cg_edit_axes *job)
{
    switch (job->step) {
    case CG_START_AXES:
        cg_cpu_for_rows(cpu, job->count, job->dim, start_axis, job);
        break;
    case CG_ORTHOGONALISE:
        for (cg_edit_axes panel = *job; panel.first < job->first + job->count;
             panel.first += CG_AXES_PANEL) {
            panel.count = (uint32_t)cg_min(job->dim - panel.first, CG_AXES_PANEL);
            orthogonalise_panel(cpu, &panel);
        }
        break;
    case CG_MEASURE_DEFECT:
        cg_cpu_for_rows(cpu, job->count, (uint64_t)job->dim * job->dim, measure_defect, job);
        break;
    }
}
