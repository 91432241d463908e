// The course of training, and the judging of a basis.
#include "index/training.h"

#include "index/training_stages.h"

#include <stdlib.h>

enum {
    LEAST_ROWS_FOR_CENTRES = 8192,
    // With fewer, a query would read about as much of the axes as they save of the codes.
    LEAST_ROWS_PER_AXIS = 48,
    LEAST_ROWS_FOR_FIXED_BASIS = 16,
    HELD_OUT_ROWS = 512,
    LEAST_ROWS_IN_COVARIANCE = 8192,
};

static cg_codes own_codes(const cg_space *space)
{
    return cg_space_view_of(space).codes;
}

// A space keeps its basis down to half of the rows that it needed to get one.
static uint64_t counted_rows(const cg_space *space, uint64_t vectors)
{
    return own_codes(space).basis_rows ? 2 * vectors : vectors;
}

bool cg_may_have_basis(const cg_space *space, uint64_t vectors)
{
    if (space->fixed_basis)
        return space->fixed_basis != CG_BASIS_NONE && vectors >= LEAST_ROWS_FOR_FIXED_BASIS;
    return space->kind->has_codes && counted_rows(space, vectors) >= LEAST_ROWS_FOR_CENTRES;
}

static bool may_have_axes(const cg_space *space, uint64_t vectors)
{
    const uint64_t dim = space->shape.dim;
    return dim >= CG_LEAST_AXES && dim <= CG_MOST_AXES &&
           (space->fixed_basis ? space->fixed_basis == CG_BASIS_AXES
                               : counted_rows(space, vectors) >= LEAST_ROWS_PER_AXIS * dim);
}

cgrt_error *cg_centre_sample(cg_training *t, uint32_t first, uint32_t count, cg_centre_rows job,
                             uint32_t *found)
{
    const cg_slot_source table = {.table = t->slots};
    uint32_t *slots = (uint32_t *)t->on_host;
    *found = 0;
    for (uint32_t i = first; i < first + count; i++)
        if ((slots[*found] = cg_slot_from(t->space, &table, t->sample[i])) != CG_NO_SLOT)
            ++*found;
    if (!*found)
        return NULL;
    const cg_vectors vectors = cg_space_vectors(t->space);
    CG_TRY(cg_vectors_batch(t->work, &vectors, *found, slots, &job.batch));
    return t->work->call.ops->index.centre_rows(t->work->call.queue, &job);
}

cgrt_error *cg_make_workspace(cg_training *t, uint64_t bytes)
{
    CG_TRY(cg_work_wait(t->work));
    cg_area_destroy(t->workspace);
    t->workspace = NULL;
    t->gathered = 0;
    return cg_area_create(t->slots->ledger, CG_SITE_DEVICE, bytes, false, &t->workspace);
}

cgrt_error *cg_make_basis(cg_training *t, uint32_t rows)
{
    const uint64_t bytes =
        sizeof(cg_basis) + (uint64_t)rows * cg_code_length(t->space->shape.dim) * sizeof(float);
    cg_area *area = NULL;
    CG_TRY(cg_area_create(t->slots->ledger, CG_SITE_DEVICE, bytes, false, &area));
    cg_column_adopt(&t->space->shadow.basis, area, bytes);
    t->verdict = (cg_verdict){0};
    return NULL;
}

static void judge_axes(cg_verdict *verdict, uint32_t dim, const float *products)
{
    for (uint32_t first = 0; first < dim; first += CG_CODE_BLOCK) {
        float squares = 0;
        for (uint32_t k = first; k < cg_min(first + CG_CODE_BLOCK, dim); k++)
            squares += products[k] * products[k];
        verdict->squares[first / CG_CODE_BLOCK] += (double)squares;
    }
}

static void judge_centres(cg_training *t, const cg_basis *basis, uint32_t centres,
                          const float *products, double length)
{
    double left = 1;
    double left_by_next = 1;
    for (uint32_t i = 0; i < centres; i++) {
        const double taken = 2 * length * (double)products[i] - (double)basis->centre_squares[i];
        const double own = fmax(1 - taken / (length * length), 0);
        left_by_next = fmin(left_by_next, fmax(left, own));
        left = fmin(left, own);
    }
    t->verdict.left += left;
    // Rows that vary in only a few directions are all near some centre, but axes suit them better.
    t->verdict.close +=
        left < cg_closeness(t->space->shape.dim) && (!t->may_have_axes || left_by_next > 2 * left);
}

// Adds the next strip of the rows that are held out to the verdict, and reads the basis's head.
static cgrt_error *judge_strip(cg_training *t, const cg_codes *codes, cg_basis *head)
{
    const cg_space_shape *shape = &t->space->shape;
    const uint32_t strip = (uint32_t)cg_min(cg_strip_rows(shape), t->held_out - t->done);
    const uint64_t ld = cg_round_up(codes->basis_rows, CG_ROW_ALIGNMENT);
    void *rests = NULL;
    CG_TRY(cg_work_buffer(t->work, CG_FOR_VALUES, strip * (shape->ld + ld + 1) * sizeof(float),
                          &rests));
    float *products = (float *)rests + (uint64_t)strip * shape->ld;
    uint32_t found = 0;
    CG_TRY(cg_centre_sample(
        t, t->done, strip,
        (cg_centre_rows){.codebook = codes->codebook, rests, shape->ld, 1, products + strip * ld},
        &found));
    t->done += strip;
    CG_TRY(cg_multiply(t->work, cg_matrix(rests, found, shape->ld),
                       cg_basis_operand(codes, shape->dim), shape->dim, products, ld));
    CG_TRY(cg_work_download(t->work, t->on_host, products, strip * (ld + 1) * sizeof(float)));
    CG_TRY(cg_work_download(t->work, head, codes->basis, sizeof *head));
    for (uint32_t i = 0; i < found; i++) {
        const double length = (double)t->on_host[strip * ld + i];
        if (!(length > 0))
            continue;
        t->verdict.rows++;
        if (cg_has_axes(codes))
            judge_axes(&t->verdict, shape->dim, t->on_host + i * ld);
        else
            judge_centres(t, head, codes->basis_rows, t->on_host + i * ld, length);
    }
    return NULL;
}

// Of axes, it is what lies in the second half of the blocks.
static float residue_of(const cg_training *t, const cg_codes *codes)
{
    const uint32_t blocks = cg_code_blocks(t->space->shape.dim);
    double left = t->verdict.left;
    for (uint32_t b = blocks / 2; cg_has_axes(codes) && b < blocks; b++)
        left += t->verdict.squares[b];
    return t->verdict.rows ? (float)(left / t->verdict.rows) : 1;
}

static cgrt_error *judge_own_basis(cg_training *t)
{
    const cg_codes codes = own_codes(t->space);
    cg_basis head;
    CG_TRY(judge_strip(t, &codes, &head));
    if (t->done < t->held_out)
        return NULL;
    t->residue_now = residue_of(t, &codes);
    t->residue_then = head.residue;
    return cg_go_to(t, cg_survey_rows);
}

// The margins are above what chance does to so few rows.
static bool is_about_as_good(float residue, float other)
{
    return residue <= 1.2F * other + 0.002F && residue <= other + 0.05F;
}

// `changes` is false if the space's own basis, or its having none, is as good as any.
static cgrt_error *conclude(cg_training *t, bool changes)
{
    t->space->shadow.is_better |= changes;
    return cg_go_to(t, NULL);
}

static cgrt_error *conclude_with_none(cg_training *t)
{
    cg_column_destroy(&t->space->shadow.basis);
    return conclude(t, own_codes(t->space).basis_rows > 0);
}

cgrt_error *cg_go_on_without_centres(cg_training *t)
{
    const cg_codes own = own_codes(t->space);
    cg_column_destroy(&t->space->shadow.basis);
    if (!t->may_have_axes || !cg_is_uneven(t))
        return conclude_with_none(t);
    if (cg_has_axes(&own) && is_about_as_good(t->residue_now, t->residue_then))
        return conclude(t, false);
    t->space->awaits_training |= t->defers_axes;
    return t->defers_axes ? conclude_with_none(t) : cg_go_to(t, cg_gather_for_axes);
}

cgrt_error *cg_judge_new_basis(cg_training *t)
{
    const cg_space *space = t->space;
    const cg_codes own = own_codes(space);
    const cg_codes codes = cg_shadow_codes(space);
    cg_basis head;
    CG_TRY(judge_strip(t, &codes, &head));
    if (t->done < t->held_out)
        return NULL;
    head.residue = residue_of(t, &codes);
    head.defect = t->defect;
    if (cg_has_axes(&codes)) {
        if (!cg_describe_axes(space->shape.dim, &t->verdict, &head) && !space->fixed_basis)
            return conclude_with_none(t);
        t->space->shadow.has_steep_axes = cg_are_axes_steep(space->shape.dim, &head);
    } else if (!space->fixed_basis &&
               t->verdict.close <= cg_share_for_centres(t) * t->verdict.rows) {
        return cg_go_on_without_centres(t);
    }
    CG_TRY(cg_area_fill(space->shadow.basis.area, &head, sizeof head));
    return conclude(t, cg_has_axes(&codes) || !cg_has_centres(&own) ||
                           !is_about_as_good(t->residue_now, head.residue));
}

cgrt_error *cg_training_begin(cg_space *space, const cg_slot_source *source)
{
    const cg_space_shape *shape = &space->shape;
    const bool axes = may_have_axes(space, source->vectors);
    // A survey takes the square of its rows, which a small space's write would feel.
    const uint64_t surveyed = cg_min(cg_min(CG_SURVEYED_ROWS, cg_vector_batch(shape)),
                                     cg_max(source->vectors / 8, CG_SURVEYED_ROWS / 2));
    const uint64_t most =
        HELD_OUT_ROWS +
        (axes ? cg_max(LEAST_ROWS_IN_COVARIANCE, 4 * (uint64_t)shape->dim) : surveyed);
    cg_training *t = space->shadow.training = calloc(1, sizeof *t + most * sizeof *t->sample);
    if (!t || !(t->on_host = malloc(cg_strip_rows(shape) * sizeof(float) *
                                    (cg_max(CG_SURVEYED_ROWS, shape->ld) + 1))))
        return cg_error_no_host_memory();
    t->may_have_axes = axes;
    t->residue_now = 1;
    t->drawn = (uint32_t)cg_draw_sample(space, source, most, t->sample);
    t->held_out = (uint32_t)cg_min(HELD_OUT_ROWS, cg_div_ceil(t->drawn, 4));
    t->surveyed = (uint32_t)cg_min(surveyed, t->drawn - t->held_out);
    cg_shuffle_sample(t->drawn, t->sample);
    // The space's own basis goes with its own mean.
    const bool may_keep = own_codes(space).basis_rows && !space->shadow.is_better && t->drawn;
    return cg_go_to(t, may_keep ? judge_own_basis : cg_survey_rows);
}

cgrt_error *cg_training_advance(cg_space *space, cg_index_work *work, const cg_slots *slots,
                                uint64_t *bytes)
{
    // About half a millisecond of a GPU, and a few of one core.
    const uint64_t least_step = (cg_is_gpu(slots->ledger->context) ? 256 : 4) * CG_MIB;
    const uint64_t most_step = 16 * least_step;
    const uint64_t rate = cg_multiplications_per_byte(work);
    cg_training *t = space->shadow.training;
    t->space = space;
    t->work = work;
    t->slots = slots;
    while (t->stage && *bytes) {
        t->allowance = cg_min(cg_max(*bytes, least_step), most_step) * rate;
        t->spent = 0;
        CG_TRY(t->stage(t));
        const uint64_t spent = cg_max(t->spent / rate, least_step);
        *bytes -= cg_min(spent, *bytes);
        CG_TRY(cg_work_step(work, spent, 0));
    }
    CG_TRY(cg_work_wait(work));
    if (!t->stage) {
        cg_training_destroy(t);
        space->shadow.training = NULL;
    }
    return NULL;
}

cgrt_error *cg_training_finish_in_write(cg_space *space, cg_index_work *work, const cg_slots *slots)
{
    if (!space->shadow.training)
        return NULL;
    space->shadow.training->defers_axes = !cg_is_gpu(slots->ledger->context) && !space->fixed_basis;
    return cg_training_advance(space, work, slots, &(uint64_t){UINT64_MAX});
}

void cg_training_destroy(cg_training *training)
{
    if (!training)
        return;
    cg_area_destroy(training->workspace);
    free(training->survey.centres);
    free(training->on_host);
    free(training);
}
