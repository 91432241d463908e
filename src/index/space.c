#include "index/space.h"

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

static cg_codes codes_in(const cg_column *columns, const void *codebook)
{
    cg_codes codes = {.codebook = codebook};
    for (unsigned i = 0; i < CG_CODE_COLUMNS; i++)
        codes.columns[i] = cg_column_start(&columns[i]);
    return codes;
}

cg_space_view cg_space_view_of(const cg_space *space)
{
    const cg_column *columns = space->columns;
    return (cg_space_view){cg_column_start(&columns[CG_ROWS_COLUMN]),
                           cg_column_start(&columns[CG_SPANS_COLUMN]),
                           .codes = codes_in(&columns[CG_FIRST_CODE_COLUMN],
                                             cg_column_start(&columns[CG_CODEBOOK_COLUMN]))};
}

uint64_t cg_space_code_bytes(const cg_space *space)
{
    uint64_t bytes = 0;
    for (unsigned i = 0; i < CG_CODE_COLUMNS; i++)
        bytes += space->columns[CG_FIRST_CODE_COLUMN + i].bytes;
    return bytes;
}

// Where a loop finds its slots: in a write's list, or else among the table's live ones that have
// a vector in the space.
typedef struct slot_source {
    const cg_slots *table;
    const uint32_t *list;
} slot_source;

static uint32_t slot_from(const cg_space *space, slot_source source, uint64_t i)
{
    if (source.list)
        return source.list[i];
    if (!source.table || i >= source.table->end ||
        (space->is_optional && !cg_slot_has_vector(source.table, (uint32_t)i, space->number)))
        return CG_NO_SLOT;
    return cg_slot_is_live(source.table, i) ? (uint32_t)i : CG_NO_SLOT;
}

// Encodes items `first` to `end` of the source, but only the slots below `limit`.
static cgrt_error *encode(const cg_space *space, cg_index_work *work, slot_source source,
                          uint64_t first, uint64_t end, uint64_t limit, cg_codes codes)
{
    const cg_vectors vectors = cg_space_vectors(space);
    uint64_t batch = cg_vector_slice(work, &vectors);
    double items = (double)(end - first);
    uint32_t *slots = malloc(cg_min(end - first + 1, batch) * sizeof *slots);
    cgrt_error *error = slots ? NULL : cg_error_no_host_memory();
    while (first < end && !error) {
        uint64_t count = 0;
        for (; first < end && count < batch; first++)
            if ((slots[count] = slot_from(space, source, first)) < limit)
                count++;
        cg_encode job = {.codes = codes};
        if (count && !(error = cg_vectors_batch(work, &vectors, count, slots, &job.batch)))
            error = work->call.ops->index.encode(work->call.queue, &job);
        if (!error)
            error = cg_work_step(work, count * space->shape.row_bytes, (double)count / items);
    }
    free(slots);
    return error;
}

cgrt_error *cg_space_encode(cg_space *space, cg_index_work *work, uint64_t count,
                            const uint32_t *slots)
{
    const slot_source source = {.list = slots};
    const cg_shadow *shadow = &space->shadow;
    CG_TRY(encode(space, work, source, 0, count, CG_NO_SLOT, cg_space_view_of(space).codes));
    return shadow->codebook ? encode(space, work, source, 0, count, shadow->end,
                                     codes_in(shadow->codes, shadow->codebook->start))
                            : NULL;
}

// One slot from each of equal stretches, at a scrambled place so that periodic data fools nothing.
static uint64_t draw_sample(const cg_space *space, slot_source source, uint64_t count,
                            uint64_t most, uint32_t *sample)
{
    enum { MOST_TRIES = 64 };
    uint64_t stretches = cg_min(count, most);
    uint64_t drawn = 0;
    for (uint64_t i = 0; i < stretches; i++) {
        uint64_t start = count * i / stretches;
        uint64_t length = count * (i + 1) / stretches - start;
        uint64_t scrambled = (i + 1) * (i + 1) * 0x9E3779B97F4A7C15U >> 33;
        sample[drawn] = CG_NO_SLOT;
        for (uint64_t t = 0; t < cg_min(length, MOST_TRIES) && sample[drawn] == CG_NO_SLOT; t++)
            sample[drawn] = slot_from(space, source, start + (scrambled + t) % length);
        drawn += sample[drawn] != CG_NO_SLOT;
    }
    return drawn;
}

// The CPU trains on one thread, while a write waits.
static uint64_t sample_size(const cg_space *space, const cg_index_work *work)
{
    uint64_t most = cg_is_gpu(work->call.stream->context) ? CG_TRAINING_ROWS : CG_TRAINING_ROWS / 4;
    return cg_min(most, cg_vector_batch(&space->shape));
}

// Leaves `codebook` NULL if no row was found. With `worth_recoding`, waits for that verdict.
static cgrt_error *train(const cg_space *space, cg_index_work *work, slot_source source,
                         uint64_t count, cg_area **codebook, uint32_t *worth_recoding)
{
    const cg_vectors vectors = cg_space_vectors(space);
    const cg_column *old = &space->columns[CG_CODEBOOK_COLUMN];
    uint32_t sample[CG_TRAINING_ROWS];
    uint64_t drawn = draw_sample(space, source, count, sample_size(space, work), sample);
    if (!drawn)
        return NULL;
    cg_train job = {.old_codebook = cg_column_start(old)};
    CG_TRY(cg_work_buffer(work, CG_FOR_VALUES,
                          (size_t)CG_TRAINING_SCRATCH + sizeof *job.worth_recoding, &job.scratch));
    job.worth_recoding = (uint32_t *)((char *)job.scratch + (size_t)CG_TRAINING_SCRATCH);
    CG_TRY(cg_vectors_batch(work, &vectors, drawn, sample, &job.sample));
    CG_TRY(cg_area_create(old->ledger, CG_SITE_DEVICE, space->codebook_bytes, false, codebook));
    job.codebook = (*codebook)->start;
    CG_TRY(work->call.ops->index.train(work->call.queue, &job));
    return worth_recoding
               ? cg_work_download(work, worth_recoding, job.worth_recoding, sizeof *worth_recoding)
               : NULL;
}

cgrt_error *cg_space_train(cg_space *space, cg_index_work *work, uint64_t count,
                           const uint32_t *slots)
{
    cg_space_drop_shadow(space);
    cg_area *codebook = NULL;
    cgrt_error *error = train(space, work, (slot_source){.list = slots}, count, &codebook, NULL);
    if (codebook)
        cg_column_adopt(&space->columns[CG_CODEBOOK_COLUMN], codebook, space->codebook_bytes);
    return error;
}

// An optional space's vectors may be few, and all in one stretch of the slots.
static cgrt_error *train_on_table(cg_space *space, cg_index_work *work, const cg_slots *slots,
                                  uint64_t end, uint32_t *worth_recoding)
{
    const slot_source table = {.table = slots};
    if (!space->is_optional)
        return train(space, work, table, end, &space->shadow.codebook, worth_recoding);
    uint32_t *list = malloc((end + 1) * sizeof *list);
    if (!list)
        return cg_error_no_host_memory();
    uint64_t count = 0;
    for (uint64_t i = 0; i < end; i++)
        if ((list[count] = slot_from(space, table, i)) != CG_NO_SLOT)
            count++;
    cgrt_error *error = train(space, work, (slot_source){.list = list}, count,
                              &space->shadow.codebook, worth_recoding);
    free(list);
    return error;
}

cgrt_error *cg_space_begin_recoding(cg_space *space, cg_index_work *work, const cg_slots *slots,
                                    uint64_t end, bool forced)
{
    uint32_t worth_recoding = 0;
    cg_space_drop_shadow(space);
    space->changes = 0;
    CG_TRY(train_on_table(space, work, slots, end, &worth_recoding));
    if (!worth_recoding && !forced)
        cg_space_drop_shadow(space);
    return NULL;
}

cgrt_error *cg_space_recode(cg_space *space, cg_index_work *work, const cg_slots *slots,
                            uint64_t end)
{
    cg_shadow *shadow = &space->shadow;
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
    CG_TRY(encode(space, work, (slot_source){.table = slots}, shadow->end, end, CG_NO_SLOT,
                  codes_in(shadow->codes, shadow->codebook->start)));
    shadow->end = end;
    return cg_work_wait(work);
}

void cg_space_adopt_shadow(cg_space *space)
{
    cg_shadow *shadow = &space->shadow;
    cg_column_adopt(&space->columns[CG_CODEBOOK_COLUMN], shadow->codebook, space->codebook_bytes);
    shadow->codebook = NULL;
    for (unsigned i = 0; i < CG_CODE_COLUMNS; i++) {
        cg_column_adopt(&space->columns[CG_FIRST_CODE_COLUMN + i], shadow->codes[i].area,
                        shadow->codes[i].bytes);
        shadow->codes[i].area = NULL;
    }
    cg_space_drop_shadow(space);
}

void cg_space_drop_shadow(cg_space *space)
{
    cg_shadow *shadow = &space->shadow;
    cg_area_destroy(shadow->codebook);
    shadow->codebook = NULL;
    shadow->end = 0;
    for (unsigned i = 0; i < CG_CODE_COLUMNS; i++)
        cg_column_destroy(&shadow->codes[i]);
}
