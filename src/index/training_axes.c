// Principal axes, by subspace iteration on a sample's covariance. Only the blocks of axes matter,
// and not the order within each, so a few rounds do as well as an eigensolver.
#include "index/training_stages.h"

enum { ROUNDS = 4 };
// For each row of the sample. It keeps axes that no row uses from vanishing, and lies below what
// the least spread tells apart.
#define RIDGE 1e-5F
#define WORST_DEFECT 1e-3
// The most that the second half of the axes may hold, beside what it would if all were alike.
#define WORST_RESIDUE 0.72
#define STEEP_SHARE 0.93F
// The shares of a block's squares that each plane takes out of the error.
#define REMOVED_BY_HIGH_PLANE 0.87F
#define REMOVED_BY_LOW_PLANE 0.122F

// The workspace has the covariance, and then the sample by columns, each row at unit length. The
// axes of every other round take the sample's place.
static float *covariance_of(const cg_training *t)
{
    return (float *)t->workspace->start;
}

static uint64_t matrix_values(const cg_training *t)
{
    return (uint64_t)t->space->shape.dim * cg_code_length(t->space->shape.dim);
}

static float *columns_of(const cg_training *t)
{
    return covariance_of(t) + matrix_values(t);
}

// No power of two, so that a row's values do not all fall into one set of a cache.
static uint64_t columns_ld(const cg_training *t)
{
    return cg_round_up(cg_max(t->drawn - t->held_out, cg_code_length(t->space->shape.dim)), 64) +
           32;
}

static float *axes_of_round(const cg_training *t, uint32_t round)
{
    return round % 2 ? columns_of(t)
                     : (float *)(t->space->shadow.basis.area->start + sizeof(cg_basis));
}

// How many of the stage's items the step can afford, at so many multiplications each.
static uint32_t portion(cg_training *t, uint32_t items, uint64_t price)
{
    const uint64_t grain = 2 * (uint64_t)CG_AXES_PANEL;
    const uint64_t count =
        cg_min(cg_max(cg_round_down(t->allowance / price, grain), grain), items - t->done);
    t->spent += count * price;
    return (uint32_t)count;
}

static cgrt_error *edit_next_axes(cg_training *t, cg_axes_step step)
{
    const uint32_t dim = t->space->shape.dim;
    const uint64_t squared = (uint64_t)dim * dim;
    // This is far slower than a product. On a GPU, each panel also takes a launch.
    const uint64_t price =
        cg_is_gpu(t->slots->ledger->context) ? 32 * squared + (1 << 25) : 4 * squared;
    const cg_edit_axes job = {step,
                              dim,
                              t->done,
                              portion(t, dim, step == CG_START_AXES ? 128 * (uint64_t)dim : price),
                              axes_of_round(t, (uint32_t)cg_min(t->round, ROUNDS)),
                              covariance_of(t),
                              RIDGE * (float)t->gathered,
                              (double *)covariance_of(t)};
    t->done += job.count;
    return t->work->call.ops->index.edit_axes(t->work->call.queue, &job);
}

// The next rows of left x right^T, all of which have a row for each dimension.
static cgrt_error *multiply_next_rows(cg_training *t, const float *left, const float *right,
                                      uint64_t ld, uint64_t depth, float *out)
{
    const uint32_t dim = t->space->shape.dim;
    const uint64_t first = t->done;
    const uint32_t count = portion(t, dim, dim * depth);
    t->done += count;
    return cg_multiply(t->work, cg_matrix(left + first * ld, count, ld), cg_matrix(right, dim, ld),
                       depth, out + first * cg_code_length(dim), cg_code_length(dim));
}

static bool has_done_every_axis(const cg_training *t)
{
    return t->done == t->space->shape.dim;
}

static cgrt_error *measure_defect(cg_training *t)
{
    CG_TRY(edit_next_axes(t, CG_MEASURE_DEFECT));
    if (!has_done_every_axis(t))
        return NULL;
    const double *defects = (const double *)t->on_host;
    CG_TRY(cg_work_download(t->work, t->on_host, covariance_of(t), t->done * sizeof *defects));
    double squares = 0;
    for (uint32_t i = 0; i < t->done; i++)
        squares += defects[i];
    // What is added covers the rounding of float64.
    t->defect = cg_rounded_up(sqrt(squares) + 1e-8);
    if ((double)t->defect <= WORST_DEFECT)
        return cg_go_to(t, cg_judge_new_basis);
    t->may_have_axes = false;
    return cg_go_on_without_centres(t);
}

static cg_training_stage multiply_axes;

// The last round has no product, and only mends what rounding did to the one before.
static cgrt_error *orthogonalise(cg_training *t)
{
    CG_TRY(edit_next_axes(t, CG_ORTHOGONALISE));
    if (!has_done_every_axis(t))
        return NULL;
    if (t->round < ROUNDS)
        return cg_go_to(t, multiply_axes);
    return cg_go_to(t, t->round++ == ROUNDS ? orthogonalise : measure_defect);
}

static cgrt_error *multiply_axes(cg_training *t)
{
    const uint32_t dim = t->space->shape.dim;
    CG_TRY(multiply_next_rows(t, axes_of_round(t, t->round), covariance_of(t), cg_code_length(dim),
                              dim, axes_of_round(t, t->round + 1)));
    if (!has_done_every_axis(t))
        return NULL;
    t->round++;
    return cg_go_to(t, orthogonalise);
}

static cgrt_error *start_axes(cg_training *t)
{
    if (!t->done) {
        CG_TRY(cg_make_basis(t, t->space->shape.dim));
        // Products leave the padding as it is.
        CG_TRY(t->work->call.ops->memory.fill(t->work->call.queue, axes_of_round(t, 1), 0,
                                              matrix_values(t) * sizeof(float)));
    }
    CG_TRY(edit_next_axes(t, CG_START_AXES));
    return has_done_every_axis(t) ? cg_go_to(t, multiply_axes) : NULL;
}

static cgrt_error *find_covariance(cg_training *t)
{
    CG_TRY(multiply_next_rows(t, columns_of(t), columns_of(t), columns_ld(t), t->gathered,
                              covariance_of(t)));
    return has_done_every_axis(t) ? cg_go_to(t, start_axes) : NULL;
}

cgrt_error *cg_gather_for_axes(cg_training *t)
{
    const cg_space_shape *shape = &t->space->shape;
    const uint32_t rows = t->drawn - t->held_out;
    if (!t->done)
        CG_TRY(
            cg_make_workspace(t, (matrix_values(t) + shape->dim * columns_ld(t)) * sizeof(float)));
    const uint32_t count =
        (uint32_t)cg_min(portion(t, rows, 512 * (uint64_t)shape->dim), cg_vector_batch(shape));
    void *lengths = NULL;
    CG_TRY(cg_work_buffer(t->work, CG_FOR_VALUES, count * sizeof(float), &lengths));
    uint32_t found = 0;
    CG_TRY(cg_centre_sample(t, t->held_out + t->done, count,
                            (cg_centre_rows){.codebook = t->space->shadow.codebook->start,
                                             columns_of(t) + t->gathered,
                                             1,
                                             columns_ld(t),
                                             lengths},
                            &found));
    t->done += count;
    t->gathered += found;
    if (t->done < rows)
        return NULL;
    t->may_have_axes = t->gathered > 0;
    return t->gathered ? cg_go_to(t, find_covariance) : cg_go_on_without_centres(t);
}

// Takes half-blocks in the order of what they remove from the error.
static void build_ladder(uint32_t blocks, cg_basis *basis)
{
    static const uint32_t twenty_fourths[CG_LEVELS] = {3, 5, 7, 9, 12, 15, 19, 24};
    const float *spreads = basis->spreads;
    cg_rung rung = {0, 0};
    for (uint32_t level = 0; level < CG_LEVELS; level++) {
        while (24U * (rung.high + rung.low) < 2 * blocks * twenty_fourths[level]) {
            if (rung.high < blocks &&
                REMOVED_BY_HIGH_PLANE * spreads[rung.high] * spreads[rung.high] >
                    REMOVED_BY_LOW_PLANE * spreads[rung.low] * spreads[rung.low])
                rung.high++;
            else
                rung.low++;
        }
        basis->rungs[level] = rung;
    }
}

bool cg_describe_axes(uint32_t dim, const cg_verdict *verdict, cg_basis *basis)
{
    const uint32_t blocks = cg_code_blocks(dim);
    *basis = (cg_basis){.residue = basis->residue, .defect = basis->defect};
    double squares[CG_MOST_AXIS_BLOCKS + 1] = {0};
    squares[blocks] = DBL_MIN;
    for (uint32_t b = blocks; b-- > 0;)
        squares[b] = fmax(verdict->squares[b], squares[b + 1]);
    double total = 0;
    for (uint32_t b = 0; b < blocks; b++) {
        basis->spreads[b] = fmaxf((float)sqrt(squares[b] / squares[0]), CG_LEAST_SPREAD);
        total += (double)basis->spreads[b] * (double)basis->spreads[b];
    }
    basis->extent = cg_rounded_up(sqrt(total));
    basis->lead_weight =
        (uint32_t)fminf(roundf(1 / (basis->spreads[1] * basis->spreads[1])), CG_MOST_LEAD_WEIGHT);
    build_ladder(blocks, basis);
    const uint32_t in_first_half = blocks / 2 * CG_CODE_BLOCK;
    return (double)basis->residue * dim < WORST_RESIDUE * (dim - in_first_half);
}

// For a query like the rows, a block's share of the variance of scores goes by its spread to the
// fourth power.
bool cg_are_axes_steep(uint32_t dim, const cg_basis *basis)
{
    float leading = 0;
    float all = 0;
    for (uint32_t b = 0; b < cg_code_blocks(dim); b++) {
        all += powf(basis->spreads[b], 4);
        leading = b < 2 ? all : leading;
    }
    return leading >= STEEP_SHARE * all;
}
