#include "index/space.h"

#include "index/encoding.h"
#include "index/training.h"
#include "memory/reclaim.h"

#include <stdlib.h>

cgrt_error *cg_space_open_codes(cg_space *space)
{
    cg_ledger *ledger = space->columns->ledger;
    cg_backend *backend = ledger->context->backend;
    const cg_code_layout layout = backend->ops->index.code_layout(&space->shape);
    for (unsigned i = 0; i < CG_CODE_COLUMNS; i++)
        space->shadow.codes[i] = space->columns[CG_FIRST_CODE_COLUMN + i] =
            (cg_column){ledger, CG_SITE_DEVICE, .slot_bytes = layout.slot_bytes[i],
                        .group_slots = layout.group_slots};
    space->shadow.basis = space->columns[CG_BASIS_COLUMN];
    space->codebook_bytes = layout.codebook_bytes;
    cg_area *codebook = NULL;
    CG_TRY(cg_area_create(ledger, CG_SITE_DEVICE, layout.codebook_bytes, false, &codebook));
    cg_column_adopt(&space->columns[CG_CODEBOOK_COLUMN], codebook, layout.codebook_bytes);
    return backend->ops->memory.zero(backend, codebook->start, layout.codebook_bytes);
}

cgrt_error *cg_space_open(cg_space *space, cg_column *columns, const cg_schema *schema,
                          uint32_t number)
{
    cg_ledger *ledger = columns->ledger;
    space->kind = cg_kind_traits_of(schema, number);
    space->shape = schema->shapes[number];
    space->number = number;
    space->is_optional = cg_is_optional(schema, number);
    space->columns = columns;
    if (cg_device_has_own_memory(ledger->context)) {
        if (schema->spaces[number].placement == CGRT_PLACEMENT_HOST)
            columns[CG_ROWS_COLUMN].site = CG_SITE_BESIDE_DEVICE;
        else
            ledger->has_rows_on_device = true;
    }
    return space->kind->open(space);
}

void cg_space_close(cg_space *space)
{
    cg_space_drop_shadow(space);
    if (space->kind && space->kind->close)
        space->kind->close(space);
}

cg_vectors cg_space_vectors(const cg_space *space)
{
    const cg_column *rows = &space->columns[CG_ROWS_COLUMN];
    return (cg_vectors){space->shape, cg_area_home(rows->area), cg_column_start(rows),
                        rows->area ? rows->area->start : NULL};
}

static cg_codes codes_in(const cg_space *space, const cg_column *columns, const void *codebook,
                         const cg_column *basis)
{
    cg_codes codes = {.codebook = codebook, .basis = cg_column_start(basis)};
    if (codes.basis)
        codes.basis_rows = (uint32_t)((basis->bytes - sizeof(cg_basis)) / sizeof(float) /
                                      cg_code_length(space->shape.dim));
    for (unsigned i = 0; i < CG_CODE_COLUMNS; i++)
        codes.columns[i] = cg_column_start(&columns[i]);
    return codes;
}

cg_space_view cg_space_view_of(const cg_space *space)
{
    const cg_column *columns = space->columns;
    cg_codes codes =
        codes_in(space, &columns[CG_FIRST_CODE_COLUMN],
                 cg_column_start(&columns[CG_CODEBOOK_COLUMN]), &columns[CG_BASIS_COLUMN]);
    codes.has_steep_axes = cg_has_axes(&codes) && space->has_steep_axes;
    return (cg_space_view){cg_column_start(&columns[CG_ROWS_COLUMN]),
                           cg_column_start(&columns[CG_SPANS_COLUMN]), .codes = codes};
}

cg_codes cg_shadow_codes(const cg_space *space)
{
    const cg_shadow *shadow = &space->shadow;
    return codes_in(space, shadow->codes, shadow->codebook->start, &shadow->basis);
}

uint64_t cg_space_code_bytes(const cg_space *space)
{
    uint64_t bytes = 0;
    for (unsigned i = 0; i < CG_CODE_COLUMNS; i++)
        bytes += space->columns[CG_FIRST_CODE_COLUMN + i].bytes;
    return bytes;
}

cgrt_error *cg_space_encode(cg_space *space, cg_index_work *work, uint64_t count,
                            const uint32_t *slots)
{
    const cg_slot_source source = {.list = slots, .items = count};
    const uint64_t shadow_end = space->shadow.end;
    CG_TRY(cg_encode_slots(space, work, &source, 0, CG_NO_SLOT, cg_space_view_of(space).codes));
    return shadow_end ? cg_encode_slots(space, work, &source, 0, shadow_end, cg_shadow_codes(space))
                      : NULL;
}

// The CPU takes the mean on one thread, while a write waits.
static uint64_t sample_size(const cg_space *space, const cg_index_work *work)
{
    uint64_t most = cg_is_gpu(work->call.stream->context) ? CG_TRAINING_ROWS : CG_TRAINING_ROWS / 4;
    return cg_min(most, cg_vector_batch(&space->shape));
}

// Gives the shadow its codebook, unless no row is found. Waits only if it is not yet `is_better`.
static cgrt_error *take_mean(cg_space *space, cg_index_work *work, const cg_slot_source *source)
{
    const cg_vectors vectors = cg_space_vectors(space);
    const cg_column *old = &space->columns[CG_CODEBOOK_COLUMN];
    cg_shadow *shadow = &space->shadow;
    uint32_t sample[CG_TRAINING_ROWS];
    uint64_t drawn = cg_draw_sample(space, source, sample_size(space, work), sample);
    if (!drawn)
        return NULL;
    cg_train job = {.old_codebook = cg_column_start(old)};
    CG_TRY(cg_work_buffer(work, CG_FOR_VALUES,
                          (size_t)CG_TRAINING_SCRATCH + sizeof *job.worth_recoding, &job.scratch));
    job.worth_recoding = (uint32_t *)((char *)job.scratch + (size_t)CG_TRAINING_SCRATCH);
    CG_TRY(cg_vectors_batch(work, &vectors, drawn, sample, &job.sample));
    CG_TRY(cg_area_create(old->ledger, CG_SITE_DEVICE, space->codebook_bytes, false,
                          &shadow->codebook));
    job.codebook = shadow->codebook->start;
    CG_TRY(work->call.ops->index.train(work->call.queue, &job));
    uint32_t worth_recoding = 0;
    if (!shadow->is_better)
        CG_TRY(cg_work_download(work, &worth_recoding, job.worth_recoding, sizeof worth_recoding));
    shadow->is_better |= worth_recoding != 0;
    return NULL;
}

static cgrt_error *begin_shadow(cg_space *space, cg_index_work *work, const cg_slot_source *source,
                                bool forced)
{
    const bool may_have_basis = cg_may_have_basis(space, source->vectors);
    cg_space_drop_shadow(space);
    space->awaits_training = may_have_basis && work->defers_training;
    space->shadow.is_better = forced || (!may_have_basis && space->columns[CG_BASIS_COLUMN].area);
    CG_TRY(take_mean(space, work, source));
    return space->shadow.codebook && may_have_basis && !work->defers_training
               ? cg_training_begin(space, source)
               : NULL;
}

static void adopt_column(cg_column *column, cg_column *from)
{
    cg_column_adopt(column, from->area, from->bytes);
    from->area = NULL;
}

static void adopt_codebook_and_basis(cg_space *space)
{
    cg_shadow *shadow = &space->shadow;
    cg_column_adopt(&space->columns[CG_CODEBOOK_COLUMN], shadow->codebook, space->codebook_bytes);
    shadow->codebook = NULL;
    adopt_column(&space->columns[CG_BASIS_COLUMN], &shadow->basis);
    space->has_steep_axes = shadow->has_steep_axes;
}

// Gives the planes the groups that the shadow's basis needs. They never shrink again, since a write
// that takes axes away may be undone.
static cgrt_error *fit_groups(cg_space *space, cg_index_work *work, uint64_t slots)
{
    const cg_codes codes = cg_shadow_codes(space);
    const uint32_t group = cg_has_axes(&codes) ? work->call.ops->index.axes_group_slots : 0;
    for (unsigned plane = CG_HIGH_PLANE; plane <= CG_LOW_PLANE; plane++) {
        cg_column *own = &space->columns[CG_FIRST_CODE_COLUMN + plane];
        own->group_slots = (uint32_t)cg_max(own->group_slots, group);
        space->shadow.codes[plane].group_slots = own->group_slots;
        CG_TRY(cg_column_reserve(own, work, cg_column_bytes_for(own, slots)));
    }
    return NULL;
}

cgrt_error *cg_space_train(cg_space *space, cg_index_work *work, const cg_slots *table,
                           uint64_t count, const uint32_t *slots)
{
    cg_shadow *shadow = &space->shadow;
    cgrt_error *error =
        begin_shadow(space, work, &(cg_slot_source){NULL, slots, count, count}, true);
    const bool has_mean = !error || shadow->training;
    if (!error)
        error = cg_training_finish_in_write(space, work, table);
    if (!error && shadow->codebook)
        error = fit_groups(space, work, table->end);
    if (error) {
        cg_log_and_drop(cg_work_wait(work));
        cg_column_destroy(&shadow->basis);
    }
    // Rows matter more than better codes.
    if (has_mean && cg_is_exhaustion(error)) {
        cgrt_error_destroy(error);
        error = NULL;
        space->awaits_training = true;
    }
    if (!error && shadow->codebook)
        adopt_codebook_and_basis(space);
    cg_space_drop_shadow(space);
    return error;
}

cgrt_error *cg_space_begin_recoding(cg_space *space, cg_index_work *work, const cg_slots *slots,
                                    uint64_t end, uint64_t vectors, bool forced)
{
    const cg_slot_source table = {slots, NULL, end, vectors};
    space->changes = 0;
    if (!space->is_optional)
        return begin_shadow(space, work, &table, forced);
    // An optional space's vectors may be few, and all in one stretch of the slots.
    uint32_t *list = malloc((end + 1) * sizeof *list);
    if (!list)
        return cg_error_no_host_memory();
    uint64_t count = 0;
    for (uint64_t i = 0; i < end; i++)
        if ((list[count] = cg_slot_from(space, &table, i)) != CG_NO_SLOT)
            count++;
    cgrt_error *error =
        begin_shadow(space, work, &(cg_slot_source){NULL, list, count, count}, forced);
    free(list);
    return error;
}

bool cg_space_settle_shadow(cg_space *space)
{
    const cg_shadow *shadow = &space->shadow;
    if (!shadow->training && !shadow->is_better)
        cg_space_drop_shadow(space);
    return shadow->codebook && !shadow->training;
}

cgrt_error *cg_space_recode(cg_space *space, cg_index_work *work, const cg_slots *slots,
                            uint64_t end)
{
    cg_shadow *shadow = &space->shadow;
    CG_TRY(fit_groups(space, work, 0));
    if (end <= shadow->end)
        return NULL;
    // A driver takes as long over a small piece as over a large one.
    uint64_t step = cg_is_gpu(slots->ledger->context) ? CG_LARGEST_PIECE : 4 * CG_PAGE_BYTES;
    for (cg_column *codes = shadow->codes; codes < shadow->codes + CG_CODE_COLUMNS; codes++) {
        uint64_t needed = cg_column_bytes_for(codes, end);
        uint64_t whole = cg_column_bytes_for(codes, slots->end);
        if (needed > codes->bytes)
            CG_TRY(cg_column_reserve(codes, work, cg_min(cg_round_up(needed, step), whole)));
    }
    CG_TRY(cg_encode_slots(space, work, &(cg_slot_source){.table = slots, .items = end},
                           shadow->end, CG_NO_SLOT, cg_shadow_codes(space)));
    shadow->end = end;
    return cg_work_wait(work);
}

void cg_space_adopt_shadow(cg_space *space)
{
    adopt_codebook_and_basis(space);
    for (unsigned i = 0; i < CG_CODE_COLUMNS; i++)
        adopt_column(&space->columns[CG_FIRST_CODE_COLUMN + i], &space->shadow.codes[i]);
    cg_space_drop_shadow(space);
}

void cg_space_drop_shadow(cg_space *space)
{
    cg_shadow *shadow = &space->shadow;
    cg_area_destroy(shadow->codebook);
    shadow->codebook = NULL;
    cg_training_destroy(shadow->training);
    shadow->training = NULL;
    shadow->is_better = false;
    cg_column_destroy(&shadow->basis);
    shadow->end = 0;
    for (unsigned i = 0; i < CG_CODE_COLUMNS; i++)
        cg_column_destroy(&shadow->codes[i]);
}
